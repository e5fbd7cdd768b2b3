//! Pinning a model's experts where they lie in its files.
//!
//! Parts of experts share pages, and a copy must not span two chunks. So whole pages are pinned, in
//! the order of the file, and an expert is the list of its [fragments](super::fragments).

use std::{collections::BTreeMap, mem, ops::Range, sync::Arc};

use hostpin_hal::{Access, HostBuffer, Region, Registration, Route, Scattered, os};

use super::{
    fragments::{FileChunks, Fragment, assemble},
    in_place::PinOutcome,
    pinner::{Answer, cannot_register},
    placer::Placer,
};
use crate::{
    Config, Model, Result, Warning, WarningKind,
    inventory::{Inventory, PART_ALIGNMENT},
    progress::Tracker,
};

/// The unit in which the ladder pins a file. It is fixed so that all processes that serve one model
/// cut the file at the same places, and so recognise pages that another has pinned.
const UNIT_BYTES: usize = 16 << 20;
/// [`Placer::has_room_for`] tests the room for the engine's reserve with at most this many units.
const RESERVE_UNITS: usize = 64;
/// Short fragments are copied out of the file. Their copies may take `SHORT_BYTES`, or one
/// `SHORT_SHARE`th of the pinned bytes if that is more.
const SHORT_BYTES: usize = 64 << 20;
const SHORT_SHARE: usize = 16;

const NO_RESERVE: &str = "the engine would have no memory left to pin";

/// A file's position in the model's list, and a range of whole pages in that file.
type FilePages = (usize, Range<usize>);

/// The experts that are pinned in place.
pub(crate) struct InPlace {
    pub images: Vec<(usize, Arc<Scattered>)>,
    pub bytes: u64,
    /// The RAM taken by copies of the short fragments, and by the zeros for padding.
    pub copied_bytes: u64,
}

/// The experts that a rehearsal would pin in place, and the chunks that stand for their pages.
type Rehearsed<'a> = (&'a [usize], Vec<HostBuffer>);

/// The reason why no expert can be pinned in place, as the end of a sentence.
pub(crate) struct Obstacle(pub String);

impl Obstacle {
    pub fn warning(self) -> Warning {
        Warning::raise(
            WarningKind::RouteChanged,
            format!(
                "The file is not pinned in place, so the experts are copied into RAM: {}.",
                self.0
            ),
            "Other processes do not share that copy. Choose another route to silence this.",
        )
    }

    /// The warning for `Pins` or a `Complement` whose `config` asks for the in-place route, which
    /// only a store can take.
    pub fn without_store(config: &Config) -> Option<Warning> {
        let obstacle = || Self("that works only where hostpin runs the VRAM cache too".into());
        (config.route == Some(Route::InPlace)).then(|| obstacle().warning())
    }
}

