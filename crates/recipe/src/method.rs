//! Optimizers by name.

use anyhow::{Result, bail};
use rillgraph::optim::{Adagrad, Adam, AdamW, Optimizer, RmsProp, Schedule, Sgd};

/// The names that [`optimizer`] knows. `momentum` is SGD with a momentum of 0.9.
pub const OPTIMIZERS: [&str; 6] = ["sgd", "momentum", "adam", "adamw", "rmsprop", "adagrad"];

/// The optimizer of this name. The weight decay is decoupled for `adamw`, and else an L2 penalty.
pub fn optimizer(name: &str, rate: impl Into<Schedule>, decay: Option<f64>) -> Result<Box<dyn Optimizer>> {
    let chosen: Box<dyn Optimizer> = match name {
        "sgd" => Box::new(Sgd::new(rate)),
        "momentum" => Box::new(Sgd::new(rate).momentum(0.9)),
        "adam" => Box::new(Adam::new(rate)),
        "adamw" => return Ok(Box::new(decay.into_iter().fold(AdamW::new(rate), AdamW::weight_decay))),
        "rmsprop" => Box::new(RmsProp::new(rate)),
        "adagrad" => Box::new(Adagrad::new(rate)),
        _ => bail!("the optimizer must be one of {}, not `{name}`", OPTIMIZERS.join(", ")),
    };
    Ok(if let Some(decay) = decay { Box::new(chosen.l2_penalty(decay)) } else { chosen })
}
