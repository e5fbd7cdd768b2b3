//! The transitions of leases and fetches, and of the uploads that they and swaps call for.

use std::mem;

use super::{CellId, Expert, ExpertState, PageIn, Passed, Place, Placement, Role, Search, SlotId};
use crate::{Result, Tier};

/// More experts than any model routes one token to in one layer.
pub(in crate::store) const WIDEST_ROUTE: usize = 16;
/// Tokens for which an expert that could not be read is kept out of the cache.
const BACK_OFF_TOKENS: u64 = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum Need {
    Now,
    /// A prefetch.
    Soon,
}

/// An upload to make. It uses its slot and cell until its [`ends`](Self::ends) have passed.
#[derive(Clone, Copy, Debug)]
pub(in crate::store) struct Load {
    pub expert: usize,
    pub slot: SlotId,
    /// Without one, the expert is read from the source.
    pub cell: Option<CellId>,
    /// The cell in which bytes from the source stay in RAM.
    pub page_in: Option<PageIn>,
}

/// A slot for each expert of a request, which the request now uses.
pub(in crate::store) struct Claim {
    pub slots: Vec<SlotId>,
    /// Where each expert was found.
    pub tiers: Vec<Tier>,
    pub loads: Vec<Load>,
}

impl Load {
    pub fn ends(&self) -> [Passed; 2] {
        [Passed::Arrived(self.slot), Passed::Left(Place::of(self.cell))]
    }
}

/// The most distinct experts that a token can use, of the `held` ones among `all` of a layer, and
/// not be a batch. One token may well use all of the few that a rank holds.
pub(super) fn widest_token(held: usize, all: usize) -> usize {
    let one_token = held.div_ceil(2).clamp(WIDEST_ROUTE / 2, WIDEST_ROUTE).min(all.div_ceil(2));
    one_token.max(held / 3)
}

impl Placement {
    /// A cell that has to be waited for before `experts` can be leased.
    pub fn unwritten(&self, experts: &[usize]) -> Option<CellId> {
        experts.iter().find_map(|&expert| {
            let cell = self.experts[expert].cell;
            cell.filter(|&cell| !self.is_cached(expert) && self.cells[cell].is_writing)
        })
    }

    /// The same for a claim, which needs no cell of experts that are on their way or in the ring.
    pub fn unwritten_misses(&self, experts: &[usize]) -> Option<CellId> {
        let is_miss = |it: &Expert| it.state.readable().is_none() && it.in_ring.is_none();
        let mut misses = experts.iter().filter(|&&expert| is_miss(&self.experts[expert]));
        misses.find_map(|&expert| self.unwritten(&[expert]))
    }

    /// Whether a [`lease`](Self::lease) would find the expert in a slot.
    pub fn is_cached(&self, expert: usize) -> bool {
        matches!(self.experts[expert].state, ExpertState::Cached(_))
    }

    pub fn any_is_arriving(&self, experts: &[usize]) -> bool {
        experts.iter().any(|&expert| matches!(self.experts[expert].state, ExpertState::Arriving(_)))
    }

    /// Becomes a user of the fastest place that has all of the expert's bytes now.
    pub fn lease(&mut self, expert: usize) -> (Place, Tier) {
        self.use_in_token(expert);
        if let ExpertState::Cached(slot) = self.experts[expert].state {
            self.slots[slot].users += 1;
            return (Place::Slot(slot), self.look_up(expert, Need::Now));
        }
        (Place::of(self.use_cell(expert)), self.host_tier(expert))
    }

