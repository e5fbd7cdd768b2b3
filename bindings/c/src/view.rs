//! Where one expert is.

use std::{ffi::c_void, ptr};

use expert_memory::{ExpertView, Tier};

use crate::{arguments::out_of_range, sized::SizedStruct, status::Result};

/// In place of a part's number: all of the expert, with its padding, as one copy would move it.
pub const HOSTPIN_WHOLE: u32 = 0xFFFF_FFFF;

/// The kinds of memory that can hold an expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum HostpinTier {
    /// None of the below.
    Other = 0,
    /// The device's memory.
    Vram = 1,
    /// RAM that the driver copies by DMA.
    Pinned = 2,
    /// RAM that is kept out of swap, but is not pinned.
    Locked = 3,
    /// Ordinary RAM.
    Pageable = 4,
    /// Only the source has it: see `hostpin_source_read`.
    File = 5,
}

impl From<Tier> for HostpinTier {
    fn from(tier: Tier) -> Self {
        match tier {
            Tier::Vram => Self::Vram,
            Tier::Pinned => Self::Pinned,
            Tier::Locked => Self::Locked,
            Tier::Pageable => Self::Pageable,
            Tier::File => Self::File,
            _ => Self::Other,
        }
    }
}

/// Where an expert, or one part of it, is. A sized struct.
///
/// By default an expert has one layout in every tier: each part starts on a multiple of 256 bytes, and the
/// gaps are zero. Its memory is read-only, and never crosses from one pinned chunk to another.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HostpinView {
    /// Set by `HOSTPIN_INIT`.
    pub struct_size: usize,
    /// The memory that holds the expert.
    pub tier: HostpinTier,
    /// The expert's number of parts.
    pub part_count: u32,
    /// Where the part starts within the expert.
    pub offset: u64,
    /// The part's length.
    pub bytes: u64,
    /// The part in VRAM, or 0. With a bank layout other than the default, `HOSTPIN_WHOLE` has none.
    pub device_address: u64,
    /// The part in RAM, or NULL.
    pub host: *const c_void,
    /// The address at which a kernel can read a pinned part in place, or 0.
    pub device_alias: u64,
}

// SAFETY: it is laid out as the trait asks, which `.ci/c` checks.
unsafe impl SizedStruct for HostpinView {}

impl HostpinView {
    #[inline(always)]
    pub(crate) fn of(expert: ExpertView, part: u32) -> Result<Self> {
        let count = expert.expert().parts.len();
        let range = match part {
            HOSTPIN_WHOLE => 0..expert.size(),
            _ => expert
                .part_ranges()
                .nth(part as usize)
                .ok_or_else(|| out_of_range("part", part as usize, count))?,
        };
        let offset = range.start as u64;
        let whole = expert.device_address().map(|start| start + offset);
        let address = whole.or_else(|| expert.part_address(part as usize));
        Ok(Self {
            struct_size: 0,
            tier: expert.tier().into(),
            part_count: count as u32,
            offset,
            bytes: range.len() as u64,
            device_address: address.unwrap_or(0),
            host: expert.host_bytes().map_or(ptr::null(), |all| all[range.start..].as_ptr().cast()),
            device_alias: expert.device_alias().map_or(0, |start| start + offset),
        })
    }
}
