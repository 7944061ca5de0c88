//! Fused regions: elementwise arithmetic and row reductions, interpreted over tiles of rows.
//!
//! A [`Builder`] takes a region as a graph of values and compiles it to a [`Region`], a short
//! register program. Each instruction loops over a tile of several hundred elements, so the overhead
//! of interpreting it is small, and intermediate values never leave the L1 cache.
//!
//! A *splat* is a value whose columns are all equal, such as a constant or the result of a reduction.
//! Each of its rows is stored as a few vectors of equal lanes, whatever the width it is used at.
//!
//! Values may be of any [`ElementKind`]. The common operations on `f32` have hand-written vector code in `sweep`, and
//! all others use the loops of `lanewise`.
//!
//! Every operation rounds as it would alone, so fusing changes no bits.

mod build;
mod columns;
mod compile;
mod run;
mod sweep;

pub use build::{Builder, ValueId};
pub use run::Scratch;

use self::columns::ByColumns;
use crate::lanewise::Loop;
pub use crate::lanewise::Map;
use crate::{ElementKind, ReduceOp};

/// How many columns a value has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// Known when the region is built. A value of width 1 is broadcast to any width.
    Fixed(usize),
    /// Known only at run time. This is an index into the widths that are passed to [`Region::run`].
    Dynamic(usize),
}

impl Width {
    /// The number of columns in a call with these dynamic widths.
    #[inline(always)]
    pub fn resolve(self, dynamic_widths: &[usize]) -> usize {
        match self {
            Width::Fixed(cols) => cols,
            Width::Dynamic(index) => dynamic_widths[index],
        }
    }
}

/// A binary operation that can be part of an [`Opcode::Fused`].
#[derive(Clone, Copy, Debug)]
enum Arithmetic {
    Add,
    Sub,
    /// The second operand minus the first.
    ReverseSub,
    Mul,
    Div,
}

#[derive(Clone, Copy, Debug)]
enum Opcode {
    /// An operation on `f32` that has a sweep.
    Map(Map),
    /// Any other elementwise operation, or a conversion.
    Loop(Loop),
    /// Two arithmetic operations in one instruction: `outer(inner(a, b), c)`.
    Fused { inner: Arithmetic, outer: Arithmetic },
    /// `a·b + c·d`.
    SumOfProducts,
    /// Reduces each row to a splat.
    Reduce(ReduceOp),
    /// The dot product of corresponding rows, as a splat.
    Dot,
    /// Makes a splat of each row's first element.
    Splat,
}

/// Where a value is stored: the columns of a buffer from `offset` on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Location {
    /// Buffers are numbered in this order: inputs, outputs, constants, registers.
    buffer: usize,
    offset: usize,
    /// Whether the buffer holds a splat.
    splat: bool,
}

#[derive(Clone, Copy, Debug)]
struct Instruction {
    opcode: Opcode,
    /// The kind of the target's elements.
    kind: ElementKind,
    /// The number of columns to process, or `None` if the target and all sources are splats.
    width: Option<Width>,
    target: Location,
    /// Whether the target is a whole register, which has room for whole vectors.
    is_padded: bool,
    /// An instruction with fewer than four sources repeats its last one.
    sources: [Location; 4],
}

impl Instruction {
    /// Whether each column of its target comes from the same column of its sources' buffers.
    fn keeps_columns(&self) -> bool {
        !self.target.splat && self.sources.iter().chain([&self.target]).all(|location| location.offset == 0)
    }

    /// The instruction for the columns from `left` on.
    fn shifted(&self, left: usize) -> Self {
        let shifted = |it: Location| Location { offset: if it.splat { it.offset } else { it.offset + left }, ..it };
        Self { target: shifted(self.target), sources: self.sources.map(shifted), ..*self }
    }
}

/// A compiled region.
#[derive(Clone, Debug)]
pub struct Region {
    /// Inputs, then outputs.
    operands: Vec<Operand>,
    /// The number of inputs.
    inputs: usize,
    /// Each is a row of a splat, with room for the largest elements.
    constants: Vec<[u64; sweep::SPLAT_WIDTH]>,
    registers: Vec<Register>,
    code: Vec<Instruction>,
    /// Another form of the region, if its rows are too narrow to fill vectors.
    by_columns: Option<Box<ByColumns>>,
}

/// The memory for one tile of an intermediate value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Register {
    width: Width,
    element_size: usize,
}

/// An input or output of a region.
#[derive(Clone, Copy, Debug)]
struct Operand {
    kind: ElementKind,
    width: Width,
    /// For an input, when it is last read; for an output, when it is first written. Instruction `i`
    /// runs at times `2·i` and `2·i + 1`.
    time: usize,
}

impl Region {
    /// Whether an output may use the same memory as an input, so that the region runs in place.
    pub fn may_overwrite(&self, input: usize, output: usize) -> bool {
        let (input, output) = (self.operands[input], self.operands[self.inputs + output]);
        (input.kind, input.width) == (output.kind, output.width) && input.time <= output.time
    }
}
