//! What the import of ONNX ops does besides computing them. `checks/onnx_operators.py` compares their results.

use rillgraph::formats::onnx::Import;
use rillgraph::{DType, ErrorKind, Executor, Tensor};

use crate::onnx::run;
use crate::onnx_bytes::*;
use crate::support::{assert_close, floats, ids, random, vector};

/// An initializer of 4-bit integers, two in each byte. `dtype` is 21 for unsigned ones and 22 for signed ones.
fn nibbles(name: &str, dtype: i64, count: i64, bytes: &[u8]) -> Bytes {
    field(5, [number(1, count), number(2, dtype), field(8, name), field(9, bytes)].concat())
}

fn refusal(parts: &[Bytes]) -> rillgraph::Error {
    Import::new().from_bytes(&model(parts)).unwrap_err()
}

#[test]
fn the_domain_is_part_of_the_name_of_an_op() {
    let error = refusal(&[
        input("x", 1, "2"),
        node("a = BiasGelu x x", &[]),
        node("b = com.microsoft.Relu a", &[]),
        node("c = acme.Gelu b", &[]),
        node("y = com.microsoft.Gelu c", &[int("approximate", 1)]),
    ]);
    let parts = ["op BiasGelu", "op Relu of com.microsoft", "op Gelu of acme", "`approximate` of com.microsoft.Gelu"];
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
}

#[test]
fn a_function_of_the_model_replaces_an_op_of_onnx_runtime() {
    let body = field(7, node_body("b = Neg a", &[]));
    let function = [field(1, "Gelu"), field(10, "com.microsoft"), names(4, "a"), names(5, "b"), body].concat();
    let graph = model(&[input("x", 1, "n"), node("y = com.microsoft.Gelu x", &[])]);
    assert_close(&run(&import(&[graph, field(25, function)].concat()), &[("x", &vector([2.]))]).unwrap(), [-2.]);
}

#[test]
fn the_weights_of_fused_layers_are_trained() {
    let matrices = [("words", [9, 4]), ("places", [5, 4]), ("qkv", [4, 12]), ("router", [4, 2])];
    let vectors = [("gain", 4), ("shift", 4), ("qkv_bias", 12), ("bias", 4), ("skip_gain", 4)];
    let model = import(&model(&[
        input("ids", 6, "b t"),
        matrices.iter().zip(0..).flat_map(|(&(name, shape), seed)| stored(name, random(seed, shape))).collect(),
        vectors.iter().flat_map(|&(name, len)| stored(name, floats([len], vec![0.; len]))).collect(),
        stored("up", random(4, [2, 3, 4])),
        stored("down", random(5, [2, 4, 3])),
        stored("cos", random(6, [5, 1])),
        stored("sin", random(7, [5, 1])),
        stored("first", ids([0])),
        node("e lengths = com.microsoft.EmbedLayerNormalization ids _ words places _ gain shift ids", &[]),
        node("r = com.microsoft.RotaryEmbedding e first cos sin", &[]),
        node("a = com.microsoft.Attention r qkv qkv_bias lengths", &[int("num_heads", 2)]),
        node("h = com.microsoft.BiasGelu a bias", &[]),
        node("s = com.microsoft.SkipSimplifiedLayerNormalization h e skip_gain", &[]),
        node("rows = Flatten s", &[int("axis", 2)]),
        node("logits = com.microsoft.FusedMatMul rows router", &[]),
        node("y = com.microsoft.MoE rows logits up _ down", &[]),
    ]));
    let expected = ["words", "places", "qkv", "router", "gain", "shift", "qkv_bias", "bias", "skip_gain", "up", "down"];
    assert_eq!(Vec::from_iter(model.program.trainable()), expected);
}

#[test]
fn one_plan_reads_a_prompt_and_decodes() {
    let model = import(&model(&[
        input("x", 1, "1 new 8"),
        input("past_k", 1, "1 1 past 2"),
        input("past_v", 1, "1 1 past 2"),
        input("last", 6, "1"),
        input("total", 6, ""),
        node(
            "y k v = com.microsoft.GroupQueryAttention x _ _ past_k past_v last total",
            &[int("num_heads", 2), int("kv_num_heads", 1)],
        ),
    ]));
    let all = random(0, [1, 3, 8]);
    let mut executor = Executor::new();
    let mut call = |steps: std::ops::Range<usize>, [k, v]: [&Tensor; 2]| {
        let x = floats([1, steps.len(), 8], &all.as_slice::<f32>().unwrap()[8 * steps.start..8 * steps.end]);
        let (last, total) = (ids([steps.end as i64 - 1]).cast(DType::I32).unwrap(), Tensor::scalar(steps.end as i32));
        let feeds = [("x", &x), ("past_k", k), ("past_v", v), ("last", &last), ("total", &total)];
        executor.run(&model.program, feeds, ["y", "k", "v"]).unwrap()
    };
    let empty = floats([1, 1, 0, 2], []);
    let [whole, ..] = call(0..3, [&empty; 2]);
    let [_, k, v] = call(0..2, [&empty; 2]);
    let [third, ..] = call(2..3, [&k, &v]);
    assert_close(&third, Vec::from_iter(whole.as_slice::<f32>().unwrap()[8..].iter().map(|&x| f64::from(x))));
    assert_eq!(executor.plans_compiled(), 1);
}

#[test]
fn narrow_integers_can_only_be_converted() {
    let with = |dtype, text: &str| [nibbles("q", dtype, 3, &[0x9f, 0x07]), stored("s", vector([2.])), node(text, &[])];
    for (dtype, expected) in [(21, [30., 18., 14.]), (22, [-2., -14., 14.])] {
        assert_close(&run(&import(&model(&with(dtype, "y = DequantizeLinear q s"))), &[]).unwrap(), expected);
    }
    assert!(refusal(&with(22, "y = Identity q")).to_string().contains("the dtype int4 in Identity"));
    assert_eq!(refusal(&[nibbles("q", 22, 5, &[0]), node("y = Cast q", &[int("to", 1)])]).kind(), ErrorKind::Format);
}

#[test]
fn sparse_initializers_become_dense() {
    let message = |name: &str, tensor: Tensor| [head(name, &tensor), field(9, tensor.as_bytes())].concat();
    for indices in [ids([1, 5]), Tensor::new([2, 2], [0i64, 1, 1, 2]).unwrap()] {
        let parts =
            [field(1, message("w", vector([7., 8.]))), field(2, message("", indices)), number(3, 2), number(3, 3)];
        let model = import(&model(&[field(15, parts.concat()), node("y = Neg w", &[])]));
        assert_close(&run(&model, &[]).unwrap(), [0., -7., 0., 0., 0., -8.]);
    }
}

#[test]
fn optionals_are_resolved_at_import() {
    let choose = |optional: &str| {
        let present = branch("then_branch", "a", &[node("a = OptionalGetElement o", &[])]);
        let absent = branch("else_branch", "b", &[node("b = Neg x", &[])]);
        let nodes =
            [node(optional, &[]), node("has = OptionalHasElement o", &[]), node("y = If has", &[present, absent])];
        run(&import(&model(&[input("x", 1, "n"), nodes.concat()])), &[("x", &vector([2.]))]).unwrap()
    };
    assert_close(&choose("o = Optional x"), [2.]);
    assert_close(&choose("o = Optional "), [-2.]);
    assert!(
        refusal(&[node("o = Optional ", &[]), node("y = OptionalGetElement o", &[])]).to_string().contains("empty")
    );
}