impl Placer {
    /// Pins as many of the hottest experts as the budget has room for. If the driver refuses any
    /// pages, all are released, because the other routes pin the hottest first and keep the rest in
    /// RAM. Unless the engine's reserve is held already (`is_reserved`), there must be room for the
    /// reserve too.
    pub fn pin_files(
        &mut self,
        inventory: &Inventory,
        config: &Config,
        is_reserved: bool,
        tracker: &mut Tracker,
    ) -> Result<Result<InPlace, Obstacle>> {
        let model = match self.model_to_pin(inventory)? {
            Ok(model) => model,
            Err(obstacle) => return Ok(Err(obstacle)),
        };
        let unit = self.unit();
        let (ranking, mut files) = (inventory.ranking(), BTreeMap::new());
        let all = spans(model, ranking, unit);
        for &(file, _) in all.chunk_by(|a, b| a.0 == b.0).map(|run| &run[0]) {
            match model.map_file(file, config.huge_pages) {
                Ok(mapped) => files.insert(file, mapped),
                Err(cause) => return Ok(Err(Obstacle(cause.to_string()))),
            };
        }
        let regions = |spans: &[FilePages]| -> Result<Vec<Region>> {
            spans.iter().map(|(file, pages)| Ok(files[file].region(pages.clone())?)).collect()
        };
        if config.ram_budget.is_none() && bytes(&all) > self.budget {
            let shared = regions(&all)?.into_iter().filter(|region| !region.takes_ram());
            self.budget += shared.map(|region| region.addresses().len() as u64).sum::<u64>();
        }
        let chosen = self.within_budget(model, ranking, &all, config)?;
        let spans = if chosen.len() == ranking.len() { all } else { spans(model, chosen, unit) };

        let reserve = mem::take(&mut self.ram.reserve);
        let outcomes = self.pin_in_place(&regions(&spans)?, true, tracker)?;
        let mut chunks = BTreeMap::new();
        for outcome in outcomes {
            match (outcome, self.pinner.refusals.last()) {
                (PinOutcome::Pinned(chunk), _) => {
                    chunks.insert(chunk.addresses().start, chunk);
                }
                (PinOutcome::Refused, Some(refusal)) => {
                    return Ok(Err(Obstacle(refusal.answer.clone())));
                }
                _ if config.require_pinned => return Err(self.not_pinned(bytes(&spans) as usize)),
                _ => {}
            }
        }

        let chunks = FileChunks { by_address: chunks, files };
        let fragments = |&it: &usize| Some((it, chunks.fragments(inventory, model, it)?));
        let experts = Vec::from_iter(chosen.iter().filter_map(fragments));
        let short =
            experts.iter().flat_map(|(_, fragments)| fragments).map(Fragment::short_len).sum();
        if SHORT_BYTES.max(self.spent as usize / SHORT_SHARE) < short {
            return Ok(Err(Obstacle("the experts' parts are too short".into())));
        }
        let zeros = config.tail_padding + PART_ALIGNMENT;
        let Some(copies) = self.pinner.try_pin(zeros + short)? else {
            return Ok(Err(Obstacle("the driver pins nothing more".into())));
        };
        let copied_bytes = copies.len() as u64;
        let images = assemble(&experts, inventory, copies, zeros)?;
        if !is_reserved && !self.ram_ran_low && !self.has_room_for(reserve, model, &spans)? {
            return Ok(Err(Obstacle(NO_RESERVE.into())));
        }
        self.pinner.chunks = chunks.tallies(model, images.iter().map(|(expert, _)| *expert));
        self.pinner.policy.route = Route::InPlace;
        // The check comes after the pinning, so that it covers the very pages that were pinned.
        inventory.check_unchanged(chosen)?;
        model.check_in_place(chosen, config.threads())?;
        Ok(Ok(InPlace { images, bytes: self.spent, copied_bytes }))
    }

