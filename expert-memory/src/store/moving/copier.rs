//! A copy queue whose holds all retire, and whose bytes are counted.

use std::{ops::Range, sync::Arc};

use hostpin_hal::{
    self as hal, Backend, CopyOp, DeviceBuffer, Hold, HostBuffer, Queue, Scattered, Transfer,
};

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
    pub(super) fn upload(&self, batch: &mut [Upload]) -> Result<Hold> {
        let enqueued = self.queue.upload(batch.iter_mut().map(|upload| {
            CopyOp::new(upload.from, upload.slot).only(upload.part.clone()).at(upload.offset)
        }));
        self.note(batch[0].slot, enqueued, batch.iter().map(|upload| upload.part.len()).sum())
    }

    /// The same for experts that lie in pieces.
    pub(super) fn gather(&self, batch: &mut [(&Arc<Scattered>, &mut Target)]) -> Result<Hold> {
        let enqueued = self.queue.gather(batch.iter_mut().map(|(from, slot)| (*from, &mut **slot)));
        self.note(batch[0].1, enqueued, batch.iter().map(|(from, _)| from.size()).sum())
    }

    fn note(&self, first: &Target, enqueued: hal::Result<Hold>, bytes: usize) -> Result<Hold> {
        // A failed copy leaves a hold too, found only in its destination.
        if let Some(write) = first.last_write() {
            self.retirement.push(write.clone(), Vec::new());
        }
        Ok(enqueued.inspect(|_| self.bytes.add(bytes as u64))?)
    }

    /// Passes when all that is enqueued so far is over, the rest of a failed batch too.
    pub(super) fn end(&self) -> Hold {
        Hold::new(self.queue.timeline().clone(), Vec::new())
    }
}
