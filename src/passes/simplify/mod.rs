//! Algebraic simplification that keeps IEEE results: `x·1` goes, but `x·0`, `x - x` and `x + 0`
//! stay, since they differ for infinities, NaN or negative zero.

mod layout;

use super::decompose::is_half;
use super::fold::{Evaluator, filled_with, fold};
use super::rewrite::{one, rewrite};
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::ops::{Binary, Broadcast, Fill, Halves, Reduction, Unary};
use crate::ir::{Block, Guard, Op, Type, Var, Vars};
use crate::tensor::{DType, Scalar};

pub(super) fn simplify(block: &Block, evaluator: Evaluator<'_>) -> Result<Block> {
    rewrite(block, |site| {
        Simplifier { g: site.g, evaluator, is_for_kernels: true }.simplify(site.op, site.operands).map(one)
    })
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
        let is_widened =
            site.op.describe().halves == Halves::Widened && site.operands.iter().any(|x| is_half(x.dtype()));
        let is_legal = !is_rewritten_later && !is_widened;
        is_legal
            .then(|| Simplifier { g: site.g, evaluator, is_for_kernels: false }.simplify(site.op, site.operands))?
            .map(one)
    })
}

/// Adds a node, or something simpler that equals it.
#[cfg(feature = "formats")]
pub(super) fn simplified<'g>(g: &'g Guard, op: &Op, operands: &[Var<'g>], evaluator: Evaluator<'_>) -> Vars<'g> {
    // `stop_gradient` stays, since another framework may take gradients of the exported model.
    let simpler = Simplifier { g, evaluator, is_for_kernels: false }
        .simplify(op, operands)
        .filter(|_| !matches!(op, Op::StopGradient(_)));
    simpler.map_or_else(|| g.emit(op.clone(), operands), one)
}

#[derive(Clone, Copy)]
struct Simplifier<'a, 'g> {
    g: &'g Guard,
    evaluator: Evaluator<'a>,
    /// Whether the block has been lowered, so that it may get the ops and forms that suit our kernels.
    is_for_kernels: bool,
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
            _ if op.is_elementwise() => {
                let earlier =
                    || self.before_broadcast(op, operands, &ty).or_else(|| self.before_transpose(op, operands));
                let earlier = || earlier().or_else(|| self.scale_before_reshape(op, operands));
                self.identity(op, operands).or_else(earlier).or_else(|| self.before_unpool(op, operands))
            }
            Op::Reduce(reduce) => self.reduce_before_transpose(reduce, operands[0]),
            Op::MatMul(matmul) => self.fold_transposes(*matmul, operands[0], operands[1]),
            Op::Concat(concat) => {
                let rejoined = self.rejoin(concat.axis, operands);
                rejoined.or_else(|| self.before_transpose(op, operands)).or_else(|| self.merge_pads(concat, operands))
            }
            Op::GatherAlong(gather) => self.merge_gathers(gather, operands),
            Op::Slice(_) => self.movement(op, operands[0], &ty).or_else(|| self.before_transpose(op, operands)),
            // A gather of several items is left to any transpose of its result. Alone, it is faster on whole rows.
            Op::Gather(_) if types[1].count().is_one() => self.gather_before_transpose(operands[0], operands[1]),
            Op::Take(take) if self.is_for_kernels => self.take_as_gather(*take, operands[0], operands[1]),
            Op::WindowPool(_) | Op::Depthwise(_) if self.is_for_kernels => self.window_before_transpose(op, operands),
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
            (Op::Binary(Binary::Pow), &[x, exponent]) if self.is_for_kernels => {
                self.small_power(x, filled_with(exponent)?.real())
            }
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

    /// A power as a few multiplications. The kernel gives the same bits for these exponents.
    fn small_power(self, x: Var<'g>, exponent: f64) -> Option<Var<'g>> {
        let times = |a, b| self.build(Binary::Mul, &[a, b]);
        match exponent {
            3.0 => Some(times(times(x, x), x)),
            4.0 => Some(times(times(x, x), times(x, x))),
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
}
