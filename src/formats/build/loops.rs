//! Loops whose values change their sizes from round to round, or compute them in the body.
//!
//! A `while_loop` carries and stacks values of one type, made of sizes that are known outside it. A loop that needs more is
//! built several times. Each attempt shows what the next must provide for, and runs prune the attempts that no one reads.
//!
//! - A value whose size changes is carried in a *buffer*: a vector of a fixed *capacity*, with the sizes beside it.
//! - If the value grows by the same amount in each round and the rounds are few, those give the capacity. Otherwise a
//!   search runs the loop with ever larger buffers until they suffice. It computes only what the sizes depend on.
//! - If the body computes the sizes of a stacked value, one round is run beforehand to measure them.

use super::branch::sizes_of;
use super::pad::with_length;
use super::{item, layout, shape, size};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::ir::{Dim, Guard, Var};

/// Buffers are made for all rounds at once if there are at most so many.
const MOST_RESERVED_ROUNDS: f64 = 4096.0;
/// The search starts with buffers for so many rounds.
const FIRST_SEARCHED_ROUNDS: f64 = 64.0;

/// What one round gives.
pub(in crate::formats) struct Round<'g> {
    /// One `bool`, for whether another round follows.
    pub(in crate::formats) goes_on: Var<'g>,
    pub(in crate::formats) carried: Vec<Var<'g>>,
    pub(in crate::formats) stacked: Vec<Var<'g>>,
}

pub(in crate::formats) struct Loop<'a, 'g> {
    /// The most rounds, as an `i64` scalar.
    pub(in crate::formats) limit: Option<Var<'g>>,
    /// A `bool` scalar, for whether there is a first round.
    pub(in crate::formats) starts: Var<'g>,
    pub(in crate::formats) initial: Vec<Var<'g>>,
    /// Builds a round from its number and the carried values. It may be called several times.
    pub(in crate::formats) body: &'a dyn Fn(Var<'g>, &[Var<'g>]) -> Round<'g>,
}

/// What a loop gives.
pub(in crate::formats) struct Finished<'g> {
    pub(in crate::formats) carried: Vec<Var<'g>>,
    /// Each has a new first axis of rounds.
    pub(in crate::formats) stacks: Vec<Var<'g>>,
}

/// How an attempt carries and stacks its values.
#[derive(Clone, Default)]
struct Storage {
    /// For each carried value, the axes whose sizes change. A value with any is in a buffer.
    open_axes: Vec<Vec<usize>>,
    /// For each buffer.
    capacities: Vec<Dim>,
    /// Whether a value that is too large for its buffer ends the loop. Otherwise it fails the run.
    stops_at_overflow: bool,
    /// The shape of each stacked value, once those are measured.
    stacked_shapes: Option<Vec<Vec<Dim>>>,
}

/// One build of the loop.
#[derive(Default)]
struct Attempt<'g> {
    /// The last carried values, as they are stored.
    stored: Vec<Var<'g>>,
    stacks: Vec<Var<'g>>,
    /// The axes of each carried value that have turned out to change.
    open_axes: Vec<Vec<usize>>,
    /// By how many elements each buffer's value grows in a round, if all rounds agree on that.
    growths: Vec<Option<Dim>>,
    /// The shape of each stacked value, without the sizes that the body computes.
    stacked_shapes: Vec<Vec<Option<Dim>>>,
    /// For each axis of each stacked value, its size in each round.
    stacked_sizes: Vec<Var<'g>>,
}

