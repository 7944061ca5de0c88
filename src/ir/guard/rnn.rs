//! `dynamic_rnn`: the loop over sequences as users write it.

use std::cell::RefCell;

use super::Guard;
use super::body::Body;
use super::builder::{FrameId, FrameKind, Promise, Ref, captured_batch};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::ops::{Fill, LoopKind, Role, Span, Yield};
use crate::ir::{Atom, Dim, IntoType, Type, Var};
use crate::origin::Origin;
use crate::tensor::Scalar;

/// Describes one step of a [`dynamic_rnn`](Guard::dynamic_rnn).
pub struct Rnn<'g> {
    body: Body<'g>,
    reverse: bool,
    state: RefCell<State<'g>>,
}

#[derive(Default)]
struct State<'g> {
    /// Set by the first step input: what the loop runs over, and the block that it is in.
    span: Option<(Span, FrameId)>,
    /// Static inputs and memories, whose outer values wait until the batch is known.
    per_sequence: Vec<PerSequence<'g>>,
    /// Each output with its promised result.
    outputs: Vec<(Var<'g>, Var<'g>)>,
}

struct PerSequence<'g> {
    param: Var<'g>,
    role: Role,
    /// None for a memory that starts from zeros.
    outer: Option<Var<'g>>,
    update: Option<Var<'g>>,
    /// The promised final state of a memory.
    last: Option<Var<'g>>,
    origin: Origin,
}

/// A value that each step of a loop hands to the next, with one row per sequence.
#[derive(Clone, Copy)]
pub struct Memory<'r, 'g> {
    rnn: &'r Rnn<'g>,
    index: usize,
}

impl std::fmt::Debug for Memory<'_, '_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Memory").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Rnn<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Rnn").finish_non_exhaustive()
    }
}

impl Guard {
    /// Loops over the steps of a batch of sequences, and returns what `step` returns.
    ///
    /// `step` runs once, now, to describe one step. Its values have one row for each sequence that
    /// is still running, on an axis named `active`, and it must not mix or count those rows. It may
    /// use parameters and other values from outside, unless they have the batch's own axis.
    ///
    /// ```
    /// # use rillgraph::{Executor, Program, Tensor};
    /// let mut program = Program::new();
    /// program.guard(|g| {
    ///     let x = g.input("x", "f32[seqs/steps]");
    ///     let (sums, totals) = g.dynamic_rnn(|rnn| {
    ///         let sum = rnn.memory([]);
    ///         let next = sum.previous() + rnn.step_input(x);
    ///         sum.update(next);
    ///         (rnn.output(next), sum.last())
    ///     });
    ///     sums.named("sums");
    ///     totals.named("totals");
    /// })?;
    /// let x = Tensor::new([3], [1f32, 2.0, 5.0])?.with_lengths([2, 0, 1])?;
    /// let [sums, totals] = Executor::new().run(&program, [("x", &x)], ["sums", "totals"])?;
    /// assert_eq!(sums.as_slice::<f32>()?, [1.0, 3.0, 5.0]);
    /// assert_eq!(totals.as_slice::<f32>()?, [3.0, 0.0, 5.0]);
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn dynamic_rnn<'g, R>(&'g self, step: impl FnOnce(&Rnn<'g>) -> R) -> R {
        self.rnn(false, step)
    }

    /// Like [`dynamic_rnn`](Self::dynamic_rnn), from the end of each sequence to its start. Outputs
    /// are still in the order of the inputs.
    #[track_caller]
    pub fn dynamic_rnn_reverse<'g, R>(&'g self, step: impl FnOnce(&Rnn<'g>) -> R) -> R {
        self.rnn(true, step)
    }

    #[track_caller]
    pub(crate) fn rnn<'g, R>(&'g self, reverse: bool, step: impl FnOnce(&Rnn<'g>) -> R) -> R {
        let rnn = Rnn { body: self.open(FrameKind::Scan(Vec::new())), reverse, state: RefCell::default() };
        let output = step(&rnn);
        self.here(|| rnn.close());
        output
    }
}

