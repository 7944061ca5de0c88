//! Optimizers, which add the ops that update parameters from their gradients.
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

mod adam;
mod clip;
mod sgd;

use std::collections::BTreeSet;

pub use self::adam::Adam;
pub use self::clip::ClipByGlobalNorm;
pub use self::sgd::Sgd;
use crate::error::{Result, ensure, error};
use crate::ir::{Guard, Program, Var};
use crate::passes::{Backward, Gradients, append_backward};

/// A parameter to update.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Trainable<'a, 'g> {
    /// Its full name, after which an optimizer names its own state.
    pub name: &'a str,
    /// Its value as the run begins, which is the target for [`Guard::assign`].
    pub value: Var<'g>,
    /// The gradient to follow.
    pub gradient: Var<'g>,
}

/// A rule for updating parameters. To write one, implement [`update`](Self::update).
pub trait Optimizer {
    /// Adds the ops of one step, and assigns the parameters their new values.
    fn update<'g>(&self, g: &'g Guard, parameters: &[Trainable<'_, 'g>]);

    /// Calls [`append_backward`], and makes each run of the program update the parameters that the
    /// loss depends on. On an error the program is left as it was.
    #[track_caller]
    fn minimize<'a>(&self, program: &mut Program, loss: impl Into<Backward<'a>>) -> Result<Gradients>
    where
        Self: Sized,
    {
        let (mut trained, origin) = (program.clone(), std::panic::Location::caller());
        let gradients = append_backward(&mut trained, loss)?;
        let unreached: BTreeSet<&str> = gradients.unreached().iter().map(String::as_str).collect();
        let names: Vec<_> =
            program.parameters().map(|(name, _)| name).filter(|name| !unreached.contains(name)).collect();
        if names.is_empty() {
            return Err(error!(Gradient, "minimize: the loss depends on no parameter").at(origin));
        }
        trained.guard(|g| {
            let trainable = |name| Some(Trainable { name, value: g.var(name), gradient: g.var(gradients.of(name)?) });
            g.at(origin, || self.update(g, &names.into_iter().filter_map(trainable).collect::<Vec<_>>()));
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
}

/// Fails the guard unless an option is in `range`.
fn require_option(g: &Guard, name: &str, value: f64, range: std::ops::Range<f64>) {
    let check = || {
        ensure!(range.contains(&value), Config, "{name} must be in {range:?}, not {value}");
        Ok(())
    };
    check().unwrap_or_else(|error| _ = g.fail(error));
}
