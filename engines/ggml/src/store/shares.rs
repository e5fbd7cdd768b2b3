//! Each model's experts on each GPU: when their store is loaded, or pins take over.
//!
//! The cache gets the VRAM that the context leaves. That is known once the scheduler has seen the
//! experts and has then allocated its buffer. llama.cpp plans its graphs again after that, so it is
//! not too late to hand the experts back.

use std::{
    collections::BTreeSet,
    ffi::{c_int, c_void},
    fmt::Display,
    mem,
    sync::{
        Arc, Once,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, bail};
use hostpin_hal::Backend;
use parking_lot::{Mutex, RwLock};

use super::{
    Gpu, elastic,
    pieces::Graph,
    self_test,
    server::Server,
    sizing::{self, Neighbours},
    vectors::{Vectors, buffer_of},
    weights::{Weights, is_matrix},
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
    marker: Ptr<c_void>,
    /// The buffers in which the tensors lie.
    keys: BTreeSet<Key>,
    /// The experts of one token in one layer.
    routed: usize,
    bytes: u64,
    is_scheduled: AtomicBool,
    /// True until the store is loaded, or pins have taken over.
    is_waiting: AtomicBool,
    /// Whether `state` has a server, for those who must not wait for its lock.
    has_store: AtomicBool,
    ram_bytes: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// First, because it reads the tensors.
    server: Option<Server>,
    /// Each with its layer. There are none once pins have taken over.
    tensors: Vec<(u32, Key, Tensor)>,
    vectors: Vectors,
    has_computed: bool,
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
        state.server.as_ref().inspect(|server| server.cache.summarise());
        drop(state);
        share.has_store.store(false, Relaxed);
        elastic::make_orphans_whole(share.gpu);
    }
}

pub(super) fn on(gpu: &Gpu) -> Vec<Arc<Share>> {
    SHARES.read().iter().filter(|share| share.gpu.raw == gpu.raw).cloned().collect()
}

/// The share of the experts in this buffer.
pub(super) fn of_buffer(buffer: ggml_backend_buffer_t) -> Option<Arc<Share>> {
    SHARES.read().iter().find(|share| share.marker.0 == buffer).cloned()
}

/// Whether a store on `gpu` is still to be loaded.
pub(super) fn any_is_waiting(gpu: &Gpu) -> bool {
    on(gpu).iter().any(|share| share.is_waiting.load(Relaxed))
}

/// The share on `gpu` whose cache has the most use for VRAM that it may borrow, if any has.
pub(super) fn neediest(gpu: &Gpu) -> Option<Arc<Share>> {
    let need = |share: Arc<Share>| Some((share.with_server(|it| it.cache.wanted_bytes())?, share));
    let needy = on(gpu).into_iter().filter_map(need).filter(|&(bytes, _)| bytes > 0);
    needy.max_by_key(|&(bytes, _)| bytes).map(|(_, share)| share)
}

/// Runs `allocate` while the caches on `gpu` leave room for `bytes`.
pub(super) fn with_room<T>(gpu: &Gpu, bytes: u64, allocate: impl FnOnce() -> T) -> T {
    make_room(gpu, bytes);
    let allocated = allocate();
    on_each_server(gpu, |server| server.cache.regrow());
    allocated
}

/// The caches on `gpu` leave room for `bytes` until a prompt ends, or ggml next allocates.
pub(super) fn make_room(gpu: &Gpu, bytes: u64) {
    on_each_server(gpu, |server| server.make_room(bytes));
}

fn on_each_server(gpu: &Gpu, work: impl Fn(&mut Server) -> Result<()>) {
    for share in on(gpu) {
        if let Some(Err(error)) = catch_panic(|| share.with_server(&work)).flatten() {
            say::warning(format_args!("{error:#}."));
        }
    }
}

/// The VRAM that the caches on `gpu` could give up.
pub(super) fn cache_bytes(gpu: &Gpu) -> u64 {
    on(gpu).iter().filter_map(|share| share.with_server(|server| server.cache.bytes())).sum()
}

