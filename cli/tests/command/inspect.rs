use serde_json::json;

use super::*;

/// Adds `odd/`, a model with a draft layer, a router and a tensor that looks routed.
fn odd_model() -> Folder {
    let names = [
        "layers.0.mlp.experts.up",
        "layers.1.mlp.experts.up",
        "layers.0.mlp.router.w",
        "tower.experts.\x1b[2J",
    ];
    let mut header = json!({});
    for (number, name) in names.into_iter().enumerate() {
        let offsets = [8 * number, 8 * number + 8];
        header[name] = json!({"dtype": "U8", "shape": [2, 2, 2], "data_offsets": offsets});
    }
    let (folder, header) = (Folder::new(), header.to_string());
    let length = (header.len() as u64).to_le_bytes();
    fs::create_dir(folder.path().join("odd")).unwrap();
    folder.write("odd/model.safetensors", [&length, header.as_bytes(), &[1; 32]].concat());
    folder.write("odd/config.json", r#"{"num_hidden_layers": 1, "num_nextn_predict_layers": 1}"#);
    folder
}

#[test]
fn inspect_shows_draft_layers_and_why_each_other_tensor_is_left() {
    let folder = odd_model();
    let model = folder.json("inspect odd");
    assert_eq!(model["draft_layers"], json!([1]));
    let left = json!([
        {"reason": "router", "bytes": 8, "tensors": ["layers.0.mlp.router.w"]},
        {"reason": "looks_routed", "bytes": 8, "tensors": ["tower.experts.\x1b[2J"]},
    ]);
    assert_eq!(model["left_to_engine"], left);
    let text = stdout(&folder.run("inspect odd").success());
    assert_has(&text, &["Draft     layer 1", "routers: 1 tensor", "layers.N.mlp.router.w"]);
    assert!(!text.contains('\x1b'), "{text:?}");
}

#[test]
fn a_models_warning_is_shown_once_and_is_in_the_json() {
    let (folder, warning) = (odd_model(), r"leaves tower.experts.\u{1b}[2J to the engine");
    for args in ["inspect odd", "load odd --backend host"] {
        assert_eq!(stderr(&folder.run(args).success()).matches(warning).count(), 1);
        assert_has(folder.json(args)["warnings"][0].as_str().unwrap(), &[warning]);
    }
}
