//! Pinned memory from a ggml backend's own host buffer type. Its Vulkan and SYCL backends recognise
//! no other, but they do so by address, so a tensor that is copied there needs no other change.

use std::{collections::HashMap, ptr::NonNull, sync::Arc};

use hostpin_backends::{Libraries, PinBudget};
use hostpin_hal::{ChunkPolicy, Error, HostPinAllocator, Result, os};
use parking_lot::Mutex;

use crate::ggml::{self, Ggml, sys::*};

/// Drivers refuse 2 or 4 GiB in one piece, and both we and ggml add a little to each request.
const MAX_CHUNK: usize = (2 << 30) - (1 << 20);
/// For llama.cpp's own host buffers: its inputs, its logits and the CPU's part of the graph.
const RESERVE: usize = 256 << 20;

const REMEDY: &str = "The GPU's driver grants a limited share of RAM, often half; close other GPU \
                      programs, add RAM, or keep more experts in VRAM.";

pub struct HostBuffers {
    api: HostBufferApi,
    ggml: &'static Ggml,
    device: ggml_backend_dev_t,
    buffer_type: ggml_backend_buffer_type_t,
    /// Vulkan takes any memory that the host can map, which with resizable BAR includes VRAM.
    may_land_in_vram: bool,
    budget: Option<PinBudget>,
    name: String,
    state: Mutex<State>,
}

// SAFETY: ggml's devices and buffer types live as long as the process, and any thread may use them
// and free their buffers.
unsafe impl Send for HostBuffers {}
// SAFETY: as above, and `state` is locked.
unsafe impl Sync for HostBuffers {}

#[derive(Default)]
struct State {
    /// Each chunk's buffer, by the chunk's address.
    chunks: HashMap<usize, ggml_backend_buffer_t>,
    reserve: Vec<ggml_backend_buffer_t>,
    /// Set at a refusal. That also frees the reserve, which no later request may then take.
    is_full: bool,
}

/// Keeps room in the driver's heap for llama.cpp, until it is dropped or a chunk is refused.
pub struct Reserve(Arc<HostBuffers>);

