//! Elementwise loops for every kind of element, written as scalar code that the compiler vectorises.
//!
//! A loop takes [`BLOCK`] elements at a time. It loads all of a block before it stores any, so its target may be one of
//! its sources. What is left of a row goes through the same scalar code, and so has the same bits.
//!
//! The common operations on `f32` do not come here. Regions have hand-written vector code for them.

mod convert;
mod f16c;
pub(crate) mod halves;
mod maps;
mod real;
mod reduce;

use std::marker::PhantomData;

use bytemuck::Pod;
use pulp::{Simd, WithSimd};

pub(crate) use self::convert::{Conversion, conversion, rounding};
pub use self::maps::Map;
pub(crate) use self::maps::map_loop;
pub(crate) use self::reduce::{identity, reduce_loop};
use crate::simd::{MAX_LANES, SimdExt};
use crate::{ElementKind, Isa};

/// The number of elements in an iteration of a loop.
const BLOCK: usize = MAX_LANES;

/// The number of equal elements that stand for a row of a splat. It is as many as any loop reads at a time.
pub(crate) const fn splat_len<S: Simd>() -> usize {
    4 * S::F32_LANES
}

/// The rows of one operand of a loop.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub(crate) addresses: &'a [*mut u8],
    /// The first column, counted in elements.
    pub(crate) offset: usize,
    /// All ones for an ordinary operand. It is zero for a splat, whose rows hold a block or more of equal elements.
    pub(crate) advance_mask: usize,
}

impl Rows<'_> {
    #[inline(always)]
    pub(crate) fn row<T>(self, row: usize) -> *mut T {
        self.addresses[row].cast::<T>().wrapping_add(self.offset)
    }
}

/// The operands of one call of a loop. One with fewer than three sources repeats its last.
pub(crate) struct Tile<'a> {
    pub(crate) target: Rows<'a>,
    pub(crate) sources: [Rows<'a>; 3],
    pub(crate) rows: usize,
    pub(crate) cols: usize,
}

/// A loop over a tile.
///
/// # Safety
/// Each operand must have the tile's rows, and unless it is a splat its columns, in aligned elements of the kind
/// that the loop was chosen for. The target must be writable.
pub(crate) type Loop = unsafe fn(Isa, &Tile<'_>);

/// Converts the bits of `f16`s to as many floats.
pub(crate) fn widen_f16(isa: Isa, halves: &[u16], floats: &mut [f32]) {
    assert_eq!(halves.len(), floats.len(), "the lengths differ");
    let (from, to) = ([halves.as_ptr().cast_mut().cast()], [floats.as_mut_ptr().cast()]);
    let [source, target] = [&from, &to].map(|addresses| Rows { addresses, offset: 0, advance_mask: usize::MAX });
    // SAFETY: each slice is one row of as many elements, and only the floats are written.
    unsafe { f16c::widen(isa, &Tile { target, sources: [source; 3], rows: 1, cols: halves.len() }) }
}

/// A function of one to three elements.
trait Function {
    type In: Pod;
    type Out: Pod;

    fn exact(x: [Self::In; 3]) -> Self::Out;

    /// An approximation that can be vectorised. Where its result [is unhandled](Self::is_unhandled), `exact` is used.
    #[inline(always)]
    fn fast(x: [Self::In; 3]) -> Self::Out {
        Self::exact(x)
    }

    #[inline(always)]
    fn is_unhandled(_: Self::Out) -> bool {
        false
    }
}

/// The [`Loop`] of a function, as in `lanewise!(vector, f64 => f64, |a, b| a + b)`.
///
/// A `scalar` loop is for what has no vector form. `fast, else exact` has an approximation from [`real`], and the
/// scalar library's function for the rest. These are types because a closure would lose the target features.
macro_rules! lanewise {
    ($how:ident, $in:ty => $out:ty, |$($x:ident),+| $exact:expr) => {
        $crate::lanewise::lanewise!(@define $how, $in, $out, [$($x),+], $exact, {})
    };
    ($float:ty, |$($x:ident),+| $fast:expr, else $exact:expr) => {
        $crate::lanewise::lanewise!(@define vector, $float, $float, [$($x),+], $exact, {
            #[inline(always)]
            fn fast([$($x),+, ..]: [$float; 3]) -> $float {
                $fast
            }

            #[inline(always)]
            fn is_unhandled(y: $float) -> bool {
                y.is_nan()
            }
        })
    };
    (@define $how:ident, $in:ty, $out:ty, [$($x:ident),+], $exact:expr, { $($more:item)* }) => {{
        struct Operation;

        impl $crate::lanewise::Function for Operation {
            type In = $in;
            type Out = $out;

            #[inline(always)]
            fn exact([$($x),+, ..]: [$in; 3]) -> $out {
                $exact
            }

            $($more)*
        }
        $crate::lanewise::$how::<Operation> as $crate::lanewise::Loop
    }};
}

use lanewise;

/// A [`Loop`] that takes one element at a time.
#[inline(never)]
unsafe fn scalar<F: Function>(_: Isa, tile: &Tile<'_>) {
    for row in 0..tile.rows {
        let cursors = Cursors::<F>::new(tile, row);
        for col in 0..tile.cols {
            // SAFETY: the caller guarantees the row.
            unsafe { cursors.target.add(col).write(F::exact(cursors.read(col))) };
        }
    }
}

/// A [`Loop`] that takes a block at a time, except in the portable fallback.
unsafe fn vector<F: Function>(isa: Isa, tile: &Tile<'_>) {
    isa.dispatch(Blocks::<F> { isa, tile, function: PhantomData });
}

/// Where a row is in each operand.
struct Cursors<F: Function> {
    target: *mut F::Out,
    sources: [*const F::In; 3],
    advance_masks: [usize; 3],
}

impl<F: Function> Cursors<F> {
    #[inline(always)]
    fn new(tile: &Tile<'_>, row: usize) -> Self {
        let [a, b, c] = &tile.sources;
        Self {
            target: tile.target.row(row),
            sources: [a.row(row), b.row(row), c.row(row)],
            advance_masks: [a.advance_mask, b.advance_mask, c.advance_mask],
        }
    }

    /// Reads an element or a block of each source.
    ///
    /// # Safety
    /// The row must have that many elements from this column on.
    #[inline(always)]
    unsafe fn read<T>(&self, col: usize) -> [T; 3] {
        let ([a, b, c], [a_mask, b_mask, c_mask]) = (self.sources, self.advance_masks);
        // SAFETY: the caller guarantees the memory, and a splat has a block at its start.
        unsafe {
            [
                a.add(col & a_mask).cast::<T>().read(),
                b.add(col & b_mask).cast::<T>().read(),
                c.add(col & c_mask).cast::<T>().read(),
            ]
        }
    }
}

/// The body of [`vector`], which alone constructs this.
struct Blocks<'a, F> {
    isa: Isa,
    tile: &'a Tile<'a>,
    function: PhantomData<F>,
}

