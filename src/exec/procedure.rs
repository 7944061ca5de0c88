//! Running a block with turns. The caller's thread takes each turn, and plans do the work between.
//!
//! Each value here is a tensor for each replica.

use rustc_hash::FxHashMap;

use super::bindings::Bindings;
use super::crew::{Crew, Each};
use super::scope::Entry;
use super::unit::{Unit, zeros};
use crate::error::{ErrorKind, Result};
use crate::ir::ops::{LoopKind, Merge, Reduction, Role, Rounds, Sizing, Yield};
use crate::ir::{Type, Value};
use crate::origin::Origin;
use crate::tensor::Tensor;

/// About how many bytes a tensor takes beside its data.
const OVERHEAD: usize = 256;

/// A compiled block. Only its last unit writes state, so a failure before that changes nothing.
pub(super) struct Procedure {
    /// The numbers and values of the parameters that the early phases read.
    pub(super) params: Vec<(usize, Value)>,
    pub(super) early: Vec<Phase>,
    /// What the last unit takes after the parameters, and then any results of turns that bypass it.
    pub(super) handed_on: Vec<Value>,
    pub(super) last: Unit,
}

pub(super) struct Phase {
    pub(super) work: Work,
    pub(super) inputs: Vec<Value>,
    pub(super) outputs: Vec<Value>,
    /// The values that no later phase reads.
    pub(super) spent: Vec<Value>,
}

pub(super) enum Work {
    Unit(Box<Unit>),
    Sizing(Sizing, Origin),
    Loop(Box<HostLoop>),
    Collective(Vec<(Merge, Type)>),
}

pub(super) struct HostLoop {
    pub(super) rounds: Rounds,
    pub(super) body: Procedure,
    pub(super) roles: Vec<Role>,
    /// With the type of each in the body.
    pub(super) results: Vec<(Yield, Type)>,
}

/// Has each replica call a unit, and gives each result.
fn call(unit: &Unit, crew: &mut Crew<'_, '_>, params: &[&Each<Entry>]) -> Result<Vec<Each<Entry>>> {
    let each =
        crew.each(|replica, cx| unit.call(cx, &params.iter().map(|param| &param[replica]).collect::<Vec<_>>()))?;
    let mut results = vec![Each::new(); each[0].len()];
    each.into_iter().for_each(|own| results.iter_mut().zip(own).for_each(|(result, entry)| result.push(entry)));
    Ok(results)
}

impl Procedure {
    /// Runs the early phases, and returns what they hand on.
    pub(super) fn begin(
        &self,
        crew: &mut Crew<'_, '_>,
        param: impl Fn(usize) -> Each<Entry>,
    ) -> Result<Vec<Each<Entry>>> {
        let mut values: FxHashMap<_, _> = self.params.iter().map(|&(number, value)| (value, param(number))).collect();
        let (before, mut made) = (crew.allowances(), Vec::new());
        for Phase { work, inputs, outputs, spent } in &self.early {
            // A collective can then add to its first operand in place.
            let inputs: Vec<Each<Entry>> = inputs.iter().map(|input| values[input].clone()).collect();
            spent.iter().for_each(|value| _ = values.remove(value));
            let results = match work {
                Work::Unit(unit) => call(unit, crew, &inputs.iter().collect::<Vec<_>>())?,
                Work::Loop(looped) => looped.run(crew, &inputs)?,
                Work::Sizing(sizing, origin) => crew.measure(sizing, *origin, &inputs[0])?,
                Work::Collective(merges) => crew.merge(merges, inputs)?,
            };
            values.extend(outputs.iter().copied().zip(results));
            spent.iter().for_each(|value| _ = values.remove(value));
            made.extend_from_slice(outputs);
            made.retain(|value| values.contains_key(value));
            crew.hold(&before, |replica| {
                made.iter().map(|value| values[value][replica].tensor.as_bytes().len()).sum()
            })?;
        }
        Ok(self.handed_on.iter().filter_map(|value| values.remove(value)).collect())
    }

    fn call(&self, crew: &mut Crew<'_, '_>, params: &[Each<Entry>]) -> Result<Vec<Each<Entry>>> {
        let handed_on = self.begin(crew, |number| params[number].clone())?;
        call(&self.last, crew, &params.iter().chain(&handed_on).collect::<Vec<_>>())
    }

