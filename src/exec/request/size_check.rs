//! The relations between sizes that a run checks before it computes.

use std::borrow::Cow;

use super::bindings::Bindings;
use crate::error::Result;
use crate::ir::ops::Requirement;
use crate::ir::{Block, Node, Op};
use crate::origin::Origin;

/// A requirement of a node, with the op's name and line for its error.
#[derive(Clone, Debug)]
pub(crate) struct SizeCheck {
    pub(crate) requirement: Requirement,
    op: Cow<'static, str>,
    origin: Origin,
}

impl SizeCheck {
    /// The checks of a node: that none of its own sizes is negative, and whatever its op requires.
    pub(crate) fn all_of(block: &Block, node: &Node) -> Vec<SizeCheck> {
        let op = if let Op::Conform(conform) = &node.op { conform.reason.clone() } else { node.op.name().into() };
        let not_negative = node.op.dims().iter().filter_map(Requirement::not_negative);
        let requirements = not_negative.chain(node.op.def().requirements(&block.types_of(&node.operands)));
        requirements.map(|requirement| SizeCheck { requirement, op: op.clone(), origin: node.origin.clone() }).collect()
    }

    /// Runs a check that is outside any scan.
    pub(crate) fn run(&self, bindings: &Bindings<'_>) -> Result<()> {
        let dims = &self.requirement.sizes;
        self.run_on(dims.each_ref().map(|dim| bindings.size(dim)), |side| bindings.offsets(&dims[side]))
    }

    /// Runs the check, given the sizes of its two sides. `offsets` is called only if it compares levels.
    pub(crate) fn run_on<'a>(&self, sizes: [usize; 2], offsets: impl Fn(usize) -> &'a [usize]) -> Result<()> {
        self.requirement.check(sizes, offsets).map_err(|error| error.in_op(&self.op, &self.origin))
    }
}
