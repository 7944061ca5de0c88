//! The memory of a tensor, and how a loaded weight is held only once.
//!
//! Matmuls read their weights prepacked. A weight's plain bytes are then dead weight, but they cannot be freed while
//! anyone might hold a reference to them. So a tensor from a file starts out *resting*: nobody has borrowed its bytes
//! yet. Prepacking a resting tensor replaces them. If someone asks for them later, they are unpacked and stay.

use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rillgraph_kernels::matmul::{self, COLUMN_MULTIPLE, Operand, packed_width};
use rillgraph_kernels::{AlignedBytes, Isa, View};

use super::{DType, Permutation, Tensor, elements, elements_mut};
use crate::error::{Result, error};

pub(super) enum Data {
    Plain(AlignedBytes),
    Loaded(Loaded),
}

/// At any time, just one of `plain` and `resting` has the elements.
pub(super) struct Loaded {
    len: usize,
    plain: OnceLock<Arc<AlignedBytes>>,
    resting: Mutex<Option<Resting>>,
}

enum Resting {
    Plain(Arc<AlignedBytes>),
    Packed(Tensor, Packing),
}

/// How a tensor of floats is prepacked as the right operand of matmuls.
#[derive(Clone)]
pub(crate) struct Packing {
    pub(crate) isa: Isa,
    /// What is done first, as it is to the weights of a convolution.
    pub(crate) permutation: Option<Permutation>,
    /// The shape of the matrix that the elements then make.
    pub(crate) shape: [usize; 2],
    /// Whether the operand is the transpose of that.
    pub(crate) is_transposed: bool,
}

impl Packing {
    /// The operand's depth and columns.
    fn operand_shape(&self) -> [usize; 2] {
        let [rows, cols] = self.shape;
        if self.is_transposed { [cols, rows] } else { [rows, cols] }
    }

    fn zeros(&self, in_small_pages: bool) -> Result<Tensor> {
        let [depth, cols] = self.operand_shape();
        let len = depth * packed_width(cols) * size_of::<f32>();
        let bytes =
            if in_small_pages { AlignedBytes::try_zeroed_in_small_pages(len) } else { AlignedBytes::try_zeroed(len) };
        let bytes = bytes.ok_or_else(|| error!(Memory, "cannot allocate {len} bytes for prepacked weights"))?;
        Ok(Tensor::from_aligned(DType::F32, &[depth, packed_width(cols)], bytes))
    }

    /// Packs the stored rows from `first` on, which are all of `rest`.
    fn pack(&self, first: usize, rest: &[u8], packed: &mut Tensor) {
        let (rest, out) = (elements::<f32>(rest), elements_mut(packed.bytes_mut()));
        let [depth, _] = self.operand_shape();
        let rows = rest.len().checked_div(self.shape[1]).unwrap_or(0);
        let operand = Operand::new(View::new(rest, [rows, self.shape[1]]), self.is_transposed);
        match self.is_transposed {
            true => matmul::pack(self.isa, operand, &mut out[first * depth..]),
            false => matmul::pack_rows(self.isa, operand, first..first + rows, depth, out),
        }
    }

    /// Packs a piece at a time from the end, and frees each piece, so that even one huge matrix is not held twice.
    fn pack_and_free(&self, plain: &mut AlignedBytes) -> Result<Tensor> {
        const PIECE_BYTES: usize = 32 << 20;

        // Unless the matrix is transposed, each piece is spread over all of the result.
        let mut packed = self.zeros(plain.len() > PIECE_BYTES && !self.is_transposed)?;
        let row_bytes = (self.shape[1] * size_of::<f32>()).max(1);
        let piece_rows = (PIECE_BYTES / row_bytes).max(1).next_multiple_of(COLUMN_MULTIPLE);
        for first in (0..plain.len() / row_bytes).step_by(piece_rows).rev() {
            self.pack(first, &plain[first * row_bytes..], &mut packed);
            if first > 0 {
                plain.truncate(first * row_bytes);
            }
        }
        Ok(packed)
    }

    fn pack_whole(&self, plain: &[u8]) -> Result<Tensor> {
        let mut packed = self.zeros(false)?;
        let permuted = self.permutation.as_ref().map(|permutation| permutation.apply(self.isa, plain));
        self.pack(0, permuted.as_deref().unwrap_or(plain), &mut packed);
        Ok(packed)
    }

    fn unpack(&self, packed: &Tensor, len: usize) -> AlignedBytes {
        let mut plain = AlignedBytes::zeroed(len);
        matmul::unpack(
            self.isa,
            elements(packed.as_bytes()),
            self.operand_shape(),
            self.is_transposed,
            elements_mut(&mut plain),
        );
        match &self.permutation {
            Some(permutation) => permutation.inverse().apply(self.isa, &plain),
            None => plain,
        }
    }

