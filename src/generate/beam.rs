//! Beam search.

use super::logits::{Candidate, exponentiate, greatest, penalise, select_best, sum};
use super::model::{LanguageModel, PROMPT_BUDGET};
use super::request::{FinishReason, Limits, Request, Sequence};
use crate::error::{Result, ensure};
use crate::{CancelToken, Stream, Streamer};

/// Searches for the likeliest continuations of a prompt, by extending the best few at each step.
///
/// It follows `transformers` with its default of `early_stopping=False`. So it stops once it has `width` hypotheses, and no
/// unfinished sequence would beat the worst of them if it ended now.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct BeamSearch {
    width: usize,
    length_penalty: f64,
}

/// A finished sequence of a [`BeamSearch`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Hypothesis {
    /// The tokens after the prompt, with any stop token.
    pub tokens: Vec<u32>,
    /// The sum of their log-probabilities, divided by their number to the power of the length penalty.
    pub score: f64,
    /// Why it ends.
    pub finish_reason: FinishReason,
}

/// An unfinished sequence.
struct Beam {
    /// It has not been fed the last of `tokens`.
    stream: Stream,
    /// Those after the prompt.
    tokens: Vec<u32>,
    log_probability: f64,
}

/// A beam with one more token.
#[derive(Clone, Copy)]
struct Extension {
    beam: usize,
    token: u32,
    log_probability: f64,
}

impl BeamSearch {
    /// Keeps `width` sequences at each step.
    pub fn new(width: usize) -> Self {
        Self { width, length_penalty: 1.0 }
    }

    /// Sets the power of its length by which a sequence's log-probability is divided. With the default of 1, the score is
    /// the mean over the tokens. With 0 it is their sum, which favours short sequences.
    pub fn length_penalty(self, penalty: f64) -> Self {
        Self { length_penalty: penalty, ..self }
    }

    /// Gives at least one and at most `width` hypotheses, the best first.
    ///
    /// The streamer must be as for a [`Generator`](super::Generator::new). The request's [`Sampling`](super::Sampling) must
    /// be greedy. As in `transformers`, its repetition penalty applies to the log-probabilities.
    pub fn run(&self, streamer: &Streamer, request: Request) -> Result<Vec<Hypothesis>> {
        self.search(streamer, request, None)
    }

    /// Like [`run`](Self::run), but fails if `token` is cancelled or its deadline passes.
    pub fn run_cancellable(
        &self,
        streamer: &Streamer,
        request: Request,
        token: &CancelToken,
    ) -> Result<Vec<Hypothesis>> {
        self.search(streamer, request, Some(token))
    }

    fn search(&self, streamer: &Streamer, request: Request, cancel: Option<&CancelToken>) -> Result<Vec<Hypothesis>> {
        let Self { width, length_penalty } = *self;
        ensure!(width > 0, Config, "a beam search needs a width of at least 1");
        ensure!(length_penalty.is_finite(), Config, "the length penalty must be finite, but is {length_penalty}");
        let model = LanguageModel::new(streamer)?;
        let Sequence { mut stream, tokens: prompt, limits, sampling, .. } = request.start(&model)?;
        ensure!(sampling.temperature == 0.0, Config, "a beam search draws nothing, so it cannot have a temperature");

        let mut pieces = prompt[stream.len()..].chunks(PROMPT_BUDGET);
        let mut read_piece = |piece: &[u32]| model.run(&mut [&mut stream], &[piece], cancel);
        let first = read_piece(pieces.next().expect("the prompt has a token"))?;
        let mut logits = pieces.try_fold(first, |_, piece| read_piece(piece))?;

        let mut scorer = Scorer {
            prompt: &prompt,
            repetition_penalty: sampling.repetition_penalty as f32,
            // Even if a beam's best tokens are all the stop tokens, `width` others are left to go on with.
            count: width.saturating_add(limits.stop_tokens.len()),
            scores: Vec::new(),
            penalised: Vec::new(),
            best: Vec::new(),
        };
        let mut beams = vec![Beam { stream, tokens: Vec::new(), log_probability: 0.0 }];
        let mut finished = Vec::new();
        loop {
            let extensions = scorer.extensions(&beams, logits.as_slice::<f32>()?.chunks(model.vocabulary))?;
            let survivors = self.select(&extensions, &beams, &limits, &mut finished);
            let length = beams[0].tokens.len() + 1;
            let can_improve = |best: &Extension| {
                finished.get(width - 1).is_none_or(|worst| self.score(best.log_probability, length) > worst.score)
            };
            if !survivors.first().is_some_and(can_improve) {
                return Ok(finished);
            }
            beams = extend(beams, &survivors)?;
            let (mut streams, pieces): (Vec<_>, Vec<_>) =
                beams.iter_mut().map(|beam| (&mut beam.stream, &beam.tokens[length - 1..])).unzip();
            logits = model.run(&mut streams, &pieces, cancel)?;
        }
    }

