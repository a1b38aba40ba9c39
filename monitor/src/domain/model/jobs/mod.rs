//! Jobs and their cgroups: what is known of each, its findings, and the planners that read and repair it.
//!
//! Events are hints. They say which job to inspect again, and can restart a grace period, but only an
//! inspection can end a job. So no order, repetition or loss of events makes a live job seem ended.

mod blocked;
mod escaped;
mod evidence;
mod findings;
mod inspect;
mod job;
mod kill;
mod locks;
mod placement;
mod placement_state;
mod queue;
mod reattach;
mod remove;
mod run_ids;
mod scan;
mod schedules;
mod settings;
mod state;
mod stuck;
#[cfg(test)]
mod toy;

use self::escaped::EscapedPlanner;
use self::inspect::{HugeInspectPlanner, InspectPlanner};
pub use self::job::{Job, JobState};
use self::kill::KillPlanner;
pub use self::placement::PlacementPlanner;
use self::reattach::ReattachPlanner;
use self::remove::RemovePlanner;
use self::scan::ScanPlanner;
use self::settings::SettingsPlanner;
pub use self::state::NodeState;
pub use self::stuck::StuckPlanner;
use super::agenda::{Agenda, SETTLE};
use super::policy::Policy;
use crate::domain::action::{ActionResult, Operation};
use crate::domain::event::{Change, Event};
use crate::domain::evidence::{JobSnapshot, Scan};
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::layout::{JobDir, Role};
use crate::domain::placement::PlacementReport;
use crate::domain::roots::CgroupRef;
use crate::domain::supervisors::Supervisors;

/// Each planner has one task under way at a time, so that a long scan or a job that will not die holds
/// up nothing else. Huge jobs are inspected and removed in tasks of their own.
pub struct Jobs {
    pub scan: ScanPlanner,
    pub inspect: InspectPlanner,
    pub inspect_huge: HugeInspectPlanner,
    remove: RemovePlanner,
    kill: KillPlanner,
    placement: PlacementPlanner,
    reattach: ReattachPlanner,
    pub settings: SettingsPlanner,
    pub stuck: StuckPlanner,
    pub escaped: EscapedPlanner,
    #[cfg(test)]
    toy: toy::ToyPlanner,
}

/// What the other subjects need of this one's planners.
#[derive(Clone, Copy)]
pub struct OtherSubjects {
    /// They follow jobs that have no cgroup, whose supervisors have to be read.
    pub know_other_jobs: bool,
    /// Epilogs are removing cgroups, and routine removals would compete with them for the lock.
    pub are_removing: bool,
}

/// What an inspection has changed that matters to the other subjects.
#[derive(Default)]
pub struct JobChange {
    /// The job has just lost its supervisor, and may have left orphans or strays.
    pub may_have_left_processes: bool,
    pub is_gone: bool,
}

impl Jobs {
    pub fn new(policy: &Policy, now: Time) -> Self {
        Self {
            scan: ScanPlanner::new(now),
            inspect: InspectPlanner::new(now),
            inspect_huge: HugeInspectPlanner::default(),
            remove: RemovePlanner::new(),
            kill: KillPlanner::new(),
            placement: PlacementPlanner::new(now),
            reattach: ReattachPlanner::new(),
            settings: SettingsPlanner::new(policy, now),
            stuck: StuckPlanner::new(policy, now),
            escaped: EscapedPlanner::default(),
            #[cfg(test)]
            toy: toy::ToyPlanner::default(),
        }
    }

    pub fn plan(&mut self, node: &mut NodeState, others: OtherSubjects, agenda: &mut Agenda) {
        let now = agenda.now;
        if agenda.is_due(self.scan.due()) {
            agenda.start(self.scan.next_task(node, now));
        }
        if agenda.is_due(self.inspect.due(node, others.know_other_jobs)) {
            agenda.start(self.inspect.next_task(node, others.know_other_jobs, now));
        }
        if agenda.is_due(self.inspect_huge.due(node, now)) {
            agenda.start(self.inspect_huge.next_task(node));
        }
        if !others.are_removing && agenda.is_due(self.remove.due(node, now)) {
            agenda.start(self.remove.next_task(node, now));
        }
        if agenda.is_due(self.kill.due(node, now)) {
            agenda.start(self.kill.next_task(node, now));
        }
        if agenda.is_due(self.placement.due(node)) {
            agenda.start(self.placement.next_task(node, now));
        }
        if agenda.is_due(self.reattach.due(node, now)) {
            agenda.start(self.reattach.next_task(node, now));
        }
        if agenda.is_due(self.settings.due(node)) {
            agenda.start(self.settings.next_task(node));
        }
        if agenda.is_due(self.stuck.due(node)) {
            agenda.start(self.stuck.next_task(node, now));
        }
        if agenda.is_due(self.escaped.due()) {
            agenda.start(self.escaped.next_task());
        }
        #[cfg(test)]
        self.toy.plan(node, agenda);
    }

