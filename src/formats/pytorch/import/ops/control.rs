//! Operators that take graphs, and assertions.

use super::super::schema::{Graph, TensorMeta};
use super::{Arg, Node};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::formats::build::branch::{self, Branch};
use crate::formats::build::complex::{from_pairs, is_complex, to_pairs};
use crate::formats::build::{layout, shape_from, size};
use crate::ir::{Applies, Assumption, Dim, Formula, Token, Var};
use crate::tensor::DType;

table! { n;
    "higher_order.wrap_with_set_grad_enabled higher_order.wrap_with_autocast" "" Region => nothing(n);
    "higher_order.cond" "" => branch(n)?;
    "higher_order.while_loop" "" => repeat(n)?;
    "higher_order.scan" "" => scan(n)?;
    "higher_order.map_impl" "" => map(n)?;
    "higher_order.associative_scan" "" => associative_scan(n)?;
    "_assert_scalar" "assert_msg" => assert_sizes(n)?;
    // They restate what the exporter has assumed about types and data, which ops check as far as they need it.
    "_assert_async" "assert_msg" => nothing(n);
    "_assert_tensor_metadata" "a size stride dtype" => nothing(n);
    "sym_constrain_range sym_constrain_range_for_size" "size min max" => nothing(n);
}

pub(super) fn nothing<'g>(_: &Node<'_, '_, 'g>) -> Vec<Var<'g>> {
    Vec::new()
}

/// An export may have its guards as assertions. Those on the sizes of the inputs are checked.
fn assert_sizes<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let holds = n.known().size(n.x()?).filter(|holds| !holds.is_computed() && !n.g().is_in_body());
    if let Some(condition) = holds.and_then(|holds| Formula::new(vec![Token::Size(holds)])) {
        let message = format!("the model was exported for other sizes: {}", n.text("assert_msg"));
        n.g().assume(Assumption { condition, message, applies: Applies::Always });
    }
    Ok(Vec::new())
}

/// A value in the form in which it enters or leaves a loop or a branch. Complex numbers cross as pairs of floats, since
/// gradients flow only through those.
#[derive(Clone, Copy)]
struct Crossing<'g> {
    var: Var<'g>,
    is_complex: bool,
}

impl<'g> Crossing<'g> {
    fn new(value: Var<'g>) -> Self {
        Self { var: if is_complex(value) { to_pairs(value) } else { value }, is_complex: is_complex(value) }
    }

    fn all(n: &Node<'_, '_, 'g>, arguments: &[Arg<'_, 'g>]) -> Result<Vec<Self>> {
        arguments.iter().map(|it| n.required("operands", it.as_var(n.g())).map(Self::new)).collect_dyn()
    }

    /// The same kind of value, with other elements.
    fn with(self, var: Var<'g>) -> Self {
        Self { var, ..self }
    }

    fn value(self) -> Result<Var<'g>> {
        if self.is_complex { from_pairs(self.var) } else { Ok(self.var) }
    }
}

fn vars<'g>(all: &[Crossing<'g>]) -> Vec<Var<'g>> {
    all.iter().map(|it| it.var).collect_dyn()
}

fn replaced<'g>(all: &[Crossing<'g>], vars: &[Var<'g>]) -> Vec<Crossing<'g>> {
    all.iter().zip(vars).map(|(it, &var)| it.with(var)).collect_dyn()
}

/// Builds a graph inside a loop or a branch. It takes `own`, which that provides, and then the `captured` arguments.
///
/// The outputs are in the form in which they cross. On a failure it fails the guard, and gives as many inert values.
fn call<'a, 'g>(
    n: &Node<'_, 'a, 'g>,
    graph: &'a Graph,
    own: &[Crossing<'g>],
    captured: &[Arg<'a, 'g>],
) -> Vec<Var<'g>> {
    let outputs = || -> Result<Vec<Var<'g>>> {
        let mut inputs = Vec::new();
        for (crossing, parameter) in own.iter().zip(&graph.inputs) {
            let value = crossing.value()?;
            let meta = parameter.name().and_then(|name| graph.tensor_values.get(name));
            inputs.push(
                meta.map_or(Arg::Number(value), |_| Arg::Tensor(value, n.importer.values.add(value, true), meta)),
            );
        }
        inputs.extend_from_slice(captured);
        let outputs = n.importer.subgraph(graph, &inputs)?;
        Ok(outputs
            .iter()
            .map(|it| it.as_var(n.g()).map_or_else(|| n.g().fill([], 0.0), |it| Crossing::new(it).var))
            .collect_dyn())
    };
    outputs().unwrap_or_else(|error| vec![n.g().fail(error); graph.outputs.len()])
}

/// The results of a node, from the form in which they have left its loop or branch.
fn results<'g>(n: &Node<'_, '_, 'g>, crossed: Vec<Var<'g>>) -> Result<Vec<Var<'g>>> {
    let result = |(var, meta): (Var<'g>, &Option<&TensorMeta>)| {
        Crossing { var, is_complex: meta.is_some_and(|meta| matches!(meta.dtype(), Ok(DType::Complex64))) }.value()
    };
    crossed.into_iter().zip(&n.call.metas).map(result).collect_dyn()
}

