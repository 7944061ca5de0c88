//! Measures whether shuffling has mixed the targets, which it cannot if a sorted file is larger than its buffer.
//!
//! This is a one-way analysis of variance, with windows of consecutive records as the groups. If the order is random,
//! the means of the windows differ only by chance.

use anyhow::Result;
use rillgraph::{DType, Tensor};

/// The records of a window.
const WINDOW: f64 = 32.0;
/// How much of the targets' variance the windows must explain, beyond what chance does. A file of two classes, one after
/// the other, reaches this at about 1.6 times the size of the buffer.
const LEAST_SHARE: f64 = 0.04;

/// The running mean and sum of squared deviations of some numbers, by Welford's method.
#[derive(Default)]
struct Moments {
    count: f64,
    mean: f64,
    squares: f64,
}

impl Moments {
    fn add(&mut self, number: f64) {
        let deviation = number - self.mean;
        self.count += 1.0;
        self.mean += deviation / self.count;
        self.squares += deviation * (number - self.mean);
    }
}

/// The statistics of one input, in the order in which it is trained on.
#[derive(Default)]
pub(super) struct Mixing {
    records: Moments,
    /// Of the records of the window that is being filled.
    window: Moments,
    /// Of the means of the full windows.
    means: Moments,
}

impl Mixing {
    /// Takes in a batch with a row for each record.
    pub(super) fn add(&mut self, batch: &Tensor) -> Result<()> {
        let width = batch.shape().iter().skip(1).product::<usize>().max(1);
        for row in batch.cast(DType::F64)?.as_slice::<f64>()?.chunks(width) {
            // These weights turn a one-hot row into the number of its class.
            let number = row.iter().zip(1..).map(|(element, weight)| element * f64::from(weight)).sum();
            self.records.add(number);
            self.window.add(number);
            if self.window.count == WINDOW {
                self.means.add(std::mem::take(&mut self.window).mean);
            }
        }
        Ok(())
    }

    /// Whether alike targets have come together, both far more than by chance and enough to matter.
    pub(super) fn is_poor(&self) -> bool {
        // In a random order, this has about a chi-squared distribution with `freedom` degrees of freedom.
        let statistic = WINDOW * self.means.squares / (self.records.squares / self.records.count);
        let freedom = self.means.count - 1.0;
        let excess = statistic - freedom;
        excess > 20.0 + 6.0 * (2.0 * freedom).sqrt() && excess > LEAST_SHARE * self.records.count
    }
}

#[cfg(test)]
mod tests {
    use rillgraph::data::{Feeder, Reader};

    use super::Mixing;

    fn is_poor(records: usize, buffer: usize, seed: u64, label: fn(f64) -> i64) -> bool {
        let rows = move || (0..records).map(move |index| (label(index as f64 / records as f64),));
        let reader = Reader::new(&Feeder::new([("label", "i64[n]")]).unwrap(), rows).shuffle(buffer, seed).batch(50);
        let mut mixing = Mixing::default();
        reader.for_each(|batch| mixing.add(batch.unwrap().get("label").unwrap()).unwrap());
        mixing.is_poor()
    }

    #[test]
    fn only_sorted_labels_that_outgrow_the_buffer_are_poorly_mixed() {
        let two = |place| i64::from(place >= 0.5);
        let rare = |place| i64::from(place >= 0.98);
        let many_in_no_order = |place: f64| (place * 100.0) as i64 * 37 % 100;
        for label in [two, rare, many_in_no_order as fn(f64) -> i64] {
            assert!(is_poor(4000, 100, 0, label));
            assert!((0..10).all(|seed| !is_poor(1000, 1000, seed, label)));
        }
        assert!(is_poor(4000, 2000, 0, two) && !is_poor(4000, 3500, 0, two));
        assert!(!is_poor(4000, 100, 0, |_| 1));
    }
}
