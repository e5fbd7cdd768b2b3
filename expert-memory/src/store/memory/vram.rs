//! Device slots, in extents that are taken from the driver and given back whole.
//!
//! | Layout | An extent is | Which can be given back |
//! |---|---|---|
//! | no banks | an allocation | any |
//! | mapped banks | the next pages of a bank's addresses | the last of a bank |
//! | plain banks | a whole bank, its ring too | any that nobody has a handle on; it then moves |

use std::{collections::BTreeSet, iter, sync::Arc};

use hostpin_hal::{self as hal, Backend, DeviceBuffer, DeviceSpace, Queue, Transfer};

use super::Classes;
use crate::{
    Result,
    ladder::Ladder,
    pins::Ram,
    store::placement::{Role, SlotId},
};

/// A cache has about this many extents, so that shrinking it rewrites little,
const EXTENTS: u64 = 16;
/// but none so small that the driver's rounding up wastes much,
const MIN_EXTENT: u64 = 64 << 20;
const MAX_EXTENT: u64 = 1 << 30;

pub(in crate::store) struct Vram {
    backend: Arc<dyn Backend>,
    queue: Queue,
    classes: Arc<Classes>,
    /// The host's RAM, where that is what the device's memory is.
    ram: Option<Ram>,
    /// By class, if the banks are mapped.
    spaces: Vec<DeviceSpace>,
    /// By class, if there are banks. An engine's handle on a bank is a clone.
    banks: Vec<Arc<BankShape>>,
    /// In the order in which they were made.
    extents: Vec<Vec<(SlotId, Kind)>>,
    /// By class: the slots that are to lie together, for loans.
    lendable: Vec<usize>,
    free_ids: Vec<SlotId>,
    ids: usize,
}

#[derive(Clone, Copy, Default)]
pub(in crate::store) struct BankShape {
    pub address: u64,
    pub stride: usize,
    pub slots: usize,
    pub is_mapped: bool,
}

/// A slot's class and role. Here only a lendable slot counts as mirrored.
type Kind = (usize, Role);

pub(in crate::store) struct CacheSlot {
    pub id: SlotId,
    pub bytes: u64,
    /// Neighbours with the same piece are one range to the driver.
    pub piece: usize,
}

pub(in crate::store) struct NewSlot {
    pub id: SlotId,
    pub class: usize,
    pub role: Role,
    /// Its place in its bank.
    pub number: Option<u32>,
    pub memory: DeviceBuffer,
}

impl Vram {
    /// Takes no VRAM yet.
    pub fn new(
        backend: &Arc<dyn Backend>,
        queue: Queue,
        classes: Arc<Classes>,
        ram: Option<Ram>,
    ) -> Result<Self> {
        let (mut spaces, mut banks) = (Vec::new(), Vec::new());
        let maps_pages = classes.are_banks()
            && match backend.device_page_size() {
                Err(hal::Error::Unsupported(_)) => false,
                page => page.map(|_| true)?,
            };
        for class in (0..classes.len()).filter(|_| classes.are_banks()) {
            let mut bank = BankShape { stride: classes.stride(class), ..Default::default() };
            if maps_pages {
                let card = (backend.info().total_bytes / bank.stride as u64) as usize;
                let most = classes.most_slots(class);
                bank.slots =
                    classes.ring_slots() + if ram.is_some() { most } else { most.min(card) };
                let space = DeviceSpace::reserve(backend, bank.slots * bank.stride)?;
                (bank.address, bank.is_mapped) = (space.address(), true);
                spaces.push(space);
            }
            banks.push(Arc::new(bank));
        }
        Ok(Self {
            backend: backend.clone(),
            queue,
            lendable: vec![0; classes.len()],
            classes,
            ram,
            spaces,
            banks,
            extents: Vec::new(),
            free_ids: Vec::new(),
            ids: 0,
        })
    }

    /// A handle on a class's bank.
    pub fn bank(&self, class: usize) -> Arc<BankShape> {
        self.banks[class].clone()
    }

    /// Whether a change of size would move the banks.
    pub fn has_plain_banks(&self) -> bool {
        self.classes.are_banks() && self.spaces.is_empty()
    }

    pub fn set_lendable(&mut self, slots: Vec<usize>) {
        self.lendable = slots;
    }

    /// The slots of each class in a cache of `budget`.
    pub fn divide(&self, budget: u64, hottest_first: &[usize]) -> Vec<usize> {
        // A plain bank cannot follow its use, so it has at least half of an even share.
        let cached = (budget as f64 / self.classes.most_bytes() as f64).min(1.0);
        let share = if self.has_plain_banks() { cached / 2.0 } else { 0.0 };
        let floor = |(class, &lendable): (usize, &usize)| {
            lendable.max((self.classes.most_slots(class) as f64 * share).ceil() as usize)
        };
        let floors: Vec<usize> = self.lendable.iter().enumerate().map(floor).collect();
        self.classes.divide(budget, &floors, hottest_first)
    }

