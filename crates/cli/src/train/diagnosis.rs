//! Traces a failed step back to the cell of a data file that is at fault.
//!
//! A batch does not know where its records came from. Nor can the reader refuse all odd values beforehand: a model may
//! well take `-inf` as a mask, and only the model knows which ids it has. So the suspect values are worked out after the
//! failure, and the files are read again by a reader that refuses them, whose error has the file, line and column.

use std::ops::RangeInclusive;

use anyhow::{Error, Result, anyhow};
use rillgraph::data::Batch;
use rillgraph::{DType, ErrorKind, Executor, Scope, Tensor};
use rillgraph_recipe::message;

use super::Setup;
use super::dataset::Dataset;
use super::finite::NotFinite;

/// What a float that spoils training may fail to be, the likeliest first. A mask may rightly hold `-inf`, and the square of
/// a number beyond 1e19 is infinite in f32.
const FLOAT_RANGES: [(RangeInclusive<f64>, &str); 3] = [
    (f64::NEG_INFINITY..=f64::MAX, "a finite number"),
    (f64::NEG_INFINITY..=1e19, "small enough to train on"),
    (f64::MIN..=f64::MAX, "a finite number"),
];

/// Inputs that are suspected of having a number outside a range.
struct Suspicion {
    inputs: Vec<String>,
    range: RangeInclusive<f64>,
    /// What a number in the range is.
    meaning: &'static str,
}

/// The error of a step on `dataset`, with the place of the cell at fault before it if one is found.
pub(super) fn explain(error: Error, setup: &Setup, dataset: &Dataset<'_>, state: &Scope) -> Error {
    let suspicions = if error.is::<NotFinite>() {
        let floats = setup.objective.inputs.iter().filter(|(_, ty)| ty.dtype().is_float());
        let inputs = Vec::from_iter(floats.map(|(name, _)| name.clone()));
        Vec::from(FLOAT_RANGES.map(|(range, meaning)| Suspicion { inputs: inputs.clone(), range, meaning }))
    } else if error.downcast_ref().map(rillgraph::Error::kind) == Some(ErrorKind::Run) {
        // A failed run has put its batch back.
        let batch = dataset.reader.clone().next();
        Vec::from_iter(batch.and_then(|batch| refused_integer(setup, &batch.ok()?, state).ok()?))
    } else {
        Vec::new()
    };
    match suspicions.iter().find_map(|suspicion| place(suspicion, setup, dataset)) {
        Some(place) => anyhow!("{place}\n  {}", message(&error)),
        None => error,
    }
}

/// The reader's complaint about the first such number in the records that have been read.
fn place(suspicion: &Suspicion, setup: &Setup, dataset: &Dataset<'_>) -> Option<String> {
    let Suspicion { inputs, range, meaning } = suspicion;
    let strict =
        inputs.iter().try_fold(setup.source.feeder.clone(), |it, input| it.within(input, range.clone(), meaning));
    let complaint = dataset.read_again(&strict.ok()?).ok()?.find_map(Result::err)?.to_string();
    // Any other fault is in a record that no step has had yet.
    complaint.ends_with(meaning).then_some(complaint)
}

/// Looks for an id or label that is out of range. That is the greatest or least number of an integer input, if the
/// model fails when the input has only that number, but runs when all integers are zero.
fn refused_integer(setup: &Setup, batch: &Batch, state: &Scope) -> Result<Option<Suspicion>> {
    let program = setup.training.for_evaluation();
    let mut executor = Executor::new().with_scope(state.clone());
    let mut runs = |feeds: &Scope| executor.run(&program, feeds.iter(), [setup.objective.loss()]).is_ok();
    let integers = Vec::from_iter(batch.into_iter().filter(|(_, tensor)| tensor.dtype().is_integer()));
    let mut zeros: Scope = batch.into_iter().map(|(name, tensor)| (name, tensor.clone())).collect();
    for &(name, tensor) in &integers {
        zeros.set(name, filled(tensor, 0.0)?);
    }
    if !runs(&zeros) {
        return Ok(None);
    }
    for (name, tensor) in integers {
        let numbers = tensor.cast(DType::F64)?;
        let numbers = numbers.as_slice::<f64>()?;
        let [least, most] = [f64::min, f64::max].map(|pick| numbers.iter().copied().fold(0.0, pick));
        for (extreme, range) in [(most, f64::MIN..=most.next_down()), (least, least.next_up()..=f64::MAX)] {
            let mut feeds = zeros.clone();
            feeds.set(name, filled(tensor, extreme)?);
            if !runs(&feeds) {
                return Ok(Some(Suspicion { inputs: vec![name.to_owned()], range, meaning: "in the model's range" }));
            }
        }
    }
    Ok(None)
}

/// A tensor of the same type and sequences as `like`, with one number in all elements.
fn filled(like: &Tensor, number: f64) -> Result<Tensor> {
    let rows = Tensor::new(like.shape(), vec![number; like.shape().iter().product()])?.cast(like.dtype())?;
    Ok(like.offsets().iter().rev().cloned().try_fold(rows, Tensor::with_offsets)?)
}
