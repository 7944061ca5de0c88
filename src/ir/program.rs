//! Programs.

use std::fmt;
use std::sync::Arc;

use super::interface::Interface;
use super::ops::Random;
use super::{Atom, Block, Declaration, Guard, Key, Kind, Type};
use crate::erased::IteratorExt;
use crate::error::Result;

/// The contents of a program. The block's parameters are the declarations, and it has no results:
/// each run chooses its own by what it fetches.
#[derive(Clone, Debug, Default)]
pub(crate) struct Graph {
    pub(crate) block: Block,
    pub(crate) interface: Interface,
}

impl Graph {
    /// A symbol or level that `block` needs from the feeds, and none of `inputs` gives.
    pub(crate) fn unbound_size<'a>(block: &Block, inputs: impl Iterator<Item = &'a Type> + Clone) -> Option<Atom> {
        let mut unbound = None;
        let note = &mut |atom: &Atom| {
            let is_fed = atom.name().is_some() && atom.computed_name().is_none();
            unbound = (is_fed && !inputs.clone().any(|ty| ty.binds(atom))).then(|| atom.clone());
            unbound.is_some()
        };
        block.nodes.iter().any(|node| node.op.any_atom(note)).then_some(unbound)?
    }
}

/// A computation over named inputs and state.
///
/// Ops are added inside [`guard`](Self::guard). Cloning is cheap, and ops that are added to a clone
/// do not affect the original. The `Display` form is a stable text made for snapshot tests, which
/// [`parse`](Self::parse) reads back.
///
/// ```
/// # use rillgraph::{Init, Program};
/// let mut program = Program::new();
/// program.guard(|g| {
///     let x = g.input("X", "f32[batch, 3]");
///     x.matmul(g.parameter("W", [3, 2], Init::Xavier)).tanh().named("Y");
/// })?;
/// assert_eq!(program.to_string(), "\
/// program {
///   input X: f32[batch, 3]
///   parameter W: f32[3, 2] = xavier
///   %0: f32[batch, 2] = matmul X, W
///   Y: f32[batch, 2] = tanh %0
/// }
/// ");
/// # Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Program {
    /// Every change makes a new allocation, so its address identifies a revision.
    pub(crate) graph: Arc<Graph>,
}

impl Program {
    /// An empty program with the seed 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty program whose random numbers follow from `seed`.
    pub fn with_seed(seed: u64) -> Self {
        let mut graph = Graph::default();
        graph.interface.seed = seed;
        Self { graph: Arc::new(graph) }
    }

    /// Runs `build`, which adds ops, and returns what it returns.
    ///
    /// Ops do not return errors. Instead the first failure is kept, all later ops do nothing, and
    /// this returns that failure and leaves the program as it was.
    pub fn guard<R>(&mut self, build: impl FnOnce(&Guard) -> R) -> Result<R> {
        let guard = Guard::resume(Graph::clone(&self.graph));
        let output = build(&guard);
        self.graph = Arc::new(guard.finish()?);
        Ok(output)
    }

    fn declared(&self, wanted: fn(&Kind) -> bool) -> impl Iterator<Item = (&str, &Type)> {
        let Graph { block, interface } = &*self.graph;
        let chosen = interface.declarations.iter().filter(move |(_, declared)| wanted(&declared.kind));
        chosen.map(|(name, declared)| (name.as_str(), &block.types[declared.value]))
    }

