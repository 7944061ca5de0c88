//! Running a region: binding its buffers, and stepping through tiles of rows.

use pulp::{Simd, WithSimd};

use super::Region;
use super::sweep::{Buffer, execute};
use crate::lanes::MAX_LANES;
use crate::{AlignedBytes, Isa, View};

const MAX_TILE_ROWS: usize = 32;
/// Floats that a tile's registers and operands may take together: half of a small L1 cache.
const TILE_FLOATS: usize = 5 * 1024;

/// The row numbers of a buffer whose rows are not picked.
static IN_ORDER: [usize; MAX_TILE_ROWS] = {
    let mut rows = [0; MAX_TILE_ROWS];
    let mut row = 0;
    while row < MAX_TILE_ROWS {
        rows[row] = row;
        row += 1;
    }
    rows
};

/// Working memory for one thread's regions. It grows only for unusually wide or large ones.
pub struct Scratch {
    registers: AlignedBytes,
    buffers: Vec<Buffer>,
}

// SAFETY: the pointers in `buffers` are rewritten by each call before it uses them.
unsafe impl Send for Scratch {}

impl Default for Scratch {
    fn default() -> Self {
        Self { registers: AlignedBytes::zeroed(256 << 10), buffers: Vec::with_capacity(256) }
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
        let Scratch { registers, buffers } = scratch;
        buffers.clear();
        let mut row_floats = 0;
        for (index, expected) in self.operands.iter().enumerate() {
            let view = operand(index);
            let cols = expected.width.resolve(open);
            assert!(view.shape() == [rows, cols] && view.cell == expected.cell, "unfit operand");
            assert!(view.writable || index < self.inputs, "an output is not writable");
            row_floats += if view.stride == 0 { 0 } else { cols };
            let picks = view.picks.unwrap_or(&IN_ORDER).as_ptr();
            buffers.push(Buffer { base: view.base, stride: view.stride, picks });
        }
        self.run_bound(isa, rows, open, row_floats, registers, buffers);
    }

    /// Continues `run`, with `buffers` holding checked operands of `row_floats` floats per row.
    fn run_bound(
        &self,
        isa: Isa,
        rows: usize,
        open: &[usize],
        row_floats: usize,
        registers: &mut AlignedBytes,
        buffers: &mut Vec<Buffer>,
    ) {
        let picks = IN_ORDER.as_ptr();
        let padded = self.registers.iter().map(|width| width.resolve(open).next_multiple_of(MAX_LANES));
        let register_floats = padded.clone().try_fold(0, usize::checked_add).expect("too wide");
        let tile_rows = match register_floats + row_floats {
            floats if floats.saturating_mul(rows) <= TILE_FLOATS => rows,
            floats => TILE_FLOATS / floats,
        }
        .clamp(1, MAX_TILE_ROWS);

        for constant in &self.constants {
            buffers.push(Buffer { base: constant.as_ptr().cast_mut().cast(), stride: 0, picks });
        }
        let mut base = registers.floats(tile_rows * register_floats).as_mut_ptr();
        for floats in padded {
            buffers.push(Buffer { base: base.cast(), stride: floats * size_of::<f32>(), picks });
            base = base.wrapping_add(tile_rows * floats);
        }
        isa.dispatch(Tiles { region: self, rows, open, tile_rows, buffers });
    }
}

/// A call whose buffers are all bound.
struct Tiles<'a> {
    region: &'a Region,
    rows: usize,
    open: &'a [usize],
    tile_rows: usize,
    buffers: &'a mut [Buffer],
}

impl WithSimd for Tiles<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let Tiles { region, mut rows, open, tile_rows, buffers } = self;
        while rows > 0 {
            let height = rows.min(tile_rows);
            for instruction in &region.code {
                // SAFETY: `run` checked that each operand has the width the builder gave it and
                // that outputs are writable; `height` of its rows remain. Registers have their
                // widths and `tile_rows` rows. The builder keeps each instruction inside those
                // widths, and compiling makes only outputs and registers targets.
                unsafe { execute(s, instruction, buffers, height, open) };
            }
            rows -= height;
            for buffer in &mut buffers[..region.operands.len()] {
                if std::ptr::eq(buffer.picks, IN_ORDER.as_ptr()) {
                    buffer.base = buffer.base.wrapping_add(height * buffer.stride);
                } else {
                    buffer.picks = buffer.picks.wrapping_add(height);
                }
            }
        }
    }
}
