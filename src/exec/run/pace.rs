//! How fast each lane has lately been, which sizes its share of a step.
//!
//! Cores differ: some are built for efficiency, and some share their units with another thread.
//! With even shares, every stage would last as long as the slowest needs. No result depends on
//! where a step is cut.

use std::time::Duration;

/// How much of its pace a lane takes from the latest run.
const LEARNING_RATE: f64 = 0.25;
/// How far a lane's pace may be from the mean, as a factor. A lane that is slower still was
/// probably interrupted.
const MOST_SPREAD: f64 = 1.5;

/// A lane's own shares in one run of the steps that were cut for all lanes.
#[derive(Clone, Copy, Default)]
pub(super) struct Stint {
    cost: f64,
    time: Duration,
}

impl Stint {
    pub(super) fn add(&mut self, cost: f64, time: Duration) {
        (self.cost, self.time) = (self.cost + cost, self.time + time);
    }
}

pub(super) struct Paces {
    paces: Vec<f64>,
    /// Where each lane's share starts, and then 1.
    edges: Vec<f64>,
    /// Room for the latest run's rates.
    rates: Vec<f64>,
}

impl Paces {
    pub(super) fn new(lanes: usize) -> Self {
        let edges = (0..=lanes).map(|lane| lane as f64 / lanes as f64).collect();
        Self { paces: vec![1.0; lanes], edges, rates: Vec::with_capacity(lanes) }
    }

    /// The bounds of one of `count` parts, which follow the paces if there is one for each lane.
    pub(super) fn bounds(&self, index: usize, count: usize) -> [f64; 2] {
        [index, index + 1]
            .map(|edge| if count == self.paces.len() { self.edges[edge] } else { edge as f64 / count as f64 })
    }

    /// Takes in a run, if every lane had a part in it.
    pub(super) fn learn(&mut self, stints: impl Iterator<Item = Stint>) {
        self.rates.clear();
        self.rates.extend(stints.map(|stint| stint.cost / stint.time.as_secs_f64()));
        if !self.rates.iter().all(|rate| rate.is_normal()) {
            return;
        }
        let mean = self.rates.iter().sum::<f64>() / self.rates.len() as f64;
        for (pace, rate) in self.paces.iter_mut().zip(&self.rates) {
            *pace += LEARNING_RATE * ((rate / mean).clamp(MOST_SPREAD.recip(), MOST_SPREAD) - *pace);
        }
        let total: f64 = self.paces.iter().sum();
        for lane in 1..self.paces.len() {
            self.edges[lane] = self.edges[lane - 1] + self.paces[lane - 1] / total;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_that_is_twice_as_fast_gets_two_thirds() {
        let mut paces = Paces::new(2);
        let stint = |millis| Stint { cost: 1.0, time: Duration::from_millis(millis) };
        (0..50).for_each(|_| paces.learn([stint(1), stint(2)].into_iter()));
        paces.learn([stint(1), Stint::default()].into_iter());
        let [[start, middle], second] = [0, 1].map(|lane| paces.bounds(lane, 2));
        assert!(start == 0.0 && (middle - 2.0 / 3.0).abs() < 1e-3 && second == [middle, 1.0]);
    }
}
