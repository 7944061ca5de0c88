//! `rillgraph run`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use rillgraph::formats::save_tensors;
use rillgraph::{DType, Executor, Program, Scope, Tensor, Type};
use rillgraph_recipe::extension;

use crate::console;
use crate::model::{Import, differentiate, tensors, warn_if_untrained};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A .rill, .onnx or .pt2 file, a folder or hf:ORG/NAME
    model: PathBuf,
    /// An .npz or safetensors file with the inputs, by name; the key X.lengths gives the sequence lengths of X
    #[arg(long, value_name = "FILE")]
    feed: Vec<PathBuf>,
    /// Differentiate the sum of this value; fetch a gradient as NAME@GRAD
    #[arg(long, value_name = "LOSS")]
    backward: Option<String>,
    /// A value to compute [default: the model's outputs]
    #[arg(long, value_name = "NAME")]
    fetch: Vec<String>,
    /// Write the results to this .npz or safetensors file, and print no summary
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Use at most this many threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Turn off graph optimisations
    #[arg(long)]
    no_optimize: bool,
    /// Run the model a second time, and print a profile on standard error
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    precision: crate::precision::Options,
    /// Print how far each result is from f32, and which weights cause most of that, on standard error
    #[arg(long)]
    precision_report: bool,
    #[command(flatten)]
    import: Import,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    if let Some(path) = arguments.out.as_ref().filter(|path| !["npz", "safetensors"].contains(&&*extension(path))) {
        bail!("{}: results are written as .npz or .safetensors", path.display());
    }
    let conversion = arguments.precision.conversion()?;
    if arguments.precision_report && !arguments.precision.is_narrow() {
        bail!("--precision-report needs a --precision other than f32");
    }
    let given = tensors(&arguments.feed)?;
    let model = arguments.import.load(&arguments.model, &given)?;
    warn_if_untrained(&model);
    let names = if arguments.fetch.is_empty() {
        model.program.outputs().into_iter().map(Into::into).collect()
    } else {
        arguments.fetch.clone()
    };
    let fetches = Vec::from_iter(names.iter().map(String::as_str));
    if fetches.is_empty() {
        bail!("the model has no named outputs");
    }
    let mut program = model.program.for_evaluation();
    if let Some(loss) = &arguments.backward {
        program = model.program.without_optimizer()?.for_evaluation();
        // A fetch `X@GRAD` asks for the gradient of `X`, unless the model has a value of that very name.
        let missing = fetches.iter().filter(|&&name| program.type_of(name).is_err());
        let wanted: Vec<_> = missing.filter_map(|name| name.strip_suffix("@GRAD")).collect();
        differentiate(&mut program, loss, &wanted)?;
    }
    let feeds = feeds(&program, &model.scope, &given)?;
    // The rest of the model would keep the f32 weights alive.
    let mut scope = { model }.scope;
    let report =
        arguments.precision_report.then(|| conversion.measure(&program, &scope, &feeds, &fetches)).transpose()?;
    arguments.precision.apply(&mut program, &mut scope)?;
    report.into_iter().for_each(console::note);

    let mut executor = Executor::new().with_scope(scope).with_optimization(!arguments.no_optimize);
    if let Some(threads) = arguments.threads {
        executor = executor.with_threads(threads.into());
    }
    let run = |executor: &mut Executor| executor.run(&program, feeds.iter(), &fetches);
    let results = run(&mut executor)?;
    if arguments.profile {
        let (_, profile) = executor.profile(run)?;
        console::note(profile.without_lines().to_string().trim_end());
    }
    match &arguments.out {
        Some(path) => Ok(save_tensors(path, &flattened(fetches.into_iter().zip(&results))?)?),
        None => fetches
            .iter()
            .zip(&results)
            .try_for_each(|(name, tensor)| console::print(format_args!("{name}: {}\n", summary(tensor)?))),
    }
}

/// The names of the levels of a type, innermost first.
pub(crate) fn levels(ty: &Type) -> Vec<String> {
    let rows = ty.shape().first().map(ToString::to_string).unwrap_or_default();
    rows.rsplit('/').take(rows.matches('/').count()).map(Into::into).collect()
}

fn lengths_name(name: &str, depth: usize) -> String {
    format!("{name}{}", ".lengths".repeat(depth + 1))
}

/// Gives each ragged input its lengths, or those of another with the same level.
fn feeds(program: &Program, state: &Scope, given: &Scope) -> Result<Scope> {
    let mut feeds = Scope::new();
    let mut rest = given.clone();
    for (name, ty) in program.inputs() {
        let Some(mut tensor) = rest.remove(name) else { continue };
        for (depth, level) in levels(ty).iter().enumerate() {
            let sharing = program
                .inputs()
                .filter_map(|(other, ty)| Some(lengths_name(other, levels(ty).iter().position(|own| own == level)?)));
            let own = lengths_name(name, depth);
            let lengths = [own.clone()].into_iter().chain(sharing).find_map(|name| given.get(&name).ok());
            let lengths = lengths.filter(|lengths| lengths.dtype().is_integer());
            let lengths = lengths
                .with_context(|| format!("`{name}` is {ty}, and needs the integers `{own}`"))?
                .cast(DType::I64)?;
            let lengths: Vec<usize> = lengths
                .as_slice::<i64>()?
                .iter()
                .map(|&length| length.try_into())
                .collect::<Result<_, _>>()
                .with_context(|| format!("`{own}` has a negative length"))?;
            tensor = tensor.with_lengths(lengths).with_context(|| format!("`{own}`"))?;
            rest.remove(&own);
        }
        feeds.set(name, tensor);
    }
    // What has become a constant at import is left out. Any other name is an override of state, or a mistake.
    for (name, tensor) in rest.iter() {
        let is_constant = || {
            Executor::new().run(&program.pruned([name])?, rillgraph::NO_FEEDS, [name]).map(|[value]| value == *tensor)
        };
        if state.get(name).is_ok() || !is_constant().unwrap_or(false) {
            feeds.set(name, tensor.clone());
        }
    }
    Ok(feeds)
}

/// Stores each ragged result as its rows and its lengths, since the files have no sequence levels.
fn flattened<'a>(results: impl Iterator<Item = (&'a str, &'a Tensor)>) -> Result<Scope> {
    let mut flat = Scope::new();
    for (name, tensor) in results {
        flat.set(name, tensor.reshape(tensor.shape())?);
        for (depth, lengths) in tensor.lengths().into_iter().rev().enumerate() {
            flat.set(
                &lengths_name(name, depth),
                Tensor::new([lengths.len()], Vec::from_iter(lengths.iter().map(|&length| length as i64)))?,
            );
        }
    }
    Ok(flat)
}

/// The type and first elements, and for many their range and mean.
fn summary(tensor: &Tensor) -> Result<String> {
    let shown = format!("{tensor:?}");
    let numbers = tensor.cast(DType::F64)?;
    if !shown.ends_with("...]") || tensor.dtype() == DType::Complex64 {
        return Ok(shown);
    }
    let numbers = numbers.as_slice::<f64>()?;
    let [least, most] = [f64::min, f64::max].map(|pick| numbers.iter().copied().fold(f64::NAN, pick) as f32);
    Ok(format!(
        "{shown}\n  from {least} to {most}, mean {}",
        (numbers.iter().sum::<f64>() / numbers.len() as f64) as f32
    ))
}
