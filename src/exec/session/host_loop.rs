//! The bookkeeping of a `while` or `cond`: its carries, stacks and sums from round to round.
//!
//! The tensors of one round are reused in the next, so a body without host ops allocates nothing after its second round.

use rillgraph_kernels::AlignedBytes;

use super::segment::RunContext;
use crate::error::{Error, ErrorKind, Result, error};
use crate::exec::compile::{HostLoop, ResultTarget};
use crate::exec::cpu::{Argument, MemoryBudget, zeros};
use crate::exec::request::Bindings;
use crate::exec::scope::VersionedTensor;
use crate::ir::Type;
use crate::ir::ops::{LoopKind, Reduction, Role, Yield};
use crate::tensor::Tensor;
use crate::unique::unique;

/// A host loop that is running. In each round, its caller runs the early phases of the body between
/// [`begin_round`](Self::begin_round) and [`end_round`](Self::end_round).
pub(crate) struct LoopProgress<'a> {
    looped: &'a HostLoop,
    /// What the body takes in the present round.
    params: Vec<VersionedTensor>,
    /// The index and the whole operand of each step input.
    step_inputs: Vec<(usize, Tensor)>,
    /// The new tensors of the latest round, or those that they have replaced.
    yielded: Vec<Tensor>,
    /// For each result.
    collected: Vec<Collected>,
    /// The number of rounds if that is known beforehand, and otherwise zero.
    planned_rounds: usize,
    finished_rounds: usize,
    /// The memory that the stacks will need.
    stacked_bytes: usize,
    budget_at_start: MemoryBudget,
}

/// What the rounds so far have yielded for one result. A carry uses neither field.
#[derive(Default)]
struct Collected {
    /// The items of a stack, one after another.
    items: AlignedBytes,
    total: Option<Tensor>,
}

