//! A GGUF model from the headers that have arrived. Missing layers repeat those that are there.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::ErrorKind,
    path::Path,
};

use super::{
    arrived::Arrived,
    shortfall::{Shortfall, needs_header},
};
use crate::{
    Result,
    files::{At, fault},
    model::{
        checkpoint::{Checkpoint, Format, Owner, Role, Tensor},
        gguf::{self, Header},
        hub,
        limits::{MAX_FILES, MAX_LAYERS, MAX_TENSORS},
        locate::{self, Kind},
        opened::Opened,
    },
};

/// The first header has the vocabulary, and no field gives its length.
const FIRST_HEADER: &str = "32 MB";
/// The most tensors outside the layers that a missing shard is taken to have.
const OUTSIDE_LAYERS: u64 = 8;

pub(super) fn open(arrived: &Arrived) -> Result<(Checkpoint, Shortfall)> {
    let shards = headers(arrived)?;
    let path_of = |position: u64| {
        let unnamed = || arrived.folder.join(format!("shard {}", position + 1));
        arrived.shard(position as usize).unwrap_or_else(unnamed)
    };
    let Some((first_file, first)) = shards.get(&0) else {
        return Err(needs_header(&path_of(0), "only it describes the model", FIRST_HEADER));
    };
    let path = arrived.shard(0).or_else(|| hub::final_path(first_file.path()));
    let path = path.unwrap_or_else(|| first_file.path().into());
    let mut checkpoint = Checkpoint::new(&path, Format::Gguf, gguf::declared(first));
    let (all, expected) = (first.split_count.clamp(1, MAX_FILES as u64), first.split_tensors);
    let blocks = first.architecture.as_ref().map(|it| format!("{it}.block_count"));
    let blocks = blocks.and_then(|key| first.integers.get(&key).copied());
    let absent = (0..all).find(|position| !shards.contains_key(position));

    let mut shortfall = Shortfall { path, ..Shortfall::default() };
    for (file, header) in shards.into_values() {
        let end = gguf::add_tensors(&mut checkpoint, &header).at(file.path())?;
        shortfall.cut_bytes =
            shortfall.cut_bytes.saturating_add(file.lacking(end).at(file.path())?);
        checkpoint.shards.push(file.close());
    }
    if let Some(absent) = absent {
        let tensors = &mut checkpoint.tensors;
        let added = blocks.and_then(|blocks| layers(tensors, blocks, &mut shortfall));
        // The count of tensors shows whether the layers that were repeated are whole and typical.
        let count = (tensors.len() + added.as_ref().map_or(0, Vec::len)) as u64;
        let fits = expected.is_none_or(|it| it.abs_diff(count) <= OUTSIDE_LAYERS.max(it / 50));
        let Some(added) = added.filter(|_| fits) else {
            let because = "the other shards do not show what its layers are like";
            return Err(needs_header(&path_of(absent), because, "megabyte"));
        };
        tensors.extend(added);
        // The output matrix has the embedding's shape, unless it is the embedding.
        let named = |name: &str| tensors.iter().find(|it| it.name == name);
        let lacking = u64::from(named("output_norm.weight").is_none());
        if let (None, Some(embedding)) = (named("output.weight"), named("token_embd.weight"))
            && expected.is_some_and(|it| it > count + lacking)
        {
            tensors.push(shortfall.extrapolate(embedding, "output.weight".into()));
        }
        checkpoint.doubts.extend(shortfall.doubt(checkpoint.shards.len(), all as usize));
    }
    Ok((checkpoint, shortfall))
}

/// Whether it is GGUF, and has not said so far that it is a projector or the like.
pub(super) fn may_be_model(path: &Path) -> bool {
    let Ok(file) = Opened::new(path) else { return false };
    let is_other = |it: Header| it.file_type == "mmproj" || gguf::refuse_other_types(&it).is_err();
    matches!(locate::kind(&file), Ok(Kind::Gguf))
        && !Header::read(file.reader()).is_ok_and(is_other)
}

