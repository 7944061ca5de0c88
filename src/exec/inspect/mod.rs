//! Tools for looking at a program and its runs: explanations, profiles, optimised diagrams and the gradient check.

mod diagram;
mod explanation;
mod gradient_check;
mod profile;

pub use self::explanation::Explanation;
pub use self::gradient_check::GradientCheck;
pub use self::profile::{Profile, ProfileRow};
