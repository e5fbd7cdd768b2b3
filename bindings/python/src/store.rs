//! `Store`.

use std::sync::Arc;

use expert_memory::{
    Config,
    hal::{Backend, HostTimeline, Timeline},
};
use parking_lot::Mutex;
use pyo3::{
    prelude::*,
    types::{PyDict, PyTuple},
};
use pythonize::pythonize;

use crate::{
    bank::Bank,
    device::{self, Device},
    events,
    grant::{Grant, Terms},
    interpreter::FilePath,
    layers::{self, LayerShapes, LayerStream},
    lease::{Lease, Loan},
    model::{self, Counts, Model, Number},
    progress,
    range::ElasticRange,
    routing::Arrays,
    settings::{self, Settings},
    slot::Slot,
    step::Step,
    turn::Turn,
};

/// A model's experts in VRAM, RAM and the file, served a layer at a time.
///
/// `model` is a `Model` or its path, and `Settings` lists the keywords. For each layer, `fetch` or
/// `lease` the routed experts, enqueue the work, release the lease and call `advance`. After each
/// token call `end_token`. Any thread may call any method.
///
/// The GIL is released during a call, and Ctrl-C cancels a load. On CUDA and HIP, a `stream`
/// argument is a PyTorch stream or a native handle. By default it is PyTorch's current stream, or
/// without PyTorch the default stream. A native handle or an `ExternalStream` must outlive every
/// lease, loan and tensor that was made on it.
///
/// To capture a decode step in a graph, call `resolve` for each layer instead, and run each token
/// in a `step`.
#[pyclass(module = "hostpin", frozen, weakref)]
pub struct Store {
    open: Slot<Open>,
    /// The model that the experts are from.
    #[pyo3(get)]
    model: Py<Model>,
    /// The group that loaded it, which would keep its memory.
    group: Option<Arc<Slot<expert_memory::StoreGroup>>>,
    turn: Arc<Turn>,
    layer_shapes: LayerShapes,
}

struct Open {
    store: expert_memory::Store,
    device: Arc<Device>,
}

impl Store {
    pub fn of(
        store: expert_memory::Store,
        backend: Arc<dyn Backend>,
        config: &Config,
        model: Py<Model>,
        group: Option<Arc<Slot<expert_memory::StoreGroup>>>,
    ) -> Self {
        let layer_shapes = layers::shapes(store.catalog(), config);
        let open = Open { store, device: Arc::new(Device::new(backend)) };
        Self {
            open: Slot::new(open, "the store is closed"),
            model,
            group,
            turn: Arc::default(),
            layer_shapes,
        }
    }

    /// Like [`call`](Self::call), for what a step would refuse.
    fn call_in_turn<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&expert_memory::Store) -> expert_memory::Result<T> + Send,
    ) -> PyResult<T> {
        self.open.check_process()?;
        self.turn.take(py, || self.call(py, work))
    }

    fn call<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&expert_memory::Store) -> expert_memory::Result<T> + Send,
    ) -> PyResult<T> {
        let open = self.open.get()?;
        events::call(py, move || work(&open.store))
    }

    /// The device, unless no tensor can be in its memory.
    fn tensor_device(&self) -> PyResult<Arc<Device>> {
        let device = self.open.get()?.device.clone();
        device.dlpack().map(|_| device)
    }

    fn grant(
        &self,
        py: Python<'_>,
        stream: Option<&Bound<'_, PyAny>>,
        ask: impl FnOnce(&expert_memory::Store, &Arc<dyn Timeline>) -> expert_memory::Result<Terms>
        + Send,
    ) -> PyResult<Grant> {
        let device = self.open.get()?.device.clone();
        let timeline = device.timeline(py, stream)?;
        Ok(Grant { terms: self.call_in_turn(py, |store| ask(store, &timeline))?, device, timeline })
    }
}

#[pymethods]
impl Store {
    #[new]
    #[pyo3(signature = (model, **settings))]
    fn new(
        py: Python<'_>,
        model: &Bound<'_, PyAny>,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let model = Model::of(model)?;
        let source = model.get().0.clone();
        let settings = Settings::of_store(settings, source.catalog())?;
        let backend = events::call(py, || Ok(settings.open_backend()?))?;
        let store = progress::call(py, settings.progress.clone(), |watcher| {
            expert_memory::Store::load_with_progress(
                backend.clone(),
                source,
                &settings.config,
                watcher,
            )
        })?;
        Ok(Self::of(store, backend, &settings.config, model, None))
    }

