use std::fs;

use expert_memory::{Config, Profile, Result};
use proptest::prelude::*;

use crate::support::*;

/// Reads a profile of a model with layers 1 and 2, of four experts.
fn open(bytes: impl AsRef<[u8]>) -> Result<Profile> {
    Profile::open(Folder::new().put("the-file", bytes), &catalog(&[1, 2], 4))
}

fn profile(counts: &[(u32, u32, f64)]) -> Profile {
    Profile::from_counts(counts.iter().map(|&(layer, it, count)| (id(layer, it), count))).unwrap()
}

#[track_caller]
fn assert_no_profile(bytes: impl AsRef<[u8]>, cause: &str) {
    assert_refused(open(bytes), &["the-file", cause]);
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let clean = "layer,expert,count\n1,0,1200\n2,3,0.5\n";
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        clean,
        "# layer,expert,count\n1.0e+00,0.0e+00,1.2e+03\n2.0e+00,3.0e+00,5.0e-01\n",
        &format!("\u{feff}{clean}"),
        &clean.replace('\n', "\r\n"),
        &clean.replace('\n', "\r"),
        &clean.replace(',', ";"),
        &clean.replace(',', "\t"),
        &clean.replace(',', " , "),
        &format!("Use by layer, expert and \"count\n\n{clean}"),
        "Count,EXPERT,note,Layer\n1200,0,\"a, b\",1\n\n,,,\n0.5,3,,2",
        ",layer,expert,count\n0,1.0,0.0,1.2e3\n1,2.0,3.0,.5\n",
        "sep=;\nlayer;expert;count\n1,0;0;1.200\n2;3;0,5\n",
        "\"layer\",\"expert\",\"count\"\n\"1\",\"0\",\"1,200\"\n# a note\n\"2\",\"3\",\"0.5\"\n",
        "\"layer\", \"expert\", \"count\"\n\"1\", \"0\", \"1 200\"\n2, 3, 0.5\n",
        "layer,expert,count\n1,0,200\nlayer,expert,count\n1,0,1000\n2,3,0.5\n",
    ];
    let latin1 = [b"Z\xe4hler\n", clean.as_bytes()].concat();
    for bytes in texts.map(Vec::from).into_iter().chain([utf16, latin1, gzip(clean)]) {
        let shown = String::from_utf8_lossy(&bytes);
        let read = open(&bytes).unwrap_or_else(|error| panic!("{shown:?}: {error}"));
        assert_eq!(read, profile(&[(1, 0, 1200.0), (2, 3, 0.5)]), "{shown:?}");
    }
}

#[test]
fn a_wrong_or_ambiguous_table_is_refused_with_its_line() {
    let table = |rows: &str| format!("Title\r\nlayer,expert,count\r\n\r\n1,1,7\n\n{rows}\n");
    assert_no_profile(table("1,0,-3"), "line 6: \"-3\" is not a count");
    assert_no_profile(table("1,0,NaN"), "line 6: \"NaN\" is not a count");
    assert_no_profile(table("#N/A,0,1"), "line 6: \"#N/A\" is not the number of a layer");
    assert_no_profile(table("1,0"), "line 6: \"\" is not a count");
    assert_no_profile(table("1,0,\x1b[2J"), r"\u{1b}[2J");
    assert_no_profile(table("1,0,1,234"), "line 6: it has more cells than the header");
    assert_no_profile(table("1,0.5,1"), "line 6: \"0.5\" is not the number of an expert");
    assert_no_profile(table("1,0,1e308\n1,0,1e308"), "no count of uses");
    assert_no_profile("layer;expert;count\n1;0;1.234\n", "line 2: \"1.234\" may have decimals");
    assert_no_profile("layer;expert;count\n1;0;1.5\n1;1;1,5\n", "line 3 has a decimal comma");
    assert_no_profile("layer,expert,count,count\n", "line 1: the header names a column twice");
    assert_no_profile("1,0,5\n", "no row names the columns layer, expert and count");
}

#[test]
fn a_profile_that_counts_nothing_opens_with_a_warning() {
    let folder = Folder::new();
    let model = open_warned(folder.put("m", numbered(0..2, 0..4)), &[]);
    let warned = &["hot counts no use of any expert"][..];
    for (text, expected) in [
        ("layer,expert,count\n", warned),
        ("layer,expert,count\n0,1,0\n", warned),
        ("[]", warned),
        ("layer,expert,count\n0,1,2\n", &[]),
    ] {
        let mut config = Config::default();
        config.profile = Profile::open(folder.put("hot", text), model.catalog()).unwrap();
        assert_load_warns(model.clone(), &config, expected);
    }
}

#[test]
fn an_importance_matrix_gives_its_counts() {
    let file = imatrix(&[(2, &[0.0, 0.0, 9.0, 0.0]), (1, &[4.0, 3.0, 2.0, 1.0])]);
    for file in [gzip(&file), file] {
        let counts: Vec<_> = open(file).unwrap().counts().map(|(_, count)| count).collect();
        assert_eq!(counts, [4.0, 3.0, 2.0, 1.0, 0.0, 0.0, 9.0, 0.0]);
    }
    let without_draft_head = imatrix(&[(1, &[1.0; 4])]);
    assert_eq!(open(without_draft_head).unwrap().counts().len(), 4);
}

