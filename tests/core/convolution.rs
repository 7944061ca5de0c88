//! The tuned kernels of convolution, pooling and transposing, at sizes that reach all their paths. Their oracle is
//! the same program in f64, which uses none of them, and which `layers.rs` checks against the interpreter.

use rillgraph::nn::{Conv, Window, average_pool, max_pool};
use rillgraph::{Backward, DType, Executor, Tensor, Var};

use crate::support::{build, differentiated, executors, random, run_all, tensor_mismatch};

/// Checks a function of `x` and `w`, with both gradients. Gives the optimised IR.
#[track_caller]
fn check(shapes: [&[usize]; 2], function: impl for<'g> Fn(Var<'g>, Var<'g>) -> Var<'g>) -> String {
    let fetches = ["y", "x@GRAD", "w@GRAD"];
    let [(narrow, [x, w]), (wide, wide_feeds)] = [DType::F32, DType::F64].map(|dtype| {
        let feeds = [0, 1].map(|index| random(index as u64, shapes[index]).cast(dtype).unwrap());
        let program = build(|g| {
            let x = g.input("x", format!("{dtype}{:?}", shapes[0]).replacen(&format!("[{}", shapes[0][0]), "[n", 1));
            let y = function(x, g.input("w", format!("{dtype}{:?}", shapes[1]))).named("y");
            (y * 0.1).sin().sum().named("loss");
        });
        (differentiated(program, Backward::new("loss").also("x").also("w")), feeds)
    });
    let expected =
        Executor::new().with_threads(1).run(&wide, ["x", "w"].into_iter().zip(&wide_feeds), fetches).unwrap();
    let results = executors().map(|mut executor| executor.run(&narrow, [("x", &x), ("w", &w)], fetches).unwrap());
    for [serial, parallel] in results.as_chunks().0 {
        assert!(serial == parallel, "{shapes:?} depends on the thread count");
        for (name, (actual, expected)) in fetches.iter().zip(serial.iter().zip(&expected)) {
            assert_eq!(tensor_mismatch(actual, expected, 1e-5), None, "{name} of {shapes:?}\n{narrow}");
        }
    }
    Executor::new().explain(&narrow, [("x", &x), ("w", &w)], fetches).unwrap().final_ir().to_owned()
}

/// With the sizes of images that it fits.
fn random_window(rng: &mut fastrand::Rng) -> (Window, Vec<usize>, Vec<usize>) {
    let axes = rng.usize(1..=3);
    let mut each = |range: std::ops::Range<usize>| Vec::from_iter((0..axes).map(|_| rng.usize(range.clone())));
    let [taps, strides, dilations, before, after, spare] = [1..4, 1..3, 1..3, 0..3, 0..2, 1..12 / axes].map(&mut each);
    let sizes = (0..axes).map(|axis| (taps[axis] - 1) * dilations[axis] + spare[axis]).collect();
    let paddings = Vec::from_iter(before.into_iter().zip(after).map(Into::into));
    (Window::new(taps.clone()).strides(strides).dilations(dilations).paddings(paddings), taps, sizes)
}

#[test]
fn random_windows() {
    let mut rng = fastrand::Rng::with_seed(0);
    for case in 0..60 {
        let (window, taps, sizes) = random_window(&mut rng);
        let [inputs, outputs] = [(); 2].map(|()| rng.choice([1, 3, 8, 17, 35]).unwrap());
        let (groups, outputs) = if case % 3 == 0 { (2 * inputs, 2 * inputs) } else { (1, outputs) };
        let x = [&[rng.usize(0..4), inputs.max(groups)], &sizes[..]].concat();
        let w = [&[outputs, x[1] / groups], &taps[..]].concat();
        let ir = check([&x, &w], |x, w| Conv::new(outputs, window.clone()).groups(groups).convolve(x, w).tanh());
        assert!(!ir.contains("= unfold"), "{ir}");
    }
}

#[test]
fn depthwise_rows_of_several_blocks() {
    for (channels, taps, stride, dilation, width) in
        [(8, 3, 1, 1, 6), (19, 5, 1, 1, 13), (40, 3, 2, 1, 22), (67, 3, 1, 2, 15), (16, 9, 1, 1, 14)]
    {
        let window = Window::new([taps; 2]).stride(stride).dilation(dilation).padding(taps / 2);
        // A convolution before it puts the channels last.
        check([&[2, channels, 9, width], &[channels, 1, taps, taps]], |x, w| {
            let mix = w.slice(2, ..1).slice(3, ..1);
            let x = Conv::new(channels, Window::new([1, 1])).convolve(x, mix * mix.transpose([1, 0, 2, 3]));
            Conv::new(channels, window.clone()).groups(channels).convolve(x * 0.1, w)
        });
    }
}

