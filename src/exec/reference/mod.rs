//! The reference interpreter: the meaning of programs, written to be obviously right.
//!
//! It shares no pass and no kernel with the executor. Each op is computed exactly or in f64 and then rounded, and a
//! scan runs each sequence alone. `ops` has the meaning of each op.

mod array;
mod block;
mod control;
mod ctc;
mod custom;
mod env;
mod fourier;
mod interpreter;
mod ops;
mod scan;
mod suppression;
mod take;
mod window;

pub(crate) use self::block::evaluate;
pub use self::interpreter::Interpreter;