impl<'a> LoopProgress<'a> {
    pub(crate) fn new(cx: &mut RunContext<'_, '_>, looped: &'a HostLoop, operands: Vec<VersionedTensor>) -> Self {
        let rounds = &looped.rounds;
        let steps = operands.iter().enumerate().filter(|&(index, _)| looped.roles[index] == Role::Step);
        let mut latest_stacks = std::mem::take(cx.latest_stacks(&looped.body.final_segment)).into_iter();
        let collected = looped.results.iter().map(|&(how, _)| {
            let memory = if how == Yield::Stack { latest_stacks.next().and_then(Tensor::into_memory) } else { None };
            Collected { items: memory.unwrap_or_default(), total: None }
        });
        Self {
            looped,
            step_inputs: steps.map(|(index, operand)| (index, operand.tensor.clone())).collect(),
            params: operands,
            yielded: Vec::new(),
            collected: collected.collect(),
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
        let round = self.round();
        for (index, whole) in &self.step_inputs {
            let item = &mut self.params[*index].tensor;
            if self.finished_rounds == 0 {
                *item = whole.item_at(round)?;
            } else {
                item.bytes_mut().copy_from_slice(&whole.as_bytes()[round * whole.row_bytes()..][..whole.row_bytes()]);
            }
        }
        // An inner loop may have precomputed something from the values of the round before.
        if !self.looped.body.early_phases.is_empty() {
            let varying = self.params.iter_mut().zip(&self.looped.roles).filter(|(_, role)| **role != Role::Invariant);
            varying.for_each(|(param, _)| param.version = unique());
        }
        Ok(())
    }

    /// A parameter for the early phases of the body. A carry that only they read is given up, so that an inner loop can
    /// write it in place.
    pub(crate) fn take_param(&mut self, index: usize) -> VersionedTensor {
        let plan = &self.looped.body.final_segment.main_plan;
        let is_replaced = |(target, (how, _)): (&ResultTarget, &(Yield, Type))| {
            *target == ResultTarget::New && *how == Yield::Carry(index)
        };
        let is_given_up = !plan.reads_param[index] && plan.targets.iter().zip(&self.looped.results).any(is_replaced);
        let param = &mut self.params[index];
        if is_given_up { std::mem::replace(param, VersionedTensor::new(Tensor::scalar(false))) } else { param.clone() }
    }

    /// Adds the present round to an error of the body, if that is a NaN.
    pub(crate) fn locate(&self, error: Error) -> Error {
        self.looped.rounds.locate(error, self.round())
    }

    /// Runs the final segment of the body, takes what it yields, and charges the stacks to the run's memory budget.
    pub(crate) fn end_round(
        &mut self,
        cx: &mut RunContext<'_, '_>,
        mut early_results: Vec<VersionedTensor>,
    ) -> Result<()> {
        let (round, stacked_rounds) = (self.round(), self.planned_rounds.max(self.finished_rounds + 1));
        let Self { looped: HostLoop { body, results, .. }, params, yielded, .. } = self;
        let segment = &body.final_segment;
        // Without host ops in the body, all rounds have the same sizes and precomputed values.
        if self.finished_rounds == 0 || !body.early_phases.is_empty() {
            yielded.clear();
            cx.prepare_segment(segment, &|index| {
                params.get(index).unwrap_or_else(|| &early_results[index - params.len()])
            })?;
        }
        let targets = &segment.main_plan.targets;
        let arguments = params.iter_mut().chain(&mut early_results).enumerate().map(|(index, param)| {
            let is_overwritten = self.looped.overwrites.get(index) == Some(&true);
            if is_overwritten {
                Argument::update(index, &mut param.tensor)
            } else {
                Argument::read(index, &param.tensor)
            }
        });
        cx.run_prepared_segment(segment, arguments, yielded)?;

        let new_results =
            results.iter().zip(&mut self.collected).zip(targets).filter(|(_, target)| **target == ResultTarget::New);
        for ((((how, _), collected), _), value) in new_results.zip(yielded) {
            match (*how, &mut collected.total) {
                (Yield::Carry(param), _) => std::mem::swap(&mut params[param].tensor, value),
                (Yield::Sum, Some(total)) => cx.backend.reduce_into(Reduction::Sum, &widened(value)?, total),
                (Yield::Sum, total) => *total = Some(widened(value)?),
                (Yield::Stack, _) => {
                    let item = value.as_bytes();
                    self.stacked_bytes += item.len();
                    let bytes = item.len().saturating_mul(stacked_rounds);
                    collected.items.try_resize(bytes).ok_or_else(|| error!(Memory, "cannot stack {bytes} bytes"))?;
                    collected.items[round * item.len()..][..item.len()].copy_from_slice(item);
                }
            }
        }
        cx.budget = self.budget_at_start.after(self.stacked_bytes)?;
        self.finished_rounds += 1;
        Ok(())
    }

    /// Binds the number of rounds if the loop defines it, and returns the loop's results.
    pub(crate) fn finish(mut self, cx: &mut RunContext<'_, '_>) -> Result<Vec<VersionedTensor>> {
        let HostLoop { rounds, results, body, .. } = self.looped;
        if rounds.is_data_dependent() {
            cx.bindings.define_count(&rounds.count, self.finished_rounds);
        }
        let mut finished = Vec::new();
        for ((how, ty), collected) in results.iter().zip(std::mem::take(&mut self.collected)) {
            finished.push(VersionedTensor::new(match *how {
                Yield::Carry(param) => self.params[param].tensor.clone(),
                Yield::Stack | Yield::Sum => {
                    self.assemble(*how, ty, collected, &cx.bindings).map_err(|error| error.with_kind(ErrorKind::Run))?
                }
            }));
        }
        let stacks = results.iter().zip(&finished).filter(|((how, _), _)| *how == Yield::Stack);
        *cx.latest_stacks(&body.final_segment) = stacks.map(|(_, stack)| stack.tensor.clone()).collect();
        Ok(finished)
    }

    /// Makes a stack or a sum from what was collected of a body value of type `ty`.
    fn assemble(&self, how: Yield, ty: &Type, collected: Collected, bindings: &Bindings<'_>) -> Result<Tensor> {
        if let Some(total) = collected.total {
            return total.cast(ty.dtype());
        }
        let ty = self.looped.rounds.result_type(ty, how)?;
        if self.finished_rounds == 0 {
            return zeros(&ty, bindings);
        }
        let shape = Vec::from_iter(ty.shape().iter().map(|dim| bindings.size(dim)));
        Ok(Tensor::from_aligned(ty.dtype(), &shape, collected.items))
    }
}

/// A term of a sum, in f32 if it is a half. A sum in half precision stops growing after some hundred terms.
fn widened(term: &Tensor) -> Result<Tensor> {
    let dtype = term.dtype().widened();
    if dtype == term.dtype() { Ok(term.clone()) } else { term.cast(dtype) }
}
