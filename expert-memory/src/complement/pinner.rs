//! Pinning by either route, within a policy, with a reserve held back.

use std::{sync::Arc, thread};

use hostpin_hal::{self as hal, ChunkPolicy, HostBuffer, HostPinAllocator, Route, os};

use crate::{Config, Result, Warning, WarningKind};

/// The reserve is taken in at most this many pieces.
const RESERVE_PIECES: usize = 16;
/// Less memory than this is not worth a thread to fault it in.
const MIN_TOUCH: usize = 4 << 20;

pub(crate) struct Pinner {
    allocator: Arc<dyn HostPinAllocator>,
    pub policy: ChunkPolicy,
    huge_pages: bool,
    threads: usize,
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
        let (huge_pages, threads) = (config.huge_pages, config.threads());
        Ok(Self { allocator, policy, huge_pages, threads, total: 0, reserve: Vec::new() })
    }

    /// Fresh pageable memory.
    pub fn map(&self, len: usize) -> hal::Result<HostBuffer> {
        HostBuffer::map(len, self.huge_pages)
    }

    /// A fresh pinned chunk of `len` bytes, rounded up to whole pages.
    pub fn pin(&mut self, len: usize) -> hal::Result<HostBuffer> {
        let len = len.next_multiple_of(os::page_size());
        let mut pages = self.pages_to_register(len)?;
        self.pin_from(pages.as_mut(), len)
    }

    /// Like [`pin`](Self::pin), where a refusal is no error.
    pub fn try_pin(&mut self, len: usize) -> Result<Option<HostBuffer>> {
        granted(self.pin(len))
    }

    /// Pins the first `len` bytes of `pages` where they are.
    pub fn register(&mut self, pages: &mut HostBuffer, len: usize) -> hal::Result<HostBuffer> {
        self.within_total(len, |allocator| pages.register_front(allocator, len))
    }

    /// Holds up to `bytes` until the pinner is dropped, which leaves one hole for the engine.
    /// `meanwhile` runs once the cores are free, before the driver is called.
    pub fn hold_reserve(
        &mut self,
        bytes: usize,
        meanwhile: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let whole = |bytes: usize| bytes.next_multiple_of(os::page_size());
        let (bytes, piece) =
            (whole(bytes), whole(self.policy.min_chunk.clamp(bytes / RESERVE_PIECES, bytes)));
        let mut pages = self.pages_to_register(bytes)?;
        meanwhile()?;
        while let missing @ 1.. = bytes.saturating_sub(self.reserved()) {
            let Some(held) = granted(self.pin_from(pages.as_mut(), missing.min(piece)))? else {
                break;
            };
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

    /// On the register route, fresh pages faulted in by all threads: the driver would do that on
    /// one, while every other pin waits.
    fn pages_to_register(&self, len: usize) -> hal::Result<Option<HostBuffer>> {
        if self.policy.route != Route::Register || len == 0 {
            return Ok(None);
        }
        let (mut pages, page) = (self.map(len)?, os::page_size());
        let share = len.div_ceil(self.threads).next_multiple_of(MIN_TOUCH);
        thread::scope(|scope| {
            for share in pages.chunks_exact_mut(share) {
                let touch = move || share.iter_mut().step_by(page).for_each(|byte| *byte = 0);
                // What a thread that did not start leaves, the driver faults in.
                let _ = thread::Builder::new().spawn_scoped(scope, touch);
            }
        });
        Ok(Some(pages))
    }

    fn pin_from(&mut self, pages: Option<&mut HostBuffer>, len: usize) -> hal::Result<HostBuffer> {
        match pages {
            Some(pages) => self.register(pages, len),
            None => self.within_total(len, |allocator| HostBuffer::allocate(allocator, len)),
        }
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

fn granted(answer: hal::Result<HostBuffer>) -> Result<Option<HostBuffer>> {
    match answer {
        Err(error) if error.is_refusal() => Ok(None),
        pinned => Ok(Some(pinned?)),
    }
}
