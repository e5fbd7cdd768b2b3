use std::fs;

use expert_memory::{Format, Model, Result};
use proptest::prelude::*;

use crate::support::*;

const DOWN: &str = "blk.0.ffn_down_exps.weight";
const UP: &str = "blk.0.ffn_up_exps.weight";
const Q4_K: u32 = 12;
const UNKNOWN: u32 = 9000;

fn with_model<T>(file: Gguf, check: impl FnOnce(Result<Model>) -> T) -> T {
    let folder = Folder::new();
    check(Model::open(folder.put("m.gguf", file.bytes())))
}

fn parts(model: &Model, layer: u32, expert: u32) -> Vec<String> {
    let parts = &model.catalog().expert(id(layer, expert)).unwrap().parts;
    parts.iter().map(|it| format!("{} {} {:?} {}", it.name, it.dtype, it.shape, it.bytes)).collect()
}

#[test]
fn routed_tensors_are_sliced_and_all_others_left() {
    let vocabulary = [words(&[8, 2, 0]), string("a"), string(&"b".repeat(1000))].concat();
    let mut file = Gguf::default()
        .key("tokenizer.ggml.tokens", 9, &vocabulary)
        .key("nested", 9, &words(&[9, 1, 0, 6, 2, 0, 7, 7]))
        .f32("blk.0.ffn_up.weight", &[4, 4])
        .tensor("blk.2.ffn_up_exps.weight", &[256, 2, 3], Q4_K, 864)
        .f32("blk.2.ffn_down_exps.weight", &[2, 5, 3])
        .f32("blk.2.ffn_down_exps.scale", &[3])
        .f32("blk.2.ffn_down_exps.input_scale", &[3])
        .f32("blk.2.ffn_down_exps.bias", &[5, 3])
        .tensor("blk.10.ffn_gate_up_exps.weight", &[256, 2, 3], 144, 840);
    for other in ["ffn_up_shexp", "ffn_gate_inp", "exp_probs_b", "ffn_norm_exps"] {
        file = file.f32(&format!("blk.2.{other}.weight"), &[2, 2, 3]);
    }
    with_model(file, |model| {
        let model = model.unwrap();
        assert_eq!((model.format(), model.catalog().experts().len()), (Format::Gguf, 6));
        let expected = [
            "blk.2.ffn_down_exps.bias F32 [5] 20",
            "blk.2.ffn_down_exps.input_scale F32 [] 4",
            "blk.2.ffn_down_exps.scale F32 [] 4",
            "blk.2.ffn_down_exps.weight F32 [5, 2] 40",
            "blk.2.ffn_up_exps.weight Q4_K [2, 256] 288",
        ];
        assert_eq!(parts(&model, 2, 1), expected);
        // This type adds four bytes to each row.
        assert_eq!(parts(&model, 10, 0), ["blk.10.ffn_gate_up_exps.weight IQ4_KS [2, 256] 280"]);
        assert_eq!(read_part(&model, id(2, 1), 4), data("blk.2.ffn_up_exps.weight", 864)[288..576]);
        assert_eq!(model.expert_tensors().len(), 6);
    });
}

#[test]
fn old_mixtral_has_a_tensor_for_each_expert() {
    let names = ["up.0", "up.1", "down.0", "down.1"].map(|it| format!("blk.0.ffn_{it}.weight"));
    let file = names.iter().fold(Gguf::default(), |file, name| file.f32(name, &[3, 2]));
    with_model(file, |model| {
        let model = model.unwrap();
        let expected =
            ["blk.0.ffn_down.1.weight F32 [2, 3] 24", "blk.0.ffn_up.1.weight F32 [2, 3] 24"];
        assert_eq!(parts(&model, 0, 1), expected);
        assert_eq!(read_part(&model, id(0, 1), 1), data(&names[1], 24));
    });
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn an_unknown_type_is_read_exactly_if_one_stride_fits_its_padding(
        experts in 1..80usize, stride in 70..200usize, alignment in (0..7u32).prop_map(|it| 1 << it),
    ) {
        let (bytes, shape) = (experts * stride, [64, 2, experts as u64]);
        let file = Gguf::default()
            .aligned(alignment as u32)
            .tensor(DOWN, &shape, UNKNOWN, bytes)
            .tensor(UP, &shape, UNKNOWN, bytes);
        let padded = |stride: usize| (experts * stride).next_multiple_of(alignment);
        let fitting = (1..400).filter(|&other| padded(other) == padded(stride)).count();
        with_model(file, |model| {
            if fitting > 1 {
                return assert_refused(model, &[DOWN, "unknown type 9000"]);
            }
            let (model, last) = (model.unwrap(), id(0, experts as u32 - 1));
            assert_eq!(read_part(&model, last, 0), data(DOWN, bytes)[bytes - stride..]);
            assert_eq!(read_part(&model, last, 1), data(UP, bytes)[bytes - stride..]);
            assert_eq!(model.catalog().experts()[0].parts[0].dtype, "TYPE_9000");
        });
    }
}

