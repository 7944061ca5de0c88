//! The processes of a job, and how they keep in step.
//!
//! Whatever ranks do together starts with a *meeting*, at which each hands all others a few tensors. A rank that
//! fails goes to the next meeting with its message instead. So all fail at the same point, and none waits for ever.

mod merge;
mod start;
mod state;
mod wire;

use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Tensor};

/// The collectives of a transport. All ranks make the same calls in the same order.
pub(crate) trait Transport: Debug + Send + Sync {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// What each rank gives, which may be of any length.
    fn gather(&self, own: &[u8]) -> Vec<Vec<u8>>;

    /// Sums `f32` or `f64` elements over all ranks, to the same bits on each.
    fn sum(&self, dtype: DType, terms: &[u8], totals: &mut [u8]);

    /// Overwrites the bytes with those of rank 0.
    fn broadcast(&self, bytes: &mut [u8]);
}

/// Why a rank comes to a meeting.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Start,
    Sizes,
    Merge,
    Broadcast,
    Average,
    Sum,
    Fail,
    Leave,
}

/// What a rank is doing, for each purpose.
const ACTIVITIES: [&str; 8] =
    ["starts a run", "is in a run", "is in a run", "broadcasts", "averages", "sums", "fails", "leaves"];

#[derive(Debug)]
pub(crate) struct Ranks {
    transport: Box<dyn Transport>,
    /// Whether the others know that the work at hand has failed.
    is_failure_known: AtomicBool,
    has_left: AtomicBool,
    bytes_sent: AtomicU64,
}

fn text(text: &str) -> Tensor {
    Tensor::new([text.len()], text).expect("a vector has its length")
}

fn words(words: &[u64]) -> Tensor {
    Tensor::new([words.len()], words).expect("a vector has its length")
}

fn digest(value: impl std::hash::Hash) -> u64 {
    std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, value)
}

impl Ranks {
    pub(crate) fn new(transport: Box<dyn Transport>) -> Self {
        Self { transport, is_failure_known: false.into(), has_left: false.into(), bytes_sent: 0.into() }
    }

    pub(crate) fn rank(&self) -> usize {
        self.transport.rank()
    }

    pub(crate) fn size(&self) -> usize {
        self.transport.size()
    }

    pub(crate) fn bytes_sent(&self) -> u64 {
        self.bytes_sent.load(Relaxed)
    }

    fn count_sent(&self, bytes: &[u8]) {
        self.bytes_sent.fetch_add(bytes.len() as u64, Relaxed);
    }

    /// Does work that has meetings, and tells the others if it fails.
    pub(crate) fn together<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.is_failure_known.store(false, Relaxed);
        work().inspect_err(|error| {
            if !self.is_failure_known.load(Relaxed) {
                _ = self.meet(Purpose::Fail, &[text(&error.to_string())]);
            }
        })
    }

    fn exchange(&self, purpose: Purpose, own: &[Tensor]) -> Result<Vec<(u8, Vec<Tensor>)>> {
        let message = wire::encode(purpose as u8, own);
        self.count_sent(&message);
        self.transport.gather(&message).iter().map(|message| wire::decode(message)).collect()
    }

    /// What each rank brings, unless one has failed or is doing something else.
    fn meet(&self, purpose: Purpose, own: &[Tensor]) -> Result<Vec<Vec<Tensor>>> {
        ensure!(!self.has_left.load(Relaxed), Rank, "this rank has left its job");
        self.is_failure_known.store(true, Relaxed);
        let messages = self.exchange(purpose, own)?;
        first_failure(&messages)?;
        if let Some(rank) = messages.iter().position(|message| message.0 == Purpose::Leave as u8) {
            return Err(error!(Rank, "rank {rank} has left the job"));
        }
        if let Some(rank) = messages.iter().position(|message| message.0 != messages[0].0) {
            let [first, other] = [0, rank].map(|rank| ACTIVITIES.get(usize::from(messages[rank].0)).unwrap_or(&"errs"));
            return Err(error!(Rank, "the ranks are out of step: rank 0 {first}, but rank {rank} {other}"));
        }
        self.is_failure_known.store(false, Relaxed);
        Ok(messages.into_iter().map(|(_, tensors)| tensors).collect())
    }

    /// Turns down every meeting until all ranks have left, and gives the first failure that any has left with.
    pub(crate) fn leave(&self, failure: Option<&str>) -> Result<()> {
        if self.has_left.swap(true, Relaxed) {
            return Ok(());
        }
        loop {
            let messages = self.exchange(Purpose::Leave, failure.map(text).as_slice())?;
            if messages.iter().all(|message| message.0 == Purpose::Leave as u8) {
                return first_failure(&messages);
            }
        }
    }
}

fn first_failure(messages: &[(u8, Vec<Tensor>)]) -> Result<()> {
    let ends = |purpose: u8| purpose == Purpose::Fail as u8 || purpose == Purpose::Leave as u8;
    let mut failures = messages.iter().enumerate().filter(|(_, message)| ends(message.0));
    let first = failures.find_map(|(rank, (_, tensors))| Some((rank, tensors.first()?.as_bytes())));
    first.map_or(Ok(()), |(rank, why)| Err(error!(Rank, "on rank {rank}: {}", String::from_utf8_lossy(why))))
}

impl Drop for Ranks {
    fn drop(&mut self) {
        _ = self.leave(std::thread::panicking().then_some("a thread has panicked"));
    }
}
