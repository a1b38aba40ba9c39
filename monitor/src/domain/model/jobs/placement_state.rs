//! What is known of where one running job's tasks are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::domain::event::{Actor, Event};
use crate::domain::evidence::Process;
use crate::domain::ids::{CgroupId, HierarchyId, ProcessId, Time};
use crate::domain::job::JobKey;
use crate::domain::model::policy::Policy;
use crate::domain::outcome::Outcome;
use crate::domain::path::CgroupPath;
use crate::domain::placement::{Limits, Misplacement, Move, PlacementReport};
use crate::domain::report::{Finding, FindingKind};
use crate::domain::roots::{CgroupRef, Roots};
use crate::domain::text::{count, list};

const MAX_ESCAPES: usize = 4096;
const MAX_RECORDED_CGROUPS: usize = 256;

/// The state starts afresh when a slot gets a new job.
#[derive(Default)]
pub struct PlacementState {
    slot_supervisor: Option<ProcessId>,
    /// When it was last checked, and its supervisor then.
    pub checked: Option<(Time, ProcessId)>,
    escapes: BTreeMap<(ProcessId, HierarchyId), Escape>,
    /// Each fault comes with whether it has lasted long enough to be sure of.
    faults: Vec<(Misplacement, bool)>,
    pub limits: BTreeMap<CgroupRef, Limits>,
    /// In the order of the processes. A map's nodes would take three times the room.
    cpus: Box<[(ProcessId, Arc<[usize]>)]>,
    pub oom_kills: u64,
    /// The cgroups that we made for it, which are ours to remove once it has ended.
    pub recreated: Vec<(CgroupRef, CgroupId)>,
    pub attempts: Reattachments,
}

#[derive(Default)]
pub struct Reattachments {
    pub count: u32,
    pub done: u32,
    /// Whether any attempt has been more than a dry run.
    pub enforced: bool,
    pub not_before: Option<Time>,
    pub last_failure: Option<Box<Outcome>>,
}

/// A task that left its job, and has outlived it.
pub struct EscapedTask {
    pub job: JobKey,
    pub job_id: String,
    pub moved_by: Option<Actor>,
    /// `None` until it has been seen alive, outside the job.
    pub process: Option<Process>,
}

struct Escape {
    time: Time,
    from: CgroupPath,
    by: Actor,
}

impl PlacementState {
    /// In a slot, another supervisor means another job.
    pub fn set_slot_supervisor(&mut self, supervisor: ProcessId) {
        if self.slot_supervisor.replace(supervisor).is_some_and(|last| last != supervisor) {
            *self = Self { slot_supervisor: Some(supervisor), ..Self::default() };
        }
    }

    /// Returns false if too many escapes are recorded already.
    pub fn add_escape(&mut self, task: ProcessId, from: &CgroupPath, event: &Event) -> bool {
        let has_room = self.escapes.len() < MAX_ESCAPES;
        if has_room {
            let escape = Escape { time: event.time, from: from.clone(), by: event.actor.clone() };
            self.escapes.insert((task, event.hierarchy), escape);
        }
        has_room
    }

    pub fn escaped_tasks(&self) -> Vec<ProcessId> {
        self.escapes.keys().map(|(task, _)| *task).collect()
    }

    pub fn add_recreated(&mut self, made: &[(CgroupRef, CgroupId)]) {
        self.recreated.retain(|(old, _)| made.iter().all(|(cgroup, _)| cgroup != old));
        let room = MAX_RECORDED_CGROUPS - self.recreated.len();
        self.recreated.extend(made.iter().take(room).cloned());
    }

    /// The paths that have been seen to be the job's.
    pub fn paths(&self) -> impl Iterator<Item = &CgroupPath> {
        let recorded = self.limits.keys().map(|cgroup| &cgroup.path);
        recorded.chain(self.escapes.values().map(|escape| &escape.from))
    }

    /// Whether another check is needed to confirm a fault, or to find a task that was seen to leave.
    pub fn is_unsettled(&self) -> bool {
        self.faults.iter().any(|(_, sure)| !sure) || self.faults.is_empty() && self.has_escapes()
    }

    fn cpus_of(&self, task: ProcessId) -> Option<Arc<[usize]>> {
        let index = self.cpus.binary_search_by_key(&task, |(process, _)| *process).ok()?;
        Some(self.cpus[index].1.clone()).filter(|cpus| !cpus.is_empty())
    }

    pub fn clear_faults(&mut self) {
        self.faults.clear();
    }

    pub fn has_faults(&self) -> bool {
        !self.faults.is_empty()
    }

    /// Hands over the tasks that are known to be outside the job, which has ended.
    pub fn take_escaped(&mut self, job: &JobKey, job_id: &str) -> BTreeMap<ProcessId, EscapedTask> {
        let unseen = || EscapedTask {
            job: job.clone(),
            job_id: job_id.into(),
            moved_by: None,
            process: None,
        };
        let mut tasks = BTreeMap::new();
        for ((task, _), escape) in &self.escapes {
            tasks.entry(*task).or_insert_with(unseen).moved_by = Some(escape.by.clone());
        }
        let sure = self.faults.iter().any(|(_, sure)| *sure);
        for (Misplacement { process, .. }, _) in self.faults.drain(..).filter(|_| sure) {
            let task = tasks.entry(process.id).or_insert_with(unseen);
            task.process = Some(process);
        }
        tasks
    }

    /// Whether the job has tasks outside its cgroups, or had them before a reattachment.
    pub fn has_lost_tasks(&self) -> bool {
        !self.faults.is_empty() || self.attempts.done > 0
    }

