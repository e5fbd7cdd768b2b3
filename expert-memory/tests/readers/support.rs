//! Writers of small files, which share no code with the readers.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    fs,
    io::Write,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use expert_memory::{
    Catalog, Complement, Config as Settings, Expert, ExpertId, ExpertSource, Model, Part, Result,
};
use flate2::{Compression, write::GzEncoder};
use hostpin_backends::sim::Sim;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

pub struct Folder(tempfile::TempDir);

impl Folder {
    /// Under `target`, since the system's temporary folder is often RAM, with no direct reads.
    pub fn new() -> Self {
        let parent = Some(Path::new(env!("CARGO_TARGET_TMPDIR"))).filter(|path| path.is_dir());
        Self(parent.map_or_else(tempfile::tempdir, tempfile::tempdir_in).unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn put(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn id(layer: u32, expert: u32) -> ExpertId {
    ExpertId::new(layer, expert)
}

pub fn catalog(layers: &[u32], experts: u32) -> Catalog {
    let ids = layers.iter().flat_map(|&layer| (0..experts).map(move |expert| id(layer, expert)));
    Catalog::new(ids.map(|id| Expert::new(id, vec![Part::new("w", 1)])).collect()).unwrap()
}

/// The data of the tensor `name`.
pub fn data(name: &str, bytes: usize) -> Vec<u8> {
    let seed = name.bytes().fold(0u64, |sum, byte| sum.wrapping_mul(257).wrapping_add(byte.into()));
    let mut data = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

pub fn read_part(model: &Model, id: ExpertId, part: usize) -> Vec<u8> {
    let mut bytes = vec![0; model.catalog().expert(id).unwrap().parts[part].bytes];
    model.read(id, part, 0, &mut bytes).unwrap();
    bytes
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|it| message.contains(it)), "{words:?} are not all in {message:?}");
    assert!(!message.contains(char::is_control), "{message:?}");
}

/// Opens a model, and checks that a load of it has one warning for each of `expected`, in order.
#[track_caller]
pub fn open_warned(path: impl AsRef<Path>, expected: &[&str]) -> Arc<Model> {
    let model = Arc::new(Model::open(path).unwrap());
    assert_load_warns(model.clone(), &Settings::default(), expected);
    model
}

#[track_caller]
pub fn assert_load_warns(model: Arc<Model>, settings: &Settings, expected: &[&str]) {
    let complement = Complement::load(Sim::new(), model, settings).unwrap();
    let warnings: Vec<_> = complement.report().warnings.iter().map(|it| it.to_string()).collect();
    let are_expected = warnings.iter().zip(expected).all(|(warning, it)| warning.contains(it));
    assert!(are_expected && warnings.len() == expected.len(), "{warnings:#?} for {expected:?}");
    assert!(!warnings.concat().contains(char::is_control), "{warnings:?}");
}

/// Each layer's number, its experts, and the parts of the first.
pub fn geometry(model: &Model) -> Vec<(u32, usize, usize)> {
    model.catalog().layers().map(|it| (it[0].id.layer, it.len(), it[0].parts.len())).collect()
}

/// Tensors whose names have `{L}` for each of `layers` and `{E}` for each of `experts`.
pub fn expand<'a>(
    tensors: &[(&str, &'a [usize])],
    layers: Range<usize>,
    experts: Range<usize>,
) -> Vec<(String, &'a [usize])> {
    let mut all = BTreeMap::new();
    for layer in layers {
        for expert in experts.clone() {
            for (name, shape) in tensors {
                let name = name.replace("{L}", &layer.to_string());
                all.insert(name.replace("{E}", &expert.to_string()), *shape);
            }
        }
    }
    all.into_iter().collect()
}

pub const NUMBERED: &[(&str, &[usize])] = &[
    ("model.layers.{L}.mlp.experts.{E}.up.weight", &[3, 2]),
    ("model.layers.{L}.mlp.experts.{E}.down.weight", &[2, 3]),
];

/// A safetensors file of experts that have two tensors each.
pub fn numbered(layers: Range<usize>, experts: Range<usize>) -> Vec<u8> {
    safetensors(&expand(NUMBERED, layers, experts))
}

/// Opens `bytes` as a model, and expects a refusal that names the file.
#[track_caller]
pub fn assert_no_model(bytes: impl AsRef<[u8]>, cause: &str) {
    assert_refused(Model::open(Folder::new().put("the-file", bytes)), &["the-file", cause]);
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(bytes.as_ref()).unwrap();
    gzip.finish().unwrap()
}

pub fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// A safetensors file of F16 tensors.
pub fn safetensors(tensors: &[(impl AsRef<str>, &[usize])]) -> Vec<u8> {
    let (mut header, mut body) = (json!({"__metadata__": {"format": "pt"}}), Vec::new());
    for (name, shape) in tensors {
        let start = body.len();
        body.extend(data(name.as_ref(), 2 * shape.iter().product::<usize>()));
        header[name.as_ref()] =
            json!({"dtype": "F16", "shape": shape, "data_offsets": [start, body.len()]});
    }
    let header = header.to_string().into_bytes();
    [(header.len() as u64).to_le_bytes().into(), header, body].concat()
}

#[derive(Clone, Default)]
pub struct Gguf {
    keys: Vec<Vec<u8>>,
    tensors: Vec<(String, Vec<u64>, u32, Vec<u8>)>,
    alignment: Option<usize>,
}

pub fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl Gguf {
    pub fn key(mut self, name: &str, kind: u32, value: &[u8]) -> Self {
        self.keys.push([&string(name), &words(&[kind]), value].concat());
        self
    }

    /// Names the architecture `arch`, and gives its keys these numbers.
    pub fn declaring(self, numbers: &[(&str, u32)]) -> Self {
        let this = self.key("general.architecture", 8, &string("arch"));
        numbers.iter().fold(this, |it, (key, n)| it.key(&format!("arch.{key}"), 4, &words(&[*n])))
    }

    /// Four experts of one matrix in each of `layers`.
    pub fn experts(self, layers: Range<u32>) -> Self {
        layers
            .fold(self, |it, layer| it.f32(&format!("blk.{layer}.ffn_up_exps.weight"), &[2, 2, 4]))
    }

    pub fn aligned(self, alignment: u32) -> Self {
        let this = Self { alignment: Some(alignment as usize), ..self };
        this.key("general.alignment", 4, &words(&[alignment]))
    }

    pub fn shard(self, number: u16, count: u16) -> Self {
        self.key("split.no", 2, &number.to_le_bytes()).key("split.count", 2, &count.to_le_bytes())
    }

    /// `dimensions` are in the file's order, innermost first.
    pub fn tensor(self, name: &str, dimensions: &[u64], type_id: u32, bytes: usize) -> Self {
        self.tensor_of(name, dimensions, type_id, data(name, bytes))
    }

    pub fn f32(self, name: &str, dimensions: &[u64]) -> Self {
        self.tensor(name, dimensions, 0, 4 * dimensions.iter().product::<u64>() as usize)
    }

    pub fn tensor_of(mut self, name: &str, dimensions: &[u64], id: u32, data: Vec<u8>) -> Self {
        self.tensors.push((name.into(), dimensions.into(), id, data));
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let pad = |bytes: &mut Vec<u8>| {
            bytes.resize(bytes.len().next_multiple_of(self.alignment.unwrap_or(32).max(1)), 0);
        };
        let counts = words(&[3, self.tensors.len() as u32, 0, self.keys.len() as u32, 0]);
        let (mut file, mut body) = ([b"GGUF".into(), counts, self.keys.concat()].concat(), vec![]);
        for (name, dimensions, type_id, data) in &self.tensors {
            pad(&mut body);
            file.extend([string(name), words(&[dimensions.len() as u32])].concat());
            file.extend(dimensions.iter().flat_map(|length| length.to_le_bytes()));
            file.extend(words(&[*type_id, body.len() as u32, 0]));
            body.extend(data);
        }
        pad(&mut file);
        [file, body].concat()
    }
}

/// An importance matrix with these counts for each layer.
pub fn imatrix(layers: &[(u32, &[f32])]) -> Vec<u8> {
    let mut file = Gguf::default().key("general.type", 8, &string("imatrix"));
    for (layer, counts) in layers {
        let (name, experts) = (format!("blk.{layer}.ffn_down_exps.weight"), counts.len() as u64);
        let counts = counts.iter().flat_map(|count| count.to_le_bytes()).collect();
        file = file.f32(&format!("{name}.in_sum2"), &[5, experts]);
        file = file.tensor_of(&format!("{name}.counts"), &[1, experts], 0, counts);
    }
    file.f32("blk.0.attn_k.weight.counts", &[1]).bytes()
}

pub fn strata_profile(layers: u32, experts: u32, ranked: &[(u32, u32)]) -> Vec<u8> {
    let mut ranks = vec![u32::MAX; (layers * experts) as usize];
    let mut pairs = Vec::new();
    for (rank, (layer, expert)) in ranked.iter().enumerate() {
        ranks[(layer * experts + expert) as usize] = rank as u32;
        pairs.push(layer | expert << 16);
    }
    let header = words(&[1, layers, experts, 2, ranked.len() as u32]);
    [b"STRP".into(), header, words(&pairs), words(&ranks)].concat()
}

pub fn strata_dump(records: &[(u32, &[u32])]) -> Vec<u8> {
    let record = |&(layer, ids): &(u32, &[u32])| {
        let weights = vec![0.5f32.to_bits(); ids.len()];
        words(&[&[layer, ids.len() as u32], ids, &weights].concat())
    };
    records.iter().flat_map(record).collect()
}
