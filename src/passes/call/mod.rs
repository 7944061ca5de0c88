//! Calling one program inside another, by copying the nodes that the wanted values need.

mod assumptions;
mod sizes;
mod state;

use indexmap::IndexMap;
use rustc_hash::FxHashSet;

use super::prune::prune_to;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::ops::{Binary, Distribution, Iota, Random};
use crate::ir::{Block, Copier, Dim, Graph, Guard, Key, Kind, Node, Op, Program, StateRole, Value, Var, Vars};
use crate::tensor::DType;

impl Guard {
    /// Adds the ops with which `program` computes `outputs`, and returns those values.
    ///
    /// Each argument takes the place of an input, a parameter or any named value of `program`, whose symbolic sizes
    /// become those of the arguments. Inputs that the outputs do not need can be left out. A call can be inside a loop
    /// or a branch, and gradients flow through it. If an input `[n, ...]` is given a ragged argument, `n` counts the
    /// rows of all sequences together. An op along that axis, such as `flip(0)`, then mixes the sequences.
    ///
    /// The other parameters and state are declared under their own names in the current
    /// [name scope](Self::name_scope). So two calls in one scope share them, and a call in a scope of its own has its
    /// own. They start from their initializers, with the caller's seed. Those of an imported model are its weights. It
    /// is an error if two different models would share a weight only because both have a layer such as `fc_0`, or were
    /// imported with one name for different tensors. A parameter that any of the called programs has
    /// [frozen](Program::set_trainable) is frozen in the caller. The names of computed values are not copied, nor are
    /// optimizers and readers.
    ///
    /// Each call draws its own random numbers, and updates the state that its outputs read, such as the running
    /// statistics of a batch norm. To have neither, call a copy [for evaluation](Program::for_evaluation).
    ///
    /// ```
    /// # use rillgraph::{Program, nn::fc};
    /// let mut encoder = Program::new();
    /// encoder.guard(|g| _ = fc(g.input("x", "f32[n, 8]"), 4).named("y"))?;
    ///
    /// let mut program = Program::new();
    /// program.guard(|g| {
    ///     let [queries, passages] = ["queries", "passages"].map(|name| g.input(name, "f32[pairs, 8]"));
    ///     let encode = |x| g.call(&encoder, [("x", x)], ["y"])[0];
    ///     (encode(queries) * encode(passages)).sum_axis(1).named("scores");
    ///     g.name_scope("teacher", || encode(queries)).named("target");
    /// })?;
    /// let names: Vec<_> = program.parameters().map(|(name, _)| name).collect();
    /// assert_eq!(names, ["fc_0.w", "fc_0.b", "teacher.fc_0.w", "teacher.fc_0.b"]);
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn call<'g, 'a, 'o>(
        &'g self,
        program: &Program,
        arguments: impl IntoIterator<Item = (impl Into<Key<'a>>, Var<'g>)>,
        outputs: impl IntoIterator<Item = impl Into<Key<'o>>>,
    ) -> Vec<Var<'g>> {
        let arguments: Vec<_> = arguments.into_iter().map(|(key, var)| (key.into(), var)).collect_dyn();
        let outputs: Vec<_> = outputs.into_iter().map(Into::into).collect_dyn();
        self.call_by_keys(&program.graph, &arguments, &outputs)
    }

    /// The body of [`call`](Self::call), which is compiled once for all its callers.
    #[track_caller]
    fn call_by_keys<'g>(
        &'g self,
        callee: &Graph,
        arguments: &[(Key<'_>, Var<'g>)],
        outputs: &[Key<'_>],
    ) -> Vec<Var<'g>> {
        let origin = self.origin();
        let had_failed = self.has_failed();
        let results = self.at(&origin.part_of("call"), || call(self, callee, arguments, outputs));
        if !had_failed {
            self.note_failure(&origin, format!("in the call at {}", origin.location));
        }
        results.unwrap_or_else(|error| vec![self.fail(error.context("call").at(&origin)); outputs.len()])
    }
}

/// A value of the caller that takes the place of one of the callee.
struct Argument<'a, 'g> {
    name: &'a str,
    var: Var<'g>,
}

/// The arguments, by the value of the callee that each replaces.
type Arguments<'a, 'g> = IndexMap<Value, Argument<'a, 'g>>;

