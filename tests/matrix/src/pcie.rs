//! The PCI Express link, from each source.

#[cfg(unix)]
use std::{fs, os::unix::fs::symlink};

use anyhow::{Result, ensure};
use hostpin_backends::machine::Machine;
use hostpin_hal::PcieLink;

use crate::rig::{Rig, set};

const LINK: &str = "HOSTPIN_EMULATED_LINK";

/// Where sysfs says nothing, as on Windows.
pub fn from_nvml(rig: &mut Rig) -> Result<()> {
    let backend = Machine::open("wsl2")?.lay_over(rig.open()?);
    ensure!(backend.link().is_none(), "a link that NVML does not support");
    let mut narrow = PcieLink::new(3, 4);
    (narrow.card_generation, narrow.card_lanes) = (4, 16);
    let mut idle = PcieLink::new(4, 16);
    idle.idle_lanes = Some(8);
    for (answers, expected) in [
        ("4 4 16 1 16", Some(PcieLink::new(4, 16))),
        ("4 3 16 3 4", Some(narrow)),
        ("4 4 16 1 8", Some(idle)),
        ("0 0 0 0 0", None),
        ("4 4 4096 4 4096", None),
    ] {
        set(LINK, answers);
        ensure!(backend.link() == expected, "{answers} gave {:?}", backend.link());
    }
    set(LINK, "4 3 16 3 16");
    rig.hide("nvmlDeviceGetGpuMaxPcieLinkGeneration")?;
    ensure!(rig.open()?.link() == Some(PcieLink::new(3, 16)), "an older NVML");
    Ok(())
}

/// Gives the card 16 lanes and its slot 4 in sysfs, while NVML reports another link.
#[cfg(unix)]
fn in_a_narrow_slot(rig: &Rig) -> Result<Option<PcieLink>> {
    use anyhow::Context;

    set(LINK, "5 5 16 5 16");
    let backend = rig.open()?;
    let pci = backend.info().pci.context("no PCI address")?;
    let slot = rig.folder.path().join("devices/pci0000:00/0000:00:01.0");
    let card = slot.join(pci.to_string());
    fs::create_dir_all(&card)?;
    for (folder, lanes) in [(&slot, "4\n"), (&card, "16\n")] {
        fs::write(folder.join("max_link_speed"), "16.0 GT/s PCIe\n")?;
        fs::write(folder.join("max_link_width"), lanes)?;
    }
    let listed = rig.folder.path().join("bus/pci/devices");
    fs::create_dir_all(&listed)?;
    let listed = listed.join(pci.to_string());
    if rig.kind == hostpin_backends::BackendKind::Hip {
        // The emulated library has written amdgpu's figures there.
        fs::remove_dir_all(&listed)?;
    }
    symlink(card, listed)?;
    Ok(backend.link())
}

#[cfg(unix)]
pub fn from_sysfs(rig: &mut Rig) -> Result<()> {
    let link = in_a_narrow_slot(rig)?;
    ensure!(
        link.is_some_and(|it| (it.generation, it.lanes, it.card_lanes) == (4, 4, 16)),
        "{link:?}"
    );
    Ok(())
}

/// An APU has a link in sysfs, which no byte crosses, even where it has memory of its own.
#[cfg(unix)]
pub fn none_when_integrated(rig: &mut Rig) -> Result<()> {
    set("HOSTPIN_EMULATED_INTEGRATED", "1");
    set("HOSTPIN_EMULATED_CARVE_OUT", (3 * hostpin_hal::os::total_ram()?).to_string());
    let link = in_a_narrow_slot(rig)?;
    ensure!(link.is_none(), "{link:?}");
    Ok(())
}

#[cfg(unix)]
pub fn the_command_warns(rig: &mut Rig) -> Result<()> {
    // One emulated library serves as both, so that they see the same card.
    symlink("libcuda.so.1", rig.folder.path().join("libnvidia-ml.so.1"))?;
    set(LINK, "4 4 16 4 4");
    let narrow = rig.hostpin("devices")?;
    let pieces = ["\"bytes_per_second\": 7876923076", "only 4 of its 16 PCIe lanes"];
    ensure!(pieces.iter().all(|piece| narrow.contains(piece)), "{narrow}");
    set(LINK, "4 4 16 1 16");
    let idle = rig.hostpin("devices")?;
    ensure!(idle.contains("\"generation\": 4") && idle.contains("\"warnings\": []"), "{idle}");
    Ok(())
}