#[test]
fn the_end_of_the_file_never_gives_an_unknown_type_its_size() {
    assert_no_model(Gguf::default().tensor(UP, &[8, 2, 64], UNKNOWN, 640).bytes(), "type 9000");
}

#[test]
fn a_type_number_that_means_another_size_in_the_file_is_refused() {
    for bytes in [288, 1152] {
        let file = Gguf::default().tensor(UP, &[256, 2, 2], Q4_K, bytes).f32("next", &[1000]);
        assert_no_model(file.bytes(), &format!("576 bytes as Q4_K, but the file gives it {bytes}"));
    }
}

const IQ4_KT: u32 = 155;

#[test]
fn rows_that_end_in_part_of_a_block_take_their_size_from_the_file() {
    // Two blocks of 128 bytes, half of a third, and the row's scale.
    const ROW: usize = 324;
    let last = "blk.1.ffn_down_exps.weight";
    for experts in [6, 33] {
        let file = Gguf::default()
            .tensor(DOWN, &[640, 7, experts as u64], IQ4_KT, experts * 7 * ROW)
            .tensor(last, &[640, 2, experts as u64], IQ4_KT, experts * 2 * ROW);
        with_model(file, |model| {
            let model = model.unwrap();
            assert_eq!(parts(&model, 0, 0), [format!("{DOWN} IQ4_KT [7, 640] {}", 7 * ROW)]);
            for (layer, name, bytes) in [(0, DOWN, 7 * ROW), (1, last, 2 * ROW)] {
                let whole = data(name, experts * bytes);
                assert_eq!(read_part(&model, id(layer, 5), 0), whole[5 * bytes..][..bytes]);
            }
        });
    }
}

#[test]
fn a_tail_whose_size_is_ambiguous_or_absurd_is_refused() {
    for (rows, row_bytes) in [(1, 324), (64, 200), (64, 2000)] {
        let file =
            Gguf::default().tensor(DOWN, &[640, rows as u64, 2], IQ4_KT, 2 * rows * row_bytes);
        assert_no_model(file.f32("next", &[1]).bytes(), "the file does not show its size");
    }
}

#[test]
fn a_stack_under_a_new_name_is_served_if_it_has_as_many_experts() {
    let file = Gguf::default()
        .experts(1..2)
        .f32("blk.0.ffn_mix.weight", &[2, 2])
        .f32("blk.1.ffn_mix.weight", &[2, 2, 4])
        .f32("blk.1.ffn_mix.bias", &[2, 4])
        .f32("blk.1.ffn_side_exps.weight", &[2, 2, 4])
        .f32("blk.1.ffn_up_exps.zeros", &[2, 4])
        .f32("blk.1.attn_k_b.weight", &[2, 2, 4]);
    assert_eq!(geometry(&open_warned(Folder::new().put("m", file.bytes()), &[])), [(1, 4, 5)]);
    let file =
        Gguf::default().declaring(&[("expert_count", 4)]).f32("blk.0.moe_in.weight", &[2, 2, 4]);
    assert_eq!(geometry(&open_warned(Folder::new().put("m", file.bytes()), &[])), [(0, 4, 1)]);
}

#[test]
fn experts_that_are_not_the_routers_are_left_with_a_warning() {
    for name in
        ["blk.0.ffn_up_chexps.weight", "blk.0.attn_v_exps.weight", "v.blk.0.ffn_up_exps.weight"]
    {
        let file = Gguf::default().experts(0..1).f32(name, &[2, 2, 2]);
        let model = open_warned(Folder::new().put("m", file.bytes()), &[name]);
        assert_eq!(model.expert_tensors(), [UP].into());
    }
}

fn split() -> Folder {
    let folder = Folder::new();
    let total = words(&[2]);
    let shard = |number| Gguf::default().shard(number, 3).key("split.tensors.count", 5, &total);
    folder.put("m-00001-of-00003.gguf", shard(0).bytes());
    folder.put("m-00002-of-00003.gguf", shard(1).f32(UP, &[2, 2, 4]).bytes());
    folder.put("m-00003-of-00003.gguf", shard(2).aligned(256).f32(DOWN, &[2, 2, 4]).bytes());
    folder
}

