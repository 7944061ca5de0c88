//! Executing one instruction on one tile.

use pulp::Simd;

use super::{Instruction, Link, Map, Opcode, Place};
use crate::lanes::Lanes;
use crate::{Fold, math};

/// The current tile of an operand, constant or register: row `i` is at `base + picks[i]·stride`.
#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub(super) base: *mut u8,
    pub(super) stride: usize,
    pub(super) picks: *const usize,
}

/// A place in the current tile.
#[derive(Clone, Copy)]
struct Cursor {
    buffer: Buffer,
    /// All ones if the address advances with the column, and zero for a splat.
    advance: usize,
}

impl Cursor {
    /// Only floats are ever at an offset.
    #[inline(always)]
    fn new(place: Place, buffers: &[Buffer]) -> Self {
        let mut buffer = buffers[place.buffer];
        buffer.base = buffer.base.wrapping_add(place.offset * size_of::<f32>());
        Self { buffer, advance: if place.splat { 0 } else { usize::MAX } }
    }

    /// # Safety
    /// The tile must have this row.
    #[inline(always)]
    unsafe fn row(self, row: usize) -> *mut f32 {
        let Buffer { base, stride, picks } = self.buffer;
        // SAFETY: there is a pick for each row of the tile.
        base.wrapping_add(unsafe { *picks.add(row) } * stride).cast()
    }
}

