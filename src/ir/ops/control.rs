//! The loop over whole values. A branch is such a loop of one round or none.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::description::{AxisFlow, Splitting};
use super::{Loop, LoopKind, Role, Yield};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::ir::{Atom, Block, Dim, Op, Type};
use crate::tensor::DType;

/// Runs a body in rounds. A step input or stacked result has a first axis with an item for each.
pub(crate) type While = Loop<Rounds>;

/// What decides whether a round runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Control {
    /// The first operand, a carry, is true.
    While,
    /// It is the first round, and the first operand, an invariant, is true.
    When,
    /// Fewer rounds have run than the count, which an earlier loop has defined.
    Counted { reverse: bool },
}

/// The rounds that a [`While`] runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rounds {
    pub(crate) control: Control,
    /// How many there are. A data-dependent loop defines this symbol.
    pub(crate) count: Dim,
    /// The sizes that the body defines, which mean nothing outside their round.
    pub(crate) locals: BTreeSet<Arc<str>>,
}

impl Rounds {
    /// Whether the round of this number runs, given the first operand's present value or the count.
    pub(crate) fn runs(&self, round: usize, condition: impl FnOnce() -> bool, count: impl FnOnce() -> usize) -> bool {
        match self.control {
            Control::While => condition(),
            Control::When => round == 0 && condition(),
            Control::Counted { .. } => round < count(),
        }
    }

    /// Says in which round a NaN came up.
    pub(crate) fn locate(&self, error: Error, round: usize) -> Error {
        let repeats = error.kind() == ErrorKind::Nan && self.control != Control::When;
        if repeats { error.note(format!("in round {round} of a loop")) } else { error }
    }

    pub(crate) fn is_reversed(&self) -> bool {
        self.control == Control::Counted { reverse: true }
    }
}

impl LoopKind for Rounds {
    const IS_LAZY: bool = true;

    fn into_op(looped: While) -> Op {
        looped.into()
    }

    fn name(&self) -> &'static str {
        match self.control {
            Control::While => "while",
            Control::When => "when",
            Control::Counted { .. } => "repeat",
        }
    }

    fn attributes(&self) -> String {
        format!("rounds={}{}", self.count, if self.is_reversed() { " reverse" } else { "" })
    }

    /// Replicas run the same rounds, and each node of the body is judged by itself.
    fn axis_flow(_: &While) -> AxisFlow {
        AxisFlow::INDEPENDENT
    }

    fn splitting(_: &While) -> Splitting {
        Splitting::Never
    }

    fn check(&self, body: &Block, roles: &[Role]) -> Result<()> {
        if self.is_data_dependent() {
            let role = if self.control == Control::While { Role::Carry } else { Role::Invariant };
            let fits = roles.first() == Some(&role) && body.types[body.params[0]] == Type::scalar(DType::Bool);
            ensure!(fits && !roles.contains(&Role::Step), Type, "the first operand is no condition");
            let is_fresh = matches!(self.count.atom(), Some(atom @ Atom::Symbol(_)) if atom.computed_name().is_some());
            ensure!(is_fresh, Type, "cannot define the size {}", self.count);
        }
        ensure!(!roles.contains(&Role::Static), Type, "only a scan has static inputs");
        Ok(())
    }

    fn inner_type(&self, ty: &Type, role: Role) -> Result<Type> {
        if role != Role::Step {
            return Ok(ty.clone());
        }
        ensure!(*ty.dim(0)? == self.count, Type, "{ty} does not have one item for each round");
        Ok(ty.with_shape(&ty.shape()[1..]))
    }

    fn result_type(&self, ty: &Type, how: Yield) -> Result<Type> {
        let is_local = &mut |atom: &Atom| atom.name().is_some_and(|name| self.locals.contains(name));
        let escapes = ty.shape().iter().any(|dim| dim.any_atom(is_local));
        ensure!(!escapes, Type, "{ty} has a size that is computed inside, so it cannot be a result");
        Ok(if how == Yield::Stack { ty.with_shape([&self.count].into_iter().chain(ty.shape())) } else { ty.clone() })
    }

    fn reversed(&self) -> Self {
        Self { control: Control::Counted { reverse: !self.is_reversed() }, ..self.clone() }
    }

    fn is_data_dependent(&self) -> bool {
        matches!(self.control, Control::While | Control::When)
    }
}
