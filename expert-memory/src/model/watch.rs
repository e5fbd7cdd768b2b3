//! Notices that a file is no longer the one whose header was read.
//!
//! A write moves the time of modification, but `cp -p` then sets that time, perhaps to the same.
//! The inode's change time cannot be set, but also moves at a harmless rename, link or `chmod`. So
//! when the change time alone has moved, the system's record of writes decides.

use std::{
    fs::Metadata,
    io::{self, ErrorKind},
    sync::{
        OnceLock,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    time::SystemTime,
};

use hostpin_hal::os::{DataFile, WriteWatch, Writes};

const SHRANK: &str = "the file shrank after it was opened";
const CHANGED: &str = "the file changed after it was opened";
const MAY_HAVE_CHANGED: &str = "the file changed after it was opened, and here the system does \
                                not tell a write from a rename or new permissions";

pub(super) struct Watch {
    bytes: u64,
    modified: Option<SystemTime>,
    inode: u64,
    /// The change time at which the content was last known to be the same.
    trusted_change_time: AtomicI64,
    writes: Option<WriteWatch>,
    /// Only a file that stays open is sure to be the one that `writes` watches.
    stays_open: bool,
    /// Why every check fails from now on.
    failure: OnceLock<&'static str>,
}

impl Watch {
    pub fn new(file: &DataFile) -> io::Result<Self> {
        let now = file.metadata()?;
        let (inode, change_time) = inode_and_change_time(&now);
        Ok(Self {
            bytes: now.len(),
            modified: now.modified().ok(),
            inode,
            trusted_change_time: change_time.into(),
            writes: None,
            stays_open: false,
            failure: OnceLock::new(),
        })
    }

    /// The length that the file had.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Begins to notice the writes that leave the time of modification as it is.
    pub fn watch_writes(&mut self, file: &DataFile) -> io::Result<()> {
        let explain = |error: io::Error| match error.kind() {
            ErrorKind::ResourceBusy => io::Error::new(
                error.kind(),
                "a program has this file open for writing; let it finish, or close it",
            ),
            _ => error,
        };
        self.writes = Some(WriteWatch::new(file).map_err(explain)?);
        self.check(file)
    }

    /// Says that every later check is of the same open file, whatever becomes of its name.
    pub fn allow_renames(&mut self) {
        self.stays_open = true;
    }

    /// Call this after a read: a writer moves the times before it moves any byte.
    pub fn check(&self, file: &DataFile) -> io::Result<()> {
        let change = self.find_change(file)?;
        if let Some(change) = change {
            self.failure.get_or_init(|| change);
        }
        match change.or(self.failure.get().copied()) {
            Some(cause) => Err(io::Error::other(format!("{cause}; open the model again"))),
            None => Ok(()),
        }
    }

    fn find_change(&self, file: &DataFile) -> io::Result<Option<&'static str>> {
        let now = file.metadata()?;
        if now.len() < self.bytes {
            return Ok(Some(SHRANK));
        } else if now.len() != self.bytes || now.modified().ok() != self.modified {
            return Ok(Some(CHANGED));
        }
        let (inode, change_time) = inode_and_change_time(&now);
        let has_moved = change_time != self.trusted_change_time.load(Relaxed);
        if !self.stays_open && (has_moved || inode != self.inode) {
            return Ok(Some(CHANGED));
        }
        let watch = self.writes.as_ref().filter(|it| has_moved || it.times_miss_writes());
        Ok(match watch.map(|it| it.writes(file)) {
            Some(Writes::Possible) => Some(CHANGED),
            Some(Writes::Unknown) if has_moved => Some(MAY_HAVE_CHANGED),
            Some(Writes::None) => {
                self.trusted_change_time.store(change_time, Relaxed);
                None
            }
            _ => None,
        })
    }
}

#[cfg(unix)]
fn inode_and_change_time(metadata: &Metadata) -> (u64, i64) {
    use std::os::unix::fs::MetadataExt;
    let seconds = metadata.ctime().wrapping_mul(1_000_000_000);
    (metadata.ino(), seconds.wrapping_add(metadata.ctime_nsec()))
}

/// On Windows every file stays open, and the [`WriteWatch`] keeps writers from it.
#[cfg(not(unix))]
fn inode_and_change_time(_: &Metadata) -> (u64, i64) {
    (0, 0)
}
