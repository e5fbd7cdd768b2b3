//! The store as a whole. Its leases and loans are in `lease`, and its steps in `step`.

use expert_memory::{Stats, Store, Waits};

use crate::{
    HostpinBackend, HostpinConfig, HostpinProfile, HostpinReport, HostpinSource, HostpinStatus,
    arguments::required,
    handle::{create, release},
    sized::{self, SizedStruct},
    status::guard,
};

/// The complement, plus a cache in VRAM that adapts to the routing.
///
/// For each layer: fetch or lease the routed experts, enqueue the kernels, release the lease, and
/// call `hostpin_store_advance`. After each token call `hostpin_store_end_token`. Any failure but
/// a lost device leaves the store usable and every expert readable.
pub struct HostpinStore(pub Store);

/// Counts since the load. A sized struct. Bytes include padding.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HostpinStats {
    /// Set by `HOSTPIN_INIT`.
    pub struct_size: usize,
    /// Tokens ended.
    pub tokens: u64,
    /// Experts leased, fetched or resolved.
    pub lookups: u64,
    /// Those that were in the cache when asked for.
    pub hits: u64,
    /// Experts that took another's slot: misses that kept theirs, and swaps in the background.
    pub swaps: u64,
    /// Sent to the device for misses, swaps and refills.
    pub uploaded_bytes: u64,
    /// The part of that which was not pinned, and was staged.
    pub staged_bytes: u64,
    /// Written back to RAM.
    pub downloaded_bytes: u64,
    /// The bytes of the lookups that hit.
    pub bytes_from_vram: u64,
    /// The bytes of those that found their expert in pinned RAM.
    pub bytes_from_pinned: u64,
    /// The bytes of those that found it in other RAM, locked or not.
    pub bytes_from_pageable: u64,
    /// The bytes of those that found it only in the source.
    pub bytes_from_file: u64,
    /// Waited for the link: what fetches sent, at the speed that was measured at the load, plus the
    /// host's waits for write-backs. The three times can overlap.
    pub link_seconds: f64,
    /// Spent by calling threads while experts in RAM that is not pinned were copied.
    pub stager_seconds: f64,
    /// Spent by calling threads while experts were read from the source.
    pub disk_seconds: f64,
}

// SAFETY: it is laid out as the trait asks, which `.ci/c` checks.
unsafe impl SizedStruct for HostpinStats {}

impl HostpinStats {
    pub(crate) fn new(stats: Stats, waits: Waits) -> Self {
        Self {
            struct_size: 0,
            tokens: stats.tokens,
            lookups: stats.lookups,
            hits: stats.hits,
            swaps: stats.swaps,
            uploaded_bytes: stats.uploaded_bytes,
            staged_bytes: stats.staged_bytes,
            downloaded_bytes: stats.downloaded_bytes,
            bytes_from_vram: stats.bytes_from_vram,
            bytes_from_pinned: stats.bytes_from_pinned,
            bytes_from_pageable: stats.bytes_from_pageable,
            bytes_from_file: stats.bytes_from_file,
            link_seconds: waits.link_seconds,
            stager_seconds: waits.stager_seconds,
            disk_seconds: waits.disk_seconds,
        }
    }
}

/// Sizes the cache and reads the experts of `source` into place. `config` may be NULL. A failure
/// releases everything.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_store_load(
    backend: Option<&HostpinBackend>,
    source: Option<&HostpinSource>,
    config: *const HostpinConfig,
    out: Option<&mut *mut HostpinStore>,
) -> HostpinStatus {
    create(out, || {
        let backend = required(backend, "backend")?.0.clone();
        let source = required(source, "source")?.inner.clone();
        // SAFETY: the header's rules.
        let (config, progress) = unsafe { HostpinConfig::read(config) }?;
        Ok(HostpinStore(Store::load_with_progress(backend, source, &config, progress)?))
    })
}

/// Says that all until the next `hostpin_store_end_token` is a prompt or a large batch, so that its
/// misses evict nothing. The store sees that by itself once a step has used much of a layer; an
/// engine that fetches a prompt's experts in parts says it first.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_store_begin_batch(store: Option<&HostpinStore>) -> HostpinStatus {
    guard(|| Ok(required(store, "store")?.0.begin_batch()?))
}

/// Moves swaps and refills on by a bounded step. Call it between layers.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_store_advance(store: Option<&HostpinStore>) -> HostpinStatus {
    guard(|| Ok(required(store, "store")?.0.advance()?))
}

/// Ages the use counts by one token, writes the coldest cached experts back so that the next
/// token's misses can have their slots, and begins the swaps that the counts call for.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_store_end_token(store: Option<&HostpinStore>) -> HostpinStatus {
    guard(|| Ok(required(store, "store")?.0.end_token()?))
}

/// Waits until every prefetch, swap and refill is over, but for those that live leases block.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_store_settle(store: Option<&HostpinStore>) -> HostpinStatus {
    guard(|| Ok(required(store, "store")?.0.settle()?))
}

/// Makes the cache as large as `bytes` allow, and gives its size in `out`, which may be NULL.
///
/// Afterwards it holds the hottest experts. Other threads are served meanwhile, but wait while a
/// bank moves. Shrinking gives the memory back to the driver, and takes RAM for the experts that
/// leave. Growing stops at the reserve. If live leases, a loan or a bank that is not mapped keep
/// the cache larger than `bytes`, it shrinks as far as they allow, and the answer is
/// `HOSTPIN_STATUS_BUSY`. The pages of elastic ranges count towards `bytes`, and the cache keeps
/// what it has promised them. A call that fails shrinks nothing later.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_store_resize(
    store: Option<&HostpinStore>,
    bytes: u64,
    out: Option<&mut u64>,
) -> HostpinStatus {
    guard(|| {
        let size = required(store, "store")?.0.resize(bytes)?;
        if let Some(out) = out {
            *out = size;
        }
        Ok(())
    })
}

/// Gives the counts so far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_store_stats(
    store: Option<&HostpinStore>,
    out: *mut HostpinStats,
) -> HostpinStatus {
    guard(|| {
        let store = &required(store, "store")?.0;
        let stats = HostpinStats::new(store.stats(), store.waits());
        // SAFETY: the header's rules.
        unsafe { sized::write(out, stats) }
    })
}

/// Tells what the load did, with the tiers and the cache's size as they are now.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_store_report(
    store: Option<&HostpinStore>,
    out: Option<&mut *mut HostpinReport>,
) -> HostpinStatus {
    create(out, || HostpinReport::new(&required(store, "store")?.0.report()))
}

/// Gives the profile of the load plus every use since. Save it, and the next start is warm.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_store_profile(
    store: Option<&HostpinStore>,
    out: Option<&mut *mut HostpinProfile>,
) -> HostpinStatus {
    create(out, || Ok(HostpinProfile(required(store, "store")?.0.profile()?)))
}

/// Releases a store. Whichever of it, its leases, banks, layer streams, step and loan goes last
/// waits for the device and frees the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_store_release(store: *mut HostpinStore) {
    // SAFETY: the header's rules.
    unsafe { release(store) }
}
