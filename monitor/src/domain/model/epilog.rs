//! What an epilog needs of the model. It acts outside the planners, within their budgets.

use super::Model;
use super::job::Job;
use super::planners::ReclaimPlanner;
use crate::domain::action::{Action, Repair};
use crate::domain::budget::Budget;
use crate::domain::descent::JobInstance;
use crate::domain::epilog::{Epilog, EpilogTargets};
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::outcome::ActionResult;

impl Model {
    pub fn epilog_targets(&self, epilog: &Epilog) -> EpilogTargets {
        let node = &self.node;
        let is_covered = |instance: &JobInstance| match &epilog.id {
            Some(_) => node.descent.facts(instance).is_some_and(|facts| {
                let nodes =
                    facts.controller_nodes(&instance.job, &node.policy.schedulers, &node.roots);
                nodes.is_ok_and(|nodes| epilog.covers(&nodes))
            }),
            None => instance.supervisor != epilog.proof.supervisor,
        };
        let creators = node.descent.creators(|instance| {
            epilog.concerns(instance.job.scheduler, &node.descent.id(instance))
        });
        let descendants = (creators.into_iter().filter(|(instance, _)| is_covered(instance)))
            .map(|(instance, creator)| (instance.clone(), node.descent.id(instance), creator));
        let descendants = Vec::from_iter(descendants);
        // A hook's own slot may already go by the id of the job that is starting.
        let id = |key: &JobKey, job: &Job| match job.supervisor() {
            own @ Some(_) if epilog.id.is_none() && own == epilog.proof.supervisor => {
                let earlier = descendants.iter().filter(|(instance, ..)| instance.job == *key);
                let last = earlier
                    .max_by_key(|(instance, ..)| instance.supervisor.map(|one| one.start_ticks));
                last.map_or_else(|| key.name.to_string(), |(_, id, _)| id.clone())
            }
            _ => job.id(key),
        };
        let jobs =
            node.jobs.iter().filter(|(key, job)| epilog.concerns(key.scheduler, &job.id(key)));
        let cgroups = jobs.map(|(key, job)| (job.target(key), id(key, job))).collect();
        EpilogTargets { cgroups, descendants }
    }

    /// Those that would drain a dying cgroup of its jobs, by the last census.
    pub fn epilog_reclaims(&self, epilog: &Epilog, allowed_by: Repair) -> Vec<Action> {
        let is_wanted = |job: &JobKey| epilog.concerns(job.scheduler, &job.name.to_string());
        ReclaimPlanner::actions_for(&self.node, allowed_by, is_wanted)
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
            Repair::Purge => Some(&mut planners.purge.queue.budget),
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
        if result.action.repair() == Some(Repair::Purge) {
            self.after_purge(result, now);
        }
    }
}
