//! Elementwise ops, with broadcasting as in NumPy and no implicit conversion of dtypes.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Rem, Sub};

use super::Var;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::ops::{Binary, BitCast, Cast, Compare, Fill, Select, Unary};
use crate::ir::{Dim, Op, Type, sample_values};
use crate::tensor::{DType, Scalar};

/// A [`Var`] or an `f64`, which takes the dtype of the value that it is combined with.
pub trait Operand<'g>: sealed::Sealed<'g> {}

impl<'g> Operand<'g> for Var<'g> {}
impl Operand<'_> for f64 {}

mod sealed {
    use super::Var;

    #[derive(Clone, Copy, Debug)]
    pub enum Term<'g> {
        Var(Var<'g>),
        Number(f64),
    }

    /// It has no bound such as `Copy`, which would keep users from naming `dyn Operand`.
    pub trait Sealed<'g> {
        fn term(&self) -> Term<'g>;

        /// The number, unless this is a value of the program.
        fn as_number(&self) -> Option<f64> {
            if let Term::Number(number) = self.term() { Some(number) } else { None }
        }
    }

    impl<'g> Sealed<'g> for Var<'g> {
        fn term(&self) -> Term<'g> {
            Term::Var(*self)
        }
    }

    impl<'g> Sealed<'g> for f64 {
        fn term(&self) -> Term<'g> {
            Term::Number(*self)
        }
    }
}

use sealed::{Sealed, Term};

/// The size that two aligned sizes broadcast to.
fn unify(a: &Dim, b: &Dim) -> Result<Dim> {
    if a == b || b.is_one() {
        return Ok(a.clone());
    }
    if a.is_one() {
        return Ok(b.clone());
    }
    let mismatch = || error!(Type, "cannot broadcast sizes {a} and {b}");
    if a.mentions_active() != b.mentions_active() {
        let hint = "a loop takes one row per sequence with `rnn.static_input`";
        return Err(mismatch().hint(hint));
    }
    if a.is_nested_with(b) {
        return Err(mismatch().hint("repeat each sequence's row with `sequence_expand_as`"));
    }
    Ok(match (a.fixed(), b.fixed()) {
        (Some(_), Some(_)) => return Err(mismatch()),
        _ if a.is_ragged() => a.clone(),
        _ if b.is_ragged() => b.clone(),
        (Some(_), None) => a.clone(),
        (None, Some(_)) => b.clone(),
        (None, None) => decisive_size(a, b).unwrap_or_else(|| Dim::broadcast([a.clone(), b.clone()])),
    })
}

/// The one of two sizes that broadcasting them seems always to give, if a slice has clamped either.
///
/// A table of positions that is cut to `min(n, 512)` rows and added to `n` rows thus gives `n`, and not a new size
/// that every later op would have to broadcast again. A run checks the guess.
fn decisive_size(a: &Dim, b: &Dim) -> Option<Dim> {
    if !a.is_clamped() && !b.is_clamped() {
        return None;
    }
    // A slice that is empty because it starts beyond a large table is a mistake, which may as well be refused.
    let decides = |own: &Dim, other: &Dim| {
        !sample_values([own, other]).any(|run| match run.values {
            [1, 0] => run.is_small,
            [own, other] => own == 1 && other > 1,
        })
    };
    let candidates = if a.is_clamped() && !b.is_clamped() { [(b, a), (a, b)] } else { [(a, b), (b, a)] };
    candidates.into_iter().find(|(own, other)| decides(own, other)).map(|(own, _)| own.clone())
}

/// The shape that two shapes broadcast to.
pub(crate) fn unify_shapes(a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
    let rank = a.len().max(b.len());
    let size = |shape: &[Dim], axis: usize| {
        (axis + shape.len()).checked_sub(rank).map_or(Dim::ONE, |axis| shape[axis].clone())
    };
    (0..rank).map(|axis| unify(&size(a, axis), &size(b, axis))).collect_dyn()
}

