//! Which device gets which layers.

use std::{collections::BTreeMap, ptr, sync::Arc};

use hostpin_hal::{ChunkPolicy, DeviceKind};

use super::Member;
use crate::{Config, Error, Result, inventory::Inventory, store::memory::cache_room};

/// More than any machine has.
const MAX_MEMBERS: usize = 64;
/// A chunk is at most this share of a store, or the first to ask could take all the pins there are.
const CHUNKS: u64 = 64;

/// What one member is to load.
pub(super) struct Share {
    pub layers: Vec<u32>,
    pub config: Config,
    /// The most that its cache and its rings may take of memory that others draw on too.
    pub max_vram: u64,
}

pub(super) fn divide(
    members: &[Member],
    inventory: &Inventory,
    config: &Config,
) -> Result<Vec<Share>> {
    if !(1..=MAX_MEMBERS).contains(&members.len()) {
        let count = members.len();
        return Err(Error::Invalid(format!("a group has 1 to {MAX_MEMBERS} devices, not {count}")));
    }
    let mut bytes = BTreeMap::<u32, u64>::new();
    for &expert in inventory.ranking() {
        *bytes.entry(inventory.layer(expert)).or_default() += inventory.size(expert) as u64;
    }
    let configs = Vec::from_iter(members.iter().map(|member| settings(member, config)));
    let ram_budget = config.ram_budget.unwrap_or(u64::MAX);
    let rooms = members
        .iter()
        .zip(&configs)
        .map(|(it, config)| cache_room(&it.backend, config, ram_budget));
    let rooms = rooms.collect::<Result<Vec<u64>>>()?;
    let on_card_of = |own: usize| {
        (0..members.len()).filter(move |&it| is_same_card(&members[own], &members[it]))
    };

    let given_layers: Option<Vec<_>> = members.iter().map(|it| it.layers.clone()).collect();
    let has_layers = members.iter().any(|member| member.layers.is_some());
    let weights: Option<Vec<f64>> = members.iter().map(|member| member.weight).collect();
    let has_weight = members.iter().any(|member| member.weight.is_some());
    let layers = match given_layers {
        Some(layers) if !has_weight => named(layers, &bytes)?,
        None if !has_layers && has_weight == weights.is_some() => {
            let by_room = |at: usize| {
                let room = rooms[at] / on_card_of(at).count() as u64;
                configs[at].vram_budget.unwrap_or(u64::MAX).min(room).max(1) as f64
            };
            let weights = weights.unwrap_or_else(|| (0..members.len()).map(by_room).collect());
            // Not every token passes a draft's layer, so it does not weigh.
            let catalog = inventory.source().catalog();
            let weighed =
                |(&layer, &bytes)| (layer, if catalog.is_optional(layer) { 0 } else { bytes });
            in_runs(&Vec::from_iter(bytes.iter().map(weighed)), &weights)?
        }
        _ => {
            let rule = "give every device its layers, or every device a weight, or neither";
            return Err(Error::Invalid(rule.into()));
        }
    };

    // One reserve is enough, and the largest.
    let held = |at: usize| layers[at].iter().map(|layer| bytes[layer]).sum::<u64>();
    let reserver =
        (0..members.len()).max_by_key(|&at| (members[at].backend.policy().reserve, held(at)));
    let share = |(at, mut config): (usize, Config)| {
        let ids = inventory.ranking().iter().map(|&expert| inventory.expert(expert).id);
        config.experts =
            Some(ids.filter(|id| layers[at].binary_search(&id.layer).is_ok()).collect());
        config.pin_reserve = if reserver == Some(at) { config.pin_reserve } else { Some(0) };
        if members.len() > 1 {
            let ChunkPolicy { min_chunk, max_chunk, .. } =
                config.policy(members[at].backend.policy());
            config.max_chunk =
                Some((held(at) / CHUNKS).clamp(min_chunk as u64, max_chunk as u64) as usize);
        }
        let part_of = |room: u64, all: u64| (room as f64 * held(at) as f64 / all as f64) as u64;
        let max_vram = match members[at].backend.info().kind {
            DeviceKind::Discrete if on_card_of(at).count() == 1 => u64::MAX,
            DeviceKind::Discrete => part_of(rooms[at], on_card_of(at).map(held).sum()),
            // It is RAM, of which the others need their share.
            _ => part_of(rooms[at], (0..members.len()).map(held).sum()),
        };
        Share { layers: layers[at].clone(), config, max_vram }
    };
    Ok(configs.into_iter().enumerate().map(share).collect())
}

