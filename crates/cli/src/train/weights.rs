//! Which weights are trained, and the summary of that choice.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use rillgraph::optim::Optimizer;
use rillgraph::{Backward, Dim, Program, Type, append_backward};

/// How many names a line of the summary shows.
const NAMES_SHOWN: usize = 3;

/// The options that choose them.
#[derive(clap::Args)]
pub(super) struct Selection {
    /// Leave alone the parameters of this name or scope, in which * is any text
    #[arg(long, value_name = "PATTERN")]
    freeze: Vec<String>,
    /// Train the parameters of this name or scope, even if --freeze or the model would leave them alone
    #[arg(long, value_name = "PATTERN")]
    unfreeze: Vec<String>,
}

impl Selection {
    pub(super) fn apply(&self, program: &mut Program) -> Result<()> {
        for (flag, patterns, is_trainable) in [("--freeze", &self.freeze, false), ("--unfreeze", &self.unfreeze, true)]
        {
            for pattern in patterns {
                program.set_trainable(pattern, is_trainable).context(flag)?;
            }
        }
        Ok(())
    }
}

/// Adds the optimizer to `training`, which is `model` after a [`Selection`]. Returns the summary of what it trains.
pub(super) fn minimize(
    optimizer: impl Optimizer,
    model: &Program,
    training: &mut Program,
    loss: Backward<'_>,
) -> Result<String> {
    let error = match optimizer.minimize(training, loss.clone()) {
        Ok(gradients) => return Ok(summary(model, training, gradients.unreached())),
        Err(error) => error,
    };
    // If there is nothing to train, the summary says why.
    let unreached = append_backward(&mut training.clone(), loss).map(|gradients| gradients.unreached().to_vec());
    let unreached = unreached.unwrap_or_default();
    if training.trainable().all(|name| unreached.iter().any(|other| other == name)) {
        bail!("the loss depends on no parameter that is trained\n{}", summary(model, training, &unreached));
    }
    Err(error.into())
}

/// Tensors that are treated alike, and for one reason.
#[derive(Default)]
struct Group<'a> {
    names: Vec<&'a str>,
    values: usize,
}

impl<'a> Group<'a> {
    fn add(&mut self, name: &'a str, ty: &Type) {
        self.names.push(name);
        self.values += ty.shape().iter().filter_map(Dim::fixed).product::<usize>();
    }

    fn size(&self) -> String {
        let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        format!("{} in {}", counted(self.values, "value"), counted(self.names.len(), "tensor"))
    }

    fn examples(&self) -> String {
        let shown = Vec::from_iter(self.names.iter().take(NAMES_SHOWN).map(|name| format!("`{name}`"))).join(", ");
        match self.names.len().saturating_sub(NAMES_SHOWN) {
            0 => shown,
            others => format!("{shown} and {others} more"),
        }
    }
}

/// Says how many values are trained, and then has a line for each reason why others are not.
///
/// `training` is `model` after a [`Selection`], and `unreached` are the parameters that its loss does not depend on.
fn summary(model: &Program, training: &Program, unreached: &[String]) -> String {
    let reasons = BTreeMap::from_iter(model.untrained().into_iter().map(|(name, _, reason)| (name, reason)));
    let parameters = BTreeSet::from_iter(model.parameters().map(|(name, _)| name));
    let trainable = BTreeSet::from_iter(training.trainable());
    let unreached = BTreeSet::from_iter(unreached.iter().map(String::as_str));

    let mut trained = Group::default();
    let mut unfrozen = BTreeMap::<&str, Group<'_>>::new();
    let mut left_alone = BTreeMap::<&str, Group<'_>>::new();
    for (name, ty) in model.parameters() {
        let reason = reasons.get(name).copied();
        if !trainable.contains(name) {
            left_alone.entry(reason.unwrap_or("chosen with --freeze")).or_default().add(name, ty);
        } else if unreached.contains(name) {
            left_alone.entry("the loss has no gradient for them").or_default().add(name, ty);
        } else {
            trained.add(name, ty);
            reason.into_iter().for_each(|reason| unfrozen.entry(reason).or_default().add(name, ty));
        }
    }
    for (name, ty, reason) in model.untrained().into_iter().filter(|(name, ..)| !parameters.contains(name)) {
        left_alone.entry(reason).or_default().add(name, ty);
    }

    let mut lines = vec![format!("training {}", trained.size())];
    for (reason, group) in &unfrozen {
        lines.push(format!("  with --unfreeze, including {}: {reason} ({})", group.size(), group.examples()));
    }
    for (reason, group) in &left_alone {
        lines.push(format!("  leaving alone {}: {reason} ({})", group.size(), group.examples()));
    }
    if parameters.iter().any(|name| reasons.contains_key(name) && !trainable.contains(name)) {
        lines.push("  to train a parameter that is left alone, use --unfreeze NAME".to_owned());
    }
    lines.join("\n")
}
