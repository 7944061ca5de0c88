//! Recurrent layers over padded batches, as loops over their real steps.

use std::rc::Rc;

use super::{exact_shape, iota, size};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::ir::ops::Take;
use crate::ir::{Dim, Var};

/// An elementwise function, which may have captured parameters such as a slope.
pub(in crate::formats) type Activation<'g> = Rc<dyn Fn(Var<'g>) -> Var<'g> + 'g>;

/// The steps of `[batch, steps, width]` as sequences, of which only `lengths` count if they are given.
pub(in crate::formats) fn to_sequences<'g>(x: Var<'g>, lengths: Option<Var<'g>>) -> Result<Var<'g>> {
    let [batch, steps, width] = exact_shape(x)?;
    Ok(match lengths {
        Some(lengths) => x.sequence_unpad(lengths),
        None => {
            let lengths = size(x.guard(), &steps).stretch(std::slice::from_ref(&batch), x, "rnn");
            x.reshaped(&[batch * steps, width]).with_lengths(lengths)
        }
    })
}

/// Sequences as `[batch, steps, width]`, with zeros after the end of each.
pub(in crate::formats) fn to_padded<'g>(rows: Var<'g>, [batch, steps]: [Dim; 2]) -> Var<'g> {
    let positions = iota(rows.guard(), &steps).stretch(&[batch, steps], rows, "rnn");
    rows.apply_with(Take { depths: [1, 0], is_checked: false }, positions)
}

#[derive(Clone, Copy)]
pub(in crate::formats) enum Kind<'g> {
    Plain,
    Gru {
        /// The places of the reset and update gates, and of the candidate.
        order: [usize; 3],
        /// Whether the reset gate scales `h` after its matmul, and not `h` itself.
        resets_product: bool,
    },
    Lstm {
        /// The places of the input and forget gates, the candidate and the output gate.
        order: [usize; 4],
        /// What the cell adds to the input, output and forget gates, side by side.
        peepholes: Option<Var<'g>>,
        /// Whether the forget gate is one minus the input gate.
        is_coupled: bool,
        /// A matrix that maps the output to a narrower `h`, with a row for each element of that.
        projection: Option<Var<'g>>,
    },
}

/// One direction of one layer.
pub(in crate::formats) struct Cell<'g> {
    pub(in crate::formats) kind: Kind<'g>,
    /// From the input and from `h`, with a row for each gate of each unit.
    pub(in crate::formats) weights: [Var<'g>; 2],
    pub(in crate::formats) biases: [Option<Var<'g>>; 2],
    /// That of the gates, of the candidate and of the cell. A plain one has only the first.
    pub(in crate::formats) activations: [Activation<'g>; 3],
    /// The limit of what goes into the first two.
    pub(in crate::formats) clip: Option<f64>,
}

impl<'g> Cell<'g> {
    /// Runs over sequences from the `starts` of its memories, `h` first. Gives each `h`, and their ends.
    pub(in crate::formats) fn sweep(
        &self,
        rows: Var<'g>,
        starts: &[Var<'g>],
        reverse: bool,
    ) -> Result<(Var<'g>, Vec<Var<'g>>)> {
        self.require_memories(starts)?;
        Ok(rows.guard().rnn(reverse, |rnn| {
            let x = rnn.step_rows(rows);
            let memories: Vec<_> = starts.iter().map(|&start| rnn.memory_from(start)).collect_dyn();
            let next = self.step(x, &memories.iter().map(|memory| memory.previous()).collect_dyn::<Vec<_>>());
            for (memory, &next) in memories.iter().zip(&next) {
                memory.update(next);
            }
            (rnn.output(next[0]), memories.iter().map(|memory| memory.last()).collect_dyn())
        }))
    }

    pub(in crate::formats) fn require_memories(&self, starts: &[Var<'g>]) -> Result<()> {
        let memories = 1 + usize::from(matches!(self.kind, Kind::Lstm { .. }));
        ensure!(starts.len() == memories, Type, "needs {memories} initial states, not {}", starts.len());
        Ok(())
    }

    /// The next values of its memories.
    pub(in crate::formats) fn step(&self, x: Var<'g>, memories: &[Var<'g>]) -> Vec<Var<'g>> {
        let h = memories[0];
        let [wx, wh] = self.weights;
        let [bx, bh] = self.biases;
        let linear = |x: Var<'g>, w: Var<'g>, b: Option<Var<'g>>| b.into_iter().fold(x.matmul(w.t()), |y, b| y + b);
        let activate =
            |which: usize, x: Var<'g>| self.activations[which](self.clip.map_or(x, |limit| x.clamp(-limit, limit)));
        let both = || linear(x, wx, bx.into_iter().chain(bh).reduce(|a, b| a + b)) + linear(h, wh, None);
        match self.kind {
            Kind::Plain => vec![activate(0, both())],
            Kind::Gru { order, resets_product } => {
                let gates = |x: Var<'g>, axis| order.map(|place| x.split::<3>(axis)[place]);
                let [xr, xz, xn] = gates(linear(x, wx, bx), 1);
                let [hr, hz, hn] = gates(linear(h, wh, bh), 1);
                let reset = activate(0, xr + hr);
                let from_h = if resets_product {
                    reset * hn
                } else {
                    linear(reset * h, gates(wh, 0)[2], bh.map(|b| gates(b, 0)[2]))
                };
                let candidate = activate(1, xn + from_h);
                vec![candidate + activate(0, xz + hz) * (h - candidate)]
            }
            Kind::Lstm { order, peepholes, is_coupled, projection } => {
                let gates = both().split::<4>(1);
                let peepholes = peepholes.map(|all| all.split::<3>(0));
                let [i, f, candidate, o] = order.map(|place| gates[place]);
                let gate =
                    |x: Var<'g>, place: usize, c: Var<'g>| activate(0, peepholes.map_or(x, |it| x + it[place] * c));
                let input = gate(i, 0, memories[1]);
                let forget = if is_coupled { 1.0 - input } else { gate(f, 2, memories[1]) };
                let c = forget * memories[1] + input * activate(1, candidate);
                let output = gate(o, 1, c) * self.activations[2](c);
                vec![projection.map_or(output, |weight| linear(output, weight, None)), c]
            }
        }
    }
}
