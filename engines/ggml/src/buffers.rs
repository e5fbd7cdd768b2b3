//! The weights that we hold, from their load to their release.
//!
//! A mapped model goes to stores or is pinned when its first context is made, since only then are
//! all of its tensors known. A model that llama.cpp reads into our memory is pinned a tensor at a time, as it asks.

use std::{collections::BTreeMap, ptr::NonNull};

use expert_memory::{Block, Config, Pins, Tier};
use hostpin_hal::HostBuffer;
use hostpin_llama_settings::{Choice, CommandLine};

use crate::{
    allocator::Allocator,
    catch_panic,
    ggml::{Ggml, sys::ggml_tensor},
    host_buffers::Reserve,
    loading::{self, Home},
    mapped::{self, Tensor},
    say::{self, PinMethod},
    store::{self, Share},
};

/// The address of ggml's buffer.
pub type Key = usize;

/// Memory that llama.cpp asked for.
pub enum Allocation {
    Granted(Block),
    /// Ordinary memory, for what is past the budget or is not a model's weights.
    Plain(HostBuffer),
}

pub struct Buffers {
    ggml: &'static Ggml,
    /// Who pins. `None` if the plug-in stands aside.
    choice: Option<Choice>,
    /// It is open from a model's first expert until no buffer is left.
    allocator: Option<Allocator>,
    /// Of all the tensors that we have taken.
    largest_tensor_bytes: usize,
    allocated: BTreeMap<Key, Allocation>,
    mapped: Vec<(Key, Tensor)>,
    /// Mapped tensors that wait for their first context, in the order of their load.
    not_yet_pinned: Vec<(Key, Tensor, Option<Home>)>,
    unmapped_load: Option<UnmappedLoad>,
}

/// A load that reads into our memory, from its first buffer until its first context.
struct UnmappedLoad {
    /// Holds the pin reserve. `None` once the driver has failed, as it would for every later
    /// tensor.
    pins: Option<Pins<'static>>,
    _reserve: Option<Reserve>,
    /// The load's first buffer. llama.cpp frees it before the first context only if the load has
    /// failed.
    first_buffer: Option<Key>,
}

impl Buffers {
    pub fn new(ggml: &'static Ggml, choice: Option<Choice>) -> Self {
        Self {
            ggml,
            choice,
            allocator: None,
            largest_tensor_bytes: 0,
            allocated: BTreeMap::new(),
            mapped: Vec::new(),
            not_yet_pinned: Vec::new(),
            unmapped_load: None,
        }
    }

    /// Whether we take a tensor of `len` bytes, which we do unless we stand aside.
    pub fn takes(&mut self, len: usize) -> bool {
        self.largest_tensor_bytes = self.largest_tensor_bytes.max(len);
        self.allocator().is_some()
    }

    /// What to pin with, unless we stand aside.
    fn allocator(&mut self) -> Option<Allocator> {
        if self.allocator.is_none() {
            match Allocator::open(self.ggml, self.choice.as_ref()?) {
                Ok(allocator) => self.allocator = Some(allocator),
                Err(reason) => {
                    say::aside(&reason);
                    self.choice = None;
                }
            }
        }
        self.allocator.clone()
    }

    /// Takes a tensor of the mapped buffer `key`.
    ///
    /// # Safety
    ///
    /// As for [`Tensor::new`], where the result lives until the buffer is released.
    pub unsafe fn add_mapped(&mut self, key: Key, tensor: NonNull<ggml_tensor>, len: usize) {
        if len > 0 && self.takes(len) {
            // SAFETY: the caller's promise.
            let tensor = unsafe { Tensor::new(tensor, len) };
            let home = loading::home_of(tensor.header());
            self.not_yet_pinned.push((key, tensor, home));
        }
    }

    /// `len` bytes, which are pinned if they are for a model's `weights` and the driver agrees.
    pub fn allocate(&mut self, len: usize, weights: bool) -> Option<Allocation> {
        let block = if weights { self.allocate_pinned(len) } else { None };
        match block.filter(|block| block.tier() != Tier::File) {
            Some(block) => Some(Allocation::Granted(block)),
            None => HostBuffer::map(len, true).ok().map(Allocation::Plain),
        }
    }

    pub fn add_allocated(&mut self, key: Key, allocation: Allocation) {
        self.allocated.insert(key, allocation);
        if let Some(unmapped_load) = &mut self.unmapped_load {
            unmapped_load.first_buffer.get_or_insert(key);
        }
    }

