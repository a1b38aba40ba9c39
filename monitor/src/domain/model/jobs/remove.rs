//! Plans the removal of what ended jobs left, and of the empty directories above them.

use std::collections::BTreeMap;

use super::job::{Job, JobState};
use super::queue::WorkQueue;
use super::state::NodeState;
use crate::domain::action::{Action, ActionResult, Operation, Repair};
use crate::domain::ids::{CgroupId, Time};
use crate::domain::job::JobKey;
use crate::domain::model::policy::{MAX_JOBS, Policy};
use crate::domain::model::task::Task;
use crate::domain::outcome::Outcome;
use crate::domain::roots::CgroupRef;

const REMOVALS_PER_TASK: usize = 256;
const LEAKED: JobState = JobState::Leaked { confirmed: true };

pub struct RemovePlanner {
    queue: WorkQueue,
    /// The huge job that is being removed, beside the queue's own task.
    huge: Option<JobKey>,
    /// Directories above jobs that were last seen to hold none.
    parents: BTreeMap<CgroupRef, Parent>,
    /// No parent is due before this.
    parents_due: Option<Time>,
}

struct Parent {
    id: CgroupId,
    /// When to remove it. `None` once that has been tried.
    due: Option<Time>,
}

impl RemovePlanner {
    pub fn new() -> Self {
        Self {
            queue: WorkQueue::new(Repair::Remove),
            huge: None,
            parents: BTreeMap::new(),
            parents_due: None,
        }
    }

    /// Takes a job whose leak has lasted the grace period.
    pub fn consider(&mut self, node: &NodeState, key: &JobKey) {
        if let Some(job) = node.jobs.get(key)
            && job.progress.dry_run_logged != Some(LEAKED)
            && !job.has_unknown_lock(&node.policy.schedulers)
        {
            self.queue.waiting.insert(key.clone());
        }
    }

    pub fn add_parent(&mut self, policy: &Policy, cgroup: CgroupRef, id: CgroupId, seen: Time) {
        if self.parents.len() < MAX_JOBS && self.parents.get(&cgroup).is_none_or(|old| old.id != id)
        {
            let due = seen + policy.grace;
            self.parents.insert(cgroup, Parent { id, due: Some(due) });
            self.parents_due = Some(self.parents_due.map_or(due, |sooner| sooner.min(due)));
        }
    }

    pub fn forget_parent(&mut self, cgroup: &CgroupRef) {
        self.parents.remove(cgroup);
    }

    pub fn on_scan(&mut self, node: &NodeState, empty: BTreeMap<CgroupRef, CgroupId>, now: Time) {
        self.parents.retain(|cgroup, parent| {
            parent.due.is_some() && node.inventory.contains(cgroup.hierarchy, parent.id)
        });
        for (cgroup, id) in empty {
            self.add_parent(&node.policy, cgroup, id, now);
        }
    }

    /// Returns the job if it has to be judged again.
    pub fn on_result<'r>(
        &mut self,
        node: &mut NodeState,
        result: &'r ActionResult,
        now: Time,
    ) -> Option<&'r JobKey> {
        let key = result.action.subject().job();
        if self.huge.take_if(|huge| Some(&*huge) == key).is_none() {
            self.queue.is_busy = false;
        }
        let (changed, key) = (self.queue.record_cleanup(node, result, LEAKED, now), key?);
        let job = node.jobs.get_mut(key)?;
        match (&result.action.operation, &result.outcome) {
            // What is left of the job is a leak like any other.
            (
                Operation::RemoveRecreated { .. },
                Outcome::Done | Outcome::Refused(_) | Outcome::DryRun,
            ) => {
                job.placement_mut().recreated.clear();
                job.progress.dry_run_logged = None;
            }
            // A single pass does not look for new cgroups, so it is done with this job.
            (_, Outcome::Done)
                if node.policy.daemon.is_none()
                    && result.effect.removed_trees == job.trees.len() =>
            {
                node.forget(key);
                return None;
            }
            (_, Outcome::Done) => job.trees.clear(),
            _ => return changed,
        }
        node.inspect_at(key, now);
        None
    }

    pub fn advice(&self, node: &NodeState, job: &Job, now: Time) -> String {
        let policy = &node.policy;
        match policy.daemon_enforces(Repair::Remove) {
            true => format!("the daemon removes it {}", self.queue.when(node, job, now)),
            false => format!("run `cgsteward clean`, or {}", policy.how_to_enforce(Repair::Remove)),
        }
    }

    pub fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        let parents =
            self.parents_due.zip(self.queue.free_at(node, now)).map(|(due, free)| due.max(free));
        parents.into_iter().chain(self.queue.due(node, now)).min()
    }

    pub fn next_task(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        let mut actions = Vec::new();
        while actions.len() < REMOVALS_PER_TASK
            && let Some(key) = self.queue.next(node, now)
        {
            let Some(job) = node.jobs.get(&key).filter(|job| !job.acting) else { continue };
            let is_huge = job.is_huge();
            if job.state(node.policy.grace) != LEAKED {
                node.inspect_at(&key, now);
                continue;
            } else if is_huge && self.huge.is_some() {
                node.inspect_soon(&key, now);
                continue;
            } else if is_huge && !actions.is_empty() {
                self.queue.waiting.insert(key);
                break;
            }
            let action = removal(node, &key, job);
            node.jobs.get_mut(&key)?.acting = true;
            if is_huge {
                self.huge = Some(key);
                return Some(node.act(action, now));
            }
            node.budgets.spend(&action, now);
            actions.push(action);
        }
        self.add_parent_removals(node, &mut actions, now);
        self.queue.is_busy = !actions.is_empty();
        self.queue.is_busy.then_some(Task::Act(actions))
    }

    fn add_parent_removals(&mut self, node: &mut NodeState, actions: &mut Vec<Action>, now: Time) {
        if self.parents_due.is_none_or(|due| due > now) {
            return;
        }
        for (cgroup, parent) in &mut self.parents {
            if actions.len() >= REMOVALS_PER_TASK || self.queue.free_at(node, now) != Some(now) {
                break;
            }
            if parent.due.take_if(|due| *due <= now).is_some()
                && let Some(role) = node.policy.schedulers.classify(&cgroup.path)
            {
                let operation = Operation::RemoveParent {
                    scheduler: role.scheduler(),
                    cgroup: cgroup.clone(),
                    id: parent.id,
                };
                let action =
                    Action::new(operation, "it held no job, and a grace period has passed");
                node.budgets.spend(&action, now);
                actions.push(action);
            }
        }
        self.parents_due = self.parents.values().filter_map(|parent| parent.due).min();
    }

    /// A parent that a dry run has left is found again by the next scan.
    pub fn reconfigure(&mut self) {
        self.parents.clear();
    }
}

fn removal(node: &NodeState, key: &JobKey, job: &Job) -> Action {
    let (target, recreated) = (job.target(key), &job.placement().recreated);
    let operation = if job.progress.killed.is_some() {
        Operation::Remove { job: target, allowed_by: Repair::Kill }
    } else if !recreated.is_empty() && !node.policy.enforce.contains(&Repair::Remove) {
        Operation::RemoveRecreated { job: target, cgroups: recreated.clone() }
    } else {
        Operation::Remove { job: target, allowed_by: Repair::Remove }
    };
    Action::new(operation, job.evidence(key, node))
}
