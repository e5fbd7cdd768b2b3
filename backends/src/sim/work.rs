//! Pending work, and running no more of it than a fence needs.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    slice,
};

use hostpin_hal::{DeviceCopy, RawCopy, kernel::Launch};

use super::{
    Shared, State,
    kernel_memory::KernelMemory,
    memory::{host_address, overlap},
};

/// The point after the operations of one stream that are numbered up to `position`.
#[derive(Clone, Copy)]
pub(super) struct Point {
    stream: u64,
    position: u64,
}

pub(super) type Reader = Box<dyn FnOnce(&[u8]) + Send>;

/// A device address here is [where the contents are kept](super::memory::Memory::locate), but for
/// the `address` of a read.
pub(super) enum Op {
    Upload(Checked),
    Download(Checked),
    Within(DeviceCopy),
    Zero { address: u64, len: usize },
    Read { address: u64, len: usize, kept_at: Vec<(Range<usize>, u64)>, reader: Reader },
    Write { address: u64, bytes: Vec<u8> },
    Kernel(Launch),
    WaitFor(Point),
}

/// A copy whose host range stays valid until it has run.
pub(super) struct Checked(pub RawCopy);

// SAFETY: whoever enqueues a copy lends its host range to the device, whichever thread that is.
unsafe impl Send for Checked {}

impl Op {
    /// Whether it writes in a range or, if that `is_written` meanwhile, uses it at all. Host and
    /// device addresses never coincide, so one question serves for both. A kernel's own accesses
    /// are checked when it runs.
    fn conflicts(&self, start: u64, len: usize, is_written: bool) -> bool {
        let writes = |address, bytes| overlap(start, len, address, bytes);
        let reads = |address, bytes| is_written && writes(address, bytes);
        match self {
            Self::Upload(Checked(copy)) => {
                reads(host_address(copy.host), copy.len) || writes(copy.device, copy.len)
            }
            Self::Download(Checked(copy)) => {
                writes(host_address(copy.host), copy.len) || reads(copy.device, copy.len)
            }
            Self::Within(copy) => reads(copy.from, copy.len) || writes(copy.to, copy.len),
            Self::Zero { address, len } => writes(*address, *len),
            Self::Read { address, len, kept_at, .. } => {
                reads(*address, *len) || kept_at.iter().any(|(part, at)| reads(*at, part.len()))
            }
            Self::Write { address, bytes } => writes(*address, bytes.len()),
            Self::Kernel(_) | Self::WaitFor(_) => false,
        }
    }

    /// Does the work. A kernel's reader is returned with its bytes, to be called unlocked.
    fn run(self, point: Point, state: &mut State) -> Option<(Reader, Vec<u8>)> {
        let State { memory, work, violations, .. } = state;
        match self {
            Self::Upload(Checked(RawCopy { host, device, len, .. })) => {
                // SAFETY: whoever enqueued the copy keeps its source allocated and unwritten.
                let bytes = unsafe { memory.host_bytes(host, len) };
                memory.contents.write(device, &bytes);
            }
            Self::Download(Checked(RawCopy { host, device, len, .. })) => {
                // SAFETY: whoever enqueued the copy keeps its destination allocated and untouched.
                let target = unsafe { slice::from_raw_parts_mut(host.as_ptr(), len) };
                memory.contents.read(device, target);
            }
            Self::Within(DeviceCopy { from, to, len, .. }) => {
                let mut bytes = vec![0; len];
                memory.contents.read(from, &mut bytes);
                memory.contents.write(to, &bytes);
            }
            Self::Zero { address, len } => memory.contents.zero(address, len),
            Self::Write { address, bytes } => memory.contents.write(address, &bytes),
            // The range was checked at the launch, and cannot be freed with work pending.
            Self::Read { address, len, reader, .. } => {
                return Some((reader, memory.read(address, len).unwrap_or_default()));
            }
            Self::Kernel(launch) => {
                let check_unraced = &|at, len, writes| work.check_unraced(point, at, len, writes);
                let outcome = launch.simulate(&mut KernelMemory { memory, check_unraced });
                violations.extend(outcome.err().map(|cause| format!("in a kernel, {cause}")));
            }
            Self::WaitFor(_) => {}
        }
        None
    }
}

#[derive(Default)]
pub(super) struct Work {
    /// Each stream's pending operations with their positions. An idle stream has no entry.
    pending: BTreeMap<u64, VecDeque<(u64, Op)>>,
    /// Numbers both streams and operations.
    clock: u64,
}

impl Work {
    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn push(&mut self, stream: u64, op: Op) {
        let position = self.tick();
        self.pending.entry(stream).or_default().push_back((position, op));
    }

    pub fn end(&self, stream: u64) -> Point {
        Point { stream, position: self.clock }
    }

    pub fn ends(&self) -> Vec<Point> {
        self.pending.keys().map(|&stream| self.end(stream)).collect()
    }

    pub fn has_passed(&self, point: Point) -> bool {
        self.head(point).is_none()
    }

    pub fn check_idle(&self, start: u64, len: usize) -> Result<(), String> {
        if self.pending.values().flatten().any(|(_, op)| op.conflicts(start, len, true)) {
            return Err(format!("releasing {len} bytes at {start:#x} with work pending on them"));
        }
        Ok(())
    }

    /// Checks an access of the kernel at `point` against what was enqueued before it and is still
    /// pending, which is what the kernel was not ordered after.
    fn check_unraced(
        &self,
        point: Point,
        start: u64,
        len: usize,
        is_write: bool,
    ) -> Result<(), String> {
        let is_earlier = |(position, _): &&(u64, Op)| *position < point.position;
        let mut earlier = self.pending.values().flat_map(|ops| ops.iter().take_while(is_earlier));
        if earlier.any(|(_, op)| op.conflicts(start, len, is_write)) {
            return Err(format!("{len} bytes at {start:#x} are in use on another stream"));
        }
        Ok(())
    }

    pub fn abandon(&mut self) -> Vec<(u64, Op)> {
        std::mem::take(&mut self.pending).into_values().flatten().collect()
    }

    fn head(&self, point: Point) -> Option<&Op> {
        let (position, op) = self.pending.get(&point.stream)?.front()?;
        (*position <= point.position).then_some(op)
    }

    /// Takes the next operation that `point` depends on. A wait names an earlier point, so the
    /// walk ends.
    fn next_for(&mut self, mut point: Point) -> Option<(Point, Op)> {
        while let &Op::WaitFor(other) = self.head(point)? {
            if self.has_passed(other) {
                break;
            }
            point = other;
        }
        let ops = self.pending.get_mut(&point.stream)?;
        let (position, op) = ops.pop_front()?;
        if ops.is_empty() {
            self.pending.remove(&point.stream);
        }
        Some((Point { position, ..point }, op))
    }
}

impl Shared {
    pub(super) fn run_to(&self, point: Point) {
        let _running = self.running.lock();
        loop {
            let mut state = self.state.lock();
            let Some((at, op)) = state.work.next_for(point) else { return };
            let report = op.run(at, &mut state);
            drop(state);
            if let Some((reader, bytes)) = report {
                reader(&bytes);
            }
        }
    }
}
