//! Windows, attention and transposes against plain loops, at odd and zero sizes, on every instruction set of this machine.

mod fence;

use rillgraph_kernels::attention::{self, Gradients, Head};
use rillgraph_kernels::matmul::winograd::{FILTER_TRANSFORM, Patches, TERMS};
use rillgraph_kernels::matmul::{Im2colRows, Operand, RightOperand, Scratch, Sink, matmul_im2col, pack, packed_width};
use rillgraph_kernels::window::{Axis, Channelwise, Geometry, Im2col};
use rillgraph_kernels::{Isa, ReduceOp, View, transpose};

const SIZES: [usize; 8] = [0, 1, 3, 8, 16, 19, 32, 67];
const MEMBERS: usize = 2;

fn random(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

fn written(len: usize, write: impl FnOnce(&mut [f32])) -> Vec<f32> {
    let mut out = vec![f32::NAN; len];
    write(&mut out);
    out
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32]) {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).for_each(|(a, e)| assert!((a - e).abs() < 5e-5, "{a} is not {e}"));
}

/// The product of two matrices that are given by their elements.
fn product([m, k, n]: [usize; 3], a: impl Fn(usize, usize) -> f32, b: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    (0..m * n).map(|at| (0..k).map(|p| a(at / n, p) * b(p, at % n)).sum()).collect()
}

fn geometry(image: [usize; 2], channels: usize, [taps, stride, padding]: [usize; 3]) -> Geometry {
    let positions = |pixels: usize| (pixels + 2 * padding + stride).saturating_sub(taps) / stride;
    let [high, wide] =
        image.map(|pixels| Axis { pixels, positions: positions(pixels), taps, stride, dilation: 1, padding });
    Geometry { axes: [Axis::UNIT, high, wide], channels }
}

/// An element of the unfolded images.
fn under(Im2col { geometry, x }: Im2col<'_>, place: usize, col: usize) -> f32 {
    let (Geometry { axes: [_, high, wide], channels }, member) = (*geometry, place / geometry.positions());
    let pixel = |axis: Axis, place: usize, tap: usize| {
        (place * axis.stride + tap).checked_sub(axis.padding).filter(|&pixel| pixel < axis.pixels)
    };
    let row = pixel(high, place / wide.positions % high.positions, col / channels / wide.taps);
    let pixel = row.zip(pixel(wide, place % wide.positions, col / channels % wide.taps));
    pixel.map_or(0.0, |(i, j)| x[((member * high.pixels + i) * wide.pixels + j) * channels + col % channels])
}

