//! Systems on which a file is read only through the page cache.

use std::{
    convert::Infallible,
    fs::File,
    io::{self, ErrorKind::Unsupported},
    marker::PhantomData,
    ops::Range,
};

use super::positional::Finished;
use crate::HostBuffer;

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

pub fn evict(_: &File) -> io::Result<()> {
    Err(Unsupported.into())
}

pub fn next_hole(_: &File, _: u64) -> Option<Range<u64>> {
    None
}

/// Watches one file for writes, of which this system tells nothing.
#[cfg(not(windows))]
#[derive(Debug)]
pub struct WriteWatch(());

#[cfg(not(windows))]
impl WriteWatch {
    /// Begins to watch the file.
    pub fn new(_file: &super::DataFile) -> io::Result<Self> {
        Ok(Self(()))
    }

    /// Whether a write is known to leave all of the file's times as they are.
    pub fn times_miss_writes(&self) -> bool {
        false
    }

    /// What has happened to the file.
    pub fn writes(&self, _file: &super::DataFile) -> super::Writes {
        super::Writes::Unknown
    }
}

#[derive(Debug, Default)]
pub struct DirectReads {}

impl DirectReads {
    pub fn open(&self, _: &File) -> io::Result<DirectFile> {
        Err(Unsupported.into())
    }

    pub fn read(&self, _: &File, _: u64, _: &mut [u8]) -> io::Result<()> {
        Err(Unsupported.into())
    }
}

/// A file that is open for direct reads, which only Linux has.
pub struct DirectFile(Infallible);

impl DirectFile {
    /// Whether the disk can write the bytes from `offset` on straight to `into`.
    pub fn reaches(&self, _offset: u64, _into: &[u8]) -> bool {
        match self.0 {}
    }
}

/// Direct reads that one thread keeps in flight together, which only Linux has.
pub struct ReadQueue<T>(Infallible, PhantomData<T>);

impl<T> ReadQueue<T> {
    /// Fails on this system.
    pub fn new(_depth: usize) -> io::Result<Self> {
        Err(Unsupported.into())
    }

    /// How many more reads it takes now.
    pub fn room(&self) -> usize {
        match self.0 {}
    }

    /// Adds a read.
    pub fn push(&mut self, _: DirectFile, _offset: u64, _: HostBuffer, _: Range<usize>, _tag: T) {
        match self.0 {}
    }

    /// Starts the reads that were added, and returns those that are over.
    pub fn turn(&mut self, _waits: bool) -> Vec<Finished<T>> {
        match self.0 {}
    }
}
