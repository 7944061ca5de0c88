//! Passes that users write: a function from a node to the values that replace it.

use std::sync::Arc;

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use super::prune::prune_to;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::view::Node;
use crate::ir::{Copier, Graph, Guard, Interface, Op, PerValue, Program, Value, Var, Vars, verify_graph};

/// A node that [`Program::rewrite`] is about to copy, with all that is needed to build something else in its place.
#[derive(Debug)]
pub struct Site<'a, 'g> {
    g: &'g Guard,
    node: &'a Node<'a>,
    operands: &'a [Var<'g>],
}

impl<'a, 'g> Site<'a, 'g> {
    /// The node as it is in the old program.
    pub fn node(&self) -> &'a Node<'a> {
        self.node
    }

    /// The guard of the new program. It has all the old inputs and state, and the names of the nodes so far.
    pub fn guard(&self) -> &'g Guard {
        self.g
    }

    /// What the node's operands have become in the new program.
    pub fn operands(&self) -> &'a [Var<'g>] {
        self.operands
    }

    /// Applies the node's op, with its attributes, to these operands.
    pub fn apply(&self, operands: impl AsRef<[Var<'g>]>) -> Vec<Var<'g>> {
        self.emit(&self.node.node.op, operands.as_ref())
    }

    /// Applies an op in the place of the node's own.
    pub(crate) fn emit(&self, op: &Op, operands: &[Var<'g>]) -> Vec<Var<'g>> {
        let node = self.node.node;
        // The node of a gradient may sum over the sequences of its loop, as the one that it replaces did.
        let is_like_original = operands.iter().map(|it| it.ty()).eq(self.operands.iter().map(|it| it.ty()));
        let emit = || self.g.at(&node.origin, || self.g.emit(op.clone(), operands).to_vec());
        self.g.with_rowwise_check(!is_like_original, emit)
    }

    /// Checks that `results` can take the place of the node's own.
    fn check(&self, results: &[Var<'g>]) -> Result<()> {
        let own = self.node.results();
        let (wanted, given) = (own.len(), results.len());
        ensure!(wanted == given, Type, "it has {wanted} results, but the pass gives {given}");
        for (old, new) in own.iter().zip(results) {
            let name = old.name().map(|name| format!(" `{name}`")).unwrap_or_default();
            ensure!(*old.ty() == new.ty(), Type, "its result{name} is {}, but the pass gives {}", old.ty(), new.ty());
        }
        Ok(())
    }
}

type ValuePass<'a> = &'a mut dyn for<'g> FnMut(&str, Var<'g>) -> Option<Var<'g>>;
type NodePass<'a> = &'a mut dyn for<'g> FnMut(&Site<'_, 'g>) -> Option<Vec<Var<'g>>>;

impl Program {
    /// Rebuilds the program node by node. Where `pass` gives values, they replace the results of the node, and must
    /// have their types. Names, handles, updates and readers carry over, and nodes that none of those needs are
    /// dropped.
    ///
    /// The pass sees the nodes inside loops, branches and custom gradients, but not those ops, nor the nodes that it
    /// builds. It also sees the nodes of any gradients, so rewrite a program before adding an optimizer. On an error
    /// the program is left as it was.
    ///
    /// In profiles and errors, the new nodes have the name scope and any imported node of the one that they replace.
    ///
    /// ```
    /// # use rillgraph::{Program, nn::fc};
    /// let mut program = Program::new();
    /// program.guard(|g| _ = fc(g.input("x", "f32[n, 3]"), 2).relu().named("y"))?;
    /// program.rewrite(|site| (site.node().op() == "relu").then(|| vec![site.operands()[0].tanh()]))?;
    /// assert!(program.to_string().contains("y: f32[n, 2] = tanh"));
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    pub fn rewrite(&mut self, mut pass: impl for<'g> FnMut(&Site<'_, 'g>) -> Option<Vec<Var<'g>>>) -> Result<()> {
        self.graph = Arc::new(rewritten(self, &mut pass, &mut |_, _| None)?);
        Ok(())
    }

    /// Rebuilds the program, and has all that reads an input, state or named value read what `pass` gives for it
    /// instead.
    ///
    /// The pass gets each name with its value, and gives `None` or a value of the same type. Unlike
    /// [`rewrite`](Self::rewrite), it can change a parameter for all its readers at once, loops and branches included.
    /// Feeds, fetches and updates still go to the input or state itself. On an error the program is left as it was.
    ///
    /// Gradients that the program already has would not pass through a replacement. So it is an error to replace a
    /// value that has a gradient, or one that is computed from it, unless that is a gradient itself.
    ///
    /// ```
    /// # use rillgraph::{Program, nn::fc};
    /// let mut program = Program::new();
    /// program.guard(|g| _ = fc(g.input("x", "f32[n, 3]"), 2).named("y"))?;
    /// program.replace_values(|name, w| name.ends_with(".w").then(|| w.l2_normalize(0, 1e-12)))?;
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    pub fn replace_values(&mut self, mut pass: impl for<'g> FnMut(&str, Var<'g>) -> Option<Var<'g>>) -> Result<()> {
        self.graph = Arc::new(rewritten(self, &mut |_| None, &mut pass)?);
        Ok(())
    }
}

fn rewritten(program: &Program, node_pass: NodePass<'_>, value_pass: ValuePass<'_>) -> Result<Graph> {
    let Graph { block, interface } = &*program.graph;
    let guard = Guard::resume(declarations_of(&program.graph)?);
    let g = &guard;
    let mut labels = FxHashMap::<Value, Vec<&str>>::default();
    interface.labels.iter().for_each(|(label, &value)| labels.entry(value).or_default().push(label));
    let is_differentiated = differentiated_values(&program.graph);
    // Shows the pass a value that has just been copied, and gives the result the value's labels.
    let mut replace_and_label = |value: Value, copy| {
        let labels = labels.get(&value).map_or(&[][..], Vec::as_slice);
        let names = interface.declaration_of(value).map(|(_, name, _)| name).into_iter().chain(labels.iter().copied());
        let replaced = names.fold(copy, |copy, name| {
            replaced_value(value_pass, name, copy, is_differentiated[value] && !interface.is_gradient(name))
        });
        labels.iter().for_each(|label| g.add_label(label, replaced, interface.gradient_of(label)));
        replaced
    };
    let mut copies = block.table(None);
    for (position, declared) in interface.declarations.values().enumerate() {
        copies[declared.value] =
            Some(g.at(&declared.origin, || replace_and_label(declared.value, declared_at(g, position))));
    }

    // The copier meets the nodes in the same order as this lists them.
    let mut views = program.nodes().filter(|view| view.node.op.body().is_none());
    let mut replace = |node: &crate::ir::Node, _: &Op, operands: &[_]| {
        let site = Site { g, node: &views.next()?, operands };
        let results = g.with_rowwise_check(true, || g.in_place_of(&node.origin, || node_pass(&site)));
        let title = || node.origin.title(&site.node.op());
        if g.has_failed() {
            g.note_failure(&node.origin, format!("while rewriting {} at {}", title(), node.origin.location));
        } else if let Some(Err(error)) = results.as_ref().map(|results| site.check(results)) {
            g.fail(error.context(format_args!("cannot replace {}", title())).at(&node.origin));
        }
        results.map(Vars::from)
    };
    let mut copier = Copier::new(g, &[]);
    copier.keeps_names = true;
    copier.replace = Some(&mut replace);
    for node in &block.nodes {
        copier.node(block, node, &mut copies);
        for &result in &node.results {
            copies[result] = g.at(&node.origin, || copies[result].map(|copy| replace_and_label(result, copy)));
        }
    }
    if !g.has_failed() {
        carry_over(g, interface, &copies);
    }

    let mut graph = guard.finish()?;
    drop_unneeded(&mut graph)?;
    // A pass can replace a node that defines a size with values that have that size, and so leave it undefined.
    verify_graph(&graph).map_err(|error| error!(Type, "the pass has made an invalid program: {error}"))?;
    Ok(graph)
}

/// Marks the values that have a gradient, and all that is computed from them.
fn differentiated_values(Graph { block, interface }: &Graph) -> PerValue<bool> {
    let names = interface.labels.keys().filter_map(|label| interface.gradient_of(label));
    let value_of = |name| interface.declarations.get(name).map(|it| it.value).or(interface.labels.get(name).copied());
    block.descendants(names.filter_map(value_of))
}

/// What `pass` makes of the value called `name`. The replacement must have the same type, and a value that
/// `is_differentiated` cannot be replaced at all.
#[track_caller]
fn replaced_value<'g>(pass: ValuePass<'_>, name: &str, old: Var<'g>, is_differentiated: bool) -> Var<'g> {
    let g = old.guard();
    let new = if g.has_failed() { old } else { g.in_place_of(&g.origin(), || pass(name, old)).unwrap_or(old) };
    if is_differentiated && !new.is(old) {
        let error = error!(Gradient, "cannot replace `{name}`, since the gradients through it are already built");
        return g.fail(error.hint("replace it first, or in a copy `without_optimizer`"));
    }
    if new.ty() != old.ty() {
        return g.fail(error!(Type, "cannot replace `{name}`: it is {}, but the pass gives {}", old.ty(), new.ty()));
    }
    new
}

/// The input or state at a position, as a run begins.
pub(super) fn declared_at(g: &Guard, position: usize) -> Var<'_> {
    g.top(g.with_interface(|interface| interface.declarations[position].value))
}

/// A program with the same inputs and state, and no nodes.
pub(super) fn declarations_of(Graph { block, interface }: &Graph) -> Result<Graph> {
    let mut bare = Graph { interface: interface.clone(), ..Graph::default() };
    bare.interface.remove_gradients();
    bare.interface.labels.clear();
    bare.interface.handles.clear();
    for declared in bare.interface.declarations.values_mut() {
        declared.value = bare.block.add_param(block.types[declared.value].clone());
        declared.update = None;
    }
    bare.interface.reindex(&bare.block)?;
    Ok(bare)
}

/// Gives the new program the handles and updates of the old one, and its labels in their old order.
pub(super) fn carry_over(g: &Guard, old: &Interface, copies: &PerValue<Option<Var<'_>>>) {
    let copy = |value: Value| copies[value].expect("all values have been copied");
    for (&handle, &value) in &old.handles {
        let declared = old.declaration_of(value).map(|(position, ..)| declared_at(g, position));
        let value = g.top_value(declared.unwrap_or_else(|| copy(value)));
        g.with_interface(|new| new.handles.extend(value.map(|value| (handle, value))));
    }
    for (position, declared) in old.declarations.values().enumerate() {
        let is_assigned_by_pass = g.with_interface(|new| new.declarations[position].update.is_some());
        if let Some(update) = declared.update.filter(|_| !is_assigned_by_pass) {
            g.at(&declared.origin, || g.assign(declared_at(g, position), copy(update)));
        }
    }
    g.with_interface(|new| {
        let old_labels = old.labels.keys().filter_map(|label| new.labels.get_key_value(label));
        let ordered = old_labels.chain(&new.labels).map(|(label, &value)| (label.clone(), value));
        new.labels = ordered.collect_dyn::<IndexMap<_, _>>();
    });
}

/// Drops the nodes that no name, handle or update needs.
pub(super) fn drop_unneeded(Graph { block, interface }: &mut Graph) -> Result<()> {
    let updates = interface.declarations.values().filter_map(|declared| declared.update);
    let roots = interface.labels.values().chain(interface.handles.values()).copied().chain(updates);
    *block = prune_to(block, roots.collect_dyn());
    block.results.clear();
    interface.reindex(block)
}
