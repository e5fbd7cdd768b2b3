//! Any file is refused in plain text, or is a model whose parts are its own bytes.

#![no_main]

use std::fs;

use expert_memory::{ExpertSource, Model};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let folder = tempfile::tempdir().unwrap();

    let path = folder.path().join("m.gguf");
    fs::write(&path, file).unwrap();
    // Half of the inputs get a second shard, so that the code for split models runs too.
    if file.len() % 2 == 1 {
        fs::rename(&path, folder.path().join("m-00001-of-00002.gguf")).unwrap();
        fs::write(folder.path().join("m-00002-of-00002.gguf"), &file[file.len() / 2..]).unwrap();
    }
    let model = match Model::open(folder.path()) {
        Ok(model) => model,
        Err(error) => return assert!(!error.to_string().contains(char::is_control)),
    };
    assert!(model.warnings().iter().all(|it| !it.message.contains(char::is_control)));
    let files: Vec<_> = model.files().map(|path| (path, fs::read(path).unwrap())).collect();
    assert!(model.catalog().bytes() <= files.iter().map(|(_, it)| it.len() as u64).sum());
    for expert in model.catalog().experts() {
        assert!(expert.parts.is_sorted_by(|a, b| a.name < b.name));
        for (index, part) in expert.parts.iter().enumerate() {
            assert!(!part.name.contains(char::is_control));
            let mut bytes = vec![0; part.bytes];
            model.read_once(expert.id, index, 0, &mut bytes).unwrap();
            let location = model.location(expert.id, index).unwrap();
            let (_, file) = files.iter().find(|(path, _)| *path == location.file).unwrap();
            assert_eq!(bytes, file[location.offset as usize..][..part.bytes]);
        }
    }
});
