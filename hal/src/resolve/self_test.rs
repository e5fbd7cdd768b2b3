//! The kernel's self-test, which makes it safe to ship for cards that it has never run on.
//!
//! Steps that the host does not answer show that the kernel gives up, and how long a poll of the host
//! takes. Then one small step takes every path that a miss can.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use super::{Doorbell, Fault, IdWidth, Layer, Log, Slot, Table, Taken, layout::Layout, table::Pin};
use crate::{DeviceBuffer, Error, HostBuffer, Queue, Result, Scattered, Transfer, kernel::Arrays};

/// How long a kernel waits for the host: half of what Windows lets it run.
const TIME_LIMIT: Duration = Duration::from_secs(1);
/// So many polls are within the limit on any link. A busy card can make a trial seem slower.
const MIN_POLLS: u32 = 100_000;
/// A trial is made longer until it takes this long, so that its launch counts for little.
const TRIAL: Duration = Duration::from_millis(2);

/// The staged expert takes five bounce buffers, and there are two. So a stale cache would show.
const BOUNCE_BYTES: usize = 256;
const SIZE: usize = 5 * BOUNCE_BYTES;
/// Each slot has an expert's bytes before this offset in one array, and the others in a second.
const SPLIT: usize = 402;

// The experts. The first two start in slots 5 and 4, and the slots before those are the ring.
const HIT: usize = 0;
const VICTIM: usize = 1;
const HOT: usize = 2;
const COLD: usize = 3;
const SCATTERED: usize = 4;
const STAGED: usize = 5;

/// Where each piece of the scattered expert lies, and its length. They are written as vectors, as
/// words and as bytes.
const PIECES: [(usize, usize); 3] = [(48, 261), (401, 500), (1030, 519)];

const IDS: [i64; 7] =
    [COLD as i64, HIT as i64, HOT as i64, -1, STAGED as i64, HOT as i64, SCATTERED as i64];
const SLOTS: [i64; 7] = [0, 5, 4, -1, 2, 4, 1];
/// The misses, each with its slot.
const ARRIVALS: [(usize, usize); 4] = [(COLD, 0), (SCATTERED, 1), (STAGED, 2), (HOT, 4)];

struct Rig<'a> {
    table: Table,
    stream: &'a Queue,
    arrays: Arrays,
    slots: Vec<Transfer<DeviceBuffer>>,
}

/// Returns how often a kernel may poll the host within the time limit.
pub(crate) fn run(stream: &Queue, pin: Pin) -> Result<u32> {
    let mut rig = Rig::new(stream, pin)?;
    let (is_over, doorbell) = (AtomicBool::new(false), rig.table.doorbell());
    let max_polls = rig.measure_max_polls()?;
    rig.table.set_max_polls(max_polls);
    let log = thread::scope(|scope| {
        let host = thread::Builder::new().spawn_scoped(scope, || answer(&doorbell, &is_over));
        host.map_err(|cause| Error::Os { call: "starting a thread", cause })?;
        let log = rig.step();
        is_over.store(true, Relaxed);
        log
    })?;
    ensure(log.fault.is_none(), "a kernel that waits for the host")?;
    ensure(log.taken == [Taken { victim: VICTIM, admitted: Some(HOT) }], WRONG)?;
    rig.check_results().map(|()| max_polls)
}

const WRONG: &str = "the kernel, which gave a wrong result in its self-test,";

fn ensure(holds: bool, feature: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Unsupported(feature)) }
}

fn bytes_of(expert: usize) -> Vec<u8> {
    (0..SIZE).map(|at| ((at + 37 * expert) % 251 + 1) as u8).collect()
}

fn scatter(mut pinned: HostBuffer) -> Result<Arc<Scattered>> {
    let mut bytes = bytes_of(SCATTERED).into_iter();
    for (at, len) in PIECES {
        pinned[at..][..len].iter_mut().zip(&mut bytes).for_each(|(place, byte)| *place = byte);
    }
    let (pinned, mut image) = (Arc::new(pinned), Scattered::default());
    PIECES.into_iter().try_for_each(|(at, len)| image.push_buffer(&pinned, at..at + len))?;
    Ok(Arc::new(image))
}

