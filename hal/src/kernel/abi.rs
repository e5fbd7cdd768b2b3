//! The constants and structs of `kernels.c`.
//!
//! A *row* is an expert's place in the table's arrays. Those of one layer lie together, by id.

use std::slice;

pub(crate) const MAX_EXPERTS: usize = 4096;
pub(crate) const MAX_MISSES: usize = 512;
pub(crate) const MAX_BOUNCE_BUFFERS: usize = 128;

/// The id that names no expert, and its slot.
pub(crate) const PADDING: i32 = -1;

// A row's place, if that is not a slot's number.
pub(crate) const MISS: i32 = -1;
pub(crate) const ABSENT: i32 = -2;

// A row's source, if that is not the alias of its pinned bytes.
pub(crate) const ON_FILE: u64 = 0;
pub(crate) const UNPINNED: u64 = 1;
/// Added to the address of a list of [`Piece`]s.
pub(crate) const SCATTERED: u64 = 2;

/// The kernel reads the link in whole lines of so many bytes, which is fastest.
pub(crate) const LINE: usize = 128;
/// The bytes that a thread of the kernel reads or writes at once.
pub(crate) const VECTOR: usize = 16;

/// A target's `admitted` while no miss has taken it.
pub(crate) const NOT_TAKEN: u32 = u32::MAX;

// A step's fault, unless it is zero.
pub(crate) const BAD_ID: u32 = 1;
pub(crate) const TOO_MANY_MISSES: u32 = 2;
pub(crate) const NOT_STAGED: u32 = 3;

/// What all calls of a step share.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Step {
    pub sent_bytes: u64,
    /// The bad id; or the ring's length in the high half, and the misses in the low one.
    pub fault_value: i64,
    pub fault: u32,
    pub fault_layer: u32,
    /// The step's number, by which the mailbox tells it from earlier steps.
    pub epoch: u32,
    /// How often one call polls the host for its bounce buffers before it gives up.
    pub max_polls: u32,
    pub bounce_buffers: u32,
    pub bounce_bytes: u32,
    /// No miss stays in the cache for the rest of the step.
    pub is_batch: u32,
    /// No call waits for the host for the rest of the step.
    pub has_given_up: u32,
    /// The serial number of the next request's first bounce buffer.
    pub next_serial: u32,
    /// [`Mailbox::filled`], as it was last seen.
    pub filled: u32,
    /// A call found another call serving its misses.
    pub has_overlap: u32,
    /// The number of the call that is serving misses. This field and the rest are zero between calls.
    pub owner: u32,
    pub blocks_at_doorbell: u32,
    /// The bounce buffers that blocks have drawn tickets for.
    pub tickets: u32,
    pub polls: u32,
    /// The blocks that need the table no more.
    pub blocks_done: u32,
}

/// Where a bank's targets are among all targets: first its ring, and then its standby list.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Bank {
    /// In every target, so many of an expert's first bytes are whole vectors of the first span.
    pub leading_bytes: u64,
    pub ring: u32,
    pub ring_len: u32,
    /// No miss may evict the victim of an earlier target.
    pub next_victim: u32,
    /// No miss may evict the victim of an earlier target, if that victim has a copy in RAM.
    pub next_victim_in_ram: u32,
    pub victims_end: u32,
    /// The misses that found no victim left to evict.
    pub unserved: u32,
}

/// A slot that a miss may be copied to.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Target {
    /// The address of its [`Span`]s.
    pub spans: u64,
    pub span_count: u32,
    /// The slot's number in its bank.
    pub number: u32,
    /// The row that has the slot now.
    pub victim: u32,
    /// A miss evicts the victim only with a higher score.
    pub threshold: f32,
    /// The row of the miss that took the slot. It is no row if the miss was copied only in part.
    pub admitted: u32,
    pub unused: u32,
}

/// The `len` bytes of an expert's image from `offset` on, which a slot has at `address`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Span {
    pub address: u64,
    pub offset: u64,
    pub len: u64,
}

/// Pinned bytes that follow those of the piece before. A list ends where its expert does.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Piece {
    pub from: u64,
    pub len: u64,
}

/// A row's lookups in one step.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Uses {
    pub hits: u32,
    pub misses: u32,
}

/// Pinned words that the host and a running kernel both see.
#[repr(C)]
pub(crate) struct Mailbox<Word> {
    /// The kernel sets it once `count` and `rows` are written, and the host clears it.
    pub doorbell: Word,
    /// A kernel ran while no step was open.
    pub is_stray: Word,
    /// The last step in which the host could not stage an expert.
    pub refused_in: Word,
    /// The last step in which a kernel stopped waiting.
    pub given_up_in: Word,
    /// The serial number of the first bounce buffer that the host has not filled.
    pub filled: Word,
    pub count: Word,
    pub rows: [Word; MAX_MISSES],
    /// By bounce buffer: one more than the last serial number that a kernel has copied out of it.
    pub emptied: [Word; MAX_BOUNCE_BUFFERS],
}

/// The argument of `hostpin_resolve`. The fields before `size` are addresses.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Resolve {
    pub ids: u64,
    pub slots: u64,
    pub is_open: u64,
    pub step: u64,
    /// By row, as are the next three.
    pub places: u64,
    /// What a miss sets against a target's threshold, or a negative number if it may not stay.
    pub scores: u64,
    pub sources: u64,
    pub uses: u64,
    pub bank: u64,
    pub targets: u64,
    pub mailbox: u64,
    /// The first bounce buffer.
    pub bounce: u64,
    /// The bytes of an expert.
    pub size: u64,
    pub count: u32,
    pub is_wide: u32,
    pub layer: u32,
    /// The row of id 0.
    pub first: u32,
    pub experts: u32,
    /// More distinct ids make the step a batch.
    pub widest: u32,
    /// Tells this call from others. It is never zero.
    pub number: u32,
    pub unused: u32,
}

/// The argument of `hostpin_copy`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Copy {
    pub to: u64,
    pub from: u64,
    pub len: u64,
    /// The address of a word to clear as well, or zero.
    pub cleared: u64,
}

/// The argument of `hostpin_digest`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Digest {
    pub bank: u64,
    pub stride: u64,
    pub size: u64,
    pub slots: u64,
    pub sums: u64,
    pub count: u32,
    pub is_wide: u32,
}

/// A type that is nothing but its bytes.
///
/// # Safety
///
/// It has no padding, and any bytes are a value of it.
pub(crate) unsafe trait Plain: Clone {}

macro_rules! plain {
    ($($type:ty: $size:literal),*) => {$(
        // The size is the sum of the fields', and what C has.
        const _: () = assert!(size_of::<$type>() == $size);
        // SAFETY: it consists of numbers, which fill it.
        unsafe impl Plain for $type {}
    )*};
}
plain!(i32: 4, u32: 4, f32: 4, i64: 8, u64: 8, Step: 80, Bank: 32, Target: 32, Uses: 8);
plain!(Span: 24, Piece: 16, Resolve: 136, Copy: 32, Digest: 48);

pub(crate) fn bytes_of<T: Plain>(value: &T) -> &[u8] {
    // SAFETY: all of a plain value's bytes are initialised.
    unsafe { slice::from_raw_parts((&raw const *value).cast(), size_of::<T>()) }
}

/// The values in `bytes`, which must be aligned for them.
pub(crate) fn values_in<T: Plain>(bytes: &mut [u8]) -> &mut [T] {
    // SAFETY: any bytes are a plain value.
    let (unaligned, values, _) = unsafe { bytes.align_to_mut() };
    assert!(unaligned.is_empty());
    values
}
