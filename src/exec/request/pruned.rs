//! The part of a program that a request needs.

use rustc_hash::FxHashSet;

use super::assumptions::AssumptionChecks;
use super::bindings::Bindings;
use super::declared::{Declared, require_state};
use super::feeds::{Feed, Request};
use crate::error::{Error, Result, error};
use crate::exec::scope::Scope;
use crate::ir::{Block, Graph, Program, ReaderBinding};
use crate::passes::{drop_annotations, prune};

/// A program cut down to the fetches of a request and the updates of its state.
pub(crate) struct PrunedProgram {
    /// Takes every declaration. Its results are the fetches, and then the new value of each piece of updated state.
    pub(crate) block: Block,
    /// The positions of the state that is read from the scope, in ascending order.
    pub(crate) state_read: Vec<usize>,
    /// The positions of the state that is updated, in ascending order.
    pub(crate) state_updated: Vec<usize>,
    /// The readers that give each run a batch.
    pub(crate) readers: Vec<ReaderBinding>,
    pub(crate) assumptions: AssumptionChecks,
}

impl PrunedProgram {
    /// Prunes a program. It is an error if that leaves an input that neither the request nor a reader feeds.
    pub(crate) fn new(graph: &Graph, request: &Request) -> Result<Self> {
        let declarations = graph.interface.declarations.values().enumerate();
        let unfed = declarations.filter(|&(position, _)| !request.is_fed(position));

        let mut results = request.fetches.to_vec();
        let mut state_updated = Vec::new();
        for (position, declaration) in unfed.clone() {
            if let Some(update) = declaration.update {
                results.push(update);
                state_updated.push(position);
            }
        }
        let mut block = Block { results, ..graph.block.clone() };
        drop_annotations(&mut block);
        let block = prune(&block);

        let used = block.used();
        let mut missing_inputs = Vec::new();
        let mut state_read = Vec::new();
        for (position, _) in unfed.filter(|(_, declaration)| used[declaration.value]) {
            let list = if Declared::at(graph, position).is_input { &mut missing_inputs } else { &mut state_read };
            list.push(position);
        }
        let readers = choose_readers(graph, request, &block, missing_inputs)?;
        let given = Vec::from_iter(request.fed.iter().chain(readers.iter().flat_map(|reader| &reader.inputs)).copied());
        let assumptions = AssumptionChecks::new(graph, request, &block, &given);
        Ok(Self { block, state_read, state_updated, readers, assumptions })
    }

    /// Checks the feeds against their types and the program's assumptions, and binds their sizes.
    pub(crate) fn bind<'a>(&self, graph: &'a Graph, feeds: &[Feed<'a>]) -> Result<Bindings<'a>> {
        let bindings = Bindings::new(graph, feeds)?;
        self.assumptions.run(graph, feeds, &bindings, &|name| bindings.named_size(name))?;
        Ok(bindings)
    }

    pub(crate) fn reads(&self, position: usize) -> bool {
        self.state_read.binary_search(&position).is_ok()
    }

    pub(crate) fn updates(&self, position: usize) -> bool {
        self.state_updated.binary_search(&position).is_ok()
    }

    /// Checks the stored state that a run reads. If some is missing, returns the startup program that makes it.
    pub(crate) fn startup(&self, program: &Program, scope: &Scope, any_float: bool) -> Result<Option<Program>> {
        let mut missing = FxHashSet::default();
        for &position in &self.state_read {
            let Declared { name, ty, origin, .. } = Declared::at(&program.graph, position);
            match scope.find(name) {
                Some(tensor) => require_state(name, ty, tensor, any_float).map_err(|error| error.at(origin))?,
                None => _ = missing.insert(name),
            }
        }
        Ok((!missing.is_empty()).then(|| program.startup_of(|name| missing.contains(name))))
    }
}

/// Finds the readers that give the `missing` inputs, and the inputs that `block` needs for their sizes alone.
fn choose_readers(
    graph: &Graph,
    request: &Request,
    block: &Block,
    mut missing: Vec<usize>,
) -> Result<Vec<ReaderBinding>> {
    // Feeding any input of a reader turns that reader off.
    let is_available = |reader: &&ReaderBinding| !reader.inputs.iter().any(|&input| request.is_fed(input));
    let mut available: Vec<_> = graph.interface.readers.iter().filter(is_available).collect();
    let mut chosen: Vec<ReaderBinding> = Vec::new();
    loop {
        let is_needed = |reader: &mut &ReaderBinding| reader.inputs.iter().any(|input| missing.contains(input));
        chosen.extend(available.extract_if(.., is_needed).cloned());
        let given = request.fed.iter().chain(chosen.iter().flat_map(|reader| &reader.inputs));
        missing.retain(|input| !given.clone().any(|given| given == input));
        if !missing.is_empty() {
            return Err(missing_inputs_error(graph, request, &missing));
        }

        // If no given input binds some size, one that does is needed too. One with a reader is preferred.
        let given_types = given.map(|&position| Declared::at(graph, position).ty);
        let Some(unbound) = Graph::unbound_size(block, given_types) else { return Ok(chosen) };
        let with_reader = available.iter().flat_map(|reader| reader.inputs.iter().copied());
        let mut candidates = with_reader.chain(0..graph.interface.declarations.len());
        match candidates.find(|&position| Declared::at(graph, position).ty.binds(&unbound)) {
            Some(position) => missing.push(position),
            None => return Ok(chosen),
        }
    }
}

fn missing_inputs_error(graph: &Graph, request: &Request, missing: &[usize]) -> Error {
    let Declared { name, ty, origin, .. } = Declared::at(graph, missing[0]);
    let mut error = error!(Feed, "the input `{name}`, {ty}, is needed but not fed").at(origin);
    if graph.interface.readers.iter().any(|reader| reader.inputs.contains(&missing[0])) {
        error = error.hint("a run that feeds one input of a reader must feed all");
    }
    let declarations = &graph.interface.declarations;
    let is_fetched = graph.block.ancestors(request.fetches.iter().copied());
    let is_assigned = graph.block.ancestors(declarations.values().filter_map(|declared| declared.update));
    let is_only_for_updates = |value| is_assigned[value] && !is_fetched[value];
    if !request.fetches.is_empty() && missing.iter().all(|&at| is_only_for_updates(declarations[at].value)) {
        error = error
            .note(
                "the fetches do not need it, but every run also applies the program's updates, such as an optimizer's",
            )
            .hint("to predict without training, run `program.for_evaluation()`");
    }
    for &position in &missing[1..] {
        let Declared { name, ty, .. } = Declared::at(graph, position);
        error = error.note(format!("nor is `{name}`, {ty}"));
    }
    error
}
