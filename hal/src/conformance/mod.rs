//! One suite for every backend, another crate's too.
//!
//! It takes a few MiB of pinned and device memory and, on a GPU, well under a second.
//!
//! ```
//! # let backend: std::sync::Arc<dyn hostpin_hal::Backend> = hostpin_backends::sim::Sim::new();
//! let report = hostpin_hal::conformance::run(&backend);
//! assert!(report.is_ok(), "{report}");
//! ```

mod copies;
mod kernels;
mod memory;
mod ordering;
mod rig;

use std::{fmt, sync::Arc};

use rig::{Rig, Verdict};
use serde::Serialize;

use crate::Backend;

type Test = fn(&Rig) -> Verdict;

const CHECKS: &[(&str, Test)] = &[
    ("the policy and the device's figures are usable", memory::figures),
    ("pinned chunks are page-aligned and disjoint", memory::pinned_chunks),
    ("registering keeps the bytes and can be undone", memory::registering),
    ("aliases are disjoint", memory::aliases),
    ("device allocations are aligned and disjoint", memory::device_allocations),
    ("an impossible allocation is a refusal and does no harm", memory::refusal),
    ("allocated memory makes the round trip", copies::allocated),
    ("adjacent registered chunks make the round trip", copies::registered),
    ("an engine's writable memory is pinned in place", copies::writable_in_place),
    ("an engine's read-only memory is pinned in place", copies::read_only_in_place),
    ("pageable memory makes the round trip", copies::pageable),
    ("a copy writes only its range", copies::exact_ranges),
    ("every copy of a large batch arrives", copies::large_batch),
    ("zeroing clears exactly its range", copies::zeroing),
    ("a write-back lies between the uploads around it", copies::write_back),
    ("a copy within the device lies between the uploads around it", copies::within_device),
    ("mapped pages come and go at the same addresses", copies::mapped_pages),
    (
        "shared pages are the same at each address, and a filler reads as zeros",
        copies::shared_pages,
    ),
    ("calls on one queue run in order", ordering::one_queue),
    ("a queue waits for another queue's fence", ordering::two_queues),
    ("a queue waits for a fence of another kind", ordering::foreign_fence),
    ("polling ends, and only after the copy", ordering::polling),
    ("many fences can be held, and stay passed", ordering::many_fences),
    ("threads can share a queue", ordering::threads),
    ("a kernel runs between the copies around it", kernels::in_order),
    ("a captured kernel runs at each launch of its graph", kernels::graphs),
    (
        "the resolving kernel serves every kind of miss, and gives up on a silent host",
        kernels::resolving,
    ),
];

/// The outcome of every check, in the order in which they ran.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The checks.
    pub checks: Vec<Check>,
}

/// One promise of the backend traits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// The promise.
    pub name: &'static str,
    /// Whether it was kept.
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// How a check ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase", tag = "outcome", content = "reason")]
#[non_exhaustive]
pub enum Outcome {
    /// The promise was kept.
    Passed,
    /// It was broken in the way given.
    Failed(String),
    /// The backend lacks the optional feature given.
    Skipped(String),
}

/// Runs every check on `backend`.
pub fn run(backend: &Arc<dyn Backend>) -> Report {
    let check = |&(name, test): &(&'static str, Test)| {
        let outcome = Rig::new(backend).and_then(|rig| test(&rig)).err();
        Check { name, outcome: outcome.map_or(Outcome::Passed, |stop| stop.0) }
    };
    Report { checks: CHECKS.iter().map(check).collect() }
}

impl Report {
    /// The checks that failed.
    pub fn failures(&self) -> impl Iterator<Item = &Check> {
        self.checks.iter().filter(|check| matches!(check.outcome, Outcome::Failed(_)))
    }

    /// Whether no check failed. Some may have been skipped.
    pub fn is_ok(&self) -> bool {
        self.failures().next().is_none()
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.outcome {
            Outcome::Passed => write!(f, "passed   {}", self.name),
            Outcome::Failed(reason) => write!(f, "FAILED   {}: {reason}", self.name),
            Outcome::Skipped(reason) => write!(f, "skipped  {}: {reason}", self.name),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.checks.iter().try_for_each(|check| writeln!(f, "{check}"))
    }
}