    /// The inputs with their types, in the order declared.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, &Type)> {
        self.declared(|kind| matches!(kind, Kind::Input))
    }

    /// The parameters with their types, in the order declared.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, &Type)> {
        self.declared(|kind| matches!(kind, Kind::Parameter(_)))
    }

    /// The parameters that optimizers update: all, but for those that an importer or
    /// [`set_trainable`](Self::set_trainable) has taken out.
    pub fn trainable(&self) -> impl Iterator<Item = &str> {
        self.parameters().map(|(name, _)| name).filter(|name| !self.graph.interface.frozen.contains(*name))
    }

    /// Sets whether optimizers that are added later update the parameters that match a
    /// [pattern](crate::Backward::freeze). Their gradients can be fetched either way.
    pub fn set_trainable(&mut self, pattern: &str, is_trainable: bool) -> Result<()> {
        let interface = &self.graph.interface;
        interface.require_match(pattern)?;
        let mut graph = Graph::clone(&self.graph);
        for (name, _) in self.parameters().filter(|(name, _)| interface.matches(pattern, name)) {
            _ = if is_trainable {
                graph.interface.frozen.remove(name)
            } else {
                graph.interface.frozen.insert(name.to_owned())
            };
        }
        self.graph = Arc::new(graph);
        Ok(())
    }

    /// The names of the parameters and other state that match a [pattern](crate::Backward::freeze). It is an error if there
    /// are none.
    pub fn state_matching(&self, pattern: &str) -> Result<Vec<&str>> {
        let interface = &self.graph.interface;
        let is_state = |name: &str| interface.declarations[name].kind != Kind::Input;
        interface.require_match_among(pattern, &is_state)?;
        let names = interface.declarations.keys().map(String::as_str);
        Ok(names.filter(|name| is_state(name) && interface.matches(pattern, name)).collect_dyn())
    }

    /// The second name of an imported weight whose own is generated, such as `encoder.layer.0.output.dense.weight` for
    /// `onnx::MatMul_787`. It comes from the node that reads the weight.
    ///
    /// Feeds, fetches and patterns take either name. Scopes and files of weights have only the first.
    pub fn readable_name(&self, name: &str) -> Option<&str> {
        self.graph.interface.readable_names.get(name).map(String::as_str)
    }

    /// The names of the values that it was imported with, or last [pruned](Self::pruned) to. Otherwise they are
    /// the named values that no op reads, gradients aside.
    pub fn outputs(&self) -> Vec<&str> {
        let Graph { block, interface } = &*self.graph;
        if !interface.outputs.is_empty() {
            return interface.outputs.iter().map(String::as_str).collect_dyn();
        }
        let used = block.used();
        interface
            .labels
            .iter()
            .filter(|&(name, &value)| !used[value] && !interface.is_gradient(name))
            .map(|(name, _)| name.as_str())
            .collect_dyn()
    }

    /// The type of a value.
    pub fn type_of<'k>(&self, key: impl Into<Key<'k>>) -> Result<&Type> {
        Ok(&self.graph.block.types[self.graph.interface.value(key.into())?])
    }

    /// The program that gives all state its initial value.
    ///
    /// Run it to start afresh. Otherwise an executor runs the part for any state that it lacks.
    pub fn startup(&self) -> Program {
        self.startup_of(|_| true)
    }

    /// The startup program for only the state whose names are `wanted`.
    pub(crate) fn startup_of(&self, wanted: impl Fn(&str) -> bool) -> Program {
        let Graph { block, interface } = &*self.graph;
        let mut startup = Program::with_seed(interface.seed);
        let built = startup.guard(|g| {
            for (name, Declaration { value, kind, origin, .. }) in &interface.declarations {
                let Some(init) = kind.init().filter(|_| wanted(name)) else { continue };
                let ty = &block.types[*value];
                let key = Random::key(interface.seed, name);
                g.at(origin, || {
                    g.assign(g.declare(name.clone(), Ok(ty.clone()), kind.clone()), init.build(g, ty, key))
                });
            }
        });
        built.expect("initializers are checked when they are declared");
        startup
    }

    /// Whether `name` is state of an optimizer or the counter of random draws, and so no part of the model.
    pub fn is_training_state(&self, name: &str) -> bool {
        self.graph.interface.is_training_state(name)
    }

    /// Checks the invariants of the IR. The builder keeps them, so a failure is a bug in rillgraph.
    #[doc(hidden)]
    pub fn verify(&self) -> Result<()> {
        super::verify_graph(&self.graph)
    }

    /// The program, to be drawn.
    pub fn diagram(&self) -> super::Diagram {
        super::Diagram(Arc::clone(&self.graph))
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&super::print::program_text(&self.graph, f.alternate()))
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}
