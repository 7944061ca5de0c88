//! Looking up a program's inputs and state by position, and checking tensors against them.

use crate::error::{Result, ensure};
use crate::ir::{Dim, Graph, Kind, Type};
use crate::origin::Origin;
use crate::tensor::Tensor;

/// An input or a piece of state. A run refers to one by its *position* among the program's declarations.
#[derive(Clone, Copy)]
pub(crate) struct Declared<'a> {
    pub(crate) name: &'a str,
    pub(crate) ty: &'a Type,
    pub(crate) is_input: bool,
    /// The user's line that declared it.
    pub(crate) origin: &'a Origin,
}

impl<'a> Declared<'a> {
    pub(crate) fn at(graph: &'a Graph, position: usize) -> Self {
        let (name, declaration) = graph.interface.declarations.get_index(position).expect("a valid position");
        Self {
            name,
            ty: &graph.block.types[declaration.value],
            is_input: declaration.kind == Kind::Input,
            origin: &declaration.origin,
        }
    }
}

/// Whether a tensor has the dtype of `ty`. With `any_float`, one float dtype may stand for another.
pub(super) fn dtype_fits(ty: &Type, tensor: &Tensor, any_float: bool) -> bool {
    ty.dtype() == tensor.dtype() || (any_float && ty.dtype().is_float() && tensor.dtype().is_float())
}

/// Fails unless a tensor can be the value of the state `name`, which is declared with the type `ty`.
pub(crate) fn require_state(name: &str, ty: &Type, tensor: &Tensor, any_float: bool) -> Result<()> {
    let fits = dtype_fits(ty, tensor, any_float)
        && tensor.offsets().is_empty()
        && ty.shape().iter().map(Dim::fixed).eq(tensor.shape().iter().copied().map(Some));
    ensure!(fits, State, "`{name}` is declared as {ty}, but its value is {}", tensor.describe());
    Ok(())
}
