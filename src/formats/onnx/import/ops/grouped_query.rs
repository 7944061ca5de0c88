//! ONNX Runtime's `GroupQueryAttention`, which is the attention of a decoder together with the update of its cache.

use super::Node;
use super::transformer::{join_heads, rotated, split_heads};
use crate::error::{Result, ensure};
use crate::formats::build::assume::refuse_if;
use crate::formats::build::attention::{Scoring, additive, usual_scale};
use crate::formats::build::index::{self, Combine};
use crate::formats::build::{along, exact_shape, iota, item, layout, norm, size};
use crate::ir::{Applies, Dim, Var};
use crate::tensor::DType;

table! { n in "com.microsoft.";
    GroupQueryAttention "num_heads kv_num_heads scale causal=0|1 softcap local_window_size do_rotary=0|1 rotary_interleaved=0|1
        smooth_softmax qk_output=0|1|2 qk_norm_epsilon q_norm_epsilon k_norm_epsilon sliding_window_cache=0|1
        k_quant_type=NONE v_quant_type=NONE kv_cache_bit_width=0" => n.widened(attention)?;
}

const NAME: &str = "attention";

// The places of the optional inputs of `GroupQueryAttention`.
const PAST_KEYS: usize = 3;
const COSINES: usize = 7;
const POSITIONS: usize = 9;
const BIAS: usize = 10;
const SINKS: usize = 11;
const QUERY_GAIN: usize = 14;
const QUERY_LENGTHS: usize = 16;

/// Where the new steps of each sequence lie in its cache. Sequences are padded at their ends.
struct Lengths<'g> {
    /// The number of earlier steps of each sequence.
    past: Var<'g>,
    /// That number after this call.
    total: Var<'g>,
    /// Whether the call starts its sequences.
    is_first: Var<'g>,
    /// The greatest total that the caller states.
    longest: Dim,
}

impl<'g> Lengths<'g> {
    fn of(n: &Node<'_, '_, 'g>, batch: &Dim, steps: &Dim) -> Result<Self> {
        let g = n.g();
        let for_each_sequence = |x: Var<'g>| x.cast(DType::I64).reshaped(std::slice::from_ref(batch));
        let total = for_each_sequence(n.x(5)?) + 1.0;
        // All layers read the same value, and so share the size that is computed from it.
        let longest = n.known().shape(n.x(6)?);
        ensure!(longest.len() == 1, Type, "`total_sequence_length` must be one number");
        let longest = longest[0].clone();
        if let Some(new) = n.optional(QUERY_LENGTHS) {
            return Ok(Self { past: total - for_each_sequence(new), total, is_first: g.fill("bool[]", 0.0), longest });
        }
        let is_first = size(g, &longest).equal(size(g, steps));
        Ok(Self { past: is_first.select(0.0, total - size(g, steps)), total, is_first, longest })
    }
}

/// The queries, keys and values, as `[batch, steps, heads, width]`. The first input may have all three side by side.
fn projections<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 3]> {
    let (heads, shared) = (n.count("num_heads")?, n.count("kv_num_heads")?);
    if n.optional(1).is_some() {
        return Ok([split_heads(n.x(0)?, heads)?, split_heads(n.x(1)?, shared)?, split_heads(n.x(2)?, shared)?]);
    }
    let parts = layout::split(split_heads(n.x(0)?, heads + 2 * shared)?, 2, &[heads, shared, shared].map(Dim::from));
    Ok([parts[0], parts[1], parts[2]])
}

