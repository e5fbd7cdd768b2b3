//! Valid files, cut short or overwritten anywhere.

use expert_memory::{Model, Profile, Trace};
use proptest::{prelude::*, sample::Index};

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

fn profiles() -> [Vec<u8>; 6] {
    let lines = "{\"experts\":[[3,0],[1]]}\n".repeat(2);
    [
        "layer;expert;count\n0;1;2,5\n1;3;\"1 000\"\n".into(),
        imatrix(&[(0, &[1.0; 4]), (1, &[2.0; 4])]),
        strata_profile(2, 4, &[(1, 3), (0, 2)]),
        strata_dump(&[(0, &[3, 0]), (1, &[1])]),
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

#[test]
fn a_model_cut_anywhere_is_called_a_partial_download() {
    for file in models() {
        for len in 9..file.len() {
            assert_no_model(&file[..len], "partial download");
        }
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn a_damaged_model_is_refused_or_wholly_readable(file in damaged(models().into())) {
        let folder = Folder::new();
        let Ok(model) = Model::open(folder.put("the-file", &file)) else {
            assert_no_model(&file, ": ");
            return Ok(());
        };
        prop_assert!(model.catalog().bytes() <= file.len() as u64);
        for expert in model.catalog().experts() {
            for (index, part) in expert.parts.iter().enumerate() {
                let offset = model.location(expert.id, index).unwrap().offset as usize;
                prop_assert_eq!(read_part(&model, expert.id, index), &file[offset..][..part.bytes]);
            }
        }
    }

    #[test]
    fn a_damaged_profile_or_trace_is_refused_or_fits_the_model(file in damaged(profiles().into())) {
        let (folder, catalog) = (Folder::new(), catalog(&[0, 1], 4));
        let path = folder.put("the-file", file);
        match Profile::open(&path, &catalog) {
            Ok(profile) => prop_assert_eq!(profile.rank(&catalog).unwrap().len(), 8),
            refusal => assert_refused(refusal, &["the-file"]),
        }
        match Trace::open(&path, &catalog) {
            Ok(trace) => prop_assert!(trace.tokens().all(|token| token.len() == 2)),
            refusal => assert_refused(refusal, &["the-file"]),
        }
    }
}
