//! Matmuls with narrow weights against plain arithmetic, on every instruction set.

use half::{bf16, f16};
use rillgraph_kernels::matmul::narrow::{Format, Layout, Matrix};
use rillgraph_kernels::matmul::{Operand, RightOperand, Scratch, Sink, matmul, matmul_bytes};
use rillgraph_kernels::quantize::{BLOCK, Encoding, MAX_DEPTH, affine_block};
use rillgraph_kernels::{ElementKind, Isa, View};

/// Rows, depth and columns. They cover each height and width of tile, and more than one block of each axis.
const SHAPES: [[usize; 3]; 12] = [
    [1, 1, 1],
    [2, 3, 17],
    [3, 0, 5],
    [4, 31, 33],
    [5, 64, 48],
    [6, 65, 64],
    [7, 130, 70],
    [11, 320, 100],
    [1, 555, 1100],
    [13, 1061, 20],
    [101, 40, 300],
    [50, 600, 24],
];
/// The numbers that the codes of `Encoding::Int4` stand for. Saved models depend on them.
const INT4_LEVELS: [i32; 16] = [-127, -100, -79, -62, -48, -34, -22, -9, 2, 14, 25, 37, 50, 65, 83, 107];
const AFFINE: Encoding = Encoding::Affine4 { quantizes_left: true };

fn cases() -> impl Iterator<Item = (Isa, [usize; 3], fastrand::Rng)> {
    Isa::available().flat_map(|isa| SHAPES.map(|shape| (isa, shape, fastrand::Rng::with_seed(shape[1] as u64))))
}

fn floats(count: usize, random: &mut fastrand::Rng) -> Vec<f32> {
    (0..count).map(|_| random.f32() + random.f32() - 1.0).collect()
}

fn transposed<T: Copy>(matrix: &[T], [rows, cols]: [usize; 2]) -> Vec<T> {
    (0..rows * cols).map(|at| matrix[at % rows * cols + at / rows]).collect()
}

/// Packs in two parts, as threads do, and checks that the result unpacks.
fn packed(isa: Isa, layout: Layout, stored: &[u8]) -> Vec<u32> {
    let cols = layout.shape[1];
    let mut words = vec![u32::MAX; layout.packed_words(cols)];
    let (first, second) = words.split_at_mut(layout.packed_words(cols / 32 * 16));
    layout.pack(isa, stored, 0..cols / 32 * 16, first);
    layout.pack(isa, stored, cols / 32 * 16..cols, second);
    let mut unpacked = vec![0u32; stored.len().div_ceil(4)];
    let unpacked = &mut bytemuck::cast_slice_mut(&mut unpacked)[..stored.len()];
    layout.unpack(&words, unpacked);
    assert!(unpacked == stored, "{layout:?} does not unpack");
    words
}

fn product(isa: Isa, a: Operand<'_>, b: RightOperand<'_>, cols: usize) -> Vec<f32> {
    let rows = a.shape()[0];
    let mut c = vec![f32::NAN; rows * cols];
    matmul(isa, a, b, Sink::Overwrite(View::new_mut(&mut c, [rows, cols])), &mut Scratch::default());
    c
}

fn plain(matrix: &[f32], shape: [usize; 2]) -> Operand<'_> {
    Operand::new(View::new(matrix, shape), false)
}

fn encoded_product(isa: Isa, encoding: Encoding, a: &[f32], rows: &[u32], [m, k, n]: [usize; 3]) -> Vec<f32> {
    let layout = Layout { format: Format::Encoded(encoding), shape: [k, n], is_transposed: true };
    let words = packed(isa, layout, bytemuck::cast_slice(rows));
    product(isa, plain(a, [m, k]), RightOperand::Narrow(Matrix::new(layout.format, [k, n], &words)), n)
}

fn decoded(isa: Isa, encoding: Encoding, rows: &[u32], depth: usize) -> Vec<f32> {
    let row_words = encoding.row_words(depth);
    let mut out = vec![0.0; rows.len() / row_words * depth];
    rows.chunks(row_words).zip(out.chunks_mut(depth)).for_each(|(row, out)| encoding.decode(isa, row, 1, out));
    out
}

