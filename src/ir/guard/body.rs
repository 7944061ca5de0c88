//! Building the body of a loop, and adding results to a finished one.

use std::sync::Arc;

use super::builder::{FrameId, FrameKind, Import, Slot, Source};
use super::{Guard, Vars};
use crate::erased::IteratorExt;
use crate::error::ensure;
use crate::ir::ops::{Loop, LoopKind, Role, Yield};
use crate::ir::{Block, Op, Type, Value, Var};

/// An open loop body. Bodies close in the reverse of the order in which they were opened.
pub(crate) struct Body<'g> {
    pub(super) guard: &'g Guard,
    pub(super) frame: FrameId,
}

impl Guard {
    /// Opens the body of a loop that a pass builds.
    pub(crate) fn open_body<C: LoopKind>(&self) -> Body<'_> {
        self.open(if C::IS_LAZY { FrameKind::While(None) } else { FrameKind::Plain })
    }

    pub(super) fn open(&self, kind: FrameKind) -> Body<'_> {
        Body { guard: self, frame: self.builder.borrow_mut().open_frame(kind) }
    }

    /// Makes the loop that computed `result` yield a value of its body too, and returns that.
    pub(crate) fn extend_loop(&self, result: Var<'_>, value: Value, how: Yield) -> Var<'_> {
        self.wrap(self.attempt(|builder, _| {
            let Slot { frame: id, value: result } = self.slot(builder, result)?;
            let frame = builder.frame_mut(id);
            let Some(Source::Node(index)) = frame.sources[result] else { unreachable!("no loop") };
            let node = &mut frame.block.nodes[index];
            let (position, ty) = match &mut node.op {
                Op::Scan(scan) => Arc::make_mut(scan).yielding(value, how)?,
                Op::While(looped) => Arc::make_mut(looped).yielding(value, how)?,
                _ => unreachable!("no loop"),
            };
            let known = node.results.get(position).copied();
            Ok(Slot { frame: id, value: known.unwrap_or_else(|| frame.add_result(index, ty)) })
        }))
    }
}

impl<'g> Body<'g> {
    /// Makes `outer` available in the body of a loop over `span`.
    pub(crate) fn import(&self, span: &impl LoopKind, role: Role, outer: Var<'g>) -> Var<'g> {
        match span.inner_type(&outer.ty(), role) {
            Ok(_) if role == Role::Invariant => outer,
            Ok(ty) => self.param(role, Some(outer), ty),
            Err(error) => self.guard.fail(error),
        }
    }

    /// Adds a parameter. If it has no outer value yet, [`rebind`](Self::rebind) must follow.
    #[track_caller]
    pub(super) fn param(&self, role: Role, outer: Option<Var<'g>>, ty: Type) -> Var<'g> {
        let guard = self.guard;
        let frame = self.frame;
        guard.wrap(guard.attempt(|builder, origin| {
            let outer = outer.map(|outer| guard.slot(builder, outer)).transpose()?;
            let outside = outer.is_none_or(|outer| outer.frame < frame);
            ensure!(outside, Build, "an input of a loop must come from outside it");
            Ok(Slot { frame, value: builder.import(frame, Import { role, outer, origin: origin.clone() }, ty) })
        }))
    }

    /// The index of a parameter among the body's parameters.
    pub(crate) fn position(&self, param: Var<'g>) -> usize {
        let builder = self.guard.builder.borrow();
        let slot = self.guard.slot(&builder, param).ok();
        match slot.and_then(|slot| builder.frame(slot.frame).sources[slot.value]) {
            Some(Source::Param(index)) => index,
            _ => 0,
        }
    }

    /// Pairs the results of a copied body with how they are yielded. `params` are the copies of its parameters, which
    /// may have other positions than the originals.
    pub(crate) fn yielding(&self, results: &[Var<'g>], yields: &[Yield], params: &[Var<'g>]) -> Vec<(Var<'g>, Yield)> {
        let renumbered = |&how: &Yield| match how {
            Yield::Carry(index) => Yield::Carry(self.position(params[index])),
            other => other,
        };
        results.iter().copied().zip(yields.iter().map(renumbered)).collect_dyn()
    }

    /// Changes what a parameter stands for.
    pub(super) fn rebind(&self, param: Var<'g>, outer: Var<'g>) {
        let index = self.position(param);
        self.guard.attempt(|builder, _| {
            let outer = self.guard.slot(builder, outer)?;
            Ok(builder.frame_mut(self.frame).imports[index].outer.replace(outer))
        });
    }

    /// Ends the body. Returns the loop and its operands, unless building has failed.
    pub(crate) fn close<C: LoopKind>(self, span: C, results: &[(Var<'g>, Yield)]) -> Option<(Op, Vars<'g>)> {
        let values: Vars<'g> = results.iter().map(|&(value, _)| value).collect_dyn();
        let (body, roles, operands) = self.close_block(&values)?;
        let yields = results.iter().map(|&(_, how)| how).collect_dyn();
        Some((C::into_op(Loop { span, body, roles, yields }), operands))
    }

    /// Ends the body. Returns its block, and the role and outer value of each parameter, unless building has failed.
    pub(super) fn close_block(self, results: &[Var<'g>]) -> Option<(Block, Vec<Role>, Vars<'g>)> {
        let guard = self.guard;
        let values = guard.attempt(|builder, origin| {
            let localise = |&result: &Var<'g>| builder.localise(self.frame, guard.slot(builder, result)?, origin);
            results.iter().map(localise).collect_dyn()
        });
        let mut frame = guard.builder.borrow_mut().close_frame();
        frame.block.results = values?;
        let roles = frame.imports.iter().map(|import| import.role).collect_dyn();
        let operands = frame.imports.iter().map(|import| guard.wrap(import.outer)).collect_dyn();
        Some((frame.block, roles, operands))
    }
}
