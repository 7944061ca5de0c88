//! `Pack` and `Unpack`, which store small codes as a stream of bits.
//!
//! A group of codes is the digits of one number. The bits of those numbers, lowest first, are the bits of the words.

use super::Node;
use crate::error::{Result, ensure, error};
use crate::formats::build::{exact_shape, layout, shape_from, slice};
use crate::ir::Var;
use crate::tensor::{DType, Tensor};

table! { n;
    Pack "axis bits radix group_size output_type=2|12" => pack(n)?;
    Unpack "axis bits radix group_size" => unpack(n)?;
}

/// A way to write a number: as `count` digits in base `radix`, the lowest first.
#[derive(Clone, Copy)]
struct Digits {
    radix: i64,
    count: usize,
}

impl Digits {
    /// How a node's codes make up a group, and how that is stored in bits.
    fn of_groups(n: &Node<'_, '_, '_>) -> Result<[Self; 2]> {
        let (radix, count) = match (n.int("bits"), n.int("radix"), n.int("group_size")) {
            (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
            (None, Some(radix @ 2..=256), Some(count @ 1..=63)) => (radix, count as u32),
            _ => return Err(error!(Format, "needs `bits` from 1 to 8, or a `radix` from 2 to 256 and a `group_size`")),
        };
        let values = i64::checked_pow(radix, count).ok_or_else(|| error!(Format, "a group has more than 63 bits"))?;
        Ok([Self { radix, count: count as usize }, Self { radix: 2, count: (values - 1).ilog2() as usize + 1 }])
    }

    fn of_words(dtype: DType) -> Result<Self> {
        ensure!(matches!(dtype, DType::U8 | DType::U32), Type, "the words must be u8 or u32, not {dtype}");
        Ok(Self { radix: 2, count: 8 * dtype.size() })
    }

    fn place_values<'g>(self, like: Var<'g>) -> Result<Var<'g>> {
        let values = Vec::from_iter((0..self.count as u32).map(|place| self.radix.pow(place)));
        Ok(like.guard().constant(&Tensor::new([self.count], values)?))
    }

    /// Replaces each number of the rows of a matrix with its digits.
    fn split(self, numbers: Var<'_>) -> Result<Var<'_>> {
        layout::merge(numbers.unsqueeze(2) / self.place_values(numbers)? % self.radix as f64, 1..3)
    }

    /// Undoes [`split`](Self::split). The last number of a row may lack its highest digits.
    fn join(self, digits: Var<'_>) -> Result<Var<'_>> {
        let [rows, len] = exact_shape(digits)?;
        let numbers = slice::steps(&len, self.count);
        let digits = digits.pad(1, 0, self.count - 1, 0.0);
        let digits = layout::narrow(digits, 1, &0.into(), &(numbers.clone() * self.count));
        Ok((digits.reshaped(&[rows, numbers, self.count.into()]) * self.place_values(digits)?).sum_axis(2))
    }
}

/// Applies `convert` to the first input as a matrix of `i64`, whose rows run along the node's axis.
fn along_axis<'g>(n: &Node<'_, '_, 'g>, convert: &dyn Fn(Var<'g>) -> Result<Var<'g>>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let axis = n.axis(x, -1)?;
    let last = x.ty().require_integer()?.rank() - 1;
    let moved = x.cast(DType::I64).moved(axis, last);
    let mut shape = shape_from(moved, last + 1)?;
    let rows = convert(layout::merge(moved, 0..last)?)?;
    shape[last] = rows.dim(1);
    Ok(rows.reshaped(&shape).moved(last, axis))
}

fn pack<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [codes, bits] = Digits::of_groups(n)?;
    let dtype = n.dtype("output_type")?.unwrap_or(DType::U8);
    let words = Digits::of_words(dtype)?;
    Ok(along_axis(n, &|rows| words.join(bits.split(codes.join(rows)?)?))?.cast(dtype))
}

fn unpack<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [codes, bits] = Digits::of_groups(n)?;
    let words = Digits::of_words(n.x(0)?.dtype())?;
    let count = n.size(1)?;
    let unpacked = |rows| Ok(layout::narrow(codes.split(bits.join(words.split(rows)?)?)?, 1, &0.into(), &count));
    Ok(along_axis(n, &unpacked)?.cast(DType::U8))
}
