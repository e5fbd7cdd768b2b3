//! Finding a card's PCI Express link.
//!
//! In sysfs a device's folder lies inside that of the port above it, and so on up to the processor.
//! A switch adds two folders, one for its upper port and one for a lower. So from the card upwards,
//! each two folders are the two ends of one link.

use std::path::Path;

use hostpin_hal::{PciAddress, PcieLink};

use super::sysfs;

/// AMD's and Intel's cards have a switch of their own, and the GPU reports its link to that.
const VENDORS_WITH_A_SWITCH: [&str; 2] = ["0x1002", "0x8086"];
/// QEMU and VMware, whose ports report a link that is made up.
const HYPERVISORS: [&str; 2] = ["0x1b36", "0x15ad"];

/// A PCI Express generation, and a number of lanes.
pub(crate) type Mode = (u8, u8);

/// The link of a card that can do `card`, in a slot that allows `best`, and that now runs at `now`.
pub(crate) fn link(card: Mode, best: Mode, now: Option<Mode>) -> Option<PcieLink> {
    // One lane is what a GPU reports whose data goes another way, as over NVLink to its processor.
    let is_real = card.1 > 1 && is_valid(card) && is_valid(best);
    is_real.then(|| of_card(card, working(best, now)))
}

fn of_card(card: Mode, mut link: PcieLink) -> PcieLink {
    (link.card_generation, link.card_lanes) = card;
    link
}

/// Only the running link shows lanes that are not wired. But an idle card may turn lanes off, along
/// with lowering the generation, so the width counts only at full speed.
fn working((generation, lanes): Mode, now: Option<Mode>) -> PcieLink {
    let mut link = PcieLink::new(generation, lanes);
    match now.filter(|&now| is_valid(now) && now.1 < lanes) {
        Some(now) if now.0 >= generation => link.lanes = now.1,
        Some(now) => link.idle_lanes = Some(now.1),
        None => {}
    }
    link
}

/// A link that is down reads as 0 lanes, and a device that is powered off as 63 or 255.
fn is_valid((generation, lanes): Mode) -> bool {
    generation > 0 && (1..=32).contains(&lanes)
}

/// The slowest link between the processor and the GPU that has this [folder](sysfs::folder).
pub(crate) fn from_sysfs(gpu: &Path) -> Option<PcieLink> {
    let gpu = gpu.canonicalize().ok()?;
    let path: Vec<_> = gpu.ancestors().take_while(|folder| is_device(folder)).collect();
    let (links, _) = path[own_switch(&path)..].as_chunks();
    let (&[card, slot], above) = links.split_first()?;
    if is_of(slot, &HYPERVISORS) {
        return None;
    }
    let in_slot = link(mode(card, "max")?, best(card, slot)?, mode(slot, "current"))?;
    // Thunderbolt's and USB4's tunnels claim the first generation, whatever they carry.
    let above = above.iter().filter_map(|&[lower, upper]| {
        let best = best(lower, upper).filter(|&(generation, _)| generation > 1)?;
        Some(working(best, mode(upper, "current")))
    });
    let slowest = [in_slot].into_iter().chain(above).min_by_key(PcieLink::bytes_per_second)?;
    Some(of_card((in_slot.card_generation, in_slot.card_lanes), slowest))
}

fn is_device(folder: &Path) -> bool {
    let name = folder.file_name().and_then(|name| name.to_str());
    name.is_some_and(|name| name.parse::<PciAddress>().is_ok())
}

fn is_of(device: &Path, vendors: &[&str]) -> bool {
    sysfs::read(device, "vendor").is_ok_and(|vendor| vendors.contains(&vendor.as_str()))
}

/// How many folders at the start of `path` lie behind the card's connector.
fn own_switch(path: &[&Path]) -> usize {
    let is_all_of = |vendor| path[..3].iter().all(|device| is_of(device, &[vendor]));
    if path.len() > 3 && VENDORS_WITH_A_SWITCH.into_iter().any(is_all_of) { 2 } else { 0 }
}

/// What both ends of a link can do.
fn best(lower: &Path, upper: &Path) -> Option<Mode> {
    let (lower, upper) = (mode(lower, "max")?, mode(upper, "max")?);
    Some((lower.0.min(upper.0), lower.1.min(upper.1)))
}

/// Reads the `max` or the `current` pair of files. A speed is like "8 GT/s" or "16.0 GT/s PCIe".
fn mode(device: &Path, which: &str) -> Option<Mode> {
    let speed = sysfs::read(device, &format!("{which}_link_speed")).ok()?;
    let gigatransfers: f32 = speed.split(' ').next()?.parse().ok()?;
    let position =
        [2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0].iter().position(|&it| it == gigatransfers)?;
    let lanes = sysfs::read(device, &format!("{which}_link_width")).ok()?.parse().ok()?;
    Some((position as u8 + 1, lanes)).filter(|&mode| is_valid(mode))
}

