//! Data parallelism: rewriting a block so that replicas, each with a part of the batch, compute together what
//! it computes for the whole.
//!
//! Types tell which values are sharded, since those have a size of the batch. Every other value is the same
//! on all replicas, which takes three rewrites:
//!
//! ```text
//! sum(x) over the batch   becomes   collective(sum(x))
//! size(n)                 becomes   size(whole(n))
//! arange(n)               becomes   arange(n) + size(before(n))
//! ```
//!
//! So a mean divides by the size of the whole batch, and a random draw knows its place in it.

mod flow;
mod schedule;
mod sizes;

use self::flow::{Flow, flow};
pub(crate) use self::sizes::{GlobalSize, Sharding};
use super::decompose::{decompose, widen_halves};
use crate::erased::IteratorExt;
use crate::error::{Error, Result, ensure, error};
use crate::ir::ops::{Binary, Broadcast, Collective, Iota, Merge, Size, While, Yield};
use crate::ir::{Block, Dim, Node, Op, PerValue, Type, Value, Values};
use crate::origin::Origin;
use crate::tensor::DType;

/// Rewrites a pruned block. A result that is sharded becomes one of a [`Merge::Join`].
pub(crate) fn shard(block: &Block, sharding: &Sharding) -> Result<Block> {
    let mut sharder = Sharder::new(sharding);
    let mut results = sharder.function(block, &vec![None; block.params.len()])?;
    for result in &mut results {
        let ty = sharder.block.types[*result].clone();
        if let Some(axis) = sharding.axis(&ty)? {
            let is_in_order = sharder.interleavings[*result].as_ref().is_none_or(Dim::is_one);
            ensure!(is_in_order, Shard, "cannot fetch {ty}, whose rows are not in the order of the batch");
            *result = sharder.add(Collective(vec![Merge::Join(axis)]), &[*result], &Origin::caller())?[0];
        }
    }
    Ok(sharder.finish(results))
}

/// How a sharded axis that a reshape made of several axes interleaves the batch: the number of times that the axis
/// runs through the whole batch. Flattening `[8, n]` gives 8, and 1 means that the items are in the batch's order.
/// It is `None` if the value is not sharded, or if all its items are alike so that their order does not matter.
type Interleaving = Option<Dim>;

struct Sharder<'a> {
    sharding: &'a Sharding,
    block: Block,
    interleavings: PerValue<Interleaving>,
}

impl<'a> Sharder<'a> {
    fn new(sharding: &'a Sharding) -> Self {
        Self { sharding, block: Block::default(), interleavings: PerValue::default() }
    }

    fn finish(mut self, results: Values) -> Block {
        schedule::merge_collectives(&mut self.block);
        Block { results: results.to_vec(), ..self.block }
    }

    /// Takes the parameters of `block`, and gives its results. A sharded parameter is in order by default.
    fn function(&mut self, block: &Block, interleavings: &[Interleaving]) -> Result<Values> {
        let mut params = Values::new();
        for (ty, interleaving) in block.types_of(&block.params).into_iter().zip(interleavings) {
            let is_sharded = ty.shape().iter().any(|dim| self.sharding.has(dim));
            self.interleavings.push(interleaving.clone().or(is_sharded.then_some(Dim::ONE)));
            params.push(self.block.add_param(ty.clone()));
        }
        self.inline(block, &params)
    }

    fn inline(&mut self, block: &Block, params: &[Value]) -> Result<Values> {
        let mut copies = block.table(None);
        block.params.iter().zip(params).for_each(|(&param, &copy)| copies[param] = Some(copy));
        for node in &block.nodes {
            let operands: Values = node.operands.iter().filter_map(|&operand| copies[operand]).collect_dyn();
            let results = self.node(block, node, &operands).map_err(|error| refusal(error, node))?;
            node.results.iter().zip(results).for_each(|(&result, copy)| copies[result] = Some(copy));
        }
        Ok(block.results.iter().filter_map(|&result| copies[result]).collect_dyn())
    }

    fn add(&mut self, op: impl Into<Op>, operands: &[Value], origin: &Origin) -> Result<Values> {
        let results = Values::from(self.block.add_inferred(op.into(), operands.into(), origin)?);
        results.iter().for_each(|_| _ = self.interleavings.push(None));
        Ok(results)
    }

