//! Choosing the kernels for weights of fewer than 32 bits.
//!
//! A program says what such weights mean as floats, with `dequantize` or a cast. That is all that gradients, exporters
//! and the interpreter need. The rules here find the matmuls and lookups that can read the narrow form instead.

use rillgraph_kernels::matmul::narrow::{Format, Layout};
use rillgraph_kernels::quantize::Encoding;
use rustc_hash::FxHashMap;

use super::decompose::is_half;
use super::rewrite::{one, rewrite, rewrite_with};
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::ops::{
    Barrier, Cast, Constant, DecodeRows, Dequantize, EncodeRows, Fill, Gather, Iota, MatMul, PackNarrow, RightLayout,
};
use crate::ir::{Block, Op, Var, Vars};
use crate::tensor::{DType, Scalar};

/// Through how many ops a weight is followed back to its narrow form.
pub(super) const MAX_STEPS: usize = 12;
/// The greatest depth at which the products of bytes cannot overflow `i32`.
pub(super) const MAX_BYTE_DEPTH: usize = i32::MAX as usize / (255 * 128);

/// Takes back the permission to round to `bf16`, for a CPU on which that would gain nothing.
pub(super) fn ignore_bf16(block: &Block) -> Result<Block> {
    rewrite(block, |site| site.op.allows_bf16().then(|| site.g.emit(site.op.allowing_bf16(false), site.operands)))
}

/// Whether [`choose_narrow_kernels`] may have anything to do.
pub(super) fn has_narrow_weights(block: &Block) -> bool {
    block.any_op(&|op| matches!(op, Op::Dequantize(_)))
        || has_cast_from(block, &[DType::U8, DType::I8, DType::F16, DType::BF16])
}

/// Whether a block, or any nested in it, casts a value of one of these dtypes.
pub(super) fn has_cast_from(block: &Block, dtypes: &[DType]) -> bool {
    let mut found = false;
    block.walk(&mut |block| {
        let mut casts = block.nodes.iter().filter(|node| matches!(node.op, Op::Cast(_)));
        found |= casts.any(|node| dtypes.contains(&block.types[node.operands[0]].dtype()));
    });
    found
}

/// Gives matmuls their integer kernels, and has lookups decode only their own rows.
///
/// ```text
/// x·dequantize(q)ᵀ            becomes   x·pack(q)
/// dy·dequantize(q: 8 bits)    becomes   dy·pack(quantize(decode(pack(q))ᵀ)), which is quantised once
/// dy·dequantize(q: 4 bits)    becomes   dy·decode(pack(q)), which is decoded in each run
/// cast(a: u8)·cast(b: i8)     becomes   cast(a·pack(b))
/// gather(dequantize(q), ids)  becomes   decode(q, ids)
/// gather(cast(table), ids)    becomes   cast(gather(table, ids))
/// ```
///
/// Only the first two change any value, by quantising. What is left of `dequantize` is decoded whole.
pub(super) fn choose_narrow_kernels(block: &Block) -> Result<Block> {
    let chosen = rewrite(block, |site| match (site.op, site.operands) {
        (&Op::MatMul(matmul), &[a, b]) => encoded_matmul(matmul, a, b).or_else(|| byte_matmul(matmul, a, b)).map(one),
        (Op::Gather(_), &[table, ids]) => narrow_lookup(table, ids).map(one),
        // The sums of an integer kernel need not pass through f64, which holds them exactly.
        (&Op::Cast(Cast(dtype @ (DType::I32 | DType::F32))), &[sums]) if sums.dtype() == DType::F64 => {
            Some(one(before_cast(sums, DType::I32, MAX_STEPS)?.cast(dtype)))
        }
        _ => None,
    })?;
    rewrite(&chosen, |site| {
        let Op::Dequantize(op) = site.op else { return None };
        let decode = DecodeRows { layout: op.layout(), is_packed: false, is_checked: false };
        Some(one(op.rearranged(site.operands[0].apply_with(decode, all_rows(site.operands[0], op.layout())))))
    })
}

