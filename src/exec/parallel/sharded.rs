//! Compiling a request for several replicas.

use std::sync::Arc;

use rillgraph_kernels::Isa;

use super::ranks::Signature;
use super::strategy::Strategy;
use crate::error::{Result, ensure, error};
use crate::exec::compile::Compilation;
use crate::exec::request::{Declared, PrunedProgram, Request};
use crate::exec::session::{LinkedProgram, SegmentCaches};
use crate::exec::settings::Settings;
use crate::ir::{Atom, Graph, Type};
use crate::passes::{Sharding, shard};

/// A program that is compiled for replicas, with all that it keeps from run to run.
pub(super) struct ShardedProgram {
    pub(super) linked: LinkedProgram,
    /// For each replica. There is one if nothing is sharded.
    pub(super) caches: Vec<SegmentCaches>,
    /// The sizes that the replicas divide between them, or none if one replica does all the work.
    pub(super) sharding: Option<Sharding>,
    /// The indices of the fetches that have the batch's axis, in ascending order. A collective joins each of those from
    /// the replicas' parts, and it bypasses the final segment.
    pub(super) joined_fetches: Vec<usize>,
    /// What the ranks compare before each run, if there are other ranks.
    pub(super) signature: Option<Signature>,
}

impl ShardedProgram {
    pub(super) fn compile(graph: &Graph, request: &Request, settings: &Settings, strategy: &Strategy) -> Result<Self> {
        let mut compilation = Compilation::new(graph, request, settings)?;
        let sharding = choose_sharding(graph, request, &compilation.pruned, strategy)?;
        let mut joined_fetches = Vec::new();
        if let Some(sharding) = &sharding {
            let mut block = shard(&compilation.block, sharding)?;
            for fetch in (0..request.fetches.len()).rev() {
                if sharding.axis(&block.types[block.results[fetch]])?.is_some() {
                    joined_fetches.insert(0, fetch);
                    compilation.bypassing_results.insert(0, block.results.remove(fetch));
                }
            }
            compilation.block = block;
        }
        let isa = settings.isa.clone().map_or("", Isa::name);
        let signature = strategy.ranks.as_ref().map(|_| Signature::new(&compilation.block, isa));
        let replicas = if sharding.is_some() { strategy.replicas } else { 1 };
        Ok(Self {
            linked: LinkedProgram::new(Arc::new(compilation.finish(None)?)),
            caches: (0..replicas).map(|_| SegmentCaches::default()).collect(),
            sharding,
            joined_fetches,
            signature,
        })
    }
}

/// Chooses the symbols that count the items of the batch.
///
/// These are the leading symbols of all that readers give. Without readers, it is the leading symbol of the first feed
/// that has one. A symbol that the strategy names takes the place of that one.
fn choose_sharding(
    graph: &Graph,
    request: &Request,
    pruned: &PrunedProgram,
    strategy: &Strategy,
) -> Result<Option<Sharding>> {
    if !strategy.divides_batches() {
        return Ok(None);
    }
    let type_at = |position: usize| Declared::at(graph, position).ty;
    let leading_symbol = |ty: &Type| ty.shape().first()?.root().atom()?.name().cloned();
    let fed: Vec<&Type> = request.fed.iter().copied().map(type_at).collect();

    let mut roots = Vec::new();
    let mut given = fed.clone();
    for &position in pruned.readers.iter().flat_map(|reader| &reader.inputs) {
        let Declared { name, ty, origin, .. } = Declared::at(graph, position);
        let unnamed = || error!(Shard, "`{name}` is {ty}, but replicas need a batch whose size has a name").at(origin);
        roots.push(leading_symbol(ty).ok_or_else(unnamed)?);
        given.push(ty);
    }
    match &strategy.symbol {
        Some(symbol) => {
            let binds = |ty: &Type| ty.binds(&Atom::Symbol(symbol.clone()));
            let has_no_batch = given.iter().all(|ty| leading_symbol(ty).is_none());
            let is_declared = (0..graph.interface.declarations.len()).map(type_at).any(binds);
            ensure!(has_no_batch || is_declared, Shard, "no input has the size `{symbol}` that is to be shared out");
            roots.extend(given.iter().copied().any(binds).then(|| symbol.clone()));
        }
        None if roots.is_empty() => roots.extend(fed.into_iter().find_map(leading_symbol)),
        None => {}
    }
    Ok((!roots.is_empty()).then(|| Sharding::new(&roots, given.into_iter())))
}