/// Has the summaries printed of the models that a program never unloads. Windows kills the other
/// threads first, one of which might hold a store's lock.
fn summarise_at_exit() {
    extern "C" fn summarise() {
        catch_panic(|| {
            for share in SHARES.try_read().iter().flat_map(|shares| shares.iter()) {
                if let Some(State { server: Some(it), .. }) = share.state.try_lock().as_deref() {
                    it.cache.summarise();
                }
            }
        });
    }
    unsafe extern "C" {
        safe fn atexit(function: extern "C" fn()) -> c_int;
    }
    static ONCE: Once = Once::new();
    ONCE.call_once(|| _ = cfg!(unix).then(|| atexit(summarise)));
}

impl Share {
    /// Shows `tensors` to the scheduler as the GPU's, and returns those that are left to pins. No graph
    /// has used them yet.
    pub fn offer(
        gpu: &'static Gpu,
        routed: usize,
        tensors: Vec<(u32, Key, Tensor)>,
    ) -> Vec<(Key, Tensor)> {
        let keys = tensors.iter().map(|&(_, key, _)| key).collect();
        let (mut tensors, vectors): (Vec<_>, Vec<_>) =
            tensors.into_iter().partition(|(.., tensor)| is_matrix(tensor.header()));
        let vectors = Vec::from_iter(vectors.into_iter().map(|(_, key, tensor)| (key, tensor)));
        if tensors.is_empty() {
            return vectors;
        }
        summarise_at_exit();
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
        let bytes = tensors.iter().map(|(.., tensor)| tensor.bytes().len() as u64).sum();
        let state = State { tensors, vectors: Vectors::new(gpu, vectors), ..State::default() };
        SHARES.write().push(Arc::new(Self {
            gpu,
            marker: Ptr(marker),
            keys,
            routed,
            bytes,
            is_scheduled: false.into(),
            is_waiting: true.into(),
            has_store: false.into(),
            ram_bytes: 0.into(),
            state: Mutex::new(state),
        }));
        Vec::new()
    }

    pub(super) fn has_store(&self) -> bool {
        self.has_store.load(Relaxed)
    }

    pub(super) fn note_scheduled(&self) {
        self.is_scheduled.store(true, Relaxed);
    }

    /// Loads the store if its time has come. If that fails, the experts are pinned.
    pub(super) fn load_if_scheduled(&self) {
        if !self.is_scheduled.load(Relaxed) || !self.is_waiting.load(Relaxed) {
            return;
        }
        // The models on one GPU divide its caches by their sizes.
        let all_bytes: u64 = on(self.gpu).iter().map(|share| share.bytes).sum();
        let due = cache_bytes(self.gpu) as f64 * self.bytes as f64 / all_bytes as f64;
        let due = (due as u64).min(self.gpu.target.vram_budget.unwrap_or(self.bytes));
        with_room(self.gpu, due, || {
            let mut state = self.state.lock();
            if !self.is_waiting.load(Relaxed) {
                return;
            }
            match catch_panic(|| self.load(&state.tensors)) {
                Some(Ok(server)) => state.server = Some(server),
                Some(Err(cause)) => self.leave_to_pins(&mut state, &format_args!("{cause:#}")),
                None => self.leave_to_pins(&mut state, &"the plug-in has a fault"),
            }
            self.has_store.store(state.server.is_some(), Relaxed);
            self.is_waiting.store(false, Relaxed);
        });
    }

    /// Hands the experts back, unless a graph has run with them.
    pub(super) fn decline(&self, cause: &str) {
        // The lock is held while a graph runs, and by the load, whose own test asks the device too.
        if let Some(mut state) = self.state.try_lock()
            && !state.has_computed
            && !state.tensors.is_empty()
        {
            self.leave_to_pins(&mut state, &cause);
        }
    }

