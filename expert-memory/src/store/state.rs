//! The placement and the buffers behind its numbers, which one lock keeps in agreement.
//!
//! A copy begins by taking its buffers out of the state, calls the driver with the state unlocked,
//! and ends by putting them back. The lock is never held across I/O, a driver call, the release of
//! memory or an engine's code.

use std::{
    collections::{BTreeSet, VecDeque},
    iter,
    sync::Arc,
};

use hostpin_hal::{
    DeviceBuffer, Hold, HostBuffer, Transfer,
    resolve::{self, Log},
};

use super::{
    memory::{Buffers, Classes, HostCopy, NewSlot, SlotAddress},
    placement::{
        CellId, Claim, Demotion, Load, Need, PageIn, Passed, Place, Placement, Role, SlotId,
        Victim, Withdrawal, WriteBack,
    },
    stats::Stats,
};
use crate::{Busy, Config, Result, Tier, Tiers, inventory::Inventory};

pub(super) struct State {
    placement: Placement,
    buffers: Buffers,
    pub inventory: Arc<Inventory>,
    pub classes: Arc<Classes>,
    stats: Stats,
    /// True during a step, when only `resolve` may change the slots. The host still changes cells.
    is_in_step: bool,
    /// RAM is the file's own pages, so the store has no cells to write.
    is_in_place: bool,
    /// The experts that the prefetch worker has still to send.
    prefetching: BTreeSet<usize>,
    /// How many experts the prefetch worker has still to read into RAM.
    promotions: usize,
}

/// Where a leased expert is. The lease is a user of that slot or cell.
pub(super) enum Location {
    Slot {
        id: SlotId,
        address: SlotAddress,
        is_in_ring: bool,
    },
    /// Pages of the file are not lent: they have no one image, and a read of them could fault.
    Host {
        place: Place,
        memory: Option<Arc<HostBuffer>>,
    },
}

/// A request that has a slot for each of its experts.
pub(super) struct Fetch {
    pub locations: Vec<Location>,
    /// Where each expert was found.
    pub tiers: Vec<Tier>,
    pub uploads: Vec<Upload>,
    /// The uploads of a prefetch that the host would have to wait for.
    pub deferred: Vec<Upload>,
    /// Earlier requests' uploads that must be over before the slots are read.
    pub arrivals: Vec<Hold>,
}

/// One expert on its way to a slot, with the buffers that [`State::end_uploads`] takes back. An
/// `Upload<()>` goes to a layer buffer, of which the placement knows nothing.
pub(super) struct Upload<L = Load> {
    pub expert: usize,
    pub load: L,
    pub source: HostCopy,
    pub slot: Transfer<DeviceBuffer>,
    /// Where the expert's image starts in `slot`.
    pub offset: usize,
    /// The memory of `load.page_in`.
    pub page_in: Option<HostBuffer>,
    /// Dropped leases whose kernels must be over before a ring slot is written. Each may be the
    /// last owner of an engine's timeline, so [`State::end_uploads`] must not get them.
    pub readers: Vec<Hold>,
}

/// Where a layer buffer gets an expert.
pub(super) enum CopySource {
    Slot(SlotId, Transfer<DeviceBuffer>),
    Host(HostCopy),
}

/// One expert on its way back to a cell, with the buffers that [`State::end_downloads`] takes back.
pub(super) struct Download {
    pub write_back: WriteBack,
    pub slot: Transfer<DeviceBuffer>,
    pub cell: Transfer<HostBuffer>,
}

/// Where the miss handler gets an expert, until [`State::end_staging`].
pub(super) struct StagingSource {
    pub expert: usize,
    cell: Option<CellId>,
    /// Without the memory of a cell, the source is read.
    pub memory: Option<Arc<HostBuffer>>,
    pub page_in: Option<(PageIn, HostBuffer)>,
}

impl Location {
    /// The slot's number in its bank.
    pub fn slot_number(&self) -> Option<u32> {
        if let Self::Slot { address, .. } = self { address.number } else { None }
    }
}

