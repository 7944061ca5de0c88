//! Kernels for ops that only move data, and for arithmetic outside fused regions.
//!
//! Each fills a range of rows of its output, so any can be split over threads without a thought.

mod arithmetic;
mod index;
mod movement;
mod reduce;
mod segment;
mod source;
mod take;
mod window;

use std::ops::Range;

use rillgraph_kernels::Isa;
use smallvec::SmallVec;

pub(super) use self::arithmetic::{add_to, combine_into};
pub(super) use self::segment::owner;
use super::call::Call;
use crate::error::Result;
use crate::exec::plan::Plain;
use crate::ir::Op;
use crate::tensor::{DType, Scalar, Stored, convert, elements, elements_mut, with_stored};

type Shape = SmallVec<[usize; 4]>;
/// The offsets of some levels, outermost first.
type Chain<'a> = SmallVec<[&'a [usize]; 2]>;

struct Input<'a> {
    dtype: DType,
    shape: Shape,
    bytes: &'a [u8],
}

impl<'a> Input<'a> {
    fn get(&self, at: usize) -> Scalar {
        with_stored!(self.dtype, T => elements::<T>(self.bytes)[at].to_scalar())
    }

    fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// A range of the elements.
    fn part(&self, range: Range<usize>) -> &'a [u8] {
        &self.bytes[range.start * self.dtype.size()..range.end * self.dtype.size()]
    }
}

/// A range of the rows of a result. A scalar has one row.
struct Output<'a> {
    dtype: DType,
    /// Of the whole result.
    shape: Shape,
    rows: Range<usize>,
    /// The elements in a row.
    width: usize,
    bytes: &'a mut [u8],
}

impl Output<'_> {
    /// The positions of its elements in the whole result.
    fn span(&self) -> Range<usize> {
        self.rows.start * self.width..self.rows.end * self.width
    }

    /// Sets each element from its position in the whole result.
    fn set(&mut self, element: &dyn Fn(usize) -> Scalar) {
        let span = self.span();
        with_stored!(self.dtype, T => {
            span.zip(elements_mut::<T>(self.bytes)).for_each(|(at, y)| *y = T::from_scalar(element(at)));
        });
    }

    /// Sees the whole result as blocks of `len` elements. Gives the number of each block that this
    /// part overlaps, the range of the block that it has, and the memory of that.
    fn blocks(&mut self, len: usize) -> impl Iterator<Item = (usize, Range<usize>, &mut [u8])> {
        let (span, size, mut rest) = (self.span(), self.dtype.size(), &mut *self.bytes);
        let numbers = if span.is_empty() { 0..0 } else { span.start / len..span.end.div_ceil(len) };
        numbers.map(move |block| {
            let range = span.start.saturating_sub(block * len)..len.min(span.end - block * len);
            let bytes = rest.split_off_mut(..range.len() * size).expect("the blocks fill the part");
            (block, range, bytes)
        })
    }
}

fn count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size))
}

