//! What the kernels of one step did.

use std::mem;

use super::layout::Layout;
use crate::kernel::abi::{self, Bank, Step, Target, Uses, values_in};

/// What the kernels of one step did. All of it holds after a fault too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Log {
    /// One for each expert that was named.
    pub lookups: Vec<Lookups>,
    /// The standby slots that no longer hold their experts.
    pub taken: Vec<Taken>,
    /// By bank: the misses that found its standby list used up.
    pub unserved: Vec<usize>,
    /// The bytes of all misses.
    pub sent_bytes: u64,
    /// The first reason why the step's result is wrong.
    pub fault: Option<Fault>,
}

/// How often a step named an expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lookups {
    /// The expert.
    pub expert: usize,
    /// While it had a slot.
    pub hits: u32,
    /// While it had none.
    pub misses: u32,
}

/// A standby slot that was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Taken {
    /// The expert that had it.
    pub victim: usize,
    /// The expert that has it now, unless a fault cut its copy short. It may be an earlier victim.
    pub admitted: Option<usize>,
}

/// Why a step's result is wrong. Every id still got a slot that can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant names its fields")]
pub enum Fault {
    /// The `layer` has no expert `id`.
    BadId { layer: u32, id: i64 },
    /// One call had more distinct `misses` than the ring has `slots`.
    TooManyMisses { misses: usize, slots: usize },
    /// The host did not stage an expert, or not in time.
    NotStaged,
    /// Two calls ran at the same time.
    Overlap,
    /// A kernel ran while no step was open, since the last log.
    Stray,
}

impl Log {
    /// Reads what came back into `image` from a step with so many `targets`, and clears the counts.
    pub(super) fn take(layout: &Layout, image: &mut [u8], targets: usize) -> Self {
        let sections = &layout.sections;
        let expert = |row: u32| layout.expert_in(row).map(|(expert, _)| expert);
        let step: Step = values_in(&mut image[sections.step.clone()])[0];
        let banks: Vec<Bank> = values_in(&mut image[sections.banks.clone()]).to_vec();

        // Few rows are used, and which ones cannot be predicted. So they are found without a
        // branch.
        let uses: &mut [Uses] = values_in(&mut image[sections.uses.clone()]);
        let mut lookups = Vec::new();
        for (first, uses) in (0..).step_by(64).zip(uses.chunks_mut(64)) {
            let is_used = uses.iter().rev().map(|it| u64::from(it.hits | it.misses != 0));
            let mut used = is_used.fold(0, |bits, bit| bits << 1 | bit);
            while used != 0 {
                let Uses { hits, misses } = mem::take(&mut uses[used.trailing_zeros() as usize]);
                let expert = expert(first + used.trailing_zeros());
                lookups.extend(expert.map(|expert| Lookups { expert, hits, misses }));
                used &= used - 1;
            }
        }

        // Calls that overlap may write any standby slot, and note it wrongly or not at all.
        let has_overlap = step.owner != 0 || step.has_overlap != 0;
        let targets: &[Target] = &values_in(&mut image[sections.targets.clone()])[..targets];
        let standby = |bank: &Bank| (bank.ring + bank.ring_len) as usize..bank.victims_end as usize;
        let listed = banks.iter().flat_map(|bank| &targets[standby(bank)]);
        let written = listed.filter(|target| has_overlap || target.admitted != abi::NOT_TAKEN);
        let taken = written.filter_map(|target| {
            let admitted = expert(target.admitted).filter(|_| !has_overlap);
            Some(Taken { victim: expert(target.victim)?, admitted })
        });

        let (layer, value) = (step.fault_layer, step.fault_value);
        let fault = match step.fault {
            _ if has_overlap => Some(Fault::Overlap),
            abi::BAD_ID => Some(Fault::BadId { layer, id: value }),
            abi::TOO_MANY_MISSES => Some(Fault::TooManyMisses {
                misses: value as u32 as usize,
                slots: (value >> 32) as usize,
            }),
            abi::NOT_STAGED => Some(Fault::NotStaged),
            _ => None,
        };
        Self {
            lookups,
            taken: taken.collect(),
            unserved: banks.iter().map(|bank| bank.unserved as usize).collect(),
            sent_bytes: step.sent_bytes,
            fault,
        }
    }
}
