//! Gradients through quantised values, by the straight-through estimator.
//!
//! Integers carry no gradient. So each integer value that a quantising op makes has a *surrogate*: floats with the same
//! values, whose gradient treats rounding as the identity and is zero where the integers saturate. An op that turns
//! the integers into floats again reads their surrogate instead.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use crate::erased::IteratorExt;
use crate::formats::build::arithmetic::integer_range;
use crate::ir::{Op, Ref, Var};
use crate::tensor::DType;

/// Through how many ops a value is followed back to the op that has quantised it.
const MOST_STEPS: usize = 64;

/// The surrogates of a model's integer values. `None` records that a value has none.
#[derive(Default)]
pub(super) struct Surrogates<'g>(RefCell<FxHashMap<Ref, Option<Var<'g>>>>);

impl<'g> Surrogates<'g> {
    /// Rounds `steps`, adds the zero point, and saturates to the integer dtype `dtype`.
    pub(super) fn quantize(&self, steps: Var<'g>, zero: Option<Var<'g>>, dtype: DType) -> Var<'g> {
        let rounded = zero.map_or(steps.round(), |zero| steps.round() + zero.cast(steps.dtype()));
        let [low, high] = integer_range(dtype).map(|end| end as f64);
        let integers = rounded.cast(dtype);
        let is_in_range = rounded.clamp(low, high).equal(rounded);
        let pass_through = |grad| is_in_range.select(grad, 0.0);
        self.record(integers, steps.guard().custom_gradient(steps, integers.cast(steps.dtype()), pass_through))
    }

    /// Records floats that have the values of `integers`, and returns `integers`.
    pub(super) fn record(&self, integers: Var<'g>, surrogate: Var<'g>) -> Var<'g> {
        self.0.borrow_mut().insert(integers.id, Some(surrogate));
        integers
    }

    /// Casts `x`. If that makes floats of a quantised value, they have its gradient.
    pub(super) fn cast(&self, x: Var<'g>, dtype: DType) -> Var<'g> {
        let may_have_one = x.dtype().is_integer() && dtype.is_float() && !self.0.borrow().is_empty();
        may_have_one.then(|| self.find(x, MOST_STEPS)).flatten().unwrap_or(x).cast(dtype)
    }

    fn find(&self, x: Var<'g>, steps_left: usize) -> Option<Var<'g>> {
        if let Some(&known) = self.0.borrow().get(&x.id) {
            return known;
        }
        let found = steps_left.checked_sub(1).and_then(|steps_left| self.derive(x, steps_left));
        self.0.borrow_mut().insert(x.id, found);
        found
    }

    /// If the op that has made `x` only moves or chooses elements, this applies it to their surrogates.
    fn derive(&self, x: Var<'g>, steps_left: usize) -> Option<Var<'g>> {
        let (op, mut operands) = x.producer()?;
        let data = match op {
            Op::Reshape(_) | Op::Conform(_) | Op::Transpose(_) | Op::Broadcast(_) | Op::Slice(_) | Op::Gather(_) => {
                0..1
            }
            Op::Concat(_) => 0..operands.len(),
            Op::Select(_) => 1..3,
            _ => return None,
        };
        let data = &mut operands[data];
        let found: Vec<_> = data.iter().map(|&operand| self.find(operand, steps_left)).collect_dyn();
        let dtype = found.iter().flatten().map(|surrogate| surrogate.dtype()).max_by_key(|dtype| dtype.size())?;
        for (operand, surrogate) in data.iter_mut().zip(found) {
            *operand = surrogate.unwrap_or(*operand).cast(dtype);
        }
        Some(x.beside(op, &operands))
    }
}
