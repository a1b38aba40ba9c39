//! Keeps track of whether running jobs still hold their tasks, and plans to put them back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::escapees::Escapee;
use super::job::{Job, Standing};
use super::plan::Lane;
use super::{Model, Policy, SETTLE, Task};
use crate::domain::action::{Action, ActionResult, Deed, Outcome};
use crate::domain::event::{Actor, Change, Event};
use crate::domain::ids::{CgroupId, HierarchyId, ProcessId, Time};
use crate::domain::job::{JobKey, Scheduler};
use crate::domain::layout::job_of;
use crate::domain::path::CgroupPath;
use crate::domain::placement::{Case, Examination, Limits, Misplacement, Move};
use crate::domain::report::{Finding, Kind};
use crate::domain::roots::{Place, Roots};
use crate::domain::supervisors::Supervision;
use crate::domain::text::{count, list};

const MAX_ESCAPES: usize = 4096;
const MAX_RECORDED_CGROUPS: usize = 256;
/// The wait before a second reattachment, which doubles with each one after that.
const FIRST_BACK_OFF: Duration = Duration::from_secs(30);
/// A reattachment needs an examination that is no older than this.
const EXAMINATION_LIFETIME: Duration = Duration::from_secs(10);

/// What is known of one running job's tasks. It starts afresh when a slot gets a new job.
#[derive(Default)]
pub struct Custody {
    starter: Option<ProcessId>,
    examined: Option<(Time, ProcessId)>,
    escapes: BTreeMap<(ProcessId, HierarchyId), Escape>,
    /// Each with whether it has lasted long enough to be sure of.
    faults: Vec<(Misplacement, bool)>,
    limits: BTreeMap<Place, Limits>,
    cpus: BTreeMap<ProcessId, Vec<usize>>,
    pub oom_kills: u64,
    /// A reattachment has been more than a dry run.
    attempted: bool,
    /// The cgroups that we made for it, which are ours to remove once it has ended.
    pub made: Vec<(Place, CgroupId)>,
    reattached: u32,
    attempts: u32,
    not_before: Option<Time>,
    obstacle: Option<String>,
}

struct Escape {
    time: Time,
    from: CgroupPath,
    by: Actor,
}

pub struct Examiner {
    due: BTreeMap<JobKey, Time>,
    next: Option<Time>,
    began: Option<Time>,
    /// Keeps examinations, which read all of /proc, to a twentieth of the time.
    not_before: Time,
    pub reattachments: Lane,
}

impl Examiner {
    pub fn new(policy: &Policy, now: Time) -> Self {
        let reattachments = Lane::new(policy.watch.map(|watch| watch.reattachments_per_minute));
        Self { due: BTreeMap::new(), next: None, began: None, not_before: now, reattachments }
    }

    pub fn examine_at(&mut self, policy: &Policy, key: &JobKey, at: Time) {
        if policy.watch.is_some() {
            let due = self.due.entry(key.clone()).or_insert(at);
            *due = at.min(*due);
            self.next = Some(self.next.map_or(at, |next| next.min(at)));
        }
    }

    /// Examines a job once the step that is starting has had time to do so.
    pub fn examine_soon(&mut self, policy: &Policy, key: &JobKey, now: Time) {
        self.examine_at(
            policy,
            key,
            now + policy.grace.clamp(Duration::from_secs(2), Duration::from_secs(10)),
        );
    }

    pub fn due(&self) -> Option<Time> {
        self.next.filter(|_| self.began.is_none()).map(|next| next.max(self.not_before))
    }
}

impl Custody {
    /// A slot has one starter for each job. A Slurm job's steps come and go.
    pub fn follow(&mut self, supervisor: ProcessId, is_slot: bool) {
        if is_slot && self.starter.replace(supervisor).is_some_and(|last| last != supervisor) {
            *self = Self { starter: Some(supervisor), ..Self::default() };
        }
    }

    pub fn forget_dry_runs(&mut self) {
        if !self.attempted {
            (self.attempts, self.not_before) = (0, None);
        }
    }

