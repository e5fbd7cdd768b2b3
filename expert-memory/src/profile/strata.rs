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
    let may_skip_dense = catalog.layer_counts().contains(&layers);
    let may_count_dense = catalog.layer_counts().any(|it| numbers[it - 1] as usize + 1 == layers);
    let widest = catalog.layers().take(layers).map(<[_]>::len).max();
    if !(may_skip_dense || may_count_dense) || widest != Some(experts as usize) {
        let found = format!("the profile has {layers} layers of {experts} experts");
        return Err(input::mismatch(found, catalog));
    } else if ranked as usize > catalog.experts().len() {
        return Err(input::mismatch(format_args!("it ranks {ranked} experts"), catalog));
    }

    // The table of ranks that follows the list says the same again, and some writers omit it.
    let pairs = (0..ranked).map(|_| next().map(|pair| (pair & 0xffff, pair >> 16)));
    let pairs = pairs.collect::<io::Result<Vec<_>>>()?;
    // With as many draft layers as dense ones both may fit, and then the list shows which is meant.
    let names_dense = pairs.iter().any(|(layer, _)| numbers.binary_search(layer).is_err());
    let skips_dense = may_skip_dense && (names_dense || !may_count_dense);
    let (mut counts, mut seen) = (Vec::new(), BTreeSet::new());
    for ((layer, expert), count) in pairs.into_iter().zip((1..=ranked).rev()) {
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
