//! The store as a whole. Its leases and loans are in `lease`.

use expert_memory::Store;

use crate::{
    HostpinBackend, HostpinConfig, HostpinProfile, HostpinReport, HostpinSource, HostpinStatus,
    arguments::required,
    sized::{self, SizedStruct},
    status::{create, guard, release},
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
    /// Experts leased or fetched.
    pub lookups: u64,
    /// Those that were in the cache when asked for.
    pub hits: u64,
    /// Experts that took another's slot.
    pub swaps: u64,
    /// Sent to the device for misses, swaps and refills.
    pub uploaded_bytes: u64,
    /// The part of that which was not pinned, and was staged.
    pub staged_bytes: u64,
    /// Brought back by swaps.
    pub downloaded_bytes: u64,
}

// SAFETY: it is laid out as the trait asks, which `.ci/c` checks.
unsafe impl SizedStruct for HostpinStats {}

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

/// Moves swaps and refills on as far as they go without waiting. Call it between layers.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_store_advance(store: Option<&HostpinStore>) -> HostpinStatus {
    guard(|| Ok(required(store, "store")?.0.advance()?))
}

/// Ages the use counts by one token, and begins the swaps that they call for.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_store_end_token(store: Option<&HostpinStore>) -> HostpinStatus {
    guard(|| Ok(required(store, "store")?.0.end_token()?))
}

/// Waits until every swap and refill has landed, but for those that live leases block.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_store_settle(store: Option<&HostpinStore>) -> HostpinStatus {
    guard(|| Ok(required(store, "store")?.0.settle()?))
}

/// Gives the counts so far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_store_stats(
    store: Option<&HostpinStore>,
    out: *mut HostpinStats,
) -> HostpinStatus {
    guard(|| {
        let stats = required(store, "store")?.0.stats();
        let stats = HostpinStats {
            struct_size: 0,
            tokens: stats.tokens,
            lookups: stats.lookups,
            hits: stats.hits,
            swaps: stats.swaps,
            uploaded_bytes: stats.uploaded_bytes,
            staged_bytes: stats.staged_bytes,
            downloaded_bytes: stats.downloaded_bytes,
        };
        // SAFETY: the header's rules.
        unsafe { sized::write(out, stats) }
    })
}

/// Tells what the load did, with the tiers as they are now.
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

/// Releases a store. Whichever of it, its leases and its loan goes last waits for the device and
/// frees the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_store_release(store: *mut HostpinStore) {
    // SAFETY: the header's rules.
    unsafe { release(store) }
}
