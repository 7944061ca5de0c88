//! Measuring what a precision costs in accuracy.

use std::fmt;

use super::Narrowing;
use crate::erased::SliceExt;
use crate::error::Result;
use crate::exec::{Executor, Scope};
use crate::ir::Program;
use crate::tensor::{DType, Tensor};

/// How far the outputs of a narrow program are from those in f32, and which weights that is due to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ErrorReport {
    /// One for each output, in their order.
    pub outputs: Vec<OutputError>,
    /// For each narrowed weight, the greatest relative error of an output if only that weight is narrow. The worst
    /// comes first.
    pub weights: Vec<(String, f64)>,
}

/// The error of one output. It is infinite if the shape differs, or if only one of two elements is finite.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutputError {
    /// The name of the output.
    pub name: String,
    /// The Euclidean norm of the difference, over that of the output in f32. For integers and truth values, it is the
    /// share of the elements that differ.
    pub relative: f64,
    /// The greatest difference between two elements.
    pub greatest: f64,
}

impl Narrowing {
    /// Runs a program [for evaluation](Program::for_evaluation) on these feeds as it is and narrowed, and compares the
    /// outputs. Nothing is changed.
    ///
    /// It also runs the program once for each weight with only that one narrow, so give it a small batch.
    #[track_caller]
    pub fn measure(&self, program: &Program, scope: &Scope, feeds: &Scope, outputs: &[&str]) -> Result<ErrorReport> {
        let program = program.for_evaluation();
        let run =
            |program: &Program, scope: Scope| Executor::new().with_scope(scope).run(program, feeds.iter(), outputs);
        let exact = run(&program, scope.clone())?;
        let errors_with = |chosen: &dyn Fn(&str) -> bool| -> Result<_> {
            let (mut program, mut scope) = (program.clone(), scope.clone());
            let narrowed = self.apply_to(chosen, &mut program, &mut scope)?;
            let results = outputs.iter().zip(&exact).zip(run(&program, scope)?);
            let errors = results.map(|((name, exact), result)| OutputError::between(name, exact, &result));
            Ok((narrowed, errors.collect::<Result<Vec<_>>>()?))
        };
        let (narrowed, outputs) = errors_with(&|_| true)?;
        let mut weights = Vec::new();
        for name in narrowed.narrowed() {
            let (_, errors) = errors_with(&|other| program.readable_name(other).unwrap_or(other) == name)?;
            weights.push((name.to_owned(), errors.iter().map(|error| error.relative).fold(0.0, f64::max)));
        }
        // The bits of floats that are not negative have their order.
        weights.sort_dyn_by_key(|(_, error)| std::cmp::Reverse(error.to_bits()));
        Ok(ErrorReport { outputs, weights })
    }
}

impl OutputError {
    fn between(name: &str, exact: &Tensor, narrow: &Tensor) -> Result<Self> {
        let name = name.to_owned();
        if exact.shape() != narrow.shape() {
            return Ok(Self { name, relative: f64::INFINITY, greatest: f64::INFINITY });
        }
        let (wide_exact, wide_narrow) = (exact.cast(DType::F64)?, narrow.cast(DType::F64)?);
        let pairs = wide_exact.as_slice::<f64>()?.iter().zip(wide_narrow.as_slice::<f64>()?);
        let (mut norm, mut squared_error, mut greatest, mut differing) = (0.0, 0.0, 0.0, 0);
        for (&a, &b) in pairs.clone() {
            let difference = match (a - b).abs() {
                _ if a == b || a.is_nan() && b.is_nan() => 0.0,
                difference if difference.is_nan() => f64::INFINITY,
                difference => difference,
            };
            norm += if a.is_finite() { a * a } else { 0.0 };
            squared_error += difference * difference;
            greatest = difference.max(greatest);
            differing += usize::from(difference > 0.0);
        }
        let relative = match differing {
            0 => 0.0,
            _ if exact.dtype().is_integer() || exact.dtype() == DType::Bool => differing as f64 / pairs.len() as f64,
            _ => (squared_error / norm).sqrt(),
        };
        Ok(Self { name, relative, greatest })
    }
}

/// A table of the outputs, and one of the ten worst weights with their shares of the squared errors of all.
impl fmt::Display for ErrorReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_SHOWN: usize = 10;

        write!(f, "{:>14} {:>14}  output", "relative error", "greatest error")?;
        for OutputError { name, relative, greatest } in &self.outputs {
            write!(f, "\n{relative:>14.2e} {greatest:>14.2e}  {}", name.escape_debug())?;
        }
        let total: f64 = self.weights.iter().map(|(_, error)| error * error).sum();
        write!(f, "\n\n{:>14} {:>14}  weight, narrowed alone", "relative error", "share")?;
        for (name, error) in self.weights.iter().take(MOST_SHOWN) {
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
