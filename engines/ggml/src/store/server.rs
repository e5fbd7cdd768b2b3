//! One store, and the way by which each graph gets its experts from it.
//!
//! | Batch | Way |
//! |---|---|
//! | a few tokens | a *step*: the device resolves the ids by itself, and the graph is captured |
//! | up to [`BANK_TOKENS`], or with experts on disk | the host reads the ids, and fetches into the banks |
//! | too small to use most of a layer | the host reads the ids, and those experts go to a layer buffer |
//! | larger | whole layers go there, and the host does not wait |

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};
use expert_memory::{Bank, Config, Error, ExpertId, LayerRequest, LayerStream, Step, Store};
use hostpin_backends::BackendKind;
use hostpin_hal::Backend;
use hostpin_llama_settings::CommandLine;

use super::{
    Gpu,
    cache::Cache,
    captures::{Captures, can_be_captured},
    pieces::{Graph, Piece, Product, Products},
    runner::{AREA_TOKENS, Area, Extras, Placed, Runner, has_gaps},
    weights::Weights,
};
use crate::ggml::sys::ggml_backend_t;

/// For more tokens ggml chooses its kernel by the number of experts, and is slower over a bank.
const BANK_TOKENS: usize = 24;
/// With so many ids for each expert, a batch uses so much of a layer that sending the rest too costs
/// less than waiting for the ids.
const WHOLE_LAYER_IDS: usize = 48;

pub struct Server {
    captures: Captures,
    /// From a prompt's first batch until decoding begins.
    prompt: Option<Prompt>,
    runner: Runner,
    pub cache: Cache,
    gpu: &'static Gpu,
    weights: Arc<Weights>,
    can_capture: bool,
    /// The layers that were served outside steps since the last token ended.
    layers_served: usize,
}

struct Prompt {
    stream: LayerStream,
    /// By layer: the shape of the ids that wait in its [`Area::LastIds`] to be counted.
    last_ids: BTreeMap<u32, [usize; 2]>,
    /// Whether the present graph has needed it.
    is_used: bool,
}

impl Server {
    pub fn load(
        gpu: &'static Gpu,
        backend: Arc<dyn Backend>,
        weights: Arc<Weights>,
        config: &Config,
    ) -> Result<Self> {
        let runner = Runner::new(gpu, &backend, &weights)?;
        let store = Store::load(backend.clone(), weights.clone(), config)?;
        // Whether a capture of ggml's HIP kernels is sound depends on how they were built. Without
        // VMM, ggml's pool frees memory that a captured graph still uses.
        let can_capture = store.can_capture()
            && gpu.target.kind == BackendKind::Cuda
            && backend.device_page_size().is_ok()
            && !gpu.has_feature(c"NO_VMM")
            && CommandLine::of_process().allows_graphs();
        let (captures, cache) = (Captures::default(), Cache::new(store, backend, config));
        Ok(Self {
            captures,
            prompt: None,
            runner,
            cache,
            gpu,
            weights,
            can_capture,
            layers_served: 0,
        })
    }

    pub fn compute(&mut self, graph: Graph) -> Result<()> {
        self.runner.follow_ggml(graph)?;
        // During a prompt, the experts of the borrowed slots may count as on disk.
        if self.prompt.is_none() {
            self.cache.count_graph();
        }
        let step_misses = self.cache.step_misses();
        if step_misses > 0 && self.captures.of_same_graph(graph).is_some() {
            self.end_prompt(graph)?;
            return self.launch(graph);
        }
        let pieces = graph.cut(self.gpu, &self.weights)?;
        let fits_ring =
            |it: &Products| it.tokens <= BANK_TOKENS && it.count().min(it.experts) <= step_misses;
        let mut products = pieces.iter().filter_map(|piece| piece.experts.as_ref());
        // Each step counts as a token, so a few layers alone do not get one.
        if pieces.len() > self.layers_of_a_token() && products.all(fits_ring) {
            self.end_prompt(graph)?;
            return self.step(graph, &pieces);
        }
        self.by_host(graph, &pieces)
    }

