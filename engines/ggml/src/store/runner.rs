//! Running pieces of a graph on ggml's stream, in order with the store's.
//!
//! ggml shows no stream, but its events are the driver's. Two of them order its stream with ours,
//! and during a capture they draw it into our graph.

use std::{ptr, sync::Arc};

use anyhow::{Result, ensure};
use expert_memory::{BankPart, IdWidth, Routing};
use hostpin_hal::{Backend, DeviceKind, HostTimeline, Queue, Timeline};

use super::{
    Gpu,
    gpu::Scratch,
    pieces::{Graph, Piece, Product, Products},
    weights::Weights,
};
use crate::ggml::sys::*;

/// The most tokens whose ids an [`Area`] holds.
pub const AREA_TOKENS: usize = 32;

pub struct Runner {
    gpu: &'static Gpu,
    pub timeline: Arc<dyn Timeline>,
    /// Recorded on ggml's stream, and on ours. The CPU needs none.
    events: Option<[Event; 2]>,
    scratch: Scratch,
    area_bytes: usize,
    /// ggml tells its own captured graphs apart by their tensors' addresses, so these never move.
    own: Box<OwnTensors>,
    /// The slot numbers that the host sent last, which the copy may still be reading.
    sent_slots: Vec<i32>,
}

// SAFETY: ggml's objects belong to no thread.
unsafe impl Send for Runner {}

#[derive(Default)]
struct OwnTensors {
    /// What the products read in place of their weights, by part, and of their ids.
    weights: [ggml_tensor; 4],
    slots: ggml_tensor,
    /// A copy of ids, and its source.
    copy: ggml_tensor,
    copied: ggml_tensor,
    /// ggml keys its own captured graphs by the first node, and captures none whose nodes change.
    ever_changing: ggml_tensor,
}

