//! A file's own pages, for a driver to pin.

use std::{fs::File, io, ops::Range, ptr::NonNull, sync::Arc};

use memmap2::{MmapOptions, MmapRaw};

use super::{FilePages, page_size};
use crate::{Access, Error, Region, Result};

/// A read-only mapping that gives no way to read it, so a file that shrinks raises no signal.
#[derive(Clone, Debug)]
pub struct MappedFile {
    mapping: Arc<MmapRaw>,
    identity: Option<(u64, u64)>,
}

impl MappedFile {
    pub(super) fn new(file: &File, huge_pages: bool) -> io::Result<Self> {
        #[cfg(unix)]
        let identity = {
            use std::os::unix::fs::MetadataExt;
            file.metadata().map(|it| Some((it.dev(), it.ino())))?
        };
        #[cfg(not(unix))]
        let identity = None;
        let mapping = MmapOptions::new().map_raw_read_only(file)?;
        // A kernel may decline the advice.
        if huge_pages {
            #[cfg(target_os = "linux")]
            let _ = mapping.advise(memmap2::Advice::HugePage);
        }
        Ok(Self { mapping: Arc::new(mapping), identity })
    }

    /// The address of the file's first byte.
    pub fn address(&self) -> usize {
        self.mapping.as_ptr().addr()
    }

    /// The bytes at `offsets`, which may reach to the end of the last page.
    pub fn region(&self, offsets: Range<usize>) -> Result<Region> {
        let mapped = self.mapping.len().next_multiple_of(page_size());
        let start = NonNull::new(self.mapping.as_mut_ptr().wrapping_add(offsets.start));
        let Some(start) = start.filter(|_| !offsets.is_empty() && offsets.end <= mapped) else {
            return Err(Error::Invalid(format!("bytes {offsets:?} of a mapping of {mapped}")));
        };
        let (offset, len) = (offsets.start, offsets.len());
        // SAFETY: the range is in the mapping, which the region keeps.
        let region =
            unsafe { Region::new(start, len, Access::ReadOnly, Some(self.mapping.clone())) };
        Ok(region.of_file(self.identity.map(|file| FilePages { file, offset, len })))
    }
}
