//! What the compiler must know about an op beyond its types.
//!
//! Every op fills in a [`Description`]. It has no defaults, because for most fields the answer that looks harmless
//! gives wrong results without a word: mixed sequences, state written by a failed run, or a data race.

use super::Reduction;
use crate::tensor::DType;

/// Whether a dtype has the tuned kernels for convolution, pooling and attention, and matmuls with prepacked weights and
/// epilogues.
///
/// Passes and lowering ask this function, and nothing else, before they choose one of those kernels.
pub(crate) fn has_fast_kernels(dtype: DType) -> bool {
    dtype == DType::F32
}

/// The facts about an op that passes and the executor rely on.
#[derive(Clone, Debug)]
pub(crate) struct Description {
    pub(crate) axes: AxisFlow,
    pub(crate) failure: Failure,
    pub(crate) splitting: Splitting,
    /// The number of results.
    pub(crate) results: usize,
    pub(crate) halves: Halves,
}

/// How the result of an op depends on positions along the axes of its operands.
///
/// This decides whether the op can run on a part of an axis: on some of the sequences in a scan, or on one
/// replica's part of a batch.
#[derive(Clone, Debug)]
pub(crate) struct AxisFlow {
    /// The axes and sizes that the op must see whole. It treats each position along any other axis separately.
    mixed: Vec<Mixed>,
    /// If the op reduces over axes that its result lacks, how the results for parts of such an axis are combined.
    pub(crate) reduction: Option<Reduction>,
}

/// Axes or sizes that an op must see whole.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Mixed {
    /// This axis of every operand.
    Axis(usize),
    /// The last axis of every operand.
    LastAxis,
    /// All axes but the first, of every operand.
    InnerAxes,
    /// One axis of one operand.
    OperandAxis { operand: usize, axis: usize },
    /// All axes but the first, of this operand.
    OperandInnerAxes(usize),
    /// All axes of this operand.
    Operand(usize),
    /// The size with this index among the op's [own sizes](super::Op::dims).
    Size(usize),
    /// All of the op's own sizes.
    Sizes,
}

impl AxisFlow {
    /// For an op that treats each position along every axis separately, such as an elementwise op or a transpose.
    pub(crate) const INDEPENDENT: AxisFlow = AxisFlow { mixed: Vec::new(), reduction: None };

    /// For an op that must see some axes or sizes whole, such as the axis of a cumulative sum.
    pub(crate) fn mixes(mixed: impl Into<Vec<Mixed>>) -> Self {
        Self { mixed: mixed.into(), reduction: None }
    }

    /// For an op that reduces over the axes that its result lacks, such as a sum or a matmul.
    pub(crate) fn reduces(reduction: Reduction) -> Self {
        Self::INDEPENDENT.and_reduces(reduction)
    }

    /// Adds that the op reduces over those of its other axes that its result lacks.
    pub(crate) fn and_reduces(self, reduction: Reduction) -> Self {
        Self { reduction: Some(reduction), ..self }
    }

    /// Whether the op must see all of an axis of an operand, which has `rank` axes.
    pub(crate) fn mixes_axis(&self, operand: usize, axis: usize, rank: usize) -> bool {
        self.mixed.iter().any(|&mixed| match mixed {
            Mixed::Axis(mixed_axis) => axis == mixed_axis,
            Mixed::LastAxis => axis + 1 == rank,
            Mixed::InnerAxes => axis > 0,
            Mixed::OperandAxis { operand: mixed_operand, axis: mixed_axis } => {
                operand == mixed_operand && axis == mixed_axis
            }
            Mixed::OperandInnerAxes(mixed_operand) => operand == mixed_operand && axis > 0,
            Mixed::Operand(mixed_operand) => operand == mixed_operand,
            Mixed::Size(_) | Mixed::Sizes => false,
        })
    }

    /// Whether the op needs the full value of the size with this index among its own sizes.
    pub(crate) fn mixes_size(&self, index: usize) -> bool {
        self.mixed.iter().any(|&mixed| matches!(mixed, Mixed::Sizes) || matches!(mixed, Mixed::Size(i) if i == index))
    }
}

/// Whether an op can fail once it has begun. A plan writes state only after the last op that can.
///
/// Checks on sizes do not count. They are [requirements](super::OpDef::requirements), which a run checks first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Failure {
    Never,
    /// It can run out of memory or lose another process, whatever its operands hold.
    OnResources,
    /// Some values of its operands fail the run, such as an index out of range.
    OnValues,
}

/// Whether several threads can each compute a part of an op's results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Splitting {
    /// Every kernel of the op can. Its generic kernel must then fill any range of rows of the result.
    Allowed,
    /// One thread computes all of it, so its generic kernel is always given the whole result.
    Never,
}

/// How an op treats operands of `f16` and `bf16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Halves {
    /// If its first operand is a half, it computes in f32 and its results are rounded back.
    Widened,
    /// It takes them as they are, because it only moves or compares them or does its own rounding.
    Kept,
}
