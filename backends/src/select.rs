//! Naming a backend and a device, as users type them.

use std::{fmt, str::FromStr, sync::Arc};

use hostpin_hal::{Backend, DeviceInfo, Error, PciAddress, Result};

/// A backend, whether or not this build has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendKind {
    /// NVIDIA's driver API.
    Cuda,
    /// AMD's HIP runtime.
    Hip,
    /// Intel's oneAPI Level Zero.
    LevelZero,
    /// No GPU: RAM stands in for the device.
    Host,
    /// A simulated device that defers copies and polices the contract.
    Sim,
}

impl BackendKind {
    /// Every kind, the GPUs first.
    pub const ALL: &'static [Self] =
        &[Self::Cuda, Self::Hip, Self::LevelZero, Self::Host, Self::Sim];

    /// The name that is displayed and parsed.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Hip => "hip",
            Self::LevelZero => "level-zero",
            Self::Host => "host",
            Self::Sim => "sim",
        }
    }

    /// Whether this is a vendor's backend.
    pub const fn is_gpu(self) -> bool {
        !matches!(self, Self::Host | Self::Sim)
    }

    pub(crate) fn unavailable(self, reason: impl fmt::Display) -> Error {
        Error::Unavailable { backend: self.name(), reason: reason.to_string() }
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for BackendKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase().replace(['_', ' '], "-");
        Self::ALL.iter().copied().find(|kind| kind.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|kind| kind.name()).collect();
            Error::Invalid(format!("{text:?} is not one of the backends {}", names.join(", ")))
        })
    }
}

/// One of a backend's devices. The default is the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceSelector {
    /// A position in [`devices`](crate::devices), written `0`.
    Index(usize),
    /// A PCI address, written `0000:65:00.0`.
    Pci(PciAddress),
}

impl DeviceSelector {
    /// The position of the selected device in `devices`, or an error that lists them.
    pub(crate) fn find(&self, kind: BackendKind, devices: &[DeviceInfo]) -> Result<usize> {
        let found = match *self {
            Self::Index(index) => (index < devices.len()).then_some(index),
            Self::Pci(address) => devices.iter().position(|device| device.pci == Some(address)),
        };
        found.ok_or_else(|| {
            let list = devices.iter().map(|device| match device.pci {
                Some(pci) => format!("{} ({} at {pci})", device.index, device.name),
                None => format!("{} ({})", device.index, device.name),
            });
            let list = list.collect::<Vec<_>>().join(", ");
            kind.unavailable(format_args!("it has no device {self}, only {list}"))
        })
    }
}

impl Default for DeviceSelector {
    fn default() -> Self {
        Self::Index(0)
    }
}

impl fmt::Display for DeviceSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => index.fmt(f),
            Self::Pci(address) => address.fmt(f),
        }
    }
}

impl FromStr for DeviceSelector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let index = text.trim().parse().map(Self::Index);
        index.or_else(|_| text.parse().map(Self::Pci)).map_err(|_| {
            Error::Invalid(format!(
                "{text:?} is neither a device index nor a PCI address like 0000:65:00.0"
            ))
        })
    }
}

/// A device of any backend, written `1`, `hip:1`, `hip` or `cuda:0000:65:00.0`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DeviceName {
    /// The backend, if it is named.
    pub backend: Option<BackendKind>,
    /// Which of its devices.
    pub device: DeviceSelector,
}

impl DeviceName {
    /// Opens it on its own backend, or else on `backend`, or else as [`open_best`](crate::open_best)
    /// does.
    pub fn open(&self, backend: Option<BackendKind>) -> Result<Arc<dyn Backend>> {
        match self.backend.or(backend) {
            Some(kind) => crate::open(kind, &self.device),
            None => crate::open_best(&self.device),
        }
    }
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (backend, device) = text.split_once(':').unwrap_or((text, "0"));
        match (text.parse(), backend.parse()) {
            (Ok(device), _) => Ok(Self { backend: None, device }),
            (_, Ok(backend)) => Ok(Self { backend: Some(backend), device: device.parse()? }),
            (Err(error), _) => Err(Error::Invalid(format!("{error}, nor a name like cuda:1"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use hostpin_hal::DeviceKind;

    use super::*;

    #[test]
    fn a_backends_name_parses_in_any_letter_case() {
        for &kind in BackendKind::ALL {
            assert_eq!(kind.to_string().to_uppercase().parse::<BackendKind>().unwrap(), kind);
        }
        assert_eq!(" Level_Zero".parse::<BackendKind>().unwrap(), BackendKind::LevelZero);
        let error = "metal".parse::<BackendKind>().unwrap_err().to_string();
        assert!(error.ends_with("cuda, hip, level-zero, host, sim"), "{error}");
    }

    #[test]
    fn a_name_may_begin_with_a_backend() {
        let name =
            |text: &str| text.parse().map(|it: DeviceName| (it.backend, it.device.to_string()));
        assert_eq!(name("2").unwrap(), (None, "2".into()));
        assert_eq!(name("0b:00.0").unwrap(), (None, "0000:0b:00.0".into()));
        assert_eq!(name("HIP: 1").unwrap(), (Some(BackendKind::Hip), "1".into()));
        assert_eq!(name("level_zero").unwrap(), (Some(BackendKind::LevelZero), "0".into()));
        assert_eq!(name("cuda:0b:00.0").unwrap(), (Some(BackendKind::Cuda), "0000:0b:00.0".into()));
        assert!(name("metal:0").is_err() && name("cuda:").is_err());
    }

    #[test]
    fn a_device_is_found_by_index_or_address_and_a_miss_lists_them() {
        let devices = [0, 1].map(|index| {
            let mut device = DeviceInfo::new("cuda", "Card", DeviceKind::Discrete, 1);
            (device.index, device.pci) = (index, Some(PciAddress::new(0, 10 + index as u8, 0, 0)));
            device
        });
        let find = |text: &str| text.parse::<DeviceSelector>()?.find(BackendKind::Cuda, &devices);
        assert_eq!(find(" 1").unwrap(), 1);
        assert_eq!(find("0B:00.0").unwrap(), 1);
        assert_eq!(
            find("2").unwrap_err().to_string(),
            "cuda is unavailable: it has no device 2, \
             only 0 (Card at 0000:0a:00.0), 1 (Card at 0000:0b:00.0)"
        );
        assert!(matches!(find("-1"), Err(Error::Invalid(_))));
    }
}
