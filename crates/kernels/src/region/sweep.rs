//! Executing one instruction on one tile.
//!
//! Each opcode is a small function of its own, so that its loop has all the registers to itself.

use pulp::{Simd, WithSimd};

use super::{Instruction, Link, Map, Opcode, Place};
use crate::ReduceOp;
use crate::lanes::{Lanes, MAX_LANES};
use crate::wide::Wide;

pub(super) const MAX_TILE_ROWS: usize = 32;
/// The vectors in each round of a sweep's main loop.
const UNROLL: usize = 4;
/// The floats in a row of a splat, which can thus be loaded just like a round of any other value.
pub(super) const SPLAT_WIDTH: usize = UNROLL * MAX_LANES;

/// The address of each row of the current tile of an operand, constant or register.
pub(super) type Rows = [*mut u8; MAX_TILE_ROWS];

/// A place in the current tile.
#[derive(Clone, Copy)]
struct Cursor<'a> {
    rows: &'a Rows,
    /// Only floats are ever at an offset.
    offset: usize,
    /// All ones if the address advances with the column, and zero for a splat.
    advance: usize,
}

impl Cursor<'_> {
    #[inline(always)]
    fn row(self, row: usize) -> *mut f32 {
        self.rows[row % MAX_TILE_ROWS].cast::<f32>().wrapping_add(self.offset)
    }
}

/// Loads from an address, and moves that on as far as its mask of [`Cursor::advance`] lets it.
///
/// # Safety
/// `N` vectors must be readable there.
#[inline(always)]
unsafe fn next<S: Simd, const N: usize>(s: S, (from, advance): &mut (*mut f32, usize)) -> Wide<S, N> {
    // SAFETY: the caller's obligation.
    let loaded = unsafe { Wide::load(s, *from) };
    *from = from.wrapping_add((N * S::F32_LANES) & *advance);
    loaded
}

/// An instruction with the tile that it is to run on. Only [`execute`] makes one.
#[derive(Clone, Copy)]
struct Work<'a> {
    instruction: &'a Instruction,
    buffers: &'a [Rows],
    rows: usize,
    cols: usize,
}

impl<'a> Work<'a> {
    #[inline(always)]
    fn cursor(self, Place { buffer, offset, splat }: Place) -> Cursor<'a> {
        Cursor { rows: &self.buffers[buffer], offset, advance: if splat { 0 } else { usize::MAX } }
    }
}

