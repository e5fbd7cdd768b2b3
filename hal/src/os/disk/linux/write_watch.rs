//! Finds the writes that a file's time of modification does not show.
//!
//! A writer can set that time back, which inotify shows. A store through a mapping moves the time
//! only when it dirties a clean page, and on tmpfs perhaps never. Only a program that has the file
//! open for writing can make such a store, which a read lease shows.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, ErrorKind},
    mem::{self, MaybeUninit},
    os::fd::{AsRawFd, OwnedFd},
    thread,
    time::Duration,
};

use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    io::Errno,
};

use crate::os::{DataFile, PerProcess, Process, Writes};

/// The `libc` crate lacks this command.
const F_SETSIG: libc::c_int = 10;

/// The longest tick of the clock that file times come from.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// A user may have only 128 inotify instances by default, so all watches share two.
static INOTIFY: PerProcess<Inotify> = PerProcess::new();

/// Watches one file for writes by any program.
#[derive(Debug)]
pub struct WriteWatch {
    file_system: FileSystem,
    /// Its key in [`Inotify::files`], if inotify watches the file.
    descriptor: Option<i32>,
    /// The file's [`Events::writes`] when this watch began.
    earlier_writes: u64,
    process: Process,
}

impl WriteWatch {
    /// Begins to watch `file`. The error's kind is `ResourceBusy` if a program has the file open
    /// for writing, and its writes could not be noticed.
    pub fn new(file: &DataFile) -> io::Result<Self> {
        let file = file.handle();
        let file_system = FileSystem::of(file);
        let mut inotify = INOTIFY.lock();
        let added = inotify.add(file, file_system);
        let has_failed_before = mem::replace(&mut inotify.last_add_failed, added.is_err());
        let has_writer = inotify.has_writer(file, file_system);
        drop(inotify);
        // Outside the lock, since a subscriber may run the engine's code.
        if let (Err(error), false) = (added, has_failed_before) {
            warn_unwatched(error);
        }
        let (descriptor, earlier_writes) = added.ok().flatten().unzip();
        let earlier_writes = earlier_writes.unwrap_or(0);
        let watch = Self { file_system, descriptor, earlier_writes, process: Process::current() };
        match (file_system, has_writer) {
            (FileSystem::Memory, Some(true)) => return Err(ErrorKind::ResourceBusy.into()),
            (FileSystem::Memory, _) | (_, Some(false)) => {}
            _ => clean_pages(file),
        }
        Ok(watch)
    }

    /// Whether a write may leave all of the file's times as they are. If not,
    /// [`writes`](Self::writes) need only be asked when the change time has moved.
    pub fn times_miss_writes(&self) -> bool {
        self.file_system == FileSystem::Memory
    }

    /// What has happened to `file`, which is the watched one.
    pub fn writes(&self, file: &DataFile) -> Writes {
        // A forked child would take the events that its parent needs.
        let Some(descriptor) = self.descriptor.filter(|_| self.process.is_current()) else {
            return Writes::Unknown;
        };
        let mut inotify = INOTIFY.lock();
        // Only on tmpfs are opens watched. There every read asks, so the lease is spared.
        let has_writer = inotify.take_may_have_been_opened(descriptor)
            && inotify.has_writer(file.handle(), self.file_system) == Some(true);
        // After the lease, since a writer's close is queued before it stops counting as one.
        inotify.read_writes();
        inotify.files.entry(descriptor).or_default().writes += u64::from(has_writer);
        match inotify.files.get(&descriptor) {
            Some(events) if events.writes == self.earlier_writes => Writes::None,
            _ => Writes::Possible,
        }
    }
}

impl Drop for WriteWatch {
    fn drop(&mut self) {
        if let Some(descriptor) = self.descriptor.filter(|_| self.process.is_current()) {
            INOTIFY.lock().remove(descriptor);
        }
    }
}

