//! Algebraic simplification that keeps IEEE results: `x·1` goes, but `x·0`, `x - x` and `x + 0`
//! stay, since they differ for infinities, NaN or negative zero.

use super::decompose::is_half;
use super::fold::{Evaluator, filled_with, fold};
use super::rewrite::{one, rewrite};
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::ops::{
    Binary, Broadcast, Fill, MatMul, OpDef, Reduce, Reduction, Reshape, RightLayout, Slice, Transpose, Unary,
};
use crate::ir::{Block, Dim, Guard, Op, Type, Var, Vars};
use crate::tensor::{DType, Scalar};

pub(super) fn simplify(block: &Block, evaluator: Evaluator<'_>) -> Result<Block> {
    rewrite(block, |site| Simplifier { g: site.g, evaluator }.simplify(site.op, site.operands).map(one))
}

/// Simplifies only the nodes that widening, lowering and decomposition leave alone, so that results have the same
/// bits whether or not this has run.
pub(super) fn simplify_legal(block: &Block, evaluator: Evaluator<'_>) -> Result<Block> {
    use Op::{Attention, AttentionGrad, Conv, Normalize, Reduce, Softmax, Unpool, WindowPool};

    rewrite(block, |site| {
        let is_rewritten_later = matches!(
            site.op,
            Softmax(_)
                | Normalize(_)
                | Reduce(_)
                | Conv(_)
                | WindowPool(_)
                | Unpool(_)
                | Attention(_)
                | AttentionGrad(_)
        );
        let is_legal = !is_rewritten_later && !site.operands.iter().any(|x| is_half(x.dtype()));
        is_legal.then(|| Simplifier { g: site.g, evaluator }.simplify(site.op, site.operands))?.map(one)
    })
}

/// Adds a node, or something simpler that equals it.
#[cfg(feature = "formats")]
pub(super) fn simplified<'g>(g: &'g Guard, op: &Op, operands: &[Var<'g>], evaluator: Evaluator<'_>) -> Vars<'g> {
    // `stop_gradient` stays, since another framework may take gradients of the exported model.
    let simpler = Simplifier { g, evaluator }.simplify(op, operands).filter(|_| !matches!(op, Op::StopGradient(_)));
    simpler.map_or_else(|| g.emit(op.clone(), operands), one)
}

/// The transpose that gave `x`, with its operand.
fn transposed(x: Var<'_>) -> Option<(Transpose, Var<'_>)> {
    if let (Op::Transpose(transpose), source) = x.producer()? { Some((transpose, source[0])) } else { None }
}

#[derive(Clone, Copy)]
struct Simplifier<'a, 'g> {
    g: &'g Guard,
    evaluator: Evaluator<'a>,
}