#[test]
fn stratas_ranking_is_kept_whether_or_not_it_numbers_dense_layers() {
    let files = [
        strata_profile(2, 4, &[(1, 3), (0, 2), (1, 0)]),
        strata_profile(3, 4, &[(2, 3), (1, 2), (2, 0)]),
    ];
    for file in files {
        let ranked = open(file).unwrap().rank(&catalog(&[1, 2], 4)).unwrap();
        assert_eq!(ranked[..3], [id(2, 3), id(1, 2), id(2, 0)]);
    }
}

#[test]
fn a_trace_is_counted() {
    let dump = strata_dump(&[(1, &[0, 1]), (2, &[3]), (1, &[1]), (2, &[3])]);
    for file in [dump, b"{\"experts\":[[0,1],[3]]}\n{\"experts\":[[1],[3]]}".into()] {
        assert_eq!(open(file).unwrap(), profile(&[(1, 0, 1.0), (1, 1, 2.0), (2, 3, 2.0)]));
    }
}

#[test]
fn another_geometry_is_refused_naming_both() {
    let files = [
        (b"layer,expert,count\n0,1,5".into(), "line 2: it names expert 1 of layer 0"),
        (imatrix(&[(1, &[1.0; 3]), (2, &[1.0; 3])]), "2 layers of 3 experts"),
        (imatrix(&[(1, &[1.0; 4]), (2, &[1.0; 4]), (3, &[1.0; 4])]), "3 layers of 4 experts"),
        (strata_profile(48, 4, &[]), "48 layers of 4 experts"),
        (strata_profile(2, 2, &[]), "2 layers of 2 experts"),
    ];
    for (file, found) in files {
        assert_refused(
            open(file),
            &[found, "the model has 2 layers of 4 experts, in layers 1 to 2"],
        );
    }
}

#[test]
fn a_file_that_is_no_profile_says_why() {
    assert_no_profile([words(&[7, 19]), b"blk.0.attn_q.weight".into()].concat(), "old .dat form");
    assert_no_profile(Gguf::default().bytes(), "not an importance matrix");
    assert_no_profile(imatrix(&[]), "dense model");
    assert_no_profile(imatrix(&[(1, &[f32::NAN; 4])]), "NaN is no count");
    assert_no_profile(b"STRP\x02\0\0\0", "version 2");
    assert_no_profile(strata_profile(2, 4, &[(0, 1), (0, 1)]), "expert 1 of layer 1 twice");
    assert_no_profile(&strata_profile(2, 4, &[(0, 1)])[..26], "truncated");
    assert_no_profile("version https://git-lfs.github.com/spec/v1\n", "Git LFS");
    assert_no_profile(b"\x89PNG\r\n\x1a\n\0\0\0\r", "any known form");

    let mut damaged = gzip(strata_profile(2, 4, &[(0, 1)]));
    let checksum = damaged.len() - 8;
    damaged[checksum] ^= 1;
    assert_no_profile(damaged, "gzip data is damaged");
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn a_saved_profile_reads_back_exactly(
        counts in prop::collection::btree_map(
            (1..3u32, 0..4u32).prop_map(|(layer, expert)| id(layer, expert)),
            prop_oneof![
                prop::num::f64::POSITIVE | prop::num::f64::NORMAL | prop::num::f64::SUBNORMAL,
                (0..9999).prop_map(|it| f64::from(it) / 1000.0),
            ],
            0..8,
        ),
    ) {
        let (folder, saved) = (Folder::new(), Profile::from_counts(counts).unwrap());
        let path = folder.put("p.csv", "layer,expert,count\n9,9,9\n");
        saved.save(&path).unwrap();
        prop_assert_eq!(Profile::open(&path, &catalog(&[1, 2], 4)).unwrap(), saved);
        prop_assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}

#[test]
fn a_save_that_cannot_be_done_names_the_path_and_leaves_nothing() {
    let folder = Folder::new();
    assert_refused(Profile::default().save(folder.path().join("absent/p.csv")), &["p.csv"]);
    assert_refused(Profile::default().save(folder.path()), &["not a regular file"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[cfg(unix)]
#[test]
fn a_save_keeps_links_and_permissions_and_never_writes_in_place() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    const OLD: &str = "Count;Layer;Expert\n";
    let folder = Folder::new();
    let (target, link) = (folder.put("target", OLD), folder.path().join("link"));
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&target, &link).unwrap();
    let reader = fs::File::open(&target).unwrap();
    profile(&[(1, 2, 3.0)]).save(&link).unwrap();
    assert_eq!(fs::read_to_string(&target).unwrap(), "layer,expert,count\n1,2,3\n");
    assert_eq!(target.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(std::io::read_to_string(reader).unwrap(), OLD);
}
