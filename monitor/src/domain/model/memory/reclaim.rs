//! Plans where to reclaim the memory that keeps removed memory cgroups alive.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::state::MemoryState;
use crate::domain::action::{Action, Operation, Reclaim, Repair};
use crate::domain::ids::{CgroupId, Time};
use crate::domain::job::JobKey;
use crate::domain::layout::Role;
use crate::domain::memory::{Cause, MemcgReading};
use crate::domain::model::jobs::{JobState, NodeState};
use crate::domain::model::task::Task;
use crate::domain::outcome::Outcome;
use crate::domain::roots::CgroupRef;
use crate::domain::scheduler::Scheduler;
use crate::domain::text::count;

/// Where reclaim has been tried, it is tried again after this, or once enough more have died.
const RETRY_AFTER: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct ReclaimPlanner {
    /// Whether something has changed that could call for a reclaim.
    pub reconsider: bool,
    is_busy: bool,
    tried: BTreeMap<CgroupId, Attempt>,
    /// The targets take turns, so that one that is always busy keeps no other waiting.
    last: Option<CgroupId>,
}

struct Attempt {
    time: Time,
    /// The fewest cgroups that have been dying below the target since.
    fewest_dying: usize,
}

/// A living cgroup in which reclaim could free some dying ones.
pub struct ReclaimTarget {
    pub reclaim: Reclaim,
}

impl ReclaimTarget {
    /// Every target, by the last census.
    pub fn all(node: &NodeState, memory: &MemoryState) -> Vec<Self> {
        let Some(MemcgReading { hierarchy, census: Ok(census), .. }) = &memory.reading else {
            return Vec::new();
        };
        let mut targets = Vec::new();
        for ((path, id), dying) in census.reclaim_targets(&node.policy.memory.subtrees) {
            let role = node.policy.schedulers.classify(&path);
            let is_allocators =
                matches!(role, Some(Role::Base(owner)) if owner.releases_its_jobs());
            let finishes_releases = is_allocators && node.policy.daemon.is_some();
            let Some(root) = node.roots.holding(*hierarchy, &path) else { continue };
            let cgroup = root.cgroup(path);
            let allowed_by = if finishes_releases { None } else { Some(Repair::Reclaim) };
            let reclaim =
                Reclaim { ended: ended_jobs_below(node, &cgroup), cgroup, id, dying, allowed_by };
            targets.push(Self { reclaim });
        }
        targets
    }

    /// For each job, by its scheduler and its name, the targets that would drain one of its dying cgroups.
    pub fn by_job(
        node: &NodeState,
        memory: &MemoryState,
    ) -> BTreeMap<(Scheduler, String), BTreeSet<CgroupId>> {
        let mut jobs = BTreeMap::<_, BTreeSet<_>>::new();
        if let Some(MemcgReading { census: Ok(census), .. }) = &memory.reading {
            for dying in census.dying.iter().filter(|dying| dying.cause != Cause::Tmpfs) {
                if let Some(job) = dying.job_key(&node.policy.schedulers) {
                    jobs.entry((job.scheduler, job.name.to_string()))
                        .or_default()
                        .insert(dying.ancestor.1);
                }
            }
        }
        jobs
    }

    pub fn id(&self) -> CgroupId {
        self.reclaim.id
    }

    /// With `as_part_of`, the action falls under that repair.
    pub fn action(&self, as_part_of: Option<Repair>) -> Action {
        let reclaim =
            Reclaim { allowed_by: as_part_of.or(self.reclaim.allowed_by), ..self.reclaim.clone() };
        let dying = count(reclaim.dying, "dying cgroup", "dying cgroups");
        Action::new(Operation::Reclaim(reclaim), format!("{dying} below it could be freed"))
    }
}

fn ended_jobs_below(node: &NodeState, target: &CgroupRef) -> BTreeSet<JobKey> {
    let is_below = |found: &CgroupRef| {
        found.hierarchy == target.hierarchy && found.path.is_within(&target.path)
    };
    let leaked = node.jobs_in(|state| state == JobState::Leaked { confirmed: true });
    let ended = leaked.filter(|(_, job)| {
        job.trees.iter().any(|tree| is_below(&tree.cgroup))
            && !job.has_unknown_lock(&node.policy.schedulers)
    });
    ended.map(|(key, _)| key.clone()).collect()
}

impl ReclaimPlanner {
    pub fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        let is_wanted =
            self.reconsider && !self.is_busy && node.policy.daemon.is_some() && node.is_scanned();
        if is_wanted { node.budget_free_at(Repair::Reclaim, now) } else { None }
    }

    pub fn next_task(
        &mut self,
        node: &mut NodeState,
        memory: &mut MemoryState,
        now: Time,
    ) -> Option<Task> {
        self.reconsider = false;
        self.tried.retain(|_, attempt| now < attempt.time + RETRY_AFTER);
        let mut targets = ReclaimTarget::all(node, memory);
        let last = targets.iter().position(|target| Some(target.id()) == self.last);
        targets.rotate_left(last.map_or(0, |index| index + 1));
        for target in targets {
            let unfreeable = self.tried.get_mut(&target.id()).map_or(0, |attempt| {
                attempt.fewest_dying = attempt.fewest_dying.min(target.reclaim.dying);
                attempt.fewest_dying
            });
            // A drain comes first, since `reclaim` may not be enforced.
            let action = if memory.drains.take(target.id()) {
                target.action(Some(Repair::Purge))
            } else if target.reclaim.dying > unfreeable + node.policy.memory.reclaim_above {
                self.tried
                    .insert(target.id(), Attempt { time: now, fewest_dying: target.reclaim.dying });
                target.action(None)
            } else {
                continue;
            };
            (self.last, self.is_busy) = (Some(target.id()), true);
            return Some(node.act(action, now));
        }
        None
    }

    pub fn on_result(&mut self, reclaim: &Reclaim, outcome: &Outcome) {
        let was_busy = matches!(outcome, Outcome::Busy(_));
        (self.is_busy, self.reconsider) = (false, !was_busy);
        if was_busy {
            self.tried.remove(&reclaim.id);
        }
    }

    pub fn reconfigure(&mut self) {
        self.tried.clear();
        // The next census can be a long way off.
        self.reconsider = true;
    }
}
