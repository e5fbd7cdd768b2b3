//! Building a store.
//!
//! The order matters. Queues, events, the staging buffers, the kernel and the standby come before
//! the ladder, which leaves nothing for them. Free VRAM is measured last, because pinning takes
//! VRAM too, for page tables. Only then is the cache filled.

mod budget;
mod peers;
mod ram;
mod shortfalls;
mod sizing;

use std::{
    collections::BTreeSet,
    ops::ControlFlow,
    sync::{Arc, OnceLock, atomic::AtomicBool},
    time::Instant,
};

use hostpin_hal::{Backend, DeviceKind, HostTimeline, Route, Transfer, os::Process};
use parking_lot::{Condvar, Mutex};

pub(super) use self::peers::{Meeting, Peers};
use self::{
    budget::Budget,
    ram::RamFiller,
    sizing::{Seating, Sizer},
};
use super::{
    Shared, Stats, Store,
    cache::{Cache, Table},
    memory::{CellSupply, Classes, Handles, NewSlot, Vram},
    moving::{Copier, Courier, Keeper, Mover, Retirement, Stager, Token},
    placement::Placement,
    resolving::Resolver,
};
use crate::{
    Config, Error, ExpertSource, Progress, RamReport, Result, VramReport, Warning,
    inventory::{Inventory, Reading},
    pins::{Level, Pinner, Placer, Ram},
    progress::Tracker,
    warning::human,
};

/// The cache is filled this much at a time, with progress between.
const FILL_BATCH: usize = 256 << 20;

pub(super) fn load(
    backend: Arc<dyn Backend>,
    source: Arc<dyn ExpertSource>,
    config: &Config,
    peers: &Peers,
    progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
) -> Result<Store> {
    let started = Instant::now();
    let inventory = Arc::new(Inventory::new(source, config)?);
    let mut tracker = Tracker::new(inventory.total(), progress);
    let mut warnings = inventory.warnings();
    let kind = backend.info().kind;
    let (cache, pinner) = empty_cache(&backend, &inventory, config, &mut warnings)?;
    let classes = cache.classes.clone();
    let resolver = || Resolver::new(&cache, &pinner, config, &mut warnings);
    let resolver = config.resolve.then(resolver).transpose()?;

    let (ram, free) = (Ram::read(backend.clone(), config)?, backend.free_vram()?);
    let watched = (kind != DeviceKind::Discrete).then(|| ram.clone());
    let vram = Vram::new(&backend, cache.background.queue.clone(), classes.clone(), watched)?;
    let mut sizer = Sizer::new(&cache, vram)?;
    check_rings(&cache, &sizer.vram)?;
    let ring_bytes = classes.bytes(&sizer.vram.ring_slots());
    let ring_in_ram = if kind == DeviceKind::Discrete { 0 } else { ring_bytes };
    let budget = Budget {
        kind,
        config,
        free_vram: free.usable_bytes().saturating_sub(ring_bytes),
        free_ram: ram.room.saturating_sub(ring_in_ram),
    };
    let strides: Vec<usize> =
        inventory.ranking().iter().map(|&it| classes.stride(classes.of(it))).collect();
    let share = peers.most_vram.saturating_sub(ring_bytes);
    sizer.fill_budget(budget.cache(&strides).min(share), config.lendable_bytes)?;
    sizer.keep_free(budget.measured_reserve())?;

    let seat = |sizer: &Sizer| {
        let mut seating = sizer.seating();
        seating.duplicates.retain(|_| budget.allows_duplicates());
        seating
    };
    let planned = seat(&sizer);
    let wanted = ram::wanted(&cache, config, &planned);
    let ram_budget = peers.divide_ram(wanted, &budget, sizer.vram.cache_bytes())?;
    let placer =
        |pinner| Placer::new(Level::Store, pinner, ram.clone(), ram_budget, config, started);
    let mut filler = RamFiller::new(&cache, config, placer(pinner));
    peers.secure(|| filler.secure(&planned))?;
    if config.route == Some(Route::InPlace) {
        let placer = placer(Pinner::new(backend.clone(), config, &mut Vec::new())?);
        warnings.extend(filler.pin_in_place(placer, resolver.as_ref(), &mut tracker)?);
    }
    filler.fill(&planned, &mut tracker)?;
    // Their pins take VRAM on a card that is shared, and the reserve is held until all have theirs.
    peers.meet()?;
    let free_after_bytes = sizer.keep_free(budget.measured_reserve())?;
    let seating = seat(&sizer);
    if seating.slots != planned.slots {
        filler.fill(&seating, &mut tracker)?;
    }

    let Sizer { vram, mut slots, budget: cache_budget, shrunk_bytes, .. } = sizer;
    let ring_slots = check_rings(&cache, &vram)?;
    let vram_report = VramReport {
        runtime_free_bytes: free.runtime_free_bytes,
        card_free_bytes: free.card_free_bytes,
        free_after_bytes,
        reserve_bytes: config.vram_reserve,
        cache_bytes: vram.cache_bytes(),
        segments: vram.segments(),
        shrunk_bytes,
        ring_bytes: classes.bytes(&vram.ring_slots()),
        ring_slots,
    };
    shortfalls::ring(ring_slots, classes.ring_slots(), &mut warnings);
    shortfalls::standby(&filler.wanted, &filler.pinned, &mut warnings);
    shortfalls::cache(&vram_report, &free, &budget, &strides, &mut warnings);
    let follows = config.follow_free_vram
        && shortfalls::can_follow(kind, vram.has_plain_banks(), &mut warnings);
    let link_bytes_per_second = measure_link(&cache, &mut slots)?;
    cache.note_size(&vram);
    fill_cache(&cache, slots, &seating, &mut tracker)?;

    let supply = CellSupply::new(
        config,
        filler.left(),
        (kind == DeviceKind::Integrated).then(|| vram.cache_bytes()),
    );
    let (mut ram_report, wanted_twice) = filler.report(&seating);
    ram_report.staging_bytes += resolver.as_ref().map_or(0, Resolver::pinned_bytes) as u64;
    prepare_standby(&cache, &seating)?;
    tracker.finish()?;
    let mut report = filler.placer.finish(cache.tiers(), warnings);
    report.vram = Some(vram_report);
    report.ram = RamReport { budget_bytes: report.ram.budget_bytes, ..ram_report };
    shortfalls::duplicates(
        ram_report.duplicate_bytes,
        wanted_twice,
        config.mirror,
        &mut report.warnings,
    );

    let ceiling = config.vram_budget.unwrap_or(u64::MAX);
    let cache = Arc::new(cache);
    let shared = Arc::new(Shared {
        resolver,
        courier: Courier::start(cache.clone())?,
        cache,
        mover: Mutex::new(Mover::new(vram, supply, cache_budget, ceiling)),
        is_lending: AtomicBool::new(false),
        host: HostTimeline::shared(),
        link_bytes_per_second,
        profile: config.profile.clone(),
        report,
        lost: OnceLock::new(),
        process: Process::current(),
    });
    let keeper = follows.then(|| Keeper::start(shared.clone())).transpose()?;
    Ok(Store { _keeper: keeper.map(Arc::new), shared })
}

