//! What a thread's present load of a model has shown.
//!
//! ggml tells a plug-in nothing of models. But llama.cpp's loader first tries each weight out on the
//! devices that may take it, and then places all weights.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{
    ggml::sys::ggml_tensor,
    store::{self, Gpu},
};

#[derive(Default)]
struct Load {
    number: u64,
    /// The trials are over, so what is allocated from now on is something small, such as an adapter.
    is_placed: bool,
    /// The GPU of each layer that is on one which can run a store.
    gpus: BTreeMap<u32, &'static Gpu>,
    routed: usize,
}

/// Where a store would serve a tensor.
#[derive(Clone, Copy)]
pub struct Home {
    /// Tells this model from others.
    pub load: u64,
    pub gpu: &'static Gpu,
    pub layer: u32,
    /// The experts of one token in one layer.
    pub routed: usize,
}

thread_local! {
    static LOAD: RefCell<Load> = RefCell::default();
}

/// Notes a trial, which begins a new load if the last one's weights are placed.
fn on_trial(note: impl FnOnce(&mut Load)) {
    static LOADS: AtomicU64 = AtomicU64::new(1);
    LOAD.with_borrow_mut(|load| {
        if load.is_placed || load.number == 0 {
            *load = Load { number: LOADS.fetch_add(1, Relaxed), ..Load::default() };
        }
        note(load);
    });
}

/// `weight` is being tried out in the memory of `gpu`.
pub fn note_layer(weight: &ggml_tensor, gpu: &'static Gpu) {
    on_trial(|load| load.gpus.extend(weight.in_layer().map(|(layer, _)| (layer, gpu))));
}

/// A weight is being tried out in our memory. For experts, so many are `routed` to.
pub fn note_trial(routed: Option<usize>) {
    on_trial(|load| load.routed = load.routed.max(routed.unwrap_or(0)));
}

/// The weights are being mapped, or a context is being made.
pub fn note_placed() {
    LOAD.with_borrow_mut(|load| load.is_placed = true);
}

/// Whether what this thread allocates is a model's weights.
pub fn is_reading_weights() -> bool {
    LOAD.with_borrow(|load| !load.is_placed)
}

/// `None` for a tensor that only pins can help: one that is not the experts', or whose layer is on no GPU.
pub fn home_of(tensor: &ggml_tensor) -> Option<Home> {
    let (layer, _) = tensor.in_layer().filter(|(_, name)| store::is_of_experts(name))?;
    LOAD.with_borrow(|load| {
        let gpu = *load.gpus.get(&layer)?;
        Some(Home { load: load.number, gpu, layer, routed: load.routed.max(1) })
    })
}
