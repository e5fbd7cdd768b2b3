//! Who owns which memory. A method's `Err` is a breach of the contract, in words.

use std::{
    borrow::Cow,
    collections::{BTreeMap, VecDeque},
    ops::Range,
    ptr::NonNull,
    slice,
};

use hostpin_hal::{Access, RawCopy, os};

use super::{POISON, sparse::Sparse};

/// Far from any pointer, so that using a device address or an alias as one faults.
const FIRST_DEVICE_ADDRESS: u64 = 0xD0 << 48;
const ALIAS_OFFSET: u64 = 0xA0 << 48;

/// Small, so that tests with small experts cross pages.
pub(super) const DEVICE_PAGE: usize = 16 << 10;

/// Freed chunks stay mapped and poisoned up to this many bytes. Older ones fault when touched.
const QUARANTINE_BYTES: usize = 16 << 20;

/// What a simulator has handed out and not got back.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Live {
    /// The addresses of each pinned chunk, by either route.
    pub pins: Vec<Range<usize>>,
    /// The addresses of each device allocation, and of each run of pages that one call mapped.
    pub device: Vec<Range<u64>>,
    /// Reserved device addresses.
    pub reservations: Vec<Range<u64>>,
    /// Copy queues.
    pub queues: usize,
}

impl Live {
    /// Whether everything was given back.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The bytes of all pinned chunks.
    pub fn pinned_bytes(&self) -> usize {
        self.pins.iter().map(Range::len).sum()
    }

    /// The bytes of all device allocations.
    pub fn device_bytes(&self) -> u64 {
        self.device.iter().map(|range| range.end - range.start).sum()
    }
}

struct Pin {
    start: NonNull<u8>,
    len: usize,
    alias: Option<u64>,
    access: Access,
    /// Missing for registered memory.
    mapping: Option<os::Mapping>,
    /// The length of each range that a copy has used, by offset. Only those pages are poisoned.
    used: BTreeMap<usize, usize>,
}

// SAFETY: the pointer is to memory that any thread may use while it is pinned.
unsafe impl Send for Pin {}

pub(super) struct Memory {
    pins: BTreeMap<usize, Pin>,
    quarantine: VecDeque<Pin>,
    device: BTreeMap<u64, usize>,
    reservations: BTreeMap<u64, usize>,
    /// Second mappings by address, each with its length and the address of the first.
    shared: BTreeMap<u64, (usize, u64)>,
    /// By the address of a first mapping: how many second ones it has.
    sharers: BTreeMap<u64, usize>,
    next_device_address: u64,
    pub contents: Sparse,
    pub alias_offset: Option<u64>,
}

pub(super) fn nonzero(len: usize) -> Result<(), String> {
    if len == 0 { Err("a length of zero".into()) } else { Ok(()) }
}

pub(super) fn overlap(a: u64, a_len: usize, b: u64, b_len: usize) -> bool {
    a < b.saturating_add(b_len as u64) && b < a.saturating_add(a_len as u64)
}

fn inside(address: u64, len: usize, start: u64, outer_len: usize) -> bool {
    let end = address.checked_sub(start).and_then(|offset| offset.checked_add(len as u64));
    end.is_some_and(|end| end <= outer_len as u64)
}

pub(super) fn host_address(start: NonNull<u8>) -> u64 {
    start.addr().get() as u64
}

impl Memory {
    pub fn new() -> Self {
        Self {
            pins: BTreeMap::new(),
            quarantine: VecDeque::new(),
            device: BTreeMap::new(),
            reservations: BTreeMap::new(),
            shared: BTreeMap::new(),
            sharers: BTreeMap::new(),
            next_device_address: FIRST_DEVICE_ADDRESS,
            contents: Sparse::default(),
            alias_offset: Some(ALIAS_OFFSET),
        }
    }

    pub fn live(&self) -> Live {
        let range = |(&start, &len): (&u64, &usize)| start..start + len as u64;
        Live {
            pins: self.pins.iter().map(|(&start, pin)| start..start + pin.len).collect(),
            device: self.device.iter().map(range).collect(),
            reservations: self.reservations.iter().map(range).collect(),
            queues: 0,
        }
    }

    pub fn check_registration(
        &self,
        start: NonNull<u8>,
        len: usize,
        granule: usize,
    ) -> Result<(), String> {
        nonzero(len)?;
        if !(start.addr().get() | len).is_multiple_of(granule) {
            return Err(format!("registering {len} bytes at {start:p}, which are not whole pages"));
        }
        match self.last_pin_under(start, len) {
            Some(_) => Err(format!("registering {len} bytes at {start:p}, which overlap a pin")),
            None => Ok(()),
        }
    }

    pub fn pin(
        &mut self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
        mapping: Option<os::Mapping>,
    ) {
        let alias = self.alias_offset.map(|offset| host_address(start).wrapping_add(offset));
        self.pins.insert(
            start.addr().get(),
            Pin { start, len, alias, access, mapping, used: [].into() },
        );
    }

    pub fn alias(&self, start: NonNull<u8>) -> Result<Option<u64>, String> {
        let pin = self.pins.get(&start.addr().get());
        pin.map(|pin| pin.alias).ok_or_else(|| format!("the alias of {start:p}, which is no chunk"))
    }

