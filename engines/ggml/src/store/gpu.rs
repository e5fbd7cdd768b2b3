//! One of ggml's devices, as it was before the hooks. In tests without a GPU it is the CPU.

use std::{
    ffi::{CStr, c_void},
    mem,
    sync::OnceLock,
};

use anyhow::{Result, bail};
use hostpin_backends::DeviceSelector;
use hostpin_llama_settings::Target;

use super::elastic::Originals;
use crate::ggml::{self, Compute, Context, Ggml, GraphCompute, sys::*};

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
    pub originals: Originals,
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
        // SAFETY: the device is live, and its id is null or a C string.
        let id = unsafe {
            let id = self.original.get_props.map(|get| ggml::properties(get, self.raw).device_id);
            id.filter(|id| !id.is_null()).map(|id| ggml::text(id))
        };
        // ggml can show one card as several, and then appends to the address.
        let address = id.and_then(|id| id.split('-').next()?.parse().ok());
        if let Some(pci @ DeviceSelector::Pci(_)) = address {
            target.device = pci;
        }
        target
    }

    /// Whether the device's buffers and backends get the hooks that elastic ranges need.
    pub fn is_elastic(&self) -> bool {
        self.target.is_elastic && self.compute.knows_every_access(self.ggml)
    }

    /// ggml's own way to run a graph, on a backend that this device has made.
    pub fn calls(&self) -> BackendCalls {
        *self.backend.get().expect("the hook has seen the backend being made")
    }

    /// Whether the device has a kernel for experts like these.
    pub fn can_multiply_by(&self, experts: &ggml_tensor) -> bool {
        let context = Context::new(&self.compute.api);
        let shape = [experts.ne[0], experts.ne[1], experts.ne[2]];
        let (_, [.., product]) = context.product(experts.r#type, shape, [1, 1]);
        // SAFETY: the device and the operation are live.
        self.original.supports_op.is_some_and(|supports| unsafe { supports(self.raw, product) })
    }

    /// Whether the backend was built with this feature, as llama.cpp lists them at its start.
    pub fn has_feature(&self, name: &CStr) -> bool {
        type Features = unsafe extern "C" fn(ggml_backend_reg_t) -> *const ggml_backend_feature;
        // SAFETY: a backend's function of that name has this type, and its list ends with a null name.
        unsafe {
            let (registry, find) =
                ((*self.raw).reg, self.compute.api.ggml_backend_reg_get_proc_address);
            let address = find(registry, c"ggml_backend_get_features".as_ptr());
            let Some(features) = mem::transmute::<*mut c_void, Option<Features>>(address) else {
                return false;
            };
            let first = features(registry);
            let names = (0..).map(|position| (*first.add(position)).name);
            names.take_while(|it| !it.is_null()).any(|it| CStr::from_ptr(it) == name)
        }
    }

    /// A buffer of the device's own type, which no hook sees.
    pub fn allocate(&self, len: usize) -> Option<ggml_backend_buffer_t> {
        // SAFETY: this is the type's own function.
        let buffer = unsafe { self.allocator.alloc_buffer?(self.buffer_type, len) };
        (!buffer.is_null()).then_some(buffer)
    }

    pub fn scratch(&'static self, len: usize) -> Result<Scratch> {
        let api = &self.compute.api;
        let Some(buffer) = self.allocate(len) else { bail!("the GPU has no room for {len} bytes") };
        // SAFETY: the buffer is new.
        unsafe {
            (api.ggml_backend_buffer_set_usage)(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
            (api.ggml_backend_buffer_clear)(buffer, 0);
            let address = (api.ggml_backend_buffer_get_base)(buffer).expose_provenance() as u64;
            Ok(Scratch { gpu: self, buffer, address })
        }
    }
}

// SAFETY: ggml's buffers belong to no thread.
unsafe impl Send for Scratch {}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: the buffer is ours, and the driver waits for work that uses it.
        unsafe { (self.gpu.compute.api.ggml_backend_buffer_free)(self.buffer) }
    }
}
