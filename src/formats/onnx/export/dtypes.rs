//! Conversions between dtypes: the wider ones in which ops are computed, and casts that saturate.
//!
//! ONNX defines many ops for only some dtypes, and ONNX Runtime's CPU provider has kernels for fewer still.

use super::graph::Builder;
use crate::formats::build::arithmetic::integer_range;
use crate::ir::Op;
use crate::ir::ops::{Binary, Reduction, Unary};
use crate::tensor::{DType, Scalar};

/// How the values of an op are converted to a dtype that runtimes have a kernel for, and back.
#[derive(Clone, Copy)]
pub(super) struct Widening {
    pub(super) own: DType,
    pub(super) wide: DType,
    /// Whether the top bit is flipped too, so that `i64` is ordered as `u64` was.
    flips_sign: bool,
}

impl Widening {
    /// For an op on values of the dtype `own`. One that runtimes have as it is gets that dtype as the wide one.
    pub(super) fn of(op: &Op, own: DType) -> Self {
        let is_search = match op {
            Op::Reduce(reduce) => reduce.reduction == Reduction::Max,
            _ => matches!(op, Op::ArgSort(_) | Op::ArgMax(_)),
        };
        let lacks_unsigned = is_search || matches!(op, Op::Select(_) | Op::Reduce(_) | Op::Cumulative(_));
        let lacks_narrow = lacks_unsigned
            || matches!(op, Op::Compare(_) | Op::MatMul(_) | Op::Unary(Unary::Relu))
            || (matches!(op, Op::Binary(Binary::Max | Binary::Min)) && own != DType::Bool);
        // These become several nodes or add term by term, and must round only once.
        let accumulates =
            matches!(op, Op::Normalize(_) | Op::Fourier(_) | Op::WindowPool(_) | Op::ScatterAdd(_) | Op::Cumulative(_));
        let computes =
            lacks_narrow || accumulates || matches!(op, Op::Unary(_) | Op::Binary(_) | Op::Softmax(_) | Op::Conv(_));
        let wide = match own {
            DType::BF16 if computes => DType::F32,
            DType::F16 if accumulates => DType::F32,
            DType::Bool | DType::I8 | DType::I16 | DType::U8 | DType::U16 if lacks_narrow => DType::I32,
            DType::U32 | DType::U64 if lacks_unsigned => DType::I64,
            // ONNX Runtime saturates a sum where it should wrap around.
            DType::I32 if matches!(op, Op::Reduce(_)) && !is_search => DType::I64,
            _ => own,
        };
        Self { own, wide, flips_sign: is_search && own == DType::U64 }
    }
}

impl Builder<'_> {
    pub(super) fn widen(&mut self, x: &str, how: Widening) -> String {
        let wide = self.cast(x, how.own, how.wide);
        self.flip_sign(wide, how)
    }

    pub(super) fn narrow(&mut self, x: String, how: Widening) -> String {
        let wide = self.flip_sign(x, how);
        self.cast(&wide, how.wide, how.own)
    }

    fn flip_sign(&mut self, x: String, how: Widening) -> String {
        if !how.flips_sign {
            return x;
        }
        let top_bit = self.scalar(DType::I64, Scalar::Int(i64::MIN.into()));
        self.add("BitwiseXor", &[&x, &top_bit])
    }

    /// Casts floats to integers as a program does: NaN becomes zero, and a number out of range becomes the nearest
    /// integer in range. ONNX leaves both undefined.
    pub(super) fn saturating_cast(&mut self, x: &str, from: DType, to: DType) -> String {
        let float = from.widened();
        let x = self.cast(x, from, float);
        let [least, greatest] = integer_range(to);
        // The greatest integer may have more digits than the float, whose last value in range is then a little less.
        let digits = if float == DType::F64 { f64::MANTISSA_DIGITS } else { f32::MANTISSA_DIGITS };
        let last = greatest - (greatest >> digits);
        let [zero, low, high] = [0, least, last].map(|number| self.number(float, number as f64));
        let is_number = self.add("Equal", &[&x, &x]);
        let number = self.add("Where", &[&is_number, &x, &zero]);
        let limited = self.add("Clip", &[&number, &low, &high]);
        let whole = self.cast(&limited, float, to);
        if last == greatest {
            return whole;
        }
        let is_beyond = self.add("Greater", &[&x, &high]);
        let [is_beyond, rest] = [self.cast(&is_beyond, DType::Bool, to), self.scalar(to, Scalar::Int(greatest - last))];
        let missing = self.add("Mul", &[&is_beyond, &rest]);
        self.add("Add", &[&whole, &missing])
    }
}
