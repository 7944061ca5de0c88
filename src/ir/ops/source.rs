//! Ops that make values from attributes and sizes.

use std::hash::{Hash, Hasher};

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{OpDef, Types, exactly};
use crate::erased::IteratorExt;
use crate::error::{Error, Result, ensure, error};
use crate::ir::print::list;
use crate::ir::{Dim, Type};
use crate::tensor::{DType, Scalar, Tensor};

/// A tensor without levels that is part of the program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Constant(pub(crate) Tensor);

impl Hash for Constant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0.shape(), self.0.head_hash()).hash(state);
    }
}

impl OpDef for Constant {
    fn name(&self) -> &'static str {
        "constant"
    }

    /// The elements if they are few, and otherwise their FNV-1a checksum.
    fn attributes(&self) -> String {
        if self.0.scalars().len() <= 8 {
            return format!("[{}]", list(self.0.scalars()));
        }
        let step = |hash: u32, &byte: &u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        format!("#{:08x}", self.0.as_bytes().iter().fold(0x811c_9dc5, step))
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [] = exactly(operands)?;
        ensure!(self.0.offsets().is_empty(), Type, "a constant cannot have sequence levels");
        Ok([Type::of(&self.0)].into())
    }
}

/// A constant of which a parsed text had only the checksum. It prints as it did, and fails any run that needs it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Omitted {
    pub(crate) ty: Type,
    pub(crate) checksum: u32,
}

impl Omitted {
    pub(crate) fn failure(&self) -> Error {
        error!(Run, "the text that the program was parsed from omits the elements of this {}", self.ty)
            .hint("print the program with `{:#}` to have them all, or set the values of its state in the scope")
    }
}

impl OpDef for Omitted {
    fn name(&self) -> &'static str {
        "constant"
    }

    fn attributes(&self) -> String {
        format!("#{:08x}", self.checksum)
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::OnValues,
            splitting: Splitting::Never,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [] = exactly(operands)?;
        ensure!(self.ty.fixed_shape().is_some(), Type, "the shape must be fixed, unlike {}", self.ty);
        Ok([self.ty.clone()].into())
    }
}

/// The same element everywhere.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fill {
    pub(crate) ty: Type,
    pub(crate) value: Scalar,
}

impl Fill {
    /// With a user's number, which is rounded for floats but must be exact for other dtypes.
    pub(crate) fn exactly(ty: Type, number: f64) -> Result<Self> {
        let fill = Self::holding(ty, number)?;
        // From 2⁵³ on, several integers round to one `f64`. The user can be trusted to have meant this one only if it
        // is the dtype's least or greatest, or a round number such as 1e18, whose few digits an `f64` always keeps.
        if let Scalar::Int(integer) = fill.value
            && integer.unsigned_abs() >= 1 << f64::MANTISSA_DIGITS
            && ![i64::MIN.into(), i64::MAX.into(), u64::MAX.into()].contains(&integer)
            && integer.unsigned_abs().to_string().trim_end_matches('0').len() > f64::DIGITS as usize
        {
            let error =
                error!(Type, "{number:.0} may have been rounded, since an f64 lacks most integers from 2^53 on");
            return Err(error.hint("give the integer itself, as a constant or an initial value of `Tensor::scalar`"));
        }
        Ok(fill)
    }

    /// Like [`exactly`](Self::exactly), but takes a large number at its word, as one from a saved program must be.
    pub(crate) fn holding(ty: Type, number: f64) -> Result<Self> {
        let dtype = ty.dtype();
        let value = Scalar::of(ty.dtype(), number);
        let is_exact = value.real() == number || !(dtype.is_integer() || dtype == DType::Bool);
        ensure!(is_exact, Type, "{number} is not a value of {dtype}");
        Ok(Self { ty, value })
    }
}

impl OpDef for Fill {
    fn name(&self) -> &'static str {
        "fill"
    }

    fn attributes(&self) -> String {
        self.value.to_string()
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [] = exactly(operands)?;
        Ok([self.ty.clone()].into())
    }
}

/// A size, as a scalar.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Size {
    pub(crate) dim: Dim,
    pub(crate) dtype: DType,
}

impl OpDef for Size {
    fn name(&self) -> &'static str {
        "size"
    }

    fn attributes(&self) -> String {
        self.dim.to_string()
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::Sizes]),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [] = exactly(operands)?;
        Ok([Type::scalar(self.dtype)].into())
    }
}

/// The length of each sequence of a level.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lengths {
    pub(crate) level: Dim,
    pub(crate) dtype: DType,
}

impl OpDef for Lengths {
    fn name(&self) -> &'static str {
        "lengths"
    }

    fn attributes(&self) -> String {
        self.level.to_string()
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [] = exactly(operands)?;
        let count = self.level.parent().ok_or_else(|| error!(Type, "{} is no level", self.level))?;
        Ok([Type::new(self.dtype, [count])].into())
    }

    fn sequence_levels(&self, _: &[&Type]) -> Vec<Vec<Dim>> {
        vec![vec![self.level.clone()]]
    }
}

/// The position of each element of a vector of `size`, as `i64`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Iota {
    pub(crate) size: Dim,
    /// Whether positions start again in each sequence of that level.
    pub(crate) restarts: bool,
}

impl OpDef for Iota {
    fn name(&self) -> &'static str {
        if self.restarts { "positions" } else { "arange" }
    }

    fn describe(&self) -> Description {
        Description {
            axes: if self.restarts { AxisFlow::INDEPENDENT } else { AxisFlow::mixes([Mixed::Sizes]) },
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [] = exactly(operands)?;
        ensure!(!self.restarts || self.size.is_ragged(), Type, "{} is no level", self.size);
        Ok([Type::new(DType::I64, [&self.size])].into())
    }

    fn sequence_levels(&self, _: &[&Type]) -> Vec<Vec<Dim>> {
        self.restarts.then(|| vec![self.size.clone()]).into_iter().collect_dyn()
    }
}

/// True, until a copy of the program for evaluation replaces it with false.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Training;

impl OpDef for Training {
    fn name(&self) -> &'static str {
        "training"
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [] = exactly(operands)?;
        Ok([Type::scalar(DType::Bool)].into())
    }
}