/// The dot product of each row of `a` with each row of `b`.
fn dots<T: Copy + std::iter::Sum + std::ops::Mul<Output = T>>(a: &[T], b: &[T], [m, k, n]: [usize; 3]) -> Vec<T> {
    (0..m * n).map(|at| (0..k).map(|depth| a[at / n * k + depth] * b[at % n * k + depth]).sum()).collect()
}

fn wide<T: Copy + Into<f64>>(values: &[T]) -> Vec<f64> {
    values.iter().map(|&x| x.into()).collect()
}

fn relative_error(found: &[f32], exact: &[f64]) -> f64 {
    let squares = found.iter().zip(exact).map(|(&found, exact)| (f64::from(found) - exact).powi(2));
    (squares.sum::<f64>() / exact.iter().map(|x| x * x).sum::<f64>().max(f64::MIN_POSITIVE)).sqrt()
}

/// Rows of `Encoding::Int8` with these integers and the scale one.
fn int8_rows(integers: &[i32], depth: usize) -> Vec<u32> {
    let word = |quad: &[i32]| u32::from_le_bytes(std::array::from_fn(|at| (quad[at] + 128) as u8));
    integers.chunks(depth).flat_map(|row| row.chunks(4).map(word).chain([1f32.to_bits()])).collect()
}

#[test]
fn bytes_are_multiplied_exactly() {
    // Pairs that sum to at most 128 in magnitude take the faster instructions of x86 without VNNI.
    let weight_pairs: [&[[i8; 2]]; 4] = [
        &[[64, 64], [-64, -64], [-128, 0], [127, 1], [127, -128], [3, -7]],
        &[[65, 64]],
        &[[-128, -128]],
        &[[127, 127], [-128, -1], [0, 1], [-90, 17]],
    ];
    for (isa, shape @ [m, k, n], mut random) in cases() {
        for (index, pairs) in weight_pairs.into_iter().enumerate() {
            let mut a = Vec::from_iter((0..m * k).map(|_| [255, 255, 0, random.u8(..)][random.usize(..4)]));
            let mut row = || Vec::from_iter((0..k).flat_map(|_| pairs[random.usize(..pairs.len())]).take(k));
            let b = Vec::from_iter((0..n).flat_map(|_| row()));
            let layout = Layout { format: Format::Bytes, shape: [k, n], is_transposed: index % 2 == 0 };
            let stored = if layout.is_transposed { b.clone() } else { transposed(&b, [n, k]) };
            let words = packed(isa, layout, bytemuck::cast_slice(&stored));

            let mut c = vec![i32::MIN; m * n];
            // SAFETY: both buffers are aligned, and nothing else uses them during the call.
            let (left, out) = unsafe {
                let out = View::from_raw(bytemuck::cast_slice_mut(&mut c), ElementKind::I32, [m, n], true);
                (View::from_raw(&mut a[..], ElementKind::U8, [m, k], false), out)
            };
            let weights = Matrix::new(Format::Bytes, [k, n], &words);
            matmul_bytes(isa, left, weights, Sink::Overwrite(out), &mut Scratch::default());
            assert!(wide(&c) == dots(&wide(&a), &wide(&b), shape), "{} {shape:?} {pairs:?}", isa.name());
        }
    }
}

/// Integers that quantising leaves as they are: each block reaches 127, and no pair goes beyond what `isa` allows.
fn exact_activations(isa: Isa, count: usize, random: &mut fastrand::Rng) -> Vec<i32> {
    let largest = if isa.saturates_pairs() { [64, 63] } else { [127, 127] };
    let pair = |at: usize| match (at % (BLOCK / 2), random.usize(..4)) {
        (0, _) => [127, -127],
        (_, 0) => largest,
        (_, 1) => largest.map(|x| -x),
        _ => [random.i32(-63..64), random.i32(-63..64)],
    };
    (0..count / 2).flat_map(pair).collect()
}

