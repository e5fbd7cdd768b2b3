//! What `kernels.c` does, one step after another.

use std::{
    collections::BTreeSet,
    mem::offset_of,
    thread,
    time::{Duration, Instant},
};

use super::abi::{self, Bank, Head, Offer, Piece, Plain, Resolve, Uses};

/// What one look for a tray is taken to last.
const LOOK: Duration = Duration::from_micros(4);

type Mailbox = abi::Mailbox<u32>;
type Result<T = ()> = std::result::Result<T, String>;

/// Device memory and pinned memory, as a kernel addresses them. An error says why it may not.
///
/// The host uses the pinned words of a doorbell at the same time. So an access to four aligned
/// bytes of pinned memory must be atomic, and acquire or release.
pub trait Memory {
    /// Reads at `address`.
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result;

    /// Writes at `address`.
    fn write(&mut self, address: u64, bytes: &[u8]) -> Result;
}

pub(super) struct Device<'a>(pub &'a mut dyn Memory);

struct Miss {
    row: u32,
    source: u64,
    /// Its place among the offers.
    offer: u32,
}

impl Miss {
    fn is_staged(&self) -> bool {
        self.source <= abi::UNPINNED
    }
}

impl Device<'_> {
    pub fn resolve(&mut self, call: &Resolve) -> Result {
        let is_open = self.get::<u32>(call.is_open, 0)? != 0;
        let ids = (0..call.count).map(|at| self.number(call.ids, call.is_wide, at));
        let ids = ids.collect::<Result<Vec<i64>>>()?;
        if !is_open {
            for (at, id) in (0..).zip(ids) {
                self.give(call, at, if id == abi::PADDING.into() { abi::PADDING } else { 0 })?;
            }
            return self.set(call.mailbox + offset_of!(Mailbox, is_stray) as u64, 0, 1_u32);
        }

        let mut head: Head = self.get(call.head, 0)?;
        let (routed, missed) = self.look_up(call, &mut head, &ids)?;
        let mut bank: Bank = self.get(call.bank, 0)?;
        head.is_batch |= u32::from(!missed.is_empty() && routed > call.widest as usize);
        if missed.len() > bank.ring_len as usize {
            let value = i64::from(bank.ring_len) << 32 | missed.len() as i64;
            fail(call, &mut head, abi::TOO_MANY_MISSES, value);
        } else if !missed.is_empty() {
            let misses = self.plan(call, &head, &mut bank, missed)?;
            let has_failed = !self.bring(call, &mut head, &misses)?;
            self.commit(call, &bank, &ids, &misses, has_failed)?;
            if has_failed {
                fail(call, &mut head, abi::NOT_STAGED, 0);
            }
            head.sent_bytes += misses.len() as u64 * call.size;
        }
        self.set(call.head, 0, head)
    }

    pub fn copy(&mut self, call: &abi::Copy) -> Result {
        self.transfer(call.to, call.from, call.len)?;
        if call.cleared == 0 { Ok(()) } else { self.set(call.cleared, 0, 0_u32) }
    }

    pub fn digest(&mut self, call: &abi::Digest) -> Result {
        let mut bytes = vec![0; call.size as usize];
        for at in 0..call.count {
            let slot = self.number(call.slots, call.is_wide, at)?;
            if slot != abi::PADDING.into() {
                let address = call.bank.wrapping_add(call.stride.wrapping_mul(slot as u64));
                self.0.read(address, &mut bytes)?;
                let sum = self.get::<u32>(call.sums, at)?.wrapping_add(super::digest(&bytes, 0));
                self.set(call.sums, at, sum)?;
            }
        }
        Ok(())
    }

    /// Serves the hits. Returns the number of distinct experts, and the rows that missed.
    fn look_up(
        &mut self,
        call: &Resolve,
        head: &mut Head,
        ids: &[i64],
    ) -> Result<(usize, BTreeSet<u32>)> {
        let (mut routed, mut missed) = (BTreeSet::new(), BTreeSet::new());
        for (at, &id) in (0..).zip(ids) {
            let row = row_of(call, id);
            let place = row.map_or(Ok(abi::ABSENT), |row| self.get(call.places, row))?;
            let is_padding = id == abi::PADDING.into();
            self.give(call, at, if is_padding { abi::PADDING } else { place.max(0) })?;
            if let Some(row) = row.filter(|_| place != abi::ABSENT) {
                let mut uses: Uses = self.get(call.uses, row)?;
                *(if place == abi::MISS { &mut uses.misses } else { &mut uses.hits }) += 1;
                self.set(call.uses, row, uses)?;
                routed.insert(row);
                missed.extend((place == abi::MISS).then_some(row));
            } else if !is_padding {
                fail(call, head, abi::BAD_ID, id);
            }
        }
        Ok((routed.len(), missed))
    }

    fn plan(
        &mut self,
        call: &Resolve,
        head: &Head,
        bank: &mut Bank,
        missed: BTreeSet<u32>,
    ) -> Result<Vec<Miss>> {
        let (mut ring, mut misses) = (bank.ring, Vec::new());
        for row in missed {
            let source = self.get(call.sources, row)?;
            let kept = if head.is_batch == 0 { self.admit(call, bank, row, source)? } else { None };
            misses.push(Miss { row, source, offer: kept.unwrap_or(ring) });
            ring += u32::from(kept.is_none());
        }
        Ok(misses)
    }

    /// Takes the standby slot that the miss in `row` may keep, if there is one.
    fn admit(
        &mut self,
        call: &Resolve,
        bank: &mut Bank,
        row: u32,
        source: u64,
    ) -> Result<Option<u32>> {
        let bid: f32 = self.get(call.bids, row)?;
        if bid < 0.0 {
            return Ok(None);
        }
        let needs_home = source != abi::ON_FILE;
        let mut next = if needs_home { bank.standby.max(bank.housed) } else { bank.standby };
        let stays = loop {
            if next == bank.standby_end {
                bank.unserved += 1;
                break false;
            }
            let Offer { victim, ask, .. } = self.get(call.offers, next)?;
            let has_home = self.get::<u64>(call.sources, victim)? != abi::ON_FILE;
            let may_leave = if has_home { next >= bank.housed } else { !needs_home };
            if may_leave && self.get::<Uses>(call.uses, victim)?.hits == 0 {
                break bid > ask;
            }
            next += 1;
        };
        *(if needs_home { &mut bank.housed } else { &mut bank.standby }) = next + u32::from(stays);
        Ok(stays.then_some(next))
    }

    /// Copies the misses to their slots. False if the host did not stage all that it had to.
    fn bring(&mut self, call: &Resolve, head: &mut Head, misses: &[Miss]) -> Result<bool> {
        let word = |offset: usize| call.mailbox + offset as u64;
        let (staged, pinned): (Vec<&Miss>, _) = misses.iter().partition(|miss| miss.is_staged());
        if !staged.is_empty() && head.has_given_up == 0 {
            for (at, miss) in (0..).zip(&staged) {
                self.set(word(offset_of!(Mailbox, rows)), at, miss.row)?;
            }
            self.set(word(offset_of!(Mailbox, count)), 0, staged.len() as u32)?;
            self.set(word(offset_of!(Mailbox, bell)), 0, 1_u32)?;
        }
        for miss in pinned {
            let slot = self.get::<Offer>(call.offers, miss.offer)?.address;
            match miss.source & abi::SCATTERED {
                0 => self.transfer(slot, miss.source, call.size)?,
                _ => self.gather(slot, miss.source - abi::SCATTERED, call.size)?,
            }
        }

        let (tray_bytes, mut patience) = (u64::from(head.tray_bytes), LOOK * head.patience);
        for miss in &staged {
            let slot = self.get::<Offer>(call.offers, miss.offer)?.address;
            for offset in (0..call.size).step_by(tray_bytes as usize) {
                let position = head.next_tray % head.trays;
                head.next_tray = head.next_tray.wrapping_add(1);
                if self.await_tray(call, head, &mut patience)? {
                    let tray = call.trays + u64::from(position) * tray_bytes;
                    self.transfer(slot + offset, tray, tray_bytes.min(call.size - offset))?;
                    self.set(word(offset_of!(Mailbox, emptied)), position, head.next_tray)?;
                }
            }
        }
        Ok(staged.is_empty() || head.has_given_up == 0)
    }

    /// Waits for the tray before `head.next_tray`.
    fn await_tray(
        &mut self,
        call: &Resolve,
        head: &mut Head,
        patience: &mut Duration,
    ) -> Result<bool> {
        let word = |offset: usize| call.mailbox + offset as u64;
        let started = Instant::now();
        while head.has_given_up == 0 {
            let filled: u32 = self.get(word(offset_of!(Mailbox, filled)), 0)?;
            if filled.wrapping_sub(head.next_tray) as i32 >= 0 {
                *patience = patience.saturating_sub(started.elapsed());
                return Ok(true);
            }
            let refused_in: u32 = self.get(word(offset_of!(Mailbox, refused_in)), 0)?;
            if refused_in == head.epoch || started.elapsed() >= *patience {
                head.has_given_up = 1;
                self.set(word(offset_of!(Mailbox, given_up_in)), 0, head.epoch)?;
            }
            thread::yield_now();
        }
        Ok(false)
    }

    fn commit(
        &mut self,
        call: &Resolve,
        bank: &Bank,
        ids: &[i64],
        misses: &[Miss],
        has_failed: bool,
    ) -> Result {
        for miss in misses {
            let mut offer: Offer = self.get(call.offers, miss.offer)?;
            for (at, _) in (0..).zip(ids).filter(|(_, id)| row_of(call, **id) == Some(miss.row)) {
                self.give(call, at, offer.number as i32)?;
            }
            if miss.offer >= bank.ring + bank.ring_len {
                let is_spoiled = has_failed && miss.is_staged();
                let place = if is_spoiled { abi::MISS } else { offer.number as i32 };
                offer.newcomer = if is_spoiled { abi::SPOILED } else { miss.row };
                self.set(call.places, offer.victim, abi::MISS)?;
                self.set(call.places, miss.row, place)?;
                self.set(call.offers, miss.offer, offer)?;
            }
        }
        self.set(call.bank, 0, *bank)
    }

    fn number(&mut self, array: u64, is_wide: u32, at: u32) -> Result<i64> {
        if is_wide == 0 { self.get::<i32>(array, at).map(Into::into) } else { self.get(array, at) }
    }

    fn give(&mut self, call: &Resolve, at: u32, slot: i32) -> Result {
        match call.is_wide {
            0 => self.set(call.slots, at, slot),
            _ => self.set(call.slots, at, i64::from(slot)),
        }
    }

    fn transfer(&mut self, to: u64, from: u64, len: u64) -> Result {
        if !(to | from | len).is_multiple_of(16) {
            return Err(format!("a kernel's copy of {len} bytes at {from:#x} is not aligned"));
        }
        let mut bytes = vec![0; len as usize];
        self.0.read(from, &mut bytes)?;
        self.0.write(to, &bytes)
    }

    fn gather(&mut self, to: u64, list: u64, size: u64) -> Result {
        let (mut done, mut position) = (0, 0);
        while done < size {
            let Piece { from, len } = self.get(list, position)?;
            let skip = from as usize % abi::LINE;
            let mut lines = vec![0; (skip + len as usize).next_multiple_of(16)];
            self.0.read(from - skip as u64, &mut lines)?;
            self.0.write(to + done, &lines[skip..][..len as usize])?;
            (done, position) = (done + len, position + 1);
        }
        Ok(())
    }

    fn get<T: Plain + Default>(&mut self, array: u64, at: u32) -> Result<T> {
        let mut value = T::default();
        self.0
            .read(array + u64::from(at) * size_of::<T>() as u64, abi::bytes_of_mut(&mut value))?;
        Ok(value)
    }

    fn set<T: Plain>(&mut self, array: u64, at: u32, value: T) -> Result {
        self.0.write(array + u64::from(at) * size_of::<T>() as u64, abi::bytes_of(&value))
    }
}

fn row_of(call: &Resolve, id: i64) -> Option<u32> {
    u32::try_from(id).ok().filter(|&id| id < call.experts).map(|id| call.first + id)
}

fn fail(call: &Resolve, head: &mut Head, fault: u32, value: i64) {
    if head.fault == 0 {
        (head.fault, head.fault_layer, head.fault_value) = (fault, call.layer, value);
    }
}
