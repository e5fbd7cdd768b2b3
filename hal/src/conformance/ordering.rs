//! Checks of fences and the order of work.

use std::{
    panic,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use super::{
    Outcome,
    rig::{Rig, Stop, Verdict, ensure, pattern, same},
};
use crate::{CopyOp, DeviceBuffer, Fence, Hold, Queue, RawCopy, Result, Transfer};

/// Long enough that a real copy is still running when the next call is made.
const SLOW: usize = 4 << 20;

/// Through the raw queue, because the safe one puts a fence between any two calls.
pub(super) fn one_queue(rig: &Rig) -> Verdict {
    let (mut expected, tail) = (pattern(1, SLOW), pattern(2, 256));
    let (device, end) = (DeviceBuffer::allocate(&rig.backend, SLOW)?, SLOW - tail.len());
    let held = Arc::new((rig.pinned(&expected)?, rig.pinned(&tail)?, device));
    let (long, short, device) = &*held;
    let queue = rig.backend.create_queue()?;
    // SAFETY: the ranges lie in buffers that nothing else uses, and the hold keeps them.
    let enqueued = unsafe {
        (queue.upload(&[RawCopy::new(long.start(), device.address(), SLOW)]))
            .and(queue.upload(&[RawCopy::new(short.start(), device.address() + end as u64, 256)]))
            .and(queue.zero(device.address() + SLOW as u64 - 8, 8))
    };
    Hold::new(queue, vec![held.clone()]).wait().and(enqueued)?;
    expected[end..].copy_from_slice(&tail);
    expected[SLOW - 8..].fill(0);
    let (.., device) = Arc::into_inner(held).expect("the hold has let go");
    rig.expect(device, &expected)
}

/// Overwrites the end of a long copy with a short one on `second`, which must wait its turn.
fn overwrite(rig: &Rig, second: &Queue) -> Verdict {
    let (mut expected, tail) = (pattern(1, SLOW), pattern(2, 256));
    let patch = Arc::new(rig.pinned(&tail)?);
    let mut slot = rig.upload(&Arc::new(rig.pinned(&expected)?))?;
    second.upload([CopyOp::new(&patch, &mut slot).at(SLOW - tail.len())])?;
    expected[SLOW - tail.len()..].copy_from_slice(&tail);
    rig.expect(slot.finish()?, &expected)
}

pub(super) fn two_queues(rig: &Rig) -> Verdict {
    overwrite(rig, &Queue::new(&rig.backend)?)
}

struct Witness(AtomicBool);

// SAFETY: no work is ahead of this fence.
unsafe impl Fence for Witness {
    fn is_done(&self) -> Result<bool> {
        self.wait().map(|()| true)
    }

    fn wait(&self) -> Result<()> {
        self.0.store(true, Ordering::SeqCst);
        Ok(())
    }
}

pub(super) fn foreign_fence(rig: &Rig) -> Verdict {
    let witness = Arc::new(Witness(AtomicBool::new(false)));
    rig.queue.timeline().wait_for(&(witness.clone() as _))?;
    rig.queue.timeline().record()?.wait()?;
    ensure(witness.0.load(Ordering::SeqCst), "the fence was never asked")
}

pub(super) fn polling(rig: &Rig) -> Verdict {
    let bytes = pattern(1, SLOW);
    let source = Arc::new(rig.upload(&Arc::new(rig.pinned(&bytes)?))?.finish()?);
    let mut target = Transfer::new(rig.pinned(&vec![0; SLOW])?);
    rig.queue.download([CopyOp::new(&source, &mut target)])?;
    let start = Instant::now();
    while !target.poll()? {
        ensure(start.elapsed() < Duration::from_secs(30), "not done after 30 s")?;
        thread::sleep(start.elapsed() / 8);
    }
    // The end first, since a copy that is still running reaches it last.
    let verdict = same(&target.wait()?[SLOW - 64..], &bytes[SLOW - 64..]);
    let verdict = verdict.and(same(target.wait()?, &bytes));
    rig.queue.timeline().record()?.wait()?;
    verdict
}

/// More than a backend keeps in its pool, so that events are both made and reused.
pub(super) fn many_fences(rig: &Rig) -> Verdict {
    let timeline = rig.queue.timeline();
    let first = timeline.record()?;
    first.wait()?;
    for _ in 0..2 {
        let fences = (0..600).map(|_| timeline.record()).collect::<Result<Vec<_>>>()?;
        for fence in fences.iter().rev() {
            fence.wait()?;
            ensure(fence.is_done()?, "a fence is not done after its wait")?;
        }
        overwrite(rig, &rig.queue)?;
    }
    ensure(first.is_done()?, "a fence that had passed is pending again")
}

pub(super) fn threads(rig: &Rig) -> Verdict {
    let work = |thread: usize| {
        (0..8).try_for_each(|round| {
            let bytes = pattern(thread * 8 + round, 20_000);
            rig.expect(rig.upload(&Arc::new(rig.pinned(&bytes)?))?.finish()?, &bytes)
        })
    };
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for number in 0..4 {
            let started = thread::Builder::new().spawn_scoped(scope, move || work(number));
            let skip = |cause| Stop(Outcome::Skipped(format!("a thread cannot start: {cause}")));
            threads.push(started.map_err(skip)?);
        }
        for thread in threads {
            thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))?;
        }
        Ok(())
    })
}
