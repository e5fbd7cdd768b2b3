//! Saying how VRAM was divided, and where it fell short.

use hostpin_hal::{DeviceKind, FreeVram};

use super::{budget::Budget, sizing::Assignment};
use crate::{
    VramReport, Warning, WarningKind,
    store::{memory::Vram, transfer::Engine},
    warning::human,
};

/// A loss of one part in so many of the cache, and of at least so many bytes, is worth a warning.
const NOTABLE_LOSS: (u64, u64) = (16, 64 << 20);

const FREE_VRAM: &str = "Close other programs on this card, or lower the VRAM reserve.";
const FREE_RAM: &str = "This device uses the computer's RAM as its memory; free some of that.";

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
        "free VRAM: {} MiB by the driver, {} on the whole card; the cache takes {} MiB and leaves {} MiB",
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
    let largest = sizes.iter().copied().max().unwrap_or(0) as u64;
    let model: u64 = sizes.iter().map(|&size| size as u64).sum();
    let planned = budget.cache(sizes).min(model);
    let in_ram = budget.kind != DeviceKind::Discrete;
    let (cache, left) = (human(cache_bytes), human(free_after_bytes));
    if free_after_bytes < budget.measured_reserve() {
        let reserve = human(reserve_bytes);
        let message = format!(
            "With a cache of {cache}, only {left} of VRAM is free, and {reserve} should be."
        );
        warn(WarningKind::VramShort, message, FREE_VRAM);
    } else if let Some(asked) = asked.filter(|&asked| cache_bytes == 0 && asked < largest) {
        let message =
            format!("The cache is empty, because a budget of {} holds no expert.", human(asked));
        warn(WarningKind::VramShort, message, "A bare number is bytes; 0 asks for no cache.");
    } else if let Some(asked) = asked
        && cache_bytes + largest <= asked.min(model)
    {
        let message = format!("The VRAM cache has {cache} of the {} asked for.", human(asked));
        warn(WarningKind::VramShort, message, if in_ram { FREE_RAM } else { FREE_VRAM });
    } else if in_ram && cache_bytes + largest <= planned {
        let message = format!("The VRAM cache has {cache} of the {} planned.", human(planned));
        warn(WarningKind::VramShort, message, FREE_RAM);
    }
    if let Some(reason) = free.card_missing.as_ref().filter(|_| !in_ram) {
        let message = format!(
            "The VRAM that other programs use is unknown, so the cache may be too large: {reason}."
        );
        warn(
            WarningKind::CardFigureMissing,
            message,
            "If other programs use this card, set a VRAM budget.",
        );
    }
}

/// Says why the cache holds much less of the model than the VRAM that it could have.
pub(super) fn waste(
    vram: &Vram,
    assignment: &Assignment,
    engine: &Engine,
    budget: &Budget,
    warnings: &mut Vec<Warning>,
) {
    if assignment.complement.is_empty() {
        return;
    }
    let Engine { classes, inventory, .. } = engine;
    let held: u64 = assignment.cached.iter().map(|&it| inventory.expert(it).bytes() as u64).sum();
    let usual_ring = (vram.ring_slots() * inventory.largest()) as u64;
    let possible = budget.cache_room.min(inventory.total());
    let is_sized_by_vram =
        budget.config.vram_budget.is_none() && budget.kind == DeviceKind::Discrete;
    let banks = classes.len();
    let causes = [
        (
            vram.cache_bytes() - held,
            "pad the experts to their slots".into(),
            "Lower the stride multiple or the tail padding, or give each part an array of its own.",
        ),
        (
            vram.ring_bytes().saturating_sub(usual_ring),
            format!("keep room for uncached experts in {banks} banks"),
            "Set fewer ring slots, or use a model with fewer sizes of expert.",
        ),
        (
            if is_sized_by_vram && budget.config.ring_slots.is_some() { usual_ring } else { 0 },
            format!("keep room for {} uncached experts at a time", vram.ring_slots()),
            "Set fewer ring slots.",
        ),
        (
            if is_sized_by_vram { possible.saturating_sub(classes.max_bytes()) } else { 0 },
            "stay unused, because the driver limits the size of a bank".into(),
            "Load the model without banks.",
        ),
    ];
    for (lost, cause, remedy) in causes {
        if lost >= NOTABLE_LOSS.1.max((held + lost) / NOTABLE_LOSS.0) {
            let (held, lost) = (human(held), human(lost));
            let message =
                format!("The cache holds {held} of experts, and {lost} more of VRAM {cause}.");
            warnings.push(Warning::raise(WarningKind::VramShort, message, remedy));
        }
    }
}

pub(super) fn ring(slots: usize, wanted: usize, warnings: &mut Vec<Warning>) {
    if slots < wanted {
        let message =
            format!("VRAM has room for only {slots} uncached experts at a time, and not {wanted}.");
        warnings.push(Warning::raise(WarningKind::VramShort, message, FREE_VRAM));
    }
}

pub(super) fn duplicates(held: u64, wanted: u64, is_mirror: bool, warnings: &mut Vec<Warning>) {
    if held >= wanted {
        return;
    }
    let (held, wanted) = (human(held), human(wanted));
    let (message, remedy) = match is_mirror {
        true => (
            format!(
                "RAM has a copy of only {held} of the cache's {wanted}. The other experts are \
                 copied back when they leave VRAM, or read from disk if the engine borrows it."
            ),
            "Free some RAM, raise the RAM budget, or do without the mirror.",
        ),
        false => (
            format!(
                "RAM has a copy of only {held} of the {wanted} that the engine may borrow from \
                 the cache. While it does, the other experts are read from disk."
            ),
            "Free some RAM, raise the RAM budget, or make less of the cache lendable.",
        ),
    };
    warnings.push(Warning::raise(WarningKind::OnFile, message, remedy));
}

/// `wanted` and `pinned` are the standby cells of each class.
pub(super) fn standby(wanted: &[usize], pinned: &[usize], warnings: &mut Vec<Warning>) {
    let without = wanted.iter().zip(pinned).filter(|&(&wanted, &pinned)| wanted > 0 && pinned == 0);
    if let without @ 1.. = without.count() {
        let message = format!(
            "No pinned RAM is left for experts that leave VRAM, so for {without} of {} expert \
             sizes the cache cannot follow what the model uses.",
            wanted.len()
        );
        let remedy =
            "Give a profile of earlier use, so that the cache starts with the right experts.";
        warnings.push(Warning::raise(WarningKind::NoSpares, message, remedy));
    }
}

/// Whether the cache can follow free VRAM. If not, it says why.
pub(super) fn can_follow(
    kind: DeviceKind,
    has_plain_banks: bool,
    warnings: &mut Vec<Warning>,
) -> bool {
    let cause = match kind {
        DeviceKind::Discrete if has_plain_banks => "this driver cannot resize it without moving it",
        DeviceKind::Discrete => return true,
        _ => "this device uses the computer's RAM as its memory",
    };
    let message =
        format!("The cache will not make room when other programs need VRAM, because {cause}.");
    warnings.push(Warning::raise(
        WarningKind::VramShort,
        message,
        "Set a VRAM budget that leaves them enough, or have the engine resize the cache.",
    ));
    false
}
