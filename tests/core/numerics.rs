//! Edge cases of imported and exported ops: ties, tails, saturation and gradients where a formula gives NaN.
//!
//! The expected values are those of ONNX Runtime and PyTorch. `checks/numerics.py` covers PyTorch's operators.

use rillgraph::formats::{Model, onnx};
use rillgraph::{Backward, DType, Scope, Tensor, Var};

use crate::onnx::run;
use crate::onnx_bytes::*;
use crate::support::{build, differentiated, expect, floats, ids, mismatch, numbers, run_all, vector};

fn text(name: &str, value: &str) -> Bytes {
    field(5, [field(1, name), field(4, value), number(20, 3)].concat())
}

/// Resizes the numbers `0..len` by a scale, which is a float, or to a size, which is an integer.
fn resized(len: usize, target: Tensor, mode: &str, coordinates: &str) -> Vec<f64> {
    let inputs = if target.dtype().is_float() { "y = Resize x _ target" } else { "y = Resize x _ _ target" };
    let attributes = [text("mode", mode), text("coordinate_transformation_mode", coordinates)];
    let x = vector(Vec::from_iter((0..len).map(|index| index as f32)));
    let [fixed, symbolic] = [len.to_string(), "n".to_owned()].map(|size| {
        let parts = [input("x", 1, &size), stored("target", target.clone()), node(inputs, &attributes)];
        numbers(&run(&import(&model(&parts)), &[("x", &x)]).unwrap())
    });
    assert_eq!(fixed, symbolic);
    fixed
}

#[test]
fn a_scale_gives_the_size_that_it_does_in_f32() {
    for (old, new) in [(48, 56), (60, 100), (10, 7), (9, 3)] {
        assert_eq!(resized(old, vector([new as f32 / old as f32]), "linear", "half_pixel").len(), new);
    }
    assert_eq!(resized(9, vector([1. / 3.]), "linear", "align_corners"), [0., 4., 8.]);
    assert_eq!(resized(3, vector([0.5]), "linear", "pytorch_half_pixel"), [0.]);
}

#[test]
fn a_tie_between_nearest_elements_survives_rounding() {
    // From 48 to 56, each seventh element lies half way between two, and takes the first.
    let nearest = resized(48, ids([56]), "nearest", "half_pixel");
    assert_eq!([3, 10, 17].map(|index| nearest[index]), [2., 8., 14.]);
}

#[test]
fn batch_norm_takes_a_vector_as_one_channel() {
    let weights = [("gain", 2.), ("bias", 1.), ("mean", 0.5), ("var", 4.)].map(|(name, it)| stored(name, vector([it])));
    let model = import(&model(&[
        input("x", 1, "n"),
        weights.concat(),
        node("y = BatchNormalization x gain bias mean var", &[]),
    ]));
    let y = run(&model, &[("x", &vector([1., 2., 3.]))]).unwrap();
    assert_eq!(mismatch(&numbers(&y), &[1.5, 2.5, 3.5], 1e-5), None);
}

#[test]
fn a_masked_row_that_is_zeroed_has_no_gradient() {
    let gradient = |zeroes: bool| {
        let program = build(|g| {
            let weights = g.input("scores", "f32[2, 2]").softmax(1);
            let weights = if zeroes { weights.not_equal(weights).select(0.0, weights) } else { weights };
            (weights * g.constant(&vector([1., 3.]))).sum().named("loss");
        });
        differentiated(program, Backward::new("loss").also("scores"))
    };
    let scores = floats([2, 2], [0., 0., f32::NEG_INFINITY, f32::NEG_INFINITY]);
    expect(&gradient(true), &[("scores", &scores)], [("scores@GRAD", &[-0.5, 0.5, 0., 0.])]);
    // A NaN that reaches the loss still reaches the gradient.
    expect(&gradient(false), &[("scores", &scores)], [("scores@GRAD", &[-0.5, 0.5, f64::NAN, f64::NAN])]);
}

#[test]
fn a_decomposed_norm_of_a_row_of_zeros_has_no_gradient() {
    for [square, root] in [["s = Mul x x", "y = Sqrt t"], ["s = Pow x two", "y = Pow t half"]] {
        let numbers = [node("two = Constant ", &[int("value_int", 2)]), node("half = Identity step", &[])];
        let nodes = [square, "t = ReduceSum s axis", root].map(|text| node(text, &[]));
        let parts = [stored("axis", Tensor::new([1], [1i64]).unwrap()), numbers.concat(), nodes.concat()];
        check_with_gradient(&parts, [3., 4., 0., 0.], &[5., 0.], [0.6, 0.8, 0., 0.]);
    }
}

/// Checks `y` and the gradient of its sum, for a model of these nodes on `x: f32[2, 2]`.
#[track_caller]
fn check_with_gradient(nodes: &[Bytes], x: [f32; 4], y: &[f64], gradient: [f64; 4]) {
    let given = [input("x", 1, "2 2"), stored("step", Tensor::scalar(0.5f32)), stored("w", floats([2, 1], [1., 3.]))];
    let mut program = import(&model(&[given.concat(), nodes.concat()])).program;
    program.guard(|g| _ = g.var("y").sum().named("total")).unwrap();
    let program = differentiated(program, Backward::new("total").also("x"));
    expect(&program, &[("x", &floats([2, 2], x))], [("y", y), ("x@GRAD", &gradient)]);
}

