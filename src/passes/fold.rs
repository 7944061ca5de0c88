//! Constant folding.

use crate::erased::IteratorExt;
use crate::ir::ops::{Constant, Fill};
use crate::ir::{Dim, Guard, Op, Type, Var};
use crate::tensor::{Scalar, Tensor};

/// Computes the only result of an op on tensors, or gives `None` if it fails.
pub(crate) type Evaluator<'a> = &'a dyn Fn(&Op, &[Tensor]) -> Option<Tensor>;

/// Larger values are not folded. The executor precomputes them instead, once for each plan.
const MAX_ELEMENTS: usize = 1024;

fn small_shape(ty: &Type) -> Option<Vec<usize>> {
    ty.fixed_shape().filter(|shape| shape.iter().product::<usize>() <= MAX_ELEMENTS)
}

/// The number that `var` is filled with, if it is the result of a `fill`.
pub(super) fn filled_with(var: Var<'_>) -> Option<Scalar> {
    if let (Op::Fill(fill), _) = var.producer()? { Some(fill.value) } else { None }
}

fn small_constant(var: Var<'_>) -> Option<Tensor> {
    match var.producer()?.0 {
        Op::Constant(Constant(tensor)) => small_shape(&var.ty()).map(|_| tensor),
        Op::Fill(Fill { ty, value }) => {
            Tensor::from_scalars(ty.dtype(), &small_shape(&ty)?, &mut std::iter::repeat(value)).ok()
        }
        _ => None,
    }
}

/// The value of a node of type `ty` whose operands are all constant.
pub(super) fn fold<'g>(
    g: &'g Guard,
    op: &Op,
    operands: &[Var<'g>],
    ty: &Type,
    evaluator: Evaluator<'_>,
) -> Option<Var<'g>> {
    let fill = |value: Scalar| g.source(Fill { ty: ty.clone(), value: value.to_dtype(ty.dtype()) });
    match op {
        Op::Size(size) => return size.dim.fixed().map(|size| fill(size.into())),
        Op::Constant(Constant(tensor)) if tensor.scalars().len() == 1 => {
            return tensor.scalars().next().map(fill);
        }
        _ if operands.is_empty() => return None,
        _ => {}
    }
    if let Some(elements) = operands.iter().map(|&operand| filled_with(operand)).collect_dyn::<Option<Vec<_>>>() {
        match op {
            Op::Unary(unary) => return Some(fill(unary.apply(elements[0]))),
            Op::Binary(binary) => return Some(fill(binary.apply(elements[0], elements[1]))),
            Op::Compare(compare) => return Some(fill(compare.apply(elements[0], elements[1]))),
            Op::Cast(_)
            | Op::Reshape(_)
            | Op::Conform(_)
            | Op::Broadcast(_)
            | Op::Transpose(_)
            | Op::Slice(_)
            | Op::SegmentExpand(_) => return Some(fill(elements[0])),
            _ => {}
        }
    }
    // A broadcast costs nothing in a fused region, so it is better left as one.
    let fixed = !matches!(op, Op::Broadcast(_)) && op.dims().iter().map(Dim::fixed).all(|size| size.is_some());
    small_shape(ty).filter(|_| fixed)?;
    let tensors: Vec<_> = operands.iter().map(|&operand| small_constant(operand)).collect_dyn::<Option<_>>()?;
    let tensor = evaluator(op, &tensors)?;
    let single = tensor.scalars().next().filter(|_| tensor.scalars().len() == 1);
    Some(single.map_or_else(|| g.constant(&tensor), fill))
}
