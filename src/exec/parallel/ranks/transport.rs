//! How the processes of a job exchange bytes.

use std::fmt::Debug;

use crate::tensor::DType;

/// The collective operations of MPI, or of threads that stand in for processes in tests.
///
/// All ranks make the same calls in the same order.
pub(crate) trait Transport: Debug + Send + Sync {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// An all-gather: returns the bytes that each rank gives, which may be of any length.
    fn gather(&self, own: &[u8]) -> Vec<Vec<u8>>;

    /// An all-reduce: sums `f32` or `f64` elements over all ranks, to the same bits on each.
    fn sum(&self, dtype: DType, terms: &[u8], totals: &mut [u8]);

    /// Overwrites the bytes with those of rank 0.
    fn broadcast(&self, bytes: &mut [u8]);
}
