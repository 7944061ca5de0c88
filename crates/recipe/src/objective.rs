//! What a model is trained to minimize.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};
use rillgraph::nn::{accuracy, binary_cross_entropy, huber, mean_squared_error, softmax_cross_entropy};
use rillgraph::{DType, Guard, Handle, Program, Type, Var};

const STANDARD_LOSSES: [&str; 4] = ["cross-entropy", "binary-cross-entropy", "mse", "huber"];

/// A loss as a user asks for it.
#[derive(Clone, Copy, Debug)]
pub struct Loss<'a> {
    /// A value of the model, whose mean is taken, or a standard loss.
    pub name: &'a str,
    /// What a standard loss is attached to, if not the model's only output.
    pub output: Option<&'a str>,
    /// The axis of the classes, if not the last.
    pub class_axis: Option<usize>,
    /// The input that a standard loss declares. If the model has that name, `.target` is added.
    pub target: &'a str,
}

/// The values that a loss has added to a program.
#[derive(Clone, Debug)]
pub struct Objective {
    /// What is measured, the loss first.
    pub metrics: Vec<Metric>,
    /// The number of items that those are means over.
    pub count: Handle,
    /// The inputs that the loss needs.
    pub inputs: Vec<(String, Type)>,
    /// The value that a standard loss is attached to.
    pub prediction: Option<String>,
    /// The input that a standard loss has added.
    pub target: Option<String>,
    /// The numbers that may be in that input.
    pub target_values: Option<TargetValues>,
}

/// The numbers that a standard loss can compare a prediction with.
#[derive(Clone, Debug)]
pub struct TargetValues {
    /// The least and the greatest.
    pub range: RangeInclusive<f64>,
    /// What such a number is, for an error about one that is not.
    pub meaning: String,
}

impl TargetValues {
    /// `output` has any classes on its last axis.
    fn new(loss: &str, output: &Type) -> Self {
        let (range, meaning) = match (loss, output.shape().last().and_then(|classes| classes.fixed())) {
            ("cross-entropy", Some(classes)) => {
                (0.0..=classes as f64 - 1.0, format!("a class: the model has {classes}, which count from 0"))
            }
            ("cross-entropy", None) => (0.0..=f64::MAX, "a class: they count from 0".to_owned()),
            ("binary-cross-entropy", _) => (0.0..=1.0, "a binary target, which is from 0 to 1".to_owned()),
            _ => (f64::MIN..=f64::MAX, "a finite number".to_owned()),
        };
        Self { range, meaning }
    }
}

/// A scalar that is measured on each batch, as a mean over its items.
#[derive(Clone, Copy, Debug)]
pub struct Metric {
    /// What it is reported as.
    pub name: &'static str,
    /// Its value in the program.
    pub value: Handle,
}

impl Objective {
    /// The value to minimize.
    pub fn loss(&self) -> Handle {
        self.metrics[0].value
    }
}

impl Loss<'_> {
    /// Adds the loss and its metrics to a program.
    pub fn attach(&self, program: &mut Program) -> Result<Objective> {
        let loss = self.name;
        let is_taken = program.type_of(self.target).is_ok();
        let mut prediction = None;
        let mut target_values = None;
        let (metrics, standard) = if program.type_of(loss).is_ok() || !STANDARD_LOSSES.contains(&loss) {
            let choices = STANDARD_LOSSES.join(", ");
            program.type_of(loss).with_context(|| format!("the loss must be a value or one of {choices}"))?;
            ensure!(self.output.is_none(), "the loss `{loss}` is a value of the model, so it takes no output");
            (vec![Metric { name: "loss", value: program.guard(|g| g.var(loss).mean().handle())? }], None)
        } else {
            let output = match (self.output, &program.outputs()[..]) {
                (Some(output), _) | (None, &[output]) => output.to_owned(),
                (None, outputs) => bail!("say which output of {outputs:?} the loss is attached to"),
            };
            let target = format!("{}{}", self.target, if is_taken { ".target" } else { "" });
            let (metrics, count) = program.guard(|g| {
                let output = classes_last(g.var(&output), self.class_axis);
                target_values = Some(TargetValues::new(loss, &output.ty()));
                attach(g, loss, output, &target)
            })?;
            prediction = Some(output);
            (metrics, Some((count, target)))
        };
        let needed = program.pruned([metrics[0].value])?;
        let inputs = Vec::from_iter(needed.inputs().map(|(name, ty)| (name.to_owned(), ty.clone())));
        let (_, first) = inputs.first().context("the loss has no inputs")?;
        let (count, target) = standard.unzip();
        let count = count.map_or_else(|| program.guard(|g| rows(g, first, 1)), Ok)?;
        Ok(Objective { metrics, count, inputs, prediction, target, target_values })
    }
}

/// The number of items in the first axes of a type.
fn rows(g: &Guard, ty: &Type, axes: usize) -> Handle {
    g.fill(Type::new(DType::F64, ty.shape().iter().take(axes)), 1.0).sum().handle()
}

fn classes_last(scores: Var<'_>, axis: Option<usize>) -> Var<'_> {
    let order = |axis| Vec::from_iter((0..scores.ty().rank()).filter(|&own| own != axis).chain([axis]));
    axis.map_or(scores, |axis| scores.transpose(order(axis)))
}

/// Adds a standard loss. Returns its metrics, and the number of items that they are means over.
fn attach<'g>(g: &'g Guard, loss: &str, output: Var<'g>, target: &str) -> (Vec<Metric>, Handle) {
    let ty = output.ty();
    let has_classes = loss == "cross-entropy";
    let leading = ty.rank().saturating_sub(has_classes.into());
    let target = g.input(target, Type::new(if has_classes { DType::I64 } else { ty.dtype() }, &ty.shape()[..leading]));
    let metrics = match loss {
        "cross-entropy" => {
            vec![("loss", softmax_cross_entropy(output, target)), ("accuracy", accuracy(output, target))]
        }
        "binary-cross-entropy" => {
            let hits = output.greater(0.0).equal(target.greater(0.5)).cast(DType::F32);
            vec![("loss", binary_cross_entropy(output, target)), ("accuracy", hits.mean())]
        }
        "mse" => vec![("loss", mean_squared_error(output, target))],
        _ => vec![("loss", huber(output, target, 1.0))],
    };
    (metrics.into_iter().map(|(name, var)| Metric { name, value: var.handle() }).collect(), rows(g, &ty, leading))
}
