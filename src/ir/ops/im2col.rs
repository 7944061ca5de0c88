//! What convolutions become, with channels last. These ops are added after gradients are taken.

use rillgraph_kernels::matmul::winograd::TERMS;

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::window::{describe, windowed_shape};
use super::{Conv, Factor, MatMul, OpDef, Reduction, Types, WindowAxis, exactly};
use crate::error::{Result, ensure, error};
use crate::ir::{Dim, Type};

/// Lays `[batch, spatial..., channels]` out as a matrix with a row for each position of a window, and
/// the channels under each tap side by side.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Im2col {
    pub(crate) window_axes: Vec<WindowAxis>,
}

impl OpDef for Im2col {
    fn name(&self) -> &'static str {
        "unfold"
    }

    fn attributes(&self) -> String {
        describe(&self.window_axes)
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::InnerAxes]),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        let mut positions = windowed_shape(&self.window_axes, x.shape(), 1)?;
        let width =
            self.window_axes.iter().fold(positions.remove(x.rank() - 1), |width, window_axis| width * window_axis.size);
        Ok([x.with_shape([Dim::product(&positions), width])].into())
    }
}

/// The adjoint of [`Im2col`]: adds each element of a matrix onto the pixel that it came from, in zeros of `shape`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Col2im {
    pub(crate) im2col: Im2col,
    pub(crate) shape: Vec<Dim>,
}

impl OpDef for Col2im {
    fn name(&self) -> &'static str {
        "refold"
    }

    fn attributes(&self) -> String {
        self.im2col.attributes()
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::InnerAxes]),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [matrix] = exactly(operands)?;
        let result = matrix.with_shape(&self.shape);
        ensure!(self.im2col.infer(&[&result])?[0] == *matrix, Type, "the matrix is not an unfolded {result}");
        Ok([result].into())
    }
}

/// A matmul whose left operand is the [`Im2col`] of its first operand, although that matrix is never stored.
///
/// If the right operand is a stack of matrices, each is for an equal share of the images.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Convolve {
    pub(crate) im2col: Im2col,
    pub(crate) matmul: MatMul,
    /// Whether the weights, or their gradient, have Winograd's terms in place of the taps.
    pub(crate) is_winograd: bool,
}

impl Convolve {
    /// The type of the matmul's left operand.
    pub(crate) fn left(&self, x: &Type, right: &Type) -> Result<Type> {
        let matrix = self.im2col.infer(&[x])?.remove(0);
        if let [groups, _, _] = right.shape() {
            let rows = matrix.shape()[0].divide(groups).ok_or_else(|| error!(Type, "the groups must be equal"))?;
            return Ok(matrix.with_shape([groups, &rows, &matrix.shape()[1]]));
        }
        Ok(if self.is_winograd { matrix.with_dim(1, x.shape()[x.rank() - 1].clone() * TERMS) } else { matrix })
    }
}

impl OpDef for Convolve {
    fn name(&self) -> &'static str {
        if self.is_winograd { "winograd" } else { "convolve" }
    }

    fn attributes(&self) -> String {
        format!("{} {}", self.im2col.attributes(), self.matmul.attributes()).trim().to_owned()
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::InnerAxes]).and_reduces(Reduction::Sum),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x, right] = exactly(operands)?;
        self.matmul.infer(&[&self.left(x, right)?, right])
    }
}

/// The [`Col2im`] of a matmul's result, although that matrix is never stored.
///
/// If the operands are stacks of matrices, each gives an equal share of the images.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConvolveTransposed {
    pub(crate) col2im: Col2im,
    pub(crate) matmul: MatMul,
}

impl OpDef for ConvolveTransposed {
    fn name(&self) -> &'static str {
        "convolve_transposed"
    }

    fn attributes(&self) -> String {
        format!("{} {}", self.col2im.attributes(), self.matmul.attributes()).trim().to_owned()
    }

    fn describe(&self) -> Description {
        Description { axes: AxisFlow::mixes([Mixed::InnerAxes, Mixed::Operand(1)]), ..self.col2im.describe() }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let product = self.matmul.infer(operands)?.remove(0);
        let (leading, cols) = product.shape().split_at(product.rank() - 1);
        self.col2im.infer(&[&product.with_shape([&Dim::product(leading), &cols[0]])])
    }
}

/// A convolution with a group for each channel and one output for each. Its weight is `[taps, channels]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Depthwise(pub(crate) Conv);

impl OpDef for Depthwise {
    fn name(&self) -> &'static str {
        match self.0.gives {
            Factor::Input => "depthwise_transpose",
            Factor::Weight => "depthwise_weight",
            Factor::Output => "depthwise",
        }
    }

    fn attributes(&self) -> String {
        describe(&self.0.window_axes)
    }

    fn describe(&self) -> Description {
        self.0.describe()
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [a, b] = exactly(operands)?;
        let Conv { gives, window_axes, groups, spatial, .. } = &self.0;
        let batch = if *gives == Factor::Input { b } else { a }.dim(0)?;
        let input = [std::slice::from_ref(batch), spatial, &[(*groups).into()]].concat();
        let weight =
            vec![window_axes.iter().map(|window_axis| window_axis.size).product::<usize>().into(), (*groups).into()];
        let shapes = [&input, &weight, &windowed_shape(window_axes, &input, 1)?].map(|shape| a.with_shape(shape));
        let result = &shapes[*gives as usize];
        ensure!(self.0.factors(&[a, b], result) == shapes.each_ref(), Type, "the shapes disagree");
        Ok([result.clone()].into())
    }
}
