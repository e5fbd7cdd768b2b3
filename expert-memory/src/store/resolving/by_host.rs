//! Resolving where the kernel cannot run: the ids come to the host, and are fetched.

use std::{mem, sync::Arc};

use hostpin_hal::{Error::Unsupported, Timeline, resolve::Routing};
use parking_lot::Mutex;

use super::expert_id;
use crate::{
    Error, ExpertId, Lease, Result,
    store::{Shared, cache::Cache},
};

#[derive(Default)]
pub(super) struct ByHost(Mutex<Option<Open>>);

struct Open {
    timeline: Arc<dyn Timeline>,
    /// Of the last call, whose slots hold until the next.
    lease: Option<Lease>,
    /// Kept until the step ends, as the kernel would keep it.
    fault: Option<Error>,
}

impl ByHost {
    pub fn open(&self, cache: &Cache, timeline: &Arc<dyn Timeline>) {
        cache.table.lock().is_in_step = true;
        *self.0.lock() = Some(Open { timeline: timeline.clone(), lease: None, fault: None });
    }

    pub fn resolve(
        &self,
        store: &Arc<Shared>,
        layer: u32,
        routing: &Routing,
        timeline: &Arc<dyn Timeline>,
    ) -> Result<()> {
        let cache = &store.cache;
        cache.inventory.any_of_layer(layer)?;
        if timeline.check_not_capturing().is_err_and(|error| matches!(error, Unsupported(_))) {
            return Err(Unsupported("capturing a resolve that goes by the host").into());
        }
        let earlier = match &mut *self.0.lock() {
            Some(open) if open.timeline.stream_id() == timeline.stream_id() => open.lease.take(),
            _ => return Err(Routing::outside_step().into()),
        };
        drop(earlier);

        let known = |id: i64| -> Result<ExpertId> {
            let id = expert_id(layer, id)?;
            cache.inventory.index_of(id).map(|_| id)
        };
        let ids = routing.read_ids(&cache.fetches.queue, timeline)?;
        let experts: Vec<ExpertId> = ids.iter().flatten().flat_map(|&id| known(id)).collect();
        let mut fault = ids.iter().flatten().find_map(|&id| known(id).err());
        let mut lease = match Lease::for_step(store, &experts, timeline) {
            Err(error @ Error::Backend(_)) => return Err(error),
            fetched => fetched.map_err(|error| _ = fault.get_or_insert(error)).ok(),
        };

        // What was not fetched gets a slot of the ring, which can always be read.
        let mut fetched = lease.iter().flat_map(Lease::slots).flatten();
        let mut slot = |id: i64| known(id).ok().and_then(|_| fetched.next()).unwrap_or(0);
        let slots: Vec<Option<u32>> = ids.iter().map(|id| id.map(&mut slot)).collect();
        drop(fetched);
        let written = routing.write_slots(&cache.fetches.queue, &slots);
        if let Some(open) = &mut *self.0.lock() {
            mem::swap(&mut open.lease, &mut lease);
            open.fault = open.fault.take().or(fault);
        }
        Ok(written?)
    }

    /// Drops the last lease, and waits.
    pub fn close(&self, timeline: &Arc<dyn Timeline>) -> Result<()> {
        let open = self.0.lock().take();
        let fault = open.and_then(|open| open.fault);
        timeline.record()?.wait()?;
        fault.map_or(Ok(()), Err)
    }
}