/// Applies `op` to terms broadcast to one shape. Those from `first_value` on share a dtype.
#[track_caller]
fn elementwise<'g>(this: Var<'g>, op: Op, terms: &[Term<'g>], first_value: usize) -> Var<'g> {
    let vars_of = |terms: &[Term<'g>]| -> Vec<Var<'g>> {
        terms.iter().filter_map(|term| if let Term::Var(var) = term { Some(*var) } else { None }).collect_dyn()
    };
    let g = this.guard();
    let vars = vars_of(terms);
    let name = op.name();
    let build = || {
        let shape = vars.iter().try_fold(Vec::new(), |shape, var| unify_shapes(&shape, var.ty().shape()))?;
        let dtype = vars_of(&terms[first_value..]).first().map_or(DType::F32, |var| var.dtype());
        // The op's own rule comes first, so that its error shows the operands as the user wrote them.
        let type_of = |term: &Term<'g>| match term {
            Term::Var(var) => var.ty().with_shape(&shape),
            Term::Number(_) => Type::new(dtype, &shape),
        };
        let types: Vec<Type> = terms.iter().map(type_of).collect_dyn();
        op.def().infer(&types.iter().collect_dyn::<Vec<_>>())?;

        let anchor = vars.iter().copied().max_by_key(|&var| g.frame_of(var)).unwrap_or(this);
        let operand = |(term, ty): (&Term<'g>, Type)| match *term {
            Term::Var(var) => Ok(var.stretch(&shape, anchor, name)),
            Term::Number(number) => Ok(anchor.beside(Fill::exactly(ty, number)?, &[])),
        };
        let operands = terms.iter().zip(types).map(operand).collect_dyn::<Result<Vec<_>>>()?;
        Ok(g.emit(op, &operands)[0])
    };
    g.here(|| build().unwrap_or_else(|error| g.reject(name, error, &vars)))
}

macro_rules! unary {
    ($($(#[$doc:meta])+ $method:ident $op:ident;)+) => {$(
        $(#[$doc])+
        #[track_caller]
        pub fn $method(self) -> Self {
            self.apply(Unary::$op)
        }
    )+};
}

macro_rules! binary {
    ($($(#[$doc:meta])+ $method:ident $op:expr, [$left:literal, $right:literal];)+) => {$(
        $(#[$doc])+
        #[track_caller]
        pub fn $method(self, other: impl Operand<'g>) -> Self {
            let terms = [self.term(), other.term()];
            elementwise(self, $op.into(), &[terms[$left], terms[$right]], 0)
        }
    )+};
}

impl<'g> Var<'g> {
    unary! {
        /// The absolute value.
        abs Abs;
        /// Negative elements become zero. NaN stays NaN.
        relu Relu;
        /// The exponential.
        exp Exp;
        /// `exp(x) - 1`, accurate near zero.
        expm1 ExpM1;
        /// The natural logarithm.
        log Log;
        /// `log(1 + x)`, accurate near zero.
        log1p Ln1p;
        /// The square root.
        sqrt Sqrt;
        /// The hyperbolic tangent.
        tanh Tanh;
        /// The logistic function, `1 / (1 + exp(-x))`.
        sigmoid Sigmoid;
        /// The error function.
        erf Erf;
        /// The sine, of radians.
        sin Sin;
        /// The cosine, of radians.
        cos Cos;
        /// The tangent, of radians.
        tan Tan;
        /// The inverse sine.
        asin Asin;
        /// The inverse cosine.
        acos Acos;
        /// The inverse tangent.
        atan Atan;
        /// The hyperbolic sine.
        sinh Sinh;
        /// The hyperbolic cosine.
        cosh Cosh;
        /// The inverse hyperbolic sine.
        asinh Asinh;
        /// The inverse hyperbolic cosine.
        acosh Acosh;
        /// The inverse hyperbolic tangent.
        atanh Atanh;
        /// Rounds down. The gradient is zero.
        floor Floor;
        /// Rounds up. The gradient is zero.
        ceil Ceil;
        /// Rounds to the nearest integer, and a half to the even one. The gradient is zero.
        round Round;
    }

    binary! {
        /// The larger of each pair, or NaN if either is. Equal elements share the gradient.
        maximum Binary::Max, [0, 1];
        /// The smaller of each pair, or NaN if either is. Equal elements share the gradient.
        minimum Binary::Min, [0, 1];
        /// Raises to a power.
        pow Binary::Pow, [0, 1];
        /// The angle of the point `(other, self)`, in `-π..=π`. At the origin the gradient is zero.
        atan2 Binary::Atan2, [0, 1];
        /// Where the two are equal, as `bool`.
        equal Compare::Equal, [0, 1];
        /// Where the two differ or either is NaN, as `bool`.
        not_equal Compare::NotEqual, [0, 1];
        /// Where this is less than `other`, as `bool`.
        less Compare::Less, [0, 1];
        /// Where this is at most `other`, as `bool`.
        less_equal Compare::LessEqual, [0, 1];
        /// Where this is greater than `other`, as `bool`.
        greater Compare::Less, [1, 0];
        /// Where this is at least `other`, as `bool`.
        greater_equal Compare::LessEqual, [1, 0];
    }

    /// The remainder with the sign of the divisor, as Python's. That of `%` has the dividend's.
    #[track_caller]
    pub fn modulo(self, divisor: impl Operand<'g>) -> Self {
        self.compose("modulo", &[], |_| {
            let divisor = self.operand(divisor);
            let rest = self % divisor;
            Ok((rest.not_equal(0.0) & (rest.less(0.0) ^ divisor.less(0.0))).select(rest + divisor, rest))
        })
    }

    /// The angle of each complex number, as f32. That of a real one is π if it is negative, and else 0.
    #[track_caller]
    pub fn angle(self) -> Self {
        self.compose("angle", &[], |ty| {
            if ty.dtype() == DType::Complex64 {
                return Ok(self.apply(Unary::Angle).cast(DType::F32));
            }
            let x = if ty.dtype().is_float() { self.stop_gradient() } else { self.cast(DType::F32) };
            Ok(x.less(0.0).select(std::f64::consts::PI, x.equal(x).select(0.0, x)))
        })
    }

    /// `other` as a value. A number becomes a scalar of this dtype.
    #[track_caller]
    pub(crate) fn operand(self, other: impl Operand<'g>) -> Self {
        match other.term() {
            Term::Var(var) => var,
            Term::Number(number) => self.guard.fill(Type::scalar(self.dtype()), number),
        }
    }

    /// Limits each element to `low..=high`. NaN stays NaN, and the bounds pass the whole gradient.
    #[track_caller]
    pub fn clamp(self, low: f64, high: f64) -> Self {
        self.compose("clamp", &[], |_| {
            ensure!(low <= high, Type, "{low}..={high} is empty");
            let raised = self.less(low).select(low, self);
            Ok(raised.greater(high).select(high, raised))
        })
    }

    /// `yes` where this `bool` value is true, and `no` elsewhere. Two numbers give f32.
    #[track_caller]
    pub fn select(self, yes: impl Operand<'g>, no: impl Operand<'g>) -> Self {
        elementwise(self, Select.into(), &[self.term(), yes.term(), no.term()], 1)
    }

    /// Converts to another dtype, as [`Tensor::cast`](crate::Tensor::cast) does.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        if self.dtype() == dtype { self } else { self.apply(Cast(dtype)) }
    }

    /// Reads the bits of each element as another dtype of the same size, which cannot be `bool`. No gradient passes.
    #[track_caller]
    pub fn bitcast(self, dtype: DType) -> Self {
        if self.dtype() == dtype { self.stop_gradient() } else { self.apply(BitCast(dtype)) }
    }

    /// A value of this type with `value` everywhere.
    #[track_caller]
    pub fn fill_like(self, value: f64) -> Self {
        self.compose("fill_like", &[], |ty| Ok(self.beside(Fill::exactly(ty.clone(), value)?, &[])))
    }
}

// Numbers are `f64` alone: with `f32` too, `(2.0 * y).tanh()` would not infer.
macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),+) => {$(
        impl<'g, T: Operand<'g>> $trait<T> for Var<'g> {
            type Output = Var<'g>;

            #[track_caller]
            fn $method(self, other: T) -> Var<'g> {
                elementwise(self, Binary::$op.into(), &[self.term(), other.term()], 0)
            }
        }

        impl<'g> $trait<Var<'g>> for f64 {
            type Output = Var<'g>;

            #[track_caller]
            fn $method(self, other: Var<'g>) -> Var<'g> {
                elementwise(other, Binary::$op.into(), &[self.term(), other.term()], 0)
            }
        }
    )+};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);

/// Negates truth values, and flips the bits of integers.
impl Not for Var<'_> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        self.compose("not", &[], |ty| {
            Ok(self ^ self.beside(Fill { ty: ty.clone(), value: Scalar::Int(-1).to_dtype(ty.dtype()) }, &[]))
        })
    }
}

impl Neg for Var<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.apply(Unary::Neg)
    }
}
