//! Plans where to reclaim the memory that keeps removed memory cgroups alive.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Planner;
use crate::domain::action::{Action, ActionKind, Repair, Subject};
use crate::domain::budget::Budget;
use crate::domain::ids::{CgroupId, Time};
use crate::domain::job::JobKey;
use crate::domain::layout::Role;
use crate::domain::memory::{Cause, MemcgReading};
use crate::domain::model::job::JobState;
use crate::domain::model::node::NodeState;
use crate::domain::model::{Policy, Task};
use crate::domain::outcome::{ActionResult, Outcome};
use crate::domain::path::CgroupPath;
use crate::domain::roots::CgroupRef;
use crate::domain::text::count;

/// Where reclaim has been tried, it is tried again after this, or once enough more have died.
const RETRY_AFTER: Duration = Duration::from_mins(10);

pub struct ReclaimPlanner {
    /// Something has changed that could call for it.
    pub reconsider: bool,
    busy: bool,
    pub budget: Budget,
    /// For each target: when it was last tried, and the fewest that have been dying there since.
    tried: BTreeMap<CgroupId, (Time, usize)>,
    /// The targets take turns, so that one that is always busy keeps no other waiting.
    last: Option<CgroupId>,
}

impl ReclaimPlanner {
    pub fn new(policy: &Policy) -> Self {
        let budget = Budget::new(policy.budget(Repair::Reclaim));
        Self { reconsider: false, busy: false, budget, tried: BTreeMap::new(), last: None }
    }

    /// The actions that would drain a dying cgroup of one of these jobs, by the last census.
    pub fn actions_for(
        node: &NodeState,
        repair: Repair,
        is_wanted: impl Fn(&JobKey) -> bool,
    ) -> Vec<Action> {
        let Some(MemcgReading { census: Ok(census), .. }) = &node.memory.reading else {
            return Vec::new();
        };
        let theirs = census.dying.iter().filter(|dying| {
            dying.cause != Cause::Tmpfs
                && dying.job_key(&node.policy.schedulers).is_some_and(|job| is_wanted(&job))
        });
        let targets = BTreeSet::from_iter(theirs.map(|dying| dying.ancestor.1));
        let is_theirs = |action: &Action| target_of(action).is_some_and(|id| targets.contains(&id));
        let actions = Self::actions(node).into_iter().map(|(action, _)| action).filter(is_theirs);
        actions.map(|action| allowed_by(action, repair)).collect()
    }

    pub fn on_result(&mut self, ActionResult { action, outcome, .. }: &ActionResult) {
        (self.busy, self.reconsider) = (false, !matches!(outcome, Outcome::Busy(_)));
        if let (Outcome::Busy(_), Subject::ReclaimTarget { id, .. }) = (outcome, &action.subject) {
            self.tried.remove(id);
        }
    }

    /// An action for each target, with how many dying cgroups it could free.
    pub fn actions(node: &NodeState) -> Vec<(Action, usize)> {
        let Some(MemcgReading { hierarchy, census: Ok(census), .. }) = &node.memory.reading else {
            return Vec::new();
        };
        let action = |((path, id), dying): ((CgroupPath, CgroupId), usize)| {
            let role = node.policy.schedulers.classify(&path);
            let is_allocators =
                matches!(role, Some(Role::Base(owner)) if owner.releases_its_jobs());
            let cgroup = node.roots.holding(*hierarchy, &path)?.cgroup(path);
            let ended =
                jobs_below(node, &cgroup).filter(|(_, ended)| *ended).map(|(key, _)| key.clone());
            let action = Action {
                kind: ActionKind::Reclaim {
                    ended: ended.collect(),
                    allowed_by: Some(Repair::Reclaim)
                        .filter(|_| !is_allocators || node.policy.daemon.is_none()),
                },
                subject: Subject::ReclaimTarget { cgroup, id },
                evidence: format!(
                    "{} below it could be freed",
                    count(dying, "dying cgroup", "dying cgroups")
                ),
            };
            Some((action, dying))
        };
        census
            .reclaim_targets(&node.policy.memory.subtrees)
            .into_iter()
            .filter_map(action)
            .collect()
    }
}

fn target_of(action: &Action) -> Option<CgroupId> {
    match action.subject {
        Subject::ReclaimTarget { id, .. } => Some(id),
        _ => None,
    }
}

fn allowed_by(mut action: Action, repair: Repair) -> Action {
    if let ActionKind::Reclaim { allowed_by, .. } = &mut action.kind {
        *allowed_by = Some(repair);
    }
    action
}

/// Each job there, and whether it has ended.
fn jobs_below<'a>(
    node: &'a NodeState,
    target: &CgroupRef,
) -> impl Iterator<Item = (&'a JobKey, bool)> {
    let is_below = |found: &CgroupRef| {
        found.hierarchy == target.hierarchy && found.path.is_within(&target.path)
    };
    let jobs = node
        .jobs
        .iter()
        .filter(move |(_, job)| job.trees.iter().any(|tree| is_below(&tree.cgroup)));
    jobs.map(|(key, job)| {
        let is_leaked = job.state(node.policy.grace) == JobState::Leaked { confirmed: true };
        (key, is_leaked && !job.has_unknown_lock(&node.policy.schedulers))
    })
}

impl Planner for ReclaimPlanner {
    fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        let wanted = self.reconsider && !self.busy && node.policy.daemon.is_some() && node.scanned;
        self.budget.available_at(now).filter(|_| wanted)
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        self.reconsider = false;
        self.tried.retain(|_, (when, _)| now < *when + RETRY_AFTER);
        let mut actions = Self::actions(node);
        let was_last = |(action, _): &(Action, _)| target_of(action) == self.last;
        let had_their_turn = actions.iter().position(was_last).map_or(0, |index| index + 1);
        actions.rotate_left(had_their_turn);
        for (action, dying) in actions {
            let Some(id) = target_of(&action) else { continue };
            let unfreeable = self.tried.get_mut(&id).map_or(0, |(_, fewest)| {
                *fewest = dying.min(*fewest);
                *fewest
            });
            // A drain comes first, since `reclaim` may not be enforced.
            let action = if node.memory.drains.take(id) {
                allowed_by(action, Repair::Purge)
            } else if dying > unfreeable + node.policy.memory.reclaim_above {
                self.tried.insert(id, (now, dying));
                action
            } else {
                continue;
            };
            self.last = Some(id);
            self.busy = self.budget.spend(now);
            return Some(Task::Reclaim(action));
        }
        None
    }

    fn reconfigure(&mut self, node: &mut NodeState, _: Time) {
        self.budget.per_minute = node.policy.budget(Repair::Reclaim);
        self.tried.clear();
        // The next census can be a long way off.
        self.reconsider = true;
    }
}
