//! Keeping the ranks of a job in step, also when one of them fails or leaves.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::transport::Transport;
use super::wire::{Message, decode, encode, text};
use crate::error::{Result, ensure, error};
use crate::tensor::Tensor;

/// Why a rank comes to a rendezvous. All ranks must come with the same purpose.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    StartRun,
    Numbers,
    Collective,
    Broadcast,
    Average,
    Sum,
    Fail,
    Leave,
}

/// What an error says that a rank is doing, for each [`Purpose`] in order.
const ACTIVITIES: [&str; 8] =
    ["starts a run", "is in a run", "is in a run", "broadcasts", "averages", "sums", "fails", "leaves"];

/// The processes of a job, as one of them sees them.
#[derive(Debug)]
pub(crate) struct Ranks {
    pub(super) transport: Box<dyn Transport>,
    /// Whether the other ranks already know that the work at hand has failed, because it failed at a rendezvous.
    is_failure_known: AtomicBool,
    has_left: AtomicBool,
    bytes_sent: AtomicU64,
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

    pub(super) fn count_sent(&self, bytes: &[u8]) {
        self.bytes_sent.fetch_add(bytes.len() as u64, Relaxed);
    }

    /// Does work that all ranks do together. If it fails here, the others learn that at their next rendezvous.
    pub(crate) fn together<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.is_failure_known.store(false, Relaxed);
        work().inspect_err(|error| {
            if !self.is_failure_known.load(Relaxed) {
                _ = self.rendezvous(Purpose::Fail, &[text(&error.to_string())]);
            }
        })
    }

    /// Sends some tensors to all ranks, and returns those that each has sent. It is an error if any rank has failed,
    /// has left, or has come with another purpose.
    pub(super) fn rendezvous(&self, purpose: Purpose, own: &[Tensor]) -> Result<Vec<Vec<Tensor>>> {
        ensure!(!self.has_left.load(Relaxed), Rank, "this rank has left its job");
        // If this rendezvous fails, it does so on every rank.
        self.is_failure_known.store(true, Relaxed);
        let messages = self.exchange(purpose, own)?;
        require_no_failure(&messages)?;
        if let Some(rank) = messages.iter().position(|message| message.tag == Purpose::Leave as u8) {
            return Err(error!(Rank, "rank {rank} has left the job"));
        }
        if let Some(rank) = messages.iter().position(|message| message.tag != messages[0].tag) {
            let [first, other] =
                [0, rank].map(|rank| ACTIVITIES.get(usize::from(messages[rank].tag)).unwrap_or(&"errs"));
            return Err(error!(Rank, "the ranks are out of step: rank 0 {first}, but rank {rank} {other}"));
        }
        self.is_failure_known.store(false, Relaxed);
        Ok(messages.into_iter().map(|message| message.tensors).collect())
    }

    /// Leaves the job, and answers every rendezvous by saying so until all ranks have left. Returns the failure of the
    /// lowest rank that has left with one.
    pub(crate) fn leave(&self, failure: Option<&str>) -> Result<()> {
        if self.has_left.swap(true, Relaxed) {
            return Ok(());
        }
        loop {
            let messages = self.exchange(Purpose::Leave, failure.map(text).as_slice())?;
            if messages.iter().all(|message| message.tag == Purpose::Leave as u8) {
                return require_no_failure(&messages);
            }
        }
    }

    fn exchange(&self, purpose: Purpose, own: &[Tensor]) -> Result<Vec<Message>> {
        let bytes = encode(purpose as u8, own);
        self.count_sent(&bytes);
        self.transport.gather(&bytes).iter().map(|bytes| decode(bytes)).collect()
    }
}

/// Fails with the message of the lowest rank that has failed, or that has left because of a failure.
fn require_no_failure(messages: &[Message]) -> Result<()> {
    for (rank, Message { tag, tensors }) in messages.iter().enumerate() {
        if let (true, Some(why)) = (*tag == Purpose::Fail as u8 || *tag == Purpose::Leave as u8, tensors.first()) {
            return Err(error!(Rank, "on rank {rank}: {}", String::from_utf8_lossy(why.as_bytes())));
        }
    }
    Ok(())
}

impl Drop for Ranks {
    fn drop(&mut self) {
        _ = self.leave(std::thread::panicking().then_some("a thread has panicked"));
    }
}
