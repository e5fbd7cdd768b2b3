//! The index of a sharded model, which places each tensor in a file.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::PathBuf,
};

use serde::Deserialize;

use super::header::File;
use crate::{
    Result,
    files::{At, fault, is_printable, refuse},
    model::{limits::MAX_FILES, locate::Split, opened::Opened},
};

pub(in crate::model) struct Index {
    pub path: PathBuf,
    /// The file of each tensor.
    pub map: BTreeMap<String, String>,
    /// Of all tensors, if it says.
    pub total_bytes: Option<u64>,
}

impl Index {
    pub fn read(file: &Opened) -> Result<Self> {
        let (map, total_bytes) = parse(file).at(file.path())?;
        let index = Self { path: file.path().into(), map, total_bytes };
        index.check_names().at(file.path())?;
        Ok(index)
    }

    pub fn files(&self) -> BTreeSet<&str> {
        self.map.values().map(String::as_str).collect()
    }

    pub fn lists(&self, tensor: &str) -> bool {
        self.map.contains_key(tensor)
    }

    /// Whether any of its files is there.
    pub fn has_shards(&self) -> bool {
        self.files().iter().any(|file| self.path.with_file_name(file).exists())
    }

    /// Reads its files, and the other shards of their numbered set. Of a tensor that is in several,
    /// only the copy that the index names is kept.
    pub fn open(&self) -> Result<Vec<File>> {
        let mut listed = BTreeMap::<&str, BTreeSet<&str>>::new();
        for (tensor, file) in &self.map {
            listed.entry(file).or_default().insert(tensor);
        }
        let mut names: BTreeSet<String> = listed.keys().map(|&name| name.into()).collect();
        // A shard that is borrowed from another release is of that release's set.
        let mut sets = BTreeMap::new();
        for (name, tensors) in &listed {
            if let Some(split) = Split::of(name) {
                sets.entry((split.stem, split.count)).or_insert((split, 0)).1 += tensors.len();
            }
        }
        if let Some((split, _)) = sets.into_values().max_by_key(|&(_, tensors)| tensors) {
            let others = split.names(&self.path).into_iter();
            names.extend(others.filter(|name| self.path.with_file_name(name).exists()));
        }
        let (mut files, mut total) = (Vec::new(), 0);
        for name in &names {
            let path = self.path.with_file_name(name);
            let mut file = File::read(Opened::one_of(names.len(), &path)?, &mut total)?;
            file.tensors.retain(|it| self.map.get(&it.name).is_none_or(|place| place == name));
            let mut absent = listed.remove(name.as_str()).unwrap_or_default();
            for tensor in &file.tensors {
                absent.remove(tensor.name.as_str());
            }
            if let Some(name) = absent.first() {
                let cause = fault!("the index places {name} in this shard, which does not hold it");
                return Err(cause).at(&path);
            }
            files.push(file);
        }
        Ok(files)
    }

    fn check_names(&self) -> io::Result<()> {
        let files = self.files();
        if files.len() > MAX_FILES {
            refuse!("the index names {} files; the limit is {MAX_FILES}", files.len());
        }
        // Only the name is judged. A link is the folder owner's doing, as in a download cache.
        let stays_inside = |file: &str| {
            file.split('/').all(|step| !matches!(step, "" | ".."))
                && file.chars().all(|c| is_printable(c) && !matches!(c, '\\' | ':'))
        };
        if let Some(file) = files.into_iter().find(|file| !stays_inside(file)) {
            refuse!(
                "the index names the shard \"{file}\", which is not a plain path inside its folder"
            );
        }
        Ok(())
    }
}

fn parse(file: &Opened) -> io::Result<(BTreeMap<String, String>, Option<u64>)> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
        #[serde(default)]
        metadata: serde_json::Value,
    }
    let Index { weight_map, metadata } = serde_json::from_slice(&file.text()?)
        .map_err(|error| fault!("this is not a safetensors index: {error}"))?;
    Ok((weight_map, metadata["total_size"].as_u64()))
}
