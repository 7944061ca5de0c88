//! LSTMs, GRUs and plain RNNs, as ordinary `dynamic_rnn` bodies.

mod cell;
mod exchange;

use self::cell::{Cell, Weights};
use super::features;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::ir::ops::Fill;
use crate::ir::{Dim, Init, Type, Var};

/// A stack of recurrent layers over the innermost sequences of a batch, in one direction or both.
///
/// Each direction of each layer has the parameters `wx` `[inputs, gates·hidden]`, `wh`
/// `[hidden, gates·hidden]` and `b`, in a scope such as `lstm_0.l0.fwd` or `gru_0.l1.bwd`. They start
/// uniform within `±1 / sqrt(hidden)`. The steps are PyTorch's:
///
/// ```text
/// lstm   i, f, g, o = split(x·wx + b + h·wh)
///        c = sigmoid(f) * c + sigmoid(i) * tanh(g);  h = sigmoid(o) * tanh(c)
/// gru    xr, xz, xn = split(x·wx + b);  hr, hz, hn = split(h·wh)
///        n = tanh(xn + sigmoid(xr + hr) * (hn + bn));  h = n + sigmoid(xz + hz) * (h - n)
/// tanh   h = tanh(x·wx + b + h·wh), and likewise for relu
/// ```
///
/// The *state* of a batch is one value, `[seqs, layers·directions, hidden]`. That of an LSTM is twice as
/// wide, and `split(-1)` gives `[h, c]`.
///
/// ```
/// # rillgraph::Program::new().guard(|g| {
/// let words = g.input("words", "f32[sentences/words, 32]");
/// let lstm = rillgraph::nn::Recurrent::lstm(50).layers(2).bidirectional().apply(words);
/// assert_eq!(lstm.steps.ty().to_string(), "f32[sentences/words, 100]");
/// assert_eq!(lstm.last.ty().to_string(), "f32[sentences, 100]");
/// assert_eq!(lstm.state.ty().to_string(), "f32[sentences, 4, 100]");
/// # })?; Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Recurrent {
    cell: Cell,
    hidden: usize,
    layers: usize,
    directions: &'static [&'static str],
    dropout: f64,
    learns_start: bool,
    name: Option<String>,
}

/// The results of a [`Recurrent`]. With two directions, the forward one comes first.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RecurrentOutput<'g> {
    /// `h` of the top layer at each step, in the order of the input.
    pub steps: Var<'g>,
    /// `h` of the top layer once a direction has read all of a sequence; its start if that is empty.
    pub last: Var<'g>,
    /// The final state of all layers.
    pub state: Var<'g>,
}

impl Recurrent {
    fn new(cell: Cell, hidden: usize) -> Self {
        Self { cell, hidden, layers: 1, directions: &["fwd"], dropout: 0.0, learns_start: false, name: None }
    }

    /// One forward LSTM with this many units.
    pub fn lstm(hidden: usize) -> Self {
        Self::new(Cell::Lstm, hidden)
    }

    /// One forward GRU with this many units.
    pub fn gru(hidden: usize) -> Self {
        Self::new(Cell::Gru, hidden)
    }

    /// One forward plain RNN with this many `tanh` units.
    pub fn tanh(hidden: usize) -> Self {
        Self::new(Cell::Tanh, hidden)
    }

    /// One forward plain RNN with this many `relu` units.
    pub fn relu(hidden: usize) -> Self {
        Self::new(Cell::Relu, hidden)
    }

    /// Stacks this many layers, each reading the steps of the one below. With none, the steps are the
    /// input, and `last` is its last row.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// Gives each layer a second direction, which reads each sequence from its end.
    pub fn bidirectional(self) -> Self {
        Self { directions: &["fwd", "bwd"], ..self }
    }

    /// Sets the rate of dropout between layers.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Starts from the parameters `h0` and, for an LSTM, `c0`, rather than from zeros.
    pub fn learned_start(self) -> Self {
        Self { learns_start: true, ..self }
    }

