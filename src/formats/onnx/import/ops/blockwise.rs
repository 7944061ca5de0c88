//! ONNX Runtime's `MatMulNBits`, whose weights have a few bits each, and a scale for each block along the depth.

use rillgraph_kernels::quantize::{BLOCK, Encoding, MAX_DEPTH, affine_block};

use super::Node;
use crate::error::{Result, ensure};
use crate::formats::build::{iota, layout, shape_from, wide};
use crate::ir::ops::Dequantize;
use crate::ir::{Dim, Var};
use crate::tensor::{DType, Tensor};

table! { n in "com.microsoft.";
    MatMulNBits "K N bits block_size accuracy_level" => matmul(n)?;
}

/// The `accuracy_level` that lets the activations be quantised to 8 bits.
const INT8_ACCURACY: i64 = 4;

/// The sizes that a node's attributes give.
#[derive(Clone, Copy)]
struct Sizes {
    depth: usize,
    columns: usize,
    bits: usize,
    block: usize,
}

impl Sizes {
    fn of(n: &Node<'_, '_, '_>) -> Result<Self> {
        let bits = n.int("bits").unwrap_or(4);
        ensure!(matches!(bits, 2 | 4 | 8), Unsupported, "weights of {bits} bits are not supported");
        let block = n.count("block_size")?;
        ensure!(block >= 16 && block.is_power_of_two(), Format, "`block_size` is {block}, and no power of two from 16");
        Ok(Self { depth: n.count("K")?, columns: n.count("N")?, bits: bits as usize, block })
    }

    fn blocks(self) -> usize {
        self.depth.div_ceil(self.block)
    }

    /// An input as a matrix with a row for each column of the weights.
    fn by_column<'g>(self, input: Var<'g>, name: &str, width: usize) -> Result<Var<'g>> {
        let Self { depth, columns, .. } = self;
        let fits = input.ty().count().fixed().is_some_and(|count| Some(count) == columns.checked_mul(width));
        ensure!(fits, Format, "`{name}` is {}, which does not fit {columns} columns of depth {depth}", input.ty());
        Ok(input.reshaped(&[columns, width].map(Dim::from)))
    }

    /// The first `count` numbers of each row of bytes, as floats.
    fn unpacked<'g>(self, bytes: Var<'g>, name: &str, count: usize) -> Result<Var<'g>> {
        ensure!(bytes.dtype() == DType::U8, Format, "`{name}` is {}, and not of bytes", bytes.ty());
        Ok(unpacked(self.by_column(bytes, name, count.div_ceil(8 / self.bits))?, self.bits)?.slice(1, ..count))
    }
}

/// The numbers of `bits` bits that are packed along the last axis of `bytes`, as f32. The first is in the lowest bits.
pub(super) fn unpacked(bytes: Var<'_>, bits: usize) -> Result<Var<'_>> {
    let rank = shape_from(bytes, 1)?.len();
    let bytes = bytes.cast(DType::F32).unsqueeze(-1);
    let above = |bits: usize| (bytes / (1 << bits) as f64).floor();
    let number = |at: usize| above(at * bits) - above((at + 1) * bits) * (1 << bits) as f64;
    layout::merge(bytes.guard().concat(-1, Vec::from_iter((0..8 / bits).map(number))), rank - 1..rank + 1)
}

fn matmul<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    ensure!(n.optional(4).is_none(), Unsupported, "the input `g_idx` is not supported");
    let [x, codes, scales] = n.first()?;
    let sizes = Sizes::of(n)?;
    let Sizes { depth, bits, block, .. } = sizes;
    let codes = sizes.unpacked(codes, "B", sizes.blocks().saturating_mul(block))?;
    let scales = sizes.by_column(scales, "scales", sizes.blocks())?.cast(DType::F32);
    let zeros = match n.optional(3) {
        Some(zeros) if zeros.dtype().is_float() => {
            sizes.by_column(zeros, "zero_points", sizes.blocks())?.cast(DType::F32)
        }
        Some(zeros) => sizes.unpacked(zeros, "zero_points", sizes.blocks())?,
        None => scales.fill_like((1 << (bits - 1)) as f64),
    };
    let weights = encoded(n, sizes)?.unwrap_or_else(|| {
        let of_each = |of_blocks: Var<'g>| of_blocks.gather_along(1, iota(n.g(), &depth.into()) / block as f64);
        ((codes.slice(1, ..depth) - of_each(zeros)) * of_each(scales)).t()
    });
    let product = wide(x).matmul(weights);
    Ok(n.optional(5).map_or(product, |bias| product + wide(bias)).cast(x.dtype()))
}

/// The weights in the form that the kernels read, if that can hold them and they are all stored. The inputs have the
/// right sizes.
fn encoded<'g>(n: &Node<'_, '_, 'g>, sizes: Sizes) -> Result<Option<Var<'g>>> {
    let Sizes { depth, columns, bits, block } = sizes;
    let inputs = Vec::from_iter([1, 2, 3].into_iter().filter_map(|place| n.optional(place)));
    let stored: Option<Vec<_>> = inputs.iter().map(|&input| n.importer.stored.tensor_of(input)).collect();
    let has_kernel = bits == 4 && block >= BLOCK && (1..=MAX_DEPTH).contains(&depth) && columns > 0;
    let Some(stored) = stored.filter(|_| has_kernel && !n.g().has_failed()) else { return Ok(None) };

    let nibble = |bytes: &[u8], at: usize| bytes[at / 2] >> (4 * (at % 2)) & 15;
    let scales = stored[1].cast(DType::F32)?;
    let zeros =
        stored.get(2).map(|it| if it.dtype().is_float() { it.cast(DType::F32) } else { Ok(it.clone()) }).transpose()?;
    let (codes, scales, blocks) = (stored[0].as_bytes(), scales.as_slice::<f32>()?, sizes.blocks());
    let mut words = Vec::new();
    for column in 0..columns {
        for first in (0..depth).step_by(BLOCK) {
            let index = column * blocks + first / block;
            let zero = match &zeros {
                Some(zeros) if zeros.dtype().is_float() => zeros.as_slice::<f32>()?[index],
                Some(zeros) => nibble(&zeros.as_bytes()[column * blocks.div_ceil(2)..], first / block).into(),
                None => 8.0,
            };
            let own = &codes[(column * blocks * block + first) / 2..][..BLOCK / 2];
            words.extend(affine_block(scales[index], zero, &std::array::from_fn(|at| nibble(own, at))));
        }
    }
    inputs.into_iter().for_each(|input| n.importer.stored.note_replaced(input));
    let encoding = Encoding::Affine4 { quantizes_left: n.int("accuracy_level") == Some(INT8_ACCURACY) };
    let words = n.g().constant(&Tensor::from_words(columns, &words)?);
    Ok(Some(words.apply(Dequantize { encoding, shape: vec![depth, columns], order: vec![1, 0] })))
}
