//! The buffers that are elastic or may yet become so, and the trade of an allocation for a range.

use std::{
    ffi::c_void,
    ptr,
    sync::Arc,
    thread::{self, ThreadId},
};

use anyhow::Result;
use hostpin_backends::BackendKind;
use parking_lot::{Mutex, RwLock};

use super::{
    hooks,
    pages::{Kind, Pages},
    shifts,
    spans::{self, Span},
};
use crate::{
    ggml::{Ptr, sys::*},
    say,
    store::{Gpu, shares},
};

/// A smaller buffer has too little to lend.
const MIN_BYTES: usize = 16 << 20;
/// The same in tests on the CPU, whose pages are small.
const MIN_HOST_BYTES: usize = 128 << 10;
/// A prompt commits most of a compute buffer at once, which takes less time in longer pages.
const COMPUTE_PAGE: u64 = 8 << 20;
/// Pages are no longer than one part in so many of a compute buffer.
const MIN_COMPUTE_PAGES: u64 = 64;

/// Each with its addresses, which are read without waiting for the buffer.
static BUFFERS: RwLock<Vec<(Span, Arc<Buffer>)>> = RwLock::new(Vec::new());

pub struct Buffer {
    pub gpu: &'static Gpu,
    raw: Ptr<c_void>,
    state: Mutex<State>,
}

enum State {
    /// It has its own allocation, and holds nothing yet.
    Watched(Watched),
    /// With a tiny buffer of the GPU's own, whose context it shares.
    Elastic(Box<Pages>, Ptr<c_void>),
    /// It is ggml's alone, or freed.
    Ordinary,
}

struct Watched {
    /// The one that is making the context.
    thread: ThreadId,
    /// The tensors of a KV cache.
    tensors: Vec<Ptr<ggml_tensor>>,
    is_cleared: bool,
}

/// Watches a new buffer, if it is worth that. The caller then hooks it.
pub fn watch(gpu: &'static Gpu, raw: ggml_backend_buffer_t) -> bool {
    // SAFETY: the buffer is live.
    let (start, len) = unsafe {
        (
            (gpu.compute.api.ggml_backend_buffer_get_base)(raw),
            (gpu.ggml.api.ggml_backend_buffer_get_size)(raw),
        )
    };
    let least = if gpu.target.kind == BackendKind::Host { MIN_HOST_BYTES } else { MIN_BYTES };
    if len < least || shares::on(gpu).is_empty() {
        return false;
    }
    let watched =
        Watched { thread: thread::current().id(), tensors: Vec::new(), is_cleared: false };
    let buffer = Buffer { gpu, raw: Ptr(raw), state: Mutex::new(State::Watched(watched)) };
    BUFFERS.write().push((start.addr() as u64..(start.addr() + len) as u64, Arc::new(buffer)));
    true
}

pub fn find(raw: ggml_backend_buffer_t) -> Option<(Span, Arc<Buffer>)> {
    BUFFERS.read().iter().find(|(_, buffer)| buffer.is(raw)).cloned()
}

pub fn all() -> Vec<(Span, Arc<Buffer>)> {
    BUFFERS.read().clone()
}

fn on(gpu: &Gpu) -> impl Iterator<Item = (Span, Arc<Buffer>)> {
    all().into_iter().filter(|(_, buffer)| buffer.gpu.raw == gpu.raw)
}

/// Makes `spans` usable, in whichever buffers they lie.
pub fn touch(spans: &[Span], backend: Option<ggml_backend_t>) -> Result<()> {
    let is_touched = |all: &Span| spans.iter().any(|it| it.start < all.end && all.start < it.end);
    let touched = Vec::from_iter(BUFFERS.read().iter().filter(|it| is_touched(&it.0)).cloned());
    touched.iter().try_for_each(|(_, buffer)| buffer.touch(spans, backend))
}

