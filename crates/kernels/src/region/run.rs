//! Running a region: binding its buffers, and looping over tiles of rows.

use pulp::{Simd, WithSimd};

use super::columns::ColumnScratch;
use super::sweep::{MAX_TILE_ROWS, RowPointers, execute};
use super::{Instruction, Region, Register};
use crate::lanewise::splat_len;
use crate::simd::MAX_LANES;
use crate::{AlignedBytes, Isa, View};

/// The target size, in floats or their equivalent in bytes, of a tile's registers and operands together, which is most of a small L1 cache.
const TILE_FLOATS: usize = 5 * 1024;
/// If instructions process fewer floats than this on average, dispatching them costs more than the
/// cache misses of a larger tile would.
const MIN_SWEEP_FLOATS: usize = 640;
/// The factor by which a tile may exceed [`TILE_FLOATS`] to reach [`MIN_SWEEP_FLOATS`].
const MAX_OVERSIZE: usize = 4;
/// In rows that are much wider than this, a chain of elementwise instructions runs on this many columns at a time.
const BLOCK_COLS: usize = 1024;

/// Where the rows of an operand are. Row `i` is at `base + i·stride`, or at
/// `base + row_indices[i]·stride` if the rows are indexed.
#[derive(Clone, Copy)]
pub(super) struct OperandLayout {
    pub(super) base: *mut u8,
    pub(super) stride: usize,
    pub(super) row_indices: Option<std::ptr::NonNull<usize>>,
}

impl OperandLayout {
    /// The address of a row.
    ///
    /// # Safety
    /// If the rows are indexed, there must be an index for this one.
    #[inline(always)]
    pub(super) unsafe fn row(self, row: usize) -> *mut u8 {
        // SAFETY: the caller guarantees the index.
        let row = self.row_indices.map_or(row, |indices| unsafe { indices.add(row).read() });
        self.base.wrapping_add(row * self.stride)
    }
}

/// Working memory for one thread's regions. It grows only for unusually wide or large ones.
pub struct Scratch {
    operands: Vec<OperandLayout>,
    tiles: TileScratch,
    columns: ColumnScratch,
}

/// The registers of a region, and the addresses of one tile's rows.
pub(super) struct TileScratch {
    registers: AlignedBytes,
    buffers: Vec<RowPointers>,
}

// SAFETY: each call rewrites the pointers in it before it uses them.
unsafe impl Send for Scratch {}

impl Default for Scratch {
    fn default() -> Self {
        Self {
            operands: Vec::with_capacity(128),
            tiles: TileScratch { registers: AlignedBytes::zeroed(256 << 10), buffers: Vec::with_capacity(256) },
            columns: ColumnScratch::default(),
        }
    }
}

impl Region {
    /// Runs the region on `rows` rows, with these values for its [`Width::Dynamic`](super::Width::Dynamic) widths.
    ///
    /// `operand` returns the operand with a given index. The inputs come first, and then the outputs.
    ///
    /// # Panics
    /// If an operand has the wrong shape or element kind, or an output is not writable.
    #[inline(always)]
    pub fn run<'a>(
        &self,
        isa: Isa,
        rows: usize,
        dynamic_widths: &[usize],
        mut operand: impl FnMut(usize) -> View<'a>,
        scratch: &mut Scratch,
    ) {
        scratch.operands.clear();
        let mut row_floats = 0;
        for (index, expected) in self.operands.iter().enumerate() {
            let view = operand(index);
            let cols = expected.width.resolve(dynamic_widths);
            assert!(
                view.shape() == [rows, cols] && view.kind == expected.kind,
                "an operand has the wrong shape or kind"
            );
            assert!(view.writable || index < self.inputs, "an output is not writable");
            row_floats += if view.stride == 0 { 0 } else { cols * view.kind.size() / size_of::<f32>() };
            let row_indices = view.row_indices.map(|row_indices| std::ptr::NonNull::from(row_indices).cast());
            scratch.operands.push(OperandLayout { base: view.base, stride: view.stride, row_indices });
        }
        let Scratch { operands, tiles, columns } = scratch;
        // SAFETY: the operands have just been checked, and their views are alive.
        unsafe {
            match self.by_columns.as_deref().filter(|by_columns| by_columns.suits(rows, dynamic_widths)) {
                Some(by_columns) => by_columns.run(isa, rows, operands, columns, tiles),
                None => self.run_bound(isa, [rows, row_floats], dynamic_widths, operands, tiles),
            }
        }
    }

    /// The number of rows that a tile needs to reach [`MIN_SWEEP_FLOATS`], up to a small limit.
    fn min_tile_rows(&self, dynamic_widths: &[usize]) -> usize {
        let widths =
            self.code.iter().filter_map(|instruction| instruction.width).map(|width| width.resolve(dynamic_widths));
        (MIN_SWEEP_FLOATS * self.code.len() / widths.sum::<usize>().max(1)).min(MAX_OVERSIZE)
    }

    /// The non-generic part of `run`. Together the operands have the bytes of `row_floats` floats per row.
    ///
    /// # Safety
    /// Each operand must have these rows and its width, in aligned elements of its kind. Outputs must be writable.
    pub(super) unsafe fn run_bound(
        &self,
        isa: Isa,
        [rows, row_floats]: [usize; 2],
        dynamic_widths: &[usize],
        operands: &[OperandLayout],
        scratch: &mut TileScratch,
    ) {
        let TileScratch { registers, buffers } = scratch;
        let padded_widths = self.registers.iter().map(|&Register { width, element_size }| {
            let bytes = width.resolve(dynamic_widths).checked_mul(element_size).expect("a register's width overflows");
            bytes.div_ceil(size_of::<f32>()).next_multiple_of(MAX_LANES)
        });
        let register_floats =
            padded_widths.clone().try_fold(0, usize::checked_add).expect("the total width of the registers overflows");
        let tile_rows = match register_floats + row_floats {
            floats if floats.saturating_mul(rows) <= TILE_FLOATS => rows,
            floats => {
                (TILE_FLOATS / floats).max(self.min_tile_rows(dynamic_widths).min(MAX_OVERSIZE * TILE_FLOATS / floats))
            }
        }
        .clamp(1, MAX_TILE_ROWS);

        let count = operands.len() + self.constants.len() + self.registers.len();
        if buffers.len() < count {
            buffers.resize(count, [std::ptr::null_mut(); MAX_TILE_ROWS]);
        }
        let (constants, rest) = buffers[operands.len()..].split_at_mut(self.constants.len());
        for (addresses, constant) in constants.iter_mut().zip(&self.constants) {
            addresses[..tile_rows].fill(constant.as_ptr().cast_mut().cast());
        }
        let mut next = registers.floats(tile_rows * register_floats).as_mut_ptr();
        for (addresses, floats) in rest.iter_mut().zip(padded_widths) {
            for address in &mut addresses[..tile_rows] {
                *address = next.cast();
                next = next.wrapping_add(floats);
            }
        }
        isa.with_token(Tiles { isa, region: self, rows, dynamic_widths, tile_rows, operands, buffers });
    }
}