    /// The device, as `devices` lists it.
    #[getter]
    fn device<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, self.open.get()?.device.backend.info())?)
    }

    /// Leases `experts` with all of them on the device, for work enqueued on `stream` from now on.
    ///
    /// The stream, by default PyTorch's current one, waits for the misses. The caller waits only
    /// for those that are not pinned, or are pinned in place.
    #[pyo3(signature = (layer, experts, *, stream=None))]
    fn fetch(
        &self,
        py: Python<'_>,
        layer: Number,
        experts: &Bound<'_, PyAny>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Lease> {
        let ids = model::ids(layer.0, experts)?;
        self.grant(py, stream, |store, on| store.fetch(&ids, on).map(Terms::Lease)).map(Lease::new)
    }

    /// Leases `experts` where they are. Nothing is copied, so misses come out as CPU tensors.
    #[pyo3(signature = (layer, experts, *, stream=None))]
    fn lease(
        &self,
        py: Python<'_>,
        layer: Number,
        experts: &Bound<'_, PyAny>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Lease> {
        let ids = model::ids(layer.0, experts)?;
        self.grant(py, stream, |store, on| store.lease(&ids, on).map(Terms::Lease)).map(Lease::new)
    }

    /// Starts the reads and copies of a fetch to come, and waits for none. It counts no use.
    fn prefetch(&self, py: Python<'_>, layer: Number, experts: &Bound<'_, PyAny>) -> PyResult<()> {
        let ids = model::ids(layer.0, experts)?;
        self.call_in_turn(py, |store| store.prefetch(&ids))
    }

    /// The slots of the experts `ids` in the layer's `Bank`, with the misses brought there. It
    /// takes the setting `resolve=True`.
    ///
    /// `ids` is an int32 or int64 tensor or array on the store's device, and the slots have its
    /// shape and type. Ids may repeat, and -1 gives -1. The slots hold until the next `resolve`.
    /// PyTorch takes the index -1 for the last slot, so discard those rows. `out` must be
    /// contiguous and must not overlap `ids`.
    ///
    /// Like an operator of PyTorch, it runs on the current stream. That must be the stream of an
    /// open `step`, or one that is being captured. A bad id is the step's error.
    ///
    /// Replay a graph only in a step, on the step's stream. A replay outside a step gives wrong
    /// slots, and fails the next step. The graph holds neither the store nor the bank's tensors, so
    /// keep them for as long as the graph.
    #[pyo3(signature = (layer, ids, *, out=None))]
    fn resolve<'py>(
        &self,
        py: Python<'py>,
        layer: Number,
        ids: &Bound<'py, PyAny>,
        out: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let device = self.tensor_device()?;
        let timeline = device.timeline(py, None)?;
        let arrays = Arrays::new(&device, ids, out)?;
        self.call(py, |store| store.resolve(layer.0, &arrays.routing, &timeline))?;
        Ok(arrays.slots)
    }

    /// Begins a token whose resolves run on `stream`, by default PyTorch's current one.
    ///
    /// Until it is finished, another step and whatever would take or move a slot raise `BusyError`.
    #[pyo3(signature = (*, stream=None))]
    fn step(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Step> {
        let timeline = self.tensor_device()?.timeline(py, stream)?;
        self.call(py, |store| store.begin_step(&timeline).map(Step::new))
    }

    /// Has the calls that take or move a slot enter the context manager `turn()` first, where they
    /// can wait for a step that their caller knows nothing of. It is kept until `close`, and the
    /// collector does not see it, so it must refer to the store only weakly.
    fn take_turns(&self, turn: Py<PyAny>) -> PyResult<()> {
        self.open.check_process()?;
        self.turn.set(Some(turn));
        Ok(())
    }

    /// Whether `resolve` runs on the device. If not, it waits for its ids and fetches them, with
    /// the same results, and cannot be captured.
    #[getter]
    fn can_capture(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, |store| Ok(store.can_capture()))
    }

    /// Says that all until the next `end_token` is a prompt or a large batch, which evicts nothing.
    ///
    /// The store sees that by itself once a step has used much of a layer. Say it first if you
    /// fetch a prompt's experts in parts.
    fn begin_batch(&self, py: Python<'_>) -> PyResult<()> {
        self.call_in_turn(py, expert_memory::Store::begin_batch)
    }

    /// Moves swaps and refills on by a bounded step. Call it between layers.
    fn advance(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, expert_memory::Store::advance)
    }

    /// Ages the use counts by one token, and gets the cache ready for the next one's misses.
    pub fn end_token(&self, py: Python<'_>) -> PyResult<()> {
        self.call_in_turn(py, expert_memory::Store::end_token)
    }

    /// Waits until every prefetch, swap and refill is over, but for those that live leases block.
    fn settle(&self, py: Python<'_>) -> PyResult<()> {
        self.call_in_turn(py, expert_memory::Store::settle)
    }

    /// Lends at least `size` from the cold end of the cache, for work on `stream`.
    #[pyo3(signature = (size, *, stream=None))]
    fn lend(
        &self,
        py: Python<'_>,
        size: &Bound<'_, PyAny>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Loan> {
        let bytes = settings::size(size)?;
        self.grant(py, stream, |store, on| store.lend(bytes, on).map(Terms::Loan)).map(Loan::new)
    }

    /// Reserves at least `size` of device addresses, for work on `stream`, and promises them VRAM of
    /// the cache. It raises `NoRoomError` unless all ranges would fit, fully committed.
    ///
    /// Pages have at least `page_size`, and by default are the smallest. A commit takes time for each.
    #[pyo3(signature = (size, *, page_size=None, stream=None))]
    fn reserve_range(
        &self,
        py: Python<'_>,
        size: &Bound<'_, PyAny>,
        page_size: Option<&Bound<'_, PyAny>>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<ElasticRange> {
        let (bytes, page_bytes) = (settings::size(size)?, page_size.map_or(Ok(0), settings::size)?);
        let grant = self.grant(py, stream, |store, on| {
            Ok(Terms::Range(Mutex::new(store.reserve_range(bytes, page_bytes, on)?)))
        })?;
        Ok(ElasticRange::new(grant, self.turn.clone()))
    }

    /// Borrows buffers for whole layers from the cache, for work on `stream`.
    ///
    /// It takes banks, and is fastest with the setting `whole_layers=True`. Without that, beside a
    /// loan, or if the cache is smaller than a layer, one buffer is allocated, and the cache shrinks
    /// meanwhile if it must.
    #[pyo3(signature = (*, stream=None))]
    fn stream_layers(
        &self,
        py: Python<'_>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<LayerStream> {
        let grant = self.grant(py, stream, |store, on| {
            Ok(Terms::Layers(Mutex::new(store.stream_layers(on)?)))
        })?;
        Ok(LayerStream::new(grant, self.layer_shapes.clone(), self.turn.clone()))
    }

    /// Those of `experts` that have arrived in the cache, and so take no slot of the ring. It
    /// counts no use and holds nothing, so an expert may leave before it is leased.
    fn cached(
        &self,
        py: Python<'_>,
        layer: Number,
        experts: &Bound<'_, PyAny>,
    ) -> PyResult<Vec<u32>> {
        let ids = model::ids(layer.0, experts)?;
        Ok(self.call(py, |store| store.cached(&ids))?.iter().map(|id| id.expert).collect())
    }

    /// Counts a use of each of `experts`, which may repeat. Give it the routing of the last tokens
    /// of a prompt that went by whole layers, so that decoding does not start cold.
    fn count_uses(
        &self,
        py: Python<'_>,
        layer: Number,
        experts: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let ids = model::ids(layer.0, experts)?;
        self.call_in_turn(py, |store| store.count_uses(&ids))
    }

    /// Makes the cache as large as `size` allows, and returns its bytes. It keeps the hottest
    /// experts, and what it gives up goes back to the driver.
    fn resize(&self, py: Python<'_>, size: &Bound<'_, PyAny>) -> PyResult<u64> {
        let bytes = settings::size(size)?;
        self.call_in_turn(py, |store| store.resize(bytes))
    }

    /// A layer's slots as strided tensors, for fused kernels. It takes the setting `banks`, or one
    /// that implies it.
    fn bank(&self, py: Python<'_>, layer: Number) -> PyResult<Bank> {
        let bank = self.call(py, |store| store.bank(layer.0))?;
        let (terms, device) = (Terms::Bank(bank.clone()), self.open.get()?.device.clone());
        Ok(Bank::new(&bank, Grant { terms, device, timeline: HostTimeline::shared() }))
    }

    /// The seconds waited for the link, staging and the disk since the load.
    fn waits<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &self.call(py, |store| Ok(store.waits()))?)?)
    }

    /// The counts since the load.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &self.call(py, |store| Ok(store.stats()))?)?)
    }

    /// Where the experts are now, and every downgrade: the JSON of `hostpin load`.
    fn report<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let report = self.call(py, |store| Ok(store.report()))?;
        device::report(py, &report, self.open.get()?.device.backend.info())
    }

    /// The profile of the load plus every use since, by `(layer, expert)`.
    fn profile(&self, py: Python<'_>) -> PyResult<Counts> {
        self.call(py, |store| Ok(model::counts(&store.profile()?)))
    }

    /// Writes the profile as a table. Give that to the next load, and it starts warm.
    fn save_profile(&self, py: Python<'_>, path: FilePath) -> PyResult<()> {
        self.call(py, |store| store.profile()?.save(path.0))
    }

    /// Frees the memory, as soon as no lease, loan, layer stream, bank, step or tensor needs it. Of
    /// its group, only the other stores can still be used.
    pub fn close(&self, py: Python<'_>) {
        self.group.iter().for_each(|group| group.clear(py));
        self.open.clear(py);
        if self.open.check_process().is_ok() {
            self.turn.set(None);
        }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }
}
