//! `while_loop` and `cond`: control flow over whole values, as users write it.

use super::body::Body;
use super::builder::{FrameKind, Ref, Slot};
use super::bundle::{Bundle, rebundle};
use super::{Guard, Vars};
use crate::erased::IteratorExt;
use crate::error::{ensure, error};
use crate::ir::ops::{Control, Fill, LoopKind, Role, Rounds, SegmentExpand, Yield};
use crate::ir::{Dim, Type, Var};
use crate::tensor::{DType, Scalar};

/// Checks that a condition is a single `bool`, and reshapes it to a scalar.
fn scalar_condition<'g>(op: &'static str, condition: Var<'g>) -> Var<'g> {
    condition.compose(op, &[], |ty| {
        if ty.dtype() != DType::Bool || !ty.count().is_one() {
            let error = error!(Type, "the condition must be one bool");
            return Err(error.hint("reduce it with `any` or `all`, or choose element by element with `select`"));
        }
        Ok(condition.reshaped(&[]))
    })
}

impl Guard {
    /// Repeats `body` for as long as `condition` holds for the carried values, which start as `initial`.
    ///
    /// `body` gives the next carried values, of the same types, and any values to collect. The results
    /// are the last carried values, and the collected ones with a new first axis of rounds. Unlike a step
    /// of a [`dynamic_rnn`](Self::dynamic_rnn), a round sees whole values and may do anything with them.
    /// Nothing but `condition` ends the loop.
    ///
    /// ```
    /// # use rillgraph::{Executor, Program, Tensor};
    /// let mut program = Program::new();
    /// program.guard(|g| {
    ///     let (last, seen) = g.while_loop(g.input("x", []), |x| x.less(20.0), |x| (x * 3.0, x));
    ///     last.named("last");
    ///     seen.named("seen");
    /// })?;
    /// let [last, seen] = Executor::new().run(&program, [("x", &Tensor::scalar(1f32))], ["last", "seen"])?;
    /// assert_eq!((last.item::<f32>()?, seen.as_slice::<f32>()?), (27.0, &[1.0, 3.0, 9.0][..]));
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn while_loop<'g, C: Bundle<'g>, S: Bundle<'g>>(
        &'g self,
        initial: C,
        condition: impl Fn(C) -> Var<'g>,
        body: impl FnOnce(C) -> (C, S),
    ) -> (C, S) {
        const NAME: &str = "while_loop";

        if self.builder.borrow().is_in_step() {
            self.fail(error!(Build, "{NAME}: cannot be inside a `dynamic_rnn`, whose sequences run together"));
        }
        let counters = self.builder.borrow().interface.counters.clone();
        let origin = self.origin();
        let first = condition(initial.clone());
        let first = self.at(&origin, || scalar_condition(NAME, first));
        let count = self.fresh_size("rounds", None);
        let frame = self.open(FrameKind::While(None));
        let carry = |&outer: &Var<'g>| frame.param(Role::Carry, Some(outer), outer.ty());
        let params: Vars<'g> = self.at(&origin, || [first].iter().chain(initial.vars()).map(carry).collect_dyn());
        let (next, collected) = body(rebundle(&initial, &mut params[1..].iter().copied()));
        let next = self.at(&origin, || self.matching(NAME, "a carried value must keep its type", &initial, next));
        // The condition is built twice, and its layers must get the same names both times.
        let counters = self.builder.borrow_mut().interface.swap_layer_counts(counters);
        let again = condition(next.clone());
        self.builder.borrow_mut().interface.swap_layer_counts(counters);

        self.at(&origin, || {
            let carries = [scalar_condition(NAME, again)].into_iter().chain(next.vars().iter().copied());
            let mut results: Vec<_> = carries.enumerate().map(|(index, var)| (var, Yield::Carry(index))).collect_dyn();
            results.extend(collected.vars().iter().map(|&var| (var, Yield::Stack)).as_dyn());
            let results = &mut frame.finish(Control::While, count, results).into_iter().skip(1);
            (rebundle(&initial, results), rebundle(&collected, results))
        })
    }

    /// Gives what `yes` builds if the one `bool` of `condition` is true, and else what `no` builds.
    ///
    /// Only one runs. Both give the same types, which are taken from `yes`.
    ///
    /// In a step of a [`dynamic_rnn`](Self::dynamic_rnn),
    /// `condition` may be `bool[active]`. Both branches run there, and each sequence selects its own. So
    /// neither may fail or have an infinite gradient for any sequence: `select` a safe operand first.
    #[track_caller]
    pub fn cond<'g, B: Bundle<'g>>(&'g self, condition: Var<'g>, yes: impl FnOnce() -> B, no: impl FnOnce() -> B) -> B {
        const NAME: &str = "cond";
        const RULE: &str = "the branches must give the same types";

        let origin = self.origin();
        if self.builder.borrow().is_in_step() {
            let (yes, no) = (yes(), no());
            return self.at(&origin.part_of(NAME), || {
                let no = self.matching(NAME, RULE, &yes, no);
                let choose = |(&yes, &no): (&Var<'g>, _)| {
                    let ty = yes.ty();
                    let levels = ty.shape().first().map(Dim::levels).unwrap_or_default().into_iter();
                    let by_row =
                        levels.fold(condition, |rows, level| match rows.ty().shape().first() == level.parent() {
                            true => rows.apply(SegmentExpand { level: level.clone() }),
                            false => rows,
                        });
                    by_row.aligned_first(ty.rank()).select(yes, no)
                };
                rebundle(&yes, &mut yes.vars().iter().zip(no.vars()).map(choose))
            });
        }
        let [holds, fails] =
            self.at(&origin, || [scalar_condition(NAME, condition), !scalar_condition(NAME, condition)]);
        let first = self.when(holds, None, yes);
        self.when(fails, Some(&first), || {
            let second = no();
            self.at(&origin, || self.matching(NAME, RULE, &first, second))
        })
    }

    /// What `build` gives if `condition` holds, and else `otherwise` or zeros.
    #[track_caller]
    pub(crate) fn when<'g, B: Bundle<'g>>(
        &'g self,
        condition: Var<'g>,
        otherwise: Option<&B>,
        build: impl FnOnce() -> B,
    ) -> B {
        let count = self.fresh_size("rounds", None);
        let frame = self.open(FrameKind::Branch);
        frame.param(Role::Invariant, Some(condition), condition.ty());
        let built = build();
        self.here(|| {
            let result = |(index, &value): (usize, &Var<'g>)| {
                let outer = otherwise.and_then(|otherwise| otherwise.vars().get(index).copied());
                (value, Yield::Carry(frame.position(frame.param(Role::Carry, outer, value.ty()))))
            };
            let results = built.vars().iter().enumerate().map(result).collect_dyn();
            rebundle(&built, &mut frame.finish(Control::When, count, results).into_iter())
        })
    }

    /// Conforms `values` to the types of `expected`. If that is impossible, `rule` is the error message.
    fn matching<'g, B: Bundle<'g>>(&'g self, op: &'static str, rule: &str, expected: &B, values: B) -> B {
        let [wanted, given] = [expected, &values].map(|bundle| bundle.vars().len());
        if wanted != given {
            self.fail(error!(Type, "{op}: expected {wanted} values, not {given}"));
        }
        let conform = |(&like, &value): (&Var<'g>, &Var<'g>)| {
            like.compose(op, &[value], |ty| {
                ensure!(value.dtype() == ty.dtype() && value.ty().may_have_shape(ty.shape()), Type, "{rule}");
                Ok(value.conform(ty.shape(), op))
            })
        };
        rebundle(expected, &mut expected.vars().iter().zip(values.vars()).map(conform))
    }
}

