//! Saying how VRAM was divided, and where it fell short.

use hostpin_hal::{DeviceKind, FreeVram};

use super::budget::Budget;
use crate::{VramReport, Warning, WarningKind, warning::human};

const FREE_VRAM: &str = "Close other programs on this card, or lower the VRAM reserve.";
const FREE_RAM: &str = "This device's memory is the host's RAM; free some of that.";

/// Logs how the cache was sized, and warns where it fell short.
pub(super) fn cache(
    vram: &VramReport,
    free: &FreeVram,
    budget: &Budget,
    sizes: &[usize],
    warnings: &mut Vec<Warning>,
) {
    let VramReport { cache_bytes, free_after_bytes, reserve_bytes, .. } = *vram;
    tracing::info!(
        "free VRAM: {} MiB by the runtime, {} on the whole card; the cache takes {} MiB and leaves {} MiB",
        free.runtime_free_bytes >> 20,
        free.card_free_bytes.map_or("unknown".into(), |bytes| format!("{} MiB", bytes >> 20)),
        cache_bytes >> 20,
        free_after_bytes >> 20,
    );
    let asked = budget.config.vram_budget;
    if asked == Some(0) {
        return;
    }
    let mut warn =
        |kind, message, remedy: &str| warnings.push(Warning::raise(kind, message, remedy));
    let largest = vram.ring_bytes / vram.ring_slots as u64;
    let model: u64 = sizes.iter().map(|&size| size as u64).sum();
    let planned = budget.cache(sizes).min(model);
    let in_ram = budget.kind != DeviceKind::Discrete;
    let (cache, left) = (human(cache_bytes), human(free_after_bytes));
    if free_after_bytes < budget.measured_reserve() {
        let reserve = human(reserve_bytes);
        let message =
            format!("With a cache of {cache}, {left} of VRAM is free; the reserve is {reserve}.");
        warn(WarningKind::VramShort, message, FREE_VRAM);
    } else if let Some(asked) = asked.filter(|&asked| cache_bytes == 0 && asked < largest) {
        let message =
            format!("The cache is empty, because a budget of {} holds no expert.", human(asked));
        warn(WarningKind::VramShort, message, "A bare number is bytes; 0 asks for no cache.");
    } else if let Some(asked) = asked
        && cache_bytes + largest <= asked.min(model)
    {
        let message = format!("The cache has {cache} of the {} asked for.", human(asked));
        warn(WarningKind::VramShort, message, if in_ram { FREE_RAM } else { FREE_VRAM });
    } else if in_ram && cache_bytes + largest <= planned {
        let message = format!("The cache has {cache} of the {} planned.", human(planned));
        warn(WarningKind::VramShort, message, FREE_RAM);
    }
    if let Some(reason) = free.card_missing.as_ref().filter(|_| !in_ram) {
        let message = format!(
            "The cache is sized by the runtime's figure, which may ignore other programs: {reason}."
        );
        warn(WarningKind::CardFigureMissing, message, "If the card is shared, set a VRAM budget.");
    }
}

pub(super) fn ring(slots: usize, wanted: usize, warnings: &mut Vec<Warning>) {
    if slots < wanted {
        let message = format!("The ring for misses has {slots} of {wanted} slots.");
        warnings.push(Warning::raise(WarningKind::VramShort, message, FREE_VRAM));
    }
}

pub(super) fn duplicates(held: u64, lendable: u64, warnings: &mut Vec<Warning>) {
    if held < lendable {
        let message = format!(
            "RAM holds {} of the lendable {}, so a loan sends the other experts to the file.",
            human(held),
            human(lendable),
        );
        let remedy = "Free some RAM, raise the budget, or make less of the cache lendable.";
        warnings.push(Warning::raise(WarningKind::OnFile, message, remedy));
    }
}
