//! Experts in safetensors are told by their structure, and every other tensor is accounted for.

use expert_memory::{Model, Reason};

use crate::support::*;

const MATRIX: &[usize] = &[3, 2];
const STACK: &[usize] = &[4, 3, 2];
const ROUTER: &[usize] = &[4, 2];

type Tensors<'a> = [(&'a str, &'a [usize])];

/// A file with two layers of four experts.
fn file(tensors: &Tensors) -> Vec<u8> {
    safetensors(&expand(tensors, 0..2, 0..4))
}

/// Checks that all of `routed` and nothing else is served, each byte to the right expert.
#[track_caller]
fn assert_served(routed: &Tensors, others: &Tensors, warnings: &[&str]) {
    let folder = Folder::new();
    let model = open_warned(folder.put("m", file(&[routed, others].concat())), warnings);
    assert_eq!(geometry(&model), [0, 1].map(|layer| (layer, 4, routed.len())));
    for (pattern, shape) in routed {
        let name = &expand(&[(pattern, shape)], 1..2, 3..4)[0].0;
        let parts = &model.catalog().expert(id(1, 3)).unwrap().parts;
        let part = parts.iter().position(|part| part.name == *name).unwrap();
        let whole = data(name, 2 * shape.iter().product::<usize>());
        let start = if pattern.contains("{E}") { 0 } else { whole.len() / 4 * 3 };
        assert_eq!(read_part(&model, id(1, 3), part), whole[start..], "{name}");
    }
}

#[test]
fn every_stack_of_a_block_is_served_whatever_it_is_called() {
    assert_served(
        &[("model.layers.{L}.moe.gate_up_proj", STACK), ("model.layers.{L}.moe.down_proj", STACK)],
        &[
            ("model.layers.{L}.mlp.up_proj.weight", MATRIX),
            ("model.layers.{L}.moe.per_expert_scale", &[4]),
        ],
        &[],
    );
    assert_served(
        &[
            ("block.{L}.mlp.mlp1_weight.blocks", &[4, 3, 2, 16]),
            ("block.{L}.mlp.mlp1_weight.scales", STACK),
            ("block.{L}.mlp.mlp1_bias", &[4, 3]),
            ("block.{L}.mlp.mlp2_weight.blocks", &[4, 2, 2, 16]),
        ],
        &[("block.{L}.mlp.gate.bias", &[4]), ("block.{L}.mlp.norm.scale", &[2])],
        &[],
    );
    assert_served(
        &[("h.{L}.bank.inner", STACK), ("h.{L}.bank.outer", STACK)],
        &[
            ("h.{L}.router.weight", ROUTER),
            ("h.{L}.attn.heads_in", STACK),
            ("h.{L}.attn.heads_out", STACK),
            ("h.{L}.mixer.conv1d.weight", STACK),
        ],
        &[],
    );
    assert_served(
        &[
            ("h.{L}.ffn.gate.weight", STACK),
            ("h.{L}.ffn.gate.bias", &[4, 3]),
            ("h.{L}.ffn.out.weight", STACK),
        ],
        &[("h.{L}.ffn.chooser.weight", ROUTER)],
        &[],
    );
    assert_served(
        &[("h.{L}.ffn.up_experts.weight", STACK), ("h.{L}.ffn.down_experts.weight", STACK)],
        &[],
        &[],
    );
    assert_served(
        &[("h.{L}.ffn.experts.net.0.weight", STACK), ("h.{L}.ffn.experts.net.2.weight", STACK)],
        &[],
        &[],
    );
}

#[test]
fn the_experts_number_is_found_in_any_form_and_place() {
    for pattern in [
        "encoder.block.{L}.layer.1.mlp.experts.expert_{E}.*.weight",
        "transformer.blocks.{L}.ffn.experts.mlp_experts.{E}.*.weight",
        "model.layers.{L}.mlp.experts.*.{E}.weight",
        "decoder.layers.{L}.mlp.experts.*.weight{E}",
        "decoder.layers.{L}.mlp.experts.local_experts.{E}.*.weight",
        "layer_{L}/ffn/expert{E}/*/kernel",
        "transformer.decoder_layer.{L}.moe.{E}.*.weight",
        "model.experts.{E}.layers.{L}.*.weight",
    ] {
        let [first, second] = ["w1", "w2"].map(|matrix| pattern.replace('*', matrix));
        assert_served(&[(&first, MATRIX), (&second, MATRIX)], &[], &[]);
    }
    assert_served(
        &[("h.{L}.mlp.{E}.up.weight", MATRIX)],
        &[("h.{L}.mlp.gate.weight", ROUTER)],
        &[],
    );
}