#[test]
fn quantised_sums_are_exact() {
    // The rotation is exact for runs of 64 and 256, whose square roots are powers of two.
    for (isa, [m, _, n], mut random) in cases() {
        let shape @ [_, k, _] = [m, [64, 256, 320][m % 3], n];
        let a = exact_activations(isa, m * k, &mut random);
        let unrotated = decoded(isa, Encoding::Int8, &int8_rows(&a, k), k);
        let exact = |b: &[i32]| dots(&wide(&a), &wide(b), shape);

        let bytes = Vec::from_iter((0..n * k).map(|_| [127, 127, -128, random.i32(-128..128)][random.usize(..4)]));
        let found = encoded_product(isa, Encoding::Int8, &unrotated, &int8_rows(&bytes, k), shape);
        assert!(wide(&found) == exact(&bytes), "int8 {} {shape:?}", isa.name());

        // The blocks have the scales 1 and 2 in turn, and for the affine encoding the zero points 15 and 0.
        let codes = Vec::from_iter((0..n * k).map(|_| [0, 15, random.u8(..16)][random.usize(..3)]));
        let is_odd = |at: usize| (at / BLOCK % 2) as i32;
        let block = |(index, codes): (usize, &[u8; BLOCK])| {
            affine_block((1 + index % 2) as f32, (15 * (1 - index % 2)) as f32, codes)
        };
        let affine = Vec::from_iter(codes.as_chunks().0.iter().enumerate().map(block));
        let values = |value: &dyn Fn(u8, i32) -> i32| {
            Vec::from_iter(codes.iter().enumerate().map(|(at, &code)| value(code, is_odd(at)) * (1 + is_odd(at))))
        };
        let expected = exact(&values(&|code, is_odd| i32::from(code) - 15 * (1 - is_odd)));
        let left = Vec::from_iter(a.iter().map(|&x| x as f32));
        for encoding in [AFFINE, Encoding::Affine4 { quantizes_left: false }] {
            let found = encoded_product(isa, encoding, &left, affine.as_flattened(), shape);
            assert!(wide(&found) == expected, "{encoding:?} {} {shape:?}", isa.name());
        }

        let scales = u32::from(bf16::ONE.to_bits()) | u32::from(bf16::from_f32(2.0).to_bits()) << 16;
        let int4 = Vec::from_iter(affine.chunks(2).flat_map(|pair| [&[scales], &pair[0][2..], &pair[1][2..]].concat()));
        let found = encoded_product(isa, Encoding::Int4, &unrotated, &int4, shape);
        let expected = exact(&values(&|code, _| INT4_LEVELS[usize::from(code)]));
        assert!(wide(&found) == expected, "int4 {} {shape:?}", isa.name());
    }
}

#[test]
fn the_deepest_sum_does_not_overflow() {
    for isa in Isa::available() {
        let largest = vec![127; MAX_DEPTH];
        let a = decoded(isa, Encoding::Int8, &int8_rows(&largest, MAX_DEPTH), MAX_DEPTH);
        let found = encoded_product(isa, Encoding::Int8, &a, &int8_rows(&largest, MAX_DEPTH), [1, MAX_DEPTH, 1]);
        assert!(relative_error(&found, &[127.0 * 127.0 * MAX_DEPTH as f64]) < 0.01, "{}", isa.name());
    }
}

/// This spells out the rotation that saved models depend on.
#[test]
fn rows_are_rotated_as_the_format_says() {
    let step =
        |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407));
    let signs = Vec::from_iter(std::iter::successors(Some(0), step).skip(1).take(512).map(|state| state >> 63));
    let mut random = fastrand::Rng::with_seed(0);
    let integers = Vec::from_iter((0..1504).map(|_| random.i32(-127..128)));
    let mut expected = Vec::new();
    for len in [512, 512, 256, 128, 64, 32] {
        let run = &integers[expected.len()..][..len];
        let element = |i: usize| {
            let term =
                |j: usize| if ((i & j).count_ones() + signs[i] as u32).is_multiple_of(2) { run[j] } else { -run[j] };
            f64::from((0..len).map(term).sum::<i32>()) / (len as f64).sqrt()
        };
        expected.extend(Vec::from_iter((0..len).map(element)));
    }
    let results = Vec::from_iter(Isa::available().map(|isa| {
        let row = decoded(isa, Encoding::Int8, &int8_rows(&integers, 1504), 1500);
        assert!(relative_error(&row, &expected[..1500]) < 1e-6, "{}", isa.name());
        [Encoding::Int8, Encoding::Int4].map(|encoding| encoding.encode(isa, &row, 1500))
    }));
    assert!(results.iter().all(|words| *words == results[0]), "instruction sets encode differently");
}