    /// Finds every one of `experts` a slot, or changes nothing.
    pub fn claim(&mut self, experts: &[usize], need: Need) -> Result<Claim> {
        let is_miss = |&expert: &usize| self.experts[expert].state.readable().is_none();
        let mut misses: Vec<usize> = experts.iter().copied().filter(is_miss).collect();
        misses.sort_unstable();
        misses.dedup();
        self.check_rings(&misses)?;
        match need {
            Need::Now => experts.iter().for_each(|&expert| self.use_in_token(expert)),
            Need::Soon => self.token.is_batch |= self.are_too_many(&misses),
        }

        // The hits come first, so that none is overwritten to make room for the others.
        let mut slots = Vec::with_capacity(experts.len());
        let mut tiers = Vec::with_capacity(experts.len());
        for &expert in experts {
            tiers.push(self.look_up(expert, need));
            let found = self.experts[expert].state.readable().or(self.experts[expert].in_ring);
            slots.push(found.inspect(|&slot| self.use_slot(slot)));
        }
        misses.retain(|&expert| self.experts[expert].in_ring.is_none());
        let mut loads = Vec::with_capacity(misses.len());
        for &expert in &misses {
            let page_in = self.begin_page_in(expert);
            let slot = self.admit(expert).unwrap_or_else(|| self.next_ring_slot(expert));
            self.experts[expert].came_from = (need == Need::Soon).then(|| self.host_tier(expert));
            self.use_slot(slot);
            loads.push(Load { page_in, ..self.load(expert, slot) });
        }

        // A repeat is a user of its own.
        let mut is_first = vec![true; misses.len()];
        let slot_of = |(found, expert): (Option<SlotId>, &usize)| {
            found.unwrap_or_else(|| {
                let at = misses.partition_point(|other| other < expert);
                if !mem::take(&mut is_first[at]) {
                    self.use_slot(loads[at].slot);
                }
                loads[at].slot
            })
        };
        let slots = slots.into_iter().zip(experts).map(slot_of).collect();
        Ok(Claim { slots, tiers, loads })
    }

    /// Counts uses, once their request has succeeded. So trying again heats nothing twice.
    pub fn count(&mut self, expert: usize, uses: u32) {
        self.experts[expert].uses += u64::from(uses);
        self.heat.touch(expert, uses);
        if self.is_on_file(expert) {
            self.used_on_file.insert(expert);
        }
    }

    /// Keeps the rest of this token from evicting anything.
    pub fn mark_batch(&mut self) {
        self.token.is_batch = true;
    }

    /// Whether an expert waits for a slot that it was promised, or a slot for an expert.
    pub fn has_slots_to_fill(&self) -> bool {
        !self.promised.is_empty() || self.classes.iter().any(|class| !class.vacant.is_empty())
    }

    /// The slots that are promised and not yet being filled.
    pub fn promised_slots(&self) -> Vec<SlotId> {
        self.promised.iter().filter_map(|&expert| self.experts[expert].state.slot()).collect()
    }

    /// Begins to fill the promised slots that have no users, for as long as `takes` agrees.
    pub fn fill_promised(&mut self, mut takes: impl FnMut(usize, Tier) -> bool) -> Vec<Load> {
        self.promise_vacancies();
        let ready = self.promised.iter().filter_map(|&expert| {
            let slot = self.idle_promise(expert)?;
            let can_be_read =
                !self.experts[expert].is_backing_off && self.unwritten(&[expert]).is_none();
            can_be_read.then_some((expert, slot))
        });
        let chosen: Vec<_> = ready.take_while(|&(it, _)| takes(it, self.host_tier(it))).collect();
        chosen.into_iter().map(|(expert, slot)| self.load(expert, slot)).collect()
    }

    /// The upload is enqueued. True if that makes a swap.
    pub fn sent(&mut self, &Load { expert, slot, page_in, .. }: &Load) -> bool {
        if let Some(page_in) = page_in {
            self.paged_in(page_in, true);
        }
        if self.slots[slot].role == Role::Ring {
            self.enter_ring(expert, slot);
        } else if self.experts[expert].state == ExpertState::Filling(slot) {
            self.set_state(expert, ExpertState::Arriving(slot));
        }
        mem::take(&mut self.slots[slot].is_swapping)
    }

