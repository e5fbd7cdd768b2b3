//! Cutting device memory anew.

use std::{collections::BTreeMap, ops::Range};

use super::DeviceBuffer;
use crate::{Error, Result};

/// Where the bytes of a [composed](DeviceBuffer::compose) buffer lie.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Offsets in the buffer, in rising order, each with the addresses that follow it.
    pub ranges: Vec<(usize, Range<u64>)>,
    /// The buffer's length.
    pub len: usize,
}

/// The memory of some buffers of one backend, from which buffers of other shapes are taken.
#[derive(Default)]
pub struct DevicePool {
    /// By address. Each is one range, and neighbours of one allocation are joined.
    free: BTreeMap<u64, DeviceBuffer>,
}

impl DevicePool {
    /// Adds all memory of `buffer`.
    pub fn put(&mut self, buffer: DeviceBuffer) {
        for mut range in buffer.into_ranges().filter(|range| !range.is_empty()) {
            if let Some(next) = self.free.remove(&end_of(&range))
                && let Err(next) = range.join(next)
            {
                self.insert(next);
            }
            let before = self.free.range_mut(..range.address()).next_back();
            let unjoined = match before {
                Some((_, before)) => before.join(range).err(),
                None => Some(range),
            };
            if let Some(range) = unjoined {
                self.insert(range);
            }
        }
    }

    /// Takes the buffer of this `shape`. If the pool lacks some of its memory, it stays as it was.
    pub fn take(&mut self, shape: &Shape) -> Result<DeviceBuffer> {
        let mut parts = Vec::new();
        for (offset, addresses) in &shape.ranges {
            let mut start = addresses.start;
            while start < addresses.end {
                let Some(part) = self.take_from(start..addresses.end) else {
                    for (_, part) in parts {
                        self.put(part);
                    }
                    return Err(Error::Invalid(format!(
                        "the address {start:#x} is not in the pool"
                    )));
                };
                let part_offset = offset + (start - addresses.start) as usize;
                start = end_of(&part);
                parts.push((part_offset, part));
            }
        }
        DeviceBuffer::compose(parts, shape.len)
    }

    /// Takes the start of `addresses`, as far as it lies in one allocation.
    fn take_from(&mut self, addresses: Range<u64>) -> Option<DeviceBuffer> {
        let before = self.free.range(..=addresses.start).next_back();
        let (&start, _) = before.filter(|(_, range)| end_of(range) > addresses.start)?;
        let mut rest = self.free.remove(&start)?;
        let front = rest.split_front((addresses.start - start) as usize).ok()?;
        let taken = rest.split_front(rest.len().min((addresses.end - addresses.start) as usize));
        self.insert(front);
        self.insert(rest);
        taken.ok()
    }

    fn insert(&mut self, range: DeviceBuffer) {
        if !range.is_empty() {
            self.free.insert(range.address(), range);
        }
    }
}

fn end_of(range: &DeviceBuffer) -> u64 {
    range.address() + range.len() as u64
}
