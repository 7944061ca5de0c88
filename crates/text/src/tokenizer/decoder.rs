//! Turning tokens into text while they are generated.

use rillgraph::{Error, ErrorKind, Result};

use super::Tokenizer;

/// Gives the text that follows a prompt, piece by piece and in whole characters, up to any stop text.
///
/// A token cannot be decoded alone. It may be a part of a character, and whether a space comes before it may depend on the
/// token before it.
#[derive(Clone, Debug)]
pub struct DecodeStream<'t> {
    tokenizer: &'t Tokenizer,
    /// Tokens whose text is dealt with, as context, and then those whose text is not.
    ids: Vec<u32>,
    /// How many of `ids` are context.
    context_length: usize,
    context_text: String,
    stop_texts: Vec<String>,
    /// Text that is not given yet, because it may be the start of a stop text.
    held: String,
    is_stopped: bool,
}

impl<'t> DecodeStream<'t> {
    /// Decodes what follows the tokens of `prompt`.
    pub fn new(tokenizer: &'t Tokenizer, prompt: &[u32]) -> Result<Self> {
        Ok(Self {
            tokenizer,
            ids: prompt.to_vec(),
            context_length: prompt.len(),
            context_text: tokenizer.decode(prompt)?,
            stop_texts: Vec::new(),
            held: String::new(),
            is_stopped: false,
        })
    }

    /// Ends the text just before the first place where it has `text`, which may span tokens but must not be empty. There
    /// may be several stop texts.
    pub fn stop_at(mut self, text: &str) -> Result<Self> {
        if text.is_empty() {
            return Err(Error::new(ErrorKind::Config, "a stop text must not be empty"));
        }
        self.stop_texts.push(text.to_owned());
        Ok(self)
    }

    /// Takes the next token, and gives the text that is certain now and was not before. That may be empty.
    pub fn push(&mut self, id: u32) -> Result<String> {
        if self.is_stopped {
            return Ok(String::new());
        }
        self.ids.push(id);
        let text = self.new_text()?;
        // The bytes of a character that is not whole yet are decoded as this one.
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.ids.drain(..self.context_length);
        self.context_length = self.ids.len();
        self.context_text = self.tokenizer.decode(&self.ids)?;
        Ok(self.release(&text))
    }

    /// Whether a stop text has been found. Further tokens then give no text.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// Gives the text that was held back, once there are no more tokens. A character that is not whole becomes U+FFFD.
    pub fn finish(mut self) -> Result<String> {
        let text = self.new_text()?;
        Ok(self.release(&text) + &self.held)
    }

    /// The text of the tokens after the context.
    fn new_text(&self) -> Result<String> {
        match self.tokenizer.decode(&self.ids)?.strip_prefix(&self.context_text) {
            Some(text) => Ok(text.to_owned()),
            // With byte fallback, one invalid byte spoils a whole run of bytes, even those of the context.
            None => self.tokenizer.decode(&self.ids[self.context_length..]),
        }
    }

    /// Adds `text` to what is held, and takes out all that comes before a stop text or the possible start of one.
    fn release(&mut self, text: &str) -> String {
        let held = &mut self.held;
        held.push_str(text);
        if let Some(start) = self.stop_texts.iter().filter_map(|stop| held.find(stop)).min() {
            self.is_stopped = true;
            held.truncate(start);
            return std::mem::take(held);
        }
        let may_stop = |&start: &usize| self.stop_texts.iter().any(|stop| stop.starts_with(&held[start..]));
        let certain = held.char_indices().map(|(start, _)| start).find(may_stop).unwrap_or(held.len());
        held.drain(..certain).collect()
    }
}
