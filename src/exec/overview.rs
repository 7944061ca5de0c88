//! All that a run would compute, optimised and in one block, to look at.

use super::reference::evaluate;
use crate::error::Result;
use crate::ir::{Block, Diagram, Graph, Key, Kind, PerValue, Value, Values};
use crate::passes::{Constancy, Phase, Pipeline, prune, split_at_host_ops};

impl crate::ir::Program {
    /// What the optimiser makes of a run with these fetches, to be drawn. It may differ in any release.
    pub fn optimized_diagram<'k>(&self, fetches: impl IntoIterator<Item = impl Into<Key<'k>>>) -> Result<Diagram> {
        optimized(&self.graph, &Vec::from_iter(fetches.into_iter().map(Into::into)))
    }
}

fn optimized(graph: &Graph, fetches: &[Key<'_>]) -> Result<Diagram> {
    let mut interface = graph.interface.clone();
    let updates = interface.declarations.values().filter_map(|declared| declared.update);
    let results = fetches.iter().map(|&key| interface.value(key)).chain(updates.map(Ok)).collect::<Result<_>>()?;
    let lasts = |declared: &crate::ir::Declaration| declared.kind != Kind::Input && declared.update.is_none();
    let constancy: Vec<_> = interface
        .declarations
        .values()
        .map(|it| if lasts(it) { Constancy::AcrossRuns } else { Constancy::PerCall })
        .collect();
    let block = optimize(prune(&Block { results, ..graph.block.clone() }), &constancy)?;

    let names = fetches.iter().zip(&block.results).filter_map(|(key, &value)| Some((key.name()?.to_owned(), value)));
    interface.labels = names.filter(|(name, _)| !interface.declarations.contains_key(name)).collect();
    interface.outputs = interface.labels.keys().cloned().collect();
    let mut updates = block.results[fetches.len()..].iter().copied();
    for (declared, &param) in interface.declarations.values_mut().zip(&block.params) {
        (declared.value, declared.update) = (param, declared.update.and_then(|_| updates.next()));
    }
    Ok(Diagram(Graph { block, interface }.into()))
}

/// Optimises each unit as the compiler does, and joins them again.
fn optimize(block: Block, constancy: &[Constancy]) -> Result<Block> {
    let (mut joined, mut copies, mut lasts) = (Block::default(), block.table(None), block.table(Constancy::PerCall));
    for (&param, &constancy) in block.params.iter().zip(constancy) {
        (copies[param], lasts[param]) = (Some(joined.add_param(block.types[param].clone())), constancy);
    }
    let (results, (early, last)) = (block.results.clone(), split_at_host_ops(block));
    let copied = |copies: &PerValue<Option<Value>>, values: &[Value]| -> Values {
        values.iter().filter_map(|&value| copies[value]).collect()
    };
    for phase in early.into_iter().chain([Phase::Segment(last)]) {
        let (old, new) = match phase {
            Phase::Segment(unit) => {
                let constancy: Vec<_> = unit.params.iter().map(|&param| lasts[param]).collect();
                let mut pipeline = Pipeline { evaluator: &evaluate, constancy: &constancy, observer: &mut |_, _| () };
                let fast = pipeline.recognize(unit.clone())?;
                let fast = pipeline.legalize(fast).and_then(|legal| pipeline.optimize(legal))?;
                let mut own = fast.table(None);
                fast.params
                    .iter()
                    .zip(copied(&copies, &unit.params))
                    .for_each(|(&param, copy)| own[param] = Some(copy));
                for node in &fast.nodes {
                    let results = joined.add_inferred(node.op.clone(), copied(&own, &node.operands), node.origin)?;
                    node.results.iter().zip(results).for_each(|(&result, &copy)| own[result] = Some(copy));
                }
                (unit.results, copied(&own, &fast.results))
            }
            Phase::HostOp(mut node) => {
                if let Some(body) = node.op.body_mut() {
                    *body = optimize(body.clone(), &vec![Constancy::PerCall; body.params.len()])?;
                }
                (
                    node.results.to_vec(),
                    joined.add_inferred(node.op, copied(&copies, &node.operands), node.origin)?.into(),
                )
            }
        };
        old.into_iter().zip(new).for_each(|(value, copy)| copies[value] = Some(copy));
    }
    Ok(Block { results: copied(&copies, &results).to_vec(), ..joined })
}
