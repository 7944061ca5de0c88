//! Complex numbers, computed as their real and imaginary parts.
//!
//! The IR has complex arithmetic, but gradients flow only through floats. So an importer builds an op on `complex64` as
//! usual, and then calls [`through_parts`], which builds it again on floats. The next op finds those parts behind the
//! complex value, and the `complex64` nodes that nothing reads are pruned.

use num_complex::Complex64;

use super::prefix::running_totals;
use super::{layout, scalar, shape_from};
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::ir::ops::{Binary, Fill, Reduction, Unary};
use crate::ir::{Op, Var};
use crate::tensor::{DType, Scalar};

pub(in crate::formats) fn is_complex(x: Var<'_>) -> bool {
    x.dtype() == DType::Complex64
}

/// Whether a gradient can flow through a value, or through its parts.
pub(in crate::formats) fn is_differentiable(x: Var<'_>) -> bool {
    x.dtype().is_float() || is_complex(x)
}

/// The complex numbers with these real and imaginary parts, which broadcast against each other.
pub(in crate::formats) fn from_parts([re, im]: [Var<'_>; 2]) -> Var<'_> {
    let widened = |part, other: Var<'_>| {
        let part = layout::expand(part, other.ty().shape()).unwrap_or_else(|error| re.guard().fail(error));
        part.cast(DType::F32).cast(DType::Complex64)
    };
    widened(re, im) + widened(im, re) * scalar(re.guard(), DType::Complex64, Scalar::Complex(Complex64::I))
}

/// The real and the imaginary part of any numbers, as f32.
///
/// If a number was not computed from floats and its real part is not finite, its imaginary part is NaN.
pub(in crate::formats) fn parts(z: Var<'_>) -> [Var<'_>; 2] {
    Splitter::default().parts(z, 0)
}

/// The same value, through which gradients reach the floats that it was computed from.
pub(in crate::formats) fn through_parts(z: Var<'_>) -> Var<'_> {
    if !is_complex(z) || joined_parts(z).is_some() || matches!(z.producer(), None | Some((Op::StopGradient(_), _))) {
        return z;
    }
    let mut splitter = Splitter::default();
    let parts = splitter.parts(z, 0);
    // Either result ends later searches, so each op is split only once.
    if splitter.has_met_floats { from_parts(parts) } else { z.stop_gradient() }
}

/// Follows a complex value back, and repeats the ops that made it on real and imaginary parts.
#[derive(Default)]
struct Splitter {
    has_met_floats: bool,
}

impl Splitter {
    fn parts<'g>(&mut self, z: Var<'g>, depth: usize) -> [Var<'g>; 2] {
        const MOST_STEPS: usize = 200;

        if !is_complex(z) {
            self.has_met_floats |= z.dtype().is_float();
            let re = z.cast(DType::F32);
            return [re, re.fill_like(0.0)];
        }
        if let Some(parts) = joined_parts(z) {
            self.has_met_floats = true;
            return parts;
        }
        if depth > MOST_STEPS {
            return [z.guard().fail(error!(Unsupported, "a complex value is a view of too many views")); 2];
        }
        z.producer().and_then(|(op, operands)| self.of_op(z, &op, &operands, depth + 1)).unwrap_or_else(|| {
            // A cast keeps the real part, and a multiplication by -i moves the imaginary part there.
            let turned = z * scalar(z.guard(), DType::Complex64, Scalar::Complex(-Complex64::I));
            [z, turned].map(|z| z.cast(DType::F32))
        })
    }

    /// The parts of `z`, which is the result of `op`, if that op has a form on parts.
    fn of_op<'g>(&mut self, z: Var<'g>, op: &Op, operands: &[Var<'g>], depth: usize) -> Option<[Var<'g>; 2]> {
        let g = z.guard();
        let mut parts = |index: usize| self.parts(operands[index], depth);
        Some(match op {
            Op::Fill(fill) => {
                let Complex64 { re, im } = fill.value.complex();
                [re, im].map(|part| g.source(Fill { ty: z.ty().with_dtype(DType::F32), value: Scalar::Real(part) }))
            }
            Op::Cast(_) => parts(0),
            Op::Binary(Binary::Mul) | Op::MatMul(_) => product(parts(0), parts(1), &|a, b| a.apply_with(op.clone(), b)),
            Op::Binary(Binary::Div) => quotient(parts(0), parts(1)),
            Op::Cumulative(cumulative) if cumulative.multiplies => {
                let turned = |x: Var<'g>| if cumulative.reverse { x.flipped(0) } else { x };
                let factors = turned(g.stack(-1, parts(0)).moved(cumulative.axis, 0));
                let times = |a: Var<'g>, b: Var<'g>| a.guard().stack(-1, product(halves(a), halves(b), &|a, b| a * b));
                halves(turned(running_totals(factors, None, times)).moved(0, cumulative.axis))
            }
            _ if is_linear(op) => {
                let split = |(index, &operand)| if is_complex(operand) { parts(index) } else { [operand; 2] };
                let all: Vec<_> = operands.iter().enumerate().map(split).collect_dyn();
                [0, 1].map(|part| g.emit_one(op.clone(), &all.iter().map(|both| both[part]).collect_dyn::<Vec<_>>()))
            }
            _ => return None,
        })
    }
}

/// Whether an op only moves, adds or subtracts its complex operands, so that it treats their parts separately.
fn is_linear(op: &Op) -> bool {
    match op {
        Op::Unary(Unary::Neg) | Op::Binary(Binary::Add | Binary::Sub) | Op::Select(_) | Op::SumTo(_) => true,
        Op::Reshape(_) | Op::Conform(_) | Op::Broadcast(_) | Op::Transpose(_) | Op::Slice(_) | Op::Concat(_) => true,
        Op::Gather(_) | Op::Take(_) | Op::Scatter(_) | Op::ScatterAdd(_) | Op::Spread(_) => true,
        Op::Reduce(reduce) => reduce.reduction == Reduction::Sum,
        Op::Cumulative(cumulative) => !cumulative.multiplies,
        _ => false,
    }
}

/// The arguments of the [`from_parts`] that has made `z`, if that is how it was made.
fn joined_parts<'g>(z: Var<'g>) -> Option<[Var<'g>; 2]> {
    let (Op::Binary(Binary::Add), terms) = z.producer()? else { return None };
    let (Op::Binary(Binary::Mul), factors) = terms[1].producer()? else { return None };
    let unit = match factors[1].producer()? {
        (Op::Broadcast(_), repeated) => repeated[0].producer()?.0,
        (op, _) => op,
    };
    let float = |part: Var<'g>| match part.producer()? {
        (Op::Cast(_), source) if source[0].dtype() == DType::F32 => Some(source[0]),
        _ => None,
    };
    let is_unit = matches!(unit, Op::Fill(fill) if fill.value.complex() == Complex64::I);
    is_unit.then_some([float(terms[0])?, float(factors[0])?])
}