pub(super) fn run(call: &Call<'_>, plain: &Plain, isa: Isa) -> Result<()> {
    let frame = call.frame;
    let mut types =
        plain.types.iter().map(|(dtype, shape)| (*dtype, shape.iter().map(|&size| frame[size]).collect::<Shape>()));
    let (dtype, shape) = types.next_back().expect("an op has a result");
    let input = |(index, (dtype, shape))| Input { dtype, shape, bytes: call.input(index) };
    let inputs = types.enumerate().map(input);
    let dims: Shape = plain.dims.iter().map(|&size| frame[size]).collect();
    let chains: SmallVec<[Chain<'_>; 2]> =
        plain.groupings.iter().map(|chain| chain.iter().map(|&level| &frame[level]).collect()).collect();

    let (rows, width) = shape.split_first().map_or((1, 1), |(&rows, rest)| (rows, count(rest)));
    // Parts meet at cache lines where rows are short.
    let rows = call.part.of(rows, if width < 16 { 16 } else { 1 });
    let row_bytes = width.saturating_mul(dtype.size());
    call.with_output(rows.start * row_bytes..rows.end * row_bytes, |bytes| {
        let out = Output { dtype, shape, rows, width, bytes };
        match &plain.op {
            // The only op with any number of inputs, which should not cost an allocation.
            Op::Concat(concat) => movement::concat(inputs, concat.axis, out),
            op => apply(op, &inputs.collect::<SmallVec<[_; 3]>>(), &dims, &chains, out, isa)?,
        }
        Ok(())
    })
}

fn apply(op: &Op, x: &[Input<'_>], dims: &[usize], chains: &[Chain<'_>], mut out: Output<'_>, isa: Isa) -> Result<()> {
    let offsets = chains.first().and_then(|chain| chain.first()).copied().unwrap_or_default();
    match op {
        Op::Gather(_) => return index::gather(&x[0], &x[1], out),
        Op::ScatterAdd(_) => return index::scatter_add(&x[0], &x[1], out, isa),
        Op::OneHot(_) => return index::one_hot(&x[0], dims[0], out),
        Op::Take(op) => return take::take(*op, &x[0], &x[1], chains, out),
        _ if out.bytes.is_empty() => {}
        Op::NanCheck(check) => return arithmetic::check_nan(check, &x[0], chains.first(), out),

        Op::Fill(fill) => {
            with_stored!(out.dtype, T => elements_mut::<T>(out.bytes).fill(T::from_scalar(fill.value)))
        }
        Op::Size(_) => out.set(&|_| dims[0].into()),
        Op::Lengths(_) => out.set(&|at| (offsets[at + 1] - offsets[at]).into()),
        Op::Iota(iota) => source::positions(iota.restarts.then_some(offsets), out),
        Op::Random(random) => source::draw(random, &x[0], out),

        Op::Unary(unary) => arithmetic::unary(*unary, &x[0], out),
        Op::Binary(binary) => arithmetic::binary(*binary, &x[0], &x[1], out),
        Op::Compare(compare) => arithmetic::compare(*compare, &x[0], &x[1], out),
        Op::Cast(_) => convert(x[0].dtype, x[0].part(out.span()), out.dtype, out.bytes),
        Op::MatMul(product) => arithmetic::matmul(*product, &x[0], &x[1], out),
        Op::Orthonormalize(_) => {
            out.bytes.copy_from_slice(x[0].bytes);
            crate::ir::ops::Orthonormalize::apply(elements_mut(out.bytes), out.width);
        }

        Op::Select(_) => movement::select(&x[0], [&x[1], &x[2]], out),
        Op::Broadcast(_) => movement::broadcast(&x[0], out),
        Op::Transpose(transpose) => movement::transpose(&x[0], &transpose.order, out, isa),
        Op::Slice(slice) => movement::slice(&x[0], slice.axis, dims[0], out),
        Op::Spread(op) => take::spread(op.adjoint(), &x[0], &x[1], chains, out, isa),
        Op::ArgSort(_) => index::argsort(&x[0], out),

        Op::Im2col(op) => window::unfold(&op.window_axes, &x[0], out),
        Op::Col2im(refold) => window::refold(&refold.im2col.window_axes, &x[0], out, isa),
        Op::WindowPool(pool) => window::pool(pool, x, out),
        Op::Unpool(unpool) => window::unpool(&unpool.0, &x[0], &x[1], out),

        Op::Reduce(reduce) => reduce::reduce(reduce.reduction, &x[0], reduce.axes[0], out, isa),
        Op::ArgMax(argmax) => reduce::argmax(&x[0], argmax.axis, out),
        Op::Cumulative(op) => reduce::cumulate(*op, &x[0], out),
        Op::SumTo(_) => reduce::sum_to(&x[0], out),

        Op::SegmentReduce(pool) => segment::pool(pool.0, &x[0], offsets, out, isa),
        Op::SegmentMask(mask) => segment::mask(mask.0, &x[0], offsets, out),
        Op::SegmentExpand(_) => segment::expand(&x[0], offsets, out),

        Op::Constant(_)
        | Op::StopGradient(_)
        | Op::Reshape(_)
        | Op::Conform(_)
        | Op::Concat(_)
        | Op::Softmax(_)
        | Op::Normalize(_)
        | Op::Pack(_)
        | Op::Scan(_)
        | Op::While(_)
        | Op::Sizing(_)
        | Op::Collective(_)
        | Op::Training(_)
        | Op::Scatter(_)
        | Op::Conv(_)
        | Op::Convolve(_)
        | Op::Depthwise(_)
        | Op::Attention(_)
        | Op::AttentionGrad(_)
        | Op::Fused(_) => unreachable!("{} has no plain kernel", op.name()),
    }
    Ok(())
}
