//! Device slots, allocated in segments because drivers limit one allocation too.

use std::sync::Arc;

use hostpin_hal::{Backend, DeviceBuffer, Queue, Transfer};

use crate::{Result, ladder::Ladder, pins::Ram};

/// Consecutive slots in one allocation.
pub(super) struct Segment {
    pub slots: Vec<DeviceBuffer>,
}

/// Allocates as long a prefix of slots of `sizes` as the driver grants, and writes them: under
/// WDDM memory is not taken until it is written. Where the device's memory is `ram`, no driver
/// refuses in time, so that must not run low either.
pub(super) fn allocate(
    backend: &Arc<dyn Backend>,
    queue: &Queue,
    sizes: &[usize],
    max_segment: u64,
    ram: Option<&Ram>,
) -> Result<Vec<Segment>> {
    let cap = max_segment.min(backend.info().max_allocation_bytes);
    let mut ladder = Ladder::new(cap.try_into().unwrap_or(usize::MAX), 0);
    let mut segments = Vec::new();
    while let Some(run) = ladder.next(sizes) {
        let Some(mut memory) = written(backend, queue, run.bytes, ram)? else {
            if ladder.step_down(&run) {
                continue;
            }
            break;
        };
        let slots = sizes[run.units.clone()].iter().map(|&size| memory.split_front(size));
        segments.push(Segment { slots: slots.collect::<Result<_, _>>()? });
        ladder.pass(&run);
    }
    Ok(segments)
}

/// Zeroed memory, unless there is no room for it.
fn written(
    backend: &Arc<dyn Backend>,
    queue: &Queue,
    bytes: usize,
    ram: Option<&Ram>,
) -> Result<Option<DeviceBuffer>> {
    let is_low = |bytes| ram.map_or(Ok(false), |ram| ram.is_low(bytes));
    if is_low(bytes)? {
        return Ok(None);
    }
    let mut memory = match DeviceBuffer::allocate(backend, bytes) {
        Err(error) if error.is_refusal() => return Ok(None),
        memory => Transfer::new(memory?),
    };
    queue.zero(&mut memory)?;
    let memory = memory.finish()?;
    // Another load may have counted on the same RAM meanwhile.
    Ok((!is_low(0)?).then_some(memory))
}
