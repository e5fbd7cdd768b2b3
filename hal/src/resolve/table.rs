//! The table that the kernel follows, and its way to the device and back.
//!
//! It crosses whole at each step. That is 24 bytes for each expert, far less than one miss.

use std::{
    mem::{self, ManuallyDrop},
    sync::Arc,
};

use super::{
    Doorbell, Fault, IdWidth, Layer, Log, Routing, Slot, doorbell::MAILBOX_BYTES, layout::Layout,
    self_test, targets::Targets,
};
use crate::{
    Backend, CopyOp, DeviceBuffer, Error, Held, HostBuffer, Queue, Result, Scattered, Timeline,
    Transfer,
    kernel::{
        Launch,
        abi::{self, Bank, Step, Target, values_in},
    },
    os::Process,
};

const MIN_BOUNCE_BUFFERS: usize = 2;
/// Small enough to keep every core and block busy with one expert.
const MAX_BOUNCE_BYTES: usize = 128 << 10;

/// Pins so many bytes in the way in which experts are pinned.
pub(crate) type Pin<'a> = &'a dyn Fn(usize) -> Result<HostBuffer>;

/// Where each expert is, for kernels. It keeps alive all memory that it names.
///
/// Set the rows that have changed and the scores, add the slots that misses may take, and
/// [`open`](Self::open) a step. Nothing can be set or added until that is [closed](Self::close).
pub struct Table {
    layout: Arc<Layout>,
    /// Leaked if the device may still be using it.
    memory: ManuallyDrop<Memory>,
    /// Tells this backend's streams from others.
    device: usize,
    /// What each step starts from.
    initial_step: Step,
    /// The rows that have no slot, and that only the host can read.
    unreachable_rows: usize,
    has_unpinned_victim: bool,
    calls: u32,
    step: Option<Arc<dyn Timeline>>,
    process: Process,
}

struct Memory {
    /// The table in pinned RAM.
    image: HostBuffer,
    image_alias: u64,
    on_device: DeviceBuffer,
    doorbell: Doorbell,
    mailbox_alias: u64,
    /// By row: the chunk that its source lies in.
    chunks: Vec<Option<Held>>,
    /// By row: its source while it has no other RAM.
    default_sources: Vec<u64>,
    /// The lists and the pieces that those sources name.
    scattered: Vec<Held>,
    targets: Targets,
}

impl Table {
    /// Makes a table in which every expert is in the file, once the kernel has passed its self-test.
    /// `pin` pins so many bytes with `backend`, in the way in which the experts are pinned.
    pub fn new(
        backend: &Arc<dyn Backend>,
        layers: Vec<Layer>,
        pin: impl Fn(usize) -> Result<HostBuffer>,
    ) -> Result<Self> {
        let layout = Layout::new(layers)?;
        let stream = Queue::for_kernels(backend)?;
        let max_polls = self_test::run(&stream, &pin)?;
        let largest = layout.slot_sizes.iter().copied().max().unwrap_or(1);
        let bounce_bytes = largest.next_multiple_of(256).min(MAX_BOUNCE_BYTES);
        let mut table =
            Self::untested(&stream, layout, &pin, abi::MAX_BOUNCE_BUFFERS, bounce_bytes)?;
        table.set_max_polls(max_polls);
        Ok(table)
    }

