//! Simplifying the ops that only move elements. Transposes move later, to where they cancel or join a matmul.

use super::Simplifier;
use crate::erased::{IteratorExt, SliceExt};
use crate::ir::ops::{
    Binary, Broadcast, Concat, Depthwise, Factor, Fill, Gather, GatherAlong, Iota, MatMul, OpDef, Reduce, Reshape,
    RightLayout, Size, Slice, Take, Transpose, WindowPool,
};
use crate::ir::{Dim, Op, Type, Var, Vars};
use crate::passes::fold::filled_with;
use crate::passes::lower::{channels_last_order, suits_planar_kernel};
use crate::tensor::{DType, Scalar};

/// The transpose that gave `x`, with its operand.
fn transposed(x: Var<'_>) -> Option<(Transpose, Var<'_>)> {
    if let (Op::Transpose(transpose), source) = x.producer()? { Some((transpose, source[0])) } else { None }
}

/// If all parts of a concatenation along a later axis but one are zeros: that one, and the size of those before it.
fn zero_padded<'g>(axis: usize, parts: &[Var<'g>]) -> Option<(Var<'g>, Dim)> {
    let is_zero = |part: &Var<'g>| filled_with(*part) == Some(Scalar::of(part.dtype(), 0.0));
    let place = parts.iter().position(|part| !is_zero(part))?;
    let before = parts[..place].iter().fold(Dim::from(0), |size, part| size + part.dim(axis as isize));
    (axis > 0 && parts[place + 1..].iter().all(is_zero)).then_some((parts[place], before))
}

