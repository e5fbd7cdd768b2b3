//! Each model's experts on each GPU: when their store is loaded, or pins take over.
//!
//! The cache gets the VRAM that the context leaves. That is known once the scheduler has seen the
//! experts and has then allocated its buffer. llama.cpp plans its graphs again after that, so it is
//! not too late to hand the experts back.

use std::{
    collections::BTreeSet,
    mem,
    sync::{
        Arc, Once,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use anyhow::{Result, bail};
use expert_memory::ExpertSource;
use parking_lot::{Mutex, RwLock};

use super::{
    Gpu,
    pieces::Graph,
    self_test,
    server::Server,
    sizing::{self, Neighbours},
    weights::Weights,
};
use crate::{
    buffers::Key,
    catch_panic, device,
    ggml::{Ptr, sys::*},
    mapped::Tensor,
    say,
};

static SHARES: RwLock<Vec<Arc<Share>>> = RwLock::new(Vec::new());

/// The experts of one model that one GPU multiplies by.
pub struct Share {
    pub(super) gpu: &'static Gpu,
    /// The buffer that the tensors name. It has no memory, and its type is the GPU's `stored_type`.
    marker: Ptr<std::ffi::c_void>,
    /// The buffers in which the tensors lie.
    keys: BTreeSet<Key>,
    /// The experts of one token in one layer.
    routed: usize,
    is_scheduled: AtomicBool,
    /// The experts' bytes until their store is loaded, and the store's RAM from then on.
    waiting_bytes: AtomicU64,
    ram_bytes: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// First, because it reads the tensors.
    server: Option<Server>,
    /// Each with its layer. There are none once pins have taken over.
    tensors: Vec<(u32, Key, Tensor)>,
}

/// The RAM that all stores have taken.
pub fn ram_bytes() -> u64 {
    SHARES.read().iter().map(|share| share.ram_bytes.load(Relaxed)).sum()
}

/// Ends the stores that read the buffer `key`.
pub fn release(key: Key) {
    let ended = Vec::from_iter(SHARES.write().extract_if(.., |share| share.keys.contains(&key)));
    for share in ended {
        let state = mem::take(&mut *share.state.lock());
        state.server.inspect(|server| say::summary(&server.store));
    }
}

pub(super) fn on(gpu: &Gpu) -> Vec<Arc<Share>> {
    SHARES.read().iter().filter(|share| share.gpu.raw == gpu.raw).cloned().collect()
}

/// The share of the experts in this buffer.
pub(super) fn of_buffer(buffer: ggml_backend_buffer_t) -> Option<Arc<Share>> {
    SHARES.read().iter().find(|share| share.marker.0 == buffer).cloned()
}

/// Prints the summaries of the models that a program never unloads.
extern "C" fn at_exit() {
    catch_panic(|| {
        for share in SHARES.try_read().iter().flat_map(|shares| shares.iter()) {
            if let Some(State { server: Some(server), .. }) = share.state.try_lock().as_deref() {
                say::summary(&server.store);
            }
        }
    });
}

impl Share {
    /// Shows `tensors` to the scheduler as the GPU's. No graph has used them yet.
    pub fn offer(gpu: &'static Gpu, routed: usize, mut tensors: Vec<(u32, Key, Tensor)>) {
        unsafe extern "C" {
            safe fn atexit(function: extern "C" fn()) -> std::ffi::c_int;
        }
        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| _ = atexit(at_exit));

        let marker = device::empty_buffer(gpu.stored_type);
        // SAFETY: the buffer is new.
        unsafe {
            (gpu.compute.api.ggml_backend_buffer_set_usage)(
                marker,
                GGML_BACKEND_BUFFER_USAGE_WEIGHTS,
            )
        };
        for (_, _, tensor) in &mut tensors {
            tensor.name_buffer(marker);
        }
        SHARES.write().push(Arc::new(Self {
            gpu,
            marker: Ptr(marker),
            keys: tensors.iter().map(|&(_, key, _)| key).collect(),
            routed,
            is_scheduled: false.into(),
            waiting_bytes: tensors
                .iter()
                .map(|(.., it)| it.bytes().len() as u64)
                .sum::<u64>()
                .into(),
            ram_bytes: 0.into(),
            state: Mutex::new(State { server: None, tensors }),
        }));
    }

    pub(super) fn note_scheduled(&self) {
        self.is_scheduled.store(true, Relaxed);
    }

    /// Loads the store if its time has come. If that fails, the experts are pinned.
    pub(super) fn load_if_scheduled(&self) {
        if !self.is_scheduled.load(Relaxed) || self.waiting_bytes.load(Relaxed) == 0 {
            return;
        }
        let mut state = self.state.lock();
        if self.waiting_bytes.load(Relaxed) == 0 {
            return;
        }
        let loaded = catch_panic(|| self.load(&state.tensors));
        self.waiting_bytes.store(0, Relaxed);
        match loaded.unwrap_or_else(|| bail!("the plug-in has a fault")) {
            Ok(server) => state.server = Some(server),
            Err(cause) => {
                say::only_pins(&format_args!("{cause:#}"));
                let tensors = state.tensors.drain(..).map(|(_, key, mut tensor)| {
                    tensor.name_buffer(std::ptr::with_exposed_provenance_mut(key));
                    (key, tensor)
                });
                device::pin(tensors.collect());
            }
        }
    }

    pub(super) fn compute(&self, graph: Graph) -> Result<()> {
        self.note_scheduled();
        self.load_if_scheduled();
        self.with_server(|server| server.compute(graph))
            .unwrap_or_else(|| bail!("the store did not load"))
    }

    pub(super) fn with_server<T>(&self, work: impl FnOnce(&mut Server) -> T) -> Option<T> {
        self.state.lock().server.as_mut().map(work)
    }

    fn load(&self, tensors: &[(u32, Key, Tensor)]) -> Result<Server> {
        let (gpu, target) = (self.gpu, self.gpu.target());
        let backend = target.open()?;
        let parts = tensors
            .iter()
            .map(|(layer, _, tensor)| (*layer, tensor.header(), tensor.shared_bytes()));
        let weights = Arc::new(Weights::new(gpu, parts)?);
        let waiting_bytes = SHARES.read().iter().map(|it| it.waiting_bytes.load(Relaxed)).sum();
        let neighbours =
            Neighbours { ram_bytes: ram_bytes() + device::pinned_bytes(), waiting_bytes };
        let config = sizing::for_model(&backend, &target, (&weights, self.routed), neighbours)?;

        // Rows that need padding are the more likely to go wrong.
        let tested = tensors
            .iter()
            .map(|(.., tensor)| tensor)
            .min_by_key(|it| it.header().ne[0].trailing_zeros());
        tested
            .map_or(Ok(()), |it| self_test::run(gpu, &backend, it.header(), &it.shared_bytes()))?;

        let (name, bytes) = (backend.info().name.clone(), weights.catalog().bytes());
        let server = Server::load(gpu, backend, weights, &config)?;
        let report = server.store.report();
        let ram = report.ram;
        self.ram_bytes.store(ram.complement_bytes + ram.duplicate_bytes + ram.spare_bytes, Relaxed);
        say::placement(&report, bytes, &name);
        Ok(server)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        // SAFETY: the buffer is ours, and the model that named it is being freed.
        unsafe { (self.gpu.compute.api.ggml_backend_buffer_free)(self.marker.0) }
    }
}