fn windows(window: [usize; 3], check: impl Fn(Isa, Im2col<'_>, usize)) {
    for (index, (isa, channels)) in Isa::available().flat_map(|isa| SIZES.map(|size| (isa, size))).enumerate() {
        for image in [[1, 1], [2, 3], [5, 7], [6, 8]].into_iter().filter(|_| channels > 0) {
            let geometry = &geometry(image, channels, window);
            let x = &random(0, MEMBERS * geometry.pixels() * channels);
            check(isa, Im2col { geometry, x }, SIZES[(index + image[0]) % 6]);
        }
    }
}

#[test]
fn convolutions_and_their_weight_gradients() {
    for window in [[3, 1, 1], [2, 2, 0], [3, 2, 2]] {
        windows(window, |isa, im2col, cols| {
            let shape = [MEMBERS * im2col.geometry.positions(), im2col.geometry.taps() * im2col.geometry.channels];
            for (transposed, shape @ [rows, depth]) in [(false, shape), (true, [shape[1], shape[0]])] {
                let (left, b) = (Im2colRows { im2col, transposed, first_row: 0, shape }, random(1, depth * cols));
                let right = RightOperand::Unpacked(Operand::new(View::new(&b, [depth, cols]), false));
                let actual = written(rows * cols, |c| {
                    matmul_im2col(
                        isa,
                        left,
                        right,
                        Sink::Overwrite(View::new_mut(c, [rows, cols])),
                        &mut Scratch::default(),
                    );
                });
                let a = |i, k| if transposed { under(im2col, k, i) } else { under(im2col, i, k) };
                assert_close(&actual, &product([rows, depth, cols], a, |k, j| b[k * cols + j]));
            }
        });
    }
}

#[test]
fn winograd_and_its_weight_gradient() {
    let filter = |term: usize, tap: usize| FILTER_TRANSFORM[term / 4][tap / 3] * FILTER_TRANSFORM[term % 4][tap % 3];
    windows([3, 1, 1], |isa, im2col, cols| {
        let (positions, channels) = (MEMBERS * im2col.geometry.positions(), im2col.geometry.channels);
        let (all, each, depth) = (Patches::new(im2col, positions), channels * cols, TERMS * channels);
        let (w, dy, scratch) = (random(1, 9 * each), random(2, positions * cols), &mut Scratch::default());
        let terms = product([TERMS, 9, each], filter, |tap, at| w[tap * each + at]);
        let terms = Operand::new(View::new(&terms, [depth, cols]), false);
        let packed = written(depth * packed_width(cols), |packed| pack(isa, terms, packed));
        let y = written(positions * cols, |y| {
            all.convolve(
                isa,
                0..all.count(),
                &packed,
                cols,
                Sink::Overwrite(View::new_mut(y, [positions, cols])),
                scratch,
            );
        });
        assert_close(&y, &product([positions, 9 * channels, cols], |i, k| under(im2col, i, k), |k, j| w[k * cols + j]));

        let terms = written(depth * cols, |out| {
            all.weight_gradient(
                isa,
                0..TERMS,
                View::new(&dy, [positions, cols]),
                View::new_mut(out, [depth, cols]),
                scratch,
            );
        });
        let dw = product([9, TERMS, each], |tap, term| filter(term, tap), |term, at| terms[term * each + at]);
        assert_close(
            &dw,
            &product([9 * channels, positions, cols], |i, k| under(im2col, k, i), |k, j| dy[k * cols + j]),
        );
    });
}

#[test]
fn pooling_and_unpooling() {
    windows([2, 2, 0], |isa, im2col @ Im2col { geometry, x }, _| {
        let (positions, channels) = (MEMBERS * geometry.positions(), geometry.channels);
        let run = |op: Channelwise<'_>, items, len| written(len, |out| op.run(isa, geometry, 0..items, out));
        let y = run(Channelwise::Pool { op: ReduceOp::Max, x }, positions, positions * channels);
        let taps = |at: usize| (0..4).map(move |tap| under(im2col, at / channels, tap * channels + at % channels));
        assert_eq!(y, Vec::from_iter((0..y.len()).map(|at| taps(at).fold(f32::MIN, f32::max))));
        let spread = run(Channelwise::Unpool { op: ReduceOp::Max, x, y: &y }, MEMBERS, x.len());
        assert!(spread.iter().zip(x).all(|(&own, &x)| own == 0.0 || own == x));
        assert_eq!(spread.iter().filter(|&&own| own != 0.0).count(), y.len());
    });
}

#[test]
fn attention_and_the_gradient_of_its_values() {
    for (isa, queries) in Isa::available().flat_map(|isa| SIZES.map(|size| (isa, size))) {
        for (keys, width) in SIZES.into_iter().zip([5, 16, 1, 33].repeat(2)) {
            let [q, k, v, dy] = [(0, queries), (1, keys), (2, keys), (3, queries)].map(|it| random(it.0, it.1 * width));
            let mut weights = product([queries, width, keys], |i, p| q[i * width + p], |p, j| k[j * width + p]);
            for row in weights.chunks_mut(keys.max(1)) {
                let total: f32 = row.iter().map(|score| score.exp()).sum();
                row.iter_mut().for_each(|score| *score = score.exp() / total);
            }
            let [q_view, k_view, v_view, dy_view] =
                [&q, &k, &v, &dy].map(|it| View::new(it, [it.len() / width, width]));
            let head = Head {
                q: q_view,
                k: k_view,
                v: v_view,
                mask: None,
                scale: 1.0,
                is_causal: false,
                nan_if_all_masked: false,
            };
            let mut results = [&q, &q, &k, &v].map(|like| vec![f32::NAN; like.len()]);
            let [y, dq, dk, dv] = results.each_mut().map(|it| {
                let rows = it.len() / width;
                View::new_mut(it, [rows, width])
            });
            let (scratch, products) = (&mut attention::Scratch::default(), &mut Scratch::default());
            head.forward(isa, y, scratch, products);
            head.backward(isa, dy_view, Gradients { dq, dk, dv }, scratch, products);
            let weight = |query: usize, key: usize| weights[query * keys + key];
            assert_close(&results[0], &product([queries, keys, width], weight, |j, p| v[j * width + p]));
            assert_close(&results[3], &product([keys, queries, width], |j, i| weight(i, j), |i, p| dy[i * width + p]));
        }
    }
}

#[test]
fn transposes() {
    for (isa, rows) in Isa::available().flat_map(|isa| SIZES.map(|size| (isa, size))) {
        for cols in SIZES {
            let x = random(0, rows * cols);
            let y = written(x.len(), |y| transpose(isa, View::new(&x, [rows, cols]), View::new_mut(y, [cols, rows])));
            assert!(y.iter().enumerate().all(|(at, &y)| y == x[at % rows * cols + at / rows]));
        }
    }
}