    /// Takes fewer bounce `buffers` if that many are refused.
    pub(super) fn untested(
        stream: &Queue,
        layout: Layout,
        pin: Pin,
        mut buffers: usize,
        bounce_bytes: usize,
    ) -> Result<Self> {
        let len = layout.sections.targets.end.next_multiple_of(256);
        let mut pinned = loop {
            match pin(len + MAILBOX_BYTES + buffers * bounce_bytes) {
                Err(error) if error.is_refusal() && buffers > MIN_BOUNCE_BUFFERS => buffers /= 2,
                pinned => break pinned?,
            }
        };
        let image_alias =
            pinned.alias_on(stream.backend()).ok_or(Error::Unsupported("a device alias"))?;
        let id = stream.timeline().stream_id().ok_or(Error::Unsupported("running kernels"))?;
        let mut image = pinned.split_front(len)?;
        image.fill(0);
        values_in::<u32>(&mut image)[0] = 1;
        for (row, place) in (0..).zip(values_in(&mut image[layout.sections.places.clone()])) {
            *place = if layout.expert_in(row).is_some() { abi::MISS } else { abi::ABSENT };
        }
        let on_device = stream.allocate_zeroed(len)?;

        let layout = Arc::new(layout);
        let memory = Memory {
            image,
            image_alias,
            on_device,
            doorbell: Doorbell::new(layout.clone(), &mut pinned, buffers, bounce_bytes)?,
            mailbox_alias: image_alias + len as u64,
            chunks: vec![None; layout.row_count()],
            default_sources: vec![abi::ON_FILE; layout.row_count()],
            scattered: Vec::new(),
            targets: Targets::new(&layout.slot_sizes),
        };
        let (bounce_buffers, bounce_bytes) = (buffers as u32, bounce_bytes as u32);
        Ok(Self {
            memory: ManuallyDrop::new(memory),
            device: id.device,
            initial_step: Step { bounce_buffers, bounce_bytes, ..Step::default() },
            unreachable_rows: layout.rows().iter().flatten().count(),
            has_unpinned_victim: false,
            layout,
            calls: 0,
            step: None,
            process: Process::current(),
        })
    }

    pub(super) fn set_max_polls(&mut self, polls: u32) {
        self.initial_step.max_polls = polls;
    }

    /// The host's end of the doorbell.
    pub fn doorbell(&self) -> Doorbell {
        self.memory.doorbell.clone()
    }

    /// The pinned RAM that the table and its doorbell take.
    pub fn pinned_bytes(&self) -> usize {
        self.memory.image.chunk_addresses().len()
    }

    /// Says that these experts lie in pinned pieces for good. That holds for each from the next
    /// [`set_row`](Self::set_row) on, whenever it names no other RAM.
    pub fn set_scattered(
        &mut self,
        queue: &Queue,
        images: &[(usize, Arc<Scattered>)],
    ) -> Result<()> {
        self.check_closed()?;
        let (backend, mut all) = (self.memory.on_device.backend().clone(), Vec::new());
        let mut lists = Vec::new();
        for (expert, image) in images {
            let row = self.layout.row_of(*expert)?;
            if self.layout.expert_in(row).is_none_or(|(_, size)| size != image.size()) {
                return Err(Error::Invalid(format!("pieces that do not make expert {expert}")));
            }
            let (first, pieces) = (size_of_val(&all[..]) as u64, image.aliases_on(&backend));
            lists.push((row as usize, pieces.is_some().then_some(first)));
            all.extend(pieces.into_iter().flatten());
        }
        let mut bytes = HostBuffer::map(size_of_val(&all[..]).max(1), false)?;
        values_in(&mut bytes).copy_from_slice(&all);
        let mut on_device = Transfer::new(DeviceBuffer::allocate(&backend, bytes.len())?);
        queue.upload([CopyOp::new(&Arc::new(bytes), &mut on_device)])?;
        let on_device = on_device.finish()?;

        for (row, first) in lists {
            let list = |first| on_device.address() + first + abi::SCATTERED;
            self.memory.default_sources[row] = first.map_or(abi::UNPINNED, list);
        }
        self.memory.scattered.push(Arc::new(on_device));
        self.memory.scattered.extend(images.iter().map(|(_, image)| image.clone() as Held));
        Ok(())
    }