    /// The bytes that a run needs, as far as the feeds tell. All units share one arena.
    pub(super) fn peak_memory(&self, bindings: &Bindings<'_>) -> Result<usize> {
        let early =
            self.early.iter().filter_map(|phase| if let Work::Unit(unit) = &phase.work { Some(&**unit) } else { None });
        let (mut results, mut arena) = (0usize, 0);
        for unit in early.chain([&self.last]) {
            let [own, working] = unit.memory(bindings)?;
            (results, arena) = (results.saturating_add(own), arena.max(working));
        }
        Ok(results.saturating_add(arena))
    }
}

impl HostLoop {
    fn run(&self, crew: &mut Crew<'_, '_>, operands: &[Each<Entry>]) -> Result<Vec<Each<Entry>>> {
        let rounds = &self.rounds;
        let count = if rounds.is_data_dependent() { 0 } else { crew.replicas[0].bindings.size(&rounds.count) };
        let mut params = operands.to_vec();
        // For each result and replica, the items of a stack or the one total of a sum.
        let mut collected = vec![vec![Vec::<Tensor>::new(); crew.replicas.len()]; self.results.len()];
        let (before, mut stacked, mut done) = (crew.allowances(), vec![0; crew.replicas.len()], 0);
        while rounds.runs(done, || params[0][0].tensor.as_bytes() == [1], || count) {
            let round = if rounds.is_reversed() { count - 1 - done } else { done };
            for ((param, operand), _) in
                params.iter_mut().zip(operands).zip(&self.roles).filter(|it| *it.1 == Role::Step)
            {
                *param =
                    operand.iter().map(|stack| stack.tensor.item_at(round).map(Entry::new)).collect::<Result<_>>()?;
            }
            let yielded = self.body.call(crew, &params).map_err(|error| rounds.locate(error, round))?;
            for (((how, _), entries), collected) in self.results.iter().zip(yielded).zip(&mut collected) {
                if let Yield::Carry(param) = *how {
                    params[param] = entries;
                    continue;
                }
                for ((Entry { tensor, .. }, collected), stacked) in entries.into_iter().zip(collected).zip(&mut stacked)
                {
                    match (how, collected.first_mut()) {
                        (Yield::Sum, Some(total)) => {
                            crew.replicas[0].machine.reduce_into(Reduction::Sum, &widened(tensor)?, total)
                        }
                        (Yield::Sum, None) => collected.push(widened(tensor)?),
                        _ => {
                            // It is copied once more, into the whole stack.
                            *stacked += 2 * tensor.as_bytes().len() + OVERHEAD;
                            collected.push(tensor);
                        }
                    }
                }
            }
            crew.hold(&before, |replica| stacked[replica])?;
            done += 1;
        }
        if rounds.is_data_dependent() {
            crew.replicas.iter_mut().for_each(|cx| cx.bindings.learn(&rounds.count, done, None));
        }
        let result = |((how, ty), collected): (&(Yield, Type), Vec<Vec<Tensor>>)| match *how {
            Yield::Carry(param) => Ok(params[param].clone()),
            _ => collected
                .into_iter()
                .zip(&crew.replicas)
                .map(|(own, cx)| self.gathered(*how, ty, own, &cx.bindings))
                .collect(),
        };
        self.results.iter().zip(collected).map(result).collect::<Result<_>>().map_err(|e| e.with_kind(ErrorKind::Run))
    }

    /// The result for what was collected of a body value of type `ty`.
    fn gathered(&self, how: Yield, ty: &Type, mut collected: Vec<Tensor>, bindings: &Bindings<'_>) -> Result<Entry> {
        if let (Yield::Sum, Some(total)) = (how, collected.first()) {
            return total.cast(ty.dtype()).map(Entry::new);
        }
        if self.rounds.is_reversed() {
            collected.reverse();
        }
        let mut tensor = zeros(&self.rounds.result_type(ty, how)?, bindings)?;
        let len = collected.first().map_or(0, |item| item.as_bytes().len());
        let places = tensor.bytes_mut().chunks_mut(len.max(1));
        places.zip(&collected).for_each(|(place, item)| place.copy_from_slice(item.as_bytes()));
        Ok(Entry::new(tensor))
    }
}

/// A term of a sum. A half stops growing after some hundred terms.
fn widened(term: Tensor) -> Result<Tensor> {
    let dtype = term.dtype().widened();
    if dtype == term.dtype() { Ok(term) } else { term.cast(dtype) }
}
