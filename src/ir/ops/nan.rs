//! The check that a value has no NaN.

use std::sync::Arc;

use super::description::{AxisFlow, Description, Failure, Halves, Splitting};
use super::{OpDef, Types, exactly};
use crate::erased::IteratorExt;
use crate::error::{Error, Result, error};
use crate::ir::{Dim, Type};

/// The identity, which fails the run on NaN. It is added after gradients are taken.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NanCheck {
    /// The start of the error, such as "log gave".
    pub(crate) blame: Arc<str>,
}

impl NanCheck {
    /// The error for the element at a row-major position of `shape`.
    pub(crate) fn failure(&self, mut position: usize, shape: &[usize]) -> Error {
        let mut index = vec![0; shape.len()];
        for (index, size) in index.iter_mut().zip(shape).rev() {
            (*index, position) = (position % size, position / size);
        }
        let place = if shape.is_empty() { String::new() } else { format!(" at {index:?} of {shape:?}") };
        error!(Nan, "{} NaN{place}", self.blame)
    }
}

impl OpDef for NanCheck {
    fn name(&self) -> &'static str {
        "nan_check"
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::OnValues,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        Ok([x.clone()].into())
    }

    /// In a loop, the running sequence that each row belongs to.
    fn sequence_levels(&self, operands: &[&Type]) -> Vec<Vec<Dim>> {
        let rows = operands[0].shape().first().filter(|rows| *rows.root() == Dim::active());
        rows.map(|rows| rows.levels().into_iter().cloned().collect_dyn()).into_iter().collect_dyn()
    }
}
