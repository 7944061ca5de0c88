//! Executing one instruction on one tile. The loop that does so is called a *sweep*.
//!
//! Each opcode's sweep is a small function of its own, so that its loop has all the registers to itself.

use pulp::{Simd, WithSimd};

use super::{Arithmetic, Instruction, Location, Map, Opcode};
use crate::element::with_bits;
use crate::lanewise::{self, reduce_loop, splat_len};
use crate::reduce::Reducer;
use crate::simd::{MAX_LANES, SimdExt};
use crate::vectors::Vectors;
use crate::{ElementKind, Isa, ReduceOp};

pub(super) const MAX_TILE_ROWS: usize = 32;
/// The number of vectors in each iteration of a sweep's main loop.
const UNROLL: usize = 4;
/// The most elements in a row of a splat. It is enough for one iteration of the main loop, so a
/// splat is loaded just like any other value.
pub(super) const SPLAT_WIDTH: usize = UNROLL * MAX_LANES;

/// Rows up to this width are reduced from left to right, as they are when a region runs by columns.
pub(super) const NARROW_WIDTH: usize = 7;

/// The address of each row of the current tile in one buffer.
pub(super) type RowPointers = [*mut u8; MAX_TILE_ROWS];

/// A [`Location`], resolved for the current tile.
#[derive(Clone, Copy)]
struct TileOperand<'a> {
    rows: &'a RowPointers,
    /// The first column, counted in floats.
    offset: usize,
    /// See [`Cursor::advance_mask`].
    advance_mask: usize,
}

impl TileOperand<'_> {
    #[inline(always)]
    fn row(self, row: usize) -> *mut f32 {
        // The remainder changes nothing, but avoids a bounds check.
        self.rows[row % MAX_TILE_ROWS].cast::<f32>().wrapping_add(self.offset)
    }

    #[inline(always)]
    fn cursor(self, row: usize) -> Cursor {
        Cursor { address: self.row(row), advance_mask: self.advance_mask }
    }
}

/// Reads one row of a source from left to right.
struct Cursor {
    address: *mut f32,
    /// All ones if the address advances with the column, and zero for a splat.
    advance_mask: usize,
}

impl Cursor {
    /// Loads the next `N` vectors.
    ///
    /// # Safety
    /// `N` vectors must be readable at the current address.
    #[inline(always)]
    unsafe fn next<S: Simd, const N: usize>(&mut self, s: S) -> Vectors<S, N> {
        // SAFETY: the caller guarantees the memory.
        let loaded = unsafe { Vectors::load(s, self.address) };
        self.address = self.address.wrapping_add((N * S::F32_LANES) & self.advance_mask);
        loaded
    }
}

/// An instruction with the tile that it is to run on. Only [`execute`] constructs this.
#[derive(Clone, Copy)]
struct TileInstruction<'a> {
    instruction: &'a Instruction,
    buffers: &'a [RowPointers],
    rows: usize,
    cols: usize,
}

impl<'a> TileInstruction<'a> {
    #[inline(always)]
    fn resolve(self, location: Location) -> TileOperand<'a> {
        let Location { buffer, offset, splat } = location;
        // An instruction on splats alone may write over one of them, so it must not read the first elements again.
        let repeats = splat && self.instruction.width.is_some();
        TileOperand { rows: &self.buffers[buffer], offset, advance_mask: if repeats { 0 } else { usize::MAX } }
    }

    /// The operands as the loops for other kinds take them.
    #[inline(always)]
    fn tile(self) -> lanewise::Tile<'a> {
        let rows_at = |location: Location| {
            let TileOperand { rows, offset, advance_mask } = self.resolve(location);
            lanewise::Rows { addresses: rows, offset, advance_mask }
        };
        let Instruction { target, sources: [a, b, c, _], .. } = *self.instruction;
        let sources = [rows_at(a), rows_at(b), rows_at(c)];
        lanewise::Tile { target: rows_at(target), sources, rows: self.rows, cols: self.cols }
    }
}