    /// The cache slots of each class.
    pub fn slots(&self) -> Vec<usize> {
        self.count(|role| role != Role::Ring)
    }

    /// Those of them that lie together for loans.
    pub fn lendable_slots(&self) -> Vec<usize> {
        self.count(|role| role == Role::Mirrored)
    }

    /// The slots of each ring.
    pub fn ring_slots(&self) -> Vec<usize> {
        self.count(|role| role == Role::Ring)[..self.classes.rings()].to_vec()
    }

    pub fn cache_bytes(&self) -> u64 {
        self.classes.bytes(&self.slots())
    }

    /// The extents that hold the cache.
    pub fn segments(&self) -> usize {
        self.extents.iter().filter(|it| it.iter().any(|(_, kind)| kind.1 != Role::Ring)).count()
    }

    /// The cache slots in the order in which they are lent: the lendable ones first, and each
    /// extent from its end.
    pub fn lending_order(&self) -> impl Iterator<Item = CacheSlot> {
        let with_role = move |wanted: Role| {
            self.extents.iter().enumerate().rev().flat_map(move |(extent, slots)| {
                let slots = slots.iter().rev().filter(move |(_, kind)| kind.1 == wanted);
                slots.map(move |&(id, (class, _))| CacheSlot {
                    id,
                    bytes: self.classes.stride(class) as u64,
                    piece: if self.classes.are_banks() { class } else { extent },
                })
            })
        };
        with_role(Role::Mirrored).chain(with_role(Role::Cache))
    }

