//! Attention and rotary embeddings.

use super::Node;
use crate::error::{Result, ensure};
use crate::formats::build::attention::{additive, attend, for_each_head, safe_softmax, usual_scale};
use crate::formats::build::layout;
use crate::formats::build::pad::{self, Border};
use crate::formats::build::{along, count, exact_shape, iota, size};
use crate::ir::{Dim, Var};

// Whatever `softmax_precision` says, halves are computed in f32.
table! { n;
    Attention "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision" => n.widened(attention)?;
    RotaryEmbedding "interleaved num_heads rotary_embedding_dim" => n.widened(rotary)?;
}

/// As `[batch, heads, steps, width]`, from that or from `[batch, steps, heads · width]`.
fn with_heads<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>, heads: &str) -> Result<Var<'g>> {
    if x.ty().rank() == 4 {
        return Ok(x);
    }
    exact_shape::<3>(x)?;
    Ok(layout::unmerge(x, 2, &[n.count(heads)?.into(), Dim::integer(-1)])?.moved(2, 1))
}

/// Undoes [`with_heads`], if that has changed the first input.
fn as_given<'g>(n: &Node<'_, '_, 'g>, y: Var<'g>) -> Result<Var<'g>> {
    if n.x(0)?.ty().rank() == 4 { Ok(y) } else { layout::merge(y.moved(1, 2), 2..4) }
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
    if n.flag("is_causal", false) {
        let past = n.optional(4).map_or(0.into(), |past| past.dim(2));
        let before = lengths.map_or(size(g, &past), |lengths| lengths - size(g, &q.dim(2)));
        masks.push(additive(keys.less_equal(iota(g, &q.dim(2)).unsqueeze(1) + before), q.dtype()));
    }
    masks.extend(lengths.map(|lengths| additive(keys.less(lengths), q.dtype())));
    let mask = masks.into_iter().reduce(|a, b| a + b);

    let scale = n.float("scale").map_or_else(|| usual_scale(q), Ok)?;
    let cap = n.float("softcap").filter(|&cap| cap > 0.0);
    let scores = q.matmul(for_each_head(q, k)?.t()) * scale;
    let capped = cap.map_or(scores, |cap| (scores / cap).tanh() * cap);
    let masked = mask.map_or(capped, |mask| capped + mask);
    let stages = [scores, capped, masked, safe_softmax(masked, -1)];
    let y = if cap.is_some() { stages[3].matmul(for_each_head(q, v)?) } else { attend([q, k, v], mask, scale, false)? };
    let stage = stages.get(count(n.int("qk_matmul_output_mode").unwrap_or(0))?).copied();
    Ok([as_given(n, y)?, k, v, n.required("qk_matmul_output_mode", stage)?])
}

fn rotary<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let g = n.g();
    let x = with_heads(n, n.x(0)?, "num_heads")?;
    let width = x.dim(3);
    let turned = n.int("rotary_embedding_dim").filter(|&size| size > 0).map_or(width.clone(), Dim::integer);
    let [cos, sin] =
        [n.x(1)?, n.x(2)?].map(|table| n.optional(3).map_or(table, |positions| table.gather(positions)).unsqueeze(1));
    let own = layout::narrow(x, 3, &0.into(), &turned);
    let own = crate::nn::rotate_pairs(own, cos, sin, n.flag("interleaved", false))?;
    as_given(
        n,
        if turned == width { own } else { g.concat(3, [own, layout::narrow(x, 3, &turned, &(width - &turned))]) },
    )
}