#[test]
fn gradients_pass_straight_through_quantisation_unless_it_saturates() {
    let quantize = node("q = QuantizeLinear x step", &[]);
    // The bytes cover 0 to 127.5, and what rounds into that range.
    let x = [-0.2, 1.3, -0.3, f32::INFINITY];
    let dequantize = node("y = DequantizeLinear q step", &[]);
    check_with_gradient(&[quantize.clone(), dequantize], x, &[0., 1.5, 0., 127.5], [1., 1., 0., 0.]);

    let moved =
        [quantize, node("t = Transpose q", &[]), node("v = DequantizeLinear t step", &[]), node("y = MatMul v w", &[])];
    check_with_gradient(&moved, [1.3, 200., 2., 3.], &[7.5, 136.5], [1., 0., 3., 3.]);

    let dynamic = [
        node("q scale zero = DynamicQuantizeLinear x", &[]),
        node("bytes = Cast w", &[int("to", 2)]),
        node("sums = MatMulInteger q bytes zero", &[]),
        node("floats = Cast sums", &[int("to", 1)]),
        node("y = Mul floats scale", &[]),
    ];
    check_with_gradient(&dynamic, [-5., 250., 1.25, 2.], &[745., 7.], [1., 3., 1., 3.]);

    let plain =
        [node("whole = Cast x", &[int("to", 6)]), node("v = Cast whole", &[int("to", 1)]), node("y = Add v x", &[])];
    check_with_gradient(&plain, [1.5, 2., 3., 4.], &[2.5, 4., 6., 8.], [1.; 4]);
}

/// `checks/exports.py` holds ONNX Runtime and PyTorch to these results.
#[test]
fn casts_to_integers_saturate() {
    let ranges = [
        (DType::I8, i8::MIN.into(), i8::MAX.into()),
        (DType::U8, 0., u8::MAX.into()),
        (DType::U16, 0., u16::MAX.into()),
        (DType::I32, i32::MIN.into(), i32::MAX.into()),
        (DType::U32, 0., u32::MAX.into()),
        (DType::I64, i64::MIN as f64, i64::MAX as f64),
        (DType::U64, 0., u64::MAX as f64),
    ];
    // The quotients are -∞, NaN, 2.5, ∞, and two finite numbers that are out of every range.
    let (a, b) = (vector([-1., 0., 5., 1., -1e30, 1e30]), vector([0., 0., 2., 0., 1., 1.]));
    for float in [DType::F16, DType::F32, DType::F64] {
        for (dtype, least, greatest) in ranges {
            let program =
                build(|g| _ = (g.input("a", "f32[n]") / g.input("b", "f32[n]")).cast(float).cast(dtype).named("y"));
            let [y] = &run_all(&program, &[("a", &a), ("b", &b)], ["y"])[0];
            assert_eq!(numbers(y), [least, 0., 2., greatest, least, greatest]);
            assert_eq!(after_export(&program, &[("a", &a), ("b", &b)]), *y);
        }
    }
}

/// The output `y` of a program that has been exported to ONNX and imported again.
fn after_export(program: &rillgraph::Program, feeds: &[(&str, &Tensor)]) -> Tensor {
    run(&import(&onnx::to_bytes(&Model::new(program, &Scope::new())).unwrap()), feeds).unwrap()
}

#[test]
fn exported_functions_keep_their_relative_precision() {
    type Case = (for<'g> fn(Var<'g>) -> Var<'g>, fn(f64) -> f64);
    let cases: [Case; 9] = [
        (|x| x.log1p(), f64::ln_1p),
        (|x| x.expm1(), f64::exp_m1),
        (|x| x.softplus(), |x| x.exp().ln_1p()),
        (|x| x.atan(), f64::atan),
        (|x| x.asin(), f64::asin),
        (|x| x.sinh(), f64::sinh),
        (|x| x.asinh(), f64::asinh),
        (|x| x.erf(), libm::erf),
        (|x| x.acosh(), |x| if x < 1.0 { f64::NAN } else { x.acosh() }),
    ];
    for (dtype, tolerance) in [(DType::F32, 2e-6), (DType::F64, 1e-14)] {
        let x = vector([-80., -20., -0.3, -1e-10, 1e-20, 1e-5, 0.9, 1.4, 1.6, 4., 50.]).cast(dtype).unwrap();
        for (index, (function, exact)) in cases.into_iter().enumerate() {
            let program = build(|g| _ = function(g.input("x", format!("{dtype}[n]").as_str())).named("y"));
            for (y, x) in numbers(&after_export(&program, &[("x", &x)])).into_iter().zip(numbers(&x)) {
                assert_eq!(
                    mismatch(&[y], &[exact(x)], tolerance * exact(x).abs()),
                    None,
                    "case {index} of {x} in {dtype}"
                );
            }
        }
    }
}

#[test]
fn the_indices_of_pooled_maxima_are_exported() {
    let list = |name: &str, value| field(5, [field(1, name), number(8, value), number(20, 7)].concat());
    let window = [list("kernel_shape", 2), list("strides", 3), list("dilations", 3), int("ceil_mode", 1)];
    let program = import(&model(&[input("x", 1, "1 1 n"), node("top y = MaxPool x", &window)])).program;
    let x = floats([1, 1, 8], [5., 0., 0., 5., 0., 0., 7., 9.]);
    assert_eq!(numbers(&after_export(&program, &[("x", &x)])), [0., 6., 6.]);
}
