//! The mask of causal attention, as a function of the positions of a query and a key.
//!
//! A program builds a mask for all pairs of steps up to the longest sequence. A stream needs only the rows of its new steps,
//! so the mask is read back into an expression, which is then built for those.

use super::axes::Axes;
use crate::erased::IteratorExt;
use crate::ir::ops::{Binary, Compare, Fill, Iota, Unary};
use crate::ir::{Block, Dim, Node, Op, PerValue, Type, Value, Var};
use crate::tensor::{DType, Scalar};

/// The most nodes of a mask that are followed.
const MAX_NODES: usize = 200;

/// One element of a value, in terms of the element of the mask that it goes into.
#[derive(Clone)]
pub(super) enum Expression {
    Head,
    Query,
    Key,
    Number(DType, Scalar),
    Elementwise(Op, Vec<Expression>),
    /// An element of a value of fixed shape that depends on no step, with an index for each axis.
    Element(Value, Vec<Expression>),
}

const ZERO: Expression = Expression::Number(DType::I64, Scalar::Int(0));

/// Reads expressions from the nodes of a block.
pub(super) struct MaskReader<'a> {
    block: &'a Block,
    producers: &'a PerValue<Option<&'a Node>>,
    axes: &'a Axes,
    is_of_steps: &'a PerValue<bool>,
    budget: usize,
    /// The most steps that the tables which it has met allow.
    pub(super) max_length: Option<usize>,
}

impl<'a> MaskReader<'a> {
    pub(super) fn new(
        block: &'a Block,
        producers: &'a PerValue<Option<&'a Node>>,
        axes: &'a Axes,
        is_of_steps: &'a PerValue<bool>,
    ) -> Self {
        Self { block, producers, axes, is_of_steps, budget: MAX_NODES, max_length: None }
    }

    /// An element of a mask `[seqs, heads, queries, keys]`, unless it depends on more than the head and the two positions.
    pub(super) fn read(&mut self, mask: Value) -> Option<Expression> {
        // An index for the sequence would have to come from some value of that sequence, and none such is followed.
        self.element(mask, &[ZERO, Expression::Head, Expression::Query, Expression::Key])
    }

    fn element(&mut self, value: Value, indices: &[Expression]) -> Option<Expression> {
        self.budget = self.budget.checked_sub(1)?;
        let ty = &self.block.types[value];
        let unless_single = |(index, size): (&Expression, &Dim)| if size.is_one() { ZERO } else { index.clone() };
        let mut indices: Vec<_> = indices.iter().zip(ty.shape()).map(unless_single).collect_dyn();
        if !self.is_of_steps[value] {
            return ty.fixed_shape().map(|_| Expression::Element(value, indices));
        }
        let node = self.producers[value]?;
        let source = node.operands.first().map_or(&[][..], |&operand| self.block.types[operand].shape());
        match &node.op {
            Op::Fill(fill) => Some(Expression::Number(ty.dtype(), fill.value)),
            Op::Iota(Iota { size, restarts: false }) if *size == self.axes.time.longest() => indices.pop(),
            Op::Broadcast(_) => {
                let skipped = ty.rank() - source.len();
                source.iter().zip(&ty.shape()[skipped..]).all(|(own, to)| own == to || own.is_one()).then_some(())?;
                self.element(node.operands[0], &indices[skipped..])
            }
            Op::Reshape(_) | Op::StopGradient(_) => {
                // Only axes of size 1 may come and go.
                let mut kept = ty.shape().iter().zip(indices).filter(|(size, _)| !size.is_one());
                let index = |size: &Dim| match size.is_one() {
                    true => Some(ZERO),
                    false => kept.next().filter(|(own, _)| *own == size).map(|(_, index)| index),
                };
                let indices: Vec<_> = source.iter().map(index).collect_dyn::<Option<_>>()?;
                self.element(node.operands[0], &indices)
            }
            Op::Transpose(transpose) => {
                let indices: Vec<_> = transpose.inverse().order.iter().map(|&axis| indices[axis].clone()).collect_dyn();
                self.element(node.operands[0], &indices)
            }
            Op::Slice(slice) => {
                let start = slice.bounds[0].fixed()?;
                if let Some(size) = source[slice.axis].fixed().filter(|_| slice.bounds[1].fixed().is_none()) {
                    (slice.bounds[1] == self.axes.time.longest() + start).then_some(())?;
                    self.max_length = Some(self.max_length.unwrap_or(usize::MAX).min(size - start));
                }
                let start = Expression::Number(DType::I64, start.into());
                indices[slice.axis] =
                    Expression::Elementwise(Binary::Add.into(), vec![indices[slice.axis].clone(), start]);
                self.element(node.operands[0], &indices)
            }
            Op::Gather(_) if !self.is_of_steps[node.operands[0]] => {
                let (of_row, within_row) = indices.split_at(self.block.types[node.operands[1]].rank());
                let row = self.element(node.operands[1], of_row)?;
                source.iter().all(|size| size.fixed().is_some()).then_some(())?;
                Some(Expression::Element(node.operands[0], [&[row], within_row].concat()))
            }
            op if op.is_elementwise() => {
                let operands = node.operands.iter().map(|&operand| self.element(operand, &indices));
                Some(Expression::Elementwise(op.clone(), operands.collect_dyn::<Option<_>>()?))
            }
            _ => None,
        }
    }
}

