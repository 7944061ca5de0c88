//! Fast Fourier transforms of any length.

use std::cell::RefCell;
use std::thread::LocalKey;

use bytemuck::Pod;
use num_complex::Complex;
use rustfft::{FftDirection, FftNum, FftPlannerScalar};

use super::kernel::{GenericKernel, Operands, Output};
use crate::error::Result;
use crate::ir::ops::Fourier;
use crate::tensor::DType;

/// The plans of the lengths that a thread has lately transformed.
struct Plans<T: FftNum> {
    planner: FftPlannerScalar<T>,
    lengths: Vec<usize>,
}

impl<T: FftNum> Default for Plans<T> {
    fn default() -> Self {
        Self { planner: FftPlannerScalar::new(), lengths: Vec::new() }
    }
}

impl<T: FftNum> Plans<T> {
    /// A planner keeps every plan, so it is replaced once it has seen this many lengths.
    const MOST_LENGTHS: usize = 16;

    fn planner_for(&mut self, len: usize) -> &mut FftPlannerScalar<T> {
        if !self.lengths.contains(&len) {
            if self.lengths.len() == Self::MOST_LENGTHS {
                *self = Self::default();
            }
            self.lengths.push(len);
        }
        &mut self.planner
    }
}

thread_local! {
    static F32_PLANS: RefCell<Plans<f32>> = RefCell::default();
    static F64_PLANS: RefCell<Plans<f64>> = RefCell::default();
}

impl GenericKernel for Fourier {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        out.bytes.copy_from_slice(operands.input(0).slice(out.positions()));
        // Halves have been widened.
        if out.dtype == DType::F32 {
            transform(*self, &F32_PLANS, out);
        } else {
            transform(*self, &F64_PLANS, out);
        }
        Ok(())
    }

    fn row_axes(&self, _: &Operands<'_>, _: &[usize]) -> usize {
        self.axis
    }
}

/// Transforms the rows of `out` in place.
fn transform<T: FftNum + Pod>(op: Fourier, plans: &'static LocalKey<RefCell<Plans<T>>>, out: Output<'_>) {
    let len = out.shape[op.axis];
    let direction = if op.is_inverse { FftDirection::Inverse } else { FftDirection::Forward };
    let plan = plans.with_borrow_mut(|plans| plans.planner_for(len).plan_fft(len, direction));
    let zero = Complex::new(T::zero(), T::zero());
    let mut scratch = vec![zero; plan.get_inplace_scratch_len()];
    let numbers: &mut [Complex<T>] = bytemuck::cast_slice_mut(out.bytes);
    let stride = out.width / 2 / len;
    if stride == 1 {
        return plan.process_with_scratch(numbers, &mut scratch);
    }
    let mut signal = vec![zero; len];
    for row in numbers.chunks_exact_mut(len * stride) {
        for first in 0..stride {
            signal.iter_mut().zip(row[first..].iter().step_by(stride)).for_each(|(to, from)| *to = *from);
            plan.process_with_scratch(&mut signal, &mut scratch);
            row[first..].iter_mut().step_by(stride).zip(&signal).for_each(|(to, from)| *to = *from);
        }
    }
}