    pub fn has_faults(&self) -> bool {
        !self.faults.is_empty()
    }

    /// Hands over the tasks that are known to be outside the job, which has ended.
    pub fn take_escapees(&mut self, job: &JobKey, job_id: &str) -> BTreeMap<ProcessId, Escapee> {
        let unseen =
            || Escapee { job: job.clone(), job_id: job_id.into(), moved_by: None, process: None };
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

    /// Now, or before a reattachment.
    pub fn has_lost_tasks(&self) -> bool {
        !self.faults.is_empty() || self.reattached > 0
    }

    /// A job whose cgroups were all taken from it is still worth knowing.
    pub fn has_escapes(&self) -> bool {
        !self.escapes.is_empty()
    }

    fn absorb(
        &mut self,
        seen: Examination,
        mut expected: BTreeSet<HierarchyId>,
        own: &BTreeSet<HierarchyId>,
        policy: &Policy,
    ) {
        expected.extend(own.iter().chain(self.limits.keys().map(|place| &place.hierarchy)));
        expected.extend(self.escapes.keys().map(|(_, hierarchy)| hierarchy));
        let earlier: BTreeSet<_> = self.faults.iter().map(|(fault, _)| name(fault)).collect();
        let judge = |mut fault: Misplacement| {
            let escape = self.escapes.get(&name(&fault));
            if let Some(escape) = escape {
                (fault.was_moved, fault.home) = (true, Some(escape.from.clone()));
            }
            let lasted = fault.process.age_seconds >= policy.grace.as_secs();
            let sure = escape.is_some()
                || lasted && (policy.watch.is_none() || earlier.contains(&name(&fault)));
            (fault, sure)
        };
        self.faults = seen.misplacements(&expected, own).into_iter().map(judge).collect();

        let misplaced: BTreeSet<_> = self.faults.iter().map(|(fault, _)| name(fault)).collect();
        self.escapes.retain(|key, escape| {
            misplaced.contains(key) || escape.time + Duration::from_secs(5) > seen.began
        });
        let astray: BTreeSet<_> =
            misplaced.iter().chain(self.escapes.keys()).map(|(process, _)| *process).collect();
        self.cpus.retain(|process, _| astray.contains(process));
        let settled = seen.tasks.into_iter().filter(|task| !astray.contains(&task.process.id));
        self.cpus.extend(settled.map(|task| (task.process.id, task.cpus)));

        if self.limits.len() + seen.limits.len() > 2 * MAX_RECORDED_CGROUPS {
            self.limits.retain(|place, _| !own.contains(&place.hierarchy));
        }
        self.limits.extend(seen.limits.into_iter().take(MAX_RECORDED_CGROUPS));
        self.oom_kills = self.oom_kills.max(seen.oom_kills);
        self.examined = Some((seen.began, seen.supervisor));
    }

    pub fn findings(&self, key: &JobKey, id: &str, roots: &Roots, advice: &str) -> Vec<Finding> {
        let finding = |(kind, moved)| {
            let faults = self.faults.iter().filter(|(fault, _)| fault.was_moved == moved);
            faults.clone().next()?;
            let evidence = self.evidence(faults.clone().map(|(fault, _)| fault), roots);
            Some(Finding {
                job: Some(id.to_owned()),
                provisional: faults.clone().all(|(_, sure)| !sure),
                ..key.scheduler().finding(kind, evidence, advice)
            })
        };
        [(Kind::Escaped, true), (Kind::PartialAttach, false)]
            .into_iter()
            .filter_map(finding)
            .collect()
    }

    fn evidence<'a>(
        &self,
        faults: impl Iterator<Item = &'a Misplacement> + Clone,
        roots: &Roots,
    ) -> String {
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
            (self.reattached > 0 && self.obstacle.is_none()).then(|| {
                format!(
                    "out again after {}, so we back off",
                    count(self.reattached as usize, "reattachment", "reattachments")
                )
            }),
            self.obstacle.as_ref().map(|reason| format!("last attempt: {reason}")),
        ];
        facts.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    fn moves(&self) -> Vec<Move> {
        let plan = |(fault, _): &(Misplacement, bool)| {
            let to = Place { hierarchy: fault.found.hierarchy, path: fault.home.clone()? };
            Some(Move {
                process: fault.process.clone(),
                to,
                cpus: self.cpus.get(&fault.process.id).filter(|cpus| !cpus.is_empty()).cloned(),
                witnessed: self.escapes.contains_key(&name(fault)),
            })
        };
        // The young are forked by the old, and are as much astray.
        let sure = self.faults.iter().any(|(_, sure)| *sure);
        self.faults.iter().filter(|_| sure).filter_map(plan).collect()
    }
}

