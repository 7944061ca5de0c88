//! `If`, `Loop` and `Scan`.

mod branch;
mod repeat;
mod scan;

use super::super::proto::{Graph, Size, ValueInfo};
use super::{Item, Node};
use crate::erased::IteratorExt;
use crate::formats::build;
use crate::ir::{Dim, Var};

table! { n;
    If "then_branch else_branch" => branch::branch(n)?;
    Loop "body" => repeat::repeat(n)?;
    Scan "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions" => scan::scan(n)?;
}

/// Builds a graph inside a loop or branch. On a failure it fails the guard, and gives as many inert values.
fn call<'a, 'g>(n: &Node<'_, 'a, 'g>, graph: &'a Graph, inputs: Vec<Item<'g>>) -> Vec<Item<'g>> {
    let outputs = n.importer.subgraph(n.frame, graph, inputs);
    let outputs = outputs.unwrap_or_else(|error| vec![n.g().fail(error).into(); graph.outputs.len()]);
    // A size that is computed inside need not be measured if the graph says what it always is.
    let as_declared = |(item, declared): (Item<'g>, &ValueInfo)| {
        let Item::Tensor(var) = item else { return item };
        let sizes = declared.tensor_type().and_then(|ty| ty.shape.as_ref()).into_iter().flat_map(|shape| &shape.dims);
        let axes = sizes.zip(build::shape(var)).enumerate();
        Item::Tensor(axes.fold(var, |var, (axis, (declared, own))| match declared.size {
            Some(Size::Fixed(size @ 0..)) if n.g().is_local(&own) => {
                var.conform_axis(axis, &Dim::integer(size), "graph")
            }
            _ => var,
        }))
    };
    outputs.into_iter().zip(&graph.outputs).map(as_declared).collect_dyn()
}

/// The tensors that some items consist of.
fn tensors_of<'g>(items: &[Item<'g>]) -> Vec<Var<'g>> {
    let tensors = |item: &Item<'g>| match item {
        Item::Tensor(var) | Item::Stack(var) => vec![*var],
        Item::List(list) => list.clone(),
        Item::Absent => Vec::new(),
    };
    items.iter().flat_map(tensors).collect_dyn()
}

/// Undoes [`tensors_of`]: items of the same kinds as `like`, which consist of other tensors.
fn items_like<'g>(like: &[Item<'g>], tensors: &[Var<'g>]) -> Vec<Item<'g>> {
    let mut tensors = tensors.iter().copied();
    let mut replaced = |own| tensors.next().unwrap_or(own);
    let item = |like: &Item<'g>| match like {
        Item::Tensor(var) => Item::Tensor(replaced(*var)),
        Item::Stack(var) => Item::Stack(replaced(*var)),
        Item::List(list) => Item::List(list.iter().copied().map(&mut replaced).collect_dyn()),
        Item::Absent => Item::Absent,
    };
    like.iter().map(item).collect_dyn()
}

/// Whether two items are of one kind, and consist of as many tensors.
fn are_alike(a: &Item<'_>, b: &Item<'_>) -> bool {
    match (a, b) {
        (Item::List(a), Item::List(b)) => a.len() == b.len(),
        (Item::Tensor(_), Item::Tensor(_)) | (Item::Stack(_), Item::Stack(_)) | (Item::Absent, Item::Absent) => true,
        _ => false,
    }
}
