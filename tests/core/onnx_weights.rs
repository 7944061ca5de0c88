//! Which tensors of an ONNX model are trained, and what its inputs are. No name here says what a tensor is.

use rillgraph::formats::Model;
use rillgraph::{Executor, Tensor};

use crate::onnx::run;
use crate::onnx_bytes::*;
use crate::support::{assert_close, floats, ids, random, vector};

fn constant(name: &str, tensor: Tensor) -> Bytes {
    field(1, constant_body(name, tensor))
}

fn constant_body(name: &str, tensor: Tensor) -> Bytes {
    let value = field(5, [head("", &tensor), field(9, tensor.as_bytes())].concat());
    node_body(&format!("{name} = Constant "), &[field(5, [field(1, "value"), value, number(20, 4)].concat())])
}

/// Nodes without attributes, between semicolons.
fn nodes(text: &str) -> Bytes {
    text.split("; ").flat_map(|text| node(text, &[])).collect()
}

/// A model in which `h` is `x·w`, of shape `[n, 2]`.
fn after_layer(parts: &[Bytes]) -> Model {
    import(&model(&[input("x", 1, "n 2"), stored("w", random(0, [2, 2])), nodes("h = MatMul x w"), parts.concat()]))
}

#[track_caller]
fn assert_trains(model: &Model, names: &[&str]) {
    assert_eq!(Vec::from_iter(model.program.trainable()), names);
}

#[track_caller]
fn assert_reason(model: &Model, name: &str, reason: &str) {
    let untrained = model.program.untrained();
    assert!(untrained.iter().any(|it| it.0 == name && it.2.contains(reason)), "{untrained:?}");
}

fn eye() -> Tensor {
    floats([2, 2], [1., 0., 0., 1.])
}

#[test]
fn names_do_not_matter() {
    let model = after_layer(&[
        stored("z_mean", random(1, [2, 2])),
        stored("z.std", random(2, [2])),
        stored("odd.weight", vector([0.5])),
        nodes("a = MatMul h z_mean; b = Add a z.std; y = Mul b odd.weight"),
    ]);
    assert_trains(&model, &["w", "z_mean", "z.std"]);
}

#[test]
fn one_element_is_a_weight_only_as_part_of_a_layer() {
    for bias in [vector([0.3]), Tensor::scalar(0.3f32), floats([1, 1], [0.])] {
        let model = after_layer(&[
            stored("v", random(1, [2, 1])),
            stored("b", bias),
            stored("slope", vector([0.25])),
            stored("shift", vector([1.])),
            nodes("r = PRelu h slope; p = MatMul r v; c = Identity b; q = Add c p; y = Add q shift"),
        ]);
        assert_trains(&model, &["w", "v", "b", "slope"]);
    }
    let guarded = after_layer(&[stored("e", vector([1e-6])), nodes("a = Add h e; y = Sqrt a")]);
    assert_trains(&guarded, &["w"]);
    let line = [input("x", 1, "n 1"), stored("a", vector([2.])), stored("b", vector([1.]))].concat();
    assert_trains(&import(&model(&[line, nodes("p = Mul x a; y = Add p b")])), &["a", "b"]);
}

#[test]
fn one_element_with_axes_is_a_weight_if_the_model_has_no_other() {
    let tensors = [stored("t", vector([2.])), stored("e", vector([1e-6])), stored("half", Tensor::scalar(0.5f32))];
    let text = "a = Add x e; r = Sqrt a; s = Div r t; y = Mul s half";
    assert_trains(&import(&model(&[input("x", 1, "n 2"), tensors.concat(), nodes(text)])), &["t"]);
}

