//! Page cache that this process has pinned. Linux cannot reclaim it, yet counts it as available.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use super::PerProcess;

static BYTES: AtomicU64 = AtomicU64::new(0);
/// How often each range is pinned. Replicas pin the same ones, which takes their RAM once.
static PINS: PerProcess<BTreeMap<FilePages, usize>> = PerProcess::new();

/// A range of a file, through whichever mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FilePages {
    /// The device and the inode.
    pub file: (u64, u64),
    pub offset: usize,
    pub len: usize,
}

impl FilePages {
    pub fn are_pinned(&self) -> bool {
        PINS.lock().contains_key(self)
    }
}

/// Counts pages as pinned for as long as it lives.
pub(crate) struct PinnedCache {
    known: Vec<FilePages>,
    other_bytes: u64,
}

impl PinnedCache {
    /// `len` bytes, which include the `known` ranges.
    pub fn new(len: usize, known: Vec<FilePages>) -> Self {
        let other_bytes = len.saturating_sub(known.iter().map(|it| it.len).sum()) as u64;
        BYTES.fetch_add(other_bytes, Relaxed);
        for pages in &known {
            let mut pins = PINS.lock();
            let count = pins.entry(*pages).or_default();
            BYTES.fetch_add(if *count == 0 { pages.len as u64 } else { 0 }, Relaxed);
            *count += 1;
        }
        Self { known, other_bytes }
    }

    #[cfg(unix)]
    pub fn bytes() -> u64 {
        BYTES.load(Relaxed)
    }
}

impl Drop for PinnedCache {
    fn drop(&mut self) {
        BYTES.fetch_sub(self.other_bytes, Relaxed);
        for pages in &self.known {
            let mut pins = PINS.lock();
            match pins.get_mut(pages) {
                Some(count) if *count > 1 => *count -= 1,
                _ => {
                    pins.remove(pages);
                    BYTES.fetch_sub(pages.len as u64, Relaxed);
                }
            }
        }
    }
}
