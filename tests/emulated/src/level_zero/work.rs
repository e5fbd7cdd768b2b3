//! Immediate command lists and events. The driver keeps nothing alive for pending work, and
//! commands have no order between barriers.

use std::{collections::BTreeSet, mem, slice, sync::Arc};

use hostpin_hal::{Fence, kernel::Launch};

use super::{Struct, code, devices::GROUPS};
use crate::gpu::{Fault, Gpu, Outcome, require};

pub struct List {
    stream: usize,
    pub computes: bool,
    /// The commands since the last full barrier.
    unordered: Vec<Command>,
}

pub enum Command {
    /// `[to, from, len]`.
    Copy([usize; 3]),
    Zero {
        to: usize,
        len: usize,
    },
    Launch(Launch),
}

pub struct Pool {
    size: u32,
    taken: BTreeSet<u32>,
}

pub struct Event {
    pool: usize,
    index: u32,
    signal: Option<Arc<dyn Fence>>,
    /// The points at which lists wait for it.
    waits: Vec<Arc<dyn Fence>>,
}

impl Event {
    fn signal(&self) -> Outcome<&Arc<dyn Fence>> {
        self.signal.as_ref().ok_or(Fault::Breach("nothing will signal the event".into()))
    }

    fn reset(&mut self) -> Outcome {
        let mut uses = self.signal.take().into_iter().chain(mem::take(&mut self.waits));
        uses.try_for_each(|fence| require(fence.is_done()?, "a list still uses the event"))
    }
}

impl Gpu {
    /// Hands a list's unordered commands to the simulator, last first.
    fn flush(&mut self, list: usize) -> Outcome<usize> {
        let List { stream, unordered, .. } = self.level_zero.lists.get(list)?;
        let stream = *stream;
        for command in mem::take(unordered).into_iter().rev() {
            match command {
                Command::Zero { to, len } => self.fill(stream, to, 0, len)?,
                // SAFETY: whoever appended the copy keeps its memory until a later event.
                Command::Copy(copy) => unsafe { self.copy(stream, &[copy]) }?,
                // SAFETY: the simulator checks every access of a kernel.
                Command::Launch(launch) => unsafe { self.streams.get(stream)?.launch(&launch) }?,
            }
        }
        Ok(stream)
    }

    /// Lets the simulator see every pending command, before memory is freed under one.
    pub(super) fn flush_all(&mut self) -> Outcome {
        let lists: Vec<_> = self.level_zero.lists.live.keys().copied().collect();
        lists.into_iter().try_for_each(|list| self.flush(list).map(drop))
    }

