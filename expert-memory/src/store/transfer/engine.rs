//! The copies that move an expert: up to a slot, back to a cell, from cell to cell or slot to slot,
//! and to a layer buffer.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use hostpin_hal::{Backend, CopyOp, DeviceBuffer, Hold, HostMemory, Queue, Transfer};
use parking_lot::{Mutex, MutexGuard};

use super::{
    disk::DiskQueue,
    fences::Fences,
    job::{Destination, Failure, Job, Source},
    pool::Pool,
    staging::Staging,
};
use crate::{
    Config, Error, Result, Warning,
    inventory::{Inventory, Reading},
    pins::Pinner,
    store::{
        memory::{Classes, HostCopy, NewSlot},
        placement::{CellId, Move, Moved, Passed, Placement, Withdrawal, WriteBack},
        state::{CopySource, State, Upload},
        stats::Meters,
        updates::ReportUpdates,
    },
};

/// The device starts on a batch only when the driver has gone through all of it. So a host that is
/// going to wait for the file's pages sends this much first, and then ever more.
const FIRST_GATHER: usize = 4 << 20;
/// Write-backs get a fence after about this much, so that a miss waits little for its victim's.
const WRITE_BACK_BATCH: usize = 16 << 20;

/// Every module above has the engine, and so the parts that guard themselves or never change.
pub(in crate::store) struct Engine {
    /// First, because dropping it waits for all that the device still does.
    pub fences: Fences,
    state: Arc<Mutex<State>>,
    staging: Mutex<Staging>,
    pub pool: Pool,
    /// By [`Priority`].
    upload_queues: [Queue; 2],
    write_back_queue: Queue,
    pub meters: Meters,
    pub updates: ReportUpdates,
    pub inventory: Arc<Inventory>,
    pub classes: Arc<Classes>,
    pub backend: Arc<dyn Backend>,
}

/// Each has its own queue, so that a fetch never queues behind a swap or a refill.
#[derive(Clone, Copy)]
pub(in crate::store) enum Priority {
    Fetch,
    Background,
}

/// Uploads of which those from pinned RAM are enqueued.
#[must_use = "only `Engine::finish_uploads` gives the buffers back"]
pub(in crate::store) struct StartedUploads {
    uploads: Vec<Upload>,
    priority: Priority,
    enqueued: Result<Option<Hold>, Failure>,
}

impl Engine {
    pub fn new(
        backend: &Arc<dyn Backend>,
        background: Queue,
        state: State,
        pinner: &Pinner,
        config: &Config,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let (inventory, classes) = (state.inventory.clone(), state.classes.clone());
        let state = Arc::new(Mutex::new(state));
        Ok(Self {
            fences: Fences::new(state.clone()),
            state,
            upload_queues: [Queue::new(backend)?, background],
            write_back_queue: Queue::new(backend)?,
            staging: Mutex::new(Staging::new(pinner, &inventory, config, warnings)?),
            pool: Pool::new(inventory.clone(), config),
            meters: Meters::default(),
            updates: ReportUpdates::default(),
            inventory,
            classes,
            backend: backend.clone(),
        })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// The state, at a moment when `unwritten` finds no cell to wait for.
    pub fn state_once_written(
        &self,
        unwritten: impl Fn(&Placement) -> Option<CellId>,
    ) -> Result<MutexGuard<'_, State>> {
        let mut state = self.state();
        while let Some(cell) = unwritten(state.placement()) {
            MutexGuard::unlocked(&mut state, || self.await_write(cell))?;
        }
        Ok(state)
    }

    pub fn queue(&self, priority: Priority) -> &Queue {
        &self.upload_queues[priority as usize]
    }

    pub fn staging_bytes(&self) -> usize {
        self.staging.lock().bytes()
    }

    /// Enqueues `uploads`, and returns a hold that passes when all are over, if there are any.
    pub fn upload(
        &self,
        uploads: Vec<Upload>,
        priority: Priority,
        reading: Reading,
    ) -> Result<Option<Hold>> {
        self.finish_uploads(self.start_uploads(uploads, priority), reading).map_err(Failure::resume)
    }

    /// Enqueues the uploads that need no work of the host, and waits for nothing.
    pub fn start_uploads(&self, mut uploads: Vec<Upload>, priority: Priority) -> StartedUploads {
        let enqueued = Failure::catch(|| self.enqueue_pinned(&mut uploads, self.queue(priority)));
        StartedUploads { uploads, priority, enqueued }
    }

