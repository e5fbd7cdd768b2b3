//! One file of a model.

use std::{
    io::{self, BufReader, ErrorKind, Read},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use hostpin_hal::os::DataFile;

use crate::{
    Result,
    files::{At, fault, refuse, refuse_placeholder},
};

/// Shorter reads share their pages with their neighbours, and gain from the cache.
const MIN_DIRECT_BYTES: usize = 64 << 10;

/// After this many warm reads in a row, only one in as many is checked. Asking takes the lock on
/// the address space, and on every read that cost a load 15% beside a driver that pins.
const WARM_STREAK: usize = 64;

pub(super) struct Shard {
    path: PathBuf,
    file: DataFile,
    direct_works: AtomicBool,
    warm_streak: AtomicUsize,
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self> {
        let file = DataFile::open(path).at(path)?;
        let shard =
            Self { path: path.into(), file, direct_works: true.into(), warm_streak: 0.into() };
        shard.start().and_then(|start| refuse_placeholder(&start)).at(path)?;
        Ok(shard)
    }

    /// Opens one of `count` files that another file calls for.
    pub fn open_one_of(count: usize, path: &Path) -> Result<Self> {
        if path.try_exists().is_ok_and(|exists| !exists) {
            return Err(fault!("this shard is missing; the model has {count}")).at(path);
        }
        Self::open(path)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn bytes(&self) -> u64 {
        self.file.bytes()
    }

    /// Enough of the first bytes to tell what the file is.
    pub fn start(&self) -> io::Result<Vec<u8>> {
        let mut start = vec![0; self.bytes().min(64) as usize];
        self.file.read(0, &mut start)?;
        Ok(start)
    }

    /// The file as a stream, for its header.
    pub fn reader(&self) -> impl Read {
        BufReader::with_capacity(64 << 10, Cursor { file: &self.file, offset: 0 })
    }

    /// Refuses a file that is shorter than its header says.
    pub fn expect_bytes(&self, needed: u64) -> io::Result<()> {
        let bytes = self.bytes();
        if bytes < needed {
            refuse!(
                "the file is truncated to {bytes} of {needed} bytes; it may be a partial download"
            );
        }
        Ok(())
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.file.read(offset, into).map_err(|error| {
            let (path, end) = (self.path.display(), offset + into.len() as u64);
            let message = match error.kind() {
                ErrorKind::UnexpectedEof => {
                    format!("{path}: the file shrank after it was opened, to under {end} bytes")
                }
                _ => format!("{path}: at byte {offset}: {error}"),
            };
            io::Error::new(error.kind(), message)
        })
    }

    /// Reads from the page cache what is there, and otherwise around it.
    pub fn read_once(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let cold = into.len() >= MIN_DIRECT_BYTES
            && self.direct_works.load(Relaxed)
            && self.seems_cold(offset + into.len() as u64 / 2);
        if cold {
            let Err(error) = self.file.read_direct(offset, into) else { return Ok(()) };
            // If the fault is the file's and not the method's, the plain read reports it.
            tracing::debug!(path = %self.path.display(), %error, "direct reads are off");
            self.direct_works.store(false, Relaxed);
        }
        self.read(offset, into)
    }

    /// One page stands for a range: a wrong guess costs only time. It is the middle one, since the
    /// reads of neighbours bring in both ends.
    fn seems_cold(&self, middle: u64) -> bool {
        let streak = self.warm_streak.fetch_add(1, Relaxed);
        let is_sampled = streak < WARM_STREAK || streak.is_multiple_of(WARM_STREAK);
        let cold = is_sampled && self.file.is_cached(middle) == Some(false);
        if cold {
            self.warm_streak.store(0, Relaxed);
        }
        cold
    }
}

struct Cursor<'a> {
    file: &'a DataFile,
    offset: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = (self.file.bytes() - self.offset).min(into.len() as u64) as usize;
        self.file.read(self.offset, &mut into[..len])?;
        self.offset += len as u64;
        Ok(len)
    }
}
