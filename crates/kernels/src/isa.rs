//! Choosing an instruction set at run time.

use std::fmt;

use pulp::{Scalar128b, Simd, WithSimd};

use crate::simd::SimdExt;

/// Proof that this CPU has an instruction set.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Token);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    Portable,
}

/// The names of all instruction sets, best first.
const NAMES: [&str; 4] = ["avx512", "avx2", "neon", "portable"];

impl Isa {
    /// The instruction sets of this CPU, best first. The last is always `portable`.
    pub fn available() -> impl Iterator<Item = Isa> {
        let tokens = [
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V4::try_new().map(Token::Avx512),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V3::try_new().map(Token::Avx2),
            #[cfg(target_arch = "aarch64")]
            pulp::aarch64::Neon::try_new().map(Token::Neon),
            Some(Token::Portable),
        ];
        tokens.into_iter().flatten().map(Isa)
    }

    /// The best instruction set of this CPU that is no better than the one named `limit`.
    pub fn at_most(limit: Option<&str>) -> Result<Isa, UnknownIsa> {
        let limit = limit.map(str::trim).filter(|name| !name.is_empty()).unwrap_or(NAMES[0]);
        let first = NAMES.iter().position(|name| name.eq_ignore_ascii_case(limit));
        let allowed = &NAMES[first.ok_or_else(|| UnknownIsa(limit.to_owned()))?..];
        let best = Isa::available().find(|isa| allowed.contains(&isa.name()));
        Ok(best.unwrap_or(Isa(Token::Portable)))
    }

    /// `avx512`, `avx2`, `neon` or `portable`.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => "neon",
            Token::Portable => "portable",
        }
    }

    /// The number of f32 lanes in a vector. It is a power of two.
    #[inline]
    pub(crate) fn lanes(self) -> usize {
        struct Lanes;

        impl WithSimd for Lanes {
            type Output = usize;

            #[inline(always)]
            fn with_simd<S: Simd>(self, _: S) -> usize {
                S::F32_LANES
            }
        }
        self.with_token(Lanes)
    }

    /// Runs `kernel` with this instruction set's token, but without its target features. The inner
    /// kernels that it passes to [`SimdExt::run`] therefore stay separate functions.
    #[inline]
    pub(crate) fn with_token<K: WithSimd>(self, kernel: K) -> K::Output {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(simd) => kernel.with_simd(simd),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(simd) => kernel.with_simd(simd),
            #[cfg(target_arch = "aarch64")]
            Token::Neon(simd) => kernel.with_simd(simd),
            Token::Portable => kernel.with_simd(Scalar128b),
        }
    }

    /// Runs `kernel`, compiled with this instruction set's target features.
    #[inline]
    pub fn dispatch<K: WithSimd>(self, kernel: K) -> K::Output {
        struct Vectorized<K>(K);

        impl<K: WithSimd> WithSimd for Vectorized<K> {
            type Output = K::Output;

            #[inline(always)]
            fn with_simd<S: Simd>(self, simd: S) -> K::Output {
                simd.run(self.0)
            }
        }
        self.with_token(Vectorized(kernel))
    }
}

/// A name that [`Isa::at_most`] does not know.
#[derive(Clone, Debug)]
pub struct UnknownIsa(String);

impl fmt::Display for UnknownIsa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "unknown instruction set {:?}; expected one of {}", self.0, NAMES.join(", "))
    }
}

impl std::error::Error for UnknownIsa {}