/// The shards whose headers are whole, by position.
fn headers(arrived: &Arrived) -> Result<BTreeMap<u64, (Opened, Header)>> {
    let (mut found, mut failure) = (Vec::new(), None);
    for path in arrived.files() {
        match read(path) {
            Ok((_, header)) if header.file_type == "mmproj" && !arrived.named.contains(path) => {}
            Ok((file, header)) => found.push((path, file, header)),
            Err(error) => drop(failure.get_or_insert(error)),
        }
    }
    let position = |it: &Header| if it.split_count > 1 { it.split_number } else { 0 };
    let firsts = Vec::from_iter(found.iter().filter(|it| position(&it.2) == 0).map(|it| it.0));
    if firsts.len() > 1 {
        if arrived.named.is_empty() {
            let names = Vec::from_iter(firsts.iter().map(|it| it.to_string_lossy())).join(", ");
            let count = firsts.len();
            return Err(fault!("{count} models are arriving; name one: {names}"))
                .at(&arrived.folder);
        }
        // Nothing tells the shards of one quantisation from another's.
        found.retain(|it| arrived.named.contains(it.0));
    }

    let mut shards = BTreeMap::<u64, (Opened, Header)>::new();
    for (path, file, header) in found {
        let set = |it: &Header| (it.split_count, it.split_tensors);
        let position = position(&header);
        let is_foreign = shards.values().next().is_some_and(|it| set(&it.1) != set(&header));
        if !is_foreign && !shards.contains_key(&position) {
            shards.insert(position, (file, header));
        } else if arrived.named.contains(path) {
            return Err(fault!("it does not belong with the other shards")).at(path);
        }
    }
    match failure {
        Some(error) if shards.is_empty() => Err(error),
        _ => Ok(shards),
    }
}

fn read(path: &Path) -> Result<(Opened, Header)> {
    let file = Opened::new(path)?;
    match Header::read(file.reader()) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            let bytes = file.bytes();
            Err(fault!(
                "its header goes on past the {bytes} bytes that have arrived; download at least \
                 its first {FIRST_HEADER}"
            ))
            .at(path)
        }
        header => {
            let header = header.at(path)?;
            gguf::refuse_other_types(&header).at(path)?;
            Ok((file, header))
        }
    }
}

/// The tensors that `blocks` layers lack. `None` if no whole layer with experts is there.
fn layers(tensors: &[Tensor], blocks: u64, shortfall: &mut Shortfall) -> Option<Vec<Tensor>> {
    let mut seen = BTreeMap::<u32, BTreeMap<&str, &Tensor>>::new();
    for tensor in tensors {
        if let Some((layer, rest)) = gguf::split(&tensor.name) {
            seen.entry(layer).or_default().insert(rest, tensor);
        }
    }
    let forms =
        BTreeMap::from_iter(seen.iter().map(|(&n, it)| (n, BTreeSet::from_iter(it.keys()))));
    let first = tensors.iter().filter_map(|it| Some(it.owner()?.layer())).min()?;
    let blocks = Some(blocks).filter(|&it| it <= MAX_LAYERS && forms.len() as u64 <= it)? as u32;
    // A shard may end or begin inside a layer.
    let is_cut = |layer: u32| {
        let mut neighbours = [layer.saturating_sub(1), layer.saturating_add(1)].into_iter();
        let own = &forms[&layer];
        neighbours.any(|it| !forms.contains_key(&it))
            && forms.values().any(|other| own.len() < other.len() && own.is_subset(other))
    };
    let whole =
        Vec::from_iter((first..blocks).take_while(|it| forms.contains_key(it) && !is_cut(*it)));
    // Kinds of layer alternate, and so do types within a kind: repeat as many whole periods as show.
    let repeats =
        |period: &usize| whole.iter().zip(&whole[*period..]).all(|(a, b)| forms[a] == forms[b]);
    let period = (1..=whole.len()).find(repeats)?;
    let cycle = &whole[..whole.len() / period * period];

    let mut added = Vec::new();
    for layer in (first..blocks).filter(|it| !forms.contains_key(it) || is_cut(*it)) {
        for (rest, twin) in &seen[&cycle[(layer - first) as usize % cycle.len()]] {
            if seen.get(&layer).is_some_and(|own| own.contains_key(rest)) {
                continue;
            }
            let mut tensor = shortfall.extrapolate(twin, format!("blk.{layer}.{rest}"));
            tensor.layer = Some(layer);
            if let Role::Routed { owner, .. } = &mut tensor.role {
                let expert = if let Owner::One(id) = owner { Some(id.expert) } else { None };
                *owner = Owner::new(layer, expert);
            }
            added.push(tensor);
        }
        if added.len() > MAX_TENSORS {
            return None;
        }
    }
    Some(added)
}
