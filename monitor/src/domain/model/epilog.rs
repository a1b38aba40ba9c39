//! What an epilog needs of the model. It acts outside the planners, within their budgets.

use std::collections::{BTreeMap, BTreeSet};

use super::Model;
use crate::domain::action::{Action, Repair, Subject};
use crate::domain::budget::Budget;
use crate::domain::epilog::{Epilog, EpilogTargets};
use crate::domain::ids::Time;
use crate::domain::memory::MemcgReading;
use crate::domain::outcome::ActionResult;

impl Model {
    pub fn epilog_targets(&self, epilog: &Epilog) -> EpilogTargets {
        let node = &self.node;
        let jobs = node.jobs.iter();
        let jobs =
            jobs.filter(|(key, job)| key.scheduler == epilog.scheduler && job.id(key) == epilog.id);
        let mut lineages = BTreeMap::<_, BTreeSet<_>>::new();
        for (lineage, origin) in node.descent.iter() {
            if origin.job.scheduler == epilog.scheduler && node.descent.id(origin) == epilog.id {
                lineages.entry(origin).or_default().insert(lineage);
            }
        }
        let descendants = lineages.into_iter().filter_map(|(origin, lineages)| {
            let facts = node.descent.facts(origin)?;
            let nodes = facts.controller_nodes(&origin.job, &node.policy.schedulers, &node.roots);
            epilog.covers(&nodes.ok()?).then_some((origin.job.clone(), facts.user()?, lineages))
        });
        EpilogTargets {
            cgroups: jobs.map(|(key, job)| job.target(key)).collect(),
            descendants: descendants.collect(),
        }
    }

    /// Those that would drain a dying cgroup of the job, by the last census.
    pub fn epilog_reclaims(&self, epilog: &Epilog) -> Vec<Action> {
        let Some(MemcgReading { census: Ok(census), .. }) = self.memory() else {
            return Vec::new();
        };
        let frees_its = |action: &Action| {
            census.dying.iter().any(|dying| {
                matches!(action.subject, Subject::ReclaimTarget { id, .. } if id == dying.ancestor.1)
                    && dying.scheduler == Some(epilog.scheduler.name)
                    && dying.job.as_ref().is_some_and(|name| name.to_string() == epilog.id)
            })
        };
        self.reclaim_actions().filter(frees_its).collect()
    }

    /// False if its budget has no room.
    pub fn spend_on(&mut self, action: &Action, now: Time) -> bool {
        self.budget_of(action).is_some_and(|budget| budget.spend(now))
    }

    fn budget_of(&mut self, action: &Action) -> Option<&mut Budget> {
        let planners = &mut self.planners;
        match action.repair()? {
            Repair::Remove => Some(&mut planners.remove.queue.budget),
            Repair::Kill => Some(&mut planners.kill.queue.budget),
            Repair::KillOrphans => Some(&mut planners.orphans.queue.budget),
            Repair::Reclaim => Some(&mut planners.reclaim.budget),
            Repair::KillOutside | Repair::Reattach => None,
        }
    }

    pub(super) fn on_epilog_result(&mut self, result: &ActionResult, now: Time) {
        if let Some(budget) = self.budget_of(&result.action).filter(|_| !result.uses_budget()) {
            budget.refund();
        }
        self.node.runs.on_result(result, now);
        result.action.subject.job().inspect(|key| self.node.inspect_at(key, now));
        self.planners.processes.request();
    }
}
