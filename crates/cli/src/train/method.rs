//! How the weights follow their gradients: the optimizer, its schedule, accumulation and sparse updates.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use rillgraph::optim::{Optimizer, Schedule};
use rillgraph::{Handle, Program, Scope, Tensor};

use super::arguments::{Arguments, Decay};

/// The name of what accumulated gradients are weighted by.
const COUNT: &str = "train.count";

/// The optimizer of the options. `count` is the number of items that the loss is a mean over, and `epoch_steps` counts the
/// batches that a rank has in an epoch, which is done only if the schedule needs it.
pub(super) fn optimizer(
    arguments: &Arguments,
    program: &mut Program,
    count: Handle,
    epoch_steps: impl FnOnce() -> Result<u64>,
) -> Result<Box<dyn Optimizer>> {
    let rate = schedule(arguments, epoch_steps)?;
    let mut chosen = rillgraph_recipe::optimizer(&arguments.optimizer, rate, arguments.weight_decay)?;
    if let Some(limit) = arguments.clip {
        chosen = Box::new(chosen.clip_by_global_norm(limit));
    }
    if arguments.accumulate > 1 {
        // A model that is a checkpoint has the name already.
        let mut name = COUNT.to_owned();
        while program.type_of(&name).is_ok() {
            name.push('_');
        }
        program.guard(|g| _ = g.var(count).named(&name))?;
        chosen = Box::new(chosen.accumulate(arguments.accumulate, &name));
    }
    Ok(chosen)
}

fn schedule(arguments: &Arguments, epoch_steps: impl FnOnce() -> Result<u64>) -> Result<Schedule> {
    let Arguments { lr, warmup, schedule, epochs, accumulate, .. } = *arguments;
    let is_share = warmup < 1.0;
    ensure!(
        warmup >= 0.0 && (is_share || warmup.fract() == 0.0),
        "--warmup is a number of updates, or a share of them below 1"
    );
    let needs_total = schedule != Decay::Constant || (warmup > 0.0 && is_share);
    let updates = if needs_total { epoch_steps()?.div_ceil(accumulate).saturating_mul(epochs) } else { 0 };
    let warmup = if is_share { (warmup * updates as f64).ceil() } else { warmup } as u64;
    let rest = updates.saturating_sub(warmup).max(1);
    let after_warmup = match schedule {
        Decay::Constant => lr.into(),
        Decay::Linear => Schedule::linear(lr, 0.0, rest),
        Decay::Cosine => Schedule::cosine(lr, 0.0, rest),
    };
    Ok(if warmup > 0 { after_warmup.warmup(warmup) } else { after_warmup })
}

/// Has the next run update the weights with the gradients that it has accumulated so far, however few its runs were.
pub(super) fn end_accumulation(arguments: &Arguments, program: &Program, state: &mut Scope) -> Result<()> {
    for counter in program.state_matching("*@accumulate.runs")? {
        state.set(counter, Tensor::scalar(i64::try_from(arguments.accumulate - 1)?));
    }
    Ok(())
}

/// The trainable tables that the program only looks up rows of.
pub(super) fn sparse_tables(program: &Program) -> Result<Vec<String>> {
    let mut looked_up = BTreeSet::new();
    let mut read_otherwise = BTreeSet::new();
    for node in program.nodes() {
        for (index, name) in node.operands().iter().enumerate().filter_map(|(index, it)| Some((index, it.name()?))) {
            if index == 0 && node.op() == "gather" { &mut looked_up } else { &mut read_otherwise }.insert(name);
        }
    }
    let tables = program.trainable().filter(|name| looked_up.contains(name) && !read_otherwise.contains(name));
    let tables = Vec::from_iter(tables.map(str::to_owned));
    ensure!(!tables.is_empty(), "--sparse-embeddings: no table is trained and only looked up, as a tied one is not");
    Ok(tables)
}
