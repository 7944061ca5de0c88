//! Cutting a program down to some of its values.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::prune::prune_to;
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::{Graph, Key, Kind, PerValue, Program, StateRole, Value};

impl Program {
    /// A copy [for evaluation](Self::for_evaluation) with only the ops, inputs and state that these values
    /// need. It has no readers and [no updates of state](Self::dropped_updates), and is what to save for serving.
    pub fn pruned<'k>(&self, outputs: impl IntoIterator<Item = impl Into<Key<'k>>>) -> Result<Program> {
        let mut graph = self.evaluation_graph();
        let outputs: Vec<Key<'k>> = outputs.into_iter().map(Into::into).collect_dyn();
        let roots = outputs.iter().map(|&output| graph.interface.value(output)).collect_dyn::<Result<_>>()?;
        graph.interface.outputs = outputs.iter().filter_map(|output| output.name()).map(Into::into).collect_dyn();
        Ok(Program { graph: Arc::new(trimmed(graph, roots)?) })
    }

    /// A copy without gradients, optimizers or readers, to be trained in another way. Unlike a copy for
    /// evaluation, it still drops out and keeps running statistics.
    pub fn without_optimizer(&self) -> Result<Program> {
        let mut graph = Graph::clone(&self.graph);
        let Graph { block, interface } = &mut graph;
        // A gradient may be a value that the model itself uses, and then it stays.
        let own = interface.labels.iter().filter(|(name, _)| !interface.is_gradient(name)).map(|(_, &value)| value);
        let is_forward = block.ancestors(own);
        let gradients =
            interface.labels.iter().filter(|&(name, &value)| interface.is_gradient(name) && !is_forward[value]);
        let optimizer_state = interface.declarations.values().filter(|it| it.kind.role() == Some(StateRole::Optimizer));
        let is_training =
            block.descendants(gradients.map(|(_, &value)| value).chain(optimizer_state.map(|it| it.value)));
        interface.remove_gradients();
        for declared in interface.declarations.values_mut() {
            declared.update.take_if(|update| is_training[*update] || matches!(declared.kind, Kind::Parameter(_)));
        }
        let state =
            interface.declarations.values().flat_map(|declared| declared.update.into_iter().chain([declared.value]));
        let roots = interface.labels.values().copied().chain(state).filter(|&value| !is_training[value]).collect_dyn();
        Ok(Program { graph: Arc::new(trimmed(graph, roots)?) })
    }
}

/// Like [`Program::pruned`], but keeps the assignments that that would drop, and whatever those need in turn. Also returns
/// the values of the outputs.
pub(crate) fn keeping_updates(program: &Program, outputs: &[Key<'_>]) -> Result<(Program, Vec<Value>)> {
    let fetches: Vec<_> = outputs.iter().map(|&key| program.graph.interface.value(key)).collect_dyn::<Result<_>>()?;
    let mut graph = program.evaluation_graph_with_updates(&fetches);
    graph.interface.outputs = outputs.iter().filter_map(|output| output.name()).map(Into::into).collect_dyn();
    let updates = graph.interface.declarations.values().filter_map(|declared| Some([declared.value, declared.update?]));
    let roots = fetches.iter().copied().chain(updates.flatten()).collect_dyn();
    Ok((Program { graph: Arc::new(trimmed(graph, roots)?) }, fetches))
}

/// Drops those of the named declarations and constants that no longer take part in computing anything from the inputs.
/// The names of values that were computed from them alone go with them, unless they are among `outputs`.
pub(crate) fn drop_weights(graph: Graph, names: &[&str], outputs: &[&str]) -> Result<Graph> {
    let Graph { block, interface } = &graph;
    let weights: FxHashSet<_> = names.iter().filter_map(|&name| interface.value(name.into()).ok()).collect_dyn();
    let inputs = interface.declarations.values().filter(|it| it.kind == Kind::Input).map(|it| it.value);
    let (is_data, is_of_weight) = (block.descendants(inputs), block.descendants(weights.iter().copied()));
    let named = interface.labels.values().chain(interface.handles.values()).copied();
    let named = named.filter(|&value| is_data[value] || !is_of_weight[value]);
    let others = interface.declarations.values().map(|it| it.value).filter(|value| !weights.contains(value));
    let updates = interface.declarations.values().filter_map(|declared| declared.update);
    let outputs = outputs.iter().filter_map(|&name| interface.labels.get(name).copied());
    let roots = named.chain(others).chain(updates).chain(outputs).collect_dyn();

    // Readers know their inputs by position, which changes.
    let mut readers = interface.readers.clone();
    let old_names: Vec<_> = interface.declarations.keys().cloned().collect_dyn();
    let mut graph = trimmed(graph, roots)?;
    for input in readers.iter_mut().flat_map(|reader| &mut reader.inputs) {
        *input = graph.interface.declarations.get_index_of(&old_names[*input]).expect("all inputs are kept");
    }
    graph.interface.readers = readers;
    Ok(graph)
}

/// Keeps only `roots` and the values that they need. Names and state updates that refer to any other value are dropped.
pub(crate) fn trimmed(Graph { block, mut interface }: Graph, roots: Vec<Value>) -> Result<Graph> {
    let mut block = prune_to(&block, roots);
    let mut kept = block.used();
    block.nodes.iter().flat_map(|node| &node.results).for_each(|&result| kept[result] = true);

    // An input may be needed for its sizes alone.
    let inputs = interface.declarations.values().filter(|it| it.kind == Kind::Input).map(|it| it.value);
    let input_for_unbound_size = |kept: &PerValue<bool>| {
        let given = inputs.clone().filter(|&input| kept[input]).map(|input| &block.types[input]);
        let size = Graph::unbound_size(&block, given)?;
        inputs.clone().find(|&input| block.types[input].binds(&size))
    };
    while let Some(input) = input_for_unbound_size(&kept) {
        kept[input] = true;
    }
    block.params.retain(|&param| kept[param]);
    block.results.clear();
    interface.retain(&kept);
    interface.reindex(&block)?;
    Ok(Graph { block, interface })
}
