//! Metrics over many steps.

use anyhow::{Result, ensure};
use rillgraph::distributed::World;
use rillgraph::{DType, ErrorKind, Key, NO_FEEDS, ParallelExecutor, Program, Tensor};
use rillgraph_recipe::Objective;
use serde_json::{Value as Json, json};

use super::finite::NotFinite;

pub(super) struct Totals {
    /// The number of items so far, such as records or words.
    pub(super) items: f64,
    /// The sum of each metric over those items. The first is the loss.
    sums: Vec<f64>,
}

impl Totals {
    pub(super) fn new(objective: &Objective) -> Self {
        Self { items: 0.0, sums: vec![0.0; objective.metrics.len()] }
    }

    /// The number of items and then the sums, which is how checkpoints store them and ranks exchange them.
    pub(super) fn to_numbers(&self) -> Vec<f64> {
        [&[self.items], &self.sums[..]].concat()
    }

    /// The reverse of [`to_numbers`](Self::to_numbers). `numbers` must be as many as that gives.
    pub(super) fn set_numbers(&mut self, numbers: &[f64]) {
        self.items = numbers[0];
        self.sums.copy_from_slice(&numbers[1..]);
    }

    /// Replaces the totals with their sums over all ranks.
    pub(super) fn sum_over(&mut self, world: &World) -> Result<()> {
        let mut numbers = self.to_numbers();
        world.sum(&mut numbers)?;
        self.set_numbers(&numbers);
        Ok(())
    }

    pub(super) fn mean_loss(&self) -> f64 {
        self.sums[0] / self.items
    }

    /// Runs the program on the next batch, and adds its metrics. Returns the values of the names `also`, or nothing at
    /// the end of the pass.
    pub(super) fn step(
        &mut self,
        executor: &mut ParallelExecutor,
        program: &Program,
        objective: &Objective,
        also: &[String],
    ) -> Result<Option<Vec<Tensor>>> {
        let measures = [objective.count].into_iter().chain(objective.metrics.iter().map(|metric| metric.value));
        let fetches: Vec<_> = measures.map(Key::from).chain(also.iter().map(Key::from)).collect();
        let mut results = match executor.run(program, NO_FEEDS, fetches) {
            Err(error) if error.kind() == ErrorKind::EndOfData => return Ok(None),
            results => results?,
        };
        let values = results.split_off(results.len() - also.len());
        let numbers =
            results.iter().map(|result| result.cast(DType::F64)?.item()).collect::<rillgraph::Result<Vec<f64>>>()?;
        let (&items, means) = numbers.split_first().expect("the count is fetched first");
        if items > 0.0 {
            let loss = means[0];
            ensure!(
                loss.is_finite(),
                NotFinite(format!("the loss is {loss}; the data may need scaling, or --lr may be too high"))
            );
            self.items += items;
            self.sums.iter_mut().zip(means).for_each(|(sum, mean)| *sum += mean * items);
        }
        Ok(Some(values))
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.items += other.items;
        self.sums.iter_mut().zip(&other.sums).for_each(|(sum, more)| *sum += more);
    }

    /// The mean of each metric, under its name with `prefix` before it.
    pub(super) fn means(&self, objective: &Objective, prefix: &str) -> Vec<(String, Json)> {
        let metrics = objective.metrics.iter().zip(&self.sums);
        metrics.map(|(metric, sum)| (format!("{prefix}{}", metric.name), json!(sum / self.items))).collect()
    }
}
