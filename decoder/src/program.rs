//! The calls of one token, enqueued one by one or as a graph.

use std::{ops::Range, sync::Arc};

use expert_memory::{IdWidth, Result, Routing, Store};
use hostpin_hal::{
    self as hal, Graph, Queue, Timeline,
    kernel::{Arrays, Launch},
};

use crate::SlotArray;

/// The id of an entry that names no expert, and the slot that such an entry gets.
pub const PADDING: i64 = -1;

/// A list of calls on one stream, which is the same for every token.
///
/// The calls work on *entries* on the device. Each entry has an expert's id, that expert's slot,
/// and the sum of what the slot held.
pub struct Program {
    /// The first field, because dropping it waits for the stream.
    entries: Arrays,
    /// Stands for `calls` once they are captured.
    graph: Option<Box<dyn Graph>>,
    stream: Queue,
    calls: Vec<Call>,
}

enum Call {
    Resolve { store: Store, layer: u32, routing: Routing },
    Kernel(Launch),
}

impl Program {
    /// A program with `entries` entries and no calls yet.
    pub fn new(stream: &Queue, entries: usize, id_width: IdWidth) -> Result<Self> {
        let entries = Arrays::new(stream, entries, id_width)?;
        Ok(Self { entries, graph: None, stream: stream.clone(), calls: Vec::new() })
    }

    /// The stream's timeline.
    pub fn timeline(&self) -> &Arc<dyn Timeline> {
        self.stream.timeline()
    }

    /// The ids and slots of `entries`, as [`Store::resolve`] takes them.
    ///
    /// # Safety
    ///
    /// As for [`Routing::new`]. The routing is resolved only on this program's stream.
    pub unsafe fn routing(&self, entries: Range<usize>) -> Result<Routing> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.entries.routing(entries) }?)
    }

    /// Adds a call that turns the ids of `entries` into slots of `layer`'s bank.
    pub fn push_resolve(&mut self, store: &Store, layer: u32, entries: Range<usize>) -> Result<()> {
        // SAFETY: the program runs only on its stream, and keeps the entries and the store until
        // that stream is idle.
        let routing = unsafe { self.routing(entries) }?;
        self.calls.push(Call::Resolve { store: store.clone(), layer, routing });
        Ok(())
    }

    /// Adds a kernel for each of `arrays`, which adds the slots' bytes to the sums of `entries`.
    ///
    /// # Safety
    ///
    /// - The arrays stay allocated until the program is dropped.
    /// - Whenever the kernels run, the slot of each entry is in the arrays or is [`PADDING`].
    pub unsafe fn push_sums(&mut self, arrays: &[SlotArray], entries: Range<usize>) -> Result<()> {
        for &SlotArray { address, stride, bytes } in arrays {
            let launch = self.entries.digest(entries.clone(), address, stride, bytes)?;
            self.calls.push(Call::Kernel(launch));
        }
        Ok(())
    }

    /// Adds any kernel.
    ///
    /// # Safety
    ///
    /// All memory that the kernel names stays allocated until the program is dropped.
    pub unsafe fn push_kernel(&mut self, launch: Launch) {
        self.calls.push(Call::Kernel(launch));
    }

    /// Makes a graph of the calls, unless a store resolves by the host or the stream cannot capture.
    pub fn capture(&mut self) -> Result<()> {
        let is_by_host =
            |call: &Call| matches!(call, Call::Resolve { store, .. } if !store.can_capture());
        if self.calls.iter().any(is_by_host) {
            return Ok(());
        }
        match self.timeline().begin_capture() {
            Err(hal::Error::Unsupported(_)) => return Ok(()),
            begun => begun?,
        }
        let enqueued = self.enqueue();
        let graph = self.timeline().end_capture()?;
        enqueued?;
        self.graph = Some(graph);
        Ok(())
    }

    /// Whether [`enqueue`](Self::enqueue) is one launch of a graph.
    pub fn is_graph(&self) -> bool {
        self.graph.is_some()
    }

    /// Enqueues setting the entries' ids, with [`PADDING`] after them, and clearing the sums. An
    /// entry's slot equals its id until the id is resolved.
    pub fn set_ids(&mut self, ids: &[i64]) -> Result<()> {
        Ok(self.entries.set(ids)?)
    }

    /// Enqueues the calls.
    pub fn enqueue(&self) -> Result<()> {
        if let Some(graph) = &self.graph {
            // SAFETY: the promises made when the calls were added.
            return Ok(unsafe { graph.launch() }?);
        }
        for call in &self.calls {
            match call {
                Call::Resolve { store, layer, routing } => {
                    store.resolve(*layer, routing, self.timeline())?;
                }
                // SAFETY: the promise made when the kernel was added.
                Call::Kernel(launch) => unsafe { self.timeline().launch(launch) }?,
            }
        }
        Ok(())
    }

    /// Waits for the stream, and returns the slots and the sums of all entries.
    pub fn results(&mut self) -> Result<(Vec<i64>, Vec<u32>)> {
        Ok(self.entries.results()?)
    }
}
