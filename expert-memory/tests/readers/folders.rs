//! Which files make a model when no index, or a wrong one, says so.

use std::fs;

use expert_memory::Model;
use serde_json::json;

use crate::support::*;

const INDEX: &str = "model.safetensors.index.json";
const UP: &str = "model.layers.0.mlp.experts.0.up.weight";
const TWO_LAYERS: [(u32, usize, usize); 2] = [(0, 4, 2), (1, 4, 2)];

fn dense() -> Vec<u8> {
    safetensors(&[("model.layers.0.mlp.up_proj.weight", &[2, 2])])
}

/// Four files of experts, and one of routers.
fn loose() -> Folder {
    let folder = Folder::new();
    for (layer, first) in [(0, 0), (0, 2), (1, 0), (1, 2)] {
        let name = format!("layer-{layer}-from-{first}.safetensors");
        folder.put(&name, numbered(layer..layer + 1, first..first + 2));
    }
    let routers = expand(&[("model.layers.{L}.mlp.gate.weight", &[4, 2])], 0..2, 0..1);
    folder.put("rest.safetensors", safetensors(&routers));
    folder
}

#[test]
fn loose_files_open_as_one_model_from_the_folder_or_any_of_them() {
    let folder = loose();
    for name in ["", "layer-1-from-2.safetensors", "rest.safetensors"] {
        let model = open_warned(folder.path().join(name), &[]);
        assert_eq!((geometry(&model), model.files().len()), (TWO_LAYERS.into(), 5));
        assert_eq!(read_part(&model, id(0, 0), 1), data(UP, 12));
    }
}

#[test]
fn loose_files_may_divide_an_expert_and_have_any_names() {
    let folder = Folder::new();
    folder.put("model.safetensors", safetensors(&expand(&NUMBERED[..1], 0..2, 0..4)));
    folder.put("other half.safetensors", safetensors(&expand(&NUMBERED[1..], 0..2, 0..4)));
    assert_eq!(geometry(&open_warned(folder.path(), &[])), TWO_LAYERS);
}

#[test]
fn loose_files_may_differ_in_layout_or_not_say_experts() {
    let folder = Folder::new();
    folder.put("stacked.safetensors", safetensors(&[("model.layers.2.mlp.experts.w", &[4, 2, 2])]));
    let model = open_warned(folder.put("numbered.safetensors", numbered(0..2, 0..4)), &[]);
    assert_eq!(geometry(&model), [(0, 4, 2), (1, 4, 2), (2, 4, 1)]);

    let folder = Folder::new();
    let layer: &[(_, &[_])] =
        &[("h.{L}.bank.a", &[4, 2, 2]), ("h.{L}.bank.b", &[4, 2, 2]), ("h.{L}.router.w", &[4, 2])];
    folder.put("part-0.safetensors", safetensors(&expand(layer, 0..1, 0..1)));
    let last = folder.put("part-1.safetensors", safetensors(&expand(layer, 1..2, 0..1)));
    assert_eq!(geometry(&open_warned(last, &[])), TWO_LAYERS);
}

#[test]
fn a_lost_or_cut_loose_file_gets_a_warning() {
    let (folder, name) = (loose(), "layer-1-from-2.safetensors");
    let short = "layer 1 has 2 of its experts";
    folder.put(name, &numbered(1..2, 2..4)[..50]);
    open_warned(folder.path(), &[&format!("{name}: the file is truncated"), short]);
    fs::remove_file(folder.path().join(name)).unwrap();
    open_warned(folder.path(), &[short]);
    fs::remove_file(folder.path().join("rest.safetensors")).unwrap();
    open_warned(folder.path(), &["layer 1 has 2 of its experts, but another layer has 4"]);
    fs::remove_file(folder.path().join("layer-1-from-0.safetensors")).unwrap();
    folder.put("layer-2.safetensors", numbered(2..3, 0..4));
    open_warned(folder.path(), &["there is no tensor of layer 1"]);
}

