//! Running the kernel of a custom op on the interpreter's arrays.

use super::array::{Array, to_array};
use super::env::Env;
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::Type;
use crate::ir::ops::{Custom, OpDef};
use crate::tensor::{Tensor, TensorMut, TensorRef};

pub(super) fn run(env: &Env<'_>, custom: &Custom, x: &[&Array], types: &[&Type]) -> Result<Vec<Array>> {
    let env = Env { in_f64: env.in_f64 && custom.op.supports_f64(), ..*env };
    let tensor =
        |(array, ty): (&&Array, &&Type)| Tensor::from_scalars(env.dtype(ty), array.shape(), &mut array.iter().copied());
    let inputs = x.iter().zip(types).map(tensor).collect_dyn::<Result<Vec<_>>>()?;
    let levels = custom.sequence_levels(types);
    let offsets: Vec<Vec<_>> =
        levels.iter().map(|own| own.iter().map(|it| env.offsets(it)).collect_dyn()).collect_dyn();
    let offsets: Vec<Vec<&[usize]>> = offsets.iter().map(|own| own.iter().map(|it| &**it).collect_dyn()).collect_dyn();
    let inputs = inputs.iter().zip(&offsets).map(|(tensor, offsets)| TensorRef {
        dtype: tensor.dtype(),
        shape: tensor.shape(),
        offsets,
        bytes: tensor.as_bytes(),
    });

    let result_types = custom.infer(types)?;
    let shapes: Vec<_> = result_types.iter().map(|ty| env.shape(ty)).collect_dyn();
    let results = result_types.iter().zip(&shapes).map(|(ty, shape)| Tensor::zeros(env.dtype(ty), shape));
    let mut results = results.collect_dyn::<Result<Vec<_>>>()?;
    let views = results.iter_mut().zip(&shapes);
    let views = views.map(|(tensor, shape)| TensorMut { dtype: tensor.dtype(), shape, bytes: tensor.bytes_mut() });
    if !custom.is_rowwise() || shapes[0][0] > 0 {
        custom.run(&inputs.collect_dyn::<Vec<_>>(), &mut views.collect_dyn::<Vec<_>>())?;
    }
    Ok(results.iter().map(to_array).collect_dyn())
}
