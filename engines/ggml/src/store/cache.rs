//! A store's size beside ggml's own allocations, and what the user hears of its changes.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use expert_memory::{Busy, Config, ElasticRange, Error, Store, Warning, WarningKind};
use hostpin_hal::{Backend, HostTimeline, resolve::MAX_MISSES};

use crate::say::{self, Paging};

/// Another thread resizes the cache when free VRAM changes. A look at the report takes as long as a
/// step's own bookkeeping, so it is taken after so many graphs.
const GRAPHS_PER_LOOK: u32 = 32;

pub struct Cache {
    pub store: Store,
    backend: Arc<dyn Backend>,
    max_bytes: u64,
    reserve: u64,
    is_shrunk: bool,
    /// [`bytes`](Self::bytes) after the last change that the plug-in asked for.
    chosen_bytes: u64,
    /// The most distinct misses of one resolve. It is zero if a step could time out on the disk.
    step_misses: usize,
    /// RAM has been too short for the experts outside the cache, and may be again when that shrinks.
    has_used_disk: bool,
    /// Graphs until the next look at the report.
    graphs_to_look: u32,
    /// The VRAM that the cache could use beyond its own, if it may borrow any.
    wanted_bytes: u64,
    /// Missing until it has borrowed.
    paging: Option<Paging>,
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
            chosen_bytes: 0,
            step_misses: 0,
            has_used_disk: false,
            graphs_to_look: 0,
            wanted_bytes: 0,
            paging: None,
        };
        cache.chosen_bytes = cache.bytes();
        cache.look();
        cache
    }

    /// The cache's size when the contexts use all of their VRAM.
    pub fn bytes(&self) -> u64 {
        let vram = self.store.report().vram.unwrap_or_default();
        (vram.cache_bytes + vram.committed_bytes).saturating_sub(vram.range_bytes)
    }

    pub fn want(&mut self, bytes: u64) {
        self.wanted_bytes = bytes;
    }

    pub fn wanted_bytes(&self) -> u64 {
        self.wanted_bytes
    }

    /// A range in place of the allocation that `free` frees. Its VRAM is filled with experts at once.
    pub fn borrow(
        &mut self,
        bytes: u64,
        page_bytes: u64,
        free: impl FnOnce(),
    ) -> Result<ElasticRange> {
        // ggml's streams are waited for by whoever has the range.
        let range = self.store.reserve_range_in_place_of(
            bytes,
            page_bytes,
            &HostTimeline::shared(),
            free,
        )?;
        // What fails here is tried again between tokens.
        let _ = self.store.settle();
        self.chosen_bytes = self.bytes();
        self.paging.get_or_insert(Paging { smallest: u64::MAX, last: 0, time: Duration::ZERO });
        self.note_paging(Duration::ZERO);
        Ok(range)
    }

    /// The pages of a range have changed, which took so much `time`.
    pub fn note_paging(&mut self, time: Duration) {
        self.graphs_to_look = 0;
        if self.has_used_disk {
            self.step_misses = 0;
        }
        if let (Some(paging), Some(vram)) = (&mut self.paging, self.store.report().vram) {
            paging.smallest = paging.smallest.min(vram.cache_bytes);
            paging.last = vram.cache_bytes;
            paging.time += time;
        }
    }

    pub fn summarise(&self) {
        say::summary(&self.store, self.paging);
    }

    pub fn step_misses(&self) -> usize {
        self.step_misses
    }

    pub fn count_graph(&mut self) {
        match self.graphs_to_look.checked_sub(1) {
            Some(graphs) => self.graphs_to_look = graphs,
            None => self.look(),
        }
    }

    /// By how much the cache must shrink for ggml to take `bytes` and leave the reserve free.
    pub fn in_the_way_of(&self, bytes: u64) -> Result<u64> {
        Ok((bytes + self.reserve).saturating_sub(self.backend.free_vram()?.usable_bytes()))
    }

    /// The cache stays that much smaller until it may [`regrow`](Self::regrow).
    pub fn shrink_by(&mut self, bytes: u64) -> Result<()> {
        self.is_shrunk = true;
        self.resize(self.bytes().saturating_sub(bytes)).context("shrinking the cache")
    }

    pub fn regrow(&mut self) -> Result<()> {
        if self.is_shrunk {
            self.resize(self.max_bytes).context("growing the cache")?;
            self.is_shrunk = false;
        }
        Ok(())
    }

    fn resize(&mut self, bytes: u64) -> Result<()> {
        let resized = self.store.resize(bytes);
        self.look();
        self.chosen_bytes = self.bytes();
        match resized {
            // ggml then gets what the reserve has, as it would with full contexts.
            Ok(_) | Err(Error::Busy(Busy::Promised)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn look(&mut self) {
        self.graphs_to_look = GRAPHS_PER_LOOK;
        let report = self.store.report();
        let ring_slots = report.vram.map_or(0, |vram| vram.ring_slots).min(MAX_MISSES);
        self.has_used_disk |= report.tiers.file.experts > 0;
        self.step_misses = if report.tiers.file.experts > 0 { 0 } else { ring_slots };
        self.news(&report.warnings).for_each(say::downgrade);
        self.known = report.warnings.into_iter().map(|warning| warning.message).collect();
    }

    /// The warnings that the user should hear. ggml's pool grows into the reserve in every run, and the
    /// cache then frees the reserve again. Only a larger loss shows that the card is short of VRAM.
    fn news<'a>(&'a self, warnings: &'a [Warning]) -> impl Iterator<Item = &'a Warning> {
        let is_usual_loss =
            || (1..=self.reserve).contains(&self.chosen_bytes.saturating_sub(self.bytes()));
        let unknown = warnings.iter().filter(|it| !self.known.contains(&it.message));
        unknown.filter(move |it| it.kind != WarningKind::VramShort || !is_usual_loss())
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use expert_memory::SyntheticModel;
    use hostpin_backends::sim::Sim;
    use hostpin_hal::DeviceBuffer;

    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn only_a_loss_of_more_vram_than_the_reserve_is_news() {
        let folder = tempfile::tempdir().unwrap();
        let model = SyntheticModel::new(vec![vec![MIB]; 4], 40);
        let model = Arc::new(model.write(folder.path().join("model.safetensors")).unwrap());
        let backend: Arc<dyn Backend> = Sim::with_vram(240 << 20);
        let mut config = Config::default();
        (config.follow_free_vram, config.vram_reserve) = (true, 64 << 20);
        config.ring_slots = 4.try_into().ok();
        let store = Store::load(backend.clone(), model, &config).unwrap();
        let cache = Cache::new(store, backend.clone(), &config);

        let mut others = Vec::new();
        let mut news_after_taking = |bytes| {
            let before = cache.store.report().warnings;
            others.push(DeviceBuffer::allocate(&backend, bytes).unwrap());
            for _ in 0..3000 {
                let warnings = cache.store.report().warnings;
                if warnings != before {
                    return Vec::from_iter(cache.news(&warnings).map(|it| it.kind));
                }
                thread::sleep(Duration::from_millis(10));
            }
            panic!("the cache did not yield");
        };
        assert_eq!(news_after_taking(48 * MIB), []);
        assert_eq!(news_after_taking(48 * MIB), [WarningKind::VramShort]);
    }
}
