//! A copy queue whose holds all retire, and whose bytes are counted.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use hostpin_hal::{self as hal, Backend, CopyOp, DeviceBuffer, Hold, HostBuffer, Queue, Transfer};

use super::retirement::Retirement;
use crate::Result;

/// A device slot that copies may be writing.
pub(super) type Target = Transfer<DeviceBuffer>;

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

    /// Uploads pinned cells in one batch.
    pub fn upload(&self, batch: &mut [(&Arc<HostBuffer>, &mut Target)]) -> Result<()> {
        let bytes = batch.iter().map(|(cell, _)| cell.len()).sum();
        let copies = batch.iter_mut().map(|(cell, slot)| CopyOp::new(cell, slot));
        let enqueued = self.queue.upload(copies);
        self.account(
            enqueued,
            batch.first().and_then(|(_, slot)| slot.last_write()),
            &self.uploaded,
            bytes,
        )
    }

    /// Uploads the first `len` bytes of a staging buffer to `offset` in `slot`.
    pub fn upload_piece(
        &self,
        piece: &Arc<HostBuffer>,
        len: usize,
        slot: &mut Target,
        offset: usize,
    ) -> Result<()> {
        let enqueued = self.queue.upload([CopyOp::new(piece, slot).first(len).at(offset)]);
        self.account(enqueued, slot.last_write(), &self.uploaded, len)?;
        self.staged.fetch_add(len as u64, Relaxed);
        Ok(())
    }

    pub fn download(
        &self,
        slot: &Arc<DeviceBuffer>,
        cell: &mut Transfer<HostBuffer>,
    ) -> Result<()> {
        let enqueued = self.queue.download([CopyOp::new(slot, cell)]);
        self.account(enqueued, cell.last_write(), &self.downloaded, slot.len())
    }

    /// A hold that passes once everything enqueued so far is over.
    pub fn mark(&self) -> Hold {
        let hold = Hold::new(self.queue.timeline().clone(), Vec::new());
        self.retirement.push(hold.clone());
        hold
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