    pub fn unpin(&mut self, start: NonNull<u8>, len: usize, allocated: bool) -> Result<(), String> {
        let key = start.addr().get();
        if !self.pins.get(&key).is_some_and(|p| p.len == len && p.mapping.is_some() == allocated) {
            let kind = if allocated { "allocated" } else { "registered" };
            return Err(format!("releasing {len} bytes at {start:p}, which are no {kind} chunk"));
        }
        if let Some(pin) = self.pins.remove(&key).filter(|_| allocated && len <= QUARANTINE_BYTES) {
            for (&offset, &len) in &pin.used {
                // SAFETY: the range lies in the pin's own mapping, which its user has given up.
                unsafe { pin.start.add(offset).write_bytes(POISON, len) };
            }
            self.quarantine.push_back(pin);
            while self.quarantine.iter().map(|pin| pin.len).sum::<usize>() > QUARANTINE_BYTES {
                self.quarantine.pop_front();
            }
        }
        Ok(())
    }

    pub fn device_bytes(&self) -> u64 {
        self.device.values().map(|&len| len as u64).sum()
    }

    fn fresh_addresses(&mut self, len: usize) -> u64 {
        let address = self.next_device_address;
        // The gap turns an overrun into a violation, and leaves no more alignment than is promised.
        self.next_device_address += (len as u64).next_multiple_of(256) + 256;
        address
    }

    pub fn allocate_device(&mut self, len: usize) -> u64 {
        let address = self.fresh_addresses(len);
        self.device.insert(address, len);
        address
    }

    pub fn free_device(&mut self, address: u64, len: usize, mapped: bool) -> Result<(), String> {
        let is_mapped = self.reservation_of(address, len).is_some();
        if self.device.get(&address) != Some(&len) || is_mapped != mapped {
            let kind = if mapped { "mapping" } else { "allocation" };
            return Err(format!("freeing {len} bytes at {address:#x}, which are no {kind}"));
        }
        if self.sharers.get(&address).is_some_and(|&count| count > 0) {
            return Err(format!("unmapping the pages at {address:#x}, which are still shared"));
        }
        self.device.remove(&address);
        self.contents.poison(address, len);
        Ok(())
    }

    pub fn reserve(&mut self, len: usize) -> Result<u64, String> {
        nonzero(len)?;
        if !len.is_multiple_of(DEVICE_PAGE) {
            return Err(format!("reserving {len} bytes, which are not whole pages"));
        }
        let address = self.fresh_addresses(len);
        self.reservations.insert(address, len);
        Ok(address)
    }

    pub fn free_addresses(&mut self, address: u64, len: usize) -> Result<(), String> {
        if self.reservations.get(&address) != Some(&len) || self.is_backed(address, len) {
            return Err(format!("freeing {len} addresses at {address:#x}: no empty reservation"));
        }
        self.reservations.remove(&address);
        Ok(())
    }

    pub fn map(&mut self, address: u64, len: usize) -> Result<(), String> {
        self.check_mappable(address, len)?;
        self.device.insert(address, len);
        Ok(())
    }

    pub fn share(&mut self, address: u64, source: u64, len: usize) -> Result<(), String> {
        self.check_mappable(address, len)?;
        if self.device.get(&source) != Some(&len) || self.reservation_of(source, len).is_none() {
            return Err(format!("sharing {len} bytes at {source:#x}, which are no mapping"));
        }
        self.shared.insert(address, (len, source));
        *self.sharers.entry(source).or_default() += 1;
        Ok(())
    }

    pub fn unshare(&mut self, address: u64, len: usize) -> Result<(), String> {
        let Some(&(_, source)) = self.shared.get(&address).filter(|it| it.0 == len) else {
            return Err(format!("unsharing {len} bytes at {address:#x}, which are no mapping"));
        };
        self.shared.remove(&address);
        *self.sharers.entry(source).or_default() -= 1;
        Ok(())
    }

    fn check_mappable(&self, address: u64, len: usize) -> Result<(), String> {
        nonzero(len)?;
        let offset = self.reservation_of(address, len).map(|start| (address - start) as usize);
        let is_whole = offset.is_some_and(|offset| (offset | len).is_multiple_of(DEVICE_PAGE));
        if !is_whole || self.is_backed(address, len) {
            return Err(format!("mapping {len} bytes at {address:#x}: no free reserved pages"));
        }
        Ok(())
    }

    fn reservation_of(&self, address: u64, len: usize) -> Option<u64> {
        let (&start, &outer) = self.reservations.range(..=address).next_back()?;
        inside(address, len, start, outer).then_some(start)
    }

    fn is_backed(&self, address: u64, len: usize) -> bool {
        let last = self.last_mapping_before(address + len as u64);
        last.is_some_and(|(start, backed, _)| overlap(address, len, start, backed))
    }

    /// The start and length of an allocation or a mapping, and where its contents are kept.
    fn last_mapping_before(&self, end: u64) -> Option<(u64, usize, u64)> {
        let own = self.device.range(..end).next_back().map(|(&start, &len)| (start, len, start));
        let shared = self.shared.range(..end).next_back();
        own.max(shared.map(|(&start, &(len, source))| (start, len, source)))
    }