#[test]
fn two_versions_in_one_folder_are_never_mixed() {
    let folder = Folder::new();
    for version in ["big", "small"] {
        folder.put(&format!("{version}-0.safetensors"), numbered(0..1, 0..4));
        folder.put(&format!("{version}-1.safetensors"), numbered(1..2, 0..4));
    }
    assert_refused(Model::open(folder.path()), &["2 models", "big-0.safetensors, small-0"]);
    let model = open_warned(folder.path().join("small-1.safetensors"), &[]);
    assert!(
        model
            .files()
            .eq(["small-0", "small-1"].map(|it| folder.path().join(format!("{it}.safetensors"))))
    );

    // Now the names no longer show which pieces go together.
    fs::rename(folder.path().join("big-0.safetensors"), folder.path().join("x.safetensors"))
        .unwrap();
    open_warned(
        folder.path().join("x.safetensors"),
        &["big-1.safetensors has experts that it lacks"],
    );
}

#[test]
fn a_model_that_names_its_matrices_differently_is_another_model() {
    let folder = Folder::new();
    let other: &[(_, &[_])] = &[
        ("model.layers.{L}.mlp.experts.{E}.w1.weight", &[2, 2]),
        ("model.layers.{L}.mlp.experts.{E}.w2.weight", &[2, 2]),
    ];
    folder.put("b.safetensors", safetensors(&expand(other, 0..2, 0..4)));
    let model = open_warned(folder.put("a.safetensors", numbered(0..2, 0..4)), &[]);
    assert_eq!(geometry(&model), TWO_LAYERS);
}

#[test]
fn complete_shards_under_another_releases_index_open_with_a_warning() {
    let [first, second] = [1, 2].map(|it| format!("model-0000{it}-of-00002.safetensors"));
    let folder = Folder::new();
    folder.put(&first, numbered(0..1, 0..4));
    folder.put(&second, numbered(1..2, 0..4));
    for (map, warning) in [
        (json!({UP: "model-00001-of-00013.safetensors"}), "index.json is ignored"),
        (json!({"old.name": first, "other.name": second}), "index.json is ignored"),
        (json!({UP: first}), "leaves out tensors that are served"),
    ] {
        folder.put(INDEX, json!({"weight_map": map}).to_string());
        for name in ["", INDEX, &first] {
            assert_eq!(geometry(&open_warned(folder.path().join(name), &[warning])), TWO_LAYERS);
        }
    }
    folder.put(INDEX, json!({"weight_map": {UP: "gone.safetensors"}}).to_string());
    fs::remove_file(folder.path().join(&second)).unwrap();
    assert_refused(Model::open(folder.path()), &[&second, "shard is missing"]);
}

#[test]
fn shards_may_be_numbered_with_underscores() {
    let folder = Folder::new();
    folder.put("model_1_of_2.safetensors", numbered(0..1, 0..4));
    assert_refused(Model::open(folder.path()), &["model_2_of_2.safetensors", "shard is missing"]);
    folder.put("model_2_of_2.safetensors", numbered(1..2, 0..4));
    assert_eq!(geometry(&open_warned(folder.path(), &[])), TWO_LAYERS);
}

#[test]
fn a_shard_that_counts_other_tensors_is_another_models() {
    let folder = Folder::new();
    let [first, _] = [(0, 2), (1, 3)].map(|(number, tensors)| {
        let file = Gguf::default().shard(number as u16, 2).experts(number..number + 1);
        let file = file.key("split.tensors.count", 5, &words(&[tensors]));
        folder.put(&format!("m-0000{}-of-00002.gguf", number + 1), file.bytes())
    });
    assert_refused(Model::open(first), &["m-00002-of-00002.gguf", "a mixed set"]);
}

#[test]
fn an_index_is_not_stale_because_one_of_its_files_is_missing() {
    let folder = Folder::new();
    folder.put("a.safetensors", numbered(0..1, 0..4));
    folder
        .put(INDEX, json!({"weight_map": {UP: "a.safetensors", "x": "b.safetensors"}}).to_string());
    assert_refused(Model::open(folder.path()), &["b.safetensors", "shard is missing"]);
}