impl HostBuffers {
    /// Opens the host buffer type of ggml's device `name`, or says why its buffers would not help.
    pub fn open(ggml: &'static Ggml, name: &str, is_vulkan: bool) -> Result<Self, String> {
        let api = ggml.host_buffer_api()?;
        // SAFETY: the devices and their types are live, and each text is a C string.
        unsafe {
            let is_named =
                |device: &_| ggml::text((ggml.api.ggml_backend_dev_name)(*device)) == name;
            let device = ggml.devices().map(|(device, _)| device).find(is_named);
            let device = device.ok_or_else(|| format!("{name} is gone"))?;
            let buffer_type = (api.ggml_backend_dev_host_buffer_type)(device);
            if buffer_type.is_null() {
                return Err(format!("{name} has no pinned memory"));
            }
            if (ggml.api.ggml_backend_buft_get_device)(buffer_type) != device {
                return Err(format!(
                    "llama.cpp pins for its first GPU, and not for {name}. Hide the others, as with \
                     GGML_VK_VISIBLE_DEVICES"
                ));
            }
            let ggml_backend_dev_props { description, device_id, .. } =
                ggml::properties(api.ggml_backend_dev_get_props, device);
            let pci = (!device_id.is_null()).then(|| ggml::text(device_id).parse().ok()).flatten();
            let budget = pci.filter(|_| is_vulkan);
            Ok(Self {
                api,
                ggml,
                device,
                buffer_type,
                may_land_in_vram: is_vulkan,
                budget: budget.and_then(|pci| PinBudget::for_vulkan(&Libraries::default(), pci)),
                name: ggml::text(description),
                state: Mutex::default(),
            })
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Begins a load. llama.cpp sends an unpinned tensor through a staging buffer of that tensor's size,
    /// and aborts if it is refused. So unlike the ladder's reserve, this one is never shared: if the
    /// driver does not grant it, nothing is pinned.
    pub fn hold_reserve(self: &Arc<Self>, largest_tensor_bytes: usize) -> Reserve {
        let mut state = self.state.lock();
        self.free_reserve(&mut state);
        state.is_full = false;
        // In two pieces, since their sum may be more than the driver grants at once.
        for len in [RESERVE, largest_tensor_bytes] {
            match self.allocate_unless_full(&mut state, len) {
                Ok(buffer) => state.reserve.push(buffer),
                Err(_) => break,
            }
        }
        Reserve(self.clone())
    }

    fn free_reserve(&self, state: &mut State) {
        for buffer in state.reserve.drain(..) {
            // SAFETY: the buffer is ours, and holds nothing.
            unsafe { (self.api.ggml_backend_buffer_free)(buffer) };
        }
    }

    fn allocate_unless_full(&self, state: &mut State, len: usize) -> Result<ggml_backend_buffer_t> {
        if state.is_full {
            return Err(REFUSED);
        }
        self.allocate_buffer(len).inspect_err(|_| {
            state.is_full = true;
            self.free_reserve(state);
        })
    }

    /// A buffer that is pinned RAM. ggml hides a refusal behind a buffer of the CPU's type.
    fn allocate_buffer(&self, len: usize) -> Result<ggml_backend_buffer_t> {
        let vram_before = self.free_vram();
        // SAFETY: the type is live, and the buffer is ours until it is freed.
        unsafe {
            let buffer = (self.api.ggml_backend_buft_alloc_buffer)(self.buffer_type, len);
            if buffer.is_null() {
                return Err(REFUSED);
            }
            let is_pinned =
                (self.ggml.api.ggml_backend_buffer_get_type)(buffer) == self.buffer_type;
            let is_in_vram = vram_before.saturating_sub(self.free_vram()) > len / 2;
            if is_pinned && !is_in_vram {
                return Ok(buffer);
            }
            (self.api.ggml_backend_buffer_free)(buffer);
        }
        Err(REFUSED)
    }

    /// Zero where no buffer can be VRAM.
    fn free_vram(&self) -> usize {
        let mut free = 0;
        if self.may_land_in_vram {
            // SAFETY: the device is live, and both answers go to sizes.
            unsafe { (self.api.ggml_backend_dev_memory)(self.device, &mut free, &mut 0) };
        }
        free
    }
}

/// ggml passes on no code of the driver's.
const REFUSED: Error = Error::Refused { call: "ggml's host buffer type", code: 0 };

impl Drop for Reserve {
    fn drop(&mut self) {
        self.0.free_reserve(&mut self.0.state.lock());
    }
}

// SAFETY: each chunk is a buffer of its own in host memory, with a page to spare for its alignment.
unsafe impl HostPinAllocator for HostBuffers {
    fn policy(&self) -> ChunkPolicy {
        let mut policy = ChunkPolicy::default();
        // `hold_reserve` takes the place of the policy's reserve.
        (policy.max_chunk, policy.reserve, policy.remedy) = (MAX_CHUNK, 0, REMEDY.into());
        if let Some(budget) = &self.budget {
            budget.limit(&mut policy);
        }
        policy
    }

    fn allocate(&self, len: usize) -> Result<NonNull<u8>> {
        let (mut state, page) = (self.state.lock(), os::page_size());
        let buffer = self.allocate_unless_full(&mut state, len + page)?;
        // SAFETY: the buffer is live.
        let base = unsafe { (self.api.ggml_backend_buffer_get_base)(buffer) };
        let start = base.cast::<u8>().map_addr(|address| address.next_multiple_of(page));
        state.chunks.insert(start.addr(), buffer);
        NonNull::new(start).ok_or(REFUSED)
    }

    unsafe fn free(&self, start: NonNull<u8>, _len: usize) -> Result<()> {
        let buffer = self.state.lock().chunks.remove(&start.addr().get());
        let buffer = buffer.ok_or_else(|| Error::Invalid("not a chunk of ggml's".into()))?;
        // SAFETY: the caller's promise.
        unsafe { (self.api.ggml_backend_buffer_free)(buffer) };
        Ok(())
    }

    unsafe fn device_alias(&self, _start: NonNull<u8>) -> Result<u64> {
        Err(Error::Unsupported("a device address for ggml's host buffers"))
    }

    fn available_commit(&self) -> Option<u64> {
        os::available_commit()
    }
}
