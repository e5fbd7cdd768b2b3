//! The arrays that an engine would give to `resolve`, for self-tests, tests and benchmarks.

use std::{iter, ops::Range, sync::Arc};

use super::{Argument, Launch, abi};
use crate::{
    CopyOp, DeviceBuffer, Error, Hold, HostBuffer, Queue, Result, Transfer,
    resolve::{IdWidth, Routing},
};

/// What one block of a digest reads.
const DIGESTED_BYTES: usize = 32 << 10;
const MAX_BLOCKS: usize = 1 << 20;

/// Three arrays on the device: expert ids, their slots, and a sum of what each slot held.
///
/// Dropping it waits for its stream.
pub struct Arrays {
    stream: Queue,
    len: usize,
    width: IdWidth,
    memory: Transfer<DeviceBuffer>,
    /// What was last sent, and its upload.
    sent: Option<(Arc<HostBuffer>, Hold)>,
}

impl Arrays {
    /// Arrays of `len` entries, for work on `stream`.
    pub fn new(stream: &Queue, len: usize, width: IdWidth) -> Result<Self> {
        let bytes = len.saturating_mul(2 * width.bytes() + size_of::<u32>());
        let memory = Transfer::new(DeviceBuffer::allocate(stream.backend(), bytes)?);
        Ok(Self { stream: stream.clone(), len, width, memory, sent: None })
    }

    /// Enqueues setting the ids, with padding after them, and clearing the sums. Each slot is the
    /// id itself until that is resolved.
    pub fn set(&mut self, ids: &[i64]) -> Result<()> {
        if ids.len() > self.len {
            return Err(Error::Invalid(format!("{} ids for arrays of {}", ids.len(), self.len)));
        }
        let spent = self.sent.take().map(|(buffer, upload)| upload.wait().map(|()| buffer));
        let mut buffer = match spent.transpose()?.and_then(Arc::into_inner) {
            Some(buffer) => buffer,
            None => HostBuffer::map(self.memory.in_flight().len(), false)?,
        };
        let padded = ids.iter().copied().chain(iter::repeat(abi::PADDING.into())).take(self.len);
        self.width.encode(padded.clone().chain(padded), &mut buffer);
        let buffer = Arc::new(buffer);
        let upload = self.stream.upload([CopyOp::new(&buffer, &mut self.memory)])?;
        self.sent = Some((buffer, upload));
        Ok(())
    }

    /// A part of the ids and their slots.
    ///
    /// # Safety
    ///
    /// As for [`Routing::new`]. It is resolved on the arrays' stream.
    pub unsafe fn routing(&self, part: Range<usize>) -> Result<Routing> {
        let [ids, slots, _] = self.addresses(&part)?;
        // SAFETY: the caller's promise.
        unsafe { Routing::new(ids, slots, part.len(), self.width) }
    }

    /// A kernel that adds to a part of the sums the [`digest`](super::digest) of the first `size`
    /// bytes of each slot. Slot 0 is at `bank`, and the others `stride` apart.
    pub fn digest(
        &self,
        part: Range<usize>,
        bank: u64,
        stride: usize,
        size: usize,
    ) -> Result<Launch> {
        let ([_, slots, sums], count) = (self.addresses(&part)?, part.len());
        if !(1..=MAX_BLOCKS).contains(&count) {
            return Err(Error::Invalid(format!("a digest of {count} slots of {size} bytes")));
        }
        let blocks = size.div_ceil(DIGESTED_BYTES).clamp(1, MAX_BLOCKS / count) * count;
        let argument = Argument::Digest(abi::Digest {
            bank,
            stride: stride as u64,
            size: size as u64,
            slots,
            sums,
            count: count as u32,
            is_wide: (self.width == IdWidth::Bits64).into(),
        });
        Ok(Launch { argument, blocks: blocks as u32 })
    }

    /// Waits for the stream, and returns the slots and the sums.
    pub fn results(&mut self) -> Result<(Vec<i64>, Vec<u32>)> {
        let (all, each) = (self.memory.in_flight().len(), self.len * self.width.bytes());
        let mut bytes = Transfer::new(HostBuffer::map(all, false)?);
        self.stream.write_back([(&mut self.memory, &mut bytes, all)])?;
        let (slots, sums) = bytes.wait()?[each..].split_at(each);
        let sums = sums.as_chunks().0.iter().map(|&sum| u32::from_ne_bytes(sum));
        Ok((self.width.decode(slots), sums.collect()))
    }

    fn addresses(&self, part: &Range<usize>) -> Result<[u64; 3]> {
        if part.start > part.end || part.end > self.len {
            return Err(Error::Invalid(format!("entries {part:?} of arrays of {}", self.len)));
        }
        let (each, at) = (self.len * self.width.bytes(), part.start * self.width.bytes());
        let offsets = [at, each + at, 2 * each + part.start * size_of::<u32>()];
        Ok(offsets.map(|offset| self.memory.address() + offset as u64))
    }
}

impl Drop for Arrays {
    fn drop(&mut self) {
        self.memory.push(Hold::new(self.stream.timeline().clone(), Vec::new()));
    }
}
