//! The transitions of a step that the device serves by itself.
//!
//! The device gets a copy of the placement, and the slots that it may write. Until its log is
//! applied, the store must make no request and move nothing. Fences may pass meanwhile.

use std::mem;

use super::{CellId, ExpertState, PageIn, Placement, SlotId};
use crate::Tier;

/// What the device is told of an expert.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::store) struct Row {
    /// An expert that is still arriving counts as a miss, so that no step waits for a refill.
    pub slot: Option<SlotId>,
    pub cell: Option<CellId>,
}

/// A cached expert that a miss may evict, if the miss scores more than `threshold`.
#[derive(Clone, Copy, Debug)]
pub(in crate::store) struct Victim {
    pub expert: usize,
    pub slot: SlotId,
    pub threshold: f32,
}

impl Placement {
    /// The experts whose rows may have changed. None of them may be [unwritten](Self::unwritten)
    /// when the rows are taken.
    pub fn stale_rows(&self) -> &[usize] {
        &self.stale
    }

    pub fn take_stale_rows(&mut self) -> Vec<(usize, Row)> {
        let mut rows = Vec::with_capacity(self.stale.len());
        for expert in mem::take(&mut self.stale) {
            let row = Row { slot: self.cached_slot(expert), cell: self.whole_cell(expert) };
            // The end of a write-back changes the row, but not the expert.
            self.experts[expert].is_stale = row.cell != self.experts[expert].cell;
            if self.experts[expert].is_stale {
                self.stale.push(expert);
            }
            rows.push((expert, row));
        }
        rows
    }

    /// By expert: its count, if it may evict a standby expert once it misses.
    pub fn scores(&self) -> impl Iterator<Item = Option<f32>> {
        self.heat.movable_counts()
    }

    /// Empties the slots of a class's ring that no live lease or failing fence holds, and returns
    /// them.
    pub fn clear_ring(&mut self, class: usize) -> Vec<SlotId> {
        let is_sound = |&slot: &SlotId| self.slots[slot].is_sound();
        let ring: Vec<SlotId> =
            self.rings[self.ring_of(class)].iter().copied().filter(is_sound).collect();
        for &slot in &ring {
            self.slots[slot].is_suspect = false;
            self.leave_ring(slot);
        }
        ring
    }

    /// A step could not be ordered after a user of this ring slot.
    pub fn suspect(&mut self, slot: SlotId) {
        self.slots[slot].is_suspect = true;
    }

    /// The part of a standby list that can leave at once, so that no step waits for a write-back.
    pub fn ready_standby(&self, class: usize) -> Vec<Victim> {
        let ready = |&expert: &usize| {
            let slot = self.cached_slot(expert).filter(|&slot| self.slots[slot].users == 0)?;
            let is_written = self.whole_cell(expert) == self.experts[expert].cell;
            let threshold = self.heat.count(expert) - self.miss_bonus();
            (is_written && !self.token.is_batch).then_some(Victim { expert, slot, threshold })
        };
        self.classes[class].standby.iter().filter_map(ready).collect()
    }

    /// The most distinct experts of this expert's layer that a token can use and not be a batch.
    pub fn widest_token_beside(&self, expert: usize) -> usize {
        self.token.room_at_first[self.experts[expert].layer]
    }

    /// Becomes a user of the expert's cell, if that can be read.
    pub fn read_cell(&mut self, expert: usize) -> Option<CellId> {
        self.whole_cell(expert).inspect(|&cell| self.cells[cell].users += 1)
    }

    /// The miss handler reads the expert from the file, and may keep it in RAM.
    pub fn read_file(&mut self, expert: usize) -> Option<PageIn> {
        self.experts[expert].came_from = Some(Tier::File);
        self.begin_page_in(expert)
    }

    /// Counts the device's lookups of an expert. Returns how many of them count as hits, and where
    /// the others found it.
    pub fn count_lookups(&mut self, expert: usize, hits: u32, misses: u32) -> (u32, Tier) {
        self.count(expert, hits.saturating_add(misses));
        let came_from = self.experts[expert].came_from.take();
        let was_prefetched = came_from.is_some() && misses == 0;
        (hits - u32::from(was_prefetched), came_from.unwrap_or_else(|| self.host_tier(expert)))
    }

    /// Each victim's slot was written, and holds the newcomer or nothing of use. A victim may be
    /// another's newcomer. Returns the number of newcomers.
    pub fn replace(&mut self, taken: &[(usize, Option<usize>)]) -> usize {
        let slots: Vec<_> = taken.iter().map(|&(victim, _)| self.cached_slot(victim)).collect();
        for &slot in slots.iter().flatten() {
            self.evict(slot);
        }
        let mut newcomers = 0;
        for (slot, &(_, newcomer)) in slots.into_iter().zip(taken) {
            let slot = slot.expect("a victim stays cached during the step");
            let class = &mut self.classes[self.slots[slot].class];
            let Some(newcomer) = newcomer else {
                class.vacant.push(slot);
                self.slots[slot].is_swapping = true;
                continue;
            };
            class.newcomers += 1;
            newcomers += 1;
            self.slots[slot].occupant = Some(newcomer);
            self.set_state(newcomer, ExpertState::Cached(slot));
        }
        newcomers
    }

    /// So many misses found a class's standby list used up.
    pub fn note_unserved(&mut self, class: usize, misses: usize) {
        self.classes[class].newcomers += misses;
    }

    fn whole_cell(&self, expert: usize) -> Option<CellId> {
        self.experts[expert].cell.filter(|&cell| !self.cells[cell].is_writing)
    }
}
