//! The SIMD kernels of rillgraph, behind safe functions.
//!
//! This crate knows nothing of tensors, programs or threads, and its interface may change in any
//! release. Each kernel is written once and instantiated for every [`Isa`].
//!
//! For one instruction set, a result's bits depend only on the operands: never on how a caller
//! splits the work, nor on which other work shares the call.
//!
//! # Keeping the build fast
//!
//! Vector code only gets an instruction set's target features if it is inlined into the kernel
//! that uses it, so it is all `#[inline(always)]`. LLVM inlines such functions before it optimises
//! them, and so pays for every loop and dead branch again at each use. These rules limit the cost:
//!
//! - Only inner loops are generic over `Simd`. Outer loops take an [`Isa`] and are compiled once.
//! - A loop with a constant trip count uses `unroll!` instead of `for`.
//! - A branch on the instruction set or on a const parameter is written `if const { .. }`, so that
//!   rustc never emits the dead side.
//! - The portable fallback omits the specialised variants that only add speed.

mod aligned;
pub mod attention;
mod cumulative;
mod denormals;
mod element;
mod heap;
pub mod indexed;
mod isa;
mod lanewise;
mod math;
pub mod matmul;
pub mod order;
pub mod quantize;
mod reduce;
pub mod region;
mod simd;
#[cfg_attr(not(target_os = "linux"), path = "no_slab.rs")]
mod slab;
mod strided;
mod transpose;
mod vectors;
mod view;
pub mod window;

pub use aligned::AlignedBytes;
pub use cumulative::Cumulative;
pub use denormals::FlushDenormals;
pub use element::{ElementKind, elements, elements_mut};
pub use heap::trim_heap;
pub use isa::{Isa, UnknownIsa};
pub use reduce::{ReduceOp, reduce_columns, reduce_into, reduce_rows};
pub use strided::StridedCopy;
pub use transpose::transpose;
pub use view::{RowIndices, View};