    /// Makes the cache so small that ggml can take `bytes` and leave the reserve free.
    pub fn make_room(&mut self, bytes: u64) -> Result<()> {
        match self.cache.in_the_way_of(bytes)? {
            0 => Ok(()),
            missing => {
                self.prompt = None;
                self.cache.shrink_by(missing)
            }
        }
    }

    pub fn forget(&mut self, backend: ggml_backend_t) {
        self.captures.forget(backend);
    }

    /// So many layers count as a whole token. A model's draft layers are in another graph.
    fn layers_of_a_token(&self) -> usize {
        (self.weights.layers() * 3).div_ceil(4)
    }

    // Steps

    fn step(&mut self, graph: Graph, pieces: &[Piece]) -> Result<()> {
        let is_for_capture = self.can_capture && can_be_captured(self.gpu, graph);
        let Self { captures, runner, cache: Cache { store, .. }, .. } = self;
        if let Some(capture) = is_for_capture.then(|| captures.of_contents(graph)).flatten() {
            if capture.graph.is_none() {
                runner.timeline.begin_capture()?;
                let enqueued = resolve_pieces(runner, store, graph, pieces, true);
                let captured = runner.timeline.end_capture();
                capture.graph = Some(enqueued.and(captured.map_err(Into::into))?);
            }
            return self.launch(graph);
        }
        let step = store.begin_step(&runner.timeline)?;
        resolve_pieces(runner, store, graph, pieces, is_for_capture)?;
        self.finish(graph, step)
    }

    fn launch(&self, graph: Graph) -> Result<()> {
        let captured = self.captures.of_same_graph(graph).context("the graph was not captured")?;
        let step = self.cache.store.begin_step(&self.runner.timeline)?;
        // SAFETY: the graph has the contents of ggml's, whose memory is allocated, and the store lives.
        unsafe { captured.launch() }?;
        self.finish(graph, step)
    }

    fn finish(&self, graph: Graph, step: Step) -> Result<()> {
        // ggml's wait spins, as llama.cpp's would. The store's naps, and would wake a tenth of a
        // millisecond late.
        self.runner.wait(graph)?;
        Ok(step.finish()?)
    }

    // By the host

    fn by_host(&mut self, graph: Graph, pieces: &[Piece]) -> Result<()> {
        if let Some(prompt) = &mut self.prompt {
            prompt.is_used = false;
        }
        // The last layer of a prompt has only the tokens whose logits are wanted. Waiting for their ids
        // would keep llama.cpp from preparing its next batch while this one runs.
        let by_whole_layers = pieces.iter().flat_map(|it| &it.experts).any(uses_most_of_layer);
        for piece in pieces {
            match &piece.experts {
                None => self.runner.run(graph, piece, None, Extras::default())?,
                Some(products) if by_whole_layers => self.serve_whole(graph, piece, products)?,
                Some(products) => self.serve_routed(graph, piece, products)?,
            }
        }
        if self.prompt.as_ref().is_some_and(|prompt| !prompt.is_used) {
            self.end_prompt(graph)?;
        }
        self.layers_served += pieces.len() - 1;
        if self.layers_served >= self.layers_of_a_token() {
            self.layers_served = 0;
            self.cache.store.end_token()?;
        }
        Ok(())
    }

    fn serve_whole(&mut self, graph: Graph, piece: &Piece, products: &Products) -> Result<()> {
        let layer = products.layer;
        let shape = [products.routed, products.tokens.min(AREA_TOKENS)];
        self.prompt()?.last_ids.insert(layer, shape);
        let area = Area::LastIds(self.weights.position_of(layer));
        // The ids may be overwritten once their last product is made, so they are copied first.
        let no_nodes = Piece { nodes: 0..0, experts: None };
        let extras = Extras { copy_ids: Some((products, area)), ..Extras::default() };
        self.runner.run(graph, &no_nodes, None, extras)?;
        self.run_from_buffer(graph, piece, products, LayerRequest::new(layer))
    }

