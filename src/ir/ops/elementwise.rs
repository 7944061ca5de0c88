//! Ops on corresponding elements of operands of one shape, with their meaning on scalars.

use super::description::{AxisFlow, Description, Failure, Halves, Splitting};
use super::{Grad, Op, OpDef, Types, Vjp, exactly, require_same_dtype, require_same_shape};
use crate::error::{Result, ensure};
use crate::ir::Type;
use crate::tensor::{DType, Scalar};

/// The dtypes that an op takes.
#[derive(Clone, Copy)]
enum Domain {
    Any,
    /// All but complex numbers.
    Ordered,
    /// All but truth values.
    Numbers,
    /// Integers and floats.
    Reals,
    Floats,
    Complex,
    /// Integers and truth values.
    Bits,
}

impl Domain {
    fn require(self, ty: &Type) -> Result<()> {
        let dtype = ty.dtype();
        let holds = match self {
            Domain::Any => true,
            Domain::Ordered => dtype != DType::Complex64,
            Domain::Numbers => dtype != DType::Bool,
            Domain::Reals => dtype.is_float() || dtype.is_integer(),
            Domain::Floats => dtype.is_float(),
            Domain::Complex => dtype == DType::Complex64,
            Domain::Bits => dtype.is_integer() || dtype == DType::Bool,
        };
        ensure!(holds, Type, "is not defined for {dtype}");
        Ok(())
    }

    /// The common type of two operands.
    fn require_pair<'a>(self, operands: &[&'a Type]) -> Result<&'a Type> {
        let [a, b] = exactly(operands)?;
        require_same_dtype(a, b)?;
        require_same_shape(a, b)?;
        self.require(a).map(|()| a)
    }
}

macro_rules! table {
    ($(#[$doc:meta])* $table:ident { $($op:ident $name:literal $domain:ident,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum $table {
            $($op,)+
        }

        impl $table {
            const ALL: &[Self] = &[$($table::$op),+];

            fn row(self) -> (&'static str, Domain) {
                match self { $($table::$op => ($name, Domain::$domain),)+ }
            }
        }
    };
}

table! {
    /// A function of one element.
    Unary {
        Neg "neg" Numbers,
        Abs "abs" Reals,
        Relu "relu" Reals,
        Exp "exp" Floats,
        ExpM1 "expm1" Floats,
        Log "log" Floats,
        Ln1p "log1p" Floats,
        Sqrt "sqrt" Floats,
        Tanh "tanh" Floats,
        Sigmoid "sigmoid" Floats,
        Erf "erf" Floats,
        Sin "sin" Floats,
        Cos "cos" Floats,
        Tan "tan" Floats,
        Asin "asin" Floats,
        Acos "acos" Floats,
        Atan "atan" Floats,
        Sinh "sinh" Floats,
        Cosh "cosh" Floats,
        Asinh "asinh" Floats,
        Acosh "acosh" Floats,
        Atanh "atanh" Floats,
        Floor "floor" Floats,
        Ceil "ceil" Floats,
        Round "round" Floats,
        Angle "angle" Complex,
    }
}

impl Unary {
    /// The exact result, before it is rounded or wrapped to the dtype.
    #[inline(always)]
    pub(crate) fn apply(self, x: Scalar) -> Scalar {
        match (self, x) {
            (Unary::Neg, Scalar::Int(x)) => Scalar::Int(-x),
            (Unary::Neg, Scalar::Complex(z)) => Scalar::Complex(-z),
            (Unary::Angle, _) => Scalar::Real(x.complex().arg()),
            (Unary::Abs, Scalar::Int(x)) => Scalar::Int(x.abs()),
            (Unary::Relu, Scalar::Int(x)) => Scalar::Int(x.max(0)),
            _ => Scalar::Real(self.apply_real(x.real())),
        }
    }

    #[inline(always)]
    fn apply_real(self, x: f64) -> f64 {
        match self {
            Unary::Neg => -x,
            Unary::Abs => x.abs(),
            Unary::Relu if x < 0.0 => 0.0,
            Unary::Relu => x,
            Unary::Exp => x.exp(),
            Unary::ExpM1 => x.exp_m1(),
            Unary::Log => x.ln(),
            Unary::Ln1p => x.ln_1p(),
            Unary::Sqrt => x.sqrt(),
            Unary::Tanh => x.tanh(),
            Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Unary::Erf => libm::erf(x),
            Unary::Sin => x.sin(),
            Unary::Cos => x.cos(),
            Unary::Tan => x.tan(),
            Unary::Asin => x.asin(),
            Unary::Acos => x.acos(),
            Unary::Atan => x.atan(),
            Unary::Sinh => x.sinh(),
            Unary::Cosh => x.cosh(),
            Unary::Asinh => libm::asinh(x),
            // `libm` gives numbers for some large negative arguments.
            Unary::Acosh if x < 1.0 => f64::NAN,
            Unary::Acosh => libm::acosh(x),
            Unary::Atanh => libm::atanh(x),
            Unary::Floor => x.floor(),
            Unary::Ceil => x.ceil(),
            Unary::Round => x.round_ties_even(),
            Unary::Angle => f64::NAN,
        }
    }
}

