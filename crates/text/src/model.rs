//! A text model, and giving it another task.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rillgraph::formats::Model;
use rillgraph::precision::{Conversion, ConversionReport};
use rillgraph::{DType, ErrorKind, Program, Scope, UnpadReport};

use crate::architecture::{Blueprint, is_of_head, is_of_pooler};
use crate::description::{self, Description, Metadata, TASK};
use crate::error::reported;
use crate::{INPUT_IDS, Task, Tokenizer, adapters};

/// A [`Model`] of ragged texts, whose metadata has its tokenizer, its configuration and its task.
///
/// So the result of [`into_model`](Self::into_model) can be saved as one `.rill` file, which is all that is needed to use it
/// again. Its parameters have their published names, and the states of its last layer are named `last_hidden_state`.
#[derive(Clone, Debug)]
pub struct TextModel {
    pub(crate) model: Model,
    pub(crate) task: Task,
    /// What it was loaded from, which adapters name as their base.
    pub(crate) source: Option<String>,
    pub(crate) unpad_report: Option<UnpadReport>,
    /// Whether loading has merged adapters into its weights.
    pub(crate) has_merged_adapters: bool,
}

/// The task that a model is to have, and how it is to be trained. See [`TextModel::for_task`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TaskConfig {
    task: Task,
    has_pairs: bool,
    dropout: f64,
    seed: u64,
    lora_rank: Option<usize>,
}

impl TaskConfig {
    /// The model is to have this task. It keeps its head if it has the same task and labels already.
    pub fn new(task: Task) -> Self {
        Self { task, has_pairs: false, dropout: 0.0, seed: 0, lora_rank: None }
    }

    /// Gives a model that tells the texts of a pair apart the input `token_type_ids`.
    pub fn pairs(self) -> Self {
        Self { has_pairs: true, ..self }
    }

    /// Drops out at this rate in training, wherever the architecture does. The default is none, whatever `config.json` has.
    pub fn dropout(self, rate: f64) -> Self {
        Self { dropout: rate, ..self }
    }

    /// Sets the seed of new weights and of dropout.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Adds low-rank adapters to the projections that make queries and values, with an alpha of twice the rank. Only they and
    /// a head for classes are then trainable. A model that has adapters of this rank goes on with those.
    pub fn lora(self, rank: usize) -> Self {
        Self { lora_rank: Some(rank), ..self }
    }
}

impl TextModel {
    /// Whether a path is that of a folder or `hf:ORG/NAME`, and not that of a file.
    #[doc(hidden)]
    pub fn is_folder(source: &Path) -> bool {
        source.is_dir() || crate::files::Folder::hub_name(source).is_some()
    }

    /// The text model that [`into_model`](Self::into_model) has given, perhaps after training, converting or saving.
    ///
    /// It no longer knows the folder that it came from, so adapters that are added afterwards name no base model.
    pub fn from_model(model: Model) -> rillgraph::Result<Self> {
        reported(ErrorKind::Format, || {
            let task = Description(&model.metadata).text(TASK).context("this is no text model: it has no tokenizer")?;
            let task = Task::from_json(task)?;
            model.program.type_of(task.output())?;
            let ids = model.program.type_of(INPUT_IDS)?;
            ensure!(ids.rank() == 1, "`{INPUT_IDS}` is {ids}, but must be ragged");
            Ok(Self { model, task, source: None, unpad_report: None, has_merged_adapters: false })
        })
    }

    pub(crate) fn new(program: &Program, weights: &Scope, mut metadata: Metadata, task: Task) -> Self {
        description::insert(&mut metadata, TASK, task.to_json());
        let mut model = Model::new(program, weights);
        model.metadata = metadata;
        Self { model, task, source: None, unpad_report: None, has_merged_adapters: false }
    }

    /// Its program, weights and metadata.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Gives up its program, weights and metadata.
    pub fn into_model(self) -> Model {
        self.model
    }

    /// Converts its weights to another [precision](rillgraph::precision), and reports which have been left as they were.
    pub fn convert(&mut self, conversion: &Conversion) -> rillgraph::Result<ConversionReport> {
        conversion.apply(&mut self.model.program, &mut self.model.scope)
    }

    /// What it computes.
    pub fn task(&self) -> &Task {
        &self.task
    }

    /// What became of the padding, if the model has just been imported from ONNX.
    pub fn unpad_report(&self) -> Option<&UnpadReport> {
        self.unpad_report.as_ref()
    }