fn attention<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 4]> {
    let g = n.g();
    let [mut q, mut k, v] = projections(n)?;
    let [batch, steps, heads, _] = exact_shape(q)?;
    let lengths = Lengths::of(n, &batch, &steps)?;
    let positions = lengths.past.unsqueeze(1) + iota(g, &steps);

    for (x, gain, epsilon) in [(&mut q, QUERY_GAIN, "q_norm_epsilon"), (&mut k, QUERY_GAIN + 1, "k_norm_epsilon")] {
        if let Some(gain) = n.optional(gain) {
            *x = norm::rms_norm(*x, 3, Some(gain), n.float(epsilon).or(n.float("qk_norm_epsilon")).unwrap_or(1e-6));
        }
    }
    if n.flag("do_rotary", false) {
        // A call that starts its sequences reads only the first of the given positions.
        let given = n.optional(POSITIONS).map(|given| {
            let first = item(given.reshaped(&[given.ty().count()]).slice(0, ..1));
            lengths.is_first.select(first + iota(g, &steps), given)
        });
        let [cos, sin] =
            [n.x(COSINES)?, n.x(COSINES + 1)?].map(|it| it.gather(given.unwrap_or(positions)).unsqueeze(2));
        q = rotated(q, [cos, sin], n.flag("rotary_interleaved", false))?;
        k = rotated(k, [cos, sin], n.flag("rotary_interleaved", false))?;
    }
    let q = q.moved(2, 1);
    let new = [k, v].map(|x| x.moved(2, 1));
    let is_sliding = n.flag("sliding_window_cache", false);
    let Update { attended: [k, v], positions: key_positions, present } =
        if is_sliding { slide(n, new, &lengths)? } else { append(n, new, &lengths)? };

    let scoring = Scoring {
        scale: n.float("scale").filter(|&scale| scale != 0.0).map_or_else(|| usual_scale(q), Ok)?,
        cap: n.float("softcap").filter(|&cap| cap > 0.0),
        mask: Some(mask(n, q, key_positions, &lengths)?),
        is_causal: false,
    };
    let sinks = n.optional(SINKS).or_else(|| (n.int("smooth_softmax") == Some(1)).then(|| q.new_zeros([heads])));
    let (y, stages) = match sinks {
        Some(sinks) => scoring.attend_with_sinks([q, k, v], sinks)?,
        None => (scoring.attend([q, k, v])?, scoring.stages(q, k)?),
    };
    let scores = match n.int("qk_output") {
        Some(2) => stages.weights,
        _ => stages.masked.equal(f64::NEG_INFINITY).select(0.0, stages.masked),
    };
    Ok([join_heads(y)?, present[0], present[1], layout::narrow(scores, 3, &0.into(), &lengths.longest)])
}

/// The caches of keys and of values, once the new steps are added. All are `[batch, heads, steps, width]`.
struct Update<'g> {
    /// The steps that the queries may see.
    attended: [Var<'g>; 2],
    /// The position of each of those in its sequence, in a shape that broadcasts to the scores.
    positions: Var<'g>,
    /// What the next call gets.
    present: [Var<'g>; 2],
}

/// Updates caches that hold whole sequences.
fn append<'g>(n: &Node<'_, '_, 'g>, [k, v]: [Var<'g>; 2], lengths: &Lengths<'g>) -> Result<Update<'g>> {
    let present = [cached(n, n.optional(PAST_KEYS), k, lengths)?, cached(n, n.optional(PAST_KEYS + 1), v, lengths)?];
    Ok(Update { attended: present, positions: present[0].indices_along(2), present })
}

/// Updates caches of a fixed capacity, which hold only the latest steps. One that overflows drops its oldest steps, so
/// many at a time that just the window is left.
fn slide<'g>(n: &Node<'_, '_, 'g>, new: [Var<'g>; 2], lengths: &Lengths<'g>) -> Result<Update<'g>> {
    let g = n.g();
    let needs_all = n.optional(BIAS).is_some() || n.gives(3);
    ensure!(!needs_all, Unsupported, "a sliding cache is not supported with a bias or an output of scores");
    let window = n.count("local_window_size")?;
    let ([batch, heads, steps, width], [_, _, capacity, _]) = (exact_shape(new[0])?, exact_shape(n.x(PAST_KEYS)?)?);
    let is_too_small = n.known().lengths().less(&capacity, &window.into());
    let room =
        refuse_if(size(g, &capacity), &is_too_small, "the cache is smaller than the window", vec![Applies::Always]);
    let stride = (room - window as f64 + 1.0).maximum(1.0);
    // The position of each row of the cache of a sequence of this length.
    let held = |len: Var<'g>| ((len - room).maximum(0.0) + stride - 1.0) / stride * stride + iota(g, &capacity);
    let [past, total] = [lengths.past, lengths.total].map(|it| it.unsqueeze(1));

    // A row that is not in use gets a position beyond the end, which no query sees.
    let earlier = held(past);
    let positions = g.concat(1, [earlier.less(past).select(earlier, total), past + iota(g, &steps)]);
    let kept = held(total);
    let sources = kept.less(past).select(kept - earlier.slice(1, ..1), kept - past + room);
    let is_used = kept.less(total);
    let sources = is_used.select(sources, 0.0).unsqueeze(1);
    let shape = [&batch, &heads, &capacity, &width].map(Dim::clone);
    let joined = |side: usize| n.x(PAST_KEYS + side).map(|past| g.concat(2, [past.conform(&shape, NAME), new[side]]));
    let attended = [joined(0)?, joined(1)?];
    let coordinates = [along(iota(g, &batch), 0, 3), along(iota(g, &heads), 1, 3), sources];
    let present = |all| index::gather(all, &coordinates).map(|it| is_used.unsqueeze(1).unsqueeze(3).select(it, 0.0));
    let present = [present(attended[0])?, present(attended[1])?];
    Ok(Update { attended, positions: positions.unsqueeze(1).unsqueeze(1), present })
}

