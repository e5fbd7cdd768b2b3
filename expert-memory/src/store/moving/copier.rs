//! A copy queue whose holds all retire, and whose bytes are counted.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use hostpin_hal::{self as hal, Backend, CopyOp, DeviceBuffer, Hold, HostBuffer, Queue, Transfer};

use super::{retirement::Retirement, spares::Spare};
use crate::Result;

/// A device slot that copies may be writing.
pub(super) type Target = Transfer<DeviceBuffer>;

/// The bytes `part` of `from`, on their way to `offset` in `slot`.
pub(super) struct Upload<'a> {
    pub from: &'a Arc<HostBuffer>,
    pub part: Range<usize>,
    pub slot: &'a mut Target,
    pub offset: usize,
}

pub(super) struct Link {
    pub queue: Queue,
    retirement: Arc<Retirement>,
    pub uploaded: AtomicU64,
    pub downloaded: AtomicU64,
    pub staged: AtomicU64,
}

impl Link {
    pub fn new(backend: &Arc<dyn Backend>, retirement: &Arc<Retirement>) -> Result<Self> {
        let (queue, retirement) = (Queue::new(backend)?, retirement.clone());
        Ok(Self { queue, retirement, uploaded: 0.into(), downloaded: 0.into(), staged: 0.into() })
    }

    /// Enqueues one batch of uploads, which is not empty.
    pub fn upload(&self, batch: &mut [Upload]) -> Result<()> {
        let bytes = batch.iter().map(|upload| upload.part.len()).sum();
        let enqueued = self.queue.upload(batch.iter_mut().map(|upload| {
            CopyOp::new(upload.from, upload.slot).only(upload.part.clone()).at(upload.offset)
        }));
        self.account(enqueued, batch[0].slot.last_write(), &self.uploaded, bytes)
    }

    /// Enqueues one batch of downloads, which is not empty.
    pub fn download(&self, batch: &mut [(&Arc<DeviceBuffer>, &mut Spare)]) -> Result<()> {
        let bytes = batch.iter().map(|(slot, _)| slot.len()).sum();
        let enqueued =
            self.queue.download(batch.iter_mut().map(|(slot, to)| CopyOp::new(slot, to)));
        self.account(enqueued, batch[0].1.last_write(), &self.downloaded, bytes)
    }

    /// A failed copy leaves a hold too, found only in its destination.
    fn account(
        &self,
        enqueued: hal::Result<Hold>,
        write: Option<&Hold>,
        counter: &AtomicU64,
        bytes: usize,
    ) -> Result<()> {
        if let Some(write) = write {
            self.retirement.push(write.clone());
        }
        enqueued?;
        counter.fetch_add(bytes as u64, Relaxed);
        Ok(())
    }
}
