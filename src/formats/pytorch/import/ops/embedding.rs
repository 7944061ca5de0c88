//! Lookups in tables of embeddings.

use super::Node;
use crate::Pool;
use crate::error::{Result, ensure, error};
use crate::formats::build::reduce::ReductionAxes;
use crate::formats::build::{exact_shape, layout, size};
use crate::ir::ops::ScatterAdd;
use crate::ir::{Dim, Var};
use crate::tensor::DType;

table! { n;
    "embedding" "weight indices padding_idx scale_grad_by_freq sparse" => embedding(n)?;
    "embedding_bag _embedding_bag _embedding_bag_forward_only" "weight indices offsets scale_grad_by_freq mode sparse per_sample_weights include_last_offset padding_idx" => bags(n)?;
    "embedding_renorm" "indices max_norm norm_type" => renormalized(n)?;
}

/// Which of the indices are that of the padding, if there is one, with an axis for the embedding.
fn is_padding<'g>(n: &Node<'_, '_, 'g>, indices: Var<'g>) -> Option<Var<'g>> {
    let padding = n.int("padding_idx").filter(|&padding| padding >= 0)?;
    Some(indices.equal(size(n.g(), &Dim::integer(padding))).unsqueeze(-1))
}

/// The row of the padding gets no gradient.
fn embedding<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let table = n.x()?;
    let mut rows = table.gather(n.tensor("indices")?);
    let indices = n.tensor("indices")?.cast(DType::I64);
    if n.flag("scale_grad_by_freq", false) {
        let counts = indices.fill_like(1.0).apply_with(ScatterAdd { rows: table.dim(0) }, indices).gather(indices);
        let frozen = rows.stop_gradient();
        rows = frozen + (rows - frozen) / counts.cast(rows.dtype()).unsqueeze(-1);
    }
    Ok(is_padding(n, indices).map_or(rows, |is_padding| is_padding.select(rows.stop_gradient(), rows)))
}

/// The sum, mean or maximum of the rows of each bag, without the padding. An empty bag gives zeros.
fn bags<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    ensure!(!n.flag("scale_grad_by_freq", false), Unsupported, "`scale_grad_by_freq` is not supported for bags");
    let mut indices = n.tensor("indices")?.cast(DType::I64);
    let mut bounds = n.tensor("offsets")?.cast(DType::I64);
    let ([mut total], [mut count]) = (exact_shape(indices)?, exact_shape(bounds)?);
    if n.flag("include_last_offset", false) {
        // Indices after the last offset are in no bag.
        count = count - 1;
        total = layout::narrow(bounds, 0, &count, &Dim::ONE).to_size("bags");
        indices = layout::narrow(indices, 0, &0.into(), &total);
    } else {
        bounds = n.g().concat(0, [bounds, size(n.g(), &total).unsqueeze(0)]);
    }
    let lengths = layout::narrow(bounds, 0, &Dim::ONE, &count) - layout::narrow(bounds, 0, &0.into(), &count);

    let mut rows = n.x()?.gather(indices).cast(n.dtype()?.widened());
    if n.has("per_sample_weights") {
        rows = rows * n.value("per_sample_weights")?.unsqueeze(1);
    }
    let is_padding = is_padding(n, indices);
    let pooled = |rows: Var<'g>, neutral: f64, pool: Pool| {
        is_padding.map_or(rows, |it| it.select(neutral, rows)).with_lengths(lengths).sequence_pool(pool)
    };
    let sizes = || pooled(rows.new_full([&total, &Dim::ONE], 1.0), 0.0, Pool::Sum);
    match n.int("mode").unwrap_or(0) {
        0 => Ok(pooled(rows, 0.0, Pool::Sum)),
        1 => Ok(pooled(rows, 0.0, Pool::Sum) / sizes().maximum(1.0)),
        2 => Ok(sizes().equal(0.0).select(0.0, pooled(rows, f64::NEG_INFINITY, Pool::Max))),
        mode => Err(error!(Format, "there is no mode {mode}")),
    }
}

/// The table, with the indexed rows scaled down to a greatest norm.
fn renormalized<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let table = n.y()?;
    let indices = n.tensor("indices")?;
    let rows = table.gather(indices);
    let norms = ReductionAxes::new(rows, Some(&[-1]), true)?.norm(rows, n.real("norm_type").unwrap_or(2.0));
    Ok(table.scatter(indices, super::reduce::limited(rows, norms, n.required("max_norm", n.real("max_norm"))?)))
}
