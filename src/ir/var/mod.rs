//! `Var`: a value under construction, with every op as a method or operator.
//!
//! A few small methods are called from hundreds of places. They are marked `#[inline(never)]`, since copies of them
//! would lengthen the build and gain nothing.

mod activation;
mod along;
mod arithmetic;
mod compound;
mod fourier;
mod index;
mod matmul;
mod order;
mod padding;
mod rearrange;
mod reduce;
mod regroup;
mod sequence;
mod shape;

use std::fmt;

pub use self::arithmetic::Operand;
#[cfg(feature = "formats")]
pub(crate) use self::arithmetic::unify_shapes;
pub use self::sequence::Pool;
use super::guard::Ref;
use super::ops::StopGradient;
use super::{Guard, Handle, Op, Type, Vars};
use crate::error::{Result, error};
use crate::tensor::DType;

/// A value of a program, for as long as its [`Guard`] lives.
///
/// Ops are methods and operators. Each infers its type at once. If it cannot, the guard returns an
/// error located at that call, and until then all ops give inert values. Negative axes count from
/// the end. On integers and truth values, `!`, `&`, `|` and `^` are bitwise.
#[doc(alias("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor"))]
#[derive(Clone, Copy)]
pub struct Var<'g> {
    guard: &'g Guard,
    pub(crate) id: Ref,
}

/// Builds a composite op, given the type of its first operand.
type Composite<'a, 'g> = Box<dyn FnOnce(&Type) -> Result<Var<'g>> + 'a>;

impl<'g> Var<'g> {
    pub(super) fn new(guard: &'g Guard, id: Ref) -> Self {
        Self { guard, id }
    }

    /// The guard that this belongs to, with which a layer can make its parameters.
    pub fn guard(self) -> &'g Guard {
        self.guard
    }

    /// The dtype and shape. After a failure in the guard, new values claim to be `f32[]`.
    #[inline(never)]
    pub fn ty(self) -> Type {
        self.guard.type_of(self.id)
    }

    /// The type of the elements.
    #[inline(never)]
    pub fn dtype(self) -> DType {
        self.ty().dtype()
    }

    /// Names this value in the current scope, so that it can be fetched and shows in the IR.
    #[track_caller]
    pub fn named(self, name: &str) -> Self {
        self.guard.label(name, self);
        self
    }

    /// A handle to feed or fetch this value by, which can be returned from the guard.
    #[track_caller]
    pub fn handle(self) -> Handle {
        self.guard.handle(self)
    }

    /// The same value, through which no gradient flows.
    #[track_caller]
    pub fn stop_gradient(self) -> Self {
        self.apply(StopGradient)
    }

    /// Applies an op of one operand and one result.
    #[track_caller]
    pub(crate) fn apply(self, op: impl Into<Op>) -> Self {
        self.guard.emit_one(op.into(), &[self])
    }

    /// Applies an op of two operands and one result.
    #[track_caller]
    pub(crate) fn apply_with(self, op: impl Into<Op>, other: Self) -> Self {
        self.guard.emit_one(op.into(), &[self, other])
    }

    /// Adds a node whose sizes were taken from this value's type, so that `active` in them means this value's loop.
    #[track_caller]
    pub(crate) fn beside(self, op: impl Into<Op>, operands: &[Self]) -> Self {
        self.guard.emit_in(self.guard.frame_of(self), op.into(), operands)[0]
    }

    /// Builds a composite op, whose own errors show `self` and `others` as its operands.
    #[track_caller]
    pub(crate) fn compose(self, op: &'static str, others: &[Self], build: impl FnOnce(&Type) -> Result<Self>) -> Self {
        // Boxing the closure lets the hundred or so composite ops share one copy of the rest.
        self.compose_boxed(op, others, Box::new(build))
    }

    #[track_caller]
    fn compose_boxed(self, op: &'static str, others: &[Self], build: Composite<'_, 'g>) -> Self {
        self.guard.at(&self.guard.origin().part_of(op), || {
            build(&self.ty()).unwrap_or_else(|error| self.guard.reject(op, error, &[&[self], others].concat()))
        })
    }

    /// The op and operands that computed this value.
    pub(crate) fn producer(self) -> Option<(Op, Vars<'g>)> {
        self.guard.producer(self)
    }

    /// Whether both are the very same value.
    pub(crate) fn is(self, other: Self) -> bool {
        self.id == other.id
    }
}

/// The axis that a user means, for an op that would move rows from one sequence to another if that were ragged.
fn dense_axis(ty: &Type, axis: isize, hint: &str) -> Result<usize> {
    let axis = ty.axis(axis)?;
    if ty.shape()[axis].is_ragged() {
        return Err(error!(Type, "axis {axis} is ragged, so this would mix its sequences").hint(hint));
    }
    Ok(axis)
}

impl fmt::Debug for Var<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Var({})", self.ty())
    }
}
