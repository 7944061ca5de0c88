//! Moving work that feeds no carry to after its loop.

use super::{can_leave, is_heavy, outside};
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::ops::{Binary, Reduction, Role, Scan, Yield};
use crate::ir::{Block, Node, Op, PerValue, Value, Var, Vars};
use crate::passes::rewrite::{Replay, Site, rewrite};

/// Computes stacked values and sums over steps from other stacked values.
///
/// ```text
/// stack(a·W)          becomes   stack(a)·W
/// sum(aᵀ·b)           becomes   stack(a)ᵀ·stack(b)
/// sum(scatter(a, i))  becomes   scatter(stack(a), stack(i))
/// sum(sum of rows a)  becomes   the sum of the rows of sum(a), which is per sequence
/// ```
///
/// The last three also remove sums across sequences from the loop, so that threads can split it by sequences.
pub(crate) fn sink(block: &Block) -> Result<Block> {
    rewrite(block, |site| {
        let Op::Scan(scan) = site.op else { return None };
        let results = site.g.emit(site.op.clone(), site.operands);
        let mut sinker = Sinker::new(site, scan, *results.first()?);
        let sunk = scan.results().zip(results).map(|((value, how), result)| match how {
            Yield::Stack => sinker.stacked(value),
            Yield::Sum => sinker.summed(value),
            Yield::Carry(_) => result,
        });
        Some(sunk.collect_dyn())
    })
}

/// How to get a value of the body for all steps at once, after the loop.
#[derive(Clone, Copy)]
enum Route<'g> {
    /// It is this operand of the scan.
    Operand(Var<'g>),
    /// The loop yields it.
    Stacked,
    /// It is computed afterwards, because that is faster.
    Sunk,
    /// It is computed afterwards, because it is the same in every row or has no stackable shape.
    Rebuilt,
    /// It can be neither stacked nor computed afterwards.
    Impossible,
}

struct Sinker<'a, 'g> {
    scan: &'a Scan,
    /// Any result of the scan, which identifies its node when more results are added.
    scan_result: Var<'g>,
    producers: PerValue<Option<&'a Node>>,
    routes: PerValue<Route<'g>>,
    replay: Replay<'a, 'g>,
}

impl<'a, 'g> Sinker<'a, 'g> {
    fn new(site: &Site<'_, 'g>, scan: &'a Scan, scan_result: Var<'g>) -> Self {
        let body = &scan.body;
        let stackable = |value: Value| scan.span.outer_type(&body.types[value], Role::Step).is_some();
        let fallback = |value| if stackable(value) { Route::Stacked } else { Route::Impossible };
        let mut routes = body.table(Route::Impossible);
        let mut uniform = body.table(false);
        for ((param, role), &operand) in scan.params().zip(site.operands) {
            let outer = matches!(role, Role::Step | Role::Invariant);
            routes[param] = if outer { Route::Operand(operand) } else { fallback(param) };
            uniform[param] = role == Role::Invariant;
        }
        let feeds_carry = body.ancestors(scan.updates());
        for node in &body.nodes {
            let any = |test: fn(Route<'g>) -> bool| node.operands.iter().any(|&operand| test(routes[operand]));
            let movable = can_leave(scan, node, Role::Step) && !any(|route| matches!(route, Route::Impossible));
            let faster = !node.results.iter().any(|&result| feeds_carry[result])
                && (is_heavy(body, node) || any(|route| matches!(route, Route::Sunk)));
            let is_uniform = node.operands.iter().all(|&operand| uniform[operand]);
            for &result in &node.results {
                uniform[result] = is_uniform;
                routes[result] = match movable {
                    true if faster => Route::Sunk,
                    true if is_uniform || !stackable(result) => Route::Rebuilt,
                    _ => fallback(result),
                };
            }
        }
        Self { scan, scan_result, producers: body.producers(), routes, replay: Replay::new(site.g, body) }
    }

    /// Builds a value of the body for all steps at once. Its route must not be [`Route::Impossible`].
    fn stacked(&mut self, value: Value) -> Var<'g> {
        let given = |value: Value| match self.routes[value] {
            Route::Operand(operand) => Some(operand),
            Route::Stacked => Some(self.scan_result.guard().extend_loop(self.scan_result, value, Yield::Stack)),
            Route::Sunk | Route::Rebuilt | Route::Impossible => None,
        };
        self.replay.get(value, given, |op| outside(self.scan, op, Role::Step))
    }

    /// The sum of a body value over all steps.
    fn summed(&mut self, value: Value) -> Var<'g> {
        let g = self.scan_result.guard();
        let body = &self.scan.body;
        let over_all = |value: &Value| !body.types[*value].mentions_active();
        // The terms of a sum are taken apart without recursion, since there can be many.
        let mut pending = vec![value];
        let mut terms = Vec::new();
        while let Some(term) = pending.pop() {
            match self.producers[term].filter(|_| over_all(&term)) {
                Some(node) if node.op == Op::Binary(Binary::Add) => pending.extend(node.operands.iter().rev()),
                node => {
                    let sunk = node.and_then(|node| g.at(&node.origin, || self.summed_outside(node)));
                    terms.push(sunk.unwrap_or_else(|| g.extend_loop(self.scan_result, term, Yield::Sum)));
                }
            }
        }
        terms.into_iter().reduce(|a, b| a + b).expect("a value is a sum of at least itself")
    }

    /// The sum over steps of a node whose result has no row axis, if it need not be in the loop.
    fn summed_outside(&mut self, node: &Node) -> Option<Var<'g>> {
        let g = self.scan_result.guard();
        let body = &self.scan.body;
        let first = *node.operands.first()?;
        let ty = &body.types[first];
        let has_rows = ty.shape().first().is_some_and(|rows| rows.mentions_active());
        let over_rows = match &node.op {
            Op::Reshape(_) | Op::Transpose(_) | Op::Conform(_) if !ty.mentions_active() => {
                return Some(self.summed(first).apply(node.op.clone()));
            }
            Op::Reduce(reduce) if reduce.reduction == Reduction::Sum && has_rows => {
                if self.scan.span.outer_type(ty, Role::Static).is_some() {
                    return Some(g.extend_loop(self.scan_result, first, Yield::Sum).apply(node.op.clone()));
                }
                true
            }
            Op::MatMul(matmul) => matmul.transpose_left && ty.rank() == 2 && matmul.right_axes() == [0, 1],
            Op::ScatterAdd(_) => true,
            _ => false,
        };
        let possible = node.operands.iter().all(|&operand| !matches!(self.routes[operand], Route::Impossible));
        (over_rows && has_rows && possible).then(|| {
            let operands: Vars<'g> = node.operands.iter().map(|&operand| self.stacked(operand)).collect_dyn();
            g.emit(node.op.clone(), &operands)[0]
        })
    }
}