fn product<'g>(
    [a, b]: [Var<'g>; 2],
    [c, d]: [Var<'g>; 2],
    times: &dyn Fn(Var<'g>, Var<'g>) -> Var<'g>,
) -> [Var<'g>; 2] {
    [times(a, c) - times(b, d), times(a, d) + times(b, c)]
}

fn quotient<'g>(dividend: [Var<'g>; 2], [c, d]: [Var<'g>; 2]) -> [Var<'g>; 2] {
    // Scaling the divisor keeps its squares from overflowing or vanishing.
    let scale = c.abs().maximum(d.abs()).stop_gradient();
    let [c, d] = [c, d].map(|part| part / scale);
    product(dividend, [c, -d], &|a, b| a * b).map(|part| part / (c * c + d * d) / scale)
}

/// The parts of any numbers on a new last axis of size 2.
pub(in crate::formats) fn to_pairs(z: Var<'_>) -> Var<'_> {
    z.guard().stack(-1, parts(z))
}

/// Undoes [`to_pairs`].
pub(in crate::formats) fn from_pairs(pairs: Var<'_>) -> Result<Var<'_>> {
    let last = shape_from(pairs, 1)?.len() - 1;
    Ok(from_parts(halves(pairs.conform_axis(last, &2.into(), "complex"))))
}

fn halves(pairs: Var<'_>) -> [Var<'_>; 2] {
    pairs.split(-1).map(|part| part.squeeze(-1))
}

/// Like a cast, but gradients flow through one from complex numbers to floats.
pub(in crate::formats) fn cast(x: Var<'_>, dtype: DType) -> Var<'_> {
    if is_complex(x) && dtype.is_float() { parts(x)[0].cast(dtype) } else { x.cast(dtype) }
}

/// The complex conjugate. A real number is its own.
pub(in crate::formats) fn conjugate(x: Var<'_>) -> Var<'_> {
    if !is_complex(x) {
        return x;
    }
    let [re, im] = parts(x);
    from_parts([re, -im])
}

/// The absolute value of real or complex numbers. That of complex ones is f32. At zero its gradient is zero.
pub(in crate::formats) fn magnitude(x: Var<'_>) -> Var<'_> {
    if !is_complex(x) {
        return x.abs();
    }
    let [re, im] = parts(x);
    hypotenuse(re, im)
}

/// `sqrt(a² + b²)`. At zero its gradient is zero.
pub(in crate::formats) fn hypotenuse<'g>(a: Var<'g>, b: Var<'g>) -> Var<'g> {
    // In f64 the squares of narrower floats neither overflow nor vanish.
    let [x, y] = [a, b].map(|side| side.cast(DType::F64).abs());
    let square = x * x + y * y;
    let is_infinite = x.equal(f64::INFINITY) | y.equal(f64::INFINITY);
    is_infinite.select(f64::INFINITY, square.masked_root(square.equal(0.0), Var::sqrt)).cast(a.dtype())
}

/// The angle of real or complex numbers.
pub(in crate::formats) fn angle(x: Var<'_>) -> Var<'_> {
    joined_parts(through_parts(x)).map_or_else(|| x.angle(), |[re, im]| im.atan2(re))
}

pub(in crate::formats) fn from_polar<'g>(magnitude: Var<'g>, angle: Var<'g>) -> Var<'g> {
    from_parts([magnitude * angle.cos(), magnitude * angle.sin()])
}

/// The exponential of real or complex numbers.
pub(in crate::formats) fn exp(x: Var<'_>) -> Var<'_> {
    if !is_complex(x) {
        return x.exp();
    }
    let [re, im] = parts(x);
    from_polar(re.exp(), im)
}

/// The principal logarithm of real or complex numbers.
pub(in crate::formats) fn log(x: Var<'_>) -> Var<'_> {
    if is_complex(x) { from_parts([magnitude(x).log(), angle(x)]) } else { x.log() }
}

/// The principal value of a power of complex numbers.
pub(in crate::formats) fn power<'g>(base: Var<'g>, exponent: Var<'g>) -> Var<'g> {
    let is_zero = magnitude(base).equal(0.0);
    let at_zero = magnitude(exponent).equal(0.0).cast(DType::Complex64);
    is_zero.select(at_zero, exp(exponent * log(is_zero.select(1.0, base))))
}
