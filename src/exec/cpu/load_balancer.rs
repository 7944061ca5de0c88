//! Sizing each thread's share of a kernel call by how fast that thread has lately been.
//!
//! Cores differ: some are built for efficiency, and some share their execution units with another thread. With even
//! shares, every stage would last as long as the slowest core needs. No result depends on where a call is split.

use std::time::Duration;

use super::part::Part;

/// The weight of the latest run in a thread's estimated speed.
const LEARNING_RATE: f64 = 0.25;
/// How far a thread's speed may be from the mean, as a factor. A thread that seems slower still was probably
/// interrupted.
const MAX_SPREAD: f64 = 1.5;

/// The work that one thread did in one run, and the time that it took. This counts only the thread's own parts of
/// calls that were split over all threads, since only those can be compared.
#[derive(Clone, Copy, Default)]
pub(super) struct ThreadTiming {
    cost: f64,
    time: Duration,
}

impl ThreadTiming {
    pub(super) fn add(&mut self, cost: f64, time: Duration) {
        self.cost += cost;
        self.time += time;
    }
}

pub(super) struct LoadBalancer {
    /// The estimated speed of each thread, relative to the mean.
    speeds: Vec<f64>,
    /// The fraction of a call's work at which each thread's share starts, followed by 1.
    boundaries: Vec<f64>,
    /// The speeds that were measured in the latest run. They are kept here so that a run does not allocate.
    measured: Vec<f64>,
}

impl LoadBalancer {
    pub(super) fn new(threads: usize) -> Self {
        let boundaries = (0..=threads).map(|thread| thread as f64 / threads as f64).collect();
        Self { speeds: vec![1.0; threads], boundaries, measured: Vec::with_capacity(threads) }
    }

    /// One of `count` parts of a call. If there is a part for each thread, their sizes follow the threads' speeds.
    /// Otherwise they are equal.
    pub(super) fn part(&self, index: usize, count: usize) -> Part {
        if count != self.speeds.len() {
            return Part::even(index, count);
        }
        Part { index, count, start: self.boundaries[index], end: self.boundaries[index + 1] }
    }

    /// Updates the speeds after a run, if every thread took part in it.
    pub(super) fn update(&mut self, timings: impl Iterator<Item = ThreadTiming>) {
        self.measured.clear();
        self.measured.extend(timings.map(|timing| timing.cost / timing.time.as_secs_f64()));
        if self.measured.len() < self.speeds.len() || !self.measured.iter().all(|speed| speed.is_normal()) {
            return;
        }
        let mean = self.measured.iter().sum::<f64>() / self.measured.len() as f64;
        for (speed, measured) in self.speeds.iter_mut().zip(&self.measured) {
            *speed += LEARNING_RATE * ((measured / mean).clamp(MAX_SPREAD.recip(), MAX_SPREAD) - *speed);
        }
        let total: f64 = self.speeds.iter().sum();
        for thread in 1..self.speeds.len() {
            self.boundaries[thread] = self.boundaries[thread - 1] + self.speeds[thread - 1] / total;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_is_twice_as_fast_gets_two_thirds() {
        let mut balancer = LoadBalancer::new(2);
        let timing = |millis| ThreadTiming { cost: 1.0, time: Duration::from_millis(millis) };
        (0..50).for_each(|_| balancer.update([timing(1), timing(2)].into_iter()));
        balancer.update([timing(1), ThreadTiming::default()].into_iter());
        let [first, second] = [0, 1].map(|thread| balancer.part(thread, 2));
        assert!(first.start == 0.0 && (first.end - 2.0 / 3.0).abs() < 1e-3);
        assert!(second.start == first.end && second.end == 1.0);
    }
}
