//! The GEMM macrokernel. It multiplies a *group* of rows of the left operand by a block of the right
//! operand, one panel at a time.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::microkernel::{PanelPrefetch, Strip, TILE_ROWS, panel_width};
use super::{Operand, PrefetchQueue, RightOperand, Scratch, narrow, pack, packed_width};
use crate::{AlignedBytes, Isa, View};

/// The maximum number of rows in a group.
pub(super) const MAX_GROUP_ROWS: usize = 11 * TILE_ROWS;
/// If the left operand has no more rows than this, packing a row-major right operand costs more
/// than it saves.
const MAX_ROWS_WITHOUT_PACKING: usize = 2 * TILE_ROWS;

/// A block of the right operand, in a layout that the microkernel can read.
pub(super) enum Panels<'a> {
    /// The range `rows` of a packed matrix that has `depth` rows in all.
    Packed { data: &'a [f32], depth: usize, rows: Range<usize>, prefetch: Prefetch },
    /// A row-major matrix that is a whole number of vectors wide.
    InPlace(View<'a>),
}

/// What is prefetched while a panel is multiplied, because it is used later and is probably not in cache.
#[derive(Clone, Copy)]
pub(crate) enum Prefetch {
    Nothing,
    /// The memory after the panel.
    Following,
    /// The same panel of another matrix with the same layout, whose elements may have another size.
    Other {
        address: usize,
        element_size: usize,
    },
}

impl<'a> Panels<'a> {
    /// Prepares some rows of `b`, packing them into `scratch` if that pays for a left operand with
    /// `a_rows` rows.
    #[inline]
    pub(super) fn new(
        isa: Isa,
        b: RightOperand<'a>,
        rows: Range<usize>,
        a_rows: usize,
        scratch: &'a mut AlignedBytes,
    ) -> Self {
        let [depth, cols] = b.shape();
        match b {
            RightOperand::Packed(data, _) | RightOperand::PackedCold(data, _) => {
                Panels::Packed { data, depth, rows, prefetch: Prefetch::Nothing }
            }
            RightOperand::Unpacked(b)
                if a_rows <= MAX_ROWS_WITHOUT_PACKING && !b.transposed && cols.is_multiple_of(isa.lanes()) =>
            {
                Panels::InPlace(b.view.rows(rows))
            }
            RightOperand::Narrow(b) => {
                let depth = rows.len();
                let data = scratch.floats(depth * packed_width(cols));
                narrow::widen(isa, b, rows, data);
                Panels::Packed { data, depth, rows: 0..depth, prefetch: Prefetch::Nothing }
            }
            RightOperand::Unpacked(b) | RightOperand::AllowingBf16(b) => {
                let depth = rows.len();
                let data = scratch.floats(depth * packed_width(cols));
                pack(isa, b.rows(rows), data);
                Panels::Packed { data, depth, rows: 0..depth, prefetch: Prefetch::Nothing }
            }
        }
    }

    /// What a strip prefetches, once it has its panel.
    #[inline(always)]
    fn prefetch_for(&self, strip: &Strip<'_>) -> Option<PanelPrefetch> {
        let Panels::Packed { prefetch, depth, .. } = *self else { return None };
        let (address, element_size) = match prefetch {
            Prefetch::Nothing => return None,
            Prefetch::Following => (strip.b.wrapping_add(strip.depth * strip.b_stride).addr(), size_of::<f32>()),
            Prefetch::Other { address, element_size } => {
                (address + strip.first_col * depth * element_size, element_size)
            }
        };
        Some(PanelPrefetch { address, stride: strip.b_stride * element_size })
    }

    /// Returns the address and row stride of the panel that starts at column `first_col`, after
    /// checking that it has `depth` rows of `width` floats.
    #[inline(always)]
    fn panel(&self, first_col: usize, width: usize, depth: usize) -> (*const f32, usize) {
        match self {
            Panels::Packed { data, depth: full_depth, rows, .. } => {
                (data[first_col * full_depth + rows.start * width..][..depth * width].as_ptr(), width)
            }
            Panels::InPlace(view) => {
                let panel = view.rows(0..depth).cols(first_col..first_col + width);
                (panel.base.cast(), panel.float_stride())
            }
        }
    }
}

/// Scratch space for the address of each row of a group, in the left operand and in the result.
pub(super) struct RowPointers {
    a: [*const f32; MAX_GROUP_ROWS],
    c: [*mut f32; MAX_GROUP_ROWS],
}

// SAFETY: each group rewrites the addresses before it uses them.
unsafe impl Send for RowPointers {}

impl Default for RowPointers {
    fn default() -> Self {
        Self { a: [std::ptr::null(); MAX_GROUP_ROWS], c: [std::ptr::null_mut(); MAX_GROUP_ROWS] }
    }
}

/// Computes `c = a · b`, or `c += a · b` if `accumulate` is set. `c` must be writable.
#[inline(always)]
pub(super) fn multiply_group(
    isa: Isa,
    a: Operand<'_>,
    b: &Panels<'_>,
    c: View<'_>,
    accumulate: bool,
    row_pointers: &mut RowPointers,
    queue: &mut PrefetchQueue,
) {
    let [rows, depth] = a.shape();
    let a_stride = if a.transposed { a.view.float_stride() } else { 1 };
    for i in 0..rows {
        row_pointers.a[i] = if a.transposed { a.view.base.cast::<f32>().wrapping_add(i) } else { a.view.row(i).cast() };
        row_pointers.c[i] = c.row(i).cast();
    }
    let mut strip = Strip {
        depth,
        a: &row_pointers.a[..rows],
        a_stride,
        c: &row_pointers.c[..rows],
        accumulate,
        // These are set for each panel.
        first_col: 0,
        cols: 0,
        b: std::ptr::null(),
        b_stride: 0,
        next_panel: None,
    };
    isa.with_token(PanelLoop { strip: &mut strip, b, cols: c.cols, queue });
}

/// A small packed matrix that has room for `depth` rows, of which a matmul may use only the first few.
#[derive(Clone, Copy)]
pub(crate) struct PackedRows<'a> {
    pub(crate) data: &'a [f32],
    pub(crate) depth: usize,
    pub(crate) prefetch: Prefetch,
}