impl State {
    pub fn new(inventory: Arc<Inventory>, classes: Arc<Classes>, config: &Config) -> Result<Self> {
        let experts = classes.experts(&inventory, config)?;
        Ok(Self {
            placement: Placement::new(&experts, classes.ring_count() > 1, config.swaps),
            buffers: Buffers::default(),
            inventory,
            classes,
            stats: Stats::default(),
            is_in_step: false,
            is_in_place: false,
            prefetching: BTreeSet::new(),
            promotions: 0,
        })
    }

    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// For the transitions that move no buffer.
    pub fn placement_mut(&mut self) -> &mut Placement {
        &mut self.placement
    }

    pub fn stats(&self) -> Stats {
        self.stats
    }

    pub fn reset_stats(&mut self) {
        self.stats = Stats::default();
    }

    /// Each expert once, in the fastest memory that has it now.
    pub fn tiers(&self) -> Tiers {
        Tiers::count(&self.inventory, self.inventory.held().map(|it| (it, self.placement.tier(it))))
    }

    pub fn is_in_place(&self) -> bool {
        self.is_in_place
    }

    pub fn prefetching(&self) -> &BTreeSet<usize> {
        &self.prefetching
    }

    pub fn promotions(&self) -> usize {
        self.promotions
    }

    pub fn check_between_steps(&self) -> Result<()> {
        if self.is_in_step { Err(Busy::Step.into()) } else { Ok(()) }
    }

    /// The write-back to `cell` that is under way, if one is.
    pub fn write_of(&self, cell: CellId) -> Option<Hold> {
        self.buffers.write_of(cell).cloned()
    }

    // Requests

    /// Leases the fastest place that has all of the expert's bytes now.
    pub fn lease(&mut self, expert: usize) -> Location {
        let (place, tier) = self.placement.lease(expert);
        self.count(expert, tier);
        self.location(expert, place)
    }

    /// Finds every one of `experts` a slot, or changes nothing.
    pub fn fetch(&mut self, experts: &[usize], need: Need) -> Result<Fetch> {
        let Claim { slots, tiers, loads } = self.placement.claim(experts, need)?;
        let mut uploads = self.begin_uploads(loads);
        let is_deferred = |it: &mut Upload| need == Need::Soon && !it.source.is_pinned_cell();
        let deferred = Vec::from_iter(uploads.extract_if(.., is_deferred));
        for Upload { load, .. } in &deferred {
            self.placement.use_slot(load.slot);
            self.prefetching.insert(load.expert);
        }
        let arrivals = slots.iter().filter_map(|&slot| self.buffers.arrival(slot));
        let mut arrivals = Vec::from_iter(arrivals.cloned());
        arrivals.dedup();
        let location = |(&expert, slot)| self.location(expert, Place::Slot(slot));
        let locations = experts.iter().zip(slots).map(location).collect();
        Ok(Fetch { locations, tiers, uploads, deferred, arrivals })
    }

    /// The prefetch worker has sent a [deferred](Fetch::deferred) upload, or has failed to.
    pub fn end_prefetch(&mut self, load: &Load) {
        self.placement.leave_slot(load.slot);
        self.prefetching.remove(&load.expert);
    }

    /// Counts one lookup.
    pub fn count(&mut self, expert: usize, found_in: Tier) {
        self.placement.count(expert, 1);
        self.stats.count(found_in, self.inventory.size(expert), 1);
    }

    /// Lets a later miss take a ring slot, with its upload ordered after `reader`.
    pub fn release_ring_slot(&mut self, slot: SlotId, reader: &Hold) {
        self.buffers.add_reader(slot, reader);
        self.placement.unclaim(slot);
    }

    pub fn next_token(&mut self) {
        self.stats.tokens += 1;
        self.placement.next_token();
    }

    fn location(&self, expert: usize, place: Place) -> Location {
        match place {
            Place::Slot(id) => {
                let address = self.buffers.address(id, self.classes.of(expert)).clone();
                Location::Slot { id, address, is_in_ring: self.placement.is_in_ring(id) }
            }
            Place::Cell(cell) => Location::Host { place, memory: self.memory_of(cell) },
            Place::File => Location::Host { place, memory: None },
        }
    }

    fn memory_of(&self, cell: CellId) -> Option<Arc<HostBuffer>> {
        self.buffers.host_copy(Some(cell)).cell().cloned()
    }