fn answer(doorbell: &Doorbell, is_over: &AtomicBool) {
    while !is_over.load(Relaxed) {
        for miss in doorbell.take_request().unwrap_or_default() {
            miss.write(0, &bytes_of(miss.expert()));
        }
        thread::yield_now();
    }
}

impl<'a> Rig<'a> {
    fn new(stream: &'a Queue, pin: Pin) -> Result<Self> {
        let mut layer = Layer::new(0, SIZE, (0..=STAGED).map(|it| (it as u32, it)).collect());
        layer.ranges = 2;
        let mut table = Table::untested(stream, Layout::new(vec![layer])?, pin, 2, BOUNCE_BYTES)?;
        let mut pinned = pin(5 * SIZE)?;
        for (expert, slot) in [(VICTIM, Some(4)), (HOT, None), (COLD, None)] {
            let mut home = pinned.split_front(SIZE)?;
            home.copy_from_slice(&bytes_of(expert));
            table.set_row(expert, slot, Some(&home))?;
        }
        table.set_scattered(stream, &[(SCATTERED, scatter(pinned)?)])?;
        table.set_row(SCATTERED, None, None)?;
        table.set_row(HIT, Some(5), None)?;
        table.set_scores((0..=STAGED).map(|it| Some(if it == HOT { 2.0 } else { 0.0 })))?;

        // The first array's slots are aligned, as those of a whole expert are, and the second's not.
        let mut first = DeviceBuffer::allocate(stream.backend(), 5 * SIZE)?;
        let mut second = DeviceBuffer::allocate(stream.backend(), 5 * (SIZE - SPLIT))?;
        let slots = (0..5).map(|_| {
            let front = first.split_front(SIZE)?.split_front(SPLIT)?;
            let parts = vec![(0, front), (SPLIT, second.split_front(SIZE - SPLIT)?)];
            DeviceBuffer::compose(parts, SIZE).map(Transfer::new)
        });
        let mut arrays = Arrays::new(stream, IDS.len(), IdWidth::Bits32)?;
        arrays.set(&IDS)?;
        Ok(Self { table, stream, arrays, slots: slots.collect::<Result<_>>()? })
    }

    fn measure_max_polls(&mut self) -> Result<u32> {
        let mut polls = 1024;
        loop {
            self.table.set_max_polls(polls);
            let took = self.unanswered_step()?.min(self.unanswered_step()?);
            if took >= TRIAL || polls > u32::MAX / 4 {
                let max_polls = f64::from(polls) * TIME_LIMIT.div_duration_f64(took);
                return Ok((max_polls as u32).max(MIN_POLLS));
            }
            polls *= 4;
        }
    }

    fn unanswered_step(&mut self) -> Result<Duration> {
        let started = Instant::now();
        let has_given_up = self.step()?.fault == Some(Fault::NotStaged);
        ensure(has_given_up, WRONG).map(|()| started.elapsed())
    }

    fn step(&mut self) -> Result<Log> {
        let (table, timeline) = (&mut self.table, self.stream.timeline());
        let slot = |at: usize| Slot { memory: &self.slots[at], offset: 0, number: at as u32 };
        for at in 0..4 {
            table.add_ring_slot(0, slot(at))?;
        }
        table.add_victim(0, slot(4), VICTIM, 1.0)?;
        table.open(timeline)?;
        // SAFETY: the table and the arrays both wait for the stream before they go.
        table.resolve(0, &unsafe { self.arrays.routing(0..IDS.len()) }?, timeline)?;
        table.close()
    }

    fn check_results(&mut self) -> Result<()> {
        ensure(self.arrays.results()?.0 == SLOTS, WRONG)?;
        for (expert, slot) in ARRIVALS {
            let mut bytes = Transfer::new(HostBuffer::map(SIZE, false)?);
            self.stream.write_back([(&mut self.slots[slot], &mut bytes, SIZE)])?;
            ensure(**bytes.wait()? == bytes_of(expert), WRONG)?;
        }
        Ok(())
    }
}