fn warn_unwatched(error: Errno) {
    let remedy = match error {
        Errno::MFILE => " Raise fs.inotify.max_user_instances, or the limit on open files.",
        Errno::NOSPC => " Raise fs.inotify.max_user_watches.",
        Errno::NOENT => " Mount /proc.",
        _ => "",
    };
    tracing::warn!(
        "inotify cannot watch a model's file: {error}. A rename, a link or new permissions will \
         fail its reads, as a write does.{remedy}"
    );
}

/// Writing a dirty page back write-protects it in every mapping, so the next store to it faults and
/// moves the file's times.
fn clean_pages(file: &File) {
    // A store within the tick of the last one would set the same time.
    let modified = file.metadata().and_then(|it| it.modified());
    if modified.is_ok_and(|it| it.elapsed().is_ok_and(|age| age < 2 * CLOCK_TICK)) {
        thread::sleep(2 * CLOCK_TICK);
    }
    // Read-only file systems refuse the call, and have no dirty pages.
    if let Err(error) = file.sync_data() {
        tracing::debug!(%error, "a file's pages were not written back");
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FileSystem {
    Disk,
    /// tmpfs and its like, which never write a page back.
    Memory,
    /// A container's. A mapping holds the file beneath, so a lease does not show it.
    Overlay,
    /// The file may be written where this kernel does not see it, as over a network.
    Other,
}

impl FileSystem {
    fn of(file: &File) -> Self {
        // The magic numbers of statfs(2).
        match rustix::fs::fstatfs(file).map(|it| it.f_type as u32) {
            // ext2 to ext4, XFS, Btrfs, F2FS, ZFS, bcachefs, FAT, exFAT and the two NTFS drivers.
            Ok(
                0xef53 | 0x5846_5342 | 0x9123_683e | 0xf2f5_2010 | 0x2fc1_2fc1 | 0xca45_1a4e
                | 0x4d44 | 0x2011_bab0 | 0x5346_544e | 0x7366_746e,
            ) => Self::Disk,
            // tmpfs, ramfs and hugetlbfs.
            Ok(0x0102_1994 | 0x8584_58f6 | 0x9584_58f6) => Self::Memory,
            Ok(0x794c_7630) => Self::Overlay,
            _ => Self::Other,
        }
    }
}

#[derive(Default)]
struct Inotify {
    writes: Instance,
    /// Readers can overflow this queue. It is apart from `writes`, so that no write is lost then.
    opens: Instance,
    /// By watch descriptor in `writes`, of which the kernel gives one to each file.
    files: BTreeMap<i32, Events>,
    /// By watch descriptor in `opens`.
    was_opened: BTreeMap<i32, bool>,
    /// Keeps a model of many shards to one warning.
    last_add_failed: bool,
}

#[derive(Default)]
struct Events {
    watches: usize,
    /// Grows with each sign of a write.
    writes: u64,
    /// The file's key in [`Inotify::was_opened`], if its opens are watched.
    opens_descriptor: Option<i32>,
}

impl Inotify {
    /// The file's watch descriptor, and its writes so far. `None` where inotify would miss writes.
    fn add(&mut self, file: &File, file_system: FileSystem) -> Result<Option<(i32, u64)>, Errno> {
        if file_system == FileSystem::Other {
            return Ok(None);
        }
        self.read_writes();
        let descriptor = self.writes.add(file, WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE)?;
        let events = self.files.entry(descriptor).or_default();
        events.watches += 1;
        if file_system == FileSystem::Memory && events.opens_descriptor.is_none() {
            // Without this watch, every read takes a lease, which is slower and as safe.
            events.opens_descriptor = self.opens.add(file, WatchFlags::OPEN).ok();
            self.was_opened.extend(events.opens_descriptor.map(|it| (it, true)));
        }
        Ok(Some((descriptor, events.writes)))
    }

    fn remove(&mut self, descriptor: i32) {
        let events = self.files.entry(descriptor).or_default();
        events.watches = events.watches.saturating_sub(1);
        if events.watches > 0 {
            return;
        }
        if let Some(opens_descriptor) = events.opens_descriptor {
            self.was_opened.remove(&opens_descriptor);
            self.opens.remove(opens_descriptor);
        }
        self.files.remove(&descriptor);
        self.writes.remove(descriptor);
    }

    /// False only if the file's opens are watched, and there was none since the last call.
    fn take_may_have_been_opened(&mut self, descriptor: i32) -> bool {
        let Some(key) = self.files.get(&descriptor).and_then(|it| it.opens_descriptor) else {
            return true;
        };
        let is_complete = self.opens.read(|opened| {
            self.was_opened.entry(opened).and_modify(|it| *it = true);
        });
        if !is_complete {
            for was_opened in self.was_opened.values_mut() {
                *was_opened = true;
            }
        }
        self.was_opened.insert(key, false).unwrap_or(true)
    }

    fn read_writes(&mut self) {
        let is_complete = self.writes.read(|written| {
            self.files.entry(written).and_modify(|it| it.writes += 1);
        });
        // Any file may have had one of the lost writes.
        if !is_complete {
            for events in self.files.values_mut() {
                events.writes += 1;
            }
        }
    }

    /// Whether any program has the file open or mapped for writing. Linux tells only the file's
    /// owner. This takes `self` for its lock: giving a lease back resets the descriptor's signal.
    fn has_writer(&mut self, file: &File, file_system: FileSystem) -> Option<bool> {
        if !matches!(file_system, FileSystem::Disk | FileSystem::Memory) {
            return None;
        }
        let control = |command, value: libc::c_int| {
            // SAFETY: these commands take an integer, and touch none of our memory.
            match unsafe { libc::fcntl(file.as_raw_fd(), command, value) } {
                -1 => Err(io::Error::last_os_error()),
                _ => Ok(()),
            }
        };
        // A writer that comes during the lease raises a signal. The usual one ends the process.
        control(F_SETSIG, libc::SIGURG).ok()?;
        match control(libc::F_SETLEASE, libc::F_RDLCK) {
            Ok(()) => control(libc::F_SETLEASE, libc::F_UNLCK).ok().map(|()| false),
            Err(error) => (error.kind() == ErrorKind::WouldBlock).then_some(true),
        }
    }
}

/// An inotify instance, which is made for its first watch.
#[derive(Default)]
struct Instance(Option<OwnedFd>);

impl Instance {
    /// Returns the file's watch descriptor.
    fn add(&mut self, file: &File, flags: WatchFlags) -> Result<i32, Errno> {
        let instance = match &mut self.0 {
            Some(instance) => instance,
            none => none.insert(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?),
        };
        // By the descriptor, since the path may name another file by now.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        inotify::add_watch(instance, path, flags | WatchFlags::MASK_ADD)
    }

    fn remove(&self, descriptor: i32) {
        if let Some(instance) = &self.0 {
            // The kernel has removed the watch of a deleted file already.
            let _ = inotify::remove_watch(instance, descriptor);
        }
    }

    /// Empties the queue, and gives `on_event` the watch descriptor of each open and each write.
    /// Returns false if events were lost.
    fn read(&self, mut on_event: impl FnMut(i32)) -> bool {
        let Some(instance) = &self.0 else { return true };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut reader = inotify::Reader::new(instance, &mut buffer);
        let watched = ReadFlags::OPEN | ReadFlags::MODIFY | ReadFlags::CLOSE_WRITE;
        let mut is_complete = true;
        loop {
            match reader.next() {
                Ok(event) if event.events().contains(ReadFlags::QUEUE_OVERFLOW) => {
                    is_complete = false;
                }
                Ok(event) if event.events().intersects(watched) => on_event(event.wd()),
                Ok(_) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return is_complete,
                Err(_) => return false,
            }
        }
    }
}