impl PackedRows<'_> {
    /// Computes `c = a · self`, or `c += a · self` if `accumulate` is set, for a single group of rows.
    pub(crate) fn multiply(self, isa: Isa, a: View<'_>, c: View<'_>, accumulate: bool, scratch: &mut Scratch) {
        assert!(
            c.writable && c.kind == a.kind && a.rows == c.rows && a.cols <= self.depth,
            "the operands do not match"
        );
        let panels = Panels::Packed { data: self.data, depth: self.depth, rows: 0..a.cols, prefetch: self.prefetch };
        let Scratch { row_pointers, prefetch_queue, .. } = scratch;
        multiply_group(isa, Operand::new(a, false), &panels, c, accumulate, row_pointers, prefetch_queue);
    }
}

/// Runs the microkernel on each panel of `b`. Only [`multiply_group`] constructs this.
struct PanelLoop<'a, 's> {
    strip: &'a mut Strip<'s>,
    b: &'a Panels<'a>,
    cols: usize,
    queue: &'a mut PrefetchQueue,
}

impl WithSimd for PanelLoop<'_, '_> {
    type Output = ();

    /// The microkernels are instantiated in every codegen unit that calls them directly, so inlining
    /// this would compile them several times.
    #[inline(never)]
    fn with_simd<S: Simd>(self, s: S) {
        let PanelLoop { strip, b, cols, queue } = self;
        for first_col in (0..cols).step_by(panel_width::<S>()) {
            strip.first_col = first_col;
            strip.cols = panel_width::<S>().min(cols - first_col);
            (strip.b, strip.b_stride) = b.panel(first_col, strip.cols.next_multiple_of(S::F32_LANES), strip.depth);
            strip.next_panel = b.prefetch_for(strip);
            // SAFETY: the rows of `a` come from its view and hold `depth` elements. `Panels::panel`
            // checked the extent of `b`. `c` is writable, and has these rows and columns.
            unsafe { strip.run(s, queue) };
        }
    }
}
