//! Valid files, cut short or overwritten anywhere.

use std::{cell::Cell, collections::BTreeMap};

use expert_memory::{Model, Outline, Profile, Trace};
use proptest::{prelude::*, sample::Index, test_runner::TestRunner};

use crate::support::*;

fn models() -> [Vec<u8>; 2] {
    let gguf = Gguf::default()
        .aligned(4)
        .key("names", 9, &[words(&[8, 1, 0]), string("a")].concat())
        .tensor("blk.0.ffn_up_exps.weight", &[32, 1, 4], 9000, 12)
        .tensor("blk.0.ffn_down_exps.weight", &[32, 1, 4], 2, 72)
        .f32("output.weight", &[2]);
    let tensors: [(_, &[_]); 2] = [("layers.0.mlp.experts.up", &[4, 2, 1]), ("lm_head", &[2])];
    [gguf.bytes(), safetensors(&tensors)]
}

fn profiles() -> [Vec<u8>; 7] {
    let lines = "{\"experts\":[[3,0],[1]]}\n".repeat(2);
    [
        "layer;expert;count\n0;1;2,5\n1;3;\"1 000\"\n".into(),
        imatrix(&[(0, &[1.0; 4]), (1, &[2.0; 4])]),
        strata_profile(2, 4, &[(1, 3), (0, 2)]),
        strata_dump(&[(0, &[3, 0]), (1, &[1])]),
        "[{\"experts\":[[3,0],[1]]},[[2],[1]]]".into(),
        gzip(&lines),
        lines.into(),
    ]
}

fn damaged(files: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), Just(0), Just(0xff), b'0'..=b'9'];
    let edits = prop::collection::vec((any::<Index>(), byte), 1..4);
    (prop::sample::select(files), edits).prop_map(|(mut file, edits)| {
        edits.into_iter().for_each(|(at, byte)| *at.get_mut(&mut file) = byte);
        file
    })
}

/// Tensors named by steps that mean something to the reader, in any order.
fn jumbles() -> impl Strategy<Value = BTreeMap<String, Vec<usize>>> {
    let steps = "layers mlp moe experts expert_1 gate router shared_experts attn w1 w2 weight \
                 weight0 bias mtp 0 1 2 4294967295 é";
    let steps = prop::sample::select(steps.split(' ').chain([""]).collect::<Vec<_>>());
    let start = prop::sample::select(&["", "layers.0.", "layers.1.mlp.experts.", "b.0.moe."][..]);
    let name = (start, prop::collection::vec(steps, 1..4));
    let name = name.prop_map(|(start, steps)| format!("{start}{}", steps.join(".")));
    prop::collection::btree_map(name, prop::collection::vec(1..4usize, 0..4), 1..8)
}

#[test]
fn a_model_cut_anywhere_is_called_a_partial_download() {
    for file in models() {
        for len in 9..file.len() {
            assert_no_model(&file[..len], "partial download");
        }
    }
}

/// Runs `opens`, which checks one input and says whether it opened, on 256 of `inputs`. A reader
/// that refused them all would pass every check, so at least `least` must open.
#[track_caller]
fn assert_some_open<S: Strategy>(inputs: S, least: usize, opens: impl Fn(S::Value) -> bool) {
    let opened = Cell::new(0);
    let check = |input| {
        opened.set(opened.get() + usize::from(opens(input)));
        Ok(())
    };
    TestRunner::new(seeded(256)).run(&inputs, check).unwrap();
    assert!((least..256).contains(&opened.get()), "{} of 256 opened", opened.get());
}

#[test]
fn a_damaged_model_is_refused_or_wholly_readable() {
    assert_some_open(damaged(models().into()), 30, |file| {
        let folder = Folder::new();
        let Ok(model) = Model::open(folder.put("the-file", &file)) else {
            assert_no_model(&file, ": ");
            return false;
        };
        assert!(model.catalog().bytes() <= file.len() as u64);
        for expert in model.catalog().experts() {
            for (index, part) in expert.parts.iter().enumerate() {
                let offset = model.location(expert.id, index).unwrap().offset as usize;
                assert_eq!(read_part(&model, expert.id, index), &file[offset..][..part.bytes]);
            }
        }
        true
    });
}

#[test]
fn a_damaged_model_s_outline_is_refused_or_owns_up_to_what_is_missing() {
    assert_some_open(damaged(models().into()), 30, |file| {
        let opened = Outline::open(Folder::new().put("the-file", &file));
        let Ok(outline) = opened else {
            assert_refused(opened, &[": "]);
            return false;
        };
        assert!(outline.catalog().bytes() <= file.len() as u64 + outline.missing_bytes());
        true
    });
}

#[test]
fn whatever_the_names_each_byte_is_served_or_left_once() {
    assert_some_open(jumbles(), 60, |tensors| {
        let listed: Vec<_> = tensors.iter().map(|(name, shape)| (name, &shape[..])).collect();
        let file = safetensors(&listed);
        let Ok(model) = Model::open(Folder::new().put("the-file", &file)) else {
            assert_no_model(&file, ": ");
            return false;
        };
        let left = model.other_tensors();
        assert_eq!(model.expert_tensors().len() + left.len(), tensors.len());
        let bytes: usize = tensors.values().map(|shape| 2 * shape.iter().product::<usize>()).sum();
        let left_bytes: u64 = left.iter().map(|tensor| tensor.bytes).sum();
        assert_eq!(model.catalog().bytes() + left_bytes, bytes as u64);
        true
    });
}

#[test]
fn a_damaged_profile_is_refused_or_fits_the_model() {
    assert_some_open(damaged(profiles().into()), 25, |file| {
        let catalog = catalog(&[0, 1], 4);
        let opened = Profile::open(Folder::new().put("the-file", file), &catalog);
        let Ok(profile) = opened else {
            assert_refused(opened, &["the-file"]);
            return false;
        };
        assert_eq!(profile.rank(&catalog).unwrap().len(), 8);
        true
    });
}

#[test]
fn a_damaged_trace_is_refused_or_fits_the_model() {
    assert_some_open(damaged(profiles().into()), 4, |file| {
        let opened = Trace::open(Folder::new().put("the-file", file), &catalog(&[0, 1], 4));
        let Ok(trace) = opened else {
            assert_refused(opened, &["the-file"]);
            return false;
        };
        assert!(trace.tokens().all(|token| token.len() == 2));
        true
    });
}
