//! Checks that the right bytes arrive.

use std::sync::Arc;

use super::rig::{Rig, Verdict, ensure, optional, pattern, same};
use crate::{
    Access, CopyOp, DeviceBuffer, DevicePool, DeviceSpace, Filler, Hold, HostBuffer, Queue,
    RawCopy, Region, Registration, Shape, SharedPages, Transfer, os,
};

/// Drivers take other paths for tiny copies and for large ones.
const LENGTHS: [usize; 3] = [1, 4099, (2 << 20) + 3];

fn round_trip(rig: &Rig, mut source: HostBuffer, target: HostBuffer) -> Verdict {
    let bytes = pattern(source.len(), source.len());
    source.copy_from_slice(&bytes);
    same(&rig.download(rig.upload(&Arc::new(source))?.finish()?, target)?, &bytes)
}

pub(super) fn allocated(rig: &Rig) -> Verdict {
    let zeros = |len| rig.pinned(&vec![0; len]);
    LENGTHS.into_iter().try_for_each(|len| round_trip(rig, zeros(len)?, zeros(len)?))
}

pub(super) fn pageable(rig: &Rig) -> Verdict {
    let zeros = |len| HostBuffer::map(len, false);
    LENGTHS.into_iter().try_for_each(|len| round_trip(rig, zeros(len)?, zeros(len)?))
}

/// Adjacent on both sides, to catch a backend that merges copies across chunks.
pub(super) fn registered(rig: &Rig) -> Verdict {
    rig.needs_registering(Access::ReadWrite)?;
    let len = 4 * os::page_size();
    let bytes = pattern(1, 2 * len);
    let mut pages = HostBuffer::map(4 * len, false)?;
    pages[..2 * len].copy_from_slice(&bytes);
    let mut register = |len| pages.register_front(&rig.allocator, len);
    let sources = [Arc::new(register(len)?), Arc::new(register(len)?)];
    let mut device = DeviceBuffer::allocate(&rig.backend, 2 * len)?;
    let mut slots = [device.split_front(len)?, device].map(Transfer::new);
    let target = register(2 * len)?;
    rig.queue.upload(sources.iter().zip(&mut slots).map(|(from, to)| CopyOp::new(from, to)))?;
    same(&rig.download(join(slots)?, target)?, &bytes)
}

pub(super) fn writable_in_place(rig: &Rig) -> Verdict {
    in_place(rig, Access::ReadWrite)
}

pub(super) fn read_only_in_place(rig: &Rig) -> Verdict {
    in_place(rig, Access::ReadOnly)
}

/// Two chunks that are as close, and as badly aligned, as the policy allows.
fn in_place(rig: &Rig, access: Access) -> Verdict {
    rig.needs_registering(access)?;
    let granule = rig.allocator.policy().granule;
    let (skipped, len) =
        (32_usize.next_multiple_of(granule), 70_000_usize.next_multiple_of(granule));
    let mut pages = HostBuffer::map(skipped + 2 * len, false)?;
    pages.copy_from_slice(&pattern(1, skipped + 2 * len));
    pages.split_front(skipped)?;
    let blocks = [pages.split_front(len)?, pages].map(Arc::new);
    let pin = |block: &Arc<HostBuffer>| {
        Registration::new(&rig.allocator, vec![Region::of(block.clone(), access)])
    };
    let _pins = [pin(&blocks[0])?, pin(&blocks[1])?];
    blocks.iter().try_for_each(|block| rig.expect(rig.upload(block)?.finish()?, block))
}

pub(super) fn exact_ranges(rig: &Rig) -> Verdict {
    let (mut expected, patch) = (pattern(1, 1000), pattern(2, 500));
    let mut slot = rig.upload(&Arc::new(rig.pinned(&expected)?))?;
    rig.queue
        .upload([CopyOp::new(&Arc::new(rig.pinned(&patch)?), &mut slot).at(101).only(0..333)])?;
    expected[101..434].copy_from_slice(&patch[..333]);

    let mut around = pattern(3, 2000);
    let mut target = Transfer::new(rig.pinned(&around)?);
    rig.queue.download([CopyOp::new(&Arc::new(slot.finish()?), &mut target).at(7).only(0..999)])?;
    around[7..1006].copy_from_slice(&expected[..999]);
    same(target.wait()?, &around)
}

pub(super) fn large_batch(rig: &Rig) -> Verdict {
    let lengths = 1..=300;
    let bytes = pattern(1, lengths.clone().sum());
    let mut host = rig.pinned(&bytes)?;
    let mut device = DeviceBuffer::allocate(&rig.backend, bytes.len())?;
    let (mut sources, mut slots) = (Vec::new(), Vec::new());
    for len in lengths {
        sources.push(Arc::new(host.split_front(len)?));
        slots.push(Transfer::new(device.split_front(len)?));
    }
    let copies = sources.iter().zip(&mut slots).map(|(from, to)| CopyOp::new(from, to));
    rig.queue.upload(copies.rev())?;

    let mut host = rig.pinned(&vec![0; bytes.len()])?;
    let (mut filled, mut targets) = (Vec::new(), Vec::new());
    for (slot, source) in slots.into_iter().zip(&sources) {
        filled.push(Arc::new(slot.finish()?));
        targets.push(Transfer::new(host.split_front(source.len())?));
    }
    rig.queue.download(filled.iter().zip(&mut targets).map(|(from, to)| CopyOp::new(from, to)))?;
    targets.iter_mut().zip(&sources).try_for_each(|(target, source)| same(target.wait()?, source))
}

