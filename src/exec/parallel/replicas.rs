//! The replicas of a run. They go through the early phases together, and synchronise at each host op.

use std::sync::{Mutex, PoisonError};

use rayon::ThreadPool;

use super::global_sizes::{ShardedSize, bind_global_sizes};
use super::ranks::{Ranks, Reduced};
use crate::error::{ErrorKind, Result};
use crate::exec::compile::{HostLoop, HostProgram, PhaseKind};
use crate::exec::scope::VersionedTensor;
use crate::exec::session::{LiveValues, LoopProgress, RunContext, run_sizing};
use crate::ir::Type;
use crate::ir::ops::{Measure, Merge, Sizing};
use crate::origin::Origin;
use crate::tensor::Tensor;

/// One `T` for each replica of this process.
type PerReplica<T> = Vec<T>;
/// The inputs or the outputs of a phase, on one replica.
type Tensors = Vec<VersionedTensor>;

pub(super) struct ReplicaGroup<'a, 'b> {
    pub(super) replicas: PerReplica<RunContext<'a, 'b>>,
    /// The threads, beside the caller's, that run replicas.
    pub(super) pool: Option<&'a ThreadPool>,
    /// The processes that have the other replicas.
    pub(super) ranks: Option<&'a Ranks>,
}

impl ReplicaGroup<'_, '_> {
    /// Runs all of a host program but its final segment. `param` gives a replica's parameter by its index.
    pub(super) fn run_early_phases(
        &mut self,
        program: &HostProgram,
        param: &mut dyn FnMut(usize, usize) -> VersionedTensor,
    ) -> Result<PerReplica<Tensors>> {
        let start = |(replica, cx): (usize, &RunContext<'_, '_>)| {
            LiveValues::new(program, cx.budget, &mut |index| param(replica, index))
        };
        let mut live: PerReplica<_> = self.replicas.iter().enumerate().map(start).collect();
        for phase in &program.early_phases {
            let inputs: PerReplica<_> = live.iter_mut().map(|live| live.take_inputs(phase)).collect();
            let outputs = match &phase.kind {
                PhaseKind::Segment(segment) => {
                    self.on_each(inputs, &|cx, inputs| cx.run_segment(segment, &Vec::from_iter(&inputs)))?
                }
                PhaseKind::Loop(looped) => self.run_loop(looped, inputs)?,
                PhaseKind::Sizing(sizing, origin) => self.run_sizing(sizing, origin, &inputs)?,
                PhaseKind::Collective(merges) => self.run_collective(merges, inputs)?,
            };
            for ((cx, live), outputs) in self.replicas.iter_mut().zip(&mut live).zip(outputs) {
                cx.budget = live.store_outputs(phase, outputs)?;
            }
        }
        Ok(live.into_iter().map(|live| live.finish(program)).collect())
    }

    /// Has every replica run `work` on its own input, as many at once as there are threads. If several replicas fail,
    /// the error is that of the first.
    fn on_each<Input: Send>(
        &mut self,
        inputs: PerReplica<Input>,
        work: &(dyn Fn(&mut RunContext<'_, '_>, Input) -> Result<Tensors> + Sync),
    ) -> Result<PerReplica<Tensors>> {
        if let [only] = &mut self.replicas[..] {
            return inputs.into_iter().map(|input| work(only, input)).collect();
        }
        let mut outcomes: PerReplica<_> = self.replicas.iter().map(|_| Ok(Vec::new())).collect();
        let waiting = Mutex::new(self.replicas.iter_mut().zip(inputs).zip(&mut outcomes).enumerate());
        let next = || waiting.lock().unwrap_or_else(PoisonError::into_inner).next();
        let run_waiting = || {
            while let Some((replica, ((cx, input), outcome))) = next() {
                *outcome = work(cx, input).map_err(|error| match error.kind() {
                    ErrorKind::Cancelled => error,
                    _ => error.note(format!("on replica {replica}, whose own rows these are")),
                });
            }
        };
        match self.pool {
            Some(pool) => pool.in_place_scope(|scope| {
                (0..pool.current_num_threads()).for_each(|_| scope.spawn(|_| run_waiting()));
                run_waiting();
            }),
            None => run_waiting(),
        }
        outcomes.into_iter().collect()
    }

