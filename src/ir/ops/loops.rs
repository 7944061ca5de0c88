//! What the two kinds of loop share: a closed body, and how values cross its edge.

use std::fmt::Debug;
use std::hash::Hash;

use super::description::{AxisFlow, Description, Failure, Halves, Splitting};
use super::{OpDef, Types};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::ir::{Block, Op, Type, Value};

/// How an operand of a loop reaches its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// One item per step: each step sees its own.
    Step,
    /// One item per sequence, seen by each of its steps.
    Static,
    /// What the first step sees; later steps see what the last one yielded.
    Carry,
    /// Seen whole by every step.
    Invariant,
}

/// How a result of the body becomes a result of the loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Yield {
    /// The next value of the carry with this operand number. The result is its final value.
    Carry(usize),
    /// The items of all steps, in the order of a step input.
    Stack,
    /// The sum over steps: for each sequence if the value has their rows, and else over all.
    Sum,
}

/// What a loop runs over, which relates the types inside it to those outside.
pub(crate) trait LoopKind: Clone + Debug + Eq + Hash {
    /// Whether nothing in the body runs unless a step does, so that no work may leave it.
    const IS_LAZY: bool;

    fn into_op(looped: Loop<Self>) -> Op;

    fn name(&self) -> &'static str;

    fn attributes(&self) -> String;

    /// How a loop of this kind treats the axes of its operands.
    fn axis_flow(looped: &Loop<Self>) -> AxisFlow;

    /// Whether threads can share the work of a loop of this kind.
    fn splitting(looped: &Loop<Self>) -> Splitting;

    /// Checks what this kind of loop asks beyond the common rules.
    fn check(&self, body: &Block, roles: &[Role]) -> Result<()>;

    /// The type in the body of an operand.
    fn inner_type(&self, ty: &Type, role: Role) -> Result<Type>;

    /// The type of the result that yields a body value of type `ty`.
    fn result_type(&self, ty: &Type, how: Yield) -> Result<Type>;

    /// The same steps in the opposite order.
    fn reversed(&self) -> Self;

    /// Whether the value of the first operand decides if a step runs, so that the count is not known beforehand.
    fn is_data_dependent(&self) -> bool {
        false
    }
}

/// Runs `body` once for each step of `span`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Loop<C> {
    pub(crate) span: C,
    pub(crate) body: Block,
    /// For each operand, and so for each parameter of the body.
    pub(crate) roles: Vec<Role>,
    /// For each result of the body, and so of the loop.
    pub(crate) yields: Vec<Yield>,
}

impl<C: LoopKind> Loop<C> {
    /// The parameters of the body with their roles.
    pub(crate) fn params(&self) -> impl Iterator<Item = (Value, Role)> {
        self.body.params.iter().copied().zip(self.roles.iter().copied())
    }

    /// The results of the body with how they are yielded.
    pub(crate) fn results(&self) -> impl Iterator<Item = (Value, Yield)> {
        self.body.results.iter().copied().zip(self.yields.iter().copied())
    }

    /// The next value of each carry.
    pub(crate) fn updates(&self) -> impl Iterator<Item = Value> {
        self.results().filter(|(_, how)| matches!(how, Yield::Carry(_))).map(|(value, _)| value)
    }

    /// The number and type of the result that yields `value` in this way, which is added if new.
    pub(crate) fn yielding(&mut self, value: Value, how: Yield) -> Result<(usize, Type)> {
        let ty = self.span.result_type(&self.body.types[value], how)?;
        let known = self.results().position(|known| known == (value, how));
        if known.is_none() {
            self.body.results.push(value);
            self.yields.push(how);
        }
        Ok((known.unwrap_or(self.yields.len() - 1), ty))
    }
}

impl<C: LoopKind> OpDef for Loop<C> {
    fn name(&self) -> &'static str {
        self.span.name()
    }

    fn attributes(&self) -> String {
        self.span.attributes()
    }

    fn describe(&self) -> Description {
        // A loop allocates as it goes, so it can fail even if its body cannot.
        let failure = self.body.failure().max(Failure::OnResources);
        Description {
            axes: C::axis_flow(self),
            failure,
            splitting: C::splitting(self),
            results: self.yields.len(),
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let Loop { span, body, roles, yields } = self;
        let matched = operands.len() == body.params.len()
            && roles.len() == body.params.len()
            && yields.len() == body.results.len();
        ensure!(matched, Type, "the operands and results do not match the body");
        span.check(body, roles)?;
        for (index, ((param, role), operand)) in self.params().zip(operands).enumerate() {
            let expected = span.inner_type(operand, role)?;
            let found = &body.types[param];
            ensure!(expected == *found, Type, "the body takes {found}, not {expected}");
            ensure!(role != Role::Invariant || !found.mentions_active(), Type, "{found} is captured");
            let updates = yields.iter().filter(|&&how| how == Yield::Carry(index)).count();
            ensure!(updates == usize::from(role == Role::Carry), Type, "a carry needs one update");
        }
        let result = |(value, how): (Value, Yield)| {
            let ty = &body.types[value];
            if let Yield::Carry(index) = how {
                let carried = body.params.get(index).map(|&param| &body.types[param]);
                ensure!(carried == Some(ty), Type, "a carry changes its type to {ty}");
            }
            span.result_type(ty, how)
        };
        self.results().map(result).collect_dyn()
    }
}
