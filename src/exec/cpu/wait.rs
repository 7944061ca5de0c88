//! Waiting for another thread, and keeping what threads write out of each other's cache lines.

use std::ops::Deref;
use std::time::Duration;

/// Waits by spinning for some microseconds, then by yielding for some milliseconds, and then by sleeping.
pub(super) fn wait_until(mut is_ready: impl FnMut() -> bool) {
    for round in (0usize..).take_while(|_| !is_ready()) {
        match round {
            0..500 => std::hint::spin_loop(),
            500..20_000 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(50)),
        }
    }
}

/// A value with a pair of cache lines to itself, since some CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Padded<T>(pub(super) T);

impl<T> Deref for Padded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}