    /// What a dry run has only reported is proposed again, since it may now be enforced.
    pub fn reconfigure(&mut self, node: &mut NodeState, now: Time) {
        for job in node.jobs.values_mut() {
            job.progress.dry_run_logged = None;
        }
        self.scan.request();
        self.remove.reconfigure();
        ReattachPlanner::reconfigure(node);
        self.settings.reconfigure(now);
    }

    /// Returns the job in whose cgroups the event took place.
    pub fn on_event(&mut self, node: &mut NodeState, event: &Event, now: Time) -> Option<JobDir> {
        PlacementPlanner::on_move(node, event, now);
        let cgroup = node.roots.holding(event.hierarchy, &event.path)?.cgroup(event.path.clone());
        if matches!(event.change, Change::Mkdir | Change::Rmdir) {
            node.inventory.record(event.hierarchy, event.id, event.change == Change::Mkdir);
        }
        let role = node.policy.schedulers.classify(&event.path)?;
        let by_scheduler = node.policy.trusted.contains(&event.actor.uid)
            || role.scheduler().cgroup_owner == Some(event.actor.uid);
        match (role, &event.change) {
            (Role::Job(dir), _) => {
                self.on_job_event(node, &dir, event, by_scheduler, now);
                return Some(dir);
            }
            (Role::Base(scheduler), Change::Mkdir) if by_scheduler => {
                node.bases.insert(cgroup, scheduler);
            }
            (Role::JobParent { .. }, Change::Mkdir) if by_scheduler => {
                self.remove.add_parent(&node.policy, cgroup, event.id, now + SETTLE);
            }
            (_, Change::Rmdir) => {
                node.bases.remove(&cgroup);
                self.remove.forget_parent(&cgroup);
            }
            _ => {}
        }
        None
    }

    fn on_job_event(
        &mut self,
        node: &mut NodeState,
        dir: &JobDir,
        event: &Event,
        by_scheduler: bool,
        now: Time,
    ) {
        let is_at_top = event.path == dir.top;
        let is_sign_of_life =
            by_scheduler && matches!(event.change, Change::Mkdir | Change::Attach { .. });
        if is_sign_of_life {
            node.track(&dir.key);
        }
        let Some(job) = node.jobs.get_mut(&dir.key) else { return };
        if let Change::OomKill { .. } = event.change {
            job.placement_mut().oom_kills += 1;
            return;
        }
        if is_sign_of_life {
            job.note_life(event.time);
            node.placement_checks.add_soon(&node.policy, &dir.key, now);
            if let Some(path) = dir.top.parent() {
                self.remove.forget_parent(&CgroupRef { hierarchy: event.hierarchy, path });
            }
            job.add_path(&dir.top, Some(event.time));
        }
        if is_at_top && event.change == Change::Rmdir {
            job.trees
                .retain(|tree| (tree.cgroup.hierarchy, tree.id) != (event.hierarchy, event.id));
        }
        // What a running job does below its own directory changes no judgement.
        if is_at_top || job.state(node.policy.grace) != JobState::Running {
            job.note_change(event.time);
            node.inspect_soon(&dir.key, now);
        }
    }

    /// Returns the scan's snapshots, for [`Self::on_snapshot`]. [`Self::after_scan`] follows those.
    pub fn on_scan(&mut self, node: &mut NodeState, mut scan: Scan, now: Time) -> Vec<JobSnapshot> {
        // The events of a new root were dropped while this scan walked it.
        let has_new_root = scan.roots.iter().any(|new| node.roots.iter().all(|old| old != new));
        if !node.inventory.end_scan(scan.cgroups) || has_new_root && node.policy.daemon.is_some() {
            self.scan.request();
        }
        (node.roots, node.bases, node.notes) = (scan.roots, scan.bases, scan.notes);
        node.last_scan = Some(scan.began);
        self.remove.on_scan(node, scan.empty_parents, now);
        for snapshot in &mut scan.snapshots {
            snapshot.trees.retain(|tree| node.inventory.contains(tree.cgroup.hierarchy, tree.id));
            node.track(&snapshot.job);
        }
        scan.snapshots
    }

