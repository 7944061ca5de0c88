//! Rewriting convolution, pooling and attention into the forms that have kernels.

use super::rewrite::{one, rewrite};
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::ops::{
    Broadcast, Col2im, Conv, Depthwise, Factor, Im2col, MatMul, OpDef, Transpose, Unpool, WindowAxis, WindowPool,
    has_fast_kernels,
};
use crate::ir::{Block, Dim, Op, Type, Var, Vars};
use crate::tensor::{DType, Tensor};

/// Makes convolutions matmuls, puts channels last for most pooling, decomposes attention unless it has a fast
/// kernel, and sets `training`. The transposes that this adds mostly cancel in `simplify`.
pub(super) fn lower(block: &Block) -> Result<Block> {
    use Op::{Attention, AttentionGrad, Training};

    let mut has_work = false;
    block.walk(&mut |block| {
        has_work |= block.nodes.iter().any(|node| match &node.op {
            Op::MatMul(matmul) => MatmulForm::of(*matmul, &block.types_of(&node.operands)).is_some(),
            op => matches!(
                op,
                Op::Conv(_) | Op::WindowPool(_) | Op::Unpool(_) | Attention(_) | AttentionGrad(_) | Training(_)
            ),
        });
    });
    if !has_work {
        return Ok(block.clone());
    }
    rewrite(block, |site| {
        let pooled = |op: Op| {
            let operands: Vars<'_> = site.operands.iter().map(|&x| channels_last(x)).collect_dyn();
            Some(one(channels_first(site.g.emit(op, &operands)[0])))
        };
        match site.op {
            Op::MatMul(matmul) => {
                let [a, b] = [site.operands[0], site.operands[1]];
                Some(one(MatmulForm::of(*matmul, &[&a.ty(), &b.ty()])?.build(*matmul, a, b)))
            }
            Op::Conv(conv) if stays_planar(conv, site.operands) => None,
            Op::Conv(conv) => Some(one(convolve(conv, site.operands))),
            Op::WindowPool(pool)
                if pool.axis == 2
                    && site.operands.len() == 1
                    && has_few_planes(site.operands[0], &pool.window_axes) =>
            {
                None
            }
            Op::WindowPool(pool) if pool.axis == 2 => pooled(WindowPool { axis: 1, ..pool.clone() }.into()),
            Op::Unpool(Unpool(pool)) if pool.axis == 2 => pooled(Unpool(WindowPool { axis: 1, ..pool.clone() }).into()),
            Attention(_) | AttentionGrad(_) if !has_fast_kernels(site.operands[0].dtype()) => {
                site.op.def().definition(site.operands)
            }
            Training(_) => Some(one(site.g.fill(Type::scalar(DType::Bool), 1.0))),
            _ => None,
        }
    })
}

/// A matmul that is better computed in another way. The choice follows from the types alone.
#[derive(Clone, Copy)]
enum MatmulForm {
    /// Integers of less than 32 bits have no kernel, and wrap around in the same way if they are widened.
    Widened,
    /// With one column, a matmul's vectors would be nearly empty.
    DotProducts,
}

impl MatmulForm {
    fn of(matmul: MatMul, operands: &[&Type]) -> Option<Self> {
        let [_, [_, cols]] = matmul.shapes(operands[0], operands[1]);
        match operands[0].dtype() {
            dtype if dtype.is_integer() && dtype.size() < 4 => Some(Self::Widened),
            _ => (cols.is_one() && !matmul.transpose_left).then_some(Self::DotProducts),
        }
    }

    fn build<'g>(self, matmul: MatMul, a: Var<'g>, b: Var<'g>) -> Var<'g> {
        let ty = a.ty();
        let last = ty.rank() - 1;
        match self {
            Self::Widened => a.cast(DType::I32).apply_with(matmul, b.cast(DType::I32)).cast(ty.dtype()),
            Self::DotProducts => {
                let row = b.reshaped(ty.with_dim(last - 1, 1).shape());
                (a * row.apply(Broadcast { shape: ty.shape().to_vec() })).sum_axes(vec![last], true)
            }
        }
    }
}

/// Whether the planar kernel, whose vectors run along rows, is fast for a window over these channels-first images.
pub(super) fn suits_planar_kernel(images: Var<'_>, window_axes: &[WindowAxis]) -> bool {
    const MIN_WIDTH: usize = 24;
    /// The kernel copies a window's whole extent, and what a stride skips.
    const MAX_SPAN: usize = 1 << 12;

    let span = window_axes.iter().fold(1usize, |span, axis| span.saturating_mul(axis.extent().max(axis.stride)));
    let width = window_axes.last().map(|axis| axis.positions(&images.dim(-1)));
    let is_wide = width.is_some_and(|width| width.fixed().is_none_or(|width| width >= MIN_WIDTH));
    has_fast_kernels(images.dtype()) && span <= MAX_SPAN && is_wide
}

