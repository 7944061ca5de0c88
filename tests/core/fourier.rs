//! Fourier transforms, and bit casts.

use rillgraph::{DType, Tensor};

use crate::support::{
    build, check_gradients, expect, floats, parameter, ragged, random, refusal, run_all, tensor_mismatch,
};

#[test]
fn a_transform_has_the_values_of_its_definition() {
    let program = build(|g| _ = g.input("x", "f32[n, 2]").fft(0).named("y"));
    let x = floats([4, 2], [1., 0., 2., 0., 3., 0., 4., 1.]);
    expect(&program, &[("x", &x)], [("y", &[10., 1., -3., 2., -2., -1., -1., -2.])]);
}

#[test]
fn any_length_axis_and_dtype_transforms_and_comes_back() {
    for dtype in [DType::F32, DType::F64, DType::F16] {
        for axis in 0..3 {
            let program = build(|g| {
                let spectrum = g.input("x", &*format!("{dtype}[a, b, c, 2]")).fft(axis).named("spectrum");
                spectrum.ifft(axis).named("back");
            });
            for shape in [[1, 1, 1, 2], [0, 3, 2, 2], [2, 37, 3, 2], [20, 1, 16, 2]] {
                let x = random(1, shape).cast(dtype).unwrap();
                let [_, back] = &run_all(&program, &[("x", &x)], ["spectrum", "back"])[0];
                assert_eq!(tensor_mismatch(back, &x, if dtype == DType::F16 { 1e-2 } else { 1e-5 }), None);
            }
        }
    }
}

#[test]
fn frames_of_sequences_are_differentiated() {
    let program = build(|g| {
        let x = g.input("x", "f32[clips/frames, 10]") * parameter(g, "window", random(1, [10]));
        let spectrum = x.reshape([x.dim(0), 5.into(), 2.into()]).fft(1).tanh().ifft(1);
        spectrum.named("out");
    });
    let x = ragged(2, &[2, 0, 3], 10);
    check_gradients(&program, &[("x", &x)]);
}

#[test]
fn a_transform_needs_pairs_and_a_dense_axis() {
    assert!(refusal(|g| _ = g.input("x", "f32[n, 3]").fft(0)).contains("a real and an imaginary part"));
    assert!(refusal(|g| _ = g.input("x", "f32[n, 2]").fft(-1)).contains("no axis 1 before the last"));
    assert!(refusal(|g| _ = g.input("x", "f32[seqs/steps, 2]").fft(0)).contains("ragged"));
}

#[test]
fn a_bit_cast_keeps_the_bits() {
    let program = build(|g| {
        let bits = g.input("x", "f32[n]").bitcast(DType::I32).named("bits");
        (bits + 1.0).bitcast(DType::F32).named("next");
    });
    let x = floats([3], [1., -0., 2.5]);
    for [bits, next] in run_all(&program, &[("x", &x)], ["bits", "next"]) {
        assert_eq!(bits, Tensor::new([3], [0x3f80_0000, i32::MIN, 0x4020_0000]).unwrap());
        assert_eq!(next.as_slice::<f32>().unwrap()[2], 2.5f32.next_up());
    }
    assert!(refusal(|g| _ = g.input("x", "f32[n]").bitcast(DType::I64)).contains("differ in size"));
    assert!(refusal(|g| _ = g.input("x", "u8[n]").bitcast(DType::Bool)).contains("no bool"));
}
