//! `dynamic_rnn` with each kind of input and result, against the interpreter and finite differences.

use rillgraph::nn::fc;
use rillgraph::{DType, Init, Pool, Tensor};

use crate::support::{assert_close, build, check_gradients, ids, ragged, random, run_all, vector};

const LENGTHS: [&[usize]; 4] = [&[2, 0, 4, 1, 4], &[1], &[0, 0], &[]];

#[test]
fn several_memories_inputs_and_outputs() {
    let program = build(|g| {
        let (x, y) = (g.input("x", "f32[seqs/steps, 3]"), g.input("y", "f32[seqs/steps, 2]"));
        let (h0, s) = (g.input("h0", "f32[seqs, 2]"), g.input("s", "f32[seqs, 3]"));
        let (steps, lasts) = g.dynamic_rnn_reverse(|rnn| {
            let (h, c) = (rnn.memory_from(h0), rnn.memory([3]));
            let next = fc(g.concat(1, [rnn.step_input(x) * rnn.static_input(s), h.previous()]), 2).tanh();
            h.update(next * rnn.step_input(y));
            c.update(c.previous() * 0.5 + fc(next, 3));
            ([rnn.output(next), rnn.output(c.previous())], [h.last(), c.last()])
        });
        (g.concat(1, steps) * g.concat(1, lasts).sequence_expand_as(x)).named("out");
    });
    for lengths in LENGTHS {
        let (x, y) = (ragged(1, lengths, 3), ragged(2, lengths, 2));
        let (h0, s) = (random(3, [lengths.len(), 2]), random(4, [lengths.len(), 3]));
        check_gradients(&program, &[("x", &x), ("y", &y), ("h0", &h0), ("s", &s)]);
    }
}

#[test]
fn memories_that_swap_or_stand_still() {
    let program = build(|g| {
        let (x, h0) = (g.input("x", "f32[seqs/steps, 2]"), g.input("h0", "f32[seqs, 2]"));
        let lasts = g.dynamic_rnn(|rnn| {
            let [a, b, still, latest] = [h0, h0 * 2.0, h0 * 3.0, h0].map(|initial| rnn.memory_from(initial));
            a.update(b.previous());
            b.update(a.previous());
            still.update(still.previous());
            latest.update(rnn.step_input(x));
            [a, b, still, latest].map(|memory| memory.last())
        });
        g.concat(1, lasts).named("out");
    });
    for lengths in LENGTHS {
        check_gradients(&program, &[("x", &ragged(1, lengths, 2)), ("h0", &random(2, [lengths.len(), 2]))]);
    }
}

#[test]
fn attention_over_a_ragged_static_input() {
    let program = build(|g| {
        let (target, source) = (g.input("target", "f32[seqs/target, 2]"), g.input("source", "f32[seqs/source, 3]"));
        let out = g.dynamic_rnn(|rnn| {
            let (h, source) = (rnn.memory([3]), rnn.static_input(source));
            let weights = (fc(source, 3) * h.previous().sequence_expand_as(source)).sum_keepdims(1).sigmoid();
            let context = (weights * source).sequence_pool(Pool::Sqrt);
            let next = (fc(rnn.step_input(target), 3) + context).tanh();
            h.update(next);
            rnn.output(next)
        });
        out.named("out");
    });
    for lengths in LENGTHS {
        let source = ragged(2, &[3, 2, 0, 1, 2][..lengths.len()], 3);
        check_gradients(&program, &[("target", &ragged(1, lengths, 2)), ("source", &source)]);
    }
}

#[test]
fn nested_loops() {
    let program = build(|g| {
        let x = g.input("x", "f32[docs/sentences/words, 2]");
        let words = g.dynamic_rnn(|outer| {
            let (topic, sentence) = (outer.memory([3]), outer.step_input(x));
            let (words, last) = g.dynamic_rnn_reverse(|inner| {
                let h = inner.memory_from(topic.previous());
                let next = fc(g.concat(1, [inner.step_input(sentence), h.previous()]), 3).tanh();
                h.update(next);
                (inner.output(next), h.last())
            });
            topic.update(last);
            outer.output(words)
        });
        words.named("out");
    });
    let x = ragged(1, &[2, 0, 3, 1, 2], 2).with_lengths([1, 0, 4]).unwrap();
    check_gradients(&program, &[("x", &x)]);
}

#[test]
fn an_inner_loop_that_takes_only_lengths_from_the_outer_one() {
    let program = build(|g| {
        let (x, aside) = (g.input("x", "f32[docs/sentences/words]"), g.input("aside", "f32[docs/notes]"));
        let out = g.dynamic_rnn(|outer| {
            let (sentence, aside) = (outer.step_input(x), outer.static_input(aside));
            outer.output(g.dynamic_rnn(|inner| {
                let (_, aside, h) = (inner.step_input(sentence), inner.static_input(aside), inner.memory([]));
                h.update((h.previous() + 1.0).sequence_expand_as(aside).sequence_pool(Pool::Sum));
                h.last()
            }))
        });
        out.named("out");
    });
    let x = vector([0.0; 4]).with_lengths([1, 2, 1]).unwrap().with_lengths([2, 1]).unwrap();
    let aside = vector([0.0; 5]).with_lengths([2, 3]).unwrap();
    assert_close(&run_all(&program, &[("x", &x), ("aside", &aside)], ["out"])[0][0], [2.0, 6.0, 3.0]);
}