    fn node(&mut self, block: &Block, node: &Node, operands: &[Value]) -> Result<Values> {
        let sharding = self.sharding;
        let origin = &node.origin;
        let axes =
            node.results.iter().map(|&result| sharding.axis(&block.types[result])).collect_dyn::<Result<Vec<_>>>()?;
        let Flow::Local(reduction) = flow(sharding, block, node)? else {
            return self.inline(&decompose(&widened(block, node)?)?, operands);
        };
        // A partial sum must not be rounded to a half.
        let is_half = |ty: &&Type| ty.dtype().widened() != ty.dtype();
        if reduction.is_some()
            && block.types_of(&node.results).iter().zip(&axes).any(|(ty, axis)| is_half(ty) && axis.is_none())
        {
            return self.inline(&widened(block, node)?, operands);
        }
        let (mut results, interleaving) = match &node.op {
            Op::While(looped) => return self.in_lockstep(looped, operands, origin),
            Op::Size(Size { dim, dtype }) => {
                return self.add(Size { dim: sharding.global(dim, GlobalSize::Total), dtype: *dtype }, &[], origin);
            }
            Op::Iota(Iota { size, restarts: false }) if sharding.has(size) => {
                let start =
                    self.add(Size { dim: sharding.global(size, GlobalSize::Offset), dtype: DType::I64 }, &[], origin)?;
                let start = self.add(Broadcast { shape: vec![size.clone()] }, &start, origin)?[0];
                let own = self.add(node.op.clone(), &[], origin)?[0];
                (self.add(Binary::Add, &[own, start], origin)?, Some(Dim::ONE))
            }
            op => (self.add(op.clone(), operands, origin)?, self.interleaving(block, node, operands)?),
        };
        for (result, axis) in results.iter_mut().zip(axes) {
            match (axis, reduction) {
                (Some(_), _) => self.interleavings[*result] = interleaving.clone(),
                (None, Some(reduction)) => {
                    *result = self.add(Collective(vec![Merge::Reduce(reduction)]), &[*result], origin)?[0];
                }
                (None, None) => {}
            }
        }
        Ok(results)
    }

    /// The interleaving of the sharded results of a node.
    fn interleaving(&self, block: &Block, node: &Node, operands: &[Value]) -> Result<Interleaving> {
        let own = matches!(node.op, Op::Lengths(_) | Op::Iota(_) | Op::Sizing(_) | Op::Scan(_)).then_some(&Dim::ONE);
        // A barrier only waits for its other operands.
        let operands = if let Op::Barrier(_) = node.op { &operands[..1] } else { operands };
        let mut interleavings = operands.iter().filter_map(|&operand| self.interleavings[operand].as_ref()).chain(own);
        let Some(interleaving) = interleavings.next() else { return Ok(None) };
        ensure!(
            interleavings.all(|other| other == interleaving),
            Shard,
            "its operands have the batch in different orders"
        );
        let Op::Reshape(_) = node.op else { return Ok(Some(interleaving.clone())) };
        let [from, to] = [node.operands[0], node.results[0]]
            .map(|value| Dim::product(block.types[value].shape().iter().take_while(|dim| !self.sharding.has(dim))));
        (from * interleaving)
            .divide(&to)
            .map(Some)
            .ok_or_else(|| error!(Shard, "it cuts across the items of the batch"))
    }

    /// All replicas take the same rounds, since the condition is not sharded.
    fn in_lockstep(&mut self, looped: &While, operands: &[Value], origin: &Origin) -> Result<Values> {
        let mut inner = Sharder::new(self.sharding);
        let interleavings: Vec<_> = operands.iter().map(|&operand| self.interleavings[operand].clone()).collect_dyn();
        let yielded = inner.function(&looped.body, &interleavings)?;
        let mut interleavings = Vec::new();
        for (&value, &how) in yielded.iter().zip(&looped.yields) {
            let carried = if let Yield::Carry(param) = how {
                inner.interleavings[inner.block.params[param]].clone()
            } else {
                None
            };
            let is_kept = carried.iter().zip(&inner.interleavings[value]).all(|(before, after)| before == after);
            ensure!(is_kept, Shard, "a carried value changes the order of the batch");
            interleavings.push(carried.or_else(|| inner.interleavings[value].clone()));
        }
        let results = self.add(While { body: inner.finish(yielded), ..looped.clone() }, operands, origin)?;
        results.iter().zip(interleavings).for_each(|(&result, interleaving)| self.interleavings[result] = interleaving);
        Ok(results)
    }
}

/// A node as a function of its operands, that computes in f32 rather than in halves.
fn widened(block: &Block, node: &Node) -> Result<Block> {
    let mut alone = Block::default();
    let params = block.types_of(&node.operands).into_iter().map(|ty| alone.add_param(ty.clone())).collect_dyn();
    alone.results = alone.add_inferred(node.op.clone(), params, &node.origin)?.to_vec();
    widen_halves(&alone)
}

fn refusal(error: Error, node: &Node) -> Error {
    match error.location() {
        Some(_) => error,
        None => error.context("cannot run on several replicas").in_op(node.op.name(), &node.origin),
    }
}
