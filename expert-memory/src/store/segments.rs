//! Device slots, allocated in segments because drivers limit one allocation too.

use std::sync::Arc;

use hostpin_hal::{Backend, DeviceBuffer, Queue, Transfer};

use crate::{Result, ladder::Ladder};

/// Consecutive slots in one allocation.
pub(super) struct Segment {
    pub slots: Vec<DeviceBuffer>,
}

/// Allocates as long a prefix of slots of `sizes` as the driver grants, and writes them: under
/// WDDM memory is not taken until it is written.
pub(super) fn allocate(
    backend: &Arc<dyn Backend>,
    queue: &Queue,
    sizes: &[usize],
    max_segment: u64,
) -> Result<Vec<Segment>> {
    let cap = max_segment.min(backend.info().max_allocation_bytes);
    let mut ladder = Ladder::new(cap.try_into().unwrap_or(usize::MAX), 0);
    let mut segments = Vec::new();
    while let Some(run) = ladder.next(sizes) {
        let mut memory = match DeviceBuffer::allocate(backend, run.bytes) {
            Ok(memory) => Transfer::new(memory),
            Err(error) if !error.is_refusal() => return Err(error.into()),
            Err(_) if ladder.step_down(&run) => continue,
            Err(_) => break,
        };
        queue.zero(&mut memory)?;
        let mut memory = memory.finish()?;
        let slots = sizes[run.units.clone()].iter().map(|&size| memory.split_front(size));
        segments.push(Segment { slots: slots.collect::<Result<_, _>>()? });
        ladder.pass(&run);
    }
    Ok(segments)
}
