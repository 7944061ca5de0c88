//! Arithmetic on a small array of SIMD vectors.
//!
//! Each operation is issued for all the vectors before the next operation starts. A long dependency
//! chain, such as a polynomial, then always has independent instructions to hide its latency.

use std::ops::{Add, Div, Mul, Neg, Sub};

use pulp::Simd;

use crate::simd::{SimdExt, unroll};

/// `N` vectors of floats, where `N` is at most 4.
#[derive(Clone, Copy)]
pub(crate) struct Vectors<S: Simd, const N: usize> {
    pub(crate) s: S,
    pub(crate) vectors: [S::f32s; N],
}

/// Applies an expression to each vector. A closure would lose the target features.
macro_rules! each {
    ($first:ident $(, $other:ident)* => |$s:ident| $result:expr) => {{
        let mut out = $first;
        let $s = $first.s;
        unroll!(I < N <= 4, {
            let $first = $first.vectors[I];
            $(let $other = $other.vectors[I];)*
            out.vectors[I] = $result;
        });
        out
    }};
}

/// Defines methods that compare `self` with `other`, and give `yes` in the lanes where the
/// comparison holds and `no` elsewhere.
macro_rules! comparisons {
    ($($method:ident $compare:ident),+) => {$(
        #[inline(always)]
        pub(crate) fn $method(self, other: Self, yes: Self, no: Self) -> Self {
            let a = self;
            each!(a, other, yes, no => |s| s.select_f32s(s.$compare(a, other), yes, no))
        }
    )+};
}

/// Defines methods that apply an integer operation to the bits of each element and a constant.
macro_rules! bitwise {
    ($($method:ident $op:ident),+) => {$(
        #[inline(always)]
        pub(crate) fn $method(self, bits: u32) -> Self {
            let x = self;
            each!(x => |s| s.transmute_f32s_u32s(s.$op(s.transmute_u32s_f32s(x), s.splat_u32s(bits))))
        }
    )+};
}

impl<S: Simd, const N: usize> Vectors<S, N> {
    #[inline(always)]
    pub(crate) fn splat(s: S, value: f32) -> Self {
        let vector = s.splat_f32s(value);
        Self { s, vectors: [vector; N] }
    }

    /// Vectors of the same type as `self`, with `value` in every lane.
    #[inline(always)]
    pub(crate) fn constant(self, value: f32) -> Self {
        Self::splat(self.s, value)
    }

    /// # Safety
    /// `N` vectors must be readable at `from`.
    #[inline(always)]
    pub(crate) unsafe fn load(s: S, from: *const f32) -> Self {
        let mut out = Self::splat(s, 0.0);
        // SAFETY: the caller guarantees the memory.
        unsafe {
            unroll!(I < N <= 4, { out.vectors[I] = s.load(from.add(I * S::F32_LANES)) });
        }
        out
    }

