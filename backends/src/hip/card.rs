//! The whole card's figures, from amdgpu's sysfs. HIP's own can ignore other processes.

use std::{
    fs,
    path::{Path, PathBuf},
};

use hostpin_hal::PciAddress;

/// The card's folder, or why it has none.
pub(super) struct Card(Result<PathBuf, &'static str>);

impl Card {
    pub fn open(sysfs: Option<&Path>, pci: Option<PciAddress>) -> Self {
        let root = sysfs.or(cfg!(unix).then_some(Path::new("/sys")));
        Self(match (root, pci) {
            (Some(root), Some(pci)) => Ok(root.join(format!("bus/pci/devices/{pci}"))),
            (None, _) => Err("only amdgpu on Linux reports the whole card"),
            (_, None) => Err("the device has no PCI address"),
        })
    }

    pub fn free_bytes(&self) -> Result<u64, String> {
        Ok(self.read("mem_info_vram_total")?.saturating_sub(self.read("mem_info_vram_used")?))
    }

    /// The sizes of the card's VRAM and of the GTT, which is the RAM that the driver may allocate.
    pub fn pools(&self) -> Option<(u64, Option<u64>)> {
        Some((self.read("mem_info_vram_total").ok()?, self.read("mem_info_gtt_total").ok()))
    }

    /// How much more RAM the driver may allocate.
    pub fn gtt_free_bytes(&self) -> Result<u64, String> {
        Ok(self.read("mem_info_gtt_total")?.saturating_sub(self.read("mem_info_gtt_used")?))
    }

    fn read(&self, name: &str) -> Result<u64, String> {
        let file = self.0.as_ref().map_err(|reason| *reason)?.join(name);
        let failed = |cause: &dyn std::error::Error| format!("{}: {cause}", file.display());
        let text = fs::read_to_string(&file).map_err(|error| failed(&error))?;
        text.trim().parse().map_err(|error| failed(&error))
    }
}