    // Copies

    pub fn begin_uploads(&mut self, loads: Vec<Load>) -> Vec<Upload> {
        let upload = |load: Load| Upload {
            expert: load.expert,
            load,
            source: self.buffers.host_copy(load.cell).clone(),
            offset: self.buffers.address(load.slot, self.classes.of(load.expert)).offset,
            page_in: load.page_in.map(|it| self.buffers.take_whole_cell(it.cell)),
            readers: self.buffers.readers(load.slot).into(),
            slot: self.buffers.take_slot(load.slot),
        };
        loads.into_iter().map(upload).collect()
    }

    /// Without an `arrival` the uploads have failed, perhaps because an expert is `unreadable`.
    pub fn end_uploads(
        &mut self,
        uploads: Vec<Upload>,
        arrival: Option<&Hold>,
        unreadable: Option<usize>,
    ) {
        for Upload { load, source, slot, page_in, .. } in uploads {
            if let Some((page_in, memory)) = load.page_in.zip(page_in) {
                self.buffers.put_cell(page_in.cell, memory);
            }
            self.buffers.put_slot(load.slot, slot);
            if let Some(arrival) = arrival {
                self.buffers.set_arrival(load.slot, arrival);
                self.stats.swaps += u64::from(self.placement.sent(&load));
                self.count_upload(load.expert, &source);
            } else {
                self.placement.not_sent(&load, unreadable == Some(load.expert));
            }
        }
    }

    pub fn count_upload(&mut self, expert: usize, source: &HostCopy) {
        let bytes = self.inventory.size(expert) as u64;
        self.stats.uploaded_bytes += bytes;
        if !source.is_pinned() && !self.inventory.is_rehearsal {
            self.stats.staged_bytes += bytes;
        }
    }

    /// Becomes a user of the fastest place that has the expert, for a copy to a layer buffer.
    pub fn begin_copy(&mut self, expert: usize) -> (Place, CopySource) {
        let (place, _) = self.placement.lease(expert);
        let source = match place {
            Place::Slot(slot) => CopySource::Slot(slot, self.buffers.take_slot(slot)),
            Place::Cell(cell) => CopySource::Host(self.buffers.host_copy(Some(cell)).clone()),
            Place::File => CopySource::Host(HostCopy::None),
        };
        (place, source)
    }

    /// Takes the buffer of a slot that is lent, or that is one end of a move.
    pub fn take_slot(&mut self, slot: SlotId) -> Transfer<DeviceBuffer> {
        self.buffers.take_slot(slot)
    }

    /// Gives back such a buffer, or that of a [`CopySource`].
    pub fn put_slot(&mut self, slot: SlotId, buffer: Transfer<DeviceBuffer>) {
        self.buffers.put_slot(slot, buffer);
    }

    pub fn begin_download(&mut self, write_back: WriteBack) -> Download {
        let slot = self.buffers.take_slot(write_back.slot);
        Download { write_back, slot, cell: self.buffers.take_cell(write_back.cell) }
    }

    /// The cells are whole once `end` has passed, if the downloads `are_sent`.
    pub fn end_downloads(&mut self, downloads: Vec<Download>, end: &Hold, are_sent: bool) {
        for Download { write_back, slot, cell } in downloads {
            self.buffers.put_slot(write_back.slot, slot);
            self.buffers.put_writing_cell(write_back.cell, cell, end);
            self.placement.written_back(&write_back, are_sent);
            self.count_download(write_back.expert, are_sent);
        }
    }

    /// The device is writing a page-in's cell from `slot` until `end` has passed, if that `is_sent`.
    pub fn page_in_from_slot(
        &mut self,
        page_in: PageIn,
        slot: SlotId,
        cell: Transfer<HostBuffer>,
        end: &Hold,
        is_sent: bool,
    ) {
        self.buffers.put_writing_cell(page_in.cell, cell, end);
        self.placement.page_in_from_slot(page_in, slot, is_sent);
        self.count_download(page_in.expert, is_sent);
    }

    fn count_download(&mut self, expert: usize, is_sent: bool) {
        if is_sent {
            self.stats.downloaded_bytes += self.inventory.size(expert) as u64;
        }
    }

