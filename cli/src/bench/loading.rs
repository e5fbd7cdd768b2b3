//! Loading the model file into pinned memory.

use std::sync::Arc;

use anyhow::{Result, ensure};
use expert_memory::{Config, Model, Store};
use hostpin_hal::{HostBuffer, Route, os::DataFile};

use super::{
    Skipped, link,
    plain_reads::{PlainReads, Read, STRAY_SHARE},
    plan::Plan,
    race::{race, rate, seconds},
    row::{
        Bound::{AtLeast, AtMost},
        GB_PER_SECOND,
        Role::{Baseline, Ceiling, Hostpin},
        Row,
    },
};
use crate::{engine::Engine, interrupt, terminal::size};

pub fn warm(plan: &Plan) -> Result<Row> {
    const ONE_ALLOCATION: &str = "one allocation, parallel reads";
    const BUFFERED: &str = "hostpin --buffered-reads";
    let job = Job::new(plan)?;
    let buffered = Arc::new(Model::open(plan.model()?)?.direct_reads(false));
    let allocate = || HostBuffer::allocate(&(plan.backend.clone() as _), job.bytes as usize);
    let one_allocation = || job.reads.fill(allocate()?, DataFile::read);
    let warm_rate = |work: &dyn Fn() -> Result<f64>| job.warm_up().and_then(|()| work());
    let contenders = vec![
        Hostpin.by("hostpin", || warm_rate(&|| job.load_rate(&job.model))),
        Ceiling.by("reads, never pinned", || warm_rate(&|| job.read_rate(DataFile::read))),
        Baseline.by(ONE_ALLOCATION, || warm_rate(&|| rate(job.bytes, one_allocation))),
        Baseline.by(BUFFERED, || warm_rate(&|| job.load_rate(&buffered))),
    ];
    job.warm_up()?;
    let title = format!("load {} from the page cache, all pinned", size(job.bytes));
    let row = race(plan, Row::new(plan, "load", title, GB_PER_SECOND), contenders)?;
    // Being ready for a cold disk must cost a warm file nothing beyond noise.
    Ok(row.of_ceiling(0.85).against(ONE_ALLOCATION, AtLeast(10.0)).against(BUFFERED, AtLeast(0.95)))
}

/// The load, and streaming from it.
pub fn in_place(plan: &Plan) -> Result<Vec<Row>> {
    const COPY: &str = "hostpin, a copy in its own RAM";
    let (job, mut config) = (Job::new(plan)?, plan.config.clone());
    config.route = Some(Route::InPlace);
    job.warm_up()?;
    let engine = Engine::load(&plan.backend, job.model.clone(), &config, false)?;
    let is_in_place = engine.group.report().total.route == Route::InPlace;
    ensure!(is_in_place, Skipped("this driver does not pin the file in place"));
    let stream = link::in_place(plan, &engine)?;
    drop(engine);

    let load =
        |config| job.warm_up().and_then(|()| rate(job.bytes, || job.load(&job.model, config)));
    let contenders =
        vec![Hostpin.by("hostpin", || load(&config)), Baseline.by(COPY, || load(&plan.config))];
    let title = format!("pin {} where it lies in the page cache", size(job.bytes));
    let load = race(plan, Row::new(plan, "in-place", title, GB_PER_SECOND), contenders)?;
    Ok(vec![load.against(COPY, AtLeast(1.0)), stream])
}

pub fn cold(plan: &Plan) -> Result<Row> {
    let job = Job::new(plan)?;
    // The first eviction also writes a new model out, which is no contender's time.
    job.reads.cool()?;
    let cold_read = |read| job.reads.cool().and_then(|()| job.read_rate(read));
    let mut contenders = vec![
        Hostpin.by("hostpin", || job.reads.cool().and_then(|()| job.load_rate(&job.model))),
        Ceiling.by("buffered reads", || cold_read(DataFile::read)),
    ];
    let title = format!("load {} from a cold disk, all pinned", size(job.bytes));
    let mut row = Row::new(plan, "cold", title, GB_PER_SECOND);
    if job.reads.has_direct_reads() {
        contenders.push(Ceiling.by("direct reads", || cold_read(DataFile::read_direct)));
    } else {
        row.notes.push("this file system has no direct reads".into());
    }
    Ok(race(plan, row, contenders)?.of_ceiling(0.9))
}

pub fn scale(plan: &Plan) -> Result<Row> {
    const TENTH: &str = "every tenth expert";
    let (job, mut tenth) = (Job::new(plan)?, plan.config.clone());
    tenth.experts =
        Some(job.model.catalog().experts().iter().step_by(10).map(|it| it.id).collect());
    let time = |config| job.warm_up().and_then(|()| seconds(|| job.load(&job.model, config)));
    let contenders =
        vec![Hostpin.by("hostpin", || time(&plan.config)), Baseline.by(TENTH, || time(&tenth))];
    job.warm_up()?;
    let title = format!("load {}, and a tenth of it", size(job.bytes));
    Ok(race(plan, Row::new(plan, "scale", title, "s"), contenders)?.against(TENTH, AtMost(11.0)))
}

struct Job<'a> {
    plan: &'a Plan,
    model: Arc<Model>,
    reads: PlainReads,
    bytes: u64,
}

impl<'a> Job<'a> {
    fn new(plan: &'a Plan) -> Result<Self> {
        let model = Arc::new(Model::open(plan.model()?)?);
        let (reads, bytes) = (PlainReads::new(&model, plan.threads)?, model.catalog().bytes());
        Ok(Self { plan, model, reads, bytes })
    }

    fn load(&self, model: &Arc<Model>, config: &Config) -> Result<Store> {
        let backend = self.plan.backend.clone();
        Ok(Store::load_with_progress(backend, model.clone(), config, |_| interrupt::flow())?)
    }

    fn load_rate(&self, model: &Arc<Model>) -> Result<f64> {
        rate(self.bytes, || self.load(model, &self.plan.config))
    }

    fn read_rate(&self, read: Read) -> Result<f64> {
        rate(self.bytes, || self.reads.fill(HostBuffer::map(self.bytes as usize, true)?, read))
    }

    /// Reads the file into the page cache, unless it is known to be there.
    fn warm_up(&self) -> Result<()> {
        let is_warm = |share| share >= 1.0 - STRAY_SHARE;
        if !self.reads.cached_share().is_some_and(is_warm) {
            self.read_rate(DataFile::read)?;
        }
        ensure!(
            self.reads.cached_share().is_none_or(is_warm),
            "the page cache cannot hold the model beside its loaded copy; choose a smaller --size"
        );
        Ok(())
    }
}
