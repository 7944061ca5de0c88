//! Reducing each row of a tile, for the kinds other than `f32`.

use std::marker::PhantomData;

use bytemuck::Pod;
use num_complex::Complex32;
use pulp::{Simd, WithSimd};

use super::halves::{to_bf16, to_f16};
use super::{BLOCK, Loop, Tile, splat_len};
use crate::element::Number;
use crate::{ElementKind, Isa, ReduceOp};

/// The result of a reduction of no elements, in the first bytes of an array.
pub(crate) fn identity(op: ReduceOp, kind: ElementKind) -> [u8; 8] {
    let padded = |bytes: &[u8]| std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0));
    match (op, kind) {
        (ReduceOp::Max, ElementKind::I8) => padded(&i8::MIN.to_ne_bytes()),
        (ReduceOp::Max, ElementKind::I16) => padded(&i16::MIN.to_ne_bytes()),
        (ReduceOp::Max, ElementKind::I32) => padded(&i32::MIN.to_ne_bytes()),
        (ReduceOp::Max, ElementKind::I64) => i64::MIN.to_ne_bytes(),
        (ReduceOp::Max, ElementKind::F16) => padded(&to_f16(f32::NEG_INFINITY).to_ne_bytes()),
        (ReduceOp::Max, ElementKind::BF16) => padded(&to_bf16(f32::NEG_INFINITY).to_ne_bytes()),
        (ReduceOp::Max, ElementKind::F32) => padded(&f32::NEG_INFINITY.to_ne_bytes()),
        (ReduceOp::Max, ElementKind::F64) => f64::NEG_INFINITY.to_ne_bytes(),
        _ => [0; 8],
    }
}

/// An associative operation with an identity.
trait Monoid {
    type Element: Pod;

    const IDENTITY: Self::Element;

    fn combine(total: Self::Element, term: Self::Element) -> Self::Element;
}

macro_rules! monoid {
    ($T:ty, $identity:expr, |$total:ident, $term:ident| $combined:expr) => {{
        struct Operation;

        impl Monoid for Operation {
            type Element = $T;

            const IDENTITY: $T = $identity;

            #[inline(always)]
            fn combine($total: $T, $term: $T) -> $T {
                $combined
            }
        }
        reduce::<Operation> as Loop
    }};
}

/// The loop that reduces each row of its first source to a splat.
///
/// # Panics
/// If the kind is `f32` or is [computed as](ElementKind::computed_as) another, or has no such reduction.
pub(crate) fn reduce_loop(op: ReduceOp, kind: ElementKind) -> Loop {
    use ElementKind::*;

    match (op, kind) {
        (ReduceOp::Sum, U8) => monoid!(u8, 0, |a, b| a.plus(b)),
        (ReduceOp::Sum, I32) => monoid!(u32, 0, |a, b| a.plus(b)),
        (ReduceOp::Sum, I64 | U64) => monoid!(u64, 0, |a, b| a.plus(b)),
        (ReduceOp::Sum, F64) => monoid!(f64, 0.0, |a, b| a + b),
        (ReduceOp::Sum, Complex) => monoid!(Complex32, Complex32::ZERO, |a, b| a + b),
        (ReduceOp::Max, Bool | U8) => monoid!(u8, 0, |a, b| a.max(b)),
        (ReduceOp::Max, I32) => monoid!(i32, i32::MIN, |a, b| a.max(b)),
        (ReduceOp::Max, I64) => monoid!(i64, i64::MIN, |a, b| a.max(b)),
        (ReduceOp::Max, U64) => monoid!(u64, 0, |a, b| a.max(b)),
        (ReduceOp::Max, F64) => monoid!(f64, f64::NEG_INFINITY, |a, b| if (a > b) | a.is_nan() { a } else { b }),
        _ => panic!("{op:?} has no loop for {kind:?}"),
    }
}

unsafe fn reduce<M: Monoid>(isa: Isa, tile: &Tile<'_>) {
    isa.dispatch(ReduceEachRow::<M>(tile, PhantomData));
}

/// The body of [`reduce`], which alone constructs this. The order of the operations depends only on the width, and a
/// row that is narrower than a block is taken from left to right.
struct ReduceEachRow<'a, M>(&'a Tile<'a>, PhantomData<M>);

impl<M: Monoid> WithSimd for ReduceEachRow<'_, M> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let &Tile { target, sources: [source, ..], rows, cols } = self.0;
        for row in 0..rows {
            let terms = source.row::<M::Element>(row);
            let mut total = M::IDENTITY;
            let mut col = 0;
            // SAFETY: the caller of `reduce` guarantees the source's row, and that the target is a splat.
            unsafe {
                if cols >= BLOCK {
                    let mut totals = [M::IDENTITY; BLOCK];
                    while cols - col >= BLOCK {
                        let block = terms.add(col & source.advance_mask).cast::<[M::Element; BLOCK]>().read();
                        for lane in 0..BLOCK {
                            totals[lane] = M::combine(totals[lane], block[lane]);
                        }
                        col += BLOCK;
                    }
                    // `black_box` keeps the totals in whole vectors in the loop above.
                    for partial in std::hint::black_box(totals) {
                        total = M::combine(total, partial);
                    }
                }
                while col < cols {
                    total = M::combine(total, terms.add(col & source.advance_mask).read());
                    col = std::hint::black_box(col + 1);
                }
                std::slice::from_raw_parts_mut(target.row(row), splat_len::<S>()).fill(total);
            }
        }
    }
}
