//! Weights of fewer than 32 bits: their meaning as floats, and the forms that kernels read.

use rillgraph_kernels::matmul::narrow::{Format, Layout};
use rillgraph_kernels::matmul::packed_width;
use rillgraph_kernels::quantize::{Encoding, MAX_DEPTH};

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{OpDef, Transpose, Types, exactly};
use crate::error::{Result, ensure};
use crate::ir::{Dim, Type, Var};
use crate::tensor::DType;

/// The name of each encoding in the IR's text and in saved files.
pub(crate) const ENCODINGS: [(&str, Encoding); 4] = [
    ("int8", Encoding::Int8),
    ("int4", Encoding::Int4),
    ("affine4", Encoding::Affine4 { quantizes_left: false }),
    ("affine4_int8", Encoding::Affine4 { quantizes_left: true }),
];

pub(crate) fn encoding_name(encoding: Encoding) -> &'static str {
    ENCODINGS.iter().find(|(_, known)| *known == encoding).expect("each encoding has a name").0
}

fn format_name(format: Format) -> &'static str {
    match format {
        Format::F16 => "f16",
        Format::Bf16 => "bf16",
        Format::Bytes => "i8",
        Format::Encoded(encoding) => encoding_name(encoding),
    }
}

fn describe_reading_weights(failure: Failure) -> Description {
    Description {
        axes: AxisFlow::mixes([Mixed::Operand(0)]),
        failure,
        splitting: Splitting::Allowed,
        results: 1,
        halves: Halves::Kept,
    }
}

/// Gives the floats that `u32[rows, words]` encodes.
///
/// A matmul or convolution that sums along the encoded rows runs on an integer kernel, and quantises its other operand
/// to 8 bits, unless the encoding forbids that. Every other op sees plain floats.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Dequantize {
    pub(crate) encoding: Encoding,
    /// The shape of the result.
    pub(crate) shape: Vec<usize>,
    /// The axis of the result that the rows run over, and then the others in the order in which each row has them.
    pub(crate) order: Vec<usize>,
}

impl Dequantize {
    /// The sizes of the result's axes as they are stored.
    pub(crate) fn stored_shape(&self) -> Vec<usize> {
        self.order.iter().map(|&axis| self.shape[axis]).collect()
    }

    /// The encoded rows as the columns of a matmul's right operand.
    pub(crate) fn layout(&self) -> Layout {
        let stored = self.stored_shape();
        let depth = stored[1..].iter().fold(1, |depth: usize, &size| depth.saturating_mul(size));
        Layout { format: Format::Encoded(self.encoding), shape: [depth, stored[0]], is_transposed: true }
    }

    /// Its result, from the matrix of the decoded rows.
    pub(crate) fn rearranged<'g>(&self, rows: Var<'g>) -> Var<'g> {
        let stored = Vec::from_iter(self.stored_shape().into_iter().map(Dim::from));
        rows.reshaped(&stored).apply(Transpose { order: self.order.clone() }.inverse())
    }
}

impl OpDef for Dequantize {
    fn name(&self) -> &'static str {
        "dequantize"
    }

    fn attributes(&self) -> String {
        format!("encoding={} order={:?}", encoding_name(self.encoding), self.order)
    }

    fn describe(&self) -> Description {
        describe_reading_weights(Failure::Never)
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [words] = exactly(operands)?;
        let Self { encoding, shape, order } = self;
        let is_permutation = order.len() == shape.len() && (0..shape.len()).all(|axis| order.contains(&axis));
        ensure!(shape.len() >= 2 && is_permutation, Type, "{order:?} is no order of two or more axes {shape:?}");
        let [depth, rows] = self.layout().shape;
        ensure!((1..=MAX_DEPTH).contains(&depth), Type, "a row must have from 1 to {MAX_DEPTH} elements");
        let expected = [rows, encoding.row_words(depth)];
        let fits = words.dtype() == DType::U32 && words.fixed_shape().is_some_and(|own| own == expected);
        ensure!(fits, Type, "{shape:?} in {} needs u32{expected:?}, not {words}", encoding_name(*encoding));
        Ok([Type::new(DType::F32, shape.iter().copied())].into())
    }
}

/// Prepacks narrow weights. The result has a row of words for each panel. It is added after gradients are taken.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PackNarrow(pub(crate) Layout);

impl PackNarrow {
    /// The number of columns in a panel.
    pub(crate) fn panel_width() -> usize {
        packed_width(1)
    }

    pub(crate) fn result_shape(layout: Layout) -> [usize; 2] {
        [layout.shape[1].div_ceil(Self::panel_width()), layout.packed_words(1)]
    }
}

impl OpDef for PackNarrow {
    fn name(&self) -> &'static str {
        "pack"
    }

    fn attributes(&self) -> String {
        format!("{}{}", format_name(self.0.format), if self.0.is_transposed { " transposed" } else { "" })
    }

    fn describe(&self) -> Description {
        describe_reading_weights(Failure::Never)
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [_] = exactly(operands)?;
        Ok([Type::new(DType::U32, Self::result_shape(self.0))].into())
    }
}

/// Looks up rows of narrow weights by its second operand, and gives them as floats. It is added after gradients are
/// taken.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DecodeRows {
    /// The rows are its columns.
    pub(crate) layout: Layout,
    /// Whether the first operand is the result of [`PackNarrow`]. Otherwise it has encoded rows.
    pub(crate) is_packed: bool,
    /// Whether an index may be out of range, which fails the run.
    pub(crate) is_checked: bool,
}

impl OpDef for DecodeRows {
    fn name(&self) -> &'static str {
        "gather"
    }

    fn attributes(&self) -> String {
        format!("{}{}", format_name(self.layout.format), if self.is_packed { " packed" } else { "" })
    }

    fn describe(&self) -> Description {
        describe_reading_weights(if self.is_checked { Failure::OnValues } else { Failure::Never })
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [_, indices] = exactly(operands)?;
        let depth = Dim::from(self.layout.shape[0]);
        Ok([indices.with_shape(indices.shape().iter().chain([&depth])).with_dtype(DType::F32)].into())
    }
}

/// Quantises each row of a matrix of floats, as [`Encoding::Int8`]. It is added after gradients are taken.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct EncodeRows {
    /// The elements of a row.
    pub(crate) depth: usize,
}

impl OpDef for EncodeRows {
    fn name(&self) -> &'static str {
        "quantize"
    }

    fn describe(&self) -> Description {
        describe_reading_weights(Failure::Never)
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [floats] = exactly(operands)?;
        Ok([floats.with_dim(1, Encoding::Int8.row_words(self.depth)).with_dtype(DType::U32)].into())
    }
}
