//! Keeping pinned memory out of forked children.
//!
//! Linux cannot share a pinned private page with a child, so `fork` copies each one at once: about
//! a second and a GiB of RAM for every GiB.

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{Page, page_size, sys};

/// Each range can split a mapping in three, and by default a process has at most 65,530 of them.
const MAX_RANGES: usize = 16_384;

static RANGES: AtomicUsize = AtomicUsize::new(0);

/// Pages that a child does not inherit, until this is dropped.
pub(crate) struct Withheld(Range<usize>);

impl Withheld {
    /// Withholds the whole pages of `addresses`, which are private memory.
    ///
    /// # Safety
    ///
    /// The range stays mapped while the result lives, and no forked child uses it.
    pub unsafe fn private(addresses: Range<usize>) -> Option<Self> {
        let pages = whole_pages(addresses)?;
        RANGES.fetch_update(Relaxed, Relaxed, |n| (n < MAX_RANGES).then_some(n + 1)).ok()?;
        // SAFETY: the caller's promise.
        unsafe { sys::set_inherited(&pages, false) };
        Some(Self(pages))
    }

    /// Like [`private`](Self::private), but leaves shared memory and the page cache alone: a child gets
    /// those for nothing, and may be meant to.
    ///
    /// # Safety
    ///
    /// As for [`private`](Self::private).
    pub unsafe fn if_private(addresses: Range<usize>) -> Option<Self> {
        let first = whole_pages(addresses.clone())?.start;
        // SAFETY: the caller's promise.
        unsafe {
            // Not every backend's pin has brought the pages in.
            sys::fault_in(&(first..first + 1));
            Page::at(first).filter(|&page| page != Page::Shared)?;
            Self::private(addresses)
        }
    }
}

impl Drop for Withheld {
    fn drop(&mut self) {
        // SAFETY: the range is still mapped.
        unsafe { sys::set_inherited(&self.0, true) };
        RANGES.fetch_sub(1, Relaxed);
    }
}

/// The pages at either end also hold the neighbours' bytes, which a child needs.
fn whole_pages(addresses: Range<usize>) -> Option<Range<usize>> {
    let page = page_size();
    let pages = addresses.start.next_multiple_of(page)..addresses.end / page * page;
    (!pages.is_empty()).then_some(pages)
}
