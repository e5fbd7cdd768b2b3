//! A strict, lazy GPU for tests. A mock that copies at once hides every race; this one shows them.
//!
//! - Work runs only when a fence that covers it is driven, and then only the work on which that
//!   fence depends. A missing wait therefore gives wrong bytes every time.
//! - The copies of one batch run in a shuffled order.
//! - Fresh device memory and freed host memory read as [`POISON`]. Device addresses are not
//!   pointers and are never reused.
//! - A call that breaks the backend contract fails and is kept in [`Sim::violations`].
//! - So is a kernel that leaves its memory, or meets a copy that it was not ordered after.
//! - Any call can be made to fail.
//!
//! Memory costs RAM only once it holds bytes other than zero, so tests can run at full size. Device
//! memory takes at most 64 MiB of it, and keeps the rest in temporary files.
//!
//! ```
//! use std::sync::Arc;
//! use hostpin_backends::sim::{POISON, Sim};
//! use hostpin_hal::{Backend, CopyOp, DeviceBuffer, HostBuffer, Queue, Transfer};
//!
//! let sim = Sim::new();
//! let backend: Arc<dyn Backend> = sim.clone();
//! let mut source = HostBuffer::map(4, false)?;
//! source.fill(7);
//! let mut slot = Transfer::new(DeviceBuffer::allocate(&backend, 4)?);
//! Queue::new(&backend)?.upload([CopyOp::new(&Arc::new(source), &mut slot)])?;
//!
//! assert_eq!(sim.peek(slot.address(), 4)?, [POISON; 4]);
//! slot.wait()?;
//! assert_eq!(sim.peek(slot.address(), 4)?, [7; 4]);
//! # Ok::<(), hostpin_hal::Error>(())
//! ```

mod backend;
mod faults;
mod kernel_memory;
mod memory;
mod sparse;
mod spill;
mod stream;
mod work;

use std::{collections::BTreeMap, sync::Arc};

pub use faults::{Call, PinRequest};
use hostpin_hal::{
    ChunkPolicy, DeviceInfo, DeviceKind, Error, PinLedger, Result, Route, kernel::Launch,
    os::Process,
};
pub use memory::Live;
use parking_lot::{Mutex, MutexGuard, ReentrantMutex};
pub use stream::Stream;

/// The value of every byte that must not be read.
pub const POISON: u8 = 0xDB;

/// A simulated device. Its methods set the scene and read the evidence; none counts as a call.
pub struct Sim {
    info: DeviceInfo,
    ledger: PinLedger,
    shared: Arc<Shared>,
}

struct Shared {
    state: Mutex<State>,
    /// Held while work runs and kernels report, which they do with `state` unlocked.
    running: ReentrantMutex<()>,
    process: Process,
}

impl Shared {
    /// The state, for a call of a backend trait. A forked child gets an error and never waits.
    fn enter(&self) -> Result<MutexGuard<'_, State>> {
        self.process.check("sim")?;
        Ok(self.state.lock())
    }
}

struct State {
    faults: faults::Faults,
    memory: memory::Memory,
    work: work::Work,
    /// By stream: the graph that it is capturing.
    captures: BTreeMap<u64, Vec<Launch>>,
    policy: ChunkPolicy,
    available_ram: Option<u64>,
    slow_polls: u32,
    queues: usize,
    violations: Vec<String>,
}

impl State {
    /// Keeps the reason for a broken contract and turns it into the call's error.
    fn police<T>(&mut self, outcome: Result<T, String>) -> Result<T> {
        outcome.map_err(|violation| {
            self.violations.push(violation.clone());
            Error::Invalid(violation)
        })
    }
}

impl Sim {
    /// A discrete card that grants every pin by either route. Its 80 GiB of VRAM leave room for
    /// any [machine](crate::machine) that is laid over it.
    pub fn new() -> Arc<Self> {
        Self::with_vram(80 << 30)
    }

    /// The same card with `bytes` of VRAM.
    pub fn with_vram(bytes: u64) -> Arc<Self> {
        Self::with_info(DeviceInfo::new("sim", "Simulated GPU", DeviceKind::Discrete, bytes))
    }

    /// Any device, such as an integrated one or one that limits a single allocation.
    pub fn with_info(info: DeviceInfo) -> Arc<Self> {
        let mut policy = ChunkPolicy::default();
        policy.route = Route::Register;
        let state = Mutex::new(State {
            faults: faults::Faults::default(),
            memory: memory::Memory::new(),
            work: work::Work::default(),
            captures: BTreeMap::new(),
            policy,
            available_ram: None,
            slow_polls: 3,
            queues: 0,
            violations: Vec::new(),
        });
        let shared =
            Shared { state, running: ReentrantMutex::new(()), process: Process::current() };
        Arc::new(Self { info, ledger: PinLedger::default(), shared: Arc::new(shared) })
    }