#[test]
fn the_one_model_with_experts_opens_whatever_lies_beside_it() {
    let folder = Folder::new();
    let gguf = Gguf::default;
    let only_draft = gguf().declaring(&[("block_count", 3), ("nextn_predict_layers", 1)]);
    let adapter =
        expand(&[("model.layers.0.mlp.experts.{E}.up.lora_A.weight", &[1, 2])], 0..1, 0..4);
    for (name, bytes) in [
        ("dense.gguf", gguf().f32("blk.0.ffn_up.weight", &[2, 2]).bytes()),
        ("counts.gguf", imatrix(&[(0, &[1.0; 4])])),
        ("tuned.gguf", gguf().key("general.type", 8, &string("adapter")).experts(0..2).bytes()),
        ("head.gguf", only_draft.experts(2..3).bytes()),
        ("fast.gguf", gguf().declaring(&[("target_layers", 1)]).experts(0..1).bytes()),
        ("model.safetensors", dense()),
        ("head.safetensors", safetensors(&[("mtp.layers.0.mlp.experts.up", &[4, 2, 2])])),
        ("tuned.safetensors", safetensors(&adapter)),
    ] {
        folder.put(name, bytes);
    }
    for (name, bytes) in [
        ("imatrix-q4.gguf", gguf().experts(0..2).bytes()),
        ("weights.safetensors", numbered(0..2, 0..4)),
    ] {
        let path = folder.put(name, bytes);
        assert!(open_warned(folder.path(), &[]).files().eq([&path]));
        assert_refused(Model::open(folder.path().join("model.safetensors")), &["dense model"]);
        fs::remove_file(path).unwrap();
    }
}

#[test]
fn a_broken_file_beside_the_model_is_named_and_a_second_model_is_refused() {
    let folder = Folder::new();
    let model = Gguf::default().experts(0..2).bytes();
    folder.put("q4.gguf", &model);
    folder.put("q8.gguf", &model[..model.len() - 1]);
    open_warned(folder.path(), &["q8.gguf: the file is truncated"]);
    folder.put("q8.gguf", &model);
    folder.put("dense.safetensors", dense());
    assert_refused(Model::open(folder.path()), &["2 models; name one: q4.gguf, q8.gguf"]);
}

#[test]
fn a_borrowed_shard_brings_no_experts_that_a_complete_index_leaves_out() {
    let table = ("model.layers.1.table.weight".to_owned(), &[8, 2][..]);
    let foreign: &[(_, &[_])] = &[
        ("model.layers.{L}.mlp.experts.{E}.up.qweight", &[1, 2]),
        ("model.layers.{L}.mlp.experts.{E}.up.scales", &[1, 1]),
    ];
    // The other release's experts are in a layer of this model, or in one that it does not have.
    for (borrowed, layers) in [("model-00001-of-00131", 1..2), ("extra", 2..3)] {
        let (folder, borrowed) = (Folder::new(), format!("{borrowed}.safetensors"));
        let mut map = json!({&table.0: borrowed});
        for layer in 0..2 {
            let name = format!("model-0000{}-of-00002.safetensors", layer + 1);
            folder.put(&name, numbered(layer..layer + 1, 0..4));
            for (tensor, _) in expand(NUMBERED, layer..layer + 1, 0..4) {
                map[tensor] = name.clone().into();
            }
        }
        folder.put(
            &borrowed,
            safetensors(&[expand(foreign, layers, 0..4), vec![table.clone()]].concat()),
        );
        folder.put(INDEX, json!({"weight_map": map}).to_string());
        for name in ["", INDEX, &borrowed] {
            let model = open_warned(folder.path().join(name), &[]);
            assert_eq!(geometry(&model), TWO_LAYERS);
            assert_eq!(Vec::from_iter(model.other_tensors().iter().map(|it| &it.name)), [&table.0]);
        }

        // An index that has forgotten a tensor is not complete, and decides nothing.
        map.as_object_mut().unwrap().remove(UP);
        folder.put(INDEX, json!({"weight_map": map}).to_string());
        let model = Model::open(folder.path()).unwrap();
        assert!(model.expert_tensors().contains(UP));
        assert!(model.warnings()[0].message.contains("leaves out tensors that are served"));
    }
}
