//! Which pages of one buffer's range are needed, and when the others go back to the cache.

use std::{mem, ops::Range, sync::Weak, time::Instant};

use anyhow::Result;
use expert_memory::ElasticRange;

use super::spans::Span;
use crate::{
    ggml::{Ptr, sys::ggml_backend_t},
    store::Share,
};

/// A page of a KV cache goes to RAM when so many passes through the model have not named it. Its way
/// there and back costs about what the cache gains from it in a few hundred tokens.
const IDLE_CELLS: u32 = 64;
/// At most so much goes to RAM before one graph.
const OFFLOAD_BYTES: u64 = 32 << 20;
/// The pages that a prompt has left in a compute buffer go back after so many graphs, if there are at
/// least [`MANY_PAGES`].
const IDLE_AFTER_PROMPT: u32 = 2;
const MANY_PAGES: usize = 16;
/// Fewer wait longer, since small batches of different sizes take turns.
const IDLE_SCRATCH: u32 = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A KV cache, or recurrent state.
    Cache,
    Compute,
}

pub struct Pages {
    range: ElasticRange,
    kind: Kind,
    /// Of the store that the range is from.
    share: Weak<Share>,
    /// By page: the number of the last graph that named it.
    last_used: Vec<u32>,
    /// By page: whether a tensor has been placed there since the last `reset`.
    is_placed: Vec<bool>,
    /// Some of those pages may not be committed yet.
    has_new_tensors: bool,
    graphs: u32,
    /// The first address that the last graph named.
    last_start: u64,
    /// Those whose streams may be using the pages.
    backends: Vec<Ptr<std::ffi::c_void>>,
    synchronize: unsafe extern "C" fn(ggml_backend_t),
    /// The store is gone, so no page is given up any more.
    is_whole: bool,
}

impl Pages {
    pub fn new(
        range: ElasticRange,
        kind: Kind,
        share: Weak<Share>,
        synchronize: unsafe extern "C" fn(ggml_backend_t),
    ) -> Self {
        let count = (range.bytes() / range.page_bytes()) as usize;
        Self {
            range,
            kind,
            share,
            last_used: vec![0; count],
            is_placed: vec![false; count],
            has_new_tensors: false,
            graphs: 0,
            last_start: u64::MAX,
            backends: Vec::new(),
            synchronize,
            is_whole: false,
        }
    }

    pub fn addresses(&self) -> Span {
        self.range.address()..self.range.address() + self.range.bytes()
    }

    /// Notes a new tensor of a compute buffer. Its contents may last over several graphs.
    pub fn place(&mut self, span: &Span) {
        if self.kind == Kind::Compute {
            let pages = self.pages_under(span);
            self.is_placed[pages].fill(true);
            self.has_new_tensors = true;
        }
    }

    /// The tensors of a compute buffer are dead.
    pub fn reset(&mut self) {
        self.is_placed.fill(false);
    }

    /// Commits the pages under `spans`, for the host or a `backend`. The placed tensors come too, so that
    /// the cache shrinks only once for a batch.
    pub fn touch(&mut self, spans: &[Span], backend: Option<ggml_backend_t>) -> Result<()> {
        if let Some(backend) = backend.map(Ptr).filter(|it| !self.backends.contains(it)) {
            self.backends.push(backend);
        }
        let mut missing = Vec::new();
        for span in spans {
            let pages = self.pages_under(span);
            self.last_used[pages.clone()].fill(self.graphs);
            missing.extend(pages.filter(|&page| !self.is_committed(page)));
        }
        if self.has_new_tensors {
            missing.extend(
                self.all().filter(|&page| self.is_placed[page] && !self.is_committed(page)),
            );
        }
        self.change(&missing, ElasticRange::commit)?;
        self.has_new_tensors = false;
        Ok(())
    }

    /// Whether touching `span` would commit nothing.
    pub fn has_all_of(&self, span: &Span) -> bool {
        self.pages_under(span).all(|page| self.is_committed(page))
    }

