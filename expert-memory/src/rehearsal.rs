//! A load and a replay in which no byte moves.

use std::sync::Arc;

use hostpin_hal::{HostTimeline, Timeline};

use crate::{
    Config, Error, ExpertId, GroupReport, Member, Outline, Replay, Result, Stats, Store,
    StoreGroup, Trace,
};

/// What a [`StoreGroup`] would do with a model of which only the headers are known.
///
/// It is the stores' own code that sizes, pins and places, but no expert is read or sent, and host
/// memory is never touched. The backends are asked for all that a load asks, so give it stand-ins
/// that only keep count. It serves no expert.
#[derive(Debug)]
pub struct Rehearsal(StoreGroup);

impl Rehearsal {
    /// As [`StoreGroup::load`]. [`Config::resolve`] counts only as [`Config::banks`].
    pub fn load(members: &[Member], outline: &Outline, config: &Config) -> Result<Self> {
        let config = Config {
            is_rehearsal: true,
            huge_pages: false,
            banks: config.has_banks(),
            resolve: false,
            ..config.clone()
        };
        StoreGroup::load(members, outline.source(), &config).map(Self)
    }

    /// Where the experts would be by now.
    pub fn report(&self) -> GroupReport {
        self.0.report()
    }

    /// Fetches each layer's experts for each pass of `trace`, with swaps landing between passes.
    /// After each, `passed` gets its number of tokens and every store's counts of lookups so far.
    pub fn replay(&self, trace: &Trace, mut passed: impl FnMut(usize, &[Stats])) -> Result<()> {
        let ring_slots = self.report().total.vram.map_or(1, |vram| vram.ring_slots);
        let mut engine = FetchOnly { group: &self.0, timeline: HostTimeline::shared(), ring_slots };
        engine.play(trace, |group, tokens| {
            passed(tokens, &Vec::from_iter(group.stores().iter().map(Store::stats)));
        })
    }
}

/// An engine that fetches experts and never reads them.
struct FetchOnly<'a> {
    group: &'a StoreGroup,
    timeline: Arc<dyn Timeline>,
    ring_slots: usize,
}

impl Replay for FetchOnly<'_> {
    type Error = Error;

    fn group(&self) -> &StoreGroup {
        self.group
    }

    fn fetch_layer(&mut self, experts: &[ExpertId]) -> Result<()> {
        for part in experts.chunks(self.ring_slots) {
            self.group.store_of(part[0].layer)?.fetch(part, &self.timeline)?;
        }
        Ok(())
    }
}
