//! Training on several processes or machines, which MPI starts and connects.
//!
//! That takes the feature `mpi`. Without it, or without a launcher, a [`World`] has one rank, so the same
//! program runs alone too.
//!
#![doc = include_str!("../../docs/distributed.md")]

#[cfg(feature = "mpi")]
mod mpi;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use crate::error::Result;
use crate::exec::{BuildStrategy, Ranks, Scope, Transport};
use crate::tensor::DType;

/// The variables in which launchers say how many processes they have started.
const SIZE_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

/// The processes of a job, as one of them sees them. Clones are the same job.
///
/// All ranks must make the same calls in the same order, runs of an executor included. Where one rank fails, the
/// same call fails on all others, with an error of kind [`Rank`](crate::ErrorKind::Rank) that has its message.
/// So does any call that a rank never makes because it has left the job.
#[derive(Clone, Debug)]
pub struct World(Arc<Ranks>);

impl World {
    /// Joins the job that `mpirun` has started, which a process can do once. It is an error if there are other
    /// ranks, but this build lacks the feature `mpi`.
    ///
    /// MPI must end on the thread that started it, so this thread must be the one to drop the last clone or executor.
    pub fn join() -> Result<Self> {
        let size = SIZE_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse::<usize>().ok());
        let transport = if size.is_some_and(|size| size > 1) { connect()? } else { Box::new(Alone) };
        Ok(Self(Arc::new(Ranks::new(transport))))
    }

    /// The number of this process, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// Gives each rank the scope of rank 0.
    pub fn broadcast(&self, scope: &mut Scope) -> Result<()> {
        self.0.together(|| self.0.broadcast(scope))
    }

    /// Gives each rank the [average](Scope::average) of all ranks' scopes, in which its own has this weight.
    pub fn average(&self, scope: &mut Scope, weight: f64) -> Result<()> {
        self.0.together(|| self.0.average(scope, weight))
    }

    /// Replaces each of a few numbers, such as metrics, with its sum over all ranks.
    pub fn sum(&self, numbers: &mut [f64]) -> Result<()> {
        self.0.together(|| self.0.sum(numbers))
    }

    /// How many bytes this rank has handed to collectives so far.
    pub fn bytes_sent(&self) -> u64 {
        self.0.bytes_sent()
    }

    /// Leaves the job, with the message of any failure, and waits until all ranks have. The error is the failure
    /// of the lowest rank that has one. Dropping the last clone and executor leaves too.
    pub fn leave(&self, failure: Option<&str>) -> Result<()> {
        self.0.leave(failure)
    }
}

impl BuildStrategy {
    /// Makes the replicas of all ranks one set, so that a run has the result of all their batches as one. Each
    /// rank then has one replica by default.
    ///
    /// A run first broadcasts the state if any rank has set some since the last. A fetch with the batch's axis
    /// has only the rank's own items. A pass ends when it has ended on all ranks.
    pub fn across(mut self, world: &World) -> Self {
        self.ranks = Some(Arc::clone(&world.0));
        self
    }
}

#[cfg(feature = "mpi")]
fn connect() -> Result<Box<dyn Transport>> {
    Ok(Box::new(mpi::Mpi::start()?))
}

#[cfg(not(feature = "mpi"))]
fn connect() -> Result<Box<dyn Transport>> {
    let error = crate::error::error!(Config, "this is one of several processes, but it was built without MPI");
    Err(error.hint("build it with the feature `mpi`"))
}

/// A job of one rank.
#[derive(Debug)]
struct Alone;

impl Transport for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn gather(&self, own: &[u8]) -> Vec<Vec<u8>> {
        vec![own.to_vec()]
    }

    fn sum(&self, _: DType, terms: &[u8], totals: &mut [u8]) {
        totals.copy_from_slice(terms);
    }

    fn broadcast(&self, _: &mut [u8]) {}
}
