//! Returning freed memory to the operating system.

/// Returns the pages that the C library's allocator holds but does not use. Call it after freeing many large buffers for good.
///
/// glibc puts buffers of up to 32 MB on its heap, and by itself only shrinks that heap from the top. So one small allocation
/// can keep all the freed ones below it resident. With other C libraries, this does nothing.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: this function has no preconditions, may be called from any thread, and changes no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}