impl OpDef for Unary {
    fn name(&self) -> &'static str {
        self.row().0
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        self.row().1.require(x)?;
        Ok([x.clone()].into())
    }

    // Where it can, a rule reads the result and not the operand, which can then be freed early.
    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        let (x, y, dy) = cx.parts();
        Grad::Whole(match self {
            Unary::Neg => -dy,
            Unary::Abs => x.equal(0.0).select(0.0, x.less(0.0).select(-dy, dy)),
            Unary::Relu => y.less_equal(0.0).select(0.0, dy),
            Unary::Exp => dy * y,
            Unary::ExpM1 => dy * x.exp(),
            Unary::Log => dy / x,
            Unary::Ln1p => dy / (x + 1.0),
            Unary::Sqrt => dy / (y + y),
            Unary::Tanh => dy * (1.0 - y * y),
            Unary::Sigmoid => dy * ((1.0 - y) * y),
            Unary::Erf => dy * ((-x * x).exp() * std::f64::consts::FRAC_2_SQRT_PI),
            Unary::Sin => dy * x.cos(),
            Unary::Cos => -dy * x.sin(),
            Unary::Tan => dy * (1.0 + y * y),
            Unary::Asin => dy / ((1.0 - x) * (1.0 + x)).sqrt(),
            Unary::Acos => -dy / ((1.0 - x) * (1.0 + x)).sqrt(),
            Unary::Atan => dy / (1.0 + x * x),
            Unary::Sinh => dy * x.cosh(),
            Unary::Cosh => dy * x.sinh(),
            Unary::Asinh => dy / (x * x + 1.0).sqrt(),
            Unary::Acosh => dy / ((x - 1.0) * (x + 1.0)).sqrt(),
            Unary::Atanh => dy / ((1.0 - x) * (1.0 + x)),
            Unary::Floor | Unary::Ceil | Unary::Round => return Grad::Zero,
            Unary::Angle => return Grad::NoRule,
        })
    }
}

table! {
    /// A function of two elements of one dtype. `Max` and `Min` give NaN if either is. Integer
    /// division rounds toward zero, and a remainder has the dividend's sign. For integers, both are
    /// zero if the divisor is.
    Binary {
        Add "add" Numbers,
        Sub "sub" Numbers,
        Mul "mul" Numbers,
        Div "div" Numbers,
        Rem "rem" Reals,
        Max "maximum" Ordered,
        Min "minimum" Ordered,
        Pow "pow" Floats,
        Atan2 "atan2" Floats,
        And "and" Bits,
        Or "or" Bits,
        Xor "xor" Bits,
    }
}

impl Binary {
    /// The exact result, before it is rounded or wrapped to the dtype.
    #[inline(always)]
    pub(crate) fn apply(self, a: Scalar, b: Scalar) -> Scalar {
        use Scalar::{Complex, Int};
        match (self, a, b) {
            (Binary::Add, Int(a), Int(b)) => Int(a.wrapping_add(b)),
            (Binary::Sub, Int(a), Int(b)) => Int(a.wrapping_sub(b)),
            (Binary::Mul, Int(a), Int(b)) => Int(a.wrapping_mul(b)),
            (Binary::Div, Int(a), Int(b)) => Int(a.checked_div(b).unwrap_or(0)),
            (Binary::Rem, Int(a), Int(b)) => Int(a.checked_rem(b).unwrap_or(0)),
            (Binary::And, Int(a), Int(b)) => Int(a & b),
            (Binary::Or, Int(a), Int(b)) => Int(a | b),
            (Binary::Xor, Int(a), Int(b)) => Int(a ^ b),
            (Binary::Max, Int(a), Int(b)) => Int(a.max(b)),
            (Binary::Min, Int(a), Int(b)) => Int(a.min(b)),
            (Binary::Add, Complex(a), Complex(b)) => Complex(a + b),
            (Binary::Sub, Complex(a), Complex(b)) => Complex(a - b),
            (Binary::Mul, Complex(a), Complex(b)) => Complex(a * b),
            (Binary::Div, Complex(a), Complex(b)) => Complex(a / b),
            _ => Scalar::Real(self.apply_real(a.real(), b.real())),
        }
    }

    #[inline(always)]
    fn apply_real(self, a: f64, b: f64) -> f64 {
        match self {
            Binary::Add => a + b,
            Binary::Sub => a - b,
            Binary::Mul => a * b,
            Binary::Div => a / b,
            Binary::Rem => a % b,
            Binary::Max if a > b || a.is_nan() => a,
            Binary::Min if a < b || a.is_nan() => a,
            Binary::Max | Binary::Min => b,
            Binary::Pow => a.powf(b),
            Binary::Atan2 => a.atan2(b),
            Binary::And | Binary::Or | Binary::Xor => f64::NAN,
        }
    }
}

