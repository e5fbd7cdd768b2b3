//! Filling the trays of one expert that a kernel waits for.
//!
//! From a cell, each tray is a job. Trays are too short for a disk and lie askew to the file, so
//! there a job is one read into a buffer, and a tray may get bytes from several.

use std::{
    ops::Range,
    panic::{self, AssertUnwindSafe},
    sync::Arc,
    time::{Duration, Instant},
};

use hostpin_hal::{HostBuffer, resolve::Tray};
use parking_lot::Mutex;

use crate::{
    Error, Result,
    inventory::{Inventory, Reading},
    store::{
        moving::{Buffers, Job, Outcome, Read, split},
        stats::Meters,
    },
};

/// The source's first error or panic in one step. It is there before the kernel is refused.
pub(super) type Failure = Arc<Mutex<Option<Outcome>>>;

/// One expert of a request.
pub(super) struct Order {
    pub inventory: Arc<Inventory>,
    pub meters: Arc<Meters>,
    pub failure: Failure,
    pub expert: usize,
    /// Without one, the source is read.
    pub cell: Option<Arc<HostBuffer>>,
    /// The most that one job reads.
    pub read_size: usize,
}

/// A tray until it is filled.
struct Waiting {
    tray: Option<Tray>,
    window: Range<usize>,
    /// What it has got so far, if that takes several jobs.
    gathered: Vec<u8>,
    missing: usize,
}

pub(super) struct Fill {
    order: Arc<Order>,
    read: Read,
    trays: Vec<Arc<Mutex<Waiting>>>,
    /// Its window on the cell in which the expert stays, and whether it was filled.
    pub landing: Option<HostBuffer>,
    pub has_landed: bool,
    pub took: Duration,
}

impl Order {
    /// The jobs for all of the expert's `trays`, each with its slice of a `landing` cell.
    pub fn jobs(
        self,
        trays: impl Iterator<Item = Tray>,
        mut landing: Option<&mut HostBuffer>,
    ) -> Vec<Fill> {
        let wait = |tray: Tray| {
            let window = tray.offset()..tray.end();
            let (tray, missing) = (Some(tray), window.len());
            (
                window.clone(),
                Arc::new(Mutex::new(Waiting { tray, window, gathered: Vec::new(), missing })),
            )
        };
        let (windows, trays): (Vec<_>, Vec<_>) = trays.map(wait).unzip();
        let jobs = match self.cell {
            Some(_) => windows.clone(),
            None => {
                let image = 0..self.inventory.size(self.expert);
                self.inventory.reads(self.expert, image, self.read_size)
            }
        };
        let order = Arc::new(self);
        let job = |window: Range<usize>| {
            let first = windows.partition_point(|tray| tray.end <= window.start);
            let end = windows.partition_point(|tray| tray.start < window.end);
            Fill {
                order: order.clone(),
                trays: trays[first..end].into(),
                landing: landing.as_mut().map(|cell| split(cell, window.len())),
                read: Read::new(&order.inventory, order.expert, window, Reading::Miss),
                has_landed: false,
                took: Duration::ZERO,
            }
        };
        jobs.into_iter().map(job).collect()
    }
}

impl Job for Fill {
    fn run(&mut self, buffers: &Buffers) -> Result<()> {
        let started = Instant::now();
        if !self.is_wanted() {
            return Ok(());
        }
        let outcome = match &self.order.cell {
            Some(cell) => self.hand_over(Some(&cell[self.read.window.clone()])),
            None => self.read_and_hand_over(buffers),
        };
        self.took = self.read.in_flight + started.elapsed();
        outcome
    }

    fn miss(&mut self) -> Option<(&mut Read, Option<&mut HostBuffer>)> {
        (self.reads_source() && self.is_wanted()).then_some((&mut self.read, None))
    }
}

impl Fill {
    pub fn reads_source(&self) -> bool {
        self.order.cell.is_none()
    }

    fn is_wanted(&self) -> bool {
        self.trays[0].lock().tray.as_ref().is_some_and(Tray::is_wanted)
    }

    fn read_and_hand_over(&mut self, buffers: &Buffers) -> Result<()> {
        let bytes = match panic::catch_unwind(AssertUnwindSafe(|| self.read.borrow(buffers))) {
            Ok(Ok(bytes)) => bytes,
            failed => {
                self.order.failure.lock().get_or_insert(failed.map(|read| read.map(drop)));
                return self.hand_over(None);
            }
        };
        let outcome = self.hand_over(Some(bytes.as_ref()));
        if let Some(landing) = &mut self.landing {
            landing.copy_from_slice(bytes.as_ref());
            self.has_landed = true;
        }
        outcome
    }

    /// Without `bytes`, it tells the kernel that they will not come.
    fn hand_over(&self, bytes: Option<&[u8]>) -> Result<()> {
        let own = &self.read.window;
        for waiting in &self.trays {
            let Waiting { tray, window, gathered, missing } = &mut *waiting.lock();
            let ours = window.start.max(own.start)..window.end.min(own.end);
            let mut whole = bytes.map(|it| &it[ours.start - own.start..][..ours.len()]);
            *missing -= ours.len();
            if let Some(part) = whole.filter(|_| ours != *window) {
                gathered.resize(window.len(), 0);
                gathered[ours.start - window.start..][..part.len()].copy_from_slice(part);
                whole = Some(gathered);
            }
            let write = |into: &mut [u8]| {
                into.copy_from_slice(whole.ok_or(Error::Cancelled)?);
                self.order.meters.staged_bytes.add(into.len() as u64);
                Ok::<_, Error>(())
            };
            tray.take_if(|_| *missing == 0 || whole.is_none())
                .map_or(Ok(()), |it| it.fill(write))?;
        }
        Ok(())
    }
}
