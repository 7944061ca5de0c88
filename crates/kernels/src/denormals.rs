//! Flushing denormal floats to zero on the current thread.

use std::marker::PhantomData;

/// While this lives, the current thread reads and writes denormal floats as zero.
///
/// Arithmetic on denormals takes up to a hundred times longer, and an optimizer's moments decay
/// into them. On CPUs other than x86-64 and AArch64 this does nothing.
pub struct FlushDenormals {
    previous: control::Word,
    /// The mode belongs to a thread, so the guard must not be `Send`.
    not_send: PhantomData<*const ()>,
}

impl FlushDenormals {
    /// Switches the mode on. Dropping the result restores the previous mode.
    pub fn enter() -> Self {
        let previous = control::read();
        control::write(previous | control::FLUSH);
        Self { previous, not_send: PhantomData }
    }
}

impl Drop for FlushDenormals {
    fn drop(&mut self) {
        control::write(self.previous);
    }
}

#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    pub(super) type Word = u32;
    /// MXCSR's flush-to-zero and denormals-are-zero bits.
    pub(super) const FLUSH: Word = 1 << 15 | 1 << 6;

    pub(super) fn read() -> Word {
        let mut word = 0;
        // SAFETY: stores four bytes to a live `u32`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut word, options(nostack, preserves_flags)) };
        word
    }

    pub(super) fn write(word: Word) {
        // SAFETY: loads four bytes from a live `u32`. The word came from `read`, with at most the
        // flush bits added, so it sets no reserved bit and unmasks no exception.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const word, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    pub(super) type Word = u64;
    /// FPCR's flush-to-zero bit.
    pub(super) const FLUSH: Word = 1 << 24;

    pub(super) fn read() -> Word {
        let word;
        // SAFETY: FPCR is readable at every privilege level.
        unsafe { asm!("mrs {}, fpcr", out(reg) word, options(nostack, preserves_flags)) };
        word
    }

    pub(super) fn write(word: Word) {
        // SAFETY: the word came from `read`, with at most the flush bit added.
        unsafe { asm!("msr fpcr, {}", in(reg) word, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub(super) type Word = u32;
    pub(super) const FLUSH: Word = 0;

    pub(super) fn read() -> Word {
        0
    }

    pub(super) fn write(_: Word) {}
}
