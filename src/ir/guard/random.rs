//! Random draws, and the flag that tells training from evaluation.
//!
//! A draw is a pure function of a key for each row. That key is derived from the seed, the number of
//! the draw in the program, the number of the run, the round of each enclosing `while`, and the row's
//! position at each level of the caller's batch.

use super::Guard;
use super::body::Body;
use super::builder::{FrameId, FrameKind, Slot};
use crate::error::{Result, ensure, error};
use crate::ir::ops::{Distribution, Fill, Iota, Random, Role, SegmentExpand, Training};
use crate::ir::{Dim, Init, Interface, IntoType, Kind, StateRole, Type, Var};
use crate::tensor::{DType, Scalar};

/// The name of the state that counts the runs of a program with random draws, so that each run draws other numbers.
pub(crate) const RUN_COUNTER: &str = "@random";

/// A new key from a key and a number.
fn derive<'g>(key: Var<'g>, number: Var<'g>) -> Var<'g> {
    (key + number.cast(DType::U64)).apply(Random { distribution: Distribution::Keys, each: Type::scalar(DType::U64) })
}

impl Guard {
    /// A `bool` scalar that is true, except in a copy [for evaluation](crate::Program::for_evaluation).
    #[track_caller]
    pub fn training(&self) -> Var<'_> {
        self.source(Training)
    }

    /// Floats that are uniform on `[0, 1)`, drawn afresh in each run and each step of a loop.
    ///
    /// They follow from the program's seed and from the state `@random`, which counts runs. In a
    /// `dynamic_rnn`, `ty` must have a row for each running sequence.
    #[track_caller]
    pub fn uniform(&self, ty: impl IntoType) -> Var<'_> {
        self.sample("uniform", Distribution::Uniform, ty.into_type())
    }

    /// Like [`uniform`](Self::uniform), but normal with mean 0 and variance 1.
    #[track_caller]
    pub fn normal(&self, ty: impl IntoType) -> Var<'_> {
        self.sample("normal", Distribution::Normal, ty.into_type())
    }

    #[track_caller]
    fn sample(&self, op: &'static str, distribution: Distribution, ty: Result<Type>) -> Var<'_> {
        self.at(&self.origin().part_of(op), || {
            let drawn = ty.and_then(|ty| {
                self.require_bound(ty.require_float()?.shape());
                self.draw(distribution, &ty, self.innermost())
            });
            drawn.unwrap_or_else(|error| self.reject(op, error, &[]))
        })
    }

    /// Draws a value whose sizes are those of `frame`.
    pub(in crate::ir) fn draw(&self, distribution: Distribution, ty: &Type, frame: FrameId) -> Result<Var<'_>> {
        let has_rows = ty.shape().first().is_some_and(|rows| *rows.root() == Dim::active());
        let varies = has_rows || !self.builder.borrow().is_in_step();
        ensure!(varies, Build, "a draw in a step needs a row for each running sequence, unlike {ty}");
        let (keys, each) = match ty.shape().split_first() {
            Some((rows, each)) => (self.row_keys(rows, frame), each),
            None => (self.stream(), &[][..]),
        };
        Ok(keys.apply(Random { distribution, each: ty.with_shape(each) }))
    }

    /// Runs `build`, whose draws follow from another seed than the program's.
    #[cfg(feature = "formats")]
    pub(crate) fn with_seed<R>(&self, seed: u64, build: impl FnOnce() -> R) -> R {
        let own = std::mem::replace(&mut self.builder.borrow_mut().interface.seed, seed);
        let output = build();
        self.builder.borrow_mut().interface.seed = own;
        output
    }

    /// Runs `build`, whose draws are the same each time that it is run with this `first_draw`. That starts as `None`.
    #[cfg(feature = "formats")]
    pub(crate) fn with_same_draws<R>(
        &self,
        first_draw: &std::cell::Cell<Option<usize>>,
        build: impl FnOnce() -> R,
    ) -> R {
        let replace_count = |count: Option<usize>| {
            let mut builder = self.builder.borrow_mut();
            let own = builder.interface.counters.entry(Interface::DRAW_STEM.to_owned()).or_default();
            std::mem::replace(own, count.unwrap_or(*own))
        };
        let before = replace_count(first_draw.get());
        let is_repeated = first_draw.replace(first_draw.get().or(Some(before))).is_some();
        let output = build();
        replace_count(is_repeated.then_some(before));
        output
    }

    /// Has all rounds of the innermost loop draw what its body would draw outside it.
    #[cfg(feature = "formats")]
    pub(crate) fn repeat_draws_in_each_round(&self) {
        let frame = self.innermost();
        self.builder.borrow_mut().frame_mut(frame).repeats_draws = true;
    }

    pub(in crate::ir) fn key(&self, key: u64) -> Var<'_> {
        self.source(Fill { ty: Type::scalar(DType::U64), value: Scalar::Int(key.into()) })
    }

    /// The key of a new draw, in this run and in this round.
    pub(crate) fn stream(&self) -> Var<'_> {
        let runs = self.outside(|| {
            let kind = Kind::State(Init::Zeros, StateRole::RunCounter);
            let runs = self.shared(RUN_COUNTER.to_owned(), Type::scalar(DType::U64), kind);
            if self.latest(runs).is(runs) {
                self.assign(runs, runs + 1.0);
            }
            runs
        });
        let (key, open) = {
            let mut builder = self.builder.borrow_mut();
            let name = format!("{}{}", Interface::DRAW_STEM, builder.interface.count(Interface::DRAW_STEM.to_owned()));
            (Random::key(builder.interface.seed, &name), builder.open.clone())
        };
        open.into_iter().filter_map(|frame| self.round(frame)).fold(derive(self.key(key), runs), derive)
    }

    /// The number of the round, if `frame` is the body of a `while` whose rounds draw different numbers.
    fn round(&self, frame: FrameId) -> Option<Var<'_>> {
        (!self.builder.borrow().frame(frame).repeats_draws).then_some(())?;
        let FrameKind::While(known) = self.builder.borrow().frame(frame).kind else { return None };
        if let Some(value) = known {
            return Some(self.wrap(Some(Slot { frame, value })));
        }
        let round = Body { guard: self, frame }.param(Role::Carry, None, Type::scalar(DType::U64));
        let mut builder = self.builder.borrow_mut();
        builder.frame_mut(frame).kind = FrameKind::While(self.slot(&builder, round).ok().map(|slot| slot.value));
        Some(round)
    }

    /// A key for each row of an axis of `frame`.
    pub(crate) fn row_keys(&self, rows: &Dim, frame: FrameId) -> Var<'_> {
        let positions = |restarts| self.emit_in(frame, Iota { size: rows.clone(), restarts }.into(), &[])[0];
        if let Some(sequences) = rows.parent() {
            let keys = self.row_keys(sequences, frame).apply(SegmentExpand { level: rows.clone() });
            return derive(keys, positions(true));
        }
        if *rows != Dim::active() {
            return derive(self.stream(), positions(false));
        }
        let keys = Body { guard: self, frame }.param(Role::Step, None, Type::new(DType::U64, [rows]));
        self.attempt(|builder, _| {
            let value = self.slot(builder, keys)?.value;
            let FrameKind::Scan(waiting) = &mut builder.frame_mut(frame).kind else {
                return Err(error!(Build, "the size `active` is used outside its loop"));
            };
            waiting.push(value);
            Ok(())
        });
        keys
    }
}

impl Body<'_> {
    /// Binds the step inputs that the draws in this scan are waiting for. Each gets a key for every item of `level`,
    /// computed outside the scan, in the frame `home`.
    pub(super) fn bind_keys(&self, level: &Dim, home: FrameId) {
        let Body { guard: g, frame } = *self;
        let FrameKind::Scan(waiting) = g.builder.borrow().frame(frame).kind.clone() else { return };
        waiting.into_iter().for_each(|value| self.rebind(g.wrap(Some(Slot { frame, value })), g.row_keys(level, home)));
    }
}
