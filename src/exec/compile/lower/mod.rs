//! Lowering: turning the nodes of a block into kernel calls on buffers.
//!
//! The calls come out in the order of the block. They have no stages yet, and their buffers have no slots.

mod boundary;
mod builder;
mod cost;
mod kernels;
mod nodes;
mod region;
mod scan;

pub(super) use self::nodes::lower;
