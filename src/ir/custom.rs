//! What a user writes to add an op, and the registry through which files find such ops.

use std::sync::{Arc, PoisonError, RwLock};

use super::{Type, Var};
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::tensor::{TensorMut, TensorRef};

/// Any error that a [`CustomOp`] reports. Its text becomes part of an [`Error`](crate::Error).
pub type OpError = Box<dyn std::error::Error + Send + Sync>;

/// An op with a kernel of your own. [`Guard::custom`](crate::Guard::custom) adds it to a program.
///
/// The kernel must be a pure function of its inputs. It may be run on any thread, once for many runs if its inputs
/// stay the same, twice in a recompute scope, or not at all if nothing needs its results.
pub trait CustomOp: Send + Sync + 'static {
    /// The name under which it is printed and saved, of letters, digits, `_` and `.`.
    fn name(&self) -> &'static str;

    /// Its settings as text, if it has any. They are printed and saved with the name, so that a file finds the
    /// [registered](register) op that has the same settings.
    fn attributes(&self) -> String {
        String::new()
    }

    /// The types of its results, or why it cannot take these inputs. Their sizes must be numbers, or be made of the
    /// sizes of the inputs. This is called again whenever a pass moves the op.
    fn infer(&self, inputs: &[Type]) -> Result<Vec<Type>, OpError>;

    /// Computes the results, which begin as zeros. An error or a panic fails the run, which then changes nothing.
    fn run(&self, inputs: &[TensorRef<'_>], results: &mut [TensorMut<'_>]) -> Result<(), OpError>;

    /// Builds the gradient of each input from that of each result. An input that gets `None` has a gradient of zero.
    ///
    /// The default has no gradient at all, so that `append_backward` fails if the op is on the way to the loss.
    fn gradient<'g>(
        &self,
        inputs: &[Var<'g>],
        results: &[Var<'g>],
        result_gradients: &[Var<'g>],
    ) -> Option<Vec<Option<Var<'g>>>> {
        _ = (inputs, results, result_gradients);
        None
    }

    /// If the op is row-wise, how many of its leading inputs have a row for each row of its results. The default is 0.
    ///
    /// Row `i` of each result, and of the gradients of those inputs, must then depend only on row `i` of those
    /// inputs, and on all of the others, such as weights. The kernel is given any run of rows, without sequence
    /// offsets. Only a row-wise op is split over threads, and can be in a `dynamic_rnn` or on a part of a batch.
    fn rowwise_inputs(&self) -> usize {
        0
    }

    /// Whether the kernel also works if all its float inputs and results are `f64`, whatever their types say.
    /// [`GradientCheck`](crate::GradientCheck) is then as strict as it is for other ops. The default is false.
    fn supports_f64(&self) -> bool {
        false
    }
}

static REGISTRY: RwLock<Vec<Arc<dyn CustomOp>>> = RwLock::new(Vec::new());

/// Lets programs that use `op` be loaded, deserialised and parsed in this process. It replaces any registered op that
/// has the same name and attributes. Building and running a program need no registration.
pub fn register(op: impl CustomOp) {
    let (name, attributes) = (op.name(), op.attributes());
    let mut registry = REGISTRY.write().unwrap_or_else(PoisonError::into_inner);
    registry.retain(|known| known.name() != name || known.attributes() != attributes);
    registry.push(Arc::new(op));
}

/// The registered op with this name and these attributes.
pub(crate) fn registered(name: &str, attributes: &str) -> Result<Arc<dyn CustomOp>> {
    let registry = REGISTRY.read().unwrap_or_else(PoisonError::into_inner);
    let namesakes: Vec<_> = registry.iter().filter(|op| op.name() == name).collect_dyn();
    if let Some(&op) = namesakes.iter().find(|op| op.attributes() == attributes) {
        return Ok(Arc::clone(op));
    }
    let settings = if attributes.is_empty() { String::new() } else { format!(" with the attributes {attributes:?}") };
    let mut error = error!(Unsupported, "the custom op `{name}`{settings} is not registered");
    for op in namesakes {
        error = error.note(format!("one with the attributes {:?} is", op.attributes()));
    }
    Err(error.hint("call `rillgraph::extend::register` with it first"))
}