fn name(fault: &Misplacement) -> (ProcessId, HierarchyId) {
    (fault.process.id, fault.found.hierarchy)
}

impl Job {
    pub fn supervisor(&self) -> Option<ProcessId> {
        match &self.look {
            Some((_, Supervision::Present(supervisor))) => Some(supervisor.process),
            _ => None,
        }
    }

    /// A user can give a directory of their own a job's name, so a name proves nothing.
    fn covers(&self, path: &CgroupPath) -> bool {
        let known = self.trees.iter().map(|tree| &tree.place).chain(self.custody.limits.keys());
        let escaped = self.custody.escapes.values().map(|escape| &escape.from);
        known.map(|place| &place.path).chain(escaped).any(|top| path.is_within(top))
    }

    fn moves(&self) -> Vec<Move> {
        let mut moves = self.custody.moves();
        moves.retain(|task| self.covers(&task.to.path));
        moves
    }

    fn hierarchies(&self) -> BTreeSet<HierarchyId> {
        self.trees.iter().map(|tree| tree.place.hierarchy).collect()
    }
}

impl Model {
    /// Notes a task that someone other than the scheduler has taken out of its job.
    pub(super) fn on_departure(&mut self, event: &Event, now: Time) {
        let (Change::Attach { task, from: Some(from) }, Some(key)) =
            (&event.change, event.deserted_job(&self.policy.trusted))
        else {
            return;
        };
        let in_scope = self.roots.holding(event.hierarchy, from).is_some();
        let Some(job) = self
            .jobs
            .get_mut(&key)
            .filter(|job| in_scope && job.covers(from) && job.custody.escapes.len() < MAX_ESCAPES)
        else {
            return;
        };
        let escape = Escape { time: event.time, from: from.clone(), by: event.actor.clone() };
        job.custody.escapes.insert((*task, event.hierarchy), escape);
        self.examiner.examine_at(&self.policy, &key, now + SETTLE);
    }

    /// The task that examines every running job.
    pub fn examine_all(&self) -> Task {
        Task::Examine(self.jobs.keys().filter_map(|key| self.case(key)).collect())
    }

    fn case(&self, key: &JobKey) -> Option<Case> {
        let job = self.jobs.get(key).filter(|job| job.supervisor().is_some())?;
        let suspects = job.custody.escapes.keys().map(|(process, _)| *process).collect();
        Some(Case { job: key.clone(), trees: job.trees.clone(), suspects })
    }

    pub(super) fn plan_examination(&mut self, now: Time) -> Option<Task> {
        self.examiner.due().filter(|&due| due <= now)?;
        let keys: Vec<_> = self
            .examiner
            .due
            .extract_if(.., |_, due| *due <= now + SETTLE)
            .map(|(key, _)| key)
            .collect();
        self.examiner.next = self.examiner.due.values().copied().min();
        let cases: Vec<_> = keys.iter().filter_map(|key| self.case(key)).collect();
        self.examiner.began = (!cases.is_empty()).then_some(now);
        self.examiner.began.map(|_| Task::Examine(cases))
    }

