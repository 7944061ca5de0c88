//! The linear-chain conditional random field.

use super::features;
use crate::error::{Result, ensure};
use crate::ir::{Init, Pool, Type, Var};
use crate::tensor::DType;

/// Scores each sequence of tags as a whole, on top of a score for each word and tag, `[seqs/words, tags]`.
///
/// Its parameters are the scores `transitions`, `[from, to]`, `start` and `end`, which begin at zero. A
/// score of `-inf` forbids a tag or a transition. Both methods use the same parameters, in the scope `crf`
/// unless it is named.
///
/// ```
/// # rillgraph::Program::new().guard(|g| {
/// let (scores, crf) = (g.input("scores", "f32[seqs/words, 9]"), rillgraph::nn::Crf::new());
/// (-crf.log_likelihood(scores, g.input("tags", "i64[seqs/words]")).mean()).named("loss");
/// crf.decode(scores).named("best");
/// # })?; Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Crf {
    name: Option<String>,
}

struct Chain<'g> {
    scores: Var<'g>,
    transitions: Var<'g>,
    start: Var<'g>,
    end: Var<'g>,
}

impl Crf {
    /// A layer that infers its number of tags.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the scope of its parameters.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()) }
    }

    fn chain<'g>(&self, scores: Var<'g>, ty: &Type) -> Result<Chain<'g>> {
        ty.require_ragged()?;
        let g = scores.guard();
        let tags = features(ty)?;
        ensure!(ty.rank() == 2 && tags > 0, Type, "expected `[seqs/words, tags]`");
        let parameter = |name, rank| g.shared_parameter(name, ty.with_shape(vec![tags; rank]), Init::Zeros);
        Ok(g.name_scope(self.name.as_deref().unwrap_or("crf"), || Chain {
            scores,
            transitions: parameter("transitions", 2),
            start: parameter("start", 1),
            end: parameter("end", 1),
        }))
    }

    /// The log-probability of each sequence's integer `tags`, `[seqs]`; zero for an empty one.
    #[track_caller]
    pub fn log_likelihood<'g>(&self, scores: Var<'g>, tags: Var<'g>) -> Var<'g> {
        scores.compose("crf", &[tags], |ty| {
            let chain = self.chain(scores, ty)?;
            ensure!(tags.ty().require_integer()?.may_have_shape(&ty.shape()[..1]), Type, "needs one tag for each row");
            let tags = tags.paired_with(&ty.shape()[..1], "crf")?.cast(DType::I64);
            let previous = tags.sequence_windows([-1]).squeeze(1);
            let entering =
                chain.is_first().select(chain.start.gather(tags), chain.transitions.gather(previous).pick(tags));
            let leaving = chain.end.gather(tags).sequence_pool(Pool::Last);
            let given = (scores.pick(tags) + entering).sequence_pool(Pool::Sum) + leaving;
            let (totals, _) = chain.sweep(|paths| (paths.logsumexp(2), None));
            Ok(scores.sequence_lengths().equal(0.0).select(0.0, given - totals.logsumexp(1)))
        })
    }

    /// The most probable tags of each sequence, by Viterbi's algorithm, as `i64[seqs/words]`.
    #[track_caller]
    pub fn decode<'g>(&self, scores: Var<'g>) -> Var<'g> {
        scores.compose("crf", &[], |ty| {
            let (best, origins) = self.chain(scores, ty)?.sweep(|paths| (paths.max_axis(2), Some(paths.argmax(2))));
            Ok(scores.guard().dynamic_rnn_reverse(|rnn| {
                let origins = rnn.step_rows(origins.unwrap_or(scores));
                let tag = rnn.memory_from(best.argmax(1));
                tag.update(origins.pick(tag.previous()));
                rnn.output(tag.previous())
            }))
        })
    }
}

impl<'g> Chain<'g> {
    fn is_first(&self) -> Var<'g> {
        self.scores.sequence_positions().equal(0.0)
    }

    /// Combines all paths that end in each tag, `[seqs, tags]`. At each step, `combine` reduces
    /// `[active, to, from]` over its last axis, and may give a value to collect.
    fn sweep(&self, combine: fn(Var<'g>) -> (Var<'g>, Option<Var<'g>>)) -> (Var<'g>, Option<Var<'g>>) {
        let row = self.start.ty();
        let is_first = self.is_first().unsqueeze(1);
        let (last, collected) = self.scores.guard().dynamic_rnn(|rnn| {
            let scores = rnn.step_rows(self.scores);
            let paths = rnn.memory(row);
            let (combined, collected) = combine(paths.previous().unsqueeze(1) + self.transitions.t());
            paths.update(rnn.step_rows(is_first).select(self.start, combined) + scores);
            (paths.last(), collected.map(|value| rnn.output(value)))
        });
        (last + self.end, collected)
    }
}
