//! The device slots that misses are fetched into.
//!
//! Slots are taken in turn. One keeps its expert until it is taken again, which is how a prefetch
//! is found by the fetch that follows.

use std::{collections::HashMap, sync::Arc};

use hostpin_hal::{DeviceBuffer, Hold, Transfer};

use super::link::Target;
use crate::{Error, Result, inventory::Inventory};

/// The default ring takes about this much VRAM.
const DEFAULT_BYTES: usize = 128 << 20;
/// More experts than any model routes one token to in one layer.
const WIDEST_ROUTE: usize = 16;

pub(super) struct Ring {
    slots: Vec<Slot>,
    /// The slot of each expert whose copy is enqueued.
    resident: HashMap<usize, usize>,
    next: usize,
    idle: usize,
}

struct Slot {
    /// Lent to the one request that is enqueueing a copy to it.
    target: Option<Target>,
    /// An empty range at the slot's address, with which a lease keeps the memory alive.
    anchor: Arc<DeviceBuffer>,
    expert: Option<usize>,
    /// Passes when the expert has arrived.
    arrival: Option<Hold>,
    /// Live claims.
    users: usize,
    /// Dropped leases whose kernels may still be reading the slot.
    readers: Vec<Hold>,
}

/// The slots of one request, none of which is taken again until it is released.
#[derive(Default)]
pub(super) struct Claim {
    /// Each expert's slot.
    pub slots: HashMap<usize, Claimed>,
    /// Copies that other requests enqueued and this one needs.
    pub arrivals: Vec<Hold>,
    /// Slots that this request has to fill.
    pub vacancies: Vec<Vacancy>,
    /// What has to pass before the vacancies are written.
    pub readers: Vec<Hold>,
}

pub(super) struct Claimed {
    pub slot: usize,
    pub anchor: Arc<DeviceBuffer>,
}

pub(super) struct Vacancy {
    pub slot: usize,
    pub expert: usize,
    pub target: Target,
}

/// Room for this layer's misses and a prefetch of the next, or for one token's where experts are
/// very large.
pub(super) fn default_slots(inventory: &Inventory) -> usize {
    let per_layer = inventory.source().catalog().layers().map(<[_]>::len).max().unwrap_or(1);
    let one_token = WIDEST_ROUTE.min(per_layer.div_ceil(2).max(2));
    (DEFAULT_BYTES / inventory.largest()).max(one_token).min(2 * per_layer)
}

impl Ring {
    pub fn new(buffers: impl IntoIterator<Item = DeviceBuffer>) -> Result<Self> {
        let slot = |mut buffer: DeviceBuffer| {
            let anchor = Arc::new(buffer.split_front(0)?);
            let target = Some(Transfer::new(buffer));
            Ok(Slot { target, anchor, expert: None, arrival: None, users: 0, readers: Vec::new() })
        };
        let slots: Vec<Slot> = buffers.into_iter().map(slot).collect::<Result<_>>()?;
        Ok(Self { idle: slots.len(), slots, resident: HashMap::new(), next: 0 })
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Claims a slot for each of `experts`, which are distinct, or none at all.
    pub fn claim(&mut self, experts: &[usize]) -> Result<Claim> {
        if experts.len() > self.len() {
            return Err(Error::RingTooSmall { misses: experts.len(), slots: self.len() });
        }
        let in_use = |expert| self.resident.get(expert).is_some_and(|&at| self.slots[at].users > 0);
        if experts.iter().filter(|expert| !in_use(expert)).count() > self.idle {
            return Err(Error::Busy("live leases hold the ring's slots"));
        }
        let mut claim = Claim::default();
        // Those already here first, so that they are not overwritten to make room for the others.
        for &expert in experts {
            if let Some(&slot) = self.resident.get(&expert) {
                self.take(slot, expert, &mut claim);
                claim.arrivals.extend(self.slots[slot].arrival.clone());
            }
        }
        for &expert in experts {
            while !claim.slots.contains_key(&expert) {
                let slot = self.next;
                self.next = (slot + 1) % self.len();
                let state = &mut self.slots[slot];
                if state.users == 0
                    && let Some(target) = state.target.take()
                {
                    state.expert.take().map(|old| self.resident.remove(&old));
                    claim.readers.extend(state.readers.iter().cloned());
                    claim.vacancies.push(Vacancy { slot, expert, target });
                    self.take(slot, expert, &mut claim);
                }
            }
        }
        claim.arrivals.dedup();
        claim.readers.dedup();
        Ok(claim)
    }

    /// Takes back slots that were to be filled. Without an `arrival` they hold nothing.
    pub fn restore(&mut self, vacancies: Vec<Vacancy>, arrival: Option<&Hold>) {
        for Vacancy { slot, expert, target } in vacancies {
            let state = &mut self.slots[slot];
            state.target = Some(target);
            state.arrival = arrival.cloned();
            if arrival.is_some() {
                state.readers.clear();
                // Two threads may have fetched one expert at once. The first is the one to share.
                state.expert =
                    (*self.resident.entry(expert).or_insert(slot) == slot).then_some(expert);
            }
        }
    }

    /// Ends a claim. The slots are not written again before `reader` has passed.
    pub fn release(&mut self, slots: impl IntoIterator<Item = usize>, reader: Option<&Hold>) {
        for slot in slots {
            let state = &mut self.slots[slot];
            if let Some(reader) = reader {
                state.readers.retain(|earlier| !earlier.is_released());
                state.readers.push(reader.clone());
            }
            state.users -= 1;
            self.idle += usize::from(state.users == 0);
        }
    }

    fn take(&mut self, slot: usize, expert: usize, claim: &mut Claim) {
        let state = &mut self.slots[slot];
        self.idle -= usize::from(state.users == 0);
        state.users += 1;
        claim.slots.insert(expert, Claimed { slot, anchor: state.anchor.clone() });
    }
}
