//! The cache's slots, in extents that are taken from the driver and given back whole.
//!
//! | Layout | An extent is | Which can be given back |
//! |---|---|---|
//! | no banks | an allocation | any |
//! | mapped banks | the next pages of a bank's arrays | the last of a bank |
//! | plain banks | a ring, and all slots of the banks that use it | any that nobody has a handle on |

use std::{collections::BTreeSet, iter, mem, ops::Range, sync::Arc};

use hostpin_hal::{Backend, DeviceBuffer, DeviceKind, Transfer};

use super::{Allocator, Classes, SlotAddress, allocator::SlotMemory, rings::RingKind};
use crate::{
    Config, Result,
    ladder::Ladder,
    pins::Ram,
    store::placement::{Role, SlotId},
};

/// A cache has about this many extents, so that shrinking it rewrites little.
const EXTENTS: u64 = 16;
/// Mapped banks have more, since theirs need not be long enough to lend.
const MAPPED_EXTENTS: u64 = 128;
/// No extent is so small that the driver's rounding up wastes much.
const MIN_EXTENT: u64 = 64 << 20;
const MAX_EXTENT: u64 = 1 << 30;
/// Left free beyond the reserve, so that a driver's small overheads need no second pass.
pub(in crate::store) const SLACK: u64 = 32 << 20;

pub(in crate::store) struct Vram {
    /// The VRAM that the classes divide.
    pub budget: u64,
    allocator: Allocator,
    classes: Arc<Classes>,
    /// In the order in which they were made.
    extents: Vec<Vec<SlotInfo>>,
    /// The slots that the state has not been given yet.
    new_slots: Vec<NewSlot>,
    /// By class: the slots that are to lie together, for loans.
    lendable: Vec<usize>,
    free_ids: Vec<SlotId>,
    next_id: usize,
}

/// A slot's class and role. Here only a lendable slot counts as mirrored.
type Kind = (usize, Role);

#[derive(Clone, Copy)]
struct SlotInfo {
    id: SlotId,
    class: usize,
    role: Role,
    /// In the first array.
    address: u64,
}

pub(in crate::store) struct NewSlot {
    pub id: SlotId,
    pub class: usize,
    pub role: Role,
    pub buffer: Transfer<DeviceBuffer>,
    /// One, or one for each class if the banks share the slot.
    pub addresses: Vec<SlotAddress>,
}

/// The VRAM that the cache may take, given what is `free` and must stay so.
pub(in crate::store) fn room(free: u64, reserve: u64) -> u64 {
    free.saturating_sub(reserve).saturating_sub(SLACK)
}

/// The same for any `kind` of device. `free` is a card's VRAM, and RAM on other devices.
pub(in crate::store) fn room_on(kind: DeviceKind, free: u64, reserve: u64, ram_left: u64) -> u64 {
    match kind {
        DeviceKind::Host => free,
        DeviceKind::Integrated => free.saturating_sub(reserve).min(ram_left),
        _ => room(free, reserve),
    }
}

/// By how much a cache on `backend` could grow now, with `ram_left` of the RAM budget.
pub(in crate::store) fn cache_room(
    backend: &Arc<dyn Backend>,
    config: &Config,
    ram_left: u64,
) -> Result<u64> {
    let kind = backend.info().kind;
    let free = match kind {
        DeviceKind::Discrete => backend.free_vram()?.usable_bytes(),
        _ => Ram::read(backend.clone(), config)?.room,
    };
    Ok(room_on(kind, free, config.vram_reserve, ram_left))
}

/// What the cache must give back for `reserve` to be free, if anything.
pub(in crate::store) fn deficit(free: u64, reserve: u64) -> Option<u64> {
    (free < reserve).then(|| (reserve - free).saturating_add(SLACK))
}

impl Vram {
    pub fn new(allocator: Allocator, classes: Arc<Classes>) -> Self {
        let lendable = vec![0; classes.len()];
        let (extents, new_slots, free_ids) = Default::default();
        Self { budget: 0, allocator, classes, extents, new_slots, lendable, free_ids, next_id: 0 }
    }

    pub fn allocator(&self) -> &Allocator {
        &self.allocator
    }

    /// The slots that were made since the last call, for the state to own.
    pub fn take_new_slots(&mut self) -> Vec<NewSlot> {
        mem::take(&mut self.new_slots)
    }

