//! Numbers that tell objects apart. They never affect a program's text or results.

use std::sync::atomic::{AtomicU64, Ordering};

/// A number above zero that no other call in this process returns.
pub(crate) fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
