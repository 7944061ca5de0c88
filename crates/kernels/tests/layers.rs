//! Windows, attention and transposes against plain loops, at odd and zero sizes, on every instruction
//! set of this machine.

mod guard_page;

use rillgraph_kernels::attention::paged::{Group, PAGE_STEPS, PageLayout, Visibility};
use rillgraph_kernels::attention::{self, Gradients, Head, Undefined};
use rillgraph_kernels::matmul::winograd::{FILTER_TRANSFORM, Patches, TERMS};
use rillgraph_kernels::matmul::{Im2colRows, Operand, RightOperand, Scratch, Sink, matmul_im2col, pack, packed_width};
use rillgraph_kernels::window::{Axis, Channelwise, Geometry, Im2col};
use rillgraph_kernels::{AlignedBytes, Isa, ReduceOp, View, transpose};

const SIZES: [usize; 8] = [0, 1, 3, 8, 16, 19, 32, 67];
const BATCH: usize = 2;

fn random(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

/// Returns what `write` puts in a buffer of NaNs.
fn collect_output(len: usize, write: impl FnOnce(&mut [f32])) -> Vec<f32> {
    let mut out = vec![f32::NAN; len];
    write(&mut out);
    out
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32]) {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).for_each(|(a, e)| assert!((a - e).abs() < 5e-5, "{a} is not {e}"));
}

/// Multiplies an `m×k` and a `k×n` matrix, which are given as functions of a row and a column.
fn reference_matmul(
    [m, k, n]: [usize; 3],
    a: impl Fn(usize, usize) -> f32,
    b: impl Fn(usize, usize) -> f32,
) -> Vec<f32> {
    (0..m * n).map(|at| (0..k).map(|p| a(at / n, p) * b(p, at % n)).sum()).collect()
}

/// A square window.
#[derive(Clone, Copy)]
struct Window {
    taps: usize,
    stride: usize,
    padding: usize,
}

fn geometry(image: [usize; 2], channels: usize, window: Window) -> Geometry {
    let Window { taps, stride, padding } = window;
    let positions = |pixels: usize| (pixels + 2 * padding + stride).saturating_sub(taps) / stride;
    let [y_axis, x_axis] =
        image.map(|pixels| Axis { pixels, positions: positions(pixels), taps, stride, dilation: 1, padding });
    Geometry { axes: [Axis::UNIT, y_axis, x_axis], channels }
}

/// One element of an im2col matrix.
fn im2col_element(Im2col { geometry, x }: Im2col<'_>, position: usize, col: usize) -> f32 {
    let Geometry { axes: [_, y_axis, x_axis], channels } = *geometry;
    let image = position / geometry.positions();
    let pixel = |axis: Axis, position: usize, tap: usize| {
        (position * axis.stride + tap).checked_sub(axis.padding).filter(|&pixel| pixel < axis.pixels)
    };
    let row = pixel(y_axis, position / x_axis.positions % y_axis.positions, col / channels / x_axis.taps);
    let pixel = row.zip(pixel(x_axis, position % x_axis.positions, col / channels % x_axis.taps));
    pixel.map_or(0.0, |(i, j)| x[((image * y_axis.pixels + i) * x_axis.pixels + j) * channels + col % channels])
}

