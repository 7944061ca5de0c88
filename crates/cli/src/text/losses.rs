//! The loss of each task.

use anyhow::Result;
use rillgraph::data::Feeder;
use rillgraph::nn::{ContrastiveLoss, CrossEntropy, mean_squared_error};
use rillgraph::{DType, Guard, Handle, Program, Type, Var};
use rillgraph_recipe::{Loss, Metric, Objective};
use rillgraph_text::{INPUT_IDS, TOKEN_TYPE_IDS};

use super::examples::{Examples, IGNORED, Kind};

const TARGET: &str = "label";
/// The second text of a pair whose texts are embedded each by itself.
const SECOND_IDS: &str = "second_ids";
/// That of sentence-transformers' `MultipleNegativesRankingLoss`.
const TEMPERATURE: f64 = 0.05;

type Measures = (Vec<Metric>, Handle);

impl Examples {
    /// Whether the loss of a record depends on the others of its batch.
    pub(crate) fn compares_records(&self) -> bool {
        matches!(self.0.kind, Kind::Embed { has_scores: false })
    }

    /// Adds the loss to a program, and gives the feeder for its inputs.
    pub(crate) fn attach(&self, program: &mut Program) -> Result<(Objective, Feeder)> {
        let model = program.clone();
        let (metrics, count) = match &self.0.kind {
            Kind::Classify { loss, .. } => {
                let standard =
                    Loss { name: loss, output: Some("logits"), class_axis: None, target: TARGET }.attach(program)?;
                (standard.metrics, standard.count)
            }
            Kind::Tag(_) => program.guard(|g| of_tokens(g, true))?,
            Kind::Generate { .. } => program.guard(|g| of_tokens(g, false))?,
            Kind::Embed { has_scores } => program.guard(|g| of_pairs(g, &model, *has_scores))?,
        };
        let names = [INPUT_IDS, TOKEN_TYPE_IDS, SECOND_IDS, TARGET].into_iter();
        let inputs = Vec::from_iter(names.filter_map(|name| program.inputs().find(|(own, _)| *own == name)));
        let feeder = Feeder::new(inputs.iter().copied())?;
        let inputs = inputs.into_iter().map(|(name, ty)| (name.to_owned(), ty.clone())).collect();
        Ok((Objective { metrics, count, inputs, prediction: None, target: None, target_values: None }, feeder))
    }
}

fn metric(name: &'static str, value: Var<'_>) -> Metric {
    Metric { name, value: value.handle() }
}

/// The cross-entropy of a label for each token.
fn of_tokens(g: &Guard, has_accuracy: bool) -> Measures {
    let logits = g.var("logits");
    let labels = g.input(TARGET, g.var(INPUT_IDS).ty());
    let entropy = CrossEntropy::new().ignore(IGNORED);
    let accuracy = has_accuracy.then(|| metric("accuracy", entropy.accuracy(logits, labels)));
    (
        [metric("loss", entropy.apply(logits, labels))].into_iter().chain(accuracy).collect(),
        entropy.count(labels).handle(),
    )
}

/// With scores, the squared error of each pair's cosine. Otherwise each first text must find its partner in the batch.
fn of_pairs(g: &Guard, model: &Program, has_scores: bool) -> Measures {
    let first = g.var("embedding");
    let second = g.call(model, [(INPUT_IDS, g.input(SECOND_IDS, "i64[texts/second_tokens]"))], ["embedding"])[0];
    let loss = match has_scores {
        true => {
            let cosines = (first.l2_normalize(1, 1e-12) * second.l2_normalize(1, 1e-12)).sum_axis(1);
            mean_squared_error(cosines, g.input(TARGET, cosines.ty()))
        }
        false => ContrastiveLoss::new(TEMPERATURE).apply(first, second),
    };
    (vec![metric("loss", loss)], g.fill(Type::new(DType::F64, [first.dim(0)]), 1.0).sum().handle())
}
