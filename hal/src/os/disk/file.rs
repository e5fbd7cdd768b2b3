//! A large file that many threads read at once, through the page cache or around it.

use std::{
    fs::{File, Metadata},
    io::{self, ErrorKind},
    ops::Range,
    path::Path,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::{
    positional::{BLOCK, read_at_least},
    sys::{DirectFile, DirectReads, Residency, evict, next_hole},
};
use crate::os::MappedFile;

/// Windows runs the reads of one handle one after another.
const HANDLES: usize = if cfg!(windows) { 16 } else { 1 };

/// A file opened for positional reads.
///
/// No byte is read through a mapping, so a file that shrinks or a disk that fails gives an error
/// and not a signal.
#[derive(Debug)]
pub struct DataFile {
    handles: Vec<File>,
    turn: AtomicUsize,
    bytes: u64,
    residency: OnceLock<Option<Residency>>,
    direct: DirectReads,
}

impl DataFile {
    /// The unit of a [direct read](Self::read_direct).
    pub const BLOCK: usize = BLOCK;

    /// Opens the regular file at `path`.
    pub fn open(path: &Path) -> io::Result<Self> {
        // Asked first, because opening a pipe waits for its writer.
        if !path.metadata()?.is_file() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "this is not a regular file"));
        }
        let handles = (0..HANDLES).map(|_| File::open(path)).collect::<io::Result<Vec<_>>>()?;
        Ok(Self {
            bytes: handles[0].metadata()?.len(),
            handles,
            turn: AtomicUsize::new(0),
            residency: OnceLock::new(),
            direct: DirectReads::default(),
        })
    }

    /// Its length when it was opened.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The open file's metadata now, whatever has become of its path.
    pub fn metadata(&self) -> io::Result<Metadata> {
        self.handles[0].metadata()
    }

    /// How many files the process may have open, if the system has a limit that can be reached.
    pub fn open_limit() -> Option<usize> {
        #[cfg(all(unix, not(miri)))]
        {
            let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            // SAFETY: the call writes only `limit`.
            if unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } == 0 {
                return limit.rlim_cur.try_into().ok();
            }
        }
        None
    }

    /// Fills `into` from `offset`, through the page cache. Past the end, the error's kind is
    /// `UnexpectedEof`.
    pub fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let file = match self.handles.as_slice() {
            [only] => only,
            all => &all[self.turn.fetch_add(1, Relaxed) % all.len()],
        };
        read_at_least(file, offset, into.len(), into)
    }

    /// Like [`read`](Self::read), but from the disk, leaving the page cache as it is. Any offset
    /// and length will do. It fails where the file system has no direct reads, and outside Linux.
    ///
    /// The disk writes straight to `into` if that lies in a [block](Self::BLOCK) as `offset` does,
    /// and with most NVMe drives if the two differ by a multiple of 4.
    pub fn read_direct(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.direct.read(&self.handles[0], offset, into)
    }

    /// Opens it for a [`ReadQueue`](super::ReadQueue). It fails where direct reads do.
    pub fn direct(&self) -> io::Result<DirectFile> {
        self.direct.open(&self.handles[0])
    }

    /// Maps all of the file as it is now, advising huge pages if asked.
    pub fn map(&self, huge_pages: bool) -> io::Result<MappedFile> {
        MappedFile::new(&self.handles[0], huge_pages)
    }

    /// Whether the byte at `offset` is in the page cache, or `None` if the system does not say.
    /// Linux does not for a file that the process neither owns nor may write.
    pub fn is_cached(&self, offset: u64) -> Option<bool> {
        let residency = self.residency.get_or_init(|| Residency::new(&self.handles[0], self.bytes));
        residency.as_ref()?.holds(offset)
    }

    /// The first hole of a sparse file from `offset` on, if the system tells. Linux only.
    pub fn next_hole(&self, offset: u64) -> Option<Range<u64>> {
        next_hole(&self.handles[0], offset)
    }

    #[cfg(any(windows, all(target_os = "linux", not(miri))))]
    pub(super) fn handle(&self) -> &File {
        &self.handles[0]
    }

    /// Drops the file from the page cache, so that a benchmark can read it cold. Linux only.
    pub fn evict(&self) -> io::Result<()> {
        evict(&self.handles[0])
    }
}