#[test]
fn outliers_cost_little_and_rows_are_independent() {
    for (isa, shape @ [m, k, n], mut random) in cases().filter(|(_, [_, k, _], _)| *k >= 31) {
        let mut a = floats(m * k, &mut random);
        a.iter_mut().step_by(k + 1).for_each(|x| *x = 30.0);
        let b = floats(n * k, &mut random);
        for (encoding, tolerance) in [(Encoding::Int8, 0.015), (Encoding::Int4, 0.1)] {
            let rows = encoding.encode(isa, &b, k).unwrap();
            let found = encoded_product(isa, encoding, &a, &rows, shape);
            let case = format!("{encoding:?} {} {shape:?}", isa.name());
            assert!(relative_error(&found, &dots(&wide(&a), &wide(&b), shape)) < tolerance, "{case}");
            let rounded = wide(&decoded(isa, encoding, &rows, k));
            assert!(relative_error(&found, &dots(&wide(&a), &rounded, shape)) < 0.012, "{case}");
            assert!(
                encoded_product(isa, encoding, &a[(m - 1) * k..], &rows, [1, k, n]) == found[(m - 1) * n..],
                "{case}"
            );
        }
    }
}

#[test]
fn special_rows_affect_only_themselves() {
    let [k, n] = [70, 20];
    for isa in Isa::available() {
        let random = &mut fastrand::Rng::with_seed(0);
        let (ordinary, mut b) = (floats(k, random), floats(n * k, random));
        b[..k].fill(0.0);
        let with_last = |last: f32| [&ordinary[1..], &[last]].concat();
        let scaled = |factor: f32| Vec::from_iter(ordinary.iter().map(|x| x * factor));
        let rows = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].map(with_last).concat();
        let a =
            [rows, scaled(0.0), scaled(1e-42), scaled(2f32.powi(100)), scaled(2f32.powi(-100)), scaled(1.0)].concat();
        for encoding in [Encoding::Int8, Encoding::Int4] {
            let found = encoded_product(isa, encoding, &a, &encoding.encode(isa, &b, k).unwrap(), [8, k, n]);
            let row = |index: usize| &found[index * n..][..n];
            assert!(found[..3 * n].iter().all(|x| x.is_nan()), "{}", isa.name());
            assert!(found[3 * n..5 * n].iter().all(|&x| x == 0.0) && row(7)[0].abs() < 1e-30);
            for (index, exponent) in [(5, 100), (6, -100)] {
                let unscaled = Vec::from_iter(row(index).iter().map(|x| x / 2f32.powi(exponent)));
                assert!(relative_error(&unscaled, &wide(row(7))) < 1e-6, "{} {encoding:?}", isa.name());
            }
            assert!([f32::NAN, f32::INFINITY].iter().all(|&x| encoding.encode(isa, &with_last(x), k).is_none()));
        }
    }
}