    fn serve_routed(&mut self, graph: Graph, piece: &Piece, products: &Products) -> Result<()> {
        let layer = products.layer;
        let ids = expert_ids(layer, &self.runner.read_ids(graph, products))?;
        if products.tokens <= BANK_TOKENS {
            match self.cache.store.fetch(&ids, &self.runner.timeline) {
                Err(Error::RingTooSmall { .. }) => {}
                lease => {
                    let (lease, bank) = (lease?, self.cache.store.bank(layer)?);
                    let slots = lease.slots().flatten().map(|slot| slot as i32).collect();
                    self.runner.write_slots(graph, slots);
                    self.runner.run(graph, piece, Some(&in_bank(&bank)), Extras::default())?;
                    drop(lease);
                    return Ok(self.cache.store.advance()?);
                }
            }
        }
        self.cache
            .store
            .count_uses(&ids[ids.len().saturating_sub(AREA_TOKENS * products.routed)..])?;
        let request = LayerRequest::new(layer).experts(ids.iter().map(|id| id.expert));
        self.run_from_buffer(graph, piece, products, request)
    }

    fn run_from_buffer(
        &mut self,
        graph: Graph,
        piece: &Piece,
        products: &Products,
        request: LayerRequest,
    ) -> Result<()> {
        let stream = &mut self.prompt()?.stream;
        if products.nodes.len() > 1 && stream.holds_whole_layers() {
            let placed = Placed { first_part: 0, parts: stream.load(&request)?, slots: None };
            return self.runner.run(graph, piece, Some(&placed), Extras::default());
        }
        for (piece, &Product { part, .. }) in piece.by_part(products).iter().zip(&products.nodes) {
            let parts = self.prompt()?.stream.load(&request.clone().part(part))?;
            let placed = Placed { first_part: part, parts, slots: None };
            self.runner.run(graph, piece, Some(&placed), Extras::default())?;
        }
        Ok(())
    }

    fn prompt(&mut self) -> Result<&mut Prompt> {
        let prompt = match self.prompt.take() {
            Some(prompt) => prompt,
            None => {
                let stream = self.cache.store.stream_layers(&self.runner.timeline)?;
                Prompt { stream, last_ids: BTreeMap::new(), is_used: true }
            }
        };
        Ok(self.prompt.insert(Prompt { is_used: true, ..prompt }))
    }

    /// Gives the layer buffers back to the cache, which fills them by the routing of the last tokens.
    fn end_prompt(&mut self, graph: Graph) -> Result<()> {
        let Some(prompt) = self.prompt.take() else { return Ok(()) };
        // The ids may have come from another context's stream.
        self.runner.timeline.record()?.wait()?;
        for (&layer, &shape) in &prompt.last_ids {
            let area = Area::LastIds(self.weights.position_of(layer));
            self.cache
                .store
                .count_uses(&expert_ids(layer, &self.runner.read_area(graph, area, shape))?)?;
        }
        drop(prompt);
        self.cache.regrow()?;
        Ok(self.cache.store.end_token()?)
    }
}

/// Enqueues all `pieces`, each after a resolve of its ids.
fn resolve_pieces(
    runner: &mut Runner,
    store: &Store,
    graph: Graph,
    pieces: &[Piece],
    is_for_capture: bool,
) -> Result<()> {
    for (position, piece) in pieces.iter().enumerate() {
        let mut placed = None;
        if let Some(products) = &piece.experts {
            store.resolve(products.layer, &runner.routing(products)?, &runner.timeline)?;
            placed = Some(in_bank(&store.bank(products.layer)?));
        }
        let next = pieces.get(position + 1).and_then(|next| next.experts.as_ref());
        let copy_ids = next.filter(|next| has_gaps(next)).map(|next| (next, Area::Ids));
        runner.run(graph, piece, placed.as_ref(), Extras { copy_ids, is_for_capture })?;
    }
    Ok(())
}

fn uses_most_of_layer(products: &Products) -> bool {
    products.tokens > BANK_TOKENS && products.count() >= WHOLE_LAYER_IDS * products.experts
}

fn in_bank(bank: &Bank) -> Placed {
    Placed { first_part: 0, parts: bank.part_views().collect(), slots: Some(bank.slots()) }
}

fn expert_ids(layer: u32, ids: &[i32]) -> Result<Vec<ExpertId>> {
    let id =
        |&id: &i32| Ok(ExpertId::new(layer, id.try_into().context("an expert's id is negative")?));
    ids.iter().map(id).collect()
}
