//! What a store has served, and where its callers' time went.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use serde::Serialize;

use crate::Tier;

/// Counts since the load. Bytes include padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Tokens ended.
    pub tokens: u64,
    /// Experts leased, fetched or resolved.
    pub lookups: u64,
    /// Those that were in the cache when asked for.
    pub hits: u64,
    /// Experts that took another's slot: misses that kept theirs, and swaps in the background.
    pub swaps: u64,
    /// Sent to the device for misses, swaps and refills.
    pub uploaded_bytes: u64,
    /// The part of that which the CPU staged.
    pub staged_bytes: u64,
    /// Written back to RAM.
    pub downloaded_bytes: u64,
    /// The bytes of the lookups that hit.
    pub bytes_from_vram: u64,
    /// The bytes of those that found their expert in pinned RAM.
    pub bytes_from_pinned: u64,
    /// The bytes of those that found it in other RAM, locked or not.
    pub bytes_from_pageable: u64,
    /// The bytes of those that found it only in the file.
    pub bytes_from_file: u64,
}

/// Time spent on misses, swaps and refills since the load. The three can overlap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Waits {
    /// For the link. An engine's stream waits for it on the device, where timing each copy would
    /// slow it. So this is the bytes that fetches sent, at the speed that was measured at the load,
    /// plus the host's waits for write-backs. Prefetches and swaps hold nobody up, and are left
    /// out.
    pub link_seconds: f64,
    /// Measured on the calling threads, while experts in RAM that is not pinned were copied.
    pub stager_seconds: f64,
    /// Measured on the calling threads, while experts were read from the source.
    pub disk_seconds: f64,
}

impl Waits {
    pub(super) fn beside(self, other: Self) -> Self {
        Self {
            link_seconds: self.link_seconds + other.link_seconds,
            stager_seconds: self.stager_seconds + other.stager_seconds,
            disk_seconds: self.disk_seconds + other.disk_seconds,
        }
    }
}

impl Stats {
    /// Together with the counts of a store that serves other layers of the same tokens.
    pub(super) fn beside(self, other: Self) -> Self {
        Self {
            tokens: self.tokens.max(other.tokens),
            lookups: self.lookups + other.lookups,
            hits: self.hits + other.hits,
            swaps: self.swaps + other.swaps,
            uploaded_bytes: self.uploaded_bytes + other.uploaded_bytes,
            staged_bytes: self.staged_bytes + other.staged_bytes,
            downloaded_bytes: self.downloaded_bytes + other.downloaded_bytes,
            bytes_from_vram: self.bytes_from_vram + other.bytes_from_vram,
            bytes_from_pinned: self.bytes_from_pinned + other.bytes_from_pinned,
            bytes_from_pageable: self.bytes_from_pageable + other.bytes_from_pageable,
            bytes_from_file: self.bytes_from_file + other.bytes_from_file,
        }
    }

    pub(super) fn count(&mut self, found_in: Tier, bytes: usize, times: u32) {
        let times = u64::from(times);
        self.lookups += times;
        if found_in == Tier::Vram {
            self.hits += times;
        }
        *match found_in {
            Tier::Vram => &mut self.bytes_from_vram,
            Tier::Pinned => &mut self.bytes_from_pinned,
            Tier::Locked | Tier::Pageable => &mut self.bytes_from_pageable,
            Tier::File => &mut self.bytes_from_file,
        } += times * bytes as u64;
    }
}

/// A sum of bytes or of nanoseconds that any thread adds to.
#[derive(Default)]
pub(super) struct Meter(AtomicU64);

/// What the [`Waits`] are made of. It is counted outside the state's lock.
#[derive(Default)]
pub(super) struct Meters {
    /// Sent by fetches and resolves, and not by prefetches.
    pub awaited_bytes: Meter,
    pub link_time: Meter,
    pub staging_time: Meter,
    pub disk_time: Meter,
}

impl Meter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn add_time(&self, time: Duration) {
        self.add(time.as_nanos() as u64);
    }

    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let result = work();
        self.add_time(started.elapsed());
        result
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn seconds(&self) -> f64 {
        Duration::from_nanos(self.get()).as_secs_f64()
    }
}

impl Meters {
    pub fn waits(&self, link_bytes_per_second: f64) -> Waits {
        let sending = self.awaited_bytes.get() as f64 / link_bytes_per_second;
        Waits {
            link_seconds: sending + self.link_time.seconds(),
            stager_seconds: self.staging_time.seconds(),
            disk_seconds: self.disk_time.seconds(),
        }
    }

    pub fn reset(&self) {
        for meter in [&self.awaited_bytes, &self.link_time, &self.staging_time, &self.disk_time] {
            meter.0.store(0, Relaxed);
        }
    }
}
