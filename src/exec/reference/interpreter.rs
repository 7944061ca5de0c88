//! The interpreter's public face: feeds, fetches, readers and state.

use super::array::{filled, to_array};
use super::block::run_block;
use super::env::Env;
use crate::error::Result;
use crate::exec::request::{Batches, Bindings, Declared, Feed, Fetches, PrunedProgram, Request};
use crate::exec::scope::Scope;
use crate::ir::{Key, Program};
use crate::tensor::{Scalar, Tensor};

/// Runs programs as written, one op after another. It is slow, and exists to check other results.
#[derive(Clone, Debug, Default)]
pub struct Interpreter {
    scope: Scope,
    in_f64: bool,
}

impl Interpreter {
    /// An interpreter that rounds each op's result to its dtype.
    pub fn new() -> Self {
        Self::default()
    }

    /// An interpreter for which every float is an `f64`. It takes floats of any dtype as feeds and
    /// state, and fetches `f64`.
    pub fn in_f64() -> Self {
        Self { in_f64: true, ..Self::default() }
    }

    /// Starts from this state, such as an executor's.
    pub fn with_scope(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    /// The state store.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// The state store, to set values in.
    pub fn scope_mut(&mut self) -> &mut Scope {
        &mut self.scope
    }

    /// Does what [`Executor::run`](crate::Executor::run) does.
    pub fn run<'a, 'k, 'f, F: Fetches<'f>>(
        &mut self,
        program: &Program,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
        fetches: F,
    ) -> Result<F::Output> {
        let (request, feeds) = Request::resolve(&program.graph, feeds, fetches.keys())?;
        let in_f64 = self.in_f64;
        self.scope.undo_additions_on_error(|scope| run(scope, program, &request, &feeds, in_f64)).map(F::collect)
    }
}

fn run(
    scope: &mut Scope,
    program: &Program,
    request: &Request,
    feeds: &[Feed<'_>],
    in_f64: bool,
) -> Result<Vec<Tensor>> {
    let pruned = PrunedProgram::new(&program.graph, request)?;
    let batches = Batches::take_one(&program.graph, &pruned.readers)?;
    let results = run_pruned(scope, program, &pruned, &batches.added_to(feeds), in_f64)?;
    batches.consume();
    Ok(results)
}

fn run_pruned(
    scope: &mut Scope,
    program: &Program,
    pruned: &PrunedProgram,
    feeds: &[Feed<'_>],
    in_f64: bool,
) -> Result<Vec<Tensor>> {
    let graph = &*program.graph;
    let block = &pruned.block;
    let bindings = Bindings::with_any_float(graph, feeds, in_f64)?;
    pruned.assumptions.run(graph, feeds, &bindings, &|name| bindings.named_size(name))?;
    if let Some(startup) = pruned.startup(program, scope, in_f64)? {
        run(scope, &startup, &Request::default(), &[], in_f64)?;
    }
    // The parameters that the block does not read keep a placeholder.
    let mut params = vec![filled(&[], Scalar::Int(0)); block.params.len()];
    for feed in feeds {
        params[feed.position] = to_array(feed.tensor);
    }
    for &position in &pruned.state_read {
        params[position] = to_array(scope.get(Declared::at(graph, position).name)?);
    }

    let env = Env { bindings: &bindings, iteration: None, in_f64 };
    let (results, final_bindings) = run_block(&env, block, params)?;
    let env = Env { bindings: &final_bindings, ..env };
    let results = results.iter().zip(block.types_of(&block.results));
    let mut tensors: Vec<_> = results.map(|(array, ty)| env.to_tensor(array, ty)).collect::<Result<_>>()?;
    let updates = tensors.split_off(tensors.len() - pruned.state_updated.len());
    for (&position, tensor) in pruned.state_updated.iter().zip(updates) {
        scope.set(Declared::at(graph, position).name, tensor);
    }
    Ok(tensors)
}
