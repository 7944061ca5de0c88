//! Running programs: the executors, and the reference interpreter that they are checked against.

mod allowance;
mod average;
mod bindings;
mod compile;
mod crew;
mod deal;
mod engine;
mod executor;
mod explanation;
mod gradient_check;
mod overview;
mod parallel;
mod plan;
mod predictor;
mod prepared;
mod procedure;
mod profile;
mod ranks;
mod reference;
mod request;
mod run;
mod scope;
mod settings;
mod supply;
mod unit;

pub use self::executor::Executor;
pub use self::explanation::Explanation;
pub use self::gradient_check::GradientCheck;
pub use self::parallel::{BuildStrategy, ExecutionStrategy, ParallelExecutor};
pub use self::predictor::Predictor;
pub use self::profile::Profile;
pub(crate) use self::ranks::{Ranks, Transport};
pub use self::reference::Interpreter;
pub use self::request::{Fetches, NO_FEEDS, NO_FETCHES};
pub use self::scope::Scope;
#[cfg(feature = "formats")]
pub(crate) use self::{reference::evaluate, request::require_state};
