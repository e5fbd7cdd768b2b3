//! The kernels, which are optional.

use std::sync::Arc;

use super::rig::{Rig, Verdict, ensure, optional, pattern};
use crate::{
    DeviceBuffer, HostBuffer, Queue,
    kernel::{self, Arrays, Launch},
    resolve::{IdWidth, self_test},
};

const SLOT: usize = 100_000;
const IDS: [i64; 4] = [2, -1, 0, 2];

pub(super) fn resolving(rig: &Rig) -> Verdict {
    let stream = optional(Queue::for_kernels(&rig.backend))?;
    let pin = |len| HostBuffer::allocate(&rig.allocator, len);
    let alias = pin(1)?.device_alias().ok_or(crate::Error::Unsupported("a device alias"));
    optional(alias)?;
    self_test::run(&stream, &pin)?;
    Ok(())
}

pub(super) fn in_order(rig: &Rig) -> Verdict {
    let mut scene = Scene::new(rig)?;
    // SAFETY: the scene has the memory, and waits for its stream.
    unsafe { scene.stream.timeline().launch(&scene.digest) }?;
    scene.expect_runs(1)
}

pub(super) fn graphs(rig: &Rig) -> Verdict {
    let mut scene = Scene::new(rig)?;
    let timeline = scene.stream.timeline().clone();
    optional(timeline.begin_capture())?;
    let is_noticed = timeline.check_not_capturing().is_err() && timeline.record().is_err();
    // SAFETY: the scene has the memory, and waits for its stream.
    let captured = unsafe { timeline.launch(&scene.digest) };
    let graph = timeline.end_capture()?;
    captured?;
    ensure(is_noticed, "a stream that is being captured does not say so")?;
    scene.expect_runs(0)?;
    // SAFETY: as above.
    unsafe { graph.launch().and(graph.launch()) }?;
    scene.expect_runs(2)
}

struct Scene {
    /// First, because dropping it waits for the stream.
    arrays: Arrays,
    stream: Queue,
    bytes: Vec<u8>,
    _bank: DeviceBuffer,
    digest: Launch,
}

impl Scene {
    fn new(rig: &Rig) -> Verdict<Self> {
        let (stream, bytes) = (optional(Queue::for_kernels(&rig.backend))?, pattern(0, 3 * SLOT));
        let bank = rig.upload(&Arc::new(rig.pinned(&bytes)?))?.finish()?;
        let mut arrays = Arrays::new(&stream, IDS.len(), IdWidth::Bits64)?;
        arrays.set(&IDS)?;
        let digest = arrays.digest(0..IDS.len(), bank.address(), SLOT, SLOT)?;
        Ok(Self { arrays, stream, bytes, _bank: bank, digest })
    }

    fn expect_runs(&mut self, runs: u32) -> Verdict {
        let slot = |id| usize::try_from(id).map_or(&[][..], |id| &self.bytes[id * SLOT..][..SLOT]);
        let expected = IDS.map(|id| kernel::digest(slot(id), 0).wrapping_mul(runs));
        ensure(self.arrays.results()?.1 == expected, &format!("the sums of {runs} runs are wrong"))
    }
}
