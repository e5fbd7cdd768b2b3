//! Strata's profile, a ranking with no counts.

use std::{
    collections::BTreeSet,
    io::{self, Read},
};

use crate::{
    Catalog, ExpertId,
    files::refuse,
    input::{self, word},
};

/// Gives the last expert of the ranking a count of 1, and each one before it 1 more.
pub(super) fn read(mut bytes: impl Read, catalog: &Catalog) -> io::Result<Vec<(ExpertId, f64)>> {
    let mut next = || word(&mut bytes);
    let (_magic, version) = (next()?, next()?);
    if version != 1 {
        refuse!("version {version} of Strata's profile is not supported, only 1");
    }
    let (layers, experts, _slots, ranked) = (next()? as usize, next()?, next()?, next()?);

    // The header's layers are either those that have experts or all of the model's.
    let numbers: Vec<_> = input::layer_numbers(catalog).collect();
    let skips_dense = layers == numbers.len();
    let counts_dense = numbers.last().is_some_and(|&last| last as usize + 1 == layers);
    let widest = catalog.layers().map(<[_]>::len).max();
    if !(skips_dense || counts_dense) || widest != Some(experts as usize) {
        let found = format!("the profile has {layers} layers of {experts} experts");
        return Err(input::mismatch(found, catalog));
    }

    // The table of ranks that follows the list says the same again, and some writers omit it.
    let (mut counts, mut seen) = (Vec::new(), BTreeSet::new());
    for count in (1..=ranked).rev() {
        let pair = next()?;
        let (layer, expert) = (pair & 0xffff, pair >> 16);
        let layer = match numbers.get(layer as usize) {
            Some(&number) if skips_dense => number,
            None if skips_dense => refuse!("it ranks layer {layer}, but has only {layers} layers"),
            _ => layer,
        };
        let id = input::known(ExpertId::new(layer, expert), catalog)?;
        if !seen.insert(id) {
            refuse!("it ranks {id} twice");
        }
        counts.push((id, count.into()));
    }
    Ok(counts)
}
