//! What an archive records about each tensor.

use super::schema::{SymInt, TensorMeta};
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::tensor::DType;

/// Where the elements of a tensor lie in its storage. A symbolic size counts as what it was at export.
pub(super) struct Layout {
    pub(super) sizes: Vec<usize>,
    pub(super) strides: Vec<usize>,
    pub(super) offset: usize,
}

impl SymInt {
    /// The number, unless it is symbolic.
    pub(super) fn fixed(&self) -> Option<i64> {
        if let SymInt::Int(number) = self { Some(*number) } else { None }
    }

    /// The number for the example inputs of the export, if it is known and is a valid size.
    pub(super) fn at_export(&self) -> Option<usize> {
        let number = if let SymInt::Expr(expression) = self { expression.hint.as_deref()? } else { self };
        number.fixed()?.try_into().ok()
    }
}

impl TensorMeta {
    pub(super) fn dtype(&self) -> Result<DType> {
        let unsupported = |name: &str| Err(error!(Unsupported, "the dtype {name}"));
        Ok(match self.dtype {
            1 => DType::U8,
            2 => DType::I8,
            3 => DType::I16,
            4 => DType::I32,
            5 => DType::I64,
            6 => DType::F16,
            7 => DType::F32,
            8 => DType::F64,
            9 => return unsupported("complex32"),
            10 => DType::Complex64,
            11 => return unsupported("complex128"),
            12 => DType::Bool,
            13 => DType::BF16,
            28 => DType::U16,
            29..=33 => return unsupported("float8"),
            34 => DType::U32,
            35 => DType::U64,
            code => return unsupported(&format!("number {code}")),
        })
    }

    pub(super) fn is_strided(&self) -> bool {
        const STRIDED: u64 = 7;

        self.layout == STRIDED
    }

    /// None if a number is negative or depends on data, or if the sizes and strides differ in number.
    pub(super) fn storage_layout(&self) -> Option<Layout> {
        let numbers = |list: &[SymInt]| list.iter().map(SymInt::at_export).collect_dyn::<Option<Vec<_>>>();
        let sizes = numbers(&self.sizes)?;
        let strides = numbers(&self.strides)?;
        (sizes.len() == strides.len()).then_some(Layout { sizes, strides, offset: self.storage_offset.at_export()? })
    }

    /// Whether `result` is a view of this tensor, for an op such as `reshape` or `to` that copies only if it must.
    pub(super) fn is_viewed_by(&self, result: &TensorMeta) -> bool {
        if self.dtype != result.dtype {
            return false;
        }
        let Some((own, new)) = self.storage_layout().zip(result.storage_layout()) else { return true };
        if own.sizes == new.sizes { own.axes().eq(new.axes()) } else { own.is_contiguous() == new.is_contiguous() }
    }
}

impl Layout {
    /// The size and stride of each axis, except those of size 1, whose strides mean nothing.
    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.sizes.iter().copied().zip(self.strides.iter().copied()).filter(|&(size, _)| size != 1)
    }

    pub(super) fn is_contiguous(&self) -> bool {
        self.axes()
            .rev()
            .try_fold(1, |inner, (size, stride)| (stride == inner).then(|| size.saturating_mul(inner)))
            .is_some()
    }
}
