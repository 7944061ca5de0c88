//! Reordering the axes of a stored weight, in a way that can be undone.

use rillgraph_kernels::{AlignedBytes, Isa, StridedCopy};

/// A transpose of elements that have `shape`, of at least two axes. Axis `i` of the result is their axis `order[i]`.
#[derive(Clone, PartialEq)]
pub(crate) struct Permutation {
    pub(crate) element_size: usize,
    pub(crate) shape: Vec<usize>,
    pub(crate) order: Vec<usize>,
}

impl Permutation {
    fn reordered(&self, by_axis: &[usize]) -> Vec<usize> {
        self.order.iter().map(|&axis| by_axis[axis]).collect()
    }

    pub(super) fn inverse(&self) -> Self {
        let mut order = self.order.clone();
        self.order.iter().enumerate().for_each(|(new, &old)| order[old] = new);
        Self { shape: self.reordered(&self.shape), order, ..*self }
    }

    pub(crate) fn apply(&self, isa: Isa, source: &[u8]) -> AlignedBytes {
        let element_size = self.element_size;
        let strides = Vec::from_iter((1..=self.shape.len()).map(|next| self.shape[next..].iter().product()));
        let (sizes, strides) = (self.reordered(&self.shape), self.reordered(&strides));
        let (outer_sizes, &shape @ [rows, cols]) = sizes.split_last_chunk().expect("it has two axes");
        let (outer_strides, &source_strides) = strides.split_last_chunk().expect("it has two axes");
        let copy = StridedCopy { element_size, shape, source_strides, target_stride: cols };

        let mut target = AlignedBytes::zeroed(source.len());
        for (mut index, matrix) in target.chunks_mut((rows * cols * element_size).max(1)).enumerate() {
            let mut first = 0;
            for (size, stride) in outer_sizes.iter().zip(outer_strides).rev() {
                first += index % size * stride;
                index /= size;
            }
            copy.run(isa, &source[first * element_size..], matrix);
        }
        target
    }
}
