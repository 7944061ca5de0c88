//! A running batch of requests.

use std::fmt;

use super::model::{LanguageModel, PROMPT_BUDGET};
use super::request::{FinishReason, Request, Sequence};
use super::sampling::Sampler;
use crate::error::Result;
use crate::{CancelToken, Streamer};

/// Generates tokens for a batch of requests, which may join and leave between any two steps.
///
/// A request gets the same tokens whatever else is in the batch. The [module](super) has examples.
pub struct Generator<'s> {
    model: LanguageModel<'s>,
    prompt_budget: usize,
    /// In the order in which they were added.
    running: Vec<(RequestId, Sequence)>,
    next_id: u64,
    sampler: Sampler,
}

/// Names a request within its [`Generator`]. A later request has a greater id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(u64);

/// A token that has been generated.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its index in the vocabulary.
    pub id: u32,
    /// If it is the last of its request, the reason. The request has then left the batch.
    pub finish_reason: Option<FinishReason>,
}

impl fmt::Debug for Generator<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator").field("requests", &self.len()).finish_non_exhaustive()
    }
}

impl<'s> Generator<'s> {
    /// An empty batch. The streamer must have one step input, of integers `[seqs/steps]`, and its first output must be
    /// logits `[seqs/steps, vocabulary]` of any float dtype.
    pub fn new(streamer: &'s Streamer) -> Result<Self> {
        let model = LanguageModel::new(streamer)?;
        Ok(Self { model, prompt_budget: PROMPT_BUDGET, running: Vec::new(), next_id: 0, sampler: Sampler::default() })
    }

    /// Lets a step read at most this many tokens of prompts, which is 256 by default and at least 1. A smaller budget
    /// needs less memory, and delays the other requests less. The tokens that are generated are the same.
    #[must_use]
    pub fn with_prompt_budget(self, tokens: usize) -> Self {
        Self { prompt_budget: tokens.max(1), ..self }
    }

    /// Lets a request join the batch. It is an error if a setting is out of its range, or if the prompt is empty, is longer
    /// than the model's positions or has a token that the model does not know.
    pub fn add(&mut self, request: Request) -> Result<RequestId> {
        let id = RequestId(self.next_id);
        self.running.push((id, request.start(&self.model)?));
        self.next_id += 1;
        Ok(id)
    }

    /// Ends a request early, and closes its stream. It returns whether the request was still in the batch.
    pub fn remove(&mut self, request: RequestId) -> bool {
        let before = self.len();
        self.running.retain(|(id, _)| *id != request);
        self.len() < before
    }

    /// How many requests are in the batch.
    pub fn len(&self) -> usize {
        self.running.len()
    }

    /// Whether all requests have ended.
    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    /// Runs the model once, and gives the next token of each request whose whole prompt it has read by now.
    ///
    /// If the run fails, as when the cache is full, nothing has changed and the step can be tried again. If a request's
    /// logits have a NaN, it gets an error of the kind [`Nan`](crate::ErrorKind::Nan) in place of its token and leaves the
    /// batch, while the others go on.
    pub fn step(&mut self) -> Result<Vec<(RequestId, Result<Token>)>> {
        self.advance(None)
    }

    /// Like [`step`](Self::step), but fails and changes nothing if `token` is cancelled or its deadline passes.
    pub fn step_cancellable(&mut self, token: &CancelToken) -> Result<Vec<(RequestId, Result<Token>)>> {
        self.advance(Some(token))
    }

    fn advance(&mut self, cancel: Option<&CancelToken>) -> Result<Vec<(RequestId, Result<Token>)>> {
        let mut budget = self.prompt_budget;
        let (mut members, mut streams, mut pieces) = (Vec::new(), Vec::new(), Vec::new());
        for (index, (_, sequence)) in self.running.iter_mut().enumerate() {
            let mut count = sequence.unfed().len();
            if sequence.generated() == 0 {
                count = count.min(budget);
                budget -= count;
            }
            if count > 0 {
                members.push(index);
                pieces.push(&sequence.tokens[sequence.stream.len()..][..count]);
                streams.push(&mut sequence.stream);
            }
        }
        if members.is_empty() {
            return Ok(Vec::new());
        }
        let logits = self.model.run(&mut streams, &pieces, cancel)?;

        let mut tokens = Vec::with_capacity(members.len());
        let mut ended = Vec::new();
        for (index, logits) in members.into_iter().zip(logits.as_slice::<f32>()?.chunks(self.model.vocabulary)) {
            let (request, sequence) = &mut self.running[index];
            if !sequence.unfed().is_empty() {
                continue;
            }
            let chosen = self.sampler.choose(logits, &sequence.sampling, &sequence.tokens, sequence.generated());
            let token = chosen.map(|id| {
                sequence.tokens.push(id);
                Token { id, finish_reason: sequence.limits.finish_reason(id, sequence.generated()) }
            });
            if !matches!(token, Ok(Token { finish_reason: None, .. })) {
                ended.push(*request);
            }
            tokens.push((*request, token));
        }
        self.running.retain(|(id, _)| ended.binary_search(id).is_err());
        Ok(tokens)
    }
}