impl<'g> Simplifier<'_, 'g> {
    /// Adds a node, or something simpler that equals it.
    fn build(self, op: impl Into<Op>, operands: &[Var<'g>]) -> Var<'g> {
        let op = op.into();
        self.simplify(&op, operands).unwrap_or_else(|| self.g.emit(op, operands)[0])
    }

    fn simplify(self, op: &Op, operands: &[Var<'g>]) -> Option<Var<'g>> {
        if op.body().is_some() {
            return None;
        }
        let types: Vec<Type> = operands.iter().map(|operand| operand.ty()).collect_dyn();
        let types: Vec<&Type> = types.iter().collect_dyn();
        let [ty] = op.def().infer(&types).ok()?.into_inner().ok()?;
        // A node whose sizes must be checked at run time has to stay.
        op.def().requirements(&types).is_empty().then_some(())?;
        if let Some(constant) = fold(self.g, op, operands, &ty, self.evaluator) {
            return Some(constant);
        }
        match op {
            Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select(_) | Op::Cast(_) => {
                let earlier =
                    || self.before_broadcast(op, operands, &ty).or_else(|| self.before_transpose(op, operands));
                self.identity(op, operands).or_else(earlier).or_else(|| self.before_unpool(op, operands))
            }
            Op::Reduce(reduce) => self.reduce_before_transpose(reduce, operands[0]),
            Op::MatMul(matmul) => self.fold_transposes(*matmul, operands[0], operands[1]),
            Op::Concat(concat) => self.rejoin(concat.axis, operands),
            _ => self.movement(op, *operands.first()?, &ty),
        }
    }

    /// Arithmetic that changes nothing, or that has a cheaper exact form.
    fn identity(self, op: &Op, operands: &[Var<'g>]) -> Option<Var<'g>> {
        let dtype = operands[0].dtype();
        // Complex multiplication mixes the real and imaginary parts, so `z·1` is not `z` if a part is infinite.
        let is = |x: Var<'g>, number| dtype != DType::Complex64 && filled_with(x) == Some(Scalar::of(dtype, number));
        match (op, operands) {
            (Op::Binary(Binary::Mul | Binary::Div), &[x, factor]) if is(factor, 1.0) => Some(x),
            (Op::Binary(Binary::Mul), &[factor, x]) if is(factor, 1.0) => Some(x),
            (Op::Binary(Binary::Sub), &[x, zero]) if is(zero, 0.0) => Some(x),
            (Op::Binary(Binary::Add), &[x, zero] | &[zero, x]) if is(zero, -0.0) => Some(x),
            (Op::Binary(Binary::Pow), &[x, two]) if is(two, 2.0) => Some(self.build(Binary::Mul, &[x, x])),
            (Op::Binary(Binary::Pow), &[x, exponent]) if is(exponent, 1.0) => Some(x),
            (Op::Binary(Binary::Div), &[x, divisor]) if dtype.is_float() => {
                let divisor = filled_with(divisor)?.real();
                let exponent = divisor.abs().log2().round();
                let exact = exponent.abs() < 100.0 && divisor.abs() == exponent.exp2();
                let fits = Scalar::of(dtype, divisor.recip()).real() == divisor.recip();
                (exact && fits).then(|| self.build(Binary::Mul, &[x, x.fill_like(1.0 / divisor)]))
            }
            (Op::Unary(Unary::Neg), &[x]) => match x.producer()? {
                (Op::Unary(Unary::Neg), inner) => Some(inner[0]),
                _ => None,
            },
            (Op::Select(_), &[condition, yes, no]) => {
                filled_with(condition).map(|truth| if truth.is_true() { yes } else { no })
            }
            _ => None,
        }
    }

    /// `f(broadcast(a), broadcast(b))` becomes `broadcast(f(a, b))` if `a` and `b` have one shape.
    fn before_broadcast(self, op: &Op, operands: &[Var<'g>], ty: &Type) -> Option<Var<'g>> {
        let source = |x: &Var<'g>| {
            if let (Op::Broadcast(_), inner) = x.producer()? { Some(inner[0]) } else { None }
        };
        let small = operands.iter().find_map(source)?.ty();
        let narrow = |x: &Var<'g>| match filled_with(*x) {
            Some(value) => Some(self.g.source(Fill { ty: small.with_dtype(x.dtype()), value })),
            None => source(x).filter(|source| source.ty().shape() == small.shape()),
        };
        let operands: Vars<'g> = operands.iter().map(narrow).collect_dyn::<Option<_>>()?;
        Some(self.build(Broadcast { shape: ty.shape().to_vec() }, &[self.build(op.clone(), &operands)]))
    }

    /// `f(transpose(a), transpose(b))` becomes `transpose(f(a, b))`, so that the transposes between
    /// two convolutions meet and cancel. Fills and broadcasts are made in the other order too.
    fn before_transpose(self, op: &Op, operands: &[Var<'g>]) -> Option<Var<'g>> {
        let (transpose, source) = operands.iter().find_map(|&x| transposed(x))?;
        let shape = source.ty().shape().to_vec();
        let inverse = transpose.inverse();
        let undo = |&x: &Var<'g>| match x.producer()? {
            (Op::Transpose(own), inner) if own == transpose => Some(inner[0]),
            (Op::Fill(fill), _) => Some(source.beside(Fill { ty: fill.ty.with_shape(&shape), ..fill }, &[])),
            (Op::Broadcast(broadcast), inner) if broadcast.requirements(&[&inner[0].ty()]).is_empty() => {
                let mut small = vec![Dim::ONE; shape.len() - inner[0].ty().rank()];
                small.extend_from_slice(inner[0].ty().shape());
                let small = self.build(inverse.clone(), &[self.build(Reshape { shape: small }, &inner)]);
                Some(self.build(Broadcast { shape: shape.clone() }, &[small]))
            }
            _ => None,
        };
        let operands: Vars<'g> = operands.iter().map(undo).collect_dyn::<Option<_>>()?;
        Some(self.build(transpose, &[self.build(op.clone(), &operands)]))
    }

    /// `reduce(transpose(x))` becomes `transpose(reduce(x))`, for a reduction of one axis.
    ///
    /// It does not apply if that axis is the last in only one of the two layouts. The last axis is summed in another
    /// order, so the bits would depend on whether a host op lies between the transpose and the reduction.
    fn reduce_before_transpose(self, reduce: &Reduce, x: Var<'g>) -> Option<Var<'g>> {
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

    /// `select(x < c, 0, unpool(x, y))` becomes `unpool(x, select(pool(x) < c, 0, y))`, as in the gradient of a
    /// pooled `relu`. Only a window's maximum gets anything, and there `x` is `pool(x)`.
    fn before_unpool(self, op: &Op, operands: &[Var<'g>]) -> Option<Var<'g>> {
        let (Op::Select(_), &[condition, zero, spread]) = (op, operands) else { return None };
        let (Op::Unpool(unpool), sources) = spread.producer()? else { return None };
        let (test @ Op::Compare(_), sides) = condition.producer()? else { return None };
        let x = sources[0];
        let y = sources[1];
        let bound = filled_with(sides[1])?;
        let is_zero = filled_with(zero) == Some(Scalar::of(zero.dtype(), 0.0));
        (is_zero && sides[0].is(x) && unpool.0.reduction == Reduction::Max).then_some(())?;
        let condition = self.build(test, &[x.apply(unpool.0.clone()), y.fill_like(bound.real())]);
        Some(x.apply_with(unpool, self.build(op.clone(), &[condition, y.fill_like(0.0), y])))
    }

    /// Removes a reshape, broadcast, slice or transpose that changes nothing, or merges it with the one before it.
    fn movement(self, op: &Op, x: Var<'g>, ty: &Type) -> Option<Var<'g>> {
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
    fn rejoin(self, axis: usize, parts: &[Var<'g>]) -> Option<Var<'g>> {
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
    fn fold_transposes(self, matmul: MatMul, a: Var<'g>, b: Var<'g>) -> Option<Var<'g>> {
        let untransposed =
            |x| transposed(x).filter(|(transpose, _)| transpose.is_of_matrices()).map(|(_, source)| source);
        let (left, right) = (untransposed(a), untransposed(b));
        left.or(right)?;
        let was_transposed = matmul.right == RightLayout::Transposed;
        let matmul = MatMul::new(matmul.transpose_left ^ left.is_some(), was_transposed ^ right.is_some());
        Some(self.build(matmul, &[left.unwrap_or(a), right.unwrap_or(b)]))
    }
}
