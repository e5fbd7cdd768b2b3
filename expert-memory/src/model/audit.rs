//! Looks for signs that the experts found are not all of the model's.
//!
//! These are warnings and not errors, since an engine that spreads a model over several machines
//! may give each one only its share of the files.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    checkpoint::{Checkpoint, Owner, Reason, Role, Tensor},
    doubt::Doubt,
    matrices::absent_from_all,
    words::{is_attention, is_feed_forward, stem, without_digits},
};
use crate::{Catalog, warning::human};

const COMPLETE_IT: &str = "Put all of the model's files in one folder, and open that.";

pub(super) fn audit(checkpoint: &Checkpoint, catalog: &Catalog) -> Vec<Doubt> {
    let path = checkpoint.path.display();
    let partial = signs_of_a_part(checkpoint, catalog).map(|finding| Doubt {
        message: format!("{path} may be only part of a model: {finding}."),
        remedy: COMPLETE_IT,
    });
    let unserved = [Reason::LooksRouted, Reason::DraftHead].into_iter().filter_map(|reason| {
        let tensors: Vec<_> = left(checkpoint, reason).collect();
        let bytes = tensors.iter().map(|it| it.extent.bytes as u128).sum::<u128>();
        let first = &tensors.first()?.name;
        let (more, bytes) = (and_more(tensors.len(), "tensor"), human(bytes));
        Some(Doubt {
            message: format!("{path} leaves {first}{more} to the engine ({bytes}): {reason}."),
            remedy: "The engine must load those that it needs; `hostpin inspect` lists them.",
        })
    });
    partial.chain(unserved).collect()
}

/// Each sign that the files are only part of a model.
pub(super) fn signs_of_a_part(
    checkpoint: &Checkpoint,
    catalog: &Catalog,
) -> impl Iterator<Item = String> {
    let findings = [
        absent_layers(checkpoint, catalog),
        idle_routers(checkpoint, catalog),
        hollow_layers(checkpoint, catalog),
        absent_experts(checkpoint, catalog),
        absent_parts(checkpoint),
        absent_from_all(checkpoint),
    ];
    findings.into_iter().flatten()
}

fn left(checkpoint: &Checkpoint, reason: Reason) -> impl Iterator<Item = &Tensor> {
    checkpoint.tensors.iter().filter(move |it| matches!(it.role, Role::Left(its) if its == reason))
}

/// What follows the first of `count` things in a message.
fn and_more(count: usize, noun: &str) -> String {
    match count {
        0 | 1 => String::new(),
        2 => format!(" and 1 more {noun}"),
        _ => format!(" and {} more {noun}s", count - 1),
    }
}

/// Layers of which the files hold no tensor at all.
fn absent_layers(checkpoint: &Checkpoint, catalog: &Catalog) -> Option<String> {
    let declared = &checkpoint.declared;
    let layers = checkpoint.tensors.iter().filter_map(|it| it.layer);
    let is_main = |layer: &u32| checkpoint.second_stack.is_none_or(|second| *layer < second);
    let present: BTreeSet<_> = layers.filter(is_main).collect();
    // Files that hold only the experts have nothing of a dense layer.
    let has_attention =
        left(checkpoint, Reason::Dense).any(|it| it.layer.is_some() && is_attention(&it.name));
    let start = match (has_attention, declared.layers) {
        (true, _) => 0,
        (false, None) if checkpoint.shards.len() == 1 => return None,
        (false, _) if declared.experts.is_empty() => catalog.experts()[0].id.layer,
        (false, _) => declared.dense_layers.unwrap_or(0),
    };
    let end = declared.layers.or(present.last().copied())?;
    let first = (start..end).find(|layer| !present.contains(layer))?;
    let absent = (first..end).len() - present.range(first..end).count();
    let finding = format!("there is no tensor of layer {first}{}", and_more(absent, "layer"));
    Some(match declared.layers {
        Some(layers) => format!("{finding}, though {} gives {layers} layers", declared.source),
        None => finding,
    })
}

/// The routers' matrices, by layer.
fn routers(checkpoint: &Checkpoint) -> impl Iterator<Item = (u32, [u64; 2])> {
    left(checkpoint, Reason::Router)
        .filter_map(|it| Some((it.layer?, (*it.shape).try_into().ok()?)))
}

/// Layers that have a router and no experts.
fn idle_routers(checkpoint: &Checkpoint, catalog: &Catalog) -> Option<String> {
    let served: BTreeSet<_> = catalog.layers().map(|it| it[0].id.layer).collect();
    let counts: BTreeSet<_> = catalog.layers().map(|it| it.len() as u64).collect();
    let (busy, idle): (Vec<_>, Vec<_>) = routers(checkpoint).partition(|it| served.contains(&it.0));
    // A dense layer may have a gate too, but not of a router's shape.
    let shapes: BTreeSet<_> = busy.into_iter().map(|(_, shape)| shape).collect();
    let idle = idle.into_iter().filter(|(_, it)| shapes.contains(it) || counts.contains(&it[0]));
    let idle: BTreeSet<_> = idle.map(|(layer, _)| layer).collect();
    let more = and_more(idle.len(), "layer");
    Some(format!("there is a router but no expert in layer {}{more}", idle.first()?))
}

