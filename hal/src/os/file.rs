//! A large file that many threads read at once, through the page cache or around it.

use std::{
    cell::RefCell,
    fs::{File, Metadata},
    io::{self, ErrorKind},
    path::Path,
    slice,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::Mapping;

/// What a direct read's offset, length and address are multiples of.
const BLOCK: usize = 4096;
/// The most that one direct read asks for, and so the size of each thread's buffer.
const DIRECT_BYTES: usize = 2 << 20;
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
    residency: OnceLock<Option<cache::Residency>>,
}

impl DataFile {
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
    pub fn read_direct(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        thread_local!(static BUFFER: RefCell<Option<Mapping>> = const { RefCell::new(None) });
        // Opening costs little beside a read from the disk, and descriptors are scarce.
        let file = &cache::reopen_direct(&self.handles[0])?;
        BUFFER.with_borrow_mut(|buffer| {
            // One huge page is one segment for the disk's DMA. Small pages read a third slower.
            let mapping = match buffer {
                Some(mapping) => mapping,
                None => buffer.insert(Mapping::new(DIRECT_BYTES, true).map_err(io::Error::other)?),
            };
            // SAFETY: the mapping has that many zeroed or written bytes, and is borrowed mutably
            // for as long as the slice lives.
            let buffer =
                unsafe { slice::from_raw_parts_mut(mapping.start().as_ptr(), DIRECT_BYTES) };
            let mut done = 0;
            while done < into.len() {
                let at = offset + done as u64;
                let skip = (at % BLOCK as u64) as usize;
                let len = (into.len() - done).min(DIRECT_BYTES - skip);
                let blocks = &mut buffer[..(skip + len).next_multiple_of(BLOCK)];
                read_at_least(file, at - skip as u64, skip + len, blocks)?;
                into[done..][..len].copy_from_slice(&blocks[skip..][..len]);
                done += len;
            }
            Ok(())
        })
    }

    /// Whether the byte at `offset` is in the page cache, or `None` if the system does not say.
    /// Linux answers yes for every file that the process neither owns nor may write.
    pub fn is_cached(&self, offset: u64) -> Option<bool> {
        let residency =
            self.residency.get_or_init(|| cache::Residency::new(&self.handles[0], self.bytes));
        residency.as_ref()?.holds(offset)
    }

    /// Drops the file from the page cache, so that a benchmark can read it cold. Linux only.
    pub fn evict(&self) -> io::Result<()> {
        cache::evict(&self.handles[0])
    }
}

/// Reads into `buffer` until it holds `needed` bytes.
fn read_at_least(file: &File, offset: u64, needed: usize, buffer: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < needed {
        let (rest, at) = (&mut buffer[done..], offset + done as u64);
        #[cfg(unix)]
        let result = std::os::unix::fs::FileExt::read_at(file, rest, at);
        #[cfg(windows)]
        let result = std::os::windows::fs::FileExt::seek_read(file, rest, at);
        match result {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(bytes) => done += bytes,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(all(target_os = "linux", not(miri)))]
mod cache {
    use std::{
        fs::File,
        io,
        os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
        ptr,
    };

    /// A mapping that cannot be touched, made only so that `mincore` can be asked about the file.
    ///
    /// The other ways to ask mislead: `cachestat` looks at the descriptor's own inode, which on a
    /// container's overlay holds no pages, and a read with `RWF_NOWAIT` can start readahead.
    #[derive(Debug)]
    pub struct Residency {
        address: usize,
        bytes: usize,
    }

    impl Residency {
        pub fn new(file: &File, bytes: u64) -> Option<Self> {
            let (bytes, fd) = (usize::try_from(bytes).ok()?, file.as_raw_fd());
            // SAFETY: a new mapping overlaps nothing, and this one allows no access.
            let start = unsafe {
                libc::mmap(ptr::null_mut(), bytes, libc::PROT_NONE, libc::MAP_PRIVATE, fd, 0)
            };
            (start != libc::MAP_FAILED).then(|| Self { address: start.addr(), bytes })
        }

        pub fn holds(&self, offset: u64) -> Option<bool> {
            let offset = usize::try_from(offset).ok().filter(|&offset| offset < self.bytes)?;
            let page = self.address + offset - offset % crate::os::page_size();
            let mut state = 0;
            // SAFETY: the call reads no memory, and writes one byte for the one page.
            let status = unsafe { libc::mincore(ptr::without_provenance_mut(page), 1, &mut state) };
            (status == 0).then_some(state & 1 == 1)
        }
    }

    impl Drop for Residency {
        fn drop(&mut self) {
            // SAFETY: this is the range that `new` mapped, and nothing points into it.
            unsafe { libc::munmap(ptr::without_provenance_mut(self.address), self.bytes) };
        }
    }

    /// Goes by the descriptor, since the path may name another file by now.
    pub fn reopen_direct(file: &File) -> io::Result<File> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        File::options().read(true).custom_flags(libc::O_DIRECT).open(path)
    }

    pub fn evict(file: &File) -> io::Result<()> {
        // Dirty pages would stay.
        file.sync_data()?;
        // SAFETY: advice on an open file touches none of our memory.
        match unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) } {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }
}

#[cfg(not(all(target_os = "linux", not(miri))))]
mod cache {
    use std::{fs::File, io};

    #[derive(Debug)]
    pub enum Residency {}

    impl Residency {
        pub fn new(_: &File, _: u64) -> Option<Self> {
            None
        }

        pub fn holds(&self, _: u64) -> Option<bool> {
            match *self {}
        }
    }

    pub fn reopen_direct(_: &File) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn evict(_: &File) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
