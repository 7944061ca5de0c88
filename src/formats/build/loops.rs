//! Loops whose values change their sizes from round to round, or compute them in the body.
//!
//! A `while_loop` carries and stacks values of one type, made of sizes that are known outside it. A size that the body
//! computes itself is *local*, and is not. A loop that needs more is built several times. Each attempt shows what the next
//! must provide for, and runs prune the attempts that no one reads.
//!
//! - A value whose size changes is carried in a *buffer*: a vector of a fixed *capacity*, with the sizes beside it.
//! - If the value grows by the same amount in each round and the rounds are few, those give the capacity. Otherwise a
//!   search runs the loop with ever larger buffers until they suffice. It computes only what the sizes depend on.
//! - If a stacked value has local sizes, the loop is run beforehand to measure them.
//!
//! All attempts draw the same random numbers, so that they find the same sizes. Loops of this kind that are inside each
//! other multiply the number of attempts.

use std::cell::Cell;
use std::rc::Rc;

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
    /// Each has the same shape in all rounds.
    pub(in crate::formats) stacked: Vec<Var<'g>>,
    /// These are stacked after those, and are padded to the largest of all rounds along each axis with a local size.
    pub(in crate::formats) padded: Vec<Var<'g>>,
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
    changing_axes: Vec<Vec<usize>>,
    /// For each buffer.
    capacities: Vec<Dim>,
    /// Whether a value that is too large for its buffer ends the loop. Otherwise it fails the run.
    stops_at_overflow: bool,
    /// The shape of each stacked value, once those are measured.
    stacked_shapes: Option<Vec<Vec<Dim>>>,
    /// The number of the body's first random draw.
    first_draw: Rc<Cell<Option<usize>>>,
}

/// One build of the loop.
#[derive(Default)]
struct Attempt<'g> {
    /// The last carried values, as they are stored.
    stored: Vec<Var<'g>>,
    stacks: Vec<Var<'g>>,
    /// The axes of each carried value that have turned out to change.
    changing_axes: Vec<Vec<usize>>,
    /// By how many elements each buffer's value grows in a round, if all rounds agree on that.
    growths: Vec<Option<Dim>>,
    /// The shape of each stacked value, without the sizes that the body computes.
    stacked_shapes: Vec<Vec<Option<Dim>>>,
    /// For each axis of each stacked value, its size in each round.
    stacked_sizes: Vec<Var<'g>>,
    /// Whether a value that may be padded has a local size.
    pads: bool,
}

/// All that the `while_loop` of an attempt carries.
struct State<'g> {
    round: Var<'g>,
    goes_on: Var<'g>,
    stored: Vec<Var<'g>>,
}

impl<'g> State<'g> {
    fn from_list(list: &[Var<'g>]) -> Self {
        Self { round: list[0], goes_on: list[1], stored: list[2..].to_vec() }
    }

    fn into_list(self) -> Vec<Var<'g>> {
        [vec![self.round, self.goes_on], self.stored].concat()
    }
}

