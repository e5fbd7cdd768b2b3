//! The settings of a store inside llama.cpp, which its plug-in loads and `hostpin plan` rehearses.

use std::{collections::BTreeSet, num::NonZeroUsize, sync::Arc};

use hostpin_hal::{Backend, DeviceKind, Route};

use crate::{BankLayout, Catalog, Config, Pins, Result, Warning, WarningKind};

/// The ring has room for the misses of up to so many tokens, as of parallel slots or a draft.
const RING_TOKENS: usize = 4;
/// It has room for fewer if they would take more than this.
const RING_BYTES: usize = 384 << 20;
/// With a cache of less than one in so many experts, the CPU's own multiplying is likely faster than
/// the misses' way over the link.
const SMALLEST_SHARE: u64 = 10;

/// Sets what any store inside ggml needs. Each token is routed to so many experts in a layer.
pub fn configure(config: &mut Config, backend: &dyn Backend, catalog: &Catalog, routed: usize) {
    (config.resolve, config.whole_layers) = (true, true);
    config.bank_layout = BankLayout::ByPart;
    // Whether to lock what is not pinned is a setting of llama.cpp's.
    config.lock = false;

    // Without mapped pages, each size of expert has a ring of its own.
    let sizes = BTreeSet::from_iter(catalog.layers().map(|layer| layer[0].bytes()));
    let is_shared = backend.device_page_size().is_ok();
    let slot_bytes =
        if is_shared { sizes.last().copied().unwrap_or(1) } else { sizes.iter().sum() };
    let tokens = (RING_BYTES / routed.saturating_mul(slot_bytes).max(1)).clamp(1, RING_TOKENS);
    let longest_layer = catalog.layers().map(<[_]>::len).max().unwrap_or(0);
    config.ring_slots =
        config.ring_slots.or(NonZeroUsize::new((tokens * routed).min(longest_layer)));
}

/// Whether a store with `room` bytes of VRAM is likely faster than the CPU.
pub fn is_worth_a_store(room: u64, catalog: &Catalog) -> bool {
    room >= catalog.bytes() / SMALLEST_SHARE
}

/// Whether the cache can follow the free VRAM, and borrow what a context does not use.
pub fn is_elastic(backend: &dyn Backend) -> bool {
    backend.info().kind == DeviceKind::Discrete && backend.device_page_size().is_ok()
}

/// Whether RAM is to have a copy of all `expert_bytes`, so that nothing is written back.
pub fn mirrors(
    backend: &Arc<dyn Backend>,
    ram_budget: Option<u64>,
    expert_bytes: u64,
) -> Result<bool> {
    let available = Pins::new(backend.clone(), &Config::default())?.budget_left();
    let ample = (available / 3 * 2).min(ram_budget.unwrap_or(u64::MAX) / 20 * 19);
    // Drivers that allocate their pins limit them, and those are better spent on the experts that
    // are not cached.
    Ok(ample >= expert_bytes && backend.policy().route == Route::Register)
}

/// The remedy that a user of llama.cpp can apply, or `None` if the warning is not for that user.
pub fn remedy(warning: &Warning) -> Option<&str> {
    match warning.kind {
        WarningKind::RouteChanged => Some("Only loading is slower."),
        WarningKind::OnFile => {
            Some("Free some RAM, raise HOSTPIN_RAM_BUDGET, or keep more experts in VRAM.")
        }
        // The plug-in chooses the ring and the layout, and has no settings for them.
        WarningKind::VramShort if warning.message.starts_with("The cache holds") => None,
        _ => Some(&warning.remedy),
    }
}
