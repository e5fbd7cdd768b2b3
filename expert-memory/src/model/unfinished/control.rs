//! The files in which downloaders record which pieces of a file have arrived.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use serde::Deserialize;

/// No more of a control file is read.
const MAX_BYTES: u64 = 16 << 20;
/// The most parts that are looked for beside one of Ollama's blobs.
const MAX_OLLAMA_PARTS: usize = 4096;

/// Gives the missing bytes from a control file's content and the length of the download.
type Parser = fn(&[u8], u64) -> Option<u64>;

/// What each downloader adds to a file's name for its control file.
const CONTROL_FILES: [(&str, Parser); 3] =
    [(".aria2", aria2), (".lftp-pget-status", lftp), (".st", axel)];

pub(in crate::model) struct Control {
    pub path: PathBuf,
    /// `None` if the control file cannot be read, or describes some other file.
    pub missing_bytes: Option<u64>,
}

impl Control {
    /// The control file of `download`, or of the file that it links to.
    pub fn of(download: &Path) -> Option<Self> {
        let (target, bytes) = (download.canonicalize().ok()?, download.metadata().ok()?.len());
        let beside = |file: &Path| {
            CONTROL_FILES.into_iter().find_map(|(suffix, parse)| {
                let path = with_suffix(file, suffix);
                let missing_bytes = parse(&read(&path)?, bytes);
                Some(Self { path, missing_bytes })
            })
        };
        let own = beside(download).or_else(|| beside(&target)).or_else(|| ollama(&target, bytes));
        own.or_else(|| of_torrent(target.parent()?))
    }
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

fn read(path: &Path) -> Option<Vec<u8>> {
    // Asked first, because opening a pipe waits for its writer.
    let file = path.is_file().then(|| File::open(path))?;
    let mut bytes = Vec::new();
    let read = file.and_then(|it| it.take(MAX_BYTES).read_to_end(&mut bytes));
    Some(read.map_or(Vec::new(), |_| bytes))
}

/// For a torrent of several files, aria2 keeps one control file beside their folder. It does not
/// say which of them the missing pieces belong to.
fn of_torrent(folder: &Path) -> Option<Control> {
    let path = with_suffix(folder, ".aria2");
    let is_finished = aria2_pieces(&read(&path)?).is_some_and(|(_, missing)| missing == 0);
    (!is_finished).then_some(Control { path, missing_bytes: None })
}

fn aria2(control: &[u8], bytes: u64) -> Option<u64> {
    aria2_pieces(control).filter(|&(total, _)| total == bytes).map(|(_, missing)| missing)
}

/// The download's length and its missing bytes, from version 1 of aria2's format.
fn aria2_pieces(mut control: &[u8]) -> Option<(u64, u64)> {
    let mut take = |len: u64| control.split_off(..usize::try_from(len).ok()?);
    let number = |field: &[u8]| field.iter().fold(0u64, |sum, &byte| sum << 8 | u64::from(byte));
    let (version, _extensions, hash_bytes) = (number(take(2)?), take(4)?, number(take(4)?));
    take(hash_bytes)?;
    let (piece, total, _uploaded) = (number(take(4)?), number(take(8)?), take(8)?);
    let bitfield_bytes = number(take(4)?);
    let arrived: u64 = take(bitfield_bytes)?.iter().map(|it| u64::from(it.count_ones())).sum();
    (version == 1 && piece > 0).then(|| (total, total.saturating_sub(arrived * piece)))
}

/// lftp writes the line `size=`, and then `N.pos=` and `N.limit=` for each connection.
fn lftp(control: &[u8], bytes: u64) -> Option<u64> {
    let text = String::from_utf8_lossy(control);
    let values = |key: &'static str| {
        let fields = text.lines().filter_map(|line| line.split_once('='));
        fields.filter(move |it| it.0.ends_with(key)).filter_map(|it| it.1.parse::<u64>().ok())
    };
    let left = values(".pos").zip(values(".limit")).map(|(at, limit)| limit.saturating_sub(at));
    left.reduce(u64::saturating_add).filter(|_| values("size").next() == Some(bytes))
}

/// axel writes the number of connections in 16 bits, and then the bytes that are done.
fn axel(control: &[u8], bytes: u64) -> Option<u64> {
    let (connections, rest) = control.split_first_chunk()?;
    let (done, positions) = rest.split_first_chunk()?;
    // Each connection has its position and, in later versions, its end.
    let connections = usize::from(u16::from_le_bytes(*connections));
    let is_axel = connections > 0 && [8, 16].map(|it| it * connections).contains(&positions.len());
    bytes.checked_sub(u64::from_le_bytes(*done)).filter(|_| is_axel)
}

/// Ollama keeps `BLOB-partial-0`, `BLOB-partial-1` and so on beside `BLOB-partial`.
fn ollama(download: &Path, bytes: u64) -> Option<Control> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Part {
        completed: u64,
    }
    download.to_str().filter(|it| it.ends_with("-partial"))?;
    let path_of = |number| with_suffix(download, &format!("-{number}"));
    let parts = (0..MAX_OLLAMA_PARTS).map_while(|number| read(&path_of(number)));
    let completed = parts.map(|it| Some(serde_json::from_slice::<Part>(&it).ok()?.completed));
    let completed = completed.reduce(|sum, part| sum?.checked_add(part?))?;
    Some(Control {
        path: path_of(0),
        missing_bytes: completed.and_then(|it| bytes.checked_sub(it)),
    })
}
