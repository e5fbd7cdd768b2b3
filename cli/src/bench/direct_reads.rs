//! The disk with nothing of hostpin's in between: a queue of direct reads that never runs dry.

use std::{collections::HashMap, fs::File, path::Path, sync::Mutex};

use anyhow::Result;
use expert_memory::{ExpertId, Model};
use hostpin_hal::{HostBuffer, os::DataFile};

use super::race::{on_threads, rate};

/// A longer part is read in pieces of this size.
const MAX_READ: u64 = 16 << 20;

pub struct DirectReads<'a> {
    model: &'a Model,
    files: HashMap<&'a Path, File>,
    /// One for each read in flight, in huge pages.
    buffers: Vec<HostBuffer>,
}

impl<'a> DirectReads<'a> {
    pub fn new(model: &'a Model, depth: usize) -> Result<Self> {
        let files = model.files().map(|path| Ok((path, open(path)?))).collect::<Result<_>>()?;
        let buffer = |_| HostBuffer::map(MAX_READ as usize, true);
        Ok(Self { model, files, buffers: (0..depth).map(buffer).collect::<Result<_, _>>()? })
    }

    /// The GB/s of one read for each of `experts`, or for each part where those lie apart, widened
    /// to whole blocks.
    pub fn rate<'b>(&mut self, experts: impl Iterator<Item = &'b ExpertId>) -> Result<f64> {
        let (block, mut reads, mut bytes) = (DataFile::BLOCK as u64, Vec::new(), 0);
        for &id in experts {
            let mut parts = Vec::new();
            for (number, part) in self.model.catalog().expert(id)?.parts.iter().enumerate() {
                let at = self.model.location(id, number)?;
                parts.push((at.file, at.offset, at.offset + part.bytes as u64));
                bytes += part.bytes as u64;
            }
            for run in parts.chunk_by(|a, b| (a.0, a.2) == (b.0, b.1)) {
                let ((file, start, _), end) =
                    (run[0], run[run.len() - 1].2.next_multiple_of(block));
                let starts = (start / block * block..end).step_by(MAX_READ as usize);
                reads.extend(starts.map(|at| (&self.files[file], at, MAX_READ.min(end - at))));
            }
        }
        let reads = Mutex::new(reads.into_iter());
        let next = || reads.lock().ok()?.next();
        let work = |buffer: &mut HostBuffer| -> Result<()> {
            while let Some((file, offset, len)) = next() {
                read(file, offset, &mut buffer[..len as usize])?;
            }
            Ok(())
        };
        rate(bytes, || on_threads(self.buffers.iter_mut().map(|buffer| || work(buffer))))
    }
}

#[cfg(target_os = "linux")]
fn open(path: &Path) -> Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    Ok(File::options().read(true).custom_flags(libc::O_DIRECT).open(path)?)
}

/// Reads into `into`. Only the end of the file makes a read short.
#[cfg(target_os = "linux")]
fn read(file: &File, offset: u64, into: &mut [u8]) -> Result<usize> {
    Ok(std::os::unix::fs::FileExt::read_at(file, into, offset)?)
}

#[cfg(not(target_os = "linux"))]
fn open(_: &Path) -> Result<File> {
    Err(super::Skipped("direct reads need Linux").into())
}

#[cfg(not(target_os = "linux"))]
fn read(_: &File, _: u64, _: &mut [u8]) -> Result<usize> {
    Err(super::Skipped("direct reads need Linux").into())
}
