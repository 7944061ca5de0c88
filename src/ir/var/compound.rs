//! PyTorch's compound ops, with its meanings.

use super::Var;
use crate::error::{Result, ensure};
use crate::ir::ops::Distribution;
use crate::ir::{Dim, Type};
use crate::tensor::DType;

impl Var<'_> {
    /// A value of this dtype and another shape, with `value` everywhere.
    #[track_caller]
    pub fn new_full(self, shape: impl IntoIterator<Item = impl Into<Dim>>, value: f64) -> Self {
        self.guard.fill(Type::new(self.dtype(), shape), value)
    }

    /// [`new_full`](Self::new_full) with zeros.
    #[track_caller]
    pub fn new_zeros(self, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        self.new_full(shape, 0.0)
    }

    /// Like [`new_zeros`](Self::new_zeros), with elements that nothing should rely on.
    #[track_caller]
    pub fn new_empty(self, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        self.new_zeros(shape)
    }

    /// `self + alpha * other`.
    #[doc(alias = "add")]
    #[track_caller]
    pub fn add_scaled(self, other: Self, alpha: f64) -> Self {
        self.compose("add", &[other], |_| Ok(self + other.scaled(alpha)))
    }

    /// `self + value * a * b`.
    #[track_caller]
    pub fn addcmul(self, a: Self, b: Self, value: f64) -> Self {
        self.compose("addcmul", &[a, b], |_| Ok(self + a.scaled(value) * b))
    }

    /// `self + value * a / b`, for floats.
    #[track_caller]
    pub fn addcdiv(self, a: Self, b: Self, value: f64) -> Self {
        self.compose("addcdiv", &[a, b], |ty| ty.require_float().map(|_| self + a.scaled(value) / b))
    }

    /// The products of two equal stacks of matrices: `[n, a, b]` and `[n, b, c]` give `[n, a, c]`.
    #[track_caller]
    pub fn bmm(self, other: Self) -> Self {
        self.compose("bmm", &[other], |_| {
            require_ranks([self, other], [3, 3])?;
            Ok(self.matmul(other.conform_axis(0, &self.dim(0), "bmm")))
        })
    }

    /// `beta * self + alpha * a·b` for matrices `a` and `b`.
    ///
    /// `self` is broadcast to the product's shape. If `beta` is zero, it is not read, even if it is NaN.
    #[track_caller]
    pub fn addmm(self, a: Self, b: Self, beta: f64, alpha: f64) -> Self {
        self.compose("addmm", &[a, b], |_| require_ranks([a, b], [2, 2]).map(|()| self.plus(a.matmul(b), beta, alpha)))
    }

    /// Like [`addmm`](Self::addmm), for a matrix and a vector.
    #[track_caller]
    pub fn addmv(self, a: Self, b: Self, beta: f64, alpha: f64) -> Self {
        self.compose("addmv", &[a, b], |_| require_ranks([a, b], [2, 1]).map(|()| self.plus(a.matmul(b), beta, alpha)))
    }

    /// Like [`addmm`](Self::addmm), for the outer product of two vectors.
    #[track_caller]
    pub fn addr(self, a: Self, b: Self, beta: f64, alpha: f64) -> Self {
        self.compose("addr", &[a, b], |_| {
            require_ranks([a, b], [1, 1]).map(|()| self.plus(a.unsqueeze(1) * b, beta, alpha))
        })
    }

    /// Like [`addmm`](Self::addmm), for the [`bmm`](Self::bmm) of two stacks.
    #[track_caller]
    pub fn baddbmm(self, a: Self, b: Self, beta: f64, alpha: f64) -> Self {
        self.compose("baddbmm", &[a, b], |_| Ok(self.plus(a.bmm(b), beta, alpha)))
    }

    /// Like [`baddbmm`](Self::baddbmm), for the sum of the products.
    #[track_caller]
    pub fn addbmm(self, a: Self, b: Self, beta: f64, alpha: f64) -> Self {
        self.compose("addbmm", &[a, b], |_| Ok(self.plus(a.bmm(b).sum_axis(0), beta, alpha)))
    }

    fn scaled(self, factor: f64) -> Self {
        if factor == 1.0 { self } else { self * factor }
    }

    fn plus(self, product: Self, beta: f64, alpha: f64) -> Self {
        let own = self.scaled(beta).broadcast_like(product);
        let product = product.scaled(alpha);
        if beta == 0.0 { product } else { product + own }
    }

    /// Whether each element equals that of `other`, or both are finite and within
    /// `absolute + relative * |other|`, as a `bool` scalar. PyTorch's defaults are 1e-5, 1e-8 and false.
    #[track_caller]
    pub fn allclose(self, other: Self, relative: f64, absolute: f64, nans_are_equal: bool) -> Self {
        self.compose("allclose", &[other], |ty| {
            ensure!(relative >= 0.0 && absolute >= 0.0, Type, "the tolerances must be at least 0");
            ensure!(ty.dtype() != DType::Complex64, Type, "is not defined for complex64");
            let dtype = if ty.dtype().is_float() { ty.dtype().widened() } else { DType::F64 };
            let gap = (self.cast(dtype) - other.cast(dtype)).abs();
            let limit = other.cast(dtype).abs() * relative + absolute;
            let is_close = self.equal(other) | (gap.less_equal(limit) & gap.less(f64::INFINITY));
            Ok(if nans_are_equal { is_close | (self.not_equal(self) & other.not_equal(other)) } else { is_close }.all())
        })
    }

    /// Draws 1 with each element as its probability, and else 0, afresh in each run. The gradient is zero.
    #[track_caller]
    pub fn bernoulli(self) -> Self {
        self.compose("bernoulli", &[], |ty| {
            let wide = ty.require_float()?.with_dtype(ty.dtype().widened());
            let draws = self.guard.draw(Distribution::Uniform, &wide, self.guard.frame_of(self))?;
            Ok(draws.less(self.cast(wide.dtype())).cast(ty.dtype()))
        })
    }
}

fn require_ranks(factors: [Var<'_>; 2], ranks @ [a, b]: [usize; 2]) -> Result<()> {
    ensure!(factors.map(|factor| factor.ty().rank()) == ranks, Type, "the factors must have {a} and {b} axes");
    Ok(())
}
