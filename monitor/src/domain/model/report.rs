//! What others can learn from the model: reports, counts, and the tasks that a command asks for.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::Model;
use super::history::DetailsPlanner;
use super::jobs::{Job, Jobs, PlacementPlanner, StuckPlanner};
use super::leftovers::LeftoverView;
use super::memory::{AccountPlanner, CensusPlanner, ReclaimTarget};
use super::processes::SilentJob;
use super::task::Task;
use crate::domain::action::{Action, Reclaim};
use crate::domain::checks::CheckInput;
use crate::domain::descent::{JobInstance, JobLabel, Lineage};
use crate::domain::devices::DeviceReport;
use crate::domain::history::JobDetails;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::leftovers::by_user::Category;
use crate::domain::leftovers::{Kept, ListedJob};
use crate::domain::memory::MemcgReading;
use crate::domain::ram::{Account, AccountQuery};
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

    pub fn id_of_run(&self, run: &JobKey) -> Option<String> {
        self.node.run_ids.id_of(run)
    }

    /// Whether a whole scan has come in.
    pub fn is_ready(&self) -> bool {
        self.node.is_scanned()
    }

    pub fn memory(&self) -> Option<&MemcgReading> {
        self.memory.state.reading.as_ref()
    }

    /// The live memory cgroups, and the kernel's own count of the dying ones.
    pub fn memcg_counts(&self) -> Option<(usize, usize)> {
        self.memory.state.live(&self.node.inventory).zip(self.memory.state.kernel_dying())
    }

    pub fn memory_pressure(&self) -> Option<Finding> {
        self.memory.state.finding(&self.node.policy, &self.node.inventory)
    }

    /// The latest measurement of each job that still runs, and how many jobs the cap leaves out.
    pub fn measurements(&self) -> Option<(Vec<Measurement>, usize)> {
        self.history.usage.current(&self.node, &self.history.runs)
    }

    /// Whether a job has a finding of that kind which has not yet lasted the grace period.
    pub fn has_provisional(&self, kind: FindingKind) -> bool {
        self.node.seen_jobs().any(|(_, job)| job.finding(&self.node.policy) == Some((kind, false)))
    }

    pub fn check_input(&self) -> CheckInput {
        self.node.check_input()
    }

    /// An action for each cgroup in which reclaim could help.
    pub fn reclaim_actions(&self) -> impl Iterator<Item = (Action, Reclaim)> + use<> {
        ReclaimTarget::all(&self.node, &self.memory.state)
            .into_iter()
            .map(|target| (target.action(None), target.reclaim))
    }

    pub fn read_memory(&self, census: bool) -> Task {
        CensusPlanner::task(&self.node, census)
    }

    /// Who had the node's memory at the last reading.
    pub fn account(&self) -> Option<&Account> {
        self.memory.account.latest.as_ref()
    }

    pub fn memory_shortage(&self) -> Option<Finding> {
        self.memory.account.finding(&self.node)
    }

    pub fn account_query(&self) -> AccountQuery {
        AccountPlanner::query(&self.node, &self.memory.state)
    }

    pub fn check_all_placements(&self) -> Task {
        Task::CheckPlacement(PlacementPlanner::queries(&self.node, self.node.jobs.keys()))
    }

    /// It follows a reading of the processes, which finds the devices.
    pub fn read_fences(&mut self, now: Time) -> Task {
        self.devices.follow(&self.node, &self.history.runs, now);
        self.devices.task(&self.node)
    }

    pub fn devices(&self, now: Time) -> Vec<DeviceReport> {
        self.devices.report(&self.node, &self.history.runs, &self.processes.state.descent, now)
    }

    pub fn find_blocked(&self) -> Task {
        Task::FindBlocked(StuckPlanner::jobs(&self.node))
    }

    pub fn read_details(&self, now: Time) -> Task {
        DetailsPlanner::task(&self.node, &self.history.runs, now)
    }

    /// The task that writes what the history still lacks, when the daemon has stopped watching.
    pub fn flush_history(&mut self, stopped: Time) -> Task {
        let Self { node, history, processes, accounting, .. } = self;
        accounting.on_stop(node, &mut history.runs, &processes.state.descent, stopped);
        self.history.runs.on_stop(stopped);
        self.history.write()
    }

    /// The task that completes the record of repairs at a stop.
    pub fn flush_repairs(&mut self) -> Option<Task> {
        Some(self.repairs.as_mut()?.flush(&self.node.policy))
    }

    /// The task that records what the last reading of the processes found, if there is any.
    pub fn record_descent(&mut self) -> Option<Task> {
        self.processes.reading.record.take().map(Task::RecordDescent)
    }

    /// How many processes the kernel follows.
    pub fn followed_processes(&self) -> Option<usize> {
        self.processes.state.owners.followed
    }

    /// The job of each lineage. A job that is not known to have ended is `Unknown` here.
    pub fn lineages(&self) -> HashMap<Lineage, JobLabel> {
        let (node, processes) = (&self.node, &self.processes.state);
        let state = |instance: &JobInstance| {
            if let Some(orphans) = processes.owners.orphans.get_key_value(instance) {
                return processes.reported_state(node, SilentJob::orphans(orphans));
            }
            match node.cgroups_of(&instance.job).map(|(key, job)| job.reported_state(key, node)) {
                Some(State::Ended) => State::Ended,
                _ => State::Unknown,
            }
        };
        processes
            .descent
            .iter()
            .map(|(lineage, instance)| (lineage, self.label(instance, state(instance))))
            .collect()
    }

    /// Each job that may have made a file. A job that has shown life since the last reading is `Running`,
    /// unless that reading failed.
    pub fn creators(&self, now: Time) -> Vec<ListedJob> {
        let (processes, waits) = (&self.processes.state, self.leftover_view().waits(now));
        let listed = |(instance, creator)| {
            let (state, waits_for) = match waits.get(&instance) {
                Some(&found) => found,
                None if processes.owners.followed.is_none() => {
                    (State::Unknown, Some(Kept::Unconfirmed))
                }
                None => (State::Running, None),
            };
            ListedJob { label: self.label(&instance, state), creator, waits_for }
        };
        processes.descent.creators(|_| true).into_iter().map(listed).collect()
    }

    fn label(&self, instance: &JobInstance, state: State) -> JobLabel {
        JobLabel {
            scheduler: instance.job.scheduler.name.to_owned(),
            name: instance.job.name.clone(),
            supervisor: instance.supervisor,
            id: self.processes.state.descent.id(instance),
            state,
        }
    }

    /// Updates for the kernel's lineage map. `None` deletes an entry.
    pub fn take_lineage_changes(&mut self) -> Vec<(Lineage, Option<Lineage>)> {
        std::mem::take(&mut self.processes.state.descent.changes)
    }

    /// Why the daemon itself may be missing faults, or not repairing them. These name no job or user.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.under_way.describe_overdue());
        warnings.extend(self.impediments.describe(&self.node.policy));
        warnings
    }

    /// Whether jobs can end unseen.
    pub fn is_stalled(&self) -> bool {
        self.under_way.is_stalled()
    }

    pub fn unchecked(&self) -> Vec<String> {
        let mut unchecked = self.node.policy.config_problems.clone();
        unchecked.extend(self.warnings());
        unchecked.extend(self.node.settings.unchecked());
        unchecked.extend(self.node.hung_files());
        unchecked.extend(self.devices.unchecked());
        unchecked.extend(self.processes.state.owners.gaps.iter().cloned());
        unchecked.extend(self.processes.state.descent.describe_untraced());
        unchecked.extend(self.history.failure.iter().map(|error| format!("history: {error}")));
        unchecked
            .extend(self.leftovers.state.failure.iter().map(|error| format!("leftovers: {error}")));
        unchecked.extend(self.users.unchecked(&self.node));
        let failure = self.repairs.iter().flat_map(|repairs| &repairs.failure);
        unchecked.extend(failure.map(|error| format!("report: {error}")));
        unchecked
    }

    /// The kinds of finding whose absence from a report proves nothing.
    pub fn unseen_kinds(&self) -> BTreeSet<FindingKind> {
        let mut unseen = self.coverage.unseen_kinds(self.leftover_view(), &self.memory.state);
        unseen.extend(self.devices.has_unread_fences().then_some(FindingKind::DeviceUnfenced));
        if self.users.may_miss_findings(&self.node) {
            unseen.extend(Category::ALL.map(Category::finding));
        }
        unseen
    }

    /// The task that measures every job, whatever its state.
    pub fn measure_all(&self) -> Task {
        Task::Measure(self.node.jobs.iter().map(|(key, job)| job.target(key)).collect())
    }

    pub fn report(&self, now: Time) -> Report {
        let node = &self.node;
        let describe = |(key, job): (&JobKey, &Job)| {
            let JobDetails { user, array_id, .. } =
                self.history.runs.details(node.run_ids.job_of(key));
            let run = self.history.runs.live_ref(node.run_ids.job_if_latest(key));
            let used =
                run.and_then(|run| self.accounting.used(node, &self.processes.state.descent, &run));
            JobReport {
                used: used.map(Box::new),
                user,
                array_id,
                oom_kills: job.placement().oom_kills,
                scheduler: key.scheduler.name.to_owned(),
                id: job.id(key),
                state: job.reported_state(key, node),
                reason: job.evidence(key, node),
                cgroups: job.trees.iter().map(|tree| node.roots.show(&tree.cgroup)).collect(),
                cgroup_ids: job.trees.iter().map(|tree| tree.id.0).collect(),
            }
        };
        let without_cgroups = self.jobs_without_cgroups().into_iter().map(|(_, job)| job);
        let mut report = Report {
            schema: SCHEMA,
            cgroups: self.totals().cgroups,
            bases: node.bases.keys().map(|cgroup| node.roots.show(cgroup)).collect(),
            notes: self.notes(),
            unchecked: self.unchecked(),
            unseen: self.unseen_kinds().into_iter().map(|kind| kind.name().to_owned()).collect(),
            roots: self.root_paths(),
            jobs: node.seen_jobs().map(describe).chain(without_cgroups).collect(),
            findings: self.job_findings(now).chain(self.node_findings()).collect(),
            deletions: self.users.deletions().to_vec(),
            devices: self.devices(now),
            device_notes: self.devices.describe_unknown(false).into_iter().collect(),
        };
        report.escalate(&node.policy.critical);
        report
    }

    /// Makes the findings about jobs' cgroups one at a time, since there can be a great many. `[check]`
    /// is not applied.
    pub fn job_findings(&self, now: Time) -> impl Iterator<Item = Finding> {
        self.node.seen_jobs().flat_map(move |(key, job)| {
            self.jobs
                .state_finding(&self.node, key, job, now)
                .into_iter()
                .chain(Jobs::placement_findings(&self.node, key, job))
        })
    }

    pub fn notes(&self) -> Vec<String> {
        let (node, mut notes) = (&self.node, self.node.notes.clone());
        if node.is_scanned()
            && node.bases.is_empty()
            && node.seen_jobs().next().is_none()
            && self.jobs_without_cgroups().is_empty()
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
        let mut totals = Totals::default();
        for root in self.node.roots.iter() {
            totals.cgroups.insert(root.label.clone(), self.node.inventory.count(root.hierarchy));
        }
        for (key, job) in self.node.seen_jobs() {
            let state = job.reported_state(key, &self.node).name();
            *totals.jobs.entry((key.scheduler.name, state)).or_default() += 1;
            for finding in Jobs::placement_findings(&self.node, key, job)
                .iter()
                .filter(|finding| !finding.provisional)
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
        for (scheduler, job) in self.jobs_without_cgroups() {
            *totals.jobs.entry((scheduler, job.state.name())).or_default() += 1;
        }
        for finding in self.node_findings().filter(|finding| !finding.provisional) {
            *totals.findings.entry(finding.kind).or_default() += 1;
        }
        totals
    }

    /// The findings that are not about one job's cgroups.
    pub fn node_findings(&self) -> impl Iterator<Item = Finding> {
        (self.jobs.other_findings(&self.node))
            .chain(
                self.processes.state.findings(&self.node, |it| self.devices.robbed(&self.node, it)),
            )
            .chain(self.devices.findings(&self.node))
            .chain(self.leftover_view().findings())
            .chain(self.users.findings(&self.node))
            .chain(self.memory_pressure())
            .chain(self.memory_shortage())
    }

    fn leftover_view(&self) -> LeftoverView<'_> {
        LeftoverView {
            node: &self.node,
            processes: &self.processes.state,
            leftovers: &self.leftovers.state,
        }
    }

    fn jobs_without_cgroups(&self) -> Vec<(&'static str, JobReport)> {
        self.processes.state.jobs_without_cgroups(&self.node, &self.history.runs)
    }
}
