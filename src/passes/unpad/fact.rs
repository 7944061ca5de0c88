//! What is known about one element of a value, and what elementwise ops make of that.

use super::index::Symbols;
use crate::ir::ops::{Binary, Cast, Compare, Unary};
use crate::ir::{Dim, Op};
use crate::tensor::{DType, Scalar};

/// Adding this or less to a score hides its key. Old models add -10000, which is -9984 in `bf16`.
const HIDING: f64 = -9000.0;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Fact {
    Number(Scalar),
    /// An integer that is this expression of indices and sizes.
    Index(Dim),
    /// An element of the mask at a real position.
    NonZero,
    /// An activation, weight or score. It is assumed to be finite, and small beside a term that hides a key.
    Ordinary,
    /// An ordinary number plus a term that is at most this, and that hides a key.
    Low(f64),
    Unknown,
}

impl Fact {
    /// The fact for an element that is computed in a way that is not followed.
    pub(super) fn opaque(dtype: DType) -> Self {
        if dtype.is_float() { Fact::Ordinary } else { Fact::Unknown }
    }

    fn truth(truth: bool) -> Self {
        Fact::Number(truth.into())
    }

    fn number(&self) -> Option<f64> {
        if let Fact::Number(number) = self { Some(number.real()) } else { None }
    }

    pub(super) fn is_zero(&self) -> bool {
        self.number() == Some(0.0)
    }

    fn low_bound(&self) -> Option<f64> {
        if let Fact::Low(bound) = *self { Some(bound) } else { self.number().filter(|&number| number <= HIDING) }
    }

    /// Whether a softmax gives it no weight beside an ordinary number.
    pub(super) fn is_low(&self) -> bool {
        self.low_bound().is_some()
    }

    pub(super) fn is_ordinary(&self) -> bool {
        matches!(self, Fact::Ordinary | Fact::Index(_) | Fact::NonZero)
            || self.number().is_some_and(|number| number.abs() < -HIDING)
    }

    /// The element as an expression, if it is a known integer of a size that an index can have.
    pub(super) fn index(&self) -> Option<Dim> {
        match self {
            Fact::Index(index) => Some(index.clone()),
            Fact::Number(Scalar::Int(number)) => i32::try_from(*number).ok().map(|number| Dim::integer(number.into())),
            _ => None,
        }
    }

    /// What holds for an element of which either fact may be true.
    pub(super) fn or(self, other: Fact, dtype: DType) -> Fact {
        match self.low_bound().zip(other.low_bound()) {
            _ if self == other => self,
            Some((a, b)) => Fact::Low(a.max(b)),
            None if self.is_ordinary() && other.is_ordinary() => Fact::opaque(dtype),
            None => Fact::Unknown,
        }
    }

    /// The result, of `dtype`, of an elementwise op whose first operand has the dtype `from`.
    pub(super) fn of(op: &Op, operands: &[Fact], [from, dtype]: [DType; 2], symbols: &Symbols) -> Fact {
        let exact = |number: Scalar| Fact::Number(number.to_dtype(dtype));
        match (op, operands) {
            (Op::Select(_), [Fact::Number(truth), yes, no]) => if truth.is_true() { yes } else { no }.clone(),
            (Op::Select(_), [_, yes, no]) => yes.clone().or(no.clone(), dtype),
            (Op::Cast(_), &[Fact::Number(x)]) => exact(x),
            (Op::Unary(unary), &[Fact::Number(x)]) => exact(unary.apply(x)),
            (Op::Binary(binary), &[Fact::Number(a), Fact::Number(b)]) => exact(binary.apply(a, b)),
            (Op::Compare(compare), &[Fact::Number(a), Fact::Number(b)]) => exact(compare.apply(a, b)),
            (Op::Cast(cast), [x]) => Self::cast(cast, x, from),
            (Op::Unary(Unary::Exp), [Fact::Low(_)]) => exact(Scalar::Real(0.0)),
            (Op::Unary(Unary::Neg), [Fact::Index(index)]) => Fact::Index(Dim::from(0) - index),
            (Op::Unary(_), [x]) if x.is_ordinary() => Fact::opaque(dtype),
            (Op::Binary(binary), [a, b]) => Self::binary(*binary, a, b, dtype),
            (Op::Compare(compare), [a, b]) => Self::compare(*compare, a, b, symbols).map_or(Fact::Unknown, Fact::truth),
            _ => Fact::Unknown,
        }
    }