/// Whether an operation on `f32` has a sweep.
pub(super) fn has_sweep(op: Map) -> bool {
    use Map::*;

    matches!(op, Copy | Neg | Abs | Exp | ExpM1 | Log | Ln1p | Erf | Sqrt | Tanh | Sigmoid | Relu)
        || matches!(op, Add | Sub | Mul | Div | Max | Min | Select)
        || op.is_comparison()
}

/// Executes `instruction` on these numbers of rows and columns.
///
/// # Safety
/// Each of its locations must have that many rows and, unless it is a splat, that many columns.
/// A splat must have [`SPLAT_WIDTH`] elements per row. The elements must be aligned, and of the kinds that the opcode
/// was chosen for. The target must be writable, and padded to whole vectors if the instruction says so.
#[inline(always)]
pub(super) unsafe fn execute<S: Simd>(
    s: S,
    isa: Isa,
    instruction: &Instruction,
    buffers: &[RowPointers],
    [rows, cols]: [usize; 2],
) {
    let on_tile = TileInstruction { instruction, buffers, rows, cols };

    // `sweep!(a 0, b 1 => a + b)` defines and runs a sweep that binds `a` and `b` to sources 0 and 1.
    // It is a macro because a closure would lose the target features.
    macro_rules! sweep {
        ($($x:ident $index:literal),+ => $result:expr) => {{
            /// Rows that are too narrow for the unrolled loop use a copy without it, which starts faster.
            /// The portable fallback uses that copy for all rows.
            struct Sweep<'a, const UNROLLED: bool>(TileInstruction<'a>);

            impl<const UNROLLED: bool> WithSimd for Sweep<'_, UNROLLED> {
                type Output = ();

                #[inline(always)]
                fn with_simd<S: Simd>(self, s: S) {
                    let Sweep(on_tile @ TileInstruction { instruction, rows, cols, .. }) = self;
                    let lanes = S::F32_LANES;
                    let target = on_tile.resolve(instruction.target);
                    let is_padded = instruction.is_padded;
                    $(let $x = on_tile.resolve(instruction.sources[$index]);)+
                    let single_vectors = if S::IS_PORTABLE { cols / lanes } else { cols / lanes % UNROLL };
                    for row in 0..rows {
                        let mut to = target.row(row);
                        $(let mut $x = $x.cursor(row);)+
                        // SAFETY: every access is to the first `cols` columns of a row of the tile, to the
                        // row of a splat, or to padding. The caller of `execute` guarantees all of these.
                        unsafe {
                            if UNROLLED {
                                for _ in 0..cols / (UNROLL * lanes) {
                                    $(let $x = $x.next::<S, UNROLL>(s);)+
                                    ($result).store(to);
                                    to = to.add(UNROLL * lanes);
                                }
                                if cols.is_multiple_of(UNROLL * lanes) {
                                    continue;
                                }
                            }
                            for _ in 0..single_vectors {
                                $(let $x = $x.next::<S, 1>(s);)+
                                ($result).store(to);
                                to = to.add(lanes);
                            }
                            if !cols.is_multiple_of(lanes) {
                                $(let $x = Vectors::load_masked(s, s.prefix_mask(cols % lanes), $x.address);)+
                                let tail = $result;
                                if is_padded { tail.store(to) } else { tail.store_prefix(cols % lanes, to) }
                            }
                        }
                    }
                }
            }
            if S::IS_PORTABLE || cols < UNROLL * S::F32_LANES {
                s.run(Sweep::<false>(on_tile))
            } else {
                s.run(Sweep::<true>(on_tile))
            }
        }};
    }
    macro_rules! fused {
        ($outer:expr, $inner:tt) => {
            match $outer {
                Arithmetic::Add => sweep!(a 0, b 1, c 2 => (a $inner b) + c),
                Arithmetic::Sub => sweep!(a 0, b 1, c 2 => (a $inner b) - c),
                Arithmetic::ReverseSub => sweep!(a 0, b 1, c 2 => c - (a $inner b)),
                Arithmetic::Mul => sweep!(a 0, b 1, c 2 => (a $inner b) * c),
                Arithmetic::Div => sweep!(a 0, b 1, c 2 => (a $inner b) / c),
            }
        };
    }

    match instruction.opcode {
        Opcode::Map(op) => match op {
            Map::Copy => sweep!(x 0 => x),
            Map::Neg => sweep!(x 0 => -x),
            Map::Abs => sweep!(x 0 => x.abs()),
            Map::Exp => sweep!(x 0 => x.exp()),
            Map::ExpM1 => sweep!(x 0 => x.exp_m1()),
            Map::Log => sweep!(x 0 => x.log()),
            Map::Ln1p => sweep!(x 0 => x.ln_1p()),
            Map::Erf => sweep!(x 0 => x.erf()),
            Map::Sqrt => sweep!(x 0 => x.sqrt()),
            Map::Tanh => sweep!(x 0 => x.tanh()),
            Map::Sigmoid => sweep!(x 0 => x.sigmoid()),
            Map::Relu => sweep!(x 0 => x.clamp_min(0.0)),
            Map::Add => sweep!(a 0, b 1 => a + b),
            Map::Sub => sweep!(a 0, b 1 => a - b),
            Map::Mul => sweep!(a 0, b 1 => a * b),
            Map::Div => sweep!(a 0, b 1 => a / b),
            Map::Max => sweep!(a 0, b 1 => a.max(b)),
            Map::Min => sweep!(a 0, b 1 => a.min(b)),
            Map::Equal => sweep!(a 0, b 1 => a.select_eq(b, a.constant(1.0), a.constant(0.0))),
            Map::NotEqual => sweep!(a 0, b 1 => a.select_eq(b, a.constant(0.0), a.constant(1.0))),
            Map::Less => sweep!(a 0, b 1 => a.select_lt(b, a.constant(1.0), a.constant(0.0))),
            Map::LessEqual => sweep!(a 0, b 1 => a.select_le(b, a.constant(1.0), a.constant(0.0))),
            Map::Select => sweep!(c 0, a 1, b 2 => c.select_eq(c.constant(0.0), b, a)),
            _ => unreachable!("{op:?} has no sweep"),
        },
        // SAFETY: the caller guarantees the tile.
        Opcode::Loop(run) => unsafe { run(isa, &on_tile.tile()) },
        // SAFETY: the caller guarantees the tile, and the target of a reduction is a splat.
        Opcode::Reduce(op) if instruction.kind != ElementKind::F32 => unsafe {
            reduce_loop(op, instruction.kind)(isa, &on_tile.tile());
        },
        Opcode::Fused { inner: Arithmetic::Add, outer } => fused!(outer, +),
        Opcode::Fused { inner: Arithmetic::Sub, outer } => fused!(outer, -),
        Opcode::Fused { inner: Arithmetic::Mul, outer } => fused!(outer, *),
        Opcode::Fused { inner: Arithmetic::Div, outer } => fused!(outer, /),
        Opcode::Fused { inner: Arithmetic::ReverseSub, .. } => unreachable!("only an outer operation is reversed"),
        Opcode::SumOfProducts => sweep!(a 0, b 1, c 2, d 3 => a * b + c * d),
        Opcode::Reduce(ReduceOp::Sum) => s.run(ReduceEachRow::<true, false>(on_tile)),
        Opcode::Reduce(ReduceOp::Max) => s.run(ReduceEachRow::<false, false>(on_tile)),
        Opcode::Dot => s.run(ReduceEachRow::<true, true>(on_tile)),
        Opcode::Splat => s.run(Splat(on_tile)),
    }
}