    /// All replicas run the same rounds, since a loop's condition is never sharded.
    fn run_loop(&mut self, looped: &HostLoop, operands: PerReplica<Tensors>) -> Result<PerReplica<Tensors>> {
        let mut loops: PerReplica<_> = self
            .replicas
            .iter_mut()
            .zip(operands)
            .map(|(cx, operands)| LoopProgress::new(cx, looped, operands))
            .collect();
        while loops[0].has_next_round() {
            loops.iter_mut().try_for_each(LoopProgress::begin_round)?;
            let early_results =
                self.run_early_phases(&looped.body, &mut |replica, index| loops[replica].take_param(index));
            let outcome = early_results.and_then(|early_results| {
                let rounds = loops.iter_mut().zip(early_results).collect();
                self.on_each(rounds, &|cx, (progress, early_results)| {
                    progress.end_round(cx, early_results).map(|()| Vec::new())
                })
            });
            outcome.map_err(|error| loops[0].locate(error))?;
        }
        loops.into_iter().zip(&mut self.replicas).map(|(progress, cx)| progress.finish(cx)).collect()
    }

    fn run_sizing(&mut self, sizing: &Sizing, origin: &Origin, inputs: &[Tensors]) -> Result<PerReplica<Tensors>> {
        if sizing.measure == Measure::Unique {
            return self.run_unique(sizing, origin, inputs);
        }
        let each = self.replicas.iter_mut().zip(inputs).map(|(cx, inputs)| run_sizing(cx, sizing, origin, &inputs[0]));
        let outputs = each.collect::<Result<_>>()?;
        if let Some(name) = sizing.size.level_name() {
            let mut bindings: Vec<_> = self.replicas.iter_mut().map(|cx| &mut cx.bindings).collect();
            bind_global_sizes(&mut bindings, &[ShardedSize { name, is_level: true }], self.ranks)?;
        }
        Ok(outputs)
    }

    /// Finds the distinct ids of the whole batch. Every replica gets all of those, and the indices for its own ids.
    fn run_unique(&mut self, sizing: &Sizing, origin: &Origin, inputs: &[Tensors]) -> Result<PerReplica<Tensors>> {
        let own_ids =
            inputs.iter().map(|inputs| inputs[0].tensor.as_slice()).collect::<Result<PerReplica<&[i64]>>>()?;
        let mut ids = own_ids.concat();
        let mut start = 0;
        if let Some(ranks) = self.ranks {
            let gathered = ranks.gather(Tensor::new([ids.len()], &ids)?)?;
            let of_ranks = gathered.iter().map(Tensor::as_slice).collect::<Result<Vec<&[i64]>>>()?;
            ids = of_ranks.concat();
            start = of_ranks[..ranks.rank()].iter().map(|ids| ids.len()).sum();
        }
        let results = sizing.apply(&ids, origin)?;
        let distinct = VersionedTensor::new(results[0].clone());
        let mut outputs = Vec::new();
        for (cx, own) in self.replicas.iter_mut().zip(own_ids) {
            cx.bindings.define_from_rows(&sizing.size, &distinct.tensor);
            outputs.push(vec![distinct.clone(), VersionedTensor::new(results[1].part(0, start..start + own.len())?)]);
            start += own.len();
        }
        Ok(outputs)
    }

    /// Merges each operand over the replicas, and gives all of them the results. What is reduced is then reduced over
    /// the ranks too, but each rank keeps what it has joined.
    fn run_collective(&self, merges: &[(Merge, Type)], inputs: PerReplica<Tensors>) -> Result<PerReplica<Tensors>> {
        let mut inputs: PerReplica<_> = inputs.into_iter().map(Vec::into_iter).collect();
        let mut merged = Vec::new();
        for (merge, ty) in merges {
            let parts = inputs.iter_mut().flat_map(Iterator::next).map(|part| part.tensor).collect();
            merged.push(self.merge_locally(*merge, ty, parts)?);
        }
        if let Some(ranks) = self.ranks {
            let reduced = merges.iter().zip(&mut merged).filter_map(|((merge, _), tensor)| match *merge {
                Merge::Reduce(reduction) => Some(Reduced { reduction, tensor }),
                Merge::Join(_) => None,
            });
            ranks.all_reduce(self.replicas[0].backend, reduced.collect())?;
        }
        Ok(vec![merged.into_iter().map(VersionedTensor::new).collect(); self.replicas.len()])
    }

    /// Merges the parts that this process's replicas have of a value of type `ty`.
    fn merge_locally(&self, merge: Merge, ty: &Type, mut parts: PerReplica<Tensor>) -> Result<Tensor> {
        match merge {
            Merge::Reduce(reduction) => {
                // If nothing else holds the first part, the others are added to it in place.
                let mut total = parts.remove(0);
                parts.iter().for_each(|terms| self.replicas[0].backend.reduce_into(reduction, terms, &mut total));
                Ok(total)
            }
            Merge::Join(axis) => {
                let with_levels = |(part, cx): (Tensor, &RunContext<'_, '_>)| part.with_levels(cx.bindings.levels(ty));
                let parts: Vec<_> = parts.into_iter().zip(&self.replicas).map(with_levels).collect();
                Tensor::join(&Vec::from_iter(&parts), axis, "replica").map_err(|error| error.with_kind(ErrorKind::Run))
            }
        }
    }
}