    pub fn set_lendable(&mut self, slots: Vec<usize>) {
        self.lendable = slots;
    }

    /// The slots of each class in a cache of the budget.
    pub fn divide(&self, hottest_first: &[usize]) -> Vec<usize> {
        // A plain bank cannot follow its use, so it has at least half of an even share.
        let cached = (self.budget as f64 / self.classes.max_bytes() as f64).min(1.0);
        let share = if self.allocator.has_plain_banks() { cached / 2.0 } else { 0.0 };
        let floor = |(class, &lendable): (usize, &usize)| {
            lendable.max((self.classes.max_slots(class) as f64 * share).ceil() as usize)
        };
        let floors: Vec<usize> = self.lendable.iter().enumerate().map(floor).collect();
        self.classes.divide(self.budget, &floors, hottest_first)
    }

    /// The cache slots of each class.
    pub fn slots(&self) -> Vec<usize> {
        self.count(|role| role != Role::Ring)
    }

    /// The cache slots of each class that lie together for loans.
    pub fn lendable_slots(&self) -> Vec<usize> {
        self.count(|role| role == Role::Mirrored)
    }

    /// The slots of the shortest ring.
    pub fn ring_slots(&self) -> usize {
        let counts = self.count(|role| role == Role::Ring);
        counts[..self.classes.ring_count()].iter().copied().min().unwrap_or(0)
    }

    pub fn ring_bytes(&self) -> u64 {
        match self.classes.rings.kind {
            RingKind::PerBank => self.classes.bytes(&self.count(|role| role == Role::Ring)),
            _ => (self.ring_slots() * self.classes.rings.slot_bytes) as u64,
        }
    }

    pub fn cache_bytes(&self) -> u64 {
        self.classes.bytes(&self.slots())
    }

    /// The extents that hold the cache.
    pub fn segments(&self) -> usize {
        self.extents.iter().filter(|it| it.iter().any(|slot| slot.role != Role::Ring)).count()
    }

    pub fn cache_slots(&self) -> impl Iterator<Item = SlotId> {
        self.extents.iter().flatten().filter(|slot| slot.role != Role::Ring).map(|slot| slot.id)
    }

    /// The slots for a loan of at least `bytes`, and their addresses. The lendable slots are lent
    /// first, and each extent from its end.
    pub fn slots_to_lend(&self, bytes: u64) -> (BTreeSet<SlotId>, Vec<Range<u64>>) {
        let newest_first = self.extents.iter().enumerate().rev();
        let all = newest_first.flat_map(|(extent, it)| it.iter().rev().map(move |it| (extent, it)));
        let with_role = |role| all.clone().filter(move |(_, slot)| slot.role == role);
        let (mut ids, mut pieces, mut lent) = (BTreeSet::new(), Vec::new(), 0);
        for (extent, slot) in with_role(Role::Mirrored).chain(with_role(Role::Cache)) {
            if lent >= bytes {
                break;
            }
            lent += self.classes.slot_bytes(slot.class) as u64;
            ids.insert(slot.id);
            pieces.extend(self.ranges(extent, slot));
        }
        pieces.sort_by_key(|(_, range)| range.start);
        let runs = pieces.chunk_by(|(a, first), (b, next)| a == b && first.end == next.start);
        (ids, runs.map(|run| run[0].1.start..run[run.len() - 1].1.end).collect())
    }

    /// The slots of the extents that must go for each class to reach its target, but for extents
    /// that a `blocked` slot or a handle holds. Also the cache slots that each class then has left.
    pub fn surplus(
        &self,
        targets: &[usize],
        blocked: &BTreeSet<SlotId>,
    ) -> (BTreeSet<SlotId>, Vec<usize>) {
        let lendable = self.lendable_slots();
        // The lendable slots come first, so another number of them takes a fresh start.
        let restarts = |class: usize| lendable[class] != self.lendable[class].min(targets[class]);
        let all_restart = !self.classes.are_banks() && (0..targets.len()).any(restarts);
        let mut held = self.slots();
        let mut is_stuck = vec![false; targets.len()];
        let mut surplus = BTreeSet::new();
        for extent in self.extents.iter().rev() {
            let SlotInfo { class, role, .. } = extent[0];
            let must_go = if self.allocator.has_plain_banks() {
                let mut banks = self.classes.users_of_ring(class);
                let has_no_handle = |class| Arc::strong_count(self.allocator.bank(class)) == 1;
                banks.clone().all(has_no_handle) && banks.any(|it| held[it] != targets[it])
            } else {
                let is_over = role == Role::Cache && held[class] > targets[class];
                is_over || role != Role::Ring && (all_restart || restarts(class))
            };
            if !must_go || is_stuck[class] || extent.iter().any(|slot| blocked.contains(&slot.id)) {
                is_stuck[class] = self.classes.are_banks();
                continue;
            }
            for slot in extent {
                held[slot.class] -= usize::from(slot.role != Role::Ring);
                surplus.insert(slot.id);
            }
        }
        (surplus, held)
    }