fn all_rows(words: Var<'_>, layout: Layout) -> Var<'_> {
    words.guard().source(Iota { size: layout.shape[1].into(), restarts: false })
}

fn encoded_matmul<'g>(matmul: MatMul, a: Var<'g>, b: Var<'g>) -> Option<Var<'g>> {
    let (op, words, rows_are_rows) = encoded_matrix(b)?;
    let layout = op.layout();
    let packed = words.apply(PackNarrow(layout));
    if rows_are_rows == (matmul.right == RightLayout::Transposed) {
        return Some(
            a.apply_with(MatMul { right: RightLayout::Narrow(layout.format, layout.shape), ..matmul }, packed),
        );
    }
    if op.encoding == Encoding::Int8 && layout.shape[1] > 0 {
        return Some(across_rows(if matmul.transpose_left { a.t() } else { a }, packed, layout));
    }
    // The barrier keeps the floats from being precomputed, so that only one weight's are alive at a time. A scan would
    // decode them in each step, so there they are kept.
    let rows = all_rows(words, layout);
    let rows = if a.ty().mentions_active() { rows } else { rows.apply_with(Barrier, a) };
    let floats = packed.apply_with(DecodeRows { layout, is_packed: true, is_checked: false }, rows);
    Some(a.apply_with(matmul.transposing(matmul.transpose_left, false), floats))
}

/// Multiplies `a` by weights of 8 bits so that the sums run across their rows, as those of a gradient do. The integer kernel
/// sums along rows, so the transpose of the weights is quantised too.
///
/// The gradient of a vocabulary's logits has a few large elements and a long tail, which one scale would round to zero. So
/// long rows of `a` are cut into pieces, each of which gets its own scale.
fn across_rows<'g>(a: Var<'g>, packed: Var<'g>, layout: Layout) -> Var<'g> {
    /// Shorter pieces keep the tail better, but with 512 a run of SmolLM2-135M takes a third more memory.
    const MAX_PIECE: usize = 2048;

    let [columns, rows] = layout.shape;
    let product = |start: usize| {
        let piece = start..rows.min(start + MAX_PIECE);
        let own = Layout { shape: [piece.len(), columns], ..layout };
        let decode = DecodeRows { layout, is_packed: true, is_checked: false };
        let floats = packed.apply_with(decode, all_rows(packed, layout).slice(0, piece.clone()));
        let weights = floats.t().apply(EncodeRows { depth: piece.len() }).apply(PackNarrow(own));
        a.slice(-1, piece)
            .apply_with(MatMul { right: RightLayout::Narrow(own.format, own.shape), ..MatMul::PLAIN }, weights)
    };
    (MAX_PIECE..rows).step_by(MAX_PIECE).fold(product(0), |sum, start| sum + product(start))
}

/// If a matrix is made of dequantised rows: their op, their words, and whether they are its rows or else its columns.
fn encoded_matrix(matrix: Var<'_>) -> Option<(Dequantize, Var<'_>, bool)> {
    let shape: [usize; 2] = matrix.ty().fixed_shape()?.try_into().ok()?;
    let mut value = if let Some((Op::Reshape(_), source)) = matrix.producer() { source[0] } else { matrix };
    // The axis of `value` that each axis before the reshape is.
    let mut order = Vec::from_iter(0..value.ty().rank());
    while let Some((Op::Transpose(transpose), source)) = value.producer() {
        order.iter_mut().for_each(|axis| *axis = transpose.order[*axis]);
        value = source[0];
    }
    let (Op::Dequantize(op), words) = value.producer()? else { return None };
    let [depth, rows] = op.layout().shape;
    // Axes of size one can be anywhere.
    let sized = |order: &[usize]| Vec::from_iter(order.iter().copied().filter(|&axis| op.shape[axis] != 1));
    let are_rows = sized(&order) == sized(&op.order) && shape == [rows, depth];
    order.rotate_right(1);
    let are_columns = sized(&order) == sized(&op.order) && shape == [depth, rows];
    (are_rows || are_columns).then_some((op, words[0], are_rows))
}

/// A matmul of widened bytes. The integer kernel has the same result, since no sum is rounded in these dtypes.
fn byte_matmul<'g>(matmul: MatMul, a: Var<'g>, b: Var<'g>) -> Option<Var<'g>> {
    let dtype = Some(a.dtype()).filter(|dtype| matches!(dtype, DType::I32 | DType::I64 | DType::F64))?;
    let layout = layout_of(matmul, b, Format::Bytes).filter(|layout| layout.shape[0] <= MAX_BYTE_DEPTH)?;
    let a = before_cast(a, DType::U8, MAX_STEPS)?;
    let packed = before_cast(b, DType::I8, MAX_STEPS)?.apply(PackNarrow(layout));
    let op = MatMul { right: RightLayout::Narrow(Format::Bytes, layout.shape), ..MatMul::PLAIN };
    Some(if matmul.transpose_left { a.t() } else { a }.apply_with(op, packed).cast(dtype))
}

/// The layout of a right operand that is one matrix of fixed shape.
fn layout_of(matmul: MatMul, b: Var<'_>, format: Format) -> Option<Layout> {
    let stored = b.ty().fixed_shape().filter(|shape| shape.len() == 2)?;
    let shape = matmul.right_axes().map(|axis| stored[axis]);
    Some(Layout { format, shape, is_transposed: matmul.right == RightLayout::Transposed })
}

/// Prepacks a right operand as halves, if it has been widened from them or may be rounded to them.
pub(super) fn pack_halves(matmul: MatMul, b: Var<'_>) -> Option<(RightLayout, Var<'_>)> {
    let stored = |dtype| before_cast(b, dtype, MAX_STEPS);
    let (format, halves) = match stored(DType::BF16) {
        Some(halves) => (Format::Bf16, halves),
        None if matmul.allows_bf16 => (Format::Bf16, b.cast(DType::BF16)),
        None => (Format::F16, stored(DType::F16)?),
    };
    let layout = layout_of(matmul, b, format)?;
    Some((RightLayout::Narrow(format, layout.shape), halves.apply(PackNarrow(layout))))
}

/// The elements of `x` in `dtype`, if they were cast from that and have at most been moved since.
pub(super) fn before_cast(x: Var<'_>, dtype: DType, max_steps: usize) -> Option<Var<'_>> {
    let (op, operands) = x.producer()?;
    match op {
        Op::Cast(_) if operands[0].dtype() == dtype => Some(operands[0]),
        // These dtypes hold every byte exactly.
        Op::Cast(_) if dtype.size() == 1 && matches!(operands[0].dtype(), DType::F32 | DType::F64 | DType::I32) => {
            before_cast(operands[0], dtype, max_steps.checked_sub(1)?)
        }
        Op::Reshape(_)
        | Op::Conform(_)
        | Op::Transpose(_)
        | Op::Broadcast(_)
        | Op::Slice(_)
        | Op::Concat(_)
        | Op::Im2col(_) => {
            let narrow = operands.iter().map(|&operand| before_cast(operand, dtype, max_steps.checked_sub(1)?));
            Some(x.beside(op, &narrow.collect_dyn::<Option<Vars<'_>>>()?))
        }
        // Constant folding has already done the cast of these bytes.
        Op::Fill(Fill { ty, value }) if dtype.size() == 1 => {
            let byte: Scalar = value.to_dtype(dtype);
            (byte.to_dtype(ty.dtype()) == value).then(|| x.beside(Fill { ty: ty.with_dtype(dtype), value: byte }, &[]))
        }
        Op::Constant(Constant(wide)) if dtype.size() == 1 => {
            let bytes = wide.cast(dtype).ok()?;
            (bytes.cast(wide.dtype()).ok()? == wide).then(|| x.guard().constant(&bytes))
        }
        _ => None,
    }
}

fn narrow_lookup<'g>(table: Var<'g>, ids: Var<'g>) -> Option<Var<'g>> {
    match table.producer()? {
        (Op::Dequantize(op), words) if op.order == [0, 1] => {
            Some(words[0].apply_with(DecodeRows { layout: op.layout(), is_packed: false, is_checked: true }, ids))
        }
        (Op::Cast(cast), source) if source[0].ty().fixed_shape().is_some() => {
            let of_halves = || {
                (is_half(source[0].dtype()) && source[0].producer().is_none())
                    .then(|| source[0].apply_with(Gather, ids))
            };
            Some(narrow_lookup(source[0], ids).or_else(of_halves)?.apply(cast))
        }
        _ => None,
    }
}

/// Has lookups in a table that is also prepacked read that form, so that a tied table is held once.
pub(super) fn share_tables(block: &Block) -> Result<Block> {
    let prepacked_tables = |block: &Block, _: Option<&_>| -> FxHashMap<_, _> {
        let tables = block.nodes.iter().filter_map(|node| match node.op {
            Op::PackNarrow(PackNarrow(layout)) if layout.is_transposed && layout.format != Format::Bytes => {
                Some((node.operands[0], layout))
            }
            _ => None,
        });
        tables.collect_dyn()
    };
    rewrite_with(block, prepacked_tables, |site, tables| {
        let (Op::Gather(_) | Op::DecodeRows(_), &[table, ids]) = (site.op, site.operands) else { return None };
        let layout = *tables.get(&site.node.operands[0])?;
        let (is_checked, dtype) = match site.op {
            Op::DecodeRows(op) if op.layout == layout => (op.is_checked, DType::F32),
            Op::Gather(_) if is_half(table.dtype()) && layout.shape[0] > 0 => (true, table.dtype()),
            _ => return None,
        };
        let rows = table.apply(PackNarrow(layout)).apply_with(DecodeRows { layout, is_packed: true, is_checked }, ids);
        Some(one(rows.cast(dtype)))
    })
}