    fn score(&self, log_probability: f64, length: usize) -> f64 {
        log_probability / (length as f64).powf(self.length_penalty)
    }

    /// Gives the best extensions that go on. One that ends joins `finished`, if it is among the best `width` of all.
    fn select(
        &self,
        extensions: &[Extension],
        beams: &[Beam],
        limits: &Limits,
        finished: &mut Vec<Hypothesis>,
    ) -> Vec<Extension> {
        let mut survivors = Vec::new();
        for (rank, extension) in extensions.iter().enumerate() {
            let earlier = &beams[extension.beam].tokens;
            match limits.finish_reason(extension.token, earlier.len() + 1) {
                None if survivors.len() < self.width => survivors.push(*extension),
                Some(finish_reason) if rank < self.width => {
                    let tokens = [earlier, &[extension.token][..]].concat();
                    finished.push(Hypothesis {
                        score: self.score(extension.log_probability, tokens.len()),
                        tokens,
                        finish_reason,
                    });
                }
                _ => {}
            }
        }
        finished.sort_by(|a, b| b.score.total_cmp(&a.score));
        finished.truncate(self.width);
        survivors
    }
}

/// Finds the best tokens for each beam, with buffers that are kept from step to step.
struct Scorer<'p> {
    prompt: &'p [u32],
    repetition_penalty: f32,
    /// How many tokens of each beam can matter.
    count: usize,
    scores: Vec<f32>,
    penalised: Vec<f32>,
    best: Vec<Candidate>,
}

impl Scorer<'_> {
    /// The extensions that can matter, the likeliest first. `rows` has the logits of each beam.
    fn extensions<'l>(&mut self, beams: &[Beam], rows: impl Iterator<Item = &'l [f32]>) -> Result<Vec<Extension>> {
        let mut extensions = Vec::new();
        for (index, (beam, logits)) in beams.iter().zip(rows).enumerate() {
            let greatest = greatest(logits)?;
            exponentiate(logits.iter().copied(), greatest, 1.0, &mut self.scores);
            let log_total = sum(&self.scores).ln() as f32;
            self.scores.clear();
            self.scores.extend(logits.iter().map(|logit| logit - greatest - log_total));
            let scores = if self.repetition_penalty == 1.0 {
                &self.scores
            } else {
                let seen = self.prompt.iter().chain(&beam.tokens);
                penalise(&self.scores, seen, self.repetition_penalty, &mut self.penalised);
                &self.penalised
            };
            select_best(scores, self.count, &mut self.best);
            ensure!(!self.best.is_empty(), Nan, "the repetition penalty leaves no token possible");
            extensions.extend(self.best.iter().map(|candidate| Extension {
                beam: index,
                token: candidate.index as u32,
                log_probability: beam.log_probability + f64::from(candidate.value),
            }));
        }
        extensions.sort_unstable_by(|a, b| {
            b.log_probability.total_cmp(&a.log_probability).then((a.beam, a.token).cmp(&(b.beam, b.token)))
        });
        Ok(extensions)
    }
}

/// The beams of the next step. The last child of a beam takes over its stream, and only the others fork it.
fn extend(beams: Vec<Beam>, survivors: &[Extension]) -> Result<Vec<Beam>> {
    let mut children = vec![Vec::new(); beams.len()];
    survivors.iter().for_each(|extension| children[extension.beam].push(extension));
    let child = |stream, mut tokens: Vec<u32>, extension: &Extension| {
        tokens.push(extension.token);
        Beam { stream, tokens, log_probability: extension.log_probability }
    };
    let mut next = Vec::with_capacity(survivors.len());
    for (parent, children) in beams.into_iter().zip(children) {
        let Some((last, others)) = children.split_last() else { continue };
        for extension in others {
            next.push(child(parent.stream.fork()?, parent.tokens.clone(), extension));
        }
        next.push(child(parent.stream, parent.tokens, last));
    }
    Ok(next)
}
