//! Ops of other formats that the user's own functions import.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use crate::error::{Result, ensure, error};
use crate::ir::{Guard, Var};

/// A node of an imported model whose op has been bound to a function, with
/// [`onnx::Import::bind_op`](super::onnx::Import::bind_op) or [`pytorch::Import::bind_op`](super::pytorch::Import::bind_op).
///
/// Of a PyTorch operator, the arguments that are tensors, computed numbers or `None` are its inputs, and the others its
/// attributes. The tensors of a list are one input each.
#[derive(Debug)]
pub struct ForeignNode<'g> {
    pub(super) guard: &'g Guard,
    pub(super) inputs: Vec<Option<Var<'g>>>,
    pub(super) attributes: BTreeMap<String, Attribute>,
}

/// One number counts as a list of it.
#[derive(Debug)]
pub(super) enum Attribute {
    Integers(Vec<i64>),
    Floats(Vec<f64>),
    Text(String),
}

impl<'g> ForeignNode<'g> {
    /// The guard of the program that is being imported.
    pub fn guard(&self) -> &'g Guard {
        self.guard
    }

    /// Its inputs in order. An optional one that is left out is `None`.
    pub fn inputs(&self) -> &[Option<Var<'g>>] {
        &self.inputs
    }

    /// An input that must be there.
    pub fn input(&self, index: usize) -> Result<Var<'g>> {
        self.inputs.get(index).copied().flatten().ok_or_else(|| error!(Format, "input {index} is missing"))
    }

    /// The attribute with this name, if that is one integer or a list of them. A truth value is 0 or 1.
    pub fn integers(&self, name: &str) -> Option<&[i64]> {
        if let Attribute::Integers(integers) = self.attributes.get(name)? { Some(integers) } else { None }
    }

    /// The attribute with this name, if that is one float or a list of them.
    pub fn floats(&self, name: &str) -> Option<&[f64]> {
        if let Attribute::Floats(floats) = self.attributes.get(name)? { Some(floats) } else { None }
    }

    /// The attribute with this name, if that is a string.
    pub fn string(&self, name: &str) -> Option<&str> {
        if let Attribute::Text(text) = self.attributes.get(name)? { Some(text) } else { None }
    }
}

pub(super) type BuildOp = dyn for<'g> Fn(&ForeignNode<'g>) -> Result<Vec<Var<'g>>> + Send + Sync + RefUnwindSafe;

/// The functions that ops are bound to, by the names of the ops.
#[derive(Clone, Default)]
pub(super) struct BoundOps(pub(super) BTreeMap<String, Arc<BuildOp>>);

impl fmt::Debug for BoundOps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl BoundOps {
    pub(super) fn get(&self, op: &str) -> Option<&BuildOp> {
        self.0.get(op).map(Arc::as_ref)
    }
}

impl<'g> ForeignNode<'g> {
    /// Calls the user's function, which must give `count` results.
    pub(super) fn build(&self, build: &BuildOp, count: usize) -> Result<Vec<Var<'g>>> {
        let results = build(self)?;
        ensure!(results.len() == count, Build, "it has {count} results, but its function gives {}", results.len());
        Ok(results)
    }
}
