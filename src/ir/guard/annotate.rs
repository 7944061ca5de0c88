//! Extending a program: custom ops, custom gradients and recompute scopes.

use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::FxHashSet;

use super::builder::{Builder, FrameId, FrameKind, Slot, Source};
use super::bundle::{Bundle, rebundle};
use super::{Guard, Vars};
use crate::erased::IteratorExt;
use crate::error::{ensure, error};
use crate::ir::ops::{Custom, CustomGradient, Recompute, Role};
use crate::ir::{CustomOp, Kind, Op, StateRole, Type, Value, Var};

impl Guard {
    /// Adds a node of an op of your own, which must have `N` results: `let [y] = g.custom(MyOp, [x]);`
    ///
    /// [`extend`](crate::extend) has a whole example.
    #[track_caller]
    pub fn custom<'g, const N: usize>(&'g self, op: impl CustomOp, inputs: impl AsRef<[Var<'g>]>) -> [Var<'g>; N] {
        let inputs = inputs.as_ref();
        let results = self.emit(Custom { op: Arc::new(op), operands: inputs.len(), results: N }, inputs);
        std::array::from_fn(|index| results[index])
    }

    /// Gives `outputs` as they are, with a gradient of your own.
    ///
    /// `rule` runs once, now. It gets the gradient of each of `outputs`, and builds that of each of `inputs`, from any
    /// values that it likes. That is all the gradient that flows: none goes back through the ops that computed
    /// `outputs`, so list every value that should get some. The rule is part of the program, and is saved with it.
    ///
    /// ```
    /// # use rillgraph::{Backward, Executor, Program, Tensor, append_backward};
    /// let mut program = Program::new();
    /// program.guard(|g| {
    ///     let x = g.input("x", []);
    ///     // This is `x`, but the gradient that passes through it is clipped.
    ///     let clipped = g.custom_gradient(x, x, |dy| dy.clamp(-0.5, 0.5));
    ///     (clipped * 100.0).named("y");
    /// })?;
    /// append_backward(&mut program, Backward::new("y").also("x"))?;
    /// let [dx] = Executor::new().run(&program, [("x", &Tensor::scalar(0f32))], ["x@GRAD"])?;
    /// assert_eq!(dx.item::<f32>()?, 0.5);
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn custom_gradient<'g, I: Bundle<'g>, O: Bundle<'g>>(
        &'g self,
        inputs: I,
        outputs: O,
        rule: impl FnOnce(O) -> I,
    ) -> O {
        let rule = Box::new(|grads: &[Var<'g>]| rule(rebundle(&outputs, &mut grads.iter().copied())).vars().into());
        rebundle(&outputs, &mut self.emit_custom_gradient(inputs.vars(), outputs.vars(), rule).into_iter())
    }

    /// The body of [`custom_gradient`](Self::custom_gradient), for lists of values.
    #[track_caller]
    pub(super) fn emit_custom_gradient<'g>(
        &'g self,
        inputs: &[Var<'g>],
        outputs: &[Var<'g>],
        rule: GradientRule<'_, 'g>,
    ) -> Vars<'g> {
        const NAME: &str = "custom_gradient";

        let origin = self.origin();
        let body = self.open(FrameKind::Gradient);
        // As for a carry, the parameter is not the operand itself, and so is never merged with a capture of that.
        let gradient_of = |&output: &Var<'g>| body.param(Role::Carry, Some(output), output.ty());
        let output_grads: Vars<'g> = self.at(&origin, || outputs.iter().map(gradient_of).collect_dyn());
        let input_grads = rule(&output_grads);

        self.at(&origin, || {
            if input_grads.len() != inputs.len() {
                let error = error!(Type, "there are {} inputs, but {} gradients", inputs.len(), input_grads.len());
                self.reject(NAME, error, &[]);
            }
            let target = |&input: &Var<'g>| body.position(body.param(Role::Invariant, Some(input), input.ty()));
            let targets = inputs.iter().map(target).collect_dyn();
            let checked = input_grads.iter().zip(inputs).map(|(grad, &input)| grad.as_gradient_of(input, NAME));
            match body.close_block(&checked.collect_dyn::<Vars<'g>>()) {
                Some((body, _, operands)) => {
                    self.emit(CustomGradient { results: outputs.len(), body, targets }, &operands)
                }
                None => Vars::from_elem(self.wrap(None), outputs.len()),
            }
        })
    }

    /// Returns what `build` returns, and has the backward pass compute its activations again rather than keep them.
    ///
    /// Only the values that `build` takes from outside stay in memory until then. All results and gradients have the
    /// same bits as without the scope, dropout included, and a run without gradients is not affected at all. Scopes
    /// nest. A gradient of those gradients adds its terms in another order, so its last bits may differ. The results of
    /// a `while_loop`, a `cond` and the ops that compute new lengths are kept.
    ///
    /// ```
    /// # use rillgraph::nn::TransformerLayer;
    /// # rillgraph::Program::new().guard(|g| {
    /// let mut x = g.input("x", "f32[seqs/words, 64]");
    /// for _ in 0..12 {
    ///     x = g.recompute(|| TransformerLayer::new(4, 256).apply(x));
    /// }
    /// # })?; Ok::<(), rillgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn recompute<'g, B: Bundle<'g>>(&'g self, build: impl FnOnce() -> B) -> B {
        let starts = self.builder.borrow().node_counts();
        let mut built = build();
        for (frame, start) in starts {
            self.mark_recomputed(frame, start, built.vars_mut());
        }
        built
    }

    /// Annotates those of `results` that the nodes of `frame` from `start` on have computed.
    #[track_caller]
    fn mark_recomputed<'g>(&'g self, frame: FrameId, start: usize, results: &mut [Var<'g>]) {
        let builder = self.builder.borrow();
        let own_value = |var: Var<'g>| {
            let slot = self.slot(&builder, var).ok().filter(|slot| slot.frame == frame)?;
            matches!(builder.frame(frame).sources[slot.value]?, Source::Node(node) if node >= start)
                .then_some(slot.value)
        };
        let values: Vec<Option<Value>> = results.iter().map(|&var| own_value(var)).collect_dyn();
        let marked: IndexSet<Value> = values.iter().flatten().copied().collect_dyn();
        let saved = builder.saved_values(frame, start, &marked);
        drop(builder);
        if saved.is_empty() {
            return;
        }
        let operands = marked.iter().chain(&saved).map(|&value| self.wrap(Some(Slot { frame, value })));
        let annotated = self.emit(Recompute { results: marked.len() }, &operands.collect_dyn::<Vars<'g>>());
        for (result, value) in results.iter_mut().zip(values) {
            *result = value.and_then(|value| marked.get_index_of(&value)).map_or(*result, |index| annotated[index]);
        }
    }
}

