//! Handing the slots to the kernel for a step, and taking them back.
//!
//! The table has each expert's slot, score and pinned address, and then the ring and the standby
//! list. SPIR-V has no clock, so on every backend the kernel measures its wait for the host by
//! counting polls, and the self-test finds how many polls make a second.

use std::sync::{
    Arc,
    mpsc::{self, Receiver},
};

use hostpin_hal::{
    Timeline,
    resolve::{self, Fault, Layer, Log},
};

use super::{expert_id, miss_handler::MissHandler, warn_unless_lost};
use crate::{
    Busy, Error, Result,
    pins::Pinner,
    store::{
        cache::Cache,
        placement::WriteBack,
        transfer::{Engine, Failure},
        upkeep::Upkeep,
        worker::Worker,
    },
};

/// A long download starves the kernel's reads of the link, and short ones with pauses between them
/// hardly do. So a step's write-backs go in calls of this many bytes.
const WRITE_BACK_CALL_BYTES: usize = 256 << 10;
/// The calls are made longer to stay near this many in one step.
const WRITE_BACK_CALLS: usize = 512;

pub(super) struct OnDevice {
    miss_handler: MissHandler,
    /// Makes the write-backs' many driver calls, which the engine's thread has no time for.
    write_back_worker: Worker,
    /// Tells when the write-backs of the present step are enqueued.
    write_backs: Option<Receiver<Result<()>>>,
    /// Only [`open`](Self::open) and [`close`](Self::close) may open and close it.
    pub table: resolve::Table,
    /// How many slots the ring had at the start of the present step, leased ones included.
    ring_slots: usize,
}

impl OnDevice {
    pub fn new(engine: &Engine, pinner: &Pinner) -> Result<Self> {
        let table = resolve::Table::new(&engine.backend, layers(engine), |len| pinner.pin(len))?;
        Ok(Self {
            miss_handler: MissHandler::new(table.doorbell()),
            write_back_worker: Worker::new("hostpin-write"),
            write_backs: None,
            table,
            ring_slots: 0,
        })
    }

    pub fn miss_handler(&self) -> &MissHandler {
        &self.miss_handler
    }

    /// After an error no step is under way.
    pub fn open(
        &mut self,
        cache: &Cache,
        _locked: &Upkeep,
        timeline: &Arc<dyn Timeline>,
    ) -> Result<()> {
        let engine = &cache.engine;
        let mut state = engine.state_once_written(|it| it.unwritten(it.stale_rows()))?;
        state.begin_step();
        self.ring_slots = state.placement().ring_slots();
        // These experts become victims only in a later step, so that no miss waits for a write-back.
        let write_backs = state.placement_mut().write_back_standby();
        let readers = state.publish(&mut self.table);
        drop(state);

        let opened = readers.and_then(|readers| {
            let ordered = readers.iter().try_for_each(|(slot, reader)| {
                let ordered = reader.order_before(timeline);
                ordered.inspect_err(|_| engine.state().placement_mut().suspect(*slot))
            });
            engine.fences.drop_later(readers.into_iter().map(|(_, reader)| reader));
            ordered?;
            if self.table.needs_host() {
                self.miss_handler.begin_step(engine)?;
            }
            Ok(self.table.open(timeline)?)
        });
        self.start_write_backs(engine, write_backs);
        if opened.is_err() {
            self.miss_handler.end_step(false);
            // With no step open, closing only forgets the slots that were added.
            let _ = (self.table.close(), self.await_write_backs());
            cache.end_step(engine.state());
        }
        opened
    }

    /// Waits for the step. If that wait fails, the step is still under way.
    pub fn close(&mut self, cache: &Cache) -> Result<(), Failure> {
        // One failed wait says little about the work behind it, so ask twice.
        let log = self.table.close().or_else(|_| self.table.close());
        let failure = self.miss_handler.end_step(log.as_ref().is_ok_and(|it| it.fault.is_none()));
        let (log, engine) = (log.map_err(Error::from)?, &cache.engine);
        let written = warn_unless_lost(cache, self.await_write_backs());
        let unchanged = check_files(engine, &log);
        engine.meters.awaited_bytes.add(log.sent_bytes);
        let mut state = engine.state();
        state.apply(&log, unchanged.is_ok());
        cache.end_step(state);
        match (log.fault, failure) {
            (Some(Fault::NotStaged), Some(failure)) => Err(failure),
            (Some(fault), _) => Err(error_for(fault, self.ring_slots).into()),
            (None, _) => Ok(unchanged.and(written)?),
        }
    }

    fn start_write_backs(&mut self, engine: &Arc<Engine>, write_backs: Vec<WriteBack>) {
        if write_backs.is_empty() {
            return;
        }
        let bytes: usize = write_backs.iter().map(|it| engine.inventory.size(it.expert)).sum();
        let call_bytes = bytes.div_ceil(WRITE_BACK_CALLS).next_multiple_of(WRITE_BACK_CALL_BYTES);
        let (engine, (sender, receiver)) = (engine.clone(), mpsc::sync_channel(1));
        self.write_backs = Some(receiver);
        let task = move |_: &_| _ = sender.send(engine.write_back(&write_backs, Some(call_bytes)));
        self.write_back_worker.run(task);
    }

    /// Waits until the write-backs are enqueued, and not until they are over.
    fn await_write_backs(&mut self) -> Result<()> {
        let Some(receiver) = self.write_backs.take() else { return Ok(()) };
        receiver.recv().expect("only a driver's panic ends the task")
    }
}

fn layers(engine: &Engine) -> Vec<Layer> {
    let (Engine { inventory, classes, .. }, state) = (engine, engine.state());
    let layer = |experts: &[usize]| {
        let ids = experts.iter().map(|&it| (inventory.expert(it).id.expert, it)).collect();
        let mut layer = Layer::new(inventory.layer(experts[0]), inventory.size(experts[0]), ids);
        layer.bank = classes.of(experts[0]);
        layer.ranges = classes.layout(layer.bank).parts.len().max(1);
        layer.widest = state.placement().widest_token_beside(experts[0]);
        layer
    };
    let held = Vec::from_iter(inventory.held());
    held.chunk_by(|&a, &b| inventory.layer(a) == inventory.layer(b)).map(layer).collect()
}

/// Fails if the kernel may have read pages of a file that was written meanwhile.
fn check_files(engine: &Engine, log: &Log) -> Result<()> {
    if !engine.state().is_in_place() {
        return Ok(());
    }
    let missed = log.lookups.iter().filter(|it| it.misses > 0).map(|it| it.expert);
    engine.inventory.check_unchanged(&Vec::from_iter(missed))
}

fn error_for(fault: Fault, ring_slots: usize) -> Error {
    match fault {
        Fault::BadId { layer, id } => {
            expert_id(layer, id).map_or_else(|beyond| beyond, Error::UnknownExpert)
        }
        Fault::TooManyMisses { misses, .. } if misses <= ring_slots.min(resolve::MAX_MISSES) => {
            Busy::RingLeased.into()
        }
        Fault::TooManyMisses { misses, slots } => Error::RingTooSmall { misses, slots },
        Fault::NotStaged => Busy::SlowRead.into(),
        Fault::Stray => Error::Invalid("a graph that resolves was launched outside a step".into()),
        _ => Error::Invalid("two streams resolved at the same time".into()),
    }
}
