//! Cutting tensors along an axis, and joining them. Along a ragged axis, the items are its outermost
//! sequences.

use std::ops::Range;

use super::Tensor;
use crate::error::{Result, ensure, error};

impl Tensor {
    /// The number of items along an axis that it has.
    pub(crate) fn items(&self, axis: usize) -> usize {
        self.levels.first().filter(|_| axis == 0).map_or(self.shape[axis], |outermost| outermost.len() - 1)
    }

    /// The size of one step along an axis.
    fn stride_bytes(&self, axis: usize) -> usize {
        self.shape[axis + 1..].iter().product::<usize>() * self.dtype.size()
    }

    /// A copy of some items along an axis.
    pub(crate) fn part(&self, axis: usize, mut range: Range<usize>) -> Result<Self> {
        let mut levels = Vec::new();
        let mut shape = self.shape.clone();
        for level in &self.levels {
            let own = if axis == 0 { &level[range.start..=range.end] } else { level };
            levels.push(own.iter().map(|offset| offset - own[0]).collect());
            range = if axis == 0 { own[0]..own[own.len() - 1] } else { range };
        }
        shape[axis] = range.len();
        let mut part = Self::zeros(self.dtype, shape)?.with_levels(levels);
        let stride = self.stride_bytes(axis);
        let blocks = self.data.chunks((self.shape[axis] * stride).max(1));
        for (target, block) in part.bytes_mut().chunks_mut((range.len() * stride).max(1)).zip(blocks) {
            target.copy_from_slice(&block[range.start * stride..range.end * stride]);
        }
        Ok(part)
    }

    /// Whether the two differ at most in their number of items along an axis.
    pub(crate) fn joins_with(&self, other: &Self, axis: usize) -> bool {
        (self.dtype, self.shape.len(), self.levels.len()) == (other.dtype, other.shape.len(), other.levels.len())
            && self.shape.iter().zip(&other.shape).enumerate().all(|(own, (a, b))| own == axis || a == b)
            && (axis == 0 || self.levels == other.levels)
    }

    /// Joins tensors, of which there is at least one, along an axis that they have. Errors call each a `noun`.
    pub(crate) fn join(parts: &[&Tensor], axis: usize, noun: &str) -> Result<Self> {
        let first = parts[0];
        let mut shape = first.shape.clone();
        let mut levels = first.levels.clone();
        for (index, part) in parts.iter().enumerate().skip(1) {
            let (this, other) = (|| part.describe(), || first.describe());
            ensure!(part.joins_with(first, axis), Tensor, "{noun} {index} is {}, but {noun} 0 is {}", this(), other());
            shape[axis] = shape[axis].checked_add(part.shape[axis]).ok_or_else(|| error!(Tensor, "too many rows"))?;
            for (level, offsets) in levels.iter_mut().zip(&part.levels).filter(|_| axis == 0) {
                let base = level[level.len() - 1];
                level.extend(offsets[1..].iter().map(|offset| base + offset));
            }
        }
        let block = shape[axis];
        let stride = first.stride_bytes(axis);
        let mut whole = Self::zeros(first.dtype, shape)?.with_levels(levels);
        for (index, mut rest) in whole.bytes_mut().chunks_mut((block * stride).max(1)).enumerate() {
            for part in parts {
                let len = part.shape[axis] * stride;
                let target = rest.split_off_mut(..len).expect("the parts fill the block");
                target.copy_from_slice(&part.data[index * len..][..len]);
            }
        }
        Ok(whole)
    }
}
