//! `If`, `Loop` and `Scan`.

use super::super::proto::{Graph, Size};
use super::{Item, Node};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::build::assume::refuse_if;
use crate::formats::build::{self, axis_of, item};
use crate::ir::{Dim, Var};

table! { n;
    If "then_branch else_branch" => branch(n)?;
    Loop "body" => repeat(n)?;
    Scan "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions" => scan(n)?;
}

/// Builds a graph inside a loop or branch. On a failure it fails the guard, and gives as many inert values.
fn call<'a, 'g>(n: &Node<'_, 'a, 'g>, graph: &'a Graph, inputs: &[Var<'g>]) -> Vec<Var<'g>> {
    let outputs = n.importer.subgraph(n.frame, graph, inputs.iter().map(|&var| var.into()).collect_dyn());
    let outputs = outputs.and_then(|outputs| outputs.iter().map(Item::tensor).collect_dyn::<Result<Vec<_>>>());
    let outputs = outputs.unwrap_or_else(|error| vec![n.g().fail(error); graph.outputs.len()]);
    // A size that is computed inside cannot leave, unless the graph says what it always is.
    let as_declared = |(var, declared): (Var<'g>, &super::super::proto::ValueInfo)| {
        let sizes = declared.tensor_type().and_then(|ty| ty.shape.as_ref()).into_iter().flat_map(|shape| &shape.dims);
        sizes.zip(build::shape(var)).enumerate().fold(var, |var, (axis, (declared, own))| match declared.size {
            Some(Size::Fixed(size)) if own.is_computed() => var.conform_axis(axis, &Dim::integer(size), "graph"),
            _ => var,
        })
    };
    outputs.into_iter().zip(&graph.outputs).map(as_declared).collect_dyn()
}

fn branch<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Item<'g>>> {
    let condition = item(n.x(0)?);
    let yes = n.graph("then_branch")?;
    let no = n.graph("else_branch")?;
    if let Some(outputs) = optional_squeeze(n, condition, [yes, no])? {
        return Ok(outputs);
    }
    match n.known().constant(condition) {
        Some(truth) => n.importer.subgraph(n.frame, if truth.item()? { yes } else { no }, Vec::new()),
        None => Ok(n
            .g()
            .cond(condition, || call(n, yes, &[]), || call(n, no, &[]))
            .into_iter()
            .map(Into::into)
            .collect_dyn()),
    }
}

/// Builds an `If` that squeezes an axis only if its size is 1, which is how PyTorch exports `squeeze(axis)`.
///
/// A program has one rank for each value, so this takes the branch that long inputs take, and refuses other runs.
fn optional_squeeze<'a, 'g>(
    n: &Node<'_, 'a, 'g>,
    condition: Var<'g>,
    [yes, no]: [&'a Graph; 2],
) -> Result<Option<Vec<Item<'g>>>> {
    let is_only = |graph: &Graph, op: &str| {
        graph.nodes.iter().map(|node| node.op.as_str()).filter(|&own| own != "Constant").eq([op])
    };
    let is_idiom = is_only(yes, "Squeeze") && is_only(no, "Identity");
    let Some(truth) = is_idiom.then(|| n.known().size(condition)).flatten() else { return Ok(None) };
    let holds = n.known().assumed_value(&truth) != 0;
    let violation = if holds { Dim::ONE - truth } else { truth };
    let message = format!(
        "an axis is squeezed only if it is 1, and the import has taken it {}to be",
        if holds { "" } else { "not " }
    );
    let checked =
        |output: &Item<'g>| Ok(refuse_if(output.tensor()?, &violation, &message, n.where_rank_matters()).into());
    let outputs = n.importer.subgraph(n.frame, if holds { yes } else { no }, Vec::new())?;
    outputs.iter().map(checked).collect_dyn::<Result<_>>().map(Some)
}

/// Runs `body` with the number of each round, while that is below `limit` and the first carried value holds.
/// It gives the next carried values and then those to stack, and so does this, without the first.
fn rounds<'g>(
    limit: Option<Var<'g>>,
    initial: &[Var<'g>],
    body: impl FnOnce(Var<'g>, &[Var<'g>]) -> Vec<Var<'g>>,
) -> [Vec<Var<'g>>; 2] {
    let g = initial[0].guard();
    let goes_on = |carried: Vec<Var<'g>>| limit.map_or(carried[1], |limit| carried[1] & carried[0].less(limit));
    let (last, stacks) = g.while_loop([&[g.fill("i64[]", 0.0)], initial].concat(), goes_on, |carried| {
        let mut next = body(carried[0], &carried[1..]);
        let stacked = next.split_off(initial.len());
        next[0] = item(next[0]);
        ([vec![carried[0] + 1.0], next].concat(), stacked)
    });
    [last[2..].to_vec(), stacks]
}

