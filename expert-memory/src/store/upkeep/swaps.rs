//! Swaps and refills: the copies between an engine's requests.

use std::{
    collections::BTreeSet,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use hostpin_hal::Hold;

use crate::{
    Result, Tier,
    inventory::Reading,
    store::{
        placement::{Passed, SlotId, Withdrawal},
        transfer::{Engine, Priority},
    },
};

/// One advance stages at most this much, or one expert.
const MAX_STAGED_BYTES: usize = 32 << 20;
/// One advance enqueues at most this many uploads.
const MAX_UPLOADS: usize = 256;

/// When the standby list is written back.
#[derive(Clone, Copy)]
pub(in crate::store) enum WriteBacks {
    Now,
    DuringNextStep,
}

pub(super) enum Withdrawn {
    All(Withdrawal),
    /// Nothing has changed, because live leases hold these slots.
    Leased(Vec<SlotId>),
}

/// A store has one, so `&mut Swapper` is the right to reclaim cells and to withdraw slots.
pub(in crate::store) struct Swapper {
    engine: Arc<Engine>,
    /// The newest upload in the background.
    last_upload: Option<Hold>,
}

impl Swapper {
    pub fn new(engine: Arc<Engine>) -> Self {
        Self { engine, last_upload: None }
    }

    /// Takes a bounded step that needs no waiting for the device. True if it sent anything.
    pub fn advance(&mut self) -> Result<bool> {
        self.last_upload.take_if(|upload| upload.is_released());
        let has_slots_to_fill = self.engine.state().placement().has_slots_to_fill();
        if has_slots_to_fill || self.last_upload.is_some() {
            self.engine.fences.poll()?;
        }
        if has_slots_to_fill { self.fill_some() } else { Ok(false) }
    }

    /// Gets ready for the next token's misses, and begins the swaps that the counts call for.
    pub(super) fn end_token(&mut self, write_backs: WriteBacks) -> Result<()> {
        // No part depends on the one before, so that one failure does not stop the cache adapting.
        let retired = self.engine.fences.poll();
        // For an engine that never advances. The new swaps' uploads are left to the next call.
        let filled = self.fill_some().map(drop);
        let policy = self.engine.state().placement().policy();
        let swapped = self.begin_swaps(policy.margin, policy.per_round, write_backs).map(drop);
        retired.and(filled).and(swapped)
    }

    /// Makes the standby lists, and promises up to `most` of their slots to experts that lead by
    /// more than `margin`. Returns how many.
    pub fn begin_swaps(&mut self, margin: f32, most: usize, when: WriteBacks) -> Result<usize> {
        let demoted = self.engine.demote();
        let mut state = self.engine.state();
        let hot = state.placement_mut().list_standby(margin, most);
        let write_backs = match when {
            WriteBacks::Now => state.placement_mut().write_back_standby(),
            WriteBacks::DuringNextStep => Vec::new(),
        };
        drop(state);
        let written = self.engine.write_back(&write_backs, None);
        let swaps = self.engine.state().placement_mut().swap(&hot, margin, most);
        demoted.and(written).map(|()| swaps)
    }

    /// Advances until all that is left is blocked by live leases or a loan. Write-backs go on.
    pub fn settle(&mut self) -> Result<()> {
        self.fill_all()?;
        self.engine.demote()
    }

    /// Sends experts to the slots that they were promised, for as long as `takes` agrees. True if
    /// there were any.
    pub fn fill(&mut self, takes: impl FnMut(usize, Tier) -> bool, how: Reading) -> Result<bool> {
        let mut state = self.engine.state();
        let loads = state.placement_mut().fill_promised(takes);
        let uploads = state.begin_uploads(loads);
        drop(state);
        let upload = self.engine.upload(uploads, Priority::Background, how)?;
        let has_sent = upload.is_some();
        self.last_upload = upload.or(self.last_upload.take());
        Ok(has_sent)
    }

    /// Sends every upload that nothing blocks, and waits for them.
    pub(super) fn fill_all(&mut self) -> Result<()> {
        while self.advance()? {}
        let mut slots = self.engine.state().placement().promised_slots();
        slots.sort_unstable();
        self.engine.fences.wait_for(|passed| match passed {
            // The cell of a promised expert may be the one that is being written.
            Passed::Written { .. } => !slots.is_empty(),
            _ => passed.slot().is_some_and(|slot| slots.binary_search(&slot).is_ok()),
        })?;
        while self.fill_some()? {}
        self.engine.fences.wait_for(|passed| matches!(passed, Passed::Arrived(_)))
    }

    /// Takes `slots` out of service and waits for their users, for live leases up to `timeout`.
    pub(super) fn withdraw(
        &mut self,
        slots: &BTreeSet<SlotId>,
        timeout: Duration,
    ) -> Result<Withdrawn> {
        let engine = &self.engine;
        let withdrawal = engine.state().placement_mut().withdraw(slots.iter().copied().collect());
        let uses_slots = |passed: &Passed| passed.slot().is_some_and(|slot| slots.contains(&slot));
        let started = Instant::now();
        let leased = loop {
            let waited = engine.fences.wait_for(uses_slots);
            match waited.map(|()| engine.state().placement().still_used(&withdrawal)) {
                Ok(leased) if leased.is_empty() => return Ok(Withdrawn::All(withdrawal)),
                Ok(_) if started.elapsed() < timeout => thread::sleep(Duration::from_millis(1)),
                leased => break leased,
            }
        };
        engine.state().placement_mut().put_back(withdrawal);
        leased.map(Withdrawn::Leased)
    }

    fn fill_some(&mut self) -> Result<bool> {
        let engine = self.engine.clone();
        // Copies from the file's pages are waited for, as staged ones are.
        let is_in_place = engine.state().is_in_place();
        let (mut uploads, mut staged) = (0, 0);
        let takes = |expert: usize, tier: Tier| {
            let has_room = uploads < MAX_UPLOADS && staged < MAX_STAGED_BYTES;
            uploads += 1;
            if tier != Tier::Pinned || is_in_place {
                staged += engine.inventory.size(expert);
            }
            has_room
        };
        self.fill(takes, Reading::Miss)
    }
}
