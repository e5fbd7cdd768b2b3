//! What a run's figures say of this machine, in plain sentences.

use hostpin_hal::PcieLink;

use super::row::{Role, Row};

/// Packet headers cost a healthy link up to about a quarter of its theoretical speed.
const HEALTHY_LINK: f64 = 0.7;
/// A speed that is this share of another costs nothing that a person would notice.
const LEVEL: f64 = 0.8;

/// What was measured, in GB/s.
#[derive(Default)]
pub struct Speeds {
    /// Scattered experts from pinned RAM, and from other RAM.
    pinned: Option<f64>,
    unpinned: Option<f64>,
    /// One large pinned copy.
    link: Option<f64>,
    misses_from_disk: Option<f64>,
    warm_load: Option<f64>,
    cold_load: Option<f64>,
}

impl Speeds {
    pub fn of(rows: &[Row]) -> Self {
        let best = |names: &[&str], role| {
            let named = |name| rows.iter().find(|row| row.name == name)?.best(role);
            names.iter().copied().find_map(named).filter(|&speed| speed > 0.0)
        };
        let over_the_link = ["stream", "fetch", "refill", "in-place-stream"];
        Self {
            pinned: best(&over_the_link, Role::Hostpin),
            unpinned: best(&["staged"], Role::Hostpin),
            link: best(&over_the_link, Role::Ceiling).or(best(&["staged"], Role::Ceiling)),
            misses_from_disk: best(&["disk"], Role::Hostpin),
            warm_load: best(&["load"], Role::Hostpin),
            cold_load: best(&["cold"], Role::Hostpin),
        }
    }

    /// Says nothing of what was not measured.
    pub fn findings(self, is_gpu: bool, slot: Option<PcieLink>) -> Vec<String> {
        if !is_gpu {
            let disk = Self { misses_from_disk: self.misses_from_disk, ..Self::default() }.disk();
            let caveat = "No GPU took part, so these figures say nothing of a card or its link.";
            return [caveat.into()].into_iter().chain(disk).collect();
        }
        let slot = slot.and_then(|slot| self.slot(slot));
        [self.pinned(), slot, self.unpinned(), self.disk(), self.start()]
            .into_iter()
            .flatten()
            .collect()
    }

    fn pinned(&self) -> Option<String> {
        let speed = self.pinned?;
        Some(format!(
            "Experts in pinned RAM reach the card at {speed:.1} GB/s, so each GB that a token \
             does not find in VRAM takes {:.0} ms.",
            1e3 / speed
        ))
    }

    fn slot(&self, slot: PcieLink) -> Option<String> {
        let share = self.link? * 1e9 / slot.bytes_per_second().max(1) as f64;
        let card = slot.of_card();
        let verdict = if share < HEALTHY_LINK {
            "something else holds it back: slow or busy RAM, a riser, or a virtual machine".into()
        } else if card.bytes_per_second() > slot.bytes_per_second() {
            format!("the slot is the limit: the card could do {card}")
        } else {
            "the link is the limit, and only more VRAM or smaller experts would help".into()
        };
        let percent = 100.0 * share;
        Some(format!("A large copy gets {percent:.0}% of what {slot} could carry, so {verdict}."))
    }

    fn unpinned(&self) -> Option<String> {
        let (speed, link) = self.unpinned.zip(self.link)?;
        let verdict = match speed >= LEVEL * link {
            true => "so a driver that refuses to pin costs little here",
            false => "because the CPU copies them first: faster RAM, or pinning more, would help",
        };
        Some(format!("Experts in RAM that is not pinned come at {speed:.1} GB/s, {verdict}."))
    }

    fn disk(&self) -> Option<String> {
        let speed = self.misses_from_disk?;
        let slower = self.pinned.filter(|pinned| speed < LEVEL * pinned).map(|pinned| {
            format!(
                ", and so take {:.1} times as long: for a model larger than RAM, the disk is the \
                 limit",
                pinned / speed
            )
        });
        Some(format!(
            "Experts left on the disk come at {speed:.1} GB/s{}.",
            slower.unwrap_or_default()
        ))
    }

    fn start(&self) -> Option<String> {
        let time = |speed: Option<f64>, when| speed.map(|it| format!("{:.1} s {when}", 10.0 / it));
        let times = [
            time(self.cold_load, "from the disk"),
            time(self.warm_load, "if the system still has the file in RAM"),
        ];
        let times = Vec::from_iter(times.into_iter().flatten());
        (!times.is_empty()).then(|| format!("Loading 10 GB takes {}.", times.join(", and ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn desktop() -> Speeds {
        Speeds {
            pinned: Some(25.0),
            unpinned: Some(12.0),
            link: Some(26.0),
            misses_from_disk: Some(5.0),
            warm_load: Some(20.0),
            cold_load: Some(4.0),
        }
    }

    #[track_caller]
    fn assert_says(findings: &[String], pieces: &[&str]) {
        assert_eq!(findings.len(), pieces.len(), "{findings:#?}");
        for (finding, piece) in findings.iter().zip(pieces) {
            assert!(finding.contains(piece), "{piece:?} is not in {finding:?}");
        }
    }

    #[test]
    fn each_way_to_the_card_gets_its_cost_and_its_cause() {
        let findings = desktop().findings(true, Some(PcieLink::new(4, 16)));
        let link = "83% of what PCIe 4.0 x16 could carry, so the link is the limit";
        let start = "2.5 s from the disk, and 0.5 s if";
        assert_says(&findings, &["40 ms", link, "faster RAM", "5.0 times as long", start]);
    }

    #[test]
    fn a_slow_link_is_blamed_on_the_slot_only_if_it_fills_the_slot() {
        let mut narrow = PcieLink::new(4, 4);
        narrow.card_lanes = 16;
        let slow = || Speeds { link: Some(6.5), unpinned: Some(6.4), ..Speeds::default() };
        let of_slot = "the slot is the limit: the card could do PCIe 4.0 x16";
        assert_says(&slow().findings(true, Some(narrow)), &[of_slot, "costs little"]);
        let wide = slow().findings(true, Some(narrow.of_card()));
        assert_says(&wide, &["something else", "costs little"]);
        assert_says(&slow().findings(true, None), &["costs little"]);
    }

    #[test]
    fn without_a_gpu_only_the_disk_is_judged() {
        assert_says(&desktop().findings(false, None), &["No GPU", "come at 5.0 GB/s."]);
    }
}
