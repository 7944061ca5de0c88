//! Computing in `bf16`, `int8` or `int4`.
//!
#![doc = include_str!("../../docs/precision.md")]

mod accuracy;
mod convert;
mod policy;
mod rewrite;
mod survey;

use std::fmt;
use std::str::FromStr;

use indexmap::IndexMap;

pub use self::accuracy::{AccuracyReport, OutputDifference, WeightDifference};
use self::survey::Survey;
use crate::error::{Error, Result, error};
use crate::exec::Scope;
use crate::ir::Program;

/// The arithmetic of matmuls and convolutions, and the storage of their weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// The program as it is.
    #[default]
    F32,
    /// Weights of two bytes. A CPU with fast instructions for them rounds the activations too.
    Bf16,
    /// Weights and activations of one byte, with a scale for each row.
    Int8,
    /// Weights of 4.5 bits, and activations of one byte.
    Int4,
}

impl Precision {
    const NAMES: [(&str, Self); 4] =
        [("f32", Self::F32), ("bf16", Self::Bf16), ("int8", Self::Int8), ("int4", Self::Int4)];
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES.iter().find(|(_, known)| known == self).expect("each has a name").0)
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::NAMES.iter().find(|(known, _)| *known == name).map(|&(_, precision)| precision);
        known.ok_or_else(|| error!(Config, "unknown precision `{name}`").hint("use f32, bf16, int8 or int4"))
    }
}

/// Rewrites a program and its weights for a [`Precision`]. It needs no data.
#[doc(alias = "quantize", alias = "quantise")]
#[derive(Clone, Debug)]
#[must_use]
pub struct Conversion {
    precision: Precision,
    kept_patterns: Vec<String>,
    is_for_training: bool,
}

impl Conversion {
    /// Converts all suitable weights, except those that the program updates.
    pub fn new(precision: Precision) -> Self {
        Self { precision, kept_patterns: Vec::new(), is_for_training: false }
    }

    /// Leaves the weights that match a [pattern](crate::Backward::freeze) as they are, with the ops that read them.
    pub fn keep_f32(mut self, pattern: &str) -> Self {
        self.kept_patterns.push(pattern.to_owned());
        self
    }

    /// Prepares a program that is going to be trained. In `bf16`, all weights then stay f32 and only the arithmetic is
    /// narrow. In `int8` and `int4`, only the weights that are not [trainable](Program::trainable) are converted.
    pub fn for_training(self) -> Self {
        Self { is_for_training: true, ..self }
    }

    /// Rewrites `program`, and replaces its weights in `scope` with their narrow forms. A weight that `scope` lacks has its
    /// initial value. On an error, both are left as they were.
    ///
    /// Cloning a program or a scope copies no data, so keep clones if you need the f32 model too.
    #[track_caller]
    pub fn apply(&self, program: &mut Program, scope: &mut Scope) -> Result<ConversionReport> {
        let report = self.apply_to(&|_| true, program, scope)?;
        if report.converted().next().is_some() {
            rillgraph_kernels::trim_heap();
        }
        Ok(report)
    }

    /// Like [`apply`](Self::apply), for only the weights whose names are `chosen`.
    #[track_caller]
    fn apply_to(
        &self,
        chosen: &dyn Fn(&str) -> bool,
        program: &mut Program,
        scope: &mut Scope,
    ) -> Result<ConversionReport> {
        for pattern in &self.kept_patterns {
            program.state_matching(pattern)?;
        }
        if self.precision == Precision::F32 {
            return Ok(ConversionReport { precision: self.precision, weights: IndexMap::new() });
        }
        let original = program.clone();
        let mut survey = Survey::new(&original, self, chosen);
        for weight in survey.weights.values_mut() {
            convert::convert(weight, &original, scope)?;
        }
        (*program, *scope) = rewrite::rewrite(&original, scope, &survey)?;
        Ok(ConversionReport { precision: self.precision, weights: survey.outcomes(&original) })
    }
}

/// What a [`Conversion`] has done with the weights of matmuls, convolutions and lookups. Its `Display` form lists those
/// that it has left.
#[derive(Clone, Debug)]
pub struct ConversionReport {
    precision: Precision,
    /// For each weight, any reason why it is as it was.
    weights: IndexMap<String, Option<&'static str>>,
}

impl ConversionReport {
    /// The [readable names](Program::readable_name) of the weights that are now stored or multiplied in the new precision.
    pub fn converted(&self) -> impl Iterator<Item = &str> {
        self.weights.iter().filter(|(_, reason)| reason.is_none()).map(|(name, _)| name.as_str())
    }

    /// The names of the other weights, each with the reason.
    pub fn kept(&self) -> impl Iterator<Item = (&str, &str)> {
        self.weights.iter().filter_map(|(name, reason)| Some((name.as_str(), (*reason)?)))
    }
}

impl fmt::Display for ConversionReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_SHOWN: usize = 6;

        write!(f, "{}: {} of {} weights", self.precision, self.converted().count(), self.weights.len())?;
        let mut by_reason = IndexMap::<_, Vec<_>>::new();
        self.kept()
            .for_each(|(name, reason)| by_reason.entry(reason).or_default().push(name.escape_debug().to_string()));
        by_reason.iter().try_for_each(|(reason, names)| {
            let (shown, others) = names.split_at(names.len().min(MOST_SHOWN));
            write!(f, "\n  unchanged ({reason}): {}", shown.join(", "))?;
            if others.is_empty() { Ok(()) } else { write!(f, " and {} more", others.len()) }
        })
    }
}
