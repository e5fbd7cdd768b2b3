//! The slots that a miss passes through when the cache does not keep it.
//!
//! Ring slots are taken in turn. A slot keeps its expert until it is taken again, which is how a
//! fetch finds what a prefetch has brought.

use super::{Placement, Role, Slot, SlotId};
use crate::{Busy, Error, Result};

impl Slot {
    /// Whether a write to this ring slot can be ordered after all of its users.
    pub(super) fn is_sound(&self) -> bool {
        self.claims == 0 && !(self.is_suspect && self.users > 0)
    }
}

impl Placement {
    pub fn is_in_ring(&self, slot: SlotId) -> bool {
        self.slots[slot].role == Role::Ring
    }

    /// The slots of the shortest ring.
    pub fn ring_slots(&self) -> usize {
        self.rings.iter().map(|ring| ring.len()).min().unwrap_or(0)
    }

    /// A user of a ring slot has a fence now, or has enqueued no work, so the slot can be taken.
    pub fn unclaim(&mut self, slot: SlotId) {
        self.slots[slot].claims -= 1;
    }

    pub(super) fn ring_of(&self, class: usize) -> usize {
        class.min(self.rings.len() - 1)
    }

    /// Fails unless the rings could take all of `misses`. Some may be admitted instead, but whether
    /// a request succeeds must not depend on that.
    pub(super) fn check_rings(&self, misses: &[usize]) -> Result<()> {
        for (number, ring) in self.rings.iter().enumerate() {
            let experts = misses.iter().map(|&expert| &self.experts[expert]);
            let experts = experts.filter(|expert| self.ring_of(expert.class) == number);
            let misses = experts.clone().count();
            if misses > 0 && ring.front().is_none_or(|&slot| self.slots[slot].is_withdrawn) {
                return Err(Busy::BankMoving.into());
            } else if misses > ring.len() {
                return Err(Error::RingTooSmall { misses, slots: ring.len() });
            }
            let is_claimed = |slot: SlotId| self.slots[slot].claims > 0;
            let needed = experts.filter(|expert| !expert.in_ring.is_some_and(is_claimed)).count();
            if ring.iter().filter(|&&slot| !is_claimed(slot)).take(needed).count() < needed {
                return Err(Busy::RingLeased.into());
            }
        }
        Ok(())
    }

    /// Empties the next slot that has no claim.
    pub(super) fn next_ring_slot(&mut self, expert: usize) -> SlotId {
        let number = self.ring_of(self.experts[expert].class);
        let ring = &mut self.rings[number];
        let slots = || ring.iter().map(|&slot| &self.slots[slot]);
        let sound = slots().position(Slot::is_sound);
        let turn = sound.or_else(|| slots().position(|it| it.claims == 0));
        let turn = turn.expect("the ring was checked to have a slot for every miss");
        let slot = ring[turn];
        ring.rotate_left(turn + 1);
        self.leave_ring(slot);
        slot
    }

    pub(super) fn enter_ring(&mut self, expert: usize, slot: SlotId) {
        self.slots[slot].is_suspect = false;
        // Two threads may have fetched one expert at once. The first is the one to share.
        if self.experts[expert].in_ring.is_none() && !self.slots[slot].is_withdrawn {
            self.experts[expert].in_ring = Some(slot);
            self.slots[slot].occupant = Some(expert);
        }
    }

    pub(super) fn leave_ring(&mut self, slot: SlotId) {
        if let Some(expert) = self.slots[slot].occupant.take() {
            self.experts[expert].in_ring = None;
            self.experts[expert].came_from = None;
        }
    }
}
