//! Computing the narrow form of a weight.

use rillgraph_kernels::Isa;
use rillgraph_kernels::quantize::Encoding;
use rustc_hash::FxHashMap;

use super::Precision;
use super::survey::Weight;
use crate::error::Result;
use crate::exec::{Executor, NO_FEEDS, Scope, require_state};
use crate::ir::view::Value;
use crate::ir::{Guard, Program, Var, Vars};
use crate::tensor::{DType, Permutation, Tensor, elements};

impl Precision {
    pub(super) fn encoding(self) -> Option<Encoding> {
        match self {
            Self::F32 | Self::Bf16 => None,
            Self::Int8 => Some(Encoding::Int8),
            Self::Int4 => Some(Encoding::Int4),
        }
    }
}

/// Gives a weight its narrow form if it is to have one, or else the reason why its elements do not allow that.
pub(super) fn convert(weight: &mut Weight<'_>, program: &Program, scope: &Scope) -> Result<()> {
    if weight.storage == Precision::F32 {
        return Ok(());
    }
    let stored = value_of(weight, program, scope)?;
    let floats = if stored.dtype() == DType::F32 { stored } else { stored.cast(DType::F32)? };
    if weight.is_looked_up && is_positional_encoding(weight, program, &floats)? {
        weight.reason_kept = Some("not learned");
        return Ok(());
    }
    weight.converted = match weight.storage.encoding() {
        Some(encoding) => encoded(encoding, &floats, &weight.order)?,
        None => {
            let halves = floats.cast(DType::BF16)?;
            let is_finite = halves.as_slice::<half::bf16>()?.iter().all(|half| half.is_finite());
            is_finite.then(|| halves.into_loaded()).transpose()?
        }
    };
    weight.reason_kept = weight.converted.is_none().then_some("not finite, or too large");
    Ok(())
}

/// Whether a frozen table looks like the sines and cosines of positions: those of position zero come first, and its greatest
/// magnitude is about one. A saved model does not record that its importer has found such a table not to be learned.
fn is_positional_encoding(weight: &Weight<'_>, program: &Program, table: &Tensor) -> Result<bool> {
    let floats: &[f32] = table.as_slice()?;
    Ok(program.graph.interface.frozen.contains(weight.name)
        && floats[..floats.len() / table.shape()[0]].iter().all(|&x| x == 0.0 || x == 1.0)
        && (0.999..=1.0).contains(&floats.iter().fold(0.0, |greatest, x| x.abs().max(greatest))))
}

fn encoded(encoding: Encoding, floats: &Tensor, order: &[usize]) -> Result<Option<Tensor>> {
    let isa = Isa::available().next().expect("every CPU has one");
    let permutation =
        Permutation { element_size: size_of::<f32>(), shape: floats.shape().to_vec(), order: order.to_vec() };
    let permuted = (!order.is_sorted()).then(|| permutation.apply(isa, floats.as_bytes()));
    let matrix: &[f32] = elements(permuted.as_deref().unwrap_or(floats.as_bytes()));
    let rows = floats.shape()[order[0]];
    encoding.encode(isa, matrix, matrix.len() / rows).map(|words| Tensor::from_words(rows, &words)).transpose()
}

fn value_of(weight: &Weight<'_>, program: &Program, scope: &Scope) -> Result<Tensor> {
    if let Some(stored) = scope.find(weight.name).filter(|_| weight.value.producer().is_none()) {
        require_state(weight.name, weight.value.ty(), stored, false)?;
        return Ok(stored.peek());
    }
    // With the same seed and names, state that the scope lacks gets the value that the program would give it.
    let mut own = Program::with_seed(program.graph.interface.seed);
    let handle = own.guard(|g| copy(g, program, &weight.value).handle())?;
    let sources = weight.sources.iter().filter_map(|name| Some((name, scope.find(name)?.peek())));
    let [value] = Executor::new().with_threads(1).with_scope(sources.collect()).run(&own, NO_FEEDS, [handle])?;
    Ok(value)
}

/// Builds a value of `program` that depends on no input, with the state that it needs.
fn copy<'g>(g: &'g Guard, program: &Program, value: &Value<'_>) -> Var<'g> {
    let mut copies: FxHashMap<Value<'_>, Var<'g>> = FxHashMap::default();
    let mut pending = vec![value.clone()];
    while let Some(next) = pending.pop() {
        if copies.contains_key(&next) {
            continue;
        }
        let Some(node) = next.producer() else {
            let name = next.name().expect("state has a name");
            let kind = program.graph.interface.declarations[name].kind.clone();
            copies.insert(next.clone(), g.declare(name.to_owned(), Ok(next.ty().clone()), kind));
            continue;
        };
        match node.operands().iter().map(|operand| copies.get(operand).copied()).collect::<Option<Vars<'g>>>() {
            Some(operands) => {
                let results = g.at(&node.node.origin, || g.emit(node.node.op.clone(), &operands));
                copies.extend(node.results().into_iter().zip(results));
            }
            None => pending.extend([next].into_iter().chain(node.operands())),
        }
    }
    copies[value]
}
