//! Rebuilding a block node by node, which is how most passes work.
//!
//! The builder merges equal nodes and keeps work on invariants out of loops, so every rewrite also
//! removes common subexpressions and hoists invariant work.

use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::ops::{Scan, Span};
use crate::ir::{Block, Guard, Node, Op, PerValue, Value, Var, Vars};

/// A node about to be rebuilt.
pub(super) struct Site<'a, 'g> {
    pub(super) g: &'g Guard,
    /// The node as it was.
    pub(super) node: &'a Node,
    /// The op and operands as they are now. A scan's body is already rebuilt.
    pub(super) op: &'a Op,
    pub(super) operands: &'a [Var<'g>],
    vars: &'a PerValue<Option<Var<'g>>>,
}

impl<'g> Site<'_, 'g> {
    /// What an earlier value of the old block has become.
    pub(super) fn var(&self, value: Value) -> Var<'g> {
        self.vars[value].expect("a value is defined before it is used")
    }
}

/// Wraps a single result as the list that a rule returns.
pub(super) fn one(result: Var<'_>) -> Vars<'_> {
    Vars::from_elem(result, 1)
}

/// Rebuilds `block`, which has no host ops, and the scans in it, replacing each node for which `rule` gives results.
pub(super) fn rewrite(block: &Block, rule: impl for<'g> Fn(&Site<'_, 'g>) -> Option<Vars<'g>>) -> Result<Block> {
    rewrite_with(block, |_, _| (), |site, ()| rule(site))
}

/// Like [`rewrite`], for a rule that needs facts about the old block that its node is in.
/// `analyse` gets each block, with the scan whose body it is.
pub(super) fn rewrite_with<F>(
    block: &Block,
    analyse: impl Fn(&Block, Option<&Scan>) -> F,
    rule: impl for<'g> Fn(&Site<'_, 'g>, &F) -> Option<Vars<'g>>,
) -> Result<Block> {
    let rewriter = Rewriter { analyse: &analyse, rule: &rule };
    Guard::function(block.types_of(&block.params), true, |g, params| rewriter.block(g, block, None, params))
}

type Rule<'a, F> = dyn for<'g> Fn(&Site<'_, 'g>, &F) -> Option<Vars<'g>> + 'a;

struct Rewriter<'a, F> {
    analyse: &'a dyn Fn(&Block, Option<&Scan>) -> F,
    rule: &'a Rule<'a, F>,
}

impl<F> Rewriter<'_, F> {
    fn block<'g>(&self, g: &'g Guard, block: &Block, scan: Option<&Scan>, params: &[Var<'g>]) -> Vec<Var<'g>> {
        let facts = (self.analyse)(block, scan);
        let mut vars = block.table(None);
        for (&param, &var) in block.params.iter().zip(params) {
            vars[param] = Some(var);
        }
        for node in &block.nodes {
            let operands: Vars<'g> = node.operands.iter().filter_map(|&operand| vars[operand]).collect_dyn();
            let rebuilt = match &node.op {
                _ if g.has_failed() => None,
                Op::Scan(scan) => g.at(&node.origin, || self.scan(g, scan, &operands)),
                op => Some((op.clone(), operands)),
            };
            let Some((op, operands)) = rebuilt else { return Vec::new() };
            let results = g.at(&node.origin, || {
                let site = Site { g, node, op: &op, operands: &operands, vars: &vars };
                (self.rule)(&site, &facts).unwrap_or_else(|| g.emit(op.clone(), &operands))
            });
            for (&value, var) in node.results.iter().zip(results) {
                vars[value] = Some(var);
            }
        }
        block.results.iter().filter_map(|&result| vars[result]).collect_dyn()
    }

    fn scan<'g>(&self, g: &'g Guard, scan: &Scan, operands: &[Var<'g>]) -> Option<(Op, Vars<'g>)> {
        let body = g.open_body::<Span>();
        let imports = scan.roles.iter().zip(operands);
        let params: Vec<_> = imports.map(|(&role, &outer)| body.import(&scan.span, role, outer)).collect_dyn();
        let results = self.block(g, &scan.body, Some(scan), &params);
        let results = body.yielding(&results, &scan.yields, &params);
        body.close(scan.span.clone(), &results)
    }
}

/// Copies nodes of a block into a guard on demand, to recompute chosen values there. Each node is copied only once.
pub(super) struct Replay<'a, 'g> {
    g: &'g Guard,
    producers: PerValue<Option<&'a Node>>,
    vars: PerValue<Option<Var<'g>>>,
}

impl<'a, 'g> Replay<'a, 'g> {
    pub(super) fn new(g: &'g Guard, block: &'a Block) -> Self {
        Self { g, producers: block.producers(), vars: block.table(None) }
    }

    /// Computes a node whether or not it has results, as [`get`](Self::get) would.
    pub(super) fn node(&mut self, node: &Node, given: impl Fn(Value) -> Option<Var<'g>> + Copy) {
        let operands: Vars<'g> = node.operands.iter().map(|&operand| self.get(operand, given, Op::clone)).collect_dyn();
        self.emit(node, node.op.clone(), &operands);
    }

    fn emit(&mut self, node: &Node, op: Op, operands: &[Var<'g>]) {
        for (&result, var) in node.results.iter().zip(self.g.at(&node.origin, || self.g.emit(op, operands))) {
            self.vars[result].get_or_insert(var);
        }
    }

    /// Computes `root`, going back as far as the values that `given` supplies, which must include
    /// the parameters. `translate` adapts each op to its new place.
    pub(super) fn get(
        &mut self,
        root: Value,
        given: impl Fn(Value) -> Option<Var<'g>>,
        translate: impl Fn(&Op) -> Op,
    ) -> Var<'g> {
        self.compute(root, &given, &translate)
    }

    /// The body of [`get`](Self::get), which is compiled once for all its callers.
    fn compute(
        &mut self,
        root: Value,
        given: &dyn Fn(Value) -> Option<Var<'g>>,
        translate: &dyn Fn(&Op) -> Op,
    ) -> Var<'g> {
        let mut pending = vec![root];
        while let Some(&value) = pending.last() {
            self.vars[value] = self.vars[value].or_else(|| given(value));
            if self.vars[value].is_some() {
                pending.pop();
                continue;
            }
            let node = self.producers[value].expect("parameters are given");
            let operands: Option<Vars<'g>> = node.operands.iter().map(|&operand| self.vars[operand]).collect_dyn();
            let Some(operands) = operands else {
                pending.extend(node.operands.iter().rev());
                continue;
            };
            self.emit(node, translate(&node.op), &operands);
        }
        self.vars[root].expect("the loop ends when the root is known")
    }
}
