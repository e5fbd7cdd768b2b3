//! Where a tensor or a part lies.

use std::ops::Range;

/// Bytes in one of a model's files.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub shard: usize,
    pub offset: u64,
    pub bytes: usize,
}

impl Extent {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.bytes as u64)
    }
}