    /// Gives up the pages that have been idle for long, once a graph has touched all that it needs.
    /// `named` are that graph's operands, in order.
    pub fn count_graph(&mut self, named: &[Span]) -> Result<()> {
        if self.kind == Kind::Cache && !self.begins_pass(named) {
            return Ok(());
        }
        let idle_for = |graphs: u32| {
            let is_idle = |&page: &usize| {
                self.graphs.wrapping_sub(self.last_used[page]) >= graphs && !self.is_placed[page]
            };
            Vec::from_iter(self.all().filter(is_idle).filter(|&it| self.is_committed(it)))
        };
        let mut idle = match self.kind {
            _ if self.is_whole => Vec::new(),
            Kind::Cache => idle_for(IDLE_CELLS),
            Kind::Compute => Some(idle_for(IDLE_AFTER_PROMPT))
                .filter(|pages| pages.len() >= MANY_PAGES)
                .unwrap_or_else(|| idle_for(IDLE_SCRATCH)),
        };
        self.graphs = self.graphs.wrapping_add(1);
        if idle.is_empty() {
            return Ok(());
        }
        self.await_work();
        if self.kind == Kind::Cache {
            idle.truncate(OFFLOAD_BYTES.div_ceil(self.range.page_bytes()) as usize);
        }
        // Pages that cannot go, as when RAM has no room for them, wait as long again.
        for &page in &idle {
            self.last_used[page] = self.graphs;
        }
        match self.kind {
            Kind::Cache => self.change(&idle, ElasticRange::offload),
            Kind::Compute => self.change(&idle, ElasticRange::release),
        }
    }

    /// A pass through the model may be many graphs, as with an adapter in RAM. Those go through the
    /// layers of a KV cache in the order of their addresses.
    fn begins_pass(&mut self, named: &[Span]) -> bool {
        let Some(first) = named.first() else { return false };
        first.start <= mem::replace(&mut self.last_start, first.start)
    }

    /// Makes every byte zero.
    pub fn clear(&mut self) -> Result<()> {
        self.await_work();
        self.change(&Vec::from_iter(self.all()), ElasticRange::release)?;
        self.has_new_tensors = true;
        if self.is_whole { self.touch(&[self.addresses()], None) } else { Ok(()) }
    }

    /// Takes every page for good if the store has ended, since nothing holds their VRAM any more.
    pub fn make_whole_if_orphaned(&mut self) -> Result<()> {
        if self.is_whole || self.share.upgrade().is_some_and(|it| it.has_store()) {
            return Ok(());
        }
        self.is_whole = true;
        self.touch(&[self.addresses()], None)
    }

    /// `backend` is about to be freed.
    pub fn forget(&mut self, backend: ggml_backend_t) {
        if self.backends.contains(&Ptr(backend)) {
            self.await_work();
            self.backends.retain(|it| it.0 != backend);
        }
    }

    /// Unlike freeing memory, unmapping it does not wait for the kernels that use it.
    fn await_work(&self) {
        for backend in &self.backends {
            // SAFETY: a backend is forgotten before it is freed.
            unsafe { (self.synchronize)(backend.0) };
        }
    }

    /// Changes `pages` while no other context has a step under way.
    fn change(
        &mut self,
        pages: &[usize],
        change: fn(&mut ElasticRange, Vec<Range<u64>>) -> expert_memory::Result<()>,
    ) -> Result<()> {
        if pages.is_empty() {
            return Ok(());
        }
        let (page_bytes, started) = (self.range.page_bytes(), Instant::now());
        let starts = pages.iter().map(|&page| page as u64 * page_bytes);
        let mut change =
            || change(&mut self.range, starts.clone().map(|it| it..it + page_bytes).collect());
        let beside_cache = self.share.upgrade().and_then(|share| {
            share.with_server(|server| {
                let outcome = change();
                server.cache.note_paging(started.elapsed());
                outcome
            })
        });
        Ok(beside_cache.unwrap_or_else(change)?)
    }

    fn all(&self) -> Range<usize> {
        0..self.last_used.len()
    }

    fn is_committed(&self, page: usize) -> bool {
        self.range.is_committed(page as u64 * self.range.page_bytes())
    }

    fn pages_under(&self, span: &Span) -> Range<usize> {
        let (all, page_bytes) = (self.addresses(), self.range.page_bytes());
        let (start, end) = (span.start.max(all.start), span.end.min(all.end));
        if start >= end {
            return 0..0;
        }
        ((start - all.start) / page_bytes) as usize..(end - all.start).div_ceil(page_bytes) as usize
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.await_work();
    }
}
