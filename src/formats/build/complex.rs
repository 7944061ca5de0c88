//! The parts and the magnitude of complex numbers.

use num_complex::Complex64;

use super::scalar;
use crate::ir::Var;
use crate::tensor::{DType, Scalar};

pub(in crate::formats) fn is_complex(x: Var<'_>) -> bool {
    x.dtype() == DType::Complex64
}

/// The real and the imaginary part of complex numbers, as f32. Where the first is not finite, the second is NaN.
pub(in crate::formats) fn parts(z: Var<'_>) -> [Var<'_>; 2] {
    // A cast keeps the real part, and a multiplication by -i moves the imaginary part there.
    let turned = z * scalar(z.guard(), DType::Complex64, Scalar::Complex(-Complex64::I));
    [z, turned].map(|z| z.cast(DType::F32))
}

/// The absolute value of real or complex numbers. That of complex ones is f32.
pub(in crate::formats) fn magnitude(x: Var<'_>) -> Var<'_> {
    if !is_complex(x) {
        return x.abs();
    }
    // In f64 the squares neither overflow nor vanish.
    let [re, im] = parts(x).map(|part| part.cast(DType::F64).abs());
    re.equal(f64::INFINITY).select(re, (re * re + im * im).sqrt()).cast(DType::F32)
}
