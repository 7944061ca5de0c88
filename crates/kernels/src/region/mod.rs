//! Fused regions: elementwise arithmetic and row reductions, interpreted over tiles of rows.
//!
//! A [`Builder`] takes a region as a graph of values and compiles it to a [`Region`], a short
//! register program. Each instruction loops over a tile of several hundred elements, so the overhead
//! of interpreting it is small, and intermediate values never leave the L1 cache.
//!
//! A *splat* is a value whose columns are all equal, such as a constant or the result of a reduction.
//! Each of its rows is stored as a few vectors of equal lanes, whatever the width it is used at.
//!
//! Every operation rounds as it would alone, so fusing changes no bits.

mod build;
mod compile;
mod run;
mod sweep;

pub use build::{Builder, ValueId};
pub use run::Scratch;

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

/// An elementwise operation. Booleans are represented as 0 and 1.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "these are the standard names of the operations")]
pub enum Map {
    Copy,
    Neg,
    Abs,
    Exp,
    ExpM1,
    Log,
    Ln1p,
    Erf,
    Sqrt,
    Tanh,
    Sigmoid,
    Relu,
    Add,
    Sub,
    Mul,
    Div,
    Max,
    Min,
    /// A scalar function, applied one lane at a time. A single operand is passed as both arguments.
    PerLane(fn(f32, f32) -> f32),
    Equal,
    NotEqual,
    Less,
    LessEqual,
    /// The second operand where the first is true, and the third elsewhere.
    Select,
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
    Map(Map),
    /// Two arithmetic operations in one instruction: `outer(inner(a, b), c)`.
    Fused {
        inner: Arithmetic,
        outer: Arithmetic,
    },
    /// `a·b + c·d`.
    SumOfProducts,
    /// Reduces each row to a splat.
    Reduce(ReduceOp),
    /// The dot product of corresponding rows, as a splat.
    Dot,
    /// Makes a splat of each row's first element.
    Splat,
    /// Converts bytes that are 0 or 1 to floats.
    FromBool,
    /// Converts floats to bytes that are 0 or 1.
    ToBool,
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
    /// The number of columns to process, or `None` if the target and all sources are splats.
    width: Option<Width>,
    target: Location,
    /// Whether the target is a whole register, which has room for whole vectors.
    is_padded: bool,
    /// An instruction with fewer than four sources repeats its last one.
    sources: [Location; 4],
}

/// A compiled region.
#[derive(Clone, Debug)]
pub struct Region {
    /// Inputs, then outputs.
    operands: Vec<Operand>,
    /// The number of inputs.
    inputs: usize,
    constants: Vec<[f32; sweep::SPLAT_WIDTH]>,
    /// The width of each register. A register holds one tile of an intermediate value.
    registers: Vec<Width>,
    code: Vec<Instruction>,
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
