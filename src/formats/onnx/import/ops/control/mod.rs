//! `If`, `Loop`, `Scan` and `SequenceMap`.

mod branch;
mod repeat;
mod scan;

use super::super::node::PaddedStack;
use super::super::proto::{Graph, Size, ValueInfo};
use super::{Item, Node};
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::formats::build;
use crate::ir::{Dim, Var};

table! { n;
    If "then_branch else_branch" => branch::branch(n)?;
    Loop "body" => repeat::repeat(n)?;
    Scan "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions" => scan::scan(n)?;
    SequenceMap "body" => map_sequences(n)?;
}

/// Builds the body once for each element. Inputs that are no sequences are the same for all.
fn map_sequences<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Item<'g>>> {
    let body = n.graph("body")?;
    let Item::List(first) = n.item(0) else { return Err(error!(Unsupported, "the sequence must have a fixed length")) };
    let mut outputs = vec![Vec::new(); body.outputs.len()];
    for index in 0..first.len() {
        let element = |input: &Item<'g>| match input {
            Item::List(list) if list.len() == first.len() => Ok(Item::Tensor(list[index])),
            Item::Tensor(_) => Ok(input.clone()),
            _ => Err(error!(Format, "each input must be a tensor, or a sequence of {} elements", first.len())),
        };
        let results = n.importer.subgraph(n.frame, body, n.inputs.iter().map(element).collect_dyn::<Result<_>>()?)?;
        for (list, result) in outputs.iter_mut().zip(results) {
            list.push(result.tensor()?);
        }
    }
    Ok(outputs.into_iter().map(Item::List).collect_dyn())
}

/// Builds a graph inside a loop or branch. An error is recorded in the guard, and the outputs are then placeholders.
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
        Item::Padded(padded) => vec![padded.stack, padded.lengths],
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
        Item::Padded(own) => {
            Item::Padded(PaddedStack { stack: replaced(own.stack), lengths: replaced(own.lengths), ..*own })
        }
        Item::List(list) => Item::List(list.iter().copied().map(&mut replaced).collect_dyn()),
        Item::Absent => Item::Absent,
    };
    like.iter().map(item).collect_dyn()
}

/// Whether two items are of one kind, and consist of as many tensors.
fn are_alike(a: &Item<'_>, b: &Item<'_>) -> bool {
    match (a, b) {
        (Item::List(a), Item::List(b)) => a.len() == b.len(),
        (Item::Padded(a), Item::Padded(b)) => a.axis == b.axis,
        (Item::Tensor(_), Item::Tensor(_)) | (Item::Stack(_), Item::Stack(_)) | (Item::Absent, Item::Absent) => true,
        _ => false,
    }
}