pub(super) fn zeroing(rig: &Rig) -> Verdict {
    let mut expected = pattern(1, 10_000);
    let mut device = rig.upload(&Arc::new(rig.pinned(&expected)?))?.finish()?;
    let mut thirds = [device.split_front(3)?, device.split_front(9001)?, device].map(Transfer::new);
    rig.queue.zero(&mut thirds[1])?;
    expected[3..9004].fill(0);
    rig.expect(join(thirds)?, &expected)
}

pub(super) fn write_back(rig: &Rig) -> Verdict {
    let [old, new] = [1, 2].map(|seed| pattern(seed, 300_001));
    let mut slot = rig.upload(&Arc::new(rig.pinned(&old)?))?;
    let mut cell = Transfer::new(rig.pinned(&vec![0; old.len()])?);
    let downloads = Queue::new(&rig.backend)?;
    downloads.write_back([(&mut slot, &mut cell, old.len())])?;
    rig.queue.upload([CopyOp::new(&Arc::new(rig.pinned(&new)?), &mut slot)])?;
    rig.expect(slot.finish()?, &new)?;
    same(cell.wait()?, &old)
}

/// The target is one allocation whose thirds are in another order.
pub(super) fn within_device(rig: &Rig) -> Verdict {
    let [old, new] = [1, 2].map(|seed| pattern(seed, 300_002));
    let mut source = rig.upload(&Arc::new(rig.pinned(&old)?))?;
    let (memory, mut pool) =
        (DeviceBuffer::allocate(&rig.backend, 300_000)?, DevicePool::default());
    let (whole, start) = (memory.shape(), memory.address());
    pool.put(memory);
    let thirds = [2, 0, 1].map(|third| start + third * 100_000..start + (third + 1) * 100_000);
    let ranges = (0..).step_by(100_000).zip(thirds).collect();
    let mut target = Transfer::new(pool.take(&Shape { ranges, len: 300_000 })?);
    ensure(pool.take(&whole).is_err(), "memory was taken twice")?;

    optional(Queue::new(&rig.backend)?.copy_within([(&mut source, 1, &mut target)]))?;
    rig.queue.upload([CopyOp::new(&Arc::new(rig.pinned(&new)?), &mut source)])?;
    rig.expect(source.finish()?, &new)?;
    pool.put(target.finish()?);
    rig.expect(pool.take(&whole)?, &[&old[100_001..300_001], &old[1..100_001]].concat())
}

pub(super) fn mapped_pages(rig: &Rig) -> Verdict {
    let page = optional(rig.backend.device_page_size())?;
    let mut space = DeviceSpace::reserve(&rig.backend, 4 * page)?;
    let fill = |buffer: DeviceBuffer, seed: usize| -> Verdict<(DeviceBuffer, Vec<u8>)> {
        let bytes = pattern(seed, buffer.len());
        let mut slot = Transfer::new(buffer);
        rig.queue.upload([CopyOp::new(&Arc::new(rig.pinned(&bytes)?), &mut slot)])?;
        Ok((slot.finish()?, bytes))
    };
    let (first, bytes) = fill(space.extend(page + 256)?, 0)?;
    // Each of these begins in a page of the first, and runs on into pages of its own.
    for seed in 1..3 {
        let (next, bytes) = fill(space.extend(seed * page)?, seed)?;
        ensure(next.address() == space.address() + first.len() as u64, "an address changed")?;
        rig.expect(next, &bytes)?;
    }
    rig.expect(first, &bytes)
}

pub(super) fn shared_pages(rig: &Rig) -> Verdict {
    let page = optional(rig.backend.device_page_size())?;
    let filler = optional(Filler::new(&rig.queue, 0))?;
    let pages = [SharedPages::new(&rig.queue, page)?, SharedPages::new(&rig.queue, page)?];
    let mut spaces = Vec::new();
    let mut buffers = Vec::new();
    for first_page in [0, 1] {
        let mut space = DeviceSpace::reserve(&rig.backend, 5 * page)?;
        space.fill(&filler)?;
        space.skip_to(first_page * page + 256);
        buffers.push(space.extend_shared(page, &mut pages.iter())?);
        spaces.push(space);
    }
    let bytes = pattern(1, page);
    let mut written = Transfer::new(buffers.remove(0));
    rig.queue.upload([CopyOp::new(&Arc::new(rig.pinned(&bytes)?), &mut written)])?.wait()?;
    rig.expect(buffers.remove(0), &bytes)?;

    // The shared pages of the second space have gone with its buffer.
    let read = rig.pinned(&pattern(2, 5 * page))?;
    let copy = RawCopy::new(read.start(), spaces[1].address(), read.len());
    // SAFETY: every page of the space is mapped, and the hold has the host's memory.
    let enqueued = unsafe { rig.queue.raw().download(&[copy]) };
    enqueued.and(Hold::new(rig.queue.timeline().clone(), vec![read.chunk()]).wait())?;
    same(&read, &vec![0; 5 * page])
}

/// Waits for consecutive pieces of one allocation, and makes them one buffer again.
fn join<const N: usize>(pieces: [Transfer<DeviceBuffer>; N]) -> Verdict<DeviceBuffer> {
    let pieces = pieces.into_iter().map(Transfer::finish).collect::<Result<Vec<_>, _>>()?;
    let whole = pieces.into_iter().reduce(|mut whole, next| {
        assert!(whole.join(next).is_ok(), "the pieces were split in this order");
        whole
    });
    Ok(whole.expect("there is a piece"))
}
