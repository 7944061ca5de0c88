//! `Scan`.

use super::{Item, Node, call};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::build::loops::{Finished, Loop, Round};
use crate::formats::build::pad::with_length;
use crate::formats::build::{axis_of, layout, size};
use crate::ir::{Dim, Var};

pub(super) fn scan<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let is_batched = n.opset() < 9;
    let inputs = n.inputs.iter().skip(usize::from(is_batched)).map(Item::tensor).collect_dyn::<Result<Vec<_>>>()?;
    let scanned = n.count("num_scan_inputs")?;
    ensure!((1..=inputs.len()).contains(&scanned), Format, "it has no {scanned} inputs to scan");
    let (states, scanned) = inputs.split_at(inputs.len() - scanned);
    ensure!(n.graph("body")?.outputs.len() >= states.len(), Format, "its graph has too few outputs");
    if is_batched { scan_each_of_batch(n, states, scanned) } else { scan_sequence(n, states, scanned) }
}

/// Runs `count` rounds, and gives the stacks that length.
fn counted<'g>(
    n: &Node<'_, '_, 'g>,
    count: &Dim,
    initial: &[Var<'g>],
    body: &dyn Fn(Var<'g>, &[Var<'g>]) -> Vec<Var<'g>>,
) -> Result<Finished<'g>> {
    let always = n.g().fill("bool[]", 1.0);
    let round = |round: Var<'g>, carried: &[Var<'g>]| {
        let mut carried = body(round, carried);
        Round { goes_on: always, stacked: carried.split_off(initial.len()), carried, padded: Vec::new() }
    };
    let mut finished =
        Loop { limit: Some(size(n.g(), count)), starts: always, initial: initial.to_vec(), body: &round }.build()?;
    finished.stacks.iter_mut().for_each(|stack| *stack = stack.conform_axis(0, count, "Scan"));
    Ok(finished)
}

fn scan_sequence<'g>(n: &Node<'_, '_, 'g>, states: &[Var<'g>], scanned: &[Var<'g>]) -> Result<Vec<Var<'g>>> {
    let body = n.graph("body")?;
    let entry = |name: &str, index: usize| n.ints(name).and_then(|list| list.get(index)).copied().unwrap_or(0);
    let turned = |x: Var<'g>, name: &str, index: usize| if entry(name, index) == 0 { x } else { x.flipped(0) };
    let directions = if n.opset() < 9 { "directions" } else { "scan_input_directions" };
    let steps_first = |(index, &x): (usize, &Var<'g>)| {
        Ok(turned(x.moved(axis_of(x.ty().rank(), entry("scan_input_axes", index))?, 0), directions, index))
    };
    let scanned = scanned.iter().enumerate().map(steps_first).collect_dyn::<Result<Vec<_>>>()?;
    let count = scanned[0].dim(0);
    let scanned: Vec<_> = scanned.iter().map(|x| x.conform_axis(0, &count, "Scan")).collect_dyn();

    let Finished { carried, stacks } = counted(n, &count, states, &|round, carried| {
        let inputs = carried.iter().copied().chain(scanned.iter().map(|x| x.gather(round))).map(Item::Tensor);
        let outputs = call(n, body, inputs.collect_dyn());
        outputs.iter().map(|item| item.tensor().unwrap_or_else(|error| n.g().fail(error))).collect_dyn()
    })?;
    let placed = |(index, stack): (usize, Var<'g>)| {
        let stack = turned(stack, "scan_output_directions", index);
        Ok(stack.moved(0, axis_of(stack.ty().rank(), entry("scan_output_axes", index))?))
    };
    carried.into_iter().map(Ok).chain(stacks.into_iter().enumerate().map(placed)).collect_dyn()
}

/// In opset 8 all values have a batch axis first, and the first input may give the length of each sequence.
fn scan_each_of_batch<'g>(n: &Node<'_, '_, 'g>, states: &[Var<'g>], scanned: &[Var<'g>]) -> Result<Vec<Var<'g>>> {
    let (batch, steps) = (scanned[0].dim(0), scanned[0].dim(1));
    let one_of_batch = |index: Var<'g>| {
        let len = n.optional(0).map_or(steps.clone(), |lengths| lengths.gather(index).to_size("steps"));
        let states: Vec<_> = states.iter().map(|state| state.gather(index)).collect_dyn();
        let scanned: Vec<_> = scanned.iter().map(|x| layout::narrow(x.gather(index), 0, &0.into(), &len)).collect_dyn();
        let mut outputs = scan_sequence(n, &states, &scanned)?;
        for stack in &mut outputs[states.len()..] {
            *stack = with_length(*stack, 0, &steps)?.conform_axis(0, &steps, "Scan");
        }
        Ok(outputs)
    };
    let body =
        |index, _: &[Var<'g>]| one_of_batch(index).unwrap_or_else(|error| vec![n.g().fail(error); n.outputs.len()]);
    Ok(counted(n, &batch, &[], &body)?.stacks)
}