    pub(super) fn on_examinations(&mut self, examinations: Vec<Examination>, now: Time) {
        let Self { jobs, examiner, policy, .. } = self;
        let cost = now.since(examiner.began.take().unwrap_or(now));
        examiner.not_before = now + (cost * 20).min(Duration::from_mins(1));

        // Which hierarchies a scheduler uses depends on its settings, so its other jobs tell us.
        let mut customs = BTreeMap::<Scheduler, BTreeSet<HierarchyId>>::new();
        for (key, job) in jobs.iter().filter(|(_, job)| job.supervisor().is_some()) {
            customs.entry(key.scheduler()).or_default().extend(job.hierarchies());
        }
        for seen in examinations {
            let key = seen.job.clone();
            let Some(job) =
                jobs.get_mut(&key).filter(|job| job.supervisor() == Some(seen.supervisor))
            else {
                continue;
            };
            let own = job.hierarchies();
            job.custody.absorb(
                seen,
                customs.get(&key.scheduler()).cloned().unwrap_or_default(),
                &own,
                policy,
            );
            let custody = &job.custody;
            if policy.watch.is_some()
                && !job.moves().is_empty()
                && custody.not_before.is_none_or(|at| at <= now)
            {
                examiner.reattachments.waiting.insert(key.clone());
            }
            if custody.faults.iter().any(|(_, sure)| !sure)
                || custody.faults.is_empty() && custody.has_escapes()
            {
                examiner.examine_soon(policy, &key, now);
            } else if !custody.faults.is_empty() {
                examiner.examine_at(policy, &key, now + FIRST_BACK_OFF);
            }
        }
    }

    pub(super) fn plan_reattachment(&mut self, now: Time) -> Option<Task> {
        while let Some(key) = self.examiner.reattachments.next(now) {
            let Some(job) = self.jobs.get_mut(&key).filter(|job| !job.acting) else { continue };
            let (custody, moves) = (&job.custody, job.moves());
            let Some((examined, supervisor)) = custody.examined.filter(|_| !moves.is_empty())
            else {
                continue;
            };
            if job.standing(self.policy.grace) != Standing::Running
                || job.supervisor() != Some(supervisor)
            {
                continue;
            }
            if now > examined + EXAMINATION_LIFETIME {
                self.examiner.examine_at(&self.policy, &key, now);
                continue;
            }
            let action = Action {
                subject: job.subject(&key),
                evidence: custody
                    .evidence(custody.faults.iter().map(|(fault, _)| fault), &self.roots),
                deed: Deed::Reattach { supervisor, moves, limits: custody.limits.clone() },
            };
            job.acting = self.examiner.reattachments.start(now);
            return Some(Task::Reattach(action));
        }
        None
    }

    pub(super) fn on_reattachment(&mut self, result: &ActionResult, now: Time) {
        let ActionResult { action, outcome, effect } = result;
        self.examiner.reattachments.finish(result);
        let Some((key, job)) =
            action.subject.job().and_then(|key| Some((key, self.jobs.get_mut(key)?)))
        else {
            return;
        };
        let custody = &mut job.custody;
        job.acting = false;
        custody.not_before = Some(now + FIRST_BACK_OFF * (1 << custody.attempts.min(7)));
        custody.attempts += 1;
        custody.attempted |= *outcome != Outcome::DryRun;
        custody.made.retain(|(old, _)| effect.made.iter().all(|(place, _)| place != old));
        let room = MAX_RECORDED_CGROUPS - custody.made.len();
        custody.made.extend(effect.made.iter().take(room).cloned());
        custody.obstacle = outcome.reason().map(str::to_owned);
        if *outcome == Outcome::Done {
            custody.reattached += 1;
            custody.faults.clear();
        }
        self.examiner.examine_at(&self.policy, key, now + SETTLE);
    }

    pub(super) fn on_oom_kill(&mut self, path: &CgroupPath) {
        if let Some(job) = job_of(path).and_then(|dir| self.jobs.get_mut(&dir.key)) {
            job.custody.oom_kills += 1;
        }
    }
}
