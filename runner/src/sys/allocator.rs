//! A setting of the C library's allocator.

/// Makes each large buffer a mapping of its own, which goes back to the kernel when it is freed.
///
/// By default glibc raises that threshold up to 32 MiB as buffers are freed, and each of its arenas
/// then keeps what it once held. A server's size would follow the sum of its threads' peaks.
pub fn release_large_buffers_when_freed() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes no pointer, and locks the allocator while it changes the setting.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}
