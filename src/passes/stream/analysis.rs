//! Finding what the step program computes, and what it takes from the opening.

use std::sync::Arc;

use indexmap::IndexSet;

use super::axes::Axes;
use super::forms::{Form, Forms};
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::ir::ops::Role;
use crate::ir::{Atom, Block, Dim, Graph, Kind, Node, Op, PerValue, Value};

/// Which rows of a value the step program needs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    None,
    /// Those of the steps whose outputs the caller wants.
    Wanted,
    All,
}

/// A node of the step program.
pub(super) struct StepNode<'a> {
    pub(super) node: &'a Node,
    pub(super) form: Form,
    /// Whether it runs only on the wanted steps. The layers after a model's last state do, such as its logits.
    pub(super) is_for_wanted: bool,
}

pub(super) struct Analysis<'a> {
    pub(super) block: &'a Block,
    pub(super) axes: &'a Axes,
    pub(super) nodes: Vec<StepNode<'a>>,
    /// The values of each sequence that the opening computes, and the step program reads.
    pub(super) statics: Vec<Value>,
    /// The levels that the step program mentions, but that no static value has.
    pub(super) unbound_levels: Vec<Dim>,
    /// The positions of the inputs that have rows for the steps, or that all sequences share.
    pub(super) step_inputs: Vec<usize>,
    pub(super) max_length: Option<usize>,
}

impl<'a> Analysis<'a> {
    /// Goes from the results of `block` back to its parameters, which are the declarations of `graph`.
    pub(super) fn new(graph: &Graph, block: &'a Block, axes: &'a Axes) -> Result<Self> {
        let mut forms = Forms::new(block, axes);
        let mut needs = block.table(Need::None);
        block.results.iter().for_each(|&result| needs[result] = Need::Wanted);
        let mut sizes = IndexSet::<Atom>::default();
        let mut nodes = Vec::new();
        let mut statics = Vec::new();
        // The walk goes on after a refusal, since that of the earliest node is the likeliest cause.
        let mut refusal = None;
        for node in block.nodes.iter().rev() {
            let defined = node.op.defines().and_then(Dim::atom);
            if defined.is_some_and(|size| sizes.contains(size)) {
                needs[node.results[0]] = Need::All;
            }
            let needed: Vec<Value> = node.results.iter().copied().filter(|&it| needs[it] > Need::None).collect_dyn();
            let Some(&first) = needed.first() else { continue };
            let is_joinable = |value: &Value| axes.is_joinable(&block.types[*value]);
            let form = if forms.is_of_steps[first] {
                forms.of(node)
            } else if needed.iter().all(is_joinable) && !matches!(defined, Some(Atom::Symbol(_))) {
                statics.extend(needed);
                continue;
            } else {
                forms.require_independent(node).map(|()| Form::PerSequence)
            };
            let form = form.unwrap_or_else(|error| {
                refusal = Some(error.in_op(node.op.name(), &node.origin));
                // A mask is always padded, so its nodes would get the blame that belongs to their attention.
                let is_attention = matches!(node.op, Op::Attention(_));
                if is_attention { Form::SelfAttention { window: None, mask: None } } else { Form::PerSequence }
            });
            let is_for_wanted = matches!(form, Form::RowWise)
                && needed.iter().all(|&result| needs[result] == Need::Wanted)
                && has_only_plain_rows(block, axes, node);
            for_each_read(node, &form, &mut |value| {
                let need = if is_for_wanted && forms.is_of_steps[value] { Need::Wanted } else { Need::All };
                needs[value] = needs[value].max(need);
            });
            node.op.any_atom(&mut |atom| {
                sizes.extend(atom.name().map(|_| atom.clone()));
                false
            });
            nodes.push(StepNode { node, form, is_for_wanted });
        }
        if let Some(node) = block.nodes.iter().find(|node| draws_random_numbers(node)) {
            let error = error!(Unsupported, "cannot be streamed, since its draws depend on the batch and on the run");
            return Err(error.in_op(node.op.name(), &node.origin).hint("feed the random numbers as an input"));
        }
        refusal.map_or(Ok(()), Err)?;
        nodes.reverse();

        let mut analysis = Self {
            block,
            axes,
            nodes,
            statics,
            unbound_levels: Vec::new(),
            step_inputs: Vec::new(),
            max_length: forms.max_length,
        };
        analysis.sort_inputs(graph, &needs, &sizes)?;
        analysis.find_unbound_levels(&sizes);
        Ok(analysis)
    }