fn settings(member: &Member, config: &Config) -> Config {
    Config {
        vram_budget: member.vram_budget.or(config.vram_budget),
        vram_reserve: member.vram_reserve.unwrap_or(config.vram_reserve),
        ..config.clone()
    }
}

/// Two vendors' runtimes may reach one card.
fn is_same_card(a: &Member, b: &Member) -> bool {
    let pci = a.backend.info().pci;
    ptr::addr_eq(Arc::as_ptr(&a.backend), Arc::as_ptr(&b.backend))
        || pci.is_some() && pci == b.backend.info().pci
}

/// The layers with experts among those that each device was given.
fn named(mut layers: Vec<Vec<u32>>, held: &BTreeMap<u32, u64>) -> Result<Vec<Vec<u32>>> {
    let invalid = |cause: String| Err(Error::Invalid(cause));
    let mut owners = BTreeMap::new();
    for (position, layers) in layers.iter_mut().enumerate() {
        layers.retain(|layer| held.contains_key(layer));
        layers.sort_unstable();
        layers.dedup();
        if layers.is_empty() {
            return invalid(format!("no layer that device {position} is given has experts"));
        }
        for &layer in &*layers {
            if let Some(first) = owners.insert(layer, position) {
                return invalid(format!(
                    "layer {layer} is given to devices {first} and {position}"
                ));
            }
        }
    }
    match held.keys().find(|layer| !owners.contains_key(layer)) {
        Some(layer) => invalid(format!("layer {layer} is given to no device")),
        None => Ok(layers),
    }
}

/// Cuts `layers`, each with its bytes, into runs of about the `weights`. No run is empty.
fn in_runs(layers: &[(u32, u64)], weights: &[f64]) -> Result<Vec<Vec<u32>>> {
    let all_weight: f64 = weights.iter().sum();
    if !weights.iter().all(|&weight| weight > 0.0) || !all_weight.is_finite() {
        return Err(Error::Invalid("each device's weight must be a positive number".into()));
    } else if layers.len() < weights.len() {
        let (layers, devices) = (layers.len(), weights.len());
        let cause = format!("{devices} devices are more than the layers with experts, {layers}");
        return Err(Error::Invalid(cause));
    }
    let all_bytes = layers.iter().map(|&(_, bytes)| bytes as f64).sum::<f64>();
    let (mut rest, mut given, mut due) = (layers, 0.0, 0.0);
    let run = |(position, weight): (usize, &f64)| {
        let later = weights.len() - 1 - position;
        due += all_bytes * (weight / all_weight);
        let mut run = Vec::new();
        // A layer goes to the device that its middle is due to.
        while let [(layer, bytes), others @ ..] = rest
            && others.len() >= later
            && (run.is_empty() || later == 0 || given + *bytes as f64 / 2.0 < due)
        {
            run.push(*layer);
            (rest, given) = (others, given + *bytes as f64);
        }
        run
    };
    Ok(weights.iter().enumerate().map(run).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lengths(bytes: &[u64], weights: &[f64]) -> Vec<usize> {
        let layers = Vec::from_iter((0..).zip(bytes.iter().copied()));
        let runs = in_runs(&layers, weights).unwrap();
        assert!(runs.concat().into_iter().eq(0..bytes.len() as u32));
        runs.iter().map(Vec::len).collect()
    }

    #[test]
    fn runs_follow_the_weights_by_bytes_and_none_is_empty() {
        assert_eq!(lengths(&[5; 48], &[3.0, 1.0]), [36, 12]);
        assert_eq!(lengths(&[5; 48], &[7.0, 30.0, 11.0]), [7, 30, 11]);
        assert_eq!(lengths(&[30, 10, 10, 10], &[1.0, 1.0]), [1, 3]);
        assert_eq!(lengths(&[5; 4], &[1e-9, 1.0, 1e-9]), [1, 2, 1]);
        assert_eq!(lengths(&[5, 5, 0], &[1.0, 1.0]), [1, 2]);
    }
}
