//! Placing experts in RAM, hottest first: pinned, then locked, then pageable.

use std::thread;

use hostpin_hal::{HostBuffer, HostMemory, Route, os};

use super::{
    blocks::Blocks,
    pinner::Pinner,
    ram::Ram,
    readers::{Readers, Work},
};
use crate::{
    Config, Error, Refusal, Result, Tally, inventory::Inventory, ladder::Ladder, progress::Tracker,
    warning::human,
};

/// What a placer did, for the report.
#[derive(Default)]
pub(crate) struct History {
    pub budget: u64,
    pub chunks: Vec<Tally>,
    pub refusals: Vec<Refusal>,
    /// The driver has refused the smallest chunk.
    pub exhausted: bool,
    pub ram_ran_low: bool,
    pub lock_error: Option<hostpin_hal::Error>,
}

/// Holds the pin reserve for as long as it lives.
pub(crate) struct Placer<'a> {
    inventory: &'a Inventory,
    config: &'a Config,
    ram: &'a Ram,
    pub(super) pinner: Pinner,
    pub(super) history: History,
    spent: u64,
}

impl<'a> Placer<'a> {
    pub fn new(
        inventory: &'a Inventory,
        config: &'a Config,
        ram: &'a Ram,
        pinner: Pinner,
        budget: u64,
    ) -> Self {
        Self {
            inventory,
            config,
            ram,
            pinner,
            history: History { budget, ..Default::default() },
            spent: 0,
        }
    }

    /// Reads the experts of `order` into RAM, and returns a cell for each one of the prefix that
    /// fits. The first `complement` of them have no other copy in memory.
    pub fn place(
        &mut self,
        order: &[usize],
        complement: usize,
        tracker: &mut Tracker,
    ) -> Result<Vec<HostBuffer>> {
        let (sizes, left) = (self.inventory.sizes(order), self.history.budget - self.spent);
        let blocks = Blocks::new(&sizes, os::page_size(), self.pinner.policy.min_chunk, left);
        let all = blocks.lens().len();
        let required = if self.config.require_pinned { complement } else { 0 };
        if blocks.experts(0..all).end < required {
            let needed = human(sizes[..required].iter().sum::<usize>());
            let budget = human(self.history.budget);
            return Err(Error::NotPinned(format!(
                "it has {needed} and the RAM budget is {budget}"
            )));
        }
        if all == 0 {
            return Ok(Vec::new());
        }
        tracing::debug!(experts = order.len(), "reading into RAM");
        let work = Work::new(self.inventory, order, &blocks, self.ram);
        let (mut regions, pinned, filled) = thread::scope(|scope| {
            // With many readers, pinning behind them takes a core of its own.
            let threads = self.config.threads();
            let mut readers = Readers::start(scope, &work, threads - usize::from(threads > 4))?;
            let (mut regions, pinned) = self.pin(&blocks, &mut readers, tracker)?;
            if blocks.experts(0..pinned).end < required {
                return Err(self.not_pinned(&sizes[..required]));
            }
            if self.pinner.policy.route != Route::Register && pinned < readers.limit() {
                readers.fill(self.pinner.map(blocks.bytes(pinned..all))?, pinned..all)?;
            }
            readers.wait_for(all, tracker)?;
            regions.extend(readers.filled.drain(..));
            Ok((regions, pinned, readers.limit()))
        })?;
        tracing::debug!(chunks = self.history.chunks.len(), "read and pinned");
        self.history.ram_ran_low |= filled < all;
        self.spent += blocks.bytes(0..filled) as u64;
        if self.config.lock {
            self.lock(&mut regions, &blocks.lens()[pinned..filled], tracker)?;
        }
        blocks.cut(regions)
    }

