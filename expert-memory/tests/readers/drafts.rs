//! A draft layer that is numbered after the model's own.

use expert_memory::{Catalog, Model, Profile, Trace};

use crate::support::*;

/// Layer 0 is dense, 1 and 2 have four experts, and so has the draft, 3.
fn gguf() -> Vec<u8> {
    let keys = [("block_count", 4), ("nextn_predict_layers", 1)];
    Gguf::default().declaring(&keys).experts(1..4).bytes()
}

fn glm() -> Catalog {
    Model::open(Folder::new().put("m", gguf())).unwrap().catalog().clone()
}

#[test]
fn a_draft_layer_is_marked_by_the_header_the_configuration_or_its_projection() {
    let (plain, configured) = (Folder::new(), Folder::new());
    configured.put("config.json", r#"{"num_hidden_layers": 3, "num_nextn_predict_layers": 1}"#);
    let projection = ("model.layers.3.eh_proj.weight", &[2, 4][..]);
    let projected = safetensors(&expand(&[NUMBERED, &[projection]].concat(), 1..4, 0..4));
    for (path, drafts) in [
        (plain.put("a", gguf()), &[3][..]),
        (configured.put("b", numbered(1..4, 0..4)), &[3]),
        (plain.put("c", projected), &[3]),
        (plain.put("d", numbered(1..4, 0..4)), &[]),
    ] {
        let model = open_warned(path, &[]);
        assert_eq!(model.catalog().experts().len(), 12);
        assert_eq!(Vec::from_iter((1..4).filter(|&it| model.catalog().is_draft(it))), drafts);
    }
}

#[test]
fn a_drafts_experts_rank_last_unless_a_profile_counts_them() {
    let layers = |counts: &[_]| {
        let ranked = Profile::from_counts(counts.iter().copied()).unwrap().rank(&glm()).unwrap();
        ranked.iter().map(|id| id.layer.to_string()).collect::<String>()
    };
    assert_eq!(layers(&[]), "121212123333");
    assert_eq!(layers(&[(id(3, 0), 0.0), (id(3, 1), 5.0)]), "312121212333");
}

#[test]
fn traces_open_with_or_without_the_draft_layer() {
    let open = |bytes: &[u8]| Trace::open(Folder::new().put("trace", bytes), &glm());
    let lookups = |bytes: &[u8]| {
        let trace = open(bytes).unwrap();
        trace.tokens().flatten().map(<[_]>::len).collect::<Vec<_>>()
    };
    assert_eq!(
        lookups(br#"{"experts": [[0], [1]]} {"experts": [[0], [1], [2]]}"#),
        [1, 1, 0, 1, 1, 1]
    );
    assert_eq!(lookups(&strata_dump(&[(1, &[0]), (2, &[1])])), [1, 1, 0]);
    assert_eq!(lookups(&strata_dump(&[(0, &[0]), (1, &[1])])), [1, 1, 0]);
    assert_eq!(lookups(&strata_dump(&[(1, &[0]), (2, &[1]), (3, &[2]), (3, &[0])])), [1, 1, 2]);
    let seldom = strata_dump(&[(1, &[0]), (2, &[1]), (3, &[2]), (1, &[0]), (2, &[1])]);
    assert_eq!(lookups(&seldom), [1, 1, 1, 1, 1, 0]);
    assert_refused(open(br#"{"experts": [[0]]}"#), &["3 layers of 4 experts (the last 1 may be"]);
}

#[test]
fn profiles_open_with_or_without_the_draft_layer() {
    let hottest = |bytes| {
        let profile = Profile::open(Folder::new().put("profile", bytes), &glm()).unwrap();
        profile.rank(&glm()).unwrap()[0]
    };
    assert_eq!(hottest(imatrix(&[(1, &[0.0; 4]), (2, &[0.0, 0.0, 0.0, 9.0])])), id(2, 3));
    // The layers with experts, and then all layers: each without the draft, and with it.
    for (layers, first, second) in [(2, 1, 0), (3, 1, 0), (3, 2, 1), (4, 2, 1)] {
        assert_eq!(hottest(strata_profile(layers, 4, &[(first, 3), (second, 0)])), id(2, 3));
    }
}
