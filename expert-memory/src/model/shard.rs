//! Reads from one file of a model.

use std::{
    io::{
        self,
        ErrorKind::{InvalidInput, NotFound, PermissionDenied, Unsupported},
    },
    ops::Range,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use hostpin_hal::os::{DataFile, DirectFile, MappedFile};

use super::{watch::Watch, zeros::Zeros};

/// Shorter reads share their pages with their neighbours, and gain from the cache.
const MIN_DIRECT_BYTES: usize = 64 << 10;

/// After this many warm reads in a row, only one in as many is checked. Asking takes the lock on
/// the address space, and on every read that cost a load 15% beside a driver that pins.
const WARM_STREAK: usize = 64;

/// All models together keep open at most one in this many of the files that the process may.
const DESCRIPTOR_SHARE: usize = 5;

static HELD_FILES: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Shard {
    path: PathBuf,
    access: Access,
    watch: Watch,
    pub zeros: Zeros,
    direct_works: AtomicBool,
    warm_streak: AtomicUsize,
}

enum Access {
    /// It stays open, so it survives being deleted or renamed over. It counts in [`HELD_FILES`].
    Held(DataFile),
    /// It is opened for each read.
    ByPath(PathBuf),
}

impl Shard {
    pub fn new(path: PathBuf, watch: Watch) -> Self {
        let access = Access::ByPath(path.clone());
        let zeros = Zeros::default();
        Self { path, access, watch, zeros, direct_works: true.into(), warm_streak: 0.into() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn bytes(&self) -> u64 {
        self.watch.bytes()
    }

    /// Prepares, once, to serve experts. Returns whether the file stays open.
    pub fn serve(&mut self) -> io::Result<bool> {
        let file = DataFile::open(&self.path)?;
        self.watch.watch_writes(&file)?;
        let most = DataFile::open_limit().map_or(usize::MAX, |limit| limit / DESCRIPTOR_SHARE);
        let take = |held| (held < most).then_some(held + 1);
        let stays_open = HELD_FILES.fetch_update(Relaxed, Relaxed, take).is_ok();
        if stays_open {
            self.watch.allow_renames();
        }
        self.access = match stays_open {
            true => Access::Held(file),
            // The working folder may change, and a download cache's link may.
            false => Access::ByPath(self.path.canonicalize()?),
        };
        Ok(stays_open)
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.checked(offset, |file| {
            file.read(offset, into)?;
            self.zeros.check_read(file, offset, into)
        })
    }

    /// Reads from the page cache what seems to be there, and otherwise around it.
    pub fn read_once(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let is_long = into.len() >= MIN_DIRECT_BYTES;
        self.read_around(offset, into, |file, middle| is_long && self.seems_cold(file, middle))
    }

    /// Reads from the page cache only what is known to be there, so that it does not grow.
    pub fn read_miss(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.read_around(offset, into, |file, middle| file.is_cached(middle) != Some(true))
    }

    /// For a miss that the caller reads by itself, and [checks](Self::check_read) afterwards. A file that
    /// does not stay open is left to [`read_miss`](Self::read_miss), to spare descriptors.
    pub fn open_cold(&self, offset: u64, len: usize) -> Option<DirectFile> {
        let Access::Held(file) = &self.access else { return None };
        let is_cold = self.direct_works.load(Relaxed)
            && file.is_cached(offset + len as u64 / 2) != Some(true);
        is_cold.then(|| file.direct().ok()).flatten()
    }

    /// One page stands for a range: a wrong guess costs only time. It is the middle one, since the
    /// reads of neighbours bring in both ends.
    fn read_around(
        &self,
        offset: u64,
        into: &mut [u8],
        is_cold: impl FnOnce(&DataFile, u64) -> bool,
    ) -> io::Result<()> {
        self.checked(offset, |file| {
            if self.direct_works.load(Relaxed) && is_cold(file, offset + into.len() as u64 / 2) {
                let Err(error) = file.read_direct(offset, into) else {
                    return self.zeros.check_read(file, offset, into);
                };
                // If the fault is the file's and not the method's, the plain read reports it.
                tracing::debug!(path = %self.path.display(), %error, "a direct read failed");
                // A process that is out of descriptors or memory may have some the next time.
                if matches!(error.kind(), InvalidInput | Unsupported | NotFound | PermissionDenied)
                {
                    self.direct_works.store(false, Relaxed);
                }
            }
            file.read(offset, into)?;
            self.zeros.check_read(file, offset, into)
        })
    }

    /// Fails if the file is no longer the one that was opened.
    pub fn check(&self) -> io::Result<()> {
        self.checked(0, |_| Ok(()))
    }

    /// Fails if `bytes`, which the caller read at `offset`, may not be the model's.
    pub fn check_read(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.checked(offset, |file| self.zeros.check_read(file, offset, bytes))
    }

    /// Fails if a probe at every `stride` bytes of `ranges` finds that content is missing. The check for
    /// changes of the file takes as long as a probe, so it is made once for all of them.
    pub fn check_samples(
        &self,
        mut ranges: impl Iterator<Item = Range<u64>>,
        stride: u64,
    ) -> io::Result<()> {
        self.checked_reads(|file| {
            ranges.try_for_each(|range| {
                let start = range.start;
                self.zeros.check_samples(file, range, stride).map_err(|error| (start, error))
            })
        })
    }

    pub fn map(&self, huge_pages: bool) -> io::Result<MappedFile> {
        self.checked(0, |file| file.map(huge_pages))
    }

    /// Runs `read`, and fails if the bytes may be those of another file.
    fn checked<T>(
        &self,
        offset: u64,
        read: impl FnOnce(&DataFile) -> io::Result<T>,
    ) -> io::Result<T> {
        self.checked_reads(|file| read(file).map_err(|error| (offset, error)))
    }

    /// The same for several reads. An error comes with the offset of its read.
    fn checked_reads<T>(
        &self,
        read: impl FnOnce(&DataFile) -> Result<T, (u64, io::Error)>,
    ) -> io::Result<T> {
        let explain = |error: io::Error, context: &str| {
            io::Error::new(error.kind(), format!("{}: {context}{error}", self.path.display()))
        };
        let file = match &self.access {
            Access::Held(file) => file,
            Access::ByPath(path) => {
                &DataFile::open(path).map_err(|error| explain(error, "opening it again: "))?
            }
        };
        let outcome = read(file);
        self.watch.check(file).map_err(|error| explain(error, ""))?;
        outcome.map_err(|(offset, error)| explain(error, &format!("at byte {offset}: ")))
    }

    fn seems_cold(&self, file: &DataFile, middle: u64) -> bool {
        let streak = self.warm_streak.fetch_add(1, Relaxed);
        let is_sampled = streak < WARM_STREAK || streak.is_multiple_of(WARM_STREAK);
        let cold = is_sampled && file.is_cached(middle) == Some(false);
        if cold {
            self.warm_streak.store(0, Relaxed);
        }
        cold
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        if let Access::Held(_) = self.access {
            HELD_FILES.fetch_sub(1, Relaxed);
        }
    }
}
