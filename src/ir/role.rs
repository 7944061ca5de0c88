//! What state and labels are for.
//!
//! Whoever declares state gives it a role, and `append_backward` marks the labels that are gradients. Passes, exporters
//! and trainers ask for those, and never look at a name, since an imported name may contain anything.
//!
//! Two sources cannot state a role: the public [`Guard::state`](super::Guard::state) and
//! [`Var::named`](super::Var::named), and files that were saved without roles. For them, the functions here derive it
//! from the naming convention, once, when the name is declared.

use super::RUN_COUNTER;

/// What follows the name of a value in that of its gradient.
pub(crate) const GRADIENT_SUFFIX: &str = "@GRAD";

/// What a piece of state that is no parameter belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StateRole {
    /// Part of the model, such as the running mean of a batch norm or an imported buffer.
    Model,
    /// Needed only to go on training, such as Adam's moments.
    Optimizer,
    /// The number of runs so far, from which random draws derive their keys.
    RunCounter,
}

impl StateRole {
    /// The role by convention: an optimizer names its state after a parameter, as in `W@velocity`.
    pub(crate) fn implied_by(name: &str) -> Self {
        match name {
            RUN_COUNTER => StateRole::RunCounter,
            _ if name.contains('@') => StateRole::Optimizer,
            _ => StateRole::Model,
        }
    }
}

/// The value that a label is the gradient of by convention: `W` for `W@GRAD` and for `W@GRAD2`.
pub(crate) fn implied_gradient(label: &str) -> Option<&str> {
    label.rsplit_once(GRADIENT_SUFFIX).map(|(target, _)| target)
}
