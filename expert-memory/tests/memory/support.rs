//! A model whose every byte is known, and an engine that checks every byte it is given.

use std::{
    fs, io,
    num::NonZeroUsize,
    ops::Range,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use expert_memory::{
    BankLayout, Catalog, Config, Expert, ExpertId, ExpertSource, ExpertView, Lease, Model, Part,
    Report, Result, Store, SyntheticModel, Tier, WarningKind,
    hal::{self, HostPinAllocator, Timeline},
};
use hostpin_backends::{
    machine::Machine,
    sim::{Sim, Stream},
};
use parking_lot::Mutex;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

pub fn id(layer: u32, expert: u32) -> ExpertId {
    ExpertId::new(layer, expert)
}

pub struct Source {
    catalog: Catalog,
    /// Leaves memory untouched, so that a model of any size costs no RAM.
    hollow: bool,
    pub reads: AtomicU64,
    /// The number of the one read that fails.
    pub failing_read: AtomicU64,
    /// Runs before every read, to fail or panic in its place.
    pub trap: Mutex<fn(ExpertId) -> io::Result<()>>,
}

impl Source {
    /// A layer for each list of part sizes.
    pub fn new(layers: &[Vec<usize>], per_layer: u32) -> Arc<Self> {
        Self::build(layers, per_layer, false)
    }

    pub fn uniform(layers: usize, per_layer: u32, size: usize) -> Arc<Self> {
        Self::new(&vec![vec![size]; layers], per_layer)
    }

    pub fn hollow(sizes: &[usize], per_layer: u32) -> Arc<Self> {
        Self::build(&sizes.iter().map(|&size| vec![size]).collect::<Vec<_>>(), per_layer, true)
    }

    pub fn build(layers: &[Vec<usize>], per_layer: u32, hollow: bool) -> Arc<Self> {
        let experts = (0..).zip(layers).flat_map(|(layer, sizes)| {
            let parts: Vec<_> = sizes.iter().map(|&bytes| Part::new("w", bytes)).collect();
            (0..per_layer).map(move |expert| Expert::new(id(layer, expert), parts.clone()))
        });
        let catalog = Catalog::new(experts.collect()).unwrap();
        Arc::new(Self {
            catalog,
            hollow,
            reads: 0.into(),
            failing_read: u64::MAX.into(),
            trap: Mutex::new(|_| Ok(())),
        })
    }

    pub fn ids(&self) -> Vec<ExpertId> {
        self.catalog.experts().iter().map(|expert| expert.id).collect()
    }

    pub fn fail_nth_read(&self, n: u64) {
        self.failing_read.store(self.reads.load(Relaxed) + n, Relaxed);
    }
}

impl ExpertSource for Source {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn read(&self, id: ExpertId, part: usize, offset: usize, into: &mut [u8]) -> io::Result<()> {
        let trap = *self.trap.lock();
        trap(id)?;
        if self.reads.fetch_add(1, Relaxed) == self.failing_read.load(Relaxed) {
            return Err(io::Error::other("injected"));
        }
        if !self.hollow {
            into.copy_from_slice(&part_bytes(id, part, offset + into.len())[offset..]);
        }
        Ok(())
    }
}

/// A file with the experts of [`Source::new`], whose parts lie end to end at any offset.
pub fn write_model(path: &Path, layers: &[Vec<usize>], per_layer: u32) -> Arc<Model> {
    let model = SyntheticModel::new(layers.into(), per_layer).write(path).unwrap();
    let mut bytes = fs::read(path).unwrap();
    for expert in model.catalog().experts() {
        for (number, part) in expert.parts.iter().enumerate() {
            let offset = model.location(expert.id, number).unwrap().offset as usize;
            bytes[offset..][..part.bytes]
                .copy_from_slice(&part_bytes(expert.id, number, part.bytes));
        }
    }
    // Windows lets nobody write to a model that is open.
    drop(model);
    fs::write(path, bytes).unwrap();
    Arc::new(Model::open(path).unwrap())
}

/// Repeats with a prime period, so that a shifted or foreign piece never matches.
pub fn part_bytes(id: ExpertId, part: usize, len: usize) -> Vec<u8> {
    let seed = u64::from(id.layer) << 40 | u64::from(id.expert) << 8 | part as u64;
    let mut period = [0; 251];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// What the expert's memory must hold, padding included.
pub fn image(view: &ExpertView) -> Vec<u8> {
    let mut image = vec![0; view.size()];
    for (part, range) in view.part_ranges().enumerate() {
        image[range.clone()].copy_from_slice(&part_bytes(view.expert().id, part, range.len()));
    }
    image
}

/// Settings that leave nothing to the machine on which the test runs.
pub fn config() -> Config {
    let mut config = Config::default();
    config.threads = NonZeroUsize::new(2);
    config.pin_reserve = Some(0);
    config.lock = false;
    config
}

pub fn cache_of(bytes: usize) -> Config {
    let mut config = config();
    config.vram_budget = Some(bytes as u64);
    config
}

/// The ways in which slots can lie on the device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Segments,
    MappedBanks,
    PlainBanks,
    /// Mapped banks with an array for each part.
    Arrays,
}

impl Layout {
    pub const ALL: [Self; 4] = [Self::Segments, Self::MappedBanks, Self::PlainBanks, Self::Arrays];

    pub fn apply(self, sim: &Sim, config: &mut Config) {
        config.banks = self != Self::Segments;
        if self == Self::Arrays {
            config.bank_layout = BankLayout::ByPart;
        }
        sim.set_mapping(self != Self::PlainBanks);
    }
}

/// A simulator with RAM to spare, whose smallest chunk is `min_chunk`.
pub fn sim(min_chunk: usize) -> Arc<Sim> {
    let sim = Sim::new();
    let mut policy = sim.policy();
    policy.min_chunk = min_chunk;
    sim.set_policy(policy);
    sim.set_available_ram(1 << 40);
    sim
}

pub fn limit_pins(sim: &Sim, total: usize) {
    sim.refuse_pins(move |pin| pin.pinned_bytes + pin.len > total);
}

pub fn machine(name: &str) -> Arc<dyn hal::Backend> {
    Machine::open(name).unwrap().lay_over(Sim::new())
}

pub fn driver_error() -> hal::Error {
    hal::Error::Driver { call: "injected", code: 999 }
}

pub fn refusal() -> hal::Error {
    hal::Error::Refused { call: "injected", code: 2 }
}

/// The kinds of the warnings, but for the one that depends on the machine that runs the test.
pub fn kinds(report: &Report) -> Vec<WarningKind> {
    report.warnings.iter().map(|it| it.kind).filter(|&it| it != WarningKind::NoIoUring).collect()
}

#[track_caller]
pub fn assert_clean(sim: &Sim) {
    assert_eq!(sim.violations(), [""; 0]);
    assert!(sim.live().is_empty(), "leaked {:?}", sim.live());
}

/// An engine whose kernels run late, and compare what they read with what it should be.
pub struct Engine {
    pub stream: Arc<Stream>,
    pub timeline: Arc<dyn Timeline>,
    verdicts: Arc<Mutex<Vec<Result<(), String>>>>,
}

impl Engine {
    pub fn new(sim: &Sim) -> Self {
        let stream = sim.stream();
        Self { timeline: stream.clone(), stream, verdicts: Arc::default() }
    }

    pub fn expect(&self, address: u64, bytes: Vec<u8>, what: String) {
        let verdicts = self.verdicts.clone();
        let len = bytes.len();
        let judge =
            move |found: &[u8]| verdicts.lock().push((found == bytes).then_some(()).ok_or(what));
        self.stream.read(address, len, judge).unwrap();
    }

    /// Reads each expert in every way that the lease offers.
    pub fn compute(&self, lease: &Lease) {
        for view in lease.experts() {
            let what = format!("{} in {:?}", view.expert().id, view.tier());
            assert!(view.host_bytes().is_none_or(|bytes| bytes == image(&view)), "{what}");
            if let Some(address) = view.device_address().or(view.device_alias()) {
                self.expect(address, image(&view), what);
            } else if view.tier() == Tier::Vram {
                for (part, range) in view.part_ranges().enumerate() {
                    let bytes = part_bytes(view.expert().id, part, range.len());
                    self.expect(view.part_address(part).unwrap(), bytes, what.clone());
                }
            }
        }
    }

    pub fn layer(&self, store: &Store, ids: &[ExpertId]) -> Result<()> {
        let lease = store.fetch(ids, &self.timeline)?;
        assert!(lease.experts().all(|view| view.tier() == Tier::Vram));
        assert!(lease.experts().map(|view| view.expert().id).eq(ids.iter().copied()));
        self.compute(&lease);
        Ok(())
    }

    /// Fetches every expert, and checks all that was read so far.
    pub fn verify(&self, store: &Store, ids: &[ExpertId]) {
        ids.iter().for_each(|&id| self.layer(store, &[id]).unwrap());
        assert!(self.finish() >= ids.len());
    }

    /// Runs the kernels, and returns how many ran since the last time.
    #[track_caller]
    pub fn finish(&self) -> usize {
        self.stream.synchronize();
        let verdicts: Vec<_> = self.verdicts.lock().drain(..).collect();
        let wrong: Vec<_> = verdicts.iter().filter_map(|verdict| verdict.as_ref().err()).collect();
        assert!(wrong.is_empty(), "wrong bytes: {wrong:?}");
        verdicts.len()
    }
}

/// Uses `ids` until they lead every unused expert by the margin, and begins the swaps.
pub fn heat(store: &Store, ids: &[ExpertId]) {
    (0..3).for_each(|_| drop(store.lease(ids, &hal::HostTimeline::shared()).unwrap()));
    store.end_token().unwrap();
}

pub fn tier(store: &Store, id: ExpertId) -> Tier {
    store.lease(&[id], &hal::HostTimeline::shared()).unwrap().get(0).unwrap().tier()
}

/// Decodes `tokens` that each use `ids`, a layer at a time. Returns the last one's share of hits.
pub fn decode(store: &Store, ids: &[ExpertId], tokens: usize) -> f64 {
    let (timeline, mut before) = (hal::HostTimeline::shared(), store.stats());
    for _ in 0..tokens {
        before = store.stats();
        for layer in ids.chunk_by(|a, b| a.layer == b.layer) {
            store.fetch(layer, &timeline).unwrap();
            store.advance().unwrap();
        }
        store.end_token().unwrap();
    }
    (store.stats().hits - before.hits) as f64 / ids.len() as f64
}

/// The experts `range` of each of `layers`.
pub fn block(layers: Range<u32>, range: Range<u32>) -> Vec<ExpertId> {
    layers.flat_map(|layer| range.clone().map(move |expert| id(layer, expert))).collect()
}