/// Whether images have too few channels to fill a vector, and the planar kernel suits them.
fn has_few_planes(images: Var<'_>, window_axes: &[WindowAxis]) -> bool {
    const MIN_CHANNELS: usize = 8;

    images.dim(1).fixed().is_some_and(|channels| channels < MIN_CHANNELS) && suits_planar_kernel(images, window_axes)
}

/// Whether a convolution is left to the planar kernel: it is depthwise, and has few outputs or several for each input.
fn stays_planar(conv: &Conv, operands: &[Var<'_>]) -> bool {
    /// With more outputs for each input, a matmul is faster.
    const MAX_MULTIPLIER: usize = 7;

    let [x, weight] = [operands[0], operands[1]];
    conv.gives == Factor::Output
        && weight.dim(1).is_one()
        && match weight.dim(0).fixed().map(|outputs| outputs / conv.groups) {
            Some(1) => has_few_planes(x, &conv.window_axes),
            Some(2..=MAX_MULTIPLIER) => suits_planar_kernel(x, &conv.window_axes),
            _ => false,
        }
}

/// The order of axes that moves the channels from second to last.
pub(super) fn channels_last_order(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect_dyn()
}

fn channels_last(x: Var<'_>) -> Var<'_> {
    x.transpose(channels_last_order(x.ty().rank()))
}

fn channels_first(x: Var<'_>) -> Var<'_> {
    let last = x.ty().rank().max(1) - 1;
    x.transpose([0, last].into_iter().chain(1..last).collect_dyn::<Vec<_>>())
}

/// How a factor of a convolution is cut, reordered and joined again for a stack of matmuls with one
/// for each group. One group needs no axis.
struct Layout {
    plain: Vec<Dim>,
    cut: Vec<Dim>,
    order: Vec<usize>,
    joined: Vec<Dim>,
}

impl Layout {
    /// Moves the groups out of axis `channels` to the front, and the axes of `order` after them.
    fn new(plain: &[Dim], channels: usize, groups: usize, order: impl Iterator<Item = usize>) -> Self {
        let mut cut = plain.to_vec();
        let mut order = order.collect_dyn::<Vec<_>>();
        if groups > 1 {
            cut[channels] = cut[channels].quotient(groups);
            cut.insert(channels, groups.into());
            order = [channels]
                .into_iter()
                .chain(order.iter().map(|&axis| axis + usize::from(axis >= channels)))
                .collect_dyn();
        }
        let joined = order.iter().map(|&axis| cut[axis].clone()).collect_dyn();
        Self { plain: plain.to_vec(), cut, order, joined }
    }

    /// Joins all but the last `axes` axes into one, except for that of groups if it is `kept`.
    fn joining(mut self, axes: usize, kept: usize) -> Self {
        let merged = kept..self.joined.len() - axes;
        let size = Dim::product(&self.joined[merged.clone()]);
        self.joined.splice(merged, [size]);
        self
    }

    fn apply<'g>(&self, x: Var<'g>) -> Var<'g> {
        x.reshaped(&self.cut).permuted(self.order.clone()).reshaped(&self.joined)
    }

    fn undo<'g>(&self, x: Var<'g>) -> Var<'g> {
        let moved: Vec<_> = self.order.iter().map(|&axis| self.cut[axis].clone()).collect_dyn();
        x.reshaped(&moved).permuted(Transpose { order: self.order.clone() }.inverse().order).reshaped(&self.plain)
    }
}

/// The plain matmul with the precision of a convolution.
fn matmul_of(conv: &Conv) -> MatMul {
    MatMul { allows_bf16: conv.allows_bf16, ..MatMul::PLAIN }
}

