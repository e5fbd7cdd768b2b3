//! Models whose download is not over.
//!
//! `names` and `control` know the downloaders' marks, and `arrived` finds the files.
//! `gguf` or `safetensors` reads the headers that are there, and
//! extrapolates the tensors of those that are not.

mod arrived;
mod control;
mod gguf;
mod names;
mod safetensors;
mod shortfall;

use std::path::Path;

pub(crate) use self::shortfall::Shortfall;
pub(super) use self::{
    control::Control,
    names::{files_for, final_path, without_suffix},
};
use super::{
    checkpoint::{Checkpoint, Format},
    hub,
};
use crate::{
    Result,
    files::{At, fault},
};

/// `None` if `path` shows no unfinished download.
pub(super) fn open(path: &Path) -> Result<Option<(Checkpoint, Shortfall)>> {
    let Some(arrived) = arrived::find(path)? else { return Ok(None) };
    let (checkpoint, shortfall) = match arrived.format {
        Format::Gguf => gguf::open(&arrived)?,
        Format::Safetensors => safetensors::open(&arrived)?,
    };
    let lacks_bytes = shortfall.cut_bytes > 0 || shortfall.extrapolated_bytes > 0;
    Ok((lacks_bytes || arrived.has_unfinished_name()).then_some((checkpoint, shortfall)))
}

/// Refuses a folder where another model is arriving beside the `whole` one.
pub(super) fn refuse_rivals(folder: &Path, whole: &Path) -> Result<()> {
    if !folder.is_dir() {
        return Ok(());
    }
    let files = files_for(folder);
    if files.iter().any(|file| final_path(file) != *file) {
        arrived::find(folder)?;
    }
    // A cache's downloads are for the whole snapshot, so whoever names a folder in it has chosen.
    let here = folder.canonicalize().at(folder)?;
    let is_for_here = |file: &Path| hub::destination(file).is_none_or(|it| it == here);
    // A repository's other safetensors files are the same model again, so only GGUF files count.
    let mut downloads = arrived::nameless(folder, &files).into_iter();
    match downloads.find(|file| is_for_here(file) && gguf::may_be_model(file)) {
        Some(rival) => {
            let (whole, rival) = (whole.display(), rival.display());
            Err(fault!("a second model is arriving; name one: {whole}, {rival}")).at(folder)
        }
        None => Ok(()),
    }
}
