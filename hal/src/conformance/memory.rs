//! Checks of allocating and pinning.

use std::ops::Range;

use super::{
    copies,
    rig::{Rig, Verdict, ensure, optional, pattern, same},
};
use crate::{Access, DeviceBuffer, DeviceKind, Error, HostBuffer, os};

const LENGTHS: [usize; 4] = [1, 255, 4097, 300_001];

fn disjoint(starts: impl Iterator<Item = u64>) -> bool {
    let mut ranges: Vec<Range<u64>> =
        starts.zip(LENGTHS).map(|(start, len)| start..start.saturating_add(len as u64)).collect();
    ranges.sort_by_key(|range| range.start);
    ranges.windows(2).all(|pair| pair[0].end <= pair[1].start)
}

fn chunks(rig: &Rig) -> Verdict<Vec<HostBuffer>> {
    LENGTHS.iter().map(|&len| Ok(HostBuffer::allocate(&rig.allocator, len)?)).collect()
}

pub(super) fn figures(rig: &Rig) -> Verdict {
    let (policy, info) = (rig.backend.policy(), rig.backend.info());
    ensure(policy.max_chunk > 0 && policy.min_chunk > 0, "a chunk size is zero")?;
    ensure(!policy.remedy.is_empty(), "the policy has no remedy")?;
    ensure(!info.backend.is_empty() && !info.name.is_empty(), "a name is empty")?;
    ensure(info.total_bytes > 0 && info.max_allocation_bytes > 0, "the device has no memory")?;
    ensure(rig.backend.available_ram()? > 0, "no RAM is available")?;
    let free = rig.backend.free_vram()?;
    let plausible = info.kind != DeviceKind::Discrete || free.usable_bytes() <= info.total_bytes;
    ensure(plausible, "more VRAM is free than exists")
}

pub(super) fn pinned_chunks(rig: &Rig) -> Verdict {
    let mut chunks = chunks(rig)?;
    let starts = || chunks.iter().map(|chunk| chunk.start().addr().get());
    ensure(starts().all(|start| start.is_multiple_of(os::page_size())), "a chunk is unaligned")?;
    ensure(disjoint(starts().map(|start| start as u64)), "two chunks overlap")?;
    for (seed, chunk) in chunks.iter_mut().enumerate() {
        let bytes = pattern(seed, chunk.len());
        chunk.copy_from_slice(&bytes);
    }
    chunks.iter().enumerate().try_for_each(|(seed, chunk)| same(chunk, &pattern(seed, chunk.len())))
}

pub(super) fn registering(rig: &Rig) -> Verdict {
    rig.needs_registering(Access::ReadWrite)?;
    // A later mapping usually gets the address of the one before, which must be free to pin again.
    (0..3).try_for_each(|seed| {
        let bytes = pattern(seed, 2 * os::page_size());
        let mut pages = HostBuffer::map(bytes.len(), false)?;
        pages.copy_from_slice(&bytes);
        same(&pages.register_front(&rig.allocator, bytes.len())?, &bytes)
    })
}

pub(super) fn aliases(rig: &Rig) -> Verdict {
    let chunks = chunks(rig)?;
    let aliases: Option<Vec<u64>> = chunks.iter().map(HostBuffer::device_alias).collect();
    let aliases = optional(aliases.ok_or(Error::Unsupported("a device alias")))?;
    ensure(!aliases.contains(&0), "an alias is null")?;
    ensure(disjoint(aliases.into_iter()), "two aliases overlap")
}

pub(super) fn device_allocations(rig: &Rig) -> Verdict {
    let slots: Vec<_> = LENGTHS.iter().map(|&len| rig.slot(len)).collect::<Verdict<_>>()?;
    let starts = || slots.iter().map(|slot| slot.address());
    ensure(starts().all(|start| start != 0 && start % 256 == 0), "an address is unaligned")?;
    ensure(disjoint(starts()), "two allocations overlap")
}

/// A huge pin is not tried: a driver may start on it, and stall the host.
pub(super) fn refusal(rig: &Rig) -> Verdict {
    match DeviceBuffer::allocate(&rig.backend, usize::MAX >> 6 & !0xFFFF) {
        Err(error) if error.is_refusal() => copies::allocated(rig),
        Err(error) => Err(error.into()),
        Ok(_) => ensure(false, "it was granted"),
    }
}
