//! The program and the feeder that the options ask for.

use anyhow::{Result, ensure};
use rillgraph::data::Feeder;
use rillgraph::distributed::World;
use rillgraph::formats::Model;
use rillgraph::{Backward, Program};
use rillgraph_recipe::{Loss, Objective};

use super::arguments::{Arguments, DEFAULT_TARGET};
use super::dataset::Source;
use super::{labels, method};
use crate::run::levels;
use crate::text::Examples;
use crate::training_record::TrainingRecord;

pub(super) struct Setup {
    /// The model with its loss and its optimizer.
    pub(super) training: Program,
    pub(super) objective: Objective,
    pub(super) source: Source,
    /// The inputs that say which class or value a record has.
    pub(super) labels: Vec<String>,
    /// The text that says which values are trained.
    pub(super) summary: String,
    pub(super) warnings: Vec<String>,
}

impl Setup {
    /// `examples` are those of a text model. If the precision quantises frozen weights, `whole` becomes the model with
    /// those. It also gets a record of how it is used.
    pub(super) fn new(
        arguments: &Arguments,
        world: &World,
        whole: &mut Model,
        examples: Option<Examples>,
    ) -> Result<Self> {
        let Arguments { loss, prediction, class_axis, target, .. } = arguments;
        let target = target.as_deref().unwrap_or(DEFAULT_TARGET);
        let model = &whole.program.clone();
        let mut training = model.clone();
        arguments.weights.apply(&mut training)?;
        let narrowed = arguments.precision.conversion()?.for_training().apply(&mut training, &mut whole.scope)?;
        let is_quantized = arguments.precision.is_quantized() && narrowed.converted().next().is_some();
        if is_quantized {
            whole.program = training.clone();
        } else if examples.is_some() {
            // A folder of adapters has whatever is trainable.
            arguments.weights.apply(&mut whole.program)?;
        }
        let (objective, feeder) = match &examples {
            Some(examples) => examples.attach(&mut training)?,
            None => {
                let loss = Loss { name: loss, output: prediction.as_deref(), class_axis: *class_axis, target };
                let objective = loss.attach(&mut training)?;
                let feeder = with_labels(arguments, &objective, feeder(arguments, &objective)?, whole)?;
                (objective, feeder)
            }
        };
        let source = Source::new(arguments, feeder, examples);
        let warnings = super::warnings::of_model(arguments, model, &training, &objective)?;

        let tables = if arguments.sparse_embeddings { method::sparse_tables(&training)? } else { Vec::new() };
        let backward = tables.iter().fold(Backward::new(objective.loss()), |backward, table| backward.sparse(table));
        let epoch_steps = || Ok(source.count_batches(arguments, 0)?.div_ceil(world.size() as u64));
        let optimizer = method::optimizer(arguments, &mut training, objective.count, epoch_steps)?;
        let mut summary = super::weights::minimize(optimizer, model, &mut training, backward)?;
        if arguments.precision.is_narrow() {
            summary = format!("{summary}\n{narrowed}");
        }
        Ok(Self { training, labels: label_inputs(&objective, target), objective, summary, warnings, source })
    }
}

/// Lets the data have words in place of the numbers of classes, and records in the model how it is read.
fn with_labels(arguments: &Arguments, objective: &Objective, mut feeder: Feeder, model: &mut Model) -> Result<Feeder> {
    let earlier = TrainingRecord::of(model)?;
    let target = objective.target.as_deref().or(arguments.target.as_deref()).unwrap_or(DEFAULT_TARGET);
    let has_classes = |(name, ty): (&str, &rillgraph::Type)| {
        name == target && levels(ty).is_empty() && (ty.dtype().is_integer() || arguments.loss == "binary-cross-entropy")
    };
    let mut labels = Vec::new();
    if feeder.inputs().any(has_classes) {
        labels = labels::of_data(arguments, objective, &feeder, target, &earlier.labels)?;
    }
    if !labels.is_empty() {
        feeder = feeder.classes(target, &labels)?;
    }
    // Opening the files settles which columns an input takes if it has none of its name. Any fault is reported later.
    _ = rillgraph::data::open_files(arguments.files(&arguments.data), &feeder);
    let renamed = feeder.sources().filter(|(input, columns)| *input != target && **columns != [*input]);
    let record = TrainingRecord {
        columns: renamed.map(|(input, columns)| (input.to_owned(), columns.to_vec())).collect(),
        loss: objective.target.as_ref().map(|_| arguments.loss.clone()).filter(|_| arguments.class_axis.is_none()),
        prediction: objective.prediction.clone(),
        labels: if labels.is_empty() { earlier.labels.clone() } else { labels },
        ..earlier
    };
    record.record_in(model);
    Ok(feeder)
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
fn label_inputs(objective: &Objective, target: &str) -> Vec<String> {
    let labels = objective.inputs.iter().filter(|(name, ty)| {
        let is_one_integer = ty.dtype().is_integer() && ty.shape()[1..].iter().all(|size| size.fixed() == Some(1));
        let is_label = objective.target.as_ref().map_or(is_one_integer || name == target, |input| input == name);
        is_label && ty.rank() <= 2 && levels(ty).is_empty()
    });
    labels.map(|(name, _)| name.clone()).collect()
}
