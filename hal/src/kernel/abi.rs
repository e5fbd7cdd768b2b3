//! The constants and structs of `kernels.c`.
//!
//! A *row* is an expert's place in the table's arrays. Those of one layer lie together, by id.

use std::slice;

pub(crate) const MAX_EXPERTS: usize = 4096;
pub(crate) const MAX_MISSES: usize = 512;
pub(crate) const MAX_TRAYS: usize = 128;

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

/// The link is read in whole lines of so many bytes, which is fastest.
pub(crate) const LINE: usize = 128;

// An offer's newcomer, if that is not a row.
pub(crate) const NOT_TAKEN: u32 = u32::MAX;
pub(crate) const SPOILED: u32 = u32::MAX - 1;

// A step's fault, unless it is zero.
pub(crate) const BAD_ID: u32 = 1;
pub(crate) const TOO_MANY_MISSES: u32 = 2;
pub(crate) const NOT_STAGED: u32 = 3;

/// What all calls of a step share.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Head {
    pub sent_bytes: u64,
    /// The bad id; or the ring's length in the high half, and the misses in the low one.
    pub fault_value: i64,
    pub fault: u32,
    pub fault_layer: u32,
    /// The step's number, by which the mailbox tells it from earlier ones.
    pub epoch: u32,
    /// How often one call looks for its trays before it gives up.
    pub patience: u32,
    pub trays: u32,
    pub tray_bytes: u32,
    /// No miss stays for the rest of the step.
    pub is_batch: u32,
    /// No call waits for the host for the rest of the step.
    pub has_given_up: u32,
    /// The serial number of the next request's first tray.
    pub next_tray: u32,
    /// The mailbox's word of that name, as it was last seen.
    pub filled: u32,
    /// A call found another serving its misses.
    pub has_overlap: u32,
    /// The number of the call that is serving misses. It and the rest are zero between calls.
    pub owner: u32,
    /// Blocks that have come to the bell.
    pub rung: u32,
    /// Trays that blocks have drawn.
    pub tickets: u32,
    pub looks: u32,
    /// Blocks that need the table no more.
    pub arrived: u32,
}

/// Where a bank's offers are: first its ring, and then its standby list.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Bank {
    pub ring: u32,
    pub ring_len: u32,
    /// No miss may take an offer before this,
    pub standby: u32,
    /// nor one before this whose victim has a home in RAM.
    pub housed: u32,
    pub standby_end: u32,
    /// Misses that found nobody on the list who could leave for them.
    pub unserved: u32,
    pub unused: [u32; 2],
}

/// A slot that a miss may be copied to.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Offer {
    pub address: u64,
    pub number: u32,
    /// The row that has the slot now.
    pub victim: u32,
    /// A newcomer's bid must be higher.
    pub ask: f32,
    pub newcomer: u32,
    pub unused: [u32; 2],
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
    pub bell: Word,
    /// A kernel ran while no step was open.
    pub is_stray: Word,
    /// The last step in which the host could not stage an expert.
    pub refused_in: Word,
    /// The last step in which a kernel stopped waiting.
    pub given_up_in: Word,
    /// The serial number of the first tray that the host has not filled.
    pub filled: Word,
    pub count: Word,
    pub rows: [Word; MAX_MISSES],
    /// By position: one more than the serial number of the tray that a kernel has taken from there.
    pub emptied: [Word; MAX_TRAYS],
}

/// The argument of `hostpin_resolve`. The fields before `size` are addresses.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Resolve {
    pub ids: u64,
    pub slots: u64,
    pub is_open: u64,
    pub head: u64,
    /// By row, as are the next three.
    pub places: u64,
    /// What a row offers for a standby slot, or a negative number if it may not stay.
    pub bids: u64,
    pub sources: u64,
    pub uses: u64,
    pub bank: u64,
    pub offers: u64,
    pub mailbox: u64,
    pub trays: u64,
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
plain!(i32: 4, u32: 4, f32: 4, i64: 8, u64: 8, Head: 80, Bank: 32, Offer: 32, Uses: 8);
plain!(Piece: 16, Resolve: 136, Copy: 32, Digest: 48);

pub(crate) fn bytes_of<T: Plain>(value: &T) -> &[u8] {
    // SAFETY: all of a plain value's bytes are initialised.
    unsafe { slice::from_raw_parts((&raw const *value).cast(), size_of::<T>()) }
}

pub(crate) fn bytes_of_mut<T: Plain>(value: &mut T) -> &mut [u8] {
    // SAFETY: as above, and any bytes may be written to them.
    unsafe { slice::from_raw_parts_mut((&raw mut *value).cast(), size_of::<T>()) }
}

/// The values in `bytes`, which must be aligned for them.
pub(crate) fn values_in<T: Plain>(bytes: &mut [u8]) -> &mut [T] {
    // SAFETY: any bytes are a plain value.
    let (unaligned, values, _) = unsafe { bytes.align_to_mut() };
    assert!(unaligned.is_empty());
    values
}