    /// The reads into RAM to make in the background, each with its cell.
    pub fn begin_promotions(
        &mut self,
        takes: impl FnMut(usize) -> bool,
    ) -> Vec<(PageIn, HostBuffer)> {
        let page_ins = self.placement.begin_promotions(takes);
        self.promotions += page_ins.len();
        page_ins.into_iter().map(|it| (it, self.buffers.take_whole_cell(it.cell))).collect()
    }

    pub fn end_promotion(&mut self, page_in: PageIn, memory: HostBuffer, is_whole: bool) {
        self.buffers.put_cell(page_in.cell, memory);
        self.placement.paged_in(page_in, is_whole);
        if !is_whole {
            self.placement.back_off(page_in.expert);
        }
        self.promotions -= 1;
    }

    /// The cell to copy from, and the cell to copy to.
    pub fn begin_demotion(&mut self, it: &Demotion) -> (Option<Arc<HostBuffer>>, HostBuffer) {
        (self.memory_of(it.from), self.buffers.take_whole_cell(it.to))
    }

    pub fn end_demotion(&mut self, demotion: &Demotion, memory: HostBuffer) {
        self.buffers.put_cell(demotion.to, memory);
        self.placement.demoted(demotion, true);
    }

    /// Applies one consequence of a hold that has passed.
    pub fn pass(&mut self, passed: Passed, hold: &Hold) {
        match passed {
            Passed::Written { cell, .. } => return self.finish_cell(cell),
            Passed::Arrived(slot) => self.buffers.forget(slot, hold),
            Passed::Left(Place::Slot(slot)) if self.placement.is_in_ring(slot) => {
                self.buffers.forget(slot, hold);
            }
            Passed::Left(_) => {}
        }
        self.placement.pass(passed);
    }

    /// Makes a cell readable, unless it is being written again.
    pub fn finish_cell(&mut self, cell: CellId) {
        if self.buffers.finish_cell(cell) {
            self.placement.cell_is_whole(cell);
        }
    }

    // Adding and removing memory

    /// Adds a cell, which is free unless it has the bytes of `owner`.
    pub fn add_cell(&mut self, class: usize, memory: HostBuffer, owner: Option<usize>) -> CellId {
        let cell = self.placement.add_cell(class, Tier::of(Some(&memory)), owner);
        self.buffers.add_cell(cell, HostCopy::Cell(Arc::new(memory)));
        cell
    }

    /// Makes the file's own pages the RAM of these experts, and of the store.
    pub fn add_cells_in_place(&mut self, experts: Vec<(usize, HostCopy)>) {
        self.is_in_place = true;
        for (expert, pages) in experts {
            self.buffers.add_cell(self.placement.add_cell_in_place(expert), pages);
        }
    }

    /// Gives up the memory of the `cells` that nobody uses and no expert needs.
    pub fn remove_spare_cells(&mut self, cells: Vec<CellId>) -> Vec<HostBuffer> {
        let spare = self.placement.remove_spare_cells(cells);
        spare.into_iter().map(|cell| self.buffers.take_whole_cell(cell)).collect()
    }

    /// Promises new slots to the first `candidates` that want one, and the lendable slots to the last
    /// of those experts.
    pub fn add_slots(&mut self, mut slots: Vec<NewSlot>, candidates: &[usize]) {
        let mut by_class = vec![VecDeque::new(); self.classes.len()];
        for &expert in candidates {
            by_class[self.classes.of(expert)].push_back(expert);
        }
        slots.sort_by_key(|slot| slot.role == Role::Mirrored);
        for slot in slots {
            let NewSlot { id, class, mut role, .. } = slot;
            let mut occupant = None;
            if role != Role::Ring {
                let mut waiting = iter::from_fn(|| by_class[class].pop_front());
                occupant = waiting.find(|&expert| self.placement.wants_slot(expert));
                role = if self.classes.is_mirrored { Role::Mirrored } else { role };
            }
            self.buffers.add_slot(slot);
            self.placement.add_slot(id, class, role, occupant);
        }
    }

    /// Forgets withdrawn slots, and gives up their memory.
    pub fn remove_slots(&mut self, withdrawal: Withdrawal) -> Vec<Transfer<DeviceBuffer>> {
        let memory = withdrawal.slots().iter().map(|&it| self.buffers.take_slot(it)).collect();
        self.placement.remove(withdrawal);
        memory
    }