#[test]
fn zeros_and_ones_are_a_weight_or_a_mask_by_their_use() {
    let with = |text| after_layer(&[stored("m", eye()), stored("big", Tensor::scalar(-1e4f32)), nodes(text)]);
    assert_trains(&with("y = MatMul h m"), &["w", "m"]);
    assert_trains(&with("t = Transpose m; c = CastLike t h; i = Identity c; y = Gemm h i"), &["w", "m"]);
    for text in ["y = Mul h m", "a = Mul m big; y = Add h a", "pruned = Mul w m; y = MatMul h pruned"] {
        assert_trains(&with(text), &["w"]);
        assert_reason(&with(text), "m", "masks");
    }
}

#[test]
fn constants_that_normalise_the_input_are_left_alone() {
    let with = |text: &str| {
        let tensors =
            [stored("a", vector([0.4, 0.5])), stored("b", vector([0.2, 0.3])), stored("w", random(0, [2, 2]))];
        import(&model(&[input("x", 1, "n 2"), tensors.concat(), nodes(text)]))
    };
    assert_trains(&with("c = Sub x a; d = Div c b; y = MatMul d w"), &["w"]);
    assert_reason(&with("c = Mul x a; d = Add c b; y = MatMul d w"), "b", "normalise an input");
    assert_trains(&with("h = MatMul x w; c = Mul h a; y = Add c b"), &["a", "b", "w"]);
    assert_trains(&with("c = Mul x a; y = Add c b"), &["a", "b", "w"]);
}

#[test]
fn running_statistics_are_found_however_a_batch_norm_is_written() {
    let tensors = ["g", "b", "m", "v"].map(|name| stored(name, vector([1.5, 2.]))).concat();
    for text in [
        "i = Identity v; y = BatchNormalization h g b m i",
        "c = Sub h m; a = Add v e; s = Sqrt a; d = Div c s; p = Mul d g; y = Add p b",
        "a = Add v e; s = Sqrt a; k = Div g s; p = Mul h k; q = Mul m k; o = Sub b q; y = Add p o",
    ] {
        let model = after_layer(&[tensors.clone(), stored("e", Tensor::scalar(1e-5f32)), nodes(text)]);
        assert_trains(&model, &["w", "g", "b"]);
        assert_reason(&model, "m", "running statistics");
    }
}

#[test]
fn a_gain_that_is_stored_once_with_a_variance_is_trained_without_it() {
    let tensors = [stored("g", vector([1., 1.])), stored("b", vector([0., 0.]))].concat();
    let model =
        import(&model(&[input("x", 1, "n 2"), tensors, nodes("v = Identity g; y = BatchNormalization x g b b v")]));
    assert_trains(&model, &["g", "b"]);
    let feeds = [("x", &floats([1, 2], [1., 2.])), ("g", &vector([4., 4.])), ("b", &vector([1., 1.]))];
    let deviation = (1f64 + 1e-5).sqrt();
    assert_close(&run(&model, &feeds).unwrap(), [4. / deviation + 1., 8. / deviation + 1.]);
}

#[test]
fn quantisation_scales_are_no_weights() {
    for text in [
        "q = QuantizeLinear v s; d = DequantizeLinear q t; y = MatMul h d",
        "a = Div v s; q = Round a; d = Mul q t; y = MatMul h d",
    ] {
        let scales = ["s", "t"].map(|name| stored(name, vector([0.1, 0.2]))).concat();
        let model = after_layer(&[stored("v", random(1, [2, 2])), scales, nodes(text)]);
        assert_trains(&model, &["w", "v"]);
        assert_reason(&model, "t", "quantisation scales");
    }
}

