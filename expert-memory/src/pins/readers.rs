//! The threads that fill host memory from the source, ahead of or behind the ladder.
//!
//! Memory is split into spans that travel to a reader and back, and are joined again in order. So
//! no byte ever has two owners, and the caller can pin the front while the rest is being filled.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender},
    },
    thread::{self, Scope},
};

use hostpin_hal::{self as hal, HostBuffer, HostMemory};
use parking_lot::Mutex;

use super::{layout::Layout, ram::Ram};
use crate::{Error, Result, ladder::Ladder, progress::Tracker};

/// Large enough that handing a span over costs nothing, small enough to keep all readers busy.
const MAX_SPAN_BYTES: usize = 16 << 20;
/// Available RAM is read about once for this many bytes filled.
const MAX_WATCH_INTERVAL_BYTES: u64 = 256 << 20;

/// Writes the cell of the expert at a position.
pub(super) type FillCell<'a> = &'a (dyn Fn(usize, &mut [u8]) -> Result<()> + Sync);

/// What is to be read, shared by all readers.
pub(super) struct ReadPlan<'a> {
    fill: FillCell<'a>,
    layout: &'a Layout,
    ram: &'a Ram,
    /// The first block that will not be filled. It is lowered when RAM runs low or the load ends.
    limit: AtomicUsize,
}

struct Span {
    blocks: Range<usize>,
    memory: HostBuffer,
}

/// A filled span, or none if it lies past the limit.
type ReadOutcome = thread::Result<Result<Option<Span>>>;

pub(super) struct Readers<'a> {
    work: &'a ReadPlan<'a>,
    span_bytes: usize,
    to_fill: Sender<Span>,
    outcomes: Receiver<ReadOutcome>,
    out_of_order: BTreeMap<usize, Span>,
    filled_blocks: usize,
    counted_blocks: usize,
    /// Memory that is filled, in order, each piece as long as its allocation allows.
    pub filled: VecDeque<HostBuffer>,
}

impl<'a> ReadPlan<'a> {
    pub fn new(fill: FillCell<'a>, layout: &'a Layout, ram: &'a Ram) -> Self {
        Self { fill, layout, ram, limit: AtomicUsize::new(layout.lens().len()) }
    }

    fn fill(&self, mut span: Span) -> Result<Option<Span>> {
        let experts = self.layout.experts(span.blocks.clone());
        let start = self.layout.place(experts.start).start;
        let interval = self.ram.floor.clamp(1, MAX_WATCH_INTERVAL_BYTES) as usize;
        let takes_ram = span.memory.memory() == HostMemory::Pageable;
        let watch_is_due = start / interval != (start + span.memory.len()) / interval;
        if takes_ram && watch_is_due && self.ram.is_low(0)? {
            self.limit.fetch_min(span.blocks.start, Relaxed);
        }
        for position in experts {
            if span.blocks.start >= self.limit.load(Relaxed) {
                return Ok(None);
            }
            let place = self.layout.place(position);
            let cell = &mut span.memory[place.start - start..place.end - start];
            (self.fill)(position, cell)?;
        }
        Ok(Some(span))
    }
}

impl<'a> Readers<'a> {
    pub fn start(scope: &'a Scope<'a, '_>, work: &'a ReadPlan<'a>, threads: usize) -> Result<Self> {
        let lens = work.layout.lens();
        let (to_fill, spans) = mpsc::channel();
        let (report, outcomes) = mpsc::channel();
        let spans = Arc::new(Mutex::new(spans));
        for started in 0..threads.min(lens.len()) {
            let (spans, report) = (spans.clone(), report.clone());
            let next = move || spans.lock().recv();
            let read = move || {
                while let Ok(span) = next() {
                    let outcome = panic::catch_unwind(AssertUnwindSafe(|| work.fill(span)));
                    if report.send(outcome).is_err() {
                        break;
                    }
                }
            };
            match thread::Builder::new().name("hostpin-read".into()).spawn_scoped(scope, read) {
                Ok(_) => {}
                Err(cause) if started == 0 => {
                    return Err(hal::Error::Os { call: "starting a reader thread", cause }.into());
                }
                Err(cause) => {
                    tracing::info!(started, threads, %cause, "reading with fewer threads");
                    break;
                }
            }
        }
        Ok(Self {
            work,
            span_bytes: MAX_SPAN_BYTES.min(lens.iter().sum::<usize>() / (4 * threads)),
            to_fill,
            outcomes,
            out_of_order: BTreeMap::new(),
            filled_blocks: 0,
            counted_blocks: 0,
            filled: VecDeque::new(),
        })
    }

    /// The first block that will not be filled.
    pub fn limit(&self) -> usize {
        self.work.limit.load(Relaxed)
    }

    pub fn stop_at(&self, block: usize) {
        self.work.limit.fetch_min(block, Relaxed);
    }

    /// Starts filling `memory` with `blocks`, which follow those of the call before.
    pub fn fill(&self, mut memory: HostBuffer, blocks: Range<usize>) -> Result<()> {
        let mut spans = Ladder::new(self.span_bytes, 0);
        while let Some(run) = spans.next(&self.work.layout.lens()[blocks.clone()]) {
            spans.pass(&run);
            let blocks = blocks.start + run.units.start..blocks.start + run.units.end;
            let span = Span { blocks, memory: memory.split_front(run.bytes)? };
            self.to_fill.send(span).map_err(|_| Error::Cancelled)?;
        }
        Ok(())
    }

    /// Waits until the blocks before `end` are filled. False if the limit fell short of that.
    ///
    /// Only the blocks before `end` count as progress, however far the readers are, because a group
    /// of stores paces its pins by the progress.
    pub fn wait_for(&mut self, end: usize, tracker: &mut Tracker) -> Result<bool> {
        loop {
            let done_blocks = self.filled_blocks.min(end).max(self.counted_blocks);
            let newly_done = self.counted_blocks..done_blocks;
            self.counted_blocks = done_blocks;
            tracker.add(self.work.layout.bytes(newly_done))?;
            if self.filled_blocks >= end.min(self.limit()) {
                return Ok(self.filled_blocks >= end);
            }
            let outcome = self.outcomes.recv().map_err(|_| Error::Cancelled)?;
            if let Some(span) = outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))? {
                self.out_of_order.insert(span.blocks.start, span);
            }
            while let Some(span) = self.out_of_order.remove(&self.filled_blocks) {
                self.filled_blocks = span.blocks.end;
                let apart = match self.filled.back_mut() {
                    Some(last) => last.join(span.memory).err(),
                    None => Some(span.memory),
                };
                self.filled.extend(apart);
            }
        }
    }
}

impl Drop for Readers<'_> {
    fn drop(&mut self) {
        self.stop_at(0);
    }
}
