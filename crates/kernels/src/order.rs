//! Ordering elements: sorting, selecting the first few, and finding maxima.
//!
//! Each element is first mapped to a *key*, an unsigned integer of its size that compares as the element does. NaN is
//! the greatest, and the two zeros are equal. The algorithms then need to exist only once for each size.

use std::collections::BinaryHeap;
use std::ops::{BitAnd, BitXor, Not, Range};

use bytemuck::Pod;
use pulp::{Simd, WithSimd};

use crate::element::{elements, with_bits};
use crate::{ElementKind, Isa};

/// The number of keys that are compared with a bound at once, so that most blocks cost no branch for each element.
const BLOCK: usize = 64;
/// A heap finds the first elements if they are at most one in this many. Otherwise all are sorted.
const MIN_SELECTIVITY: usize = 12;

trait Key: Pod + Ord + Into<u64> + BitAnd<Output = Self> + BitXor<Output = Self> + Not<Output = Self> {
    const MAX: Self;

    fn truncated(bits: u64) -> Self;
    fn offset(self, by: Self, is_down: bool) -> Self;
}

macro_rules! keys {
    ($($type:ty),+) => {$(
        impl Key for $type {
            const MAX: Self = Self::MAX;

            #[inline(always)]
            fn truncated(bits: u64) -> Self {
                bits as Self
            }

            #[inline(always)]
            fn offset(self, by: Self, is_down: bool) -> Self {
                self.wrapping_add(if is_down { by.wrapping_neg() } else { by })
            }
        }
    )+};
}

keys!(u8, u16, u32, u64);

/// How the bits of an element become its key.
#[derive(Clone, Copy)]
struct Order<K> {
    /// The sign bit, or zero for an unsigned kind.
    sign: K,
    /// For a float, the bits of infinity.
    infinity: Option<K>,
    /// All ones if the greatest element is to have the least key.
    inversion: K,
}

impl<K: Key> Order<K> {
    fn new(kind: ElementKind, is_descending: bool) -> Self {
        use ElementKind::*;

        let infinity = match kind {
            F16 => Some(0x7c00),
            BF16 => Some(0x7f80),
            F32 => Some(f32::INFINITY.to_bits().into()),
            F64 => Some(f64::INFINITY.to_bits()),
            Complex => panic!("complex numbers have no order"),
            _ => None,
        };
        let is_signed = !matches!(kind, Bool | U8 | U16 | U32 | U64);
        Self {
            sign: K::truncated(u64::from(is_signed) << (8 * kind.size() - 1)),
            infinity: infinity.map(K::truncated),
            inversion: if is_descending { K::MAX } else { K::zeroed() },
        }
    }

    #[inline(always)]
    fn key(self, bits: K) -> K {
        let size = bits & !self.sign;
        let ascending = match self.infinity {
            Some(infinity) if size_of::<K>() > 1 => {
                std::hint::select_unpredictable(size > infinity, K::MAX, self.sign.offset(size, size != bits))
            }
            _ => bits ^ self.sign,
        };
        ascending ^ self.inversion
    }
}

/// Writes the keys of some elements, and returns the least.
struct Keys<'a, K> {
    order: Order<K>,
    elements: &'a [K],
    keys: &'a mut [K],
}

impl<K: Key> WithSimd for Keys<'_, K> {
    type Output = K;

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> K {
        let Keys { order, elements, keys } = self;
        let keys = &mut keys[..elements.len()];
        let mut least = K::MAX;
        for at in 0..elements.len() {
            keys[at] = order.key(elements[at]);
            least = least.min(keys[at]);
        }
        least
    }
}

/// Which elements of each row to give the positions of.
#[derive(Clone, Copy)]
pub struct Selection {
    /// The length of a row.
    pub len: usize,
    /// How many of its first elements in the order are wanted. It is not zero, and at most `len`.
    pub count: usize,
    /// Whether the greatest come first.
    pub is_descending: bool,
}

/// Fills `out` with the positions of the first elements of each row of `x` in sorted order. Ties keep their order.
///
/// # Panics
/// If `x` is misaligned, or holds complex numbers.
pub fn top_k(isa: Isa, kind: ElementKind, selection: Selection, x: &[u8], out: &mut [i64]) {
    let Selection { len, count, is_descending } = selection;
    let outs = out.chunks_exact_mut(count);
    if kind == ElementKind::Bool {
        return x.chunks_exact(len).zip(outs).for_each(|(row, out)| partition(row, is_descending, out));
    }
    // A key is sorted together with its position, as the high bits of one integer.
    let mut narrow_pairs = Vec::<u64>::new();
    let mut wide_pairs = Vec::<u128>::new();
    let mut heap = BinaryHeap::new();
    with_bits!(kind.size(), K => {
        let order = Order::<K>::new(kind, is_descending);
        for (row, out) in elements::<K>(x).chunks_exact(len).zip(outs) {
            let keys = row.iter().map(|&bits| Into::<u64>::into(order.key(bits))).zip(0u64..);
            if count <= len / MIN_SELECTIVITY {
                select(isa, order, row, &mut heap, out);
            } else if size_of::<K>() <= 4 && u32::try_from(len).is_ok() {
                narrow_pairs.extend(keys.map(|(key, position)| key << 32 | position));
                sort_first(&mut narrow_pairs, |pair| i64::from(pair as u32), out);
            } else {
                wide_pairs.extend(keys.map(|(key, position)| wide_pair(key, position)));
                sort_first(&mut wide_pairs, |pair| pair as i64, out);
            }
        }
    });
}