    fn is(&self, other: &Packing) -> bool {
        (self.isa.name(), self.shape, self.is_transposed) == (other.isa.name(), other.shape, other.is_transposed)
            && self.permutation == other.permutation
    }
}

impl Loaded {
    fn resting(&self) -> std::sync::MutexGuard<'_, Option<Resting>> {
        self.resting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn plain_of(&self, resting: &Resting) -> Arc<AlignedBytes> {
        match resting {
            Resting::Plain(plain) => Arc::clone(plain),
            Resting::Packed(packed, packing) => Arc::new(packing.unpack(packed, self.len)),
        }
    }

    fn plain(&self) -> &Arc<AlignedBytes> {
        self.plain.get_or_init(|| self.plain_of(&self.resting().take().expect("it rests until it is borrowed")))
    }
}

impl Data {
    /// Bytes that nobody has borrowed.
    pub(super) fn resting(bytes: Arc<AlignedBytes>) -> Self {
        Data::Loaded(Loaded {
            len: bytes.len(),
            plain: OnceLock::new(),
            resting: Mutex::new(Some(Resting::Plain(bytes))),
        })
    }

    /// The number of bytes. Unlike a dereference, this leaves them at rest.
    #[inline]
    pub(super) fn len(&self) -> usize {
        match self {
            Data::Plain(bytes) => bytes.len(),
            Data::Loaded(loaded) => loaded.len,
        }
    }

    /// The bytes for writing. They are copied first if anything shares them.
    #[inline]
    pub(super) fn make_mut(this: &mut Arc<Data>) -> &mut [u8] {
        if let Data::Loaded(loaded) = &**this {
            let bytes = Arc::clone(loaded.plain());
            // If this was the only reference, dropping it leaves the bytes unshared.
            *this = Arc::new(Data::Plain(AlignedBytes::default()));
            *this = Arc::new(Data::Plain(Arc::unwrap_or_clone(bytes)));
        }
        match Arc::make_mut(this) {
            Data::Plain(bytes) => bytes,
            Data::Loaded(_) => unreachable!("it has just been made plain"),
        }
    }
}

impl Clone for Data {
    fn clone(&self) -> Self {
        Data::Plain(AlignedBytes::clone(self))
    }
}

impl Deref for Data {
    type Target = AlignedBytes;

    #[inline]
    fn deref(&self) -> &AlignedBytes {
        match self {
            Data::Plain(bytes) => bytes,
            Data::Loaded(loaded) => loaded.plain(),
        }
    }
}

impl Tensor {
    /// Takes over bytes without copying them.
    pub(crate) fn from_aligned(dtype: DType, shape: &[usize], bytes: AlignedBytes) -> Self {
        debug_assert_eq!(bytes.len(), shape.iter().product::<usize>() * dtype.size());
        Self { dtype, shape: shape.into(), levels: Vec::new(), data: Arc::new(Data::Plain(bytes)) }
    }

    /// Its memory for another use, unless another tensor shares it.
    pub(crate) fn into_memory(self) -> Option<AlignedBytes> {
        if let Data::Plain(bytes) = Arc::into_inner(self.data)? { Some(bytes) } else { None }
    }

    /// A number that only tensors with the same memory share. Unlike the address of the bytes, it leaves them at rest.
    #[cfg(feature = "formats")]
    pub(crate) fn data_address(&self) -> usize {
        Arc::as_ptr(&self.data).addr()
    }

    /// An equal tensor to read for a short while, which leaves this one at rest.
    pub(crate) fn peek(&self) -> Tensor {
        let Data::Loaded(loaded) = &*self.data else { return self.clone() };
        let plain = loaded.resting().as_ref().map(|resting| loaded.plain_of(resting));
        plain.map_or_else(|| self.clone(), |plain| Tensor { data: Arc::new(Data::resting(plain)), ..self.clone() })
    }

    /// These floats, prepacked. If they are at rest, the result takes the place of their bytes.
    pub(crate) fn prepacked(&self, packing: Packing) -> Result<Tensor> {
        if let Data::Loaded(loaded) = &*self.data {
            let mut resting = loaded.resting();
            match &mut *resting {
                Some(Resting::Packed(packed, own)) if own.is(&packing) => return Ok(packed.clone()),
                Some(Resting::Plain(plain)) => {
                    let packed = match Arc::get_mut(plain).filter(|_| packing.permutation.is_none()) {
                        Some(plain) => packing.pack_and_free(plain)?,
                        None => packing.pack_whole(plain)?,
                    };
                    *resting = Some(Resting::Packed(packed.clone(), packing));
                    return Ok(packed);
                }
                _ => {}
            }
        }
        packing.pack_whole(self.peek().as_bytes())
    }
}
