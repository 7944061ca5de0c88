//! Nested lists of numbers: one item of one input, as rows, JSON, CSV and Parquet give it.

use super::feeder::Slot;
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Scalar, Stored, Tensor, with_stored};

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
#[derive(Debug)]
pub struct Nested<'a> {
    /// The input that it is for.
    pub(super) slot: &'a Slot,
    /// The numbers as elements of the input's dtype, so that a long record takes no more memory than its tensor.
    elements: Vec<u8>,
    /// For each depth, the length of each list.
    lengths: Vec<Vec<usize>>,
    /// How many lists are open.
    depth: usize,
}

impl<'a> Nested<'a> {
    pub(super) fn new(slot: &'a Slot) -> Self {
        Self { slot, elements: Vec::new(), lengths: Vec::new(), depth: 0 }
    }

    /// Adds a number, unless the input cannot take it.
    pub(super) fn number(&mut self, number: Scalar) -> Result<()> {
        self.count_item();
        self.push(number)
    }

    /// Adds the number of the class with this label.
    #[cfg(feature = "formats")]
    pub(super) fn label(&mut self, label: &str) -> Result<()> {
        let labels = self.slot.classes.as_deref();
        ensure!(!label.is_empty(), Data, "the cell is empty");
        let unknown = || {
            let known = labels.into_iter().flatten().map(String::as_str);
            crate::Error::unknown_name("label", label, known).with_kind(crate::ErrorKind::Data)
        };
        let class = labels.and_then(|labels| labels.get_index_of(label)).ok_or_else(unknown)?;
        self.number(class.into())
    }

    fn push(&mut self, number: Scalar) -> Result<()> {
        let dtype = self.slot.ty.dtype();
        let number = exactly(number, dtype)?;
        self.slot.admit(number)?;
        with_stored!(dtype, T => self.elements.extend_from_slice(bytemuck::bytes_of(&T::from_scalar(number))));
        Ok(())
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

    /// Fills an empty one with a tensor, whose sequences are the outermost lists.
    pub(super) fn fill(&mut self, tensor: &Tensor) -> Result<()> {
        let mut count = 1usize;
        for (axis, &size) in tensor.shape().iter().enumerate() {
            self.lengths.push(vec![tensor.items(axis); count]);
            self.lengths.extend(tensor.lengths().into_iter().filter(|_| axis == 0));
            count *= size;
        }
        tensor.scalars().try_for_each(|number| self.push(number))
    }

    /// A batch of this one item. The outer lists are its sequences, and the inner ones its rows.
    pub(super) fn into_tensor(self) -> Result<Tensor> {
        let Self { slot, elements, mut lengths, .. } = self;
        // The items at each depth are the lists of the next, or in the end the numbers.
        let below = lengths.iter().skip(1).map(Vec::len).chain([elements.len() / slot.ty.dtype().size()]);
        let is_even = lengths.iter().zip(below).all(|(lengths, below)| lengths.iter().sum::<usize>() == below);
        ensure!(is_even, Data, "numbers and lists stand side by side");
        let levels = slot.levels;
        let ty = &slot.ty;
        let is_blank = elements.is_empty() && !lengths.is_empty();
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
        let rows = Tensor::from_bytes(ty.dtype(), &shape, &elements)?;
        slot.fit(outer.iter().rev().try_fold(rows, Tensor::with_lengths)?)
    }
}
