//! Running attention and its gradient. Threads share out the heads of the sequences.

use std::ops::Range;

use rillgraph_kernels::ElementKind;
use rillgraph_kernels::attention::{Gradients, Head, Mask};

use super::call::{Call, Worker};
use crate::exec::plan::{Access, Heads};
use crate::tensor::elements;

pub(super) fn run(call: &Call<'_>, Heads { op, sides, sizes, mask }: &Heads, worker: &mut Worker) {
    let Call { frame, step, .. } = *call;
    let [count, heads, width, value_width] = sizes.map(|size| frame[size]);
    // The rows of a sequence's queries and of its keys.
    let rows = |sequence: usize| {
        sides.map(|(level, longest)| match level {
            Some(level) => frame[level][sequence]..frame[level][sequence + 1],
            None => sequence * frame[longest]..(sequence + 1) * frame[longest],
        })
    };
    let cost = |sequence: usize| rows(sequence).iter().map(|rows| rows.len() + 1).product::<usize>();
    let (share, mut spent) = (call.part.of((0..count).map(cost).sum::<usize>() * heads, 1), 0);

    for (sequence, head) in (0..count).flat_map(|sequence| (0..heads).map(move |head| (sequence, head))) {
        spent += cost(sequence);
        if !share.contains(&(spent - cost(sequence).div_ceil(2))) {
            continue;
        }
        let [queries, keys] = rows(sequence);
        let view = |access: Access, rows: &Range<usize>, width: usize| {
            let all = call.matrix(access, ElementKind::F32, rows.start * heads * width, [rows.len(), heads * width]);
            all.cols(head * width..(head + 1) * width)
        };
        let views =
            |of: &[Access]| [view(of[0], &queries, width), view(of[1], &keys, width), view(of[2], &keys, value_width)];
        let mask = mask.map(|shape| {
            let [sequences, heads, queries, keys] = shape.map(|size| frame[size]);
            let first = (sequence % sequences * heads + head % heads) * queries * keys;
            Mask { values: &elements(call.input(3))[first..], row_stride: if queries == 1 { 0 } else { keys } }
        });
        let [q, k, v] = views(&step.inputs);
        let own = Head {
            q,
            k,
            v,
            mask,
            scale: op.scale.real() as f32,
            is_causal: op.is_causal,
            nan_if_all_masked: op.is_strict,
        };
        let Worker { isa, heads: scratch, products, .. } = worker;
        if let [y] = step.outputs[..] {
            own.forward(*isa, view(y, &queries, value_width), scratch, products);
        } else {
            let dy = view(step.inputs[step.inputs.len() - 1], &queries, value_width);
            let [dq, dk, dv] = views(&step.outputs);
            own.backward(*isa, dy, Gradients { dq, dk, dv }, scratch, products);
        }
    }
}
