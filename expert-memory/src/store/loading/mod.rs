//! Building a store.
//!
//! The order matters. Queues, events, the staging ring and the spares come before the ladder,
//! which leaves nothing for them. Free VRAM is measured last, because pinning takes VRAM too, for
//! page tables. Only then is the cache filled.

use std::{
    iter,
    ops::ControlFlow,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Instant,
};

use hostpin_hal::{Backend, DeviceKind, Transfer, os::Process};
use parking_lot::Mutex;

use super::{
    Shared, Stats,
    budget::Budget,
    classes::Classes,
    link::Link,
    mover::Mover,
    review,
    ring::{self, Ring},
    segments::{self, Segment},
    sizing::Sizer,
    spares::Spares,
    stager::{Delivery, Stager},
    table::{CacheSlot, Entry, Table},
};
use crate::{
    Config, Error, ExpertSource, Progress, Result, Tiers, VramReport, Warning,
    inventory::{Inventory, Reading},
    ladder::Ladder,
    pins::{Level, Pinner, Placer, Ram},
    progress::Tracker,
    warning::human,
};

/// The cache is filled this much at a time, with progress between.
const FILL_BATCH: usize = 256 << 20;

pub(super) fn load(
    backend: &Arc<dyn Backend>,
    source: Arc<dyn ExpertSource>,
    config: &Config,
    progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
) -> Result<Shared> {
    let started = Instant::now();
    let inventory = Arc::new(Inventory::new(source, config)?);
    let (ranking, kind) = (inventory.ranking(), backend.info().kind);
    let mut tracker = Tracker::new(inventory.total(), progress);
    let mut warnings = inventory.warnings();

    let retirement = Arc::default();
    let (fetch_link, swap_link) =
        (Link::new(backend, &retirement)?, Link::new(backend, &retirement)?);
    let pinner = Pinner::new(backend.clone(), config, &mut warnings)?;
    let stager = Stager::new(&pinner, &inventory, config.threads(), &mut warnings)?;
    let (ram, free) = (Ram::read(backend.clone(), config)?, backend.free_vram()?);
    let ring = make_ring(backend, &fetch_link, &inventory, config, &mut warnings)?;
    let ring_bytes = (ring.len() * inventory.largest()) as u64;
    let ring_in_ram = if kind == DeviceKind::Discrete { 0 } else { ring_bytes };
    let budget = Budget {
        kind,
        config,
        free_vram: free.usable_bytes().saturating_sub(ring_bytes),
        free_ram: ram.room.saturating_sub(ring_in_ram),
    };

    let sizes = inventory.sizes(ranking);
    let watched = (kind != DeviceKind::Discrete).then(|| ram.clone());
    let mut sizer = Sizer::new(backend, &swap_link.queue, &sizes, config.lendable_bytes, watched);
    sizer.resize(budget.cache(&sizes))?;
    sizer.keep_free(budget.measured_reserve())?;
    let classes = Classes::new(&inventory);
    let wanted = classes.spares_wanted(ranking, sizer.slots(), config.swaps.per_round);
    let spares = Spares::new(&pinner, &classes.sizes, &wanted, &mut warnings)?;

    let mut entries: Vec<Entry> =
        iter::repeat_with(Entry::default).take(inventory.capacity()).collect();
    let mut placer =
        Placer::new(Level::Store, pinner, ram, budget.complement(sizer.bytes()), config, started);
    let mut place = |complement: &[usize], duplicates: &[usize]| {
        let is_missing = |&index: &usize| entries[index].cell.is_none();
        let mut order: Vec<usize> = complement.iter().copied().filter(is_missing).collect();
        let required = if config.require_pinned { order.len() } else { 0 };
        if budget.allows_duplicates() {
            order.extend(duplicates.iter().copied().filter(is_missing));
        }
        for (&index, cell) in
            order.iter().zip(placer.read(&inventory, &order, required, &mut tracker)?)
        {
            entries[index].cell = Some(Arc::new(cell));
        }
        Ok::<_, Error>(())
    };
    let planned = sizer.slots();
    place(&ranking[planned..], &ranking[sizer.lendable()..planned])?;
    let free_after_bytes = sizer.keep_free(budget.measured_reserve())?;
    if sizer.slots() < planned {
        place(&ranking[sizer.slots()..planned], &ranking[sizer.lendable()..sizer.slots()])?;
    }

    let vram = VramReport {
        runtime_free_bytes: free.runtime_free_bytes,
        card_free_bytes: free.card_free_bytes,
        free_after_bytes,
        reserve_bytes: config.vram_reserve,
        cache_bytes: sizer.bytes(),
        segments: sizer.segments.len(),
        shrunk_bytes: sizer.shrunk_bytes,
        ring_bytes,
        ring_slots: ring.len(),
    };
    review::cache(&vram, &free, &budget, &sizes, &mut warnings);
    let occupants = ranking[..sizer.slots()].to_vec();
    let lendable: usize = sizes[sizer.lendable()..sizer.slots()].iter().sum();
    fill_cache(&stager, &swap_link, &inventory, sizer.segments, &mut entries, &mut tracker)?;
    tracker.finish()?;

    let tiers =
        Tiers::count(&inventory, ranking.iter().map(|&index| (index, entries[index].tier())));
    let mut report = placer.finish(tiers, warnings);
    let in_ram = |experts: &[usize]| {
        experts
            .iter()
            .filter_map(|&index| entries[index].cell.as_ref())
            .map(|cell| cell.len() as u64)
            .sum()
    };
    report.vram = Some(vram);
    report.ram.duplicate_bytes = in_ram(&occupants);
    report.ram.complement_bytes = in_ram(&ranking[occupants.len()..]);
    report.ram.spare_bytes = spares.bytes as u64;
    report.ram.staging_bytes = stager.bytes as u64;
    if budget.allows_duplicates() {
        review::duplicates(report.ram.duplicate_bytes, lendable as u64, &mut report.warnings);
    }

    let heat = classes.initial_heat(&inventory, config, occupants.len())?;
    Ok(Shared {
        retirement,
        table: Mutex::new(Table { entries, occupants, heat, stats: Stats::default() }),
        inventory,
        ring: Mutex::new(ring),
        mover: Mutex::new(Mover::new(spares)),
        stager,
        fetch_link,
        swap_link,
        swaps: config.swaps,
        profile: config.profile.clone(),
        report,
        lost: OnceLock::new(),
        process: Process::current(),
    })
}

