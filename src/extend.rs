#![doc = include_str!("../docs/extending.md")]

pub use crate::ir::view::{Node, Value};
pub use crate::ir::{CustomOp, OpError, register};
pub use crate::passes::Site;
pub use crate::tensor::{TensorMut, TensorRef};
