//! Ops that later opsets have dropped or redefined. Where only an attribute has become an input, the op's own row has
//! both.

use super::Node;
use super::activation::activated;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::formats::build::resample::{self, Alignment, Filter, Resize, Rounding, Scaling};
use crate::formats::build::{along, exact_shape, layout};
use crate::ir::{Dim, Var};
use crate::tensor::{DType, Scalar, Tensor};

table! { n;
    Upsample "mode=nearest|linear scales" => upsample(n)?;
    Resize(10) "mode=nearest|linear" => upsample(n)?;

    // These were experimental in ONNX, and ONNX Runtime still has them.
    Affine "alpha beta" => activated(n.x(0)?, "Affine", [n.float("alpha").or(Some(1.0)), n.float("beta")])?;
    ScaledTanh "alpha beta" => activated(n.x(0)?, "ScaledTanh", alpha_and_beta(n)?)?;
    ParametricSoftplus "alpha beta" => activated(n.x(0)?, "ParametricSoftplus", alpha_and_beta(n)?)?;
    Scale "scale" => n.x(0)? * n.float("scale").unwrap_or(1.0);
    ImageScaler "scale bias" => scale_image(n)?;
    Crop "border scale" => crop(n)?;
    DynamicSlice "" => n.as_op("Slice", n.inputs.clone())?;
}

fn alpha_and_beta(n: &Node<'_, '_, '_>) -> Result<[Option<f64>; 2]> {
    Ok([Some(n.required("alpha", n.float("alpha"))?), Some(n.required("beta", n.float("beta"))?)])
}

/// The first elements of the old and the new axis line up. The nearest element is the one below where an axis grows,
/// and the one above where it shrinks.
fn upsample<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let scales: Vec<f64> = match n.floats("scales") {
        Some(scales) => scales.iter().map(|&scale| scale.into()).collect_dyn(),
        None => n.known().numbers(n.x(1)?)?.into_iter().map(Scalar::real).collect_dyn(),
    };
    ensure!(scales.len() == x.ty().rank(), Format, "needs a scale for each axis of {}", x.ty());
    let sizes = |(axis, &scale)| Ok([x.dim(axis as isize), resample::scaled_size(x, axis, scale, DType::F32)?]);
    let sizes = scales.iter().enumerate().map(sizes).collect_dyn::<Result<Vec<_>>>()?;
    resample::order_of_axes(&sizes).into_iter().try_fold(x, |x, axis| {
        let nearest = Filter::Nearest(if scales[axis] < 1.0 { Rounding::Up } else { Rounding::Down });
        let resize = Resize {
            scaling: Scaling::Divide,
            precision: DType::F32,
            filter: if n.text("mode") == "linear" { Filter::Linear } else { nearest },
            alignment: Alignment::Starts,
            antialiases: false,
            excludes_outside: false,
        };
        resize.axis(x, axis, &sizes[axis][1], Some(scales[axis]))
    })
}

fn scale_image<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    exact_shape::<4>(x)?;
    let bias = n.required("bias", n.floats("bias"))?;
    let bias = n.g().constant(&Tensor::new([bias.len()], bias)?).cast(x.dtype());
    Ok(x * n.float("scale").unwrap_or(1.0) + along(bias, 1, 4))
}

/// `border` is what to take from the left, top, right and bottom. A `scale` is the height and width to keep instead.
fn crop<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let [_, _, height, width] = exact_shape(x)?;
    let [left, top, right, bottom] = n.counts("border")?[..] else {
        return Err(error!(Format, "`border` must have four sizes"));
    };
    let kept = match n.counts("scale")?[..] {
        [] => [height - top - bottom, width - left - right],
        [height, width] => [height, width].map(Dim::from),
        _ => return Err(error!(Format, "`scale` must have two sizes")),
    };
    Ok(layout::narrow(layout::narrow(x, 2, &top.into(), &kept[0]), 3, &left.into(), &kept[1]))
}
