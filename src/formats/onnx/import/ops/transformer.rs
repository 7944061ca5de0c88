//! Attention and rotary embeddings.

use super::Node;
use crate::error::{Result, ensure};
use crate::formats::build::attention::{Scoring, Stages, additive, usual_scale};
use crate::formats::build::pad::{self, Border};
use crate::formats::build::{along, exact_shape, iota, layout, size};
use crate::ir::{Dim, Var};

// Whatever `softmax_precision` says, halves are computed in f32.
table! { n;
    Attention "is_causal kv_num_heads q_num_heads qk_matmul_output_mode=0|1|2|3 scale softcap softmax_precision
        left_window_size right_window_size" => n.widened(attention)?;
    RotaryEmbedding "interleaved num_heads rotary_embedding_dim" => n.widened(rotary)?;
}

/// `[batch, steps, heads · width]` as `[batch, steps, heads, width]`.
pub(super) fn split_heads(x: Var<'_>, heads: usize) -> Result<Var<'_>> {
    let [batch, steps, whole] = exact_shape(x)?;
    ensure!(heads > 0, Format, "there must be at least one head");
    let is_whole = whole.fixed().is_none_or(|whole| whole.is_multiple_of(heads));
    ensure!(is_whole, Type, "cannot cut {whole} features into {heads} heads");
    Ok(x.reshaped(&[batch, steps, heads.into(), whole.quotient(heads)]))
}

/// `[batch, heads, steps, width]` as `[batch, steps, heads · width]`.
pub(super) fn join_heads(y: Var<'_>) -> Result<Var<'_>> {
    layout::merge(y.moved(1, 2), 2..4)
}

/// As `[batch, heads, steps, width]`, from that or from `[batch, steps, heads · width]`.
fn with_heads<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>, heads: &str) -> Result<Var<'g>> {
    if x.ty().rank() == 4 { Ok(x) } else { Ok(split_heads(x, n.count(heads)?)?.moved(2, 1)) }
}

/// Undoes [`with_heads`], if that has changed the first input.
fn as_given<'g>(n: &Node<'_, '_, 'g>, y: Var<'g>) -> Result<Var<'g>> {
    if n.x(0)?.ty().rank() == 4 { Ok(y) } else { join_heads(y) }
}

fn attention<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 4]> {
    let g = n.g();
    let q = with_heads(n, n.x(0)?, "q_num_heads")?;
    let cached = |index: usize| {
        let new = with_heads(n, n.x(index)?, "kv_num_heads")?;
        Ok::<_, crate::Error>(n.optional(index + 3).map_or(new, |past| g.concat(2, [past, new])))
    };
    let (k, v) = (cached(1)?, cached(2)?);
    let keys = iota(g, &k.dim(2));
    let lengths = n.optional(6).map(|lengths| along(lengths, 0, 4));

    let mut masks = Vec::new();
    if let Some(mask) = n.optional(3) {
        ensure!(mask.ty().rank() > 0, Type, "the mask is a scalar");
        let hidden = q.new_full([0usize; 0], f64::NEG_INFINITY);
        let missing = k.dim(2) - mask.dim(-1);
        masks.push(pad::pad(
            additive(mask, q.dtype()),
            mask.ty().rank() - 1,
            [0.into(), missing],
            Border::Constant(hidden),
        )?);
    }
    let past = n.optional(4).map_or(0.into(), |past| past.dim(2));
    let before = lengths.map_or(size(g, &past), |lengths| lengths - size(g, &q.dim(2)));
    let positions = iota(g, &q.dim(2)).unsqueeze(1) + before;
    let window = |side: &str| n.int(side).filter(|&size| size >= 0).map(|size| size.min(1 << 40) as f64);
    let visible = [
        n.flag("is_causal", false).then(|| keys.less_equal(positions)),
        window("left_window_size").map(|size| keys.greater_equal(positions - size)),
        window("right_window_size").map(|size| keys.less_equal(positions + size)),
        lengths.map(|lengths| keys.less(lengths)),
    ];
    masks.extend(visible.into_iter().flatten().map(|visible| additive(visible, q.dtype())));

    let scoring = Scoring {
        scale: n.float("scale").map_or_else(|| usual_scale(q), Ok)?,
        cap: n.float("softcap").filter(|&cap| cap > 0.0),
        mask: masks.into_iter().reduce(|a, b| a + b),
        is_causal: false,
    };
    let Stages { scaled, capped, masked, weights } = scoring.stages(q, k)?;
    let stage = match n.int("qk_matmul_output_mode") {
        Some(1) => capped,
        Some(2) => masked,
        Some(3) => weights,
        _ => scaled,
    };
    Ok([as_given(n, scoring.attend([q, k, v])?)?, k, v, stage])
}

/// Turns the first pairs of features on the last of four axes, as many as there are cosines and sines.
pub(super) fn rotated<'g>(x: Var<'g>, [cos, sin]: [Var<'g>; 2], is_interleaved: bool) -> Result<Var<'g>> {
    let [.., width] = exact_shape::<4>(x)?;
    let turned = cos.dim(-1) * 2;
    let own = crate::nn::rotate_pairs(layout::narrow(x, 3, &0.into(), &turned), cos, sin, is_interleaved)?;
    Ok(if turned == width {
        own
    } else {
        x.guard().concat(3, [own, layout::narrow(x, 3, &turned, &(width - &turned))])
    })
}

fn rotary<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = with_heads(n, n.x(0)?, "num_heads")?;
    let pairs = n.int("rotary_embedding_dim").filter(|&size| size > 0).map_or(x.dim(3), Dim::integer).quotient(2);
    let tables = [n.x(1)?, n.x(2)?].map(|table| {
        n.optional(3).map_or(table, |positions| table.gather(positions)).conform_axis(2, &pairs, "rotary").unsqueeze(1)
    });
    as_given(n, rotated(x, tables, n.flag("interleaved", false))?)
}
