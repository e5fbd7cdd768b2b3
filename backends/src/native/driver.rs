//! The traits that a vendor's folder implements: bare calls into its library.

use std::{
    ffi::CStr,
    thread,
    time::{Duration, Instant},
};

use hostpin_hal::{DeviceCopy, Error, HostPinAllocator, PcieLink, RawCopy, Result, kernel::Launch};

use super::ffi::{Direction, Handle};

/// One open device of one vendor. Its methods, those of [`HostPinAllocator`] too, are called only
/// by the process that opened it, and inside [`enter`](Self::enter) if they use the runtime.
///
/// # Safety
///
/// Each method must keep the promise of the HAL method that it serves, except that `Gpu` sees to
/// the alignment of host memory. In return a caller passes only live streams and events of this
/// driver, and ranges as the HAL requires them.
pub(crate) unsafe trait Driver: HostPinAllocator + 'static {
    /// Whether the driver keeps alive what pending work needs, so that an event may be recorded
    /// anew, or a stream destroyed, at any time.
    const TRACKS_PENDING_WORK: bool;

    /// Whether using an event breaks a capture that its stream began after recording it.
    const CAPTURE_TAKES_EVENTS: bool = false;

    /// Why this vendor's figure for the whole card may never change, as the end of a sentence.
    const STILL_FIGURE_HINT: &str = "";

    type Stream: Send + Sync;

    /// Runs `calls` with the device current, and leaves the thread as it was.
    fn enter<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T>;

    /// Runs `calls` so that they break no graph capture. By default a capture on any thread forbids
    /// all threads to query events and to allocate or free memory.
    fn relaxed<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        calls()
    }

    fn allocate_device(&self, len: usize) -> Result<u64>;
    unsafe fn free_device(&self, address: u64, len: usize) -> Result<()>;
    /// The calls that map pages, if this vendor's are used.
    fn pages(&self) -> Result<&dyn Pages> {
        Err(Error::Unsupported("mapping device pages"))
    }
    /// The calls that run kernels.
    fn kernels(&self) -> Result<&dyn Kernels<Self::Stream>> {
        Err(Error::Unsupported("running kernels"))
    }
    fn runtime_free_bytes(&self) -> Result<u64>;
    /// The whole card's figure, or why there is none.
    fn card_free_bytes(&self) -> Result<u64, String>;
    fn link(&self) -> Option<PcieLink>;

    fn create_stream(&self) -> Result<Self::Stream>;
    unsafe fn adopt_stream(&self, handle: Handle) -> Result<Self::Stream>;
    fn handle_of(stream: &Self::Stream) -> Handle;
    /// Whether work on `stream` would now go into a graph, or break the capture of one.
    unsafe fn is_capturing(&self, _stream: &Self::Stream) -> Result<bool> {
        Ok(false)
    }
    unsafe fn destroy_stream(&self, stream: &Self::Stream) -> Result<()>;
    unsafe fn copy(&self, stream: &Self::Stream, way: Direction, copies: &[RawCopy]) -> Result<()>;
    unsafe fn copy_within(&self, stream: &Self::Stream, copies: &[DeviceCopy]) -> Result<()>;
    unsafe fn zero(&self, stream: &Self::Stream, address: u64, len: usize) -> Result<()>;
    /// Signals `event` after the work so far.
    unsafe fn record(&self, stream: &Self::Stream, event: Handle) -> Result<()>;
    /// Holds later work back until `event`. A driver that does not track pending work is given a
    /// `receipt`, to signal once the stream has no more use for `event`.
    unsafe fn wait_on(&self, stream: &Self::Stream, event: Handle, receipt: Handle) -> Result<()>;

    /// Waits for every stream of the device.
    fn synchronize(&self) -> Result<()> {
        Err(Error::Unsupported("waiting for the whole device"))
    }

    fn create_event(&self) -> Result<Handle>;
    unsafe fn destroy_event(&self, event: Handle) -> Result<()>;
    unsafe fn is_signalled(&self, event: Handle) -> Result<bool>;
    /// Waits for `event` without keeping a core busy or blocking other threads' queries. The waits
    /// of some drivers do one or the other, so by default this naps between queries.
    unsafe fn sleep_until(&self, event: Handle) -> Result<()> {
        let start = Instant::now();
        // SAFETY: the caller's promise.
        while !unsafe { self.is_signalled(event) }? {
            nap(start);
        }
        Ok(())
    }
    /// Makes a signalled event fit to be recorded again, where that takes a call.
    unsafe fn reset_event(&self, _event: Handle) -> Result<()> {
        Ok(())
    }
}

/// A driver's virtual memory.
///
/// # Safety
///
/// Each method must keep the promise of the [`Backend`](hostpin_hal::Backend) method that it
/// serves.
pub(crate) unsafe trait Pages {
    fn size(&self) -> Result<usize>;
    fn reserve(&self, len: usize) -> Result<u64>;
    unsafe fn free(&self, address: u64, len: usize) -> Result<()>;
    unsafe fn map(&self, address: u64, len: usize) -> Result<()>;
    unsafe fn share(&self, address: u64, source: u64, len: usize) -> Result<()>;
    /// Ends a mapping of either kind.
    unsafe fn unmap(&self, address: u64, len: usize) -> Result<()>;
}

const GRAPHS: Error = Error::Unsupported("capturing a graph");

/// A driver's calls for kernels, on streams of the type `S`.
///
/// # Safety
///
/// A launch must be in order with all other work on its stream. In return a caller passes only live
/// streams, and live handles from these methods.
pub(crate) unsafe trait Kernels<S> {
    /// Builds the project's kernels for the device.
    fn load(&self) -> Result<Handle>;
    unsafe fn find(&self, module: Handle, name: &CStr) -> Result<Handle>;
    unsafe fn unload(&self, module: Handle, kernels: &[Handle]) -> Result<()>;
    /// Creates a stream that can run kernels.
    fn create_stream(&self) -> Result<S>;
    unsafe fn launch(&self, stream: &S, kernel: Handle, launch: &Launch) -> Result<()>;

    unsafe fn begin_capture(&self, _stream: &S) -> Result<()> {
        Err(GRAPHS)
    }
    /// Returns a graph that is ready to launch.
    unsafe fn end_capture(&self, _stream: &S) -> Result<Handle> {
        Err(GRAPHS)
    }
    unsafe fn launch_graph(&self, _stream: &S, _graph: Handle) -> Result<()> {
        Err(GRAPHS)
    }
    /// The driver keeps what a pending launch needs.
    unsafe fn destroy_graph(&self, _graph: Handle) -> Result<()> {
        Err(GRAPHS)
    }
}

/// Sleeps for a small share of the time waited so far, which bounds how late the wait can end.
pub(super) fn nap(waiting_since: Instant) {
    let nap = waiting_since.elapsed() / 64;
    thread::sleep(nap.clamp(Duration::from_micros(20), Duration::from_millis(1)));
}