    fn cast(&Cast(to): &Cast, x: &Fact, from: DType) -> Fact {
        match x {
            Fact::NonZero if to == DType::Bool => Fact::truth(true),
            Fact::NonZero if to == from || (from.is_integer() && (to.is_float() || to == DType::I64)) => Fact::NonZero,
            Fact::Index(_) if matches!(to, DType::I32 | DType::I64) => x.clone(),
            Fact::Low(_) if to.is_float() => x.clone(),
            _ if x.is_ordinary() || !from.is_float() => Fact::opaque(to),
            _ => Fact::Unknown,
        }
    }

    fn binary(op: Binary, a: &Fact, b: &Fact, dtype: DType) -> Fact {
        let zero = Fact::Number(Scalar::of(dtype, 0.0));
        let low = |bound: f64| if bound <= HIDING { Fact::Low(bound) } else { Fact::Unknown };
        // The rules in which the order of the operands does not matter.
        let either = |a: &Fact, b: &Fact| match op {
            Binary::Mul if a.is_zero() && !b.is_low() => Some(zero.clone()),
            Binary::Mul if a.number() == Some(1.0) => Some(b.clone()),
            Binary::Mul if [a, b] == [&Fact::NonZero; 2] => Some(Fact::NonZero),
            Binary::Mul => Some(low(a.low_bound()? * b.number().filter(|&factor| factor > 0.0)?)),
            Binary::And if a.is_zero() => Some(zero.clone()),
            Binary::Or if dtype == DType::Bool && a.number() == Some(1.0) => Some(Fact::truth(true)),
            Binary::Add | Binary::Min if b.is_ordinary() || b.is_low() => a.low_bound().map(Fact::Low),
            Binary::Max if b.is_ordinary() && a.is_low() => Some(Fact::opaque(dtype)),
            Binary::Max => Some(Fact::Low(a.low_bound()?.max(b.low_bound()?))),
            _ => None,
        };
        let index = match (op, a.index().zip(b.index())) {
            (Binary::Add, Some((a, b))) => Some(a + b),
            (Binary::Sub, Some((a, b))) => Some(a - b),
            (Binary::Mul, Some((a, b))) => Some(a * b),
            _ => None,
        };
        if let Some(index) = index.filter(|index| Dim::are_simple(std::slice::from_ref(index))) {
            return index.number().map_or(Fact::Index(index), |number| Fact::Number(Scalar::Int(number.into())));
        }
        if let Some(fact) = either(a, b).or_else(|| either(b, a)) {
            return fact;
        }
        match (op, a.low_bound(), b.number()) {
            (Binary::Div, ..) if a.is_zero() && b.is_ordinary() => zero,
            (Binary::Div, Some(bound), Some(divisor)) if divisor > 0.0 => low(bound / divisor),
            (Binary::Sub, Some(bound), _) if b.is_ordinary() => Fact::Low(bound),
            (Binary::Sub, _, Some(number)) if a.is_ordinary() && -number <= HIDING => Fact::Low(-number),
            _ if a.is_ordinary() && b.is_ordinary() => Fact::opaque(dtype),
            _ => Fact::Unknown,
        }
    }

    fn compare(op: Compare, a: &Fact, b: &Fact, symbols: &Symbols) -> Option<bool> {
        let is_less = |a: &Fact, b: &Fact| match a.index().zip(b.index()) {
            Some((a, b)) => symbols.is_less(&a, &b),
            None if *b == Fact::Ordinary && (a.is_low() || a.number() == Some(f64::NEG_INFINITY)) => Some(true),
            None if *a == Fact::Ordinary && b.number().is_some_and(f64::is_infinite) => Some(b.number() > Some(0.0)),
            None if *b == Fact::Ordinary && a.number() == Some(f64::INFINITY) => Some(false),
            None => None,
        };
        let differ = || match [is_less(a, b), is_less(b, a)] {
            _ if (*a == Fact::NonZero && b.is_zero()) || (*b == Fact::NonZero && a.is_zero()) => Some(true),
            [Some(true), _] | [_, Some(true)] => Some(true),
            [Some(false), Some(false)] => Some(false),
            _ => None,
        };
        match op {
            Compare::Less => is_less(a, b),
            Compare::LessEqual => is_less(b, a).map(|is_greater| !is_greater),
            Compare::NotEqual => differ(),
            Compare::Equal => differ().map(|differs| !differs),
        }
    }
}
