//! Thin additions to `pulp`: loads, stores, a multiply-add, prefetches and loop unrolling.

use pulp::{MemMask, Simd, WithSimd};

/// The most f32 lanes of any instruction set. Padded rows are multiples of this.
pub(crate) const MAX_LANES: usize = 16;
/// The size of a cache line in bytes.
pub(crate) const CACHE_LINE: usize = 64;

/// `unroll!(I < N <= 4, { .. })` runs the block for each constant `I` in `0..N`, where `N` is a const
/// parameter of at most 4. The bound may also be 6 or 8.
///
/// LLVM would unroll a `for` loop to the same code, but takes several times as long to compile it.
macro_rules! unroll {
    ($i:ident < $n:ident <= 4, $body:block) => { unroll!(@repeat $i, $n, 4, [0 1 2 3], $body) };
    ($i:ident < $n:ident <= 6, $body:block) => { unroll!(@repeat $i, $n, 6, [0 1 2 3 4 5], $body) };
    ($i:ident < $n:ident <= 8, $body:block) => { unroll!(@repeat $i, $n, 8, [0 1 2 3 4 5 6 7], $body) };
    (@repeat $i:ident, $n:ident, $max:literal, [$($index:literal)+], $body:block) => {{
        const { assert!($n <= $max) };
        $(if const { $index < $n } {
            const $i: usize = $index;
            $body
        })+
    }};
}

pub(crate) use unroll;

/// Methods that every `pulp` instruction set gets.
pub(crate) trait SimdExt: Simd {
    /// Whether this is the fallback in plain Rust. NEON also has four lanes, but has 32 registers.
    const IS_PORTABLE: bool = Self::F32_LANES == 4 && Self::REGISTER_COUNT < 32;

    /// Runs `kernel`, compiled with this instruction set's target features.
    ///
    /// The portable fallback has no target features to keep its kernels from being inlined. They
    /// would merge into a few huge functions that are slow to compile, so they are kept out of line.
    #[inline(always)]
    fn run<K: WithSimd>(self, kernel: K) -> K::Output {
        #[inline(never)]
        fn out_of_line<S: Simd, K: WithSimd>(s: S, kernel: K) -> K::Output {
            kernel.with_simd(s)
        }
        if Self::IS_PORTABLE { out_of_line(self, kernel) } else { self.vectorize(kernel) }
    }

    /// `a * b + c`. It is fused where the hardware has FMA, and rounded twice elsewhere, since an
    /// emulated FMA would be very slow.
    #[inline(always)]
    fn fma(self, a: Self::f32s, b: Self::f32s, c: Self::f32s) -> Self::f32s {
        if const { Self::F32_LANES > 4 || cfg!(target_arch = "aarch64") } {
            self.mul_add_f32s(a, b, c)
        } else {
            self.add_f32s(self.mul_f32s(a, b), c)
        }
    }

    /// The mask of the first `count` lanes.
    #[inline(always)]
    fn prefix_mask(self, count: usize) -> Self::m32s {
        self.mask_between_m32s(0, count as u32).mask()
    }

    /// # Safety
    /// A whole vector must be readable at `from`.
    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Self::f32s {
        // SAFETY: the caller guarantees the memory, and any bits are a valid vector.
        unsafe { from.cast::<Self::f32s>().read_unaligned() }
    }

    /// # Safety
    /// A whole vector must be writable at `to`.
    #[inline(always)]
    unsafe fn store(self, to: *mut f32, value: Self::f32s) {
        // SAFETY: the caller guarantees the memory.
        unsafe { to.cast::<Self::f32s>().write_unaligned(value) }
    }

    /// Loads the lanes of `mask`, and zeros in the others.
    ///
    /// # Safety
    /// Those lanes must be readable at `from`.
    #[inline(always)]
    unsafe fn load_masked(self, mask: Self::m32s, from: *const f32) -> Self::f32s {
        // SAFETY: the caller guarantees the memory.
        unsafe { self.mask_load_ptr_f32s(MemMask::new(mask), from) }
    }

    /// Stores the first `count` lanes. `count` must be less than the number of lanes.
    ///
    /// # Safety
    /// They must be writable at `to`.
    #[inline(always)]
    unsafe fn store_prefix(self, count: usize, to: *mut f32, value: Self::f32s) {
        let from = (&raw const value).cast::<f32>();
        // SAFETY: the caller guarantees the memory, and exactly the first `count` lanes are stored.
        unsafe {
            if const { Self::F32_LANES == MAX_LANES } {
                return self.mask_store_ptr_f32s(MemMask::new(self.prefix_mask(count)), to, value);
            }
            // Without AVX-512, a masked store can take ten times as long as storing 4, 2 and 1 lanes.
            if const { Self::F32_LANES > 4 } && count & 4 != 0 {
                to.add(count & !7).copy_from_nonoverlapping(from.add(count & !7), 4);
            }
            if count & 2 != 0 {
                to.add(count & !3).copy_from_nonoverlapping(from.add(count & !3), 2);
            }
            if count & 1 != 0 {
                to.add(count & !1).copy_from_nonoverlapping(from.add(count & !1), 1);
            }
        }
    }
}

impl<S: Simd> SimdExt for S {}

/// Prefetches the cache line at `address` into L1. The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes neither memory nor registers.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Prefetches the cache line at `address` into L2. The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch_l2(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(std::ptr::without_provenance(address));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes neither memory nor registers.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}