    /// Forgets the extents of a [`surplus`](Self::surplus). Their memory goes with their buffers.
    pub fn remove(&mut self, surplus: &BTreeSet<SlotId>) {
        self.extents.retain(|extent| !surplus.contains(&extent[0].id));
        self.new_slots.retain(|slot| !surplus.contains(&slot.id));
        self.free_ids.extend(surplus);
    }

    /// Makes the rings that are missing, and then slots towards `targets`, within the budget. False
    /// if the driver refused some. After an error too, there may be new slots to take.
    pub fn grow(&mut self, targets: &[usize]) -> Result<bool> {
        let (held, held_lendable) = (self.slots(), self.lendable_slots());
        let mut left = self.budget.saturating_sub(self.cache_bytes());
        let (mut missing, mut lendable) = (Vec::new(), Vec::new());
        for class in 0..targets.len() {
            let bytes = self.classes.slot_bytes(class) as u64;
            let count = targets[class].saturating_sub(held[class]).min((left / bytes) as usize);
            left -= count as u64 * bytes;
            missing.push(count);
            lendable.push(self.lendable[class].saturating_sub(held_lendable[class]).min(count));
        }

        let mut is_granted = true;
        let ring_slots = self.count(|role| role == Role::Ring);
        for ring in (0..self.classes.ring_count()).filter(|&ring| ring_slots[ring] == 0) {
            is_granted &= match self.allocator.has_plain_banks() {
                true => self.add_plain_banks(ring, missing.clone(), &lendable)?,
                false => self.add_ring(ring)?,
            };
        }
        if self.allocator.has_plain_banks() {
            return Ok(is_granted);
        }
        // One extent for all classes where that can be, so that a loan is one range.
        let of_class = |class: usize| iter::repeat_n((class, Role::Mirrored), lendable[class]);
        let kinds = Vec::from_iter((0..targets.len()).flat_map(of_class));
        let are_banks = self.classes.are_banks();
        for kinds in kinds.chunk_by(|a, b| !are_banks || a == b) {
            is_granted &= self.add_extents(kinds)?;
        }
        let rest = missing.iter().zip(lendable).map(|(all, lendable)| all - lendable).collect();
        Ok(self.add_cache_slots(targets, rest)? && is_granted)
    }

    fn count(&self, has_role: impl Fn(Role) -> bool) -> Vec<usize> {
        let mut counts = vec![0; self.classes.len()];
        for slot in self.extents.iter().flatten().filter(|slot| has_role(slot.role)) {
            counts[slot.class] += 1;
        }
        counts
    }

    /// A slot's addresses in each array, with a key that is the same within one range of the driver.
    fn ranges(&self, extent: usize, slot: &SlotInfo) -> Vec<((usize, usize), Range<u64>)> {
        let strides = &self.classes.layout(slot.class).strides;
        if !self.classes.are_banks() {
            return vec![((extent, 0), slot.address..slot.address + strides[0] as u64)];
        }
        let addresses = &self.allocator.bank(slot.class).addresses;
        let number = (slot.address - addresses[0]) / strides[0] as u64;
        let range = |(array, &stride): (usize, &usize)| {
            let start = addresses[array] + number * stride as u64;
            ((slot.class, array), start..start + stride as u64)
        };
        strides.iter().enumerate().map(range).collect()
    }

