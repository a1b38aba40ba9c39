//! Where a running job's tasks are, against where they should be.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::evidence::{Process, Tree};
use super::ids::{HierarchyId, ProcessId, Time};
use super::job::JobKey;
use super::layout::job_of;
use super::path::CgroupPath;
use super::roots::Place;

/// A scheduler attaches a new task to one hierarchy after another.
const NEWBORN: Duration = Duration::from_secs(2);

/// The control files to write, in order, to give a new cgroup the limits of the old one.
pub type Limits = Vec<(&'static str, String)>;

/// A running job to examine.
#[derive(Clone, Debug)]
pub struct Case {
    pub job: JobKey,
    pub trees: Vec<Tree>,
    /// Tasks that were seen to leave it, which nothing else may tie to it any more.
    pub suspects: Vec<ProcessId>,
}

#[derive(Clone, Debug)]
pub struct Examination {
    pub job: JobKey,
    pub began: Time,
    pub supervisor: ProcessId,
    /// Where a task that was never attached would still be.
    pub inherited: Vec<Place>,
    /// Its members and their kin, without its supervisors.
    pub tasks: Vec<Resident>,
    pub limits: BTreeMap<Place, Limits>,
    pub oom_kills: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resident {
    pub process: Process,
    /// One for each hierarchy.
    pub places: Vec<Place>,
    /// Where in the job its nearest relative is, for a task that is nowhere in it.
    pub family_home: Option<CgroupPath>,
    /// The CPUs of each of its threads. Empty if those differ.
    pub cpus: Vec<usize>,
}

/// One task that is outside its job in one hierarchy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Misplacement {
    pub process: Process,
    pub found: Place,
    /// It looks to have been moved out, rather than never to have been attached.
    pub was_moved: bool,
    /// The path in the job that it belongs at.
    pub home: Option<CgroupPath>,
}

/// One task to put back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Move {
    pub process: Process,
    pub to: Place,
    /// The CPUs that it was bound to when it was last seen in its place.
    pub cpus: Option<Vec<usize>>,
    /// It was seen to leave that very place, which is therefore this job's and no earlier one's.
    pub witnessed: bool,
}

impl Resident {
    fn homes<'a>(&'a self, job: &'a JobKey) -> impl Iterator<Item = &'a Place> {
        self.places
            .iter()
            .filter(move |place| job_of(&place.path).is_some_and(|dir| dir.key == *job))
    }

    /// Its deepest place in the job, which is the one that says most.
    pub fn home(&self, job: &JobKey) -> Option<CgroupPath> {
        self.homes(job)
            .map(|place| &place.path)
            .max_by_key(|path| path.components().count())
            .cloned()
    }
}

impl Examination {
    /// `expected` are the hierarchies that should hold every task, and `own` those with a tree.
    pub fn misplacements(
        &self,
        expected: &BTreeSet<HierarchyId>,
        own: &BTreeSet<HierarchyId>,
    ) -> Vec<Misplacement> {
        let held: BTreeSet<_> = self
            .tasks
            .iter()
            .flat_map(|task| task.homes(&self.job))
            .map(|place| place.hierarchy)
            .collect();
        let mut found = Vec::new();
        for task in &self.tasks {
            let jobs =
                || task.places.iter().map(|place| (place, job_of(&place.path).map(|dir| dir.key)));
            let anothers = jobs().any(|(_, job)| job.is_some_and(|job| job != self.job));
            if anothers || task.process.exiting || task.process.age_seconds < NEWBORN.as_secs() {
                continue;
            }
            for (place, _) in
                jobs().filter(|(place, job)| job.is_none() && expected.contains(&place.hierarchy))
            {
                let deserted = !held.contains(&place.hierarchy);
                found.push(Misplacement {
                    process: task.process.clone(),
                    found: place.clone(),
                    was_moved: own.contains(&place.hierarchy)
                        && (deserted || !self.inherited.contains(place)),
                    home: task.home(&self.job).or_else(|| task.family_home.clone()),
                });
            }
        }
        found
    }
}