/// Executes `instruction` on `rows` rows.
///
/// # Safety
/// Each of its places must have that many rows and, unless it is a splat, the instruction's width.
/// A splat must have [`SPLAT_WIDTH`] floats per row. The target must be writable, and padded to whole
/// vectors if the instruction says so.
#[inline(always)]
pub(super) unsafe fn execute<S: Simd>(s: S, instruction: &Instruction, buffers: &[Rows], rows: usize, open: &[usize]) {
    let cols = instruction.width.map_or(UNROLL * S::F32_LANES, |width| width.resolve(open));
    let work = Work { instruction, buffers, rows, cols };

    // Macros rather than functions of closures, which would lose the target features.
    macro_rules! sweep {
        ($($x:ident $index:literal),+ $(; $opcode:ident)? => $result:expr) => {{
            /// Rows too narrow for the main loop have their own copy, which is spared setting that up.
            struct Sweep<'a, const IS_WIDE: bool>(Work<'a>);

            impl<const IS_WIDE: bool> WithSimd for Sweep<'_, IS_WIDE> {
                type Output = ();

                #[inline(always)]
                fn with_simd<S: Simd>(self, s: S) {
                    let work @ Work { instruction, rows, cols, .. } = self.0;
                    let (lanes, target, is_padded) = (S::F32_LANES, work.cursor(instruction.target), instruction.is_padded);
                    $(let $x = work.cursor(instruction.sources[$index]);)+
                    $(let $opcode = instruction.opcode;)?
                    for row in 0..rows {
                        let mut to = target.row(row);
                        $(let mut $x = ($x.row(row), $x.advance);)+
                        // SAFETY: every access is to the first `cols` columns of a row of the tile, the
                        // row of a splat, or padding, for all of which the caller of `execute` vouches.
                        unsafe {
                            for _ in 0..if IS_WIDE { cols / (UNROLL * lanes) } else { 0 } {
                                $(let $x = next::<S, UNROLL>(s, &mut $x);)+
                                ($result).store(to);
                                to = to.add(UNROLL * lanes);
                            }
                            if IS_WIDE && cols.is_multiple_of(UNROLL * lanes) {
                                continue;
                            }
                            for _ in 0..cols / lanes % UNROLL {
                                $(let $x = next::<S, 1>(s, &mut $x);)+
                                ($result).store(to);
                                to = to.add(lanes);
                            }
                            if !cols.is_multiple_of(lanes) {
                                $(let $x = Wide::load_masked(s, s.first_lanes(cols % lanes), $x.0);)+
                                let end = $result;
                                if is_padded { end.store(to) } else { end.store_first(cols % lanes, to) }
                            }
                        }
                    }
                }
            }
            if cols < UNROLL * S::F32_LANES { s.vectorize(Sweep::<false>(work)) } else { s.vectorize(Sweep::<true>(work)) }
        }};
    }
    macro_rules! chain {
        ($outer:expr, $inner:tt) => {
            match $outer {
                Link::Add => sweep!(a 0, b 1, c 2 => (a $inner b) + c),
                Link::Sub => sweep!(a 0, b 1, c 2 => (a $inner b) - c),
                Link::SubFrom => sweep!(a 0, b 1, c 2 => c - (a $inner b)),
                Link::Mul => sweep!(a 0, b 1, c 2 => (a $inner b) * c),
                Link::Div => sweep!(a 0, b 1, c 2 => (a $inner b) / c),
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
            Map::Relu => sweep!(x 0 => x.at_least(0.0)),
            Map::Add => sweep!(a 0, b 1 => a + b),
            Map::Sub => sweep!(a 0, b 1 => a - b),
            Map::Mul => sweep!(a 0, b 1 => a * b),
            Map::Div => sweep!(a 0, b 1 => a / b),
            Map::Max => sweep!(a 0, b 1 => a.max(b)),
            Map::Min => sweep!(a 0, b 1 => a.min(b)),
            Map::PerLane(_) => sweep!(a 0, b 1; opcode => match opcode {
                Opcode::Map(Map::PerLane(function)) => a.by_lane(b, function),
                _ => unreachable!("the opcode chose this sweep"),
            }),
            Map::Equal => sweep!(a 0, b 1 => a.if_equal(b, a.all(1.0), a.all(0.0))),
            Map::NotEqual => sweep!(a 0, b 1 => a.if_equal(b, a.all(0.0), a.all(1.0))),
            Map::Less => sweep!(a 0, b 1 => a.if_less(b, a.all(1.0), a.all(0.0))),
            Map::LessEqual => sweep!(a 0, b 1 => a.if_at_most(b, a.all(1.0), a.all(0.0))),
            Map::Select => sweep!(c 0, a 1, b 2 => c.if_equal(c.all(0.0), b, a)),
        },
        Opcode::Chain { inner: Link::Add, outer } => chain!(outer, +),
        Opcode::Chain { inner: Link::Sub, outer } => chain!(outer, -),
        Opcode::Chain { inner: Link::Mul, outer } => chain!(outer, *),
        Opcode::Chain { inner: Link::Div, outer } => chain!(outer, /),
        Opcode::SumOfProducts => sweep!(a 0, b 1, c 2, d 3 => a * b + c * d),
        Opcode::Chain { inner: Link::SubFrom, .. } => unreachable!("only outer links flip"),
        Opcode::ReduceOp(ReduceOp::Sum) => s.vectorize(FoldRows::<true, false>(work)),
        Opcode::ReduceOp(ReduceOp::Max) => s.vectorize(FoldRows::<false, false>(work)),
        Opcode::Dot => s.vectorize(FoldRows::<true, true>(work)),
        Opcode::Splat | Opcode::FromFlags | Opcode::ToFlags => s.vectorize(Convert(work)),
    }
}

