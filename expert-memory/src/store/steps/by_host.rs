//! Resolving where the kernel cannot run: the ids come to the host, and are fetched.

use std::{mem, sync::Arc};

use hostpin_hal::{Error::Unsupported, Timeline, resolve::Routing};

use super::errors::expert_id;
use crate::{
    Error, Result,
    store::{
        cache::{Cache, Caller},
        state::Location,
        transfer::Priority,
        upkeep::Upkeep,
    },
};

/// A step that is under way.
pub(super) struct ByHost {
    timeline: Arc<dyn Timeline>,
    /// The slots of the last call, which hold until the next.
    leased: Vec<Location>,
    /// Kept until the step ends, as the kernel would keep it.
    fault: Option<Error>,
}

impl ByHost {
    pub fn open(cache: &Cache, _locked: &Upkeep, timeline: &Arc<dyn Timeline>) -> Self {
        cache.engine().state().begin_step();
        Self { timeline: timeline.clone(), leased: Vec::new(), fault: None }
    }

    /// Resolves in `step`, if one is under way on `timeline`.
    pub fn resolve(
        step: Option<&mut Self>,
        cache: &Cache,
        (layer, routing): (u32, &Routing),
        timeline: &Arc<dyn Timeline>,
    ) -> Result<()> {
        let (inventory, queue) =
            (cache.engine().inventory(), cache.engine().queue(Priority::Fetch));
        inventory.any_of_layer(layer)?;
        if timeline.check_not_capturing().is_err_and(|error| matches!(error, Unsupported(_))) {
            return Err(Unsupported("capturing a resolve that goes by the host").into());
        }
        let step = step.filter(|step| step.timeline.stream_id() == timeline.stream_id());
        let step = step.ok_or_else(Routing::outside_step)?;
        step.release(cache);

        let known = |id: i64| inventory.index_of(expert_id(layer, id)?);
        let ids = routing.read_ids(queue, timeline)?;
        let experts = Vec::from_iter(ids.iter().flatten().flat_map(|&id| known(id)));
        let mut fault = ids.iter().flatten().find_map(|&id| known(id).err());
        match cache.fetch(&experts, timeline, Caller::Step) {
            Ok(locations) => step.leased = locations,
            Err(error @ Error::Backend(_)) => return Err(error),
            Err(error) => fault = fault.or(Some(error)),
        }
        step.fault = step.fault.take().or(fault);

        // What was not fetched gets slot 0, which can always be read.
        let mut numbers = step.leased.iter().filter_map(Location::slot_number);
        let mut slot = |id: i64| known(id).ok().and_then(|_| numbers.next()).unwrap_or(0);
        Ok(routing.write_slots(queue, &Vec::from_iter(ids.iter().map(|id| id.map(&mut slot))))?)
    }

    /// Waits for the step, which is over whether or not that succeeds.
    pub fn close(mut self, cache: &Cache) -> Result<()> {
        self.release(cache);
        let waited = self.timeline.record().and_then(|fence| fence.wait());
        cache.end_step(cache.engine().state());
        waited?;
        self.fault.map_or(Ok(()), Err)
    }

    fn release(&mut self, cache: &Cache) {
        if !self.leased.is_empty() {
            cache.release(mem::take(&mut self.leased), &self.timeline);
        }
    }
}
