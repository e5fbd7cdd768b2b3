//! Finds the files that have their full length and not all of their content.
//!
//! Many downloaders give a file its length first. Some leave a mark until they are done, in its name
//! or in a control file. Others leave only the zeros.

use std::{collections::BTreeMap, io, path::Path};

use hostpin_hal::os::DataFile;

use super::{
    checkpoint::{Checkpoint, Role, Tensor},
    doubt::Doubt,
    locate::file_name,
    unfinished::{Control, final_path},
    zeros::{self, PAGE, Zeros},
};
use crate::{
    Result,
    files::{At, fault, refuse},
};

/// A model up to this size is read whole, in a few milliseconds.
const SMALL_MODEL_BYTES: u64 = 16 << 20;
/// How often a larger model is probed, over all of its files. Its reads find the other gaps.
const SAMPLES: u64 = 256;

/// Fails if content is missing, as far as a few reads tell. Tells each shard where its weights are,
/// so that its reads go on looking.
pub(super) fn check(checkpoint: &mut Checkpoint) -> Result<()> {
    let by_shard = by_shard(&checkpoint.tensors, checkpoint.shards.len());
    for (shard, tensors) in checkpoint.shards.iter_mut().zip(by_shard) {
        shard.zeros = Zeros::new(&tensors);
        if let Some(Control { path, missing_bytes: Some(missing @ 1..) }) =
            Control::of(shard.path())
        {
            let control = file_name(&path);
            return Err(fault!(
                "this is a partial download: {control} says that {missing} bytes are missing; \
                 finish it, or delete that file if it is from an earlier attempt"
            ))
            .at(shard.path());
        }
    }
    // First, since the search for the edges of a run takes long in a file of nothing but zeros.
    check_layers(checkpoint)?;
    let total = checkpoint.shards.iter().fold(0, |sum: u64, it| sum.saturating_add(it.bytes()));
    for shard in &checkpoint.shards {
        let check = |file: DataFile| {
            let all = 0..shard.bytes();
            if total <= SMALL_MODEL_BYTES {
                return shard.zeros.check_read(&file, 0, &zeros::read(&file, all)?);
            }
            shard.zeros.check_holes(&file)?;
            // Most downloads fill the end last.
            shard.zeros.check_samples(&file, all.end.saturating_sub(1)..all.end, 1)?;
            shard.zeros.check_samples(&file, all, total / SAMPLES)
        };
        DataFile::open(shard.path()).and_then(check).at(shard.path())?;
    }
    Ok(())
}

/// Reads all of each file that has a downloader's mark. Any zeros fail it, since they may be
/// missing content. With none the mark is stale, and gets a warning.
pub(super) fn check_marked(checkpoint: &Checkpoint) -> Result<Vec<Doubt>> {
    let by_shard = by_shard(&checkpoint.tensors, checkpoint.shards.len());
    let mut doubts = Vec::new();
    for (shard, tensors) in checkpoint.shards.iter().zip(by_shard) {
        let path = shard.path();
        let Some(mark) = mark(path) else { continue };
        let check = |file: DataFile| {
            for tensor in tensors {
                if let Some(offset) = zeros::find_any(&file, tensor.extent.range())? {
                    refuse!(
                        "this is a partial download: {mark}, and it has zeros at byte {offset}; \
 finish it, or remove that mark if it is finished"
                    );
                }
            }
            Ok(())
        };
        DataFile::open(path).and_then(check).at(path)?;
        doubts.push(Doubt {
            message: format!(
                "{} may be a partial download: {mark}. It was read whole, and has no gap of zeros.",
                path.display()
            ),
            remedy: "Let the download finish. If it has, give the file its final name and delete \
                     the downloader's control file.",
        });
    }
    Ok(doubts)
}

/// About how many bytes are missing from files that [`check`] has refused.
pub(super) fn estimate_missing(checkpoint: &Checkpoint) -> u64 {
    let samples = (SAMPLES / checkpoint.shards.len() as u64).max(8);
    let missing = checkpoint.shards.iter().map(|shard| {
        let stride = shard.bytes().div_ceil(samples).max(1);
        let by_zeros = || {
            let file = DataFile::open(shard.path()).ok()?;
            let offsets = (0..shard.bytes()).step_by(stride as usize);
            let zeros = offsets.filter(|&it| zeros::is_zero_at(&file, it).unwrap_or(false));
            Some(zeros.count() as u64 * stride)
        };
        Control::of(shard.path()).and_then(|it| it.missing_bytes).or_else(by_zeros).unwrap_or(0)
    });
    missing.fold(0, u64::saturating_add).max(PAGE)
}

/// What says that the file is still being downloaded, without saying how much of it is there.
fn mark(path: &Path) -> Option<String> {
    let target = path.canonicalize().ok().filter(|_| path.is_symlink());
    if [Some(path), target.as_deref()].into_iter().flatten().any(|it| final_path(it) != it) {
        return Some("it has a downloader's temporary name".into());
    }
    let control = Control::of(path).filter(|it| it.missing_bytes.is_none())?;
    Some(format!("the control file {} is beside it", file_name(&control.path)))
}

fn by_shard(tensors: &[Tensor], shards: usize) -> Vec<Vec<&Tensor>> {
    let mut by_shard = vec![Vec::new(); shards];
    for tensor in tensors {
        by_shard[tensor.extent.shard].push(tensor);
    }
    by_shard
}

/// Refuses a matrix that is zeros in every expert of a layer. Pruning leaves some experts.
fn check_layers(checkpoint: &Checkpoint) -> Result<()> {
    let mut matrices = BTreeMap::<_, Vec<_>>::new();
    for tensor in checkpoint.tensors.iter().filter(|it| it.is_weights() && it.extent.bytes > 0) {
        if let Role::Routed { owner, part } = &tensor.role {
            matrices.entry((owner.layer(), part)).or_default().push(tensor);
        }
    }
    'matrices: for ((layer, _), tensors) in matrices {
        let path_of = |tensor: &Tensor| checkpoint.shards[tensor.extent.shard].path();
        for tensor in &tensors {
            let file = DataFile::open(path_of(tensor));
            if file.and_then(|file| has_weights(&file, tensor)).at(path_of(tensor))? {
                continue 'matrices;
            }
        }
        let name = &tensors[0].name;
        return Err(fault!(
            "{name} is zeros, as that matrix is in every expert of layer {layer}; it may be a \
             partial download"
        ))
        .at(path_of(tensors[0]));
    }
    Ok(())
}

/// Whether the first or the middle page of any expert in `tensor` is not zeros.
fn has_weights(file: &DataFile, tensor: &Tensor) -> io::Result<bool> {
    let bytes = tensor.extent.range();
    let half = ((bytes.end - bytes.start) / tensor.experts() / 2).max(PAGE);
    for start in bytes.clone().step_by(half as usize) {
        if !zeros::is_zero(&zeros::read(file, start..bytes.end.min(start + PAGE))?) {
            return Ok(true);
        }
    }
    Ok(false)
}
