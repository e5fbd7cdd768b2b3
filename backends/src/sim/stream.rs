//! Streams, copy queues and their fences.

use std::{
    any::Any,
    ffi::c_void,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use hostpin_hal::{
    CopyQueue, DeviceCopy, Error, Fence, Graph, RawCopy, Result, StreamId, Timeline, kernel::Launch,
};
use parking_lot::MutexGuard;

use super::{
    Call, Shared, State,
    memory::host_address,
    work::{Checked, Op, Point},
};

/// The stream of a simulated engine. Its kernels run only when a fence that covers them is driven.
pub struct Stream {
    shared: Arc<Shared>,
    id: u64,
}

impl Stream {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let id = shared.state.lock().work.tick();
        Self { shared, id }
    }

    /// Counts a call that cannot go into a graph.
    fn enter(&self, call: Call) -> Result<MutexGuard<'_, State>> {
        let mut state = self.uncaptured()?;
        state.faults.enter(call)?;
        Ok(state)
    }

    fn uncaptured(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.shared.enter()?;
        if state.captures.contains_key(&self.id) { Err(Error::capturing()) } else { Ok(state) }
    }

    /// Enqueues a kernel that reads device memory, or pinned memory by its alias, and hands the
    /// bytes to `reader`.
    ///
    /// `reader` runs on the thread that drives the fence, perhaps inside a destructor, so it
    /// should note what it finds and not panic.
    pub fn read(
        &self,
        address: u64,
        len: usize,
        reader: impl FnOnce(&[u8]) + Send + 'static,
    ) -> Result<()> {
        let mut state = self.uncaptured()?;
        state.faults.check_device()?;
        let host = state.memory.host_behind(address, len, false);
        let host = state.police(host)?.map(host_address);
        let kept_at = match host {
            Some(host) => vec![(0..len, host)],
            None => state.memory.locate(address, len).unwrap_or_default(),
        };
        state.work.push(self.id, Op::Read { address, len, kept_at, reader: Box::new(reader) });
        Ok(())
    }

    /// Enqueues a kernel that writes device memory.
    pub fn write(&self, address: u64, bytes: Vec<u8>) -> Result<()> {
        let mut state = self.uncaptured()?;
        state.faults.check_device()?;
        let parts = state.memory.locate(address, bytes.len());
        for (part, address) in state.police(parts)? {
            state.work.push(self.id, Op::Write { address, bytes: bytes[part].into() });
        }
        Ok(())
    }

    /// Runs every kernel enqueued so far, and what they wait for. It is not a call and cannot fail.
    pub fn synchronize(&self) {
        let end = self.shared.state.lock().work.end(self.id);
        self.shared.run_to(end);
    }
}

// SAFETY: a fence passes only when `run_to` has run all that was enqueued before it, and `run_to`
// never steps over a wait.
unsafe impl Timeline for Stream {
    fn record(&self) -> Result<Arc<dyn Fence>> {
        let point = self.enter(Call::Record)?.work.end(self.id);
        Ok(Arc::new(LazyFence { shared: self.shared.clone(), point, polls: AtomicU32::new(0) }))
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        drop(self.enter(Call::WaitFor)?);
        match (&**fence as &dyn Any).downcast_ref::<LazyFence>() {
            Some(ours) if Arc::ptr_eq(&ours.shared, &self.shared) => {
                self.shared.enter()?.work.push(self.id, Op::WaitFor(ours.point));
                Ok(())
            }
            _ => fence.wait(),
        }
    }

    fn check_not_capturing(&self) -> Result<()> {
        self.uncaptured().map(drop)
    }

    fn stream_id(&self) -> Option<StreamId> {
        Some(StreamId::new(Arc::as_ptr(&self.shared).addr(), self.id))
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let mut state = self.shared.enter()?;
        state.faults.enter(Call::Launch)?;
        match state.captures.get_mut(&self.id) {
            Some(graph) => graph.push(*launch),
            None => state.work.push(self.id, Op::Kernel(*launch)),
        }
        Ok(())
    }

    fn begin_capture(&self) -> Result<()> {
        self.uncaptured()?.captures.insert(self.id, Vec::new());
        Ok(())
    }

    fn end_capture(&self) -> Result<Box<dyn Graph>> {
        let mut state = self.shared.enter()?;
        let launches = state.captures.remove(&self.id).ok_or("ending no capture".to_owned());
        let stream = Self { shared: self.shared.clone(), id: self.id };
        Ok(Box::new(Captured { stream, launches: state.police(launches)? }))
    }
}

struct Captured {
    stream: Stream,
    launches: Vec<Launch>,
}

