//! Running attention and its gradient. Threads divide the heads of the sequences between them.

use std::ops::Range;

use rillgraph_kernels::ElementKind;
use rillgraph_kernels::attention::{Gradients, Head, Mask};

use crate::exec::compile::{Access, AttentionArgs, SequenceRows};
use crate::exec::cpu::frame::Frame;
use crate::exec::cpu::invocation::Invocation;
use crate::exec::cpu::thread_state::ThreadState;
use crate::tensor::elements;

pub(crate) fn run(invocation: &Invocation<'_>, args: &AttentionArgs, thread: &mut ThreadState) {
    let frame = invocation.frame;
    let sequences = frame[args.sequences];
    let heads = frame[args.heads];
    let cost_of_head = |sequence: usize| {
        (rows_of(frame, args.queries, sequence).len() + 1) * (rows_of(frame, args.keys, sequence).len() + 1)
    };
    let share = invocation.part.share_of((0..sequences).map(cost_of_head).sum::<usize>() * heads, 1);

    // A head belongs to the part whose share of the total cost contains the head's midpoint.
    let mut cost_so_far = 0;
    for sequence in 0..sequences {
        let cost = cost_of_head(sequence);
        for head in 0..heads {
            cost_so_far += cost;
            if share.contains(&(cost_so_far - cost.div_ceil(2))) {
                run_head(invocation, args, sequence, head, thread);
            }
        }
    }
}

/// The rows of the queries or keys that belong to one sequence.
fn rows_of(frame: &Frame, rows: SequenceRows, sequence: usize) -> Range<usize> {
    match rows.level {
        Some(level) => frame[level][sequence]..frame[level][sequence + 1],
        None => sequence * frame[rows.longest]..(sequence + 1) * frame[rows.longest],
    }
}

fn run_head(invocation: &Invocation<'_>, args: &AttentionArgs, sequence: usize, head: usize, thread: &mut ThreadState) {
    let Invocation { frame, call, .. } = *invocation;
    let heads = frame[args.heads];
    let key_width = frame[args.key_width];
    let value_width = frame[args.value_width];
    let queries = rows_of(frame, args.queries, sequence);
    let keys = rows_of(frame, args.keys, sequence);
    let view = |access: Access, rows: &Range<usize>, width: usize| {
        let offset = rows.start * heads * width;
        let all_heads = invocation.matrix(access, ElementKind::F32, offset, [rows.len(), heads * width]);
        all_heads.cols(head * width..(head + 1) * width)
    };
    // Views the queries, keys and values, or their gradients.
    let views = |of: &[Access]| {
        [view(of[0], &queries, key_width), view(of[1], &keys, key_width), view(of[2], &keys, value_width)]
    };
    let mask = args.mask_shape.map(|shape| {
        // Any axis but the last may have size 1, and is then broadcast.
        let [sequences, heads, queries, keys] = shape.map(|size| frame[size]);
        let first = (sequence % sequences * heads + head % heads) * queries * keys;
        Mask { values: &elements(invocation.input(3))[first..], row_stride: if queries == 1 { 0 } else { keys } }
    });

    let [q, k, v] = views(&call.inputs);
    let op = args.op;
    let kernel =
        Head { q, k, v, mask, scale: op.scale.real() as f32, is_causal: op.is_causal, nan_if_all_masked: op.is_strict };
    let ThreadState { isa, attention_scratch, matmul_scratch, .. } = thread;
    if let [y] = call.outputs[..] {
        kernel.forward(*isa, view(y, &queries, value_width), attention_scratch, matmul_scratch);
    } else {
        let dy = view(call.inputs[call.inputs.len() - 1], &queries, value_width);
        let [dq, dk, dv] = views(&call.outputs);
        kernel.backward(*isa, dy, Gradients { dq, dk, dv }, attention_scratch, matmul_scratch);
    }
}
