//! The evidence about one job, and the judgement that follows from it.

use std::collections::BTreeSet;
use std::sync::LazyLock;
use std::time::Duration;

use super::blocked::BlockedProcesses;
use super::placement_state::PlacementState;
use crate::domain::evidence::{HUGE, InspectTarget, JobSnapshot, JobTarget, Members, Tree};
use crate::domain::ids::{HierarchyId, ProcessId, Time};
use crate::domain::job::JobKey;
use crate::domain::layout::Locking;
use crate::domain::model::agenda::SETTLE;
use crate::domain::model::policy::Policy;
use crate::domain::outcome::Outcome;
use crate::domain::path::CgroupPath;
use crate::domain::placement::Move;
use crate::domain::proof::job_end::Silence;
use crate::domain::scheduler::{Naming, Schedulers, SignOfLife};
use crate::domain::supervisors::Liveness;

/// A job has one path for each scheduler daemon that shares the machine, which is seldom more than one.
const MAX_PATHS: usize = 64;
/// A tree has shrunk if it has lost this many directories. Fewer can come and go all the time.
const MUCH_PROGRESS: usize = 100;
/// This is about fifty times what it costs to inspect a directory.
const INTERVAL_PER_DIRECTORY: Duration = Duration::from_micros(200);
/// On a node that is much slower than that, a huge job still leaves the others most of the time.
const INTERVAL_PER_INSPECTION: u32 = 3;
/// An inspection that was slow may only have been held up, so it puts the next off for no longer.
const MAX_PAUSE: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobState {
    Running,
    Unknown,
    /// No supervisor and no process. It is confirmed once that has lasted the grace period.
    Leaked {
        confirmed: bool,
    },
    /// Processes, and no supervisor.
    Stray {
        confirmed: bool,
    },
}

#[derive(Default)]
pub struct Job {
    /// Where its top directories may be, and when an event last said so.
    paths: Vec<(CgroupPath, Option<Time>)>,
    pub trees: Vec<Tree>,
    /// The latest inspection could not read all of it.
    pub partial: bool,
    pub members: Members,
    pub(super) scheduler_id: Option<String>,
    /// When the latest inspection began, and what it found.
    pub inspected: Option<(Time, Liveness)>,
    /// When the first inspection ended, of those since the last sign of life that found no supervisor.
    pub quiet_since: Option<Time>,
    /// How long the latest inspection took, with the other jobs that it read.
    inspection_time: Duration,
    last_life: Option<Time>,
    last_event: Option<Time>,
    pub progress: Progress,
    /// Most leaks were never seen running, and there can be a great many of them.
    pub placement: Option<Box<PlacementState>>,
    pub blocked: BlockedProcesses,
    /// The job's place in the queue of inspections.
    pub due: Option<Time>,
    /// Whether an action on the job is under way.
    pub acting: bool,
}

/// How far the clean-up of a job has come. Any sign of life voids it.
#[derive(Default)]
pub struct Progress {
    /// Inspections and actions in a row that got nowhere.
    pub retries: u32,
    /// Why the last action did not go through.
    pub last_failure: Option<Box<Outcome>>,
    /// A dry run has said what would be done in this state.
    pub dry_run_logged: Option<JobState>,
    /// When its processes were first and last signalled.
    pub killed: Option<(Time, Time)>,
}

impl Job {
    pub fn state(&self, grace: Duration) -> JobState {
        if matches!(self.inspected, Some((_, Liveness::Supervised(_) | Liveness::Active(_)))) {
            return JobState::Running;
        }
        let Some(silence) = self.silence() else { return JobState::Unknown };
        let confirmed = silence.has_lasted(grace);
        if self.trees.iter().all(Tree::is_empty) {
            JobState::Leaked { confirmed }
        } else {
            JobState::Stray { confirmed }
        }
    }

    /// `None` unless the latest inspection found the job's cgroups, and no sign of life.
    pub fn silence(&self) -> Option<Silence> {
        match (&self.inspected, self.quiet_since) {
            (&Some((last_seen, Liveness::Absent)), Some(since)) if !self.trees.is_empty() => {
                Some(Silence { since, last_seen })
            }
            _ => None,
        }
    }

