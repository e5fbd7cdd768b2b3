//! The memory that the project's kernels see.
//!
//! A kernel runs with the simulator locked, as if its engine held a driver's lock. So a thread that
//! calls the driver while a kernel waits for it is too late.

use std::sync::atomic::{
    AtomicU32,
    Ordering::{Acquire, Release},
};

use hostpin_hal::kernel;

use super::memory::{Memory, host_address};

pub(super) struct KernelMemory<'a> {
    pub memory: &'a mut Memory,
    /// Fails if pending work races with an access: its address, its length, and whether it writes.
    pub check_unraced: &'a dyn Fn(u64, usize, bool) -> Result<(), String>,
}

impl kernel::Memory for KernelMemory<'_> {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), String> {
        let len = into.len();
        let Some(host) = self.memory.host_behind(address, len, false)? else {
            for (part, kept_at) in self.memory.locate(address, len)? {
                (self.check_unraced)(kept_at, part.len(), false)?;
                self.memory.contents.read(kept_at, &mut into[part]);
            }
            return Ok(());
        };
        (self.check_unraced)(host_address(host), len, false)?;
        if len == 4 && host.cast::<u32>().is_aligned() {
            // SAFETY: the word is in a live chunk, and the host uses it atomically or not at all.
            let word = unsafe { AtomicU32::from_ptr(host.cast().as_ptr()) };
            into.copy_from_slice(&word.load(Acquire).to_ne_bytes());
        } else {
            // SAFETY: the range is in a live chunk, which the launch lent to the device.
            into.copy_from_slice(&unsafe { self.memory.host_bytes(host, len) });
        }
        Ok(())
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), String> {
        let len = bytes.len();
        let Some(host) = self.memory.host_behind(address, len, true)? else {
            for (part, kept_at) in self.memory.locate(address, len)? {
                (self.check_unraced)(kept_at, part.len(), true)?;
                self.memory.contents.write(kept_at, &bytes[part]);
            }
            return Ok(());
        };
        (self.check_unraced)(host_address(host), len, true)?;
        match bytes.try_into() {
            Ok(word) if host.cast::<u32>().is_aligned() => {
                // SAFETY: as for a read.
                let atomic = unsafe { AtomicU32::from_ptr(host.cast().as_ptr()) };
                atomic.store(u32::from_ne_bytes(word), Release);
            }
            // SAFETY: as for a read.
            _ => unsafe { host.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), len) },
        }
        Ok(())
    }
}
