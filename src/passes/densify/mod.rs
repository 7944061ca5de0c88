//! Taking sequence levels and scans out of a block, for frameworks that have neither.
//!
//! A level becomes a vector of lengths and a plain size. What is left is dense ops, `while`, `when`, and sizes that
//! are computed at run time. The only padding that this adds is for the maximum of each sequence.

mod levels;
mod scan;

use std::cell::Cell;

use self::levels::{Level, Sizes, spread_within_rows};
use super::Evaluator;
use super::simplify::simplified;
use crate::erased::{IteratorExt, SliceExt};
use crate::error::{Result, error};
use crate::ir::ops::{Control, Distribution, Fill, Measure, Random, Role, While, Yield};
use crate::ir::{Atom, Block, Dim, Guard, Node, Op, Type, Var};
use crate::tensor::{DType, Scalar};

/// The levels of a value, innermost first.
pub(crate) fn levels_of(ty: &Type) -> impl Iterator<Item = &Dim> {
    ty.shape().first().map(Dim::levels).unwrap_or_default().into_iter().rev()
}

/// Rewrites `block` so that it has no sequence levels and no scans.
///
/// `fed` are the levels of the parameters, and the new block has one more parameter for the lengths of each. It also
/// has one more result for the lengths of each of `fetched`. Random draws lose their keys. Attention is decomposed,
/// unless it is dense and `keeps` accepts it.
pub(crate) fn densify(
    block: &Block,
    fed: &[Dim],
    fetched: &[Dim],
    keeps: fn(&Node) -> bool,
    evaluator: Evaluator<'_>,
) -> Result<Block> {
    let plain = |dim: &Dim| dim.level_name().map_or_else(|| dim.clone(), |name| Atom::Symbol(name.clone()).into());
    let own = block.types_of(&block.params).into_iter().map(|ty| ty.with_shape(ty.shape().iter().map(plain)));
    let types: Vec<_> =
        own.chain(fed.iter().map(|level| Type::new(DType::I64, level.parent().map(plain)))).collect_dyn();
    Guard::function(&types, true, |g, params| {
        let (params, lengths) = params.split_at(block.params.len());
        let levels =
            fed.iter().zip(lengths).map(|(level, &lengths)| (level.clone(), Level::new(lengths, Some(plain(level)))));
        let mut sizes = Sizes { levels: levels.collect_dyn(), ..Sizes::default() };
        let results = Densifier { g, keeps, evaluator, draws: Cell::new(0) }.block(block, params, &mut sizes);
        results
            .into_iter()
            .chain(fetched.iter().filter_map(|level| Some(sizes.levels.get(level)?.lengths)))
            .collect_dyn()
    })
}

struct Densifier<'a, 'g> {
    g: &'g Guard,
    keeps: fn(&Node) -> bool,
    evaluator: Evaluator<'a>,
    /// How many random draws there have been so far.
    draws: Cell<u64>,
}

