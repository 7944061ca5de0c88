//! Mixtures of experts, in which each row goes through only those layers that it selects.

use super::Node;
use super::blockwise::{Blockwise, Sizes};
use super::elementwise::swish;
use crate::error::{Result, ensure};
use crate::formats::build::{count, exact_shape, fixed, index, iota, layout, shape_from, size};
use crate::ir::{Dim, Var};

table! { n in "com.microsoft.";
    MoE "k normalize_routing_weights=0|1 use_sparse_mixer=0 activation_type=relu|gelu|silu|swiglu|identity activation_alpha
        activation_beta swiglu_fusion=0|1 swiglu_limit swiglu_limit_after_activation=0" => n.widened(float_mixture)?;
    QMoE "k normalize_routing_weights=0|1 use_sparse_mixer=0 activation_type=relu|gelu|silu|swiglu|identity activation_alpha
        activation_beta swiglu_fusion=0|1 swiglu_limit swiglu_limit_after_activation=0 quant_type=int
        expert_weight_bits=2|4|8 block_size accuracy_level weights_prepacked=-1|0" => n.widened(quantized_mixture)?;
}

/// Sends each row of `x` through the experts that it has `selected`, as `[rows, choices]`. Gives `[rows, choices,
/// width]`.
///
/// Each expert gets its rows as one matrix, so one that no row selects does not read its weights.
pub(super) fn route<'g>(
    x: Var<'g>,
    selected: Var<'g>,
    [experts, width]: [&Dim; 2],
    expert: &dyn Fn(usize, Var<'g>) -> Result<Var<'g>>,
) -> Result<Var<'g>> {
    let g = x.guard();
    let [rows, choices] = exact_shape(selected)?;
    let x = x.conform_axis(0, &rows, "experts");
    // The lookup fails the run if there is no such expert.
    let selected = iota(g, experts).gather(layout::merge(selected, 0..2)?);
    let mut results = x.new_zeros([&selected.dim(0), width]);
    for number in (0..fixed(experts)?).take_while(|_| !g.has_failed()) {
        let places = index::true_positions(selected.equal(number as f64));
        results = results.scatter(places, expert(number, x.gather(places / size(g, &choices)))?);
    }
    Ok(results.reshaped(&[rows, choices, width.clone()]))
}

/// The part of a stack of weights that belongs to one expert.
pub(super) fn of_expert(all: Var<'_>, expert: usize) -> Var<'_> {
    all.slice(0, expert..=expert).squeeze(0)
}

/// `matrix` gives the weights of one of the two layers of an expert, as `[inputs, outputs]`. `biases` are the places of
/// theirs among the inputs.
fn mixture<'g>(
    n: &Node<'_, '_, 'g>,
    matrix: &dyn Fn(usize, usize) -> Result<Var<'g>>,
    biases: [usize; 2],
    normalizes: bool,
) -> Result<Var<'g>> {
    let [x, logits, first] = n.first()?;
    let shape = shape_from(x, 2)?;
    let [experts, ..] = exact_shape::<3>(first)?;
    let rows = layout::merge(x, 0..shape.len() - 1)?;
    let logits = logits.conform(&[rows.dim(0), experts.clone()], "router");
    let [_, selected] = index::sorted(logits, 1, &count(n.int("k").unwrap_or(1))?.into(), true)?;
    let shares = if normalizes { logits.pick(selected).softmax(1) } else { logits.softmax(1).pick(selected) };
    let results = route(rows, selected, [&experts, &shape[shape.len() - 1]], &|expert, rows| {
        let layer = |layer: usize, x: Var<'g>| {
            let product = x.matmul(matrix(layer, expert)?);
            Ok::<_, crate::Error>(n.optional(biases[layer]).map_or(product, |all| product + of_expert(all, expert)))
        };
        layer(1, activated(n, layer(0, rows)?)?)
    })?;
    Ok((results * shares.unsqueeze(2)).sum_axis(1).reshaped(&shape))
}

fn activated<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    Ok(match n.text("activation_type") {
        "gelu" => x.gelu_tanh(),
        "silu" => x.silu(),
        "identity" => x,
        "swiglu" => {
            ensure!(n.int("swiglu_fusion") == Some(1), Unsupported, "a SwiGLU needs its gates and values interleaved");
            let pairs = x.reshaped(&[x.dim(0), x.dim(1).quotient(2), 2.into()]);
            let [gate, value] = pairs.split(2).map(|half| half.squeeze(2));
            let limit = n.float("swiglu_limit").unwrap_or(f64::INFINITY);
            swish(gate.minimum(limit), n.float("activation_alpha").unwrap_or(1.0))
                * (value.clamp(-limit, limit) + n.float("activation_beta").unwrap_or(0.0))
        }
        _ => x.relu(),
    })
}

fn float_mixture<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    ensure!(n.optional(6).is_none(), Unsupported, "experts with a third matrix are not supported");
    let matrix = |layer: usize, expert: usize| Ok(of_expert(n.x(2 + 2 * layer)?, expert).t());
    mixture(n, &matrix, [3, 5], n.flag("normalize_routing_weights", false))
}

/// ONNX Runtime normalises the shares of the selected experts here, whatever the attribute says.
fn quantized_mixture<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let has_others = (8..n.inputs.len()).any(|place| !matches!(place, 11 | 12) && n.optional(place).is_some());
    ensure!(!has_others, Unsupported, "only experts of two matrices of integers, with one router, are supported");
    let bits = count(n.int("expert_weight_bits").unwrap_or(4))?;
    // The matrices of all experts count as one, whose columns are theirs in turn.
    let stack = |layer: usize| {
        let (codes, scales, zeros) = (n.x(2 + 3 * layer)?, n.x(3 + 3 * layer)?, n.optional(11 + layer));
        let [experts, columns, bytes] = exact_shape(codes)?.each_ref().map(fixed);
        let (columns, depth) = (columns?, bytes? * (8 / bits));
        let has_blocks = scales.ty().rank() == 3;
        ensure!(has_blocks || zeros.is_none(), Unsupported, "zero points without blocks are not supported");
        let block = if has_blocks { depth / fixed(&scales.dim(2))?.max(1) } else { depth };
        let sizes = Sizes { depth, columns: experts? * columns, bits, block };
        Ok((Blockwise::new(sizes, [codes, scales], zeros)?, columns))
    };
    let stacks = [stack(0)?, stack(1)?];
    let matrix = |layer: usize, expert: usize| {
        let (stack, columns) = &stacks[layer];
        stack.columns(n, expert * columns..(expert + 1) * columns)
    };
    mixture(n, &matrix, [4, 7], true)
}
