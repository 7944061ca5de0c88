//! ONNX Runtime's `Attention` and `MultiHeadAttention`, which its optimiser writes for encoders and older decoders.

use super::Node;
use super::quantized::scaled_matmul;
use super::transformer::{join_heads, split_heads};
use crate::error::{Result, ensure, error};
use crate::formats::build::assume::refuse_if;
use crate::formats::build::attention::{Scoring, additive, usual_scale};
use crate::formats::build::{along, exact_shape, fixed, iota, item, layout, size, wide};
use crate::ir::{Applies, Dim, Var};
use crate::tensor::DType;

table! { n in "com.microsoft.";
    Attention "num_heads scale mask_filter_value unidirectional=0|1 qkv_hidden_sizes do_rotary=0 rotary_embedding_dim past_present_share_buffer=0" => n.widened(projected)?;
    QAttention "num_heads scale mask_filter_value unidirectional=0|1 do_rotary=0 past_present_share_buffer=0" => quantized(n)?;
    MultiHeadAttention "num_heads scale mask_filter_value unidirectional=0|1" => n.widened(multi_head)?;
}

const NAME: &str = "attention";

/// The optional inputs that these ops have in common.
struct Context<'g> {
    /// Earlier keys and values, as `[batch, heads, steps, width]`.
    past: Option<[Var<'g>; 2]>,
    /// Which keys are padding, in any of the forms that [`visible_keys`] takes.
    padding: Option<Var<'g>>,
    /// What is added to the scores.
    bias: Option<Var<'g>>,
}

fn projected<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 2]> {
    let packed = n.plus_optional(n.x(0)?.matmul(n.x(1)?), 2);
    self_attention(
        n,
        packed,
        Context { past: n.optional(4).map(unstacked), padding: n.optional(3), bias: n.optional(5) },
    )
}

/// Only the projection is in integers.
fn quantized<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 2]> {
    let [x, weight, bias, x_scale, weight_scale] = n.first()?;
    let scale = wide(item(x_scale)) * wide(weight_scale);
    let packed = scaled_matmul(n, [x, weight], [n.optional(6).map(item), n.optional(7)], scale) + wide(bias);
    let context = Context { past: n.optional(8).map(wide).map(unstacked), padding: n.optional(5), bias: None };
    Ok(self_attention(n, packed, context)?.map(|result| result.cast(bias.dtype())))
}

/// The keys and the values of a cache that has both on its first axis.
fn unstacked(cache: Var<'_>) -> [Var<'_>; 2] {
    cache.conform_axis(0, &2.into(), NAME).split(0).map(|half| half.squeeze(0))
}

/// `packed` has the queries, keys and values side by side. Gives the result and the new cache.
fn self_attention<'g>(n: &Node<'_, '_, 'g>, packed: Var<'g>, context: Context<'g>) -> Result<[Var<'g>; 2]> {
    let [_, _, width] = exact_shape(packed)?;
    let widths = match n.counts("qkv_hidden_sizes")?[..] {
        [] => [fixed(&width)? / 3; 3],
        [q, k, v] => [q, k, v],
        _ => return Err(error!(Format, "`qkv_hidden_sizes` must have three sizes")),
    };
    let parts = layout::split(packed, 2, &widths.map(Dim::from));
    let [q, k, v] = [0, 1, 2].map(|index| split_heads(parts[index], n.count("num_heads")?));
    let [y, k, v, _] = attention(n, [q?, k?, v?].map(|x| x.moved(2, 1)), context)?;
    // Keys and values of different widths cannot share a cache.
    Ok([y, if n.gives(1) { n.g().stack(0, [k, v]) } else { k }])
}

fn multi_head<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 4]> {
    ensure!(
        n.optional(8).or(n.optional(9)).is_none(),
        Unsupported,
        "the inputs `past_sequence_length` and `cache_indirection` are not supported"
    );
    let heads = n.count("num_heads")?;
    let query = n.x(0)?;
    let unpacked = |packed: Var<'g>, index: usize| packed.slice(3, index..=index).squeeze(3);
    // Each is `[batch, steps, heads, width]`, unless the keys and values are a cache, which has its bias already.
    let (sides, is_cache) = match (n.optional(1), n.optional(2)) {
        (None, _) => {
            exact_shape::<5>(query)?;
            ([0, 1, 2].map(|index| unpacked(query, index)), false)
        }
        (Some(packed), None) => {
            exact_shape::<5>(packed)?;
            ([split_heads(query, heads)?, unpacked(packed, 0), unpacked(packed, 1)], false)
        }
        (Some(k), Some(v)) if k.ty().rank() == 4 => ([split_heads(query, heads)?, k, v], true),
        (Some(k), Some(v)) => ([split_heads(query, heads)?, split_heads(k, heads)?, split_heads(v, heads)?], false),
    };
    let biases = n.optional(3).map(|all| layout::split(all, 0, &sides.map(|side| side.dim(-1) * heads)));
    let side = |index: usize| {
        let x = sides[index];
        if is_cache && index > 0 {
            return x;
        }
        biases.as_ref().map_or(x, |biases| x + biases[index].reshaped(&[heads.into(), x.dim(-1)])).moved(2, 1)
    };
    let past = n.optional(6).map(|keys| n.x(7).map(|values| [keys, values])).transpose()?;
    attention(n, [0, 1, 2].map(side), Context { past, padding: n.optional(4), bias: n.optional(5) })
}