impl<'g> Loop<'_, 'g> {
    pub(in crate::formats) fn build(&self) -> Result<Finished<'g>> {
        let mut storage = Storage { open_axes: vec![Vec::new(); self.initial.len()], ..Storage::default() };
        let mut attempt = self.attempt(self.limit, &storage)?;
        while attempt.open_axes != storage.open_axes && !self.g().has_failed() {
            storage.open_axes = attempt.open_axes;
            storage.capacities = self.buffered(&storage).map(|value| value.ty().count()).collect_dyn();
            attempt = self.attempt(self.limit, &storage)?;
        }
        let has_buffers = !storage.capacities.is_empty();
        let has_local_stacks = attempt.stacked_shapes.iter().flatten().any(Option::is_none);
        if has_buffers {
            storage.capacities = self.capacities(&storage, &attempt.growths)?;
        }
        if has_local_stacks {
            storage.stacked_shapes = Some(self.measure_stacks(&storage)?);
        }
        if has_buffers || has_local_stacks {
            attempt = self.attempt(self.limit, &storage)?;
        }
        Ok(Finished { carried: self.unpack(&storage, &attempt.stored), stacks: attempt.stacks })
    }

    fn g(&self) -> &'g Guard {
        self.starts.guard()
    }

    /// The initial values of the buffers.
    fn buffered<'s>(&'s self, storage: &'s Storage) -> impl Iterator<Item = Var<'g>> + 's {
        self.initial.iter().zip(&storage.open_axes).filter(|(_, axes)| !axes.is_empty()).map(|(&value, _)| value)
    }

    /// Carried values as they are stored: each as itself, or as its buffer and then its open sizes.
    fn pack(&self, storage: &Storage, values: &[Var<'g>]) -> Result<Vec<Var<'g>>> {
        let mut capacities = storage.capacities.iter();
        let mut stored = Vec::new();
        for (&value, axes) in values.iter().zip(&storage.open_axes) {
            if axes.is_empty() {
                stored.push(value);
                continue;
            }
            let (count, capacity) = (value.ty().count(), capacities.next().expect("each buffer has a capacity"));
            let elements = value.reshaped(std::slice::from_ref(&count));
            let buffer = match storage.stops_at_overflow {
                true => with_length(elements, 0, capacity)?,
                false => elements.extended(0, [0.into(), capacity.clone() - count], value.new_zeros([0usize; 0])),
            };
            stored.push(buffer.conform_axis(0, capacity, "Loop"));
            stored.extend(axes.iter().map(|&axis| size(self.g(), &value.dim(axis as isize))).as_dyn());
        }
        Ok(stored)
    }

    /// Undoes [`pack`](Self::pack).
    fn unpack(&self, storage: &Storage, stored: &[Var<'g>]) -> Vec<Var<'g>> {
        let mut stored = stored.iter().copied();
        let mut next = || stored.next().unwrap_or(self.starts);
        let value = |(&initial, axes): (&Var<'g>, &Vec<usize>)| {
            let (value, mut shape) = (next(), shape(initial));
            if axes.is_empty() {
                return value;
            }
            axes.iter().for_each(|&axis| shape[axis] = next().to_size("carried"));
            layout::narrow(value, 0, &0.into(), &Dim::product(&shape)).reshaped(&shape)
        };
        self.initial.iter().zip(&storage.open_axes).map(value).collect_dyn()
    }

    /// The number of elements of the value in each buffer, or that it would have if it had fitted.
    fn counts(&self, storage: &Storage, stored: &[Var<'g>]) -> Vec<Var<'g>> {
        let mut stored = stored.iter().copied();
        let mut counts = Vec::new();
        for (&initial, axes) in self.initial.iter().zip(&storage.open_axes) {
            let mut closed = shape(initial);
            axes.iter().for_each(|&axis| closed[axis] = Dim::ONE);
            let open = stored.by_ref().take(1 + axes.len()).skip(1);
            let count = open.fold(size(self.g(), &Dim::product(&closed)), |count, size| count * size);
            counts.extend((!axes.is_empty()).then_some(count));
        }
        counts
    }

    /// Whether all values are within their buffers.
    fn fits(&self, storage: &Storage, stored: &[Var<'g>]) -> Var<'g> {
        let each = self.counts(storage, stored).into_iter().zip(&storage.capacities);
        each.fold(self.g().fill("bool[]", 1.0), |all, (count, capacity)| {
            all & count.less_equal(size(self.g(), capacity))
        })
    }

    fn attempt(&self, limit: Option<Var<'g>>, storage: &Storage) -> Result<Attempt<'g>> {
        let g = self.g();
        let mut attempt = Attempt::default();
        let mut outcome = Ok(());
        let start = [vec![g.fill("i64[]", 0.0), self.starts], self.pack(storage, &self.initial)?].concat();
        let goes_on = |all: Vec<Var<'g>>| {
            let goes_on = limit.map_or(all[1], |limit| all[1] & all[0].less(limit));
            if storage.stops_at_overflow { goes_on & self.fits(storage, &all[2..]) } else { goes_on }
        };
        let (last, mut stacks) = g.while_loop(start, goes_on, |all| {
            self.round(storage, &all, &mut attempt).unwrap_or_else(|error| {
                outcome = Err(error);
                (all, Vec::new())
            })
        });
        outcome?;
        attempt.stored = last[2..].to_vec();
        attempt.stacked_sizes = stacks.split_off(attempt.stacked_shapes.len());
        attempt.stacks = stacks;
        Ok(attempt)
    }

    /// The next values of all that the `while_loop` carries, and what it stacks. It notes in `attempt` what `storage`
    /// lacks, and lets other values hold the places of those that it then cannot give.
    fn round(
        &self,
        storage: &Storage,
        all: &[Var<'g>],
        attempt: &mut Attempt<'g>,
    ) -> Result<(Vec<Var<'g>>, Vec<Var<'g>>)> {
        let g = self.g();
        let carried = self.unpack(storage, &all[2..]);
        let Round { goes_on, carried: next, stacked } = (self.body)(all[0], &carried);
        let known_outside = |size: Dim| (!g.is_local(&size)).then_some(size);
        for ((old, new), known) in carried.iter().zip(&next).zip(&storage.open_axes) {
            let (old, new) = (old.ty(), new.ty());
            let keeps_rank = old.rank() == new.rank() && old.dtype() == new.dtype();
            ensure!(keeps_rank, Unsupported, "a carried value changes its rank or dtype, from {old} to {new}");
            let is_open = |axis: &usize| known.contains(axis) || old.shape()[*axis] != new.shape()[*axis];
            attempt.open_axes.push((0..old.rank()).filter(is_open).collect_dyn());
            attempt.growths.extend((!known.is_empty()).then(|| known_outside(new.count() - old.count())));
        }
        let mut leaving = Vec::new();
        for (index, &value) in stacked.iter().enumerate() {
            let measured = storage.stacked_shapes.as_ref().and_then(|shapes| shapes.get(index));
            let value = measured.map_or(value, |shape| value.conform(shape, "Loop"));
            let outside: Vec<_> = shape(value).into_iter().map(known_outside).collect_dyn();
            leaving.push(if outside.contains(&None) { all[0] } else { value });
            attempt.stacked_shapes.push(outside);
        }
        let stored =
            if attempt.open_axes == storage.open_axes { self.pack(storage, &next)? } else { all[2..].to_vec() };
        Ok(([vec![all[0] + 1.0, item(goes_on)], stored].concat(), [leaving, sizes_of(&stacked)].concat()))
    }

    /// The shape of each stacked value in the first round. Without one, the sizes that the body computes are zero.
    fn measure_stacks(&self, storage: &Storage) -> Result<Vec<Vec<Dim>>> {
        let one = self.g().fill("i64[]", 1.0);
        let first = self.attempt(Some(self.limit.map_or(one, |limit| limit.minimum(one))), storage)?;
        let mut measured = first.stacked_sizes.into_iter();
        let complete = |shape: Vec<Option<Dim>>| {
            let axes = shape.into_iter().zip(&mut measured);
            axes.map(|(size, measured)| size.unwrap_or_else(|| measured.sum().to_size("stacked"))).collect_dyn()
        };
        Ok(first.stacked_shapes.into_iter().map(complete).collect_dyn())
    }

    /// Capacities that suffice for all rounds.
    fn capacities(&self, storage: &Storage, growths: &[Option<Dim>]) -> Result<Vec<Dim>> {
        let g = self.g();
        let limit = self.limit.filter(|_| !growths.contains(&None));
        let is_reserved = limit.map_or(g.fill("bool[]", 0.0), |limit| limit.less_equal(MOST_RESERVED_ROUNDS));
        let rounds = is_reserved.select(limit.unwrap_or(g.fill("i64[]", 0.0)).maximum(0.0), FIRST_SEARCHED_ROUNDS);
        let guess = |(initial, growth): (Var<'g>, &Option<Dim>)| {
            size(g, &initial.ty().count()) + size(g, growth.as_ref().unwrap_or(&Dim::ONE)).maximum(0.0) * rounds
        };
        let start = [vec![is_reserved], self.buffered(storage).zip(growths).map(guess).collect_dyn()].concat();
        let as_sizes = |capacities: &[Var<'g>]| capacities.iter().map(|it| it.to_size("capacity")).collect_dyn();

        let mut outcome = Ok(());
        let (found, []) = g.while_loop(
            start,
            |search| !search[0],
            |search| {
                let trial = Storage { capacities: as_sizes(&search[1..]), stops_at_overflow: true, ..storage.clone() };
                let Ok(attempt) = self.attempt(self.limit, &trial).map_err(|error| outcome = Err(error)) else {
                    return (search, []);
                };
                let fits = self.fits(&trial, &attempt.stored);
                let needs = self.counts(&trial, &attempt.stored).into_iter().zip(&search[1..]);
                let enlarged = needs.map(|(count, &capacity)| fits.select(capacity, capacity.maximum(count * 2.0)));
                ([vec![fits], enlarged.collect_dyn()].concat(), [])
            },
        );
        outcome.map(|()| as_sizes(&found[1..]))
    }
}
