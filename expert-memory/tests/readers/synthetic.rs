use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fs,
};

use expert_memory::{SyntheticModel, Trace};

use crate::support::*;

#[test]
fn a_model_is_valid_safetensors_with_no_zero_and_no_repeat() {
    let folder = Folder::new();
    let path = folder.path().join("m.safetensors");
    // Long enough for two threads.
    let model = SyntheticModel::new(vec![vec![6_000_001, 3], vec![77]], 3).write(&path).unwrap();
    assert_eq!(model.catalog().bytes(), 3 * 6_000_081);
    let file = fs::read(&path).unwrap();
    assert_eq!(::safetensors::SafeTensors::deserialize(&file).unwrap().len(), 3);
    let data = &file[file.len() - 3 * 6_000_081..];
    assert!(!data.contains(&0));
    let pages: HashSet<_> = data.chunks(4096).map(|page| &page[..16]).collect();
    assert_eq!(pages.len(), data.len().div_ceil(4096));
}

#[test]
fn the_seed_alone_decides_the_bytes() {
    let folder = Folder::new();
    let bytes = |seed| {
        let path = folder.path().join("m");
        SyntheticModel::new(vec![vec![99]], 2).seed(seed).write(&path).unwrap();
        fs::read(path).unwrap()
    };
    assert_eq!(bytes(1), bytes(1));
    assert_ne!(bytes(1), bytes(2));
}

#[test]
fn parts_keep_their_order_even_in_the_smallest_model() {
    let folder = Folder::new();
    let layers = vec![(1..=12).collect::<Vec<_>>(), vec![1]];
    let model = SyntheticModel::new(layers.clone(), 1).write(folder.path().join("m")).unwrap();
    let experts = model.catalog().experts().iter();
    let sizes = experts.map(|it| it.parts.iter().map(|it| it.bytes).collect::<Vec<_>>());
    assert_eq!(sizes.collect::<Vec<_>>(), layers);
    assert_refused(SyntheticModel::new(layers, 0).write(folder.path().join("n")), &["0 bytes"]);
}

#[test]
fn the_ready_geometry_rounds_up_to_whole_rows_of_experts() {
    let row = 3 * 1_177_600 + 11 * 1_305_600 + 34 * 1_510_400;
    let bytes = [0, row, row + 1, 512 * row].map(|bytes| SyntheticModel::iq2_xs(bytes).bytes());
    assert_eq!(bytes, [row, row, 2 * row, 512 * row]);
}

#[test]
fn routing_is_distinct_skewed_and_drifting() {
    let catalog = catalog(&[1, 4], 64);
    let trace = Trace::synthetic(&catalog, 4000, 4, 9).unwrap();
    assert_eq!((trace.tokens().len(), trace.lookups()), (4000, 32_000));
    assert!(trace.tokens().flatten().all(|it| it.iter().collect::<BTreeSet<_>>().len() == 4));
    assert_eq!(trace, Trace::synthetic(&catalog, 4000, 4, 9).unwrap());

    let counts = |skip| {
        let mut counts = BTreeMap::<_, u32>::new();
        let lookups = trace.tokens().skip(skip).take(200).flatten().flatten();
        lookups.for_each(|&id| *counts.entry(id).or_default() += 1);
        counts
    };
    let (early, late) = (counts(0), counts(3800));
    let mut hot: Vec<_> = early.keys().collect();
    hot.sort_by_key(|id| std::cmp::Reverse(early[id]));
    let hits = |counts: &BTreeMap<_, u32>| hot[..32].iter().filter_map(|id| counts.get(*id)).sum();
    let [early, late]: [u32; 2] = [hits(&early), hits(&late)];
    assert!(
        early > 800 && late < 600,
        "a quarter of the experts got {early}, then {late}, of 1600"
    );
    assert_eq!(Trace::synthetic(&catalog, 1, 100, 0).unwrap().lookups(), 128);
}
