//! Running the project's kernels, and graphs of them.
//!
//! A kernel runs with the simulator locked, as if its engine held a driver's lock. So a thread that
//! calls the driver while a kernel waits for it is too late.

use std::sync::atomic::{
    AtomicU32,
    Ordering::{Acquire, Release},
};

use hostpin_hal::{
    Graph, Result,
    kernel::{self, Launch},
};

use super::{
    Call, Stream,
    memory::{Memory, host_address},
    work::{Op, Point, Work},
};

/// Memory as the kernel at `point` may use it.
pub(super) struct Reach<'a> {
    pub memory: &'a mut Memory,
    pub work: &'a Work,
    pub point: Point,
}

impl kernel::Memory for Reach<'_> {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), String> {
        let len = into.len();
        let Some(host) = self.memory.host_behind(address, len, false)? else {
            self.work.check_unraced(self.point, address, len, false)?;
            self.memory.contents.read(address, into);
            return Ok(());
        };
        self.work.check_unraced(self.point, host_address(host), len, false)?;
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
            self.work.check_unraced(self.point, address, len, true)?;
            self.memory.contents.write(address, bytes);
            return Ok(());
        };
        self.work.check_unraced(self.point, host_address(host), len, true)?;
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

pub(super) struct Captured {
    pub stream: Stream,
    pub launches: Vec<Launch>,
}

impl Graph for Captured {
    unsafe fn launch(&self) -> Result<()> {
        let mut state = self.stream.enter(Call::Launch)?;
        self.launches.iter().for_each(|&it| state.work.push(self.stream.id, Op::Kernel(it)));
        Ok(())
    }
}
