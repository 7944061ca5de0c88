//! Copying the nodes of a finished block into a guard, with their loops, branches and computed sizes.
//!
//! Calls, users' passes and custom gradients all rest on this. Each node goes through the builder again, so it is
//! checked and placed as if the user had just built it.

use super::builder::{FrameId, FrameKind};
use super::{Guard, Substitution, Vars};
use crate::erased::IteratorExt;
use crate::error::error;
use crate::ir::ops::{Control, CustomGradient, Role, Scan, Span, While};
use crate::ir::{Atom, Block, Dim, Node, Op, PerValue, Var};

/// Builds what a node without a body becomes, or gives `None` for a plain copy. It gets the node, its op with the new
/// sizes, and the copies of its operands.
pub(crate) type Replace<'a, 'g> = &'a mut dyn FnMut(&Node, &Op, &[Var<'g>]) -> Option<Vars<'g>>;

pub(crate) struct Copier<'a, 'g> {
    g: &'g Guard,
    pub(crate) sizes: Substitution,
    /// Whether the sizes that nodes define keep their names. They can only if the guard does not have those yet.
    pub(crate) keeps_names: bool,
    pub(crate) replace: Option<Replace<'a, 'g>>,
    /// The loop that `active` means.
    anchor: FrameId,
    /// Whether the nodes are of a scan that is being copied.
    is_in_scan: bool,
}