fn branch<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let [_, Arg::Graph(yes), Arg::Graph(no), Arg::List(inputs)] = &n.call.values()[..] else {
        return Err(error!(Format, "expected a condition, two graphs and their inputs"));
    };
    let branches: [Branch<'_, 'g>; 2] = [&|| call(n, yes, &[], inputs), &|| call(n, no, &[], inputs)];
    let chosen = branch::branch(n.x()?.cast(DType::Bool), branches);
    results(n, chosen.ok_or_else(|| error!(Type, "its branches give different kinds of results"))?)
}

fn repeat<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let [Arg::Graph(condition), Arg::Graph(body), Arg::List(initial), Arg::List(captured)] = &n.call.values()[..]
    else {
        return Err(error!(Format, "expected two graphs, the carried values and further inputs"));
    };
    ensure!(condition.outputs.len() == 1, Format, "its condition must have one output");
    ensure!(body.outputs.len() == initial.len(), Format, "its body must have an output for each carried value");
    let initial = Crossing::all(n, initial)?;
    let goes_on =
        |carried: Vec<Var<'g>>| call(n, condition, &replaced(&initial, &carried), captured)[0].cast(DType::Bool);
    let round = |carried: Vec<Var<'g>>| (call(n, body, &replaced(&initial, &carried), captured), Vec::<Var<'g>>::new());
    results(n, n.g().while_loop(vars(&initial), goes_on, round).0)
}

/// One round of a loop over the first axis: from the carried values and an item of each scanned tensor, to the next
/// carried values and those to stack.
type Round<'r, 'g> = &'r dyn Fn(&[Crossing<'g>]) -> Vec<Var<'g>>;

/// Gives the last carried values, and then the stacks.
fn over_first_axis<'g>(
    initial: &[Crossing<'g>],
    scanned: &[Crossing<'g>],
    round: Round<'_, 'g>,
) -> Result<Vec<Var<'g>>> {
    let first = scanned.first().ok_or_else(|| error!(Format, "there is nothing to scan"))?.var;
    let g = first.guard();
    let count = shape_from(first, 1)?.remove(0);
    let limit = size(g, &count);
    let body = |carried: Vec<Var<'g>>| {
        let items = scanned.iter().map(|it| it.with(it.var.gather(carried[0])));
        let mut next = round(&replaced(initial, &carried[1..]).into_iter().chain(items).collect_dyn::<Vec<_>>());
        let stacked = next.split_off(initial.len().min(next.len()));
        ([vec![carried[0] + 1.0], next].concat(), stacked)
    };
    let (last, stacks) =
        g.while_loop([vec![size(g, &0.into())], vars(initial)].concat(), |carried| carried[0].less(limit), body);
    Ok(last
        .into_iter()
        .skip(1)
        .chain(stacks.into_iter().map(|stack| stack.conform_axis(0, &count, "scan")))
        .collect_dyn())
}

fn scan<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let [Arg::Graph(body), Arg::List(initial), Arg::List(scanned), Arg::List(captured)] = &n.call.values()[..] else {
        return Err(error!(Format, "expected a graph, the carried values, the scanned ones and further inputs"));
    };
    ensure!(body.outputs.len() >= initial.len(), Format, "its graph must have an output for each carried value");
    let round = |own: &[Crossing<'g>]| call(n, body, own, captured);
    results(n, over_first_axis(&Crossing::all(n, initial)?, &Crossing::all(n, scanned)?, &round)?)
}

fn map<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let [Arg::Graph(body), Arg::List(scanned), Arg::List(captured)] = &n.call.values()[..] else {
        return Err(error!(Format, "expected a graph, the mapped values and further inputs"));
    };
    results(n, over_first_axis(&[], &Crossing::all(n, scanned)?, &|own| call(n, body, own, captured))?)
}

/// Combines the items in order, starting from the first.
fn associative_scan<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let [Arg::Graph(combine), Arg::List(scanned), Arg::List(captured)] = &n.call.values()[..] else {
        return Err(error!(Format, "expected a graph, the scanned values and further inputs"));
    };
    ensure!(combine.outputs.len() == scanned.len(), Format, "its graph must have an output for each scanned value");
    let (mut firsts, mut rests) = (Vec::new(), Vec::new());
    for all in Crossing::all(n, scanned)? {
        let count = shape_from(all.var, 1)?.remove(0);
        firsts.push(all.with(all.var.slice(0, ..1).squeeze(0)));
        rests.push(all.with(layout::narrow(all.var, 0, &Dim::ONE, &(count - 1))));
    }
    let totals = over_first_axis(&firsts, &rests, &|own| call(n, combine, own, captured).repeat(2))?;
    let stacks = totals.into_iter().skip(firsts.len());
    results(
        n,
        firsts.iter().zip(stacks).map(|(first, rest)| n.g().concat(0, [first.var.unsqueeze(0), rest])).collect_dyn(),
    )
}
