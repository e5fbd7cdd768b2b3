//! Passing a waiting kernel the experts that it cannot read by itself.
//!
//! The bytes go through a ring of pinned bounce buffers. Each use of a buffer has a serial number
//! and belongs to one step, so a thread that wakes after its step has ended confuses no later kernel.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{
            AtomicU32,
            Ordering::{AcqRel, Acquire, Release},
        },
    },
    thread,
};

use parking_lot::Mutex;

use super::layout::Layout;
use crate::{HostBuffer, Result, kernel::abi};

type Mailbox = abi::Mailbox<AtomicU32>;

pub(super) const MAILBOX_BYTES: usize = size_of::<Mailbox>().next_multiple_of(256);

/// The host's end of a [`Table`](super::Table)'s doorbell. None of its methods calls a driver, for
/// the engine may hold a driver's lock while it waits for the very kernel that rang.
#[derive(Clone)]
pub struct Doorbell(Arc<Shared>);

struct Shared {
    layout: Arc<Layout>,
    /// Used only as a [`Mailbox`].
    words: HostBuffer,
    /// A power of two of them, so that serial numbers may wrap.
    buffers: Vec<Mutex<BounceBuffer>>,
    buffer_bytes: usize,
    /// Goes up when a step is opened, and when it is closed.
    epoch: AtomicU32,
    serials: Mutex<Serials>,
}

struct BounceBuffer {
    memory: HostBuffer,
    /// The use that is being written, and how many of its bytes are there.
    serial: u32,
    written: usize,
}

#[derive(Default)]
struct Serials {
    first_of_step: u32,
    next: u32,
    /// The serial numbers that were filled before an earlier one.
    early: BTreeSet<u32>,
}

/// An expert that a kernel waits for. Clones may write its parts from several threads.
#[derive(Clone)]
pub struct StagedMiss {
    doorbell: Doorbell,
    epoch: u32,
    first_serial_of_step: u32,
    first_serial: u32,
    expert: usize,
    size: usize,
}

impl Doorbell {
    /// Takes its mailbox and so many bounce `buffers` from the front of `pinned`.
    pub(super) fn new(
        layout: Arc<Layout>,
        pinned: &mut HostBuffer,
        buffers: usize,
        buffer_bytes: usize,
    ) -> Result<Self> {
        let mut words = pinned.split_front(MAILBOX_BYTES)?;
        words.fill(0);
        assert!(words.start().cast::<Mailbox>().is_aligned() && buffers.is_power_of_two());
        let buffer = |_| {
            let memory = pinned.split_front(buffer_bytes)?;
            Ok(Mutex::new(BounceBuffer { memory, serial: 0, written: 0 }))
        };
        Ok(Self(Arc::new(Shared {
            layout,
            words,
            buffers: (0..buffers).map(buffer).collect::<Result<_>>()?,
            buffer_bytes,
            epoch: AtomicU32::new(0),
            serials: Mutex::default(),
        })))
    }

    /// The length of a bounce buffer. The kernel gets an expert's bytes this many at a time.
    pub fn buffer_bytes(&self) -> usize {
        self.0.buffer_bytes
    }

    /// What a kernel has asked for since the last call, if one has.
    pub fn take_request(&self) -> Option<Vec<StagedMiss>> {
        let mailbox = self.mailbox();
        if mailbox.doorbell.load(Acquire) == 0 {
            return None;
        }
        // With this lock, no step begins or ends.
        let mut serials = self.0.serials.lock();
        if mailbox.doorbell.load(Acquire) == 0 {
            return None;
        }
        mailbox.doorbell.store(0, Release);
        let rows = mailbox.rows.iter().take(mailbox.count.load(Acquire) as usize);
        let mut request = Vec::new();
        for (expert, size) in rows.filter_map(|row| self.0.layout.expert_in(row.load(Acquire))) {
            request.push(StagedMiss {
                doorbell: self.clone(),
                epoch: self.0.epoch.load(Acquire),
                first_serial_of_step: serials.first_of_step,
                first_serial: serials.next,
                expert,
                size,
            });
            serials.next = serials.next.wrapping_add(size.div_ceil(self.buffer_bytes()) as u32);
        }
        Some(request)
    }