/// The VRAM of the buffers that may become elastic.
pub fn watched_bytes(gpu: &Gpu) -> u64 {
    // The lock of an elastic buffer may be held by a thread that waits for the caller's store.
    let is_watched =
        |it: &Buffer| matches!(it.state.try_lock().as_deref(), Some(State::Watched(_)));
    on(gpu).filter(|(_, buffer)| is_watched(buffer)).map(|(all, _)| all.end - all.start).sum()
}

/// Makes the trade for the KV caches of the context that this thread is making, once the stores on
/// `gpu` are loaded.
pub fn make_caches_elastic(gpu: &Gpu) {
    for (all, buffer) in on(gpu).filter(|_| !shares::any_is_waiting(gpu)) {
        let mut state = buffer.state.lock();
        if let State::Watched(Watched { thread, is_cleared: true, .. }) = *state
            && thread == thread::current().id()
        {
            buffer.trade(&mut state, all, Kind::Cache);
        }
    }
}

/// Gives all of their pages to the buffers whose store has ended.
pub fn make_orphans_whole(gpu: &Gpu) {
    for (_, buffer) in on(gpu) {
        if let Some(Err(error)) = buffer.with_pages(Pages::make_whole_if_orphaned) {
            say::warning(format_args!("A context did not get its VRAM back: {error:#}."));
        }
    }
}

pub fn forget_backend(backend: ggml_backend_t) {
    shifts::forget(backend);
    for (_, buffer) in all() {
        buffer.with_pages(|pages| pages.forget(backend));
    }
}

impl Buffer {
    pub fn is(&self, raw: ggml_backend_buffer_t) -> bool {
        self.raw.0 == raw
    }

    pub fn with_pages<T>(&self, work: impl FnOnce(&mut Pages) -> T) -> Option<T> {
        match &mut *self.state.lock() {
            State::Elastic(pages, _) => Some(work(pages)),
            _ => None,
        }
    }

    /// A buffer that ggml's backend knows for its own, to name in this one's place.
    pub fn stand_in(&self) -> Option<ggml_backend_buffer_t> {
        match &*self.state.lock() {
            State::Elastic(_, native) => Some(native.0),
            _ => None,
        }
    }

    /// A watched buffer that is touched stays as it is.
    pub fn touch(&self, spans: &[Span], backend: Option<ggml_backend_t>) -> Result<()> {
        match &mut *self.state.lock() {
            State::Elastic(pages, _) => return pages.touch(spans, backend),
            state => self.leave(state),
        }
        Ok(())
    }

    /// ggml has placed `tensor` here.
    ///
    /// # Safety
    ///
    /// The tensor is live. If it is a KV cache's, it outlives the making of its context.
    pub unsafe fn note_tensor(&self, raw: *mut ggml_tensor) -> Result<()> {
        // SAFETY: the caller's promise.
        let (gpu, tensor) = (self.gpu, unsafe { &*raw });
        match &mut *self.state.lock() {
            State::Watched(it) if !it.is_cleared && is_of_cache(tensor) => {
                it.tensors.push(Ptr(raw));
            }
            State::Elastic(pages, _) if tensor.view_src.is_null() => {
                // Some operations keep scratch after their result.
                // SAFETY: the buffer and the tensor are live.
                let len = unsafe {
                    (gpu.compute.api.ggml_backend_buffer_get_alloc_size)(self.raw.0, raw)
                };
                pages.place(&spans::at(tensor, 0, len));
                // llama.cpp writes the inputs of the CPU without a call.
                if gpu.target.kind == BackendKind::Host && tensor.op == gpu.compute.none {
                    pages.touch(&[], None)?;
                }
            }
            State::Elastic(..) => {}
            state => self.leave(state),
        }
        Ok(())
    }

    /// ggml has set a watched buffer to `value`.
    pub fn note_cleared(&self, value: u8) {
        match &mut *self.state.lock() {
            State::Watched(it) if value == 0 && !it.tensors.is_empty() => it.is_cleared = true,
            state => self.leave(state),
        }
        make_caches_elastic(self.gpu);
    }