    /// A job whose cgroups were all taken from it is still worth knowing.
    pub fn has_escapes(&self) -> bool {
        !self.escapes.is_empty()
    }

    pub fn update(
        &mut self,
        seen: PlacementReport,
        mut expected: BTreeSet<HierarchyId>,
        own: &BTreeSet<HierarchyId>,
        policy: &Policy,
    ) {
        expected.extend(own.iter().chain(self.limits.keys().map(|cgroup| &cgroup.hierarchy)));
        expected.extend(self.escapes.keys().map(|(_, hierarchy)| hierarchy));
        let earlier: BTreeSet<_> = self.faults.iter().map(|(fault, _)| name(fault)).collect();
        let judge = |mut fault: Misplacement| {
            let escape = self.escapes.get(&name(&fault));
            if let Some(escape) = escape {
                (fault.was_moved, fault.belongs_in) = (true, Some(escape.from.clone()));
            }
            let lasted = fault.process.age_seconds >= policy.grace.as_secs();
            let sure = escape.is_some()
                || lasted && (policy.daemon.is_none() || earlier.contains(&name(&fault)));
            (fault, sure)
        };
        self.faults =
            seen.misplacements(&policy.schedulers, &expected, own).into_iter().map(judge).collect();

        let misplaced: BTreeSet<_> = self.faults.iter().map(|(fault, _)| name(fault)).collect();
        self.escapes.retain(|key, escape| {
            misplaced.contains(key) || escape.time + Duration::from_secs(5) > seen.began
        });
        let outside: BTreeSet<_> =
            misplaced.iter().chain(self.escapes.keys()).map(|(process, _)| *process).collect();
        let earlier = self.cpus.iter().filter(|(process, _)| outside.contains(process)).cloned();
        let settled = seen.tasks.into_iter().filter(|task| !outside.contains(&task.process.id));
        self.cpus = earlier.chain(settled.map(|task| (task.process.id, task.cpus))).collect();
        self.cpus.sort_unstable_by_key(|(process, _)| *process);

        if self.limits.len() + seen.limits.len() > 2 * MAX_RECORDED_CGROUPS {
            self.limits.retain(|cgroup, _| !own.contains(&cgroup.hierarchy));
        }
        self.limits.extend(seen.limits.into_iter().take(MAX_RECORDED_CGROUPS));
        self.oom_kills = self.oom_kills.max(seen.oom_kills);
        self.checked = Some((seen.began, seen.supervisor));
    }

    pub fn findings(&self, key: &JobKey, id: &str, roots: &Roots, advice: &str) -> Vec<Finding> {
        let finding = |(kind, moved)| {
            let faults = self.faults.iter().filter(|(fault, _)| fault.was_moved == moved);
            faults.clone().next()?;
            let evidence = self.evidence(|fault| fault.was_moved == moved, roots);
            Some(Finding {
                job: Some(id.to_owned()),
                provisional: faults.clone().all(|(_, sure)| !sure),
                ..key.scheduler.finding(kind, evidence, advice)
            })
        };
        [(FindingKind::Escaped, true), (FindingKind::PartialAttach, false)]
            .into_iter()
            .filter_map(finding)
            .collect()
    }

    pub fn evidence(&self, wanted: impl Fn(&Misplacement) -> bool, roots: &Roots) -> String {
        let faults = self.faults.iter().map(|(fault, _)| fault).filter(|fault| wanted(fault));
        let tasks: BTreeSet<_> = faults.clone().map(|fault| fault.process.id).collect();
        let hierarchies: BTreeSet<_> =
            faults.clone().map(|fault| roots.label(fault.found.hierarchy)).collect();
        let mut examples: Vec<_> = faults.collect();
        examples.sort_by_key(|fault| !self.escapes.contains_key(&name(fault)));
        let example = |fault: &&Misplacement| {
            let (process, found) = (&fault.process, roots.show(&fault.found));
            match self.escapes.get(&name(fault)) {
                Some(Escape { by, from, .. }) => {
                    format!("{by} moved {process} from {from} to {found}")
                }
                None => format!("{process} is in {found}"),
            }
        };
        let (tasks, hierarchies) =
            (count(tasks.len(), "task", "tasks"), Vec::from_iter(hierarchies).join(" and "));
        let facts = [
            Some(format!(
                "{tasks} outside the job in {hierarchies}: {}",
                list(examples.iter().take(2).map(example), examples.len())
            )),
            (self.attempts.done > 0 && self.attempts.last_failure.is_none()).then(|| {
                format!(
                    "out again after {}, so we back off",
                    count(self.attempts.done as usize, "reattachment", "reattachments")
                )
            }),
            self.attempts
                .last_failure
                .as_ref()
                .and_then(|outcome| outcome.reason())
                .map(|reason| format!("last attempt: {reason}")),
        ];
        facts.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    pub fn moves(&self) -> Vec<Move> {
        let plan = |(fault, _): &(Misplacement, bool)| {
            let to =
                CgroupRef { hierarchy: fault.found.hierarchy, path: fault.belongs_in.clone()? };
            Some(Move {
                process: fault.process.clone(),
                to,
                cpus: self.cpus_of(fault.process.id),
                witnessed: self.escapes.contains_key(&name(fault)),
            })
        };
        // Tasks that are too young to be sure of were forked by the others, and go back with them.
        if !self.faults.iter().any(|(_, is_sure)| *is_sure) {
            return Vec::new();
        }
        self.faults.iter().filter_map(plan).collect()
    }
}

fn name(fault: &Misplacement) -> (ProcessId, HierarchyId) {
    (fault.process.id, fault.found.hierarchy)
}
