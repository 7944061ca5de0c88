//! `Loop`. As in ONNX Runtime, the condition that the body gives counts even if the node has none for the first round.

use std::cell::RefCell;

use super::super::super::node::PaddedStack;
use super::super::super::proto;
use super::super::sequence::{as_stack, element_type, joined, without_padding};
use super::{Graph, Item, Node, are_alike, call, items_like, tensors_of};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::formats::build::loops::{Finished, Loop, Round};
use crate::formats::build::{item, layout, shape, size};
use crate::ir::{Dim, Guard, Var};

/// A loop over sequences is unrolled if it has at most so many rounds. Their elements may then differ in shape.
const MOST_UNROLLED_ROUNDS: i64 = 32;

pub(super) fn repeat<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Item<'g>>> {
    let body = n.graph("body")?;
    let mut initial = n.inputs.get(2..).unwrap_or_default().to_vec();
    ensure!(body.outputs.len() > initial.len(), Format, "its graph has too few outputs");
    if let Some(outputs) = unrolled(n, body, &initial)? {
        return Ok(outputs);
    }
    // A sequence whose length turns out to change is carried as one tensor in the next build.
    let mixed =
        || error!(Unsupported, "a carried value is a tensor in one round, and a sequence or nothing in another");
    for _ in 0..=initial.len() {
        let (outputs, changed) = build_loop(n, body, &initial)?;
        if changed.is_empty() || n.g().has_failed() {
            return Ok(outputs);
        }
        for (index, next) in changed {
            let element = element_type(&initial[index]).or(element_type(&next)).ok_or_else(mixed)?;
            initial[index] = Item::Stack(as_stack(n.g(), &initial[index], &element)?);
        }
    }
    Err(mixed())
}

fn is_always_true<'g>(n: &Node<'_, '_, 'g>, truth: Var<'g>) -> bool {
    n.known().constant(truth).is_some_and(|truth| truth.scalars().all(|x| x.is_true()))
}

/// Whether `test` holds for any node of a graph, or of the graphs in it.
fn any_node(graph: &Graph, test: &mut dyn FnMut(&proto::Node) -> bool) -> bool {
    graph.nodes.iter().any(|node| {
        test(node) || node.attributes.iter().filter_map(|it| it.graph.as_ref()).any(|inner| any_node(inner, test))
    })
}

/// Builds each round by itself, if the body works on sequences and the rounds are few and known.
fn unrolled<'a, 'g>(n: &Node<'_, 'a, 'g>, body: &'a Graph, initial: &[Item<'g>]) -> Result<Option<Vec<Item<'g>>>> {
    let limit = n.optional(0).and_then(|limit| n.known().constant(limit)?.item::<i64>().ok());
    let Some(rounds @ 1..=MOST_UNROLLED_ROUNDS) = limit else { return Ok(None) };
    if !any_node(body, &mut |node| node.op.contains("Sequence")) {
        return Ok(None);
    }
    let g = n.g();
    let always = g.fill("bool[]", 1.0);
    let mut goes_on = n.optional(1).unwrap_or(always);
    let mut carried = initial.to_vec();
    let mut stacks = vec![Vec::new(); body.outputs.len() - 1 - initial.len()];
    for round in 0..rounds {
        if !is_always_true(n, goes_on) {
            return Ok(None);
        }
        let inputs = [vec![g.fill("i64[]", round as f64).into(), always.into()], carried].concat();
        carried = n.importer.subgraph(n.frame, body, inputs)?;
        goes_on = carried.remove(0).tensor()?;
        for (stack, item) in stacks.iter_mut().zip(carried.split_off(initial.len())) {
            stack.push(item.tensor()?);
        }
    }
    Ok(Some(carried.into_iter().chain(stacks.iter().map(|stack| g.stack(0, stack).into())).collect_dyn()))
}

/// Whether the body does nothing with the sequence that it carries at `index` but append to it.
fn only_appends(body: &Graph, index: usize) -> bool {
    let (Some(input), Some(output)) = (body.inputs.get(index + 2), body.outputs.get(index + 1)) else { return false };
    let uses = |name: &str| {
        let mut count = body.outputs.iter().filter(|it| it.name == name).count();
        any_node(body, &mut |node| {
            let inner_outputs = node.attributes.iter().flat_map(|it| &it.graph).flat_map(|graph| &graph.outputs);
            count += node.inputs.iter().chain(inner_outputs.map(|it| &it.name)).filter(|own| *own == name).count();
            false
        });
        count
    };
    let mut name = &input.name;
    let mut nodes = body.nodes.iter();
    while uses(name) == 1 && *name != output.name {
        let Some(node) = nodes.find(|node| node.inputs.first() == Some(name)) else { return false };
        let appends = node.op == "SequenceInsert" && node.inputs.get(2).is_none_or(String::is_empty);
        let Some(result) = node.outputs.first().filter(|_| appends || node.op == "Identity") else { return false };
        name = result;
    }
    uses(name) == 1
}

/// The carried items that a round turns into another kind of [`Item`], by their indices, with what it makes of them.
type Changed<'g> = Vec<(usize, Item<'g>)>;

/// What building the body has shown.
#[derive(Default)]
struct Findings<'g> {
    /// Whether the body's condition is always true.
    never_stops: bool,
    changed: Changed<'g>,
    /// For each sequence that is only appended to: its index, and any axis of its new elements that has a local size.
    appended: Vec<(usize, Option<usize>)>,
}

