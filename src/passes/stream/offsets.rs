//! Bounding how far from its own step a position can be.

use super::axes::Axes;
use crate::ir::ops::{Binary, Iota, Unary};
use crate::ir::{Node, Op, PerValue, Value};
use crate::tensor::{DType, Scalar};

/// The range of the elements of an integer value.
#[derive(Clone, Copy)]
pub(super) struct Offsets {
    /// Whether the bounds count from the position of the element's own step, rather than from zero.
    pub(super) is_relative: bool,
    pub(super) least: i64,
    pub(super) greatest: i64,
    pub(super) may_be_negative: bool,
}

impl Offsets {
    fn new(is_relative: bool, least: i64, greatest: i64) -> Self {
        Self { is_relative, least, greatest, may_be_negative: least < 0 }
    }

    fn of_numbers(numbers: impl Iterator<Item = Scalar>) -> Option<Self> {
        let mut range: Option<[i64; 2]> = None;
        for number in numbers {
            let Scalar::Int(number) = number else { return None };
            let number = i64::try_from(number).ok()?;
            range = Some(range.map_or([number; 2], |[least, greatest]| [least.min(number), greatest.max(number)]));
        }
        let [least, greatest] = range.unwrap_or_default();
        Some(Self::new(false, least, greatest))
    }

    /// The bounds of a value that is the steps' positions plus constants, or of a constant.
    pub(super) fn of(axes: &Axes, producers: &PerValue<Option<&Node>>, value: Value) -> Option<Self> {
        /// The most nodes that are followed.
        const MAX_NODES: usize = 100;

        Self::within(axes, producers, value, &mut { MAX_NODES })
    }

    fn within(axes: &Axes, producers: &PerValue<Option<&Node>>, value: Value, budget: &mut usize) -> Option<Self> {
        *budget = budget.checked_sub(1)?;
        let node = producers[value]?;
        let mut operand = |index: usize| Self::within(axes, producers, node.operands[index], budget);
        match &node.op {
            Op::Iota(Iota { size, restarts: true }) if *size == axes.time => Some(Self::new(true, 0, 0)),
            Op::Iota(Iota { size, restarts: false }) => Some(Self::new(false, 0, (size.number()? - 1).max(0))),
            Op::Fill(fill) => Self::of_numbers([fill.value].into_iter()),
            Op::Constant(constant) => Self::of_numbers(constant.0.scalars()),
            Op::Reshape(_) | Op::Broadcast(_) | Op::StopGradient(_) => operand(0),
            Op::Cast(cast) if matches!(cast.0, DType::I32 | DType::I64) => operand(0),
            Op::Unary(Unary::Relu) => Self::combined(Binary::Max, operand(0)?, Self::new(false, 0, 0)),
            &Op::Binary(binary) => Self::combined(binary, operand(0)?, operand(1)?),
            _ => None,
        }
    }

    fn combined(binary: Binary, a: Self, b: Self) -> Option<Self> {
        if b.is_relative {
            let commutes = matches!(binary, Binary::Add | Binary::Max) && !a.is_relative;
            return if commutes { Self::combined(binary, b, a) } else { None };
        }
        let between = |least: Option<i64>, greatest: Option<i64>| Some(Self::new(a.is_relative, least?, greatest?));
        match binary {
            Binary::Add => between(a.least.checked_add(b.least), a.greatest.checked_add(b.greatest)),
            Binary::Sub => between(a.least.checked_sub(b.greatest), a.greatest.checked_sub(b.least)),
            Binary::Mul if !a.is_relative && b.least == b.greatest => {
                let ends = [a.least.checked_mul(b.least)?, a.greatest.checked_mul(b.least)?];
                between(ends.into_iter().min(), ends.into_iter().max())
            }
            // No position is negative, so a constant is at most itself plus the position.
            Binary::Max if b.greatest <= 0 => Some(Self {
                greatest: a.greatest.max(b.greatest),
                may_be_negative: a.may_be_negative && b.may_be_negative,
                ..a
            }),
            _ => None,
        }
    }
}
