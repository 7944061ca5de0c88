//! Data parallelism: running one program on several replicas, each with a part of the batch.
//!
//! A [`ParallelExecutor`] compiles a sharded form of the program (`sharded`) and splits each batch (`splitter`). A
//! `ReplicaGroup` then takes the replicas through the early phases together, and merges their values at each
//! collective. The final segment has no sharded value, so it runs once, as it would without replicas. `ranks` extends
//! all this over several processes.

mod average;
mod executor;
mod global_sizes;
mod ranks;
mod replicas;
mod run;
mod sharded;
mod splitter;
mod strategy;

pub use self::executor::ParallelExecutor;
pub(crate) use self::ranks::{Ranks, Transport};
pub use self::strategy::{BuildStrategy, ExecutionStrategy};
