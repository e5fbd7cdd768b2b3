//! Passing a waiting kernel the experts that it cannot read by itself.
//!
//! The bytes go through a ring of pinned *trays*, which have serial numbers. A tray belongs to one
//! step, so a thread that wakes after that has ended can confuse no later kernel.

use std::{
    collections::BTreeSet,
    mem,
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
    trays: Vec<Mutex<HostBuffer>>,
    tray_bytes: usize,
    /// Goes up when a step is opened, and when it is closed.
    epoch: AtomicU32,
    serials: Mutex<Serials>,
}

#[derive(Default)]
struct Serials {
    first_of_step: u32,
    next: u32,
    /// Trays that were filled before an earlier one.
    early: BTreeSet<u32>,
}

/// A part of an expert that a kernel waits for. Trays must be begun in the order of their request.
pub struct Tray {
    doorbell: Doorbell,
    epoch: u32,
    serial: u32,
    /// An earlier tray of this step has had its position.
    has_forerunner: bool,
    expert: usize,
    offset: usize,
    len: usize,
}

impl Doorbell {
    /// Takes its mailbox and `trays` trays from the front of `pinned`.
    pub(super) fn new(
        layout: Arc<Layout>,
        pinned: &mut HostBuffer,
        trays: usize,
        tray_bytes: usize,
    ) -> Result<Self> {
        let mut words = pinned.split_front(MAILBOX_BYTES)?;
        words.fill(0);
        assert!(words.start().cast::<Mailbox>().is_aligned() && trays.is_power_of_two());
        let trays = (0..trays).map(|_| pinned.split_front(tray_bytes).map(Mutex::new));
        Ok(Self(Arc::new(Shared {
            layout,
            words,
            trays: trays.collect::<Result<_>>()?,
            tray_bytes,
            epoch: AtomicU32::new(0),
            serials: Mutex::default(),
        })))
    }

    /// What a kernel has asked for since the last call, if one has.
    pub fn take_request(&self) -> Option<Vec<Tray>> {
        let (Shared { layout, trays, tray_bytes, .. }, mailbox) = (&*self.0, self.mailbox());
        if mailbox.bell.load(Acquire) == 0 {
            return None;
        }
        // With this lock, no step begins or ends.
        let mut serials = self.0.serials.lock();
        if mailbox.bell.load(Acquire) == 0 {
            return None;
        }
        mailbox.bell.store(0, Release);
        let (epoch, mut request) = (self.0.epoch.load(Acquire), Vec::new());
        let rows = mailbox.rows.iter().take(mailbox.count.load(Acquire) as usize);
        for (expert, size) in rows.filter_map(|row| layout.expert_in(row.load(Acquire))) {
            for offset in (0..size).step_by(*tray_bytes) {
                let (serial, len) = (serials.next, (size - offset).min(*tray_bytes));
                let has_forerunner =
                    serial.wrapping_sub(serials.first_of_step) >= trays.len() as u32;
                let doorbell = self.clone();
                request.push(Tray { doorbell, epoch, serial, has_forerunner, expert, offset, len });
                serials.next = serial.wrapping_add(1);
            }
        }
        Some(request)
    }

    /// Ends the requests so far. Returns the new epoch, and the serial number of its first tray.
    pub(super) fn turn(&self) -> (u32, u32) {
        let mut serials = self.0.serials.lock();
        self.mailbox().bell.store(0, Release);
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

impl Tray {
    /// The expert.
    pub fn expert(&self) -> usize {
        self.expert
    }

    /// Where in the expert the tray's bytes start.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Where they end.
    pub fn end(&self) -> usize {
        self.offset + self.len
    }

    /// Waits until the tray is free, has `write` fill it, and hands it to the kernel. If the kernel
    /// no longer waits, `write` is not called.
    ///
    /// If `write` fails or panics, the kernel stops waiting for the rest of the step.
    pub fn fill<E>(self, write: impl FnOnce(&mut [u8]) -> Result<(), E>) -> Result<(), E> {
        let (trays, mailbox) = (&self.doorbell.0.trays, self.doorbell.mailbox());
        let position = self.serial as usize % trays.len();
        let forerunner = self.serial.wrapping_add(1).wrapping_sub(trays.len() as u32);
        while self.has_forerunner && mailbox.emptied[position].load(Acquire) != forerunner {
            if !self.is_wanted() {
                return Ok(());
            }
            thread::yield_now();
        }
        let mut bytes = trays[position].lock();
        if !self.is_wanted() {
            return Ok(());
        }
        let refusal = Refusal(&self);
        write(&mut bytes[..self.len])?;
        mem::forget(refusal);

        let mut serials = self.doorbell.0.serials.lock();
        if self.is_wanted() {
            serials.early.insert(self.serial);
            let mut filled = mailbox.filled.load(Acquire);
            while serials.early.remove(&filled) {
                filled = filled.wrapping_add(1);
            }
            mailbox.filled.store(filled, Release);
        }
        Ok(())
    }

    /// Whether the kernel still waits for it.
    pub fn is_wanted(&self) -> bool {
        let mailbox = self.doorbell.mailbox();
        self.doorbell.0.epoch.load(Acquire) == self.epoch
            && mailbox.given_up_in.load(Acquire) != self.epoch
            && mailbox.refused_in.load(Acquire) != self.epoch
    }
}

/// Dropping it tells the kernel that the tray will not come.
struct Refusal<'a>(&'a Tray);

impl Drop for Refusal<'_> {
    fn drop(&mut self) {
        self.0.doorbell.mailbox().refused_in.store(self.0.epoch, Release);
    }
}
