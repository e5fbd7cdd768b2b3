//! Asking Linux which bytes of a file are cached or are holes, and emptying the cache.

use std::{fs::File, io, ops::Range, os::fd::AsRawFd, ptr};

use rustix::fs::{Advice, SeekFrom};

use crate::os::page_size;

/// No folio of a file reaches this far past its end.
const FAR: u64 = 1 << 30;

/// A mapping that cannot be touched, made only so that `mincore` can be asked about the file.
///
/// The other ways to ask mislead: `cachestat` looks at the descriptor's own inode, which on a
/// container's overlay holds no pages, and a read with `RWF_NOWAIT` can start readahead.
#[derive(Debug)]
pub struct Residency {
    address: usize,
    bytes: usize,
}

impl Residency {
    /// Where Linux withholds the answer it says yes to everything, even past the file's end.
    pub fn new(file: &File, bytes: u64) -> Option<Self> {
        let beyond = Self::map(file, bytes.next_multiple_of(FAR) + FAR, 1)?;
        if beyond.holds(0)? { None } else { Self::map(file, 0, bytes) }
    }

    fn map(file: &File, offset: u64, bytes: u64) -> Option<Self> {
        let (offset, bytes) = (offset.try_into().ok()?, bytes.try_into().ok()?);
        let (access, fd) = (libc::PROT_NONE, file.as_raw_fd());
        // SAFETY: a new mapping overlaps nothing, and this one allows no access.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_PRIVATE, fd, offset) };
        (start != libc::MAP_FAILED).then(|| Self { address: start.addr(), bytes })
    }

    pub fn holds(&self, offset: u64) -> Option<bool> {
        let offset = usize::try_from(offset).ok().filter(|&offset| offset < self.bytes)?;
        let page = self.address + offset - offset % page_size();
        let mut state = 0;
        // SAFETY: the call reads no memory, and writes one byte for the one page.
        let status = unsafe { libc::mincore(ptr::without_provenance_mut(page), 1, &mut state) };
        (status == 0).then_some(state & 1 == 1)
    }
}

impl Drop for Residency {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` mapped, and nothing points into it.
        unsafe { libc::munmap(ptr::without_provenance_mut(self.address), self.bytes) };
    }
}

pub fn evict(file: &File) -> io::Result<()> {
    // Dirty pages would stay.
    file.sync_data()?;
    Ok(rustix::fs::fadvise(file, 0, None, Advice::DontNeed)?)
}

pub fn next_hole(file: &File, from: u64) -> Option<Range<u64>> {
    // Every read gives its own offset, so moving the descriptor's does no harm.
    let start = rustix::fs::seek(file, SeekFrom::Hole(from)).ok()?;
    let end = rustix::fs::seek(file, SeekFrom::Data(start)).ok();
    Some(start..end.or_else(|| Some(file.metadata().ok()?.len()))?).filter(|it| !it.is_empty())
}
