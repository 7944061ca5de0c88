//! Linear attention, whose state is a matrix for each head that every step decays, corrects and adds to.

use super::Node;
use super::transformer::split_heads;
use crate::error::{Result, ensure, error};
use crate::formats::build::recurrent::{to_padded, to_sequences};
use crate::formats::build::{count, exact_shape, fixed, layout, wide};
use crate::ir::{Dim, Var};

table! { n;
    LinearAttention "q_num_heads kv_num_heads v_num_heads scale chunk_size update_rule=linear|gated|delta|gated_delta" => attention(n)?;
}

const NAME: &str = "linear_attention";

/// Repeats each head of `[rows, heads, width]` until there are at least `heads`.
fn with_heads(x: Var<'_>, own: usize, heads: usize) -> Result<Var<'_>> {
    ensure!(own.max(heads).is_multiple_of(own.min(heads)), Type, "cannot share {own} heads among {heads}");
    layout::repeat(x, 1, &heads.div_ceil(own).into(), true)
}

/// Gives the output, the last state and, if the node has a third output, the state after each step.
fn attention<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let [q, k, v] = n.first()?;
    let [batch, steps, _] = exact_shape(q)?;
    let query_heads = n.count("q_num_heads")?;
    let heads = n.int("v_num_heads").filter(|&heads| heads != 0).map_or_else(|| n.count("kv_num_heads"), count)?;
    let depth = fixed(&split_heads(q, query_heads)?.dim(3))?;
    let width = fixed(&split_heads(v, heads)?.dim(3))?;
    let key_heads = fixed(&k.dim(-1))?.checked_div(depth).filter(|own| (1..=heads).contains(own));
    let key_heads = key_heads.ok_or_else(|| error!(Type, "the keys {} do not fit the queries {}", k.ty(), q.ty()))?;

    let rule = Some(n.text("update_rule")).filter(|rule| !rule.is_empty()).unwrap_or("gated_delta");
    let decay = rule.starts_with("gated").then(|| n.x(4)).transpose()?;
    let rate = rule.ends_with("delta").then(|| n.x(5)).transpose()?;
    // All inputs share the sequences of the queries.
    let queries = to_sequences(wide(q), None)?;
    let rows = |x: Var<'g>, shape: [usize; 2]| {
        let x = wide(x).conform(&[batch.clone(), steps.clone(), Dim::from(shape[0]) * shape[1]], NAME);
        x.sequence_unpad_as(queries).reshaped(&[queries.dim(0), shape[0].into(), shape[1].into()])
    };
    let q_rows = with_heads(queries.reshaped(&[queries.dim(0), query_heads.into(), depth.into()]), query_heads, heads)?;
    let k_rows = with_heads(rows(k, [key_heads, depth]), key_heads, heads)?;
    let v_rows = rows(v, [heads, width]);
    // A decay is for each head or for each element of its keys, and a rate for each head or for all.
    let decay = decay.map(|it| rows(it, [heads, if it.dim(-1) == heads.into() { 1 } else { depth }]).exp());
    let rate = rate.map(|it| rows(it, [if it.dim(-1).is_one() { 1 } else { heads }, 1]));

    let state_shape = [batch.clone(), heads.into(), depth.into(), width.into()];
    let start = n.optional(3).map_or_else(|| queries.new_zeros(&state_shape), |it| it.conform(&state_shape, NAME));
    let group = query_heads.div_ceil(heads);
    let (outputs, last, states) = n.g().rnn(false, |rnn| {
        let memory = rnn.memory_from(start.cast(queries.dtype()));
        let (k, v) = (rnn.step_rows(k_rows), rnn.step_rows(v_rows).unsqueeze(2));
        let state = decay.map_or(memory.previous(), |decay| memory.previous() * rnn.step_rows(decay).unsqueeze(3));
        let update = rate.map_or(v, |rate| rnn.step_rows(rate).unsqueeze(3) * (v - k.unsqueeze(2).matmul(state)));
        let state = state + k.unsqueeze(3) * update;
        memory.update(state);
        let q = rnn.step_rows(q_rows);
        let output = q.reshaped(&[q.dim(0), heads.into(), group.into(), depth.into()]).matmul(state).flatten(1);
        (rnn.output(output), memory.last(), n.gives(2).then(|| rnn.output(state)))
    });
    let scale = n.float("scale").filter(|&scale| scale != 0.0).unwrap_or((depth as f64).sqrt().recip());
    let state_dtype = n.optional(3).unwrap_or(q).dtype();
    let padded = |rows: Var<'g>| to_padded(rows, [batch.clone(), steps.clone()]);
    let mut results = vec![padded(outputs * scale).cast(q.dtype()), last.cast(state_dtype)];
    results.extend(states.map(|states| padded(states).cast(state_dtype)));
    Ok(results)
}
