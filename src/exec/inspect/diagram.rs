//! The optimised form of a program as one block, to be drawn.

use crate::erased::IteratorExt;
use crate::error::Result;
use crate::exec::reference::evaluate;
use crate::exec::request::Request;
use crate::exec::scope::Scope;
use crate::ir::{Block, Declaration, Diagram, Graph, Key, Kind, Node, PerValue, Program, Value, Values};
use crate::origin::Origin;
use crate::passes::{Constancy, Phase, Pipeline, drop_annotations, prune, specialize, split_at_host_ops};

impl Program {
    /// What the optimiser makes of a run with these fetches, to be drawn. It may differ in any release.
    pub fn optimized_diagram<'k>(&self, fetches: impl IntoIterator<Item = impl Into<Key<'k>>>) -> Result<Diagram> {
        optimized_diagram(&self.graph, &Vec::from_iter(fetches.into_iter().map(Into::into)))
    }
}

fn optimized_diagram(graph: &Graph, fetches: &[Key<'_>]) -> Result<Diagram> {
    let mut interface = graph.interface.clone();
    let updates = interface.declarations.values().filter_map(|declared| declared.update);
    let results = fetches.iter().map(|&key| interface.value(key)).chain(updates.map(Ok)).collect_dyn::<Result<_>>()?;
    let constancy_of = |declared: &Declaration| {
        let is_left_alone = declared.kind != Kind::Input && declared.update.is_none();
        if is_left_alone { Constancy::AcrossRuns } else { Constancy::PerCall }
    };
    let constancy: Vec<_> = interface.declarations.values().map(constancy_of).collect_dyn();
    let mut block = Block { results, ..graph.block.clone() };
    drop_annotations(&mut block);
    let folded = Request::default().with_folded_scalars(graph, &Scope::new()).folded_values(graph);
    specialize(&mut block, &folded, &Origin::caller());
    let block = optimize(prune(&block), &constancy)?;

    // The values have new numbers now, so only the declarations and the fetches keep their names.
    let names = fetches.iter().zip(&block.results).filter_map(|(key, &value)| Some((key.name()?.to_owned(), value)));
    interface.labels = names.filter(|(name, _)| !interface.declarations.contains_key(name)).collect_dyn();
    interface.outputs = interface.labels.keys().cloned().collect_dyn();
    let mut updates = block.results[fetches.len()..].iter().copied();
    for (declared, &param) in interface.declarations.values_mut().zip(&block.params) {
        declared.value = param;
        declared.update = declared.update.and_then(|_| updates.next());
    }
    Ok(Diagram(Graph { block, interface }.into()))
}

/// Optimises each segment of a block as the compiler does, and joins the segments and host ops into one block again.
fn optimize(block: Block, param_constancy: &[Constancy]) -> Result<Block> {
    let mut joined = Block::default();
    let mut copies = Copies::new(&block);
    let mut constancy = block.table(Constancy::PerCall);
    for (&param, &own) in block.params.iter().zip(param_constancy) {
        copies.record(&[param], &[joined.add_param(block.types[param].clone())]);
        constancy[param] = own;
    }
    let results = block.results.clone();
    let (early_phases, final_segment) = split_at_host_ops(block);
    for phase in early_phases.into_iter().chain([Phase::Segment(final_segment)]) {
        match phase {
            Phase::Segment(segment) => {
                let constancy: Vec<_> = segment.params.iter().map(|&param| constancy[param]).collect_dyn();
                let mut pipeline = Pipeline {
                    evaluator: &evaluate,
                    constancy: &constancy,
                    has_fast_bf16: true,
                    observer: &mut |_, _| (),
                };
                let optimized = pipeline.optimize(segment.clone())?;
                let mut inner_copies = Copies::new(&optimized);
                inner_copies.record(&optimized.params, &copies.of(&segment.params));
                for node in &optimized.nodes {
                    inner_copies.append(&mut joined, node.clone())?;
                }
                copies.record(&segment.results, &inner_copies.of(&optimized.results));
            }
            Phase::HostOp(mut node) => {
                if let Some(body) = node.op.body_mut() {
                    *body = optimize(body.clone(), &vec![Constancy::PerCall; body.params.len()])?;
                }
                copies.append(&mut joined, node)?;
            }
        }
    }
    Ok(Block { results: copies.of(&results).to_vec(), ..joined })
}

/// For each value of a block, its copy in the joined block.
struct Copies(PerValue<Option<Value>>);

impl Copies {
    fn new(block: &Block) -> Self {
        Self(block.table(None))
    }

    fn of(&self, values: &[Value]) -> Values {
        values.iter().filter_map(|&value| self.0[value]).collect_dyn()
    }

    fn record(&mut self, values: &[Value], copies: &[Value]) {
        values.iter().zip(copies).for_each(|(&value, &copy)| self.0[value] = Some(copy));
    }

    /// Appends a copy of a node to the joined block.
    fn append(&mut self, joined: &mut Block, node: Node) -> Result<()> {
        let results = joined.add_inferred(node.op, self.of(&node.operands), &node.origin)?;
        self.record(&node.results, results);
        Ok(())
    }
}