/// Attends over `[batch, heads, steps, width]`. Gives the result with its heads joined, all keys, all values and the
/// scores.
fn attention<'g>(n: &Node<'_, '_, 'g>, [q, k, v]: [Var<'g>; 3], context: Context<'g>) -> Result<[Var<'g>; 4]> {
    let g = n.g();
    let ([batch, _, queries, _], [_, _, new_keys, _]) = (exact_shape(q)?, exact_shape(k)?);
    let [k, v] = context.past.map_or([k, v], |past| [g.concat(2, [past[0], k]), g.concat(2, [past[1], v])]);
    let [_, _, keys, _] = exact_shape(k)?;

    let hidden = n.float("mask_filter_value").unwrap_or(-10_000.0);
    let visible = context.padding.map(|padding| visible_keys(n, padding, &batch, &keys)).transpose()?;
    let mut masks = Vec::from_iter(visible.map(|visible| visible.select(0.0, hidden).cast(q.dtype())));
    masks.extend(context.bias);
    let is_causal = n.flag("unidirectional", false);
    let is_plainly_causal = is_causal && keys == queries;
    if is_causal && !is_plainly_causal {
        // The last query sees all keys, even if more keys are new than queries.
        let positions = iota(g, &queries);
        let is_last = positions.equal(size(g, &queries) - 1.0);
        let last_seen = is_last.select(size(g, &keys), positions + size(g, &(keys.clone() - new_keys)));
        masks.push(additive(iota(g, &keys).less_equal(last_seen.unsqueeze(1)), q.dtype()));
    }
    let scoring = Scoring {
        scale: n.float("scale").filter(|&scale| scale != 0.0).map_or_else(|| usual_scale(q), Ok)?,
        cap: None,
        mask: masks.into_iter().reduce(|a, b| a + b),
        is_causal: is_plainly_causal,
    };
    Ok([join_heads(scoring.attend([q, k, v])?)?, k, v, scoring.stages(q, k)?.masked])
}

/// Which keys are no padding, in a shape that broadcasts to the scores.
///
/// `padding` is positive for those keys, as `[batch, keys]` or `[batch, queries, keys]`. Or it is a vector with the end
/// of each sequence, which may be followed by their starts. A vector of `3 · batch + 2` numbers also begins with the
/// ends.
fn visible_keys<'g>(n: &Node<'_, '_, 'g>, padding: Var<'g>, batch: &Dim, keys: &Dim) -> Result<Var<'g>> {
    let g = n.g();
    match padding.ty().require_integer()?.rank() {
        1 => {}
        2 => return Ok(padding.greater(0.0).unsqueeze(1).unsqueeze(1)),
        3 => return Ok(padding.greater(0.0).unsqueeze(1)),
        _ => return Err(error!(Unsupported, "a padding mask of the type {} is not supported", padding.ty())),
    }
    let positions = iota(g, keys);
    let (bounds, count) = (padding.cast(DType::I64), padding.dim(0));
    if count == *batch {
        return Ok(positions.less(along(bounds, 0, 4)));
    }
    let lengths = n.known().lengths();
    let forms = [batch.clone(), batch.clone() * 2, batch.clone() * 3 + 2];
    let bounds = match forms.contains(&count) {
        true => bounds,
        false => {
            let fits_none = Dim::product(&forms.each_ref().map(|form| lengths.differs(&count, form)));
            refuse_if(
                bounds,
                &fits_none,
                "the length of the padding mask does not fit the batch",
                vec![Applies::Always],
            )
        }
    };
    let has_starts = size(g, &count).equal(size(g, &forms[1]));
    let starts = has_starts.select(bounds.gather(iota(g, batch) + has_starts.select(size(g, batch), 0.0)), 0.0);
    let ends = layout::narrow(bounds, 0, &0.into(), batch);
    Ok(positions.less(along(ends, 0, 4)) & positions.greater_equal(along(starts, 0, 4)))
}