    pub fn placement(&self) -> &PlacementState {
        static EMPTY: LazyLock<PlacementState> = LazyLock::new(PlacementState::default);
        self.placement.as_deref().unwrap_or(&EMPTY)
    }

    pub fn placement_mut(&mut self) -> &mut PlacementState {
        self.placement.get_or_insert_default()
    }

    /// `time` is that of the event that announced the path, or `None` if an inspection found it.
    pub fn add_path(&mut self, top: &CgroupPath, time: Option<Time>) {
        if let Some((_, announced)) = self.paths.iter_mut().find(|(path, _)| path == top) {
            *announced = time.max(*announced);
        } else if time.is_none() || self.paths.len() < MAX_PATHS {
            self.paths.reserve_exact(1);
            self.paths.push((top.clone(), time));
        }
    }

    pub fn note_change(&mut self, time: Time) {
        self.last_event = self.last_event.max(Some(time));
    }

    pub fn note_life(&mut self, time: Time) {
        self.last_life = self.last_life.max(Some(time));
        self.restart_grace();
    }

    fn restart_grace(&mut self) {
        self.quiet_since = None;
        self.progress = Progress::default();
    }

    pub fn update(&mut self, snapshot: JobSnapshot) {
        let JobSnapshot { job, began, finished, trees, partial, members, liveness, id } = snapshot;
        // Inspections overlap, so a supervisor counts even when a later one has already come in.
        if matches!(liveness, Liveness::Supervised(_) | Liveness::Active(_)) {
            let retries = self.progress.retries;
            self.note_life(began);
            // A fault in reading it has nothing to do with its life, and may last as long.
            self.progress.retries = if partial { retries } else { 0 };
        }
        if self.inspected.as_ref().is_some_and(|(latest, _)| *latest > began) {
            return;
        }

        let known = |tree: &Tree| self.trees.iter().find(|old| same_cgroup(old, tree));
        if trees.iter().all(|tree| known(tree).is_none()) {
            self.scheduler_id = None;
        }
        let newest = |tree: &Tree| tree.contents.map(|contents| contents.newest);
        if trees.iter().any(|tree| known(tree).is_none_or(|old| newest(tree) > newest(old))) {
            self.restart_grace();
        }
        // A huge tree takes many attempts to remove, and those are progress.
        if size(&trees) + MUCH_PROGRESS < size(&self.trees) {
            self.progress.retries = 0;
        }
        if id.is_some() || matches!(liveness, Liveness::Supervised(_)) {
            self.scheduler_id = id;
        }
        match &liveness {
            Liveness::Supervised(supervisor) => {
                if job.scheduler.naming == Naming::Slot {
                    self.placement_mut().set_slot_supervisor(supervisor.process);
                }
            }
            Liveness::Absent if self.last_life.is_none_or(|life| life < began) => {
                self.quiet_since.get_or_insert(finished);
            }
            Liveness::Absent | Liveness::Active(_) | Liveness::Unknown(_) => {}
        }
        self.progress.killed = members.killed.map(|time| (time, time)).or(self.progress.killed);

        // The mkdir tracepoint fires just before the directory becomes visible.
        self.paths.retain_mut(|(_, announced)| {
            announced.take_if(|time| *time + SETTLE <= began);
            partial || announced.is_some()
        });
        (self.partial, self.inspection_time) = (partial, finished.since(began));
        trees.iter().for_each(|tree| self.add_path(&tree.cgroup.path, None));
        (self.trees, self.members, self.inspected) = (trees, members, Some((began, liveness)));
        self.trees.shrink_to_fit();
    }

    /// Whether the latest inspection may have missed what an event has told us.
    pub fn is_stale(&self) -> bool {
        let unseen = |path: &CgroupPath| self.trees.iter().all(|tree| tree.cgroup.path != *path);
        self.inspected.as_ref().is_none_or(|(began, _)| self.last_event >= Some(*began))
            || self.paths.iter().any(|(path, announced)| announced.is_some() && unseen(path))
    }

    /// The least time between inspections that events or retries cause. A user can make a tree
    /// huge and churn it.
    pub fn min_interval(&self) -> Duration {
        let usual = INTERVAL_PER_DIRECTORY * u32::try_from(size(&self.trees)).unwrap_or(u32::MAX);
        match self.is_huge() {
            true => usual.max((self.inspection_time * INTERVAL_PER_INSPECTION).min(MAX_PAUSE)),
            false => usual,
        }
    }

