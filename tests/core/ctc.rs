//! Connectionist temporal classification.

use rillgraph::nn::Ctc;
use rillgraph::{Backward, DType, Executor, Program, Tensor};

use crate::parallel::replicas;
use crate::support::{
    build, check_gradients, differentiated, failure, floats, ids, mismatch, numbers, ragged, refusal, run_all,
    tensor_mismatch,
};

fn labels(sequences: &[&[i64]]) -> Tensor {
    ids(sequences.concat()).with_lengths(Vec::from_iter(sequences.iter().map(|it| it.len()))).unwrap()
}

/// Has the losses `out`, their mean `loss`, and its gradient.
fn program(ctc: Ctc, dtype: DType, classes: usize) -> Program {
    let forward = build(|g| {
        let logits = g.input("logits", format!("{dtype}[seqs/steps, {classes}]"));
        let labels = g.input("labels", "i64[seqs/letters]");
        ctc.each(logits, labels).named("out");
        ctc.apply(logits, labels).named("loss");
    });
    differentiated(forward, Backward::new("loss").also("logits"))
}

/// The negative log of the total probability of all alignments that spell `labels`, found by trying each.
fn by_enumeration(logits: &[f64], classes: usize, blank: usize, labels: &[i64]) -> f64 {
    let steps = Vec::from_iter(logits.chunks(classes));
    let probability = |number: usize| {
        let mut path = Vec::from_iter((0..steps.len()).map(|step| number / classes.pow(step as u32) % classes));
        let chance = |(row, &class): (&&[f64], &usize)| row[class].exp() / row.iter().map(|x| x.exp()).sum::<f64>();
        let product: f64 = steps.iter().zip(&path).map(chance).product();
        path.dedup();
        path.retain(|&class| class != blank);
        if path.iter().map(|&class| class as i64).eq(labels.iter().copied()) { product } else { 0.0 }
    };
    -(0..classes.pow(steps.len() as u32)).map(probability).sum::<f64>().ln()
}

const LENGTHS: [usize; 9] = [5, 3, 2, 0, 0, 4, 1, 1, 6];
/// Among them are repeats, empty ones, and three that need more steps than they have.
const LABELS: [&[i64]; 9] = [&[0, 2], &[2, 2], &[2, 2], &[], &[0], &[], &[2], &[0, 2], &[2, 0, 0, 2]];

#[test]
fn the_loss_sums_over_all_alignments() {
    for dtype in [DType::F32, DType::F64, DType::BF16] {
        let logits = ragged(1, &LENGTHS, 3).cast(dtype).unwrap();
        let feeds = [("logits", &logits), ("labels", &labels(&LABELS))];
        let each =
            logits.sequences().into_iter().zip(LABELS).map(|(x, labels)| by_enumeration(&numbers(&x), 3, 1, labels));
        let expected = Vec::from_iter(each);
        assert_eq!(expected.iter().filter(|loss| loss.is_infinite()).count(), 3);
        for [out, gradient] in run_all(&program(Ctc::new().blank(1), dtype, 3), &feeds, ["out", "logits@GRAD"]) {
            assert_eq!(mismatch(&numbers(&out), &expected, if dtype == DType::BF16 { 0.03 } else { 1e-5 }), None);
            assert!(numbers(&gradient.sequences()[2]).iter().all(|&x| x == 0.0));
        }
    }
}

#[test]
fn gradients_are_right_on_replicas_too() {
    let ctc = Ctc::new().blank(1).zero_infinity();
    let forward = build(|g| {
        _ = ctc.each(g.input("logits", "f32[seqs/steps, 3]"), g.input("labels", "i32[n/letters]")).named("out")
    });
    for count in [0, 1, 9] {
        let labels = labels(&LABELS[..count]).cast(DType::I32).unwrap();
        check_gradients(&forward, &[("logits", &ragged(1, &LENGTHS[..count], 3)), ("labels", &labels)]);
    }
    let program = program(ctc, DType::F32, 3);
    let feeds = [("logits", &ragged(1, &LENGTHS, 3)), ("labels", &labels(&LABELS))];
    let sharded = replicas(3).run(&program, feeds, ["loss", "logits@GRAD"]).unwrap();
    for (actual, expected) in sharded.iter().zip(&run_all(&program, &feeds, ["loss", "logits@GRAD"])[0]) {
        assert_eq!(tensor_mismatch(actual, expected, 1e-6), None);
    }
}

#[test]
fn long_sequences_and_extreme_logits_do_not_underflow() {
    let mut rng = fastrand::Rng::with_seed(0);
    let logits = Vec::from_iter((0..1200).map(|at| if at % 97 == 0 { f64::NEG_INFINITY } else { rng.f64() * 900.0 }));
    let logits = Tensor::new([300, 4], logits).unwrap().with_lengths([300]).unwrap();
    let labels = labels(&[&Vec::from_iter((0..40).map(|_| rng.i64(1..4)))]);
    let (program, feeds) = (program(Ctc::new(), DType::F64, 4), [("logits", &logits), ("labels", &labels)]);
    let expected = rillgraph::Interpreter::new().run(&program, feeds, ["out", "logits@GRAD"]).unwrap();
    assert!((1e4..f64::INFINITY).contains(&numbers(&expected[0])[0]));
    for (actual, expected) in
        Executor::new().run(&program, feeds, ["out", "logits@GRAD"]).unwrap().iter().zip(&expected)
    {
        assert_eq!(tensor_mismatch(actual, expected, 1e-10), None);
    }
}

#[test]
fn a_nan_is_not_lost() {
    let logits = floats([2, 2], [0.0, f32::NAN, 0.0, 0.0]).with_lengths([2]).unwrap();
    let feeds = [("logits", &logits), ("labels", &labels(&[&[1]]))];
    assert!(numbers(&run_all(&program(Ctc::new().zero_infinity(), DType::F32, 2), &feeds, ["loss"])[0][0])[0].is_nan());
}

#[test]
fn bad_labels_and_types_are_refused() {
    let (program, logits) = (program(Ctc::new(), DType::F32, 3), ragged(1, &[2], 3));
    let fails = |label| failure(&program, &[("logits", &logits), ("labels", &labels(&[&[label]]))], "out");
    assert_eq!([0, 3].map(fails), ["ctc: a label is 0, which is the blank", "ctc: index 3 is outside 0..3"]);
    let refuses =
        |ctc: Ctc, logits: &str, labels: &str| refusal(|g| _ = ctc.apply(g.input("a", logits), g.input("b", labels)));
    assert!(
        refuses(Ctc::new().blank(3), "f32[n/a, 3]", "i64[n/b]").contains("the blank 3 is not one of the 3 classes")
    );
    assert!(refuses(Ctc::new(), "f32[n/a, c]", "i64[n/b]").contains("needs a fixed number of classes, not c"));
    assert!(refuses(Ctc::new(), "f32[n, 5, 3]", "i64[n/b]").contains("not grouped into sequences"));
    assert!(refuses(Ctc::new(), "f32[n/a, 3]", "f32[n/b]").contains("expected integers"));
}