#[test]
fn flattened_matrices_are_divided_by_rows_if_the_count_is_known() {
    let flat: &Tensors =
        &[("blocks.{L}.ffn.experts.mlp.w1", &[12, 2]), ("blocks.{L}.ffn.experts.mlp.w2", &[12, 2])];
    assert_served(flat, &[("blocks.{L}.ffn.router.layer.weight", ROUTER)], &[]);
    let folder = Folder::new();
    let path = folder.put("m", file(flat));
    folder.put("config.json", r#"{"model_type": "dbrx"}"#);
    assert_refused(Model::open(&path), &["dbrx: ", "not one slice for each expert"]);
    folder.put("config.json", r#"{"ffn_config": {"moe_num_experts": 4}}"#);
    assert_eq!(open_warned(path, &[]).catalog().experts()[0].parts[0].shape, [3, 2]);
}

#[test]
fn matrices_whose_experts_lie_side_by_side_are_not_divided_by_rows() {
    let tensors: &Tensors = &[
        ("h.{L}.ffn.experts.w1", &[8, 12]),
        ("h.{L}.ffn.experts.w2", &[8, 12]),
        ("h.{L}.ffn.router.weight", &[4, 8]),
    ];
    assert_no_model(file(tensors), "not one slice for each expert");
}

#[test]
fn each_matrix_may_have_a_list_of_experts_to_itself() {
    for pattern in ["h.{L}.ffn.*.experts.{E}", "h.{L}.ffn.*_experts.{E}"] {
        let name = |matrix, tensor| format!("{}.{tensor}", pattern.replace('*', matrix));
        let (up, order, down) =
            (name("up", "qweight"), name("up", "g_idx"), name("down", "weight"));
        assert_served(&[(&up, MATRIX), (&order, &[2]), (&down, MATRIX)], &[], &[]);
    }
}

#[test]
fn shapes_alone_make_no_experts_beside_layers_that_name_theirs() {
    let folder = Folder::new();
    folder.put("config.json", r#"{"num_experts": 4}"#);
    let mixer = [
        ("model.layers.2.mixer.x", STACK),
        ("model.layers.2.mixer.z", STACK),
        ("model.layers.2.mixer.conv1d.weight", STACK),
    ];
    let path = folder.put("m", file(&[NUMBERED, &mixer].concat()));
    assert_eq!(geometry(&open_warned(path, &["mixer.x and 1 more"])), [(0, 4, 2), (1, 4, 2)]);

    let trellis: &Tensors =
        &[("model.layers.2.mlp.up.trellis", STACK), ("model.layers.2.mlp.up.suh", &[64])];
    assert_served(NUMBERED, trellis, &[]);
}

#[test]
fn a_dense_model_is_not_taken_for_experts() {
    let dense: [&Tensors; 3] = [
        &[
            ("h.{L}.mlp.up.weight.blocks", &[8, 2, 16]),
            ("h.{L}.mlp.down.weight.blocks", &[4, 4, 16]),
        ],
        &[
            ("h.{L}.mlp.0.weight", MATRIX),
            ("h.{L}.mlp.2.weight", MATRIX),
            ("h.{L}.mlp.4.weight", MATRIX),
        ],
        &[("h.{L}.ffn.conv1.weight", STACK), ("h.{L}.ffn.conv2.weight", STACK)],
    ];
    for tensors in dense {
        assert_no_model(file(tensors), "dense model");
    }
}

#[test]
fn a_tensor_that_looks_routed_and_is_left_out_gets_a_warning() {
    for (name, shape) in [
        ("model.layers.0.mlp.chunk_experts.0.up.weight", MATRIX),
        ("model.layers.0.self_attn.v_experts.weight", STACK),
        ("model.layers.0.something.else", STACK),
        ("model.layers.0.mlp.experts.scale_of_each", &[4]),
        ("vision.layers.0.mlp.experts.up", STACK),
        ("mtp.layers.0.mlp.experts.0.up.weight", MATRIX),
        ("head.experts.up", STACK),
    ] {
        assert_served(NUMBERED, &[(name, shape)], &[name]);
    }
    assert_served(NUMBERED, &[("\x1b[2J.experts.up", STACK)], &[r"\u{1b}[2J"]);
}

#[test]
fn every_tensor_that_is_not_served_has_a_reason() {
    let others: [(_, &[usize], _); 6] = [
        ("lm_head.weight", MATRIX, Reason::Dense),
        ("model.layers.0.mlp.experts.input_scale", &[], Reason::Common),
        ("model.layers.0.mlp.gate.weight", ROUTER, Reason::Router),
        ("model.layers.0.mlp.shared_experts.up", STACK, Reason::SharedExpert),
        ("mtp.layers.0.mlp.experts.up", STACK, Reason::DraftHead),
        ("vision.layers.0.mlp.experts.up", STACK, Reason::LooksRouted),
    ];
    let folder = Folder::new();
    let tensors = [NUMBERED, &others.map(|(name, shape, _)| (name, shape))].concat();
    let model = Model::open(folder.put("m", file(&tensors))).unwrap();
    let left = model.other_tensors().iter().map(|it| (&*it.name, it.bytes as usize, it.reason));
    let bytes = |shape: &[usize]| 2 * shape.iter().product::<usize>();
    assert_eq!(Vec::from_iter(left), others.map(|(name, shape, why)| (name, bytes(shape), why)));
}

#[test]
fn a_second_stack_with_routers_is_served_after_the_first() {
    let talker: &Tensors = &[
        ("talker.layers.{L}.mlp.experts.up", STACK),
        ("talker.layers.{L}.mlp.gate.weight", ROUTER),
    ];
    let folder = Folder::new();
    let path = folder.put("m", file(&[NUMBERED, talker].concat()));
    let model = open_warned(path, &["talker.layers, which is served as layers 2 to 3"]);
    assert_eq!(geometry(&model), [(0, 4, 2), (1, 4, 2), (2, 4, 1), (3, 4, 1)]);
    let first_only = folder.put("trace", r#"{"experts": [[0], [1]]}"#);
    assert_eq!(expert_memory::Trace::open(first_only, model.catalog()).unwrap().lookups(), 2);
}

#[test]
fn a_layer_with_two_routers_is_refused_by_name() {
    let attention: &Tensors = &[
        ("model.layers.{L}.self_attention.experts.input_linear.weight", STACK),
        ("model.layers.{L}.self_attention.experts.output_linear.weight", STACK),
        ("model.layers.{L}.self_attention.experts.router.weight", ROUTER),
    ];
    let folder = Folder::new();
    folder.put("config.json", r#"{"model_type": "jetmoe"}"#);
    let opened = Model::open(folder.put("m", file(&[NUMBERED, attention].concat())));
    assert_refused(opened, &["jetmoe: layer 0", "mlp.experts and self_attention.experts"]);
}
