//! A save replaces only a file of its own kind, and leaves nothing else behind.

use std::{fs, path::Path};

use expert_memory::{Profile, Result, SyntheticModel, Trace, hal::os::create_claimed};

use crate::support::*;

const TOKEN: &str = "{\"experts\": [[7], [7], [7]]}\n";

fn save(kind: &str, path: &Path) -> Result<()> {
    match kind {
        "profile" => Profile::default().save(path),
        "trace" => Trace::empty(&catalog(&[0], 1)).save(path),
        _ => SyntheticModel::new(vec![vec![8]], 2).write(path).map(drop),
    }
}

#[test]
fn a_save_replaces_its_own_kind_and_no_other() {
    let files: [(_, Vec<u8>); 17] = [
        ("profile", "layer,expert,count\n99,99,1\n".into()),
        ("profile", gzip("Expert;Layer;Count\r\n\r\n1;2;3,5\r\n")),
        ("trace", TOKEN.into()),
        ("trace", gzip(format!("[{TOKEN}]"))),
        ("trace", gzip("")),
        ("model", numbered(0..1, 0..2)),
        ("", Gguf::default().experts(0..1).bytes()),
        ("", imatrix(&[(0, &[1.0])])),
        ("", strata_profile(1, 2, &[(0, 1)])),
        ("", strata_dump(&[(0, &[1])])),
        ("", "{\n  \"model_type\": \"mixtral\"\n}\n".into()),
        ("", "[]\nNotes\n".into()),
        ("", "# Notes\n{}\n".into()),
        ("", "name,price\ntea,3\n".into()),
        ("", "Notes\nIt has the columns layer expert and count\n".into()),
        ("", "text = '''\nlayer,expert,count\n0,1,2\n'''\nprint(text)\n".into()),
        ("", vec![0; 100]),
    ];
    let folder = Folder::new();
    for kind in ["profile", "trace", "model"] {
        save(kind, &folder.put("empty", "")).unwrap();
        for (its_kind, bytes) in &files {
            let path = folder.put("the-file", bytes);
            match *its_kind == kind {
                true => save(kind, &path).unwrap(),
                false => assert_refused(save(kind, &path), &["the-file", "would replace"]),
            }
            assert_eq!(fs::read(&path).unwrap() != *bytes, *its_kind == kind);
        }
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn a_save_clears_what_killed_saves_left_but_not_a_running_ones_file() {
    let folder = Folder::new();
    let killed = folder.put(".hostpin-AAAAAA.saving", "layer,exp");
    let users = folder.put(".hostpin-settings", "mine");
    let running = folder.path().join(".hostpin-BBBBBB.saving");
    let _open = create_claimed(&running).unwrap();
    save("profile", &folder.path().join("p.csv")).unwrap();
    assert_eq!([killed, users, running].map(|it| it.exists()), [false, true, true]);
}

#[test]
fn saves_that_race_in_one_folder_all_succeed() {
    let folder = Folder::new();
    // Windows refuses to replace a file that another save has open.
    let files = if cfg!(unix) { 1 } else { 4 };
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let path = folder.path().join(format!("{}.csv", thread % files));
            scope.spawn(move || (0..20).for_each(|_| save("profile", &path).unwrap()));
        }
    });
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), files);
}

#[test]
fn a_save_replaces_no_file_that_holds_more_than_it_would_write() {
    let files = [
        ("profile", "Hot experts\nlayer,expert,count\n0,1,2\n"),
        ("profile", "layer,expert,count,share\n0,1,2,0.5\n"),
        ("profile", "layer,expert,count\n0,1,2,the hottest\n"),
        ("profile", "layer,expert,count\n# From Monday's run\n0,1,2\n"),
        ("profile", "layer,expert,count\n0,1,=2*3\n"),
        ("trace", "{\"experts\": [[7]]}\n{\"experts\": [[7]], \"weights\": [[0.5]]}\n"),
        ("trace", "# Monday's run\n{\"experts\": [[7]]}\n"),
    ];
    for (kind, text) in files {
        let folder = Folder::new();
        let path = folder.put("the-file", text);
        assert_refused(save(kind, &path), &["the-file", "would replace"]);
        assert_refused(Profile::check_save(&path), &["the-file", "would replace"]);
        assert_eq!(fs::read_to_string(path).unwrap(), text);
    }
}

#[test]
fn a_save_writes_what_the_name_says_or_nothing() {
    let folder = Folder::new();
    let profile = Profile::from_counts([(id(0, 1), 2.5), (id(0, 2), 1e-9)]).unwrap();
    let path = folder.path().join("p.csv.gz");
    for _ in 0..2 {
        profile.save(&path).unwrap();
        assert!(fs::read(&path).unwrap().starts_with(&[0x1f, 0x8b]));
        assert_eq!(Profile::open(&path, &catalog(&[0], 4)).unwrap(), profile);
    }
    for (kind, name) in [("profile", "p.xlsx"), ("trace", "t.jsonl.zst"), ("model", "m.zip")] {
        assert_refused(save(kind, &folder.path().join(name)), &[name, "writes no"]);
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