/// Calls `check` with each instruction set, random images of several shapes, and a number of output channels.
fn for_each_image_shape(window: Window, check: impl Fn(Isa, Im2col<'_>, usize)) {
    for (index, (isa, channels)) in Isa::available().flat_map(|isa| SIZES.map(|size| (isa, size))).enumerate() {
        for image in [[1, 1], [2, 3], [5, 7], [6, 8]].into_iter().filter(|_| channels > 0) {
            let geometry = &geometry(image, channels, window);
            let x = &random(0, BATCH * geometry.pixels() * channels);
            check(isa, Im2col { geometry, x }, SIZES[(index + image[0]) % 6]);
        }
    }
}

#[test]
fn convolutions_and_their_weight_gradients() {
    for window in [
        Window { taps: 3, stride: 1, padding: 1 },
        Window { taps: 2, stride: 2, padding: 0 },
        Window { taps: 3, stride: 2, padding: 2 },
    ] {
        for_each_image_shape(window, |isa, im2col, cols| {
            let shape = [BATCH * im2col.geometry.positions(), im2col.geometry.taps() * im2col.geometry.channels];
            for (transposed, shape @ [rows, depth]) in [(false, shape), (true, [shape[1], shape[0]])] {
                let left = Im2colRows { im2col, transposed, first_row: 0, shape };
                let b = random(1, depth * cols);
                let right = RightOperand::Unpacked(Operand::new(View::new(&b, [depth, cols]), false));
                let actual = collect_output(rows * cols, |c| {
                    matmul_im2col(
                        isa,
                        left,
                        right,
                        Sink::Overwrite(View::new_mut(c, [rows, cols])),
                        &mut Scratch::default(),
                    );
                });
                let a = |i, k| if transposed { im2col_element(im2col, k, i) } else { im2col_element(im2col, i, k) };
                assert_close(&actual, &reference_matmul([rows, depth, cols], a, |k, j| b[k * cols + j]));
            }
        });
    }
}

#[test]
fn winograd_and_its_weight_gradient() {
    let filter = |term: usize, tap: usize| FILTER_TRANSFORM[term / 4][tap / 3] * FILTER_TRANSFORM[term % 4][tap % 3];
    for_each_image_shape(Window { taps: 3, stride: 1, padding: 1 }, |isa, im2col, cols| {
        let positions = BATCH * im2col.geometry.positions();
        let channels = im2col.geometry.channels;
        let patches = Patches::new(im2col, positions);
        let term_len = channels * cols;
        let depth = TERMS * channels;
        let w = random(1, 9 * term_len);
        let dy = random(2, positions * cols);
        let scratch = &mut Scratch::default();
        let terms = reference_matmul([TERMS, 9, term_len], filter, |tap, at| w[tap * term_len + at]);
        let terms = Operand::new(View::new(&terms, [depth, cols]), false);
        let packed = collect_output(depth * packed_width(cols), |packed| pack(isa, terms, packed));
        let y = collect_output(positions * cols, |y| {
            patches.convolve(
                isa,
                0..patches.count(),
                &packed,
                cols,
                Sink::Overwrite(View::new_mut(y, [positions, cols])),
                scratch,
            );
        });
        assert_close(
            &y,
            &reference_matmul(
                [positions, 9 * channels, cols],
                |i, k| im2col_element(im2col, i, k),
                |k, j| w[k * cols + j],
            ),
        );

        let terms = collect_output(depth * cols, |out| {
            patches.weight_gradient(
                isa,
                0..TERMS,
                View::new(&dy, [positions, cols]),
                View::new_mut(out, [depth, cols]),
                scratch,
            );
        });
        let dw = reference_matmul(
            [9, TERMS, term_len],
            |tap, term| filter(term, tap),
            |term, at| terms[term * term_len + at],
        );
        assert_close(
            &dw,
            &reference_matmul(
                [9 * channels, positions, cols],
                |i, k| im2col_element(im2col, k, i),
                |k, j| dy[k * cols + j],
            ),
        );
    });
}

#[test]
fn pooling_and_unpooling() {
    for_each_image_shape(Window { taps: 2, stride: 2, padding: 0 }, |isa, im2col @ Im2col { geometry, x }, _| {
        let positions = BATCH * geometry.positions();
        let channels = geometry.channels;
        let run = |op: Channelwise<'_>, items, len| collect_output(len, |out| op.run(isa, geometry, 0..items, out));
        let y = run(Channelwise::Pool { op: ReduceOp::Max, x }, positions, positions * channels);
        let taps =
            |at: usize| (0..4).map(move |tap| im2col_element(im2col, at / channels, tap * channels + at % channels));
        assert_eq!(y, Vec::from_iter((0..y.len()).map(|at| taps(at).fold(f32::MIN, f32::max))));
        let dx = run(Channelwise::Unpool { op: ReduceOp::Max, x, y: &y }, BATCH, x.len());
        assert!(dx.iter().zip(x).all(|(&gradient, &x)| gradient == 0.0 || gradient == x));
        assert_eq!(dx.iter().filter(|&&gradient| gradient != 0.0).count(), y.len());
    });
}

#[test]
fn attention_and_the_gradient_of_its_values() {
    for (isa, queries) in Isa::available().flat_map(|isa| SIZES.map(|size| (isa, size))) {
        for (keys, width) in SIZES.into_iter().zip([5, 16, 1, 33].repeat(2)) {
            let [q, k, v, dy] =
                [(0, queries), (1, keys), (2, keys), (3, queries)].map(|(seed, rows)| random(seed, rows * width));
            let mut weights =
                reference_matmul([queries, width, keys], |i, p| q[i * width + p], |p, j| k[j * width + p]);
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
                undefined: Undefined::default(),
            };
            let mut results = [&q, &q, &k, &v].map(|like| vec![f32::NAN; like.len()]);
            let [y, dq, dk, dv] = results.each_mut().map(|it| {
                let rows = it.len() / width;
                View::new_mut(it, [rows, width])
            });
            let scratch = &mut attention::Scratch::default();
            let matmul_scratch = &mut Scratch::default();
            head.forward(isa, y, 0.0..1.0, scratch, matmul_scratch);
            head.backward(isa, dy_view, Gradients { dq, dk, dv }, scratch, matmul_scratch);
            let weight = |query: usize, key: usize| weights[query * keys + key];
            assert_close(&results[0], &reference_matmul([queries, keys, width], weight, |j, p| v[j * width + p]));
            assert_close(
                &results[3],
                &reference_matmul([keys, queries, width], |j, i| weight(i, j), |i, p| dy[i * width + p]),
            );
        }
    }
}

