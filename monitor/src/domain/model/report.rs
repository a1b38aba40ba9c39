//! What others can learn from the model: reports, counts, and the tasks that a command asks for.

use std::collections::HashMap;
use std::sync::Arc;

use super::job::{Job, JobState};
use super::planners::{
    CensusPlanner, DetailsPlanner, PlacementPlanner, ReclaimPlanner, StuckPlanner,
};
use super::{Model, Task};
use crate::domain::action::Action;
use crate::domain::checks::CheckInput;
use crate::domain::descent::{JobInstance, JobLabel, Lineage};
use crate::domain::history::JobDetails;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::layout::REPORT_ONLY;
use crate::domain::memory::MemcgReading;
use crate::domain::report::{Finding, FindingKind, JobReport, Report, SCHEMA, State, Totals};
use crate::domain::roots::Roots;
use crate::domain::scheduler::{Scheduler, Schedulers};
use crate::domain::usage::Measurement;

impl Model {
    pub fn roots(&self) -> &Arc<Roots> {
        &self.node.roots
    }

    pub fn schedulers(&self) -> &Schedulers {
        &self.node.policy.schedulers
    }

    pub fn has_cgroups_of(&self, scheduler: Scheduler) -> bool {
        self.node.bases.values().any(|owner| *owner == scheduler)
            || self.node.jobs.keys().any(|job| job.scheduler == scheduler)
    }

    /// Whether a whole scan has come in.
    pub fn is_ready(&self) -> bool {
        self.node.scanned
    }

    pub fn memory(&self) -> Option<&MemcgReading> {
        self.node.memory.reading.as_ref()
    }

    /// The live memory cgroups, and the kernel's own count of the dying ones.
    pub fn memcg_counts(&self) -> Option<(usize, usize)> {
        self.node.memory.live(&self.node.inventory).zip(self.node.memory.kernel_dying())
    }

    pub fn memory_pressure(&self) -> Option<Finding> {
        self.node.memory.finding(&self.node.policy, &self.node.inventory)
    }

    /// The latest of each job that still runs, and how many jobs the cap leaves out.
    pub fn measurements(&self) -> Option<(Vec<Measurement>, usize)> {
        self.planners.usage.current(&self.node)
    }

    /// Whether a job has a finding of that kind which has not yet lasted the grace period.
    pub fn has_provisional(&self, kind: FindingKind) -> bool {
        self.node.seen_jobs().any(|(_, job)| job.finding(&self.node.policy) == Some((kind, false)))
    }

    pub fn check_input(&self) -> CheckInput {
        self.node.check_input()
    }

    /// An action for each cgroup in which reclaim could help.
    pub fn reclaim_actions(&self) -> impl Iterator<Item = Action> + use<> {
        ReclaimPlanner::actions(&self.node).into_iter().map(|(action, _)| action)
    }

    pub fn read_memory(&self, census: bool) -> Task {
        CensusPlanner::task(&self.node, census)
    }

    pub fn check_all_placements(&self) -> Task {
        Task::CheckPlacement(PlacementPlanner::queries(&self.node, self.node.jobs.keys()))
    }

    pub fn find_blocked(&self) -> Task {
        Task::FindBlocked(StuckPlanner::jobs(&self.node))
    }

    pub fn read_details(&self, now: Time) -> Task {
        DetailsPlanner::task(&self.node, now)
    }

    /// The task that writes what the history still lacks, when the daemon has stopped watching.
    pub fn flush_history(&mut self, stopped: Time) -> Task {
        self.node.runs.on_stop(stopped);
        Task::WriteHistory(std::mem::take(&mut self.node.runs.unwritten))
    }

    /// The task that records what the last reading of the processes found, if there is any.
    pub fn record_descent(&mut self) -> Option<Task> {
        self.planners.processes.take_record()
    }

    /// Whether the last reading found any, or could not see them all.
    pub fn has_unowned_processes(&self) -> bool {
        let owners = &self.node.owners;
        owners.group().chain(owners.creators.values()).next().is_some() || !owners.gaps.is_empty()
    }

    /// How many processes the kernel follows.
    pub fn followed_processes(&self) -> Option<usize> {
        self.node.owners.followed
    }

