//! The lists of names or handles that a caller can fetch.

use crate::ir::Key;
use crate::tensor::Tensor;

/// The feeds of a run that has none.
pub const NO_FEEDS: [(&str, &Tensor); 0] = [];
/// The fetches of a run that only updates state.
pub const NO_FETCHES: [&str; 0] = [];

/// The names or handles to fetch. An array gives an array of tensors, and a slice or `Vec` a `Vec`.
pub trait Fetches<'k>: sealed::Sealed<'k> {
    /// The fetched tensors, in order.
    type Output;

    #[doc(hidden)]
    fn collect(tensors: Vec<Tensor>) -> Self::Output;
}

mod sealed {
    pub trait Sealed<'k> {
        fn keys(&self) -> impl Iterator<Item = super::Key<'k>>;
    }
}

macro_rules! fetches {
    ($([$($generics:tt)*] $list:ty => $output:ty;)+) => {$(
        impl<'k, K: Into<Key<'k>> + Copy, $($generics)*> sealed::Sealed<'k> for $list {
            fn keys(&self) -> impl Iterator<Item = Key<'k>> {
                self.iter().map(|&key| key.into())
            }
        }

        impl<'k, K: Into<Key<'k>> + Copy, $($generics)*> Fetches<'k> for $list {
            type Output = $output;

            fn collect(tensors: Vec<Tensor>) -> $output {
                <$output>::try_from(tensors).ok().expect("there is a tensor for each fetch")
            }
        }
    )+};
}

fetches! {
    [const N: usize] [K; N] => [Tensor; N];
    [] &[K] => Vec<Tensor>;
    [] &Vec<K> => Vec<Tensor>;
    [] Vec<K> => Vec<Tensor>;
}
