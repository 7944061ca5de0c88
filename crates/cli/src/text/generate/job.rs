//! The model and the settings that the options ask for.

use anyhow::{Context, Result, ensure};
use rillgraph::generate::{BeamSearch, Request, Sampling};
use rillgraph::{DType, NO_FEEDS, Steps, Streamer};
use rillgraph_recipe::with_program;
use rillgraph_text::{ChatTemplate, DecodeStream, Message, Task, TextModel, Tokenizer, Tokens, feeds};
use serde_json::Value as Json;

use super::completion::Completion;
use crate::console;
use crate::generate::{Arguments, Cache};

/// A language model that is ready for prompts.
pub(super) struct Job<'a> {
    arguments: &'a Arguments,
    pub(super) streamer: Streamer,
    tokenizer: Tokenizer,
    /// Present with `--chat`.
    template: Option<ChatTemplate>,
    sampling: Sampling,
    stop_tokens: Vec<u32>,
}

impl<'a> Job<'a> {
    pub(super) fn new(arguments: &'a Arguments) -> Result<Self> {
        let sampling = sampling(arguments)?;
        let mut text = TextModel::load(&arguments.model)?;
        text.unpad_report().into_iter().for_each(console::note);
        if let Some(adapter) = &arguments.adapter {
            text = text.with_adapters(adapter)?;
        }
        ensure!(
            *text.task() == Task::Generate,
            "this is no language model: its task is to {}\n  hint: generating needs a decoder whose class is \
             …ForCausalLM or GPT2LMHeadModel, or one that `train --task generate` has written",
            text.task().name()
        );
        let template = arguments.chat.then(|| text.chat_template()).transpose()?;
        let text = narrowed(text, arguments)?;

        // Each of the two takes a noticeable part of the time to the first token.
        let (streamer, tokenizer) = std::thread::scope(|scope| {
            let helper = (arguments.threads != Some(1)).then(|| scope.spawn(|| ready_streamer(&text, arguments)));
            let tokenizer = text.tokenizer();
            let joined = helper.map(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            (joined.unwrap_or_else(|| ready_streamer(&text, arguments)), tokenizer)
        });
        let (streamer, tokenizer) = (streamer?, tokenizer?);

        let mut stop_tokens = if arguments.ignore_eos { Vec::new() } else { text.stop_tokens(&tokenizer)? };
        // Special tokens are left out of the text, so they could not be found there.
        stop_tokens.extend(arguments.stop.iter().filter_map(|stop| tokenizer.special_token(stop)));
        Ok(Self { arguments, streamer, tokenizer, template, sampling, stop_tokens })
    }

    /// The tokens of a prompt. It is an error if the model cannot continue them.
    pub(super) fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        ensure!(!prompt.is_empty(), "the prompt is empty");
        let tokens = match &self.template {
            Some(template) => {
                let system = self.arguments.system.as_deref().map(Message::system);
                let json: Json = serde_json::from_str(prompt).unwrap_or_default();
                let messages = conversation(&json)?.unwrap_or_else(|| vec![Message::user(prompt)]);
                template.encode(&self.tokenizer, &Vec::from_iter(system.into_iter().chain(messages)))?
            }
            None => self.tokenizer.encode_prompt(prompt)?,
        };
        let (length, positions) = (tokens.len(), self.streamer.max_length().unwrap_or(usize::MAX));
        ensure!(length > 0, "the prompt has no tokens");
        ensure!(length <= positions, "the prompt has {length} tokens, but the model has only {positions} positions");
        Ok(tokens)
    }

    /// The request for the prompt of a row, which counts from 0.
    pub(super) fn request(&self, prompt: &[u32], row: u64) -> Request {
        // With a stride of 1, the rows of `--seed 1` would repeat the draws of `--seed 0`, one row earlier.
        const SEED_STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

        let sampling = self.sampling.clone().seed(self.arguments.seed.wrapping_add(row.wrapping_mul(SEED_STRIDE)));
        Request::new(prompt, self.arguments.max_tokens as usize)
            .stop_tokens(self.stop_tokens.clone())
            .sampling(sampling)
    }

    /// A completion that has no tokens yet.
    pub(super) fn completion(&self, prompt: &[u32]) -> Result<Completion<'_>> {
        let decoder = DecodeStream::new(&self.tokenizer, prompt)?;
        let decoder = self.arguments.stop.iter().try_fold(decoder, |decoder, stop| decoder.stop_at(stop))?;
        Ok(Completion::new(decoder, prompt.len()))
    }

    pub(super) fn has_beams(&self) -> bool {
        self.arguments.beams > 1
    }

    /// Finishes a completion with the best hypothesis of a beam search.
    pub(super) fn search(&self, prompt: &[u32], completion: &mut Completion<'_>) -> Result<()> {
        let best = BeamSearch::new(self.arguments.beams.into()).run(&self.streamer, self.request(prompt, 0))?.remove(0);
        let mut tokens = best.tokens.iter().zip(1..);
        tokens.try_for_each(|(&id, count)| {
            completion.push(id, (count == best.tokens.len()).then_some(best.finish_reason))
        })
    }
}

/// The messages, if this is a list that starts with an object that has a role.
fn conversation(json: &Json) -> Result<Option<Vec<Message>>> {
    let Some(messages) = json.as_array().filter(|_| json[0].get("role").is_some()) else { return Ok(None) };
    let read = |message: &Json| Some(Message::new(message["role"].as_str()?, message["content"].as_str()?));
    let messages = messages.iter().map(read).collect::<Option<_>>();
    messages.map(Some).context("each message of a conversation needs a `role` and a `content` that are strings")
}

/// The compiled model, whose weights a run without any step has prepacked.
fn ready_streamer(text: &TextModel, arguments: &Arguments) -> Result<Streamer> {
    let mut streamer = text.streamer()?;
    if let Some(threads) = arguments.threads {
        streamer = streamer.with_threads(threads.into());
    }
    if arguments.kv_cache == Cache::F16 {
        streamer = streamer.with_cache_dtype(DType::F16)?;
    }
    let no_steps = feeds(&text.model().program, &[Tokens::default()])?;
    streamer.run(&mut [streamer.open(NO_FEEDS)?], no_steps.iter(), Steps::All)?;
    Ok(streamer)
}

fn sampling(arguments: &Arguments) -> Result<Sampling> {
    let Arguments { temperature, top_k, top_p, repetition_penalty, beams, .. } = *arguments;
    let mut sampling = Sampling::with_temperature(temperature).repetition_penalty(repetition_penalty);
    if let Some(k) = top_k {
        sampling = sampling.top_k(k as usize);
    }
    if let Some(p) = top_p {
        sampling = sampling.top_p(p);
    }
    sampling.check()?;
    ensure!(beams == 1 || temperature == 0.0, "--beams draws nothing, so it cannot go with a --temperature above 0");
    if temperature == 0.0 && (top_k.is_some() || top_p.is_some()) {
        console::warn("--top-k and --top-p change nothing without a --temperature above 0");
    }
    Ok(sampling)
}

/// The model in the precision of `--precision`.
fn narrowed(text: TextModel, arguments: &Arguments) -> Result<TextModel> {
    if !arguments.precision.is_narrow() {
        return arguments.precision.conversion().map(|_| text);
    }
    let whole = text.into_model();
    let mut model = with_program(&whole, &whole.program.pruned([Task::Generate.output()])?, &whole.scope);
    drop(whole);
    arguments.precision.apply(&mut model.program, &mut model.scope)?;
    Ok(TextModel::from_model(model)?)
}
