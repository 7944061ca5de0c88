//! A static-graph tensor compiler and CPU executor, made for variable-length sequences.
//!
//! Build a [`Program`] inside a guard, add gradients with [`append_backward`] or an optimizer, and
//! run it with an [`Executor`].
//!
//! ```
//! use rillgraph::{Executor, Init, Pool, Program, Tensor, append_backward};
//!
//! let mut program = Program::new();
//! program.guard(|g| {
//!     let x = g.input("X", "f32[seqs/steps, 2]");
//!     let w = g.parameter("W", [2, 10], Init::Xavier);
//!     let u = g.parameter("U", [10, 10], Init::Orthogonal);
//!     let states = g.dynamic_rnn(|rnn| {
//!         let h = rnn.memory([10]);
//!         let next = (rnn.step_input(x).matmul(w) + h.previous().matmul(u)).tanh();
//!         h.update(next);
//!         rnn.output(next)
//!     });
//!     states.sequence_pool(Pool::Last).mean().named("loss");
//! })?;
//! append_backward(&mut program, "loss")?;
//!
//! // Two sequences, of two steps and of one, with no padding.
//! let batch = Tensor::new([3, 2], [0.1f32, 0.2, 0.3, 0.4, 0.5, 0.6])?.with_lengths([2, 1])?;
//! let [loss, grad] = Executor::new().run(&program, [("X", &batch)], ["loss", "W@GRAD"])?;
//! assert!(loss.item::<f32>()?.is_finite());
//! assert_eq!(grad.shape(), [2, 10]);
//! # Ok::<(), rillgraph::Error>(())
//! ```

mod error;
mod exec;
mod ir;
pub mod nn;
pub mod optim;
mod passes;
mod tensor;
mod unique;

pub use half::{bf16, f16};
pub use num_complex::Complex32;

pub use self::error::{Error, ErrorKind, Result};
pub use self::exec::{
    Executor, Explanation, Fetches, GradientCheck, Interpreter, NO_FEEDS, NO_FETCHES, Profile, Scope,
};
pub use self::ir::{Dim, Guard, Handle, Init, IntoType, Key, Memory, Operand, Pool, Program, Rnn, Type, Var};
pub use self::passes::{Backward, Gradients, append_backward};
pub use self::tensor::{DType, Element, Tensor};
