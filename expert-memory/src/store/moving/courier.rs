//! The thread for the reads that nobody waits for yet: prefetches, and experts that RAM takes in.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Sender},
    },
    thread::{self, JoinHandle},
};

use hostpin_hal::{self as hal, HostBuffer};

use super::copies::Shipment;
use crate::{
    Result,
    inventory::{Inventory, Reading},
    store::{
        cache::{Cache, Table},
        placement::{Landing, Load},
    },
};

/// A fetch that has to stage waits for one errand of a prefetch, and a prefetch for one token's
/// reads into RAM. So each ends with the expert that passes this.
const ERRAND_BYTES: usize = 32 << 20;

/// Dropping it ends the thread, and waits for that, and so for the reads that are under way.
pub(in crate::store) struct Courier {
    running: Option<(Sender<Errand>, JoinHandle<()>)>,
    is_dismissed: Arc<AtomicBool>,
}

enum Errand {
    Prefetch(Shipment),
    Promote(Landing, HostBuffer),
}

impl Table {
    /// Packs `loads` for the courier. Their experts are coming, and their slots in use, until it has
    /// sent them.
    pub fn reserve(&mut self, loads: Vec<Load>, inventory: &Inventory) -> Vec<Shipment> {
        for load in &loads {
            self.placement.use_slot(load.slot);
            self.coming.insert(load.expert);
        }
        let errands = loads.chunks(ERRAND_BYTES.div_ceil(inventory.largest()));
        errands.map(|loads| self.pack(loads.into())).collect()
    }
}

impl Courier {
    pub fn start(cache: Arc<Cache>) -> Result<Self> {
        let (errands, inbox) = mpsc::channel();
        let is_dismissed = Arc::new(AtomicBool::new(false));
        let is_over = is_dismissed.clone();
        let run = move || {
            for errand in inbox {
                match errand {
                    Errand::Prefetch(shipment) => prefetch(&cache, shipment),
                    Errand::Promote(..) if is_over.load(Relaxed) => continue,
                    Errand::Promote(landing, cell) => promote(&cache, landing, cell),
                }
                cache.errand_done.notify_all();
            }
        };
        let thread = thread::Builder::new().name("hostpin-courier".into()).spawn(run);
        let thread = thread.map_err(|cause| hal::Error::Os { call: "starting a thread", cause })?;
        Ok(Self { running: Some((errands, thread)), is_dismissed })
    }

    /// Makes the uploads of a shipment that was [reserved](Table::reserve).
    pub fn prefetch(&self, cache: &Cache, mut shipment: Shipment) {
        if shipment.is_in_place() {
            cache.dispatch(&mut shipment, &cache.fetches);
        }
        self.send(Errand::Prefetch(shipment));
    }

    /// Reads into RAM the experts that this token has shown to belong there, unless it still reads
    /// an earlier one's.
    pub fn promote(&self, cache: &Cache, table: &mut Table) {
        let mut bytes = if table.promotions == 0 { 0 } else { ERRAND_BYTES };
        let takes = |expert: usize| {
            let has_room = bytes < ERRAND_BYTES;
            bytes += cache.inventory.size(expert);
            has_room
        };
        for landing in table.placement.begin_promotions(takes) {
            table.promotions += 1;
            self.send(Errand::Promote(landing, table.handles.take_whole_cell(landing.cell)));
        }
    }

    fn send(&self, errand: Errand) {
        let sent = self.running.as_ref().and_then(|(errands, _)| errands.send(errand).ok());
        sent.expect("the thread runs until it is dropped");
    }
}

/// The fetch that follows tries again, and meets what went wrong.
fn prefetch(cache: &Cache, shipment: Shipment) {
    let loads = Vec::from_iter(shipment.loads());
    let send = || cache.send(shipment, &cache.fetches, Reading::Ahead);
    if let Ok(Err(error)) = panic::catch_unwind(AssertUnwindSafe(send)) {
        tracing::debug!(%error, "a prefetch failed");
    }
    let mut table = cache.table.lock();
    for load in loads {
        table.placement.leave_slot(load.slot);
        table.coming.remove(&load.expert);
    }
}

fn promote(cache: &Cache, landing: Landing, mut cell: HostBuffer) {
    let image = &mut cell[..cache.inventory.size(landing.expert)];
    let read = || cache.inventory.read(landing.expert, 0, image, Reading::Ahead);
    let is_whole = matches!(panic::catch_unwind(AssertUnwindSafe(read)), Ok(Ok(())));
    let mut table = cache.table.lock();
    table.handles.put_cell(landing.cell, cell);
    table.placement.landed(landing, is_whole);
    if !is_whole {
        table.placement.shun(landing.expert);
    }
    table.promotions -= 1;
}

impl Drop for Courier {
    fn drop(&mut self) {
        let Some((errands, thread)) = self.running.take() else { return };
        self.is_dismissed.store(true, Relaxed);
        drop(errands);
        // The destructor of an engine's timeline may drop the store on that very thread.
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}