#[test]
fn products_of_many_blocks() {
    for (x, w) in [([2, 70, 13, 11], [9, 70, 3, 3]), ([1, 66, 7, 7], [135, 66, 3, 3]), ([5, 3, 33, 20], [20, 3, 7, 7])]
    {
        check([&x, &w], |x, own| Conv::new(w[0], Window::new(&w[2..]).stride(2).padding(1)).convolve(x, own * 0.1));
    }
}

#[test]
fn winograd() {
    for ([batch, inputs, outputs, height, width], padding) in [
        ([3, 16, 16, 9, 12], [1, 1]),
        ([1, 19, 70, 7, 6], [0, 0]),
        ([2, 70, 17, 3, 5], [2, 1]),
        ([1, 50, 130, 4, 4], [1, 1]),
        ([1, 16, 18, 4, 141], [0, 2]),
        ([0, 16, 16, 4, 4], [1, 1]),
    ] {
        let conv = Conv::new(outputs, Window::new([3, 3]).paddings([padding; 2]));
        let ir = check([&[batch, inputs, height, width], &[outputs, inputs, 3, 3]], |x, w| {
            (conv.convolve(x, w * 0.1) + w.sum_axis(1).sum_axis(1).sum_keepdims(1).unsqueeze(1) * 0.1).tanh()
        });
        assert!(ir.matches("= winograd").count() >= 2, "{ir}");
    }
}

#[test]
fn winograd_with_open_sizes_and_a_residual() {
    let program = build(|g| {
        let (x, w) = (g.input("x", "f32[n, 16, height, width]"), g.input("w", [16, 16, 3, 3]));
        (Conv::new(16, Window::new([3, 3]).padding(1)).convolve(x, w * 0.1) + x).relu().named("y");
    });
    for [height, width] in [[1, 1], [2, 7], [9, 4]] {
        run_all(&program, &[("x", &random(0, [2, 16, height, width])), ("w", &random(1, [16, 16, 3, 3]))], ["y"]);
    }
}

#[test]
fn groups_of_several_channels() {
    check([&[2, 6, 5, 7], &[4, 3, 3, 3]], |x, w| Conv::new(4, [3, 3]).groups(2).convolve(x, w).tanh());
}

#[test]
fn pooling() {
    let mut rng = fastrand::Rng::with_seed(1);
    for channels in [1, 5, 16, 37, 64, 115] {
        let (taps, stride) = ([rng.usize(2..4), rng.usize(2..4)], rng.usize(1..3));
        let window = Window::new(taps).stride(stride).padding(1);
        check([&[2, channels, 6, 5], &[channels, 1, 1]], |x, w| {
            max_pool((x * w).relu(), window.clone()) + average_pool(x, window.clone())
        });
    }
}

#[test]
fn the_gradient_of_a_maximum_goes_to_the_first_nan() {
    let program = build(|g| _ = max_pool(g.input("x", [1, 1, 8]).relu(), [4]).named("y").sum().named("loss"));
    let x = Tensor::new([1, 1, 8], [1.0, f32::NAN, 5.0, f32::NAN, -1.0, 3.0, 3.0, 0.0]).unwrap();
    for [gradient] in run_all(&differentiated(program, Backward::new("loss").also("x")), &[("x", &x)], ["x@GRAD"]) {
        assert_eq!(gradient.as_slice::<f32>().unwrap(), [0.0, 1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0]);
    }
}

#[test]
fn transposes() {
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..150 {
        let rank = rng.usize(2..=5);
        let shape = Vec::from_iter((0..rank).map(|_| rng.choice([1, 2, 3, 9, 40 / rank + 2]).unwrap()));
        let mut order = Vec::from_iter(0..rank);
        rng.shuffle(&mut order);
        let (program, x) = (build(|g| _ = g.input("x", &shape[..]).transpose(order).named("y")), random(0, &shape));
        let results = run_all(&program, &[("x", &x)], ["y"]);
        assert!(results.iter().all(|result| *result == results[4]));
    }
}

#[test]
fn weights_that_are_packed_once_and_streamed() {
    for (rows, depth, cols) in [(1, 700, 70), (16, 130, 333), (66, 257, 129), (67, 257, 129)] {
        let program = build(|g| {
            let w = crate::support::parameter(g, "w", random(1, [depth, cols]));
            (g.input("x", [rows, depth]).matmul(w) + 1.0).named("y");
        });
        let x = random(0, [rows, depth]);
        let results = executors().map(|mut executor| executor.run(&program, [("x", &x)], ["y"]).unwrap());
        assert!(results.iter().all(|result| *result == results[3]));
    }
}
