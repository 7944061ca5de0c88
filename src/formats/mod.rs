//! Saved models and weights, in our own format and others'. This module needs the feature `formats`, which is on by
//! default.
//!
//! Every file is written atomically: whatever stops the process, its path has the old file or the new one.

mod build;
mod checksum;
mod dense;
mod foreign;
mod json;
mod model;
pub mod onnx;
pub mod pytorch;
mod rill;
mod weights;

pub use self::foreign::ForeignNode;
pub use self::model::Model;
pub use self::weights::{PartialWeights, load_tensors, load_weights, save_tensors, tensors_from_bytes};

const _: () = assert!(cfg!(target_endian = "little"), "tensors are read and written in the machine's byte order");
