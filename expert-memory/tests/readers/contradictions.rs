//! Files that contradict each other, their configuration or their keys never open in silence.

use std::ops::Range;

use expert_memory::Model;
use serde_json::{Value, json};

use crate::support::*;

const FIRST: &str = "m-00001-of-00002";
const SECOND: &str = "m-00002-of-00002";

/// Four experts in each of `layers`, with the `matrices` of these sizes.
fn experts(layers: Range<usize>, matrices: &[&str], hidden: usize, width: usize) -> Vec<u8> {
    let names =
        matrices.iter().map(|it| format!("model.layers.{{L}}.mlp.experts.{{E}}.{it}.weight"));
    let (names, up, down) = (Vec::from_iter(names), [width, hidden], [hidden, width]);
    let shape = |name: &str| if name.contains("down") || name.contains("w2") { &down } else { &up };
    let tensors = Vec::from_iter(names.iter().map(|name| (&**name, &shape(name)[..])));
    safetensors(&expand(&tensors, layers, 0..4))
}

fn gated(layers: Range<usize>, hidden: usize, width: usize) -> Vec<u8> {
    experts(layers, &["gate_proj", "up_proj", "down_proj"], hidden, width)
}

fn gguf(
    file: Gguf,
    layers: Range<u32>,
    matrices: &[&str],
    [hidden, width, count]: [u64; 3],
) -> Vec<u8> {
    let each = layers.flat_map(|layer| matrices.iter().map(move |&matrix| (layer, matrix)));
    let file = each.fold(file, |file, (layer, matrix)| {
        let shape = if matrix == "down" { [width, hidden, count] } else { [hidden, width, count] };
        file.f32(&format!("blk.{layer}.ffn_{matrix}_exps.weight"), &shape)
    });
    file.bytes()
}

#[track_caller]
fn assert_warned(files: &[(&str, Vec<u8>)], config: Value, warnings: &[&str]) {
    let folder = Folder::new();
    folder.put("config.json", config.to_string());
    for (name, bytes) in files {
        let extension = if bytes.starts_with(b"GGUF") { "gguf" } else { "safetensors" };
        folder.put(&format!("{name}.{extension}"), bytes);
    }
    open_warned(folder.path(), warnings);
}

#[test]
fn a_matrix_that_every_expert_lacks_gets_a_warning() {
    let sizes = json!({"hidden_size": 8, "moe_intermediate_size": 6});
    let cases: [(&[_], _, &[_]); 8] = [
        (&["gate_proj", "up_proj"], json!({}), &["no expert has a down matrix"]),
        (&["w1", "w3"], json!({}), &["no expert has a down matrix"]),
        (&["gate_up_proj"], json!({}), &["no expert has a down matrix"]),
        (&["up_proj"], sizes, &["no expert has a down matrix"]),
        (&["gate_proj", "down_proj"], json!({}), &["no expert has an up matrix"]),
        (
            &["up_proj", "down_proj"],
            json!({"hidden_act": "silu"}),
            &["no expert has a gate matrix"],
        ),
        (&["w1", "w2"], json!({"model_type": "mixtral"}), &["no expert has a gate matrix"]),
        (&["up_proj", "down_proj"], json!({"mlp_hidden_act": "relu2"}), &[]),
    ];
    for (matrices, config, warnings) in cases {
        assert_warned(&[("m", experts(0..2, matrices, 8, 6))], config, warnings);
    }
    let file = gguf(Gguf::default(), 0..2, &["gate", "up"], [8, 6, 4]);
    assert_warned(&[("m", file)], json!({}), &["no expert has a down matrix"]);
}

/// Gives the tensors of a safetensors file another type of the same size.
fn packed(mut file: Vec<u8>) -> Vec<u8> {
    while let Some(at) = file.windows(5).position(|it| it == b"\"F16\"") {
        file[at + 1] = b'I';
    }
    file
}

#[test]
fn quantised_experts_without_scales_get_a_warning() {
    let config = json!({"quantization_config": {"quant_method": "awq"}});
    assert_warned(
        &[("m", packed(gated(0..2, 8, 6)))],
        config.clone(),
        &["no expert has the scales"],
    );
    assert_warned(&[("m", gated(0..2, 8, 6))], config, &[]);
}

