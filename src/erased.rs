//! Versions of `collect` and `sort` that are cheap to compile.
//!
//! The standard ones are compiled again for each closure that they are called with: some hundreds of lines of LLVM IR
//! for a `collect`, and thousands for a sort. These hide the closure behind a trait object, so that all callers share
//! one copy, at the price of an indirect call for each item. Use them in code that builds, rewrites, imports or exports
//! programs. Use the standard ones in code that runs for each batch, record or element.

use std::cmp::Ordering;

/// The one method that [`DynIter`] needs. The vtable of a `dyn Iterator` would have several more to compile.
trait Next<T> {
    fn next_item(&mut self) -> Option<T>;
}

impl<I: Iterator> Next<I::Item> for I {
    #[inline]
    fn next_item(&mut self) -> Option<I::Item> {
        self.next()
    }
}

/// A borrowed iterator whose type depends only on that of its items.
pub(crate) struct DynIter<'a, T>(&'a mut dyn Next<T>);

impl<T> Iterator for DynIter<'_, T> {
    type Item = T;

    #[inline]
    fn next(&mut self) -> Option<T> {
        self.0.next_item()
    }
}

pub(crate) trait IteratorExt: Iterator + Sized {
    /// Hides the type of the iterator from the generic function that it is passed to, such as `extend`.
    #[inline]
    fn as_dyn(&mut self) -> DynIter<'_, Self::Item> {
        DynIter(self)
    }

    /// Like `collect`, but compiled once for each type of item and collection.
    #[inline]
    fn collect_dyn<C: FromIterator<Self::Item>>(mut self) -> C {
        #[inline(never)]
        fn collect<T, C: FromIterator<T>>(items: DynIter<'_, T>) -> C {
            C::from_iter(items)
        }
        collect(self.as_dyn())
    }
}

impl<I: Iterator> IteratorExt for I {}

/// Stable sorts that share one copy of the sorting algorithm, whatever the type of the items.
pub(crate) trait SliceExt<T> {
    /// Like `sort_by`.
    fn sort_dyn_by(&mut self, compare: impl Fn(&T, &T) -> Ordering);

    /// Like `sort_by_key`.
    fn sort_dyn_by_key<K: Ord>(&mut self, key: impl Fn(&T) -> K) {
        self.sort_dyn_by(|a, b| key(a).cmp(&key(b)));
    }

    /// Like `sort`.
    fn sort_dyn(&mut self)
    where
        T: Ord,
    {
        self.sort_dyn_by(T::cmp);
    }
}

impl<T> SliceExt<T> for [T] {
    fn sort_dyn_by(&mut self, compare: impl Fn(&T, &T) -> Ordering) {
        for (a, b) in sorting_swaps(self.len(), &|a, b| compare(&self[a], &self[b])) {
            self.swap(a, b);
        }
    }
}

/// The pairs of positions to swap, in order, to sort `len` items stably. `compare` is given two positions.
fn sorting_swaps(len: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Vec<(usize, usize)> {
    if (1..len).all(|position| compare(position - 1, position).is_le()) {
        return Vec::new();
    }
    let mut sources: Vec<usize> = (0..len).collect();
    sources.sort_by(|&a, &b| compare(a, b));
    // Follow each cycle of the permutation. A position that has its item is marked as its own source.
    let mut swaps = Vec::new();
    for start in 0..len {
        let mut position = start;
        loop {
            let source = std::mem::replace(&mut sources[position], position);
            if source == start {
                break;
            }
            swaps.push((position, source));
            position = source;
        }
    }
    swaps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sorting_agrees_with_the_standard_stable_sort() {
        let mut random = fastrand::Rng::with_seed(0);
        for len in 0..100 {
            let mut items: Vec<(u8, usize)> = (0..len).map(|position| (random.u8(..10), position)).collect();
            let mut expected = items.clone();
            expected.sort_by_key(|&(key, _)| key);
            items.sort_dyn_by_key(|&(key, _)| key);
            assert_eq!(items, expected);
        }
    }
}