    /// Pins what has been loaded, and leaves the reserve to the context that is being made.
    pub fn settle(&mut self) {
        let Some(allocator) = self.allocator.clone() else { return };
        if let Some(pins) = self.unmapped_load.take().and_then(|unmapped_load| unmapped_load.pins) {
            if store::can_run() {
                say::only_pins(&CommandLine::NEEDS_MAPPING);
            }
            say::report(&pins.finish(), PinMethod::Allocated, allocator.device_name());
        }
        let (mut shares, mut others) = (BTreeMap::new(), Vec::new());
        for (key, tensor, home) in self.not_yet_pinned.drain(..) {
            let Some(Home { load, gpu, layer, routed }) = home else {
                others.push((key, tensor));
                continue;
            };
            let share = shares.entry((load, gpu.raw)).or_insert((gpu, routed, Vec::new()));
            share.2.push((layer, key, tensor));
        }
        // The experts' scales and biases are too small to mention.
        let matrix =
            others.iter().map(|(_, tensor)| tensor.header()).find(|it| store::is_matrix(it));
        if let Some(name) = matrix.filter(|_| store::can_run()).map(ggml_tensor::name) {
            say::only_pins(&format_args!(
                "the store serves only routed experts of layers on a GPU, and so not {name}"
            ));
        }
        for (gpu, routed, tensors) in shares.into_values() {
            others.extend(Share::offer(gpu, routed, tensors));
        }
        self.pin(others);
    }

    /// Pins tensors that no graph has used yet.
    pub fn pin(&mut self, mut tensors: Vec<(Key, Tensor)>) {
        if let Some(allocator) = (!tensors.is_empty()).then(|| self.allocator()).flatten() {
            let _reserve = allocator.hold_reserve(self.largest_tensor_bytes);
            let config = self.config();
            let mut all = Vec::from_iter(tensors.iter_mut().map(|(_, tensor)| tensor));
            if let Some(Err(error)) = catch_panic(|| mapped::pin(&allocator, config, &mut all)) {
                say::failure(&error);
            }
        }
        self.mapped.append(&mut tensors);
    }

    pub fn pinned_bytes(&self) -> u64 {
        let mapped = self.mapped.iter().filter_map(|(_, tensor)| tensor.pinned.as_ref());
        let blocks = self.allocated.values().filter_map(Allocation::pinned).chain(mapped);
        blocks.map(|block| block.size() as u64).sum()
    }

    /// Unpins and frees all that the buffer `key` holds.
    pub fn release(&mut self, key: Key) {
        self.allocated.remove(&key);
        self.mapped.retain(|(owner, _)| *owner != key);
        self.not_yet_pinned.retain(|(owner, ..)| *owner != key);
        self.unmapped_load.take_if(|unmapped_load| unmapped_load.first_buffer == Some(key));
        if self.allocated.is_empty() && self.mapped.is_empty() && self.not_yet_pinned.is_empty() {
            self.allocator = None;
        }
    }

    fn allocate_pinned(&mut self, len: usize) -> Option<Block> {
        let allocator = self.allocator()?;
        if self.unmapped_load.is_none() {
            // With `-ot`, no trial has shown the tensors.
            let _reserve = allocator.hold_reserve(self.largest_tensor_bytes.max(len));
            let pins = Pins::new(allocator.for_pins(), &self.config());
            let pins = pins.inspect_err(|it| say::failure(it)).ok();
            self.unmapped_load = Some(UnmappedLoad { pins, _reserve, first_buffer: None });
        }
        let unmapped_load = self.unmapped_load.as_mut()?;
        match unmapped_load.pins.as_mut()?.allocate(&[len]) {
            Ok(mut blocks) => blocks.pop(),
            Err(error) => {
                say::failure(&error);
                unmapped_load.pins = None;
                None
            }
        }
    }

    /// The settings for one more model. A RAM budget is for all of them together.
    fn config(&self) -> Config {
        let taken = self.pinned_bytes() + store::ram_bytes();
        let budget = self.choice.as_ref().and_then(Choice::ram_budget);
        let mut config = Config::default();
        config.ram_budget = budget.map(|budget| budget.saturating_sub(taken));
        // Whether to lock the rest is a setting of llama.cpp's.
        config.lock = false;
        config
    }
}

impl Allocation {
    fn pinned(&self) -> Option<&Block> {
        match self {
            Self::Granted(block) if block.tier() == Tier::Pinned => Some(block),
            _ => None,
        }
    }

    pub fn start(&self) -> Option<NonNull<u8>> {
        match self {
            Self::Granted(block) => block.start(),
            Self::Plain(buffer) => Some(buffer.start()),
        }
    }
}
