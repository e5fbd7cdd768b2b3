//! Pinning the tensors of a mapped file: in place where the driver can, and otherwise by copying.
//!
//! Either way a tensor that is not pinned stays in the file's mapping, as it would without us. So a
//! model that is larger than RAM still runs.

use std::{io, ptr::NonNull, slice, sync::Arc};

use anyhow::Result;
use expert_memory::{Block, Config, Pins, Report, Stop, Tier, WarningKind};
use hostpin_hal::{Access, HostPinAllocator, Region, Route, os, threads};
use hostpin_llama_settings::CommandLine;

use crate::{
    allocator::Allocator,
    ggml::sys::{ggml_backend_buffer_t, ggml_tensor},
    remap::Remapped,
    say::{self, PinMethod},
};

/// Less memory than this is not worth a thread to copy it.
const MIN_SHARE: usize = 4 << 20;
/// Tensors are copied in about so many batches. A batch shares its chunks, since a driver may round each
/// up to 2 MiB. But on Vulkan and SYCL the first refusal is final, and costs the pins of its whole batch.
const BATCHES: usize = 24;
/// So that the page cache evicts tensors that are copied already, and not those still to copy.
const MAX_BATCH_BYTES: usize = 1 << 30;

/// One tensor of a mapped file.
pub struct Tensor {
    raw: NonNull<ggml_tensor>,
    len: usize,
    remapped: Option<Arc<Remapped>>,
    pub pinned: Option<Block>,
}

// SAFETY: ggml's tensors belong to no thread.
unsafe impl Send for Tensor {}

/// A tensor's bytes, for any thread to read.
pub struct Bytes {
    bytes: NonNull<[u8]>,
    remapped: Option<Arc<Remapped>>,
}

// SAFETY: nothing writes the bytes.
unsafe impl Send for Bytes {}
// SAFETY: as above.
unsafe impl Sync for Bytes {}

impl Bytes {
    /// # Safety
    ///
    /// `bytes` outlive the result.
    pub unsafe fn of(bytes: &[u8]) -> Self {
        Self { bytes: bytes.into(), remapped: None }
    }

    /// Copies some of the bytes, and leaves their pages in the page cache but not in this process.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> io::Result<()> {
        if let Some(remapped) = &self.remapped {
            return remapped.read(offset, into);
        }
        // SAFETY: the bytes outlive `self`.
        let from = &unsafe { self.bytes.as_ref() }[offset..][..into.len()];
        into.copy_from_slice(from);
        os::trim_working_set(from);
        Ok(())
    }
}

impl Tensor {
    /// # Safety
    ///
    /// The tensor and its `len` bytes outlive the result, and no graph has used it yet.
    pub unsafe fn new(raw: NonNull<ggml_tensor>, len: usize) -> Self {
        let mut tensor = Self { raw, len, remapped: None, pinned: None };
        let start = NonNull::from(tensor.bytes()).cast();
        // SAFETY: llama.cpp never writes the file that it maps.
        if let Some(remapped) = unsafe { Remapped::new(start, len) } {
            tensor.point_at(&remapped);
            tensor.remapped = Some(Arc::new(remapped));
        }
        tensor
    }

    pub fn header(&self) -> &ggml_tensor {
        // SAFETY: the tensor is alive, and only its owner changes it.
        unsafe { self.raw.as_ref() }
    }

    /// Makes the scheduler take the tensor for one of `buffer`. Its bytes stay where they are.
    pub fn name_buffer(&mut self, buffer: ggml_backend_buffer_t) {
        // SAFETY: the tensor is alive, and no graph has run with it yet.
        unsafe { (*self.raw.as_ptr()).buffer = buffer };
    }

    /// Makes the tensor lie at `address` of `buffer`, and returns ggml's pointer to it.
    ///
    /// # Safety
    ///
    /// Its bytes are there before anything reads them. While that is not host memory, only the header
    /// is used.
    pub unsafe fn move_to(
        &mut self,
        buffer: ggml_backend_buffer_t,
        address: usize,
    ) -> *mut ggml_tensor {
        self.name_buffer(buffer);
        // SAFETY: the tensor is alive, and no graph has run with it yet.
        unsafe { (*self.raw.as_ptr()).data = std::ptr::with_exposed_provenance_mut(address) };
        self.raw.as_ptr()
    }

    /// The caller drops the result before the tensor.
    pub fn shared_bytes(&self) -> Bytes {
        Bytes { bytes: self.bytes().into(), remapped: self.remapped.clone() }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the tensor is alive, and points at its bytes.
        unsafe { slice::from_raw_parts((*self.raw.as_ptr()).data.cast(), self.len) }
    }

    /// Points the tensor at `bytes`, which equal its own. The caller stores their owner in `self`.
    fn point_at(&mut self, bytes: &[u8]) {
        // SAFETY: the tensor is alive, and no graph has taken its address yet.
        unsafe { (*self.raw.as_ptr()).data = bytes.as_ptr().cast_mut().cast() };
    }

    fn region(&self) -> Option<Region> {
        Some(Region::of(self.remapped.clone()?, Access::ReadOnly))
    }
}

