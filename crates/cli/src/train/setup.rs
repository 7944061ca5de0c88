//! The program and the feeder that the options ask for.

use anyhow::{Result, ensure};
use rillgraph::Program;
use rillgraph::data::Feeder;
use rillgraph::formats::Model;
use rillgraph::optim::Optimizer;
use rillgraph_recipe::{Loss, Objective};

use super::arguments::Arguments;
use crate::run::levels;

const DEFAULT_TARGET: &str = "label";

pub(super) struct Setup {
    /// The model with its loss and its optimizer.
    pub(super) training: Program,
    pub(super) objective: Objective,
    pub(super) feeder: Feeder,
    /// The inputs that say which class or value a record has.
    pub(super) labels: Vec<String>,
    /// The text that says which values are trained.
    pub(super) summary: String,
    pub(super) warnings: Vec<String>,
}

impl Setup {
    /// If the precision quantises frozen weights, `whole` becomes the model with those.
    pub(super) fn new(arguments: &Arguments, whole: &mut Model) -> Result<Self> {
        let Arguments { loss, prediction, class_axis, target, .. } = arguments;
        let target = target.as_deref().unwrap_or(DEFAULT_TARGET);
        let model = &whole.program.clone();
        let mut training = model.clone();
        arguments.weights.apply(&mut training)?;
        let narrowed = arguments.precision.narrowing()?.for_training().apply(&mut training, &mut whole.scope)?;
        if arguments.precision.is_quantized() && narrowed.narrowed().next().is_some() {
            whole.program = training.clone();
        }
        let loss = Loss { name: loss, output: prediction.as_deref(), class_axis: *class_axis, target };
        let objective = loss.attach(&mut training)?;
        let feeder = feeder(arguments, &objective)?;
        let warnings = super::warnings::of_model(arguments, model, &training, &objective)?;
        let mut summary = super::weights::minimize(optimizer(arguments)?, model, &mut training, objective.loss())?;
        if arguments.precision.is_narrow() {
            summary = format!("{summary}\n{narrowed}");
        }
        Ok(Self { training, labels: labels(&objective, target), objective, summary, warnings, feeder })
    }

    /// The size of a batch, if the model takes only one.
    pub(super) fn fixed_batch_size(&self) -> Option<usize> {
        let (_, first_input) = &self.objective.inputs[0];
        first_input.shape().first().and_then(|rows| rows.fixed())
    }
}

/// Gives the inputs of the loss their columns. Each option either takes effect or is an error.
fn feeder(arguments: &Arguments, objective: &Objective) -> Result<Feeder> {
    let mut feeder = Feeder::new(objective.inputs.iter().map(|(name, ty)| (name.as_str(), ty)))?;
    match (&objective.target, &arguments.target) {
        (Some(input), Some(column)) => feeder = feeder.columns(input, [column])?,
        (Some(input), None) => feeder = feeder.default_column(input, DEFAULT_TARGET)?,
        (None, Some(column)) => {
            ensure!(
                objective.inputs.iter().any(|(input, _)| input == column),
                "the loss `{}` is a value of the model and has no input `{column}`, so --target would be ignored\n  \
                 hint: give one of its inputs that column with --columns INPUT={column}",
                arguments.loss
            );
            feeder = feeder.columns(column, [column])?;
        }
        (None, None) => {}
    }
    if let Some((input, values)) = objective.target.as_ref().zip(objective.target_values.as_ref()) {
        feeder = feeder.within(input, values.range.clone(), &values.meaning)?;
    }
    for (index, (input, columns)) in arguments.columns.iter().enumerate() {
        let is_first = arguments.columns[..index].iter().all(|(earlier, _)| earlier != input);
        ensure!(is_first, "--columns has `{input}` twice; list all its columns at once, as in {input}=A,B");
        feeder = feeder.columns(input, columns)?;
    }
    Ok(feeder)
}

/// The target of a standard loss. A loss of the model's own has no known target, so any input with one integer for each
/// record counts, and one that has the target's name. Ragged inputs and images are left out.
fn labels(objective: &Objective, target: &str) -> Vec<String> {
    let labels = objective.inputs.iter().filter(|(name, ty)| {
        let is_one_integer = ty.dtype().is_integer() && ty.shape()[1..].iter().all(|size| size.fixed() == Some(1));
        let is_label = objective.target.as_ref().map_or(is_one_integer || name == target, |input| input == name);
        is_label && ty.rank() <= 2 && levels(ty).is_empty()
    });
    labels.map(|(name, _)| name.clone()).collect()
}

fn optimizer(arguments: &Arguments) -> Result<Box<dyn Optimizer>> {
    let chosen = rillgraph_recipe::optimizer(&arguments.optimizer, arguments.lr, arguments.weight_decay)?;
    Ok(if let Some(limit) = arguments.clip { Box::new(chosen.clip_by_global_norm(limit)) } else { chosen })
}
