//! The most tokens a second that the link and the disk allow. The arithmetic comes on top.

use anyhow::Result;
use expert_memory::{Config, Member, Outline, Rehearsal, Report, Stats, Trace};
use hostpin_hal::threads;
use serde::Serialize;

use super::{computer, rates::Rates};
use crate::terminal::{self, Counting};

/// The caches on the curve beside the planned one, in sixteenths of the experts.
const SIXTEENTHS: [u64; 6] = [1, 2, 4, 6, 8, 12];

/// What holds for any routing.
#[derive(Serialize)]
pub struct Token {
    pub experts_per_layer: u32,
    /// Of the experts that one token uses.
    pub bytes: u64,
    /// If none of them is cached, and if all are read from the disk.
    pub link_allows_uncached: f64,
    pub disk_allows_uncached: f64,
}

impl Token {
    pub fn new(outline: &Outline, rates: Rates) -> Option<Self> {
        let experts_per_layer = outline.experts_per_token().filter(|&count| count > 0)?;
        let catalog = outline.catalog();
        let layers = catalog.layers().filter(|layer| !catalog.is_draft(layer[0].id.layer));
        let bytes = layers.map(|layer| {
            let all: u64 = layer.iter().map(|expert| expert.bytes() as u64).sum();
            all / layer.len() as u64 * u64::from(experts_per_layer).min(layer.len() as u64)
        });
        let bytes: u64 = bytes.sum();
        Some(Self {
            experts_per_layer,
            bytes,
            link_allows_uncached: rates.link.bytes_per_second / bytes as f64,
            disk_allows_uncached: rates.disk.bytes_per_second / bytes as f64,
        })
    }
}

/// A trace on a cache of one size.
#[derive(Clone, Serialize)]
pub struct Point {
    pub cache_bytes: u64,
    pub planned: bool,
    pub lookups: u64,
    pub hits: u64,
    /// Over the busiest link.
    pub link_bytes_per_token: u64,
    pub disk_bytes_per_token: u64,
    /// Missing where nothing crosses.
    pub max_tokens_per_second: Option<f64>,
    pub limited_by: Option<&'static str>,
}

/// Plays `trace` on the `planned` stores, and on caches of other sizes with the same RAM budget.
pub fn curve(
    planned: &Rehearsal,
    outline: &Outline,
    config: &Config,
    trace: &Trace,
    rates: Rates,
) -> Result<Vec<Point>> {
    let Report { ram, expert_bytes, .. } = planned.report().total;
    let steps = (SIXTEENTHS.len() + 1) * trace.tokens().len();
    let bar = terminal::progress("Planning", Counting::Steps, steps as u64)?;
    let play =
        |rehearsal: &Rehearsal| Point::new(rehearsal, trace, rates, |tokens| bar.inc(tokens));
    let point = |sixteenths: Option<u64>| {
        let Some(sixteenths) = sixteenths else {
            return Ok(Point { planned: true, ..play(planned)? });
        };
        let mut config = config.clone();
        config.vram_budget = Some(expert_bytes / 16 * sixteenths);
        config.ram_budget = Some(ram.budget_bytes);
        (config.require_pinned, config.vram_reserve) = (false, 0);
        play(&Rehearsal::load(&[Member::new(computer::unlimited())], outline, &config)?)
    };
    let sizes = [None].into_iter().chain(SIXTEENTHS.map(Some));
    let mut points = threads::try_map(threads::cores(), sizes, point)?;
    points.sort_by_key(|point| point.cache_bytes);
    points.dedup_by_key(|point| point.cache_bytes);
    Ok(points)
}

/// Tokens, and the bytes that they missed.
#[derive(Clone, Default)]
struct Traffic {
    tokens: u64,
    by_link: Vec<u64>,
    from_disk: u64,
}

impl Point {
    fn new(
        rehearsal: &Rehearsal,
        trace: &Trace,
        rates: Rates,
        progress: impl Fn(u64),
    ) -> Result<Self> {
        let report = rehearsal.report();
        // A prompt sends each expert once for many tokens, and says nothing of decoding.
        let has_decoding = trace.passes().any(|tokens| tokens == 1);
        let mut before = vec![Stats::default(); report.devices.len()];
        let mut traffic = Traffic { by_link: vec![0; before.len()], ..Traffic::default() };
        let missed =
            |it: &Stats| it.bytes_from_pinned + it.bytes_from_pageable + it.bytes_from_file;
        rehearsal.replay(trace, |tokens, after| {
            if tokens == 1 || !has_decoding {
                traffic.tokens += tokens as u64;
                for ((link, before), after) in traffic.by_link.iter_mut().zip(&before).zip(after) {
                    *link += missed(after) - missed(before);
                    traffic.from_disk += after.bytes_from_file - before.bytes_from_file;
                }
            }
            before.copy_from_slice(after);
            progress(tokens as u64);
        })?;

        let per_token = |bytes: u64| bytes.div_ceil(traffic.tokens.max(1));
        let link = per_token(traffic.by_link.iter().copied().max().unwrap_or(0));
        let disk = per_token(traffic.from_disk);
        let limits = [("link", link, rates.link), ("disk", disk, rates.disk)].into_iter();
        let limits = limits
            .filter(|it| it.1 > 0)
            .map(|(name, bytes, rate)| (name, rate.bytes_per_second / bytes as f64));
        let (limited_by, max_tokens_per_second) = limits.min_by(|a, b| a.1.total_cmp(&b.1)).unzip();
        Ok(Self {
            cache_bytes: report.total.vram.map_or(0, |vram| vram.cache_bytes),
            planned: false,
            lookups: before.iter().map(|it| it.lookups).sum(),
            hits: before.iter().map(|it| it.hits).sum(),
            link_bytes_per_token: link,
            disk_bytes_per_token: disk,
            max_tokens_per_second,
            limited_by,
        })
    }
}
