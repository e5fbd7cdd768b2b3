//! The part of an inference engine that hostpin sees: a stream of its own, and a loop over layers.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use anyhow::Result;
use crc32fast::Hasher;
use expert_memory::{Config, Expert, ExpertId, ExpertSource, Progress, Stats, Store, Trace};
use hostpin_hal::{self as hal, Backend, DeviceInfo, Queue, Timeline};
use serde::Serialize;

use crate::{
    captured::Captured,
    interrupt,
    readback::Readback,
    terminal::{self, Counting},
};

/// A pass of more tokens than this evicts nothing.
const SMALL_BATCH: usize = 16;

pub struct Engine {
    pub device: DeviceInfo,
    pub store: Store,
    pub timeline: Arc<dyn Timeline>,
    /// Fetches of at most this many experts never overflow the ring.
    pub ring_slots: usize,
    /// Where the store was loaded to resolve, a stream for that.
    pub stream: Option<Queue>,
    /// With it, every fetched expert is checked.
    readback: Option<Readback>,
}

/// What came back from the device, all of it equal to the file.
#[derive(Clone, Copy, Serialize)]
pub struct Verified {
    pub experts: usize,
    pub crc32: u32,
}

/// A finished replay.
pub struct Played {
    pub seconds: f64,
    /// The store's counts after each pass.
    pub history: Vec<Stats>,
    /// Whether each token was one launch of a graph.
    pub is_graph: bool,
}

impl Engine {
    /// Loads `source` with a progress bar.
    pub fn load(
        backend: &Arc<dyn Backend>,
        source: Arc<dyn ExpertSource>,
        config: &Config,
        verify: bool,
    ) -> Result<Self> {
        interrupt::catch()?;
        // These come first: a driver that has refused a pin may refuse these as well.
        let queue = backend.create_queue()?;
        let stream = config.resolve.then(|| match Queue::for_kernels(backend) {
            Err(lost @ hal::Error::DeviceLost { .. }) => Err(lost),
            // The store's warning says why.
            stream => stream.or_else(|_| Queue::new(backend)),
        });
        let stream = stream.transpose()?;
        let readback = verify.then(|| Readback::new(backend, queue.clone(), source.clone()));
        let readback = readback.transpose()?;

        let bar = terminal::progress("Loading", Counting::Bytes, source.catalog().bytes())?;
        let store = Store::load_with_progress(backend.clone(), source, config, |at: Progress| {
            bar.set_length(at.total_bytes);
            bar.set_position(at.done_bytes);
            interrupt::flow()
        })?;
        let ring_slots = store.report().vram.map_or(1, |vram| vram.ring_slots);
        let device = backend.info().clone();
        Ok(Self { device, store, timeline: queue, ring_slots, stream, readback })
    }

    pub fn show_warnings(self) -> Self {
        self.store.report().warnings.iter().for_each(terminal::warn);
        self
    }

    /// Brings `experts` to the device, in parts where they could overflow the ring. Returns the
    /// CRC-32 of what was read back.
    pub fn fetch(&mut self, experts: &[ExpertId]) -> Result<Hasher> {
        let mut crc = Hasher::new();
        for part in experts.chunks(self.ring_slots) {
            let lease = self.store.fetch(part, &self.timeline)?;
            if let Some(readback) = &mut self.readback {
                crc.combine(&readback.check(&lease)?);
            }
        }
        Ok(crc)
    }

    /// Waits for everything that was fetched.
    pub fn wait(&self) -> Result<()> {
        Ok(self.timeline.record()?.wait()?)
    }

