//! Turning what a placer did into a report, with a warning for every downgrade.

use std::time::Instant;

use hostpin_hal::os;

use super::placer::Placer;
use crate::{
    RamReport, Report, Stop, Tiers, Warning, WarningKind, inventory::Inventory, warning::human,
};

impl Placer<'_> {
    /// Gives the reserve back and reports on a load that ended with `tiers`.
    pub fn finish(
        self,
        inventory: &Inventory,
        tiers: Tiers,
        mut warnings: Vec<Warning>,
        started: Instant,
    ) -> Report {
        let (history, policy) = (self.history, self.pinner.policy.clone());
        drop(self.pinner);
        let Tiers { pinned, locked, pageable, file, .. } = tiers;
        let unpinned = locked.experts + pageable.experts;
        let mut warn = |kind, message, remedy| warnings.push(Warning::raise(kind, message, remedy));
        if unpinned > 0 {
            let in_ram = pinned.bytes + locked.bytes + pageable.bytes;
            let message = format!(
                "The driver pinned {} of {}, so {unpinned} experts cross through the stager, \
                 which is slower and takes CPU time.",
                human(pinned.bytes),
                human(in_ram),
            );
            warn(WarningKind::PinRefused, message, policy.remedy);
        }
        if let Some(error) = history.lock_error.filter(|_| pageable.experts > 0) {
            let message = format!("{} can be swapped out, because {error}.", human(pageable.bytes));
            warn(WarningKind::LockRefused, message, os::lock_remedy());
        }
        if file.experts > 0 {
            let cause = match history.ram_ran_low {
                true => "available RAM ran low during the load".into(),
                false => format!("the RAM budget is {}", human(history.budget)),
            };
            let message = format!(
                "{} experts ({}) are read from the file at each use, because {cause}.",
                file.experts,
                human(file.bytes),
            );
            let remedy = "Free some RAM, raise the budget or the container's memory limit, \
                          or use a smaller quantisation.";
            warn(WarningKind::OnFile, message, remedy.into());
        }
        let stop = match (unpinned, file.experts) {
            (0, 0) => Stop::Complete,
            (0, _) if history.ram_ran_low => Stop::RamLow,
            (0, _) => Stop::RamBudget,
            _ => Stop::Refused,
        };
        let experts = inventory.ranking();
        Report {
            experts: experts.len(),
            expert_bytes: experts.iter().map(|&index| inventory.expert(index).bytes() as u64).sum(),
            seconds: started.elapsed().as_secs_f64(),
            tiers,
            route: policy.route,
            chunks: history.chunks,
            refusals: history.refusals,
            stop,
            ram: RamReport { budget_bytes: history.budget, ..Default::default() },
            vram: None,
            warnings,
        }
    }
}
