//! The evidence about one job, and the judgement that follows from it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::SETTLE;
use super::custody::Custody;
use super::stuck::Blockage;
use crate::domain::action::Subject;
use crate::domain::evidence::{Members, Sighting, Target, Tree};
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::path::CgroupPath;
use crate::domain::supervisors::Supervision;

/// One path for each slurmd that shares the machine, which is seldom more than one.
const MAX_PATHS: usize = 64;
/// In directories. Fewer can come and go all the time, in a tree that its user churns.
const MUCH_PROGRESS: usize = 100;
/// About fifty times what it costs to look at one.
const REST_PER_DIRECTORY: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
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
    paths: BTreeMap<CgroupPath, Option<Time>>,
    pub trees: Vec<Tree>,
    /// The latest look could not read all of it.
    pub partial: bool,
    pub members: Members,
    label: Option<String>,
    /// When the latest look began, and what it found.
    pub look: Option<(Time, Supervision)>,
    /// When the first look ended, of those since the last sign of life that found no supervisor.
    pub quiet_since: Option<Time>,
    last_life: Option<Time>,
    last_event: Option<Time>,
    pub progress: Progress,
    pub custody: Custody,
    pub blockage: Blockage,
    /// Its place in the queue of looks.
    pub due: Option<Time>,
    /// An action on it is under way.
    pub acting: bool,
}

/// How far the clean-up of a job has come. Any sign of life voids it.
#[derive(Default)]
pub struct Progress {
    /// Looks and actions in a row that got nowhere.
    pub setbacks: u32,
    /// Why the last action did not go through.
    pub obstacle: Option<String>,
    /// A dry run has said what would be done in this standing.
    pub reported: Option<Standing>,
    /// When Slurm's controller was last asked, and either nothing or why the job may still be alive.
    pub answer: Option<(Time, Result<(), String>)>,
    /// When its processes were first and last signalled.
    pub killed: Option<(Time, Time)>,
}

impl Job {
    pub fn standing(&self, grace: Duration) -> Standing {
        match (&self.look, self.quiet_since) {
            (Some((_, Supervision::Present(_) | Supervision::Held(_))), _) => Standing::Running,
            (Some((began, Supervision::Absent)), Some(since)) if !self.trees.is_empty() => {
                let confirmed = grace.is_zero() || *began >= since + grace;
                let empty = |tree: &Tree| tree.contents.is_some_and(|contents| !contents.populated);
                if self.trees.iter().all(empty) {
                    Standing::Leaked { confirmed }
                } else {
                    Standing::Stray { confirmed }
                }
            }
            _ => Standing::Unknown,
        }
    }

    pub fn announce(&mut self, top: CgroupPath, time: Time) {
        if self.paths.len() < MAX_PATHS || self.paths.contains_key(&top) {
            let announced = self.paths.entry(top).or_default();
            *announced = Some(time).max(*announced);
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

    pub fn absorb(&mut self, sighting: Sighting) {
        let Sighting { job, began, ended, trees, partial, members, supervision } = sighting;
        // Looks overlap, so a supervisor counts even when a later look has already come in.
        if matches!(supervision, Supervision::Present(_) | Supervision::Held(_)) {
            let setbacks = self.progress.setbacks;
            self.note_life(began);
            // A fault in reading it has nothing to do with its life, and may last as long.
            self.progress.setbacks = if partial { setbacks } else { 0 };
        }
        if self.look.as_ref().is_some_and(|(latest, _)| *latest > began) {
            return;
        }

        let known = |tree: &Tree| self.trees.iter().find(|old| same_cgroup(old, tree));
        if trees.iter().all(|tree| known(tree).is_none()) {
            self.label = None;
        }
        let newest = |tree: &Tree| tree.contents.map(|contents| contents.newest);
        if trees.iter().any(|tree| known(tree).is_none_or(|old| newest(tree) > newest(old))) {
            self.restart_grace();
        }
        // A huge tree takes many turns to remove, and those are progress.
        if size(&trees) + MUCH_PROGRESS < size(&self.trees) {
            self.progress.setbacks = 0;
        }
        match &supervision {
            Supervision::Present(supervisor) => {
                self.label.clone_from(&supervisor.label);
                self.custody.follow(supervisor.process, matches!(job, JobKey::Slot(_)));
            }
            Supervision::Absent if self.last_life.is_none_or(|life| life < began) => {
                self.quiet_since.get_or_insert(ended);
            }
            Supervision::Absent | Supervision::Held(_) | Supervision::Doubtful(_) => {}
        }
        self.progress.killed = members.killed.map(|time| (time, time)).or(self.progress.killed);

        // The mkdir tracepoint fires just before the directory becomes visible.
        self.paths.retain(|_, announced| {
            announced.take_if(|time| *time + SETTLE <= began);
            partial || announced.is_some()
        });
        self.partial = partial;
        for tree in &trees {
            self.paths.entry(tree.place.path.clone()).or_default();
        }
        (self.trees, self.members, self.look) = (trees, members, Some((began, supervision)));
    }

    /// Whether the latest look may have missed what an event has told us.
    pub fn is_stale(&self) -> bool {
        let unseen = |path: &CgroupPath| self.trees.iter().all(|tree| tree.place.path != *path);
        self.look.as_ref().is_none_or(|(began, _)| self.last_event >= Some(*began))
            || self.paths.iter().any(|(path, announced)| announced.is_some() && unseen(path))
    }

    /// The least time between looks that events or setbacks cause. A user can make a tree huge and churn it.
    pub fn rest(&self) -> Duration {
        REST_PER_DIRECTORY * u32::try_from(size(&self.trees)).unwrap_or(u32::MAX)
    }

    pub fn is_gone(&self) -> bool {
        let running = matches!(self.look, Some((_, Supervision::Present(_))));
        self.paths.is_empty() && !(running && self.custody.has_escapes())
    }

    /// The id that its scheduler's own commands show, where we know it.
    pub fn id(&self, key: &JobKey) -> String {
        self.label.clone().unwrap_or_else(|| key.to_string())
    }

    pub fn target(&self, key: &JobKey) -> Target {
        Target { job: key.clone(), paths: self.paths.keys().cloned().collect() }
    }

    pub fn subject(&self, key: &JobKey) -> Subject {
        Subject::Job { key: key.clone(), id: self.id(key), trees: self.trees.clone() }
    }
}

fn size(trees: &[Tree]) -> usize {
    trees.iter().filter_map(|tree| Some(tree.contents?.directories)).sum()
}

fn same_cgroup(a: &Tree, b: &Tree) -> bool {
    (a.place.hierarchy, a.id) == (b.place.hierarchy, b.id)
}
