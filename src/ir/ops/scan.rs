//! The loop over the steps of a batch of sequences.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{OpDef, Relation, Types};
use crate::error::{Result, ensure, error};
use crate::ir::{Atom, Block, Dim, Node, Type, Value};

/// How an operand of a scan reaches its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// One item per step: each step sees its own.
    Step,
    /// One item per sequence, seen by each of its steps.
    Static,
    /// One row per sequence, which its first step sees; later steps see what the last one yielded.
    Carry,
    /// Seen whole by every step.
    Invariant,
}

/// How a result of the body becomes a result of the scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Yield {
    /// The next value of the carry with this operand number. The result is its final value.
    Carry(usize),
    /// The items of all steps, in the order of a step input.
    Stack,
    /// The sum over steps: for each sequence if the value has the row axis, and else over all.
    Sum,
}

/// What a loop runs over, which relates the sizes inside it to those outside.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Span {
    /// Each of its entries is a step. It is an outermost level, unless the loop has left another.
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
        let rows = ty.shape().first().filter(|rows| *rows.root() == Dim::active() && has_rows(ty))?;
        Some(ty.with_dim(0, self.outer_dim(rows, role)?))
    }

    /// The type in the body of an operand.
    pub(crate) fn inner_type(&self, ty: &Type, role: Role) -> Result<Type> {
        if role == Role::Invariant {
            return Ok(ty.clone());
        }
        let (rows, outer) = (ty.dim(0)?, self.outer_rows(role));
        let inner = ty.with_dim(0, rows.replace(outer, &Dim::active()));
        let item = if role == Role::Step { "step" } else { "sequence" };
        let fits = self.outer_type(&inner, role).as_ref() == Some(ty);
        ensure!(fits, Type, "{ty} does not have one item for each {item} of {}", self.level);
        ensure!(role != Role::Carry || rows == outer, Type, "a memory cannot be ragged");
        Ok(inner)
    }
}

/// Whether the first axis, and no other, holds consecutive rows for each running sequence.
fn has_rows(ty: &Type) -> bool {
    let Some((rows, rest)) = ty.shape().split_first() else { return false };
    let terms = rows.terms();
    let [term] = &terms[..] else { return false };
    let mut own = term.factors.iter().map(|atom| Dim::from(atom.clone())).filter(Dim::mentions_active);
    own.next().is_some_and(|unit| *unit.root() == Dim::active())
        && own.next().is_none()
        && !rest.iter().any(Dim::mentions_active)
}

/// Runs `body` once per step on the sequences that have that step, as `active` rows.
///
/// The body treats each sequence apart, except in values that it yields as sums. So the result is
/// the same however the sequences are ordered and grouped.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scan {
    pub(crate) span: Span,
    pub(crate) body: Block,
    /// For each operand, and so for each parameter of the body.
    pub(crate) roles: Vec<Role>,
    /// For each result of the body, and so of the scan.
    pub(crate) yields: Vec<Yield>,
}

impl Scan {
    /// Whether a node of a body gives each sequence a result that depends on that sequence alone.
    pub(crate) fn is_rowwise(body: &Block, node: &Node) -> bool {
        let (def, operands) = (node.op.def(), body.types_of(&node.operands));
        let reads_size = def.requirements(&operands).iter().any(|requirement| {
            let [a, b] = &requirement.sizes;
            let levels = a.is_ragged() && b.is_ragged() && a.root() == b.root();
            (a.mentions_active() || b.mentions_active()) && !(levels && requirement.relation != Relation::Stretches)
        });
        node.results.iter().all(|&result| has_rows(&body.types[result]))
            && operands.iter().all(|ty| has_rows(ty) || !ty.mentions_active())
            && !def.mixes_rows(&operands)
            && !reads_size
    }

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

    /// The type of the result that yields a body value of type `ty`.
    pub(crate) fn result_type(span: &Span, ty: &Type, how: Yield) -> Result<Type> {
        let outer = match how {
            Yield::Sum if !ty.mentions_active() => Some(ty.clone()),
            Yield::Sum | Yield::Carry(_) => span.outer_type(ty, Role::Static),
            Yield::Stack => span.outer_type(ty, Role::Step),
        };
        outer.ok_or_else(|| error!(Type, "{ty} does not have one item for each running sequence"))
    }
}

impl OpDef for Scan {
    fn name(&self) -> &'static str {
        "scan"
    }

    fn attributes(&self) -> String {
        format!("{}{}", self.span.level, if self.span.reverse { " reverse" } else { "" })
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let Scan { span, body, roles, yields } = self;
        ensure!(span.level.is_ragged(), Type, "{} is no level", span.level);
        let counts = [operands.len(), roles.len(), yields.len()];
        let matched = counts == [body.params.len(), body.params.len(), body.results.len()];
        ensure!(matched, Type, "the operands and results do not match the body");
        for (index, ((param, role), operand)) in self.params().zip(operands).enumerate() {
            let (expected, found) = (span.inner_type(operand, role)?, &body.types[param]);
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
            Scan::result_type(span, ty, how)
        };
        self.results().map(result).collect()
    }
}
