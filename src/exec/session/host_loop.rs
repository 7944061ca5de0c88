//! The bookkeeping of a `while` or `cond`: its carries, stacks and sums from round to round.

use super::segment::RunContext;
use crate::error::{Error, ErrorKind, Result};
use crate::exec::compile::HostLoop;
use crate::exec::cpu::{MemoryBudget, zeros};
use crate::exec::request::Bindings;
use crate::exec::scope::VersionedTensor;
use crate::ir::Type;
use crate::ir::ops::{LoopKind, Reduction, Role, Yield};
use crate::tensor::Tensor;

/// About how many bytes a tensor takes beside its elements.
const TENSOR_OVERHEAD: usize = 256;

/// A host loop that is running. Its caller runs the body between [`begin_round`](Self::begin_round) and
/// [`end_round`](Self::end_round).
pub(crate) struct LoopProgress<'a> {
    looped: &'a HostLoop,
    operands: &'a [VersionedTensor],
    /// What the body takes in the present round.
    params: Vec<VersionedTensor>,
    /// For each result: the items so far if it is a stack, or the one total if it is a sum.
    collected: Vec<Vec<Tensor>>,
    /// The number of rounds if that is known beforehand, and otherwise zero.
    planned_rounds: usize,
    finished_rounds: usize,
    /// The memory that the stacks will need.
    stacked_bytes: usize,
    budget_at_start: MemoryBudget,
}

impl<'a> LoopProgress<'a> {
    pub(crate) fn new(cx: &RunContext<'_, '_>, looped: &'a HostLoop, operands: &'a [VersionedTensor]) -> Self {
        let rounds = &looped.rounds;
        Self {
            looped,
            operands,
            params: operands.to_vec(),
            collected: vec![Vec::new(); looped.results.len()],
            planned_rounds: if rounds.is_data_dependent() { 0 } else { cx.bindings.size(&rounds.count) },
            finished_rounds: 0,
            stacked_bytes: 0,
            budget_at_start: cx.budget,
        }
    }

    pub(crate) fn has_next_round(&self) -> bool {
        let condition = || self.params[0].tensor.as_bytes() == [1];
        self.looped.rounds.runs(self.finished_rounds, condition, || self.planned_rounds)
    }

    /// The index of the present round in the step inputs and stacks.
    fn round(&self) -> usize {
        if self.looped.rounds.is_reversed() {
            self.planned_rounds - 1 - self.finished_rounds
        } else {
            self.finished_rounds
        }
    }

    /// Gives the body this round's item of each step input.
    pub(crate) fn begin_round(&mut self) -> Result<()> {
        for (index, _) in self.looped.roles.iter().enumerate().filter(|(_, role)| **role == Role::Step) {
            self.params[index] = VersionedTensor::new(self.operands[index].tensor.item_at(self.round())?);
        }
        Ok(())
    }

    pub(crate) fn params(&self) -> &[VersionedTensor] {
        &self.params
    }

    /// Adds the present round to an error of the body, if that is a NaN.
    pub(crate) fn locate(&self, error: Error) -> Error {
        self.looped.rounds.locate(error, self.round())
    }

    /// Takes what the body has yielded, and charges the stacks to the run's memory budget.
    pub(crate) fn end_round(&mut self, cx: &mut RunContext<'_, '_>, yielded: Vec<VersionedTensor>) -> Result<()> {
        for (((how, _), value), collected) in self.looped.results.iter().zip(yielded).zip(&mut self.collected) {
            match (*how, collected.first_mut()) {
                (Yield::Carry(param), _) => self.params[param] = value,
                (Yield::Sum, Some(total)) => cx.backend.reduce_into(Reduction::Sum, &widened(value.tensor)?, total),
                (Yield::Sum, None) => collected.push(widened(value.tensor)?),
                (Yield::Stack, _) => {
                    // An item counts twice, because it is copied into the whole stack at the end.
                    self.stacked_bytes += 2 * value.tensor.as_bytes().len() + TENSOR_OVERHEAD;
                    collected.push(value.tensor);
                }
            }
        }
        cx.budget = self.budget_at_start.after(self.stacked_bytes)?;
        self.finished_rounds += 1;
        Ok(())
    }

    /// Binds the number of rounds if the loop defines it, and returns the loop's results.
    pub(crate) fn finish(mut self, cx: &mut RunContext<'_, '_>) -> Result<Vec<VersionedTensor>> {
        let HostLoop { rounds, results, .. } = self.looped;
        if rounds.is_data_dependent() {
            cx.bindings.define_count(&rounds.count, self.finished_rounds);
        }
        let mut finished = Vec::new();
        for ((how, ty), collected) in results.iter().zip(std::mem::take(&mut self.collected)) {
            finished.push(match *how {
                Yield::Carry(param) => self.params[param].clone(),
                Yield::Stack | Yield::Sum => {
                    let tensor = self.assemble(*how, ty, collected, &cx.bindings);
                    VersionedTensor::new(tensor.map_err(|error| error.with_kind(ErrorKind::Run))?)
                }
            });
        }
        Ok(finished)
    }

    /// Makes a stack or a sum from what was collected of a body value of type `ty`.
    fn assemble(&self, how: Yield, ty: &Type, mut collected: Vec<Tensor>, bindings: &Bindings<'_>) -> Result<Tensor> {
        if let (Yield::Sum, Some(total)) = (how, collected.first()) {
            return total.cast(ty.dtype());
        }
        if self.looped.rounds.is_reversed() {
            collected.reverse();
        }
        let mut tensor = zeros(&self.looped.rounds.result_type(ty, how)?, bindings)?;
        let item_bytes = collected.first().map_or(0, |item| item.as_bytes().len());
        for (target, item) in tensor.bytes_mut().chunks_mut(item_bytes.max(1)).zip(&collected) {
            target.copy_from_slice(item.as_bytes());
        }
        Ok(tensor)
    }
}

/// A term of a sum, in f32 if it is a half. A sum in half precision stops growing after some hundred terms.
fn widened(term: Tensor) -> Result<Tensor> {
    let dtype = term.dtype().widened();
    if dtype == term.dtype() { Ok(term) } else { term.cast(dtype) }
}
