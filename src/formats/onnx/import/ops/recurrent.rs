//! RNN, GRU and LSTM.

use std::rc::Rc;

use super::Node;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::build::exact_shape;
use crate::formats::build::recurrent::{Activation, Cell, Kind, to_padded, to_sequences};
use crate::ir::{Dim, Var};

table! { n;
    RNN "activations=Sigmoid|Tanh|Relu clip direction=forward|reverse|bidirectional hidden_size layout" => n.widened(|n| layer(n, &["Tanh"], |_| Kind::Plain))?;
    GRU "activations=Sigmoid|Tanh|Relu clip direction=forward|reverse|bidirectional hidden_size layout linear_before_reset" => n.widened(gru)?;
    LSTM "activations=Sigmoid|Tanh|Relu clip direction=forward|reverse|bidirectional hidden_size layout input_forget" => n.widened(lstm)?;
}

fn gru<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    layer(n, &["Sigmoid", "Tanh"], |_| Kind::Gru {
        order: [1, 0, 2],
        resets_product: n.flag("linear_before_reset", false),
    })
}

fn lstm<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let is_coupled = n.flag("input_forget", false);
    let peepholes = |direction| n.optional(7).map(|all| of_direction(all, 0, direction));
    layer(n, &["Sigmoid", "Tanh", "Tanh"], |direction| Kind::Lstm {
        order: [0, 2, 3, 1],
        peepholes: peepholes(direction),
        is_coupled,
        projection: None,
    })
}

fn of_direction(x: Var<'_>, axis: isize, direction: usize) -> Var<'_> {
    x.slice(axis, direction..=direction).squeeze(axis)
}

fn activation<'g>(name: &str) -> Activation<'g> {
    match name {
        "Sigmoid" => Rc::new(Var::sigmoid),
        "Relu" => Rc::new(Var::relu),
        _ => Rc::new(Var::tanh),
    }
}

/// `usual` are the activations of a direction, and `kind` gives its cell.
fn layer<'g>(n: &Node<'_, '_, 'g>, usual: &[&str], kind: impl Fn(usize) -> Kind<'g>) -> Result<Vec<Var<'g>>> {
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
    let names = n.texts("activations").unwrap_or_else(|| usual.repeat(2));
    ensure!(
        names.len() >= usual.len() * reversals.len(),
        Format,
        "needs {} activations for each direction",
        usual.len()
    );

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
            activations: std::array::from_fn(|which| {
                activation(names[direction * usual.len() + which.min(usual.len() - 1)])
            }),
            clip: n.float("clip"),
        };
        let start = |index| {
            n.optional(index)
                .map_or_else(|| x.new_zeros([&batch, &hidden]), |all| of_direction(all, state_axis, direction))
        };
        let (output, last) = cell.sweep(rows, &(5..5 + ends.len()).map(start).collect_dyn::<Vec<_>>(), reverse)?;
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