    /// Makes its tokenizer.
    pub fn tokenizer(&self) -> rillgraph::Result<Tokenizer> {
        reported(ErrorKind::Format, || self.description().tokenizer(self.task == Task::Embed))
    }

    /// The text of its `config.json`, if it has one.
    pub fn config(&self) -> Option<&str> {
        self.description().text(description::CONFIG)
    }

    pub(crate) fn description(&self) -> Description<'_> {
        Description(&self.model.metadata)
    }

    /// The model with another task, or made ready for training. A new head has no stored weights, so an executor initialises
    /// them.
    pub fn for_task(self, config: &TaskConfig) -> rillgraph::Result<Self> {
        reported(ErrorKind::Config, || self.rebuilt(config))
    }

    fn rebuilt(self, config: &TaskConfig) -> Result<Self> {
        let TaskConfig { ref task, has_pairs, dropout, seed, lora_rank } = *config;
        ensure!((0.0..1.0).contains(&dropout), "the rate of dropout must be at least 0 and below 1, but is {dropout}");
        let keeps_head = *task == self.task;
        if !keeps_head {
            task.check_labels()?;
        }
        let is_kept = |name: &str| keeps_head || !is_of_head(name);
        let kept = self.model.scope.iter().filter(|(name, _)| is_kept(name));
        let weights: Scope = kept.map(|(name, tensor)| (name, tensor.clone())).collect();
        let pooling = self.description().pooling()?;
        let blueprint = Blueprint { task, pooling: &pooling, has_pairs, dropout, seed };

        let mut metadata = self.model.metadata.clone();
        let earlier_rank = self.description().text(adapters::CONFIG).map(adapters::rank).transpose()?;
        let own = &self.model.program;
        let mut program = if self.is_plain() {
            let program = self.description().architecture()?.build(&blueprint, &weights)?;
            let may_be_new = |name: &str| !task.labels().is_empty() && (is_of_head(name) || is_of_pooler(name));
            require_weights(&program, &weights, &|name| !may_be_new(name))?;
            program
        } else {
            let has_dropout = own.state_matching("@random").is_ok();
            ensure!(
                dropout == 0.0 || has_dropout,
                "dropout cannot be added to a model that is imported, or has narrow weights or adapters"
            );
            let body = if dropout == 0.0 && has_dropout { &own.for_evaluation() } else { own };
            // The program of a checkpoint has the inputs of a loss too, which a call leaves behind.
            let is_ready = keeps_head && !has_pairs && own.inputs().map(|(name, _)| name).eq([INPUT_IDS]);
            if is_ready { body.clone() } else { blueprint.wrap(body, keeps_head)? }
        };
        let adapter_config = match (earlier_rank, lora_rank) {
            (Some(earlier), Some(rank)) if earlier != rank => bail!("the model has adapters of rank {earlier} already"),
            // The new head is not that of the architecture, so no base model fits the adapters any more.
            (Some(rank), _) if !keeps_head => Some(adapters::without_base(rank)),
            (None, Some(rank)) => {
                Some(adapters::add(&mut program, &weights, self.description(), task, rank, self.source.as_deref())?)
            }
            _ => None,
        };
        adapter_config.into_iter().for_each(|config| description::insert(&mut metadata, adapters::CONFIG, config));
        Ok(Self { source: self.source, ..Self::new(&program, &weights, metadata, task.clone()) })
    }

    /// Whether its program is just that of its architecture, with no adapters and no narrow weights.
    pub(crate) fn is_plain(&self) -> bool {
        let Model { program, scope, .. } = &self.model;
        let is_parameter = |name: &str| program.parameters().any(|(own, _)| own == name);
        self.description().text(description::IMPORTED).is_none()
            && self.description().text(adapters::CONFIG).is_none()
            && scope.iter().all(|(name, _)| is_parameter(name) || is_of_pooler(name) || program.is_training_state(name))
    }
}

/// Fails unless `weights` have each parameter that `is_required`, and have all that they have in the right shape.
pub(crate) fn require_weights(program: &Program, weights: &Scope, is_required: &dyn Fn(&str) -> bool) -> Result<()> {
    for (name, ty) in program.parameters() {
        let Ok(tensor) = weights.get(name) else {
            ensure!(!is_required(name), "the weights lack `{name}`");
            continue;
        };
        let fits = tensor.dtype() == DType::F32
            && ty.shape().iter().map(|size| size.fixed()).eq(tensor.shape().iter().map(|&it| Some(it)));
        ensure!(fits, "`{name}` is {}{:?}, but config.json asks for {ty}", tensor.dtype(), tensor.shape());
    }
    Ok(())
}