    /// Stages and enqueues the other uploads, and gives the state its buffers back, after a failure too.
    pub fn finish_uploads(
        &self,
        StartedUploads { mut uploads, priority, enqueued }: StartedUploads,
        reading: Reading,
    ) -> Result<Option<Hold>, Failure> {
        if uploads.is_empty() {
            return Ok(None);
        }
        let queue = self.queue(priority);
        let outcome =
            enqueued.and_then(|last| self.enqueue_rest(&mut uploads, last, queue, reading));
        let arrival = outcome.as_ref().ok().and_then(Option::as_ref);
        let unreadable = match outcome {
            Err(Failure::Error(Error::Read { expert, .. })) => self.inventory.index_of(expert).ok(),
            _ => None,
        };
        let end = end_of(queue, arrival);
        let passed = uploads.iter().flat_map(|upload| upload.load.ends()).collect();
        if arrival.is_some() {
            self.page_in_from_slots(&mut uploads);
        }
        self.fences.drop_later(uploads.iter_mut().flat_map(|upload| upload.readers.drain(..)));
        self.state().end_uploads(uploads, arrival, unreadable);
        self.fences.push(end, passed);
        outcome
    }

    /// Copies each of `experts` to its target, after `reader`: cached ones within the device, and
    /// the others over the link. The caller has the upkeep, so that no other copy has their slots.
    /// Returns holds that pass when all are over. After a failure too, `targets` has all its buffers.
    pub fn copy_to(
        &self,
        experts: &[usize],
        targets: &mut Vec<Transfer<DeviceBuffer>>,
        reader: Option<&Hold>,
    ) -> Result<[Hold; 2]> {
        let mut state = self.state_once_written(|it| it.unwritten(experts))?;
        let (mut uploads, mut cached) = (Vec::new(), Vec::new());
        let (mut cells, mut slots) = (Vec::new(), Vec::new());
        for (&expert, target) in experts.iter().zip(targets.drain(..)) {
            match state.begin_copy(expert) {
                (place, CopySource::Slot(id, buffer)) => {
                    cached.push((id, buffer, target));
                    slots.push(Passed::Left(place));
                }
                (place, CopySource::Host(source)) => {
                    let (slot, readers) = (target, Vec::from_iter(reader.cloned()));
                    let (offset, page_in) = (0, None);
                    uploads.push(Upload {
                        expert,
                        load: (),
                        source,
                        slot,
                        offset,
                        page_in,
                        readers,
                    });
                    cells.push(Passed::Left(place));
                }
            }
        }
        drop(state);

        // Copies within the device would slow the link's queue, so they have another.
        let (link, within) = (self.queue(Priority::Fetch), self.queue(Priority::Background));
        let pinned = Failure::catch(|| self.enqueue_pinned(&mut uploads, link));
        let copied =
            reader.map_or(Ok(()), |it| it.order_before(within.timeline())).and_then(|()| {
                within.copy_within(cached.iter_mut().map(|(_, from, to)| (from, 0, to)))
            });
        let sent =
            pinned.and_then(|last| self.enqueue_rest(&mut uploads, last, link, Reading::Miss));
        let last_upload = sent.as_ref().ok().and_then(Option::as_ref);
        let ends = [end_of(link, last_upload), end_of(within, copied.as_ref().ok())];

        let mut state = self.state();
        for (id, buffer, target) in cached {
            state.put_slot(id, buffer);
            targets.push(target);
        }
        for upload in uploads {
            if sent.is_ok() {
                state.count_upload(upload.expert, &upload.source);
            }
            targets.push(upload.slot);
        }
        drop(state);
        self.fences.push(ends[0].clone(), cells);
        self.fences.push(ends[1].clone(), slots);
        sent.map_err(Failure::resume)?;
        Ok(copied.map(|_| ends)?)
    }

    /// Makes the copies of `moves` to their withdrawn `targets`, and waits for them. The caller has the
    /// upkeep, so that no other copy has their slots.
    pub fn move_within(&self, mut moves: Vec<Move>, targets: Withdrawal) -> Result<()> {
        let mut state = self.state();
        state.placement_mut().begin_moves(&mut moves, &targets);
        let ends = |it: &Move| [it.from, it.to].map(|slot| state.take_slot(slot));
        let mut buffers = Vec::from_iter(moves.iter().map(ends));
        drop(state);

        let copies = buffers.iter_mut().filter(|_| !self.inventory.is_rehearsal);
        let enqueued =
            self.queue(Priority::Background).copy_within(copies.map(|[from, to]| (from, 0, to)));
        buffers.first().and_then(|[_, to]| self.fences.keep_last_write(to));
        let (moved, outcome) = match enqueued.and_then(|copies| copies.wait()) {
            Ok(()) => (Moved::All, Ok(())),
            Err(hostpin_hal::Error::Unsupported(_)) => (Moved::NotBegun, Ok(())),
            Err(error) => (Moved::Failed, Err(error.into())),
        };
        let mut state = self.state();
        for (it, [from, to]) in moves.iter().zip(buffers) {
            state.put_slot(it.from, from);
            state.put_slot(it.to, to);
        }
        state.placement_mut().end_moves(&moves, targets, moved);
        outcome
    }