impl<'g> Copier<'_, 'g> {
    /// A copier for a block whose parameters become `arguments`.
    pub(crate) fn new(g: &'g Guard, arguments: &[Var<'g>]) -> Self {
        let with_rows = arguments.iter().filter(|argument| argument.ty().mentions_active());
        let anchor = with_rows.map(|&argument| g.frame_of(argument)).max().unwrap_or_else(|| g.innermost());
        Self { g, sizes: Substitution::default(), keeps_names: false, replace: None, anchor, is_in_scan: false }
    }

    /// Copies a block, and returns its results. A parameter that no node reads needs no argument.
    pub(crate) fn block(&mut self, block: &Block, arguments: impl IntoIterator<Item = Option<Var<'g>>>) -> Vars<'g> {
        let mut copies = block.table(None);
        block.params.iter().zip(arguments).for_each(|(&param, argument)| copies[param] = argument);
        for node in &block.nodes {
            self.node(block, node, &mut copies);
        }
        block.results.iter().map(|&result| copies[result].unwrap_or(self.g.wrap(None))).collect_dyn()
    }

    /// Copies one node of `block`, and adds its results to `copies`. It does nothing once the guard has failed.
    pub(crate) fn node(&mut self, block: &Block, node: &Node, copies: &mut PerValue<Option<Var<'g>>>) {
        let g = self.g;
        if g.has_failed() {
            return;
        }
        let operands: Vars<'g> = node.operands.iter().filter_map(|&operand| copies[operand]).collect_dyn();
        g.at(&node.origin, || self.prepare_sizes(&node.op));
        let results = match &node.op {
            Op::Scan(scan) => self.scan(node, scan, &operands),
            Op::While(looped) => self.host_loop(node, looped, &operands),
            Op::CustomGradient(custom) => self.custom_gradient(node, custom, &operands),
            op => {
                let op = op.map_dims(|dim| self.sizes.dim(dim));
                let replaced = self.replace.as_mut().and_then(|replace| replace(node, &op, &operands));
                replaced.unwrap_or_else(|| g.at(&node.origin, || g.emit_in(self.anchor, op, &operands)))
            }
        };
        for (&result, copy) in node.results.iter().zip(results) {
            // A size that an op derives may be written in another way than the one that substitution gives.
            let expected = self.sizes.ty(&block.types[result]);
            let conformed = || g.at(&node.origin, || copy.conform(expected.shape(), node.op.name()));
            copies[result] = Some(if copy.ty() == expected { copy } else { conformed() });
        }
    }

    /// Declares any size that `op` defines, and fails if it cannot be where it is going.
    fn prepare_sizes(&mut self, op: &Op) {
        let g = self.g;
        let means_outer_rows = &mut |atom: &Atom| {
            matches!(atom, Atom::Symbol(_)) && self.sizes.get(atom).is_some_and(Dim::mentions_active)
        };
        if self.is_in_scan && op.dims().iter().any(|dim| dim.any_atom(means_outer_rows)) {
            g.reject(op.name(), error!(Build, "an inner loop cannot use the size of the batch of an outer one"), &[]);
        }
        if matches!(op, Op::While(_)) && g.builder.borrow().is_in_step() {
            g.reject(op.name(), error!(Build, "cannot be inside a `dynamic_rnn`, whose sequences run together"), &[]);
        }
        let Some((size, name)) = op.defines().and_then(|size| Some((size, size.atom()?.name()?))) else { return };
        // The gradient of a loop defines the sizes of the loop's body again, under the same names.
        if self.keeps_names || size.atom().is_some_and(|atom| self.sizes.get(atom).is_some()) {
            g.builder.borrow_mut().define_size(&self.sizes.dim(size));
        } else {
            let stem = name.split(Atom::COMPUTED).next().unwrap_or_default();
            let fresh = g.fresh_size(stem, size.parent().map(|parent| self.sizes.dim(parent)));
            self.sizes.insert(size, fresh);
        }
    }

    fn scan(&mut self, node: &Node, scan: &Scan, operands: &[Var<'g>]) -> Vars<'g> {
        let g = self.g;
        let mut span = Span { level: self.sizes.dim(&scan.span.level), step_levels: [].into(), ..scan.span };
        for name in &scan.span.step_levels {
            span.step_levels.insert(self.sizes.level_name(name));
        }
        let body = g.open(FrameKind::Scan(Vec::new()));
        let imports = scan.roles.iter().zip(operands).map(|(&role, &outer)| body.import(&span, role, outer));
        let params: Vars<'g> = g.at(&node.origin, || imports.collect_dyn());

        // The body was checked when it was built. That of a gradient also has sums over all sequences.
        let outer = (self.anchor, self.is_in_scan);
        (self.anchor, self.is_in_scan) = (body.frame, true);
        let results = g.with_rowwise_check(false, || self.block(&scan.body, params.iter().copied().map(Some)));
        (self.anchor, self.is_in_scan) = outer;

        let results = body.yielding(&results, &scan.yields, &params);
        g.at(&node.origin, || {
            body.bind_keys(&span.level, self.anchor);
            body.close(span, &results).map(|(op, operands)| g.emit_in(self.anchor, op, &operands)).unwrap_or_default()
        })
    }

    fn host_loop(&mut self, node: &Node, looped: &While, operands: &[Var<'g>]) -> Vars<'g> {
        let g = self.g;
        let control = looped.span.control;
        let count = self.sizes.dim(&looped.span.count);
        let body = g.open(if control == Control::When { FrameKind::Branch } else { FrameKind::While(None) });
        let import = |(index, ((param, role), &outer)): (usize, ((_, Role), &Var<'g>))| match role {
            // The condition of a branch must be the first parameter. Other invariants are captured where they are read.
            Role::Invariant if index > 0 || control != Control::When => outer,
            _ => body.param(role, Some(outer), self.sizes.ty(&looped.body.types[param])),
        };
        let params: Vars<'g> =
            g.at(&node.origin, || looped.params().zip(operands).enumerate().map(import).collect_dyn());
        let results = self.block(&looped.body, params.iter().copied().map(Some));
        let results = body.yielding(&results, &looped.yields, &params);
        g.at(&node.origin, || body.finish(control, count, results))
    }

    fn custom_gradient(&mut self, node: &Node, custom: &CustomGradient, operands: &[Var<'g>]) -> Vars<'g> {
        let g = self.g;
        let (outputs, captured) = operands.split_at(custom.results);
        let inputs: Vars<'g> = custom.targets.iter().map(|&target| operands[target]).collect_dyn();
        let rule =
            Box::new(|grads: &[Var<'g>]| self.block(&custom.body, grads.iter().chain(captured).copied().map(Some)));
        g.at(&node.origin, || g.emit_custom_gradient(&inputs, outputs, rule))
    }
}