struct Event(&'static Gpu, ggml_backend_event_t);

/// Room in the scratch buffer for the ids of a few tokens.
#[derive(Clone, Copy)]
pub enum Area {
    Slots,
    /// Ids without gaps between their rows.
    Ids,
    /// The ids of a prompt's last tokens, in the layer at this position.
    LastIds(usize),
}

/// Where the experts of a piece are on the device.
pub struct Placed {
    /// The first of `parts` is this part of an expert.
    pub first_part: usize,
    pub parts: Vec<BankPart>,
    /// The slots of a bank, whose numbers are in [`Area::Slots`]. A whole layer keeps its ids.
    pub slots: Option<usize>,
}

/// What else a piece's run does.
#[derive(Clone, Copy, Default)]
pub struct Extras<'a> {
    /// Afterwards, copies the ids of the last [`AREA_TOKENS`] tokens to an area.
    pub copy_ids: Option<(&'a Products, Area)>,
    /// Keeps ggml from launching a captured graph of its own, which ours could not take in.
    pub is_for_capture: bool,
}

impl Runner {
    pub fn new(gpu: &'static Gpu, backend: &Arc<dyn Backend>, weights: &Weights) -> Result<Self> {
        let (mut timeline, mut events) = (HostTimeline::shared(), None);
        if backend.info().kind != DeviceKind::Host {
            let queue = Queue::for_kernels(backend).or_else(|_| Queue::new(backend))?;
            (timeline, events) =
                (queue.timeline().clone(), Some([Event::new(gpu)?, Event::new(gpu)?]));
        }
        // llama.cpp's warm-up routes each token to every expert.
        let area_bytes = AREA_TOKENS * weights.longest_layer() * size_of::<i32>();
        let scratch = gpu.scratch((2 + weights.layers()) * area_bytes)?;
        let (own, sent_slots) = Default::default();
        Ok(Self { gpu, timeline, events, scratch, area_bytes, own, sent_slots })
    }

    /// Makes our stream wait for all that ggml's has been given.
    pub fn follow_ggml(&self, graph: Graph) -> Result<()> {
        let Some([Event(gpu, event), _]) = &self.events else { return Ok(()) };
        // SAFETY: the event and the backend are of one device, whose context the store shares.
        unsafe {
            (gpu.compute.api.ggml_backend_event_record)(*event, graph.backend);
            Ok(self.timeline.wait_for_event((**event).context)?)
        }
    }

    /// Waits for the work on our stream, by way of ggml's.
    pub fn wait(&self, graph: Graph) -> Result<()> {
        self.lead_ggml(graph)?;
        // SAFETY: the backend is live.
        unsafe { (self.gpu.compute.api.ggml_backend_synchronize)(graph.backend) };
        Ok(())
    }

    /// Runs `piece` between the work so far on our stream and all later work there.
    pub fn run(
        &mut self,
        graph: Graph,
        piece: &Piece,
        placed: Option<&Placed>,
        extras: Extras,
    ) -> Result<()> {
        let mut nodes = Vec::with_capacity(piece.nodes.len() + 2);
        if extras.is_for_capture {
            let changes = &mut self.own.ever_changing.op_params[0];
            *changes = changes.wrapping_add(1);
            nodes.push(&raw mut self.own.ever_changing);
        }
        nodes.extend(&graph.node_pointers()[piece.nodes.clone()]);
        nodes.extend(extras.copy_ids.map(|(products, area)| self.copy_of_ids(products, area)));
        if nodes.is_empty() {
            return Ok(());
        }
        // The rest stays, since fusions look up how often the whole graph uses a node.
        let mut view = ggml_cgraph {
            nodes: nodes.as_mut_ptr(),
            n_nodes: nodes.len() as i32,
            uid: 0,
            ..*graph.raw
        };

        self.lead_ggml(graph)?;
        let originals = piece
            .experts
            .iter()
            .zip(placed)
            .flat_map(|(it, placed)| self.redirect(graph, it, placed));
        let originals = Vec::from_iter(originals);
        // SAFETY: the view has nodes of the graph, whose sources are allocated, and nodes of ours. A
        // backend is done with the nodes themselves when it returns.
        let status = unsafe {
            let status = (self.gpu.calls().graph_compute)(graph.backend, &raw mut view);
            for (node, sources) in originals {
                (*node).src = sources;
            }
            status
        };
        self.follow_ggml(graph)?;
        ensure!(status == GGML_STATUS_SUCCESS, "ggml ended a graph with status {status}");
        Ok(())
    }

    /// The ids and slot numbers for a resolve. Ids whose rows lie apart are those of [`Area::Ids`].
    pub fn routing(&self, products: &Products) -> Result<Routing> {
        // SAFETY: the ids are live. They and the scratch buffer are on the store's device, and outlive
        // the captured graphs, which run one at a time on the store's stream.
        unsafe {
            let ids = if has_gaps(products) {
                self.address(Area::Ids)
            } else {
                (*products.ids).data.addr() as u64
            };
            Ok(Routing::new(ids, self.address(Area::Slots), products.count(), IdWidth::Bits32)?)
        }
    }

    /// Waits for ggml's stream, and returns the ids token by token.
    pub fn read_ids(&self, graph: Graph, products: &Products) -> Vec<i32> {
        // SAFETY: the ids are live.
        self.read(graph, unsafe { &*products.ids })
    }

    /// The same for the ids of so many tokens in an area.
    pub fn read_area(&self, graph: Graph, area: Area, shape: [usize; 2]) -> Vec<i32> {
        self.read(graph, &self.tensor(area, shape))
    }

    /// Sends slot numbers to [`Area::Slots`]. ggml's stream has been waited for since the last call.
    pub fn write_slots(&mut self, graph: Graph, slots: Vec<i32>) {
        self.sent_slots = slots;
        let mut tensor = self.tensor(Area::Slots, [self.sent_slots.len(), 1]);
        let (from, len) = (self.sent_slots.as_ptr().cast(), size_of_val(&*self.sent_slots));
        // SAFETY: the area is long enough, and the numbers stay until the stream has been waited for.
        unsafe {
            (self.gpu.compute.api.ggml_backend_tensor_set_async)(
                graph.backend,
                &raw mut tensor,
                from,
                0,
                len,
            )
        }
    }

    fn read(&self, graph: Graph, ids: &ggml_tensor) -> Vec<i32> {
        let (columns, pitch) = (ids.dim(0), ids.nb[1] / size_of::<i32>());
        let mut all = vec![0; (ids.dim(1) - 1) * pitch + columns];
        let (api, len) = (&self.gpu.compute.api, size_of_val(&*all));
        // SAFETY: the tensor spans so many bytes, and the copy is over before they are read.
        unsafe {
            (api.ggml_backend_tensor_get_async)(
                graph.backend,
                ids,
                all.as_mut_ptr().cast(),
                0,
                len,
            );
            (api.ggml_backend_synchronize)(graph.backend);
        }
        all.chunks(pitch.max(columns)).flat_map(|row| &row[..columns]).copied().collect()
    }

    /// Makes ggml's stream wait for all that ours has been given.
    fn lead_ggml(&self, graph: Graph) -> Result<()> {
        let Some([_, Event(gpu, event)]) = &self.events else { return Ok(()) };
        // SAFETY: as in `follow_ggml`.
        unsafe {
            self.timeline.record_event((**event).context)?;
            (gpu.compute.api.ggml_backend_event_wait)(graph.backend, *event);
        }
        Ok(())
    }

    /// Points the products at the device's copy of their experts, and returns their own sources.
    /// Biases, scales and adapters keep the original ids.
    fn redirect(
        &mut self,
        graph: Graph,
        products: &Products,
        placed: &Placed,
    ) -> Vec<(*mut ggml_tensor, [*mut ggml_tensor; 10])> {
        if placed.slots.is_some() {
            self.own.slots = self.tensor(Area::Slots, [products.routed, products.tokens]);
        }
        let (own, buffer) = (&mut *self.own, self.scratch.buffer);
        // SAFETY: the nodes and their weights are live, and nothing else uses the graph.
        let redirect = |&Product { position, part }: &Product| unsafe {
            let node = graph.node_pointers()[position];
            let (sources, weights) = ((*node).src, &mut own.weights[part]);
            let BankPart { address, stride, .. } = placed.parts[part - placed.first_part];
            let count = placed.slots.unwrap_or(products.experts);
            // A tensor's data may lie outside its buffer, which only tells ggml the device.
            *weights = ggml_tensor {
                buffer,
                data: ptr::without_provenance_mut(address as usize),
                ..*sources[0]
            };
            (weights.ne[2], weights.nb[2], weights.nb[3]) = (count as i64, stride, stride * count);
            (*node).src[0] = weights;
            if placed.slots.is_some() {
                (*node).src[2] = &raw mut own.slots;
            }
            (node, sources)
        };
        products.nodes.iter().map(redirect).collect()
    }

    /// A node that copies the last rows of the ids to `area`.
    fn copy_of_ids(&mut self, products: &Products, area: Area) -> *mut ggml_tensor {
        let rows = products.tokens.min(AREA_TOKENS);
        // SAFETY: the ids are live.
        let ids = unsafe { &*products.ids };
        let start = ids.data.addr() + (products.tokens - rows) * ids.nb[1];
        self.own.copied =
            ggml_tensor::integers(self.scratch.buffer, start as u64, [products.routed, rows]);
        self.own.copied.nb = [ids.nb[0], ids.nb[1], ids.nb[1] * rows, ids.nb[1] * rows];
        let copy = self.tensor(area, [products.routed, rows]);
        self.own.copy = copy.made_by(self.gpu.compute.cont, &raw mut self.own.copied);
        &raw mut self.own.copy
    }

    fn tensor(&self, area: Area, shape: [usize; 2]) -> ggml_tensor {
        assert!(shape[0] * shape[1] * size_of::<i32>() <= self.area_bytes);
        ggml_tensor::integers(self.scratch.buffer, self.address(area), shape)
    }

    fn address(&self, area: Area) -> u64 {
        let number = match area {
            Area::Slots => 0,
            Area::Ids => 1,
            Area::LastIds(position) => 2 + position,
        };
        self.scratch.address + (number * self.area_bytes) as u64
    }
}

/// Whether the rows of the ids lie apart, as when they are the first columns of a ranking.
pub fn has_gaps(products: &Products) -> bool {
    // SAFETY: the ids are live.
    products.tokens > 1 && unsafe { (*products.ids).nb[1] } != products.routed * size_of::<i32>()
}

impl Event {
    fn new(gpu: &'static Gpu) -> Result<Self> {
        // SAFETY: the device is live.
        let event = unsafe { (gpu.compute.api.ggml_backend_event_new)(gpu.raw) };
        ensure!(!event.is_null(), "this build of ggml has no events");
        Ok(Self(gpu, event))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver keeps what pending work needs.
        unsafe { (self.0.compute.api.ggml_backend_event_free)(self.1) }
    }
}