/// `output = im2col(input)·weight`, solved for the factor that `conv` gives.
fn convolve<'g>(conv: &Conv, operands: &[Var<'g>]) -> Var<'g> {
    let types = [operands[0].ty(), operands[1].ty()];
    let result = conv.infer(&types.each_ref()).expect("the node is valid").remove(0);
    let [input, weight, output] = conv.factors(&types.each_ref(), &result).map(Type::shape);
    if has_fast_kernels(result.dtype())
        && conv.groups > 1
        && weight[1].is_one()
        && let Some(multiplier @ 1..) = weight[0].fixed().map(|outputs| outputs / conv.groups)
    {
        return depthwise(conv, operands, weight, multiplier);
    }
    if let Some(forward) = as_forward(conv, operands, weight) {
        return forward;
    }
    let groups = conv.groups;
    let rank = input.len();
    let stacked = usize::from(conv.groups > 1);
    // Images are made channels-last before their groups are cut, so that this transpose can cancel with its neighbour's.
    let batch = |shape: &[Dim]| {
        let last: Vec<_> = channels_last_order(rank).into_iter().map(|axis| shape[axis].clone()).collect_dyn();
        Layout::new(&last, rank - 1, groups, 0..rank)
    };
    let input = batch(input).joining(rank - 1, 0);
    let weight = Layout::new(weight, 0, groups, (2..rank).chain([1, 0])).joining(1, stacked);
    let output = batch(output).joining(1, stacked);

    let im2col = Im2col { window_axes: conv.window_axes.clone() };
    let rows = &output.joined[..=stacked];
    let depth = &weight.joined[stacked];
    // A window of one pixel that meets each once needs no im2col.
    let moves =
        conv.window_axes.iter().any(|window_axis| WindowAxis { dilation: 1, ..*window_axis } != WindowAxis::UNIT);
    let im2col_matrix = |x| {
        let x = input.apply(channels_last(x));
        if moves { x.apply(im2col.clone()) } else { x }.reshaped(&[rows, std::slice::from_ref(depth)].concat())
    };
    let a = operands[0];
    let b = operands[1];
    let matmul = matmul_of(conv);
    match conv.gives {
        Factor::Output => channels_first(output.undo(im2col_matrix(a).apply_with(matmul, weight.apply(b)))),
        Factor::Weight => {
            weight.undo(im2col_matrix(a).apply_with(matmul.transposing(true, false), output.apply(channels_last(b))))
        }
        Factor::Input => {
            let matrix = output.apply(channels_last(b)).apply_with(matmul.transposing(false, true), weight.apply(a));
            let refold = Col2im { im2col: im2col.clone(), shape: input.joined.clone() };
            let matrix = matrix.reshaped(&[Dim::product(rows), depth.clone()]);
            channels_first(input.undo(if moves { matrix.apply(refold) } else { matrix }))
        }
    }
}

/// A convolution with one input channel in each group. With several outputs for each, the input's channels are repeated.
fn depthwise<'g>(conv: &Conv, operands: &[Var<'g>], weight: &[Dim], multiplier: usize) -> Var<'g> {
    let matrix = [weight[0].clone(), Dim::product(&weight[1..])];
    let with_channels = |x: Var<'g>, channels: &[usize]| -> Vec<Dim> {
        let leading = x.ty().shape()[..=conv.window_axes.len()].to_vec();
        leading.into_iter().chain(channels.iter().map(|&size| size.into())).collect_dyn()
    };
    let laid_out = |index: usize| match (conv.gives, index) {
        (Factor::Input, 0) | (Factor::Output, 1) => operands[index].reshaped(&matrix).t(),
        (Factor::Weight | Factor::Output, 0) if multiplier > 1 => {
            let x = channels_last(operands[index]);
            let repeated = x.unsqueeze(-1).apply(Broadcast { shape: with_channels(x, &[conv.groups, multiplier]) });
            repeated.reshaped(&with_channels(x, &[conv.groups * multiplier]))
        }
        _ => channels_last(operands[index]),
    };
    let op = Depthwise(Conv { groups: conv.groups * multiplier, ..conv.clone() });
    let result = laid_out(0).apply_with(op, laid_out(1));
    match conv.gives {
        Factor::Weight => result.t().reshaped(weight),
        Factor::Input if multiplier > 1 => {
            channels_first(result.reshaped(&with_channels(result, &[conv.groups, multiplier])).sum_axis(-1))
        }
        Factor::Input | Factor::Output => channels_first(result),
    }
}

/// Without strides, a transposed convolution is a plain one with its window flipped. That needs no
/// col2im, and is the faster matmul unless its result has few channels.
fn as_forward<'g>(conv: &Conv, operands: &[Var<'g>], weight: &[Dim]) -> Option<Var<'g>> {
    const MIN_CHANNELS: usize = 8;

    let taps = Dim::product(&weight[2..]).fixed()?;
    (conv.gives == Factor::Input && conv.groups == 1 && taps > 1 && weight[1].fixed()? >= MIN_CHANNELS).then_some(())?;
    let flipped = |window_axis: &WindowAxis| {
        let [before, after] = window_axis.padding.map(|padding| (window_axis.extent() - 1).checked_sub(padding));
        (window_axis.stride == 1).then_some(WindowAxis { padding: [before?, after?], ..*window_axis })
    };
    let window_axes = conv.window_axes.iter().map(flipped).collect_dyn::<Option<_>>()?;
    let [w, y] = [operands[0], operands[1]];
    let backward = w.guard().constant(&Tensor::new([taps], Vec::from_iter((0..taps as i64).rev())).ok()?);
    let by_tap = w.reshaped(&[weight[0].clone(), weight[1].clone(), taps.into()]).transpose([2, 0, 1]);
    let matrix = by_tap.gather(backward).reshaped(&[weight[0].clone() * taps, weight[1].clone()]);
    let matmul = channels_last(y).apply(Im2col { window_axes }).apply_with(matmul_of(conv), matrix);
    Some(channels_first(matmul.reshaped(&[&[y.dim(0)], &conv.spatial[..], &weight[1..2]].concat())))
}