    /// Climbs the ladder while the readers work. Returns the chunks that were registered, and the
    /// number of blocks pinned; allocated chunks come back through the readers.
    fn pin(
        &mut self,
        blocks: &Blocks,
        readers: &mut Readers,
        tracker: &mut Tracker,
    ) -> Result<(Vec<HostBuffer>, usize)> {
        let (lens, policy) = (blocks.lens(), &self.pinner.policy);
        let registering = policy.route == Route::Register;
        let mut ladder = Ladder::new(policy.max_chunk, policy.min_chunk);
        let image = registering.then(|| self.pinner.map(lens.iter().sum())).transpose()?;
        let is_first_run = self.history.chunks.is_empty() && !self.history.exhausted;
        self.pinner.hold_reserve(if is_first_run { self.ram.reserve } else { 0 }, || {
            image.map_or(Ok(()), |image| readers.fill(image, 0..lens.len()))
        })?;
        let (mut registered, mut previous) = (Vec::new(), 0);
        while let Some(run) =
            ladder.next(&lens[..readers.limit()]).filter(|_| !self.history.exhausted)
        {
            tracker.add(0)?;
            // Register behind the readers, or allocate one chunk ahead of them.
            let filled =
                readers.wait_for(if registering { run.units.end } else { previous }, tracker)?;
            let answer = match readers.filled.front_mut() {
                _ if !filled => continue,
                Some(pages) if registering => {
                    self.pinner.register(pages, run.bytes).map(|chunk| registered.push(chunk))
                }
                _ if self.ram.is_low(run.bytes)? => {
                    if !ladder.step_down(&run) {
                        readers.stop_at(run.units.start);
                    }
                    continue;
                }
                _ => match self.pinner.pin(run.bytes) {
                    Ok(chunk) => Ok(readers.fill(chunk, run.units.clone())?),
                    Err(error) => Err(error),
                },
            };
            let bytes = run.bytes as u64;
            match answer {
                Ok(()) => {
                    tracing::trace!(bytes, "pinned a chunk");
                    ladder.grant(&run);
                    previous = run.units.start;
                    self.history
                        .chunks
                        .push(Tally { experts: blocks.experts(run.units).len(), bytes });
                }
                Err(error) if error.is_refusal() => {
                    tracing::debug!(bytes, %error, "pin refused");
                    self.history.refusals.push(Refusal { bytes, answer: error.to_string() });
                    self.history.exhausted = !ladder.step_down(&run)
                        && !self.pinner.share_reserve(self.pinned_bytes() as usize);
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok((registered, ladder.granted()))
    }

    /// Locks as much as the system allows of the pageable last region, whose blocks are `lens`.
    fn lock(
        &mut self,
        regions: &mut Vec<HostBuffer>,
        lens: &[usize],
        tracker: &mut Tracker,
    ) -> Result<()> {
        let Some(mut rest) = regions.pop_if(|last| last.memory() == HostMemory::Pageable) else {
            return Ok(());
        };
        let mut ladder = Ladder::new(self.pinner.policy.max_chunk, self.pinner.policy.min_chunk);
        while let Some(run) = ladder.next(lens) {
            tracker.add(0)?;
            match rest.lock_front(run.bytes) {
                Ok(locked) => {
                    regions.push(locked);
                    ladder.grant(&run);
                }
                Err(_) if ladder.step_down(&run) => {}
                Err(error) => {
                    self.history.lock_error = Some(error);
                    break;
                }
            }
        }
        regions.push(rest);
        Ok(())
    }

    fn pinned_bytes(&self) -> u64 {
        self.history.chunks.iter().map(|chunk| chunk.bytes).sum()
    }

    fn not_pinned(&self, sizes: &[usize]) -> Error {
        let (got, needed) = (human(self.pinned_bytes()), human(sizes.iter().sum::<usize>()));
        Error::NotPinned(match self.history.exhausted {
            true => format!("the driver granted {got} of {needed}. {}", self.pinner.policy.remedy),
            false => format!("available RAM ran low after {got} of {needed}"),
        })
    }
}
