//! Matrix multiplication for the kinds other than `f32`.
//!
//! It has the blocking of the `f32` kernel in its simplest form. Here too each element is one chain of multiply-adds
//! in ascending depth, so splitting a matmul changes no bits.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::Scratch;
use super::blocking::split_evenly;
use super::microkernel::TILE_ROWS;
use crate::element::{Number, elements, elements_mut};
use crate::simd::{SimdExt, unroll};
use crate::{ElementKind, Isa, StridedCopy};

/// The depth of a block.
const BLOCK_DEPTH: usize = 256;
/// The columns of a block, whose packed right operand stays in L2.
const BLOCK_COLS: usize = 128;

/// A matrix with any strides, which count elements.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    /// The elements, from the first on.
    pub bytes: &'a [u8],
    /// The strides from row to row, and from column to column.
    pub strides: [usize; 2],
}

/// The operands of `a · b`.
#[derive(Clone, Copy)]
pub struct Typed<'a> {
    /// The kind of the elements: `F64`, `Complex`, or an integer of 32 or 64 bits.
    pub kind: ElementKind,
    /// The left operand.
    pub a: Matrix<'a>,
    /// The right operand.
    pub b: Matrix<'a>,
    /// The rows of `a`, the depth, and the columns of `b`.
    pub sizes: [usize; 3],
}

impl Typed<'_> {
    /// Writes the product to `out`, in row-major order.
    ///
    /// # Panics
    /// If a slice is too short or misaligned, or the kind is another.
    pub fn multiply(self, isa: Isa, out: &mut [u8], scratch: &mut Scratch) {
        match self.kind {
            ElementKind::F64 if isa.lanes() == 16 => self.blocked::<f64, 32>(isa, out, scratch),
            ElementKind::F64 => self.blocked::<f64, 8>(isa, out, scratch),
            ElementKind::I32 | ElementKind::U32 => self.blocked::<u32, 16>(isa, out, scratch),
            ElementKind::I64 | ElementKind::U64 => self.blocked::<u64, 8>(isa, out, scratch),
            ElementKind::Complex => self.blocked::<num_complex::Complex32, 4>(isa, out, scratch),
            kind => panic!("{kind:?} has no matmul of its own"),
        }
    }

    /// `COLS` is the width of a tile.
    fn blocked<T: Factor, const COLS: usize>(self, isa: Isa, out: &mut [u8], scratch: &mut Scratch) {
        let [rows, depth, cols] = self.sizes;
        let out = &mut elements_mut::<T>(out)[..rows * cols];
        if depth == 0 {
            return out.fill(T::ZERO);
        }
        let [row_stride, depth_stride] = self.a.strides;
        for block_cols in split_evenly(cols, BLOCK_COLS, COLS) {
            for depths in split_evenly(depth, BLOCK_DEPTH, 1) {
                let panel_len = depths.len() * COLS;
                let floats = block_cols.len().div_ceil(COLS) * panel_len * size_of::<T>() / size_of::<f32>();
                let panels: &mut [T] = bytemuck::cast_slice_mut(scratch.right.floats(floats));
                self.pack::<T, COLS>(isa, depths.clone(), block_cols.clone(), panels);
                for top in (0..rows).step_by(TILE_ROWS) {
                    isa.dispatch(Strip::<T, COLS> {
                        a: &elements::<T>(self.a.bytes)[top * row_stride + depths.start * depth_stride..],
                        a_strides: self.a.strides,
                        panels: panels.as_chunks().0,
                        c: &mut out[top * cols + block_cols.start..],
                        c_stride: cols,
                        sizes: [TILE_ROWS.min(rows - top), depths.len(), block_cols.len()],
                        accumulates: depths.start > 0,
                    });
                }
            }
        }
    }

    /// Copies a block of `b` to panels, with zeros after its last column.
    fn pack<T: Factor, const COLS: usize>(self, isa: Isa, depths: Range<usize>, cols: Range<usize>, panels: &mut [T]) {
        let Matrix { bytes, strides } = self.b;
        let b = &elements::<T>(bytes)[depths.start * strides[0] + cols.start * strides[1]..];
        let panels = panels.as_chunks_mut::<COLS>().0;
        // A row-major block is read in the order of its addresses.
        let whole_panels = if strides[1] == 1 { cols.len() / COLS } else { 0 };
        for k in 0..if whole_panels > 0 { depths.len() } else { 0 } {
            let row = b[k * strides[0]..][..whole_panels * COLS].as_chunks().0;
            row.iter().enumerate().for_each(|(panel, piece)| panels[panel * depths.len() + k] = *piece);
        }
        for (index, panel) in panels.chunks_exact_mut(depths.len()).enumerate().skip(whole_panels) {
            let shape = [depths.len(), COLS.min(cols.len() - index * COLS)];
            if shape[1] < COLS {
                panel.fill([T::ZERO; COLS]);
            }
            let copy =
                StridedCopy { element_size: size_of::<T>(), shape, source_strides: strides, target_stride: COLS };
            let source = bytemuck::cast_slice(&b[index * COLS * strides[1]..]);
            copy.run(isa, source, bytemuck::cast_slice_mut(panel.as_flattened_mut()));
        }
    }
}

