//! Nested lists of numbers: one item of one input, as rows, JSON, CSV and Parquet give it.

use super::feeder::Slot;
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Scalar, Tensor};

/// `number` in `dtype`, unless more than rounding would be lost.
pub(super) fn exactly(number: Scalar, dtype: DType) -> Result<Scalar> {
    let converted = number.to_dtype(dtype);
    let is_kept = match dtype {
        DType::Complex64 => true,
        _ if number.complex().im != 0.0 => false,
        _ if dtype.is_float() => converted.real().is_finite() == number.real().is_finite(),
        // Beyond this, a float may have been rounded from another integer.
        _ if matches!(number, Scalar::Real(x) if x.abs() >= 2f64.powi(53)) => false,
        _ => converted.integer() == number.integer() && converted.real() == number.real(),
    };
    if is_kept { Ok(converted) } else { Err(error!(Data, "{number} is not a value of {dtype}")) }
}

/// A number, or lists of numbers to any depth. It is built in the order in which it would be written.
#[derive(Debug, Default)]
pub struct Nested {
    numbers: Vec<Scalar>,
    /// For each depth, the length of each list.
    lengths: Vec<Vec<usize>>,
    /// How many lists are open.
    depth: usize,
}

impl Nested {
    pub(super) fn number(&mut self, number: Scalar) {
        self.count_item();
        self.numbers.push(number);
    }

    /// Adds a list, whose items `fill` adds.
    pub(super) fn list<T>(&mut self, fill: impl FnOnce(&mut Self) -> T) -> T {
        self.count_item();
        self.lengths.resize_with(self.lengths.len().max(self.depth + 1), Vec::new);
        self.lengths[self.depth].push(0);
        self.depth += 1;
        let output = fill(self);
        self.depth -= 1;
        output
    }

    fn count_item(&mut self) {
        let open = self.depth.checked_sub(1).and_then(|depth| self.lengths[depth].last_mut());
        open.into_iter().for_each(|length| *length += 1);
    }

    /// The outermost lists of a tensor are its sequences.
    pub(super) fn of(tensor: &Tensor) -> Self {
        let mut lengths = Vec::new();
        let mut count = 1usize;
        for (axis, &size) in tensor.shape().iter().enumerate() {
            lengths.push(vec![tensor.items(axis); count]);
            lengths.extend(tensor.lengths().into_iter().filter(|_| axis == 0));
            count *= size;
        }
        Self { numbers: tensor.scalars().collect(), lengths, depth: 0 }
    }

    /// A batch of this one item. The outer lists are its sequences, and the inner ones its rows.
    pub(super) fn into_tensor(self, slot: &Slot) -> Result<Tensor> {
        let Self { numbers, mut lengths, .. } = self;
        // The items at each depth are the lists of the next, or in the end the numbers.
        let below = lengths.iter().skip(1).map(Vec::len).chain([numbers.len()]);
        let is_even = lengths.iter().zip(below).all(|(lengths, below)| lengths.iter().sum::<usize>() == below);
        ensure!(is_even, Data, "numbers and lists stand side by side");
        let levels = slot.levels;
        let ty = &slot.ty;
        let is_blank = numbers.is_empty() && !lengths.is_empty();
        ensure!(lengths.len() >= levels || is_blank, Data, "{ty} needs lists {levels} deep, not {}", lengths.len());
        lengths.resize_with(lengths.len().max(levels), Vec::new);

        let (outer, inner) = lengths.split_at(levels);
        let mut shape = vec![outer.last().map_or(1, |innermost| innermost.iter().sum())];
        for lengths in inner {
            let other = lengths.iter().find(|&&length| length != lengths[0]);
            ensure!(
                other.is_none(),
                Data,
                "{ty} has no sequences for lists of {} and {}",
                lengths[0],
                other.unwrap_or(&0)
            );
            shape.push(lengths[0]);
        }
        if shape[0] == 0 {
            shape.extend(slot.row().iter().map(|size| size.fixed().unwrap_or(0)));
        }
        let numbers = numbers.into_iter().map(|number| exactly(number, ty.dtype())).collect::<Result<Vec<_>>>()?;
        let rows = Tensor::from_scalars(ty.dtype(), &shape, &mut numbers.into_iter())?;
        slot.fit(outer.iter().rev().try_fold(rows, Tensor::with_lengths)?)
    }
}
