//! Sorting, running totals and strided copies against plain loops, on every instruction set of this machine.

mod guard_page;

use std::cmp::Ordering;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use rillgraph_kernels::order::{Selection, argmax, top_k};
use rillgraph_kernels::{AlignedBytes, Cumulative, ElementKind, Isa, StridedCopy};

const LENGTHS: [usize; 9] = [1, 2, 7, 16, 33, 100, 257, 1500, 5000];

fn check_order<T: Pod>(kind: ElementKind, mut draw: impl FnMut() -> T, compare: fn(&T, &T) -> Ordering) {
    for (isa, len) in Isa::available().flat_map(|isa| LENGTHS.map(|len| (isa, len))) {
        let mut x = Vec::from_iter((0..3 * len).map(|_| draw()));
        // A row that keeps rising is the worst for a selection that filters by the best so far.
        x[..len].sort_by(compare);
        for is_descending in [false, true] {
            let sorted = Vec::from_iter(x.chunks(len).map(|row| {
                let mut positions = Vec::from_iter(0..len as i64);
                positions.sort_by(|&a, &b| {
                    let order = compare(&row[a as usize], &row[b as usize]);
                    if is_descending { order.reverse() } else { order }
                });
                positions
            }));
            for count in [1, 5, 64, len / 2, len].map(|count| count.clamp(1, len)) {
                let mut out = vec![-1; 3 * count];
                top_k(isa, kind, Selection { len, count, is_descending }, cast_slice(&x), &mut out);
                assert!(
                    out.chunks(count).zip(&sorted).all(|(got, all)| *got == all[..count]),
                    "{kind:?} {count} of {len}"
                );
            }
        }
        for width in [1, 3, len] {
            let first_max = |col: usize| {
                (0..x.len() / width).rev().max_by(|a, b| compare(&x[a * width + col], &x[b * width + col]))
            };
            let mut out = vec![-1; width];
            argmax(isa, kind, cast_slice(&x), width, 0..width, &mut out);
            assert_eq!(out, Vec::from_iter((0..width).map(|col| first_max(col).unwrap() as i64)), "{kind:?}");
        }
    }
}

#[test]
fn selection_is_a_stable_sort_in_which_nan_is_greatest() {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut float = move || match rng.usize(..400) {
        special @ 0..6 => [f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0][special],
        6..200 => rng.i32(-9..9).into(),
        _ => rng.f64() * 40.0 - 20.0,
    };
    check_order(ElementKind::F64, &mut float, |a, b| a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan())));
    check_order(ElementKind::F32, || float() as f32, |a, b| a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan())));
    let half = || half::f16::from_f64(float());
    check_order(ElementKind::F16, half, |a, b| a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan())));

    let mut rng = fastrand::Rng::with_seed(1);
    check_order(ElementKind::I64, || rng.i64(..) >> rng.u32(..64), Ord::cmp);
    check_order(ElementKind::U32, || rng.u32(..) >> rng.u32(..32), Ord::cmp);
    check_order(ElementKind::I8, || rng.i8(..), Ord::cmp);
    check_order(ElementKind::Bool, || u8::from(rng.bool()), Ord::cmp);
}

#[test]
fn running_totals_in_both_directions() {
    for isa in Isa::available() {
        for shape @ [rows, cols] in [[1, 1], [37, 1], [5, 3], [9, 8], [4, 70]] {
            let x = Vec::from_iter((0..2 * rows * cols).map(|at| at as i32 * 7919 % 23 - 11));
            for (multiplies, reverse) in [(false, false), (false, true), (true, false), (true, true)] {
                let mut out = vec![0i32; x.len()];
                let op = Cumulative { kind: ElementKind::I32, shape, multiplies, reverse };
                op.run(isa, cast_slice(&x), cast_slice_mut(&mut out));
                for (at, &got) in out.iter().enumerate() {
                    let row = at / cols % rows;
                    let terms =
                        if reverse { row..rows } else { 0..row + 1 }.map(|other| x[at - row * cols + other * cols]);
                    assert_eq!(Some(got), terms.reduce(if multiplies { i32::wrapping_mul } else { i32::wrapping_add }));
                }
            }
        }
    }
}

#[test]
fn strided_copies_write_their_own_elements_only() {
    fn check<T: Pod + From<u8> + PartialEq>(isa: Isa, shape @ [rows, cols]: [usize; 2], strides: [usize; 2]) {
        let index = |row: usize, col: usize| row * strides[0] + col * strides[1];
        let source = Vec::from_iter((0..=index(rows - 1, cols - 1)).map(|at| T::from((at % 251 + 1) as u8)));
        let target_stride = cols + 2;
        let mut target = vec![T::from(0); rows * target_stride - 2];
        let copy = StridedCopy { element_size: size_of::<T>(), shape, source_strides: strides, target_stride };
        copy.run(isa, cast_slice(&source), cast_slice_mut(&mut target));
        for (at, &got) in target.iter().enumerate() {
            let (row, col) = (at / target_stride, at % target_stride);
            assert!(got == if col < cols { source[index(row, col)] } else { T::from(0) }, "{copy:?}");
        }
    }
    for isa in Isa::available() {
        for shape @ [rows, cols] in [[1, 1], [300, 1], [300, 3], [2, 40], [35, 19]] {
            for strides in [[cols, 1], [1, rows], [0, 1], [1, 0], [0, 0], [2 * cols + 1, 2]] {
                check::<u8>(isa, shape, strides);
                check::<u16>(isa, shape, strides);
                check::<u32>(isa, shape, strides);
                check::<u64>(isa, shape, strides);
            }
        }
    }
}

#[test]
fn resized_bytes_keep_their_values_and_alignment() {
    let mut bytes = AlignedBytes::default();
    let check = |bytes: &AlignedBytes| {
        assert!(bytes.as_ptr().addr().is_multiple_of(AlignedBytes::ALIGN));
        assert!(bytes.iter().enumerate().all(|(at, &byte)| byte == (at % 251) as u8));
    };
    for len in [1, 70, 5000, 3, 5001, 300_000] {
        let kept = bytes.len().min(len);
        bytes.try_resize(len).unwrap();
        (kept..len).for_each(|at| bytes[at] = (at % 251) as u8);
        check(&bytes);
    }
    bytes.truncate(1001);
    check(&bytes);
    assert_eq!((bytes.len(), bytes.try_resize(usize::MAX / 2)), (1001, None));
}
