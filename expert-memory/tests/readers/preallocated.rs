//! Files that have their full length and not all of their content.

use std::{fs, ops::Range, path::Path, sync::Arc};

use expert_memory::{
    Config, ExpertSource, Model, Outline, Store, SyntheticModel, hal::os::DataFile,
};
use hostpin_backends::sim::Sim;

use crate::{scene::Scene, support::*};

const PARTIAL: &str = "partial download";
const ROW: usize = 144;
/// One expert's share of a tensor.
const PART: usize = 64 * ROW;

/// Four layers of eight experts, in Q4_K. `change` gets each tensor's name and bytes.
fn gguf(change: impl Fn(&str, &mut [u8])) -> Vec<u8> {
    let mut file = Gguf::default();
    for layer in 0..4 {
        let matrices = ["gate", "up", "down"].map(|it| format!("blk.{layer}.ffn_{it}_exps"));
        for matrix in matrices {
            let (weight, bias) = (format!("{matrix}.weight"), format!("{matrix}.bias"));
            let [mut weights, mut biases] = [data(&weight, 8 * PART), data(&bias, 8 * 1024)];
            change(&weight, &mut weights);
            change(&bias, &mut biases);
            file = file.tensor_of(&weight, &[256, 64, 8], 12, weights);
            file = file.tensor_of(&bias, &[256, 8], 0, biases);
        }
    }
    file.bytes()
}

fn whole() -> Vec<u8> {
    gguf(|_, _| {})
}

fn zeroed(mut file: Vec<u8>, range: Range<usize>) -> Vec<u8> {
    file[range].fill(0);
    file
}

/// aria2's control file for eight pieces, with a bit for each that has arrived.
fn aria2(bytes: usize, arrived: u8) -> Vec<u8> {
    let (piece, total) = ((bytes.div_ceil(8) as u32).to_be_bytes(), (bytes as u64).to_be_bytes());
    [&[0, 1][..], &[0; 8], &piece, &total, &[0; 8], &[0, 0, 0, 1, arrived], &[0; 4]].concat()
}