    /// Says which slot has `expert`, if one has, and which RAM has it, if any has. A write to that
    /// RAM or that slot during a step gives the engine wrong bytes.
    pub fn set_row(
        &mut self,
        expert: usize,
        slot: Option<u32>,
        home: Option<&HostBuffer>,
    ) -> Result<()> {
        self.check_closed()?;
        let row = self.layout.row_of(expert)?;
        let size = self.layout.expert_in(row).map_or(0, |(_, size)| size);
        let readable = home.filter(|home| home.size() >= size).and_then(|home| {
            let alias = home.alias_on(self.memory.on_device.backend())?;
            Some((alias, home.chunk()))
        });
        let (source, chunk) = match (readable, home) {
            (Some((alias, chunk)), _) => (alias, Some(chunk)),
            (None, Some(_)) => (abi::UNPINNED, None),
            (None, None) => (self.memory.default_sources[row as usize], None),
        };
        let place = slot.and_then(|slot| i32::try_from(slot).ok()).unwrap_or(abi::MISS);

        let (Memory { image, chunks, .. }, sections) = (&mut *self.memory, &self.layout.sections);
        let row = row as usize;
        let places = values_in(&mut image[sections.places.clone()]);
        let old_place = mem::replace(&mut places[row], place);
        let sources = values_in(&mut image[sections.sources.clone()]);
        let old_source = mem::replace(&mut sources[row], source);
        chunks[row] = chunk;
        let is_unreachable = |place, source| place == abi::MISS && source <= abi::UNPINNED;
        self.unreachable_rows += usize::from(is_unreachable(place, source));
        self.unreachable_rows -= usize::from(is_unreachable(old_place, old_source));
        Ok(())
    }

    /// Sets the score of each expert, from 0 on. A miss without one never stays in the cache.
    pub fn set_scores(&mut self, scores: impl Iterator<Item = Option<f32>>) -> Result<()> {
        self.check_closed()?;
        let section = &mut self.memory.image[self.layout.sections.scores.clone()];
        let array: &mut [f32] = values_in(section);
        for (row, score) in self.layout.rows().iter().zip(scores) {
            if let Some(row) = row {
                array[*row as usize] = score.unwrap_or(-1.0);
            }
        }
        Ok(())
    }

    /// Lets the next step's misses pass through `slot`. A ring's slots after the 512th are unused.
    /// Several banks may have the same memory in their rings, since one call runs at a time.
    pub fn add_ring_slot(&mut self, bank: usize, slot: Slot) -> Result<()> {
        self.check_slot(slot)?;
        self.memory.targets.add_ring_slot(bank, slot)
    }

    /// Lets a miss of the next step evict `victim` from `slot`, if the miss scores more than
    /// `threshold` and the step has not used `victim`. A miss tries the first victim that is left.
    /// Unless the miss is in the file itself, it passes over victims that would drop to the file.
    pub fn add_victim(
        &mut self,
        bank: usize,
        slot: Slot,
        victim: usize,
        threshold: f32,
    ) -> Result<()> {
        self.check_slot(slot)?;
        let row = self.layout.row_of(victim)?;
        let sources = &mut self.memory.image[self.layout.sections.sources.clone()];
        // A victim in the file is evicted only by a miss from the file, which needs the host anyway.
        self.has_unpinned_victim |= values_in::<u64>(sources)[row as usize] == abi::UNPINNED;
        self.memory.targets.add_victim(bank, slot, row, threshold)
    }

    /// Whether a kernel of the next step may ring the doorbell.
    pub fn needs_host(&self) -> bool {
        self.unreachable_rows > 0 || self.has_unpinned_victim
    }

    /// Sends the table to the device, for the kernels that `timeline` runs from now on. After an
    /// error no step is open, and [`close`](Self::close) forgets the slots that were added.
    pub fn open(&mut self, timeline: &Arc<dyn Timeline>) -> Result<()> {
        self.check_closed()?;
        self.check_stream(timeline)?;
        timeline.check_not_capturing()?;
        let Memory { image, image_alias, on_device, targets, doorbell, .. } = &mut *self.memory;
        for copy in targets.copies() {
            copy.order_before(timeline)?;
        }

        let len = targets.write(image, &self.layout.sections, on_device.address())?;
        let (epoch, next_serial) = doorbell.next_epoch();
        values_in(&mut image[self.layout.sections.step.clone()])[0] =
            Step { epoch, next_serial, filled: next_serial, ..self.initial_step };

        let (to, from) = (on_device.address(), *image_alias);
        let copy = abi::Copy { to, from, len: len as u64, cleared: 0 };
        // SAFETY: both ends are ours, and while a step is open neither is touched or freed.
        unsafe { timeline.launch(&Launch::copy(copy)) }?;
        self.step = Some(timeline.clone());
        Ok(())
    }

    /// The timeline of the step that is open, if one is.
    pub fn timeline(&self) -> Option<&Arc<dyn Timeline>> {
        self.step.as_ref()
    }