    /// Sets aside the standby cells of classes with so many `slots`.
    pub fn keep_standby_cells(&mut self, slots: &[usize]) {
        for (class, &slots) in slots.iter().enumerate() {
            let wanted = self.classes.standby_cells(class, slots);
            let unmirrored = self.placement.unmirrored_slots(class);
            self.placement.keep_standby_cells(class, wanted.min(unmirrored));
        }
    }

    // Steps

    pub fn begin_step(&mut self) {
        self.is_in_step = true;
    }

    pub fn end_step(&mut self) {
        self.is_in_step = false;
    }

    /// Brings the kernel's `table` up to date. Returns the dropped leases that may still read rings.
    pub fn publish(&mut self, table: &mut resolve::Table) -> Result<Vec<(SlotId, Hold)>> {
        let Self { placement, buffers, classes, .. } = self;
        let number = |it: &SlotAddress| it.number.expect("a store that resolves has banks");
        let slot_in = |bank: usize, slot: SlotId| {
            let address = buffers.address(slot, bank);
            resolve::Slot {
                memory: buffers.slot(slot),
                offset: address.offset,
                number: number(address),
            }
        };
        for (expert, row) in placement.take_stale_rows() {
            let slot = row.slot.map(|slot| number(buffers.address(slot, classes.of(expert))));
            table.set_row(expert, slot, buffers.host_copy(row.cell).cell().map(Arc::as_ref))?;
        }
        table.set_scores(placement.scores())?;
        let mut readers = Vec::new();
        for bank in 0..classes.len() {
            for slot in placement.clear_ring(bank) {
                table.add_ring_slot(bank, slot_in(bank, slot))?;
                let its_readers =
                    buffers.readers(slot).iter().filter(|_| bank < classes.ring_count());
                readers.extend(its_readers.map(|reader| (slot, reader.clone())));
            }
            for Victim { expert, slot, threshold } in placement.ready_standby(bank) {
                table.add_victim(bank, slot_in(bank, slot), expert, threshold)?;
            }
        }
        Ok(readers)
    }

    /// Applies what the kernels did. The misses that took slots keep them only if they `are_sound`.
    pub fn apply(&mut self, log: &Log, are_sound: bool) {
        for lookups in &log.lookups {
            let size = self.inventory.size(lookups.expert);
            let all = lookups.hits.saturating_add(lookups.misses);
            let (hits, tier) =
                self.placement.count_lookups(lookups.expert, lookups.hits, lookups.misses);
            self.stats.count(Tier::Vram, size, hits);
            self.stats.count(tier, size, all - hits);
        }
        self.stats.uploaded_bytes += log.sent_bytes;
        let taken = log.taken.iter().map(|it| (it.victim, it.admitted.filter(|_| are_sound)));
        self.stats.swaps += self.placement.replace(&Vec::from_iter(taken)) as u64;
        for (class, &misses) in log.unserved.iter().enumerate() {
            self.placement.note_unserved(class, misses);
        }
    }

    /// Becomes a user of the expert's cell. Without one, the expert may get a cell to stay in.
    pub fn begin_staging(&mut self, expert: usize) -> StagingSource {
        let cell = self.placement.read_cell(expert);
        let page_in = if cell.is_none() { self.placement.read_file(expert) } else { None };
        let page_in = page_in.map(|page_in| (page_in, self.buffers.take_whole_cell(page_in.cell)));
        StagingSource { expert, cell, memory: cell.and_then(|it| self.memory_of(it)), page_in }
    }

    /// The kernel has all of the expert, and so has the cell of its page-in, if it `is_whole`.
    pub fn end_staging(&mut self, source: StagingSource, is_whole: bool) {
        if is_whole {
            self.stats.staged_bytes += self.inventory.size(source.expert) as u64;
        }
        self.placement.pass(Passed::Left(Place::of(source.cell)));
        if let Some((page_in, memory)) = source.page_in {
            self.buffers.put_cell(page_in.cell, memory);
            self.placement.paged_in(page_in, is_whole);
        }
    }
}