    /// Where the contents of a device range are kept: each part's offsets in the range, and its
    /// address. Shared pages have their contents at their first mapping. Only mapped pages lie end
    /// to end, so only there can a range run on into the next.
    pub fn locate(&self, address: u64, len: usize) -> Result<Vec<(Range<usize>, u64)>, String> {
        nonzero(len)?;
        let mut parts = Vec::new();
        let mut done = 0;
        while done < len {
            let at = address.saturating_add(done as u64);
            let mapping = self.last_mapping_before(at.saturating_add(1));
            let Some((start, mapped, kept_at)) = mapping.filter(|it| inside(at, 1, it.0, it.1))
            else {
                let outside = "are not inside one device allocation";
                return Err(format!("{len} bytes at {address:#x} {outside}"));
            };
            let end = len.min(done + mapped - (at - start) as usize);
            parts.push((done..end, kept_at + (at - start)));
            done = end;
        }
        Ok(parts)
    }

    /// Checks both ends of a copy, and notes the host pages that it uses. Returns the same copy in
    /// parts, each with the address at which its [contents are kept](Self::locate).
    pub fn admit(&mut self, copy: &RawCopy, writes_host: bool) -> Result<Vec<RawCopy>, String> {
        let (host, len) = (host_address(copy.host), copy.len);
        let parts = self.locate(copy.device, len)?;
        if self.quarantine.iter().any(|pin| overlap(host, len, host_address(pin.start), pin.len)) {
            return Err(format!("a copy uses freed memory at {host:#x}"));
        }
        let key = self.last_pin_under(copy.host, len);
        if let Some(pin) = key.and_then(|key| self.pins.get_mut(&key)) {
            if !inside(host, len, host_address(pin.start), pin.len) {
                return Err(format!("a copy of {len} bytes at {host:#x} crosses a chunk's edge"));
            }
            if writes_host && pin.access == Access::ReadOnly {
                return Err(format!("a copy writes the read-only chunk at {host:#x}"));
            }
            let used = pin.used.entry((host - host_address(pin.start)) as usize).or_default();
            *used = len.max(*used);
        }
        // SAFETY: each part starts inside the copy.
        let host = |part: &Range<usize>| unsafe { copy.host.add(part.start) };
        Ok(parts.iter().map(|(part, at)| RawCopy::new(host(part), *at, part.len())).collect())
    }

    /// The host memory behind an alias, or `None` for device memory.
    pub fn host_behind(
        &self,
        address: u64,
        len: usize,
        is_written: bool,
    ) -> Result<Option<NonNull<u8>>, String> {
        let Err(outside) = self.locate(address, len) else { return Ok(None) };
        let offset = |pin: &Pin| {
            pin.alias.filter(|&start| inside(address, len, start, pin.len)).map(|it| address - it)
        };
        let found = self.pins.values().find_map(|pin| Some((pin, offset(pin)?)));
        let (pin, offset) = found.ok_or(outside)?;
        if is_written && pin.access == Access::ReadOnly {
            return Err(format!("{len} bytes at {address:#x} are read-only"));
        }
        // SAFETY: the offset is inside the chunk.
        Ok(Some(unsafe { pin.start.add(offset as usize) }))
    }

    /// Reads device memory, or pinned memory by its alias.
    pub fn read(&self, address: u64, len: usize) -> Result<Vec<u8>, String> {
        if let Some(host) = self.host_behind(address, len, false)? {
            // SAFETY: the range is inside a live chunk.
            return Ok(unsafe { self.host_bytes(host, len) }.into_owned());
        }
        let mut bytes = vec![0; len];
        for (part, kept_at) in self.locate(address, len)? {
            self.contents.read(kept_at, &mut bytes[part]);
        }
        Ok(bytes)
    }

    /// What a device finds in host memory. Pinned pages of a file that has shrunk are no longer
    /// mapped, which would stop the process here and does not stop a device. They read as poison.
    ///
    /// # Safety
    ///
    /// The range stays allocated, and unwritten by this process, for as long as the answer lives.
    pub unsafe fn host_bytes<'a>(&self, start: NonNull<u8>, len: usize) -> Cow<'a, [u8]> {
        #[cfg(all(target_os = "linux", not(miri)))]
        if self
            .last_pin_under(start, len)
            .is_some_and(|key| self.pins[&key].access == Access::ReadOnly)
            && let Ok(memory) = std::fs::File::open("/proc/self/mem")
        {
            let mut bytes = vec![POISON; len];
            let _ =
                std::os::unix::fs::FileExt::read_exact_at(&memory, &mut bytes, host_address(start));
            return bytes.into();
        }
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts(start.as_ptr(), len) }.into()
    }

    /// The key of the last pin that overlaps a range.
    fn last_pin_under(&self, start: NonNull<u8>, len: usize) -> Option<usize> {
        let (&key, pin) = self.pins.range(..start.addr().get().saturating_add(len)).next_back()?;
        (key + pin.len > start.addr().get()).then_some(key)
    }
}