impl<'g> Loop<'_, 'g> {
    pub(in crate::formats) fn build(&self) -> Result<Finished<'g>> {
        let mut storage = Storage { changing_axes: vec![Vec::new(); self.initial.len()], ..Storage::default() };
        let mut attempt = self.attempt(self.limit, &storage)?;
        while attempt.changing_axes != storage.changing_axes && !self.g().has_failed() {
            storage.changing_axes = attempt.changing_axes;
            storage.capacities = self.buffered(&storage).map(|value| value.ty().count()).collect_dyn();
            attempt = self.attempt(self.limit, &storage)?;
        }
        let has_buffers = !storage.capacities.is_empty();
        let has_local_stacks = attempt.stacked_shapes.iter().flatten().any(Option::is_none);
        if has_buffers {
            storage.capacities = self.capacities(&storage, &attempt.growths)?;
        }
        if has_local_stacks {
            storage.stacked_shapes = Some(self.measure_stacks(&storage, attempt.pads)?);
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
        self.initial.iter().zip(&storage.changing_axes).filter(|(_, axes)| !axes.is_empty()).map(|(&value, _)| value)
    }

    /// Carried values as they are stored: each as itself, or as its buffer and then its changing sizes.
    fn pack(&self, storage: &Storage, values: &[Var<'g>]) -> Result<Vec<Var<'g>>> {
        let mut capacities = storage.capacities.iter();
        let mut stored = Vec::new();
        for (&value, axes) in values.iter().zip(&storage.changing_axes) {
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
        let mut next = || stored.next().expect("each value has been packed");
        let value = |(&initial, axes): (&Var<'g>, &Vec<usize>)| {
            let (value, mut shape) = (next(), shape(initial));
            if axes.is_empty() {
                return value;
            }
            axes.iter().for_each(|&axis| shape[axis] = next().to_size("carried"));
            layout::narrow(value, 0, &0.into(), &Dim::product(&shape)).reshaped(&shape)
        };
        self.initial.iter().zip(&storage.changing_axes).map(value).collect_dyn()
    }

    /// The number of elements of the value in each buffer, or that it would have if it had fitted.
    fn counts(&self, storage: &Storage, stored: &[Var<'g>]) -> Vec<Var<'g>> {
        let mut stored = stored.iter().copied();
        let mut counts = Vec::new();
        for (&initial, axes) in self.initial.iter().zip(&storage.changing_axes) {
            let mut constant = shape(initial);
            axes.iter().for_each(|&axis| constant[axis] = Dim::ONE);
            let changing = stored.by_ref().take(1 + axes.len()).skip(1);
            let count = changing.fold(size(self.g(), &Dim::product(&constant)), |count, size| count * size);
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
        let start =
            State { round: g.fill("i64[]", 0.0), goes_on: self.starts, stored: self.pack(storage, &self.initial)? };
        let goes_on = |list: Vec<Var<'g>>| {
            let State { round, goes_on, stored } = State::from_list(&list);
            let goes_on = limit.map_or(goes_on, |limit| goes_on & round.less(limit));
            if storage.stops_at_overflow { goes_on & self.fits(storage, &stored) } else { goes_on }
        };
        let (last, mut stacks) = g.while_loop(start.into_list(), goes_on, |list| {
            match self.round(storage, State::from_list(&list), &mut attempt) {
                Ok((next, stacked)) => (next.into_list(), stacked),
                Err(error) => {
                    outcome = Err(error);
                    (list, Vec::new())
                }
            }
        });
        outcome?;
        attempt.stored = State::from_list(&last).stored;
        attempt.stacked_sizes = stacks.split_off(attempt.stacked_shapes.len());
        attempt.stacks = stacks;
        Ok(attempt)
    }

    /// The next state, and what the `while_loop` stacks. If `storage` does not provide for a value, this notes that in
    /// `attempt` and gives a placeholder, so the attempt's results must then not be used.
    fn round(
        &self,
        storage: &Storage,
        state: State<'g>,
        attempt: &mut Attempt<'g>,
    ) -> Result<(State<'g>, Vec<Var<'g>>)> {
        let g = self.g();
        let carried = self.unpack(storage, &state.stored);
        let Round { goes_on, carried: next, stacked, padded } =
            g.with_same_draws(&storage.first_draw, || (self.body)(state.round, &carried));
        let known_outside = |size: Dim| (!g.is_local(&size)).then_some(size);
        for ((old, new), known) in carried.iter().zip(&next).zip(&storage.changing_axes) {
            let (old, new) = (old.ty(), new.ty());
            let keeps_rank = old.rank() == new.rank() && old.dtype() == new.dtype();
            ensure!(keeps_rank, Unsupported, "a carried value changes its rank or dtype, from {old} to {new}");
            let changes = |axis: &usize| known.contains(axis) || old.shape()[*axis] != new.shape()[*axis];
            attempt.changing_axes.push((0..old.rank()).filter(changes).collect_dyn());
            attempt.growths.extend((!known.is_empty()).then(|| known_outside(new.count() - old.count())));
        }
        let first_padded = stacked.len();
        attempt.pads = padded.iter().flat_map(|&value| shape(value)).any(|size| g.is_local(&size));
        let stacked = [stacked, padded].concat();
        let mut yielded = Vec::new();
        for (index, &(mut value)) in stacked.iter().enumerate() {
            if let Some(shape) = storage.stacked_shapes.as_ref().and_then(|shapes| shapes.get(index)) {
                for (axis, size) in shape.iter().enumerate().filter(|_| index >= first_padded) {
                    value = with_length(value, axis, size)?;
                }
                value = value.conform(shape, "Loop");
            }
            let outside: Vec<_> = shape(value).into_iter().map(known_outside).collect_dyn();
            yielded.push(if outside.contains(&None) { state.round } else { value });
            attempt.stacked_shapes.push(outside);
        }
        let is_provided_for = attempt.changing_axes == storage.changing_axes;
        let stored = if is_provided_for { self.pack(storage, &next)? } else { state.stored };
        Ok((State { round: state.round + 1.0, goes_on: item(goes_on), stored }, [yielded, sizes_of(&stacked)].concat()))
    }

    /// The shape of each stacked value: the largest of all rounds if any is padded, and else that of the first round.
    /// Without rounds, local sizes are zero.
    fn measure_stacks(&self, storage: &Storage, pads: bool) -> Result<Vec<Vec<Dim>>> {
        let one = self.g().fill("i64[]", 1.0);
        let limit = if pads { self.limit } else { Some(self.limit.map_or(one, |limit| limit.minimum(one))) };
        let attempt = self.attempt(limit, storage)?;
        let mut measured = attempt.stacked_sizes.into_iter();
        let largest = |sizes: Var<'g>| sizes.max().maximum(0.0).to_size("stacked");
        let complete = |shape: Vec<Option<Dim>>| {
            shape
                .into_iter()
                .zip(&mut measured)
                .map(|(size, sizes)| size.unwrap_or_else(|| largest(sizes)))
                .collect_dyn()
        };
        Ok(attempt.stacked_shapes.into_iter().map(complete).collect_dyn())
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
        let guesses = self.buffered(storage).zip(growths).map(guess).collect_dyn();
        let as_sizes = |capacities: &[Var<'g>]| capacities.iter().map(|it| it.to_size("capacity")).collect_dyn();

        // The search carries the capacities, and last whether they are known to suffice.
        let count = growths.len();
        let mut outcome = Ok(());
        let (found, []) = g.while_loop(
            [guesses, vec![is_reserved]].concat(),
            |search| !search[count],
            |search| {
                g.repeat_draws_in_each_round();
                let capacities = &search[..count];
                let trial = Storage { capacities: as_sizes(capacities), stops_at_overflow: true, ..storage.clone() };
                let Ok(attempt) = self.attempt(self.limit, &trial).map_err(|error| outcome = Err(error)) else {
                    return (search, []);
                };
                let fits = self.fits(&trial, &attempt.stored);
                let needs = self.counts(&trial, &attempt.stored).into_iter().zip(capacities);
                let enlarged = needs.map(|(need, &capacity)| fits.select(capacity, capacity.maximum(need * 2.0)));
                (enlarged.chain([fits]).collect_dyn(), [])
            },
        );
        outcome.map(|()| as_sizes(&found[..count]))
    }
}