    /// Replaces the policy, which at first is the default one with the register route.
    pub fn set_policy(&self, policy: ChunkPolicy) {
        self.shared.state.lock().policy = policy;
    }

    /// Reports `bytes` of available RAM from now on, whatever the host has.
    pub fn set_available_ram(&self, bytes: u64) {
        self.shared.state.lock().available_ram = Some(bytes);
    }

    /// How often a fence with work ahead of it answers "not yet" before that work runs. At first it
    /// is three times. With none, the device never seems to lag behind the host.
    pub fn set_slow_polls(&self, polls: u32) {
        self.shared.state.lock().slow_polls = polls;
    }

    /// Whether existing memory can be registered. At first it can.
    pub fn set_registering(&self, supported: bool) {
        self.shared.state.lock().faults.no_registering = !supported;
    }

    /// Whether read-only memory can be registered, where any can. At first it can.
    pub fn set_registering_read_only(&self, supported: bool) {
        self.shared.state.lock().faults.no_read_only = !supported;
    }

    /// Whether device pages can be mapped. At first they can.
    pub fn set_mapping(&self, supported: bool) {
        self.shared.state.lock().faults.no_mapping = !supported;
    }

    /// Whether the project's kernels can be loaded. At first they can.
    pub fn set_kernels(&self, supported: bool) {
        self.shared.state.lock().faults.no_kernels = !supported;
    }

    /// How far the aliases of later pins lie from their host pointers, or `None` for no alias. At
    /// first they differ.
    pub fn set_alias_offset(&self, offset: Option<u64>) {
        self.shared.state.lock().memory.alias_offset = offset;
    }

    /// Refuses every pin for which `rule` is true. The rule must not call this simulator.
    pub fn refuse_pins(&self, rule: impl FnMut(&PinRequest) -> bool + Send + 'static) {
        self.shared.state.lock().faults.refuse = Some(Box::new(rule));
    }

    /// Fails one call with `error`: the next if `n` is 0, the one after if 1, and so on.
    ///
    /// A failed batch is left partly enqueued. A failed release still releases, since its caller
    /// can do no more and [`live`](Self::live) should show only the caller's leaks.
    pub fn fail_nth(&self, n: u64, error: Error) {
        let faults = &mut self.shared.state.lock().faults;
        faults.once.insert(faults.total().saturating_add(n), error);
    }

    /// Fails every call of one kind. `error` must not call this simulator.
    pub fn fail_all(&self, call: Call, error: impl Fn() -> Error + Send + 'static) {
        self.shared.state.lock().faults.always.insert(call, Box::new(error));
    }

    /// Cancels the failures set by [`fail_nth`](Self::fail_nth) and [`fail_all`](Self::fail_all).
    pub fn heal(&self) {
        let faults = &mut self.shared.state.lock().faults;
        faults.once.clear();
        faults.always.clear();
    }

    /// Drops all pending work and fails every later call with [`Error::DeviceLost`].
    pub fn lose_device(&self) {
        let mut state = self.shared.state.lock();
        state.faults.lost = true;
        let abandoned = state.work.abandon();
        // A kernel's closure may own buffers, whose destructors call back in.
        drop(state);
        drop(abandoned);
    }

    /// Driver calls so far, failed ones too.
    pub fn calls(&self) -> u64 {
        self.shared.state.lock().faults.total()
    }

    /// Driver calls of one kind so far.
    pub fn calls_of(&self, call: Call) -> u64 {
        self.shared.state.lock().faults.count(call)
    }

    /// What is allocated now. Once its users are gone, anything here is a leak.
    pub fn live(&self) -> Live {
        let state = self.shared.state.lock();
        Live { queues: state.queues, ..state.memory.live() }
    }

    /// Every breach of the contract so far, in words.
    pub fn violations(&self) -> Vec<String> {
        self.shared.state.lock().violations.clone()
    }

    /// The bytes at a device address or an alias as they are now. No pending work runs.
    pub fn peek(&self, address: u64, len: usize) -> Result<Vec<u8>> {
        self.shared.state.lock().memory.read(address, len).map_err(Error::Invalid)
    }

    /// A new stream on which a simulated engine computes.
    pub fn stream(&self) -> Arc<Stream> {
        Arc::new(Stream::new(self.shared.clone()))
    }

    /// Runs the pending work of every queue and stream, as time passing would.
    pub fn run_all(&self) {
        let ends = self.shared.state.lock().work.ends();
        ends.into_iter().for_each(|end| self.shared.run_to(end));
    }
}
