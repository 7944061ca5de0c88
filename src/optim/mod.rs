//! Optimizers, which add the ops that update parameters from their gradients.
//!
//! All give PyTorch's results. Their state is named after its parameter, as in `W@adam.m`, and is f32 for
//! half-precision parameters, in which small terms would vanish. The learning rate of a run can be fetched
//! as `sgd_0.rate`, `adam_0.rate` and so on. What an optimizer counts for all its parameters is named after
//! the first, so programs that train other parameters keep their own counts.
//!
//! ```
//! # use rillgraph::optim::{Optimizer, Sgd};
//! # use rillgraph::{Executor, Init, NO_FEEDS, Program};
//! let mut program = Program::new();
//! program.guard(|g| _ = g.parameter("w", [], Init::Constant(3.0)).pow(2.0).named("loss"))?;
//! Sgd::new(0.25).minimize(&mut program, "loss")?;
//! let [loss, w] = Executor::new().run(&program, NO_FEEDS, ["loss", "w"])?;
//! assert_eq!((loss.item::<f32>()?, w.item::<f32>()?), (9.0, 1.5));
//! # Ok::<(), rillgraph::Error>(())
//! ```

mod accumulate;
mod adam;
mod adaptive;
mod schedule;
mod sgd;
mod trainable;
mod wrappers;

use std::collections::BTreeSet;
use std::ops::Range;

pub use self::accumulate::Accumulate;
pub use self::adam::{Adam, AdamW};
pub use self::adaptive::{Adagrad, RmsProp};
pub use self::schedule::Schedule;
pub use self::sgd::Sgd;
pub use self::trainable::Trainable;
pub use self::wrappers::{ClipByGlobalNorm, Group, L2Penalty, ReportGlobalNorm};
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::ir::{Guard, Program};
use crate::origin::Origin;
use crate::passes::{Backward, Gradients, append_backward};

/// The valid range of an option that may be any finite number from zero up.
const NOT_NEGATIVE: Range<f64> = 0.0..f64::INFINITY;

/// A rule for updating parameters. To write one, implement [`update`](Self::update).
pub trait Optimizer {
    /// Adds the ops of one step, and assigns the parameters their new values.
    fn update<'g>(&self, g: &'g Guard, parameters: &[Trainable<'_, 'g>]);

    /// Calls [`append_backward`], and makes each run of the program update the
    /// [trainable](Program::trainable) parameters that the loss depends on. On an error the program is left as it was.
    #[track_caller]
    fn minimize<'a>(&self, program: &mut Program, loss: impl Into<Backward<'a>>) -> Result<Gradients>
    where
        Self: Sized,
    {
        let origin = Origin::caller();
        let backward = loss.into();
        let mut trained = program.clone();
        let gradients = append_backward(&mut trained, backward.clone())?;
        let unreached: BTreeSet<&str> = gradients.unreached().iter().map(String::as_str).collect_dyn();
        let reached = program.trainable().filter(|name| !unreached.contains(name));
        let names: Vec<_> = reached.filter_map(|name| Some((name, gradients.of(name)?))).collect_dyn();
        if names.is_empty() {
            return Err(error!(Gradient, "minimize: the loss depends on no parameter that is trained").at(&origin));
        }
        trained.guard(|g| {
            let trainable = |(name, gradient)| {
                let whole = Trainable::new(name, g.var(name), g.var(gradient));
                if backward.sparse.iter().any(|pattern| g.with_interface(|interface| interface.matches(pattern, name)))
                {
                    whole.sparse()
                } else {
                    whole
                }
            };
            g.at(&origin.part_of(Origin::OPTIMIZER), || {
                self.update(g, &names.into_iter().map(trainable).collect_dyn::<Vec<_>>())
            });
        })?;
        *program = trained;
        Ok(gradients)
    }

    /// First scales all gradients down together, if their joint Euclidean norm exceeds `limit`.
    fn clip_by_global_norm(self, limit: f64) -> ClipByGlobalNorm<Self>
    where
        Self: Sized,
    {
        ClipByGlobalNorm { inner: self, limit }
    }

    /// Gives the joint Euclidean norm of all gradients a name, by which runs can fetch it. It is a scalar of f32, or of
    /// f64 if a parameter is. The name must be free.
    ///
    /// Wrap this around any [`group`](Self::group), or it sees only the gradients of its own part.
    /// Wrap it around any clipping to see the norm before it, which is what PyTorch's `clip_grad_norm_` returns.
    ///
    /// ```
    /// # use rillgraph::optim::{Optimizer, Sgd};
    /// # use rillgraph::{Executor, Init, NO_FEEDS, Program};
    /// let mut program = Program::new();
    /// program.guard(|g| _ = g.parameter("w", [], Init::Constant(3.0)).pow(2.0).named("loss"))?;
    /// Sgd::new(0.1).clip_by_global_norm(1.0).report_global_norm("norm").minimize(&mut program, "loss")?;
    /// assert_eq!(Executor::new().run(&program, NO_FEEDS, ["norm"])?[0].item::<f32>()?, 6.0);
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    #[doc(alias("grad_norm", "gradient_norm"))]
    fn report_global_norm(self, name: &str) -> ReportGlobalNorm<Self>
    where
        Self: Sized,
    {
        ReportGlobalNorm { inner: self, name: name.to_owned() }
    }

    /// First adds `decay` times each parameter to its gradient, as PyTorch's `weight_decay` does. For the
    /// decoupled kind, see [`AdamW`].
    fn l2_penalty(self, decay: f64) -> L2Penalty<Self>
    where
        Self: Sized,
    {
        L2Penalty { inner: self, decay }
    }

    /// Hands the parameters that match `pattern` to another optimizer, and keeps the rest. Of several
    /// groups, the last that matches counts. Patterns are as for [`Backward::freeze`].
    ///
    /// ```
    /// # use rillgraph::optim::{Adam, AdamW, Optimizer};
    /// let optimizer = AdamW::new(1e-3).group("*.b", Adam::new(1e-3)).group("encoder", AdamW::new(1e-5));
    /// ```
    fn group<O: Optimizer>(self, pattern: &str, optimizer: O) -> Group<Self, O>
    where
        Self: Sized,
    {
        Group { rest: self, pattern: pattern.to_owned(), own: optimizer }
    }

    /// Takes a step only in every `runs`-th run, as if the batches of those runs were one.
    ///
    /// `count` names the scalar that the loss is a mean over, such as the number of words. Each run's
    /// gradients weigh that much. Wrap this around any clipping, so that the total is what is clipped.
    fn accumulate(self, runs: u64, count: &str) -> Accumulate<Self>
    where
        Self: Sized,
    {
        Accumulate { inner: self, runs, count: count.to_owned() }
    }
}

/// Lets a program choose its optimizer at run time.
impl<O: Optimizer + ?Sized> Optimizer for Box<O> {
    fn update<'g>(&self, g: &'g Guard, parameters: &[Trainable<'_, 'g>]) {
        (**self).update(g, parameters);
    }
}

/// Fails the guard unless an option is in `range`.
fn require_option(g: &Guard, name: &str, value: f64, range: Range<f64>) {
    if !range.contains(&value) {
        g.fail(error!(Config, "{name} must be in {range:?}, not {value}"));
    }
}
