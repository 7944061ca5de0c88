//! Measuring what a precision costs in accuracy.

use std::fmt;

use super::Conversion;
use crate::erased::SliceExt;
use crate::error::Result;
use crate::exec::{Executor, Scope};
use crate::ir::Program;
use crate::tensor::{DType, Tensor};

/// How far the outputs of a narrow program are from those in f32, and which weights that is due to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AccuracyReport {
    /// One for each output, in their order.
    pub outputs: Vec<OutputDifference>,
    /// One for each converted weight. The worst comes first.
    pub weights: Vec<WeightDifference>,
}

/// The error that converting one weight causes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WeightDifference {
    /// The [readable name](Program::readable_name) of the weight.
    pub name: String,
    /// The greatest [relative error](OutputDifference::relative) of any output, if only this weight is converted.
    pub relative: f64,
}

/// The error of one output. It is infinite if the shape differs, or if only one of two elements is finite.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutputDifference {
    /// The name of the output.
    pub name: String,
    /// The Euclidean norm of the difference, over that of the output in f32. For integers and truth values, it is the
    /// share of the elements that differ.
    pub relative: f64,
    /// The greatest difference between two elements.
    pub max_absolute: f64,
}

impl Conversion {
    /// Runs a program [for evaluation](Program::for_evaluation) on these feeds as it is and narrowed, and compares the
    /// outputs. Nothing is changed.
    ///
    /// It also runs the program once for each weight with only that one narrow, so give it a small batch.
    #[track_caller]
    pub fn measure(&self, program: &Program, scope: &Scope, feeds: &Scope, outputs: &[&str]) -> Result<AccuracyReport> {
        let program = program.for_evaluation();
        let run =
            |program: &Program, scope: Scope| Executor::new().with_scope(scope).run(program, feeds.iter(), outputs);
        let exact = run(&program, scope.clone())?;
        let errors_with = |chosen: &dyn Fn(&str) -> bool| -> Result<_> {
            let (mut program, mut scope) = (program.clone(), scope.clone());
            let narrowed = self.apply_to(chosen, &mut program, &mut scope)?;
            let results = outputs.iter().zip(&exact).zip(run(&program, scope)?);
            let errors = results.map(|((name, exact), result)| OutputDifference::between(name, exact, &result));
            Ok((narrowed, errors.collect::<Result<Vec<_>>>()?))
        };
        let (narrowed, outputs) = errors_with(&|_| true)?;
        let mut weights = Vec::new();
        for name in narrowed.converted() {
            let (_, errors) = errors_with(&|other| program.readable_name(other).unwrap_or(other) == name)?;
            let relative = errors.iter().map(|error| error.relative).fold(0.0, f64::max);
            weights.push(WeightDifference { name: name.to_owned(), relative });
        }
        // The bits of floats that are not negative have their order.
        weights.sort_dyn_by_key(|weight| std::cmp::Reverse(weight.relative.to_bits()));
        Ok(AccuracyReport { outputs, weights })
    }
}

impl OutputDifference {
    fn between(name: &str, exact: &Tensor, narrow: &Tensor) -> Result<Self> {
        let name = name.to_owned();
        if exact.shape() != narrow.shape() {
            return Ok(Self { name, relative: f64::INFINITY, max_absolute: f64::INFINITY });
        }
        let (wide_exact, wide_narrow) = (exact.cast(DType::F64)?, narrow.cast(DType::F64)?);
        let pairs = wide_exact.as_slice::<f64>()?.iter().zip(wide_narrow.as_slice::<f64>()?);
        let (mut norm, mut squared_error, mut max_absolute, mut differing) = (0.0, 0.0, 0.0, 0);
        for (&a, &b) in pairs.clone() {
            let difference = match (a - b).abs() {
                _ if a == b || a.is_nan() && b.is_nan() => 0.0,
                difference if difference.is_nan() => f64::INFINITY,
                difference => difference,
            };
            norm += if a.is_finite() { a * a } else { 0.0 };
            squared_error += difference * difference;
            max_absolute = difference.max(max_absolute);
            differing += usize::from(difference > 0.0);
        }
        let relative = match differing {
            0 => 0.0,
            _ if exact.dtype().is_integer() || exact.dtype() == DType::Bool => differing as f64 / pairs.len() as f64,
            _ => (squared_error / norm).sqrt(),
        };
        Ok(Self { name, relative, max_absolute })
    }
}

/// A table of the outputs, and one of the ten worst weights with their shares of the squared errors of all.
impl fmt::Display for AccuracyReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_SHOWN: usize = 10;

        write!(f, "{:>14} {:>14}  output", "relative error", "greatest error")?;
        for OutputDifference { name, relative, max_absolute } in &self.outputs {
            write!(f, "\n{relative:>14.2e} {max_absolute:>14.2e}  {}", name.escape_debug())?;
        }
        let total: f64 = self.weights.iter().map(|weight| weight.relative.powi(2)).sum();
        write!(f, "\n\n{:>14} {:>14}  weight, converted alone", "relative error", "share")?;
        for WeightDifference { name, relative: error } in self.weights.iter().take(MOST_SHOWN) {
            let share = if total > 0.0 && total.is_finite() {
                format!("{:.1}%", 100.0 * error * error / total)
            } else {
                "-".into()
            };
            write!(f, "\n{error:>14.2e} {share:>14}  {}", name.escape_debug())?;
        }
        match self.weights.len().saturating_sub(MOST_SHOWN) {
            0 => Ok(()),
            rest => write!(f, "\n{:>14} {:>14}  and {rest} more", "", ""),
        }
    }
}