impl<'g> Simplifier<'_, 'g> {
    /// `f(transpose(a), transpose(b))` becomes `transpose(f(a, b))`, so that the transposes between
    /// two convolutions meet and cancel. Fills and broadcasts are made in the other order too.
    ///
    /// `f` is elementwise, or is a slice or concatenation of values with more than two axes.
    pub(super) fn before_transpose(self, op: &Op, operands: &[Var<'g>]) -> Option<Var<'g>> {
        let (transpose, source) = operands.iter().find_map(|&x| transposed(x))?;
        let op = match op {
            Op::Slice(_) | Op::Concat(_) if transpose.order.len() == 2 || transpose.order[0] != 0 => return None,
            Op::Slice(slice) => Slice { axis: transpose.order[slice.axis], ..slice.clone() }.into(),
            Op::Concat(concat) => Concat { axis: transpose.order[concat.axis] }.into(),
            elementwise => elementwise.clone(),
        };
        let inverse = transpose.inverse();
        let undo = |&x: &Var<'g>| {
            let shape: Vec<_> = inverse.order.iter().map(|&axis| x.ty().shape()[axis].clone()).collect_dyn();
            match x.producer()? {
                (Op::Transpose(own), inner) if own == transpose => Some(inner[0]),
                (Op::Fill(fill), _) => Some(source.beside(Fill { ty: fill.ty.with_shape(&shape), ..fill }, &[])),
                (Op::Broadcast(broadcast), inner) if broadcast.requirements(&[&inner[0].ty()]).is_empty() => {
                    let mut small = vec![Dim::ONE; shape.len() - inner[0].ty().rank()];
                    small.extend_from_slice(inner[0].ty().shape());
                    let small = self.build(inverse.clone(), &[self.build(Reshape { shape: small }, &inner)]);
                    Some(self.build(Broadcast { shape }, &[small]))
                }
                _ => None,
            }
        };
        let operands: Vars<'g> = operands.iter().map(undo).collect_dyn::<Option<_>>()?;
        Some(self.build(transpose, &[self.build(op, &operands)]))
    }

    /// `reshape(f(x))·c` becomes `reshape(f(x)·c)`, where it fuses with `f`. Attention scales its heads in this way.
    pub(super) fn scale_before_reshape(self, op: &Op, operands: &[Var<'g>]) -> Option<Var<'g>> {
        let (Op::Binary(Binary::Mul | Binary::Div), &[x, factor]) = (op, operands) else { return None };
        let value = filled_with(factor).filter(|_| self.is_for_kernels && x.dtype().is_float())?;
        let (reshape @ Op::Reshape(_), source) = x.producer()? else { return None };
        source[0].producer().filter(|(inner, _)| inner.is_elementwise() || inner.is_matmul())?;
        Some(self.build(reshape, &[self.build(op.clone(), &[source[0], source[0].fill_like(value.real())])]))
    }

    /// `gather(transpose(x), i)` becomes a transpose of a gather along another axis of `x`.
    pub(super) fn gather_before_transpose(self, table: Var<'g>, indices: Var<'g>) -> Option<Var<'g>> {
        let (Transpose { order }, source) = transposed(table).filter(|_| self.is_for_kernels)?;
        let (axis, rank) = (order[0], indices.ty().rank());
        // Only a first axis can be ragged, or count the running sequences of a loop.
        let has_rows = indices.ty().shape().first().is_some_and(Dim::is_ragged) || indices.ty().mentions_active();
        (axis == 0 || !has_rows).then_some(())?;
        let gather = if axis == 0 { Op::from(Gather) } else { GatherAlong::axis(axis).into() };
        let others = order[1..].iter().map(|&other| if other < axis { other } else { other + rank - 1 });
        let order = (axis..axis + rank).chain(others).collect_dyn();
        Some(self.build(Transpose { order }, &[self.build(gather, &[source, indices])]))
    }

    /// Gathers along different axes, each by a vector, become one.
    pub(super) fn merge_gathers(self, outer: &GatherAlong, operands: &[Var<'g>]) -> Option<Var<'g>> {
        let (Op::GatherAlong(inner), sources) = operands[0].producer()? else { return None };
        self.joined_gather([(outer, &operands[1..]), (&inner, &sources[1..])], sources[0])
    }

    /// A pad with zeros of what is already padded along another axis becomes one gather, which passes over the data once.
    pub(super) fn merge_pads(self, concat: &Concat, parts: &[Var<'g>]) -> Option<Var<'g>> {
        let (padded, before) = zero_padded(concat.axis, parts).filter(|_| self.is_for_kernels)?;
        let as_gather = |axis: usize, parts: &[Var<'g>], before: &Dim| {
            let size = parts.iter().fold(Dim::from(0), |size, part| size + part.dim(axis as isize));
            let [places, first] =
                [Op::from(Iota { size, restarts: false }), Size { dim: before.clone(), dtype: DType::I64 }.into()];
            (
                GatherAlong { is_checked: false, ..GatherAlong::axis(axis) },
                [self.g.source(places) - self.g.source(first)],
            )
        };
        let (inner, indices, source) = match padded.producer()? {
            (Op::GatherAlong(inner), sources) => (inner, Vars::from(&sources[1..]), sources[0]),
            (Op::Concat(inner), parts) => {
                let (source, before) = zero_padded(inner.axis, &parts)?;
                let (gather, indices) = as_gather(inner.axis, &parts, &before);
                (gather, Vars::from(&indices[..]), source)
            }
            _ => return None,
        };
        let (outer, outer_indices) = as_gather(concat.axis, parts, &before);
        self.joined_gather([(&outer, &outer_indices), (&inner, &indices)], source)
    }

    /// One gather of `table` that does what two do, each of which is given with its indices.
    fn joined_gather(self, gathers: [(&GatherAlong, &[Var<'g>]); 2], table: Var<'g>) -> Option<Var<'g>> {
        let [is_checked, other] = gathers.map(|(gather, _)| gather.is_checked);
        let pairs =
            gathers.into_iter().flat_map(|(gather, indices)| gather.axes.iter().copied().zip(indices.iter().copied()));
        let mut pairs: Vec<_> = pairs.collect_dyn();
        pairs.sort_dyn_by_key(|pair| pair.0);
        let are_vectors = pairs.iter().all(|(_, indices)| indices.dtype() == DType::I64 && indices.ty().rank() == 1);
        (is_checked == other && are_vectors && pairs.is_sorted_by(|a, b| a.0 < b.0)).then_some(())?;
        let operands: Vars<'g> = [table].into_iter().chain(pairs.iter().map(|pair| pair.1)).collect_dyn();
        Some(self.g.emit(GatherAlong { axes: pairs.iter().map(|pair| pair.0).collect_dyn(), is_checked }, &operands)[0])
    }

    /// A lookup within each row becomes one along axis 1, if all rows have the same positions.
    pub(super) fn take_as_gather(self, take: Take, x: Var<'g>, positions: Var<'g>) -> Option<Var<'g>> {
        let (Op::Broadcast(Broadcast { shape }), small) = positions.producer()? else { return None };
        // Without rows, a gather would check positions that the lookup never sees.
        let has_rows = shape[0].fixed().is_some_and(|rows| rows > 0);
        let is_shared = take.depths == [0, 0] && take.is_checked && small[0].ty().shape() == &shape[1..];
        (has_rows && is_shared).then(|| self.build(GatherAlong::axis(1), &[x, small[0]]))
    }

    /// Pools or convolves images as planes if they would have to be transposed first, and transposes the result instead.
    pub(super) fn window_before_transpose(self, op: &Op, operands: &[Var<'g>]) -> Option<Var<'g>> {
        let (transpose, planes) = transposed(operands[0])?;
        (transpose.order == channels_last_order(planes.ty().rank())).then_some(())?;
        let result = match (op, operands) {
            (Op::WindowPool(pool), [_]) if pool.axis == 1 && suits_planar_kernel(planes, &pool.window_axes) => {
                planes.apply(WindowPool { axis: 2, ..pool.clone() })
            }
            (Op::Depthwise(Depthwise(conv)), &[_, weight])
                if conv.gives == Factor::Output && suits_planar_kernel(planes, &conv.window_axes) =>
            {
                let window = conv.window_axes.iter().map(|axis| axis.size);
                let shape = [conv.groups, 1].into_iter().chain(window).map(Dim::from).collect_dyn();
                let by_channel = self.build(Transpose { order: vec![1, 0] }, &[weight]);
                planes.apply_with(conv.clone(), self.build(Reshape { shape }, &[by_channel]))
            }
            _ => return None,
        };
        Some(self.build(transpose, &[result]))
    }

    /// `reduce(transpose(x))` becomes `transpose(reduce(x))`, for a reduction of one axis.
    ///
    /// It does not apply if that axis is the last in only one of the two layouts. The last axis is summed in another
    /// order, so the bits would depend on whether a host op lies between the transpose and the reduction.
    pub(super) fn reduce_before_transpose(self, reduce: &Reduce, x: Var<'g>) -> Option<Var<'g>> {
        let (Transpose { mut order }, source) = transposed(x)?;
        let (&[axis], false) = (&reduce.axes[..], reduce.keep) else { return None };
        let last = order.len() - 1;
        ((axis == last) == (order[axis] == last)).then_some(())?;
        let axis = order.remove(axis);
        for other in order.iter_mut() {
            *other -= usize::from(*other > axis);
        }
        Some(self.build(Transpose { order }, &[self.build(Reduce { axes: vec![axis], ..*reduce }, &[source])]))
    }

    /// Removes a reshape, broadcast, slice or transpose that changes nothing, or merges it with the one before it.
    pub(super) fn movement(self, op: &Op, x: Var<'g>, ty: &Type) -> Option<Var<'g>> {
        match op {
            Op::StopGradient(_) => return Some(x),
            Op::Reshape(_) | Op::Conform(_) | Op::Broadcast(_) | Op::Slice(_) if x.ty() == *ty => {
                return Some(x);
            }
            Op::Transpose(transpose) if transpose.order.is_sorted() => return Some(x),
            _ => {}
        }
        let merged = x.producer().and_then(|(inner, sources)| self.merge_movement(op, &inner, sources));
        merged.or_else(|| {
            let Op::Transpose(transpose) = op else { return None };
            // Moving only axes of size 1 is a reshape. The transpose of a matrix stays, since a matmul can absorb it.
            let moved = transpose.order.iter().zip(ty.shape()).filter(|(_, size)| !size.is_one());
            let is_reshape = ty.rank() > 2 && moved.map(|(axis, _)| axis).is_sorted();
            is_reshape.then(|| self.build(Reshape { shape: ty.shape().to_vec() }, &[x]))
        })
    }

    fn merge_movement(self, op: &Op, inner: &Op, sources: Vars<'g>) -> Option<Var<'g>> {
        let source = *sources.first()?;
        match (op, inner) {
            (Op::Reshape(_), Op::Reshape(_)) => Some(self.build(op.clone(), &[source])),
            (Op::Broadcast(_), Op::Broadcast(_)) if inner.def().requirements(&[&source.ty()]).is_empty() => {
                Some(self.build(op.clone(), &[source]))
            }
            (Op::Transpose(outer), Op::Transpose(inner)) => {
                let order = outer.order.iter().map(|&axis| inner.order[axis]).collect_dyn();
                Some(self.build(Transpose { order }, &[source]))
            }
            // A reshape of only the axes before the matrices goes first, so that the transpose can meet another.
            (Op::Reshape(Reshape { shape }), Op::Transpose(inner)) if inner.is_of_matrices() && shape.len() > 2 => {
                let (batch, [rows, cols]) = shape.split_last_chunk()?;
                (*rows == source.dim(-1) && *cols == source.dim(-2) && source.ty().rank() > 2).then_some(())?;
                let reshaped =
                    self.build(Reshape { shape: [batch, &[cols.clone(), rows.clone()]].concat() }, &[source]);
                let order = (0..batch.len()).chain([batch.len() + 1, batch.len()]).collect_dyn();
                Some(self.build(Transpose { order }, &[reshaped]))
            }
            (Op::Transpose(_), Op::Gather(_)) => {
                Some(self.build(op.clone(), &[self.gather_before_transpose(source, sources[1])?]))
            }
            (Op::Slice(outer), Op::Slice(inner)) if outer.axis == inner.axis => {
                let bounds = outer.bounds.clone().map(|bound| bound + &inner.bounds[0]);
                Some(self.build(Slice { axis: outer.axis, bounds }, &[source]))
            }
            (Op::Slice(slice), Op::Concat(concat)) if slice.axis == concat.axis => {
                let mut end = Dim::from(0);
                sources.into_iter().find(|part| {
                    let start = end.clone();
                    end = start.clone() + &part.ty().shape()[slice.axis];
                    slice.bounds == [start, end.clone()]
                })
            }
            _ => None,
        }
    }

    /// A concatenation of adjacent slices of one value becomes one slice.
    pub(super) fn rejoin(self, axis: usize, parts: &[Var<'g>]) -> Option<Var<'g>> {
        if let [only] = parts {
            return Some(*only);
        }
        let slice = |part: &Var<'g>| match part.producer()? {
            (Op::Slice(slice), source) if slice.axis == axis => Some((source[0], slice.bounds)),
            _ => None,
        };
        let (source, bounds) = parts[1..].iter().try_fold(slice(&parts[0])?, |(source, [start, end]), part| {
            let (next, [from, to]) = slice(part)?;
            (next.is(source) && from == end).then_some((source, [start, to]))
        })?;
        Some(self.build(Slice { axis, bounds }, &[source]))
    }

    /// Absorbs transposes into a matmul, whose kernel reads a transposed operand as cheaply as a plain one.
    pub(super) fn fold_transposes(self, matmul: MatMul, a: Var<'g>, b: Var<'g>) -> Option<Var<'g>> {
        let untransposed =
            |x| transposed(x).filter(|(transpose, _)| transpose.is_of_matrices()).map(|(_, source)| source);
        let (left, right) = (untransposed(a), untransposed(b));
        left.or(right).filter(|_| !matmul.is_of_bytes())?;
        let transpose_left = matmul.transpose_left ^ left.is_some();
        let matmul = match right {
            Some(_) => matmul.transposing(transpose_left, matmul.right == RightLayout::Plain),
            None => MatMul { transpose_left, ..matmul },
        };
        Some(self.build(matmul, &[left.unwrap_or(a), right.unwrap_or(b)]))
    }
}