impl OpDef for Binary {
    fn name(&self) -> &'static str {
        self.row().0
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        Ok([self.row().1.require_pair(operands)?.clone()].into())
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, operand: usize) -> Grad<'g> {
        let (a, y, dy) = cx.parts();
        let b = cx.operands[1];
        let this = cx.operands[operand];
        let other = cx.operands[1 - operand];
        let share_ties = || a.equal(b).select(dy * 0.5, dy);
        Grad::Whole(match (self, operand) {
            (Binary::Add, _) | (Binary::Sub | Binary::Rem, 0) => dy,
            (Binary::Sub, _) => -dy,
            (Binary::Mul, _) => dy * other,
            (Binary::Div, 0) => dy / b,
            (Binary::Div, _) => -(dy / b * y),
            (Binary::Rem, _) => dy * ((y - a) / b + 0.5).floor(),
            (Binary::And | Binary::Or | Binary::Xor, _) => return Grad::Zero,
            (Binary::Max, _) => this.less(other).select(0.0, share_ties()),
            (Binary::Min, _) => other.less(this).select(0.0, share_ties()),
            (Binary::Atan2, _) => {
                let square = a * a + b * b;
                dy * if operand == 0 { b } else { -a } / square.equal(0.0).select(1.0, square)
            }
            // The limits at zero, where the formulas would give 0 · ∞.
            (Binary::Pow, 0) => b.equal(0.0).select(0.0, dy * b * a.pow(b - 1.0)),
            (Binary::Pow, _) => dy * y * a.equal(0.0).select(1.0, a).log(),
        })
    }
}

table! {
    /// A comparison. Only `NotEqual` holds for NaN.
    Compare {
        Equal "equal" Any,
        NotEqual "not_equal" Any,
        Less "less" Ordered,
        LessEqual "less_equal" Ordered,
    }
}

impl Compare {
    #[inline(always)]
    pub(crate) fn apply(self, a: Scalar, b: Scalar) -> Scalar {
        use std::cmp::Ordering::{Equal, Less};
        let order = match (a, b) {
            (Scalar::Int(a), Scalar::Int(b)) => Some(a.cmp(&b)),
            (Scalar::Complex(a), Scalar::Complex(b)) => (a == b).then_some(Equal),
            _ => a.real().partial_cmp(&b.real()),
        };
        Scalar::from(match self {
            Compare::Equal => order == Some(Equal),
            Compare::NotEqual => order != Some(Equal),
            Compare::Less => order == Some(Less),
            Compare::LessEqual => matches!(order, Some(Less | Equal)),
        })
    }
}

impl OpDef for Compare {
    fn name(&self) -> &'static str {
        self.row().0
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        Ok([self.row().1.require_pair(operands)?.with_dtype(DType::Bool)].into())
    }
}

impl Op {
    /// Whether each element of its result comes from the corresponding elements of its operands.
    pub(crate) fn is_elementwise(&self) -> bool {
        matches!(self, Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select(_) | Op::Cast(_))
    }

    /// The op of the three tables above that has this name.
    pub(crate) fn elementwise(name: &str) -> Option<Op> {
        let unary = Unary::ALL.iter().map(|&op| Op::from(op));
        let binary = Binary::ALL.iter().map(|&op| op.into());
        let comparisons = Compare::ALL.iter().map(|&op| op.into());
        unary.chain(binary).chain(comparisons).find(|op| op.name() == name)
    }
}

/// The second operand where the first is true, and the third elsewhere.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Select;

impl OpDef for Select {
    fn name(&self) -> &'static str {
        "select"
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [condition, a, _] = exactly(operands)?;
        let dtype = condition.dtype();
        ensure!(dtype == DType::Bool, Type, "the condition must be bool, not {dtype}");
        require_same_shape(condition, a)?;
        Ok([Domain::Any.require_pair(&operands[1..])?.clone()].into())
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, operand: usize) -> Grad<'g> {
        let (condition, _, dy) = cx.parts();
        if operand == 1 { condition.select(dy, 0.0) } else { condition.select(0.0, dy) }.into()
    }
}

/// Converts to a dtype, as [`Tensor::cast`](crate::Tensor::cast) does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cast(pub(crate) DType);

impl OpDef for Cast {
    fn name(&self) -> &'static str {
        "cast"
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        Ok([x.with_dtype(self.0)].into())
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        let (x, _, dy) = cx.parts();
        dy.cast(x.dtype()).into()
    }
}

/// The identity, through which no gradient flows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StopGradient;

impl OpDef for StopGradient {
    fn name(&self) -> &'static str {
        "stop_gradient"
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        Ok([x.clone()].into())
    }

    fn vjp<'g>(&self, _: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        Grad::Zero
    }
}