fn wide_pair(key: u64, position: u64) -> u128 {
    u128::from(key) << 64 | u128::from(position)
}

/// Fills `out` with the positions of the least pairs in order, and empties `pairs`.
fn sort_first<P: Ord + Copy>(pairs: &mut Vec<P>, position: fn(P) -> i64, out: &mut [i64]) {
    if out.len() < pairs.len() {
        pairs.select_nth_unstable(out.len());
        pairs.truncate(out.len());
    }
    pairs.sort_unstable();
    out.iter_mut().zip(pairs.drain(..)).for_each(|(target, pair)| *target = position(pair));
}

/// Finds the first elements with a heap of the best so far, which is empty before and after.
fn select<K: Key>(isa: Isa, order: Order<K>, row: &[K], heap: &mut BinaryHeap<u128>, out: &mut [i64]) {
    let count = out.len();
    heap.extend(row[..count].iter().zip(0..).map(|(&bits, position)| wide_pair(order.key(bits).into(), position)));
    let worst_key = |heap: &BinaryHeap<u128>| heap.peek().map_or(K::MAX, |pair| K::truncated((pair >> 64) as u64));
    let mut bound = worst_key(heap);
    let keys = &mut [K::MAX; BLOCK];
    for (first, elements) in (count as u64..).step_by(BLOCK).zip(row[count..].chunks(BLOCK)) {
        if isa.dispatch(Keys { order, elements, keys }) >= bound {
            continue;
        }
        for (&key, position) in keys[..elements.len()].iter().zip(first..) {
            if key < bound {
                *heap.peek_mut().expect("the heap is full") = wide_pair(key.into(), position);
                bound = worst_key(heap);
            }
        }
    }
    out.iter_mut().rev().for_each(|target| *target = heap.pop().unwrap_or_default() as i64);
}

/// Sorts truth values, by listing the positions of one value and then those of the other.
fn partition(row: &[u8], is_true_first: bool, out: &mut [i64]) {
    let mut filled = 0;
    for wanted in [is_true_first, !is_true_first].map(u8::from) {
        // Each position is written, and then kept or not, which needs no unpredictable branch.
        for (&truth, position) in row.iter().zip(0..) {
            let Some(target) = out.get_mut(filled) else { return };
            *target = position;
            filled += usize::from(truth == wanted);
        }
    }
}

/// Fills `out` with the row of the first maximum of each of the columns `cols`, in a matrix that is `width` wide. It
/// is 0 if there are no rows.
///
/// # Panics
/// If `x` is misaligned, or holds complex numbers.
pub fn argmax(isa: Isa, kind: ElementKind, x: &[u8], width: usize, cols: Range<usize>, out: &mut [i64]) {
    with_bits!(kind.size(), K => {
        let (order, x) = (Order::<K>::new(kind, true), elements::<K>(x));
        if width == 1 {
            out[0] = first_least(isa, order, x) as i64;
        } else {
            isa.dispatch(FirstLeastByColumn { order, x, width, cols, out });
        }
    });
}

/// The position of the first of the least keys.
fn first_least<K: Key>(isa: Isa, order: Order<K>, x: &[K]) -> usize {
    const SPAN: usize = 4 * BLOCK;

    let mut best = (K::MAX, 0);
    let mut searched = x;
    if x.len() > BLOCK {
        let keys = &mut [K::MAX; SPAN];
        for (first, elements) in (0..).step_by(SPAN).zip(x.chunks(SPAN)) {
            best = best.min((isa.dispatch(Keys { order, elements, keys }), first));
        }
        searched = &x[best.1..x.len().min(best.1 + SPAN)];
    }
    best.1 + searched.iter().map(|&bits| order.key(bits)).enumerate().min_by_key(|&(_, key)| key).map_or(0, |it| it.0)
}

struct FirstLeastByColumn<'a, K> {
    order: Order<K>,
    x: &'a [K],
    width: usize,
    cols: Range<usize>,
    out: &'a mut [i64],
}

impl<K: Key> WithSimd for FirstLeastByColumn<'_, K> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        const SPAN: usize = 8 * BLOCK;

        let FirstLeastByColumn { order, x, width, cols, out } = self;
        for (left, out) in cols.step_by(SPAN).zip(out.chunks_mut(SPAN)) {
            let least = &mut [K::MAX; SPAN][..out.len()];
            out.fill(0);
            for (row, index) in x.chunks_exact(width).zip(0..) {
                let row = &row[left..][..out.len()];
                for col in 0..out.len() {
                    let key = order.key(row[col]);
                    out[col] = std::hint::select_unpredictable(key < least[col], index, out[col]);
                    least[col] = least[col].min(key);
                }
            }
        }
    }
}
