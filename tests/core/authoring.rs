//! Ops on `Var` and layers that are built from other ops, against results that are worked out directly.

use rillgraph::nn::ContrastiveLoss;

use crate::support::{build, check_gradients, differentiated, expect, floats, random, refusal};

#[test]
fn l2_normalization_is_finite_at_zero() {
    let program = build(|g| _ = g.input("x", "f32[n, 2]").l2_normalize(-1, 0.5).named("out").sum().named("loss"));
    let program = differentiated(program, rillgraph::Backward::new("loss").also("x"));
    let x = floats([3, 2], [3.0, -4.0, 0.0, 0.0, 0.1, 0.0]);
    let gradient = [0.224, 0.168, 2.0, 2.0, 2.0, 2.0];
    expect(&program, &[("x", &x)], [("out", &[0.6, -0.8, 0.0, 0.0, 0.2, 0.0]), ("x@GRAD", &gradient)]);
    assert!(refusal(|g| _ = g.input("x", [2]).l2_normalize(0, 0.0)).contains("epsilon must be finite and above 0"));
}

#[test]
fn the_contrastive_loss_has_the_values_of_pytorch() {
    let program = build(|g| {
        let (a, b) = (g.input("a", "f32[n, 2]"), g.input("b", "f32[m, 2]"));
        ContrastiveLoss::new(0.5).apply(a, b).named("one_way");
        ContrastiveLoss::new(g.parameter("t", [1], rillgraph::Init::Constant(0.5)))
            .symmetric()
            .apply(a, b)
            .named("out");
    });
    let (a, b) = (floats([3, 2], [1.0, 2.0, -3.0, 1.0, 0.5, 0.0]), floats([3, 2], [2.0, 1.0, 0.0, 1.0, 1.0, 1.0]));
    expect(&program, &[("a", &a), ("b", &b)], [("one_way", &[0.852632]), ("out", &[0.987065])]);
    check_gradients(&program, &[("a", &a), ("b", &b)]);
    for pairs in [0, 1] {
        expect(&program, &[("a", &random(1, [pairs, 2])), ("b", &random(2, [pairs, 2]))], [("out", &[0.0])]);
    }
    let refused = |temperature: f64, shape: [usize; 2]| {
        refusal(|g| _ = ContrastiveLoss::new(temperature).apply(g.input("a", [3, 2]), g.input("b", shape)))
    };
    assert_eq!(refused(0.0, [3, 2]), "contrastive_loss: the temperature must be above 0, not 0");
    assert_eq!(refused(1.0, [4, 2]), "contrastive_loss: the shapes differ");
}
