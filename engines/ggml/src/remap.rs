//! Giving a tensor addresses of its own, for the same pages of the file.
//!
//! In llama.cpp's mapping a tensor shares its end pages with its neighbours. A driver that pins
//! whole pages would leave those partly pinned, and a copy of one then aborts llama.cpp. In a
//! mapping of its own a tensor has no neighbours, so each can be pinned or left by itself.

use std::{io, ops::Deref, ptr::NonNull, slice};

/// A tensor's bytes in a second mapping of their file.
pub struct Remapped {
    pages: NonNull<[u8]>,
    offset: usize,
    len: usize,
}

// SAFETY: the mapping is read-only, and any thread may unmap it.
unsafe impl Send for Remapped {}
// SAFETY: as above.
unsafe impl Sync for Remapped {}

impl Remapped {
    /// Maps the bytes again, unless they are no shared mapping. Nothing is copied.
    ///
    /// # Safety
    ///
    /// The bytes are mapped, and nothing writes them.
    #[cfg(target_os = "linux")]
    pub unsafe fn new(start: NonNull<u8>, len: usize) -> Option<Self> {
        let page = hostpin_hal::os::page_size();
        let offset = start.addr().get() % page;
        let (old, span) =
            (start.as_ptr().wrapping_sub(offset), (offset + len).next_multiple_of(page));
        // SAFETY: with an old size of 0 this only adds a mapping, and only of shared pages.
        let new = unsafe { libc::mremap(old.cast(), 0, span, libc::MREMAP_MAYMOVE) };
        let new = NonNull::new(new.cast::<u8>()).filter(|_| new != libc::MAP_FAILED)?;
        // Pages that are mapped twice would count twice, as locked and as resident.
        // SAFETY: a shared mapping loses no byte by either call.
        unsafe {
            libc::munlock(new.as_ptr().cast(), span);
            libc::madvise(old.cast(), span, libc::MADV_DONTNEED);
        }
        Some(Self { pages: NonNull::slice_from_raw_parts(new, span), offset, len })
    }

    /// Copies some of the bytes, and leaves their pages in the page cache but not in this process.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> io::Result<()> {
        let from = &self[offset..][..into.len()];
        #[cfg(target_os = "linux")]
        let advise = |advice| {
            let skipped = from.as_ptr().addr() % hostpin_hal::os::page_size();
            let first_page = from.as_ptr().wrapping_sub(skipped).cast_mut();
            // SAFETY: these are pages of the mapping, which is shared and so loses no byte.
            let answer = unsafe { libc::madvise(first_page.cast(), skipped + from.len(), advice) };
            if answer == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
        };
        // One request to the disk for all of the pages, and an error in place of a signal if the file
        // has shrunk. Kernels before 5.14 do not know the second advice.
        #[cfg(target_os = "linux")]
        if let Err(error) =
            advise(libc::MADV_WILLNEED).and_then(|()| advise(libc::MADV_POPULATE_READ))
            && error.raw_os_error() == Some(libc::EFAULT)
        {
            return Err(io::Error::other("the model's file has shrunk, or cannot be read"));
        }
        into.copy_from_slice(from);
        #[cfg(target_os = "linux")]
        let _ = advise(libc::MADV_DONTNEED);
        Ok(())
    }

    /// Only Linux can map pages again without the file's handle.
    #[cfg(not(target_os = "linux"))]
    pub unsafe fn new(_start: NonNull<u8>, _len: usize) -> Option<Self> {
        None
    }
}

impl Deref for Remapped {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is inside the mapping, which nothing writes.
        unsafe {
            slice::from_raw_parts(self.pages.cast::<u8>().as_ptr().add(self.offset), self.len)
        }
    }
}

#[cfg(target_os = "linux")]
impl Drop for Remapped {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made.
        unsafe { libc::munmap(self.pages.as_ptr().cast(), self.pages.len()) };
    }
}