/// Builds the gradients of some inputs from those of some outputs.
pub(super) type GradientRule<'a, 'g> = Box<dyn FnOnce(&[Var<'g>]) -> Vars<'g> + 'a>;

impl<'g> Var<'g> {
    /// Checks that this value, which the user has built for `op`, can be the gradient of `input`.
    #[track_caller]
    pub(crate) fn as_gradient_of(self, input: Self, op: &'static str) -> Self {
        input.compose(op, &[self], |ty: &Type| {
            let fits = self.dtype() == ty.dtype() && self.ty().may_have_shape(ty.shape());
            ensure!(fits, Type, "a gradient must have the type of its input");
            Ok(self.conform(ty.shape(), op))
        })
    }
}

impl Builder {
    /// How many nodes each frame has that new nodes can go in.
    fn node_counts(&self) -> Vec<(FrameId, usize)> {
        let frames = self.open.iter().filter(|&&frame| frame >= self.floor);
        frames.map(|&frame| (frame, self.frame(frame).block.nodes.len())).collect_dyn()
    }

    /// The data that `results` are computed from by the nodes of `frame` from `start` on.
    ///
    /// What follows from weights and constants alone is left out. It is small, and passes must still see it in order to
    /// fold and prepack it.
    fn saved_values(&self, frame: FrameId, start: usize, results: &IndexSet<Value>) -> Vec<Value> {
        let mut needed = results.clone();
        let mut computed = FxHashSet::default();
        for node in self.frame(frame).block.nodes[start..].iter().rev() {
            if node.results.iter().any(|result| needed.contains(result)) {
                needed.extend(&node.operands);
                computed.extend(node.results.iter().copied());
            }
        }
        let outside = needed.into_iter().filter(|value| !computed.contains(value));
        outside.filter(|&value| self.is_data(Slot { frame, value })).collect_dyn()
    }

    /// Whether a value depends on an input, on random draws or on the step of a loop.
    fn is_data(&self, slot: Slot) -> bool {
        let mut pending = vec![slot];
        let mut seen = FxHashSet::default();
        while let Some(slot) = pending.pop() {
            let frame = self.frame(slot.frame);
            let is_data = match frame.sources[slot.value].filter(|_| seen.insert(slot)) {
                None => false,
                Some(Source::Node(index)) => {
                    let node = &frame.block.nodes[index];
                    pending.extend(node.operands.iter().map(|&value| Slot { value, ..slot }));
                    // Stopping at the scope before keeps a chain of scopes from taking quadratic time.
                    matches!(node.op, Op::Recompute(_))
                }
                Some(Source::Param(index)) if slot.frame == FrameId::ROOT => {
                    matches!(
                        self.interface.declarations[index].kind,
                        Kind::Input | Kind::State(_, StateRole::RunCounter)
                    )
                }
                Some(Source::Param(index)) => {
                    pending.extend(frame.imports[index].outer);
                    frame.imports[index].role != Role::Invariant
                }
            };
            if is_data {
                return true;
            }
        }
        false
    }
}