    pub fn is_huge(&self) -> bool {
        size(&self.trees) > HUGE
    }

    /// Whether the job that we knew has ended, according to a snapshot that is not yet applied.
    pub fn is_ended_by(&self, snapshot: &JobSnapshot) -> bool {
        let rules = snapshot.job.scheduler;
        let ended = match &snapshot.liveness {
            Liveness::Supervised(found) => {
                rules.naming == Naming::Slot
                    && self.supervisor().is_some_and(|last| last != found.process)
            }
            Liveness::Absent => !rules.releases_its_jobs(),
            Liveness::Active(_) | Liveness::Unknown(_) => false,
        };
        ended && self.inspected.as_ref().is_none_or(|(began, _)| *began <= snapshot.began)
    }

    /// Whether it could end with neither a cgroup event, nor a change in the supervisors, nor a
    /// word from its scheduler.
    pub fn needs_polling(&self, key: &JobKey) -> bool {
        matches!(key.scheduler.life, SignOfLife::Other(_))
            && !key.scheduler.releases_its_jobs()
            && matches!(self.inspected, Some((_, Liveness::Active(_))))
    }

    pub fn supervisor(&self) -> Option<ProcessId> {
        match &self.inspected {
            Some((_, Liveness::Supervised(supervisor))) => Some(supervisor.process),
            _ => None,
        }
    }

    pub fn grace_ends(&self, policy: &Policy, now: Time) -> Time {
        self.quiet_since.unwrap_or(now) + policy.grace
    }

    /// Whether it is in a layout that is only reported on.
    pub fn has_unknown_lock(&self, schedulers: &Schedulers) -> bool {
        let mut dirs = self.trees.iter().filter_map(|tree| schedulers.job_of(&tree.cgroup.path));
        dirs.any(|dir| dir.lock == Locking::Unknown)
    }

    /// A user can give a directory of their own a job's name, so a name proves nothing.
    pub fn contains_path(&self, path: &CgroupPath) -> bool {
        let tops = self.trees.iter().map(|tree| &tree.cgroup.path);
        tops.chain(self.placement().paths()).any(|top| path.is_within(top))
    }

    pub fn moves(&self) -> Vec<Move> {
        let mut moves = self.placement().moves();
        moves.retain(|task| self.contains_path(&task.to.path));
        moves
    }

    pub fn hierarchies(&self) -> BTreeSet<HierarchyId> {
        self.trees.iter().map(|tree| tree.cgroup.hierarchy).collect()
    }

    pub fn is_gone(&self) -> bool {
        let running = matches!(self.inspected, Some((_, Liveness::Supervised(_))));
        self.paths.is_empty() && !(running && self.placement().has_escapes())
    }

    /// The id that its scheduler's own commands show, where we know it.
    pub fn id(&self, key: &JobKey) -> String {
        self.scheduler_id.clone().unwrap_or_else(|| key.name.to_string())
    }

    /// No event tells of a rename. An old name sorts before its new one, so a directory that is
    /// renamed between the two reads is still found.
    pub fn to_inspect(&self, key: &JobKey) -> InspectTarget {
        let paths = self.paths.iter().map(|(path, _)| path);
        let renamed = paths.clone().filter_map(|path| {
            let suffix = key.scheduler.rename_suffix?.as_bytes();
            let renamed = || CgroupPath::new([path.as_bytes(), suffix].concat());
            (!path.as_bytes().ends_with(suffix)).then(renamed)
        });
        let paths = BTreeSet::from_iter(paths.cloned().chain(renamed)).into_iter().collect();

        InspectTarget { job: key.clone(), paths }
    }

    pub fn target(&self, key: &JobKey) -> JobTarget {
        JobTarget { key: key.clone(), id: self.id(key), trees: self.trees.clone() }
    }
}

fn size(trees: &[Tree]) -> usize {
    trees.iter().filter_map(|tree| Some(tree.contents?.directories)).sum()
}

fn same_cgroup(a: &Tree, b: &Tree) -> bool {
    (a.cgroup.hierarchy, a.id) == (b.cgroup.hierarchy, b.id)
}