#[test]
fn a_safetensors_shard_of_other_dimensions_gets_a_warning_that_names_it() {
    let sizes = json!({"text_config": {"hidden_size": 8, "moe_intermediate_size": 6}});
    let named = &format!("in {SECOND}.safetensors has");
    for (hidden, width, warnings) in [(8, 6, &[][..]), (10, 6, &[&**named]), (8, 4, &[named])] {
        let files = [(FIRST, gated(0..2, 8, 6)), (SECOND, gated(2..4, hidden, width))];
        assert_warned(&files, sizes.clone(), warnings);
        assert_warned(&files, json!({}), warnings);
        assert_warned(&files.map(|(name, it)| (name, packed(it))), sizes.clone(), warnings);
    }
    let embedding = safetensors(&[("model.embed_tokens.weight", &[20, 10])]);
    assert_warned(&[(FIRST, gated(0..2, 8, 6)), (SECOND, embedding)], sizes, &[named]);
}

#[test]
fn layers_may_differ_in_their_bits_or_as_the_configuration_lists() {
    let bits = |layers, columns: usize| {
        let tensors: &[(_, &[_])] = &[
            ("model.layers.{L}.mlp.experts.up.qweight", &[4, 6, 4 * columns]),
            ("model.layers.{L}.mlp.experts.down.qweight", &[4, 8, 3 * columns]),
        ];
        packed(safetensors(&expand(tensors, layers, 0..1)))
    };
    assert_warned(&[(FIRST, bits(0..2, 1)), (SECOND, bits(2..4, 2))], json!({}), &[]);
    let listed = json!({"hidden_size": 8, "moe_intermediate_size": [6, 6, 4, 4]});
    assert_warned(&[(FIRST, gated(0..2, 8, 6)), (SECOND, gated(2..4, 8, 4))], listed, &[]);
}

#[test]
fn a_gguf_shard_of_another_model_gets_a_warning_or_is_refused() {
    let (all, named) = (["gate", "up", "down"], format!("in {SECOND}.gguf has"));
    let sizes = [("embedding_length", 8), ("expert_feed_forward_length", 6)];
    let first = |keys| gguf(Gguf::default().shard(0, 2).declaring(keys), 0..2, &all, [8, 6, 4]);
    for keys in [&sizes[..], &[]] {
        for shape in [[8, 6, 4], [16, 6, 4], [8, 4, 4], [8, 6, 8]] {
            let second = gguf(Gguf::default().shard(1, 2), 2..4, &all, shape);
            let warnings = if shape == [8, 6, 4] { &[][..] } else { &[&*named] };
            assert_warned(&[(FIRST, first(keys)), (SECOND, second)], json!({}), warnings);
        }
    }
    let folder = Folder::new();
    let second = Gguf::default().shard(1, 2).declaring(&[("embedding_length", 16)]);
    folder.put(&format!("{FIRST}.gguf"), first(&sizes));
    folder.put(&format!("{SECOND}.gguf"), gguf(second, 2..4, &all, [8, 6, 4]));
    assert_refused(Model::open(folder.path()), &[SECOND, "arch.embedding_length", "mixed set"]);
}

#[test]
fn experts_past_the_declared_layers_or_count_get_a_warning() {
    let files = [("model", gated(0..2, 8, 6)), ("mtp", gated(2..3, 8, 6))];
    let past = "mtp.safetensors has experts in layer 2, but config.json gives 2 layers";
    assert_warned(&files, json!({"num_hidden_layers": 2}), &[past]);
    assert_warned(&files, json!({"num_hidden_layers": 2, "num_nextn_predict_layers": 1}), &[]);
    assert_warned(&files, json!({"num_experts": 2}), &["4 experts, but config.json gives 2"]);

    for (keys, warning) in [
        ([("block_count", 2), ("expert_count", 4)], "layer 2, but its header gives 2 layers"),
        ([("expert_used_count", 8), ("expert_count", 4)], "a token to 8 of 4 experts"),
    ] {
        let file = Gguf::default().declaring(&keys).experts(0..3).bytes();
        assert_warned(&[("m", file)], json!({}), &[warning]);
    }
}