    fn leave_to_pins(&self, state: &mut State, cause: &dyn Display) {
        say::only_pins(cause);
        let State { server, tensors, vectors, .. } = mem::take(state);
        drop(server);
        self.has_store.store(false, Relaxed);
        self.is_waiting.store(false, Relaxed);
        self.ram_bytes.store(0, Relaxed);
        let back = |(_, key, mut tensor): (u32, Key, Tensor)| {
            tensor.name_buffer(buffer_of(key));
            (key, tensor)
        };
        device::pin(tensors.into_iter().map(back).chain(vectors.into_ram()).collect());
    }

    pub(super) fn compute(&self, graph: Graph) -> Result<()> {
        self.note_scheduled();
        self.load_if_scheduled();
        let mut state = self.state.lock();
        state.has_computed = true;
        state.server.as_mut().context("the store did not load")?.compute(graph)
    }

    pub(super) fn with_server<T>(&self, work: impl FnOnce(&mut Server) -> T) -> Option<T> {
        self.state.lock().server.as_mut().map(work)
    }

    fn load(&self, tensors: &[(u32, Key, Tensor)]) -> Result<Server> {
        let (gpu, target) = (self.gpu, self.gpu.target());
        if let Some((.., it)) = tensors.iter().find(|(.., it)| !gpu.can_multiply_by(it.header())) {
            bail!("the GPU has no kernel for the type of {}", it.header().name());
        }
        let backend = target.open()?;
        let parts = tensors
            .iter()
            .map(|(layer, _, tensor)| (*layer, tensor.header(), tensor.shared_bytes()));
        let weights = Arc::new(Weights::new(gpu, parts)?);
        let if_waiting = |it: &Arc<Self>| it.is_waiting.load(Relaxed).then_some(it.bytes);
        let waiting_bytes = SHARES.read().iter().filter_map(if_waiting).sum();
        let obstacle = obstacle_to_borrowing(gpu, &*backend, &weights);
        let neighbours = Neighbours {
            ram_bytes: ram_bytes() + device::pinned_bytes(),
            waiting_bytes,
            context_bytes: if obstacle.is_none() { elastic::watched_bytes(gpu) } else { 0 },
        };
        let config = sizing::for_model(&backend, &target, (&weights, self.routed), neighbours)?;

        // Rows that need padding are the more likely to go wrong.
        let tested = tensors
            .iter()
            .map(|(.., tensor)| tensor)
            .min_by_key(|it| it.header().ne[0].trailing_zeros());
        tested
            .map_or(Ok(()), |it| self_test::run(gpu, &backend, it.header(), &it.shared_bytes()))?;

        let name = backend.info().name.clone();
        let mut server = Server::load(gpu, backend, weights, &config)?;
        let report = server.cache.store.report();
        let ram = report.ram;
        self.ram_bytes.store(ram.complement_bytes + ram.duplicate_bytes + ram.spare_bytes, Relaxed);
        say::placement(&report, self.bytes, &name);
        let uncached = report.expert_bytes - report.tiers.vram.bytes;
        match obstacle.filter(|_| uncached > 0) {
            None => server.cache.want(uncached),
            Some(obstacle) if gpu.target.is_elastic => say::not_elastic(&obstacle),
            Some(_) => {}
        }
        Ok(server)
    }
}

/// Why a cache of `weights` cannot have the VRAM that contexts do not use.
fn obstacle_to_borrowing(
    gpu: &Gpu,
    backend: &dyn Backend,
    weights: &Weights,
) -> Option<&'static str> {
    if backend.device_page_size().is_err() {
        Some("this driver maps no pages")
    } else if !gpu.is_elastic() {
        Some("this ggml's buffers are of another form than the plug-in knows")
    } else {
        sizing::largest_cache(backend, weights)
            .map(|_| "ggml's kernels cannot address a larger cache of this type")
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        // SAFETY: the buffer is ours, and the model that named it is being freed.
        unsafe { (self.gpu.compute.api.ggml_backend_buffer_free)(self.marker.0) }
    }
}
