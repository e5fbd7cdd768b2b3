//! One of ggml's devices, as it was before the hooks. In tests without a GPU it is the CPU.

use std::{ffi::c_void, sync::OnceLock};

use anyhow::{Result, ensure};
use hostpin_backends::DeviceSelector;

use crate::{
    choice::Target,
    ggml::{self, Compute, Ggml, GraphCompute, sys::*},
};

pub struct Gpu {
    pub ggml: &'static Ggml,
    pub compute: &'static Compute,
    pub raw: ggml_backend_dev_t,
    pub original: ggml_backend_device_i,
    /// The type of the device's own buffers, and what allocates them.
    pub buffer_type: ggml_backend_buffer_type_t,
    pub allocator: ggml_backend_buffer_type_i_head,
    /// The type of the experts that this device gets from a store.
    pub stored_type: ggml_backend_buffer_type_t,
    /// Known from the device's first backend on.
    pub backend: OnceLock<BackendCalls>,
    pub target: Target,
}

// SAFETY: ggml's devices and buffer types live as long as the process, and serve any thread.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

#[derive(Clone, Copy)]
pub struct BackendCalls {
    pub graph_compute: GraphCompute,
    pub free: unsafe extern "C" fn(ggml_backend_t),
}

/// A zeroed buffer of the device's own type, marked as weights.
pub struct Scratch {
    gpu: &'static Gpu,
    pub buffer: ggml_backend_buffer_t,
    pub address: u64,
}

impl Gpu {
    /// Where the store is to run. A PCI address is surer than a number, but asking for it makes a
    /// context on the device, so that waits until the device is in use.
    pub fn target(&self) -> Target {
        let mut target = self.target.clone();
        // Later versions of the struct are longer.
        let mut properties = [ggml_backend_dev_props::default(); 2];
        // SAFETY: the device is live, and its id is null or a C string.
        let id = unsafe {
            self.original.get_props.inspect(|get| get(self.raw, properties.as_mut_ptr()));
            Some(properties[0].device_id).filter(|id| !id.is_null()).map(|id| ggml::text(id))
        };
        // ggml can show one card as several, and then appends to the address.
        let address = id.and_then(|id| id.split('-').next()?.parse().ok());
        if let Some(pci @ DeviceSelector::Pci(_)) = address {
            target.device = pci;
        }
        target
    }

    /// ggml's own way to run a graph, on a backend that this device has made.
    pub fn calls(&self) -> BackendCalls {
        *self.backend.get().expect("the hook has seen the backend being made")
    }

    pub fn scratch(&'static self, len: usize) -> Result<Scratch> {
        let api = &self.compute.api;
        // SAFETY: this is the type's own function, and the buffer is used only if there is one.
        unsafe {
            let buffer =
                self.allocator.alloc_buffer.map(|allocate| allocate(self.buffer_type, len));
            let buffer: *mut c_void = buffer.unwrap_or_default();
            ensure!(!buffer.is_null(), "the GPU has no room for {len} bytes");
            (api.ggml_backend_buffer_set_usage)(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
            (api.ggml_backend_buffer_clear)(buffer, 0);
            let address = (api.ggml_backend_buffer_get_base)(buffer).expose_provenance() as u64;
            Ok(Scratch { gpu: self, buffer, address })
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: the buffer is ours, and the driver waits for work that uses it.
        unsafe { (self.gpu.compute.api.ggml_backend_buffer_free)(self.buffer) }
    }
}
