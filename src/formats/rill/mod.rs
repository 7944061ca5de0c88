//! The JSON form of a program.
//!
//! A program is converted to the plain structs of [`schema`], which serde writes and reads. They spell out their own
//! words, so renaming anything in the IR leaves saved files alone. Only elementwise ops go by the names in the IR's
//! text, which are stable too.

mod assumptions;
mod convert;
mod ops;
mod origins;
mod schema;
mod serialize;

use serde_json::Value as Json;

use self::convert::{Reader, Saved, Writer, load_field, set_of};
pub(super) use self::schema::VERSION;
use super::json::{SchemaError, typed};
use crate::erased::IteratorExt;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::exec::Scope;
use crate::ir::{Block, Declaration, Graph, Interface, Kind, Op, PerValue, StateRole, Value, Values, implied_gradient};
use crate::origin::Origin;

/// The text of a program. The tensors in it are added to `tensors`.
pub(super) fn write(graph: &Graph, tensors: &mut Scope) -> Result<String> {
    let text = serde_json::to_string(&save_program(graph, tensors)).expect("the schema is plain data");
    // The parser limits how deep JSON nests, and a file that it would refuse must not be written.
    ensure!(serde_json::from_str::<Json>(&text).is_ok(), Format, "the program nests too deeply to be saved");
    Ok(text)
}

/// The program of a text. The tensors that belong to it alone are taken out of `tensors`.
pub(super) fn read(text: &str, tensors: &mut Scope, origin: &Origin) -> Result<Graph> {
    let json: Json = serde_json::from_str(text).map_err(|why| error!(Format, "{why}"))?;
    let saved: schema::Program = typed(&json).map_err(SchemaError::into_error)?;
    drop(json);
    let graph = load_program(&saved, &Reader { tensors, origin: origin.clone() })?;
    let embedded = set_of::<String>(&saved.embedded);
    let state = tensors.iter().filter(|(name, _)| !embedded.contains(*name));
    *tensors = state.map(|(name, tensor)| (name, tensor.clone())).collect_dyn();
    Ok(graph)
}

/// Refuses what a later release has written in a later version of the format.
pub(super) fn require_readable(version: u64) -> Result<()> {
    if version > VERSION {
        let error = error!(Format, "the file has format version {version}, but this rillgraph reads up to {VERSION}");
        return Err(error.hint("upgrade rillgraph"));
    }
    Ok(())
}

/// The error for a saved program that cannot be loaded.
pub(super) fn invalid_program(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Unsupported => error,
        _ => error.with_kind(ErrorKind::Format).context("the program is not valid"),
    }
}

fn save_program(Graph { block, interface }: &Graph, tensors: &mut Scope) -> schema::Program {
    let mut cx = Writer::new(interface, tensors);
    let numbers = numbers(block);
    // Constants are numbered as they are met, so the order matters: the initializers come before the block.
    let mut declarations = Vec::new();
    for (name, declared) in &interface.declarations {
        declarations.push(save_declaration(name, declared, &numbers, &mut cx));
    }
    let block = block.save(&mut cx);
    let assumptions = interface.assumptions.save(&mut cx);

    let mut labels = Vec::new();
    let mut gradient_of = Vec::new();
    for (label, &value) in &interface.labels {
        labels.push((label.clone(), numbers[value]));
        let target = interface.gradient_of(label);
        if target != implied_gradient(label) {
            gradient_of.push((label.clone(), target.map(str::to_owned)));
        }
    }
    schema::Program {
        block,
        declarations,
        labels,
        counters: interface.counters.iter().map(|(stem, &count)| (stem.clone(), count)).collect_dyn(),
        outputs: interface.outputs.clone(),
        frozen: interface.frozen.iter().cloned().collect_dyn(),
        seed: interface.seed,
        embedded: cx.embedded,
        gradient_of,
        assumptions,
        readable_names: interface.readable_names.clone().into_iter().collect_dyn(),
    }
}

fn load_program(saved: &schema::Program, cx: &Reader<'_>) -> Result<Graph> {
    let block = Block::load(&saved.block, cx)?;
    let values: Vec<_> = values(&block).collect_dyn();
    let mut interface = Interface::default();

    ensure!(
        saved.declarations.len() == block.params.len(),
        Format,
        "each parameter of the block needs one declaration"
    );
    for (declared, &value) in saved.declarations.iter().zip(&block.params) {
        let name = &declared.name;
        interface.require_free(name)?;
        let kind = load_kind(declared, cx).map_err(|error| error.context(format_args!("`{name}`")))?;
        kind.check(&block.types[value])?;
        let update = declared.update.map(|number| numbered(&values, number)).transpose()?;
        ensure!(update.is_none() || kind != Kind::Input, Format, "the input `{name}` is updated");
        interface
            .declarations
            .insert(name.clone(), Declaration { update, ..Declaration::new(value, kind, &cx.origin) });
    }
    for (label, number) in &saved.labels {
        interface.add_label(label, numbered(&values, *number)?, implied_gradient(label))?;
    }
    for (label, target) in &saved.gradient_of {
        ensure!(interface.labels.contains_key(label), Format, "`gradient_of` lists `{label}`, which is no label");
        interface.set_gradient_of(label, target.as_deref());
    }
    for (stem, count) in &saved.counters {
        interface.counters.insert(stem.clone(), *count);
    }
    for name in &saved.outputs {
        interface.value(name.into())?;
    }
    interface.outputs = saved.outputs.clone();
    interface.frozen = set_of(&saved.frozen);
    interface.seed = saved.seed;
    interface.readable_names = saved.readable_names.iter().cloned().collect_dyn();
    interface.assumptions = load_field("assumptions", &saved.assumptions, cx)?;
    interface.reindex(&block)?;
    let graph = Graph { block, interface };
    crate::ir::verify_graph(&graph)?;
    Ok(graph)
}