    /// The upload failed, and is tried again in the background: much later if the source is the
    /// cause. A slot that was taken from another expert for this does not wait that long.
    pub fn not_sent(&mut self, &Load { expert, slot, page_in, .. }: &Load, is_unreadable: bool) {
        if let Some(page_in) = page_in {
            self.paged_in(page_in, false);
        }
        self.experts[expert].came_from = None;
        if is_unreadable {
            self.back_off(expert);
        }
        if self.slots[slot].role == Role::Ring {
            self.slots[slot].is_suspect = true;
        } else if is_unreadable && self.slots[slot].is_swapping {
            self.evict(slot);
            self.classes[self.slots[slot].class].vacant.push(slot);
        } else {
            self.set_state(expert, ExpertState::Promised(slot));
        }
    }

    /// Keeps an expert that could not be read from being tried again for a while.
    pub fn back_off(&mut self, expert: usize) {
        if !mem::replace(&mut self.experts[expert].is_backing_off, true) {
            self.backing_off.push((expert, self.token.number + BACK_OFF_TOKENS));
            self.note_change(expert);
        }
    }

    /// Adds a user to a slot that a request has claimed, so that no other request takes it.
    pub fn use_slot(&mut self, slot: SlotId) {
        let slot = &mut self.slots[slot];
        slot.users += 1;
        slot.claims += u32::from(slot.role == Role::Ring);
    }

    /// Removes a user that [`use_slot`](Self::use_slot) added, and that has enqueued no work.
    pub fn leave_slot(&mut self, slot: SlotId) {
        let slot = &mut self.slots[slot];
        slot.users -= 1;
        slot.claims -= u32::from(slot.role == Role::Ring);
    }

    /// The tier that a lookup counts for.
    fn look_up(&mut self, expert: usize, need: Need) -> Tier {
        let came_from = self.experts[expert].came_from.take_if(|_| need == Need::Now);
        came_from.unwrap_or_else(|| self.tier(expert))
    }

    fn use_in_token(&mut self, expert: usize) {
        let expert = &mut self.experts[expert];
        if mem::replace(&mut expert.last_token, self.token.number) != self.token.number {
            let room = &mut self.token.room[expert.layer];
            self.token.is_batch |= *room == 0;
            *room = room.saturating_sub(1);
        }
    }

    /// Whether sorted, distinct `experts` alone would make a token a batch.
    fn are_too_many(&self, experts: &[usize]) -> bool {
        let layer = |expert: usize| self.experts[expert].layer;
        let mut layers = experts.chunk_by(|&a, &b| layer(a) == layer(b));
        layers.any(|run| run.len() > self.token.room_at_first[layer(run[0])])
    }

    fn use_cell(&mut self, expert: usize) -> Option<CellId> {
        self.experts[expert].cell.inspect(|&cell| self.cells[cell].users += 1)
    }

    fn load(&mut self, expert: usize, slot: SlotId) -> Load {
        self.slots[slot].users += 1;
        if self.slots[slot].role != Role::Ring {
            self.set_state(expert, ExpertState::Filling(slot));
        }
        Load { expert, slot, cell: self.use_cell(expert), page_in: None }
    }

    fn idle_promise(&self, expert: usize) -> Option<SlotId> {
        match self.experts[expert].state {
            ExpertState::Promised(slot) if self.slots[slot].users == 0 => Some(slot),
            _ => None,
        }
    }

    /// What a miss adds to its count, which lacks the lookup under way, to get its score.
    pub(super) fn miss_bonus(&self) -> f32 {
        // One use of the margin pays for a swap's upload, which a miss makes anyway.
        1.0 - (self.policy.margin - 1.0).max(0.0)
    }

    /// The cache slot that a miss may keep.
    fn admit(&mut self, expert: usize) -> Option<SlotId> {
        if self.wants_slot(expert) && !self.token.is_batch {
            self.displace(expert, self.heat.count(expert) + self.miss_bonus());
        }
        self.idle_promise(expert)
    }

    /// Gives each vacant slot to the hottest expert that has none.
    fn promise_vacancies(&mut self) {
        for class in 0..self.classes.len() {
            let vacancies = self.classes[class].vacant.len();
            if vacancies == 0 {
                continue;
            }
            for expert in self.heat.best(class, Search::HottestOutside, vacancies, |_| true) {
                if let Some(slot) = self.classes[class].vacant.pop() {
                    self.promise(expert, slot);
                }
            }
        }
    }
}
