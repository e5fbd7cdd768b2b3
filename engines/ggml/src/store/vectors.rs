//! The experts' biases and scales, which go to VRAM whole.
//!
//! The flags that leave the experts in RAM leave these there too. The scheduler would then cut the
//! graph at each, for the CPU to add it.

use std::ptr;

use anyhow::Result;

use super::{Gpu, gpu::Scratch};
use crate::{buffers::Key, ggml::sys::ggml_backend_buffer_t, mapped::Tensor};

const ALIGNMENT: usize = 256;

#[derive(Default)]
pub struct Vectors {
    /// Each with the address of its bytes in RAM.
    tensors: Vec<(Key, Tensor, usize)>,
    _memory: Option<Scratch>,
}

impl Vectors {
    /// Copies `tensors` to the GPU. If it has no room, they stay where they are.
    pub fn new(gpu: &'static Gpu, tensors: Vec<(Key, Tensor)>) -> Self {
        let in_ram = |(key, tensor): (Key, Tensor)| {
            let address = tensor.bytes().as_ptr().expose_provenance();
            (key, tensor, address)
        };
        let mut tensors = Vec::from_iter(tensors.into_iter().map(in_ram));
        let memory = (!tensors.is_empty()).then(|| upload(gpu, &mut tensors).ok()).flatten();
        Self { tensors, _memory: memory }
    }

    /// Puts them back in RAM, for a CPU that multiplies by the experts.
    pub fn into_ram(self) -> Vec<(Key, Tensor)> {
        let back = |(key, mut tensor, address): (Key, Tensor, usize)| {
            // SAFETY: this is where the tensor was.
            unsafe { tensor.move_to(buffer_of(key), address) };
            (key, tensor)
        };
        self.tensors.into_iter().map(back).collect()
    }
}

pub fn buffer_of(key: Key) -> ggml_backend_buffer_t {
    ptr::with_exposed_provenance_mut(key)
}

fn upload(gpu: &'static Gpu, tensors: &mut [(Key, Tensor, usize)]) -> Result<Scratch> {
    let padded = |tensor: &Tensor| tensor.bytes().len().next_multiple_of(ALIGNMENT);
    let memory = gpu.scratch(tensors.iter().map(|(_, tensor, _)| padded(tensor)).sum())?;
    let mut address = memory.address as usize;
    for (_, tensor, _) in tensors {
        let (from, len, padded) = (tensor.bytes().as_ptr(), tensor.bytes().len(), padded(tensor));
        // SAFETY: the buffer has room for the tensor there, and outlives that place of it. Nothing reads
        // its bytes on the host meanwhile.
        unsafe {
            let raw = tensor.move_to(memory.buffer, address);
            (gpu.compute.api.ggml_backend_tensor_set)(raw, from.cast(), 0, len);
        }
        address += padded;
    }
    Ok(memory)
}