impl<F: Function> WithSimd for Blocks<'_, F> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Blocks { isa, tile, .. } = self;
        if const { S::IS_PORTABLE } {
            // SAFETY: the caller of `vector` guarantees the tile.
            return unsafe { scalar::<F>(isa, tile) };
        }
        let cols = tile.cols;
        for row in 0..tile.rows {
            let cursors = Cursors::<F>::new(tile, row);
            let mut col = 0;
            // SAFETY: the caller of `vector` guarantees the row, and every access ends before `cols`.
            unsafe {
                while cols - col >= BLOCK {
                    let [a, b, c] = cursors.read::<[F::In; BLOCK]>(col);
                    let mut y: [F::Out; BLOCK] = bytemuck::Zeroable::zeroed();
                    let mut any_unhandled = false;
                    for lane in 0..BLOCK {
                        y[lane] = F::fast([a[lane], b[lane], c[lane]]);
                        any_unhandled |= F::is_unhandled(y[lane]);
                    }
                    // The loop below then computes the rest of the row.
                    if any_unhandled {
                        break;
                    }
                    cursors.target.add(col).cast::<[F::Out; BLOCK]>().write(y);
                    col += BLOCK;
                }
                while col < cols {
                    let x = cursors.read(col);
                    let y = F::fast(x);
                    cursors.target.add(col).write(if F::is_unhandled(y) { F::exact(x) } else { y });
                    // `black_box` stops LLVM from vectorising this loop too.
                    col = std::hint::black_box(col + 1);
                }
            }
        }
    }
}

/// Replaces each element of `totals` by `op(total, term)`, for each row of terms in turn.
///
/// # Panics
/// If the slices differ in length or are misaligned, or `op` is not a binary operation on this kind.
pub(crate) fn combine_each<'a>(
    isa: Isa,
    op: Map,
    kind: ElementKind,
    mut terms: impl Iterator<Item = &'a [u8]>,
    totals: &mut [u8],
) {
    /// The most rows in one call of the loop.
    const TILE_ROWS: usize = 8;

    let run = map_loop(op, kind);
    let (len, size) = (totals.len(), kind.size());
    let total_rows = [totals.as_mut_ptr(); TILE_ROWS];
    loop {
        let mut term_rows = total_rows;
        let mut rows = 0;
        for (address, row) in term_rows.iter_mut().zip(&mut terms) {
            let is_aligned = len == 0 || (row.as_ptr().addr() | address.addr()) & (size - 1) == 0;
            assert!(row.len() == len && is_aligned, "expected an aligned term for each total");
            *address = row.as_ptr().cast_mut();
            rows += 1;
        }
        let [totals, terms] =
            [&total_rows, &term_rows].map(|addresses| Rows { addresses, offset: 0, advance_mask: !0 });
        // SAFETY: each address is of an aligned row of these columns, and the totals are writable.
        unsafe { run(isa, &Tile { target: totals, sources: [totals, terms, terms], rows, cols: len / size }) };
        if rows < TILE_ROWS {
            return;
        }
    }
}
