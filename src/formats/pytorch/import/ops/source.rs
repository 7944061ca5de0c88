//! Operators that make tensors from sizes, convert them, and ask for their sizes.

use super::Node;
use crate::error::Result;
use crate::formats::build::{self, iota, item, shape, size};
use crate::ir::{Type, Var};
use crate::tensor::DType;

table! { n;
    "zeros empty new_zeros new_empty zeros_like empty_like zero" "size dtype" => n.g().fill(ty(n)?, 0.0);
    "empty_strided new_empty_strided empty_permuted" "size stride physical_layout dtype" => n.g().fill(ty(n)?, 0.0);
    "ones new_ones ones_like" "size dtype" => n.g().fill(ty(n)?, 1.0);
    "full new_full full_like" "size fill_value dtype" => filled(n, "fill_value")?;
    "fill" "value" => filled(n, "value")?;
    "copy" "src" => filled(n, "src")?;
    "scalar_tensor" "s dtype" => n.y()?;
    "arange" "start end step dtype" => arange(n)?;
    "linspace" "start end steps dtype" => linspace(n)?;
    "logspace" "start end steps base dtype" => n.g().fill("f64[]", n.real("base").unwrap_or(10.0)).pow(linspace(n)?);
    "eye" "n m dtype" => iota(n.g(), &n.size("n")?).unsqueeze(1).equal(iota(n.g(), &n.size(if n.has("m") { "m" } else { "n" })?));
    "one_hot" "num_classes" => one_hot(n)?;

    // The cast to the recorded dtype does the work.
    "to type_as contiguous lift_fresh resolve_conj resolve_neg" "dtype other copy" ViewIfAble => n.x()?;
    "_to_copy clone lift_fresh_copy" "dtype" => n.x()?;
    "alias" "" View => n.x()?;
    "detach" "" View => if build::complex::is_differentiable(n.x()?) { n.x()?.stop_gradient() } else { n.x()? };

    "sym_size" "dim" => size(n.g(), &n.x()?.dim(n.axis("dim", 0)? as isize));
    "sym_numel" "" => size(n.g(), &n.x()?.ty().count());
    "item _local_scalar_dense" "" => number(item(n.x()?));
}

/// That of the result, whose sizes are given or those of the first argument.
pub(super) fn ty(n: &Node<'_, '_, '_>) -> Result<Type> {
    Ok(Type::new(n.dtype()?, if n.has("size") { n.sizes("size") } else { shape(n.x()?) }))
}

fn filled<'g>(n: &Node<'_, '_, 'g>, name: &str) -> Result<Var<'g>> {
    let ty = ty(n)?;
    let value = n.converted(n.get(name), name, n.dtype()?)?;
    Ok(build::fit(value, ty.shape()))
}

/// In the dtype that Python has for its kind.
fn number(x: Var<'_>) -> Var<'_> {
    match x.dtype() {
        dtype if dtype.is_float() => x.stop_gradient().cast(DType::F64),
        dtype if dtype.is_integer() => x.cast(DType::I64),
        _ => x,
    }
}

fn arange<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let given = [("start", 0.0), ("end", 0.0), ("step", 1.0)]
        .map(|(name, usual)| n.optional(name).unwrap_or_else(|| n.g().fill("i64[]", usual)));
    let dtype = if given.iter().any(|it| it.dtype().is_float()) { DType::F64 } else { DType::I64 };
    Ok(build::range(n.known(), given.map(|it| it.cast(dtype))))
}

fn linspace<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let (steps, [start, end]) =
        (n.size("steps")?, [n.tensor("start")?, n.tensor("end")?].map(|it| it.cast(DType::F64)));
    let gaps = (size(n.g(), &steps) - 1.0).maximum(1.0).cast(DType::F64);
    Ok(iota(n.g(), &steps).cast(DType::F64) * (end - start) / gaps + start)
}

fn one_hot<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let given = n.sizes("num_classes").pop().filter(|classes| classes.number() != Some(-1));
    Ok(n.x()?.one_hot(given.map_or_else(|| n.x().map(|x| (x.max() + 1.0).to_size("classes")), Ok)?))
}