#[test]
fn halves_give_the_bits_of_their_floats() {
    for (isa, [m, k, n], mut random) in cases() {
        let (a, b) = (floats(m * k, &mut random), floats(k * n, &mut random));
        for (format, is_transposed) in [(Format::F16, m % 2 == 0), (Format::Bf16, m % 2 == 1)] {
            let round = |&x: &f32| match format {
                Format::F16 => (f16::from_f32(x).to_bits(), f16::from_f32(x).to_f32()),
                _ => (bf16::from_f32(x).to_bits(), bf16::from_f32(x).to_f32()),
            };
            let (halves, b): (Vec<u16>, Vec<f32>) = b.iter().map(round).unzip();
            let stored = if is_transposed { transposed(&halves, [k, n]) } else { halves };
            let words = packed(isa, Layout { format, shape: [k, n], is_transposed }, bytemuck::cast_slice(&stored));
            let weights = Matrix::new(format, [k, n], &words);
            let expected = product(isa, plain(&a, [m, k]), RightOperand::Unpacked(plain(&b, [k, n])), n);
            let a_transposed = transposed(&a, [m, k]);
            for left in [plain(&a, [m, k]), Operand::new(View::new(&a_transposed, [k, m]), true)] {
                let found = product(isa, left, RightOperand::Narrow(weights), n);
                assert!(found == expected, "{format:?} {} {m}x{k}x{n}", isa.name());
            }
            let mut column = vec![0.0; k];
            weights.decode_column(isa, n - 1, &mut column);
            assert!(column.iter().eq(b.iter().skip(n - 1).step_by(n)));
        }
    }
}

#[test]
fn bf16_rounds_both_operands_only_where_the_cpu_multiplies_them() {
    let larger =
        Isa::available().filter(|isa| isa.has_bf16()).map(|isa| (isa, [400, 1030, 530], fastrand::Rng::with_seed(0)));
    for (isa, shape @ [m, k, n], mut random) in cases().chain(larger) {
        // With so few bits in the rounded numbers, their sums are exact in any order.
        let mut nearly_integers =
            |count| Vec::from_iter((0..count).map(|_| random.i8(-20..20) as f32 * (1.0 + 1.0 / 1024.0)));
        let (a, b) = (nearly_integers(m * k), nearly_integers(k * n));
        let rounded = |x: &[f32]| Vec::from_iter(x.iter().map(|&x| bf16::from_f32(x).to_f32()));
        let in_f32 = |a: &[f32], b: &[f32]| product(isa, plain(a, [m, k]), RightOperand::Unpacked(plain(b, [k, n])), n);
        let [left, right] = [&a, &b].map(|x| if isa.has_bf16() { rounded(x) } else { x.clone() });
        let expected = in_f32(&left, &right);

        let (a_transposed, b_transposed) = (transposed(&a, [m, k]), transposed(&b, [k, n]));
        let rights = [plain(&b, [k, n]), Operand::new(View::new(&b_transposed, [n, k]), true)];
        for (a, b) in [Operand::new(View::new(&a_transposed, [k, m]), true), plain(&a, [m, k])].into_iter().zip(rights)
        {
            assert!(product(isa, a, RightOperand::AllowingBf16(b), n) == expected, "{} {shape:?}", isa.name());
        }
        let halves = Vec::from_iter(b.iter().map(|&x| bf16::from_f32(x)));
        let layout = Layout { format: Format::Bf16, shape: [k, n], is_transposed: false };
        let words = packed(isa, layout, bytemuck::cast_slice(&halves));
        let weights = RightOperand::Narrow(Matrix::new(Format::Bf16, [k, n], &words).allowing_bf16(true));
        assert!(product(isa, plain(&a, [m, k]), weights, n) == in_f32(&left, &rounded(&b)), "{} {shape:?}", isa.name());
    }
}

/// Emulated runs show with this which instruction sets they have covered.
#[test]
fn each_instruction_set_is_reached_by_its_name() {
    for isa in Isa::available() {
        assert_eq!(Isa::at_most(Some(isa.name())).unwrap().name(), isa.name());
        println!("instruction set: {}", isa.name());
    }
}

#[test]
fn packing_in_place_gives_the_same_words() {
    for ((isa, [_, k, n], mut random), encoding) in cases().zip([Encoding::Int8, Encoding::Int4].into_iter().cycle()) {
        let layout = Layout { format: Format::Encoded(encoding), shape: [k, n], is_transposed: true };
        let mut words = Vec::from_iter((0..layout.packed_words(n)).map(|_| random.u32(..)));
        let expected = packed(isa, layout, bytemuck::cast_slice(&words[..n * encoding.row_words(k)]));
        layout.pack_in_place(isa, &mut words);
        assert_eq!(words, expected);
    }
}
