//! Device memory.

use std::{ops::Range, sync::Arc};

use super::{Shape, check_split, nonzero, reservation::Mapping};
#[cfg(doc)]
use crate::DevicePool;
use crate::{Backend, Error, Held, Result};

/// Exclusive bytes of the device's memory. An allocation is freed with its last buffer.
///
/// A buffer is one range of addresses, unless it was [composed](Self::compose) of several.
pub struct DeviceBuffer {
    /// At least one, sorted by offset.
    spans: Vec<Span>,
    len: usize,
}

/// The `len` bytes of a buffer from `offset` on, which lie at `address`.
#[derive(Clone)]
struct Span {
    allocation: Arc<Allocation>,
    address: u64,
    offset: usize,
    len: usize,
}

pub(super) struct Allocation {
    backend: Arc<dyn Backend>,
    address: u64,
    len: usize,
    origin: Origin,
}

pub(super) enum Origin {
    Allocated,
    Mapped {
        _pages: Vec<Mapping>,
        /// The allocation's first bytes may lie in the last page of the allocation below.
        _below: Option<Arc<Allocation>>,
    },
}

impl Allocation {
    pub fn new(backend: Arc<dyn Backend>, address: u64, len: usize, origin: Origin) -> Arc<Self> {
        Arc::new(Self { backend, address, len, origin })
    }

    pub fn end(&self) -> u64 {
        self.address + self.len as u64
    }
}

impl Span {
    fn precedes(&self, next: &Self) -> bool {
        self.address + self.len as u64 == next.address
            && Arc::ptr_eq(&self.allocation, &next.allocation)
    }
}

impl DeviceBuffer {
    /// Allocates `len` bytes with unspecified contents.
    pub fn allocate(backend: &Arc<dyn Backend>, len: usize) -> Result<Self> {
        let address = backend.allocate_device(nonzero(len)?)?;
        Ok(Self::whole(Allocation::new(backend.clone(), address, len, Origin::Allocated)))
    }

    pub(super) fn whole(allocation: Arc<Allocation>) -> Self {
        let (address, len) = (allocation.address, allocation.len);
        Self { spans: vec![Span { allocation, address, offset: 0, len }], len }
    }

    /// Makes one buffer of `len` bytes from `parts` of one backend, each at its offset and in that
    /// order. The bytes between the parts have no memory, and copies skip them.
    pub fn compose(parts: Vec<(usize, Self)>, len: usize) -> Result<Self> {
        let mut spans: Vec<Span> = Vec::new();
        let mut end = 0;
        for (offset, part) in parts {
            let backend = spans.first().map_or(part.backend(), |first| &first.allocation.backend);
            if offset < end || !Arc::ptr_eq(backend, part.backend()) {
                return Err(Error::Invalid(format!("a misplaced part at offset {offset}")));
            }
            end = offset.saturating_add(part.len);
            check_split(end, len)?;
            for span in part.spans {
                let span = Span { offset: offset + span.offset, ..span };
                match spans.last_mut() {
                    Some(last) if last.precedes(&span) && last.offset + last.len == span.offset => {
                        last.len += span.len;
                    }
                    _ => spans.push(span),
                }
            }
        }
        nonzero(spans.len())?;
        Ok(Self { spans, len })
    }

    /// The device address of the first byte that has memory.
    pub fn address(&self) -> u64 {
        self.spans[0].address
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Takes the first `len` bytes of a buffer that is one range as a buffer of their own.
    pub fn split_front(&mut self, len: usize) -> Result<Self> {
        check_split(len, self.len)?;
        if !self.is_one_range() {
            return Err(Error::Invalid("a composed buffer cannot be split".into()));
        }
        let rest = &mut self.spans[0];
        let front = Span { len, ..rest.clone() };
        rest.address += len as u64;
        rest.len -= len;
        self.len -= len;
        Ok(Self { spans: vec![front], len })
    }

    /// Whether `next` directly follows in the same allocation.
    pub fn precedes(&self, next: &Self) -> bool {
        self.is_one_range() && next.is_one_range() && self.spans[0].precedes(&next.spans[0])
    }

    /// Appends `next` if it directly follows in the same allocation, and gives it back otherwise.
    pub fn join(&mut self, next: Self) -> Result<(), Self> {
        if !self.precedes(&next) {
            return Err(next);
        }
        self.spans[0].len += next.len;
        self.len += next.len;
        Ok(())
    }

    /// How the buffer is composed, for [`DevicePool::take`] to make it again.
    pub fn shape(&self) -> Shape {
        let range = |span: &Span| (span.offset, span.address..span.address + span.len as u64);
        Shape { ranges: self.spans.iter().map(range).collect(), len: self.len }
    }

    /// Each range of addresses as a buffer of its own.
    pub(super) fn into_ranges(self) -> impl Iterator<Item = Self> {
        self.spans
            .into_iter()
            .map(|span| Self { len: span.len, spans: vec![Span { offset: 0, ..span }] })
    }

    /// The memory of `bytes`: for each range its offset from their start, its address and its length.
    pub(crate) fn ranges(&self, bytes: Range<usize>) -> impl Iterator<Item = (usize, u64, usize)> {
        self.spans_in(&bytes).iter().filter_map(move |span| {
            let start = span.offset.max(bytes.start);
            let end = (span.offset + span.len).min(bytes.end);
            let address = span.address + (start - span.offset) as u64;
            (start < end).then(|| (start - bytes.start, address, end - start))
        })
    }

    /// What keeps the memory of `bytes` allocated.
    pub(crate) fn allocations(&self, bytes: Range<usize>) -> impl Iterator<Item = Held> {
        self.spans_in(&bytes).iter().map(|span| span.allocation.clone() as Held)
    }

    pub(crate) fn backend(&self) -> &Arc<dyn Backend> {
        &self.spans[0].allocation.backend
    }

    fn spans_in(&self, bytes: &Range<usize>) -> &[Span] {
        let end = self.spans.partition_point(|span| span.offset < bytes.end);
        let first = self.spans[..end].partition_point(|span| span.offset + span.len <= bytes.start);
        &self.spans[first..end]
    }

    fn is_one_range(&self) -> bool {
        self.spans[0].len == self.len
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Origin::Allocated = self.origin
            // SAFETY: this is the allocation as it was made, and every copy holds a range of it.
            && let Err(error) = unsafe { self.backend.free_device(self.address, self.len) }
        {
            tracing::debug!(%error, bytes = self.len, "device memory was not freed");
        }
    }
}
