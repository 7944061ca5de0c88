//! Running a region: binding its buffers, and stepping through tiles of rows.

use pulp::{Simd, WithSimd};

use super::Region;
use super::sweep::{MAX_TILE_ROWS, Rows, execute};
use crate::lanes::MAX_LANES;
use crate::{AlignedBytes, Isa, View};

/// Floats that a tile's registers and operands may take together: most of a small L1 cache.
const TILE_FLOATS: usize = 5 * 1024;
/// Sweeps shorter than this on average spend so long on dispatch that a tile had better spill into L2.
const SHORT_SWEEP: usize = 640;
/// How many times over a tile may then exceed its floats.
const MOST_SPILL: usize = 4;

/// Where the rows of an operand are: row `i` is at `base + picks[i]·stride`, or without picks at `i`.
#[derive(Clone, Copy)]
struct Layout {
    base: *mut u8,
    stride: usize,
    picks: Option<std::ptr::NonNull<usize>>,
}

/// Working memory for one thread's regions. It grows only for unusually wide or large ones.
pub struct Scratch {
    registers: AlignedBytes,
    operands: Vec<Layout>,
    buffers: Vec<Rows>,
}

// SAFETY: each call rewrites the pointers in it before it uses them.
unsafe impl Send for Scratch {}

impl Default for Scratch {
    fn default() -> Self {
        let (operands, buffers) = (Vec::with_capacity(128), Vec::with_capacity(256));
        Self { registers: AlignedBytes::zeroed(256 << 10), operands, buffers }
    }
}

impl Region {
    /// Runs the region on `rows` rows, with these `open` widths.
    ///
    /// `operand` gives each input and then each output, by number.
    ///
    /// # Panics
    /// If an operand has the wrong shape or cells, or an output is not writable.
    #[inline]
    pub fn run<'a>(
        &self,
        isa: Isa,
        rows: usize,
        open: &[usize],
        mut operand: impl FnMut(usize) -> View<'a>,
        scratch: &mut Scratch,
    ) {
        scratch.operands.clear();
        let mut row_floats = 0;
        for (index, expected) in self.operands.iter().enumerate() {
            let view = operand(index);
            let cols = expected.width.resolve(open);
            assert!(view.shape() == [rows, cols] && view.kind == expected.kind, "unfit operand");
            assert!(view.writable || index < self.inputs, "an output is not writable");
            row_floats += if view.stride == 0 { 0 } else { cols };
            let picks = view.picks.map(|picks| std::ptr::NonNull::from(picks).cast());
            scratch.operands.push(Layout { base: view.base, stride: view.stride, picks });
        }
        self.run_bound(isa, rows, open, row_floats, scratch);
    }

    /// The rows that a tile needs for its sweeps not to be short.
    fn fewest_rows(&self, open: &[usize]) -> usize {
        let widths = self.code.iter().filter_map(|instruction| instruction.width).map(|width| width.resolve(open));
        (SHORT_SWEEP * self.code.len() / widths.sum::<usize>().max(1)).min(MOST_SPILL)
    }

    /// Continues `run`, with checked operands of `row_floats` floats per row in the scratch.
    fn run_bound(&self, isa: Isa, rows: usize, open: &[usize], row_floats: usize, scratch: &mut Scratch) {
        let Scratch { registers, operands, buffers } = scratch;
        let padded = self.registers.iter().map(|width| width.resolve(open).next_multiple_of(MAX_LANES));
        let register_floats = padded.clone().try_fold(0, usize::checked_add).expect("too wide");
        let tile_rows = match register_floats + row_floats {
            floats if floats.saturating_mul(rows) <= TILE_FLOATS => rows,
            floats => (TILE_FLOATS / floats).max(self.fewest_rows(open).min(MOST_SPILL * TILE_FLOATS / floats)),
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
        for (addresses, floats) in rest.iter_mut().zip(padded) {
            for address in &mut addresses[..tile_rows] {
                (*address, next) = (next.cast(), next.wrapping_add(floats));
            }
        }
        isa.select(Tiles { region: self, rows, open, tile_rows, operands, buffers });
    }
}

/// A call whose constants and registers are bound.
struct Tiles<'a> {
    region: &'a Region,
    rows: usize,
    open: &'a [usize],
    tile_rows: usize,
    operands: &'a [Layout],
    buffers: &'a mut [Rows],
}

impl WithSimd for Tiles<'_> {
    type Output = ();

    #[inline(never)]
    fn with_simd<S: Simd>(self, s: S) {
        let Tiles { region, rows, open, tile_rows, operands, buffers } = self;
        let mut top = 0;
        while top < rows {
            let height = tile_rows.min(rows - top);
            for (addresses, &Layout { base, stride, picks }) in buffers.iter_mut().zip(operands) {
                for (row, address) in (top..).zip(&mut addresses[..height]) {
                    // SAFETY: `run` checked that the operand has a pick for each row.
                    *address = base.wrapping_add(picks.map_or(row, |picks| unsafe { picks.add(row).read() }) * stride);
                }
            }
            for instruction in &region.code {
                // SAFETY: `run` checked that each operand has the width the builder gave it and that
                // outputs are writable, and `height` of its rows are bound. Registers have their
                // widths, padded. The builder keeps each instruction inside those widths, and
                // compiling makes only outputs and registers targets.
                unsafe { execute(s, instruction, buffers, height, open) };
            }
            top += height;
        }
    }
}
