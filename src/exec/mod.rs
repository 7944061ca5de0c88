//! Running programs. `docs/architecture.md` follows one run through these modules.
//!
//! Each module imports only from those after it in this list:
//!
//! | module | its job |
//! | --- | --- |
//! | `executor` | the public entry point for one replica |
//! | `serving` | predictors and streams: fixed weights that many threads share |
//! | `parallel` | several replicas: splitting a batch, collectives, ranks |
//! | `inspect` | explanations, profiles, optimised diagrams, the gradient check |
//! | `session` | one run: the plan cache, links to state, host ops and segments |
//! | `cpu` | running a plan: memory, the scheduler, loops, kernels |
//! | `compile` | from IR to plans: segments, lowering, stages, slots, the plan verifier |
//! | `reference` | the interpreter that everything else is checked against |
//! | `request` | what a caller asks for: feeds, fetches, size bindings, batches from readers |
//! | `scope`, `settings` | the state store; an executor's options |

mod compile;
mod cpu;
mod executor;
mod inspect;
mod parallel;
mod reference;
mod request;
mod scope;
mod serving;
mod session;
mod settings;

pub use self::executor::Executor;
pub use self::inspect::{Explanation, GradientCheck, Profile, ProfileRow};
pub use self::parallel::{BuildStrategy, ExecutionStrategy, ParallelExecutor};
pub(crate) use self::parallel::{Ranks, Transport};
pub use self::reference::Interpreter;
pub(crate) use self::request::require_state;
pub use self::request::{Fetches, NO_FEEDS, NO_FETCHES};
pub use self::scope::Scope;
pub use self::serving::{Predictor, Steps, Stream, Streamer};
#[cfg(feature = "formats")]
pub(crate) use self::{reference::evaluate, request::require_exact_state};