/// The queues and the stager, with every expert still in the file.
fn empty_cache(
    backend: &Arc<dyn Backend>,
    inventory: &Arc<Inventory>,
    config: &Config,
    warnings: &mut Vec<Warning>,
) -> Result<(Cache, Pinner)> {
    let info = backend.info();
    let most_vram = config.vram_budget.unwrap_or(u64::MAX).min(info.total_bytes);
    let classes = Classes::new(inventory, config, info.max_allocation_bytes, most_vram)?;
    let placement =
        Placement::new(&classes.members(inventory, config)?, config.has_banks(), config.swaps);
    let (handles, stats) = (Handles::default(), Stats::default());
    let table = Table {
        placement,
        handles,
        stats,
        is_in_step: false,
        coming: BTreeSet::new(),
        promotions: 0,
    };
    let table = Arc::new(Mutex::new(table));
    let retirement = Arc::new(Retirement::new(table.clone()));
    let copier = || Copier::new(backend, &retirement);
    let (fetches, background, write_backs) = (copier()?, copier()?, copier()?);
    let pinner = Pinner::new(backend.clone(), config, warnings)?;
    let meters = Arc::default();
    let cache = Cache {
        stager: Stager::new(&pinner, inventory, &meters, config, warnings)?,
        retirement,
        table,
        backend: backend.clone(),
        inventory: inventory.clone(),
        classes: Arc::new(classes),
        policy: config.swaps,
        is_mirrored: config.mirror && info.kind != DeviceKind::Integrated,
        is_in_place: false.into(),
        fetches,
        background,
        write_backs,
        meters,
        amendments: Mutex::default(),
        step_ended: Condvar::new(),
        errand_done: Condvar::new(),
    };
    Ok((cache, pinner))
}

/// The slots of the smallest ring, which must have one.
fn check_rings(cache: &Cache, vram: &Vram) -> Result<usize> {
    let smallest = vram.ring_slots().into_iter().min().filter(|&slots| slots > 0);
    smallest.ok_or_else(|| {
        let expert = human(cache.inventory.largest());
        Error::Invalid(format!("the device has no room for even one expert of {expert}"))
    })
}

fn measure_link(cache: &Cache, slots: &mut Vec<NewSlot>) -> Result<f64> {
    let slot = slots.remove(0);
    let (len, mut memory) = (slot.memory.len(), Transfer::new(slot.memory));
    let speed = cache.stager.measure_link(&cache.fetches.queue, &mut memory, len)?;
    slots.insert(0, NewSlot { memory: memory.finish()?, ..slot });
    Ok(speed)
}

/// Sends the hottest experts to their slots.
fn fill_cache(
    cache: &Cache,
    slots: Vec<NewSlot>,
    seating: &Seating,
    tracker: &mut Tracker,
) -> Result<()> {
    cache.add_slots(slots, seating.cached.iter().copied());
    loop {
        let mut bytes = 0;
        let takes = |expert: usize, _| {
            let has_room = bytes < FILL_BATCH;
            bytes += if has_room { cache.inventory.size(expert) } else { 0 };
            has_room
        };
        if cache.send_promised(takes, Reading::Load)?.is_none() {
            return cache.retirement.wait_for(|_| true);
        }
        tracker.add(bytes)?;
    }
}

/// Writes the coldest back, so that the misses of the first token can stay too.
fn prepare_standby(cache: &Cache, seating: &Seating) -> Result<()> {
    cache.keep_standby_cells(&seating.slots);
    cache.begin_swaps(f32::INFINITY, cache.policy.per_round, Token::Fetched)?;
    cache.retirement.wait_for(|_| true)?;
    // The statistics are of serving, not of loading.
    cache.background.bytes.reset();
    cache.write_backs.bytes.reset();
    cache.meters.reset();
    Ok(())
}