    /// Whether any list that can run kernels has work that is not over.
    pub(super) fn is_kernel_pending(&mut self) -> Outcome<bool> {
        self.flush_all()?;
        for list in self.level_zero.lists.live.values().filter(|list| list.computes) {
            if !self.streams.get(list.stream)?.record()?.is_done()? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn append(
        &mut self,
        list: usize,
        command: Command,
        signal: usize,
        waits: u32,
    ) -> Outcome {
        require(signal == 0 && waits == 0, "only a barrier's events are emulated")?;
        self.level_zero.lists.get(list)?.unordered.push(command);
        Ok(())
    }
}

face! { code, gpu;
    fn zeCommandListCreateImmediate(context: usize, device: usize, desc: Struct, list: *mut usize) {
        desc.typed(0xE)?;
        gpu.level_zero.contexts.get(context)?;
        gpu.ze_working(device)?;
        let ([group, index, _flags, mode], asynchronous) = (desc.get::<[u32; 4]>(16), 2);
        require((group as usize) < GROUPS.len() && index == 0, "there is no such engine")?;
        let computes = GROUPS[group as usize] & 1 != 0;
        // Only a list for kernels has a reason to be on the engine that the kernels need.
        require(!computes || !gpu.level_zero.modules.live.is_empty(), "not the copy engine")?;
        require(mode == asynchronous, "appends would block")?;
        let stream = gpu.create_stream()?;
        *list = gpu.level_zero.lists.add(List { stream, computes, unordered: Vec::new() })
    }
    fn zeCommandListDestroy(list: usize) {
        let stream = gpu.flush(list)?;
        require(gpu.streams.get(stream)?.record()?.is_done()?, "the list has work pending")?;
        gpu.streams.remove(stream)?;
        gpu.level_zero.lists.remove(list)?
    }
    fn zeCommandListIsImmediate(list: usize, answer: *mut u8) {
        gpu.level_zero.lists.get(list)?;
        *answer = 1
    }
    fn zeCommandListAppendMemoryCopy(
        list: usize, to: usize, from: usize, len: usize, signal: usize, count: u32, waits: usize
    ) {
        require(from != 0, "a null source")?;
        gpu.append(list, Command::Copy([to, from, len]), signal, count)?
    }
    fn zeCommandListAppendMemoryFill(
        list: usize, to: usize, pattern: *const u8, pattern_len: usize, len: usize,
        signal: usize, count: u32, waits: usize
    ) {
        require(pattern_len == 1 && *pattern == 0, "the pattern is not one zero byte")?;
        gpu.append(list, Command::Zero { to, len }, signal, count)?
    }
    // With events to wait for, a barrier does not wait for the commands before it.
    fn zeCommandListAppendBarrier(list: usize, signal: usize, count: u32, waits: *const usize) {
        let stream = if count == 0 { gpu.flush(list)? } else { gpu.level_zero.lists.get(list)?.stream };
        let queue = gpu.streams.get(stream)?;
        for &wait in if count == 0 { &[] } else { slice::from_raw_parts(waits, count as usize) } {
            let event = gpu.level_zero.events.get(wait)?;
            queue.wait_for(event.signal()?)?;
            event.waits.push(queue.record()?);
        }
        if signal != 0 {
            let earlier = gpu.level_zero.events.get(signal)?.signal.replace(queue.record()?);
            require(earlier.is_none(), "the event was not reset")?;
        }
    }

    fn zeEventPoolCreate(
        context: usize, desc: Struct, count: u32, devices: *const usize, pool: *mut usize
    ) {
        desc.typed(0x10)?;
        gpu.level_zero.contexts.get(context)?;
        (0..count as usize).try_for_each(|index| gpu.ze_working(*devices.add(index)))?;
        let [flags, size] = desc.get::<[u32; 2]>(16);
        require(flags & 1 != 0, "the pool is not visible to the host")?;
        *pool = gpu.level_zero.pools.add(Pool { size, taken: BTreeSet::new() })
    }
    fn zeEventPoolDestroy(pool: usize) {
        require(gpu.level_zero.pools.get(pool)?.taken.is_empty(), "the pool has events")?;
        gpu.level_zero.pools.remove(pool)?
    }
    fn zeEventCreate(pool: usize, desc: Struct, event: *mut usize) {
        desc.typed(0x11)?;
        let ([index, signal_scope], host) = (desc.get::<[u32; 2]>(16), 4);
        require(signal_scope & host != 0, "the host might not see the copies before the signal")?;
        let Pool { size, taken } = gpu.level_zero.pools.get(pool)?;
        require(index < *size && taken.insert(index), "the index is taken or outside the pool")?;
        *event = gpu.level_zero.events.add(Event { pool, index, signal: None, waits: Vec::new() })
    }
    fn zeEventDestroy(handle: usize) {
        let event = gpu.level_zero.events.get(handle)?;
        event.reset()?;
        gpu.level_zero.pools.get(event.pool)?.taken.remove(&event.index);
        gpu.level_zero.events.remove(handle)?
    }
    fn zeEventHostReset(event: usize) { gpu.level_zero.events.get(event)?.reset()? }
    fn zeEventQueryStatus(event: usize) {
        gpu.level_zero.events.get(event)?.signal()?.is_done()?.then_some(()).ok_or(Fault::NotReady)?
    }
}