#[test]
fn scales_and_zero_points_for_each_channel_are_found_however_they_are_applied() {
    for text in [
        "xq xs xz = DynamicQuantizeLinear h; i = MatMulInteger xq bytes xz; f = CastLike i h; k = Mul xs s; p = Mul f k",
        "c = CastLike bytes h; d = Sub c z; v = Mul d s; p = MatMul h v",
        "c = CastLike bytes h; m = MatMul h c; p = Mul m s",
        "a = Div h s; o = Add a z; q = Round o; d = Sub q z; p = Mul d s",
    ] {
        let bytes = stored("bytes", Tensor::new([2, 2], [1u8, 2, 3, 4]).unwrap());
        let names = ["s", "b"].into_iter().chain(text.contains(" z").then_some("z"));
        let vectors = names.flat_map(|name| stored(name, vector([0.1, 0.2]))).collect();
        assert_trains(&after_layer(&[bytes, vectors, nodes(text), nodes("y = Add p b")]), &["w", "b"]);
    }
    let pruning = stored("keep", Tensor::new([2, 2], [1u8, 0, 0, 1]).unwrap());
    let text = "k = CastLike keep v; m = Mul v k; y = MatMul h m";
    assert_trains(&after_layer(&[pruning, stored("v", random(1, [2, 2])), nodes(text)]), &["w", "v"]);
}

#[test]
fn unusual_biases_are_weights_and_a_mild_mask_is_none() {
    assert_trains(&after_layer(&[stored("b", vector([-2e4, -3e4])), nodes("y = Add h b")]), &["w", "b"]);
    assert_trains(&after_layer(&[stored("m", vector([0., -100.])), nodes("y = Add h m")]), &["w"]);
    let tensors = [stored("v", random(1, [2, 1])), stored("b", vector([0.3]))].concat();
    let text = "p = MatMul h v; q = Mul p p; s = Add p q; y = Add s b";
    assert_trains(&after_layer(&[tensors, nodes(text)]), &["w", "v", "b"]);
}

#[test]
fn bounds_and_sinusoids_are_no_weights() {
    let waves = Vec::from_iter((0..4).flat_map(|row| [(row as f32).sin(), (row as f32).cos()]));
    let model = after_layer(&[
        stored("table", floats([4, 2], waves)),
        stored("learned", random(1, [4, 2])),
        stored("limit", vector([0.1, 0.7])),
        nodes("a = Add h table; b = Add a learned; low = Less b limit; y = Where low limit b"),
    ]);
    assert_trains(&model, &["w", "learned"]);
}

#[test]
fn zeros_before_a_softmax_are_a_mask_unless_each_head_has_its_own() {
    let with = |heads: usize| {
        let zeros = stored("z", floats([1, heads, 2, 2], vec![0.; 4 * heads]));
        after_layer(&[zeros, nodes("s = Mul h h; a = Add s z; y = Softmax a")])
    };
    assert_trains(&with(1), &["w"]);
    assert_trains(&with(3), &["w", "z"]);
}

#[test]
fn the_placeholders_of_a_group_norm_and_a_state_of_zeros_are_no_weights() {
    let tensors =
        [stored("ones", vector([1., 1.])), stored("zeros", vector([0., 0.])), stored("shape", ids([0, 2, -1]))];
    let text = "r = Reshape x shape; y = InstanceNormalization r ones zeros";
    assert_trains(&import(&model(&[input("x", 1, "n 4 3"), tensors.concat(), nodes(text)])), &[]);

    let with = |start: Tensor| {
        let tensors = [stored("w", random(0, [1, 2, 2])), stored("r", random(1, [1, 2, 2])), stored("h", start)];
        import(&model(&[input("x", 1, "steps 1 2"), tensors.concat(), nodes("y = RNN x w r _ _ h")]))
    };
    assert_trains(&with(floats([1, 1, 2], [0., 0.])), &["w", "r"]);
    assert_trains(&with(random(2, [1, 1, 2])), &["w", "r", "h"]);
}

