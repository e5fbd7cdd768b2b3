//! What the checks share.

use std::sync::Arc;

use super::Outcome;
use crate::{
    Access, Backend, CopyOp, DeviceBuffer, Error, HostBuffer, HostPinAllocator, Queue, Region,
    Registration, Result, Transfer, os,
};

/// Why a check did not pass.
pub(super) struct Stop(pub Outcome);

pub(super) type Verdict<T = ()> = Result<T, Stop>;

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self(Outcome::Failed(error.to_string()))
    }
}

pub(super) fn ensure(holds: bool, otherwise: &str) -> Verdict {
    if holds { Ok(()) } else { Err(Stop(Outcome::Failed(otherwise.into()))) }
}

/// Only through this does `Unsupported` skip a check: anywhere else it is a failure.
pub(super) fn optional<T>(result: Result<T>) -> Verdict<T> {
    result.map_err(|error| match error {
        Error::Unsupported(_) => Stop(Outcome::Skipped(error.to_string())),
        _ => error.into(),
    })
}

pub(super) fn same(found: &[u8], expected: &[u8]) -> Verdict {
    if found == expected {
        return Ok(());
    }
    let at = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
    ensure(false, &format!("byte {at} of {} is wrong", expected.len()))
}

/// Bytes that are never zero, and repeat only every 251: out of step with any power of two.
pub(super) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..len.min(251)).map(|at| ((at + seed * 37) % 251 + 1) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

pub(super) struct Rig {
    pub backend: Arc<dyn Backend>,
    pub allocator: Arc<dyn HostPinAllocator>,
    pub queue: Queue,
}

impl Rig {
    pub fn new(backend: &Arc<dyn Backend>) -> Verdict<Self> {
        let queue = Queue::new(backend)?;
        Ok(Self { backend: backend.clone(), allocator: backend.clone(), queue })
    }

    /// Skips the check where the driver registers no memory of this kind. Some drivers say so with
    /// a refusal of even one page, while they still allocate.
    pub fn needs_registering(&self, access: Access) -> Verdict {
        let page = Region::of(Arc::new(HostBuffer::map(os::page_size(), false)?), access);
        match Registration::new(&self.allocator, vec![page]) {
            Err(error) if error.is_refusal() => {
                HostBuffer::allocate(&self.allocator, os::page_size())?;
                Err(Stop(Outcome::Skipped(format!("not even one page is registered: {error}"))))
            }
            answer => optional(answer).map(drop),
        }
    }

    pub fn pinned(&self, bytes: &[u8]) -> Verdict<HostBuffer> {
        let mut buffer = HostBuffer::allocate(&self.allocator, bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    pub fn slot(&self, len: usize) -> Verdict<Transfer<DeviceBuffer>> {
        Ok(Transfer::new(DeviceBuffer::allocate(&self.backend, len)?))
    }

    /// Device memory on its way to holding `source`.
    pub fn upload(&self, source: &Arc<HostBuffer>) -> Verdict<Transfer<DeviceBuffer>> {
        let mut slot = self.slot(source.len())?;
        self.queue.upload([CopyOp::new(source, &mut slot)])?;
        Ok(slot)
    }

    pub fn download(&self, source: DeviceBuffer, target: HostBuffer) -> Verdict<HostBuffer> {
        let mut target = Transfer::new(target);
        self.queue.download([CopyOp::new(&Arc::new(source), &mut target)])?;
        Ok(target.finish()?)
    }

    /// Reads device memory back and compares it.
    pub fn expect(&self, source: DeviceBuffer, expected: &[u8]) -> Verdict {
        same(&self.download(source, self.pinned(&vec![0; expected.len()])?)?, expected)
    }
}