/// A download's name, its control file's, and that file when `done` eighths have arrived.
fn controls(bytes: usize, done: usize) -> [(&'static str, &'static str, Vec<u8>); 4] {
    let at = bytes * done / 8;
    let axel =
        [&[1, 0][..], &[at, at, bytes].map(|it| (it as u64).to_le_bytes()).concat()].concat();
    let lftp = format!("size={bytes}\n0.pos={at}\n0.limit={bytes}\n");
    let ollama = format!(r#"{{"N":0,"Offset":0,"Size":{bytes},"Completed":{at}}}"#);
    [
        ("m.gguf", "m.gguf.aria2", aria2(bytes, !(0xff_u16 >> done) as u8)),
        ("m.gguf", "m.gguf.st", axel),
        ("m.gguf", "m.gguf.lftp-pget-status", lftp.into()),
        ("sha256-f00-partial", "sha256-f00-partial-0", ollama.into()),
    ]
}

#[track_caller]
fn assert_only_planned(path: &Path, words: &[&str]) {
    let name = path.file_name().unwrap().to_str().unwrap();
    assert_refused(Model::open(path), &[&[name, PARTIAL], words].concat());
    assert_eq!(Outline::open(path).unwrap().catalog().experts().len(), 32);
}

#[test]
fn a_control_file_that_lacks_pieces_refuses_a_file_whatever_its_bytes() {
    let file = whole();
    for (name, control, content) in controls(file.len(), 2) {
        let folder = Folder::new();
        folder.put(control, content);
        let path = folder.put(name, &file);
        assert_only_planned(&path, &[control]);
        assert_eq!(Outline::open(path).unwrap().missing_bytes() as usize, file.len() / 4 * 3);
    }
}

#[test]
fn a_mark_that_proves_stale_refuses_nothing() {
    let file = gguf(|name, bytes| {
        bytes.iter_mut().filter(|_| name.ends_with("bias")).for_each(|it| *it = 0)
    });
    for (name, control, content) in &controls(file.len(), 8)[..3] {
        let folder = Folder::new();
        folder.put(control, content);
        folder.put("m.gguf.part", &file[..1000]);
        open_warned(folder.put(name, &file), &[]);
    }
    let folder = Folder::new();
    open_warned(folder.put("m.gguf.part", whole()), &["has no gap of zeros"]);
    folder.put("m.gguf.aria2", aria2(1000, 0));
    open_warned(folder.put("m.gguf", whole()), &["m.gguf.aria2 is beside it"]);
}

#[test]
fn under_a_mark_even_zeros_that_pruning_could_explain_are_refused() {
    let file = gguf(|name, bytes| {
        if name == "blk.2.ffn_up_exps.weight" {
            bytes[PART..2 * PART].fill(0);
        }
    });
    let suffixes =
        [".part", ".!qB", ".!ut", ".crdownload", ".fdmdownload", "-partial", ".filepart"];
    for name in suffixes.map(|it| format!("m.gguf{it}")) {
        assert_only_planned(&Folder::new().put(&name, &file), &["temporary name"]);
    }
    for control in ["torrent/m.gguf.aria2", "torrent.aria2"] {
        let folder = Folder::new();
        folder.put(control, "unreadable");
        assert_only_planned(&folder.put("torrent/m.gguf", &file), &[".aria2 is beside it"]);
    }
}

#[test]
fn zeros_under_the_final_name_are_refused_wherever_they_are() {
    let (folder, file) = (Folder::new(), whole());
    let len = file.len();
    let tails = [3000, len / 4, len / 2, len - 20_000].map(|start| start..len);
    let pieces = (1..len / 16_384).map(|piece| piece * 16_384..(piece + 1) * 16_384);
    let connections = (1..7).map(|it| it * len / 7 - 80_001..it * len / 7);
    for range in tails.into_iter().chain(pieces).chain(connections) {
        println!("{range:?}");
        let path = folder.put("m.gguf", zeroed(file.clone(), range));
        assert_only_planned(&path, &["zeros"]);
        assert!(Outline::open(path).unwrap().missing_bytes() > 0);
    }
    let other = numbered(0..2, 0..4);
    assert_no_model(zeroed(other.clone(), other.len() - 96..other.len()), PARTIAL);
    for file in [file, other] {
        assert_no_model(zeroed(file.clone(), 200..file.len()), PARTIAL);
    }
}

#[test]
fn the_zeros_of_a_whole_model_are_served() {
    type Change = fn(&mut [u8]);
    let weights: [Change; 5] = [
        // Pruned experts, dead rows, padded rows, padded rows and columns, and sparse weights.
        |it| [0..PART, 3 * PART..8 * PART].into_iter().for_each(|range| it[range].fill(0)),
        |it| it[5 * ROW..50 * ROW].fill(0),
        |it| it.chunks_mut(PART).for_each(|part| part[20 * ROW..].fill(0)),
        |it| {
            it.chunks_mut(ROW).for_each(|row| row[100..].fill(0));
            it.chunks_mut(PART).for_each(|part| part[20 * ROW..].fill(0));
        },
        |it| it.chunks_mut(5001).for_each(|stretch| stretch[2..].fill(0)),
    ];
    for change in weights {
        let file =
            gguf(|name, bytes| if name.ends_with("bias") { bytes.fill(0) } else { change(bytes) });
        let folder = Folder::new();
        let model = open_warned(folder.put("m.gguf", &file), &[]);
        let offset = model.location(id(2, 3), 1).unwrap().offset as usize;
        assert!(read_part(&model, id(2, 3), 1) == file[offset..][..PART]);
        assert_eq!(Outline::open(folder.path()).unwrap().missing_bytes(), 0);
    }
}

/// Writes a model that is too large to be read whole at the open. Returns an offset in expert 5 of
/// layer 1.
fn large_model(path: &Path) -> usize {
    let model = SyntheticModel::new(vec![vec![1 << 20]; 3], 8).write(path).unwrap();
    model.location(id(1, 5), 0).unwrap().offset as usize + 300_000
}

#[test]
fn a_gap_that_the_open_misses_fails_the_load_or_the_read() {
    let folder = Folder::new();
    let path = folder.path().join("m.safetensors");
    let (offset, file) = (large_model(&path), fs::read(&path).unwrap());
    // Probes lie further apart than these gaps, so at most one of them has a probe.
    let mut gaps = [offset, offset + 30_000].into_iter().map(|it| it..it + 20_000);
    let is_missed =
        |gap| Model::open(folder.put("m.safetensors", zeroed(file.clone(), gap))).is_ok();
    assert!(gaps.any(is_missed));

    let error =
        Model::open(&path).unwrap().read(id(1, 5), 0, 0, &mut vec![0; 1 << 20]).unwrap_err();
    assert!(error.to_string().contains(PARTIAL), "{error}");
    for (way, is_cold) in Scene::ALL.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let asked = Scene::load(&path, way).and_then(|scene| {
            if is_cold && cfg!(target_os = "linux") {
                DataFile::open(&path).unwrap().evict().unwrap();
            }
            scene.ask(5)
        });
        assert_refused(asked, &["m.safetensors", PARTIAL]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_small_hole_in_a_large_sparse_file_is_refused_at_the_open() {
    use std::os::unix::fs::FileExt;
    let folder = Folder::new();
    let path = folder.path().join("m.safetensors");
    let (offset, whole) = (large_model(&path), fs::read(&path).unwrap());
    for start in [offset, offset + 30_000].map(|it| it.next_multiple_of(4096)) {
        let file = fs::File::create(&path).unwrap();
        file.write_all_at(&whole[..start], 0).unwrap();
        file.write_all_at(&whole[start + 8192..], start as u64 + 8192).unwrap();
        assert_refused(Model::open(&path), &["m.safetensors", PARTIAL]);
    }
}

#[test]
fn a_missing_piece_that_fits_the_rows_is_known_by_its_place() {
    let file =
        Gguf::default().aligned(4096).f32("blk.0.ffn_up_exps.weight", &[64, 1000, 2]).bytes();
    assert_no_model(zeroed(file.clone(), 65_536..98_304), PARTIAL);
    // From the middle of one expert to the middle of the next.
    assert_no_model(zeroed(file.clone(), 65_792..398_592), PARTIAL);
    open_warned(Folder::new().put("m", zeroed(file, 65_792..98_560)), &[]);
}

#[test]
fn pruned_rows_of_a_page_each_are_content_and_a_large_piece_among_them_is_a_gap() {
    const KIB: usize = 1024;
    // The header and each row take 4 KiB, so every fourth row begins at a multiple of 16 KiB.
    let file =
        Gguf::default().aligned(4096).f32("blk.0.ffn_up_exps.weight", &[1024, 600, 2]).bytes();
    for rows in [7..11, 15..47, 63..67] {
        let pruned = (1 + rows.start) * 4 * KIB..(1 + rows.end) * 4 * KIB;
        open_warned(Folder::new().put("m", zeroed(file.clone(), pruned)), &[]);
    }
    // A torrent's piece, and one of aria2.
    for piece in [256 * KIB, 1024 * KIB] {
        assert_no_model(zeroed(file.clone(), piece..2 * piece), PARTIAL);
    }
}

#[test]
fn an_inspected_model_that_lacks_content_gives_no_byte() {
    let (folder, file) = (Folder::new(), whole());
    assert_eq!(Model::inspect(folder.put("whole", &file)).unwrap().missing_content(), None);
    let path = folder.put("m.gguf", zeroed(file.clone(), file.len() / 2..file.len()));
    let model = Model::inspect(path).unwrap();
    assert!(model.missing_content().unwrap().contains(PARTIAL));
    assert!(model.read(id(0, 0), 0, 0, &mut [0]).is_err());
    let loaded = Store::load(Sim::new(), Arc::new(model), &Config::default());
    assert_refused(loaded, &["m.gguf", PARTIAL]);
}