    /// The job of each lineage. One that is not known to have ended is `Unknown` here.
    pub fn lineages(&self) -> HashMap<Lineage, JobLabel> {
        let node = &self.node;
        let state = |instance: &JobInstance| match node.owners.orphans.get(instance) {
            Some(group) => node.owners.state_of(node, instance, group),
            None => (node.jobs.get(&instance.job))
                .map(|job| job.reported_state(&instance.job, &node.policy))
                .filter(|&state| state == State::Ended)
                .unwrap_or(State::Unknown),
        };
        node.descent
            .iter()
            .map(|(lineage, instance)| (lineage, self.label(instance, state(instance))))
            .collect()
    }

    pub(super) fn label(&self, instance: &JobInstance, state: State) -> JobLabel {
        JobLabel {
            scheduler: instance.job.scheduler.name.to_owned(),
            name: instance.job.name.clone(),
            supervisor: instance.supervisor,
            id: self.node.descent.id(instance),
            state,
        }
    }

    /// Each lineage that is new, with its job's first one, or that has been forgotten, with none.
    pub fn take_lineage_changes(&mut self) -> Vec<(Lineage, Option<Lineage>)> {
        std::mem::take(&mut self.node.descent.changes)
    }

    pub fn unchecked(&self) -> Vec<String> {
        let history = self.planners.history.failure.iter().map(|error| format!("history: {error}"));
        let failures = history.chain(self.node.leftovers.failure.clone()).collect();
        let config = self.node.policy.config_problems.clone();
        [config, self.node.settings.unchecked(), self.node.owners.gaps.clone(), failures].concat()
    }

    /// The task that measures every job, whatever its state.
    pub fn measure_all(&self) -> Task {
        Task::Measure(self.node.jobs.iter().map(|(key, job)| job.subject(key)).collect())
    }

    pub fn report(&self, now: Time) -> Report {
        let node = &self.node;
        let describe = |(key, job): (&JobKey, &Job)| {
            let JobDetails { user, array_id, .. } = node.runs.details(key);
            JobReport {
                user,
                array_id,
                oom_kills: job.placement().oom_kills,
                scheduler: key.scheduler.name.to_owned(),
                id: job.id(key),
                state: job.reported_state(key, &node.policy),
                reason: job.evidence(key, &node.policy),
                cgroups: job.trees.iter().map(|tree| node.roots.show(&tree.cgroup)).collect(),
                cgroup_ids: job.trees.iter().map(|tree| tree.id.0).collect(),
            }
        };
        let without_cgroups = node.owners.jobs(node).into_iter().map(|(_, job)| job);
        let mut report = Report {
            schema: SCHEMA,
            cgroups: self.totals().cgroups,
            bases: node.bases.keys().map(|cgroup| node.roots.show(cgroup)).collect(),
            notes: self.notes(),
            unchecked: self.unchecked(),
            unseen: self.unseen_kinds().into_iter().map(|kind| kind.name().to_owned()).collect(),
            roots: self.root_paths(),
            jobs: node.seen_jobs().map(describe).chain(without_cgroups).collect(),
            findings: self.findings(now).collect(),
        };
        report.escalate(&node.policy.critical);
        report
    }

    /// Makes them one at a time, since there can be a great many. `[check]` is not applied.
    pub fn findings(&self, now: Time) -> impl Iterator<Item = Finding> {
        let of_jobs = self.node.seen_jobs().flat_map(move |(key, job)| {
            self.job_finding(key, job, now).into_iter().chain(self.placement_findings(key, job))
        });
        of_jobs.chain(self.node_findings())
    }

    fn job_finding(&self, key: &JobKey, job: &Job, now: Time) -> Option<Finding> {
        let policy = &self.node.policy;
        let (kind, confirmed) = job.finding(policy)?;
        Some(Finding {
            job: Some(job.id(key)),
            provisional: !confirmed,
            // One stuck process of a job that goes on takes nothing from the next job.
            critical: kind.is_critical()
                && !(job.state(policy.grace) == JobState::Running && job.blocked.job_goes_on),
            excuse: job.excuse(key, policy),
            ..key.scheduler.finding(
                kind,
                job.evidence(key, policy),
                self.advice(key, job, kind, now),
            )
        })
    }

