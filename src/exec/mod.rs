//! Running programs: the executor, and the reference interpreter that it is checked against.

mod bindings;
mod compile;
mod executor;
mod gradient_check;
mod plan;
mod prepared;
mod profile;
mod reference;
mod request;
mod run;
mod scope;

pub use self::compile::Explanation;
pub use self::executor::Executor;
pub use self::gradient_check::GradientCheck;
pub use self::profile::Profile;
pub use self::reference::Interpreter;
pub use self::request::{Fetches, NO_FEEDS, NO_FETCHES};
pub use self::scope::Scope;