fn make_ring(
    backend: &Arc<dyn Backend>,
    link: &Link,
    inventory: &Inventory,
    config: &Config,
    warnings: &mut Vec<Warning>,
) -> Result<Ring> {
    let wanted = config.ring_slots.map_or_else(|| ring::default_slots(inventory), Into::into);
    let sizes = vec![inventory.largest(); wanted.min(inventory.ranking().len())];
    let segments = segments::allocate(backend, &link.queue, &sizes, u64::MAX, None)?;
    let ring = Ring::new(segments.into_iter().flat_map(|segment| segment.slots))?;
    if ring.len() == 0 {
        let expert = human(inventory.largest());
        return Err(Error::Invalid(format!(
            "the device has no room for even one expert of {expert}"
        )));
    }
    review::ring(ring.len(), sizes.len(), warnings);
    Ok(ring)
}

/// Sends the hottest experts from the source to their slots, and publishes them.
fn fill_cache(
    stager: &Stager,
    link: &Link,
    inventory: &Inventory,
    segments: Vec<Segment>,
    entries: &mut [Entry],
    tracker: &mut Tracker,
) -> Result<()> {
    let mut slots: Vec<_> =
        segments.into_iter().flat_map(|it| it.slots).map(Transfer::new).collect();
    let experts = &inventory.ranking()[..slots.len()];
    let (sizes, mut batches) = (inventory.sizes(experts), Ladder::new(FILL_BATCH, 0));
    while let Some(run) = batches.next(&sizes) {
        let batch = experts[run.units.clone()].iter().zip(&mut slots[run.units.clone()]);
        let deliveries = batch.map(|(&expert, slot)| Delivery {
            expert,
            cell: entries[expert].cell.as_ref(),
            slot,
        });
        stager.deliver(link, Reading::Once, deliveries)?;
        batches.pass(&run);
        tracker.add(run.bytes)?;
    }
    for (number, slot) in slots.into_iter().enumerate() {
        entries[experts[number]].slot =
            Some(CacheSlot { number, memory: Arc::new(slot.finish()?) });
    }
    // The statistics are of serving, not of loading.
    link.uploaded.store(0, Relaxed);
    link.staged.store(0, Relaxed);
    Ok(())
}
