//! Ops that define a size from data, with their meaning on tensors.

use indexmap::IndexSet;

use super::description::{AxisFlow, Description, Failure, Halves, Splitting};
use super::{OpDef, Types, exactly};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::ir::{Atom, Dim, Type};
use crate::origin::Origin;
use crate::tensor::{DType, Tensor};

/// What a [`Sizing`] makes of its vector of `i64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Measure {
    /// Takes lengths, and defines the level with those. Gives each row's position in its sequence.
    Sequences,
    /// Gives the distinct elements as they first occur, and where each element is among those.
    /// Defines their number.
    Unique,
    /// Takes one number, and defines a size as that. Gives that many empty rows.
    Count,
}

/// Defines `size`, which is the first axis of its first result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sizing {
    pub(crate) measure: Measure,
    pub(crate) size: Dim,
}

impl Sizing {
    /// The results. The first has the offsets of the level, if it defines one.
    pub(crate) fn apply(&self, x: &[i64], origin: &Origin) -> Result<Vec<Tensor>> {
        self.results(x).map_err(|error| error.with_kind(ErrorKind::Run).in_op(self.name(), origin))
    }

    /// The bytes of the positions that it would give, which a few lengths can make any number of.
    pub(crate) fn result_bytes(&self, x: &[i64]) -> usize {
        let lengths =
            x.iter().filter(|_| self.measure == Measure::Sequences).filter_map(|&it| usize::try_from(it).ok());
        lengths.fold(0, usize::saturating_add).saturating_mul(size_of::<i64>())
    }

    fn results(&self, x: &[i64]) -> Result<Vec<Tensor>> {
        let vector = |elements: Vec<i64>| Tensor::new([elements.len()], elements);
        if self.measure == Measure::Unique {
            let mut distinct = IndexSet::<i64, rustc_hash::FxBuildHasher>::default();
            let indices = x.iter().map(|&element| distinct.insert_full(element).0 as i64).collect();
            return Ok(vec![vector(distinct.into_iter().collect())?, vector(indices)?]);
        }
        if self.measure == Measure::Count {
            let size = usize::try_from(x[0]).map_err(|_| error!(Run, "a size would be {}", x[0]))?;
            return Ok(vec![Tensor::zeros(DType::I64, [size, 0])?]);
        }
        let length = |(sequence, &length): (usize, &i64)| {
            usize::try_from(length).map_err(|_| error!(Run, "sequence {sequence} would have the length {length}"))
        };
        let lengths = x.iter().enumerate().map(length).collect::<Result<Vec<_>>>()?;
        let total = lengths.iter().copied().fold(0, usize::saturating_add);
        let mut positions = Tensor::zeros(DType::I64, [total])?;
        let slots = crate::tensor::elements_mut(positions.bytes_mut());
        slots.iter_mut().zip(x.iter().flat_map(|&length| 0..length)).for_each(|(slot, position)| *slot = position);
        Ok(vec![positions.with_lengths(lengths)?])
    }
}

impl OpDef for Sizing {
    fn name(&self) -> &'static str {
        match self.measure {
            Measure::Sequences => "sequences",
            Measure::Unique => "unique",
            Measure::Count => "count",
        }
    }

    fn describe(&self) -> Description {
        // The distinct elements depend on the whole operand, but replicas find them together.
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::OnValues,
            splitting: Splitting::Never,
            results: if self.measure == Measure::Unique { 2 } else { 1 },
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        ensure!(x.dtype() == DType::I64 && x.rank() == 1, Type, "expected a vector of integers");
        if x.mentions_active() {
            let error = error!(Build, "a step of a `dynamic_rnn` cannot compute new sizes or lengths");
            return Err(error.hint("do this before or after the loop"));
        }
        let parent = x.shape().first().filter(|_| self.measure == Measure::Sequences);
        let is_fresh = self.size.atom().and_then(Atom::computed_name).is_some() && self.size.parent() == parent;
        ensure!(is_fresh, Type, "cannot define the size {}", self.size);
        if self.measure == Measure::Count {
            ensure!(x.count().is_one(), Type, "expected one number");
            return Ok([x.with_shape([self.size.clone(), 0.into()])].into());
        }
        let indices = (self.measure == Measure::Unique).then(|| x.clone());
        Ok([x.with_dim(0, &self.size)].into_iter().chain(indices).collect())
    }
}