/// Builds the loop. Its outputs are right only if no carried item has changed its kind.
///
/// A sequence that only grows at its end is not carried. Its new elements are stacked, which copies each just once.
fn build_loop<'a, 'g>(
    n: &Node<'_, 'a, 'g>,
    body: &'a Graph,
    initial: &[Item<'g>],
) -> Result<(Vec<Item<'g>>, Changed<'g>)> {
    let g = n.g();
    let always = g.fill("bool[]", 1.0);
    let (limit, starts) = (n.optional(0).map(item), n.optional(1).map_or(always, item));
    let is_appended =
        |index: usize| !matches!(initial[index], Item::Tensor(_) | Item::Absent) && only_appends(body, index);
    let is_appended: Vec<_> = (0..initial.len()).map(is_appended).collect_dyn();
    let without_appended =
        |(item, &is_appended): (&Item<'g>, _)| if is_appended { Item::List(Vec::new()) } else { item.clone() };
    let carried_items: Vec<_> = initial.iter().zip(&is_appended).map(without_appended).collect_dyn();

    let findings = RefCell::new(Findings::default());
    let round = |round: Var<'g>, carried: &[Var<'g>]| {
        let inputs = items_like(&carried_items, carried);
        let mut outputs = call(n, body, [vec![round.into(), always.into()], inputs.clone()].concat());
        let tensor = |item: &Item<'g>| item.tensor().unwrap_or_else(|error| g.fail(error));
        let goes_on = tensor(&outputs.remove(0));
        let stacked = outputs.split_off(initial.len()).iter().map(tensor).collect_dyn();
        let mut found = Findings { never_stops: is_always_true(n, goes_on), ..Findings::default() };
        let mut padded = Vec::new();
        for (index, (input, output)) in inputs.into_iter().zip(&mut outputs).enumerate() {
            if is_appended[index] {
                let elements = tensors_of(&[std::mem::replace(output, input)]);
                if !elements.is_empty() {
                    let (axis, values) = new_elements(g, &elements);
                    found.appended.push((index, axis));
                    padded.extend(values);
                }
            } else if let (Item::Stack(_), Item::List(_) | Item::Padded(_), Some(element)) =
                (&input, &*output, element_type(&input))
            {
                *output = Item::Stack(as_stack(g, output, &element).unwrap_or_else(|error| g.fail(error)));
            } else if !are_alike(&input, output) {
                found.changed.push((index, std::mem::replace(output, input)));
            }
        }
        findings.replace(found);
        Round { goes_on, carried: tensors_of(&outputs), stacked, padded }
    };
    let Finished { carried, mut stacks } =
        Loop { limit, starts, initial: tensors_of(&carried_items), body: &round }.build()?;
    let Findings { never_stops, changed, appended } = findings.take();
    ensure!(limit.is_some() || n.optional(1).is_some() || !never_stops, Unsupported, "the loop would never end");

    // If nothing else ends the loop, it has as many rounds as its limit says.
    let count = limit.filter(|_| never_stops && is_always_true(n, starts));
    if let Some(count) = count.and_then(|limit| n.known().size(limit)).filter(|count| Dim::from(0).is_at_most(count)) {
        stacks.iter_mut().for_each(|stack| *stack = stack.conform_axis(0, &count, "Loop"));
    }
    let mut outputs = items_like(&carried_items, &carried);
    for index in (0..initial.len()).filter(|&index| is_appended[index]) {
        outputs[index] = initial[index].clone();
    }
    let of_sequences = stacks.split_off(body.outputs.len() - 1 - initial.len());
    for ((index, axis), &[elements, shapes]) in appended.into_iter().zip(of_sequences.as_chunks().0) {
        outputs[index] =
            appended_to(g, &initial[index], [layout::merge(elements, 0..2)?, layout::merge(shapes, 0..2)?], axis)?;
    }
    Ok((outputs.into_iter().chain(stacks.into_iter().map(Item::Tensor)).collect_dyn(), changed))
}

/// What a round stacks of the elements that it appends: themselves, and a row with the shape of each. It also gives the
/// first of their axes with a local size, which may differ from round to round.
fn new_elements<'g>(g: &'g Guard, elements: &[Var<'g>]) -> (Option<usize>, [Var<'g>; 2]) {
    let own = shape(elements[0]);
    // The row starts with a zero, so that it is not empty.
    let row = g.stack(0, [0.into()].iter().chain(&own).map(|dim| size(g, dim)).collect_dyn::<Vec<_>>());
    (own.iter().position(|size| g.is_local(size)), [g.stack(0, elements), g.stack(0, vec![row; elements.len()])])
}

/// A sequence followed by the elements that a loop has stacked and padded, with the shapes that they had.
fn appended_to<'g>(
    g: &'g Guard,
    sequence: &Item<'g>,
    [stack, shapes]: [Var<'g>; 2],
    axis: Option<usize>,
) -> Result<Item<'g>> {
    let Some(axis) = axis else { return joined(g, sequence, stack) };
    let lengths_along = |axis: usize| shapes.slice(1, axis + 1..=axis + 1).squeeze(1);
    let mut stack = stack;
    for other in axis + 1..stack.ty().rank().saturating_sub(1) {
        stack = without_padding(PaddedStack { stack, axis: other, lengths: lengths_along(other) });
    }
    let padded = PaddedStack { stack, axis, lengths: lengths_along(axis) };
    match sequence {
        Item::List(list) if list.is_empty() => Ok(Item::Padded(padded)),
        _ => joined(g, sequence, without_padding(padded)),
    }
}