/// Executes `instruction` on `rows` rows.
///
/// # Safety
/// Each of its places must have that many rows and, unless it is a splat, the instruction's width.
/// A splat must have a whole vector per row, and the target must be writable.
#[inline(always)]
pub(super) unsafe fn execute<S: Simd>(
    s: S,
    instruction: &Instruction,
    buffers: &[Buffer],
    rows: usize,
    open: &[usize],
) {
    let cols = instruction.width.map_or(S::F32_LANES, |width| width.resolve(open));
    let target = Cursor::new(instruction.target, buffers);
    let source = |index: usize| Cursor::new(instruction.sources[index], buffers);
    let (zero, one) = (s.splat_f32s(0.0), s.splat_f32s(1.0));

    // A macro rather than a function of a closure, which would lose the target features.
    macro_rules! sweep {
        ($($x:ident $index:literal),+ => $result:expr) => {{
            let whole = cols / S::F32_LANES * S::F32_LANES;
            let tail = s.first_lanes(cols - whole);
            $(let $x = source($index);)+
            for row in 0..rows {
                let to = target.row(row);
                $(let $x = ($x.row(row), $x.advance);)+
                let mut col = 0;
                while col < whole {
                    $(let $x = s.load($x.0.add(col & $x.1));)+
                    s.store(to.add(col), $result);
                    col += S::F32_LANES;
                }
                if whole < cols {
                    $(let $x = s.load_masked(tail, $x.0.add(whole & $x.1));)+
                    s.store_masked(tail, to.add(whole), $result);
                }
            }
        }};
    }
    macro_rules! chain {
        ($outer:expr, $inner:ident) => {
            match $outer {
                Link::Add => sweep!(a 0, b 1, c 2 => s.add_f32s(s.$inner(a, b), c)),
                Link::Sub => sweep!(a 0, b 1, c 2 => s.sub_f32s(s.$inner(a, b), c)),
                Link::SubFrom => sweep!(a 0, b 1, c 2 => s.sub_f32s(c, s.$inner(a, b))),
                Link::Mul => sweep!(a 0, b 1, c 2 => s.mul_f32s(s.$inner(a, b), c)),
            }
        };
    }

    // SAFETY: every access is to one of `rows` rows, and to its first `cols` columns or the single
    // vector of a splat, for which the caller vouches.
    unsafe {
        match instruction.opcode {
            Opcode::Map(op) => match op {
                Map::Copy => sweep!(x 0 => x),
                Map::Neg => sweep!(x 0 => s.neg_f32s(x)),
                Map::Abs => sweep!(x 0 => s.abs_f32s(x)),
                Map::Exp => sweep!(x 0 => math::exp(s, x)),
                Map::Log => sweep!(x 0 => math::log(s, x)),
                Map::Sqrt => sweep!(x 0 => s.sqrt_f32s(x)),
                Map::Tanh => sweep!(x 0 => math::tanh(s, x)),
                Map::Sigmoid => sweep!(x 0 => math::sigmoid(s, x)),
                Map::Relu => sweep!(x 0 => math::at_least(s, x, 0.0)),
                Map::Add => sweep!(a 0, b 1 => s.add_f32s(a, b)),
                Map::Sub => sweep!(a 0, b 1 => s.sub_f32s(a, b)),
                Map::Mul => sweep!(a 0, b 1 => s.mul_f32s(a, b)),
                Map::Div => sweep!(a 0, b 1 => s.div_f32s(a, b)),
                Map::Max => sweep!(a 0, b 1 => math::max(s, a, b)),
                Map::Min => sweep!(a 0, b 1 => math::min(s, a, b)),
                Map::Equal => sweep!(a 0, b 1 => s.select_f32s(s.equal_f32s(a, b), one, zero)),
                Map::NotEqual => sweep!(a 0, b 1 => s.select_f32s(s.equal_f32s(a, b), zero, one)),
                Map::Less => sweep!(a 0, b 1 => s.select_f32s(s.less_than_f32s(a, b), one, zero)),
                Map::LessEqual => {
                    sweep!(a 0, b 1 => s.select_f32s(s.less_than_or_equal_f32s(a, b), one, zero));
                }
                Map::Select => sweep!(c 0, a 1, b 2 => s.select_f32s(s.equal_f32s(c, zero), b, a)),
                Map::Scalar(function) => sweep!(a 0, b 1 => by_lane::<S>(function, a, b)),
            },
            Opcode::Chain { inner: Link::Add, outer } => chain!(outer, add_f32s),
            Opcode::Chain { inner: Link::Sub, outer } => chain!(outer, sub_f32s),
            Opcode::Chain { inner: Link::Mul, outer } => chain!(outer, mul_f32s),
            Opcode::Chain { inner: Link::SubFrom, .. } => unreachable!("only outer links flip"),
            Opcode::Fold(fold) => {
                let x = source(0);
                for row in 0..rows {
                    let total = match fold {
                        Fold::Sum => fold_row(s, Fold::Sum, x.row(row), x.advance, cols),
                        Fold::Max => fold_row(s, Fold::Max, x.row(row), x.advance, cols),
                    };
                    s.store(target.row(row), s.splat_f32s(total));
                }
            }
            Opcode::Splat => {
                for row in 0..rows {
                    s.store(target.row(row), s.splat_f32s(*source(0).row(row)));
                }
            }
            Opcode::FromFlags => {
                for row in 0..rows {
                    let (from, to) = (source(0).row(row).cast::<u8>(), target.row(row));
                    for col in 0..cols {
                        *to.add(col) = f32::from(*from.add(col));
                    }
                }
            }
            Opcode::ToFlags => {
                let x = source(0);
                for row in 0..rows {
                    let (from, to) = (x.row(row), target.row(row).cast::<u8>());
                    if x.advance == 0 {
                        to.write_bytes(u8::from(*from != 0.0), cols);
                        continue;
                    }
                    for col in 0..cols {
                        *to.add(col) = u8::from(*from.add(col) != 0.0);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn by_lane<S: Simd>(function: fn(f32, f32) -> f32, a: S::f32s, b: S::f32s) -> S::f32s {
    let (mut a, b) = ([a], [b]);
    let others: &[f32] = bytemuck::cast_slice(&b);
    for (lane, &other) in bytemuck::cast_slice_mut(&mut a).iter_mut().zip(others) {
        *lane = function(*lane, other);
    }
    a[0]
}

/// Folds `cols` floats in an order that depends only on `cols`.
///
/// # Safety
/// They must be readable at `from`, or one vector must if `advance` is zero.
#[inline(always)]
unsafe fn fold_row<S: Simd>(s: S, fold: Fold, from: *const f32, advance: usize, cols: usize) -> f32 {
    /// Columns folded before they join the total, which keeps very long sums accurate.
    const SPAN: usize = 4096;

    let (lanes, identity) = (S::F32_LANES, fold.identity(s));
    let mut total = identity;
    let mut col = 0;
    // SAFETY: each load starts before `cols` and is whole or masked there.
    unsafe {
        while col + 2 * lanes <= cols {
            let end = cols.min(col + SPAN);
            let (mut even, mut odd) = (identity, identity);
            while col + 2 * lanes <= end {
                even = fold.combine(s, even, s.load(from.add(col & advance)));
                odd = fold.combine(s, odd, s.load(from.add((col + lanes) & advance)));
                col += 2 * lanes;
            }
            total = fold.combine(s, total, fold.combine(s, even, odd));
        }
        while col < cols {
            let mask = s.first_lanes(lanes.min(cols - col));
            let x = s.select_f32s(mask, s.load_masked(mask, from.add(col & advance)), identity);
            total = fold.combine(s, total, x);
            col += lanes;
        }
    }
    match fold {
        Fold::Sum => s.reduce_sum_f32s(total),
        Fold::Max => {
            // The hardware's maximum drops NaN, so those lanes are summed apart.
            let nans = s.select_f32s(s.equal_f32s(total, total), s.splat_f32s(0.0), total);
            let nans = s.reduce_sum_f32s(nans);
            if nans.is_nan() { nans } else { s.reduce_max_f32s(total) }
        }
    }
}