    /// Decides for each input whether it is fed in every run, or is a static value. `sizes` are those that nodes mention.
    fn sort_inputs(&mut self, graph: &Graph, needs: &PerValue<Need>, sizes: &IndexSet<Atom>) -> Result<()> {
        let axes = self.axes;
        let declarations = graph.interface.declarations.iter().enumerate();
        for (position, (name, declared)) in declarations.filter(|(_, (_, declared))| declared.kind == Kind::Input) {
            let ty = &self.block.types[declared.value];
            let is_read = needs[declared.value] > Need::None;
            let has_rows_for_steps = ty.shape().first().is_some_and(|rows| axes.steps().own(rows));
            if has_rows_for_steps && axes.steps().have_rows_in(ty) {
                self.step_inputs.push(position);
            } else if axes.steps().occur_in_type(ty) || (is_read && axes.has_sequences(ty) && !axes.is_joinable(ty)) {
                let error = error!(Unsupported, "cannot stream the input `{name}`, which is {ty}");
                return Err(error.at(&declared.origin).hint("sequences and steps can only be on the first axis"));
            } else if axes.has_sequences(ty) {
                self.statics.extend(is_read.then_some(declared.value));
            } else if is_read || self.is_needed_for_size(graph, position, sizes) {
                self.step_inputs.push(position);
            }
        }
        Ok(())
    }

    /// Whether an input gives one of `sizes` that no input with rows for the steps or the sequences gives.
    fn is_needed_for_size(&self, graph: &Graph, position: usize, sizes: &IndexSet<Atom>) -> bool {
        let ty = |value: Value| &self.block.types[value];
        let own = ty(graph.interface.declarations[position].value);
        let others = graph.block.params.iter().map(|&param| ty(param));
        let others = others.filter(|other| self.axes.sequences().occur_in_type(other));
        sizes.iter().any(|size| own.binds(size) && !others.clone().any(|other| other.binds(size)))
    }

    fn find_unbound_levels(&mut self, sizes: &IndexSet<Atom>) {
        let is_bound = |level: &Dim| {
            self.statics.iter().any(|&value| self.block.types[value].shape()[0].levels().contains(&level))
        };
        let levels = sizes.iter().map(|atom| Dim::from(atom.clone()));
        let unbound = levels.filter(|dim| dim.is_ragged() && self.axes.counts_sequences(dim) && !is_bound(dim));
        self.unbound_levels = unbound.collect_dyn();
    }

    /// The levels of the static values that the opening computes the lengths of.
    pub(super) fn computed_levels(&self) -> impl Iterator<Item = (&Dim, &Arc<str>)> {
        let rows = self.statics.iter().map(|&value| &self.block.types[value].shape()[0]).chain(&self.unbound_levels);
        rows.flat_map(Dim::levels).filter_map(|level| Some((level, level.atom()?.computed_name()?)))
    }
}

/// Calls `visit` with each value that the step program needs for a node.
fn for_each_read(node: &Node, form: &Form, visit: &mut dyn FnMut(Value)) {
    for (index, &operand) in node.operands.iter().enumerate() {
        let is_read = match (form, &node.op) {
            (Form::Recurrent, Op::Scan(scan)) => scan.roles[index] != Role::Carry,
            (Form::SelfAttention { .. }, _) => index < 3,
            (Form::CrossAttention, _) => index == 0,
            _ => true,
        };
        if is_read {
            visit(operand);
        }
    }
    if let Form::SelfAttention { mask: Some(mask), .. } = form {
        mask.for_each_value(visit);
    }
}

/// Whether each of a node's values has one row for each step, or none.
fn has_only_plain_rows(block: &Block, axes: &Axes, node: &Node) -> bool {
    let mut types = node.operands.iter().chain(&node.results).map(|&value| &block.types[value]);
    node.op.body().is_none() && types.all(|ty| axes.has_row_per_step(ty) || !axes.steps().occur_in_type(ty))
}

fn draws_random_numbers(node: &Node) -> bool {
    let is_draw = |op: &Op| matches!(op, Op::Random(_));
    is_draw(&node.op) || node.op.body().is_some_and(|body| body.any_op(&is_draw))
}
