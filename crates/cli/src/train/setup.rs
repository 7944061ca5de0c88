//! The programs and readers that the options ask for.

use std::path::PathBuf;

use anyhow::{Result, bail};
use rillgraph::Program;
use rillgraph::data::{Feeder, Files, Reader, open_files};
use rillgraph::distributed::World;
use rillgraph::optim::Optimizer;
use rillgraph_recipe::{Loss, Objective};

use super::arguments::Arguments;

pub(super) struct Setup {
    /// The model with its loss and its optimizer.
    pub(super) training: Program,
    pub(super) objective: Objective,
    feeder: Feeder,
}

impl Setup {
    pub(super) fn new(arguments: &Arguments, model: &Program) -> Result<Self> {
        let Arguments { loss, prediction, class_axis, target, .. } = arguments;
        let mut training = model.clone();
        arguments.weights.apply(&mut training)?;
        let loss = Loss { name: loss, output: prediction.as_deref(), class_axis: *class_axis, target };
        let objective = loss.attach(&mut training)?;
        let mut feeder = Feeder::new(objective.inputs.iter().map(|(name, ty)| (name.as_str(), ty)))?;
        if let Some(renamed) = objective.target.as_ref().filter(|&input| input != target) {
            feeder = feeder.columns(renamed, [target])?;
        }
        for (input, columns) in &arguments.columns {
            feeder = feeder.columns(input, columns)?;
        }
        optimizer(arguments)?.minimize(&mut training, objective.loss())?;
        Ok(Self { training, objective, feeder })
    }

    /// This rank's batches. All ranks shuffle alike, and then take batches in turn.
    pub(super) fn reader(
        &self,
        arguments: &Arguments,
        world: &World,
        paths: &[PathBuf],
        shuffles: bool,
    ) -> Result<Reader> {
        let files = arguments.header.into_iter().fold(Files::from(paths), Files::header);
        let records = open_files(files, &self.feeder)?
            .shuffle(if shuffles { arguments.shuffle as usize } else { 1 }, arguments.seed);
        let (_, first_input) = &self.objective.inputs[0];
        let fixed_batch = first_input.shape().first().and_then(|rows| rows.fixed());
        let batches = match (fixed_batch, arguments.batch_size.map(|size| size as usize)) {
            (Some(fixed), Some(size)) if fixed != size => bail!("the model fixes the size of a batch at {fixed}"),
            (Some(fixed), _) if world.size() > 1 && arguments.average_every.is_none() => bail!(
                "the model fixes the size of a batch at {fixed}, so ranks cannot share a step; \
                 give its batch axis a name, or use --average-every"
            ),
            (Some(fixed), _) => {
                if fixed > 1 && shuffles && world.rank() == 0 {
                    eprintln!(
                        "warning: the model takes only batches of {fixed}, so the last records of an epoch may be left out"
                    );
                }
                records.full_batches(fixed)
            }
            (None, size) => records.batch(size.unwrap_or(32)),
        };
        Ok(batches.shard(world.rank(), world.size()).double_buffer())
    }
}

fn optimizer(arguments: &Arguments) -> Result<Box<dyn Optimizer>> {
    let chosen = rillgraph_recipe::optimizer(&arguments.optimizer, arguments.lr, arguments.weight_decay)?;
    Ok(if let Some(limit) = arguments.clip { Box::new(chosen.clip_by_global_norm(limit)) } else { chosen })
}
