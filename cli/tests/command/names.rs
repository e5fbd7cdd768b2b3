//! Names that people bring from other tools.

use super::*;

#[test]
fn a_hub_name_opens_from_the_cache_or_says_how_to_download_it() {
    let folder = Folder::new();
    let snapshot = "home/hub/models--owner--moe-1.5b/snapshots/abc";
    fs::create_dir_all(folder.path().join(snapshot)).unwrap();
    folder.write(&format!("{snapshot}/model.safetensors"), folder.read("model.safetensors"));
    let command = |args: &str| {
        let mut command = folder.command(args);
        command
            .env("HF_HOME", "home")
            .env_remove("HF_HUB_CACHE")
            .env_remove("HUGGINGFACE_HUB_CACHE");
        command
    };
    for verb in ["inspect", "load --backend sim", "plan --backend sim"] {
        assert_eq!(
            json(&mut command(&format!("{verb} owner/moe-1.5b --json")))["experts"],
            EXPERTS
        );
    }
    let error = |name| stderr(&command(&format!("inspect {name}")).assert().code(1));
    assert_has(&error("owner/other"), &["hf download owner/other", "home"]);
    assert!(!error("models/typo.gguf").contains("hf download"));
}
