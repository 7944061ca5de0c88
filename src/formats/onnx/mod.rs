//! ONNX models. `docs/onnx.md` lists the ops.
//!
//! ```
//! # use rillgraph::{Executor, NO_FEEDS, NO_FETCHES, Program, formats::onnx, nn::fc};
//! # let (mut program, mut executor) = (Program::new(), Executor::new());
//! # program.guard(|g| _ = fc(g.input("x", "f32[n, 2]"), 3).named("y"))?;
//! # executor.run(&program.startup(), NO_FEEDS, NO_FETCHES)?;
//! let bytes = onnx::to_bytes(&rillgraph::formats::Model::new(&program.pruned(["y"])?, executor.scope()))?;
//! let model = onnx::from_bytes(&bytes)?;
//! assert_eq!(model.program.outputs(), ["y"]);
//! assert_eq!(model.scope.get("fc_0.w")?.shape(), [2, 3]);
//! # Ok::<(), rillgraph::Error>(())
//! ```

mod decode;
mod export;
mod import;
mod proto;
mod tensor;

pub use self::export::{save, to_bytes};
pub use self::import::{Import, from_bytes, load};
