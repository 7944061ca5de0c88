//! Generating text with a language model.

use anyhow::{Result, anyhow, ensure};
use rillgraph::Streamer;
use rillgraph::generate::{End, Generator, Request, Sampling};

use crate::description::{CONFIG, GENERATION_CONFIG};
use crate::{ChatTemplate, Task, TextDecoder, TextModel, Tokenizer};

impl TextModel {
    /// Compiles a language model for [`rillgraph::generate`]. Its streams are limited to the positions of `config.json`.
    pub fn streamer(&self) -> Result<Streamer> {
        ensure!(
            self.task == Task::Language,
            "this is no language model: its task is to {}, and not to predict the next token",
            self.task.name()
        );
        let streamer = Streamer::new(&self.model.program, &self.model.scope, [self.task.output()])?;
        Ok(match self.description().positions()? {
            Some(positions) => streamer.with_max_length(positions),
            None => streamer,
        })
    }

    /// The tokens that end a text or a reply: those of `generation_config.json`, of `config.json` and of its tokenizer.
    pub fn end_tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let mut tokens = Vec::from_iter(tokenizer.end_of_text());
        for file in [GENERATION_CONFIG, CONFIG] {
            tokens.extend(self.description().settings(file)?.ids("eos_token_id")?);
        }
        tokens.sort_unstable();
        tokens.dedup();
        Ok(tokens)
    }
}

/// A language model that turns a prompt into text. Threads may share one.
///
/// For batches, beams, stop texts, or text while it is generated, use [`rillgraph::generate`] with
/// [`TextModel::streamer`] and a [`TextDecoder`].
///
/// ```no_run
/// use rillgraph::generate::Sampling;
/// use rillgraph_text::{TextGenerator, TextModel};
///
/// let model = TextGenerator::new(TextModel::load("hf:HuggingFaceTB/SmolLM2-135M-Instruct")?)?;
/// println!("{}", model.complete("The capital of France is", 20, Sampling::greedy())?);
/// println!("{}", model.reply(&[("user", "Name a fruit.")], 50, Sampling::with_temperature(0.7).seed(1))?);
/// # Ok::<(), anyhow::Error>(())
/// ```
#[derive(Debug)]
pub struct TextGenerator {
    streamer: Streamer,
    tokenizer: Tokenizer,
    end_tokens: Vec<u32>,
    /// A model that has no usable template can still complete texts.
    template: Result<ChatTemplate>,
}

impl TextGenerator {
    /// Compiles the model. It is an error if its task is not [`Task::Language`].
    pub fn new(model: TextModel) -> Result<Self> {
        let streamer = model.streamer()?;
        let tokenizer = model.tokenizer()?;
        Ok(Self { streamer, end_tokens: model.end_tokens(&tokenizer)?, tokenizer, template: model.chat_template() })
    }

    /// The text that follows `prompt`, up to an [end token](TextModel::end_tokens) and of at most `max_tokens` tokens.
    pub fn complete(&self, prompt: &str, max_tokens: usize, sampling: Sampling) -> Result<String> {
        self.generate(&self.tokenizer.encode_prompt(prompt)?, max_tokens, sampling)
    }

    /// The assistant's reply to [a conversation](ChatTemplate::render).
    pub fn reply(&self, messages: &[(&str, &str)], max_tokens: usize, sampling: Sampling) -> Result<String> {
        let template = self.template.as_ref().map_err(|why| anyhow!("{why:#}"))?;
        self.generate(&template.encode(&self.tokenizer, messages)?, max_tokens, sampling)
    }

    fn generate(&self, prompt: &[u32], max_tokens: usize, sampling: Sampling) -> Result<String> {
        let mut generator = Generator::new(&self.streamer)?;
        generator.add(Request::new(prompt, max_tokens).stop_tokens(self.end_tokens.clone()).sampling(sampling))?;
        let mut decoder = TextDecoder::new(&self.tokenizer, prompt)?;
        let mut text = String::new();
        while !generator.is_empty() {
            for (_, token) in generator.step()? {
                let token = token?;
                if token.end != Some(End::StopToken) {
                    text += &decoder.push(token.id)?;
                }
            }
        }
        Ok(text + &decoder.finish()?)
    }
}
