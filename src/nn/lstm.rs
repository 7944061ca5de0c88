//! The LSTM, as an ordinary `dynamic_rnn` body.

use super::{features, uniform_by};
use crate::error::ensure;
use crate::ir::Var;

/// A stack of LSTMs over a batch of sequences, in one direction or both.
///
/// Each has the parameters `wx` `[inputs, 4·hidden]`, `wh` `[hidden, 4·hidden]` and `b`, in a scope
/// such as `lstm_0.l0.fwd` or `lstm_0.l1.bwd`. They start uniform within `±1 / sqrt(hidden)`. From
/// states of zero, a step computes
///
/// ```text
/// i, f, g, o = split(x·wx + b + h·wh)
/// c = sigmoid(f) * c + sigmoid(i) * tanh(g)
/// h = sigmoid(o) * tanh(c)
/// ```
///
/// ```
/// # rillgraph::Program::new().guard(|g| {
/// let words = g.input("words", "f32[sentences/words, 32]");
/// let lstm = rillgraph::nn::Lstm::new(50).layers(2).bidirectional().apply(words);
/// assert_eq!(lstm.steps.ty().to_string(), "f32[sentences/words, 100]");
/// assert_eq!(lstm.last.ty().to_string(), "f32[sentences, 100]");
/// # })?; Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lstm {
    hidden: usize,
    layers: usize,
    is_bidirectional: bool,
    name: Option<String>,
}

/// The results of the top layer of an [`Lstm`]. With two directions, the forward half comes first.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LstmOutput<'g> {
    /// `h` at each step, in the order of the input.
    pub steps: Var<'g>,
    /// `h` of each sequence once a direction has read all of it; zeros if it is empty.
    pub last: Var<'g>,
}

impl Lstm {
    /// One forward layer with states of this size.
    pub fn new(hidden: usize) -> Self {
        Self { hidden, layers: 1, is_bidirectional: false, name: None }
    }

    /// Stacks this many layers, each reading the steps of the one below.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// Gives each layer a second LSTM, which reads each sequence from its end.
    pub fn bidirectional(self) -> Self {
        Self { is_bidirectional: true, ..self }
    }

    /// Names the scope of its parameters.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Adds the layers, for `x` of type `[seqs/steps, inputs]`.
    #[track_caller]
    pub fn apply<'g>(&self, x: Var<'g>) -> LstmOutput<'g> {
        let g = x.guard();
        let x = x.compose("lstm", &[], |ty| {
            let (rows, _) = ty.require_ragged()?;
            ensure!(ty.rank() == 2 && rows.levels().len() == 1, Type, "expected `[seqs/steps, inputs]`");
            ensure!(self.layers > 0, Type, "needs at least one layer");
            features(ty).map(|_| x)
        });
        g.layer("lstm", self.name.as_deref(), || {
            let start = LstmOutput { steps: x, last: x };
            (0..self.layers).fold(start, |below, layer| g.scope(&format!("l{layer}"), || self.layer(below.steps)))
        })
    }

    fn layer<'g>(&self, x: Var<'g>) -> LstmOutput<'g> {
        let g = x.guard();
        let forward = g.scope("fwd", || self.direction(x, false));
        if !self.is_bidirectional {
            return forward;
        }
        let backward = g.scope("bwd", || self.direction(x, true));
        LstmOutput {
            steps: g.concat(1, [forward.steps, backward.steps]),
            last: g.concat(1, [forward.last, backward.last]),
        }
    }

    fn direction<'g>(&self, x: Var<'g>, reverse: bool) -> LstmOutput<'g> {
        let (guard, ty, hidden) = (x.guard(), x.ty(), self.hidden);
        let (inputs, gates) = (features(&ty).unwrap_or(0), hidden.saturating_mul(4));
        let parameter =
            |name, shape: &[usize]| guard.shared_parameter(name, ty.with_shape(shape.to_vec()), uniform_by(hidden));
        let (wx, wh, b) =
            (parameter("wx", &[inputs, gates]), parameter("wh", &[hidden, gates]), parameter("b", &[gates]));
        guard.rnn(reverse, |rnn| {
            let x = rnn.step_input(x);
            let (h, c) = (rnn.memory(ty.with_shape([hidden])), rnn.memory(ty.with_shape([hidden])));
            let [i, f, g, o] = (x.matmul(wx) + b + h.previous().matmul(wh)).split(1);
            let next_c = f.sigmoid() * c.previous() + i.sigmoid() * g.tanh();
            let next_h = o.sigmoid() * next_c.tanh();
            c.update(next_c);
            h.update(next_h);
            LstmOutput { steps: rnn.output(next_h), last: h.last() }
        })
    }
}
