//! The product of a few rows and a block of the right operand, in strips of tiles.

use std::ops::Range;

use pulp::Simd;

use super::pack::Pack;
use super::tile::{Strip, TILE_ROWS, panel_width};
use super::{Operand, PrefetchQueue, RightOperand, packed_width};
use crate::View;

/// The most rows of a group.
pub(super) const MAX_GROUP: usize = 11 * TILE_ROWS;
/// With no more rows than this, packing a row-major operand costs more than it saves.
const FEW_ROWS: usize = 2 * TILE_ROWS;

/// A block of the right operand, ready for tiles.
pub(super) enum Panels<'a> {
    /// Packed to `depth`, of which the block is the range `rows`.
    Packed { data: &'a [f32], depth: usize, rows: Range<usize> },
    /// Likewise, where what follows each panel in memory is used next, and is not in cache.
    Streamed { data: &'a [f32], depth: usize, rows: Range<usize> },
    /// Row-major, and a whole number of vectors wide.
    InPlace(View<'a>),
}

impl<'a> Panels<'a> {
    /// Prepares the rows `ks` of `b` for a left operand of `users` rows.
    #[inline(always)]
    pub(super) fn new<S: Simd>(
        s: S,
        b: RightOperand<'a>,
        ks: Range<usize>,
        users: usize,
        scratch: &'a mut crate::AlignedBytes,
    ) -> Self {
        let [depth, cols] = b.shape();
        match b {
            RightOperand::Packed(data, _) | RightOperand::PackedCold(data, _) => {
                Panels::Packed { data, depth, rows: ks }
            }
            RightOperand::Unpacked(b) if users <= FEW_ROWS && !b.transposed && cols % S::F32_LANES == 0 => {
                Panels::InPlace(b.view.rows(ks))
            }
            RightOperand::Unpacked(b) => {
                let data = scratch.floats(ks.len() * packed_width(cols));
                s.vectorize(Pack(b.rows(ks.clone()), data));
                Panels::Packed { data, depth: ks.len(), rows: 0..ks.len() }
            }
        }
    }

    /// The address and row step of `depth` rows of `width` floats, from column `left`.
    #[inline(always)]
    fn panel(&self, left: usize, width: usize, depth: usize) -> (*const f32, usize) {
        match self {
            Panels::Packed { data, depth: full, rows } | Panels::Streamed { data, depth: full, rows } => {
                (data[left * full + rows.start * width..][..depth * width].as_ptr(), width)
            }
            Panels::InPlace(view) => {
                let panel = view.rows(0..depth).cols(left..left + width);
                (panel.base.cast(), panel.float_stride())
            }
        }
    }
}

/// Room for the address of each row of a group.
pub(super) struct Starts {
    a: [*const f32; MAX_GROUP],
    c: [*mut f32; MAX_GROUP],
}

// SAFETY: each group rewrites the addresses before it uses them.
unsafe impl Send for Starts {}

impl Default for Starts {
    fn default() -> Self {
        Self { a: [std::ptr::null(); MAX_GROUP], c: [std::ptr::null_mut(); MAX_GROUP] }
    }
}

/// Computes `c = a · b`, or continues the sums in `c`.
#[inline(always)]
pub(super) fn multiply_group<S: Simd>(
    s: S,
    a: Operand<'_>,
    b: &Panels<'_>,
    c: View<'_>,
    resume: bool,
    starts: &mut Starts,
    prefetch_queue: &mut PrefetchQueue,
) {
    let [rows, depth] = a.shape();
    let a_step = if a.transposed { a.view.float_stride() } else { 1 };
    let Starts { a: a_rows, c: c_rows } = starts;
    for i in 0..rows {
        a_rows[i] = if a.transposed { a.view.base.cast::<f32>().wrapping_add(i) } else { a.view.row(i).cast() };
        c_rows[i] = c.row(i).cast();
    }
    for left in (0..c.cols).step_by(panel_width::<S>()) {
        let cols = panel_width::<S>().min(c.cols - left);
        let streams = matches!(b, Panels::Streamed { .. });
        let (b, b_step) = b.panel(left, cols.next_multiple_of(S::F32_LANES), depth);
        let strip =
            Strip { cols, depth, a: &a_rows[..rows], a_step, b, b_step, c: &c_rows[..rows], left, resume, streams };
        // SAFETY: the rows of `a` come from its view and hold `depth` elements. `Panels::panel`
        // checked the extent of `b`. `c` is writable, and has these rows and columns.
        unsafe { strip.run(s, prefetch_queue) };
    }
}
