//! ONNX Runtime's `GatherBlockQuantized`, a lookup in a table of a few bits for each element. Only the rows that are
//! looked up are decoded.

use super::Node;
use super::blockwise::unpacked;
use crate::error::{Result, ensure};
use crate::formats::build::{along, axis_of, count, layout, shape, size, slice};
use crate::ir::{Dim, Var};
use crate::tensor::DType;

table! { n in "com.microsoft.";
    GatherBlockQuantized "bits=2|4|8 block_size gather_axis quantize_axis" => gather(n)?;
}

/// A table of `u8` has several numbers in each byte along its last axis. One of `i8` was stored in a 4-bit dtype, and
/// has been widened to one number for each byte.
fn gather<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [table, indices, scales] = n.first()?;
    let rank = table.ty().require_integer()?.rank();
    let axis = axis_of(rank, n.int("gather_axis").unwrap_or(0))?;
    let blocked = axis_of(rank, n.int("quantize_axis").unwrap_or(1))?;
    let block = count(n.int("block_size").unwrap_or(128))?;
    ensure!(block >= 16 && block.is_power_of_two(), Format, "`block_size` is {block}, and no power of two from 16");
    let is_bytes = table.dtype() == DType::U8;
    let bits = if is_bytes { count(n.int("bits").unwrap_or(4))? } else { 8 };
    ensure!(bits == 8 || axis + 1 < rank, Unsupported, "a lookup along the axis of packed numbers is not supported");
    let mut sizes = shape(table);
    sizes[rank - 1] = sizes[rank - 1].clone() * (8 / bits);
    let mut blocks = sizes.clone();
    blocks[blocked] = slice::steps(&sizes[blocked], block);

    // An index that is out of range gives zeros.
    let index_rank = indices.ty().require_integer()?.rank();
    let (indices, len) = (indices.cast(DType::I64), size(n.g(), &sizes[axis]));
    let indices = indices.less(0.0).select(indices + len, indices);
    let is_valid = indices.greater_equal(0.0) & indices.less(len);
    let indices = is_valid.select(indices, 0.0);

    let numbers = |rows: Var<'g>, len: &Dim| match bits {
        8 => Ok(rows.cast(DType::F32)),
        _ => unpacked(rows, bits).map(|all| layout::narrow(all, rank + index_rank - 2, &0.into(), len)),
    };
    let rows_of = |of_blocks: Var<'g>| {
        of_blocks.gather_along(axis, if axis == blocked { indices / block as f64 } else { indices })
    };
    let for_each_element = |of_blocks: Var<'g>| {
        if axis == blocked {
            return Ok(of_blocks);
        }
        let own = if blocked < axis { blocked } else { blocked + index_rank - 1 };
        layout::repeat(of_blocks, own, &block.into(), true)
            .map(|all| layout::narrow(all, own, &0.into(), &sizes[blocked]))
    };
    let codes = numbers(table.gather_along(axis, indices), &sizes[rank - 1])?;
    let steps = match n.optional(3) {
        Some(zeros) => {
            let mut packed = blocks.clone();
            packed[rank - 1] = slice::steps(&blocks[rank - 1], 8 / bits);
            codes - for_each_element(numbers(rows_of(zeros.conform(&packed, "zero_points")), &blocks[rank - 1])?)?
        }
        None if is_bytes => codes - f64::from(1 << (bits - 1)),
        None => codes,
    };
    let values = steps * for_each_element(rows_of(scales.conform(&blocks, "scales")).cast(DType::F32))?;
    Ok(along(is_valid, axis, rank + index_rank - 1).select(values, 0.0).cast(scales.dtype()))
}
