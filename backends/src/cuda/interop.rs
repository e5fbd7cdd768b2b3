//! Adoption for engines built on cudarc, such as candle and mistral.rs.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use hostpin_hal::{Backend, Error, Result, Timeline};

use crate::NativeDevice;

/// A backend in a cudarc context, which it keeps alive.
///
/// ```no_run
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let context = cudarc::driver::CudaContext::new(0)?;
/// let device = hostpin_backends::CudarcDevice::new(&context)?;
/// let (backend, timeline) = (device.backend(), device.timeline(&context.default_stream())?);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct CudarcDevice {
    backend: Arc<dyn Backend>,
    context: Arc<CudaContext>,
}

impl CudarcDevice {
    /// Opens a backend in `context`.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let native = NativeDevice::Cuda { context: context.cu_ctx().cast() };
        // SAFETY: the handle is valid while `context` lives, and the backend holds it.
        let backend = unsafe { crate::adopt(native, Some(context.clone())) }?;
        Ok(Self { backend, context: context.clone() })
    }

    /// The backend, to load a store on.
    pub fn backend(&self) -> Arc<dyn Backend> {
        self.backend.clone()
    }

    /// A stream of this context as a timeline, which keeps it alive. The per-thread stream is
    /// [`Error::Unsupported`].
    pub fn timeline(&self, stream: &Arc<CudaStream>) -> Result<Arc<dyn Timeline>> {
        if stream.context().cu_ctx() != self.context.cu_ctx() {
            return Err(Error::Invalid("a stream of another CUDA context".into()));
        }
        // SAFETY: the stream is of this context and valid while it lives, and the timeline holds it.
        unsafe { self.backend.adopt_stream(stream.cu_stream().cast(), Some(stream.clone())) }
    }
}
