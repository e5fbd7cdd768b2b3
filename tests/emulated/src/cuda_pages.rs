//! CUDA's virtual memory management, as in `cuda.h`. Mapped memory can be used only once access to
//! it is set, and lives until it is both unmapped and released.

use std::collections::BTreeMap;

use crate::{
    cuda::code,
    gpu::{Gpu, Handles, Outcome, require},
};

const PINNED: u32 = 1;
const DEVICE: u32 = 1;
const READ_WRITE: u32 = 3;

pub struct Pages {
    /// The length of each.
    pub memories: Handles<usize>,
    /// The length of each mapping to which no access is set yet, by address.
    closed: BTreeMap<u64, usize>,
}

impl Pages {
    pub fn new() -> Self {
        Self { memories: Handles::new("physical allocation", 9), closed: BTreeMap::new() }
    }
}

impl Gpu {
    /// `properties` are the words of a `CUmemAllocationProp`.
    fn page_size(&mut self, properties: [u32; 8]) -> Outcome<usize> {
        let plain = [PINNED, 0, DEVICE, self.ordinal as u32, 0, 0, 0, 0];
        require(properties == plain, "not plain memory of this device")?;
        Ok(self.in_context()?.backend.device_page_size()?)
    }
}

face! { code, gpu;
    fn cuMemGetAllocationGranularity(size: *mut usize, properties: *const [u32; 8], which: u32) {
        require(which <= 1, "neither the minimum nor the recommended granularity")?;
        *size = gpu.page_size(*properties)?
    }
    fn cuMemAddressReserve(address: *mut u64, len: usize, alignment: usize, hint: u64, flags: u64) {
        require(alignment.count_ones() <= 1 && hint | flags == 0, "a bad alignment, hint or flag")?;
        *address = gpu.in_context()?.backend.reserve_addresses(len)?
    }
    fn cuMemAddressFree(address: u64, len: usize) {
        gpu.in_context()?.backend.free_addresses(address, len)?
    }
    fn cuMemCreate(memory: *mut usize, len: usize, properties: *const [u32; 8], flags: u64) {
        require(len.is_multiple_of(gpu.page_size(*properties)?) && flags == 0, "not whole pages")?;
        *memory = gpu.pages.memories.add(len)
    }
    fn cuMemRelease(memory: usize) { gpu.in_context()?.pages.memories.remove(memory)? }
    fn cuMemMap(address: u64, len: usize, offset: usize, memory: usize, flags: u64) {
        let is_whole = *gpu.in_context()?.pages.memories.get(memory)? == len && offset == 0;
        require(is_whole && flags == 0, "not all of the allocation")?;
        gpu.pages.closed.insert(address, len)
    }
    fn cuMemSetAccess(address: u64, len: usize, access: *const [u32; 3], count: usize) {
        let is_for_us = count == 1 && *access == [DEVICE, gpu.ordinal as u32, READ_WRITE];
        require(is_for_us && gpu.pages.closed.get(&address) == Some(&len), "not one new mapping")?;
        gpu.in_context()?.backend.map_pages(address, len)?;
        gpu.pages.closed.remove(&address)
    }
    fn cuMemUnmap(address: u64, len: usize) {
        if gpu.in_context()?.pages.closed.remove(&address) != Some(len) {
            gpu.backend.unmap_pages(address, len)?
        }
    }
}
