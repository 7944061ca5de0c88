//! Fused regions: elementwise arithmetic and row reductions, interpreted over tiles of rows.
//!
//! A [`Builder`] takes a region as a graph of values and compiles it to a [`Region`], a short
//! register program. Each instruction sweeps a tile of some hundred elements, so interpreting it
//! costs little, and intermediate values never leave the L1 cache.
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
    /// Known when the region is built. A value of width 1 stretches to any width.
    Fixed(usize),
    /// The width of this number among those given for each call.
    Dynamic(usize),
}

impl Width {
    /// The number of columns in a call whose open widths are `open`.
    #[inline(always)]
    pub fn resolve(self, open: &[usize]) -> usize {
        match self {
            Width::Fixed(cols) => cols,
            Width::Dynamic(index) => open[index],
        }
    }
}

/// An operation on corresponding elements. Truth values are 0 and 1.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the names say it all")]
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
    /// Any function, one lane at a time. With one operand it gets that twice.
    PerLane(fn(f32, f32) -> f32),
    Equal,
    NotEqual,
    Less,
    LessEqual,
    /// The second operand where the first is true, and the third elsewhere.
    Select,
}

/// Two arithmetic operations in one sweep: `outer(inner(a, b), c)`.
#[derive(Clone, Copy, Debug)]
enum Link {
    Add,
    Sub,
    /// The second operand minus the first.
    SubFrom,
    Mul,
    Div,
}

#[derive(Clone, Copy, Debug)]
enum Opcode {
    Map(Map),
    Chain {
        inner: Link,
        outer: Link,
    },
    /// `a·b + c·d`.
    SumOfProducts,
    /// Folds each row into a splat.
    ReduceOp(ReduceOp),
    /// Sums the products of two rows into a splat.
    Dot,
    /// Makes a splat of each row's first element.
    Splat,
    FromFlags,
    ToFlags,
}

/// Columns of a buffer, from `offset` on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Place {
    /// Counts inputs, then outputs, then constants, then registers.
    buffer: usize,
    offset: usize,
    /// Whether each row is a few vectors of equal lanes, which stand for every column.
    splat: bool,
}

#[derive(Clone, Copy, Debug)]
struct Instruction {
    opcode: Opcode,
    /// The columns to sweep, or `None` for those of a splat when all places are splats.
    width: Option<Width>,
    target: Place,
    /// Whether the target is a whole register, which has room for whole vectors.
    is_padded: bool,
    sources: [Place; 4],
}

/// A compiled region.
#[derive(Clone, Debug)]
pub struct Region {
    /// Inputs, then outputs.
    operands: Vec<Operand>,
    inputs: usize,
    constants: Vec<[f32; sweep::SPLAT_WIDTH]>,
    registers: Vec<Width>,
    code: Vec<Instruction>,
}

#[derive(Clone, Copy, Debug)]
struct Operand {
    kind: ElementKind,
    width: Width,
    /// For an input, when it is last read; for an output, when it is first written.
    time: usize,
}

impl Region {
    /// Whether an output may be given the very matrix of an input.
    pub fn may_overwrite(&self, input: usize, output: usize) -> bool {
        let (input, output) = (self.operands[input], self.operands[self.inputs + output]);
        (input.kind, input.width) == (output.kind, output.width) && input.time <= output.time
    }
}