impl<'g> Body<'g> {
    /// Ends the body of a `while` or a branch, and gives its results. A carry with no initial value starts from zeros.
    pub(super) fn finish(self, control: Control, count: Dim, mut results: Vec<(Var<'g>, Yield)>) -> Vars<'g> {
        let g = self.guard;
        let frame = self.frame;
        let (kind, locals) = {
            let builder = g.builder.borrow();
            (builder.frame(frame).kind.clone(), builder.frame(frame).locals.clone())
        };
        if let FrameKind::While(Some(value)) = kind {
            let round = g.wrap(Some(Slot { frame, value }));
            results.push((round + 1.0, Yield::Carry(self.position(round))));
        }
        let span = Rounds { control, count, locals };
        let checked = results.iter().try_for_each(|&(var, how)| span.result_type(&var.ty(), how).map(drop));
        checked.unwrap_or_else(|error| {
            _ = g.reject(if control == Control::When { "cond" } else { "while_loop" }, error, &[])
        });
        let Some((op, mut operands)) = self.close(span, &results) else {
            return Vars::from_elem(g.wrap(None), results.len());
        };
        let types: Vec<Type> =
            op.body().into_iter().flat_map(|body| body.types_of(&body.params)).cloned().collect_dyn();
        for (operand, ty) in operands.iter_mut().zip(types).filter(|(operand, _)| operand.id == Ref::Poison) {
            *operand = g.source(Fill { value: Scalar::of(ty.dtype(), 0.0), ty });
        }
        g.emit(op, &operands)
    }
}