    /// The slots of the extents that must go for each class to reach its target, but for those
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
            let (class, role) = extent[0].1;
            let must_go = if self.has_plain_banks() {
                held[class] != targets[class] && Arc::strong_count(&self.banks[class]) == 1
            } else {
                let is_over = role == Role::Cache && held[class] > targets[class];
                is_over || role != Role::Ring && (all_restart || restarts(class))
            };
            if !must_go || is_stuck[class] || extent.iter().any(|(id, _)| blocked.contains(id)) {
                is_stuck[class] = self.classes.are_banks();
                continue;
            }
            for &(id, (class, role)) in extent {
                held[class] -= usize::from(role != Role::Ring);
                surplus.insert(id);
            }
        }
        (surplus, held)
    }

    /// Forgets the extents of a [`surplus`](Self::surplus). Their memory goes with its buffers.
    pub fn remove(&mut self, surplus: &[SlotId]) {
        let gone: BTreeSet<SlotId> = surplus.iter().copied().collect();
        self.extents.retain(|extent| !gone.contains(&extent[0].0));
        self.free_ids.extend(gone);
    }

    /// Makes the rings if they are missing, and then slots towards `targets`, within `budget` and
    /// as far as the driver grants them. After an error too, `made` has all that is new.
    pub fn grow(&mut self, targets: &[usize], budget: u64, made: &mut Vec<NewSlot>) -> Result<()> {
        let held = self.slots();
        let mut left = budget.saturating_sub(self.cache_bytes());
        let mut missing = Vec::new();
        for class in 0..targets.len() {
            let stride = self.classes.stride(class) as u64;
            let count = (targets[class].saturating_sub(held[class]) as u64).min(left / stride);
            left -= count * stride;
            missing.push(count as usize);
        }
        let have_lendable = self.lendable_slots();
        let lendable: Vec<usize> = (0..targets.len())
            .map(|it| self.lendable[it].saturating_sub(have_lendable[it]).min(missing[it]))
            .collect();
        let run = |class: usize, role: Role, count: usize| iter::repeat_n((class, role), count);

        for (class, held) in self.ring_slots().into_iter().enumerate() {
            let mut kinds: Vec<Kind> = run(class, Role::Ring, self.classes.ring_slots()).collect();
            if held == 0 && self.has_plain_banks() {
                kinds.extend(run(class, Role::Mirrored, lendable[class]));
                kinds.extend(run(class, Role::Cache, missing[class] - lendable[class]));
                self.add_plain_bank(&kinds, made)?;
            } else if held == 0 {
                self.add_extents(&kinds, u64::MAX, made)?;
            }
        }
        if self.has_plain_banks() {
            return Ok(());
        }
        // One extent for all classes where that can be, so that a loan is one range.
        let kinds: Vec<Kind> =
            (0..targets.len()).flat_map(|it| run(it, Role::Mirrored, lendable[it])).collect();
        let are_banks = self.classes.are_banks();
        for kinds in kinds.chunk_by(|a, b| !are_banks || a == b) {
            self.add_extents(kinds, u64::MAX, made)?;
        }
        // The classes take turns, so that all of them fall short alike if the driver refuses.
        let extent = self.extent_bytes(targets);
        let mut missing: Vec<usize> =
            missing.iter().zip(lendable).map(|(all, made)| all - made).collect();
        loop {
            let share = |class: usize| missing[class] as f64 / targets[class] as f64;
            let short = (0..targets.len()).filter(|&class| missing[class] > 0);
            let Some(class) = short.max_by(|&a, &b| share(a).total_cmp(&share(b))) else {
                return Ok(());
            };
            let count = missing[class].min(extent as usize / self.classes.stride(class)).max(1);
            let kinds: Vec<Kind> = run(class, Role::Cache, count).collect();
            let is_granted = self.add_extents(&kinds, extent, made)?;
            missing[class] = if is_granted { missing[class] - count } else { 0 };
        }
    }

    fn count(&self, has_role: impl Fn(Role) -> bool) -> Vec<usize> {
        let mut counts = vec![0; self.classes.len()];
        for &(_, (class, role)) in self.extents.iter().flatten() {
            counts[class] += usize::from(has_role(role));
        }
        counts
    }

    fn extent_bytes(&self, targets: &[usize]) -> u64 {
        let usual = (self.classes.bytes(targets) / EXTENTS).clamp(MIN_EXTENT, MAX_EXTENT);
        // RAM is watched between extents, so that loads which race each overshoot by one at most.
        let watched = self.ram.as_ref().map_or(u64::MAX, |ram| ram.floor / 4);
        usual.min(watched).min(self.backend.info().max_allocation_bytes)
    }

    /// Adds slots of `kinds` in extents of up to `most` bytes, smaller ones if need be. False if
    /// not all were granted.
    fn add_extents(&mut self, kinds: &[Kind], most: u64, made: &mut Vec<NewSlot>) -> Result<bool> {
        let sizes: Vec<usize> = kinds.iter().map(|kind| self.classes.stride(kind.0)).collect();
        let most = most.min(self.backend.info().max_allocation_bytes);
        let mut ladder = Ladder::new(most.try_into().unwrap_or(usize::MAX), 0);
        while let Some(run) = ladder.next(&sizes) {
            if self.add_extent(&kinds[run.units.clone()], made)? {
                ladder.pass(&run);
            } else if !ladder.step_down(&run) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Adds as long a front of `kinds` as the driver grants in one piece.
    fn add_plain_bank(&mut self, mut kinds: &[Kind], made: &mut Vec<NewSlot>) -> Result<()> {
        while !kinds.is_empty() && !self.add_extent(kinds, made)? {
            kinds = &kinds[..kinds.len() * 15 / 16];
        }
        Ok(())
    }

    fn add_extent(&mut self, kinds: &[Kind], made: &mut Vec<NewSlot>) -> Result<bool> {
        let first = kinds[0].0;
        let bytes = kinds.iter().map(|kind| self.classes.stride(kind.0)).sum();
        let Some(mut memory) = self.zeroed(first, bytes)? else { return Ok(false) };
        if self.has_plain_banks() {
            let (address, slots) = (memory.address(), kinds.len());
            self.banks[first] = Arc::new(BankShape { address, slots, ..*self.banks[first] });
        }
        let mut extent = Vec::with_capacity(kinds.len());
        for &(class, role) in kinds {
            let memory = memory.split_front(self.classes.stride(class))?;
            let offset =
                |bank: &Arc<BankShape>| (memory.address() - bank.address) / bank.stride as u64;
            let number = self.banks.get(class).map(|bank| offset(bank) as u32);
            let id = self.free_ids.pop().unwrap_or(SlotId(self.ids));
            self.ids = self.ids.max(id.0 + 1);
            extent.push((id, (class, role)));
            made.push(NewSlot { id, class, role, number, memory });
        }
        self.extents.push(extent);
        Ok(true)
    }

    /// Memory that has been written, unless there is no room for it: under WDDM nothing is taken
    /// until then. Where the device's memory is RAM, no driver refuses in time, so that is watched.
    fn zeroed(&mut self, class: usize, bytes: usize) -> Result<Option<DeviceBuffer>> {
        let is_low = |bytes| self.ram.as_ref().map_or(Ok(false), |ram| ram.is_low(bytes));
        if is_low(bytes)? {
            return Ok(None);
        }
        let memory = match self.spaces.get_mut(class) {
            Some(space) => space.extend(bytes),
            None => DeviceBuffer::allocate(&self.backend, bytes),
        };
        let mut memory = match memory {
            Err(error) if error.is_refusal() => return Ok(None),
            memory => Transfer::new(memory?),
        };
        self.queue.zero(&mut memory)?;
        let memory = memory.finish()?;
        // Another load may have counted on the same RAM meanwhile.
        Ok((!is_low(0)?).then_some(memory))
    }
}