    /// ggml is about to place a graph's tensors in the buffer at `addresses`.
    pub fn reset(&self, addresses: Span) {
        // SAFETY: the buffer is live.
        let usage = unsafe { (self.gpu.ggml.api.ggml_backend_buffer_get_usage)(self.raw.0) };
        match &mut *self.state.lock() {
            State::Elastic(pages, _) => pages.reset(),
            state @ State::Watched(_) if usage == GGML_BACKEND_BUFFER_USAGE_COMPUTE => {
                self.trade(state, addresses, Kind::Compute);
            }
            state => self.leave(state),
        }
    }

    /// Frees all but ggml's struct.
    pub fn free(&self) {
        BUFFERS.write().retain(|(_, buffer)| buffer.raw != self.raw);
        let state = std::mem::replace(&mut *self.state.lock(), State::Ordinary);
        // SAFETY: the buffer is being freed, and either has its own context or shares the other's.
        unsafe {
            match state {
                State::Elastic(pages, native) => {
                    drop(pages);
                    (self.gpu.compute.api.ggml_backend_buffer_free)(native.0);
                }
                _ => hooks::free_allocation(self.gpu, self.raw.0),
            }
        }
    }

    /// Stops watching.
    fn leave(&self, state: &mut State) {
        if let State::Watched(_) = state {
            *state = State::Ordinary;
            // SAFETY: the buffer is live, and has its own allocation.
            unsafe { hooks::unwatch(self.gpu, self.raw.0) };
            BUFFERS.write().retain(|(_, buffer)| buffer.raw != self.raw);
        }
    }

    /// Frees the allocation at `old` for a range, if a store can use its VRAM.
    fn trade(&self, state: &mut State, old: Span, kind: Kind) {
        let (gpu, bytes) = (self.gpu, old.end - old.start);
        let (State::Watched(watched), Some(share)) = (&*state, shares::neediest(gpu)) else {
            return self.leave(state);
        };
        let Some(native) = gpu.allocate(1) else {
            return self.leave(state);
        };
        let page_bytes =
            if kind == Kind::Compute { COMPUTE_PAGE.min(bytes / MIN_COMPUTE_PAGES) } else { 0 };
        // SAFETY: no work has used the allocation, and the tensors that lie there are moved below.
        let free = || unsafe { hooks::share_context(gpu, self.raw.0, native) };
        let range = share.with_server(|server| server.cache.borrow(bytes, page_bytes, free));
        let range = match range {
            Some(Ok(range)) => range,
            refused => {
                if let Some(Err(error)) = refused {
                    say::not_elastic(&format_args!("{error:#}"));
                }
                // SAFETY: the buffer is ours.
                unsafe { (gpu.compute.api.ggml_backend_buffer_free)(native) };
                return self.leave(state);
            }
        };
        for tensor in &watched.tensors {
            // SAFETY: the context is still being made, by this thread.
            let data = unsafe { &mut (*tensor.0).data };
            let address = data.addr() as u64 - old.start + range.address();
            *data = ptr::with_exposed_provenance_mut(address as usize);
        }
        say::borrowed(bytes, if kind == Kind::Cache { "KV cache" } else { "compute buffer" });
        let synchronize = gpu.compute.api.ggml_backend_synchronize;
        let pages = Pages::new(range, kind, Arc::downgrade(&share), synchronize);
        for (addresses, _) in BUFFERS.write().iter_mut().filter(|(_, it)| it.raw == self.raw) {
            *addresses = pages.addresses();
        }
        *state = State::Elastic(Box::new(pages), Ptr(native));
    }
}

/// Whether `tensor` is keys, values or recurrent state, and not a quantised cache's constant rotation.
fn is_of_cache(tensor: &ggml_tensor) -> bool {
    tensor.name_starts_with("cache_") && !tensor.name().contains("_rot_")
}
