//! A driver's stream as a timeline and a copy queue.

use std::{
    any::Any,
    ffi::c_void,
    mem,
    sync::{Arc, Weak},
};

use hostpin_hal::{
    CopyQueue, DeviceCopy, Error, Fence, Graph, Held, RawCopy, Result, StreamId, Timeline,
    kernel::Launch,
};

use super::{
    device::Device,
    driver::{Driver, Kernels},
    events::drain,
    fence::{Capturable, EventFence},
    ffi::{Direction, Handle},
};

pub(super) struct Stream<D: Driver> {
    raw: D::Stream,
    owner: Owner,
    device: Arc<Device<D>>,
    /// This stream, for its fences to ask about captures. `None` for a copy queue, which runs no
    /// kernel and is never captured.
    weak_self: Option<Weak<Self>>,
}

enum Owner {
    Us,
    Engine { keep_alive: Option<Held> },
}

impl<D: Driver> Stream<D> {
    pub fn for_copies(device: &Arc<Device<D>>) -> Result<Arc<Self>> {
        let raw = device.call(|driver| {
            device.events.fill_pool(driver)?;
            driver.create_stream()
        })?;
        Ok(Arc::new(Self { raw, owner: Owner::Us, device: device.clone(), weak_self: None }))
    }

    pub fn for_kernels(device: &Arc<Device<D>>) -> Result<Arc<Self>> {
        let raw = device.call(|driver| {
            device.module.load(driver.kernels()?)?;
            device.events.fill_pool(driver)?;
            driver.kernels()?.create_stream()
        })?;
        Ok(Self::computing(raw, Owner::Us, device))
    }

    /// # Safety
    ///
    /// As for [`Backend::adopt_stream`](hostpin_hal::Backend::adopt_stream).
    pub unsafe fn adopt(
        device: &Arc<Device<D>>,
        handle: Handle,
        keep_alive: Option<Held>,
    ) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise.
        let raw = device.call(|driver| unsafe { driver.adopt_stream(handle) })?;
        Ok(Self::computing(raw, Owner::Engine { keep_alive }, device))
    }

    fn computing(raw: D::Stream, owner: Owner, device: &Arc<Device<D>>) -> Arc<Self> {
        let device = device.clone();
        Arc::new_cyclic(|weak_self| Self { raw, owner, device, weak_self: Some(weak_self.clone()) })
    }

    /// Runs `calls` on this stream, if it can run kernels.
    fn with_kernels<T>(
        &self,
        calls: impl FnOnce(&dyn Kernels<D::Stream>, &D::Stream) -> Result<T>,
    ) -> Result<T> {
        self.weak_self.as_ref().ok_or(Error::Unsupported("running kernels on a copy queue"))?;
        self.device.enqueue(|driver| calls(driver.kernels()?, &self.raw))
    }

    /// Runs `calls` on an event that its engine may record anew at any time.
    fn with_engines_event(&self, calls: impl FnOnce(&D) -> Result<()>) -> Result<()> {
        if !D::TRACKS_PENDING_WORK {
            return Err(Error::Unsupported("using an engine's events"));
        }
        self.device.enqueue(calls)
    }

    /// Runs `calls` on this stream, unless they would go into a graph.
    fn uncaptured<T>(&self, calls: impl FnOnce(&D) -> Result<T>) -> Result<T> {
        self.device.enqueue(|driver| match self.is_capturing(driver)? {
            true => Err(Error::capturing()),
            false => calls(driver),
        })
    }

    fn destroy(&self) -> Result<()> {
        if !D::TRACKS_PENDING_WORK {
            drain(|| self.record()?.wait())?;
        }
        // SAFETY: the stream is ours, and it is idle or the driver waits until it is.
        self.device.call(|driver| unsafe { driver.destroy_stream(&self.raw) })
    }
}

impl<D: Driver> Capturable<D> for Stream<D> {
    fn is_capturing(&self, driver: &D) -> Result<bool> {
        // SAFETY: the stream is live.
        self.weak_self.as_ref().map_or(Ok(false), |_| unsafe { driver.is_capturing(&self.raw) })
    }
}