fn save_declaration(
    name: &str,
    declared: &Declaration,
    numbers: &PerValue<usize>,
    cx: &mut Writer<'_>,
) -> schema::Declaration {
    let kind = match declared.kind {
        Kind::Input => schema::Kind::Input,
        Kind::Parameter(_) => schema::Kind::Parameter,
        Kind::State(..) => schema::Kind::State,
    };
    let role = match declared.kind.role().filter(|&role| role != StateRole::implied_by(name)) {
        Some(StateRole::Model) => Some(schema::StateRole::Model),
        Some(StateRole::Optimizer) => Some(schema::StateRole::Optimizer),
        Some(StateRole::RunCounter) | None => None,
    };
    schema::Declaration {
        name: name.to_owned(),
        kind,
        init: declared.kind.init().map(|init| init.save(cx)),
        update: declared.update.map(|update| numbers[update]),
        role,
    }
}

fn load_kind(declared: &schema::Declaration, cx: &Reader<'_>) -> Result<Kind> {
    let init = || load_field("init", declared.init.as_ref().ok_or_else(|| error!(Format, "`init` is missing"))?, cx);
    let role = match declared.role {
        None => StateRole::implied_by(&declared.name),
        Some(schema::StateRole::Model) => StateRole::Model,
        Some(schema::StateRole::Optimizer) => StateRole::Optimizer,
    };
    let is_state = matches!(declared.kind, schema::Kind::State);
    ensure!(is_state || declared.role.is_none(), Format, "only state has a `role`");
    Ok(match declared.kind {
        schema::Kind::Input => Kind::Input,
        schema::Kind::Parameter => Kind::Parameter(init()?),
        schema::Kind::State => Kind::State(init()?, role),
    })
}

/// The values of a block in the order in which the file numbers them.
fn values(block: &Block) -> impl Iterator<Item = Value> {
    block.params.iter().chain(block.nodes.iter().flat_map(|node| &node.results)).copied()
}

fn numbers(block: &Block) -> PerValue<usize> {
    let mut numbers = block.table(0);
    for (number, value) in values(block).enumerate() {
        numbers[value] = number;
    }
    numbers
}

/// The value with this number, among those that are defined so far.
fn numbered(values: &[Value], number: usize) -> Result<Value> {
    values.get(number).copied().ok_or_else(|| error!(Format, "value {number} is used before it is defined"))
}

fn all_numbered(values: &[Value], numbers: &[usize]) -> Result<Values> {
    let mut found = Values::new();
    for &number in numbers {
        found.push(numbered(values, number)?);
    }
    Ok(found)
}

impl Saved for Block {
    type Schema = schema::Block;

    fn save(&self, cx: &mut Writer<'_>) -> schema::Block {
        let numbers = numbers(self);
        let list = |values: &[Value]| values.iter().map(|&value| numbers[value]).collect_dyn();
        let mut saved = schema::Block { results: list(&self.results), ..origins::save(&self.nodes) };
        for &param in &self.params {
            saved.params.push(self.types[param].save(cx));
        }
        for node in &self.nodes {
            saved.nodes.push(schema::Node { op: node.op.save(cx), operands: list(&node.operands) });
        }
        saved
    }

    fn load(saved: &schema::Block, cx: &Reader<'_>) -> Result<Self> {
        let mut block = Block::default();
        let mut values = Vec::new();
        for ty in &saved.params {
            values.push(block.add_param(load_field("params", ty, cx)?));
        }
        for (index, (node, origin)) in saved.nodes.iter().zip(origins::load(saved, &cx.origin)).enumerate() {
            let op = Op::load(&node.op, cx)?;
            let name = op.name();
            let operands =
                all_numbered(&values, &node.operands).map_err(|error| error.context(format_args!("node {index}")))?;
            values.extend(block.add_inferred(op, operands, &origin).map_err(|error| error.context(name))?);
        }
        block.results = all_numbered(&values, &saved.results)?.to_vec();
        Ok(block)
    }
}
