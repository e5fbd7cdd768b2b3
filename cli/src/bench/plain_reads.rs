//! Reading a model's experts with no layout and no bookkeeping: long runs, on many threads.

use std::{io, ops::Range, sync::Mutex};

use anyhow::{Context, Result, ensure};
use expert_memory::Model;
use hostpin_hal::{HostBuffer, os::DataFile};

use super::{Skipped, race::on_threads};
use crate::interrupt;

/// How much of a file may be in the wrong state for it to count as warm, or as cold.
pub const STRAY_SHARE: f64 = 0.02;
/// A whole number of huge pages, so that threads seldom wait for each other's faults.
const SPAN_BYTES: u64 = 16 << 20;

/// [`DataFile::read`] or [`DataFile::read_direct`].
pub type Read = fn(&DataFile, u64, &mut [u8]) -> io::Result<()>;

pub struct PlainReads {
    files: Vec<DataFile>,
    /// The number of a file, and a range of it that holds only experts.
    spans: Vec<(usize, Range<u64>)>,
    threads: usize,
}

impl PlainReads {
    pub fn new(model: &Model, threads: usize) -> Result<Self> {
        let paths: Vec<_> = model.files().collect();
        let mut parts = Vec::new();
        for expert in model.catalog().experts() {
            for (number, part) in expert.parts.iter().enumerate() {
                let at = model.location(expert.id, number)?;
                let file =
                    paths.iter().position(|path| *path == at.file).context("no such file")?;
                parts.push((file, at.offset, at.offset + part.bytes as u64));
            }
        }
        parts.sort_unstable();
        let runs = parts.chunk_by(|a, b| (a.0, a.2) == (b.0, b.1));
        let spans = runs.flat_map(|run| {
            let ((file, start, _), (_, _, end)) = (run[0], run[run.len() - 1]);
            let starts = (start..end).step_by(SPAN_BYTES as usize);
            starts.map(move |at| (file, at..end.min(at + SPAN_BYTES)))
        });
        let files = paths.into_iter().map(DataFile::open).collect::<Result<_, _>>()?;
        Ok(Self { files, spans: spans.collect(), threads })
    }

    /// Fills `memory`, which is as long as all the experts.
    pub fn fill(&self, mut memory: HostBuffer, read: Read) -> Result<HostBuffer> {
        let mut rest = &mut memory[..];
        let jobs = self.spans.iter().map_while(|(file, span)| {
            let into = rest.split_off_mut(..(span.end - span.start) as usize)?;
            Some((&self.files[*file], span.start, into))
        });
        let jobs = Mutex::new(jobs);
        let next = || jobs.lock().ok()?.next();
        let work = || -> Result<()> {
            while let Some((file, offset, into)) = next() {
                interrupt::check()?;
                read(file, offset, into)?;
            }
            Ok(())
        };
        on_threads((0..self.threads).map(|_| work))?;
        Ok(memory)
    }

    /// The share of the experts in the page cache, by samples, if the system tells.
    pub fn cached_share(&self) -> Option<f64> {
        let mut cached = 0;
        for (file, span) in &self.spans {
            cached += u32::from(self.files[*file].is_cached(span.start.midpoint(span.end))?);
        }
        Some(f64::from(cached) / self.spans.len() as f64)
    }

    /// Drops the files from the page cache.
    pub fn cool(&self) -> Result<()> {
        let is_evicted = self.files.iter().try_for_each(DataFile::evict).is_ok();
        ensure!(
            is_evicted && self.cached_share().is_some_and(|share| share <= STRAY_SHARE),
            Skipped(
                "the model cannot be dropped from the page cache; that needs Linux, and a file \
                 of your own on a real disk (see --scratch)"
            )
        );
        Ok(())
    }

    pub fn has_direct_reads(&self) -> bool {
        self.files.iter().all(|file| file.read_direct(0, &mut [0]).is_ok())
    }
}
