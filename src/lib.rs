//! A static-graph tensor compiler and CPU executor, made for variable-length sequences.
//!
//! Build a [`Program`] inside a guard, add gradients with [`append_backward`] or an optimizer, and
//! run it with an [`Executor`].
//!
#![doc = include_str!("../docs/guide.md")]
#![doc = ""]
#![doc = include_str!("../docs/sequences.md")]
#![warn(missing_debug_implementations)]

mod cancel;
pub mod data;
pub mod distributed;
mod erased;
mod error;
mod exec;
pub mod extend;
#[cfg(feature = "formats")]
pub mod formats;
pub mod generate;
mod ir;
mod limits;
pub mod lora;
pub mod nn;
pub mod optim;
mod origin;
mod passes;
pub mod precision;
mod tensor;
mod unique;

pub use half::{bf16, f16};
pub use ndarray;
pub use num_complex::Complex32;

pub use self::cancel::CancelToken;
pub use self::error::{Error, ErrorKind, Result};
pub use self::exec::{
    BuildStrategy, ExecutionStrategy, Executor, Explanation, Fetches, GradientCheck, Interpreter, NO_FEEDS, NO_FETCHES,
    ParallelExecutor, Predictor, Profile, ProfileRow, Scope, Steps, Stream, Streamer,
};
pub use self::ir::{
    Bundle, Diagram, Dim, Guard, Handle, Init, IntoType, Key, Memory, Operand, Pool, Program, Rnn, Type, Var,
};
pub use self::passes::{Backward, Gradients, UnpadReport, append_backward};
pub use self::tensor::{DType, Element, Padded, Tensor};

/// Runs the examples of the other pages as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/debugging.md")]
#[doc = include_str!("../docs/from-pytorch.md")]
#[doc = include_str!("../docs/operations.md")]
#[doc = include_str!("../docs/text.md")]
#[doc = include_str!("../docs/parallel.md")]
#[doc = include_str!("../docs/streams.md")]
#[cfg_attr(feature = "formats", doc = include_str!("../docs/tutorial.md"))]
#[cfg_attr(feature = "formats", doc = include_str!("../docs/training.md"))]
#[cfg_attr(feature = "formats", doc = include_str!("../docs/data.md"))]
#[cfg_attr(feature = "formats", doc = include_str!("../docs/file-format.md"))]
#[cfg_attr(feature = "formats", doc = include_str!("../docs/saving.md"))]
#[cfg_attr(feature = "formats", doc = include_str!("../docs/onnx.md"))]
#[cfg_attr(feature = "formats", doc = include_str!("../docs/pytorch.md"))]
struct Pages;