/// Folds each row of a source, or of the product of two, in an order that depends only on its width.
struct FoldRows<'a, const SUMS: bool, const MULTIPLIES: bool>(Work<'a>);

impl<const SUMS: bool, const MULTIPLIES: bool> WithSimd for FoldRows<'_, SUMS, MULTIPLIES> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        /// Columns folded before they join the total, which keeps very long sums accurate.
        const SPAN: usize = 4096;

        let work @ Work { instruction, rows, cols, .. } = self.0;
        let (fold, lanes) = (if SUMS { ReduceOp::Sum } else { ReduceOp::Max }, S::F32_LANES);
        let identity = Wide::<S, 1>::splat(s, fold.identity());
        let (target, a, b) =
            (work.cursor(instruction.target), work.cursor(instruction.sources[0]), work.cursor(instruction.sources[1]));
        for row in 0..rows {
            let (mut total, mut col) = (identity, 0);
            let [mut a, mut b] = [a, b].map(|source| (source.row(row), source.advance));
            macro_rules! term {
                (|$x:ident| $load:expr) => {{
                    let $x = &mut a;
                    let first = $load;
                    let $x = &mut b;
                    if MULTIPLIES { first * $load } else { first }
                }};
            }
            // SAFETY: each load starts before `cols` and is whole or masked there, or is of a splat.
            unsafe {
                while col + UNROLL * lanes <= cols {
                    let (end, mut partial) = (cols.min(col + SPAN), Wide::<S, UNROLL>::splat(s, fold.identity()));
                    while col + UNROLL * lanes <= end {
                        partial = fold.combine(partial, term!(|x| next(s, x)));
                        col += UNROLL * lanes;
                    }
                    let [a, b, c, d] = partial.vectors.map(|vector| Wide { s, vectors: [vector] });
                    total = fold.combine(total, fold.combine(fold.combine(a, b), fold.combine(c, d)));
                }
                for _ in 0..(cols - col) / lanes {
                    total = fold.combine(total, term!(|x| next(s, x)));
                }
                if !cols.is_multiple_of(lanes) {
                    let mask = s.first_lanes(cols % lanes);
                    let [x] = term!(|x| Wide::load_masked(s, mask, x.0)).vectors;
                    total = fold.combine(total, Wide { s, vectors: [s.select_f32s(mask, x, identity.vectors[0])] });
                }
            }
            let total = if SUMS {
                s.reduce_sum_f32s(total.vectors[0])
            } else {
                // The hardware's maximum drops NaN, so those lanes are summed apart.
                let nans = s.reduce_sum_f32s(total.if_equal(total, total.all(0.0), total).vectors[0]);
                if nans.is_nan() { nans } else { s.reduce_max_f32s(total.vectors[0]) }
            };
            // SAFETY: the target is a splat.
            unsafe { Wide::<S, UNROLL>::splat(s, total).store(target.row(row)) };
        }
    }
}

/// The instructions that change how a value is stored.
struct Convert<'a>(Work<'a>);

impl WithSimd for Convert<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let work @ Work { instruction, rows, cols, .. } = self.0;
        let (target, source) = (work.cursor(instruction.target), work.cursor(instruction.sources[0]));
        for row in 0..rows {
            let (from, to) = (source.row(row), target.row(row));
            // SAFETY: every access is to the first `cols` cells of a row, or to the row of a splat.
            unsafe {
                match instruction.opcode {
                    Opcode::Splat => Wide::<S, UNROLL>::splat(s, *from).store(to),
                    Opcode::FromFlags => {
                        (0..cols).for_each(|col| *to.add(col) = f32::from(*from.cast::<u8>().add(col)))
                    }
                    _ if source.advance == 0 => to.cast::<u8>().write_bytes(u8::from(*from != 0.0), cols),
                    _ => (0..cols).for_each(|col| *to.cast::<u8>().add(col) = u8::from(*from.add(col) != 0.0)),
                }
            }
        }
    }
}