#[cfg(test)]
#[cfg(unix)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    /// Builds a sysfs and reads it. Each device, from the root port down to the GPU, is its vendor,
    /// then GT/s and lanes at most, then the same now.
    fn found(devices: &[&str]) -> Option<PcieLink> {
        let root = tempfile::tempdir().unwrap();
        let (mut folder, mut pci) = (root.path().join("devices/pci0000:00"), None);
        for (bus, device) in devices.iter().enumerate() {
            let address = PciAddress::new(0, bus as u8, 0, 0);
            (folder, pci) = (folder.join(address.to_string()), Some(address));
            fs::create_dir_all(&folder).unwrap();
            let names = [
                "vendor",
                "max_link_speed",
                "max_link_width",
                "current_link_speed",
                "current_link_width",
            ];
            for (name, value) in names.iter().zip(device.split(' ')) {
                let unit = if name.ends_with("speed") { " GT/s PCIe" } else { "" };
                fs::write(folder.join(name), format!("{value}{unit}\n")).unwrap();
            }
        }
        let listed = sysfs::folder(Some(root.path()), pci).unwrap();
        fs::create_dir_all(listed.parent().unwrap()).unwrap();
        symlink(folder, &listed).unwrap();
        from_sysfs(&listed)
    }

    #[track_caller]
    fn assert_link(devices: &[&str], expected: &str, card: &str, is_narrow: bool) {
        let link = found(devices).unwrap();
        assert_eq!([link.to_string(), link.of_card().to_string()], [expected, card]);
        assert_eq!(link.is_narrow(), is_narrow);
    }

    #[test]
    fn an_idle_card_has_the_generation_that_it_works_at() {
        let idle = ["0x1022 32.0 16 2.5 16", "0x10de 16.0 16 2.5 16"];
        assert_eq!(found(&idle), Some(PcieLink::new(4, 16)));
    }

    #[test]
    fn an_older_board_is_slower_and_not_narrow() {
        let old = ["0x8086 8 16 8 16", "0x10de 16.0 16 8.0 16"];
        assert_link(&old, "PCIe 3.0 x16", "PCIe 4.0 x16", false);
    }

    #[test]
    fn a_slot_of_four_lanes_is_narrow_even_while_idle() {
        let short = ["0x8086 16.0 4 2.5 4", "0x10de 16.0 16 2.5 4"];
        assert_link(&short, "PCIe 4.0 x4", "PCIe 4.0 x16", true);
    }

    #[test]
    fn missing_lanes_count_only_at_full_speed() {
        let riser = ["0x1022 16.0 16 16.0 1", "0x10de 16.0 16 16.0 1"];
        assert_link(&riser, "PCIe 4.0 x1", "PCIe 4.0 x16", true);
        let idle = found(&["0x1022 16.0 16 2.5 1", "0x10de 16.0 16 2.5 1"]).unwrap();
        assert_eq!((idle.lanes, idle.idle_lanes, idle.is_narrow()), (16, Some(1), false));
    }

    #[test]
    fn a_radeon_s_own_switch_hides_neither_its_slot_nor_its_width() {
        let inside = "0x1002 16.0 16 16.0 16";
        let narrow = ["0x1022 8.0 4 8.0 4", "0x1002 16.0 16 8.0 4", inside, inside];
        assert_link(&narrow, "PCIe 3.0 x4", "PCIe 4.0 x16", true);
        let eight_lanes = ["0x1022 16.0 16 16.0 8", "0x1002 16.0 8 16.0 8", inside, inside];
        assert_eq!(found(&eight_lanes), Some(PcieLink::new(4, 8)));
    }

    #[test]
    fn an_arc_s_one_lane_behind_its_own_switch_is_ignored() {
        let (outside, inside) = ("0x8086 16.0 16 16.0 16", "0x8086 2.5 1 2.5 1");
        assert_eq!(found(&[outside, outside, inside, inside]), Some(PcieLink::new(4, 16)));
    }

    #[test]
    fn a_chipset_s_uplink_counts_where_it_is_the_slowest() {
        let (uplink, card) = ("0x1022 16.0 4 16.0 4", "0x10de 16.0 16 16.0 8");
        let chipset = [uplink, uplink, "0x1022 16.0 8 16.0 8", card];
        assert_link(&chipset, "PCIe 4.0 x4", "PCIe 4.0 x16", true);
        let (fast, card) = ("0x1000 32.0 8 32.0 8", "0x10de 16.0 16 16.0 16");
        assert_eq!(
            found(&[fast, fast, "0x1000 32.0 16 16.0 16", card]),
            Some(PcieLink::new(4, 16))
        );
    }

    #[test]
    fn a_thunderbolt_enclosure_has_the_link_of_its_slot() {
        let (tunnel, slot) = ("0x8086 2.5 1 2.5 1", "0x8086 8.0 4 8.0 4");
        let enclosure = [tunnel, "0x8086 2.5 4 2.5 4", slot, "0x10de 16.0 16 8.0 4"];
        assert_link(&enclosure, "PCIe 3.0 x4", "PCIe 4.0 x16", true);
    }

    #[test]
    fn what_says_nothing_true_is_unknown() {
        let card = "0x10de 16.0 16 16.0 16";
        assert_eq!(found(&[card]), None, "a virtual machine with no ports");
        assert_eq!(found(&["0x1b36 2.5 1 2.5 1", card]), None, "a made-up port");
        assert_eq!(found(&["0x8086", card]), None, "a port with no link");
        assert_eq!(found(&[card, "0x10de Unknown 255 Unknown 63"]), None, "powered off");
        assert_eq!(found(&[card, "0x10de 16.0 1 16.0 1"]), None, "data goes another way");
    }
}
