//! Memory that an engine owns, and pinning it where it lies.

use std::{
    ops::{Deref, Range},
    ptr::NonNull,
    sync::Arc,
};

use super::{nonzero, pages::Pages};
use crate::{Error, Held, HostPinAllocator, Result, os};

/// What the process may do with a [`Region`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Writable memory, which the device may then write too.
    ReadWrite,
    /// A read-only mapping of a file. Pinning it takes that much RAM from the page cache.
    ReadOnly,
}

/// Bytes that someone else owns. Nothing here reads or writes them.
#[derive(Clone, Debug)]
pub struct Region {
    start: NonNull<u8>,
    len: usize,
    access: Access,
    pub(super) file: Option<os::FilePages>,
    _keep_alive: Option<Held>,
}

// SAFETY: a region only names its bytes, and what keeps them alive is `Send` and `Sync`.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// The bytes of `owner`, such as a `Vec<u8>`, a [`HostBuffer`](super::HostBuffer) or a file's
    /// mapping. It is kept alive for as long as they are pinned.
    pub fn of<T: Deref<Target = [u8]> + Send + Sync + 'static>(
        owner: Arc<T>,
        access: Access,
    ) -> Self {
        let bytes = NonNull::from(&**owner);
        // SAFETY: the bytes are borrowed from `owner`, which stays shared from now on.
        unsafe { Self::new(bytes.cast(), bytes.len(), access, Some(owner)) }
    }

    /// `len` bytes from `start`. `keep_alive` is dropped after they are unpinned, or never if that
    /// fails or in a forked child.
    ///
    /// # Safety
    ///
    /// The bytes stay mapped until the region, its clones and all that is made of them are gone.
    pub unsafe fn new(
        start: NonNull<u8>,
        len: usize,
        access: Access,
        keep_alive: Option<Held>,
    ) -> Self {
        Self { start, len, access, file: None, _keep_alive: keep_alive }
    }

    pub(crate) fn of_file(self, file: Option<os::FilePages>) -> Self {
        Self { file, ..self }
    }

    /// The first byte.
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The addresses of the bytes.
    pub fn addresses(&self) -> Range<usize> {
        self.start.addr().get()..self.start.addr().get() + self.len
    }

    /// The addresses that pinning it takes, given a policy's [`granule`](crate::ChunkPolicy::granule).
    pub fn footprint(&self, granule: usize) -> Range<usize> {
        let Range { start, end } = self.addresses();
        // Only the pages that hold the bytes are known to be mapped.
        let granule = if granule == 1 { 1 } else { os::page_size() };
        start / granule * granule..end.next_multiple_of(granule)
    }

    /// What the process may do with it.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Whether pinning it takes RAM that the process does not hold yet: it is a file's, or it was
    /// never written. One page stands for all, and where the system does not tell, writable memory
    /// counts as held.
    pub fn takes_ram(&self) -> bool {
        if self.file.is_some_and(|pages| pages.are_pinned()) {
            return false;
        }
        let middle = self.start.addr().get() + self.len / 2;
        self.access == Access::ReadOnly
            || os::Page::at(middle).is_some_and(|it| it != os::Page::Private)
    }

    /// Has the system read in and map the bytes at `offsets`. It is advice, and changes no byte.
    pub fn fault_in(&self, offsets: Range<usize>) {
        let Range { start, end } = self.addresses();
        let first = start.saturating_add(offsets.start).min(end);
        let last = start.saturating_add(offsets.end).min(end);
        if first < last {
            // SAFETY: the range is inside the region.
            unsafe { os::fault_in(&(first..last)) }
        }
    }
}

/// Neighbouring regions, pinned where they lie as one chunk. Dropping it unpins them, so every copy
/// that uses them must be over by then.
pub struct Registration(Pages);

impl Registration {
    /// Pins the [footprints](Region::footprint) of `regions`, which must leave no gap between them.
    /// The chunk is read-only if all of them are.
    pub fn new(allocator: &Arc<dyn HostPinAllocator>, mut regions: Vec<Region>) -> Result<Self> {
        let granule = allocator.policy().granule;
        regions.sort_by_key(Region::start);
        let Some(first) = regions.first() else {
            return Err(Error::Invalid("a registration of no region".into()));
        };
        let mut chunk = first.footprint(granule);
        for region in &regions {
            nonzero(region.len)?;
            let footprint = region.footprint(granule);
            if footprint.start > chunk.end {
                return Err(Error::Invalid("the regions of one chunk have a gap".into()));
            }
            chunk.end = chunk.end.max(footprint.end);
        }
        let start = NonNull::new(first.start.as_ptr().with_addr(chunk.start));
        let start = start.ok_or_else(|| Error::Invalid("a region in the first page".into()))?;
        // SAFETY: each page of the range holds a byte of some region, so it is mapped as they are.
        unsafe { Pages::borrow(allocator, start, chunk.len(), regions) }.map(Self)
    }

    /// All that is pinned: the regions, and the bytes around them that share their pages.
    pub fn addresses(&self) -> Range<usize> {
        self.0.addresses()
    }

    /// The address at which kernels see the first of those bytes.
    pub fn device_alias(&self) -> Option<u64> {
        self.0.alias
    }

    pub(super) fn pages(&self) -> &Pages {
        &self.0
    }
}