/// A cache `[batch, heads, capacity, width]` with the `new` steps after the earlier ones of each sequence, and then
/// zeros. It grows to the longest sequence unless it has that capacity already.
fn cached<'g>(n: &Node<'_, '_, 'g>, past: Option<Var<'g>>, new: Var<'g>, lengths: &Lengths<'g>) -> Result<Var<'g>> {
    let g = n.g();
    let [batch, heads, steps, width] = exact_shape(new)?;
    let starts = along(lengths.past, 0, 3);
    let earlier = match past {
        Some(past) => {
            let [_, _, capacity, _] = exact_shape(past)?;
            let past = past.conform(&[&batch, &heads, &capacity, &width].map(Dim::clone), NAME);
            let growth = n.known().lengths().positive(&(lengths.longest.clone() - &capacity));
            let kept = iota(g, &capacity).less(starts).unsqueeze(3).select(past, 0.0);
            g.concat(2, [kept, new.new_zeros([&batch, &heads, &growth, &width])])
        }
        None => new.new_zeros([&batch, &heads, &lengths.longest, &width]),
    };
    let coordinates = [along(iota(g, &batch), 0, 3), along(iota(g, &heads), 1, 3), starts + iota(g, &steps)];
    index::scatter(earlier, &coordinates, new, Combine::Replace)
}

/// What is added to the scores of the queries `[batch, heads, steps, width]` against the keys at these positions.
fn mask<'g>(n: &Node<'_, '_, 'g>, q: Var<'g>, keys: Var<'g>, lengths: &Lengths<'g>) -> Result<Var<'g>> {
    let g = n.g();
    let [batch, _, steps, _] = exact_shape(q)?;
    let queries = iota(g, &steps).unsqueeze(1);
    let mut visible = keys.less(along(lengths.total, 0, 4));
    let positions = along(lengths.past, 0, 4) + queries;
    if n.flag("causal", true) && n.optional(QUERY_LENGTHS).is_some() {
        visible = visible & keys.less_equal(positions);
    } else if n.flag("causal", true) {
        // The attention kernel skips the keys beyond a limit that all sequences share. The greatest position serves as
        // that, since sequences differ in their past only if there is one query, for which the totals say the rest.
        let sizes = n.known().lengths();
        let several = [&batch, &steps].map(|count| sizes.less(&Dim::ONE, count));
        let violation = Dim::product(&several) * sizes.differs(&steps, &lengths.longest);
        let message = "without `query_seqlens`, only a batch of one can add several steps to a cache that is not empty";
        let past = refuse_if(lengths.past.max(), &violation, message, vec![Applies::Always]);
        visible = visible & keys.less_equal(past + queries);
    }
    if let Some(window) = n.int("local_window_size").filter(|&window| window >= 0) {
        visible = visible & keys.greater(positions - window.min(1 << 40) as f64);
    }
    let mask = additive(visible, q.dtype());
    let Some(bias) = n.optional(BIAS) else { return Ok(mask) };
    // The bias has a column for each step of the longest sequence, and the cache may be longer.
    let [.., columns] = exact_shape::<4>(bias)?;
    Ok(mask + bias.gather_along(3, keys.minimum(size(g, &columns) - 1.0)))
}
