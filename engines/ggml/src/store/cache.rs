//! A store's size beside ggml's own allocations, and what the user hears of its changes.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context, Result};
use expert_memory::{Config, Store};
use hostpin_hal::{Backend, resolve::MAX_MISSES};

use crate::say;

/// Another thread resizes the cache when free VRAM changes. A look at the report takes as long as a
/// step's own bookkeeping, so it is taken after so many graphs.
const GRAPHS_PER_LOOK: u32 = 32;

pub struct Cache {
    pub store: Store,
    backend: Arc<dyn Backend>,
    max_bytes: u64,
    reserve: u64,
    is_shrunk: bool,
    /// The most that a batch so far has taken from ggml's pool, which keeps it.
    pool_bytes: u64,
    /// The most distinct misses of one resolve. It is zero if a step could time out on the disk.
    step_misses: usize,
    graphs: u32,
    /// The warnings that are not news.
    known: BTreeSet<String>,
}

impl Cache {
    pub fn new(store: Store, backend: Arc<dyn Backend>, config: &Config) -> Self {
        let mut cache = Self {
            known: store.report().warnings.into_iter().map(|warning| warning.message).collect(),
            store,
            backend,
            max_bytes: config.vram_budget.unwrap_or(u64::MAX),
            reserve: config.vram_reserve,
            is_shrunk: false,
            pool_bytes: 0,
            step_misses: 0,
            graphs: 0,
        };
        cache.look();
        cache
    }

    pub fn bytes(&self) -> u64 {
        self.store.report().vram.map_or(0, |vram| vram.cache_bytes)
    }

    pub fn step_misses(&self) -> usize {
        self.step_misses
    }

    pub fn count_graph(&mut self) {
        self.graphs = self.graphs.wrapping_add(1);
        if self.graphs.is_multiple_of(GRAPHS_PER_LOOK) {
            self.look();
        }
    }

    /// By how much the cache must shrink for ggml to take `bytes` and leave the reserve free.
    pub fn in_the_way_of(&self, bytes: u64) -> Result<u64> {
        Ok((bytes + self.reserve).saturating_sub(self.backend.free_vram()?.usable_bytes()))
    }

    /// What a batch that takes `bytes` from ggml's pool adds to that pool, unless the reserve covers
    /// it. The pool grows unseen, and aborts if it cannot.
    pub fn growth_of_pool(&mut self, bytes: u64) -> Option<u64> {
        let growth = bytes.saturating_sub(self.pool_bytes);
        self.pool_bytes += growth;
        (growth > self.reserve / 2).then_some(growth)
    }

    /// The cache stays that much smaller until it may [`regrow`](Self::regrow).
    pub fn shrink_by(&mut self, bytes: u64) -> Result<()> {
        self.is_shrunk = true;
        self.resize(self.bytes().saturating_sub(bytes)).context("shrinking the cache")
    }

    pub fn regrow(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_shrunk) {
            return Ok(());
        }
        self.resize(self.max_bytes).context("growing the cache")
    }

    fn resize(&mut self, bytes: u64) -> Result<()> {
        let resized = self.store.resize(bytes);
        self.look();
        Ok(resized.map(drop)?)
    }

    fn look(&mut self) {
        let report = self.store.report();
        let ring_slots = report.vram.map_or(0, |vram| vram.ring_slots).min(MAX_MISSES);
        self.step_misses = if report.tiers.file.experts > 0 { 0 } else { ring_slots };
        for warning in report.warnings.iter().filter(|it| !self.known.contains(&it.message)) {
            say::downgrade(warning);
        }
        self.known = report.warnings.into_iter().map(|warning| warning.message).collect();
    }
}
