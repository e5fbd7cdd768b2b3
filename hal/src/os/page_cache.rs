//! Linux's page cache: asking what it holds, and reading around it.

use std::{
    cell::RefCell,
    fs::File,
    io::{self, IoSliceMut},
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    ptr, slice,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rustix::fs::{Advice, AtFlags, StatxFlags};

use super::{DataFile, Mapping, file::read_at_least, page_size};

const BLOCK: usize = DataFile::BLOCK;
/// The size of each thread's buffer, for bytes that the disk cannot write to their place.
const BUFFER_BYTES: usize = 2 << 20;
/// No folio of a file reaches this far past its end.
const FAR: u64 = 1 << 30;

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
    /// Where Linux withholds the answer it says yes to everything, even past the file's end.
    pub fn new(file: &File, bytes: u64) -> Option<Self> {
        let beyond = Self::map(file, bytes.next_multiple_of(FAR) + FAR, 1)?;
        if beyond.holds(0)? { None } else { Self::map(file, 0, bytes) }
    }

    fn map(file: &File, offset: u64, bytes: u64) -> Option<Self> {
        let (offset, bytes) = (offset.try_into().ok()?, bytes.try_into().ok()?);
        let (access, fd) = (libc::PROT_NONE, file.as_raw_fd());
        // SAFETY: a new mapping overlaps nothing, and this one allows no access.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_PRIVATE, fd, offset) };
        (start != libc::MAP_FAILED).then(|| Self { address: start.addr(), bytes })
    }

    pub fn holds(&self, offset: u64) -> Option<bool> {
        let offset = usize::try_from(offset).ok().filter(|&offset| offset < self.bytes)?;
        let page = self.address + offset - offset % page_size();
        let mut state = 0;
        // SAFETY: the call reads no memory, and writes one byte for the one page.
        let status = unsafe { libc::mincore(ptr::without_provenance_mut(page), 1, &mut state) };
        (status == 0).then_some(state & 1 == 1)
    }
}

impl Drop for Residency {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` mapped, and nothing points into it.
        unsafe { libc::munmap(ptr::without_provenance_mut(self.address), self.bytes) };
    }
}

pub fn evict(file: &File) -> io::Result<()> {
    // Dirty pages would stay.
    file.sync_data()?;
    Ok(rustix::fs::fadvise(file, 0, None, Advice::DontNeed)?)
}

/// What is known of one file's direct reads.
#[derive(Debug, Default)]
pub struct DirectReads {
    /// What an address must be a multiple of for the disk to write there.
    alignment: OnceLock<usize>,
    /// A read into the caller's memory has failed, as one into a driver's own mapping does.
    needs_buffer: AtomicBool,
}

#[repr(align(4096))]
struct Block([u8; BLOCK]);

impl DirectReads {
    pub fn read(&self, file: &File, offset: u64, into: &mut [u8]) -> io::Result<()> {
        // Opening costs little beside a read from the disk, and descriptors are scarce. It goes by
        // the descriptor, since the path may name another file by now.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let file = &File::options().read(true).custom_flags(libc::O_DIRECT).open(path)?;
        let alignment = *self.alignment.get_or_init(|| memory_alignment(file));
        let is_aligned =
            into.as_ptr().addr().wrapping_sub(offset as usize).is_multiple_of(alignment);
        if is_aligned && into.len() >= 2 * BLOCK && !self.needs_buffer.load(Relaxed) {
            match read_in_place(file, offset, into) {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(_) => self.needs_buffer.store(true, Relaxed),
            }
        }
        read_through_buffer(file, offset, into)
    }
}

/// Without an answer it takes no chance: btrfs would read through the cache, and not fail.
fn memory_alignment(file: &File) -> usize {
    let stated = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN);
    stated.map(|it| it.stx_dio_mem_align as usize).ok().filter(|&it| it > 0).unwrap_or(BLOCK)
}

/// One request, in which only the blocks at the two ends go elsewhere. False if it came short.
fn read_in_place(file: &File, offset: u64, into: &mut [u8]) -> io::Result<bool> {
    let (skip, len) = ((offset % BLOCK as u64) as usize, into.len());
    let (head, rest) = into.split_at_mut((BLOCK - skip) % BLOCK);
    let (middle, tail) = rest.split_at_mut(rest.len() / BLOCK * BLOCK);
    let (mut first, mut last) = (Block([0; BLOCK]), Block([0; BLOCK]));
    let mut blocks = [
        IoSliceMut::new(&mut first.0[..head.len().next_multiple_of(BLOCK)]),
        IoSliceMut::new(middle),
        IoSliceMut::new(&mut last.0[..tail.len().next_multiple_of(BLOCK)]),
    ];
    let read = rustix::io::preadv(file, &mut blocks, offset - skip as u64)?;
    head.copy_from_slice(&first.0[skip..][..head.len()]);
    tail.copy_from_slice(&last.0[..tail.len()]);
    Ok(read >= skip + len)
}

fn read_through_buffer(file: &File, offset: u64, into: &mut [u8]) -> io::Result<()> {
    thread_local!(static BUFFER: RefCell<Option<Mapping>> = const { RefCell::new(None) });
    BUFFER.with_borrow_mut(|buffer| {
        // One huge page is one segment for the disk's DMA. Small pages read a third slower.
        let mapping = match buffer {
            Some(mapping) => mapping,
            None => buffer.insert(Mapping::new(BUFFER_BYTES, true).map_err(io::Error::other)?),
        };
        // SAFETY: the mapping has that many zeroed or written bytes, and is borrowed mutably for as
        // long as the slice lives.
        let buffer = unsafe { slice::from_raw_parts_mut(mapping.start().as_ptr(), BUFFER_BYTES) };
        let mut done = 0;
        while done < into.len() {
            let at = offset + done as u64;
            let skip = (at % BLOCK as u64) as usize;
            let len = (into.len() - done).min(BUFFER_BYTES - skip);
            let blocks = &mut buffer[..(skip + len).next_multiple_of(BLOCK)];
            read_at_least(file, at - skip as u64, skip + len, blocks)?;
            into[done..][..len].copy_from_slice(&blocks[skip..][..len]);
            done += len;
        }
        Ok(())
    })
}
