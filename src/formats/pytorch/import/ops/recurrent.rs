//! Recurrent layers and their cells.

use std::rc::Rc;

use super::Node;
use super::random::dropped;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::build::recurrent::{Activation, Cell, Kind, to_sequences};
use crate::formats::build::{exact_shape, shape};
use crate::ir::Var;

table! { n;
    "lstm gru rnn_tanh rnn_relu" "hx params has_biases num_layers dropout train bidirectional batch_first" => layers(n)?;
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell" "hx w_ih w_hh b_ih b_hh" => step(n)?;
}

fn cell<'g>(
    n: &Node<'_, '_, 'g>,
    weights: [Var<'g>; 2],
    biases: [Option<Var<'g>>; 2],
    projection: Option<Var<'g>>,
) -> Cell<'g> {
    let [sigmoid, tanh, relu]: [Activation<'g>; 3] = [Rc::new(Var::sigmoid), Rc::new(Var::tanh), Rc::new(Var::relu)];
    let (kind, first) = match () {
        () if n.is("lstm") => {
            (Kind::Lstm { order: [0, 1, 2, 3], peepholes: None, is_coupled: false, projection }, sigmoid)
        }
        () if n.is("gru") => (Kind::Gru { order: [0, 1, 2], resets_product: true }, sigmoid),
        () => (Kind::Plain, if n.is("relu") { relu } else { tanh.clone() }),
    };
    Cell { kind, weights, biases, activations: [first, tanh.clone(), tanh], clip: None }
}

fn step<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let cell = cell(n, [n.tensor("w_ih")?, n.tensor("w_hh")?], ["b_ih", "b_hh"].map(|name| n.optional(name)), None);
    let memories = n.tensors("hx");
    cell.require_memories(&memories)?;
    Ok(cell.step(n.x()?, &memories))
}

fn layers<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let g = n.g();
    let starts = n.tensors("hx");
    let params = n.tensors("params");
    let time_axis = usize::from(n.flag("batch_first", false));
    let depth = n.count("num_layers", 1)?;
    let directions = 1 + usize::from(n.flag("bidirectional", false));
    // Each direction of a layer has two weights, then two biases if there are any, then an LSTM's projection.
    let has_biases = n.flag("has_biases", true);
    let plain = if has_biases { 4 } else { 2 };
    let each = plain + usize::from(n.is("lstm") && params.len() > depth * directions * plain);
    ensure!(params.len() == depth * directions * each, Format, "needs {each} weights for each direction of a layer");
    exact_shape::<3>(n.x()?)?;
    let x = n.x()?.moved(time_axis, 1);
    let ([batch, steps, _], mut rows, mut ends) =
        (exact_shape(x)?, to_sequences(x, None)?, vec![Vec::new(); starts.len()]);
    for (layer, params) in params.chunks(directions * each).enumerate() {
        let rate = n.real("dropout").filter(|_| layer > 0 && n.flag("train", false)).unwrap_or(0.0);
        let ([inputs, _], mut outputs) = (dropped(rows, rate, shape(rows))?, Vec::new());
        for (direction, own) in params.chunks(each).enumerate() {
            let place = layer * directions + direction;
            let starts: Vec<_> = starts.iter().map(|all| all.slice(0, place..=place).squeeze(0)).collect_dyn();
            let biases = [2, 3].map(|at| has_biases.then(|| own[at]));
            let cell = cell(n, [own[0], own[1]], biases, own.get(plain).copied());
            let (output, last) = cell.sweep(inputs, &starts, direction == 1)?;
            outputs.push(output);
            ends.iter_mut().zip(last).for_each(|(ends, last)| ends.push(last));
        }
        rows = g.concat(1, outputs);
    }
    let y = rows.reshaped(&[batch, steps, rows.dim(-1)]).moved(1, time_axis);
    Ok([y].into_iter().chain(ends.iter().map(|ends| g.stack(0, ends))).collect_dyn())
}
