//! Generating text with a language model.

use anyhow::ensure;
use rillgraph::generate::{FinishReason, Generator, Request, Sampling};
use rillgraph::{ErrorKind, Result, Streamer};

use crate::description::{CONFIG, GENERATION_CONFIG};
use crate::error::reported;
use crate::{ChatTemplate, DecodeStream, Message, Task, TextModel, Tokenizer};

impl TextModel {
    /// Compiles a language model for [`rillgraph::generate`]. Its streams are limited to the positions of `config.json`.
    pub fn streamer(&self) -> Result<Streamer> {
        reported(ErrorKind::Config, || {
            ensure!(
                self.task == Task::Generate,
                "this is no language model: its task is to {}, and not to predict the next token",
                self.task.name()
            );
            let streamer = Streamer::new(&self.model.program, &self.model.scope, [self.task.output()])?;
            Ok(match self.description().positions()? {
                Some(positions) => streamer.with_max_length(positions),
                None => streamer,
            })
        })
    }

    /// The tokens that end a text or a reply: those of `generation_config.json`, of `config.json` and of its tokenizer.
    pub fn stop_tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        reported(ErrorKind::Format, || {
            let mut tokens = Vec::from_iter(tokenizer.eos_token());
            for file in [GENERATION_CONFIG, CONFIG] {
                tokens.extend(self.description().settings(file)?.ids("eos_token_id")?);
            }
            tokens.sort_unstable();
            tokens.dedup();
            Ok(tokens)
        })
    }
}

/// How much text to generate, and how its tokens are chosen.
#[derive(Clone, Debug)]
#[must_use]
pub struct GenerateOptions {
    max_tokens: usize,
    sampling: Sampling,
    stop_texts: Vec<String>,
}

impl GenerateOptions {
    /// Generates at most this many tokens, each the likeliest one.
    pub fn new(max_tokens: usize) -> Self {
        Self { max_tokens, sampling: Sampling::greedy(), stop_texts: Vec::new() }
    }

    /// Chooses the tokens in this way.
    pub fn sampling(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }

    /// Ends the text just before the first place where it has `text`. There may be several stop texts.
    pub fn stop_at(mut self, text: &str) -> Self {
        self.stop_texts.push(text.to_owned());
        self
    }
}

/// What a [`TextGenerator`] has generated.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The text, without the prompt and without a stop token or stop text.
    pub text: String,
    /// The generated tokens, including a stop token or those of a stop text.
    pub tokens: Vec<u32>,
    /// Why the text ends here.
    pub finish_reason: FinishReason,
}

/// A language model that turns a prompt into text. Threads may share one.
///
/// For batches, beams, cancellation, or text while it is generated, use [`rillgraph::generate`] with
/// [`TextModel::streamer`] and a [`DecodeStream`].
///
/// ```no_run
/// use rillgraph::generate::Sampling;
/// use rillgraph_text::{GenerateOptions, Message, TextGenerator, TextModel};
///
/// let model = TextGenerator::new(TextModel::load("hf:HuggingFaceTB/SmolLM2-135M-Instruct")?)?;
/// println!("{}", model.complete("The capital of France is", &GenerateOptions::new(20))?.text);
///
/// let options = GenerateOptions::new(50).sampling(Sampling::with_temperature(0.7).seed(1));
/// println!("{}", model.chat(&[Message::user("Name a fruit.")], &options)?.text);
/// # Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Debug)]
pub struct TextGenerator {
    streamer: Streamer,
    tokenizer: Tokenizer,
    stop_tokens: Vec<u32>,
    /// A model that has no usable template can still complete texts.
    template: Result<ChatTemplate>,
}

impl TextGenerator {
    /// Compiles the model. It is an error if its task is not [`Task::Generate`].
    pub fn new(model: TextModel) -> Result<Self> {
        let streamer = model.streamer()?;
        let tokenizer = model.tokenizer()?;
        Ok(Self { streamer, stop_tokens: model.stop_tokens(&tokenizer)?, tokenizer, template: model.chat_template() })
    }

    /// Lets each call use at most this many threads. The default is all cores.
    pub fn with_threads(self, threads: usize) -> Self {
        Self { streamer: self.streamer.with_threads(threads), ..self }
    }

    /// The text that follows `prompt`, up to a [stop token](TextModel::stop_tokens) or the limit of `options`.
    pub fn complete(&self, prompt: &str, options: &GenerateOptions) -> Result<Completion> {
        self.generate(&self.tokenizer.encode_prompt(prompt)?, options)
    }

    /// The assistant's reply to a conversation. It is an error if the model has no [chat template](ChatTemplate).
    pub fn chat(&self, messages: &[Message], options: &GenerateOptions) -> Result<Completion> {
        let template = self.template.as_ref().map_err(Clone::clone)?;
        self.generate(&template.encode(&self.tokenizer, messages)?, options)
    }

    fn generate(&self, prompt: &[u32], options: &GenerateOptions) -> Result<Completion> {
        let request = Request::new(prompt, options.max_tokens).sampling(options.sampling.clone());
        let mut generator = Generator::new(&self.streamer)?;
        generator.add(request.stop_tokens(self.stop_tokens.clone()))?;
        let decoder = DecodeStream::new(&self.tokenizer, prompt)?;
        let mut decoder = options.stop_texts.iter().try_fold(decoder, |decoder, text| decoder.stop_at(text))?;
        let (mut text, mut tokens) = (String::new(), Vec::new());
        loop {
            for (_, token) in generator.step()? {
                let token = token?;
                tokens.push(token.id);
                if token.finish_reason != Some(FinishReason::StopToken) {
                    text += &decoder.push(token.id)?;
                }
                if let Some(finish_reason) =
                    decoder.is_stopped().then_some(FinishReason::StopText).or(token.finish_reason)
                {
                    return Ok(Completion { text: text + &decoder.finish()?, tokens, finish_reason });
                }
            }
        }
    }
}