    /// What [`pin_files`](Self::pin_files) would do, with untouched memory in place of the files.
    pub fn rehearse_pin_files<'a>(
        &mut self,
        inventory: &'a Inventory,
        config: &Config,
        is_reserved: bool,
    ) -> Result<Result<Rehearsed<'a>, Obstacle>> {
        let model = match self.model_to_pin(inventory)? {
            Ok(model) => model,
            Err(obstacle) => return Ok(Err(obstacle)),
        };
        let (ranking, unit) = (inventory.ranking(), self.unit());
        let chosen = self.within_budget(model, ranking, &spans(model, ranking, unit), config)?;
        let lens = Vec::from_iter(spans(model, chosen, unit).iter().map(|(_, pages)| pages.len()));
        let mut chunks = Vec::new();
        self.pinner.ladder.restart();
        while let Some(run) = self.pinner.ladder.next(&lens) {
            let mut pages = self.pinner.map(run.bytes)?;
            let answer = self.pinner.ask(&run, 0, |it| pages.register_front(it, run.bytes))?;
            match (answer, self.pinner.refusals.last()) {
                (Answer::Granted(chunk), _) => chunks.push(chunk),
                (Answer::PassedOver, Some(last)) => return Ok(Err(Obstacle(last.answer.clone()))),
                _ => {}
            }
        }
        let reserve = mem::take(&mut self.ram.reserve);
        if !is_reserved && reserve > 0 && self.pinner.try_pin(reserve)?.is_none() {
            return Ok(Err(Obstacle(NO_RESERVE.into())));
        }
        self.spent = lens.iter().sum::<usize>() as u64;
        self.pinner.policy.route = Route::InPlace;
        Ok(Ok((chosen, chunks)))
    }

    fn model_to_pin<'a>(&self, inventory: &'a Inventory) -> Result<Result<&'a Model, Obstacle>> {
        let Some(model) = inventory.source().model() else {
            return Ok(Err(Obstacle("the experts do not come from a model's files".into())));
        };
        if let Some(cause) = cannot_register(&self.pinner.allocator, Access::ReadOnly)? {
            return Ok(Err(Obstacle(cause.to_string())));
        }
        Ok(Ok(model))
    }

    fn unit(&self) -> usize {
        UNIT_BYTES.min(self.pinner.policy.min_chunk).next_multiple_of(os::page_size())
    }

    /// The longest prefix of `ranking` whose pages fit the budget. `all` has the pages of the whole
    /// ranking.
    fn within_budget<'a>(
        &self,
        model: &Model,
        ranking: &'a [usize],
        all: &[FilePages],
        config: &Config,
    ) -> Result<&'a [usize]> {
        if bytes(all) <= self.budget {
            return Ok(ranking);
        } else if config.require_pinned {
            return Err(self.budget_too_small(bytes(all) as usize));
        }
        let fits =
            |&count: &usize| bytes(&spans(model, &ranking[..count], self.unit())) <= self.budget;
        Ok(&ranking[..Vec::from_iter(1..ranking.len()).partition_point(fits)])
    }

    pub fn take_reserve_of(&mut self, other: &mut Self) {
        self.pinner.reserve = other.pinner.reserve.take();
    }

    /// Whether the driver would pin `reserve` more bytes. The test pins the file's pages a second
    /// time, which takes no RAM.
    fn has_room_for(&self, reserve: usize, model: &Model, spans: &[FilePages]) -> Result<bool> {
        let (mut held, mut missing) = (Vec::new(), reserve);
        for (file, pages) in spans.iter().cycle().take(RESERVE_UNITS) {
            if missing == 0 {
                break;
            }
            let Ok(mapped) = model.map_file(*file, false) else { break };
            match Registration::new(&self.pinner.allocator, vec![mapped.region(pages.clone())?]) {
                Err(error) if error.is_refusal() => return Ok(false),
                pinned => held.push(pinned?),
            }
            missing = missing.saturating_sub(pages.len());
        }
        Ok(true)
    }
}

/// The pages that hold `experts`, in order, cut at each multiple of `unit`.
fn spans(model: &Model, experts: &[usize], unit: usize) -> Vec<FilePages> {
    let (page, mut runs) = (os::page_size(), Vec::<FilePages>::new());
    let parts = experts.iter().flat_map(|&expert| model.extents(expert));
    let mut parts: Vec<FilePages> = parts.filter(|(_, bytes)| !bytes.is_empty()).collect();
    parts.sort_unstable_by_key(|(file, bytes)| (*file, bytes.start));
    for (file, bytes) in parts {
        let pages = bytes.start / page * page..bytes.end.next_multiple_of(page);
        match runs.last_mut() {
            Some((last, run)) if *last == file && pages.start <= run.end => {
                run.end = run.end.max(pages.end);
            }
            _ => runs.push((file, pages)),
        }
    }
    let cut = |(file, run): FilePages| {
        let units = (run.start / unit * unit..run.end).step_by(unit);
        units.map(move |start| (file, start.max(run.start)..run.end.min(start + unit)))
    };
    runs.into_iter().flat_map(cut).collect()
}

fn bytes(spans: &[FilePages]) -> u64 {
    spans.iter().map(|(_, pages)| pages.len() as u64).sum()
}
