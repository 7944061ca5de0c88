//! The values of sizes and levels where the interpreter runs a block.

use std::borrow::Cow;
use std::ops::Range;

use super::array::Array;
use crate::error::Result;
use crate::exec::request::{Bindings, longest_length};
use crate::ir::ops::{Role, Span};
use crate::ir::{Atom, Block, Dim, Type};
use crate::tensor::{DType, Tensor};

/// Runs the body of a loop on its parameters, and returns its results.
pub(super) type RunBody = fn(&Env<'_>, &Block, Vec<Array>) -> Result<Vec<Array>>;

/// What sizes and dtypes mean where a block runs.
#[derive(Clone, Copy)]
pub(super) struct Env<'a> {
    pub(super) bindings: &'a Bindings<'a>,
    /// Present in the body of a scan.
    pub(super) iteration: Option<&'a Iteration<'a>>,
    /// Whether every float is an f64, whatever its type says.
    pub(super) in_f64: bool,
}

impl<'a> Env<'a> {
    pub(super) fn size(&self, dim: &Dim) -> usize {
        dim.evaluate(&mut |atom| match atom {
            Atom::Active => 1,
            Atom::Level { .. } => self.offsets(&atom.clone().into()).last().copied().unwrap_or(0),
            Atom::Longest(level) => longest_length(&self.offsets(level)),
            _ => self.bindings.size(&atom.clone().into()),
        })
    }

    pub(super) fn offsets(&self, level: &Dim) -> Cow<'a, [usize]> {
        match self.iteration.filter(|_| level.mentions_active()) {
            Some(iteration) => iteration.offsets(level).into(),
            None => self.bindings.offsets(level).into(),
        }
    }

    pub(super) fn shape(&self, ty: &Type) -> Vec<usize> {
        ty.shape().iter().map(|dim| self.size(dim)).collect()
    }

    pub(super) fn dtype(&self, ty: &Type) -> DType {
        if self.in_f64 && ty.dtype().is_float() { DType::F64 } else { ty.dtype() }
    }

    pub(super) fn to_tensor(self, array: &Array, ty: &Type) -> Result<Tensor> {
        let tensor = Tensor::from_scalars(self.dtype(ty), array.shape(), &mut array.iter().copied())?;
        Ok(tensor.with_levels(self.bindings.levels(ty)))
    }
}

/// One time step of one sequence, in a scan.
pub(super) struct Iteration<'a> {
    pub(super) outside: &'a Env<'a>,
    pub(super) span: &'a Span,
    pub(super) sequence: usize,
    /// The step's entry in the loop's level.
    pub(super) step: usize,
}

impl Iteration<'_> {
    /// The entries outside that `active`, or a level under it, stands for now.
    fn entries(&self, dim: &Dim, role: Role) -> Range<usize> {
        let Some(parent) = dim.parent() else {
            let item = if role == Role::Step { self.step } else { self.sequence };
            return item..item + 1;
        };
        let outer = self.outer_offsets(dim, role);
        let groups = self.entries(parent, role);
        outer[groups.start]..outer[groups.end]
    }

    fn outer_offsets(&self, level: &Dim, role: Role) -> Vec<usize> {
        self.outside.offsets(&self.span.outer_dim(level, role).expect("the level has this role")).into_owned()
    }

    /// The offsets of a level under `active`.
    fn offsets(&self, level: &Dim) -> Vec<usize> {
        let role = self.span.role_of_level(level);
        let groups = self.entries(level.parent().expect("a level has a parent"), role);
        let outer = &self.outer_offsets(level, role)[groups.start..=groups.end];
        outer.iter().map(|offset| offset - outer[0]).collect()
    }

    /// The rows outside the scan that a body value of type `ty` stands for now.
    pub(super) fn rows(&self, ty: &Type, role: Role) -> ndarray::Slice {
        self.entries(&ty.shape()[0], role).into()
    }
}
