//! A model with more files than the process may open.

use std::{env, fs, process::Command};

use expert_memory::ExpertSource;
use serde_json::json;

use crate::support::*;

const SHARDS: usize = 4096;
const IS_LIMITED: &str = "HOSTPIN_TEST_IS_LIMITED";

fn tensor(number: usize) -> String {
    format!("layers.{}.mlp.experts.{}.w", number / 64, number % 64)
}

fn shard(number: usize) -> String {
    format!("part{number:04}.safetensors")
}

#[test]
fn the_most_shards_are_served_under_the_usual_limit_and_leave_the_engine_its_files() {
    // The limit is the whole process's, so this test runs again in one of its own.
    if env::var_os(IS_LIMITED).is_none() {
        let mut limited = Command::new("sh");
        limited.args(["-c", r#"ulimit -n 1024 && exec "$0" descriptors::"#]).env(IS_LIMITED, "1");
        let output = limited.arg(env::current_exe().unwrap()).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        return assert!(text.contains("1 passed"), "{text}");
    }
    let (folder, mut map) = (Folder::new(), json!({}));
    for number in 0..SHARDS {
        folder.put(&shard(number), safetensors(&[(tensor(number), &[2, 2])]));
        map[tensor(number)] = shard(number).into();
    }
    let open = || {
        let model = open_warned(folder.path(), &["opens 3892 of the 4096 again"]);
        for (number, expert) in model.catalog().experts().iter().enumerate() {
            assert_eq!(read_part(&model, expert.id, 0), data(&tensor(number), 8));
        }
        model
    };
    drop(open());
    folder.put("model.safetensors.index.json", json!({"weight_map": map}).to_string());
    let model = open();
    assert_eq!(model.catalog().experts().len(), SHARDS);
    let engines: Result<Vec<_>, _> = (0..800).map(|_| fs::File::open(folder.path())).collect();
    drop(engines.unwrap());

    // The first files stay open. The others give an error, and never another file's bytes.
    let other =
        folder.put("other", safetensors(&[(tensor(SHARDS - 1).replace('w', "v"), &[2, 2])]));
    fs::rename(other, folder.path().join(shard(SHARDS - 1))).unwrap();
    for number in [0, SHARDS - 2] {
        fs::remove_file(folder.path().join(shard(number))).unwrap();
    }
    assert_eq!(read_part(&model, id(0, 0), 0), data(&tensor(0), 8));
    for (expert, cause) in [(62, "part4094.safetensors: opening it"), (63, "the file changed")] {
        let error = model.read(id(63, expert), 0, 0, &mut [0; 8]).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
