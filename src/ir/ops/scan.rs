//! The loop over the steps of a batch of sequences.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::description::{AxisFlow, Mixed, Splitting};
use super::{Items, Loop, LoopKind, Reduction, Role, Yield};
use crate::error::{Result, ensure, error};
use crate::ir::{Atom, Block, Dim, Node, Op, Type, Value};

/// The sequences that are running in a step.
const RUNNING: Items<'static> = Items(&Atom::Active);

/// The sequences that a scan runs over.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Span {
    /// Each of its entries is a step.
    pub(crate) level: Dim,
    /// Whether each sequence runs from its end.
    pub(crate) reverse: bool,
    /// The levels directly inside `level`. Any other level under `active` is of a static input.
    pub(crate) step_levels: BTreeSet<Arc<str>>,
}

impl Span {
    /// The number of sequences.
    pub(crate) fn batch(&self) -> &Dim {
        self.level.parent().unwrap_or(&self.level)
    }

    /// What `active` stands for in a value of this role.
    pub(crate) fn outer_rows(&self, role: Role) -> &Dim {
        if role == Role::Step { &self.level } else { self.batch() }
    }

    /// The role of the inputs that bind a level under `active`.
    pub(crate) fn role_of_level(&self, level: &Dim) -> Role {
        let name = level.levels().first().and_then(|outermost| outermost.level_name());
        if name.is_some_and(|name| self.step_levels.contains(name)) { Role::Step } else { Role::Static }
    }

    /// A size of the body as it is outside, taken over all steps or over all sequences. There is
    /// none if it has a level of the other role.
    pub(crate) fn outer_dim(&self, dim: &Dim, role: Role) -> Option<Dim> {
        let foreign = &mut |atom: &Atom| {
            matches!(atom, Atom::Level { parent, .. } if *parent == Dim::active())
                && (self.role_of_level(&atom.clone().into()) == Role::Step) != (role == Role::Step)
        };
        (!dim.any_atom(foreign)).then(|| dim.replace(&Dim::active(), self.outer_rows(role)))
    }

    /// The type outside of a body value that has one item per running sequence.
    pub(crate) fn outer_type(&self, ty: &Type, role: Role) -> Option<Type> {
        let rows = ty.shape().first().filter(|rows| *rows.root() == Dim::active() && RUNNING.have_rows_in(ty))?;
        Some(ty.with_dim(0, self.outer_dim(rows, role)?))
    }
}

impl LoopKind for Span {
    const IS_LAZY: bool = false;

    fn into_op(scan: Scan) -> Op {
        scan.into()
    }

    fn name(&self) -> &'static str {
        "scan"
    }

    fn attributes(&self) -> String {
        format!("{}{}", self.level, if self.reverse { " reverse" } else { "" })
    }

    fn axis_flow(scan: &Scan) -> AxisFlow {
        let mixed = |(operand, role): (usize, &Role)| match role {
            Role::Invariant => Mixed::Operand(operand),
            Role::Step | Role::Static | Role::Carry => Mixed::OperandInnerAxes(operand),
        };
        AxisFlow::mixes(Vec::from_iter(scan.roles.iter().enumerate().map(mixed))).and_reduces(Reduction::Sum)
    }

    /// Threads take whole sequences. That rules out a sum over all sequences, whose order would then depend on the
    /// threads, and a NaN check, which must find the same first NaN however the loop is split.
    fn splitting(scan: &Scan) -> Splitting {
        let sums_over_all = scan.results().any(|(value, how)| scan.is_sum_over_all(value, how));
        let checks_nan = scan.body.any_op(&|op| matches!(op, Op::NanCheck(_)));
        if sums_over_all || checks_nan { Splitting::Never } else { Splitting::Allowed }
    }

    fn check(&self, body: &Block, _: &[Role]) -> Result<()> {
        ensure!(self.level.is_ragged(), Type, "{} is no level", self.level);
        ensure!(!body.nodes.iter().any(|node| node.op.is_host_op()), Type, "a step cannot learn sizes or branch");
        Ok(())
    }

    fn reversed(&self) -> Self {
        Self { reverse: !self.reverse, ..self.clone() }
    }

    fn result_type(&self, ty: &Type, how: Yield) -> Result<Type> {
        let outer = match how {
            Yield::Sum if !ty.mentions_active() => Some(ty.clone()),
            Yield::Sum | Yield::Carry(_) => self.outer_type(ty, Role::Static),
            Yield::Stack => self.outer_type(ty, Role::Step),
        };
        outer.ok_or_else(|| error!(Type, "{ty} does not have one item for each running sequence"))
    }

    fn inner_type(&self, ty: &Type, role: Role) -> Result<Type> {
        if role == Role::Invariant {
            return Ok(ty.clone());
        }
        let rows = ty.dim(0)?;
        let outer = self.outer_rows(role);
        let inner = ty.with_dim(0, rows.replace(outer, &Dim::active()));
        let item = if role == Role::Step { "step" } else { "sequence" };
        let fits = self.outer_type(&inner, role).as_ref() == Some(ty);
        ensure!(fits, Type, "{ty} does not have one item for each {item} of {}", self.level);
        ensure!(role != Role::Carry || rows == outer, Type, "a memory cannot be ragged");
        Ok(inner)
    }
}

/// Runs `body` once per step on the sequences that have that step, as `active` rows.
///
/// The body treats each sequence apart, except in values that it yields as sums. So the result is
/// the same however the sequences are ordered and grouped.
pub(crate) type Scan = Loop<Span>;

impl Scan {
    /// Whether a yielded value is summed over all sequences, rather than for each.
    pub(crate) fn is_sum_over_all(&self, value: Value, how: Yield) -> bool {
        how == Yield::Sum && !self.body.types[value].mentions_active()
    }

    /// Whether a node of a body gives each sequence a result that depends on that sequence alone.
    pub(crate) fn is_rowwise(body: &Block, node: &Node) -> bool {
        RUNNING.are_kept_apart_by(body, node)
    }
}
