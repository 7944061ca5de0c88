//! Ops that read one position of each sequence, such as the first token, which may turn out to be padding.
//!
//! A run finds out from the mask which sequences they read padding of, and keeps all positions of those.

use super::layout::{Layout, Place};
use super::sources::Sources;
use crate::ir::ops::{ScatterAdd, Size};
use crate::ir::{Dim, Node, Op, Value, Var};
use crate::tensor::DType;

/// How a node chooses positions of its first operand.
pub(super) enum Read {
    /// It slices out this position.
    Slice(Dim),
    /// It looks up one position for all sequences, in `[time, batch, ..]`.
    Shared(Value),
    /// It looks up rows of `[batch*time, ..]`.
    Flat(Value),
    /// It looks up items of each sequence in `[batch, time*stride, ..]`.
    PerSequence { indices: Value, stride: Dim },
}

impl Read {
    /// What a node reads, and the layout of its operand.
    pub(super) fn of(sources: &Sources<'_>, node: &Node) -> Option<(Read, Layout)> {
        let Sources { block, grid, .. } = sources;
        let shape = block.types[*node.operands.first()?].shape();
        let time_major = || (*shape.first()? == grid.time && *shape.get(1)? == grid.batch).then(|| grid.on_axes(1, 0));
        let indices = || node.operands.get(1).copied().filter(|&indices| is_cheap(sources, indices));
        let count = || block.types[node.operands[1]].count();
        match &node.op {
            Op::Slice(slice) if block.types[node.results[0]].shape()[slice.axis].is_one() => {
                let layout = grid.leading(shape).or_else(time_major)?;
                let is_known = layout.time_axis() == Some(slice.axis) && !slice.bounds[0].is_computed();
                is_known.then(|| (Read::Slice(slice.bounds[0].clone()), layout))
            }
            Op::Gather(_) if count().is_one() && time_major().is_some() => {
                Some((Read::Shared(indices()?), time_major()?))
            }
            Op::Gather(_) if count() == grid.batch && shape[0] == grid.positions() => {
                Some((Read::Flat(indices()?), grid.flattened()))
            }
            Op::Take(take) if take.depths == [0, 0] && shape[0] == grid.batch => {
                let stride = shape[1].divide(&grid.time).filter(|stride| count() == stride.clone() * &grid.batch)?;
                let layout = Layout { time: Some(Place { axis: 1, stride: stride.clone() }), ..grid.on_axes(0, 1) };
                Some((Read::PerSequence { indices: indices()?, stride }, layout))
            }
            _ => None,
        }
    }

    /// Builds a `bool[batch]` that says which sequences it reads padding of. An index that is out of range reads none,
    /// and is left for the node itself to refuse.
    pub(super) fn hits_padding<'g>(&self, is_real: Var<'g>, compute: &mut dyn FnMut(Value) -> Var<'g>) -> Var<'g> {
        let g = is_real.guard();
        let [batch, time] = [is_real.dim(0), is_real.dim(1)];
        let size = |dim: &Dim| g.source(Size { dim: dim.clone(), dtype: DType::I64 });
        let is_padded = !is_real;
        let at = |position: Var<'g>| (is_padded & g.arange(&time).equal(position)).max_axis(1);
        match self {
            Read::Slice(position) => at(size(position)),
            &Read::Shared(index) => at(compute(index).reshaped(&[]).cast(DType::I64)),
            &Read::Flat(indices) => {
                let indices = compute(indices).reshaped(std::slice::from_ref(&batch)).cast(DType::I64);
                let indices = indices.maximum(0.0).minimum(size(&(batch.clone() * &time)) - 1.0);
                let hits = is_padded.flatten(0).gather(indices).cast(DType::F32);
                hits.apply_with(ScatterAdd { rows: batch }, indices / size(&time)).greater(0.0)
            }
            Read::PerSequence { indices, stride } => {
                let positions = compute(*indices).reshaped(&[batch, stride.clone()]) / size(stride);
                is_padded.pick(positions.maximum(0.0).minimum(size(&time) - 1.0)).max_axis(1)
            }
        }
    }
}

/// Whether indices are cheap to compute once more, before it is known which positions are kept.
fn is_cheap(sources: &Sources<'_>, indices: Value) -> bool {
    let is_ancestor = sources.block.ancestors([indices]);
    let mut nodes = sources.block.nodes.iter().filter(|node| node.results.iter().any(|&result| is_ancestor[result]));
    nodes.all(|Node { op, .. }| {
        let is_costly = matches!(op, Op::MatMul(_) | Op::Conv(_) | Op::Attention(_) | Op::Custom(_));
        !is_costly && !op.is_host_op() && op.body().is_none() && !op.dims().iter().any(Dim::is_computed)
    })
}
