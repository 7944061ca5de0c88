//! From a program to an ONNX model.

mod dtypes;
mod functions;
mod graph;
mod loops;
mod ops;
mod suppression;
mod window;

use std::path::Path;

use prost::Message;
use rustc_hash::FxHashSet;

use self::graph::{Builder, Names, Scope, value_info};
use super::{proto, tensor};
use crate::data::files::whole;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::Model;
use crate::formats::dense::Dense;
use crate::tensor::DType;

/// The opset that is written, and the IR version that came with it.
const USUAL: (i64, i64) = (19, 9);
/// Likewise for a model that needs `BitCast`, `CumProd` or `DFT`.
const RECENT: (i64, i64) = (26, 13);

/// Writes the [outputs](crate::Program::outputs) of a model's program,
/// [for evaluation](crate::Program::for_evaluation), atomically. To choose them, [prune](crate::Program::pruned) it.
///
/// **ONNX has no state.** Every [`assign`](crate::Guard::assign) is dropped, even if an output reads that state, which
/// then keeps its saved value; [`dropped_updates`](crate::Program::dropped_updates) lists such state. Weights that the
/// model lacks get fresh values from their initializers, unless you have refused that with [`Model::strict`].
///
/// A ragged value `x` becomes its rows, `x`, and the `i64` vector `x.lengths`, with `x.lengths.lengths` for a further
/// level. An input has those only for levels that no earlier one has. An op that has no ONNX form is an error of
/// kind [`Unsupported`](crate::ErrorKind::Unsupported).
pub fn save(path: impl AsRef<Path>, model: &Model) -> Result<()> {
    whole::replace(path.as_ref(), &[&to_bytes(model)?])
}

/// The contents of the file that [`save`] writes.
pub fn to_bytes(model: &Model) -> Result<Vec<u8>> {
    let dense = Dense::new(model, false, |_| false)?;
    let names = Names::new(&dense);
    let mut builder = Builder::new(&names, Scope::default());
    let block = &dense.block;
    let mut params = dense.block.table(String::new());
    for (name, value) in &dense.inputs {
        params[*value] = name.clone();
        builder.take_sizes(name, &block.types[*value]);
    }
    for weight in dense.weights.iter() {
        params[weight.value] = weight.names[0].clone();
    }
    let results = builder.block(
        block,
        block.params.iter().map(|&param| params[param].clone()).collect_dyn(),
        Some(&dense.names),
    )?;

    for (name, value) in dense.inputs.iter().chain(&dense.outputs) {
        ensure!(
            block.types[*value].dtype() != DType::Complex64,
            Unsupported,
            "`{name}` is complex, which has no ONNX form"
        );
    }
    let mut outputs: Vec<proto::ValueInfo> = Vec::new();
    let mut output_names = FxHashSet::default();
    for ((name, value), result) in dense.outputs.iter().zip(results) {
        if output_names.insert(name) {
            builder.rename(&result, name);
            outputs.push(value_info(name, &block.types[*value]));
        }
    }
    let (version, ir_version) = if names.needs_recent_opset.get() { RECENT } else { USUAL };
    let graph = proto::Graph {
        initializers: dense.weights.iter().map(|weight| tensor::write(&weight.names[0], &weight.tensor)).collect_dyn(),
        inputs: dense.inputs.iter().map(|(name, value)| value_info(name, &block.types[*value])).collect_dyn(),
        ..builder.finish(Vec::new(), outputs)
    };
    let model = proto::Model {
        ir_version,
        producer: "rillgraph".to_owned(),
        graph: Some(graph),
        opsets: vec![proto::Opset { domain: Some(String::new()), version }],
        metadata: model
            .metadata
            .iter()
            .map(|(key, value)| proto::Pair { key: key.clone(), value: value.clone() })
            .collect_dyn(),
        functions: Vec::new(),
    };
    let len = model.encoded_len();
    ensure!(
        i32::try_from(len).is_ok(),
        Unsupported,
        "the model has {len} bytes, and an ONNX file holds less than 2 GiB"
    );
    Ok(model.encode_to_vec())
}
