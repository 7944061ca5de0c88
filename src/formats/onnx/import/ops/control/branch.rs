//! `If`.
//!
//! A program has one rank for each value. If the branches differ in one, or only one of them fits the types, the import
//! builds the branch that its example feeds take, or else that long inputs take, and has runs check that they take it too.

use std::cell::RefCell;

use super::super::sequence::{as_stack, element_type};
use super::{Graph, Item, Node, are_alike, call, items_like, tensors_of};
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::formats::build::assume::refuse_if;
use crate::formats::build::{self, item};
use crate::ir::{Applies, Dim, Type, Var};

pub(super) fn branch<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Item<'g>>> {
    let condition = item(n.x(0)?);
    let graphs = [n.graph("then_branch")?, n.graph("else_branch")?];
    if let Some(truth) = n.known().constant(condition) {
        return n.importer.subgraph(n.frame, graphs[usize::from(!truth.item::<bool>()?)], Vec::new());
    }
    let is_decided_first = n.importer.decides_branches || is_optional_squeeze(graphs);
    if is_decided_first && let Some(outputs) = build_assumed_branch(n, condition, graphs)? {
        return Ok(outputs);
    }
    match build_both(n, condition, graphs)? {
        Some(outputs) => Ok(outputs),
        None => build_assumed_branch(n, condition, graphs)?.ok_or_else(|| {
            let error =
                error!(Unsupported, "its branches differ in a rank or dtype, and the sizes do not choose between them");
            error.hint(
                "a program has one rank for each value, so the condition may depend only on sizes and on bound inputs",
            )
        }),
    }
}

/// Whether the branches squeeze an axis and leave it, which is how PyTorch exports `squeeze(axis)`.
fn is_optional_squeeze([yes, no]: [&Graph; 2]) -> bool {
    let is_only = |graph: &Graph, op: &str| {
        graph.nodes.iter().map(|node| node.op.as_str()).filter(|&own| own != "Constant").eq([op])
    };
    is_only(yes, "Squeeze") && is_only(no, "Identity")
}

/// Builds both branches, unless their results cannot have the same ranks.
fn build_both<'a, 'g>(
    n: &Node<'_, 'a, 'g>,
    condition: Var<'g>,
    graphs: [&'a Graph; 2],
) -> Result<Option<Vec<Item<'g>>>> {
    let built = [(); 2].map(|()| RefCell::new(Vec::new()));
    // For each output that is a sequence of another length in each branch, the type of an element.
    let mut elements: Vec<Option<Type>> = vec![None; graphs[0].outputs.len().max(graphs[1].outputs.len())];
    // If the first build finds such outputs, a second makes each of them one tensor.
    for _ in 0..2 {
        let build = |side: usize| {
            let stacked = |(item, element): (Item<'g>, &Option<Type>)| match element {
                Some(like) => Item::Stack(as_stack(n.g(), &item, like).unwrap_or_else(|error| n.g().fail(error))),
                None => item,
            };
            *built[side].borrow_mut() =
                call(n, graphs[side], Vec::new()).into_iter().zip(&elements).map(stacked).collect_dyn();
            tensors_of(&built[side].borrow())
        };
        let tensors = build::branch::branch(condition, [&|| build(0), &|| build(1)]);
        let [yes, no] = built.each_ref().map(RefCell::take);
        if n.g().has_failed() || (yes.len() == no.len() && yes.iter().zip(&no).all(|(a, b)| are_alike(a, b))) {
            return Ok(tensors.map(|tensors| items_like(&yes, &tensors)));
        }
        for ((a, b), element) in yes.iter().zip(&no).zip(&mut elements).filter(|((a, b), _)| !are_alike(a, b)) {
            *element = element_type(a).or(element_type(b));
        }
    }
    Ok(None)
}

/// Builds one branch, if sizes or feeds that can be bound choose it.
fn build_assumed_branch<'a, 'g>(
    n: &Node<'_, 'a, 'g>,
    condition: Var<'g>,
    graphs: [&'a Graph; 2],
) -> Result<Option<Vec<Item<'g>>>> {
    let Some(truth) = n.known().size(condition).filter(|truth| !truth.is_computed() || is_optional_squeeze(graphs))
    else {
        return Ok(None);
    };
    let holds = n.known().assumed_value(&truth) != 0;
    let violation = if holds { Dim::ONE - truth } else { truth };
    let message = match is_optional_squeeze(graphs) {
        true => format!(
            "an axis is squeezed only if it is 1, and the import has taken it {}to be",
            if holds { "" } else { "not " }
        ),
        false => format!(
            "the import has built only the {} branch of the If that gives `{}`, and this run takes the other",
            if holds { "then" } else { "else" },
            n.outputs.first().map_or("", String::as_str)
        ),
    };
    let scopes = if is_optional_squeeze(graphs) { n.where_rank_matters() } else { vec![Applies::Always] };
    let outputs = n.importer.subgraph(n.frame, graphs[usize::from(!holds)], Vec::new())?;
    let checked =
        tensors_of(&outputs).into_iter().map(|output| refuse_if(output, &violation, &message, scopes.clone()));
    Ok(Some(items_like(&outputs, &checked.collect_dyn::<Vec<_>>())))
}
