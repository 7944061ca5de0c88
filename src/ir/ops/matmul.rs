//! Matrix multiplication, and prepacking its right operand.

use rillgraph_kernels::matmul::narrow::Format;
use rillgraph_kernels::matmul::packed_width;

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{Binary, Grad, OpDef, Reduction, Types, Vjp, exactly, require_same_dtype};
use crate::error::{Result, ensure, error};
use crate::ir::{Dim, Type, Var};
use crate::tensor::DType;

/// How the right operand of a matmul is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RightLayout {
    Plain,
    Transposed,
    /// As the result of [`Pack`] on a matrix with this many columns.
    Packed(usize),
    /// As the result of [`PackNarrow`](super::PackNarrow) on a matrix of this depth and these columns. The left operand
    /// is `f32`, or else `u8` for weights that are plain bytes, and the result is then `i32`.
    Narrow(Format, [usize; 2]),
}

/// Multiplies the matrices in the last two axes. Any axes before those are the same in both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MatMul {
    pub(crate) transpose_left: bool,
    pub(crate) right: RightLayout,
    /// Whether its operands may be rounded to `bf16`, on a CPU where that is faster. So may those of its gradients.
    pub(crate) allows_bf16: bool,
}

/// The attribute of a matmul or convolution that allows `bf16`.
pub(super) const ALLOWS_BF16: &str = "precision=bf16";

impl MatMul {
    pub(crate) const PLAIN: MatMul = MatMul::new(false, false);

    pub(crate) const fn new(transpose_left: bool, transpose_right: bool) -> Self {
        let right = if transpose_right { RightLayout::Transposed } else { RightLayout::Plain };
        Self { transpose_left, right, allows_bf16: false }
    }

    /// The same matmul, with its operands transposed as given.
    pub(crate) fn transposing(self, left: bool, right: bool) -> Self {
        Self { allows_bf16: self.allows_bf16, ..Self::new(left, right) }
    }

    pub(crate) fn is_prepacked(self) -> bool {
        matches!(self.right, RightLayout::Packed(_) | RightLayout::Narrow(..))
    }

    /// Whether it multiplies bytes to sums of `i32`.
    pub(crate) fn is_of_bytes(self) -> bool {
        matches!(self.right, RightLayout::Narrow(Format::Bytes, _))
    }

    /// The axes of a right operand of rank 2 that hold its depth and its columns.
    pub(crate) fn right_axes(self) -> [usize; 2] {
        if self.right == RightLayout::Transposed { [1, 0] } else { [0, 1] }
    }

    /// The shapes of the two matrices as they are multiplied. Both have rank 2 or more.
    pub(crate) fn shapes(self, a: &Type, b: &Type) -> [[Dim; 2]; 2] {
        let matrix = |ty: &Type, transposed: bool| {
            let [rows, cols] = [2, 1].map(|back| ty.shape()[ty.rank() - back].clone());
            if transposed { [cols, rows] } else { [rows, cols] }
        };
        let [depth, cols] = matrix(b, self.right == RightLayout::Transposed);
        let right = match self.right {
            RightLayout::Plain | RightLayout::Transposed => [depth, cols],
            RightLayout::Packed(cols) => [depth, cols.into()],
            RightLayout::Narrow(_, shape) => shape.map(Dim::from),
        };
        [matrix(a, self.transpose_left), right]
    }
}

impl OpDef for MatMul {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn attributes(&self) -> String {
        let transpose = match (self.transpose_left, self.right == RightLayout::Transposed) {
            (false, false) => "",
            (true, false) => "transpose=left",
            (false, true) => "transpose=right",
            (true, true) => "transpose=both",
        };
        format!("{transpose} {}", if self.allows_bf16 { ALLOWS_BF16 } else { "" }).trim().to_owned()
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::reduces(Reduction::Sum),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [a, b] = exactly(operands)?;
        if !matches!(self.right, RightLayout::Narrow(..)) {
            require_same_dtype(a, b)?;
        }
        Binary::Mul.infer(&[a, a])?;
        ensure!(a.rank() >= 2 && b.rank() == a.rank(), Type, "needs matrices, or equal stacks of them");
        let batch = &a.shape()[..a.rank() - 2];
        ensure!(b.shape().starts_with(batch), Type, "the axes before the matrices differ");
        let [[rows, depth], [right_depth, cols]] = self.shapes(a, b);
        if depth != right_depth {
            let error = error!(Type, "cannot contract {depth} columns with {right_depth} rows");
            let hint = "the shapes agree if the right operand is transposed";
            return Err(if depth == cols { error.hint(hint) } else { error });
        }
        let dtype = if self.is_of_bytes() { DType::I32 } else { a.dtype() };
        Ok([a.with_shape(batch.iter().chain([&rows, &cols])).with_dtype(dtype)].into())
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, operand: usize) -> Grad<'g> {
        let (a, _, dy) = cx.parts();
        let b = cx.operands[1];
        let ta = self.transpose_left;
        let tb = self.right == RightLayout::Transposed;
        let matmul = |x: Var<'g>, tx, y, ty| x.apply_with(self.transposing(tx, ty), y);
        Grad::Whole(match operand {
            0 if ta => matmul(b, tb, dy, true),
            0 => matmul(dy, false, b, !tb),
            _ if tb => matmul(dy, true, a, ta),
            _ => matmul(a, !ta, dy, false),
        })
    }
}

/// Prepacks the right operand of a matmul in the layout that the kernel reads, so that many matmuls can share
/// that work. Only a matmul can read the result. It is added after gradients are taken.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pack {
    pub(crate) transposed: bool,
}

impl OpDef for Pack {
    fn name(&self) -> &'static str {
        "pack"
    }

    fn attributes(&self) -> String {
        if self.transposed { "transposed" } else { "" }.to_owned()
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::Operand(0)]),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [b] = exactly(operands)?;
        let Some(&[rows, cols]) = b.fixed_shape().as_deref() else {
            return Err(error!(Type, "expected a matrix of fixed shape"));
        };
        let [depth, cols] = if self.transposed { [cols, rows] } else { [rows, cols] };
        Ok([b.with_shape([depth, packed_width(cols)])].into())
    }
}