    /// Fetches one token's experts layer by layer, and waits as an engine does to sample it.
    pub fn decode<'a>(&mut self, layers: impl Iterator<Item = &'a [ExpertId]>) -> Result<()> {
        for experts in layers {
            interrupt::check()?;
            self.fetch(experts)?;
            self.store.advance()?;
        }
        self.wait()?;
        Ok(self.store.end_token()?)
    }

    /// Decodes the tokens of one pass, fetching each layer's experts once for all of them.
    fn decode_together<'a>(
        &mut self,
        tokens: impl ExactSizeIterator<Item = impl Iterator<Item = &'a [ExpertId]>>,
    ) -> Result<()> {
        if tokens.len() > SMALL_BATCH {
            self.store.begin_batch()?;
        }
        let distinct: BTreeSet<ExpertId> = tokens.flatten().flatten().copied().collect();
        self.decode(Vec::from_iter(distinct).chunk_by(|a, b| a.layer == b.layer))
    }

    /// Decodes `trace`. Swaps land between tokens, so the counts do not depend on timing.
    ///
    /// An engine that resolves still fetches a pass of several tokens, as it would a prompt.
    pub fn replay(&mut self, trace: &Trace) -> Result<Played> {
        let bar = terminal::progress("Replaying", Counting::Steps, trace.tokens().len() as u64)?;
        bar.set_message("tokens");
        let checked = self.readback.as_ref().map(Readback::source);
        let capture = |stream| Captured::new(&self.store, stream, trace, self.ring_slots, checked);
        let mut captured = self.stream.as_ref().map(capture).transpose()?;
        let (started, mut history) = (Instant::now(), Vec::new());
        let mut tokens = trace.tokens();
        for pass in trace.passes() {
            interrupt::check()?;
            match (pass, &mut captured) {
                (1, Some(captured)) => tokens.next().map_or(Ok(()), |it| captured.decode(it))?,
                (1, None) => tokens.next().map_or(Ok(()), |layers| self.decode(layers))?,
                _ => self.decode_together(tokens.by_ref().take(pass))?,
            }
            self.store.settle()?;
            history.push(self.store.stats());
            bar.inc(pass as u64);
        }
        let is_graph = captured.is_some_and(|captured| captured.is_graph());
        Ok(Played { seconds: started.elapsed().as_secs_f64(), history, is_graph })
    }

    /// Checks every expert, if this engine verifies. The store counts these fetches as uses, so
    /// this comes last and takes the engine.
    pub fn verify_all(mut self) -> Result<Option<Verified>> {
        if self.readback.is_none() {
            return Ok(None);
        }
        let store = self.store.clone();
        let experts = store.catalog().experts();
        let bar = terminal::progress("Verifying", Counting::Bytes, store.catalog().bytes())?;
        let mut crc = Hasher::new();
        store.begin_batch()?;
        for batch in experts.chunks(self.ring_slots) {
            interrupt::check()?;
            let ids: Vec<_> = batch.iter().map(|expert| expert.id).collect();
            crc.combine(&self.fetch(&ids)?);
            bar.inc(batch.iter().map(Expert::bytes).sum::<usize>() as u64);
        }
        Ok(Some(Verified { experts: experts.len(), crc32: crc.finalize() }))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use expert_memory::{Model, SyntheticModel};
    use hostpin_backends::sim::{Live, Sim};

    use super::*;

    #[test]
    fn one_wrong_byte_is_named_and_nothing_leaks() {
        let folder = tempfile::tempdir().unwrap();
        let layers = vec![vec![1000, 300]; 2];
        let model = SyntheticModel::new(layers, 4).write(folder.path().join("m.safetensors"));
        let (model, sim) = (Arc::new(model.unwrap()), Sim::new());
        let backend = sim.clone() as Arc<dyn Backend>;
        let mut engine = Engine::load(&backend, model.clone(), &Config::default(), false).unwrap();

        // The device is compared with a copy of the file that differs in one byte.
        let part = model.location(ExpertId::new(1, 2), 1).unwrap();
        let (mut bytes, copy) = (fs::read(part.file).unwrap(), folder.path().join("copy"));
        bytes[part.offset as usize + 299] = 0;
        fs::write(&copy, bytes).unwrap();
        let (copy, queue) = (Arc::new(Model::open(copy).unwrap()), backend.create_queue().unwrap());
        engine.readback = Some(Readback::new(&backend, queue.clone(), copy).unwrap());
        engine.timeline = queue;

        let error = engine.verify_all().err().unwrap().to_string();
        assert!(error.starts_with("expert 2 of layer 1 is wrong on the device: byte 299 of"));
        assert!(error.ends_with("the file has 0x00"), "{error}");
        assert_eq!((sim.live(), sim.violations()), (Live::default(), vec![]));
    }
}