impl<'g> Rnn<'g> {
    /// The current step of each sequence of `x`: `[seqs/steps, d]` gives `[active, d]`.
    ///
    /// The loop runs over the outermost level, so `[docs/sentences/words, d]` gives one sentence of
    /// each document, `[active/words, d]`. All step inputs must have the same sequence lengths.
    #[track_caller]
    pub fn step_input(&self, x: Var<'g>) -> Var<'g> {
        self.step(x, |rows| rows.levels()[0])
    }

    /// Like [`step_input`](Self::step_input), but makes the loop run over the innermost level, with
    /// each of its sequences as one of the batch: `[sentences/words/chars, d]` gives `[active, d]`,
    /// and a memory ends as `[sentences/words, ...]`. It must come before all other inputs and memories.
    #[track_caller]
    pub fn step_rows(&self, x: Var<'g>) -> Var<'g> {
        self.step(x, |rows| rows)
    }

    /// Adds a step input. If it is the first, the loop runs over the level that `choose` returns.
    #[track_caller]
    fn step(&self, x: Var<'g>, choose: fn(&Dim) -> &Dim) -> Var<'g> {
        let guard = self.body.guard;
        let ty = x.ty();
        let mut state = self.state.borrow_mut();
        let (span, _) = match &mut state.span {
            Some(known) => known,
            unset => match ty.require_ragged() {
                Ok((rows, _)) => {
                    let span = Span { level: choose(rows).clone(), reverse: self.reverse, step_levels: [].into() };
                    unset.insert((span, guard.frame_of(x)))
                }
                Err(error) => return guard.reject("step_input", error, &[x]),
            },
        };
        let levels = ty.shape().first().map(Dim::levels).unwrap_or_default();
        let x = match levels.get(span.level.levels().len()).and_then(|inner| inner.level_name()) {
            Some(inner) => {
                span.step_levels.insert(inner.clone());
                x
            }
            None => x.conform_axis(0, &span.level, "step_input"),
        };
        match span.inner_type(&x.ty(), Role::Step) {
            Ok(inner) => self.body.param(Role::Step, Some(x), inner),
            Err(error) => guard.reject("step_input", error, &[x]),
        }
    }

    /// The item of `x` that belongs to each running sequence, the same at every step.
    ///
    /// `[seqs, d]` gives `[active, d]`, and `[seqs/source, d]` gives `[active/source, d]`.
    #[track_caller]
    pub fn static_input(&self, x: Var<'g>) -> Var<'g> {
        let index = self.per_sequence(Role::Static, Some(x), self.per_sequence_type(&x.ty()));
        self.state.borrow().per_sequence[index].param
    }

    /// A memory that starts from zeros. `row` is the type of one sequence's part, such as `[128]`.
    #[track_caller]
    pub fn memory(&self, row: impl IntoType) -> Memory<'_, 'g> {
        let ty = row.into_type().map(|row| row.with_shape([&[Dim::active()], row.shape()].concat()));
        if let Ok(ty) = &ty {
            self.body.guard.require_bound(ty.shape());
        }
        Memory { rnn: self, index: self.per_sequence(Role::Carry, None, ty) }
    }

    /// A memory that starts from `initial`, whose row `i` belongs to sequence `i`.
    #[track_caller]
    pub fn memory_from(&self, initial: Var<'g>) -> Memory<'_, 'g> {
        let ty = self.per_sequence_type(&initial.ty());
        Memory { rnn: self, index: self.per_sequence(Role::Carry, Some(initial), ty) }
    }

    /// The type in the body of a value with one item per sequence.
    fn per_sequence_type(&self, outer: &Type) -> Result<Type> {
        let depth = self.state.borrow().span.as_ref().map_or(0, |(span, _)| span.batch().levels().len());
        let rows = outer.dim(0)?;
        let batch = rows.levels().into_iter().take(depth).next_back().unwrap_or(rows.root());
        Ok(outer.with_dim(0, rows.replace(batch, &Dim::active())))
    }

    #[track_caller]
    fn per_sequence(&self, role: Role, outer: Option<Var<'g>>, ty: Result<Type>) -> usize {
        let guard = self.body.guard;
        let param = match ty {
            Ok(ty) => self.body.param(role, outer, ty),
            Err(error) => guard.reject(per_sequence_op(role), error, outer.as_slice()),
        };
        let all = &mut self.state.borrow_mut().per_sequence;
        all.push(PerSequence { param, role, outer, update: None, last: None, origin: guard.origin() });
        all.len() - 1
    }

    /// Collects `value` from all steps: `[active, d]` gives `[seqs/steps, d]`, in the order of the
    /// step inputs. The result can be used once the loop has ended.
    #[track_caller]
    pub fn output(&self, value: Var<'g>) -> Var<'g> {
        let result = self.promise("output", value, Yield::Stack);
        self.state.borrow_mut().outputs.push((value, result));
        result
    }

    #[track_caller]
    fn promise(&self, op: &str, value: Var<'g>, how: Yield) -> Var<'g> {
        let guard = self.body.guard;
        let ty = match &self.state.borrow().span {
            Some((span, _)) => span.result_type(&value.ty(), how),
            None => Err(error!(Build, "the loop has no step input yet")),
        };
        match ty {
            Ok(ty) => {
                let promises = &mut guard.builder.borrow_mut().promises;
                promises.push(Promise { ty, slot: None });
                Var::new(guard, Ref::Promised(promises.len() - 1))
            }
            Err(error) => guard.reject(op, error, &[value]),
        }
    }

    fn close(self) {
        let Rnn { body, state, .. } = self;
        let guard = body.guard;
        let State { span, per_sequence, outputs } = state.into_inner();
        let Some((span, home)) = span else {
            guard.fail(error!(Build, "dynamic_rnn: the loop has no step input"));
            guard.builder.borrow_mut().close_frame();
            return;
        };
        refuse_captured_batch(&body, &span);
        body.bind_keys(&span.level, home);
        let mut results = Vec::new();
        let mut promised = Vec::new();
        for entry in per_sequence {
            guard.at(&entry.origin, || {
                body.rebind(entry.param, entry.outer_value(&span, home));
                if entry.role == Role::Carry {
                    let missing = || guard.fail(error!(Build, "this memory is never updated"));
                    let update = entry.update.unwrap_or_else(missing);
                    results.push((update, Yield::Carry(body.position(entry.param))));
                    promised.push(entry.last);
                }
            });
        }
        results.extend(outputs.iter().map(|&(value, _)| (value, Yield::Stack)).as_dyn());
        promised.extend(outputs.iter().map(|&(_, result)| Some(result)).as_dyn());

        let Some((scan, operands)) = body.close(span, &results) else { return };
        for (promise, result) in promised.into_iter().zip(guard.emit_in(home, scan, &operands)) {
            if let (Some(Ref::Promised(index)), Ref::Defined(slot)) = (promise.map(|var| var.id), result.id) {
                guard.builder.borrow_mut().promises[index].slot = Some(slot);
            }
        }
    }
}

impl<'g> PerSequence<'g> {
    /// The operand, with one item for each sequence of `span`.
    fn outer_value(&self, span: &Span, home: FrameId) -> Var<'g> {
        let guard = self.param.guard();
        let op = per_sequence_op(self.role);
        let Some(outer) = self.outer else {
            let ty = self
                .param
                .ty()
                .with_shape(self.param.ty().shape().iter().map(|dim| dim.replace(&Dim::active(), span.batch())));
            return guard.emit_in(home, Fill { value: Scalar::of(ty.dtype(), 0.0), ty }.into(), &[])[0];
        };
        let ragged = self.param.ty().shape().first().is_some_and(Dim::is_ragged);
        let outer = if ragged { outer } else { outer.conform_axis(0, span.batch(), op) };
        span.inner_type(&outer.ty(), self.role).map_or_else(|error| guard.reject(op, error, &[outer]), |_| outer)
    }
}

fn per_sequence_op(role: Role) -> &'static str {
    if role == Role::Static { "static_input" } else { "memory" }
}

/// Fails at the first use of a captured value that has the axis of the loop's own batch.
fn refuse_captured_batch(body: &Body<'_>, span: &Span) {
    let own = span.batch().atom().or(span.level.atom());
    body.guard.attempt(|builder, _| {
        let frame = builder.frame(body.frame);
        for (import, &param) in frame.imports.iter().zip(&frame.block.params) {
            let ty = &frame.block.types[param];
            let is_own = &mut |atom: &Atom| Some(atom) == own;
            if import.role == Role::Invariant && ty.shape().iter().any(|dim| dim.any_atom(is_own)) {
                return Err(captured_batch(ty).at(&import.origin));
            }
        }
        Ok(())
    });
}

impl<'g> Memory<'_, 'g> {
    /// The value that the previous step left, or the initial one.
    pub fn previous(self) -> Var<'g> {
        self.rnn.state.borrow().per_sequence[self.index].param
    }

    /// Sets the value for the next step. Each memory must be updated exactly once.
    #[track_caller]
    pub fn update(self, next: Var<'g>) {
        let guard = self.rnn.body.guard;
        let previous = self.previous();
        let earlier = self.rnn.state.borrow_mut().per_sequence[self.index].update.replace(next);
        let check = || {
            ensure!(earlier.is_none(), Build, "the memory was already updated");
            ensure!(previous.ty() == next.ty(), Type, "a memory must keep its type");
            Ok(())
        };
        if let Err(error) = check() {
            guard.reject("update", error, &[previous, next]);
        }
    }

    /// The value after each sequence's last step, `[seqs, ...]`; the initial one if it is empty.
    /// The result can be used once the loop has ended.
    #[track_caller]
    pub fn last(self) -> Var<'g> {
        if let Some(known) = self.rnn.state.borrow().per_sequence[self.index].last {
            return known;
        }
        let last = self.rnn.promise("last", self.previous(), Yield::Carry(0));
        *self.rnn.state.borrow_mut().per_sequence[self.index].last.insert(last)
    }
}
