//! Matmuls with weights of a few bits each, which have a scale for each block along the depth.

use std::ops::Range;

use rillgraph_kernels::quantize::{BLOCK, Encoding, MAX_DEPTH, affine_block};

use super::Node;
use crate::error::{Result, ensure};
use crate::formats::build::{iota, layout, shape_from, wide};
use crate::ir::ops::Dequantize;
use crate::ir::{Dim, Var};
use crate::tensor::{DType, Tensor};

table! { n in "com.microsoft.";
    MatMulNBits "K N bits block_size accuracy_level" => matmul(n)?;
    MatMulBnb4 "K N block_size quant_type=0|1 transB training_mode" => codebook_matmul(n)?;
}

/// The `accuracy_level` that lets the activations be quantised to 8 bits.
const INT8_ACCURACY: i64 = 4;

/// The sizes of a matrix of weights.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub(super) depth: usize,
    pub(super) columns: usize,
    pub(super) bits: usize,
    pub(super) block: usize,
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

/// A matrix of weights, each of which is `(code - zero) · scale`.
pub(super) struct Blockwise<'g> {
    sizes: Sizes,
    /// The codes, the scales and any zero points, as the model has them.
    inputs: Vec<Var<'g>>,
    /// Those as floats, with a row for each column of the weights.
    codes: Var<'g>,
    scales: Var<'g>,
    zeros: Var<'g>,
}

impl<'g> Blockwise<'g> {
    pub(super) fn new(sizes: Sizes, [codes, scales]: [Var<'g>; 2], zeros: Option<Var<'g>>) -> Result<Self> {
        ensure!(sizes.block > 0, Format, "the blocks of the weights are empty");
        let inputs = Vec::from_iter([codes, scales].into_iter().chain(zeros));
        let codes = sizes.unpacked(codes, "B", sizes.blocks().saturating_mul(sizes.block))?.slice(1, ..sizes.depth);
        let scales = sizes.by_column(scales, "scales", sizes.blocks())?.cast(DType::F32);
        let zeros = match zeros {
            Some(zeros) if zeros.dtype().is_float() => {
                sizes.by_column(zeros, "zero_points", sizes.blocks())?.cast(DType::F32)
            }
            Some(zeros) => sizes.unpacked(zeros, "zero_points", sizes.blocks())?,
            None => scales.fill_like((1 << (sizes.bits - 1)) as f64),
        };
        Ok(Self { sizes, inputs, codes, scales, zeros })
    }

    /// Some of the columns, as floats `[depth, columns]`.
    pub(super) fn columns(&self, n: &Node<'_, '_, 'g>, columns: Range<usize>) -> Result<Var<'g>> {
        let Sizes { depth, block, .. } = self.sizes;
        let encoded = self.encoded(n, columns.clone())?;
        Ok(encoded.unwrap_or_else(|| self.decoded(columns, iota(n.g(), &depth.into()) / block as f64)))
    }

    /// Like [`columns`](Self::columns), in plain ops. `blocks` says which block each row is in.
    fn decoded(&self, columns: Range<usize>, blocks: Var<'g>) -> Var<'g> {
        let own = |all: Var<'g>| layout::narrow(all, 0, &columns.start.into(), &columns.len().into());
        ((own(self.codes) - own(self.zeros).gather_along(1, blocks)) * own(self.scales).gather_along(1, blocks)).t()
    }

    /// Like [`columns`](Self::columns), in the form that the kernels read, if that can hold them and they are stored.
    fn encoded(&self, n: &Node<'_, '_, 'g>, columns: Range<usize>) -> Result<Option<Var<'g>>> {
        let Sizes { depth, columns: total, bits, block } = self.sizes;
        let stored: Option<Vec<_>> = self.inputs.iter().map(|&input| n.importer.stored.tensor_of(input)).collect();
        let has_kernel = bits == 4 && block.is_multiple_of(BLOCK) && (1..=MAX_DEPTH).contains(&depth);
        let has_columns = !columns.is_empty() && columns.end <= total;
        let Some(stored) = stored.filter(|_| has_kernel && has_columns && !n.g().has_failed()) else { return Ok(None) };

        let nibble = |bytes: &[u8], at: usize| bytes[at / 2] >> (4 * (at % 2)) & 15;
        let scales = stored[1].cast(DType::F32)?;
        let zeros = stored.get(2).map(|it| if it.dtype().is_float() { it.cast(DType::F32) } else { Ok(it.clone()) });
        let zeros = zeros.transpose()?;
        let (codes, scales, blocks) = (stored[0].as_bytes(), scales.as_slice::<f32>()?, self.sizes.blocks());
        let mut words = Vec::new();
        for column in columns.clone() {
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
        self.inputs.iter().for_each(|&input| n.importer.stored.note_replaced(input));
        let encoding = Encoding::Affine4 { quantizes_left: n.int("accuracy_level") == Some(INT8_ACCURACY) };
        let words = n.g().constant(&Tensor::from_words(columns.len(), &words)?);
        Ok(Some(words.apply(Dequantize { encoding, shape: vec![depth, columns.len()], order: vec![1, 0] })))
    }
}

/// The fifth input may say which block each row of the weights is in.
fn matmul<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, codes, scales] = n.first()?;
    let sizes = Sizes::of(n)?;
    let weights = Blockwise::new(sizes, [codes, scales], n.optional(3))?;
    let weights = match n.optional(4) {
        Some(blocks) => weights.decoded(0..sizes.columns, blocks.slice(0, ..sizes.depth)),
        None => weights.columns(n, 0..sizes.columns)?,
    };
    let product = wide(x).matmul(weights);
    Ok(n.optional(5).map_or(product, |bias| product + wide(bias)).cast(x.dtype()))
}

/// The values of the first eight codes of bitsandbytes' FP4. The other eight are their negatives.
const FP4: [f32; 8] = [0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25];
/// The values of the codes of NF4, which are quantiles of a normal distribution.
const NF4: [f32; 16] = [
    -1.0,
    -0.6961928,
    -0.52507305,
    -0.3949175,
    -0.28444138,
    -0.18477343,
    -0.091050036,
    0.0,
    0.0795803,
    0.1609302,
    0.2461123,
    0.33791524,
    0.44070983,
    0.562617,
    0.72295684,
    1.0,
];

/// The weights are one run of 4-bit codes, column after column, with the first of a byte in its highest bits.
fn codebook_matmul<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let g = n.g();
    let [x, bytes, scales] = n.first()?;
    let Sizes { depth, columns, block, .. } = Sizes::of(n)?;
    let count = depth.saturating_mul(columns);
    let values = match n.required("quant_type", n.int("quant_type"))? {
        0 => [FP4, FP4.map(|value| -value)].concat(),
        _ => NF4.to_vec(),
    };
    ensure!(bytes.dtype() == DType::U8, Format, "`B` is {}, and not of bytes", bytes.ty());
    let codes = unpacked(bytes.reshaped(&[count.div_ceil(2).into(), Dim::ONE]), 4)?.flipped(1).cast(DType::I32);
    let values = layout::merge(g.constant(&Tensor::new([16], values)?).gather(codes), 0..2)?;
    let scales = scales.cast(DType::F32).reshaped(&[count.div_ceil(block).into()]);
    let weights = values.slice(0, ..count) * layout::repeat(scales, 0, &block.into(), true)?.slice(0, ..count);
    let weights = weights.reshaped(&[columns, depth].map(Dim::from));
    Ok(wide(x).matmul(if n.flag("transB", true) { weights.t() } else { weights }).cast(x.dtype()))
}