fn call<'g>(
    g: &'g Guard,
    callee: &Graph,
    arguments: &[(Key<'_>, Var<'g>)],
    outputs: &[Key<'_>],
) -> Result<Vec<Var<'g>>> {
    let interface = &callee.interface;
    let mut arguments = resolve(callee, arguments)?;
    let outputs = outputs.iter().map(|&output| interface.value(output)).collect_dyn::<Result<Vec<_>>>()?;
    let sizes = sizes::bind(&callee.block, &mut arguments)?;
    let (block, updated) = needed_part(callee, &arguments, &outputs);
    let used = block.used();
    for (name, declared) in &interface.declarations {
        let is_missing =
            declared.kind == Kind::Input && used[declared.value] && !arguments.contains_key(&declared.value);
        ensure!(!is_missing, Feed, "the input `{name}`, {}, is needed but not given", block.types[declared.value]);
    }
    sizes::require_all_bound(callee, &block, &arguments, &sizes)?;
    assumptions::carry_over(g, callee, &used, &outputs, &arguments, &sizes)?;

    let mut params = Vec::new();
    for &param in &block.params {
        params.push(match (arguments.get(&param), used[param]) {
            (Some(argument), _) => Some(argument.var),
            (None, true) => Some(state::declare(g, callee, param)?),
            (None, false) => None,
        });
    }
    state::reserve_layer_names(g, interface);

    let draw_positions = positions_of_draws(&block);
    let mut replace = |node: &Node, op: &Op, _: &[Var<'g>]| match op {
        // In a step, the rows are in no fixed order, so each gets a key from the loop in place of its position.
        Op::Iota(Iota { size, .. }) if *size == Dim::active() && draw_positions.contains(&std::ptr::from_ref(node)) => {
            Some(Vars::from_elem(g.row_keys(size, g.innermost()).cast(DType::I64), 1))
        }
        _ => None,
    };
    let mut copier = Copier::new(g, &params.iter().flatten().copied().collect_dyn::<Vec<_>>());
    copier.sizes = sizes;
    copier.replace = Some(&mut replace);
    let mut results = copier.block(&block, params).into_vec();
    for (position, update) in updated.into_iter().zip(results.split_off(outputs.len())) {
        state::update(g, callee, position, update)?;
    }
    Ok(results)
}

fn resolve<'a, 'g>(callee: &'a Graph, arguments: &[(Key<'a>, Var<'g>)]) -> Result<Arguments<'a, 'g>> {
    let interface = &callee.interface;
    let mut resolved = Arguments::new();
    for &(key, var) in arguments {
        let declared = interface.position(key).map(|position| interface.declarations[position].value);
        let value = declared.map_or_else(|| interface.value(key), Ok)?;
        let name = key.name().or_else(|| interface.name_of(value)).unwrap_or("a handle");
        if resolved.insert(value, Argument { name, var }).is_some() {
            return Err(error!(Feed, "`{name}` is given twice"));
        }
    }
    Ok(resolved)
}

/// The nodes that the outputs need, and the positions of the state that they read and the callee updates.
///
/// The block's results are the outputs and then those updates. The computed values among the arguments have become
/// parameters of it.
fn needed_part(callee: &Graph, arguments: &Arguments<'_, '_>, outputs: &[Value]) -> (Block, Vec<usize>) {
    let mut block = callee.block.clone();
    for node in &mut block.nodes {
        for result in node.results.iter_mut().filter(|result| arguments.contains_key(*result)) {
            // The node may still be needed for another result, so it defines a value that nothing reads instead.
            block.params.push(*result);
            *result = block.types.push(block.types[*result].clone());
        }
    }
    // A size that an argument gives must not keep alive the node that has defined it.
    let is_given =
        |size: &Dim| arguments.keys().any(|&value| size.atom().is_some_and(|it| block.types[value].binds(it)));
    let is_needed = block.ancestors(outputs.iter().copied());
    let keeps = |node: &&Node| !node.op.defines().is_some_and(is_given) || node.results.iter().any(|&it| is_needed[it]);
    block.nodes = block.nodes.iter().filter(keeps).cloned().collect_dyn();

    let mut roots = outputs.to_vec();
    let mut updated = Vec::new();
    loop {
        let part = prune_to(&block, roots.clone());
        let used = part.used();
        for (position, declared) in callee.interface.declarations.values().enumerate() {
            let is_own_state =
                declared.kind.role() == Some(StateRole::Model) && !arguments.contains_key(&declared.value);
            if let Some(update) = declared.update.filter(|_| is_own_state && used[declared.value])
                && !updated.contains(&position)
            {
                updated.push(position);
                roots.push(update);
            }
        }
        if roots.len() == part.results.len() {
            return (part, updated);
        }
    }
}

/// The `arange` nodes that give the rows of a random draw their positions, as in `keys(key + cast(arange))`.
fn positions_of_draws(block: &Block) -> FxHashSet<*const Node> {
    let producers = block.producers();
    let positions = |node: &Node| {
        matches!(node.op, Op::Random(Random { distribution: Distribution::Keys, .. })).then_some(())?;
        let sum = producers[node.operands[0]].filter(|sum| sum.op == Op::Binary(Binary::Add))?;
        let cast = producers[sum.operands[1]].filter(|cast| matches!(cast.op, Op::Cast(_)))?;
        producers[cast.operands[0]].map(std::ptr::from_ref)
    };
    block.nodes.iter().filter_map(positions).collect_dyn()
}
