//! ONNX Runtime's rotary embeddings. Their input is `[batch, heads, steps, width]` or `[batch, steps, heads · width]`.

use super::Node;
use super::transformer::{rotated, split_heads};
use crate::error::{Result, ensure, error};
use crate::formats::build::{exact_shape, fixed, iota, item};
use crate::ir::{Dim, Var};

table! { n in "com.microsoft.";
    // ONNX Runtime ignores the `scale` of this op.
    RotaryEmbedding "interleaved=0|1 num_heads rotary_embedding_dim is_packed_batching scale" => n.widened(rotary)?;
    MRotaryEmbedding "interleaved=0|1 num_heads rotary_embedding_dim is_packed_batching scale mrope_section mrope_layout=0|1" => n.widened(multimodal)?;
}

/// Turns the first input. `look_up` gives the rows of a table of cosines or sines as `[batch, steps, pairs]`.
fn turned<'g>(n: &Node<'_, '_, 'g>, look_up: &dyn Fn(Var<'g>) -> Var<'g>) -> Result<Var<'g>> {
    let [x, _, cos, sin] = n.first()?;
    let [_, pairs] = exact_shape(cos)?;
    let (heads_axis, by_head) = match (x.ty().rank(), n.int("num_heads").filter(|&heads| heads > 0)) {
        (4, _) => (1, x),
        (_, Some(_)) => (2, split_heads(x, n.count("num_heads")?)?),
        (_, None) => (2, split_heads(x, fixed(&x.dim(-1))? / (2 * fixed(&pairs)?).max(1))?),
    };
    let width = n.int("rotary_embedding_dim").filter(|&size| size > 0).map_or(by_head.dim(3), Dim::integer);
    let tables =
        [cos, sin].map(|table| look_up(table.conform_axis(1, &width.quotient(2), "rotary")).unsqueeze(heads_axis));
    Ok(rotated(by_head, tables, n.flag("interleaved", false))?.reshaped(x.ty().shape()))
}

/// The positions are `[batch, steps]`, or just the first.
fn rotary<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, given] = n.first()?;
    let positions = if given.ty().rank() < 2 { (item(given) + x.indices_along(-2)).unsqueeze(0) } else { given };
    turned(n, &|table| table.gather(positions))
}

/// Each step has a time, a row and a column, as `[3, batch, steps]`. Each pair of features turns by one of these.
fn multimodal<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [_, positions, cos] = n.first()?;
    exact_shape::<3>(positions)?;
    let [times, rows, columns] = n.counts("mrope_section")?[..] else {
        return Err(error!(Format, "`mrope_section` must have three sizes"));
    };
    let count = Dim::from(times + rows + columns);
    ensure!(cos.dim(-1) == count, Format, "`mrope_section` does not add up to the width of {}", cos.ty());
    let pairs = iota(n.g(), &count);
    let [is_row, is_column] = if n.flag("mrope_layout", false) {
        [(1.0, rows), (2.0, columns)].map(|(place, len)| (pairs % 3.0).equal(place) & pairs.less(3.0 * len as f64))
    } else {
        [times, times + rows].map(|start| pairs.greater_equal(start as f64))
    };
    let scale = n.float("scale").unwrap_or(1.0);
    turned(n, &|table| {
        let [time, row, column] = table.gather(positions.conform_axis(0, &3.into(), "rotary")).split(0);
        is_column.select(column, is_row.select(row, time)).squeeze(0) * scale
    })
}