/// The rows of the left operand that a tile reads.
#[derive(Clone, Copy)]
struct LeftRows<'a, T> {
    /// Each has an element at every multiple of the stride, for as many rows as a panel has.
    rows: [&'a [T]; TILE_ROWS],
    stride: usize,
}

/// An element of a matmul's operands.
trait Factor: Number {
    /// Adds the product of some rows and a panel to a tile.
    ///
    /// # Safety
    /// The rows must be as deep as the panel.
    #[inline(always)]
    unsafe fn accumulate<S: Simd, const COLS: usize>(
        _: S,
        a: LeftRows<'_, Self>,
        panel: &[[Self; COLS]],
        tile: &mut [[Self; COLS]; TILE_ROWS],
    ) {
        // This copy is only ever indexed by constants, so it can live in registers.
        let mut sums = *tile;
        for (k, b) in panel.iter().enumerate() {
            unroll!(I < TILE_ROWS <= 6, {
                // SAFETY: the caller guarantees the depth.
                let factor = unsafe { *a.rows[I].get_unchecked(k * a.stride) };
                for col in 0..COLS {
                    sums[I][col] = factor.times(b[col]).plus(sums[I][col]);
                }
            });
        }
        *tile = sums;
    }
}

impl Factor for u32 {}
impl Factor for u64 {}
impl Factor for num_complex::Complex32 {}

impl Factor for f64 {
    /// The compiler does not vectorise fused multiply-adds here by itself.
    #[inline(always)]
    unsafe fn accumulate<S: Simd, const COLS: usize>(
        s: S,
        a: LeftRows<'_, f64>,
        panel: &[[f64; COLS]],
        tile: &mut [[f64; COLS]; TILE_ROWS],
    ) {
        const MAX_VECTORS: usize = 4;

        assert!(COLS <= MAX_VECTORS * S::F64_LANES, "the tile is too wide for this instruction set");
        macro_rules! for_each_vector {
            ($body:expr) => {
                unroll!(I < TILE_ROWS <= 6, {
                    unroll!(J < MAX_VECTORS <= 4, {
                        if const { J * S::F64_LANES < COLS } {
                            $body
                        }
                    })
                })
            };
        }
        let mut sums = [[s.splat_f64s(0.0); MAX_VECTORS]; TILE_ROWS];
        // SAFETY: the caller guarantees the depth, and each vector lies within a row of the panel or the tile.
        unsafe {
            for_each_vector!(sums[I][J] = tile[I].as_ptr().cast::<S::f64s>().add(J).read_unaligned());
            for (k, row) in panel.iter().enumerate() {
                for_each_vector!({
                    let factor = s.splat_f64s(*a.rows[I].get_unchecked(k * a.stride));
                    let x = row.as_ptr().cast::<S::f64s>().add(J).read_unaligned();
                    sums[I][J] = match S::IS_PORTABLE {
                        true => s.add_f64s(s.mul_f64s(factor, x), sums[I][J]),
                        false => s.mul_add_f64s(factor, x, sums[I][J]),
                    };
                });
            }
            for_each_vector!(tile[I].as_mut_ptr().cast::<S::f64s>().add(J).write_unaligned(sums[I][J]));
        }
    }
}

/// Multiplies up to [`TILE_ROWS`] rows by each panel of a block.
struct Strip<'a, T, const COLS: usize> {
    a: &'a [T],
    a_strides: [usize; 2],
    panels: &'a [[T; COLS]],
    c: &'a mut [T],
    c_stride: usize,
    /// The rows, the depth and the columns. None is zero.
    sizes: [usize; 3],
    accumulates: bool,
}

impl<T: Factor, const COLS: usize> WithSimd for Strip<'_, T, COLS> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let Strip { a, a_strides: [row_stride, stride], panels, c, c_stride, sizes, accumulates } = self;
        let [rows, depth, cols] = sizes;
        // A tile with too few rows repeats its last.
        let row_at = |row: usize| &a[row.min(rows - 1) * row_stride..][..=(depth - 1).saturating_mul(stride)];
        let a = LeftRows { rows: std::array::from_fn(row_at), stride };
        for (left, panel) in (0..cols).step_by(COLS).zip(panels.chunks_exact(depth)) {
            let width = COLS.min(cols - left);
            let mut tile = [[T::ZERO; COLS]; TILE_ROWS];
            for (row, sums) in tile[..if accumulates { rows } else { 0 }].iter_mut().enumerate() {
                copy_row::<T, COLS>(&c[row * c_stride + left..][..width], &mut sums[..width]);
            }
            // SAFETY: each row has been cut to the depth. `black_box` keeps the loops around from tying the sums to memory.
            unsafe { T::accumulate(s, a, panel, std::hint::black_box(&mut tile)) };
            for (row, sums) in tile[..rows].iter().enumerate() {
                copy_row::<T, COLS>(&sums[..width], &mut c[row * c_stride + left..][..width]);
            }
        }
    }
}

/// Copies a row of a tile. A whole one needs no call.
#[inline(always)]
fn copy_row<T: Copy, const COLS: usize>(from: &[T], to: &mut [T]) {
    match (from.first_chunk::<COLS>(), to.first_chunk_mut::<COLS>()) {
        (Some(from), Some(to)) => *to = *from,
        _ => to.copy_from_slice(from),
    }
}
