//! Calls into the SIMD kernels of `rillgraph_kernels`. Each file works out one thread's part of a call, and makes views
//! of the operands for it.

pub(super) mod attention;
pub(super) mod cached_attention;
pub(super) mod channelwise;
pub(super) mod geometry;
pub(super) mod matmul;
pub(super) mod region;
pub(super) mod tiling;
