//! Plans the removal of what ended jobs left, and of the empty directories above them.

use std::collections::BTreeMap;

use super::Planner;
use super::queue::WorkQueue;
use crate::domain::action::{Action, ActionKind, Repair, Subject};
use crate::domain::ids::CgroupId;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::model::job::{Job, JobState};
use crate::domain::model::node::NodeState;
use crate::domain::model::{MAX_JOBS, Policy, Task};
use crate::domain::outcome::{ActionResult, Outcome};
use crate::domain::roots::CgroupRef;

const REMOVALS_PER_TASK: usize = 256;
const LEAKED: JobState = JobState::Leaked { confirmed: true };

pub struct RemovePlanner {
    pub queue: WorkQueue,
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
    pub fn new(policy: &Policy) -> Self {
        Self {
            queue: WorkQueue::new(Repair::Remove, policy),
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
        let key = result.action.subject.job();
        if self.huge.take_if(|huge| Some(&*huge) == key).is_none() {
            self.queue.busy = false;
        }
        let (changed, key) = (self.queue.record_cleanup(node, result, LEAKED, now), key?);
        let job = node.jobs.get_mut(key)?;
        match (&result.action.kind, &result.outcome) {
            // What is left of the job is a leak like any other.
            (
                ActionKind::RemoveRecreated(_),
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

    pub fn advice(&self, job: &Job, policy: &Policy, now: Time) -> String {
        match policy.daemon_enforces(Repair::Remove) {
            true => format!("the daemon removes it {}", self.queue.when(job, policy, now)),
            false => format!("run `cgsteward clean`, or {}", policy.how_to_enforce(Repair::Remove)),
        }
    }

    fn plan_parents(&mut self, policy: &Policy, actions: &mut Vec<Action>, now: Time) {
        if self.parents_due.is_none_or(|due| due > now) {
            return;
        }
        for (cgroup, parent) in &mut self.parents {
            let room = actions.len() < REMOVALS_PER_TASK;
            if parent.due.take_if(|due| room && *due <= now && self.queue.spend(now)).is_some() {
                actions.extend(policy.schedulers.classify(&cgroup.path).map(|role| Action {
                    subject: Subject::Parent {
                        scheduler: role.scheduler(),
                        cgroup: cgroup.clone(),
                        id: parent.id,
                    },
                    kind: ActionKind::Remove { allowed_by: Repair::Remove },
                    evidence: "it held no job, and a grace period has passed".to_owned(),
                }));
            }
        }
        self.parents_due = self.parents.values().filter_map(|parent| parent.due).min();
    }
}

impl Planner for RemovePlanner {
    fn due(&self, _: &NodeState, now: Time) -> Option<Time> {
        let parents =
            self.parents_due.zip(self.queue.free_at(now)).map(|(due, free)| due.max(free));
        parents.into_iter().chain(self.queue.due(now)).min()
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        let mut actions = Vec::new();
        while actions.len() < REMOVALS_PER_TASK
            && let Some(key) = self.queue.next(now)
        {
            let Some(job) = node.jobs.get_mut(&key).filter(|job| !job.acting) else { continue };
            if job.state(node.policy.grace) != LEAKED {
                node.inspect_at(&key, now);
                continue;
            }
            if job.is_huge() && self.huge.is_some() {
                node.inspect_soon(&key, now);
                continue;
            } else if job.is_huge() && !actions.is_empty() {
                self.queue.waiting.insert(key);
                break;
            }
            job.acting = self.queue.spend(now);
            let recreated = &job.placement().recreated;
            let kind = match job.progress.killed {
                Some(_) => ActionKind::Remove { allowed_by: Repair::Kill },
                None if !recreated.is_empty() && !node.policy.enforce.contains(&Repair::Remove) => {
                    ActionKind::RemoveRecreated(recreated.clone())
                }
                None => ActionKind::Remove { allowed_by: Repair::Remove },
            };
            let evidence = job.evidence(&key, &node.policy);
            actions.push(Action { subject: job.subject(&key), kind, evidence });
            if job.is_huge() {
                self.huge = Some(key);
                return Some(Task::Remove(actions));
            }
        }
        self.plan_parents(&node.policy, &mut actions, now);
        self.queue.busy = !actions.is_empty();
        self.queue.busy.then_some(Task::Remove(actions))
    }

    fn reconfigure(&mut self, node: &mut NodeState, _: Time) {
        self.queue.reconfigure(&node.policy);
        self.parents.clear();
    }
}