/// Pins as many of `tensors` as it can, and tells the user. No graph has used them yet.
pub fn pin(source: &Allocator, mut config: Config, tensors: &mut [&mut Tensor]) -> Result<()> {
    let allocator = &source.for_pins();
    let total: u64 = tensors.iter().map(|tensor| tensor.len as u64).sum();
    let room = Pins::new(allocator.clone(), &config)?.budget_left();
    if config.ram_budget.is_none() && total > room {
        // Pinning takes whole tensors, cold experts too, where the page cache would keep hot ones.
        config.ram_budget = Some(room / 2);
        say::warning(format_args!(
            "The experts are larger than the {} of free RAM, so half of it is left to cache the file. \
             HOSTPIN_RAM_BUDGET sets another share.",
            say::size(room)
        ));
    }
    if CommandLine::of_process().locks() {
        say::warning(
            "Locked pages count against the RAM budget again when they are pinned. \
             Pinned experts cannot be swapped out, so leave mlock off.",
        );
    }
    let (report, method) = match in_place(allocator, &config, tensors)? {
        InPlace::Pinned(report) => (*report, PinMethod::InPlace),
        InPlace::NotTried => (by_copying(allocator, &config, tensors)?, PinMethod::Copied),
        InPlace::Declined(cause) => {
            say::warning(format_args!(
                "The driver does not pin the file's own pages ({cause}), so the experts are copied. \
                 Loading is slower, and other processes cannot share that RAM."
            ));
            (by_copying(allocator, &config, tensors)?, PinMethod::Copied)
        }
    };
    say::report(&report, method, source.device_name());
    Ok(())
}

enum InPlace {
    Pinned(Box<Report>),
    /// It is not this driver's route, or the tensors have no mappings of their own.
    NotTried,
    /// The driver's answer.
    Declined(String),
}

/// Pins the tensors where they lie.
fn in_place(
    allocator: &Arc<dyn HostPinAllocator>,
    config: &Config,
    tensors: &mut [&mut Tensor],
) -> Result<InPlace> {
    let regions: Option<Vec<_>> = tensors.iter().map(|tensor| tensor.region()).collect();
    let Some(regions) = regions.filter(|_| allocator.policy().route == Route::Register) else {
        return Ok(InPlace::NotTried);
    };
    let mut pins = Pins::new(allocator.clone(), config)?;
    if let Err(error) = pins.check_in_place(Access::ReadOnly) {
        return Ok(InPlace::Declined(error.to_string()));
    }
    let blocks = pins.pin_in_place(regions)?;
    let report = pins.finish();
    if let Some(refusal) = report.refusals.last().filter(|_| report.chunks.is_empty()) {
        return Ok(InPlace::Declined(refusal.answer.clone()));
    }
    for (tensor, block) in tensors.iter_mut().zip(blocks) {
        keep(tensor, block);
    }
    Ok(InPlace::Pinned(Box::new(report)))
}

fn by_copying(
    allocator: &Arc<dyn HostPinAllocator>,
    config: &Config,
    tensors: &mut [&mut Tensor],
) -> Result<Report> {
    let mut pins = Pins::new(allocator.clone(), config)?;
    let total: usize = tensors.iter().map(|tensor| tensor.len).sum();
    let batch_bytes = (total / BATCHES).min(MAX_BATCH_BYTES);
    let mut rest = tensors;
    while !rest.is_empty() {
        let count = first_batch(rest, batch_bytes);
        let batch;
        (batch, rest) = rest.split_at_mut(count);
        let blocks = pins.allocate(&Vec::from_iter(batch.iter().map(|tensor| tensor.len)))?;
        for (tensor, mut block) in batch.iter_mut().zip(blocks) {
            let is_pinned = block.tier() == Tier::Pinned;
            if let Some(copy) = block.bytes_mut().filter(|_| is_pinned) {
                copy_on_all_cores(&tensor.shared_bytes(), copy)?;
                tensor.point_at(copy);
                tensor.remapped = None;
            }
            keep(tensor, block);
        }
    }
    let mut report = pins.finish();
    // The refused blocks spent the budget before they were dropped. More of it would not help.
    if report.stop == Stop::Refused {
        report.warnings.retain(|warning| warning.kind != WarningKind::OnFile);
    }
    Ok(report)
}

/// How many of the first `tensors` fit `batch_bytes`, or else one.
fn first_batch(tensors: &[&mut Tensor], batch_bytes: usize) -> usize {
    let mut bytes = 0;
    let fitting = tensors.iter().take_while(|tensor| {
        bytes += tensor.len;
        bytes <= batch_bytes
    });
    fitting.count().max(1)
}

fn keep(tensor: &mut Tensor, block: Block) {
    match (block.tier(), tensor.region()) {
        (Tier::Pinned, _) => tensor.pinned = Some(block),
        // Fault the new mapping in, as llama.cpp had its own, which spares the first prompt that
        // work. A tensor past the budget is left alone, since RAM may not hold it.
        (Tier::Pageable, Some(region)) => region.fault_in(0..tensor.len),
        _ => {}
    }
}

fn copy_on_all_cores(from: &Bytes, to: &mut [u8]) -> io::Result<()> {
    let cores = threads::cores();
    let share_bytes = to.len().div_ceil(cores).max(MIN_SHARE);
    let shares = to.chunks_mut(share_bytes).enumerate();
    threads::try_map(cores, shares, |(share, to)| from.read(share * share_bytes, to)).map(drop)
}
