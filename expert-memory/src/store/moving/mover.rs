//! The work between an engine's requests: write-backs, swaps and refills.

use std::{collections::BTreeSet, sync::atomic::Ordering::Relaxed};

use hostpin_hal::Hold;

use crate::{
    Result, SwapPolicy, Tier,
    inventory::Reading,
    store::{
        cache::Cache,
        memory::{CellSupply, Vram},
        placement::{Passed, SlotId},
    },
};

/// One advance stages at most this much, or one expert,
const STAGED_BYTES: usize = 32 << 20;
/// and enqueues at most this many uploads.
const UPLOADS: usize = 256;

/// How a token's experts were asked for.
#[derive(Clone, Copy)]
pub(in crate::store) enum Token {
    Fetched,
    /// The next step makes the write-backs, while it runs.
    Resolved,
}

/// Whoever has it is the only one to reclaim cells, lend slots or change the cache's size.
pub(in crate::store) struct Mover {
    pub vram: Vram,
    pub(super) cells: CellSupply,
    /// The VRAM that the classes divide.
    pub(super) budget: u64,
    /// The most that the engine lets the cache take.
    pub(super) ceiling: u64,
    /// Slots whose leases outlasted the last attempt to free them.
    pub(super) long_leased: BTreeSet<SlotId>,
    /// False once RAM has been found wanting for other shares, until the size changes.
    pub(super) may_rebalance: bool,
    /// Tokens until a rebalancing that lost VRAM is tried again, or zero.
    pub(super) retry_in: u32,
    /// The newest upload in the background.
    last_upload: Option<Hold>,
}

impl Mover {
    pub fn new(vram: Vram, cells: CellSupply, budget: u64, ceiling: u64) -> Self {
        Self {
            vram,
            cells,
            budget,
            ceiling,
            long_leased: BTreeSet::new(),
            may_rebalance: true,
            retry_in: 0,
            last_upload: None,
        }
    }

    /// Takes a bounded step that needs no waiting for the device. True if it sent anything.
    pub fn advance(&mut self, cache: &Cache) -> Result<bool> {
        self.last_upload.take_if(|upload| upload.is_released());
        let has_slots_to_fill = cache.table.lock().placement.has_slots_to_fill();
        if has_slots_to_fill || self.last_upload.is_some() {
            cache.retirement.poll()?;
        }
        if has_slots_to_fill { self.fill(cache) } else { Ok(false) }
    }

    /// Gets ready for the next token's misses, and begins the swaps that this one's counts call
    /// for.
    pub fn end_token(&mut self, cache: &Cache, token: Token) -> Result<()> {
        // No step depends on the one before, so that one failure does not stop the cache adapting.
        let retired = cache.retirement.poll();
        // For an engine that never advances. The new swaps' uploads are left to the next call.
        let filled = self.fill(cache).map(drop);
        let SwapPolicy { margin, per_round, .. } = cache.policy;
        let swapped = cache.begin_swaps(margin, per_round, token).map(drop);
        retired.and(filled).and(swapped)?;
        self.rebalance(cache)
    }

    /// Advances until all that is left is blocked by live leases or a loan. Write-backs go on.
    pub fn settle(&mut self, cache: &Cache) -> Result<()> {
        self.land(cache)?;
        cache.rehome()
    }

    /// Sends every upload that nothing blocks, and waits for them.
    pub(super) fn land(&mut self, cache: &Cache) -> Result<()> {
        while self.advance(cache)? {}
        let mut slots = cache.table.lock().placement.promised_slots();
        slots.sort_unstable();
        let blocks = |end: &Passed| match end {
            // The cell of a promised expert may be the one that is being written.
            Passed::Written { .. } => !slots.is_empty(),
            _ => end.slot().is_some_and(|slot| slots.binary_search(&slot).is_ok()),
        };
        cache.retirement.wait_for(blocks)?;
        while self.fill(cache)? {}
        cache.retirement.wait_for(|end| matches!(end, Passed::Arrived(_)))
    }

    fn fill(&mut self, cache: &Cache) -> Result<bool> {
        let (mut uploads, mut staged) = (0, 0);
        // Copies from the file's pages are waited for, as staged ones are.
        let is_in_place = cache.is_in_place.load(Relaxed);
        let takes = |expert: usize, tier: Tier| {
            let has_room = uploads < UPLOADS && staged < STAGED_BYTES;
            uploads += 1;
            staged +=
                if tier == Tier::Pinned && !is_in_place { 0 } else { cache.inventory.size(expert) };
            has_room
        };
        let upload = cache.send_promised(takes, Reading::Miss)?;
        Ok(upload.map(|upload| self.last_upload = Some(upload)).is_some())
    }
}

impl Cache {
    /// Makes the standby lists, and promises up to `most` of their slots to experts that lead by
    /// more than `margin`. Returns how many. The caller has the mover.
    pub fn begin_swaps(&self, margin: f32, most: usize, token: Token) -> Result<usize> {
        let rehomed = self.rehome();
        let mut table = self.table.lock();
        let hot = table.placement.list_standby(margin, most);
        let write_backs = match token {
            Token::Fetched => table.placement.write_back_standby(),
            Token::Resolved => Vec::new(),
        };
        drop(table);
        let written = self.write_back(&write_backs, None);
        let swaps = self.table.lock().placement.swap(&hot, margin, most);
        rehomed.and(written).map(|()| swaps)
    }
}