    /// Enqueues the kernel. Unless `timeline` is being captured, it must be that of the open step.
    pub fn resolve(
        &mut self,
        layer: u32,
        routing: &Routing,
        timeline: &Arc<dyn Timeline>,
    ) -> Result<()> {
        self.check_stream(timeline)?;
        let (layer, rows) = self.layout.layer(layer)?;
        if self.step.as_ref().is_none_or(|step| step.stream_id() != timeline.stream_id()) {
            match timeline.check_not_capturing() {
                Err(error) if error.is_capturing() => {}
                checked => return checked.and(Err(Routing::outside_step())),
            }
        }
        if routing.count == 0 {
            return Ok(());
        }
        self.calls = self.calls.checked_add(1).unwrap_or(1);
        let (sections, base) = (&self.layout.sections, self.memory.on_device.address());
        let at = |offset: usize| base + offset as u64;
        let call = abi::Resolve {
            ids: routing.ids,
            slots: routing.slots,
            is_open: base,
            step: at(sections.step.start),
            places: at(sections.places.start),
            scores: at(sections.scores.start),
            sources: at(sections.sources.start),
            uses: at(sections.uses.start),
            bank: at(sections.banks.start + layer.bank * size_of::<Bank>()),
            targets: at(sections.targets.start),
            mailbox: self.memory.mailbox_alias,
            bounce: self.memory.mailbox_alias + MAILBOX_BYTES as u64,
            size: layer.size as u64,
            count: routing.count as u32,
            is_wide: (routing.width == IdWidth::Bits64).into(),
            layer: layer.number,
            first: rows.start,
            experts: rows.len() as u32,
            widest: layer.widest.try_into().unwrap_or(u32::MAX),
            number: self.calls,
            unused: 0,
        };
        // SAFETY: `routing` vouches for its arrays, and that this table outlives the kernel. All
        // else that an open table names is held until it is closed, and a closed one is not
        // followed.
        unsafe { timeline.launch(&Launch::resolve(call)) }
    }

    /// Waits for the step's work, and forgets the slots that were added. After an error the step is
    /// still open. If none was open, the log is empty.
    pub fn close(&mut self) -> Result<Log> {
        let mut log = Log::default();
        if let Some(timeline) = &self.step {
            timeline.check_not_capturing()?;
            let (base, targets) = (self.memory.on_device.address(), self.memory.targets.len());
            let start = self.layout.sections.step.start;
            let end = self.layout.sections.targets.start + targets * size_of::<Target>();
            let copy = abi::Copy {
                to: self.memory.image_alias + start as u64,
                from: base + start as u64,
                len: (end - start) as u64,
                cleared: base,
            };
            // SAFETY: as in `open`.
            unsafe { timeline.launch(&Launch::copy(copy)) }?;
            timeline.record()?.wait()?;
            self.step = None;
            self.memory.doorbell.next_epoch();
            log = Log::take(&self.layout, &mut self.memory.image, targets);
            let is_stray = self.memory.doorbell.take_stray();
            log.fault = log.fault.or(is_stray.then_some(Fault::Stray));
        }
        self.memory.targets.clear();
        self.has_unpinned_victim = false;
        Ok(log)
    }

    fn check_slot(&self, slot: Slot) -> Result<()> {
        self.check_closed()?;
        if Arc::ptr_eq(slot.memory.in_flight().backend(), self.memory.on_device.backend()) {
            return Ok(());
        }
        Err(Error::Invalid(format!("slot {} is of another backend", slot.number)))
    }

    fn check_closed(&self) -> Result<()> {
        self.step.as_ref().map_or(Ok(()), |_| Err(Error::Invalid("a step is open".into())))
    }

    fn check_stream(&self, timeline: &Arc<dyn Timeline>) -> Result<()> {
        match timeline.stream_id() {
            Some(id) if id.device == self.device => Ok(()),
            _ => Err(Error::Invalid("kernels need a stream of the store's own backend".into())),
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        // One failed wait says little about the work behind it, so ask twice before leaking.
        if self.process.is_current() && (self.close().is_ok() || self.close().is_ok()) {
            // SAFETY: this is the last use of the field.
            unsafe { ManuallyDrop::drop(&mut self.memory) }
        }
    }
}
