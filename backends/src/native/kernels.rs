//! The kernels of one device, and graphs of them.

use std::{
    ffi::CStr,
    sync::{Arc, OnceLock},
};

use hostpin_hal::{
    Error, Graph, Result,
    kernel::{Launch, NAMES},
};
use parking_lot::Mutex;

use super::{Driver, Handle, stream::Stream};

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

/// The loaded kernels, which stay until the device is closed.
#[derive(Default)]
pub(super) struct Module {
    /// The module, and a kernel for each of [`NAMES`].
    loaded: OnceLock<(Handle, Vec<Handle>)>,
    loading: Mutex<()>,
}

impl Module {
    pub fn load<S>(&self, driver: &dyn Kernels<S>) -> Result<()> {
        let _loading = self.loading.lock();
        if self.loaded.get().is_some() {
            return Ok(());
        }
        let (module, mut kernels) = (driver.load()?, Vec::new());
        for name in NAMES {
            // SAFETY: the module was just loaded, and nothing has run from it.
            let kernel = unsafe { driver.find(module, name) };
            // SAFETY: as above.
            kernels.push(kernel.inspect_err(|_| _ = unsafe { driver.unload(module, &kernels) })?);
        }
        self.loaded.get_or_init(|| (module, kernels));
        Ok(())
    }

    pub fn kernel(&self, launch: &Launch) -> Result<Handle> {
        let loaded = self.loaded.get().map(|(_, kernels)| kernels[launch.kernel()]);
        loaded.ok_or_else(|| Error::Invalid("the kernels are not loaded".into()))
    }

    /// # Safety
    ///
    /// No kernel is pending, and none is launched afterwards.
    pub unsafe fn unload<D: Driver>(&self, driver: &D) -> Result<()> {
        let Some((module, kernels)) = self.loaded.get() else { return Ok(()) };
        // SAFETY: the caller's promise.
        unsafe { driver.kernels()?.unload(*module, kernels) }
    }
}

/// A graph, with the stream on which it was captured.
pub(super) struct Captured<D: Driver> {
    pub stream: Arc<Stream<D>>,
    pub graph: Handle,
}

impl<D: Driver> Graph for Captured<D> {
    unsafe fn launch(&self) -> Result<()> {
        // SAFETY: both are live, and the caller vouches for the kernels' memory.
        self.stream
            .with_kernels(|driver, stream| unsafe { driver.launch_graph(stream, self.graph) })
    }
}

impl<D: Driver> Drop for Captured<D> {
    fn drop(&mut self) {
        // SAFETY: the graph is ours.
        let destroy = |driver: &D| unsafe { driver.kernels()?.destroy_graph(self.graph) };
        if let Err(error) = self.stream.device().call(destroy) {
            tracing::debug!(%error, "a graph was not destroyed");
        }
    }
}
