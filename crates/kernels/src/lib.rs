//! The f32 SIMD kernels of rillgraph, behind safe functions.
//!
//! This crate knows nothing of tensors, programs or threads, and its interface may change in any
//! release. Each kernel is written once and instantiated for every [`Isa`].
//!
//! For one instruction set, a result's bits depend only on the operands: never on how a caller
//! splits the work, nor on which other work shares the call.

mod aligned;
pub mod attention;
mod denormals;
mod fold;
mod isa;
mod lanes;
mod math;
pub mod matmul;
pub mod region;
mod transpose;
mod view;
mod wide;
pub mod window;

pub use aligned::AlignedBytes;
pub use denormals::FlushDenormals;
pub use fold::{ReduceOp, add_to, reduce_rows};
pub use isa::{Isa, UnknownIsa};
pub use transpose::transpose;
pub use view::{ElementKind, RowIndices, View};
