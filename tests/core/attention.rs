//! Attention on ragged and masked batches.

use rillgraph::nn::{Attention, MultiHeadAttention};
use rillgraph::{Backward, Tensor};

use crate::support::{build, check_gradients, differentiated, ragged, random, refusal, run_all, tensor_mismatch};

fn heads(seed: u64, lengths: &[usize], width: usize) -> Tensor {
    random(seed, [lengths.iter().sum(), 2, width]).with_lengths(lengths).unwrap()
}

/// Long enough for several blocks of queries, and with sequences that lack queries or keys.
#[test]
fn kernels_follow_the_definition() {
    for (queries, keys) in [(&[2, 0, 3, 19][..], &[0, 4, 1, 17][..]), (&[110], &[520])] {
        for is_causal in [false, true] {
            let program = build(|g| {
                let [q, k, v] = [("q", "q", 3), ("k", "k", 3), ("v", "k", 2)]
                    .map(|(name, level, width)| g.input(name, format!("f32[seqs/{level}s, 1, {width}]")));
                let attention = Attention::new().key_mask(v.sum_axis(2).squeeze(1).greater(-0.8));
                let out = if is_causal { attention.causal() } else { attention }.apply(q, k, v);
                out.named("out").sin().sum().named("loss");
            });
            let program = differentiated(program, Backward::new("loss").also("q").also("k").also("v"));
            let [q, k, v] = [(1, queries, 3), (2, keys, 3), (3, keys, 2)].map(|(seed, lengths, width)| {
                random(seed, [lengths.iter().sum(), 1, width]).with_lengths(lengths).unwrap()
            });
            run_all(&program, &[("q", &q), ("k", &k), ("v", &v)], ["out", "q@GRAD", "k@GRAD", "v@GRAD"]);
        }
    }
}

#[test]
fn ragged_equals_padded_with_a_key_mask() {
    let program = build(|g| {
        let x = g.input("x", "f32[seqs/steps, 2, 3]");
        let (padded, causal) = (x.sequence_pad(7.0), Attention::new().causal());
        causal.apply(x, x, x).named("out");
        causal.key_mask(x.sequence_mask()).apply(padded, padded, padded).sequence_unpad_as(x).named("padded");
    });
    let x = heads(0, &[3, 0, 5, 1], 3);
    let [out, padded] = &run_all(&program, &[("x", &x)], ["out", "padded"])[0];
    assert_eq!(tensor_mismatch(out, padded, 1e-6), None);
}

#[test]
fn a_learned_bias_has_a_gradient() {
    let program = build(|g| {
        let x = g.input("x", "f32[seqs/steps, 2, 2]");
        Attention::new().mask(g.input("bias", "f32[1, 2, 4, 4]")).apply(x, x, x).named("out");
    });
    check_gradients(&program, &[("x", &heads(0, &[3, 0, 2], 2)), ("bias", &random(1, [1, 2, 4, 4]))]);
}

#[test]
fn a_step_attends_to_its_own_source() {
    let program = build(|g| {
        let (source, target) = (g.input("source", "f32[seqs/source, 3]"), g.input("target", "f32[seqs/target, 4]"));
        let out = g.dynamic_rnn(|rnn| {
            let (x, h) = (rnn.step_input(target), rnn.memory([4]));
            let next = MultiHeadAttention::new(2).apply_to(x + h.previous(), rnn.static_input(source)).tanh();
            h.update(next);
            rnn.output(next)
        });
        out.named("out");
    });
    check_gradients(&program, &[("source", &ragged(0, &[2, 3, 0], 3)), ("target", &ragged(1, &[1, 3, 2], 4))]);
}

#[test]
fn misfits_are_refused() {
    let heads = refusal(|g| _ = MultiHeadAttention::new(3).apply(g.input("x", "f32[a/b, 8]")));
    assert_eq!(heads, "multi_head_attention: cannot cut a width of 8 into 3 heads");
    let mask = refusal(|g| {
        let x = g.input("x", "f32[n, 5, 2, 4]");
        Attention::new().mask(g.input("mask", "bool[4, 5]")).apply(x, x, x);
    });
    assert_eq!(mask, "attention: the mask f32[1, 1, 4, 5] does not stretch to [n, 2, 5, 5]");
}

#[test]
fn a_step_can_mask_its_source() {
    let [ragged_mask, padded_mask] = [false, true].map(|is_padded| {
        build(|g| {
            let (source, target) = (g.input("source", "f32[seqs/source, 2]"), g.input("target", "f32[seqs/target, 2]"));
            let mask = if is_padded { source.sum_axis(1).sequence_pad(0.0) } else { source.sum_axis(1) };
            let out = g.dynamic_rnn(|rnn| {
                let (x, h) = (rnn.step_input(target), rnn.memory([2]));
                let layer = MultiHeadAttention::new(1).attention(Attention::new().key_mask(rnn.static_input(mask)));
                h.update(layer.apply_to(x + h.previous(), rnn.static_input(source)).tanh());
                h.last()
            });
            out.named("out");
        })
    });
    let feeds = [("source", &ragged(0, &[4, 2, 0], 2)), ("target", &ragged(1, &[1, 3, 2], 2))];
    assert_eq!(run_all(&ragged_mask, &feeds, ["out"])[0], run_all(&padded_mask, &feeds, ["out"])[0]);
    [&ragged_mask, &padded_mask].into_iter().for_each(|program| check_gradients(program, &feeds));
}
