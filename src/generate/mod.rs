//! Generating tokens with a [`Streamer`](crate::Streamer): greedy choice, sampling and beam search.
//!
#![doc = include_str!("../../docs/generation.md")]

mod beam;
mod generator;
mod logits;
mod model;
mod request;
mod sampling;

pub use self::beam::{BeamSearch, Hypothesis};
pub use self::generator::{Generator, RequestId, Token};
pub use self::request::{FinishReason, Request};
pub use self::sampling::Sampling;
