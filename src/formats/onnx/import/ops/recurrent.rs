//! RNN, GRU and LSTM.

use super::Node;
use super::activation::activation;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::build::exact_shape;
use crate::formats::build::recurrent::{Activation, Cell, Kind, to_padded, to_sequences};
use crate::ir::{Dim, Var};

table! { n;
    RNN "activations activation_alpha activation_beta clip direction=forward|reverse|bidirectional hidden_size layout" => n.widened(|n| layer(n, &["Tanh"], &Cell::sweep, |_| Kind::Plain))?;
    GRU "activations activation_alpha activation_beta clip direction=forward|reverse|bidirectional hidden_size layout linear_before_reset" => n.widened(gru)?;
    LSTM "activations activation_alpha activation_beta clip direction=forward|reverse|bidirectional hidden_size layout input_forget" => n.widened(|n| lstm(n, &Cell::sweep))?;
}

fn gru<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    layer(n, &["Sigmoid", "Tanh"], &Cell::sweep, |_| Kind::Gru {
        order: [1, 0, 2],
        resets_product: n.flag("linear_before_reset", false),
    })
}

pub(super) fn lstm<'g>(n: &Node<'_, '_, 'g>, sweep: Sweep<'_, 'g>) -> Result<Vec<Var<'g>>> {
    let is_coupled = n.flag("input_forget", false);
    let peepholes = |direction| n.optional(7).map(|all| of_direction(all, 0, direction));
    layer(n, &["Sigmoid", "Tanh", "Tanh"], sweep, |direction| Kind::Lstm {
        order: [0, 2, 3, 1],
        peepholes: peepholes(direction),
        is_coupled,
        projection: None,
    })
}

fn of_direction(x: Var<'_>, axis: isize, direction: usize) -> Var<'_> {
    x.slice(axis, direction..=direction).squeeze(axis)
}

/// The activations of each direction, in the order of a [`Cell`]. `usual` are the names of those of one direction.
fn activations<'g>(n: &Node<'_, '_, 'g>, usual: &[&str], directions: usize) -> Result<Vec<[Activation<'g>; 3]>> {
    let names = n.texts("activations").unwrap_or_else(|| usual.repeat(directions));
    ensure!(names.len() >= usual.len() * directions, Format, "needs {} activations for each direction", usual.len());
    let [mut alphas, mut betas] = ["activation_alpha", "activation_beta"]
        .map(|name| n.floats(name).unwrap_or_default().iter().map(|&it| f64::from(it)));
    let all = names.iter().map(|name| activation(name, &mut || alphas.next(), &mut || betas.next()));
    let all = all.collect_dyn::<Result<Vec<_>>>()?;
    let of_direction = |own: &[Activation<'g>]| std::array::from_fn(|which| own[which.min(own.len() - 1)].clone());
    Ok(all.chunks_exact(usual.len()).map(of_direction).collect_dyn())
}

/// Runs a cell over sequences, as [`Cell::sweep`] does.
pub(super) type Sweep<'a, 'g> = &'a dyn Fn(&Cell<'g>, Var<'g>, &[Var<'g>], bool) -> Result<(Var<'g>, Vec<Var<'g>>)>;

/// `usual` are the activations of a direction, and `kind` gives its cell.
fn layer<'g>(
    n: &Node<'_, '_, 'g>,
    usual: &[&str],
    sweep: Sweep<'_, 'g>,
    kind: impl Fn(usize) -> Kind<'g>,
) -> Result<Vec<Var<'g>>> {
    let g = n.g();
    let [x, wx, wh] = n.first()?;
    let is_batch_first = n.flag("layout", false);
    let x = if is_batch_first { x } else { x.moved(1, 0) };
    let ([batch, steps, _], [count, _, hidden]) = (exact_shape(x)?, exact_shape(wh)?);
    let reversals = match n.text("direction") {
        "reverse" => &[true][..],
        "bidirectional" => &[false, true],
        _ => &[false],
    };
    let fits = count == reversals.len().into() && n.int("hidden_size").is_none_or(|size| Dim::integer(size) == hidden);
    ensure!(fits, Format, "the weight {} does not fit the direction and the hidden size", wh.ty());
    let activations = activations(n, usual, reversals.len())?;

    let rows = to_sequences(x, n.optional(4))?;
    let state_axis = isize::from(is_batch_first);
    let mut outputs = Vec::new();
    let mut ends = vec![Vec::new(); if usual.len() == 3 { 2 } else { 1 }];
    for (direction, &reverse) in reversals.iter().enumerate() {
        let own = |x: Var<'g>| of_direction(x, 0, direction);
        let cell = Cell {
            kind: kind(direction),
            weights: [own(wx), own(wh)],
            biases: n.optional(3).map_or([None; 2], |both| own(both).split(0).map(Some)),
            activations: activations[direction].clone(),
            clip: n.float("clip"),
        };
        let start = |index| {
            n.optional(index)
                .map_or_else(|| x.new_zeros([&batch, &hidden]), |all| of_direction(all, state_axis, direction))
        };
        let (output, last) = sweep(&cell, rows, &(5..5 + ends.len()).map(start).collect_dyn::<Vec<_>>(), reverse)?;
        outputs.push(to_padded(output, [batch.clone(), steps.clone()]));
        // As in ONNX Runtime, an empty sequence ends in zeros.
        let ended = |last| n.optional(4).map_or(last, |lengths| lengths.greater(0.0).unsqueeze(1).select(last, 0.0));
        for (ends, last) in ends.iter_mut().zip(last) {
            ends.push(ended(last));
        }
    }
    let y = g.stack(2, &outputs);
    Ok([if is_batch_first { y } else { y.moved(0, 2) }]
        .into_iter()
        .chain(ends.iter().map(|ends| g.stack(state_axis, ends)))
        .collect_dyn())
}