    /// # Safety
    /// `N` vectors must be writable at `to`.
    #[inline(always)]
    pub(crate) unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller guarantees the memory.
        unsafe {
            unroll!(I < N <= 4, { self.s.store(to.add(I * S::F32_LANES), self.vectors[I]) });
        }
    }

    /// Loads `N` vectors from a slice. If `N` is 1, the slice may be shorter than a vector, and the
    /// remaining lanes are zero.
    #[inline(always)]
    pub(crate) fn load_slice(s: S, from: &[f32]) -> Self {
        if const { N == 1 } && from.len() < S::F32_LANES {
            // SAFETY: the mask covers only the slice.
            let vector = unsafe { s.load_masked(s.prefix_mask(from.len()), from.as_ptr()) };
            return Self { s, vectors: [vector; N] };
        }
        // SAFETY: the slice is checked to hold `N` vectors.
        unsafe { Self::load(s, from[..N * S::F32_LANES].as_ptr()) }
    }

    /// Stores `N` vectors to a slice. If `N` is 1, the slice may be shorter than a vector.
    #[inline(always)]
    pub(crate) fn store_slice(self, to: &mut [f32]) {
        if const { N == 1 } && to.len() < S::F32_LANES {
            // SAFETY: only as many lanes are stored as the slice holds.
            return unsafe { self.s.store_prefix(to.len(), to.as_mut_ptr(), self.vectors[0]) };
        }
        // SAFETY: the slice is checked to hold `N` vectors.
        unsafe { self.store(to[..N * S::F32_LANES].as_mut_ptr()) }
    }

    /// `self * b + c`, as [`SimdExt::fma`] rounds it.
    #[inline(always)]
    pub(crate) fn mul_add(self, b: Self, c: Self) -> Self {
        let a = self;
        each!(a, b, c => |s| s.fma(a, b, c))
    }

    #[inline(always)]
    pub(crate) fn abs(self) -> Self {
        self.and_bits(u32::MAX >> 1)
    }

    #[inline(always)]
    pub(crate) fn sqrt(self) -> Self {
        let x = self;
        each!(x => |s| s.sqrt_f32s(x))
    }

    /// Copies the sign of `other` to `self`, whose sign bits must be clear.
    #[inline(always)]
    pub(crate) fn with_sign_of(self, other: Self) -> Self {
        let x = self;
        let sign = other.and_bits(1 << 31);
        each!(x, sign => |s| s.or_f32s(x, sign))
    }

    /// Raises elements to `limit`, keeping NaN and the sign of a zero.
    #[inline(always)]
    pub(crate) fn clamp_min(self, limit: f32) -> Self {
        let x = self;
        let limit = self.constant(limit);
        match Self::MAXIMUM_KEEPS_SECOND {
            true => each!(limit, x => |s| s.max_f32s(limit, x)),
            false => x.select_lt(limit, limit, x),
        }
    }

    /// Lowers elements to `limit`, keeping NaN and the sign of a zero.
    #[inline(always)]
    pub(crate) fn clamp_max(self, limit: f32) -> Self {
        let x = self;
        let limit = self.constant(limit);
        match Self::MAXIMUM_KEEPS_SECOND {
            true => each!(limit, x => |s| s.min_f32s(limit, x)),
            false => limit.select_lt(x, limit, x),
        }
    }

    /// Whether the hardware's maximum and minimum return their second operand when the operands are
    /// equal or either is NaN, as on x86.
    const MAXIMUM_KEEPS_SECOND: bool = cfg!(target_arch = "x86_64") && S::F32_LANES > 4;

    /// The larger of each pair, or NaN if either is.
    #[inline(always)]
    pub(crate) fn max(self, other: Self) -> Self {
        self.select_eq(self, self.greater_or_second(other), self)
    }

    /// `self` where it is greater than `other`, and `other` elsewhere, also where either is NaN.
    #[inline(always)]
    pub(crate) fn greater_or_second(self, other: Self) -> Self {
        let x = self;
        match Self::MAXIMUM_KEEPS_SECOND {
            true => each!(x, other => |s| s.max_f32s(x, other)),
            false => other.select_lt(x, x, other),
        }
    }

    /// The smaller of each pair, or NaN if either is.
    #[inline(always)]
    pub(crate) fn min(self, other: Self) -> Self {
        self.select_eq(self, self.select_lt(other, self, other), self)
    }

    comparisons!(select_eq equal_f32s, select_lt less_than_f32s, select_le less_than_or_equal_f32s);
    bitwise!(add_bits add_u32s, and_bits and_u32s, or_bits or_u32s, xor_bits xor_u32s);
    bitwise!(shift_left wrapping_dyn_shl_u32s, shift_right wrapping_dyn_shr_u32s);
}

impl<S: Simd> Vectors<S, 1> {
    /// # Safety
    /// The lanes of `mask` must be readable at `from`.
    #[inline(always)]
    pub(crate) unsafe fn load_masked(s: S, mask: S::m32s, from: *const f32) -> Self {
        // SAFETY: the caller guarantees the memory.
        Self { s, vectors: [unsafe { s.load_masked(mask, from) }] }
    }

    /// # Safety
    /// `count` must be less than the number of lanes, and that many floats must be writable at `to`.
    #[inline(always)]
    pub(crate) unsafe fn store_prefix(self, count: usize, to: *mut f32) {
        // SAFETY: the caller guarantees the memory.
        unsafe { self.s.store_prefix(count, to, self.vectors[0]) }
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),+) => {$(
        impl<S: Simd, const N: usize> $trait for Vectors<S, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, b: Self) -> Self {
                let a = self;
                each!(a, b => |s| s.$op(a, b))
            }
        }

        impl<S: Simd, const N: usize> $trait<f32> for Vectors<S, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, b: f32) -> Self {
                self.$method(self.constant(b))
            }
        }
    )+};
}

operators!(Add add add_f32s, Sub sub sub_f32s, Mul mul mul_f32s, Div div div_f32s);

impl<S: Simd, const N: usize> Neg for Vectors<S, N> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        self.xor_bits(1 << 31)
    }
}
