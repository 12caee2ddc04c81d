//! Giving back memory that a server does not need.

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

/// Gives back the heap's free pages, and unmaps the pages of this program's code. Those that are
/// still in use come back from the page cache.
///
/// The kernel maps many pages around each that runs, so the start of a server leaves it with most of
/// its binary.
pub fn release_idle_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes no pointer, and locks each arena while it works on it.
    unsafe {
        libc::malloc_trim(0);
    }
    unsafe extern "C" {
        // The linker defines these.
        static __executable_start: u8;
        static etext: u8;
    }
    let start = &raw const __executable_start;
    let length = (&raw const etext).addr() - start.addr();
    let length = length - length % rustix::param::page_size();
    // SAFETY: the range has only the program's read-only segments, which no relocation changes. So
    // each page is read again from the file with the content that it has now.
    unsafe { libc::madvise(start.cast_mut().cast(), length, libc::MADV_DONTNEED) };
}