/// The loop over tiles, for a call whose constants and registers already have their addresses.
struct Tiles<'a> {
    isa: Isa,
    region: &'a Region,
    rows: usize,
    dynamic_widths: &'a [usize],
    tile_rows: usize,
    operands: &'a [OperandLayout],
    buffers: &'a mut [RowPointers],
}

impl WithSimd for Tiles<'_> {
    type Output = ();

    #[inline(never)]
    fn with_simd<S: Simd>(self, s: S) {
        let Tiles { isa, region, rows, dynamic_widths, tile_rows, operands, buffers } = self;
        let mut top = 0;
        while top < rows {
            let height = tile_rows.min(rows - top);
            for (addresses, operand) in buffers.iter_mut().zip(operands) {
                for (row, address) in (top..).zip(&mut addresses[..height]) {
                    // SAFETY: `run` checked that the operand has an index for each row.
                    *address = unsafe { operand.row(row) };
                }
            }
            let tile = BoundTile { isa, buffers, rows: height, dynamic_widths };
            let mut code = &region.code[..];
            while let [first, rest @ ..] = code {
                let cols = tile.cols_of::<S>(first);
                // SAFETY: `run` checked that each operand has the width the builder gave it and that outputs are
                // writable, and `height` of its rows are bound. Registers have their widths, padded. The builder keeps
                // each instruction inside those widths, and compiling makes only outputs and registers targets.
                unsafe {
                    if cols > 2 * BLOCK_COLS && first.keeps_columns() {
                        code = &code[tile.run_wide_chain(s, code, cols)..];
                    } else {
                        execute(s, isa, first, buffers, [height, cols]);
                        code = rest;
                    }
                }
            }
            top += height;
        }
    }
}

/// A tile whose buffers have the addresses of its rows.
#[derive(Clone, Copy)]
struct BoundTile<'a> {
    isa: Isa,
    buffers: &'a [RowPointers],
    rows: usize,
    dynamic_widths: &'a [usize],
}

impl BoundTile<'_> {
    #[inline(always)]
    fn cols_of<S: Simd>(self, instruction: &Instruction) -> usize {
        instruction.width.map_or(splat_len::<S>(), |width| width.resolve(self.dynamic_widths))
    }

    /// Runs the elementwise instructions on `cols` columns that `code` starts with, a block of columns at a time, so that
    /// their values stay in cache. Returns how many they are.
    ///
    /// # Safety
    /// As for [`execute`], for each of them.
    #[inline(never)]
    unsafe fn run_wide_chain<S: Simd>(self, s: S, code: &[Instruction], cols: usize) -> usize {
        let count = code.iter().take_while(|it| self.cols_of::<S>(it) == cols && it.keeps_columns()).count();
        for left in (0..cols).step_by(BLOCK_COLS) {
            for instruction in &code[..count] {
                let shape = [self.rows, BLOCK_COLS.min(cols - left)];
                // SAFETY: the caller guarantees all columns, and these are some of them.
                unsafe { execute(s, self.isa, &instruction.shifted(left), self.buffers, shape) };
            }
        }
        count
    }
}
