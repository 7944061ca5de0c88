//! Fused regions, and which nodes can be in one.

use super::description::{AxisFlow, Description, Halves, Mixed, Splitting};
use super::{Op, OpDef, Types};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::ir::{Block, Dim, Node, Type};

/// Nodes that run together over tiles of rows, so that their intermediate values stay in cache.
///
/// Each value is seen as `rows` rows of some width. The first node may be a matmul, of
/// which the others are then an elementwise epilogue. Regions are made after gradients are taken.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fused {
    pub(crate) rows: Dim,
    pub(crate) body: Block,
}

impl OpDef for Fused {
    fn name(&self) -> &'static str {
        "fused"
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::InnerAxes]),
            failure: self.body.failure(),
            splitting: Splitting::Allowed,
            results: self.body.results.len(),
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let params = self.body.types_of(&self.body.params);
        ensure!(params.as_slice() == operands, Type, "the operands do not match the body");
        Ok(self.body.types_of(&self.body.results).into_iter().cloned().collect_dyn())
    }
}

/// How a node of a region reads its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reading {
    /// Each row of the result comes from that row of the operands.
    ByRow,
    /// The operand is one row, which every row of the result repeats.
    Repeated,
    /// The operand has fewer rows than the result, and is repeated along some of the leading axes.
    Stretched,
}

/// How a node that can be in a region works on rows.
#[derive(Clone, Debug)]
pub(crate) struct Rowwise {
    pub(crate) rows: Dim,
    /// The width of the operand for a reduction, and of the result otherwise.
    pub(crate) width: Dim,
    pub(crate) reading: Reading,
    /// Whether it computes nothing, so that each region that reads it can have its own copy.
    pub(crate) is_view: bool,
}

impl Rowwise {
    /// Describes `node`, if it works on rows.
    pub(crate) fn of(block: &Block, node: &Node) -> Option<Rowwise> {
        let [result] = &node.results[..] else { return None };
        let operands = block.types_of(&node.operands);
        let result = &block.types[*result];
        if !node.op.def().requirements(&operands).is_empty() {
            return None;
        }
        // A vector is a column, unless it is being reduced.
        let (leading, mut width) = match result.shape() {
            [leading @ .., last] if !leading.is_empty() => (leading, last.clone()),
            column => (column, Dim::ONE),
        };
        let mut rows = Dim::product(leading);
        let is_last = |axis: usize| axis > 0 && axis + 1 == result.rank();
        let fixed_width = |ty: &&Type| ty.shape()[ty.rank() - 1].fixed().is_some();
        let (reading, is_view) = match &node.op {
            op if op.is_elementwise() => (Reading::ByRow, false),
            // With no elements, equal numbers of rows do not make equal widths.
            Op::Reshape(_) if result.shape().iter().any(|dim| dim.fixed() == Some(0)) => return None,
            Op::Fill(_) | Op::Reshape(_) => (Reading::ByRow, true),
            Op::Slice(slice) if is_last(slice.axis) && operands.iter().all(fixed_width) => {
                slice.bounds[0].fixed().and(width.fixed())?;
                (Reading::ByRow, true)
            }
            Op::Concat(concat) if is_last(concat.axis) && operands.iter().all(fixed_width) => (Reading::ByRow, false),
            Op::Reduce(reduce) if reduce.axes == [operands[0].rank() - 1] => {
                rows = result.count();
                width = operands[0].shape()[reduce.axes[0]].clone();
                (Reading::ByRow, false)
            }
            Op::Broadcast(_) => match operands[0].shape().split_last() {
                None => (Reading::Repeated, true),
                Some((last, before)) if before.iter().all(Dim::is_one) && (last.is_one() || *last == width) => {
                    (Reading::Repeated, true)
                }
                Some((last, before)) if last.is_one() && before == leading => (Reading::ByRow, true),
                Some(_) => (Reading::Stretched, true),
            },
            _ => return None,
        };
        Some(Rowwise { rows, width, reading, is_view })
    }
}
