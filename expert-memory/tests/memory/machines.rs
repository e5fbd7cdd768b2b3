//! The reported machines, at full size.

use expert_memory::{Config, Report, Store, WarningKind};

use crate::support::*;

fn gib(bytes: u64) -> f64 {
    bytes as f64 / GIB as f64
}

/// Loads about `size` GiB of 1.4 MB experts with the machine's own policy and no cache.
fn load(name: &str, size: f64, change: fn(&mut Config)) -> Report {
    let sizes = [[1_177_600].repeat(3), [1_305_600].repeat(11), [1_510_400].repeat(34)].concat();
    let per_layer = (size * GIB as f64 / sizes.iter().sum::<usize>() as f64).ceil() as u32;
    let mut config = cache_of(0);
    (config.pin_reserve, config.threads) = (None, std::num::NonZeroUsize::new(16));
    change(&mut config);
    Store::load(machine(name), Source::hollow(&sizes, per_layer), &config).unwrap().report()
}

#[test]
fn a_second_gpu_on_windows_costs_almost_nothing() {
    assert!(gib(load("windows-dual-gpu", 14.0, |_| ()).tiers.pinned.bytes) >= 13.9);
    let report = load("windows-dual-gpu", 14.0, |config| config.pin_reserve = Some(0));
    assert_eq!(report.tiers.pinned.bytes, report.expert_bytes);
}

#[test]
fn one_gpu_on_windows_pins_14_gib_and_keeps_the_rest_in_ram() {
    assert_eq!(load("windows-single-gpu", 14.0, |_| ()).warnings, []);
    let report = load("windows-single-gpu", 19.8, |_| ());
    assert!(gib(report.tiers.pinned.bytes) >= 14.0);
    assert_eq!((report.tiers.file.experts, kinds(&report)), (0, vec![WarningKind::PinRefused]));
}

#[test]
fn an_arc_a770_pins_18_gib_in_ten_chunks_with_no_refusal() {
    let mut config = cache_of(0);
    config.pin_reserve = None;
    let store = Store::load(machine("arc-a770"), Source::hollow(&[2_071_296; 56], 167), &config);
    let report = store.unwrap().report();
    assert_eq!(
        (report.tiers.pinned.experts, report.chunks.len(), report.refusals.len()),
        (9352, 10, 0)
    );
}

#[test]
fn wsl2_gets_a_ring_and_what_is_left_and_its_limit_is_named() {
    let report = load("wsl2", 4.0, |_| ());
    assert!(report.ram.staging_bytes > 0 && gib(report.tiers.pinned.bytes) > 0.6);
    assert_eq!(kinds(&report), [WarningKind::PinRefused]);
    assert!(report.warnings[0].remedy.contains("WSL 2"));
}