    /// Enqueues downloads on a queue of their own, so that they overlap uploads. With `call_bytes`,
    /// the driver is called for so many bytes at a time.
    pub fn write_back(&self, write_backs: &[WriteBack], call_bytes: Option<usize>) -> Result<()> {
        let mut outcome = Ok(());
        for batch in write_backs.chunks((WRITE_BACK_BATCH / self.inventory.largest()).max(1)) {
            let mut state = self.state();
            let mut downloads = Vec::from_iter(batch.iter().map(|&it| state.begin_download(it)));
            drop(state);
            let copies = downloads.iter_mut().map(|it| {
                (&mut it.slot, 0..self.inventory.size(it.write_back.expert), &mut it.cell)
            });
            let enqueued = self.write_back_queue.write_back_ranges(copies, call_bytes);
            let end = end_of(&self.write_back_queue, enqueued.as_ref().ok());
            self.state().end_downloads(downloads, &end, enqueued.is_ok());
            let written = |it: &WriteBack| Passed::Written { slot: it.slot, cell: it.cell };
            self.fences.push(end, batch.iter().map(written).collect());
            outcome = outcome.and(enqueued.map(drop));
        }
        Ok(outcome?)
    }

    /// Frees pinned cells for the standby, by copies on the host.
    pub fn demote(&self) -> Result<()> {
        let demotions = self.state().placement_mut().begin_demotions();
        if demotions.is_empty() {
            return Ok(());
        }
        if let Err(error) = demotions.iter().try_for_each(|it| self.await_write(it.from)) {
            for demotion in &demotions {
                self.state().placement_mut().demoted(demotion, false);
            }
            return Err(error);
        }
        let (mut state, mut jobs) = (self.state(), Vec::new());
        for demotion in &demotions {
            let (cell, to) = state.begin_demotion(demotion);
            let source = Source { expert: demotion.expert, cell, reading: Reading::Miss };
            jobs.push(Job::new(source, 0..to.len(), Destination::Buffer(to), None));
        }
        drop(state);
        if !self.inventory.is_rehearsal {
            // Only a read of the source can fail.
            let copy = || self.pool.run(jobs, &mut DiskQueue::default());
            (jobs, _) = self.meters.staging_time.time(copy);
        }
        let cells = Vec::from_iter(jobs.into_iter().filter_map(|mut job| job.take_buffer()));
        let mut state = self.state();
        for (demotion, cell) in demotions.iter().zip(cells) {
            state.end_demotion(demotion, cell);
        }
        Ok(())
    }

    /// The link's speed in bytes a second, by uploads to a slot that has no expert yet.
    pub fn measure_link(&self, NewSlot { class, buffer: slot, .. }: &mut NewSlot) -> Result<f64> {
        const COPIES: usize = 8;
        let from = self.staging.lock().any_buffer().clone();
        let len = self.classes.cell_size(*class).min(from.len());
        let mut time = |copies: usize| -> Result<Duration> {
            let started = Instant::now();
            for _ in 0..copies {
                self.queue(Priority::Fetch).upload([CopyOp::new(&from, slot).only(0..len)])?;
            }
            slot.wait()?;
            Ok(started.elapsed().max(Duration::from_nanos(1)))
        };
        // The first copy wakes the link.
        time(1)?;
        Ok((COPIES * len) as f64 / time(COPIES)?.as_secs_f64())
    }

    /// Waits for the write-back to `cell` that is under way, if one is.
    fn await_write(&self, cell: CellId) -> Result<()> {
        let Some(write) = self.state().write_of(cell) else { return Ok(()) };
        self.meters.link_time.time(|| write.wait())?;
        self.state().finish_cell(cell);
        Ok(())
    }

