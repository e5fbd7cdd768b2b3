//! Where pinned memory comes from: the GPU's driver, or ggml's own host buffers.

use std::sync::Arc;

use hostpin_hal::{Backend, HostPinAllocator};
use hostpin_llama_settings::Choice;

use crate::{
    ggml::Ggml,
    host_buffers::{HostBuffers, Reserve},
};

#[derive(Clone)]
pub enum Allocator {
    Driver(Arc<dyn Backend>),
    HostBuffers(Arc<HostBuffers>),
}

impl Allocator {
    /// The error is a reason to stand aside.
    pub fn open(ggml: &'static Ggml, choice: &Choice) -> Result<Self, String> {
        match choice {
            Choice::Driver(target) => target.open().map(Self::Driver).map_err(|it| it.to_string()),
            Choice::HostBuffers { gpu, .. } => {
                let buffers = HostBuffers::open(ggml, &gpu.name, gpu.backend == "Vulkan")?;
                Ok(Self::HostBuffers(Arc::new(buffers)))
            }
        }
    }

    pub fn for_pins(&self) -> Arc<dyn HostPinAllocator> {
        match self {
            Self::Driver(backend) => backend.clone(),
            Self::HostBuffers(buffers) => buffers.clone(),
        }
    }

    pub fn device_name(&self) -> &str {
        match self {
            Self::Driver(backend) => &backend.info().name,
            Self::HostBuffers(buffers) => buffers.name(),
        }
    }

    /// To be held while a model is pinned. With a driver, `Pins` holds the reserve.
    pub fn hold_reserve(&self, largest_tensor_bytes: usize) -> Option<Reserve> {
        match self {
            Self::Driver(_) => None,
            Self::HostBuffers(buffers) => Some(buffers.hold_reserve(largest_tensor_bytes)),
        }
    }
}
