//! Measures whether shuffling has mixed the targets, which it cannot if a sorted file is larger than its buffer.
//!
//! This is a one-way analysis of variance, with windows of consecutive records as the groups. If the order is random,
//! the means of the windows differ only by chance. A class counts as its one-hot vector, so that the numbering of the
//! classes does not matter, and variances are summed over the elements of a vector.

use std::collections::BTreeMap;

use anyhow::Result;
use rillgraph::{DType, Tensor};

/// The records of a window.
const WINDOW: f64 = 32.0;
/// How much of the targets' variance the windows must explain, beyond what chance does. A file of two equal classes, one
/// after the other, reaches this at about 1.6 times the size of the buffer.
const LEAST_SHARE: f64 = 0.04;

/// Sums over some records.
#[derive(Default)]
struct Sums {
    count: f64,
    /// The sum of their vectors, by the positions that any of them has.
    vector: BTreeMap<i64, f64>,
    /// The sum of their squared norms.
    squares: f64,
}

impl Sums {
    fn add(&mut self, position: i64, element: f64) {
        *self.vector.entry(position).or_default() += element;
        self.squares += element * element;
    }

    /// The part of `squares` that the mean of the records accounts for.
    fn squares_of_mean(&self) -> f64 {
        self.vector.values().map(|sum| sum * sum).sum::<f64>() / self.count
    }
}

/// The statistics of one input, in the order in which it is trained on.
#[derive(Default)]
pub(super) struct Mixing {
    /// Of the window that is being filled.
    window: Sums,
    /// Of all full windows together.
    all: Sums,
    /// The part of their squares that the means of the windows account for.
    squares_of_means: f64,
    has_classes: bool,
}

impl Mixing {
    /// Takes in a batch with a row for each record. A row of one integer is a class.
    pub(super) fn add(&mut self, batch: &Tensor) -> Result<()> {
        let width = batch.shape().iter().skip(1).product::<usize>().max(1);
        self.has_classes = width == 1 && batch.dtype().is_integer();
        for row in batch.cast(DType::F64)?.as_slice::<f64>()?.chunks(width) {
            match row {
                &[class] if self.has_classes => self.window.add(class as i64, 1.0),
                _ => (0..).zip(row).for_each(|(position, &element)| self.window.add(position, element)),
            }
            self.window.count += 1.0;
            if self.window.count == WINDOW {
                self.close_window();
            }
        }
        Ok(())
    }

    fn close_window(&mut self) {
        let window = std::mem::take(&mut self.window);
        self.squares_of_means += window.squares_of_mean();
        self.all.count += window.count;
        self.all.squares += window.squares;
        for (position, sum) in window.vector {
            *self.all.vector.entry(position).or_default() += sum;
        }
    }

    /// Whether alike targets have come together, both far more than by chance and enough to matter.
    pub(super) fn is_poor(&self) -> bool {
        let Sums { count, squares, .. } = self.all;
        let total = squares - self.all.squares_of_mean();
        let between_windows = self.squares_of_means - self.all.squares_of_mean();
        // In a random order, the statistic has about the mean and at most about the spread of a chi-squared distribution.
        let statistic = count * between_windows / total;
        let freedom = count / WINDOW - 1.0;
        let excess = statistic - freedom;
        // If all targets are equal, `total` is only rounding error.
        let varies = total > 1e-9 * squares;
        let (dimensions, scale) = if self.has_classes { self.class_corrections() } else { (1.0, 1.0) };
        varies && excess > 20.0 + 6.0 * (2.0 * freedom / dimensions).sqrt() && excess > scale * LEAST_SHARE * count
    }

    /// The effective number of dimensions of the one-hot vectors, which narrows the spread of the statistic, and a
    /// factor for [`LEAST_SHARE`]. Windows explain less of the variance if classes are many, or one of two is rare.
    fn class_corrections(&self) -> (f64, f64) {
        let moment = |power| self.all.vector.values().map(|count| (count / self.all.count).powi(power)).sum::<f64>();
        // The chances that two records have the same class, and that they do not.
        let same = moment(2);
        let different = 1.0 - same;
        let dimensions = different.powi(2) / (same - 2.0 * moment(3) + same.powi(2));
        (dimensions, f64::min(same / different, 2.0 * different))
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

    #[test]
    fn many_or_rare_classes_are_noticed_in_a_file_of_a_few_buffers() {
        let hundred = |place| (place * 100.0) as i64;
        let thousand = |place| (place * 1000.0) as i64;
        let rare = |place| i64::from(place >= 0.99);
        for label in [hundred, thousand, rare as fn(f64) -> i64] {
            assert!(is_poor(30_000, 5000, 0, label));
            assert!((0..3).all(|seed| !is_poor(30_000, 30_000, seed, label)));
        }
    }
}
