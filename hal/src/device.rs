//! What a backend knows about its device, as plain data.

use std::{fmt, str::FromStr};

use serde::{Serialize, Serializer};

use crate::Error;

/// Where a device's memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceKind {
    /// A card with VRAM of its own, or an APU that works from RAM carved out for it by firmware.
    Discrete,
    /// A GPU that shares the host's RAM, so the two are one budget.
    Integrated,
    /// No GPU: RAM stands in for the device.
    Host,
}

/// A device's identity and fixed limits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The backend's name, such as `cuda`.
    pub backend: &'static str,
    /// The device's position in its runtime's list.
    pub index: usize,
    /// The product name.
    pub name: String,
    /// The one identity that a runtime and a management library agree on.
    pub pci: Option<PciAddress>,
    /// Where the device's memory is.
    pub kind: DeviceKind,
    /// All of the device's memory.
    pub total_bytes: u64,
    /// The largest single device allocation.
    pub max_allocation_bytes: u64,
}

impl DeviceInfo {
    /// Device 0, with no PCI address and no limit on one allocation but its size.
    pub fn new(
        backend: &'static str,
        name: impl Into<String>,
        kind: DeviceKind,
        total_bytes: u64,
    ) -> Self {
        Self {
            backend,
            index: 0,
            name: name.into(),
            pci: None,
            kind,
            total_bytes,
            max_allocation_bytes: total_bytes,
        }
    }
}

/// Free VRAM by two witnesses, because a runtime's figure can ignore other processes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FreeVram {
    /// What the compute runtime says.
    pub runtime_free_bytes: u64,
    /// What the whole card has free, where a source for that exists.
    pub card_free_bytes: Option<u64>,
    /// Why the card's figure is missing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub card_missing: Option<String>,
}

impl FreeVram {
    /// The runtime's figure, and the card's or the reason that there is none.
    pub fn new(runtime_free_bytes: u64, card: Result<u64, String>) -> Self {
        Self {
            runtime_free_bytes,
            card_free_bytes: card.as_ref().ok().copied(),
            card_missing: card.err(),
        }
    }

    /// The smaller of the two figures.
    pub fn usable_bytes(&self) -> u64 {
        let card = self.card_free_bytes.unwrap_or(u64::MAX);
        self.runtime_free_bytes.min(card)
    }
}

/// A PCI address, written `0000:65:00.0`. The domain and the function may be left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct PciAddress {
    /// The segment.
    pub domain: u32,
    /// The bus.
    pub bus: u8,
    /// The device on the bus.
    pub device: u8,
    /// The function of the device.
    pub function: u8,
}

impl PciAddress {
    /// The address with these four numbers.
    pub fn new(domain: u32, bus: u8, device: u8, function: u8) -> Self {
        Self { domain, bus, device, function }
    }
}

impl FromStr for PciAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let text = text.trim();
            let (rest, function) = text.split_once('.').unwrap_or((text, "0"));
            let (rest, device) = rest.rsplit_once(':')?;
            let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
            let byte = |digits| u8::from_str_radix(digits, 16).ok();
            let domain = u32::from_str_radix(domain, 16).ok()?;
            Some(Self::new(domain, byte(bus)?, byte(device)?, byte(function)?))
        };
        parse().ok_or_else(|| {
            Error::Invalid(format!("{text:?} is not a PCI address like 0000:65:00.0"))
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

impl Serialize for PciAddress {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tools_spelling_of_an_address_is_the_same_address() {
        for text in ["0000:6b:00.0", "00000000:6B:00.0", "6b:00.0", " 6B:00 "] {
            let address: PciAddress = text.parse().unwrap();
            assert_eq!(address.to_string(), "0000:6b:00.0");
        }
        for text in ["", "3", "0:1:2:3.0", "100:00.0", "6b:00.x"] {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }

    #[test]
    fn the_smaller_free_figure_is_usable() {
        assert_eq!(FreeVram::new(24_410, Ok(6_313)).usable_bytes(), 6_313);
        assert_eq!(FreeVram::new(100, Ok(200)).usable_bytes(), 100);
        assert_eq!(FreeVram::new(100, Err("none".into())).usable_bytes(), 100);
    }
}
