//! Moving and adding *items*, which are runs of elements, by lists of positions.
//!
//! A position that is out of range, or negative, stands for no item.

use pulp::{Simd, WithSimd};

use crate::element::{Number, elements, elements_mut, with_number};
use crate::{ElementKind, Isa};

/// Evaluates an expression with a constant bound to `size` if it is one of the common small sizes of an item, which
/// are then copied without a call. Any other size gives the second expression.
macro_rules! with_small_size {
    ($size:expr, $N:ident => $small:expr, else $other:expr) => {
        with_small_size!(@ $size, $N, $small, $other; 1, 2, 4, 8, 12, 16, 32)
    };
    (@ $size:expr, $N:ident, $small:expr, $other:expr; $($bytes:literal),+) => {
        match $size {
            $($bytes => {
                const $N: usize = $bytes;
                $small
            })+
            _ => $other,
        }
    };
}

/// The position as an index, which is beyond any slice if it is negative.
#[inline(always)]
fn index(position: i64) -> usize {
    usize::try_from(position as u64).unwrap_or(usize::MAX)
}

/// Fills `out` with the items of `source` at `positions`, or zeros where there is none. Returns whether all were found.
///
/// # Panics
/// If `item_bytes` is zero.
pub fn gather(item_bytes: usize, source: &[u8], positions: &[i64], out: &mut [u8]) -> bool {
    let mut has_all = true;
    with_small_size!(item_bytes, N => {
        let source = source.as_chunks::<N>().0;
        for (target, &position) in out.as_chunks_mut::<N>().0.iter_mut().zip(positions) {
            *target = source.get(index(position)).copied().unwrap_or_else(|| {
                has_all = false;
                [0; N]
            });
        }
    }, else {
        let count = source.len() / item_bytes;
        for (target, &position) in out.chunks_exact_mut(item_bytes).zip(positions) {
            if index(position) < count {
                target.copy_from_slice(&source[index(position) * item_bytes..][..item_bytes]);
            } else {
                has_all = false;
                target.fill(0);
            }
        }
    });
    has_all
}

/// Writes `items` over those of `table` at `positions`, in order.
///
/// # Panics
/// If `item_bytes` is zero.
pub fn scatter(item_bytes: usize, items: &[u8], positions: &[i64], table: &mut [u8]) {
    with_small_size!(item_bytes, N => {
        let table = table.as_chunks_mut::<N>().0;
        for (item, &position) in items.as_chunks::<N>().0.iter().zip(positions) {
            if let Some(target) = table.get_mut(index(position)) {
                *target = *item;
            }
        }
    }, else {
        let count = table.len() / item_bytes;
        for (item, &position) in items.chunks_exact(item_bytes).zip(positions) {
            if index(position) < count {
                table[index(position) * item_bytes..][..item_bytes].copy_from_slice(item);
            }
        }
    });
}

/// A table of items that others are added to.
pub struct Sums<'a> {
    /// The kind of the elements, which must not be a half or a truth value.
    pub kind: ElementKind,
    /// The number of elements in an item. It is not zero.
    pub width: usize,
    /// The position of the first item.
    pub first: i64,
    /// The items.
    pub bytes: &'a mut [u8],
}

impl Sums<'_> {
    /// Adds the items of `terms` to those at `positions`, in order.
    ///
    /// # Panics
    /// If a slice is misaligned.
    pub fn add(&mut self, isa: Isa, terms: &[u8], positions: &[i64]) {
        let Sums { kind, width, first, .. } = *self;
        with_number!(kind, T => {
            let (terms, sums) = (elements::<T>(terms), elements_mut::<T>(self.bytes));
            isa.dispatch(Add { width, first, terms, positions, sums });
        });
    }
}

struct Add<'a, T> {
    width: usize,
    first: i64,
    terms: &'a [T],
    positions: &'a [i64],
    sums: &'a mut [T],
}

impl<T: Number> WithSimd for Add<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Add { width, first, terms, positions, sums } = self;
        if width == 1 {
            for (&term, &position) in terms.iter().zip(positions) {
                if let Some(sum) = sums.get_mut(index(position.wrapping_sub(first))) {
                    *sum = sum.plus(term);
                }
            }
            return;
        }
        let count = sums.len() / width;
        for (terms, &position) in terms.chunks_exact(width).zip(positions) {
            let item = index(position.wrapping_sub(first));
            if item < count {
                let sums = &mut sums[item * width..][..terms.len()];
                for col in 0..terms.len() {
                    sums[col] = sums[col].plus(terms[col]);
                }
            }
        }
    }
}
