//! From a program to the source of a `torch.nn.Module`.

mod body;
mod idioms;
mod ops;
mod python;
mod weights;
mod window;

use std::path::Path;

use rustc_hash::FxHashSet;

use self::body::{Body, Writer};
use self::python::{Expr, quoted, tuple};
use self::weights::Weights;
use crate::data::files::{safetensors, whole};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::Model;
use crate::formats::dense::Dense;
use crate::ir::{Node, Op, Value};

/// Writes a Python file, and the weights beside it with the extension `safetensors`.
///
/// The file's `load()` gives a module whose `forward` takes the program's inputs in order, and returns a tuple of its
/// [outputs](crate::Program::outputs). Ragged values have their lengths after them, as in [`onnx::save`]. An op that
/// has no PyTorch form is an error of kind [`Unsupported`](crate::ErrorKind::Unsupported).
///
/// Weights that the model lacks get fresh values from their initializers, unless you have refused that with
/// [`Model::strict`].
///
/// [`onnx::save`]: crate::formats::onnx::save
pub fn save_source(path: impl AsRef<Path>, model: &Model) -> Result<()> {
    let path = path.as_ref();
    let beside = path.with_extension("safetensors");
    ensure!(path != beside, Config, "{} is the name for the weights, so the source needs another", path.display());
    // PyTorch's attention is causal or has a mask, but not both.
    let is_whole =
        |node: &Node| matches!(&node.op, Op::Attention(op) if node.operands.len() <= if op.is_causal { 3 } else { 4 });
    let dense = Dense::new(model, true, is_whole)?;
    let mut writer = Writer::new(Weights::new(&dense.weights));
    let forward = forward(&dense, &mut writer)?;
    let [inputs, outputs] =
        [&dense.inputs, &dense.outputs].map(|named| tuple(named.iter().map(|(name, _)| quoted(name))));
    let source = format!(
        include_str!("module.py.in"),
        inputs = inputs,
        outputs = outputs,
        helpers = writer.weights.helpers() + &writer.helpers.iter().copied().collect_dyn::<String>(),
        base = writer.weights.base_class(),
        init = indented(&writer.weights.statements()),
        forward = forward
    );
    whole::replace(&beside, &safetensors::Layout::new(writer.weights.tensors(), &[])?.parts())?;
    whole::replace(path, &[source.as_bytes()])
}

/// As the body of a method.
fn indented(lines: &[String]) -> String {
    lines.iter().map(|line| format!("        {line}\n")).collect_dyn()
}

fn forward(dense: &Dense, writer: &mut Writer) -> Result<String> {
    let block = &dense.block;
    let mut params = dense.block.table(None);
    let mut signature = vec!["self".to_owned()];
    for (name, value) in &dense.inputs {
        let name = writer.names.fresh(name);
        writer.take_sizes(&name, &block.types[*value]);
        signature.push(format!("{name}: Tensor"));
        params[*value] = Some(Expr::atom(name));
    }
    let mut labels = dense.names.clone();
    for (name, value) in dense.outputs.iter().rev() {
        labels[*value] = Some(name.clone());
    }
    for weight in dense.weights.iter() {
        params[weight.value] = Some(writer.weights.reference(&weight.names[0]));
    }
    let statistics: FxHashSet<Value> =
        dense.weights.iter().filter(|it| it.is_trained != Some(true)).map(|it| it.value).collect_dyn();

    let params = block.params.iter().map(|&param| params[param].clone().unwrap_or_else(|| Expr::atom("None")));
    let (lines, results) = Body::new(writer, block, &labels, &statistics).write(params.collect_dyn())?;
    let (outputs, updates) = results.split_at(dense.outputs.len());
    let mut lines = [writer.size_statements(), lines].concat();

    let targets = dense.weights.iter().filter(|weight| weight.update.is_some());
    let updates: Vec<_> =
        targets.zip(updates).map(|(it, update)| (writer.weights.reference(&it.names[0]), update)).collect_dyn();
    let is_modal = !updates.is_empty() && block.any_op(&|op| matches!(op, Op::Training(_)));
    lines.extend(is_modal.then(|| "if self.training:".to_owned()));
    let indent = if is_modal { "    " } else { "" };
    lines.extend(
        updates.iter().map(|(target, update)| format!("{indent}{target} = {}", update.method("detach", []))).as_dyn(),
    );
    lines.push(format!("return {}", tuple(outputs)));
    Ok(format!("def forward({}) -> tuple[Tensor, ...]:\n{}", signature.join(", "), indented(&lines)))
}