    /// Ends the requests so far. Returns the new epoch, and its first serial number.
    pub(super) fn next_epoch(&self) -> (u32, u32) {
        let mut serials = self.0.serials.lock();
        self.mailbox().doorbell.store(0, Release);
        self.mailbox().filled.store(serials.next, Release);
        serials.first_of_step = serials.next;
        serials.early.clear();
        (self.0.epoch.fetch_add(1, AcqRel).wrapping_add(1), serials.next)
    }

    /// Whether a kernel has run outside a step since the last call.
    pub(super) fn take_stray(&self) -> bool {
        self.mailbox().is_stray.swap(0, AcqRel) != 0
    }

    fn mailbox(&self) -> &Mailbox {
        // SAFETY: the buffer is large enough and aligned, and nothing makes a slice of it.
        unsafe { self.0.words.start().cast().as_ref() }
    }
}

impl StagedMiss {
    /// The expert.
    pub fn expert(&self) -> usize {
        self.expert
    }

    /// Whether the kernel still waits for the expert.
    pub fn is_wanted(&self) -> bool {
        let mailbox = self.doorbell.mailbox();
        self.doorbell.0.epoch.load(Acquire) == self.epoch
            && mailbox.given_up_in.load(Acquire) != self.epoch
            && mailbox.refused_in.load(Acquire) != self.epoch
    }

    /// Hands the kernel the expert's `bytes` from `offset` on, waiting for free bounce buffers. It
    /// returns early if the kernel no longer waits.
    ///
    /// Write each byte once, and begin the writes of a request in the order of its bytes.
    ///
    /// # Panics
    ///
    /// If the bytes run past the expert's end.
    pub fn write(&self, mut offset: usize, mut bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.size, "the bytes are not all of the expert");
        let buffer_bytes = self.doorbell.buffer_bytes();
        while !bytes.is_empty() {
            let (index, start) = (offset / buffer_bytes, offset % buffer_bytes);
            let (part, rest) = bytes.split_at(bytes.len().min(buffer_bytes - start));
            self.write_buffer(index, start, part);
            offset += part.len();
            bytes = rest;
        }
    }

    /// Tells the kernel that the expert will not come. No kernel waits for the rest of the step.
    pub fn refuse(&self) {
        // The refusal of an earlier step must not replace that of the present one.
        let _serials = self.doorbell.0.serials.lock();
        if self.is_wanted() {
            self.doorbell.mailbox().refused_in.store(self.epoch, Release);
        }
    }

    /// Writes from `start` on in the expert's bounce buffer number `index`.
    fn write_buffer(&self, index: usize, start: usize, bytes: &[u8]) {
        let Shared { buffers, buffer_bytes, .. } = &*self.doorbell.0;
        let serial = self.first_serial.wrapping_add(index as u32);
        let position = serial as usize % buffers.len();
        if serial.wrapping_sub(self.first_serial_of_step) >= buffers.len() as u32 {
            let emptied = &self.doorbell.mailbox().emptied[position];
            let previous_use = serial.wrapping_sub(buffers.len() as u32);
            while emptied.load(Acquire) != previous_use.wrapping_add(1) && self.is_wanted() {
                thread::yield_now();
            }
        }
        let mut buffer = buffers[position].lock();
        if !self.is_wanted() {
            return;
        }
        if buffer.serial != serial {
            (buffer.serial, buffer.written) = (serial, 0);
        }
        buffer.memory[start..][..bytes.len()].copy_from_slice(bytes);
        buffer.written += bytes.len();
        if buffer.written == (self.size - index * buffer_bytes).min(*buffer_bytes) {
            buffer.written = 0;
            self.publish(serial);
        }
    }

    /// Tells the kernel of a full buffer, once all buffers before it are full too.
    fn publish(&self, serial: u32) {
        let mailbox = self.doorbell.mailbox();
        let mut serials = self.doorbell.0.serials.lock();
        if self.is_wanted() {
            serials.early.insert(serial);
            let mut filled = mailbox.filled.load(Acquire);
            while serials.early.remove(&filled) {
                filled = filled.wrapping_add(1);
            }
            mailbox.filled.store(filled, Release);
        }
    }
}
