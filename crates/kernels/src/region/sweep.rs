//! Executing one instruction on one tile. The loop that does so is called a *sweep*.
//!
//! Each opcode's sweep is a small function of its own, so that its loop has all the registers to itself.

use pulp::{Simd, WithSimd};

use super::{Arithmetic, Instruction, Location, Map, Opcode};
use crate::ReduceOp;
use crate::reduce::Reducer;
use crate::simd::{MAX_LANES, SimdExt};
use crate::vectors::Vectors;

pub(super) const MAX_TILE_ROWS: usize = 32;
/// The number of vectors in each iteration of a sweep's main loop.
const UNROLL: usize = 4;
/// The number of floats in a row of a splat. It is enough for one iteration of the main loop, so a
/// splat is loaded just like any other value.
pub(super) const SPLAT_WIDTH: usize = UNROLL * MAX_LANES;

/// The address of each row of the current tile in one buffer.
pub(super) type RowPointers = [*mut u8; MAX_TILE_ROWS];

/// A [`Location`], resolved for the current tile.
#[derive(Clone, Copy)]
struct TileOperand<'a> {
    rows: &'a RowPointers,
    /// The first column, counted in floats. Buffers of booleans always have an offset of zero.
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
        TileOperand { rows: &self.buffers[buffer], offset, advance_mask: if splat { 0 } else { usize::MAX } }
    }
}

/// Executes `instruction` on `rows` rows.
///
/// # Safety
/// Each of its locations must have that many rows and, unless it is a splat, the instruction's width.
/// A splat must have [`SPLAT_WIDTH`] floats per row. The target must be writable, and padded to whole
/// vectors if the instruction says so.
#[inline(always)]
pub(super) unsafe fn execute<S: Simd>(
    s: S,
    instruction: &Instruction,
    buffers: &[RowPointers],
    rows: usize,
    dynamic_widths: &[usize],
) {
    let cols = instruction.width.map_or(UNROLL * S::F32_LANES, |width| width.resolve(dynamic_widths));
    let on_tile = TileInstruction { instruction, buffers, rows, cols };

    // `sweep!(a 0, b 1 => a + b)` defines and runs a sweep that binds `a` and `b` to sources 0 and 1.
    // It is a macro because a closure would lose the target features.
    macro_rules! sweep {
        ($($x:ident $index:literal),+ $(; $opcode:ident)? => $result:expr) => {{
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
                    $(let $opcode = instruction.opcode;)?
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
            Map::PerLane(_) => sweep!(a 0, b 1; opcode => match opcode {
                Opcode::Map(Map::PerLane(function)) => a.per_lane(b, function),
                _ => unreachable!("the opcode chose this sweep"),
            }),
            Map::Equal => sweep!(a 0, b 1 => a.select_eq(b, a.constant(1.0), a.constant(0.0))),
            Map::NotEqual => sweep!(a 0, b 1 => a.select_eq(b, a.constant(0.0), a.constant(1.0))),
            Map::Less => sweep!(a 0, b 1 => a.select_lt(b, a.constant(1.0), a.constant(0.0))),
            Map::LessEqual => sweep!(a 0, b 1 => a.select_le(b, a.constant(1.0), a.constant(0.0))),
            Map::Select => sweep!(c 0, a 1, b 2 => c.select_eq(c.constant(0.0), b, a)),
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
        Opcode::Splat | Opcode::FromBool | Opcode::ToBool => s.run(Convert(on_tile)),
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

/// Executes the instructions that only change how a value is stored.
struct Convert<'a>(TileInstruction<'a>);

impl WithSimd for Convert<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let Convert(on_tile @ TileInstruction { instruction, rows, cols, .. }) = self;
        let (target, source) = (on_tile.resolve(instruction.target), on_tile.resolve(instruction.sources[0]));
        for row in 0..rows {
            let (from, to) = (source.row(row), target.row(row));
            // SAFETY: every access is to the first `cols` elements of a row, or to the row of a splat.
            unsafe {
                match instruction.opcode {
                    Opcode::Splat => Vectors::<S, UNROLL>::splat(s, *from).store(to),
                    Opcode::FromBool => (0..cols).for_each(|col| *to.add(col) = f32::from(*from.cast::<u8>().add(col))),
                    // The remaining opcode is `ToBool`.
                    _ if source.advance_mask == 0 => to.cast::<u8>().write_bytes(u8::from(*from != 0.0), cols),
                    _ => (0..cols).for_each(|col| *to.cast::<u8>().add(col) = u8::from(*from.add(col) != 0.0)),
                }
            }
        }
    }
}
