//! `Loop`.

use std::cell::{Cell, RefCell};

use super::super::super::proto;
use super::super::sequence::{as_stack, element_type, joined};
use super::{Graph, Item, Node, are_alike, call, items_like, tensors_of};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::formats::build::loops::{Finished, Loop, Round};
use crate::formats::build::{item, layout};
use crate::ir::{Dim, Var};

/// A loop over sequences is unrolled if it has at most so many rounds. Their elements may then differ in shape.
const MOST_UNROLLED_ROUNDS: i64 = 32;

pub(super) fn repeat<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Item<'g>>> {
    let body = n.graph("body")?;
    ensure!(n.optional(0).or(n.optional(1)).is_some(), Unsupported, "the loop would never end");
    let mut initial = n.inputs.get(2..).unwrap_or_default().to_vec();
    ensure!(body.outputs.len() > initial.len(), Format, "its graph has too few outputs");
    if let Some(outputs) = unrolled(n, body, &initial)? {
        return Ok(outputs);
    }
    // A sequence whose length turns out to change is carried as one tensor the next time round.
    for _ in 0..=initial.len() {
        let changed = RefCell::new(Vec::new());
        let outputs = rolled(n, body, &initial, &changed)?;
        if changed.borrow().is_empty() || n.g().has_failed() {
            return Ok(outputs);
        }
        for (place, next) in changed.take() {
            let element = element_type(&initial[place]).or(element_type(&next));
            let element = element.ok_or_else(|| error!(Unsupported, "a carried value changes its kind"))?;
            initial[place] = Item::Stack(as_stack(n.g(), &initial[place], &element)?);
        }
    }
    Err(error!(Unsupported, "a carried value changes its kind"))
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
        if n.optional(1).is_some() && !is_always_true(n, goes_on) {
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

/// Whether the body does nothing with the sequence that it carries at `place` but append to it.
fn only_appends(body: &Graph, place: usize) -> bool {
    let (Some(input), Some(output)) = (body.inputs.get(place + 2), body.outputs.get(place + 1)) else { return false };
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

/// Builds the loop. It lists in `changed` each carried item whose next value is of another kind, and is then of no use.
///
/// A sequence that only grows at its end is not carried. Its new elements are stacked, which copies each just once.
fn rolled<'a, 'g>(
    n: &Node<'_, 'a, 'g>,
    body: &'a Graph,
    initial: &[Item<'g>],
    changed: &RefCell<Vec<(usize, Item<'g>)>>,
) -> Result<Vec<Item<'g>>> {
    let g = n.g();
    let always = g.fill("bool[]", 1.0);
    let (limit, condition) = (n.optional(0).map(item), n.optional(1).map(item));
    let is_appended =
        |place: usize| !matches!(initial[place], Item::Tensor(_) | Item::Absent) && only_appends(body, place);
    let is_appended: Vec<_> = (0..initial.len()).map(is_appended).collect_dyn();
    let without_appended =
        |(item, &is_appended): (&Item<'g>, _)| if is_appended { Item::List(Vec::new()) } else { item.clone() };
    let carried_items: Vec<_> = initial.iter().zip(&is_appended).map(without_appended).collect_dyn();

    let ignores_condition = Cell::new(true);
    // For each appended sequence, how many elements a round adds.
    let added = RefCell::new(vec![0; initial.len()]);
    let round = |round: Var<'g>, carried: &[Var<'g>]| {
        let inputs = items_like(&carried_items, carried);
        let mut outputs = call(n, body, [vec![round.into(), always.into()], inputs.clone()].concat());
        let tensor = |item: &Item<'g>| item.tensor().unwrap_or_else(|error| g.fail(error));
        let goes_on = Some(tensor(&outputs.remove(0))).filter(|_| condition.is_some()).unwrap_or(always);
        ignores_condition.set(is_always_true(n, goes_on));
        let mut stacked: Vec<_> = outputs.split_off(initial.len()).iter().map(tensor).collect_dyn();
        for (place, (input, output)) in inputs.into_iter().zip(&mut outputs).enumerate() {
            if is_appended[place] {
                let elements = tensors_of(&[std::mem::replace(output, input)]);
                added.borrow_mut()[place] = elements.len();
                stacked.extend((!elements.is_empty()).then(|| g.stack(0, elements)));
            } else if let (Item::Stack(_), Item::List(_), Some(element)) = (&input, &*output, element_type(&input)) {
                *output = Item::Stack(as_stack(g, output, &element).unwrap_or_else(|error| g.fail(error)));
            } else if !are_alike(&input, output) {
                changed.borrow_mut().push((place, std::mem::replace(output, input)));
            }
        }
        Round { goes_on, carried: tensors_of(&outputs), stacked }
    };
    let starts = condition.unwrap_or(always);
    let Finished { carried, mut stacks } =
        Loop { limit, starts, initial: tensors_of(&carried_items), body: &round }.build()?;

    // If nothing else ends the loop, it has as many rounds as its limit says.
    let count = limit.filter(|_| ignores_condition.get() && is_always_true(n, starts));
    if let Some(count) = count.and_then(|limit| n.known().size(limit)).filter(|count| Dim::from(0).is_at_most(count)) {
        stacks.iter_mut().for_each(|stack| *stack = stack.conform_axis(0, &count, "Loop"));
    }
    let mut appended = stacks.split_off(body.outputs.len() - 1 - initial.len()).into_iter();
    let mut outputs = items_like(&carried_items, &carried);
    for (place, output) in outputs.iter_mut().enumerate().filter(|(place, _)| is_appended[*place]) {
        *output = match added.borrow()[place] {
            0 => initial[place].clone(),
            _ => joined(g, &initial[place], layout::merge(appended.next().unwrap_or(always), 0..2)?)?,
        };
    }
    Ok(outputs.into_iter().chain(stacks.into_iter().map(Item::Tensor)).collect_dyn())
}
