//! Part of a model never opens in silence.

use std::ops::Range;

use crate::support::*;

const ROUTER: (&str, &[usize]) = ("model.layers.{L}.mlp.gate.weight", &[4, 2]);

#[track_caller]
fn assert_warned(tensors: &[(String, &[usize])], config: Option<&str>, warnings: &[&str]) {
    let folder = Folder::new();
    if let Some(config) = config {
        folder.put("config.json", config);
    }
    open_warned(folder.put("model.safetensors", safetensors(tensors)), warnings);
}

fn experts(layers: Range<usize>, experts: Range<usize>) -> Vec<(String, &'static [usize])> {
    expand(NUMBERED, layers, experts)
}

#[test]
fn the_configuration_shows_missing_layers_and_experts() {
    let config = Some(
        r#"{"vision_config": {"num_hidden_layers": 9}, "text_config": {"limit": [0, Infinity],
            "num_hidden_layers": 4, "first_k_dense_replace": 1, "n_routed_experts": 4}}"#,
    );
    assert_warned(&experts(1..4, 0..4), config, &[]);
    assert_warned(
        &experts(1..2, 0..4),
        config,
        &["layer 2 and 1 more layer, though config.json gives 4"],
    );
    assert_warned(&experts(2..4, 0..4), config, &["no tensor of layer 1,"]);
    assert_warned(
        &experts(1..4, 0..2),
        config,
        &["layer 1 has 2 of its experts, but config.json gives 4"],
    );
    assert_warned(&experts(1..4, 0..4), Some("{"), &["config.json: this is not JSON"]);
}

#[test]
fn the_routers_show_missing_layers_and_experts() {
    let with_routers = |experts| [experts, expand(&[ROUTER], 0..3, 0..1)].concat();
    assert_warned(&with_routers(experts(0..3, 0..4)), None, &[]);
    assert_warned(&with_routers(experts(0..2, 0..4)), None, &["a router but no expert in layer 2"]);
    assert_warned(&with_routers(experts(0..3, 0..3)), None, &["its router chooses among 4"]);
    // The fourth choice is an expert that does nothing.
    assert_warned(&with_routers(experts(0..3, 0..3)), Some(r#"{"num_experts": 3}"#), &[]);
}

#[test]
fn a_layer_needs_experts_or_a_dense_block() {
    let attention = expand(&[("model.layers.{L}.self_attn.q.weight", &[2, 2])], 0..3, 0..1);
    let mut tensors = [experts(0..2, 0..4), attention].concat();
    assert_warned(&tensors, None, &["neither experts nor a dense block in layer 2"]);
    tensors.push(("model.layers.2.fc1.weight".into(), &[2, 2]));
    assert_warned(&tensors, None, &[]);
}

#[test]
fn a_pruned_layer_or_a_packed_router_is_no_sign_of_a_loss() {
    let router = |shape| expand(&[(ROUTER.0, shape)], 1..2, 0..1);
    let pruned = [experts(0..1, 0..4), experts(1..2, 0..3), router(&[3, 2])].concat();
    assert_warned(&pruned, Some(r#"{"num_experts": 4}"#), &[]);
    assert_warned(&[experts(0..2, 0..4), router(&[16, 1])].concat(), None, &[]);
}

#[test]
fn one_rank_of_a_tensor_parallel_model_gets_a_warning() {
    let folder = Folder::new();
    let put = |name| folder.put(&format!("{name}.safetensors"), numbered(0..2, 0..4));
    let [first, second, step, _] = ["rank0", "rank1", "step-100", "step-200"].map(put);
    open_warned(first, &["rank1.safetensors has the same tensors"]);
    open_warned(second, &["rank0.safetensors has the same tensors"]);
    open_warned(step, &[]);
}

#[test]
fn gaps_show_without_a_configuration_or_a_router() {
    assert_warned(&experts(0..2, 4..8), None, &["has 4 of its experts, but one has the number 7"]);
    assert_warned(
        &experts(0..2, 0..4)[1..],
        None,
        &["expert 0 of layer 0 lacks mlp.experts.E.down"],
    );

    let stacks: &[(_, &[_])] =
        &[("h.{L}.mlp.experts.down", &[4, 2, 2]), ("h.{L}.mlp.experts.up", &[4, 2, 2])];
    assert_warned(&expand(stacks, 0..2, 0..1)[..3], None, &["layer 1 lacks mlp.experts.up"]);

    let attention = expand(&[("model.layers.{L}.self_attn.q.weight", &[2, 2])], 2..4, 0..1);
    assert_warned(
        &[experts(2..4, 0..4), attention].concat(),
        None,
        &["no tensor of layer 0 and 1 more"],
    );
}

#[test]
fn the_keys_of_a_gguf_show_missing_layers_and_experts() {
    for (layers, experts, warnings) in [
        (2, 4, &[][..]),
        (3, 4, &["no tensor of layer 2, though its header gives 3"]),
        (2, 8, &["has 4 of its experts, but its header gives 8"]),
    ] {
        let file = Gguf::default().declaring(&[("block_count", layers), ("expert_count", experts)]);
        open_warned(Folder::new().put("m", file.experts(0..2).bytes()), warnings);
    }
}
