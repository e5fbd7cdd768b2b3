//! Pinning by either route, within a policy, with a reserve held back.

use std::sync::Arc;

use hostpin_hal::{self as hal, ChunkPolicy, HostBuffer, HostPinAllocator, Route, os};

use crate::{Config, Result, Warning, WarningKind};

/// The reserve is taken in at most this many pieces.
const RESERVE_PIECES: usize = 16;

pub(crate) struct Pinner {
    allocator: Arc<dyn HostPinAllocator>,
    pub policy: ChunkPolicy,
    huge_pages: bool,
    /// All that is pinned through this pinner, for the policy's `max_total`.
    total: usize,
    reserve: Vec<HostBuffer>,
}

impl Pinner {
    /// Settles the route before anything is laid out for it, by registering one page.
    pub fn new(
        allocator: Arc<dyn HostPinAllocator>,
        config: &Config,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let mut policy = config.policy(allocator.policy());
        if policy.route == Route::Register {
            let page = os::page_size();
            match HostBuffer::map(page, false)?.register_front(&allocator, page) {
                Err(error @ hal::Error::Unsupported(_)) => {
                    policy.route = Route::Allocate;
                    warnings.push(Warning::raise(
                        WarningKind::RouteChanged,
                        format!("The driver allocates the pinned memory, because {error}."),
                        "Only loading is slower. Choose the allocate route to silence this.",
                    ));
                }
                Err(error) if !error.is_refusal() => return Err(error.into()),
                _ => {}
            }
        }
        let huge_pages = config.huge_pages;
        Ok(Self { allocator, policy, huge_pages, total: 0, reserve: Vec::new() })
    }

    /// Fresh pageable memory.
    pub fn map(&self, len: usize) -> hal::Result<HostBuffer> {
        HostBuffer::map(len, self.huge_pages)
    }

    /// A fresh pinned chunk of `len` bytes, rounded up to whole pages.
    pub fn pin(&mut self, len: usize) -> hal::Result<HostBuffer> {
        let len = len.next_multiple_of(os::page_size());
        match self.policy.route {
            Route::Register => self.register(&mut self.map(len)?, len),
            _ => self.within_total(len, |allocator| HostBuffer::allocate(allocator, len)),
        }
    }

    /// Like [`pin`](Self::pin), where a refusal is no error.
    pub fn try_pin(&mut self, len: usize) -> Result<Option<HostBuffer>> {
        match self.pin(len) {
            Err(error) if error.is_refusal() => Ok(None),
            pinned => Ok(Some(pinned?)),
        }
    }

    /// Pins the first `len` bytes of `pages` where they are.
    pub fn register(&mut self, pages: &mut HostBuffer, len: usize) -> hal::Result<HostBuffer> {
        self.within_total(len, |allocator| pages.register_front(allocator, len))
    }

    /// Holds up to `bytes` until the pinner is dropped, which leaves one hole for the engine.
    pub fn hold_reserve(&mut self, bytes: usize) -> Result<()> {
        let piece = self.policy.min_chunk.max(bytes.div_ceil(RESERVE_PIECES));
        while let Some(missing @ 1..) = bytes.checked_sub(self.reserved()) {
            let Some(held) = self.try_pin(missing.min(piece))? else { break };
            self.reserve.push(held);
        }
        Ok(())
    }

    /// Where the reserve holds more than the `pinned` bytes that the experts got, shares the two
    /// evenly. False if nothing was given back.
    pub fn share_reserve(&mut self, pinned: usize) -> bool {
        let before = self.reserved();
        while self.reserved() > (before + pinned) / 2 {
            self.total -= self.reserve.pop().map_or(0, |piece| piece.len());
        }
        self.reserved() < before
    }

    fn reserved(&self) -> usize {
        self.reserve.iter().map(|piece| piece.len()).sum()
    }

    fn within_total(
        &mut self,
        len: usize,
        pin: impl FnOnce(&Arc<dyn HostPinAllocator>) -> hal::Result<HostBuffer>,
    ) -> hal::Result<HostBuffer> {
        if self.policy.max_total.is_some_and(|most| self.total + len > most) {
            return Err(hal::Error::Refused { call: "the backend's limit on all pins", code: 0 });
        }
        pin(&self.allocator).inspect(|_| self.total += len)
    }
}
