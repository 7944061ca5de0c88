//! What is to be generated, and when that ends.

use super::model::LanguageModel;
use super::sampling::Sampling;
use crate::error::{Result, ensure};
use crate::{NO_FEEDS, Stream};

/// A prompt to continue, for a [`Generator`](super::Generator) or a [`BeamSearch`](super::BeamSearch).
#[derive(Debug)]
#[must_use]
pub struct Request {
    prompt: Vec<u32>,
    limits: Limits,
    sampling: Sampling,
    /// The stream that the prompt continues, and the tokens that it has been fed.
    start: Option<(Stream, Vec<u32>)>,
}

/// Why a token is the last of its sequence. If several reasons hold, it is the first of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FinishReason {
    /// It is one of the request's [stop tokens](Request::stop_tokens).
    StopToken,
    /// The request has as many new tokens as it asked for.
    MaxTokens,
    /// The model has no position left for it; see [`Streamer::max_length`](crate::Streamer::max_length).
    MaxLength,
    /// The text has reached one of its stop texts. This module sees only tokens, so only `rillgraph-text` gives this reason.
    StopText,
}

impl Request {
    /// Asks for at most `max_tokens` tokens after the prompt, which must have at least one. They are chosen greedily.
    pub fn new(prompt: impl Into<Vec<u32>>, max_tokens: usize) -> Self {
        let limits = Limits { max_tokens, stop_tokens: Vec::new(), room: usize::MAX };
        Self { prompt: prompt.into(), limits, sampling: Sampling::greedy(), start: None }
    }

    /// Sets the tokens that end the sequence. One that is generated is given as its last token.
    pub fn stop_tokens(self, tokens: impl Into<Vec<u32>>) -> Self {
        Self { limits: Limits { stop_tokens: tokens.into(), ..self.limits }, ..self }
    }

    /// Sets how the tokens are chosen.
    pub fn sampling(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }

    /// Feeds the prompt to this stream, and not to a new one. It may have been [opened](crate::Streamer::open) with an
    /// encoder's input, or [forked](Stream::fork) from a prefix that several requests share.
    ///
    /// `earlier` are the tokens that the stream has been fed, which the repetition penalty counts. The prompt follows them.
    pub fn on_stream(self, stream: Stream, earlier: impl Into<Vec<u32>>) -> Self {
        Self { start: Some((stream, earlier.into())), ..self }
    }

    /// Checks all that could make a run fail later, where it would hold up the other requests of its batch.
    pub(super) fn start(self, model: &LanguageModel<'_>) -> Result<Sequence> {
        let Self { prompt, mut limits, sampling, start } = self;
        sampling.check()?;
        ensure!(limits.max_tokens > 0, Config, "a request must ask for at least one token");
        ensure!(!prompt.is_empty(), Feed, "the prompt has no tokens, but the model needs one to predict the next");
        let is_given = start.is_some();
        let (stream, mut tokens) = match start {
            Some(start) => start,
            None => {
                let hint = "open a stream with the inputs of the sequence, and give it to `Request::on_stream`";
                let needs_inputs = model.streamer.static_inputs().next().is_some();
                let opened = model.streamer.open(NO_FEEDS);
                (opened.map_err(|error| if needs_inputs { error.hint(hint) } else { error })?, Vec::new())
            }
        };
        let (fed, given) = (stream.len(), tokens.len());
        ensure!(fed == given, Feed, "the stream has been fed {fed} tokens, but {given} are given as its earlier ones");
        tokens.extend(&prompt);
        if let Some(positions) = model.streamer.max_length() {
            let length = tokens.len();
            ensure!(
                length <= positions,
                Feed,
                "the prompt has {length} tokens, but the model has {positions} positions"
            );
            // The last token is never fed, so it needs no position.
            limits.room = (positions - length).saturating_add(1);
        }
        model.check_prompt(&stream, &prompt, is_given)?;
        Ok(Sequence { stream, prompt_length: tokens.len(), tokens, limits, sampling })
    }
}

/// What ends a sequence.
#[derive(Debug)]
pub(super) struct Limits {
    max_tokens: usize,
    pub(super) stop_tokens: Vec<u32>,
    /// How many tokens can be generated before the model's positions run out.
    room: usize,
}

impl Limits {
    /// Whether `token` ends a sequence that has `generated` new tokens with it.
    pub(super) fn finish_reason(&self, token: u32, generated: usize) -> Option<FinishReason> {
        if self.stop_tokens.contains(&token) {
            Some(FinishReason::StopToken)
        } else if generated >= self.max_tokens {
            Some(FinishReason::MaxTokens)
        } else {
            (generated >= self.room).then_some(FinishReason::MaxLength)
        }
    }
}

/// A request that has been checked, and has a stream.
#[derive(Debug)]
pub(super) struct Sequence {
    pub(super) stream: Stream,
    /// The prompt, with any tokens before it, and then those that have been generated.
    pub(super) tokens: Vec<u32>,
    /// How many of `tokens` were given.
    pub(super) prompt_length: usize,
    pub(super) limits: Limits,
    pub(super) sampling: Sampling,
}

impl Sequence {
    /// The tokens that the stream has not been fed yet.
    pub(super) fn unfed(&self) -> &[u32] {
        &self.tokens[self.stream.len()..]
    }

    pub(super) fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_length
    }
}
