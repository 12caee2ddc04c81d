//! The system's allocator, with huge pages for large buffers.

use std::alloc::{GlobalAlloc, Layout, System};

/// A buffer of this size holds a whole huge page wherever it begins.
const LARGE: usize = 4 << 20;

/// Asks the kernel for huge pages in each large buffer. Such a buffer is a new mapping, and filling
/// one takes far longer if there is a fault for every 4 kB.
pub struct HugePageAllocator;

fn advised(buffer: *mut u8, size: usize) -> *mut u8 {
    if size >= LARGE && !buffer.is_null() {
        // From the start of its first page, so that its mapping is not split: that could not be
        // resized any more.
        let offset = buffer.addr() % rustix::param::page_size();
        let start = buffer.wrapping_sub(offset);
        // SAFETY: this advice changes no content, and a kernel without huge pages refuses it.
        unsafe { libc::madvise(start.cast(), offset + size, libc::MADV_HUGEPAGE) };
    }
    buffer
}

// SAFETY: each method passes its arguments to `System`, and returns what that returns.
unsafe impl GlobalAlloc for HugePageAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        advised(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        advised(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, buffer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller keeps the same contract, and `buffer` came from `System`.
        advised(unsafe { System.realloc(buffer, layout, size) }, size)
    }

    unsafe fn dealloc(&self, buffer: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract, and `buffer` came from `System`.
        unsafe { System.dealloc(buffer, layout) }
    }
}