#[test]
fn transposes() {
    for (isa, rows) in Isa::available().flat_map(|isa| SIZES.map(|size| (isa, size))) {
        for cols in SIZES {
            let x = random(0, rows * cols);
            let y = collect_output(x.len(), |y| {
                transpose(isa, View::new(&x, [rows, cols]), View::new_mut(y, [cols, rows]))
            });
            assert!(y.iter().enumerate().all(|(at, &y)| y == x[at % rows * cols + at / rows]));
        }
    }
}

#[test]
fn paged_attention_has_the_bits_of_the_whole_sequence() {
    const STEPS: usize = 150;
    const KEY_HEADS: usize = 2;

    let (scratch, matmul_scratch) = (&mut attention::Scratch::default(), &mut Scratch::default());
    let cases = [(1, 1, 1, 149, false), (3, 19, 67, 60, true), (2, 64, 64, 0, false), (50, 8, 17, 147, true)];
    for (isa, (heads, key_width, value_width, first, is_f16)) in
        Isa::available().flat_map(|isa| cases.map(|it| (isa, it)))
    {
        // These are exact in f16 too.
        let coarse = |seed, width| {
            Vec::from_iter(random(seed, STEPS * KEY_HEADS * width).iter().map(|x| (x * 512.0).round() / 256.0))
        };
        let (q, k, v) = (random(0, STEPS * heads * key_width), coarse(1, key_width), coarse(2, value_width));
        let layout = PageLayout { heads: KEY_HEADS, key_width, value_width, is_f16 };
        let page = |start: usize| {
            // What has not been written is NaN, and must not matter.
            let mut page = AlignedBytes::zeroed(layout.bytes());
            page.fill(0xff);
            let (keys, values) = (&k[start * KEY_HEADS * key_width..], &v[start * KEY_HEADS * value_width..]);
            layout.write(isa, &mut page, 0..PAGE_STEPS.min(STEPS - start), keys, values);
            page
        };
        let pages = Vec::from_iter((0..STEPS).step_by(PAGE_STEPS).map(page));
        let q = View::new(&q, [STEPS, heads * key_width]);

        let expected = collect_output(STEPS * heads * value_width, |out| {
            let y = View::new_mut(out, [STEPS, heads * value_width]);
            let [k, v] = [(&k, key_width), (&v, value_width)]
                .map(|(all, width)| View::new(all, [STEPS, KEY_HEADS * width]).cols(width..2 * width));
            for head in 0..heads {
                let own = |width: usize| head * width..(head + 1) * width;
                let q = q.cols(own(key_width));
                let whole = Head { q, k, v, mask: None, scale: 0.7, is_causal: true, undefined: Undefined::default() };
                whole.forward(isa, y.cols(own(value_width)), 0.0..1.0, scratch, matmul_scratch);
            }
        });
        let found = collect_output((STEPS - first) * heads * value_width, |out| {
            let visibility = Visibility::Causal { first, window: usize::MAX };
            let page = &|index: usize| &*pages[index];
            let group =
                Group { q: q.rows(first..STEPS), heads, key_head: 1, layout, page, visibility, scale: 0.7, mask: None };
            let y = View::new_mut(out, [STEPS - first, heads * value_width]);
            group.attend(isa, 0..(STEPS - first) * heads, y, scratch, matmul_scratch);
        });
        assert_eq!(found, expected[first * heads * value_width..], "{}, {heads} heads", isa.name());
    }
}