/// Reduces each row of a source, or of the elementwise product of two sources if `IS_DOT` is set.
/// The order of the operations depends only on the width.
struct ReduceEachRow<'a, const IS_SUM: bool, const IS_DOT: bool>(TileInstruction<'a>);

impl<const IS_SUM: bool, const IS_DOT: bool> WithSimd for ReduceEachRow<'_, IS_SUM, IS_DOT> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        /// The number of columns that are reduced before they are combined with the total. This keeps
        /// very long sums accurate.
        const BLOCK_COLS: usize = 4096;

        let ReduceEachRow(on_tile @ TileInstruction { instruction, rows, cols, .. }) = self;
        let lanes = S::F32_LANES;
        let identity = Reducer::<IS_SUM>::identity::<S, 1>(s);
        let combine = Reducer::<IS_SUM>::combine::<S, 1>;
        let target = on_tile.resolve(instruction.target);
        let (a, b) = (on_tile.resolve(instruction.sources[0]), on_tile.resolve(instruction.sources[1]));
        for row in 0..rows {
            if cols <= NARROW_WIDTH {
                let mut total = if IS_SUM { ReduceOp::Sum } else { ReduceOp::Max }.identity();
                for col in 0..cols {
                    // SAFETY: the column is in the row, and a splat has at least as many elements.
                    let term = unsafe { *a.row(row).add(col) * if IS_DOT { *b.row(row).add(col) } else { 1.0 } };
                    let keeps_total = total > term || total.is_nan();
                    total =
                        if IS_SUM { total + term } else { std::hint::select_unpredictable(keeps_total, total, term) };
                }
                // SAFETY: the target is a splat.
                unsafe { Vectors::<S, UNROLL>::splat(s, total).store(target.row(row)) };
                continue;
            }
            let mut total = identity;
            let mut col = 0;
            let (mut a, mut b) = (a.cursor(row), b.cursor(row));
            // Loads from the first source, and for a dot product multiplies by the same load from the second.
            macro_rules! term {
                (|$cursor:ident| $load:expr) => {{
                    let $cursor = &mut a;
                    let first = $load;
                    let $cursor = &mut b;
                    if IS_DOT { first * $load } else { first }
                }};
            }
            // SAFETY: each load is from a splat, or ends before `cols`, or is masked there.
            unsafe {
                while col + UNROLL * lanes <= cols {
                    let end = cols.min(col + BLOCK_COLS);
                    let mut partial = Reducer::<IS_SUM>::identity::<S, UNROLL>(s);
                    while col + UNROLL * lanes <= end {
                        partial = Reducer::<IS_SUM>::combine(partial, term!(|cursor| cursor.next(s)));
                        col += UNROLL * lanes;
                    }
                    let [a, b, c, d] = partial.vectors.map(|vector| Vectors { s, vectors: [vector] });
                    total = combine(total, combine(combine(a, b), combine(c, d)));
                }
                for _ in 0..(cols - col) / lanes {
                    total = combine(total, term!(|cursor| cursor.next(s)));
                }
                if !cols.is_multiple_of(lanes) {
                    let mask = s.prefix_mask(cols % lanes);
                    let [tail] = term!(|cursor| Vectors::load_masked(s, mask, cursor.address)).vectors;
                    total = combine(total, Vectors { s, vectors: [s.select_f32s(mask, tail, identity.vectors[0])] });
                }
            }
            let total = if IS_SUM {
                s.reduce_sum_f32s(total.vectors[0])
            } else {
                // The hardware's horizontal maximum can drop a NaN, so NaNs are found with a separate sum.
                let nans = s.reduce_sum_f32s(total.select_eq(total, total.constant(0.0), total).vectors[0]);
                if nans.is_nan() { nans } else { s.reduce_max_f32s(total.vectors[0]) }
            };
            // SAFETY: the target is a splat.
            unsafe { Vectors::<S, UNROLL>::splat(s, total).store(target.row(row)) };
        }
    }
}

/// Makes a splat of the first element of each row.
struct Splat<'a>(TileInstruction<'a>);

impl WithSimd for Splat<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let lanewise::Tile { target, sources: [source, ..], rows, .. } = self.0.tile();
        with_bits!(self.0.instruction.kind.size(), T => {
            for row in 0..rows {
                // SAFETY: the source has a column, and the target is a splat.
                unsafe {
                    let element = source.row::<T>(row).read();
                    std::slice::from_raw_parts_mut(target.row(row), splat_len::<S>()).fill(element);
                }
            }
        });
    }
}