fn repeat<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let body = n.graph("body")?;
    let limit = n.optional(0).map(item);
    let condition = n.optional(1).map(item);
    ensure!(limit.or(condition).is_some(), Unsupported, "the loop would never end");
    let always = n.g().fill("bool[]", 1.0);
    let initial = [Ok(condition.unwrap_or(always))]
        .into_iter()
        .chain(n.inputs.iter().skip(2).map(Item::tensor))
        .collect_dyn::<Result<Vec<_>>>()?;
    ensure!(body.outputs.len() >= initial.len(), Format, "its graph has too few outputs");
    let mut ignores_condition = condition.is_none();
    let [last, stacks] = rounds(limit, &initial, |round, carried| {
        let mut outputs = call(n, body, &[&[round], carried].concat());
        let holds =
            |truth: Var<'g>| n.known().constant(truth).is_some_and(|truth| truth.scalars().all(|x| x.is_true()));
        ignores_condition |= holds(initial[0]) && (outputs[0].is(carried[0]) || holds(outputs[0]));
        outputs[0] = if ignores_condition { always } else { outputs[0] };
        outputs
    });
    // Then the number of rounds is that of the limit.
    let count = limit
        .filter(|_| ignores_condition)
        .and_then(|limit| n.known().size(limit))
        .filter(|count| Dim::from(0).is_at_most(count));
    Ok(last
        .into_iter()
        .chain(
            stacks.into_iter().map(|stack| count.as_ref().map_or(stack, |count| stack.conform_axis(0, count, "Loop"))),
        )
        .collect_dyn())
}

fn scan<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let g = n.g();
    let body = n.graph("body")?;
    let inputs = n.all()?;
    let scanned = n.count("num_scan_inputs")?;
    ensure!((1..=inputs.len()).contains(&scanned), Format, "it has no {scanned} inputs to scan");
    let (states, scanned) = inputs.split_at(inputs.len() - scanned);
    ensure!(body.outputs.len() >= states.len(), Format, "its graph has too few outputs");
    let entry = |name: &str, index: usize| n.ints(name).and_then(|list| list.get(index)).copied().unwrap_or(0);
    let turned = |x: Var<'g>, name: &str, index: usize| if entry(name, index) == 0 { x } else { x.flipped(0) };
    let steps_first = |(index, &x): (usize, &Var<'g>)| {
        Ok(turned(x.moved(axis_of(x.ty().rank(), entry("scan_input_axes", index))?, 0), "scan_input_directions", index))
    };
    let scanned = scanned.iter().enumerate().map(steps_first).collect_dyn::<Result<Vec<_>>>()?;
    let count = scanned[0].dim(0);
    let scanned: Vec<_> = scanned.iter().map(|x| x.conform_axis(0, &count, "Scan")).collect_dyn();

    let [last, stacks] =
        rounds(Some(build::size(g, &count)), &[&[g.fill("bool[]", 1.0)], states].concat(), |round, carried| {
            let inputs: Vec<_> =
                carried[1..].iter().copied().chain(scanned.iter().map(|x| x.gather(round))).collect_dyn();
            [vec![carried[0]], call(n, body, &inputs)].concat()
        });
    let placed = |(index, stack): (usize, Var<'g>)| {
        let stack = turned(stack.conform_axis(0, &count, "Scan"), "scan_output_directions", index);
        Ok(stack.moved(0, axis_of(stack.ty().rank(), entry("scan_output_axes", index))?))
    };
    last.into_iter().map(Ok).chain(stacks.into_iter().enumerate().map(placed)).collect_dyn()
}