    /// Orders the queue after the slots' readers, and enqueues the experts that are pinned.
    fn enqueue_pinned<L>(&self, uploads: &mut [Upload<L>], queue: &Queue) -> Result<Option<Hold>> {
        let mut readers = Vec::from_iter(uploads.iter().flat_map(|upload| &upload.readers));
        readers.dedup();
        readers.iter().try_for_each(|reader| reader.order_before(queue.timeline()))?;
        if self.inventory.is_rehearsal {
            return Ok((!uploads.is_empty()).then(|| end_of(queue, None)));
        }
        self.inventory.check_unchanged(&in_place(uploads))?;

        let (mut cells, mut pages) = (Vec::new(), Vec::new());
        for Upload { expert, source, slot, offset, .. } in uploads {
            match source {
                HostCopy::Cell(cell) if cell.memory() == HostMemory::Pinned => {
                    cells.push((&*cell, self.inventory.size(*expert), slot, *offset));
                }
                HostCopy::InPlace(image) => pages.push((&*image, slot, *offset)),
                _ => {}
            }
        }
        let mut last = None;
        if !cells.is_empty() {
            let copies = cells.iter_mut();
            let enqueued = queue.upload(copies.map(|(cell, size, slot, offset)| {
                CopyOp::new(*cell, slot).only(0..*size).at(*offset)
            }));
            self.fences.keep_last_write(cells[0].2);
            last = Some(enqueued?);
        }
        let mut rest = &mut pages[..];
        let mut count = FIRST_GATHER.div_ceil(self.inventory.largest());
        while !rest.is_empty() {
            let batch;
            (batch, rest) = rest.split_at_mut(count.min(rest.len()));
            let copies =
                batch.iter_mut().map(|(image, slot, at)| CopyOp::new(*image, slot).at(*at));
            let enqueued = queue.gather(copies);
            self.fences.keep_last_write(batch[0].1);
            last = Some(enqueued?);
            count *= 4;
        }
        Ok(last)
    }

    /// Stages the experts that are not pinned, after the `last` of the pinned ones.
    fn enqueue_rest<L>(
        &self,
        uploads: &mut [Upload<L>],
        mut last: Option<Hold>,
        queue: &Queue,
        reading: Reading,
    ) -> Result<Option<Hold>, Failure> {
        let (in_place, pinned) = (in_place(uploads), last.clone());
        let is_staged =
            |it: &&mut Upload<L>| !it.source.is_pinned() && !self.inventory.is_rehearsal;
        let staged = Vec::from_iter(uploads.iter_mut().filter(is_staged));
        if !staged.is_empty() {
            last = self.staging.lock().send(self, staged, queue, reading)?;
        }
        // A write to the file changes its pinned pages too. So copies from those pages are waited
        // for, and count only if the file is still the same.
        if let Some(pinned) = pinned.filter(|_| !in_place.is_empty()) {
            pinned.wait().map_err(Error::from)?;
            self.inventory.check_unchanged(&in_place)?;
        }
        Ok(last)
    }

    /// Has the device fill the pinned cells of page-ins. The link is idle while a disk is the limit,
    /// and a copy by the CPU would leave that disk idle for an eighth of the time.
    fn page_in_from_slots(&self, uploads: &mut [Upload]) {
        let mut downloads = Vec::new();
        for upload in uploads {
            if let Some(cell) = upload.page_in.take_if(|cell| cell.memory() == HostMemory::Pinned)
                && let Some(page_in) = upload.load.page_in.take()
            {
                downloads.push((upload, page_in, Transfer::new(cell)));
            }
        }
        if downloads.is_empty() {
            return;
        }
        let copies = downloads.iter_mut().map(|(Upload { slot, offset, .. }, page_in, cell)| {
            (slot, *offset..*offset + self.inventory.size(page_in.expert), cell)
        });
        // The experts have arrived all the same, and a device that is lost fails the next call.
        let enqueued = self.write_back_queue.write_back_ranges(copies, None).ok();
        let end = end_of(&self.write_back_queue, enqueued.as_ref());
        let (mut state, mut passed) = (self.state(), Vec::new());
        for (upload, page_in, cell) in downloads {
            state.page_in_from_slot(page_in, upload.load.slot, cell, &end, enqueued.is_some());
            passed.extend(page_in.ends(upload.load.slot));
        }
        drop(state);
        self.fences.push(end, passed);
    }
}

/// The experts among `uploads` that come from pinned pages of the file.
fn in_place<L>(uploads: &[Upload<L>]) -> Vec<usize> {
    let from_pages = uploads.iter().filter(|it| matches!(it.source, HostCopy::InPlace(_)));
    from_pages.map(|upload| upload.expert).collect()
}

/// The hold of a batch that was `enqueued`. If that has failed, one that passes when all on `queue`
/// so far is over, the part of the batch that was enqueued too.
fn end_of(queue: &Queue, enqueued: Option<&Hold>) -> Hold {
    enqueued.cloned().unwrap_or_else(|| Hold::new(queue.timeline().clone(), Vec::new()))
}