#[test]
fn constant_nodes_are_weights_unless_an_initializer_is_one() {
    let layer = [
        constant("k", floats([2, 2], [1., 2., 3., 4.])),
        constant("b", vector([1., 2.])),
        constant("half", Tensor::scalar(0.5f32)),
        nodes("p = MatMul h k; q = Add p b; y = Mul q half"),
    ];
    let with = |first: Bytes| import(&model(&[input("x", 1, "n 2"), first, layer.concat()]));
    let bare = with(nodes("h = Identity x"));
    assert_trains(&bare, &["k", "b"]);
    assert_reason(&bare, "half", "scalars");
    assert_eq!(bare.scope.iter().len(), 2);
    assert_close(&run(&bare, &[("x", &floats([1, 2], [1., 1.]))]).unwrap(), [2.5, 4.]);
    assert_trains(&with([stored("m", vector([0.1, 0.2])), nodes("h = Sub x m")].concat()), &["k", "b"]);
    assert_trains(&after_layer(&layer), &["w"]);
    assert_reason(&after_layer(&layer), "k", "Constant nodes");
}

#[test]
fn uses_are_followed_into_branches_and_functions() {
    let yes = branch("then_branch", "a", &[stored("b", vector([1., 2.])), nodes("p = MatMul h m; a = Add p b")]);
    let no = branch("else_branch", "c", &[stored("b", vector([3., 4.])), nodes("q = Mul h mask; c = Add q b")]);
    let parts = [input("flag", 9, ""), stored("m", eye()), stored("mask", vector([0., 1.]))].concat();
    assert_trains(&after_layer(&[parts, node("y = If flag", &[yes, no])]), &["w", "m", "b", "b_2"]);

    let body = [field(7, constant_body("k", eye())), field(7, node_body("out = MatMul in k", &[]))].concat();
    let function = [field(1, "Layer"), field(10, "local"), names(4, "in"), names(5, "out"), body].concat();
    let calls = model(&[input("x", 1, "n 2"), nodes("h = local.Layer x; y = local.Layer h")]);
    assert_trains(&import(&[calls, field(25, function)].concat()), &["k"]);
}

#[test]
fn dropout_in_training_mode_is_noticed() {
    let with = |rate: f32, mode: Bytes| {
        let model = after_layer(&[stored("rate", Tensor::scalar(rate)), mode, nodes("y = Dropout h rate mode")]);
        model.program.always_drops_out("y").unwrap()
    };
    let flag = |truth| [stored("number", Tensor::scalar::<i64>(truth)), node("mode = Cast number", &[int("to", 9)])];
    assert!(with(0.5, flag(1).concat()));
    assert!(!with(0.5, flag(0).concat()));
    assert!(!with(0.5, input("mode", 9, "")));
    assert!(!with(0.0, flag(1).concat()));
}

#[test]
fn an_integer_input_with_a_default_can_be_fed() {
    let added = import(&model(&[input("x", 7, "1"), input("k", 7, "1"), stored("k", ids([2])), nodes("y = Add x k")]));
    assert_eq!(run(&added, &[("x", &ids([1]))]).unwrap(), ids([3]));
    assert_eq!(run(&added, &[("x", &ids([1])), ("k", &ids([5]))]).unwrap(), ids([6]));

    // A default that sets a shape is a constant.
    let parts = [input("x", 1, "4"), input("k", 7, "2"), stored("k", ids([2, -1])), nodes("y = Reshape x k")];
    assert_eq!(import(&model(&parts)).program.type_of("y").unwrap().to_string(), "f32[2, 2]");
}

#[test]
fn sizes_of_different_names_stay_different() {
    let inputs =
        [input("a", 1, "h/2 batch"), input("b", 1, "h-2 ?"), input("c", 1, "h_2 b_1"), input("d", 1, "h/2 n+1")];
    let model = import(&model(&[inputs.concat(), nodes("y = Identity a")]));
    let types = Vec::from_iter(model.program.inputs().map(|(_, ty)| ty.to_string()));
    assert_eq!(types, ["f32[h_2_2, batch]", "f32[h_2_3, b_1_2]", "f32[h_2, b_1]", "f32[h_2_2, nplus1]"]);
    let feeds = [("a", &random(0, [2, 1])), ("b", &random(1, [3, 1])), ("c", &random(2, [4, 5]))];
    assert_eq!(Executor::new().run(&model.program, feeds, ["y"]).unwrap()[0].shape(), [2, 1]);
}
