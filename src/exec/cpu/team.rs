//! Several threads on one part of a scan, for when there are too few sequences to give each thread its own.
//!
//! The first thread to arrive leads: it runs the time steps, and offers each large matmul to the team in parts. A
//! helper always takes the same part, so its share of the weights stays in its cache. The leader runs any part that its
//! helper has not begun, so it never waits for a thread that is asleep or busy elsewhere.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::part::Part;
use super::thread_state::ThreadState;
use super::wait::{Padded, wait_until};

/// The number of the latest job once the leader has finished.
const DISBANDED: usize = usize::MAX;

type Job<'a> = &'a (dyn Fn(Part, &mut ThreadState) + Sync);

#[derive(Default)]
pub(super) struct Team {
    /// The fewest weights that are worth giving each member.
    min_weights: usize,
    arrivals: AtomicUsize,
    offer: Padded<Offer>,
    /// For each member, the number of the latest job whose part has been taken.
    taken: Vec<Padded<AtomicUsize>>,
    /// How many parts of the latest job helpers have finished.
    finished: Padded<AtomicUsize>,
}

#[derive(Default)]
struct Offer {
    /// Jobs are numbered from 1.
    number: AtomicUsize,
    /// The address of a [`Job`] on the leader's stack.
    job: AtomicPtr<()>,
}

impl Team {
    /// Readies it for another run, with this many members.
    pub(super) fn reset(&mut self, members: usize, min_weights: usize) {
        let mut taken = std::mem::take(&mut self.taken);
        taken.clear();
        taken.resize_with(members, Padded::default);
        *self = Self { min_weights, taken, ..Self::default() };
    }

    /// Runs `lead` if this thread is the first to arrive. Otherwise it helps until the leader has finished.
    pub(super) fn join<T>(&self, thread: &mut ThreadState, lead: impl FnOnce(&mut ThreadState) -> T) -> Option<T> {
        match self.arrivals.fetch_add(1, Relaxed) {
            0 => {
                let _disband = OnDrop(|| self.offer.number.store(DISBANDED, Release));
                Some(lead(thread))
            }
            member => {
                self.help(member, thread);
                None
            }
        }
    }

    fn help(&self, member: usize, thread: &mut ThreadState) {
        let mut number = 0;
        loop {
            let previous = number;
            wait_until(|| {
                number = self.offer.number.load(Acquire);
                number != previous
            });
            if number == DISBANDED {
                return;
            }
            if self.take(member, number) {
                let _report = OnDrop(|| _ = self.finished.fetch_add(1, Release));
                // SAFETY: the leader stored the job before it published its number. It neither returns from `share`
                // nor unwinds out of it until each part that a helper has taken is finished.
                let job = unsafe { *self.offer.job.load(Relaxed).cast::<Job<'_>>() };
                job(Part::even(member, self.taken.len()), thread);
            }
        }
    }

    /// Whether this thread is the one to run a member's part of a job.
    fn take(&self, member: usize, number: usize) -> bool {
        self.taken[member].fetch_max(number, AcqRel) < number
    }

    /// Whether a matmul with this many weights is faster on the whole team.
    pub(super) fn is_worth_sharing(&self, weights: usize) -> bool {
        weights >= self.min_weights * self.taken.len()
    }

    /// Has each part of a job run once. Only the leader may call this.
    pub(super) fn share(&self, thread: &mut ThreadState, job: Job<'_>) {
        let members = self.taken.len();
        let number = self.offer.number.load(Relaxed) + 1;
        self.finished.store(0, Relaxed);
        self.offer.job.store((&raw const job).cast_mut().cast(), Relaxed);
        self.offer.number.store(number, Release);
        let own_parts = std::cell::Cell::new(1);
        let _wait = OnDrop(|| {
            // Parts are left to take only if the job has panicked on this thread.
            let abandoned = (1..members).filter(|&member| std::thread::panicking() && self.take(member, number));
            let by_helpers = members - own_parts.get() - abandoned.count();
            wait_until(|| self.finished.load(Acquire) == by_helpers);
        });
        job(Part::even(0, members), thread);
        for member in (1..members).filter(|&member| self.taken[member].load(Relaxed) < number) {
            if self.take(member, number) {
                own_parts.set(own_parts.get() + 1);
                job(Part::even(member, members), thread);
            }
        }
    }
}

/// Runs a function when it goes out of scope, also in a panic.
pub(super) struct OnDrop<F: FnMut()>(pub(super) F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}
