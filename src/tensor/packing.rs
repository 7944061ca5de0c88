//! Prepacking a stored weight for matmuls, and getting it back.

use rillgraph_kernels::matmul::narrow::{Format, Layout};
use rillgraph_kernels::matmul::{self, COLUMN_MULTIPLE, Operand, packed_width};
use rillgraph_kernels::{AlignedBytes, Isa, View};

use super::{DType, Permutation, Tensor, elements, elements_mut};
use crate::error::{Result, error};

/// How a tensor is prepacked as the right operand of matmuls.
#[derive(Clone, PartialEq)]
pub(crate) struct Packing {
    /// What is done first, as it is to the weights of a convolution.
    pub(crate) permutation: Option<Permutation>,
    pub(crate) form: PackedForm,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PackedForm {
    /// The floats make a matrix of this shape, which is the operand or its transpose.
    Floats {
        shape: [usize; 2],
        is_transposed: bool,
    },
    Narrow(Layout),
}

impl Packing {
    /// The operand's depth and columns.
    fn operand_shape(&self) -> [usize; 2] {
        match self.form {
            PackedForm::Floats { shape: [cols, depth], is_transposed: true } => [depth, cols],
            PackedForm::Floats { shape, .. } | PackedForm::Narrow(Layout { shape, .. }) => shape,
        }
    }

    /// The size of the prepacked form.
    pub(crate) fn bytes(&self) -> usize {
        let [depth, cols] = self.operand_shape();
        match self.form {
            PackedForm::Floats { .. } => depth * packed_width(cols) * size_of::<f32>(),
            PackedForm::Narrow(layout) => layout.packed_words(cols) * size_of::<u32>(),
        }
    }

    /// Memory for the prepacked form. Only its bytes matter to a plan, so it is a plain vector of words.
    fn zeros(&self, in_small_pages: bool) -> Result<Tensor> {
        let len = self.bytes();
        let bytes =
            if in_small_pages { AlignedBytes::try_zeroed_in_small_pages(len) } else { AlignedBytes::try_zeroed(len) };
        let bytes = bytes.ok_or_else(|| error!(Memory, "cannot allocate {len} bytes for prepacked weights"))?;
        Ok(Tensor::from_aligned(DType::U32, &[len / size_of::<u32>()], bytes))
    }

    pub(super) fn pack(&self, isa: Isa, plain: &[u8]) -> Result<Tensor> {
        let mut packed = self.zeros(false)?;
        let permuted = self.permutation.as_ref().map(|permutation| permutation.apply(isa, plain));
        let matrix = permuted.as_deref().unwrap_or(plain);
        match self.form {
            PackedForm::Floats { shape, is_transposed } => {
                pack_floats(isa, shape, is_transposed, 0, matrix, &mut packed)
            }
            PackedForm::Narrow(layout) => {
                layout.pack(isa, matrix, 0..layout.shape[1], elements_mut(packed.bytes_mut()))
            }
        }
        Ok(packed)
    }

    /// Like [`pack`](Self::pack), for bytes that are no longer needed, so that even one huge matrix is not held twice.
    /// Quantised weights are packed in place. Floats are packed a piece at a time from the end, and each piece is freed.
    pub(super) fn pack_and_free(&self, isa: Isa, plain: &mut AlignedBytes) -> Result<Tensor> {
        const PIECE_BYTES: usize = 32 << 20;

        if let (None, PackedForm::Narrow(layout @ Layout { format: Format::Encoded(_), .. })) =
            (&self.permutation, self.form)
        {
            let len = self.bytes();
            plain.try_resize(len).ok_or_else(|| error!(Memory, "cannot allocate {len} bytes for prepacked weights"))?;
            layout.pack_in_place(isa, elements_mut(plain));
            return Ok(Tensor::from_aligned(DType::U32, &[len / size_of::<u32>()], std::mem::take(plain)));
        }
        let (None, PackedForm::Floats { shape, is_transposed }) = (&self.permutation, self.form) else {
            return self.pack(isa, plain);
        };
        // Unless the matrix is transposed, each piece is spread over all of the result.
        let mut packed = self.zeros(plain.len() > PIECE_BYTES && !is_transposed)?;
        let row_bytes = (shape[1] * size_of::<f32>()).max(1);
        let piece_rows = (PIECE_BYTES / row_bytes).max(1).next_multiple_of(COLUMN_MULTIPLE);
        for first in (0..plain.len() / row_bytes).step_by(piece_rows).rev() {
            pack_floats(isa, shape, is_transposed, first, &plain[first * row_bytes..], &mut packed);
            if first > 0 {
                plain.truncate(first * row_bytes);
            }
        }
        Ok(packed)
    }

    /// The `len` bytes that `packed` was made from.
    pub(super) fn unpack(&self, isa: Isa, packed: &Tensor, len: usize) -> AlignedBytes {
        let mut plain = AlignedBytes::zeroed(len);
        let packed = packed.as_bytes();
        match self.form {
            PackedForm::Floats { is_transposed, .. } => {
                matmul::unpack(isa, elements(packed), self.operand_shape(), is_transposed, elements_mut(&mut plain));
            }
            PackedForm::Narrow(layout) => layout.unpack(elements(packed), &mut plain),
        }
        match &self.permutation {
            Some(permutation) => permutation.inverse().apply(isa, &plain),
            None => plain,
        }
    }
}

/// Packs the rows of a matrix of floats from `first` on, which are all of `rest`.
fn pack_floats(isa: Isa, shape: [usize; 2], is_transposed: bool, first: usize, rest: &[u8], packed: &mut Tensor) {
    let (rest, out) = (elements::<f32>(rest), elements_mut(packed.bytes_mut()));
    let [all_rows, cols] = shape;
    let rows = rest.len().checked_div(cols).unwrap_or(0);
    let operand = Operand::new(View::new(rest, [rows, cols]), is_transposed);
    match is_transposed {
        true => matmul::pack(isa, operand, &mut out[first * cols..]),
        false => matmul::pack_rows(isa, operand, first..first + rows, all_rows, out),
    }
}