#[test]
fn any_shard_or_their_folder_opens_a_layer_that_spans_two_files() {
    let folder = split();
    folder.put("mmproj-F16.gguf", Gguf::default().bytes());
    folder.put("._m-00001-of-00003.gguf", "a resource fork");
    for name in ["", "m-00001-of-00003.gguf", "m-00003-of-00003.gguf"] {
        let model = Model::open(folder.path().join(name)).unwrap();
        assert_eq!(model.files().len(), 3);
        assert_eq!(read_part(&model, id(0, 3), 0), data(DOWN, 64)[48..]);
        assert_eq!(read_part(&model, id(0, 3), 1), data(UP, 64)[48..]);
        let location = model.location(id(0, 1), 0).unwrap();
        assert!(location.file.ends_with("m-00003-of-00003.gguf"));
        assert_eq!(location.offset, 256 + 16);
    }
}

#[test]
fn a_missing_renamed_or_foreign_shard_is_named() {
    let folder = split();
    let (first, second) = ("m-00001-of-00003.gguf", "m-00002-of-00003.gguf");
    let renamed = folder.path().join("renamed.bin");
    folder.put(second, Gguf::default().shard(1, 3).bytes());
    assert_refused(Model::open(folder.path()), &["hold 1 tensors, not 2"]);
    folder.put(second, Gguf::default().shard(2, 3).bytes());
    assert_refused(Model::open(folder.path()), &[second, "shard 3 of 3"]);
    fs::rename(folder.path().join(first), &renamed).unwrap();
    assert_refused(Model::open(folder.path()), &[first, "shard is missing"]);
    assert_refused(Model::open(renamed), &["renamed.bin", "one of 3 shards"]);
}

#[test]
fn a_header_past_a_limit_is_refused_before_it_is_read() {
    let start = |rest: &[u32]| [b"GGUF".into(), words(rest)].concat();
    let key = |kind, value: &[u32]| Gguf::default().key("k", kind, &words(value)).bytes();
    assert_no_model(start(&[3, 0, 1, 0, 0]), "4294967296 tensors; the limit");
    assert_no_model(start(&[3, 0, 0, 0, 1]), "4294967296 keys; the limit");
    assert_no_model(start(&[3, 0, 0, 1, 0, 0, 1]), "4294967296 bytes; the limit");
    assert_no_model(key(8, &[0, 1]), "longer than the limit");
    assert_no_model(key(9, &[8, u32::MAX, u32::MAX]), "longer than the limit");
    assert_no_model(key(9, &[9, 1, 0].repeat(20)), "nests arrays");
    assert_no_model(Gguf::default().f32(UP, &[1; 9]).bytes(), "9 dimensions; the limit");
    assert_no_model(Gguf::default().shard(0, 5000).bytes(), "5000 shards; the limit");
    assert_no_model(Gguf::default().f32(UP, &[0, 1, 1 << 40]).bytes(), "parts; the limit");
    assert_no_model(Gguf::default().f32(UP, &[0, 1, 300_000]).bytes(), "experts than the limit");
}

#[test]
fn a_file_that_is_no_usable_model_says_why() {
    let file = Gguf::default;
    assert_no_model(b"GGUF\x01\0\0\0", "version 1");
    assert_no_model(b"GGUF\0\0\0\x03", "big-endian");
    assert_no_model(imatrix(&[(0, &[1.0])]), "importance matrix");
    assert_no_model(file().aligned(0).bytes(), "alignment cannot be 0");
    assert_no_model(file().key("k", 13, &[]).bytes(), "unknown type 13");
    assert_no_model(file().f32("blk.0.ffn_up.weight", &[4, 4]).bytes(), "dense model");
    assert_no_model(file().f32(UP, &[2, 2, 2]).f32(UP, &[2, 2, 2]).bytes(), "two tensors named");
    assert_no_model(file().f32(DOWN, &[2, 2, 2]).f32(UP, &[2, 2, 3]).bytes(), "layer has 2");
    assert_no_model(file().tensor(UP, &[100, 2, 2], Q4_K, 576).bytes(), "impossible for Q4_K");
    assert_no_model(file().tensor(UP, &[1 << 40; 3], 0, 0).bytes(), "impossible for F32");
}
