//! Choosing an instruction set at run time.

use std::fmt;

use pulp::{Scalar128b, Simd, WithSimd};

use crate::simd::SimdExt;

/// Proof that this CPU has an instruction set.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    pub(crate) token: Token,
    extension: Extension,
    /// Whether shifts and conversions compete with multiply-adds for the same execution ports, as on Intel's CPUs.
    pub(crate) shares_ports: bool,
}

/// The instructions that only narrow matmuls use. Each extension includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Extension {
    None,
    /// Sums of four products of bytes.
    DotProduct,
    /// Sums of two products of `bf16`.
    Bf16,
}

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
const NAMES: [&str; 8] = ["avx512bf16", "avx512vnni", "avx512", "avxvnni", "avx2", "neondot", "neon", "portable"];

impl Isa {
    /// The instruction sets of this CPU, best first. The last is always `portable`.
    pub fn available() -> impl Iterator<Item = Isa> {
        let is_intel = is_intel();
        let mut all = Vec::new();
        let mut add = |token: Option<Token>, extension, is_present: bool| {
            all.extend(token.filter(|_| is_present).map(|token| Isa { token, extension, shares_ports: is_intel }));
        };
        #[cfg(target_arch = "x86_64")]
        {
            let avx512 = pulp::x86::V4::try_new().map(Token::Avx512);
            let avx2 = pulp::x86::V3::try_new().filter(|_| is_x86_feature_detected!("f16c")).map(Token::Avx2);
            let has_vnni = is_x86_feature_detected!("avx512vnni");
            let has_bf16 = has_vnni && is_x86_feature_detected!("avx512bf16");
            // Intel's `vdpbf16ps` is no faster than f32, and on Sapphire Rapids it is half as fast.
            add(avx512, Extension::Bf16, has_bf16 && !is_intel);
            add(avx512, Extension::DotProduct, has_vnni);
            add(avx512, Extension::Bf16, has_bf16 && is_intel);
            add(avx512, Extension::None, true);
            add(avx2, Extension::DotProduct, is_x86_feature_detected!("avxvnni"));
            add(avx2, Extension::None, true);
        }
        #[cfg(target_arch = "aarch64")]
        {
            let neon = pulp::aarch64::Neon::try_new().map(Token::Neon);
            add(neon, Extension::DotProduct, std::arch::is_aarch64_feature_detected!("dotprod"));
            add(neon, Extension::None, true);
        }
        add(Some(Token::Portable), Extension::None, true);
        all.into_iter()
    }

    /// The instruction set named `limit`, or else the best one of this CPU that is no better.
    pub fn at_most(limit: Option<&str>) -> Result<Isa, UnknownIsa> {
        let limit = limit.map(str::trim).filter(|name| !name.is_empty());
        let position = |limit: &str| {
            NAMES.iter().position(|name| name.eq_ignore_ascii_case(limit)).ok_or_else(|| UnknownIsa(limit.to_owned()))
        };
        let allowed = &NAMES[limit.map_or(Ok(0), position)?..];
        let named = Isa::available().find(|isa| limit.is_some() && isa.name() == allowed[0]);
        Ok(named.or_else(|| Isa::available().find(|isa| allowed.contains(&isa.name()))).expect("`portable` is allowed"))
    }

    /// Its name with any extension, such as `avx512vnni`.
    pub fn name(self) -> &'static str {
        match (self.family(), self.extension) {
            (family, Extension::None) => family,
            (_, Extension::Bf16) => "avx512bf16",
            ("avx512", _) => "avx512vnni",
            ("avx2", _) => "avxvnni",
            _ => "neondot",
        }
    }

    /// Whether matmuls can multiply `bf16` as such.
    #[inline]
    pub fn has_bf16(self) -> bool {
        self.extension == Extension::Bf16
    }

    #[inline]
    pub(crate) fn has_dot_product(self) -> bool {
        self.extension >= Extension::DotProduct
    }

    /// Whether its fastest products of bytes are added in pairs that saturate at 16 bits.
    #[inline]
    pub fn saturates_pairs(self) -> bool {
        cfg!(target_arch = "x86_64") && self.lanes() >= 8 && !self.has_dot_product()
    }

    /// `avx512`, `avx2`, `neon` or `portable`. All but narrow matmuls are the same within a family.
    pub fn family(self) -> &'static str {
        match self.token {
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
        match self.token {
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

#[cfg(target_arch = "x86_64")]
fn is_intel() -> bool {
    // SAFETY: every x86-64 CPU has the instruction.
    #[allow(unused_unsafe, reason = "the function is safe in newer versions of Rust")]
    let vendor = unsafe { std::arch::x86_64::__cpuid(0) };
    vendor.ebx.to_le_bytes() == *b"Genu"
}

#[cfg(not(target_arch = "x86_64"))]
fn is_intel() -> bool {
    false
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