/// Layers that are like those with experts, but have neither these nor a dense block instead.
fn hollow_layers(checkpoint: &Checkpoint, catalog: &Catalog) -> Option<String> {
    let served: BTreeSet<_> = catalog.layers().map(|it| it[0].id.layer).collect();
    let (mut beside_experts, mut others) = (BTreeSet::new(), BTreeMap::<_, BTreeSet<_>>::new());
    for tensor in &checkpoint.tensors {
        let (Some(layer), Role::Left(reason)) = (tensor.layer, &tensor.role) else { continue };
        let name = without_digits(&tensor.name);
        if !served.contains(&layer) {
            others.entry(layer).or_default().insert(name);
        } else if *reason == Reason::Dense && !is_feed_forward_matrix(tensor) {
            beside_experts.insert(name);
        }
    }
    let end = checkpoint.first_draft().unwrap_or(u32::MAX);
    others.retain(|layer, names| {
        served.first() < Some(layer) && *layer < end && names.is_subset(&beside_experts)
    });
    let (first, more) = (others.keys().next()?, and_more(others.len(), "layer"));
    Some(format!("there are neither experts nor a dense block in layer {first}{more}"))
}

fn is_feed_forward_matrix(tensor: &Tensor) -> bool {
    tensor.shape.len() > 1 && is_feed_forward(&tensor.name)
}

/// Layers with fewer experts than their numbers, a router, the configuration or other layers imply.
fn absent_experts(checkpoint: &Checkpoint, catalog: &Catalog) -> Option<String> {
    let declared = &checkpoint.declared;
    let mut shapes = BTreeMap::<_, Vec<_>>::new();
    for (layer, shape) in routers(checkpoint) {
        shapes.entry(layer).or_default().push(shape);
    }
    let sizes: BTreeSet<_> = catalog.layers().map(|it| it.len() as u64).collect();
    let main = catalog.layers().take(*catalog.layer_counts().start());
    let widest = main.map(|it| it.len() as u64).max()?;
    let numbered = checkpoint.tensors.iter().filter_map(Tensor::owner);
    let numbered = numbered.filter(|it| matches!(it, Owner::One(_)));
    let numbered: BTreeSet<_> = numbered.map(Owner::layer).collect();
    let mut findings = catalog.layers().filter_map(|experts| {
        let (count, last) = (experts.len() as u64, experts.last()?.id);
        let shapes = shapes.get(&last.layer).map_or(&[][..], Vec::as_slice);
        // The configuration comes first: some routers also choose experts that have no weights.
        let is_declared = declared.experts.contains(&count);
        // A router may be transposed, unless its rows are another layer's experts.
        let fits = |&[rows, columns]: &[u64; 2]| {
            rows == count || (columns == count && !sizes.contains(&rows))
        };
        let is_confirmed = is_declared || shapes.iter().any(fits);
        // Layers may be pruned unevenly, each with its router.
        let is_pruned = is_confirmed && declared.experts.contains(&widest);
        // bitsandbytes packs a router into one column.
        let rows = shapes.iter().filter(|shape| shape[1] > 1).map(|shape| shape[0]).min();
        let evidence = match (declared.experts.last(), rows) {
            (Some(&given), _) if !is_declared && !is_pruned && given > count => {
                format!("{} gives {given}", declared.source)
            }
            (_, Some(rows)) if !is_confirmed && rows > count => {
                format!("its router chooses among {rows}")
            }
            _ if u64::from(last.expert) >= count => format!("one has the number {}", last.expert),
            // A stack cannot lose experts with a file, but numbered experts can.
            _ if !is_confirmed && count < widest && numbered.contains(&last.layer) => {
                format!("another layer has {widest}")
            }
            _ => return None,
        };
        Some(format!("layer {} has {count} of its experts, but {evidence}", last.layer))
    });
    let first = findings.next()?;
    Some(match findings.count() {
        0 => first,
        more => format!("{first}; {} layers are short in all", more + 1),
    })
}

/// The tensors of one owner.
#[derive(Default)]
struct Parts<'a> {
    /// Each with its type, since experts that are quantised differently have other scales.
    typed: BTreeSet<(&'a str, &'a str)>,
    /// Without `.weight`, `.scales` and the like.
    matrices: BTreeSet<&'a str>,
}

impl<'a> Parts<'a> {
    /// One of `other`'s tensors, if these are some of them and nothing else.
    fn lack(&self, other: &Self) -> Option<&'a str> {
        if self.typed.is_subset(&other.typed) {
            other.typed.difference(&self.typed).next().map(|(part, _)| *part)
        } else if self.matrices.is_subset(&other.matrices) {
            other.matrices.difference(&self.matrices).next().copied()
        } else {
            None
        }
    }
}

/// Experts that lack a tensor which others have.
fn absent_parts(checkpoint: &Checkpoint) -> Option<String> {
    let mut owners = BTreeMap::<Owner, Parts>::new();
    for tensor in &checkpoint.tensors {
        if let Role::Routed { owner, part } = &tensor.role {
            let parts = owners.entry(*owner).or_default();
            parts.typed.insert((part, &tensor.dtype));
            parts.matrices.insert(stem(part));
        }
    }
    let size = |parts: &Parts| (parts.matrices.len(), parts.typed.len());
    let mut fullest = BTreeMap::<u32, &Parts>::new();
    for (owner, parts) in &owners {
        let best = fullest.entry(owner.layer()).or_insert(parts);
        if size(parts) > size(best) {
            *best = parts;
        }
    }
    let fullest_of_all = *fullest.values().max_by_key(|parts| size(parts))?;
    owners.iter().find_map(|(owner, parts)| {
        let part = parts.lack(fullest[&owner.layer()]).or_else(|| parts.lack(fullest_of_all))?;
        Some(match owner {
            Owner::One(id) => format!("{id} lacks {part}, which other experts have"),
            Owner::Fused(layer) => format!("layer {layer} lacks {part}, which other layers have"),
        })
    })
}