// SAFETY: `Driver::record` and `Driver::wait_on` make these promises, and so does a host wait.
#[deny(clippy::missing_trait_methods)]
unsafe impl<D: Driver> Timeline for Stream<D> {
    fn record(&self) -> Result<Arc<dyn Fence>> {
        let event = self.uncaptured(|driver| {
            // SAFETY: the stream is live, and the pool gives an event that nothing else uses.
            self.device.events.signal(driver, |event| unsafe { driver.record(&self.raw, event) })
        })?;
        let origin = self.weak_self.clone().filter(|_| D::CAPTURE_TAKES_EVENTS).map(|it| it as _);
        Ok(Arc::new(EventFence::new(self.device.clone(), event, origin)))
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        let ours = (&**fence as &dyn Any).downcast_ref::<EventFence<D>>();
        let pending = ours.filter(|fence| !fence.was_seen_done());
        let Some(pending) = pending.filter(|fence| fence.is_of(&self.device)) else {
            return fence.wait();
        };
        let origin = pending.origin();
        self.uncaptured(|driver| {
            let event = pending.event(driver, &origin)?.ok_or(Error::capturing())?;
            // SAFETY: the stream is live and `fence` holds the event. Afterwards the driver or the
            // receipt keeps it from being reused too soon.
            let wait = |receipt| unsafe { driver.wait_on(&self.raw, event, receipt) };
            if D::TRACKS_PENDING_WORK {
                return wait(Handle::NULL);
            }
            let events = &self.device.events;
            events.signal(driver, wait).map(|receipt| events.retire::<D>(receipt))
        })
    }

    fn check_not_capturing(&self) -> Result<()> {
        self.weak_self.as_ref().map_or(Ok(()), |_| self.uncaptured(|_| Ok(())))
    }

    fn stream_id(&self) -> Option<StreamId> {
        let (device, handle) = (Arc::as_ptr(&self.device).addr(), D::handle_of(&self.raw));
        self.weak_self.as_ref().map(|_| StreamId::new(device, handle.0.addr() as u64))
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let kernel = self.device.module.kernel(launch)?;
        // SAFETY: the stream and the kernel are live, and the caller vouches for the memory.
        self.with_kernels(|driver, stream| unsafe { driver.launch(stream, kernel, launch) })
    }

    unsafe fn record_event(&self, event: *mut c_void) -> Result<()> {
        // SAFETY: the stream is live, and the caller vouches for the event.
        self.with_engines_event(|driver| unsafe { driver.record(&self.raw, Handle(event)) })
    }

    unsafe fn wait_for_event(&self, event: *mut c_void) -> Result<()> {
        // SAFETY: as above. The driver tracks pending work, and so needs no receipt.
        let wait = |driver: &D| unsafe { driver.wait_on(&self.raw, Handle(event), Handle::NULL) };
        self.with_engines_event(wait)
    }

    fn begin_capture(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.with_kernels(|driver, stream| unsafe { driver.begin_capture(stream) })
    }

    fn end_capture(&self) -> Result<Box<dyn Graph>> {
        // SAFETY: the stream is live.
        let graph = self.with_kernels(|driver, stream| unsafe { driver.end_capture(stream) })?;
        let stream = self.weak_self.as_ref().and_then(Weak::upgrade);
        Ok(Box::new(CapturedGraph {
            stream: stream.expect("it runs kernels, and is borrowed"),
            graph,
        }))
    }
}

// SAFETY: `Driver::copy` and `Driver::zero` make these promises.
unsafe impl<D: Driver> CopyQueue for Stream<D> {
    unsafe fn upload(&self, copies: &[RawCopy]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.device.enqueue(|driver| unsafe { driver.copy(&self.raw, Direction::Upload, copies) })
    }

    unsafe fn download(&self, copies: &[RawCopy]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.device.enqueue(|driver| unsafe { driver.copy(&self.raw, Direction::Download, copies) })
    }

    unsafe fn copy_within(&self, copies: &[DeviceCopy]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.device.enqueue(|driver| unsafe { driver.copy_within(&self.raw, copies) })
    }

    unsafe fn zero(&self, address: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.device.enqueue(|driver| unsafe { driver.zero(&self.raw, address, len) })
    }
}

impl<D: Driver> Drop for Stream<D> {
    fn drop(&mut self) {
        match &mut self.owner {
            // The engine's destructor would call the driver.
            Owner::Engine { keep_alive } if self.device.is_forked() => {
                mem::forget(keep_alive.take());
            }
            Owner::Us if !self.device.is_forked() => {
                if let Err(error) = self.destroy() {
                    tracing::debug!(%error, "a stream was not destroyed");
                }
            }
            _ => {}
        }
    }
}

/// A graph, with the stream on which it was captured.
struct CapturedGraph<D: Driver> {
    stream: Arc<Stream<D>>,
    graph: Handle,
}

impl<D: Driver> Graph for CapturedGraph<D> {
    unsafe fn launch(&self) -> Result<()> {
        // SAFETY: both are live, and the caller vouches for the kernels' memory.
        self.stream
            .with_kernels(|driver, stream| unsafe { driver.launch_graph(stream, self.graph) })
    }
}

impl<D: Driver> Drop for CapturedGraph<D> {
    fn drop(&mut self) {
        // SAFETY: the graph is ours.
        let destroy = |driver: &D| unsafe { driver.kernels()?.destroy_graph(self.graph) };
        if let Err(error) = self.stream.device.call(destroy) {
            tracing::debug!(%error, "a graph was not destroyed");
        }
    }
}
