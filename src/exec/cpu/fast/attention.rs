//! Running attention and its gradient. Threads divide the heads of the sequences between them.

use std::ops::Range;

use rillgraph_kernels::ElementKind;
use rillgraph_kernels::attention::{Gradients, Head, Mask, MaskRows};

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

    // A head belongs to the part whose share of the total cost contains the head's midpoint. If there are few, each part
    // takes its share of every head's queries instead, which only the forward pass can do.
    let divides_heads = invocation.call.outputs.len() == 1 && sequences * heads < 4 * invocation.part.count;
    let mut cost_so_far = 0;
    for sequence in 0..sequences {
        let cost = cost_of_head(sequence);
        for head in 0..heads {
            let own = cost_so_far..cost_so_far + cost;
            cost_so_far = own.end;
            let fraction = |at: usize| (at.clamp(own.start, own.end) - own.start) as f64 / cost as f64;
            let queries = match share.contains(&(own.start + cost / 2)) {
                _ if divides_heads => fraction(share.start)..fraction(share.end),
                is_own => 0.0..f64::from(is_own),
            };
            if !queries.is_empty() {
                run_head(invocation, args, [sequence, head], queries, thread);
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

/// `share` is the fractions of the head's queries that this part computes.
fn run_head(
    invocation: &Invocation<'_>,
    args: &AttentionArgs,
    [sequence, head]: [usize; 2],
    share: Range<f64>,
    thread: &mut ThreadState,
) {
    let Invocation { frame, call, .. } = *invocation;
    let heads = frame[args.heads];
    let key_width = frame[args.key_width];
    let value_width = frame[args.value_width];
    let queries = rows_of(frame, args.queries, sequence);
    let keys = rows_of(frame, args.keys, sequence);
    let view = |access: Access, rows: &Range<usize>, own_heads: usize, width: usize| {
        let offset = rows.start * own_heads * width;
        let all_heads = invocation.matrix(access, ElementKind::F32, offset, [rows.len(), own_heads * width]);
        let own = head / (heads / own_heads);
        all_heads.cols(own * width..(own + 1) * width)
    };
    // Views the queries, keys and values, or their gradients.
    let views = |of: &[Access], key_heads: usize| {
        [
            view(of[0], &queries, heads, key_width),
            view(of[1], &keys, key_heads, key_width),
            view(of[2], &keys, key_heads, value_width),
        ]
    };
    let op = args.op;
    let mask = args.mask_shape.map(|shape| {
        // Any axis but the last may have size 1, and is then broadcast.
        let [sequences, heads, rows, width] = shape.map(|size| frame[size]);
        let first = (sequence % sequences * heads + head % heads) * rows * width;
        let rows = match rows {
            _ if op.form.has_limits => {
                MaskRows::Split { limits: elements(invocation.input(4 + usize::from(args.has_keeps))) }
            }
            1 => MaskRows::Shared,
            _ => MaskRows::PerQuery,
        };
        Mask {
            terms: &elements(invocation.input(3))[first..],
            keeps: args.has_keeps.then(|| &invocation.input(4)[first..]),
            width,
            rows,
        }
    });

    let [q, k, v] = views(&call.inputs, frame[args.key_heads]);
    let kernel =
        Head { q, k, v, mask, scale: op.scale.real() as f32, is_causal: op.is_causal, undefined: op.form.undefined };
    let ThreadState { isa, attention_scratch, matmul_scratch, .. } = thread;
    if let [y] = call.outputs[..] {
        kernel.forward(*isa, view(y, &queries, heads, value_width), share, attention_scratch, matmul_scratch);
    } else {
        let dy = view(call.inputs[call.inputs.len() - 1], &queries, heads, value_width);
        let [dq, dk, dv] = views(&call.outputs, heads);
        kernel.backward(*isa, dy, Gradients { dq, dk, dv }, attention_scratch, matmul_scratch);
    }
}
