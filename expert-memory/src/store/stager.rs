//! Getting experts to the device from wherever they are.
//!
//! Pinned experts go in one batch. The rest are cut into pieces, and each of several lanes copies
//! or reads a piece into a pinned buffer of its own and uploads that. A buffer is shared with its
//! upload until that upload's fence has passed, so it cannot be rewritten early.

use std::{
    collections::VecDeque,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use hostpin_hal::{self as hal, Hold, HostBuffer, HostMemory, os};
use parking_lot::Mutex;

use super::link::{Link, Target};
use crate::{
    Error, Result, Warning, WarningKind,
    complement::Pinner,
    inventory::{Inventory, Reading},
};

const MAX_RING: usize = 64 << 20;
/// A ring is not shrunk below this to get it pinned.
const MIN_RING: usize = 128 << 10;
const MAX_PIECE: usize = 2 << 20;
/// Below this, the calls for a piece cost more than another lane gains.
const MIN_PIECE: usize = 256 << 10;
const MAX_LANES: usize = 16;
/// A lane fills one buffer while another is in flight.
const BUFFERS_PER_LANE: std::ops::RangeInclusive<usize> = 2..=4;

/// One expert to send, from its cell or else from the source.
pub(super) struct Delivery<'a> {
    pub expert: usize,
    pub cell: Option<&'a Arc<HostBuffer>>,
    pub slot: &'a mut Target,
}

pub(super) struct Stager {
    lanes: Vec<Mutex<VecDeque<Buffer>>>,
    /// Serves every lane but the first, which is the caller's.
    helpers: rayon::ThreadPool,
    piece: usize,
    pub bytes: usize,
}

struct Buffer {
    memory: Arc<HostBuffer>,
    upload: Option<Hold>,
}

/// An unpinned expert, whose slot the lanes share.
struct Staged<'a> {
    expert: usize,
    cell: Option<&'a Arc<HostBuffer>>,
    slot: Mutex<&'a mut Target>,
}

struct Piece<'a> {
    of: &'a Staged<'a>,
    offset: usize,
    len: usize,
}

impl Stager {
    /// Pins a ring, smaller if need be, and pageable only if even a small one is refused.
    pub fn new(
        pinner: &mut Pinner,
        largest_expert: usize,
        threads: usize,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let piece = largest_expert.next_multiple_of(os::page_size()).min(MAX_PIECE);
        let lanes = threads.min(MAX_LANES);
        let wanted = piece * (lanes * BUFFERS_PER_LANE.end()).min(MAX_RING / piece);
        let mut bytes = wanted;
        let mut ring = loop {
            match pinner.try_pin(bytes)? {
                Some(ring) => break ring,
                None if bytes > MIN_RING => bytes /= 2,
                None => {
                    warnings.push(Warning::raise(
                        WarningKind::StagingPageable,
                        "Not even a staging ring could be pinned, so the driver copies from \
                         pageable memory, several times slower."
                            .into(),
                        &pinner.policy.remedy,
                    ));
                    break pinner.map(wanted)?;
                }
            }
        };
        let bytes = ring.len();
        let piece = piece.min(bytes / BUFFERS_PER_LANE.start());
        let count = (bytes / piece / BUFFERS_PER_LANE.start()).min(lanes);
        let mut lanes: Vec<Mutex<VecDeque<_>>> = (0..count).map(|_| Mutex::default()).collect();
        for turn in 0..bytes / piece {
            let memory = Arc::new(ring.split_front(piece)?);
            lanes[turn % count].get_mut().push_back(Buffer { memory, upload: None });
        }
        let helpers = rayon::ThreadPoolBuilder::new()
            .num_threads((count - 1).max(1))
            .thread_name(|_| "hostpin-stage".into())
            .build()
            .map_err(|error| hal::Error::Os {
                call: "starting a stager thread",
                cause: std::io::Error::other(error),
            })?;
        Ok(Self { lanes, helpers, piece, bytes })
    }

    /// Returns once every copy is enqueued on `link`, with a hold that passes when all are over.
    pub fn deliver<'a>(
        &self,
        link: &Link,
        inventory: &Inventory,
        reading: Reading,
        deliveries: impl IntoIterator<Item = Delivery<'a>>,
    ) -> Result<Option<Hold>> {
        let (mut pinned, mut staged) = (Vec::new(), Vec::new());
        for Delivery { expert, cell, slot } in deliveries {
            match cell {
                Some(cell) if cell.memory() == HostMemory::Pinned => pinned.push((cell, slot)),
                _ => staged.push(Staged { expert, cell, slot: Mutex::new(slot) }),
            }
        }
        if !pinned.is_empty() {
            link.upload(&mut pinned)?;
        }
        if staged.is_empty() {
            return Ok(pinned.first().and_then(|(_, slot)| slot.last_write().cloned()));
        }
        self.stage(link, inventory, reading, &self.cut(inventory, &staged))?;
        Ok(Some(link.mark()))
    }

    /// Cuts finer when the request is too small to give every lane a whole buffer.
    fn cut<'a>(&self, inventory: &Inventory, staged: &'a [Staged<'a>]) -> Vec<Piece<'a>> {
        let total: usize = staged.iter().map(|of| inventory.size(of.expert)).sum();
        let most = (total / self.lanes.len()).max(MIN_PIECE).min(self.piece);
        let pieces_of = |of: &'a Staged<'a>| {
            let size = inventory.size(of.expert);
            let even = size.div_ceil(size.div_ceil(most)).next_multiple_of(256).min(most);
            (0..size).step_by(even).map(move |offset| Piece {
                of,
                offset,
                len: even.min(size - offset),
            })
        };
        staged.iter().flat_map(pieces_of).collect()
    }

    fn stage(
        &self,
        link: &Link,
        inventory: &Inventory,
        reading: Reading,
        pieces: &[Piece],
    ) -> Result<()> {
        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        let work = |lane: &Mutex<VecDeque<Buffer>>| {
            while failure.get().is_none()
                && let Some(piece) = pieces.get(next.fetch_add(1, Relaxed))
            {
                let mut lane = lane.lock();
                lane.rotate_left(1);
                if let Err(error) = lane[0].send(piece, link, inventory, reading) {
                    failure.get_or_init(|| error);
                }
            }
        };
        self.helpers.in_place_scope(|scope| {
            for lane in self.lanes.iter().take(pieces.len()).skip(1) {
                scope.spawn(|_| work(lane));
            }
            work(&self.lanes[0]);
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

impl Buffer {
    fn send(
        &mut self,
        piece: &Piece,
        link: &Link,
        inventory: &Inventory,
        reading: Reading,
    ) -> Result<()> {
        let Piece { of, offset, len } = *piece;
        self.upload.as_ref().map_or(Ok(()), Hold::wait)?;
        let memory =
            Arc::get_mut(&mut self.memory).ok_or(Error::Busy("a staging buffer is in flight"))?;
        match of.cell {
            Some(cell) => memory[..len].copy_from_slice(&cell[offset..offset + len]),
            None => inventory.read(of.expert, offset, &mut memory[..len], reading)?,
        }
        let mut slot = of.slot.lock();
        let enqueued = link.upload_piece(&self.memory, len, &mut slot, offset);
        self.upload = slot.last_write().cloned();
        enqueued
    }
}
