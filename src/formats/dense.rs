//! A model as the exporters see it: one block without levels, and the names and weights around it.

use indexmap::{IndexMap, IndexSet};

use super::Model;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::exec::{Executor, NO_FEEDS, NO_FETCHES, evaluate, require_state};
use crate::ir::ops::Fill;
use crate::ir::{Block, Dim, Graph, Kind, Node, Op, PerValue, Program, StateRole, Value, unify_shapes};
use crate::passes::{densify, levels_of, prune, trimmed};
use crate::tensor::Tensor;

pub(super) struct Weight {
    /// The name that it is declared with, and then any labels of it, as tied weights have.
    pub(super) names: Vec<String>,
    pub(super) value: Value,
    pub(super) tensor: Tensor,
    /// For a parameter, whether it is trainable.
    pub(super) is_trained: Option<bool>,
    pub(super) update: Option<Value>,
}

pub(super) struct Dense {
    pub(super) block: Block,
    /// After a ragged `x` comes `x.lengths`, and for a further level `x.lengths.lengths`. An input has them only for
    /// levels that no earlier one has.
    pub(super) inputs: Vec<(String, Value)>,
    pub(super) outputs: Vec<(String, Value)>,
    pub(super) weights: Vec<Weight>,
    /// The first name of each computed value that has one.
    pub(super) names: PerValue<Option<String>>,
}

/// Each level of a named value, with the name of its lengths.
fn lengths_of<'a>(name: &'a str, ty: &'a crate::Type) -> impl Iterator<Item = (Dim, String)> {
    levels_of(ty).zip(1..).map(move |(level, depth)| (level.clone(), format!("{name}{}", ".lengths".repeat(depth))))
}