impl Graph for Captured {
    unsafe fn launch(&self) -> Result<()> {
        let mut state = self.stream.enter(Call::Launch)?;
        self.launches.iter().for_each(|&it| state.work.push(self.stream.id, Op::Kernel(it)));
        Ok(())
    }
}

struct LazyFence {
    shared: Arc<Shared>,
    point: Point,
    polls: AtomicU32,
}

impl LazyFence {
    fn drive(&self) -> Result<()> {
        self.shared.run_to(self.point);
        self.shared.enter()?.faults.check_device()
    }
}

// SAFETY: success always follows `run_to`, which returns once the work is over on any thread.
unsafe impl Fence for LazyFence {
    fn is_done(&self) -> Result<bool> {
        let mut state = self.shared.enter()?;
        state.faults.enter(Call::IsDone)?;
        if !state.work.has_passed(self.point)
            && self.polls.fetch_add(1, Ordering::Relaxed) < state.slow_polls
        {
            return Ok(false);
        }
        drop(state);
        self.drive().map(|()| true)
    }

    fn wait(&self) -> Result<()> {
        self.shared.enter()?.faults.enter(Call::Wait)?;
        self.drive()
    }
}

/// A stream that copies, and counts as live.
pub(super) struct Copier(Stream);

impl Copier {
    pub fn new(shared: Arc<Shared>) -> Self {
        shared.state.lock().queues += 1;
        Self(Stream::new(shared))
    }

    fn enqueue(&self, call: Call, copies: &[RawCopy], op: fn(Checked) -> Op) -> Result<()> {
        let mut state = self.0.uncaptured()?;
        let fate = state.faults.enter(call);
        state.faults.check_device()?;
        let admit = |copy| state.memory.admit(copy, call == Call::Download);
        let admitted = match copies {
            [] => Err("an empty batch".into()),
            _ => copies.iter().map(admit).collect::<Result<Vec<_>, _>>(),
        };
        let mut copies = state.police(admitted)?.concat();
        fastrand::Rng::with_seed(state.work.tick()).shuffle(&mut copies);
        if fate.is_err() {
            copies.truncate(copies.len().div_ceil(2));
        }
        copies.into_iter().for_each(|copy| state.work.push(self.0.id, op(Checked(copy))));
        fate
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        if let Ok(mut state) = self.0.shared.enter() {
            state.queues -= 1;
        }
    }
}

// SAFETY: the stream keeps these promises.
#[deny(clippy::missing_trait_methods)]
unsafe impl Timeline for Copier {
    fn record(&self) -> Result<Arc<dyn Fence>> {
        self.0.record()
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        self.0.wait_for(fence)
    }

    fn check_not_capturing(&self) -> Result<()> {
        self.0.check_not_capturing()
    }

    fn stream_id(&self) -> Option<StreamId> {
        self.0.stream_id()
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.launch(launch) }
    }

    unsafe fn record_event(&self, event: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.record_event(event) }
    }

    unsafe fn wait_for_event(&self, event: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.wait_for_event(event) }
    }

    fn begin_capture(&self) -> Result<()> {
        self.0.begin_capture()
    }

    fn end_capture(&self) -> Result<Box<dyn Graph>> {
        self.0.end_capture()
    }
}

// SAFETY: each copy becomes one operation of the stream, over exactly its ranges.
unsafe impl CopyQueue for Copier {
    unsafe fn upload(&self, copies: &[RawCopy]) -> Result<()> {
        self.enqueue(Call::Upload, copies, Op::Upload)
    }

    unsafe fn download(&self, copies: &[RawCopy]) -> Result<()> {
        self.enqueue(Call::Download, copies, Op::Download)
    }

    unsafe fn copy_within(&self, copies: &[DeviceCopy]) -> Result<()> {
        let mut state = self.0.enter(Call::CopyWithin)?;
        for copy in copies {
            let targets = state.memory.locate(copy.to, copy.len);
            for (part, to) in state.police(targets)? {
                let sources = state.memory.locate(copy.from + part.start as u64, part.len());
                for (piece, from) in state.police(sources)? {
                    let copy = DeviceCopy::new(from, to + piece.start as u64, piece.len());
                    state.work.push(self.0.id, Op::Within(copy));
                }
            }
        }
        Ok(())
    }

    unsafe fn zero(&self, address: u64, len: usize) -> Result<()> {
        let mut state = self.0.enter(Call::Zero)?;
        let parts = state.memory.locate(address, len);
        for (part, address) in state.police(parts)? {
            state.work.push(self.0.id, Op::Zero { address, len: part.len() });
        }
        Ok(())
    }
}
