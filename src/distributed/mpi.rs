//! The collectives, on MPI. A failure of the transport ends the job there.

use std::sync::{Mutex, PoisonError};

use mpi::collective::{CommunicatorCollectives, Root, SystemOperation};
use mpi::environment::{Threading, Universe};
use mpi::topology::{Communicator, SimpleCommunicator};

use crate::error::{Result, ensure, error};
use crate::exec::Transport;
use crate::tensor::DType;

/// So many bytes of a message travel with its length, so that most need one collective.
const HEAD: usize = 504;
/// MPI counts in 32 bits.
const MAX_BYTES: usize = 1 << 30;

pub(super) struct Mpi {
    /// Locked for each call, since only one thread at a time may be in MPI.
    universe: Mutex<Universe>,
    rank: usize,
    size: usize,
}

impl std::fmt::Debug for Mpi {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of {}", self.rank, self.size)
    }
}

impl Mpi {
    pub(super) fn start() -> Result<Self> {
        let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized)
            .ok_or_else(|| error!(Config, "this process has started MPI before; clone its `World` instead"))?;
        ensure!(threading >= Threading::Serialized, Config, "this MPI cannot be used in a process with threads");
        let rank = universe.world().rank() as usize;
        let size = universe.world().size() as usize;
        ensure!(size > 1, Config, "several processes were started, but not by a launcher of the MPI that this uses");
        Ok(Self { universe: Mutex::new(universe), rank, size })
    }

    fn call(&self, collective: impl FnOnce(SimpleCommunicator)) {
        let universe = self.universe.lock().unwrap_or_else(PoisonError::into_inner);
        collective(universe.world());
    }

    /// The same number of bytes from each rank, end to end.
    fn gather_evenly(&self, own: &[u8], len: usize) -> Vec<u8> {
        let mut padded = own.to_vec();
        let mut all = vec![0; len * self.size];
        padded.resize(len, 0);
        self.call(|world| world.all_gather_into(&padded[..], &mut all[..]));
        all
    }
}

impl Transport for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn gather(&self, own: &[u8]) -> Vec<Vec<u8>> {
        let first = [&(own.len() as u64).to_ne_bytes(), &own[..own.len().min(HEAD)]].concat();
        let heads = self.gather_evenly(&first, 8 + HEAD);
        let split = heads.chunks(8 + HEAD).filter_map(|head| head.split_first_chunk());
        let (lens, mut each): (Vec<_>, Vec<_>) =
            split.map(|(len, head)| (u64::from_ne_bytes(*len) as usize, head.to_vec())).unzip();
        let longest = lens.iter().copied().max().unwrap_or(0);
        let max_len = MAX_BYTES / self.size;
        for start in (HEAD..longest).step_by(max_len) {
            let len = max_len.min(longest - start);
            let all = self.gather_evenly(&own[start.min(own.len())..(start + len).min(own.len())], len);
            each.iter_mut().zip(all.chunks(len)).for_each(|(message, more)| message.extend(more));
        }
        each.iter_mut().zip(lens).for_each(|(message, len)| message.truncate(len));
        each
    }

    fn sum(&self, dtype: DType, terms: &[u8], totals: &mut [u8]) {
        use bytemuck::{cast_slice, cast_slice_mut};

        let sum = SystemOperation::sum();
        self.call(|world| match dtype {
            DType::F32 => world.all_reduce_into::<[f32], [f32], _>(cast_slice(terms), cast_slice_mut(totals), sum),
            _ => world.all_reduce_into::<[f64], [f64], _>(cast_slice(terms), cast_slice_mut(totals), sum),
        });
    }

    fn broadcast(&self, bytes: &mut [u8]) {
        self.call(|world| bytes.chunks_mut(MAX_BYTES).for_each(|part| world.process_at_rank(0).broadcast_into(part)));
    }
}
