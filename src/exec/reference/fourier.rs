//! The discrete Fourier transform, as the sum that defines it.

use std::f64::consts::TAU;

use ndarray::Dimension;
use num_complex::Complex64;

use super::array::{Array, from_elements};
use crate::ir::ops::Fourier;
use crate::tensor::Scalar;

pub(super) fn run(op: Fourier, x: &Array) -> Array {
    let len = x.shape()[op.axis];
    let last = x.ndim() - 1;
    let full_turn = if op.is_inverse { TAU } else { -TAU };
    let element = |index: &[usize]| {
        let mut at = index.to_vec();
        let mut sum = Complex64::ZERO;
        for sample in 0..len {
            at[op.axis] = sample;
            let [re, im] = [0, 1].map(|part| {
                at[last] = part;
                x[&at[..]].real()
            });
            let turns = (sample * index[op.axis] % len) as f64 / len as f64;
            sum += Complex64::new(re, im) * Complex64::cis(full_turn * turns);
        }
        Scalar::Real([sum.re, sum.im][index[last]])
    };
    from_elements(x.shape(), x.indexed_iter().map(|(index, _)| element(index.slice())))
}