#[test]
fn lookups_and_integers_in_a_body() {
    let program = build(|g| {
        let (words, table) = (g.input("words", "i64[seqs/steps]"), g.parameter("table", [4, 3], Init::Xavier));
        let (out, counts) = g.dynamic_rnn(|rnn| {
            let (count, h) = (rnn.memory("i64[]"), rnn.memory([3]));
            let chosen = (h.previous() + table.gather(rnn.step_input(words))).argmax(1);
            let next = h.previous().tanh() + table.gather(chosen) * count.previous().cast(DType::F32).unsqueeze(1);
            count.update(count.previous() + 1.0);
            h.update(next);
            (rnn.output(next), count.last())
        });
        out.named("out");
        counts.named("counts");
    });
    let words = ids([3, 0, 1, 1, 2]).with_lengths([2, 0, 3]).unwrap();
    check_gradients(&program, &[("words", &words)]);
    assert_eq!(run_all(&program, &[("words", &words)], ["counts"])[0], [ids([2, 0, 3])]);
}

#[test]
fn the_static_index_of_an_empty_sequence_is_never_looked_up() {
    let program = build(|g| {
        let (x, speaker) = (g.input("x", "f32[seqs/steps]"), g.input("speaker", "i64[seqs]"));
        let table = g.constant(&vector([5.0]));
        g.dynamic_rnn(|rnn| rnn.output(rnn.step_input(x) + table.gather(rnn.static_input(speaker)))).named("out");
    });
    let x = vector([1.0]).with_lengths([1, 0]).unwrap();
    assert_close(&run_all(&program, &[("x", &x), ("speaker", &ids([0, -1]))], ["out"])[0][0], [6.0]);
}

#[test]
fn half_precision_gradients_keep_growing_over_many_steps() {
    for dtype in [DType::F16, DType::BF16] {
        let mut program = build(|g| {
            let (x, s) = (g.input("x", format!("{dtype}[seqs/steps, 1]")), g.input("s", format!("{dtype}[seqs, 1]")));
            g.dynamic_rnn(|rnn| rnn.output(fc(rnn.step_input(x), 1) + rnn.static_input(s))).sum().named("loss");
        });
        rillgraph::append_backward(&mut program, rillgraph::Backward::new("loss").also("s")).unwrap();
        let [x, s] = [4096, 1].map(|rows| Tensor::new([rows, 1], vec![1u8; rows]).unwrap().cast(dtype).unwrap());
        let feeds = [("x", &x.with_lengths([4096]).unwrap()), ("s", &s)];
        for gradients in run_all(&program, &feeds, ["fc_0.w@GRAD", "fc_0.b@GRAD", "s@GRAD"]) {
            gradients.iter().for_each(|gradient| assert_close(gradient, [4096.0]));
        }
    }
}

#[test]
fn a_memory_that_is_a_matrix() {
    let program = build(|g| {
        let x = g.input("x", "f32[seqs/steps, 3]");
        let out = g.dynamic_rnn(|rnn| {
            let (memory, x) = (rnn.memory([3, 3]), rnn.step_input(x));
            let next = memory.previous() * 0.9 + x.unsqueeze(2).matmul(fc(x, 3).unsqueeze(1));
            memory.update(next);
            rnn.output(next.matmul(g.parameter("query", [3], Init::Xavier)))
        });
        out.named("out");
    });
    LENGTHS.into_iter().for_each(|lengths| check_gradients(&program, &[("x", &ragged(1, lengths, 3))]));
}

#[test]
fn the_gradient_of_a_loop_has_a_gradient() {
    let mut program = build(|g| {
        let x = g.input("x", "f32[seqs/steps, 2]");
        let last = g.dynamic_rnn(|rnn| {
            let h = rnn.memory([2]);
            h.update((fc(h.previous(), 2) * rnn.step_input(x)).tanh());
            h.last()
        });
        last.sum().named("first");
    });
    rillgraph::append_backward(&mut program, "first").unwrap();
    program.guard(|g| _ = (g.var("fc_0.w@GRAD") * g.var("fc_0.b@GRAD")).named("out")).unwrap();
    check_gradients(&program, &[("x", &ragged(1, LENGTHS[0], 2))]);
}

#[test]
fn a_very_long_sequence_beside_many_short_ones() {
    let program = build(|g| {
        let x = g.input("x", "f32[seqs/steps]");
        let totals = g.dynamic_rnn(|rnn| {
            let sum = rnn.memory([]);
            sum.update(sum.previous() + rnn.step_input(x));
            sum.last()
        });
        totals.named("totals");
    });
    let lengths: Vec<usize> = (0..300).map(|sequence| if sequence == 17 { 5000 } else { sequence % 3 }).collect();
    let x: Tensor = vector(vec![1.0; lengths.iter().sum()]).with_lengths(&lengths).unwrap();
    for [totals] in run_all(&program, &[("x", &x)], ["totals"]) {
        assert_close(&totals, lengths.iter().map(|&length| length as f64).collect::<Vec<_>>());
    }
}
