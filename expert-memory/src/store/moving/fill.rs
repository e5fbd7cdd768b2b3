//! The job of the stager's threads: putting bytes of an expert where a device can read them.

use std::{
    mem,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use hostpin_hal::HostBuffer;

use super::Job;
use crate::{
    Result,
    inventory::{Inventory, Reading},
};

/// Fills the end of a buffer with a `window` on an expert's image.
pub(super) struct Fill {
    pub inventory: Arc<Inventory>,
    pub reading: Reading,
    pub expert: usize,
    /// Without one, the source is read.
    pub cell: Option<Arc<HostBuffer>>,
    pub window: Range<usize>,
    pub into: HostBuffer,
    /// That window on the cell in which the expert stays.
    pub landing: Option<HostBuffer>,
    pub took: Duration,
}

impl Job for Fill {
    fn run(&mut self) -> Result<()> {
        let Self { inventory, reading, expert, cell, window, into, landing, took } = self;
        let (started, skew) = (Instant::now(), into.len() - window.len());
        let into = &mut into[skew..];
        match cell {
            Some(cell) => into.copy_from_slice(&cell[window.clone()]),
            None => inventory.read(*expert, window.start, into, *reading)?,
        }
        landing.iter_mut().for_each(|landing| landing.copy_from_slice(into));
        *took = started.elapsed();
        Ok(())
    }

    fn waits(&self) -> bool {
        self.cell.is_none() && self.reading != Reading::Load
    }
}

/// The first `len` bytes of a buffer that has so many.
pub(in crate::store) fn split(buffer: &mut HostBuffer, len: usize) -> HostBuffer {
    buffer.split_front(len).expect("a buffer is cut into no more than it has")
}

/// Puts back all that was split off the front of `rest`, in the order in which it was.
pub(in crate::store) fn rejoin(
    rest: &mut HostBuffer,
    fronts: impl DoubleEndedIterator<Item = HostBuffer>,
) {
    for front in fronts.rev() {
        let back = mem::replace(rest, front);
        rest.join(back).ok().expect("the slices of a buffer come back in order");
    }
}