impl Expression {
    /// Takes a sliding window out of a sum of masks. Returns its size, and the rest of the sum.
    pub(super) fn without_window(self) -> (Option<usize>, Option<Expression>) {
        if let Some(size) = self.window() {
            return (Some(size), None);
        }
        if let Self::Elementwise(Op::Binary(Binary::Add), terms) = &self
            && let Some(size) = terms[1].window()
        {
            return (Some(size), Some(terms[0].clone()));
        }
        (None, Some(self))
    }

    /// The size of the window, if this is `select(|query - key| < size, 0, -inf)`.
    fn window(&self) -> Option<usize> {
        use Expression::{Elementwise, Key, Number, Query};

        let Elementwise(op, operands) = self else { return None };
        match (op, &operands[..]) {
            (Op::Cast(cast), [inner]) if cast.0.is_float() => inner.window(),
            (
                Op::Select(_),
                [Elementwise(Op::Compare(Compare::Less), sides), Number(_, inside), Number(_, outside)],
            ) => {
                let [Elementwise(Op::Unary(Unary::Abs), distance), Number(_, size)] = &sides[..] else { return None };
                let [Elementwise(Op::Binary(Binary::Sub), positions)] = &distance[..] else { return None };
                let is_window = matches!(positions[..], [Query, Key] | [Key, Query])
                    && (inside.real(), outside.real()) == (0.0, f64::NEG_INFINITY);
                usize::try_from(size.integer()).ok().filter(|&size| is_window && size > 0)
            }
            _ => None,
        }
    }

    /// Calls `visit` with each value that it reads.
    pub(super) fn for_each_value(&self, visit: &mut dyn FnMut(Value)) {
        if let Self::Element(value, _) = self {
            visit(*value);
        }
        if let Self::Element(_, inner) | Self::Elementwise(_, inner) = self {
            inner.iter().for_each(|expression| expression.for_each_value(visit));
        }
    }

    /// Builds it in the shape `[seqs/steps, heads, keys]`. `positions` are those of the new steps, and `copies` has the
    /// values that it reads.
    pub(super) fn build<'g>(
        &self,
        shape: &[Dim; 3],
        positions: Var<'g>,
        copies: &PerValue<Option<Var<'g>>>,
    ) -> Var<'g> {
        let g = positions.guard();
        let build = |inner: &Self| inner.build(shape, positions, copies);
        let range = |axis: usize| g.source(Iota { size: shape[axis].clone(), restarts: false });
        let own = match self {
            Self::Query => positions.aligned_first(3),
            Self::Head => range(1).unsqueeze(1),
            Self::Key => range(2),
            &Self::Number(dtype, value) => g.source(Fill { ty: Type::new(dtype, shape), value }),
            Self::Elementwise(op, operands) => {
                g.emit_one(op.clone(), &operands.iter().map(build).collect_dyn::<Vec<_>>())
            }
            Self::Element(value, indices) => {
                let table = copies[*value].expect("the values of a mask have been copied");
                let ty = table.ty();
                let flat = indices.iter().zip(ty.fixed_shape().unwrap_or_default());
                let flat =
                    flat.fold(build(&ZERO), |flat, (index, size)| flat * size as f64 + build(index).cast(DType::I64));
                table.reshaped(&[ty.count()]).gather(flat)
            }
        };
        own.stretch(shape, positions, "attention")
    }
}