impl<'g> Densifier<'_, 'g> {
    /// The results, or none once the guard has failed.
    fn block(&self, block: &Block, params: &[Var<'g>], sizes: &mut Sizes<'g>) -> Vec<Var<'g>> {
        let mut vars = block.table(None);
        for (&param, &var) in block.params.iter().zip(params) {
            vars[param] = Some(var);
        }
        for node in &block.nodes {
            if self.g.has_failed() {
                break;
            }
            let operands: Vec<_> = node.operands.iter().filter_map(|&operand| vars[operand]).collect_dyn();
            let results = self.g.at(&node.origin, || self.node(block, node, &operands, sizes));
            for (&result, var) in node.results.iter().zip(results) {
                vars[result] = Some(var);
            }
        }
        block.results.iter().filter_map(|&result| vars[result]).filter(|_| !self.g.has_failed()).collect_dyn()
    }

    fn node(&self, block: &Block, node: &Node, x: &[Var<'g>], sizes: &mut Sizes<'g>) -> Vec<Var<'g>> {
        let g = self.g;
        let types = block.types_of(&node.operands);
        let result_type = || {
            block.types[node.results[0]]
                .with_shape(block.types[node.results[0]].shape().iter().map(|dim| sizes.dim(dim)))
        };
        vec![match &node.op {
            Op::CustomGradient(_) | Op::Recompute(_) | Op::Barrier(_) => return x[..node.results.len()].to_vec(),
            Op::Lengths(op) => sizes.levels[&op.level].lengths.cast(op.dtype),
            Op::Iota(op) if op.restarts => sizes.levels[&op.size].positions,
            Op::SegmentExpand(op) => x[0].gather(sizes.levels[&op.level].owners),
            Op::SegmentReduce(op) => sizes.levels[&types[0].shape()[0]].pool(x[0], op.0),
            Op::Take(take) => sizes.take(*take, &node.op.def().sequence_levels(&types), x[0], x[1]),
            Op::Spread(spread) if spread.depths == [0, 0] => spread_within_rows(x[0], x[1], &result_type()),
            Op::Random(Random { distribution: Distribution::Keys, .. }) => {
                g.source(Fill { ty: result_type(), value: Scalar::Int(0) })
            }
            Op::Random(random) => {
                // Equal nodes are merged, so each draw needs an operand of its own.
                let number = self.draws.replace(self.draws.get() + 1);
                let own = g.source(Fill { ty: Type::scalar(DType::U64), value: Scalar::Int(number.into()) });
                own.apply(Random { each: result_type(), ..random.clone() })
            }
            Op::Sizing(sizing) if sizing.measure == Measure::Sequences => {
                sizes.levels.entry(sizing.size.clone()).insert_entry(Level::new(x[0], None)).get().positions
            }
            Op::Sizing(sizing) if sizing.measure == Measure::Count => {
                sizes
                    .symbols
                    .extend(sizing.size.atom().and_then(Atom::name).map(|name| (name.clone(), x[0].to_size("size"))));
                return Vec::new();
            }
            Op::Scan(scan) => return self.scan(scan, x, &block.types_of(&node.results), sizes),
            Op::While(looped)
                if !looped.roles.contains(&Role::Step) && !matches!(looped.span.control, Control::Counted { .. }) =>
            {
                return self.data_dependent_loop(looped, x, sizes);
            }
            Op::Attention(_) | Op::AttentionGrad(_) if !(self.keeps)(node) || types.iter().any(|ty| ty.rank() == 3) => {
                let definition = node.op.definition(&types, &node.origin).expect("attention is defined by other ops");
                return self.block(&definition, x, sizes);
            }
            Op::TopK(_) => {
                let definition = node.op.definition(&types, &node.origin).expect("top_k is defined by other ops");
                return self.block(&definition, x, sizes);
            }
            Op::Sizing(_)
            | Op::While(_)
            | Op::Spread(_)
            | Op::SegmentMask(_)
            | Op::Ctc(_)
            | Op::Custom(_)
            | Op::Omitted(_) => g.fail(error!(Unsupported, "{} cannot be exported", node.origin.title(node.op.name()))),
            op => return simplified(g, &op.map_dims(|dim| sizes.dim(dim)), x, self.evaluator).to_vec(),
        }]
    }

    /// Rebuilds a `while` or a branch, whose number of rounds depends on data.
    fn data_dependent_loop(&self, looped: &While, operands: &[Var<'g>], sizes: &mut Sizes<'g>) -> Vec<Var<'g>> {
        let g = self.g;
        let carry =
            |result: usize| if let Yield::Carry(operand) = looped.yields[result] { Some(operand) } else { None };
        let (carried, stacked): (Vec<_>, Vec<_>) =
            (0..looped.yields.len()).partition(|&result| carry(result).is_some());
        let initial: Vec<_> = carried.iter().filter_map(|&result| Some(operands[carry(result)?])).collect_dyn();
        let round = |state: Vec<Var<'g>>| {
            let mut params = operands.to_vec();
            for (operand, &var) in carried.iter().filter_map(|&result| carry(result)).zip(&state) {
                params[operand] = var;
            }
            let yielded = self.block(&looped.body, &params, &mut sizes.clone());
            let select = |results: &[usize]| {
                results.iter().filter_map(|&result| yielded.get(result).copied()).collect_dyn::<Vec<_>>()
            };
            (select(&carried), [select(&stacked), vec![g.fill([], 0.0)]].concat())
        };
        let (last, stacks) = match carried.iter().position(|&result| carry(result) == Some(0)) {
            Some(condition) => g.while_loop(initial, |state| state[condition], round),
            None if stacked.is_empty() => {
                (g.when(operands[0], Some(&initial), || round(initial.clone()).0), Vec::new())
            }
            None => return vec![g.fail(error!(Unsupported, "the gradient of a `cond` cannot be exported"))],
        };
        // The last stack is there only to tell the number of rounds.
        let count = looped.span.count.atom().and_then(Atom::name).cloned();
        sizes.symbols.extend(count.zip(stacks.last().map(|stack| stack.dim(0))));
        let mut results: Vec<_> = carried.into_iter().zip(last).chain(stacked.into_iter().zip(stacks)).collect_dyn();
        results.sort_dyn_by_key(|&(result, _)| result);
        results.into_iter().map(|(_, var)| var).collect_dyn()
    }
}