    fn add_ring(&mut self, ring: usize) -> Result<bool> {
        let rings = self.classes.rings;
        let RingKind::SharedPages { unit, units, .. } = rings.kind else {
            return self.add_extents(&vec![(ring, Role::Ring); rings.slots]);
        };
        for position in 0..rings.slots {
            let Some(slot) = self.allocator.shared_ring_slot(position, unit, units)? else {
                return Ok(false);
            };
            self.record(&[(ring, Role::Ring)], vec![slot]);
        }
        Ok(true)
    }

    /// Adds a ring and so many `slots` of the banks that use it, or as many as the driver grants in
    /// one allocation.
    fn add_plain_banks(
        &mut self,
        ring: usize,
        mut slots: Vec<usize>,
        lendable: &[usize],
    ) -> Result<bool> {
        let (mut ring_slots, mut is_granted) = (self.classes.rings.slots, true);
        while ring_slots > 0 {
            let mut kinds = vec![(ring, Role::Ring); ring_slots];
            for class in self.classes.users_of_ring(ring) {
                let role = |at| if at < lendable[class] { Role::Mirrored } else { Role::Cache };
                kinds.extend((0..slots[class]).map(|at| (class, role(at))));
            }
            if self.add_extent(&kinds)? {
                break;
            } else if kinds.len() == ring_slots {
                ring_slots = ring_slots * 15 / 16;
            }
            for slots in &mut slots {
                *slots = *slots * 15 / 16;
            }
            is_granted = false;
        }
        Ok(is_granted)
    }

    /// The classes take turns, so that all of them fall short alike if the driver refuses.
    fn add_cache_slots(&mut self, targets: &[usize], mut missing: Vec<usize>) -> Result<bool> {
        let extents = if self.allocator.has_mapped_banks() { MAPPED_EXTENTS } else { EXTENTS };
        let usual = (self.classes.bytes(targets) / extents).clamp(MIN_EXTENT, MAX_EXTENT);
        let extent =
            usual.min(self.allocator.max_unwatched_bytes()).min(self.allocator.max_bytes());
        let mut is_granted = true;
        loop {
            let share = |class: usize| missing[class] as f64 / targets[class] as f64;
            let short = (0..targets.len()).filter(|&class| missing[class] > 0);
            let Some(class) = short.max_by(|&a, &b| share(a).total_cmp(&share(b))) else {
                return Ok(is_granted);
            };
            let count = missing[class].min(extent as usize / self.classes.slot_bytes(class)).max(1);
            missing[class] -= count;
            if !self.add_extents(&vec![(class, Role::Cache); count])? {
                (missing[class], is_granted) = (0, false);
            }
        }
    }

    /// Adds slots of `kinds` in one extent, or in smaller ones if need be. False if not all were
    /// granted.
    fn add_extents(&mut self, kinds: &[Kind]) -> Result<bool> {
        let sizes = Vec::from_iter(kinds.iter().map(|kind| self.classes.slot_bytes(kind.0)));
        let mut ladder =
            Ladder::new(self.allocator.max_bytes().try_into().unwrap_or(usize::MAX), 0);
        while let Some(run) = ladder.next(&sizes) {
            if self.add_extent(&kinds[run.units.clone()])? {
                ladder.pass(&run);
            } else if !ladder.step_down(&run) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn add_extent(&mut self, kinds: &[Kind]) -> Result<bool> {
        let ring_slots = kinds.iter().filter(|(_, role)| *role == Role::Ring).count();
        let classes = Vec::from_iter(kinds.iter().map(|&(class, _)| class));
        let slots = self.allocator.extent(ring_slots, &classes)?;
        Ok(slots.map(|slots| self.record(kinds, slots)).is_some())
    }

    /// Numbers the slots of a new extent.
    fn record(&mut self, kinds: &[Kind], slots: Vec<SlotMemory>) {
        let mut extent = Vec::with_capacity(kinds.len());
        for (&(class, role), (buffer, addresses)) in kinds.iter().zip(slots) {
            let id = self.free_ids.pop().unwrap_or(SlotId(self.next_id));
            self.next_id = self.next_id.max(id.0 + 1);
            extent.push(SlotInfo { id, class, role, address: addresses[0].address });
            self.new_slots.push(NewSlot {
                id,
                class,
                role,
                buffer: Transfer::new(buffer),
                addresses,
            });
        }
        self.extents.push(extent);
    }
}
