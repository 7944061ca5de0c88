//! Executing one instruction on one tile.
//!
//! Each opcode is a small function of its own, so that its loop has all the registers to itself.

use pulp::{Simd, WithSimd};

use super::{Instruction, Link, Map, Opcode, Place};
use crate::Fold;
use crate::lanes::Lanes;
use crate::wide::Wide;

pub(super) const MAX_TILE_ROWS: usize = 32;
/// The vectors in each round of a sweep's main loop.
const UNROLL: usize = 4;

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
/// A splat must have a whole vector per row. The target must be writable, and padded to whole
/// vectors if the instruction says so.
#[inline(always)]
pub(super) unsafe fn execute<S: Simd>(s: S, instruction: &Instruction, buffers: &[Rows], rows: usize, open: &[usize]) {
    let cols = instruction.width.map_or(S::F32_LANES, |width| width.resolve(open));
    let work = Work { instruction, buffers, rows, cols };

    // Macros rather than functions of closures, which would lose the target features.
    macro_rules! sweep {
        ($($x:ident $index:literal),+ => $result:expr) => {{
            struct Sweep<'a>(Work<'a>);

            impl WithSimd for Sweep<'_> {
                type Output = ();

                #[inline(always)]
                fn with_simd<S: Simd>(self, s: S) {
                    let work @ Work { instruction, rows, cols, .. } = self.0;
                    let (lanes, target, is_padded) = (S::F32_LANES, work.cursor(instruction.target), instruction.is_padded);
                    $(let $x = work.cursor(instruction.sources[$index]);)+
                    for row in 0..rows {
                        let (to, mut col) = (target.row(row), 0);
                        $(let $x = ($x.row(row), $x.advance);)+
                        // SAFETY: every access is to the first `cols` columns of a row of the tile, the
                        // vector of a splat, or padding, for all of which the caller of `execute` vouches.
                        unsafe {
                            while col + UNROLL * lanes <= cols {
                                $(let $x = Wide::<S, UNROLL>::load(s, $x.0.add(col & $x.1), lanes & $x.1);)+
                                ($result).store(to.add(col));
                                col += UNROLL * lanes;
                            }
                            while col + lanes <= cols {
                                $(let $x = Wide::<S, 1>::load(s, $x.0.add(col & $x.1), 0);)+
                                ($result).store(to.add(col));
                                col += lanes;
                            }
                            if col < cols {
                                $(let $x = Wide::load_masked(s, s.first_lanes(cols - col), $x.0.add(col & $x.1));)+
                                let end = $result;
                                if is_padded { end.store(to.add(col)) } else { end.store_first(cols - col, to.add(col)) }
                            }
                        }
                    }
                }
            }
            s.vectorize(Sweep(work))
        }};
    }
    macro_rules! chain {
        ($outer:expr, $inner:tt) => {
            match $outer {
                Link::Add => sweep!(a 0, b 1, c 2 => (a $inner b) + c),
                Link::Sub => sweep!(a 0, b 1, c 2 => (a $inner b) - c),
                Link::SubFrom => sweep!(a 0, b 1, c 2 => c - (a $inner b)),
                Link::Mul => sweep!(a 0, b 1, c 2 => (a $inner b) * c),
            }
        };
    }

    match instruction.opcode {
        Opcode::Map(op) => match op {
            Map::Copy => sweep!(x 0 => x),
            Map::Neg => sweep!(x 0 => -x),
            Map::Abs => sweep!(x 0 => x.abs()),
            Map::Exp => sweep!(x 0 => x.exp()),
            Map::Log => sweep!(x 0 => x.log()),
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
            Map::Pow => sweep!(a 0, b 1 => a.by_lane(b, f32::powf)),
            Map::Equal => sweep!(a 0, b 1 => a.if_equal(b, a.all(1.0), a.all(0.0))),
            Map::NotEqual => sweep!(a 0, b 1 => a.if_equal(b, a.all(0.0), a.all(1.0))),
            Map::Less => sweep!(a 0, b 1 => a.if_less(b, a.all(1.0), a.all(0.0))),
            Map::LessEqual => sweep!(a 0, b 1 => a.if_at_most(b, a.all(1.0), a.all(0.0))),
            Map::Select => sweep!(c 0, a 1, b 2 => c.if_equal(c.all(0.0), b, a)),
        },
        Opcode::Chain { inner: Link::Add, outer } => chain!(outer, +),
        Opcode::Chain { inner: Link::Sub, outer } => chain!(outer, -),
        Opcode::Chain { inner: Link::Mul, outer } => chain!(outer, *),
        Opcode::Chain { inner: Link::SubFrom, .. } => unreachable!("only outer links flip"),
        Opcode::Fold(Fold::Sum) => s.vectorize(FoldRows::<true, false>(work)),
        Opcode::Fold(Fold::Max) => s.vectorize(FoldRows::<false, false>(work)),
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
        let (fold, lanes) = (if SUMS { Fold::Sum } else { Fold::Max }, S::F32_LANES);
        let identity = Wide::<S, 1>::splat(s, fold.identity());
        let (target, a, b) =
            (work.cursor(instruction.target), work.cursor(instruction.sources[0]), work.cursor(instruction.sources[1]));
        for row in 0..rows {
            let (mut total, mut col) = (identity, 0);
            macro_rules! term {
                (|$x:ident, $from:ident| $load:expr) => {{
                    let ($x, $from) = (a, a.row(row).add(col & a.advance));
                    let first = $load;
                    let ($x, $from) = (b, b.row(row).add(col & b.advance));
                    if MULTIPLIES { first * $load } else { first }
                }};
            }
            // SAFETY: each load starts before `cols` and is whole or masked there, or is of a splat.
            unsafe {
                while col + UNROLL * lanes <= cols {
                    let (end, mut partial) = (cols.min(col + SPAN), Wide::<S, UNROLL>::splat(s, fold.identity()));
                    while col + UNROLL * lanes <= end {
                        partial = fold.combine(partial, term!(|x, from| Wide::load(s, from, lanes & x.advance)));
                        col += UNROLL * lanes;
                    }
                    let [a, b, c, d] = partial.vectors.map(|vector| Wide { s, vectors: [vector] });
                    total = fold.combine(total, fold.combine(fold.combine(a, b), fold.combine(c, d)));
                }
                while col < cols {
                    let mask = s.first_lanes(lanes.min(cols - col));
                    let [x] = term!(|_x, from| Wide::load_masked(s, mask, from)).vectors;
                    total = fold.combine(total, Wide { s, vectors: [s.select_f32s(mask, x, identity.vectors[0])] });
                    col += lanes;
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
            unsafe { s.store(target.row(row), s.splat_f32s(total)) };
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
            // SAFETY: every access is to the first `cols` cells of a row, or to the vector of a splat.
            unsafe {
                match instruction.opcode {
                    Opcode::Splat => s.store(to, s.splat_f32s(*from)),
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
