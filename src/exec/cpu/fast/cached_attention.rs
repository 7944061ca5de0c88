//! Appending to the caches of streams, and attending to them.

use rillgraph_kernels::ElementKind;
use rillgraph_kernels::attention::paged::{Group, Visibility};

use crate::exec::compile::{Access, CachedAttentionArgs, LevelId};
use crate::exec::cpu::invocation::Invocation;
use crate::exec::cpu::thread_state::ThreadState;
use crate::tensor::elements;

/// What a row of queries costs before it has met any key, counted in keys.
const ROW_OVERHEAD: usize = 32;

pub(crate) fn append(invocation: &Invocation<'_>, cache: usize, steps: LevelId, thread: &ThreadState) {
    let [keys, values] = [0, 1].map(|input| elements(invocation.input(input)));
    for (caches, rows) in invocation.caches.iter().zip(invocation.frame[steps].windows(2)) {
        // SAFETY: the backend owns the caches during the run, and this call is never split. The only other call that uses
        // this cache takes this one's result, and so is in a later stage.
        unsafe { caches[cache].append(thread.isa, rows[0]..rows[1], keys, values) };
    }
}

/// Threads divide the rows of all groups of heads between them. A row belongs to the part whose share of the total cost
/// contains the row's midpoint.
pub(crate) fn attend(invocation: &Invocation<'_>, args: &CachedAttentionArgs, thread: &mut ThreadState) {
    let offsets = &invocation.frame[args.steps];
    let heads = invocation.frame[args.heads];
    let group_heads = heads / args.op.key_heads;
    let costs_of_queries = |sequence: usize| {
        let visibility = visibility(invocation, args, sequence);
        (0..offsets[sequence + 1] - offsets[sequence]).map(move |query| visibility.keys(query).len() + ROW_OVERHEAD)
    };
    let sequences = 0..offsets.len() - 1;
    let share = invocation.part.share_of(sequences.clone().flat_map(costs_of_queries).sum::<usize>() * heads, 1);

    let mut cost_so_far = 0;
    for sequence in sequences {
        for key_head in 0..args.op.key_heads {
            let mut rows = 0..0;
            for cost in costs_of_queries(sequence).flat_map(|cost| std::iter::repeat_n(cost, group_heads)) {
                let midpoint = cost_so_far + cost / 2;
                rows.start += usize::from(midpoint < share.start);
                rows.end += usize::from(midpoint < share.end);
                cost_so_far += cost;
            }
            if !rows.is_empty() {
                attend_group(invocation, args, [sequence, key_head], rows, thread);
            }
        }
    }
}

fn visibility(invocation: &Invocation<'_>, args: &CachedAttentionArgs, sequence: usize) -> Visibility {
    let cache = &invocation.caches[sequence][args.op.cache];
    match args.op.is_causal {
        true => Visibility::Causal { first: cache.len(), window: cache.window() },
        false => Visibility::All(cache.len()),
    }
}

fn attend_group(
    invocation: &Invocation<'_>,
    args: &CachedAttentionArgs,
    [sequence, key_head]: [usize; 2],
    rows: std::ops::Range<usize>,
    thread: &mut ThreadState,
) {
    let Invocation { frame, call, .. } = *invocation;
    let cache = &invocation.caches[sequence][args.op.cache];
    let layout = cache.layout();
    let queries = frame[args.steps][sequence]..frame[args.steps][sequence + 1];
    let all_heads = frame[args.heads];
    let heads = all_heads / layout.heads;
    let view = |access: Access, width: usize| {
        let row_len = all_heads * width;
        let matrix = invocation.matrix(access, ElementKind::F32, queries.start * row_len, [queries.len(), row_len]);
        matrix.cols(key_head * heads * width..(key_head + 1) * heads * width)
    };
    let mask = args.mask_shape.map(|shape| {
        let [mask_heads, keys] = shape.map(|size| frame[size]);
        let terms: &[f32] = elements(invocation.input(2));
        move |query: usize, head: usize| {
            let row = (queries.start + query) * mask_heads + (key_head * heads + head) % mask_heads;
            &terms[row * keys..][..keys]
        }
    });
    let group = Group {
        q: view(call.inputs[0], layout.key_width),
        heads,
        key_head,
        layout,
        page: &|index| cache.page(index),
        visibility: visibility(invocation, args, sequence),
        scale: args.op.scale.real() as f32,
        mask: mask.as_ref().map(|mask| mask as _),
    };
    let ThreadState { isa, attention_scratch, matmul_scratch, .. } = thread;
    group.attend(*isa, rows, view(call.outputs[0], layout.value_width), attention_scratch, matmul_scratch);
}
