//! Ordering between streams of work.

use std::{any::Any, ffi::c_void, sync::Arc};

use crate::{Error, Result, kernel::Launch};

/// A point on a [`Timeline`].
///
/// # Safety
///
/// A fence must not report success before all the work ahead of it is over and visible to the
/// caller. Safe code frees and rewrites memory on its word.
pub unsafe trait Fence: Any + Send + Sync {
    /// Whether the point has been passed. Never blocks.
    fn is_done(&self) -> Result<bool>;

    /// Blocks until the point has been passed.
    fn wait(&self) -> Result<()>;
}

/// Any in-order stream of work: a copy queue, or the stream on which an engine computes.
///
/// # Safety
///
/// A recorded fence must cover all work enqueued before it, and work enqueued after
/// [`wait_for`](Self::wait_for) must not start before that fence has passed. A timeline with a
/// [`stream_id`](Self::stream_id) must run each [`launch`](Self::launch) in order with that work,
/// on the device that the id names.
pub unsafe trait Timeline: Send + Sync {
    /// Marks the end of the work enqueued so far.
    fn record(&self) -> Result<Arc<dyn Fence>>;

    /// Makes later work wait for `fence`. The host does not block, unless the fence is of a kind
    /// that this timeline's driver cannot wait for.
    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()>;

    /// Answers [`Error::capturing`](crate::Error::capturing) while the stream is being captured
    /// into a graph, as the other methods then do. No fence can cover work that is captured.
    fn check_not_capturing(&self) -> Result<()> {
        Ok(())
    }

    /// Which stream this is, if it can run kernels. It calls no driver.
    fn stream_id(&self) -> Option<StreamId> {
        None
    }

    /// Enqueues one of the [kernels](crate::kernel), or adds it to the graph that is being
    /// captured. They were loaded by [`Backend::create_stream`](crate::Backend::create_stream).
    ///
    /// # Safety
    ///
    /// All memory that the launch names is this device's, and stays allocated while it can run.
    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let _ = launch;
        Err(Error::Unsupported("running kernels"))
    }

    /// Records a CUDA or HIP event of the engine's, for an engine that does not show its stream.
    /// During a capture, a stream that waits for the event joins the graph.
    ///
    /// # Safety
    ///
    /// `event` is a live event of this timeline's vendor and context.
    unsafe fn record_event(&self, event: *mut c_void) -> Result<()> {
        let _ = event;
        Err(Error::Unsupported(EVENTS))
    }

    /// Makes later work wait for such an event, as it was last recorded.
    ///
    /// # Safety
    ///
    /// As for [`record_event`](Self::record_event).
    unsafe fn wait_for_event(&self, event: *mut c_void) -> Result<()> {
        let _ = event;
        Err(Error::Unsupported(EVENTS))
    }

    /// Makes later kernels go into a graph, and not run. An engine that has a stream of its own
    /// captures by its own means.
    fn begin_capture(&self) -> Result<()> {
        Err(Error::Unsupported(GRAPHS))
    }

    /// Ends the capture.
    fn end_capture(&self) -> Result<Box<dyn Graph>> {
        Err(Error::Unsupported(GRAPHS))
    }
}

const EVENTS: &str = "using an engine's events";
const GRAPHS: &str = "capturing a graph";

/// What tells one stream from another, however often it was adopted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamId {
    /// The same for all streams of one backend, and for no other that is open.
    pub device: usize,
    /// The stream among those.
    pub stream: u64,
}

impl StreamId {
    /// The id of these two.
    pub fn new(device: usize, stream: u64) -> Self {
        Self { device, stream }
    }
}

/// Kernels that were captured on a [`Timeline`].
pub trait Graph: Send + Sync {
    /// Enqueues them all on that timeline.
    ///
    /// # Safety
    ///
    /// As for the [launch](Timeline::launch) of each.
    unsafe fn launch(&self) -> Result<()>;
}

/// The timeline of code that runs on the CPU: its work is over when it returns, and it waits by
/// blocking.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct HostTimeline;

impl HostTimeline {
    /// The timeline, in the form that callers take.
    pub fn shared() -> Arc<dyn Timeline> {
        Arc::new(Self)
    }
}

// SAFETY: nothing is ever pending on this timeline, and `wait_for` returns only after the fence.
unsafe impl Timeline for HostTimeline {
    fn record(&self) -> Result<Arc<dyn Fence>> {
        Ok(Arc::new(Passed))
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        fence.wait()
    }
}

struct Passed;

// SAFETY: only `HostTimeline` makes this fence, and it has no work ahead of it.
unsafe impl Fence for Passed {
    fn is_done(&self) -> Result<bool> {
        Ok(true)
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}
