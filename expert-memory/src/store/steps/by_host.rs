//! Resolving where the kernel cannot run: the ids come to the host, and are fetched.

use std::{mem, sync::Arc};

use hostpin_hal::{Error::Unsupported, Timeline, resolve::Routing};

use super::expert_id;
use crate::{
    Error, Result,
    store::{
        cache::{Cache, Caller},
        state::Location,
        transfer::Priority,
        upkeep::Upkeep,
    },
};

#[derive(Default)]
pub(super) struct ByHost {
    /// The timeline of the step that is under way, if one is.
    timeline: Option<Arc<dyn Timeline>>,
    /// The slots of the last call, which hold until the next.
    leased: Vec<Location>,
    /// Kept until the step ends, as the kernel would keep it.
    fault: Option<Error>,
}

impl ByHost {
    pub fn open(&mut self, cache: &Cache, _locked: &Upkeep, timeline: &Arc<dyn Timeline>) {
        cache.engine.state().begin_step();
        self.timeline = Some(timeline.clone());
    }

    pub fn resolve(
        &mut self,
        cache: &Cache,
        layer: u32,
        routing: &Routing,
        timeline: &Arc<dyn Timeline>,
    ) -> Result<()> {
        let (inventory, queue) = (&cache.engine.inventory, cache.engine.queue(Priority::Fetch));
        inventory.any_of_layer(layer)?;
        if timeline.check_not_capturing().is_err_and(|error| matches!(error, Unsupported(_))) {
            return Err(Unsupported("capturing a resolve that goes by the host").into());
        }
        let step = self.timeline.as_ref().filter(|it| it.stream_id() == timeline.stream_id());
        release(cache, &mut self.leased, step.ok_or_else(Routing::outside_step)?);

        let known = |id: i64| inventory.index_of(expert_id(layer, id)?);
        let ids = routing.read_ids(queue, timeline)?;
        let experts = Vec::from_iter(ids.iter().flatten().flat_map(|&id| known(id)));
        let mut fault = ids.iter().flatten().find_map(|&id| known(id).err());
        match cache.fetch(&experts, timeline, Caller::Step) {
            Ok(locations) => self.leased = locations,
            Err(error @ Error::Backend(_)) => return Err(error),
            Err(error) => fault = fault.or(Some(error)),
        }
        self.fault = self.fault.take().or(fault);

        // What was not fetched gets slot 0, which can always be read.
        let mut numbers = self.leased.iter().filter_map(Location::slot_number);
        let mut slot = |id: i64| known(id).ok().and_then(|_| numbers.next()).unwrap_or(0);
        Ok(routing.write_slots(queue, &Vec::from_iter(ids.iter().map(|id| id.map(&mut slot))))?)
    }

    /// Waits for the step, which is over whether or not that succeeds.
    pub fn close(&mut self, cache: &Cache) -> Result<()> {
        let Self { timeline: Some(timeline), mut leased, fault } = mem::take(self) else {
            return Ok(());
        };
        release(cache, &mut leased, &timeline);
        let waited = timeline.record().and_then(|fence| fence.wait());
        cache.end_step(cache.engine.state());
        waited?;
        fault.map_or(Ok(()), Err)
    }
}

fn release(cache: &Cache, leased: &mut Vec<Location>, timeline: &Arc<dyn Timeline>) {
    if !leased.is_empty() {
        cache.release(mem::take(leased), timeline);
    }
}
