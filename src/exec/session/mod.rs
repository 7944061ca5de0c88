//! One run on one replica, from the plan cache to the plans of its segments.
//!
//! Start at [`Session::run`]. It finds a [`LinkedProgram`] in the [`PlanCache`], and that runs the early phases, if
//! there are any, and then the final segment. Each segment's plans go to the `CpuBackend`.

mod early_phases;
mod host_loop;
mod linked;
mod live_values;
mod plan_cache;
mod run;
mod segment;

pub(crate) use self::early_phases::run_sizing;
pub(crate) use self::host_loop::LoopProgress;
pub(crate) use self::linked::LinkedProgram;
pub(crate) use self::live_values::LiveValues;
pub(crate) use self::plan_cache::PlanCache;
pub(crate) use self::run::Session;
pub(crate) use self::segment::{RunContext, SegmentCaches};
