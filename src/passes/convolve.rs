//! Choosing how a matmul with an im2col matrix is computed.

use rillgraph_kernels::matmul::winograd::{FILTER_TRANSFORM, TERMS};

use super::rewrite::{one, rewrite};
use crate::error::Result;
use crate::ir::ops::{Convolve, ConvolveTransposed, Im2col, MatMul, OpDef, Pack, RightLayout, has_fast_kernels};
use crate::ir::{Block, Dim, Op, Var};
use crate::tensor::Tensor;

/// With fewer channels in or out, Winograd's transforms cost more than they save.
const MIN_CHANNELS: usize = 16;
/// Winograd's method computes two window positions at a time along each axis, so with fewer than this an odd last
/// position wastes too much.
const MIN_POSITIONS: usize = 4;

/// Rewrites `im2col(x)·b`, `im2col(x)ᵀ·b` and `col2im(a·b)` so that the im2col matrix is never stored.
///
/// The plain form has the same bits. Winograd's rounds differently, and may turn an infinity into NaN. The choice
/// follows from the types alone, so it is the same for any batch.
pub(super) fn convolve(block: &Block) -> Result<Block> {
    rewrite(block, |site| {
        site.operands.first().filter(|x| has_fast_kernels(x.dtype()))?;
        match (site.op, site.operands) {
            (&Op::MatMul(matmul), &[left, b]) => {
                let (Op::Im2col(im2col), images) = ungrouped(left).producer()? else { return None };
                let op = Convolve { im2col, matmul, is_winograd: false };
                (op.left(&images[0].ty(), &b.ty()).ok()? == left.ty()).then_some(())?;
                Some(one(winograd(&op.im2col, matmul, images[0], b).unwrap_or_else(|| images[0].apply_with(op, b))))
            }
            (Op::Col2im(col2im), &[matrix]) => {
                let (Op::MatMul(matmul), factors) = ungrouped(matrix).producer()? else { return None };
                let op = ConvolveTransposed { col2im: col2im.clone(), matmul };
                op.infer(&[&factors[0].ty(), &factors[1].ty()]).ok()?;
                Some(one(factors[0].apply_with(op, factors[1])))
            }
            _ => None,
        }
    })
}

/// Looks through the reshape between one matrix for all groups and a stack with one for each.
fn ungrouped(matrix: Var<'_>) -> Var<'_> {
    if let Some((Op::Reshape(_), source)) = matrix.producer() { source[0] } else { matrix }
}

fn winograd<'g>(im2col: &Im2col, matmul: MatMul, x: Var<'g>, b: Var<'g>) -> Option<Var<'g>> {
    let [_, height, width, channels] = &x.ty().shape().to_vec()[..] else { return None };
    // Narrow arithmetic saves as much as Winograd's method does, and would lose too much accuracy with it.
    (b.ty().rank() == 2 && !matmul.is_prepacked() && !matmul.allows_bf16).then_some(())?;
    let b = if matmul.right == RightLayout::Transposed { b.t() } else { b };
    let channels = channels.fixed()?;
    let cols = b.dim(1).fixed()?;
    let fits = im2col.window_axes.iter().zip([height, width]).all(|(window_axis, size)| {
        (window_axis.size, window_axis.stride, window_axis.dilation) == (3, 1, 1)
            && window_axis.positions(size).fixed().is_none_or(|positions| positions >= MIN_POSITIONS)
    });
    (fits && channels.min(cols) >= MIN_CHANNELS).then_some(())?;

    // The filter transform takes the nine taps of a window to Winograd's terms.
    let entry = |at: usize| FILTER_TRANSFORM[at / 9 / 4][at % 9 / 3] * FILTER_TRANSFORM[at / 9 % 4][at % 3];
    let filter = x.guard().constant(&Tensor::new([TERMS, 9], Vec::from_iter((0..TERMS * 9).map(entry))).ok()?);
    let transformed = |weights: Var<'g>, [from, to]: [usize; 2]| {
        let rows = weights.reshaped(&[from, channels * cols].map(Dim::from));
        filter.apply_with(MatMul::new(from == TERMS, false), rows).reshaped(&[to * channels, cols].map(Dim::from))
    };
    let op = |matmul| Convolve { im2col: im2col.clone(), matmul, is_winograd: true };
    Some(if matmul.transpose_left {
        transformed(x.apply_with(op(MatMul::new(true, false)), b), [TERMS, 9])
    } else {
        let packed = transformed(b, [9, TERMS]).apply(Pack { transposed: false });
        x.apply_with(op(MatMul { right: RightLayout::Packed(cols), ..matmul }), packed)
    })
}
