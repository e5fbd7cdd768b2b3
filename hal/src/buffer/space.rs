//! Device addresses that stay the same while the memory behind them comes and goes.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{
    DeviceBuffer,
    device::{Allocation, Origin},
    nonzero,
};
use crate::{Backend, Error, Result};

/// A reserved range of device addresses, given out from the front like a stack.
///
/// Each buffer keeps the ones before it mapped. So memory goes back to the driver from the end, as
/// buffers are dropped, and the addresses with the last of them and the space itself.
pub struct DeviceSpace {
    reservation: Arc<Reservation>,
    /// What was given out, in order.
    stack: Vec<Weak<Allocation>>,
}

pub(super) struct Reservation {
    backend: Arc<dyn Backend>,
    address: u64,
    len: usize,
    page: usize,
    /// The end of the last buffer that is not wholly released.
    top: Mutex<u64>,
}

impl DeviceSpace {
    /// Reserves `len` bytes of addresses, which takes no VRAM. A driver that maps no pages answers
    /// [`Error::Unsupported`].
    pub fn reserve(backend: &Arc<dyn Backend>, len: usize) -> Result<Self> {
        let page = backend.device_page_size()?;
        let Some(len) = nonzero(len)?.checked_next_multiple_of(page) else {
            return Err(Error::Invalid(format!("reserving {len} bytes in pages of {page}")));
        };
        let address = backend.reserve_addresses(len)?;
        let top = Mutex::new(address);
        let reservation = Reservation { backend: backend.clone(), address, len, page, top };
        Ok(Self { reservation: Arc::new(reservation), stack: Vec::new() })
    }

    /// The first address.
    pub fn address(&self) -> u64 {
        self.reservation.address
    }

    /// Maps the `len` bytes that follow the last live buffer, with unspecified contents.
    pub fn extend(&mut self, len: usize) -> Result<DeviceBuffer> {
        let space = &self.reservation;
        self.stack.retain(|allocation| allocation.strong_count() > 0);
        let below = self.stack.last().and_then(Weak::upgrade);
        let address = below.as_ref().map_or(space.address, |below| below.end());
        let room = space.address + space.len as u64 - address;
        if nonzero(len)? as u64 > room {
            return Err(Error::Invalid(format!("taking {len} bytes where {room} are reserved")));
        }

        let mut top = space.top.lock();
        if *top != address {
            return Err(Error::Invalid("the end of the reserved range is still mapped".into()));
        }
        if let Some((start, len)) = space.own_pages(address, len) {
            // SAFETY: these are whole pages of the reservation, and none above `top` is mapped.
            unsafe { space.backend.map_pages(start, len) }?;
        }
        *top = address + len as u64;
        drop(top);

        let origin = Origin::Mapped { reservation: space.clone(), _below: below };
        let allocation = Allocation::new(space.backend.clone(), address, len, origin);
        self.stack.push(Arc::downgrade(&allocation));
        Ok(DeviceBuffer::whole(allocation))
    }
}

impl Reservation {
    /// The pages that a buffer adds to those of the buffers before it.
    fn own_pages(&self, address: u64, len: usize) -> Option<(u64, usize)> {
        let offset = (address - self.address) as usize;
        let start = offset.next_multiple_of(self.page);
        let end = (offset + len).next_multiple_of(self.page);
        (start < end).then_some((self.address + start as u64, end - start))
    }

    /// # Safety
    ///
    /// The range is the last live result of [`DeviceSpace::extend`], and nothing uses it.
    pub(super) unsafe fn release(&self, address: u64, len: usize) -> Result<()> {
        let mut top = self.top.lock();
        *top = address;
        match self.own_pages(address, len) {
            // SAFETY: `extend` mapped just these, and no buffer after this one is left.
            Some((start, len)) => unsafe { self.backend.unmap_pages(start, len) },
            None => Ok(()),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: this is the reservation as it was made, and every buffer in it held it.
        if let Err(error) = unsafe { self.backend.free_addresses(self.address, self.len) } {
            tracing::debug!(%error, bytes = self.len, "device addresses were not freed");
        }
    }
}
