//! Sampling contenders in turn, so that drift hits them all alike.

use std::{panic, thread, time::Instant};

use anyhow::{Context, Result};
use hostpin_hal::Error;

use super::{
    plan::Plan,
    row::{Role, Row, Series},
};
use crate::{
    interrupt,
    terminal::{self, Counting},
};

/// One way to do a row's work. Each call does the work once and returns its figure.
pub struct Contender<'a> {
    role: Role,
    name: &'static str,
    run: Box<dyn FnMut() -> Result<f64> + 'a>,
    samples: Vec<f64>,
    spent_seconds: f64,
    is_done: bool,
}

impl Role {
    pub fn by<'a>(
        self,
        name: &'static str,
        run: impl FnMut() -> Result<f64> + 'a,
    ) -> Contender<'a> {
        let (run, samples) = (Box::new(run), Vec::new());
        Contender { role: self, name, run, samples, spent_seconds: 0.0, is_done: false }
    }
}

impl Contender<'_> {
    /// Records a run's `figure`. The run cost `seconds` of the contender's `allowed` seconds,
    /// setting up and releasing included.
    fn record(&mut self, figure: f64, seconds: f64, allowed: f64, is_warm_up: bool) {
        self.spent_seconds += seconds;
        self.is_done = self.spent_seconds + seconds > allowed;
        // A contender with no time for a second run has only its warm-up to show.
        if self.is_done || !is_warm_up {
            self.samples.push(figure);
        }
    }
}

/// Fills `row` with a series for each contender. A rival that the driver refuses becomes a note.
pub fn race(plan: &Plan, mut row: Row, mut contenders: Vec<Contender>) -> Result<Row> {
    let count = contenders.len();
    let bar = terminal::progress(row.name, Counting::Steps, 1 + plan.repeats as u64)?;
    for round in 0..=plan.repeats {
        // The order rotates, so that no contender is always first.
        for turn in (round..).take(count) {
            let contender = &mut contenders[turn % count];
            if contender.is_done {
                continue;
            }
            interrupt::check()?;
            bar.set_message(contender.name);
            let started = Instant::now();
            match (contender.run)() {
                Err(error) if contender.role != Role::Hostpin && is_refusal(&error) => {
                    contender.is_done = true;
                    row.notes.push(format!("{}: {error}", contender.name));
                }
                figure => {
                    let (figure, seconds) = (figure.context(contender.name)?, started.elapsed());
                    contender.record(figure, seconds.as_secs_f64(), plan.seconds, round == 0);
                }
            }
        }
        bar.inc(1);
    }
    let series = contenders.into_iter().filter_map(|it| Series::new(it.role, it.name, it.samples));
    row.series.extend(series);
    Ok(row)
}

fn is_refusal(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(Error::is_refusal)
}

/// The seconds that `work` takes. What it returns is released after the clock has stopped.
pub fn seconds<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let started = Instant::now();
    let _held = work()?;
    Ok(started.elapsed().as_secs_f64())
}

/// Runs each of `workers` on a thread of its own. Fewer threads would measure something else, so a
/// thread that cannot start is an error.
pub fn on_threads(workers: impl Iterator<Item = impl FnOnce() -> Result<()> + Send>) -> Result<()> {
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for worker in workers {
            let started = thread::Builder::new().spawn_scoped(scope, worker);
            threads.push(started.context("starting a reader thread")?);
        }
        for thread in threads {
            thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))?;
        }
        Ok(())
    })
}

/// The GB/s at which `work` moves `bytes`.
pub fn rate<T>(bytes: u64, work: impl FnOnce() -> Result<T>) -> Result<f64> {
    Ok(bytes as f64 / 1e9 / seconds(work)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The runs that count, of five after a warm-up that each cost `seconds` of eight.
    fn kept(seconds: f64) -> Vec<f64> {
        let mut contender = Role::Baseline.by("any", || Ok(0.0));
        for run in 0..=5 {
            if !contender.is_done {
                contender.record(run.into(), seconds, 8.0, run == 0);
            }
        }
        contender.samples
    }

    #[test]
    fn slow_contenders_get_fewer_samples_and_the_slowest_keep_their_warm_up() {
        assert_eq!(kept(0.1), [1.0, 2.0, 3.0, 4.0, 5.0]);
        assert_eq!(kept(2.0), [1.0, 2.0, 3.0]);
        assert_eq!(kept(12.0), [0.0]);
    }
}