    pub fn notes(&self) -> Vec<String> {
        let (node, mut notes) = (&self.node, self.node.notes.clone());
        if node.bases.is_empty()
            && node.seen_jobs().next().is_none()
            && node.owners.jobs(node).is_empty()
        {
            notes.push(match self.root_paths().as_slice() {
                [] => {
                    "no scheduler tree found: /proc/self/mountinfo lists no cgroup mount".to_owned()
                }
                roots => format!("no scheduler tree found; looked in {}", roots.join(", ")),
            });
        }
        notes
    }

    fn root_paths(&self) -> Vec<String> {
        self.node.roots.iter().map(|root| root.show(&root.top)).collect()
    }

    pub fn totals(&self) -> Totals {
        let mut totals = Totals { unchecked: self.unchecked().len(), ..Totals::default() };
        for root in self.node.roots.iter() {
            totals.cgroups.insert(root.label.clone(), self.node.inventory.count(root.hierarchy));
        }
        for (key, job) in self.node.seen_jobs() {
            let state = job.reported_state(key, &self.node.policy).name();
            *totals.jobs.entry((key.scheduler.name, state)).or_default() += 1;
            for finding in
                self.placement_findings(key, job).iter().filter(|finding| !finding.provisional)
            {
                *totals.findings.entry(finding.kind).or_default() += 1;
            }
            let Some((kind, true)) = job.finding(&self.node.policy) else { continue };
            *totals.findings.entry(kind).or_default() += 1;
            for tree in job.trees.iter().filter(|_| kind == FindingKind::Leaked) {
                let labels =
                    (key.scheduler.name, self.node.roots.label(tree.cgroup.hierarchy).to_owned());
                *totals.leaked_cgroups.entry(labels).or_default() +=
                    tree.contents.map_or(1, |contents| contents.directories);
            }
        }
        for (scheduler, job) in self.node.owners.jobs(&self.node) {
            *totals.jobs.entry((scheduler, job.state.name())).or_default() += 1;
        }
        for finding in self.node_findings().filter(|finding| !finding.provisional) {
            *totals.findings.entry(finding.kind).or_default() += 1;
        }
        totals
    }

    fn advice(&self, key: &JobKey, job: &Job, kind: FindingKind, now: Time) -> String {
        let Self { node, planners } = self;
        match kind {
            FindingKind::Stuck => {
                "free what they wait for, often a filesystem or a device, or drain and reboot"
                    .to_owned()
            }
            _ if key.scheduler.releases_its_jobs() => match node.policy.daemon {
                Some(_) => "the daemon is releasing it".to_owned(),
                None => "start `cgsteward daemon`, which releases it".to_owned(),
            },
            _ if job.has_unknown_lock(&node.policy.schedulers) => {
                format!("if its scheduler says that it has ended, clean up by hand: {REPORT_ONLY}")
            }
            FindingKind::Stray => planners.kill.advice(node, &planners.controller, (key, job), now),
            FindingKind::Leaked => planners.remove.advice(job, &node.policy, now),
            _ => "run `cgsteward doctor`".to_owned(),
        }
    }

    /// The checks of settings can be minutes old, and what they said of a job goes with that job. Tasks that
    /// are outside their job lack its limits too, which is no second finding.
    fn node_findings(&self) -> impl Iterator<Item = Finding> {
        let present = |id: &String| {
            self.node
                .jobs
                .iter()
                .any(|(key, job)| job.id(key) == *id && !job.placement().has_lost_tasks())
        };
        let current = self
            .node
            .settings
            .findings()
            .filter(move |finding| finding.job.as_ref().is_none_or(present));
        current
            .cloned()
            .chain(self.planners.escaped.findings(&self.node))
            .chain(self.node.owners.findings(&self.node))
            .chain(self.node.leftovers.findings(&self.node))
            .chain(self.memory_pressure())
    }

    fn placement_findings(&self, key: &JobKey, job: &Job) -> Vec<Finding> {
        job.supervisor()
            .map(|_| {
                job.placement().findings(
                    key,
                    &job.id(key),
                    &self.node.roots,
                    &self.planners.reattach.advice(&self.node.policy),
                )
            })
            .unwrap_or_default()
    }
}
