//! Several values as one.

use crate::ir::Var;

/// The values that a loop or branch takes or gives: a [`Var`], or an array or `Vec` of them.
pub trait Bundle<'g>: sealed::Bundle<'g> {}

impl<'g> Bundle<'g> for Var<'g> {}
impl<'g, const N: usize> Bundle<'g> for [Var<'g>; N] {}
impl<'g> Bundle<'g> for Vec<Var<'g>> {}

mod sealed {
    use super::Var;

    pub trait Bundle<'g>: Clone {
        fn vars(&self) -> &[Var<'g>];
        fn vars_mut(&mut self) -> &mut [Var<'g>];
    }

    impl<'g> Bundle<'g> for Var<'g> {
        fn vars(&self) -> &[Self] {
            std::slice::from_ref(self)
        }

        fn vars_mut(&mut self) -> &mut [Self] {
            std::slice::from_mut(self)
        }
    }

    impl<'g, const N: usize> Bundle<'g> for [Var<'g>; N] {
        fn vars(&self) -> &[Var<'g>] {
            self
        }

        fn vars_mut(&mut self) -> &mut [Var<'g>] {
            self
        }
    }

    impl<'g> Bundle<'g> for Vec<Var<'g>> {
        fn vars(&self) -> &[Var<'g>] {
            self
        }

        fn vars_mut(&mut self) -> &mut [Var<'g>] {
            self
        }
    }
}

/// A bundle of the same type and length as `like`, filled with the next items of `values`.
pub(super) fn rebundle<'g, B: Bundle<'g>>(like: &B, values: &mut impl Iterator<Item = Var<'g>>) -> B {
    let mut bundle = like.clone();
    for (var, value) in bundle.vars_mut().iter_mut().zip(values) {
        *var = value;
    }
    bundle
}