    /// Names the scope of its parameters.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Adds the layers, for `x` of type `[seqs/steps, inputs]`. Any outer levels stay.
    #[track_caller]
    pub fn apply<'g>(&self, x: Var<'g>) -> RecurrentOutput<'g> {
        self.over_sequences(x, None)
    }

    /// Like [`apply`](Self::apply), from a given state.
    #[track_caller]
    pub fn apply_from<'g>(&self, x: Var<'g>, state: Var<'g>) -> RecurrentOutput<'g> {
        self.over_sequences(x, Some(state))
    }

    /// Takes one step on `x` of type `[seqs, inputs]`, as a decoder does, and gives the top layer's `h`
    /// and the next state. To share the parameters of [`apply`](Self::apply), name the layer.
    #[track_caller]
    pub fn step<'g>(&self, x: Var<'g>, state: Var<'g>) -> (Var<'g>, Var<'g>) {
        let output = self.stack(
            x,
            Some(state),
            |ty| {
                ensure!(self.directions.len() == 1, Type, "cannot take one step in both directions");
                Ok((ty.dim(0)?.clone(), x))
            },
            |weights, x, starts, _| {
                let memories = weights.step(x, &starts.into_iter().flatten().collect_dyn::<Vec<_>>());
                (memories[0], memories)
            },
        );
        (output.steps, output.state)
    }

    /// The state that [`apply`](Self::apply) starts from, for as many sequences as `like` has rows, in its
    /// dtype. With a learned start, the layer must have a name.
    #[track_caller]
    pub fn initial_state<'g>(&self, like: Var<'g>) -> Var<'g> {
        let g = like.guard();
        let op = self.cell.name();
        like.compose(op, &[], |ty| {
            let whole = self.state_type(ty.require_float()?, ty.dim(0)?)?;
            if !self.learns_start || self.layers == 0 {
                return Ok(like.beside(Fill::exactly(whole, 0.0)?, &[]));
            }
            ensure!(self.name.is_some(), Name, "a learned start can only be shared under a name");
            let names = self
                .places()
                .flat_map(|(.., place)| self.cell.starts().iter().map(move |start| format!("{place}.{start}")));
            let starts: Vec<_> =
                names.map(|name| g.shared_parameter(&name, ty.with_shape([self.hidden]), Init::Zeros)).collect_dyn();
            Ok(g.concat(0, starts).reshaped(&whole.shape()[1..]).stretch(whole.shape(), like, op))
        })
    }

    fn state_type(&self, ty: &Type, batch: &Dim) -> Result<Type> {
        let sizes = [Dim::from(self.layers) * self.directions.len(), Dim::from(self.hidden) * self.cell.starts().len()];
        let ty = ty.with_shape([batch.clone()].into_iter().chain(sizes));
        ty.require_sane().map(|()| ty)
    }

    #[track_caller]
    fn over_sequences<'g>(&self, x: Var<'g>, state: Option<Var<'g>>) -> RecurrentOutput<'g> {
        let batch = |ty: &Type| Ok((ty.require_ragged()?.1.clone(), x.sequence_pool(crate::Pool::Last)));
        self.stack(x, state, batch, |weights, x, starts, reverse| {
            x.guard().rnn(reverse, |rnn| {
                let row = Type::new(x.dtype(), [self.hidden]);
                let x = rnn.step_rows(x);
                let memory =
                    |start: Option<_>| start.map_or_else(|| rnn.memory(row.clone()), |start| rnn.memory_from(start));
                let memories: Vec<_> = starts.into_iter().map(memory).collect_dyn();
                let next = weights.step(x, &memories.iter().map(|memory| memory.previous()).collect_dyn::<Vec<_>>());
                for (memory, &next) in memories.iter().zip(&next) {
                    memory.update(next);
                }
                (rnn.output(next[0]), memories.iter().map(|memory| memory.last()).collect_dyn())
            })
        })
    }

    /// Builds all layers. `batch` gives the number of sequences, and `last` for no layers. `run` applies one
    /// direction from the starts of its memories, reversed or not, and gives its output and last memories.
    #[track_caller]
    fn stack<'g>(
        &self,
        x: Var<'g>,
        state: Option<Var<'g>>,
        batch: impl FnOnce(&Type) -> Result<(Dim, Var<'g>)>,
        run: impl Fn(&Weights<'g>, Var<'g>, Vec<Option<Var<'g>>>, bool) -> (Var<'g>, Vec<Var<'g>>),
    ) -> RecurrentOutput<'g> {
        let g = x.guard();
        let op = self.cell.name();
        let hidden = self.hidden;
        let mut output = RecurrentOutput { steps: x, last: x, state: x };
        let state = x.compose(op, state.as_slice(), |ty| {
            let count;
            (count, output.last) = batch(ty)?;
            ensure!(ty.rank() == 2, Type, "expected a row of inputs for each step");
            ensure!((0.0..=1.0).contains(&self.dropout), Type, "the dropout must be 0 to 1, not {}", self.dropout);
            let whole = self.state_type(ty, &count)?;
            let mut inputs = features(ty)?;
            let fits =
                state.is_none_or(|state| state.dtype() == ty.dtype() && state.ty().may_have_shape(whole.shape()));
            ensure!(fits, Type, "the state must be {whole}");
            let given = state.map(|state| state.conform(whole.shape(), op).flatten(1));

            let mut finals = Vec::new();
            let start = |name, number: usize| match given {
                Some(given) => Some(given.slice(1, number * hidden..(number + 1) * hidden)),
                None => self.learns_start.then(|| {
                    g.shared_parameter(name, ty.with_shape([hidden]), Init::Zeros).stretch(
                        &[count.clone(), hidden.into()],
                        x,
                        op,
                    )
                }),
            };
            g.layer(op, self.name.as_deref(), || {
                for layer in (0..self.layers).take_while(|_| !g.has_failed()) {
                    let below = output.steps.dropout(if layer > 0 { self.dropout } else { 0.0 });
                    let direction = |(index, direction)| {
                        g.name_scope(&format!("l{layer}.{direction}"), || {
                            let weights = Weights::new(g, self.cell, ty.dtype(), [inputs, hidden]);
                            let starts =
                                self.cell.starts().iter().zip(finals.len()..).map(|(name, number)| start(name, number));
                            let (steps, memories) = run(&weights, below, starts.collect_dyn(), index == 1);
                            finals.extend(&memories);
                            (steps, memories[0])
                        })
                    };
                    let (steps, last): (Vec<_>, Vec<_>) = self.directions.iter().enumerate().map(direction).unzip();
                    (output.steps, output.last) = (g.concat(1, steps), g.concat(1, last));
                    inputs = hidden.saturating_mul(self.directions.len());
                }
            });
            Ok(if finals.is_empty() {
                self.initial_state(output.last)
            } else {
                g.concat(1, finals).reshaped(whole.shape())
            })
        });
        if g.has_failed() {
            RecurrentOutput { steps: state, last: state, state }
        } else {
            RecurrentOutput { state, ..output }
        }
    }
}