    /// Inspects the jobs that the scan did not find, and checks the places of all jobs' tasks.
    pub fn after_scan(node: &mut NodeState, now: Time) {
        for (key, job) in &mut node.jobs {
            if job.inspected.as_ref().map(|(began, _)| *began) < node.last_scan {
                node.inspections.add(key, job, now + SETTLE);
            }
            node.placement_checks.add(&node.policy, key, now);
        }
    }

    pub fn on_snapshot(
        &mut self,
        node: &mut NodeState,
        snapshot: JobSnapshot,
        now: Time,
    ) -> JobChange {
        let key = snapshot.job.clone();
        let Some(job) = node.jobs.get_mut(&key) else { return JobChange::default() };
        let has_ended = job.is_ended_by(&snapshot);
        if has_ended && node.policy.daemon.is_some() {
            let id = job.id(&key);
            let escaped = job.placement.as_mut().map(|placement| placement.take_escaped(&key, &id));
            self.escaped.follow(escaped.unwrap_or_default(), now);
        }
        let was_running = job.state(node.policy.grace) == JobState::Running;
        let has_new_strays = snapshot.members.count > 0 && job.quiet_since.is_none();
        job.update(snapshot);
        let is_gone = job.is_gone();
        if is_gone {
            node.forget(&key);
        } else {
            self.follow_up(node, &key, now);
        }
        // A supervisor removes its job's cgroups before it exits, so that may be the last that we see of it.
        let has_stopped = was_running && (has_ended || is_gone);
        JobChange { may_have_left_processes: has_stopped || (has_ended && has_new_strays), is_gone }
    }

    /// Returns when the reading began.
    pub fn on_supervisors(
        &mut self,
        node: &mut NodeState,
        supervisors: &Supervisors,
        now: Time,
    ) -> Time {
        InspectPlanner::on_supervisors(node, supervisors, now);
        self.inspect.finish(node, now)
    }

    pub fn on_placements(
        &mut self,
        node: &mut NodeState,
        reports: Vec<PlacementReport>,
        now: Time,
    ) {
        for key in self.placement.on_reports(node, reports, now) {
            self.reattach.consider(node, &key, now);
        }
    }

    pub fn on_controller_answer(&mut self, node: &mut NodeState, jobs: &[JobKey], now: Time) {
        jobs.iter().for_each(|key| self.kill.on_answer(node, key, now));
    }

    pub fn on_result(&mut self, node: &mut NodeState, result: &ActionResult, now: Time) {
        let changed_meanwhile = match result.action.operation {
            Operation::Remove { .. }
            | Operation::RemoveRecreated { .. }
            | Operation::RemoveParent { .. } => self.remove.on_result(node, result, now),
            Operation::Kill { .. } => self.kill.on_result(node, result, now),
            Operation::Reattach(_) => return self.reattach.on_result(node, result, now),
            _ => return,
        };
        if let Some(key) = changed_meanwhile {
            self.follow_up(node, key, now);
        }
    }

    /// Queues whatever a job's new state calls for.
    fn follow_up(&mut self, node: &mut NodeState, key: &JobKey, now: Time) {
        let Some(job) = node.jobs.get(key) else { return };
        let (state, is_partial) = (job.state(node.policy.grace), job.partial);
        let grace_ends = job.grace_ends(&node.policy, now);
        if job.is_stale() {
            node.inspect_soon(key, now);
        }
        match state {
            JobState::Running if is_partial => node.retry(key, now),
            JobState::Running => {}
            _ if key.scheduler.releases_its_jobs() => node.retry(key, now),
            JobState::Stray { confirmed: false }
                if node.policy.daemon.is_none() && !node.policy.seek_kill_proof => {}
            JobState::Leaked { confirmed: false } | JobState::Stray { confirmed: false } => {
                node.inspect_at(key, grace_ends)
            }
            JobState::Leaked { confirmed: true } => self.remove.consider(node, key),
            JobState::Stray { confirmed: true } => self.kill.consider(node, key, now),
            JobState::Unknown => node.retry(key, now),
        }
    }
}
