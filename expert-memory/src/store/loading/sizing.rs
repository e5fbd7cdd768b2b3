//! How much of the device the cache takes.
//!
//! No figure for free VRAM can be trusted in advance: a runtime's may ignore other processes, and
//! an allocation may cost more than its size, and only once it is written. So the cache is sized
//! from the smaller figure, written, measured again, and shrunk by what is missing.

use std::sync::Arc;

use hostpin_hal::{Backend, Queue};

use super::segments::{self, Segment};
use crate::{Result, ladder::fitting, pins::Ram};

/// Aimed for beyond the reserve, so that a driver's small overheads need no second pass.
const SLACK: u64 = 32 << 20;
/// Small enough that shrinking rewrites little.
const MAX_SEGMENT: u64 = 1 << 30;
/// A figure that stops at zero hides how much is missing, so one pass may not be enough. Another
/// process that keeps growing must not keep us here.
const MAX_PASSES: usize = 16;

/// The VRAM that the cache may take, given what is `free` and must stay so.
pub(super) fn room(free: u64, reserve: u64) -> u64 {
    free.saturating_sub(reserve).saturating_sub(SLACK)
}

/// The first of the last slots that together hold at least `bytes`, or zero.
pub(super) fn tail_start(sizes: &[usize], bytes: u64) -> usize {
    let total: u64 = sizes.iter().map(|&size| size as u64).sum();
    fitting(sizes, total.saturating_sub(bytes))
}

/// The cache while its size is being settled. Slot `n` is for the `n`th hottest expert.
pub(super) struct Sizer<'a> {
    backend: &'a Arc<dyn Backend>,
    queue: &'a Queue,
    sizes: &'a [usize],
    lendable_bytes: u64,
    /// The host's RAM, where that is what the cache takes.
    ram: Option<Ram>,
    pub segments: Vec<Segment>,
    pub shrunk_bytes: u64,
}

impl<'a> Sizer<'a> {
    pub fn new(
        backend: &'a Arc<dyn Backend>,
        queue: &'a Queue,
        sizes: &'a [usize],
        lendable_bytes: u64,
        ram: Option<Ram>,
    ) -> Self {
        Self { backend, queue, sizes, lendable_bytes, ram, segments: Vec::new(), shrunk_bytes: 0 }
    }

    pub fn slots(&self) -> usize {
        self.segments.iter().map(|segment| segment.slots.len()).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.sizes[..self.slots()].iter().map(|&size| size as u64).sum()
    }

    /// The first lendable slot.
    pub fn lendable(&self) -> usize {
        tail_start(&self.sizes[..self.slots()], self.lendable_bytes)
    }

    /// Holds as many slots as fit `budget` and as the driver grants. The lendable ones get a
    /// segment of their own, so that a loan of them is one range.
    pub fn resize(&mut self, budget: u64) -> Result<()> {
        let count = fitting(self.sizes, budget);
        let lendable = tail_start(&self.sizes[..count], self.lendable_bytes);
        while self.slots() > lendable {
            self.segments.pop();
        }
        // RAM is watched between segments, so that loads which race each overshoot by one at most.
        let ram = self.ram.as_ref();
        let step = ram.map_or(MAX_SEGMENT, |ram| (ram.floor / 4).min(MAX_SEGMENT));
        for (end, max_segment) in [(lendable, step), (count, u64::MAX)] {
            let sizes = &self.sizes[self.slots()..end];
            let segments = segments::allocate(self.backend, self.queue, sizes, max_segment, ram)?;
            self.segments.extend(segments);
            if self.slots() < end {
                break;
            }
        }
        Ok(())
    }

    /// Gives back the measured deficit until `reserve` is free, and returns what is free then.
    pub fn keep_free(&mut self, reserve: u64) -> Result<u64> {
        let mut free = self.backend.free_vram()?.usable_bytes();
        for _ in 0..MAX_PASSES {
            let before = self.bytes();
            if free >= reserve || before == 0 {
                break;
            }
            self.resize(before.saturating_sub((reserve - free).saturating_add(SLACK)))?;
            self.shrunk_bytes += before - self.bytes();
            free = self.backend.free_vram()?.usable_bytes();
        }
        Ok(free)
    }
}
