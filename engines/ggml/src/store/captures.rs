//! The captured graphs of decode steps.
//!
//! llama.cpp builds a new graph whenever the batch's size changes, as it does all the time with
//! drafts or parallel slots. So graphs are known by their contents, and several are kept.

use std::{collections::VecDeque, slice};

use hostpin_hal as hal;

use super::{
    Gpu,
    pieces::{Graph, buffer_type, sources},
};
use crate::ggml::sys::*;

const KEPT: usize = 12;
/// Up to so many tokens, ggml multiplies by quantised experts without waiting for its stream.
const MAX_TOKENS: usize = 4;

/// The one that was used last is first.
#[derive(Default)]
pub struct Captures(VecDeque<Capture>);

pub struct Capture {
    backend: usize,
    /// Of the last graph with these contents. Zero means nothing.
    uid: u64,
    contents: Vec<u8>,
    /// Missing until these contents come a second time. ggml makes its pools and handles in the first.
    pub graph: Option<Box<dyn hal::Graph>>,
}

impl Captures {
    /// The captured graph for one of ggml's that has run before, without a look at its nodes.
    pub fn of_same_graph(&self, graph: Graph) -> Option<&dyn hal::Graph> {
        let is_same = |it: &&Capture| (it.backend, it.uid) == (graph.backend.addr(), graph.raw.uid);
        self.0.iter().find(is_same).filter(|it| it.uid != 0)?.graph.as_deref()
    }

    /// The entry for a graph's contents, if they have come before. Otherwise they are noted.
    pub fn of_contents(&mut self, graph: Graph) -> Option<&mut Capture> {
        let (backend, uid, contents) = (graph.backend.addr(), graph.raw.uid, contents(graph));
        let position =
            self.0.iter().position(|it| it.backend == backend && it.contents == contents);
        let known = position.and_then(|position| self.0.remove(position));
        self.0.truncate(KEPT - 1);
        self.0.push_front(Capture { backend, uid, contents, graph: known.and_then(|it| it.graph) });
        position.and(self.0.front_mut())
    }

    /// A captured graph uses its backend's pools, so it must not outlive that backend.
    pub fn forget(&mut self, backend: ggml_backend_t) {
        self.0.retain(|capture| capture.backend != backend.addr());
    }
}

/// Whether ggml runs all of `graph` without waiting for its stream, by ggml's own rules. Such a wait
/// during a capture would abort the process.
pub fn can_be_captured(gpu: &Gpu, graph: Graph) -> bool {
    graph.computed().all(|(_, node)| {
        let Some(weights) = sources(node).next() else { return true };
        // SAFETY: the type is one that ggml has accepted.
        let is_quantised = || unsafe { (gpu.compute.api.ggml_is_quantized)(weights.r#type) };
        let is_on_one_gpu = buffer_type(gpu, weights)
            .is_none_or(|it| [gpu.buffer_type, gpu.stored_type].contains(&it));
        is_on_one_gpu
            && (node.op != gpu.compute.mul_mat_id || node.dim(2) <= MAX_TOKENS && is_quantised())
    })
}

/// All that a backend's kernels depend on: each node's operation, and where it and its sources lie.
fn contents(graph: Graph) -> Vec<u8> {
    fn bytes<T>(value: &T) -> &[u8] {
        // SAFETY: it is called with numbers and pointers, and arrays of them, which have no padding.
        unsafe { slice::from_raw_parts((&raw const *value).cast(), size_of::<T>()) }
    }
    let mut contents = Vec::with_capacity(graph.node_pointers().len() * size_of::<ggml_tensor>());
    for (_, node) in graph.computed() {
        for field in [bytes(&node.op), bytes(&node.op_params), bytes(&node.flags), bytes(&node.src)]
        {
            contents.extend_from_slice(field);
        }
        for tensor in sources(node).chain([node]) {
            for field in
                [bytes(&tensor.r#type), bytes(&tensor.ne), bytes(&tensor.nb), bytes(&tensor.data)]
            {
                contents.extend_from_slice(field);
            }
        }
    }
    contents
}