impl Dense {
    /// With `is_trained`, the export can be trained further: it keeps all model state with its updates, and the
    /// `training` flag is not fixed to false. `keeps` says which attention nodes need not be decomposed.
    pub(super) fn new(model: &Model, is_trained: bool, keeps: fn(&Node) -> bool) -> Result<Self> {
        let names = model.program.outputs();
        ensure!(!names.is_empty(), Name, "the program has no named outputs");
        let Graph { block, interface } = &needed(&model.program, &names, is_trained)?;
        let program = Program { graph: Graph { block: block.clone(), interface: interface.clone() }.into() };
        let mut executor = Executor::new().with_scope(model.scope.clone());
        executor.run(&program.startup_of(|name| model.scope.find(name).is_none()), NO_FEEDS, NO_FETCHES)?;

        let declarations = &interface.declarations;
        // For each level, the first input that has it and the name of its lengths.
        let mut fed = IndexMap::new();
        for (name, declared) in declarations {
            lengths_of(name, &block.types[declared.value])
                .for_each(|(level, own)| _ = fed.entry(level).or_insert((name, own)));
        }
        let outputs =
            names.iter().map(|&name| Ok((name, interface.value(name.into())?))).collect_dyn::<Result<Vec<_>>>()?;
        let fetched: Vec<Vec<_>> =
            outputs.iter().map(|&(name, value)| lengths_of(name, &block.types[value]).collect_dyn()).collect_dyn();
        let updates: Vec<_> = declarations.values().filter_map(|declared| declared.update).collect_dyn();
        let results = outputs
            .iter()
            .map(|&(_, value)| value)
            .chain(updates.iter().copied())
            .chain(interface.labels.values().copied());
        let fed_levels: Vec<_> = fed.keys().cloned().collect_dyn();
        let fetched_levels: Vec<_> = fetched.iter().flatten().map(|(level, _)| level.clone()).collect_dyn();
        let mut dense = densify(
            &Block { results: results.collect_dyn(), ..block.clone() },
            &fed_levels,
            &fetched_levels,
            keeps,
            &evaluate,
        )?;

        let mut results = std::mem::take(&mut dense.results).into_iter();
        let [values, updates, labelled] = [outputs.len(), updates.len(), interface.labels.len()]
            .map(|count| results.by_ref().take(count).collect_dyn::<Vec<_>>());
        let mut exported = Self {
            names: dense.table(None),
            block: Block::default(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            weights: Vec::new(),
        };
        for ((name, value), lengths) in names.iter().zip(values).zip(fetched) {
            exported.outputs.push((name.to_string(), value));
            exported.outputs.extend(lengths.into_iter().map(|(_, name)| name).zip(&mut results));
        }
        interface
            .labels
            .keys()
            .zip(&labelled)
            .rev()
            .for_each(|(name, &value)| exported.names[value] = Some(name.clone()));

        let mut aliases = block.table(Vec::new());
        let output_names: IndexSet<&str> = names.iter().copied().collect_dyn();
        for (label, &value) in interface.labels.iter().filter(|(label, _)| !output_names.contains(label.as_str())) {
            aliases[value].push(label);
        }
        let mut updates = updates.into_iter();
        let (own, lengths) = dense.params.split_at(declarations.len());
        for ((name, declared), &value) in declarations.iter().zip(own) {
            let update = declared.update.and_then(|_| updates.next());
            if declared.kind == Kind::Input {
                let lengths = fed.values().zip(lengths).filter(|((input, _), _)| *input == name);
                exported.inputs.extend(
                    [(name.clone(), value)].into_iter().chain(lengths.map(|((_, name), &value)| (name.clone(), value))),
                );
            } else if declared.kind.role() != Some(StateRole::RunCounter) {
                let tensor = executor.scope().get(name)?.clone();
                require_state(name, &block.types[declared.value], &tensor, false)?;
                let is_trained = matches!(declared.kind, Kind::Parameter(_)).then(|| !interface.frozen.contains(name));
                exported.weights.push(Weight {
                    names: [name].into_iter().chain(aliases[declared.value].iter().copied()).cloned().collect_dyn(),
                    value,
                    tensor,
                    is_trained,
                    update,
                });
            }
        }
        let mut taken = IndexSet::new();
        for name in
            exported.inputs.iter().map(|(name, _)| name).chain(exported.weights.iter().map(|weight| &weight.names[0]))
        {
            ensure!(taken.insert(name), Name, "the name `{name}` is needed for the lengths of an input");
        }
        dense.results = exported
            .outputs
            .iter()
            .map(|&(_, value)| value)
            .chain(exported.weights.iter().filter_map(|weight| weight.update))
            .collect_dyn();
        Ok(Self { block: prune(&dense), ..exported })
    }
}

/// The part of a program that is exported. An input that nothing at all reads stays, as it is part of an imported
/// model's signature.
fn needed(program: &Program, outputs: &[&str], is_trained: bool) -> Result<Graph> {
    // Removing the optimizer would remove an output that is a gradient or its state.
    let interface = &program.graph.interface;
    let exports_training = outputs.iter().any(|name| interface.is_gradient(name) || interface.is_training_state(name));
    let is_trained = is_trained && !exports_training;
    let program = if is_trained { program.without_optimizer()? } else { program.for_evaluation() };
    let graph = Graph::clone(&program.graph);
    let used = graph.block.used();
    let mut roots = outputs.iter().map(|&name| graph.interface.value(name.into())).collect_dyn::<Result<Vec<_>>>()?;
    for declared in graph.interface.declarations.values() {
        let is_root = match declared.kind {
            Kind::Input => !used[declared.value],
            Kind::State(_, StateRole::RunCounter) => false,
            Kind::Parameter(_) | Kind::State(..) => is_trained,
        };
        if is_root {
            roots.extend(declared.update.into_iter().chain([declared.value]));
        }
    }
    trimmed(graph, roots)
}

/// An operand of an elementwise op, for a framework that broadcasts by itself.
#[derive(Clone, Copy)]
pub(super) enum BroadcastOperand<'a> {
    Value(Value),
    Number(&'a Fill),
}

/// The operands of an elementwise node, with each broadcast replaced by its source and each fill by its number. If
/// implicit broadcasting would then not give the shape of the result, the first operand stays as it is.
pub(super) fn broadcast_operands<'a>(
    block: &Block,
    producers: &PerValue<Option<&'a Node>>,
    node: &Node,
) -> Vec<BroadcastOperand<'a>> {
    let unbroadcast = |&value: &Value| match producers[value].map(|source| (&source.op, &source.operands[..])) {
        Some((Op::Fill(fill), _)) => BroadcastOperand::Number(fill),
        Some((Op::Broadcast(_), &[source])) => BroadcastOperand::Value(source),
        _ => BroadcastOperand::Value(value),
    };
    let mut operands: Vec<_> = node.operands.iter().map(unbroadcast).collect_dyn();
    let shapes = operands.iter().filter_map(|operand| {
        if let BroadcastOperand::Value(value) = operand { Some(block.types[*value].shape()) } else { None }
    });
    let implied = shapes.map(|shape| Some(shape.to_vec())).reduce(|a, b| unify_shapes(&a?, &b?).ok()).flatten();
    if implied.as_deref() != Some(block.types[node.results[0]].shape()) {
        operands[0] = BroadcastOperand::Value(node.operands[0]);
    }
    operands
}
