//! What a generic kernel is, and how it sees its operands and its result.

use std::ops::Range;

use rillgraph_kernels::Isa;
use smallvec::SmallVec;

use crate::error::Result;
use crate::exec::compile::GenericArgs;
use crate::exec::cpu::invocation::Invocation;
use crate::exec::cpu::part::cut_at_multiples;
use crate::tensor::{DType, Scalar, Stored, elements, elements_mut, with_stored};

pub(super) type Shape = SmallVec<[usize; 4]>;
/// The offsets of each level of a ragged axis, outermost first.
pub(super) type LevelOffsets<'a> = SmallVec<[&'a [usize]; 2]>;

/// The kernel of an op with one result, for every dtype that the op takes.
#[diagnostic::on_unimplemented(
    message = "the op `{Self}` has no generic kernel",
    note = "implement `GenericKernel` for it in a file of `src/exec/cpu/generic`, next to a similar op"
)]
pub(super) trait GenericKernel {
    /// Writes every element of `out`, whose memory holds garbage.
    ///
    /// If the op's description allows splitting, `out` is any range of the rows of the result, and otherwise all of
    /// them. It is never empty, unless the description says that the op can fail. Only then may this return an error.
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()>;

    /// How many leading axes of a result of this shape together count its rows. More give threads finer shares.
    fn row_axes(&self, _operands: &Operands<'_>, _shape: &[usize]) -> usize {
        1
    }
}

/// All that a kernel reads.
pub(super) struct Operands<'a> {
    pub(super) invocation: &'a Invocation<'a>,
    pub(super) args: &'a GenericArgs,
    pub(super) isa: Isa,
}

impl<'a> Operands<'a> {
    pub(super) fn input_count(&self) -> usize {
        self.args.inputs.len()
    }

    pub(super) fn input(&self, index: usize) -> Input<'a> {
        let layout = &self.args.inputs[index];
        let shape = layout.shape.iter().map(|&size| self.invocation.frame[size]).collect();
        Input { dtype: layout.dtype, shape, bytes: self.invocation.input(index) }
    }

    /// The number of axes of an input.
    pub(super) fn rank(&self, index: usize) -> usize {
        self.args.inputs[index].shape.len()
    }

    /// The value of one of the op's [own sizes](crate::ir::Op::dims).
    pub(super) fn size(&self, index: usize) -> usize {
        self.invocation.frame[self.args.sizes[index]]
    }

    /// The offsets for one entry of the op's [sequence levels](crate::ir::ops::OpDef::sequence_levels), if it has that.
    pub(super) fn levels(&self, index: usize) -> Option<LevelOffsets<'a>> {
        let frame = self.invocation.frame;
        Some(self.args.levels.get(index)?.iter().map(|&level| &frame[level]).collect())
    }

    /// The offsets of the one level of an op that has only one.
    pub(super) fn offsets(&self) -> &'a [usize] {
        &self.invocation.frame[self.args.levels[0][0]]
    }
}

/// A whole operand, in row-major order.
pub(super) struct Input<'a> {
    pub(super) dtype: DType,
    pub(super) shape: Shape,
    pub(super) bytes: &'a [u8],
}

impl<'a> Input<'a> {
    /// The element at a row-major position.
    pub(super) fn get(&self, position: usize) -> Scalar {
        with_stored!(self.dtype, T => elements::<T>(self.bytes)[position].to_scalar())
    }

    /// The number of elements.
    pub(super) fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// The bytes of a range of its elements.
    pub(super) fn slice(&self, range: Range<usize>) -> &'a [u8] {
        &self.bytes[range.start * self.dtype.size()..range.end * self.dtype.size()]
    }
}

/// A range of the [rows](GenericKernel::row_axes) of a result. A scalar counts as one row.
pub(super) struct Output<'a> {
    pub(super) dtype: DType,
    /// The shape of the whole result.
    pub(super) shape: Shape,
    pub(super) rows: Range<usize>,
    /// The number of elements in a row.
    pub(super) width: usize,
    pub(super) bytes: &'a mut [u8],
}

/// The part of an [`Output`] that lies in one chunk of the result.
pub(super) struct Chunk<'a> {
    /// The index of the chunk in the whole result.
    pub(super) index: usize,
    /// Which elements of the chunk these are. Only an output's first and last chunk can be incomplete.
    pub(super) range: Range<usize>,
    pub(super) bytes: &'a mut [u8],
}

impl Output<'_> {
    /// The row-major positions of its elements in the whole result.
    pub(super) fn positions(&self) -> Range<usize> {
        self.rows.start * self.width..self.rows.end * self.width
    }

    /// Sets each element from its position in the whole result. This is simple, but slow.
    pub(super) fn fill_with(&mut self, element: &dyn Fn(usize) -> Scalar) {
        let positions = self.positions();
        with_stored!(self.dtype, T => {
            positions.zip(elements_mut::<T>(self.bytes)).for_each(|(at, y)| *y = T::from_scalar(element(at)));
        });
    }

    /// Cuts the whole result into chunks of `len` elements, and gives this output's part of each.
    pub(super) fn chunks(&mut self, len: usize) -> impl Iterator<Item = Chunk<'_>> {
        let chunks = cut_at_multiples(self.positions(), len);
        let element_size = self.dtype.size();
        let mut rest = &mut *self.bytes;
        chunks.map(move |(index, range)| {
            let bytes = rest.split_off_mut(..range.len() * element_size).expect("the chunks fill the output");
            Chunk { index, range, bytes }
        })
    }
}

/// The number of elements of a shape. It saturates, since a shape without elements can have any other sizes.
pub(super) fn element_count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size))
}

/// The sequence that a row belongs to, in a level with these offsets.
pub(crate) fn sequence_of_row(offsets: &[usize], row: usize) -> usize {
    offsets.partition_point(|&offset| offset <= row) - 1
}
