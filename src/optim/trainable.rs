//! A parameter as an optimizer sees it.

use crate::error::error;
use crate::ir::ops::{Binary, ScatterAdd};
use crate::ir::{Op, Type, Var};
use crate::tensor::DType;

/// A parameter to update. If it is [sparse](crate::Backward::sparse), all values here are only the rows
/// that the run looks up, so a rule need not know.
#[derive(Clone, Copy, Debug)]
pub struct Trainable<'a, 'g> {
    /// Its full name.
    pub name: &'a str,
    /// Its value as the run begins, which is the target for [`assign`](crate::Guard::assign).
    pub value: Var<'g>,
    /// The gradient to follow.
    pub gradient: Var<'g>,
    /// Which rows the values stand for, if it is sparse.
    pub(super) rows: Option<SparseRows<'g>>,
}

/// The rows of a sparse parameter that a run looks up.
#[derive(Clone, Copy, Debug)]
pub(super) struct SparseRows<'g> {
    /// The whole parameter.
    table: Var<'g>,
    /// The distinct indices of the rows.
    ids: Var<'g>,
}

impl<'a, 'g> Trainable<'a, 'g> {
    pub(super) fn new(name: &'a str, value: Var<'g>, gradient: Var<'g>) -> Self {
        Self { name, value, gradient, rows: None }
    }

    /// Declares state with an element for each of the parameter's, named `{name}@{suffix}`. It starts at
    /// zero, is at least f32, and is a target for [`assign`](crate::Guard::assign).
    #[track_caller]
    pub fn state(&self, suffix: &str) -> Var<'g> {
        let ty = self.rows.map_or(self.value, |rows| rows.table).ty();
        let name = format!("{}@{suffix}", self.name);
        let state = self.value.guard().optimizer_state(&name, ty.with_dtype(ty.dtype().widened()));
        self.rows.map_or(state, |rows| state.gather(rows.ids))
    }

    /// Declares scalar state named `{name}@{suffix}`, which starts at zero.
    pub(super) fn counter(&self, suffix: &str, dtype: DType) -> Var<'g> {
        self.value.guard().optimizer_state(&format!("{}@{suffix}", self.name), Type::scalar(dtype))
    }

    /// The value and the gradient in the dtype of the state.
    pub(super) fn widened(&self) -> [Var<'g>; 2] {
        [self.value, self.gradient].map(|var| var.cast(self.value.dtype().widened()))
    }

    /// Assigns the parameter a value in the dtype of the state.
    pub(super) fn set(&self, value: Var<'g>) {
        self.value.guard().assign(self.value, value.cast(self.value.dtype()));
    }

    /// Declares state for a running sum or mean, assigns it `old * keep + term`, and returns that new value.
    pub(super) fn running(&self, suffix: &str, keep: f64, term: Var<'g>) -> Var<'g> {
        let old = self.state(suffix);
        let new = old * keep + term;
        old.guard().assign(old, new);
        new
    }

    /// Restricts the parameter to the rows that the run looks up. Its gradient must be a sum of `scatter_add`s, one
    /// for each lookup, whose indices and updates are taken apart here.
    pub(super) fn sparse(self) -> Self {
        let g = self.value.guard();
        let ty = self.value.ty();
        let mut pending = vec![self.gradient];
        let mut terms = Vec::new();
        let mut ids = Vec::new();
        while let Some(gradient) = pending.pop() {
            match gradient.producer() {
                Some((Op::Binary(Binary::Add), parts)) => pending.extend(parts.into_iter().rev()),
                Some((Op::ScatterAdd(_), lookup)) => {
                    let count = lookup[1].ty().count();
                    terms.push(lookup[0].reshaped(ty.with_dim(0, &count).shape()));
                    ids.push(lookup[1].reshaped(&[count]).cast(DType::I64));
                }
                _ => {
                    let error = error!(
                        Gradient,
                        "`{}` cannot be sparse, since the loss does not only look up its rows", self.name
                    );
                    g.fail(error.hint("a lookup inside a loop counts as another use; look up before the loop"));
                    return self;
                }
            }
        }
        let [ids, positions] = g.concat(0, ids).unique();
        let gradient = g.concat(0, terms).apply_with(ScatterAdd { rows: ids.dim(0) }, positions);
        Self { value: self.value.gather(ids), gradient, rows: Some(SparseRows { table: self.value, ids }), ..self }
    }
}
