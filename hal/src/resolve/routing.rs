//! An engine's two arrays on the device.

use std::sync::Arc;

use crate::{Error, Hold, HostBuffer, Queue, RawCopy, Result, Timeline, kernel::abi};

const MAX_COUNT: usize = 1 << 24;

/// The size of the signed integers that hold ids and slot numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IdWidth {
    /// `i32`.
    Bits32,
    /// `i64`, as PyTorch's `topk` gives.
    Bits64,
}

impl IdWidth {
    /// The bytes of one.
    pub fn bytes(self) -> usize {
        match self {
            Self::Bits32 => 4,
            Self::Bits64 => 8,
        }
    }

    pub(crate) fn encode(self, numbers: impl Iterator<Item = i64>, into: &mut [u8]) {
        for (bytes, number) in into.chunks_exact_mut(self.bytes()).zip(numbers) {
            match self {
                Self::Bits32 => bytes.copy_from_slice(&(number as i32).to_ne_bytes()),
                Self::Bits64 => bytes.copy_from_slice(&number.to_ne_bytes()),
            }
        }
    }

    pub(crate) fn decode(self, bytes: &[u8]) -> Vec<i64> {
        match self {
            Self::Bits32 => {
                bytes.as_chunks().0.iter().map(|&it| i32::from_ne_bytes(it).into()).collect()
            }
            Self::Bits64 => bytes.as_chunks().0.iter().map(|&it| i64::from_ne_bytes(it)).collect(),
        }
    }
}

/// Where a layer's expert ids are on the device, and where their slot numbers go.
///
/// Ids may repeat. The id -1 is padding, and its slot is -1.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub(super) ids: u64,
    pub(super) slots: u64,
    pub(super) count: usize,
    pub(super) width: IdWidth,
}

impl Routing {
    /// Two arrays of `count` integers, up to 2^24, that are aligned and do not overlap.
    ///
    /// # Safety
    ///
    /// Both are memory of the device on which they are resolved. While work that resolves them is
    /// pending, a launch of a graph too, they stay allocated, no other stream writes either, and
    /// what resolves them stays alive. During a step, such a graph is launched only on the step's
    /// stream, and runs its resolves one after another.
    pub unsafe fn new(ids: u64, slots: u64, count: usize, width: IdWidth) -> Result<Self> {
        let size = width.bytes() as u64;
        let cause = if count > MAX_COUNT {
            format!("{count} ids are more than the {MAX_COUNT} that one call resolves")
        } else if count > 0 && (ids == 0 || slots == 0) {
            "the address of the ids or of the slots is null".into()
        } else if !(ids | slots).is_multiple_of(size) {
            format!("the ids and the slots must be aligned to {size} bytes")
        } else if ids.abs_diff(slots) < count as u64 * size {
            "the ids and the slots overlap".into()
        } else {
            return Ok(Self { ids, slots, count, width });
        };
        Err(Error::Invalid(cause))
    }

    /// The answer to a resolve that is not captured, and not on the stream of an open step.
    pub fn outside_step() -> Error {
        Error::Invalid("a resolve must be captured, or in a step and on that step's stream".into())
    }

    /// Waits for the work on `timeline`, and brings the ids to the host. Padding is `None`.
    pub fn read_ids(
        &self,
        queue: &Queue,
        timeline: &Arc<dyn Timeline>,
    ) -> Result<Vec<Option<i64>>> {
        timeline.check_not_capturing()?;
        if self.count == 0 {
            return Ok(Vec::new());
        }
        queue.timeline().wait_for(&timeline.record()?)?;
        let buffer = Arc::new(HostBuffer::map(self.count * self.width.bytes(), false)?);
        let copy = RawCopy::new(buffer.start(), self.ids, buffer.size());
        // SAFETY: `new` vouches for the ids, and nothing looks at the buffer until that is over.
        let enqueued = unsafe { queue.raw().download(&[copy]) };
        enqueued.and(Hold::new(queue.timeline().clone(), vec![buffer.clone()]).wait())?;
        let ids = self.width.decode(&buffer);
        Ok(ids.into_iter().map(|id| (id != abi::PADDING.into()).then_some(id)).collect())
    }

    /// Sends a slot for each id, and waits for that. Padding is `None`.
    pub fn write_slots(&self, queue: &Queue, slots: &[Option<u32>]) -> Result<()> {
        if slots.len() != self.count {
            return Err(Error::Invalid(format!("{} slots for {} ids", slots.len(), self.count)));
        } else if self.count == 0 {
            return Ok(());
        }
        let mut buffer = HostBuffer::map(self.count * self.width.bytes(), false)?;
        let numbers = slots.iter().map(|slot| slot.map_or(abi::PADDING.into(), i64::from));
        self.width.encode(numbers, &mut buffer);
        let copy = RawCopy::new(buffer.start(), self.slots, buffer.size());
        // SAFETY: `new` vouches for the slots, and the hold keeps the buffer.
        let enqueued = unsafe { queue.raw().upload(&[copy]) };
        enqueued.and(Hold::new(queue.timeline().clone(), vec![Arc::new(buffer)]).wait())
    }
}
