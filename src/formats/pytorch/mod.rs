//! PyTorch: its `.pt2` archives in, and source code out. `docs/pytorch.md` lists the operators.

mod import;
mod source;

pub use self::import::{Import, from_bytes, load};
pub use self::source::save_source;
