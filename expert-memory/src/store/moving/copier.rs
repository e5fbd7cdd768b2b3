//! A copy queue whose holds all retire, and whose bytes are counted.

use std::{ops::Range, sync::Arc};

use hostpin_hal::{Backend, CopyOp, DeviceBuffer, Hold, HostBuffer, Queue, Transfer};

use super::Retirement;
use crate::{Result, store::stats::Meter};

/// A device slot that copies may be using.
pub(super) type Target = Transfer<DeviceBuffer>;

/// The bytes `part` of `from`, on their way to `offset` in `slot`.
pub(super) struct Upload<'a> {
    pub from: &'a Arc<HostBuffer>,
    pub part: Range<usize>,
    pub slot: &'a mut Target,
    pub offset: usize,
}

pub(in crate::store) struct Copier {
    pub queue: Queue,
    pub bytes: Meter,
    retirement: Arc<Retirement>,
}

impl Copier {
    pub fn new(backend: &Arc<dyn Backend>, retirement: &Arc<Retirement>) -> Result<Self> {
        Ok(Self {
            queue: Queue::new(backend)?,
            bytes: Meter::default(),
            retirement: retirement.clone(),
        })
    }

    /// Enqueues one batch of uploads, which is not empty.
    pub(super) fn upload(&self, batch: &mut [Upload]) -> Result<()> {
        let enqueued = self.queue.upload(batch.iter_mut().map(|upload| {
            CopyOp::new(upload.from, upload.slot).only(upload.part.clone()).at(upload.offset)
        }));
        // A failed copy leaves a hold too, found only in its destination.
        if let Some(write) = batch[0].slot.last_write() {
            self.retirement.push(write.clone(), Vec::new());
        }
        enqueued?;
        self.bytes.add(batch.iter().map(|upload| upload.part.len() as u64).sum());
        Ok(())
    }

    /// Passes when all that is enqueued so far is over, the rest of a failed batch too.
    pub(super) fn end(&self) -> Hold {
        Hold::new(self.queue.timeline().clone(), Vec::new())
    }
}
