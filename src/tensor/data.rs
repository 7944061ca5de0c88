//! The memory of a tensor, and how a loaded weight is held only once.
//!
//! Matmuls read their weights prepacked. A weight's plain bytes are then dead weight, but they cannot be freed while
//! anyone might hold a reference to them. So a tensor from a file starts out *resting*: nobody has borrowed its bytes
//! yet. Prepacking a resting tensor replaces them. If someone asks for them later, they are unpacked and stay.
//!
//! A stack of matrices, such as the experts of a mixture, is first cut into parts that each rest by themselves.

use std::hash::BuildHasher;
use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rillgraph_kernels::{AlignedBytes, Isa};
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::{DType, Packing, Tensor, byte_count};
use crate::error::{Result, error};

pub(super) enum Data {
    Plain(AlignedBytes),
    Loaded(Loaded),
}

/// At any time, just one of `plain` and `resting` has the elements.
pub(super) struct Loaded {
    len: usize,
    head_hash: u64,
    plain: OnceLock<Arc<AlignedBytes>>,
    resting: Mutex<Option<Resting>>,
}

enum Resting {
    Plain(Arc<AlignedBytes>),
    Packed(Tensor, Isa, Packing),
    /// Equal parts, in order.
    Parts(Vec<Tensor>),
}

fn head_hash(bytes: &[u8]) -> u64 {
    FxBuildHasher.hash_one(&bytes[..bytes.len().min(256)])
}

impl Loaded {
    fn resting(&self) -> std::sync::MutexGuard<'_, Option<Resting>> {
        self.resting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn plain_of(&self, resting: &Resting) -> Arc<AlignedBytes> {
        match resting {
            Resting::Plain(plain) => Arc::clone(plain),
            Resting::Packed(packed, isa, packing) => Arc::new(packing.unpack(*isa, packed, self.len)),
            Resting::Parts(parts) => {
                let mut whole = AlignedBytes::zeroed(self.len);
                for (bytes, part) in whole.chunks_exact_mut(self.len / parts.len()).zip(parts) {
                    bytes.copy_from_slice(part.peek().as_bytes());
                }
                Arc::new(whole)
            }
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
            head_hash: head_hash(&bytes),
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
    pub(super) fn make_mut(this: &mut Arc<Data>) -> &mut AlignedBytes {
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

    /// Gives a tensor that is refilled for each run another shape, and keeps its memory if that is large enough. Returns
    /// its bytes, which may have any value, and its levels. The caller must make both valid.
    pub(crate) fn refill(&mut self, shape: impl Iterator<Item = usize>) -> Result<(&mut [u8], &mut Vec<Vec<usize>>)> {
        let shape: SmallVec<[usize; 4]> = shape.collect();
        let len = byte_count(self.dtype, &shape)?;
        Data::make_mut(&mut self.data).try_resize(len).ok_or_else(|| error!(Memory, "cannot allocate {len} bytes"))?;
        self.shape = shape;
        Ok((Data::make_mut(&mut self.data), &mut self.levels))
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

    /// A hash of its first bytes, which leaves them at rest.
    pub(crate) fn head_hash(&self) -> u64 {
        match &*self.data {
            Data::Plain(bytes) => head_hash(bytes),
            Data::Loaded(loaded) => loaded.head_hash,
        }
    }

    /// An equal tensor to read for a short while, which leaves this one at rest.
    pub(crate) fn peek(&self) -> Tensor {
        let Data::Loaded(loaded) = &*self.data else { return self.clone() };
        let plain = loaded.resting().as_ref().map(|resting| loaded.plain_of(resting));
        plain.map_or_else(|| self.clone(), |plain| Tensor { data: Arc::new(Data::resting(plain)), ..self.clone() })
    }

    /// The bytes of one of `count` equal parts, which must not be empty. If this tensor is at rest, so are its parts.
    pub(crate) fn equal_part(&self, index: usize, count: usize) -> Tensor {
        let len = self.data.len() / count;
        let copy = |bytes: &[u8]| {
            let mut own = AlignedBytes::zeroed(len);
            own.copy_from_slice(&bytes[..len]);
            Tensor {
                dtype: DType::U8,
                shape: [len][..].into(),
                levels: Vec::new(),
                data: Arc::new(Data::resting(Arc::new(own))),
            }
        };
        if let Data::Loaded(loaded) = &*self.data {
            let mut resting = loaded.resting();
            if let Some(Resting::Plain(plain)) = &mut *resting
                && let Some(plain) = Arc::get_mut(plain)
            {
                // Each part is freed as soon as it is copied.
                let mut parts = Vec::new();
                for start in (0..count).rev().map(|index| index * len) {
                    parts.push(copy(&plain[start..]));
                    plain.truncate(start);
                }
                parts.reverse();
                *resting = Some(Resting::Parts(parts));
            }
            if let Some(Resting::Parts(parts)) = &*resting
                && parts.len() == count
            {
                return parts[index].clone();
            }
        }
        copy(&self.peek().as_bytes()[index * len..])
    }

    /// These weights, prepacked. If they are at rest, the result takes the place of their bytes.
    pub(crate) fn prepacked(&self, isa: Isa, packing: &Packing) -> Result<Tensor> {
        if let Data::Loaded(loaded) = &*self.data {
            let mut resting = loaded.resting();
            match &mut *resting {
                Some(Resting::Packed(packed, own_isa, own)) if own_isa.family() == isa.family() && own == packing => {
                    return Ok(packed.clone());
                }
                Some(Resting::Plain(plain)) => {
                    let packed = match Arc::get_mut(plain) {
                        Some(plain) => packing.pack_and_free(isa, plain)?,
                        None => packing.pack(isa, plain)?,
                    };
                    *resting = Some(Resting::Packed(packed.clone(), isa, packing.clone()));
                    return Ok(packed);
                }
                _ => {}
            }
        }
        packing.pack(isa, self.peek().as_bytes())
    }
}
