//! The model of the node: it takes [`Input`]s, and hands out [`Task`]s whose results are inputs.
//!
//! Events are hints. They say which job to inspect again, and can restart a grace period, but only
//! an inspection can end a job. So no order, repetition or loss of events makes a live job seem
//! ended.

mod arrays;
mod blind_spots;
mod coverage;
mod descent;
mod drains;
mod epilog;
mod job;
mod leftovers;
mod memory;
mod node;
mod owners;
mod placement;
mod planners;
mod policy;
mod report;
mod runs;
#[cfg(test)]
mod simulation;
mod task;

use std::sync::Arc;
use std::time::Duration;

use self::job::JobState;
use self::node::NodeState;
use self::planners::Planners;
pub use self::policy::{DaemonPolicy, LeftoverPolicy, MemoryPolicy, Policy, UsagePolicy};
pub use self::task::{Input, Task};
use super::action::ActionKind;
use super::event::{Change, Event};
use super::evidence::{Inspection, JobSnapshot, Scan};
use super::history::{JobDetails, Watch};
use super::ids::Time;
use super::job::JobKey;
use super::layout::{JobDir, Role};
use super::outcome::ActionResult;
use super::roots::{CgroupRef, Roots};

/// Time enough for a burst of changes to end, so that one inspection covers all of it.
const SETTLE: Duration = Duration::from_millis(250);
/// Twice the number of memory cgroups that a kernel allows. Further jobs wait for a later scan.
pub const MAX_JOBS: usize = 1 << 17;

pub struct Model {
    node: NodeState,
    planners: Planners,
}

impl Model {
    pub fn new(policy: Policy, roots: Arc<Roots>, now: Time) -> Self {
        Self { planners: Planners::new(&policy, now), node: NodeState::new(policy, roots) }
    }

    /// From now on, it hands out tasks that write the history.
    pub fn record_history(&mut self, watch: Watch) {
        self.node.runs.start_recording(watch);
    }

    /// Keeps all evidence, and what has been spent of each budget. What a dry run has only
    /// reported is proposed again, since it may now be enforced.
    pub fn reconfigure(&mut self, policy: Policy, now: Time) {
        self.node.policy = policy;
        for job in self.node.jobs.values_mut() {
            job.progress.dry_run_logged = None;
        }
        for planner in self.planners.all() {
            planner.reconfigure(&mut self.node, now);
        }
    }

    /// The tasks to start now. The caller must answer each with one input.
    pub fn plan(&mut self, now: Time) -> Vec<Task> {
        let mut tasks = Vec::new();
        for planner in self.planners.all() {
            if planner.due(&self.node, now).is_some_and(|due| due <= now) {
                tasks.extend(planner.plan(&mut self.node, now));
            }
        }
        tasks
    }

    /// When [`Self::plan`] will have more to do, if no input comes before.
    pub fn wake_at(&mut self, now: Time) -> Option<Time> {
        self.planners.all().iter().filter_map(|planner| planner.due(&self.node, now)).min()
    }

    pub fn apply(&mut self, input: Input, now: Time) {
        let Self { node, planners } = self;
        node.coverage.note(&input);
        match input {
            Input::Event(event) => self.on_event(&event, now),
            Input::EventsLost => {
                node.descent.note_gap(now);
                planners.processes.request();
                node.runs.on_events_lost(now);
                planners.scan.request();
            }
            Input::Remounted => planners.scan.request(),
            Input::Scanned(result) => {
                planners.scan.on_scan(&node.policy, result.is_ok(), now);
                match result {
                    Ok(scan) => self.on_scan(scan, now),
                    Err(error) => node.notes = vec![format!("the last scan failed: {error}")],
                }
            }
            Input::Inspected(Inspection { snapshots, huge }) => {
                planners.inspect.finish(node, now);
                huge.into_iter().for_each(|key| node.inspections.add_huge(key));
                snapshots.into_iter().for_each(|snapshot| self.on_snapshot(snapshot, now));
            }
            Input::HugeInspected(snapshots) => {
                planners.inspect_huge.finish();
                snapshots.into_iter().for_each(|snapshot| self.on_snapshot(snapshot, now));
            }
            Input::Supervisors(found) => {
                planners.processes.on_supervisors(node, &found);
                planners.inspect.on_supervisors(node, &found, now);
            }
            Input::JobChanged(key) => node.inspect_at(&key, now),
            Input::PlacementChecked(reports) => {
                for key in planners.placement.on_reports(node, reports, now) {
                    planners.reattach.consider(node, &key, now);
                }
            }
            Input::SettingsChecked(results) => planners.settings.on_results(node, results, now),
            Input::ControllerAnswered(answer) => {
                planners.kill.add_proved(planners.controller.on_answer(node, &answer, now));
            }
            Input::Measured(jobs) => planners.usage.on_measurements(node, jobs, now),
            Input::Memory(reading) => {
                planners.reclaim.reconsider |= reading.is_ok();
                planners.census.on_reading(node, reading.ok(), now);
            }
            Input::MemoryCounted(count) => planners.census.on_count(node, count, now),
            Input::MkdirFailed(mkdir) => {
                node.memory.on_failed_mkdir(mkdir, &node.policy, &node.inventory, now);
            }
            Input::Acted(results) => results.iter().for_each(|result| self.on_result(result, now)),
            Input::Blocked(found) => planners.stuck.on_blocked(node, found, now),
            Input::EscapedFound(found) => planners.escaped.update(found, now),
            Input::Descent(event) => planners.processes.on_event(node, event, now),
            Input::DescentRestored(saved) => node.descent.restore(saved, &node.policy.schedulers),
            Input::DescentRecorded => planners.processes.on_recorded(),
            Input::Processes(table) => planners.processes.on_table(node, table, now),
            Input::OrphansAnswered(answer) => planners.orphans.on_answer(node, &answer, now),
            Input::UsersAnswered(answer) => {
                planners.outside.on_answer(node, &answer, now);
                node.owners.on_users_answer(&node.descent, &answer);
                node.users.on_answer(answer, now);
            }
            Input::Leftovers(found) => planners.leftovers.on_reading(node, found, now),
            Input::LeftoversAnswered(answer) => planners.purge.on_answer(node, &answer, now),
            Input::FinalUsage(usage) => {
                if let Some(dir) = node.policy.schedulers.job_of(&usage.path) {
                    node.runs.on_final_usage(&dir, &usage);
                }
            }
            Input::Details(jobs) => planners.details.on_details(node, jobs, now),
            Input::HistoryWritten(result) => planners.history.on_written(node, result, now),
            Input::Found(all) => all.into_iter().for_each(|one| node.runs.on_finding(one, now)),
            Input::EpilogActed(result) => self.on_epilog_result(&result, now),
        }
    }

    fn on_event(&mut self, event: &Event, now: Time) {
        let Self { node, planners } = self;
        planners.placement.on_move(node, event, now);
        if let Some(key) = event.job_left(&node.policy.schedulers, &node.policy.trusted) {
            node.runs.on_escape(&key, event);
        }
        let Some(root) = node.roots.holding(event.hierarchy, &event.path) else { return };
        let cgroup = root.cgroup(event.path.clone());
        if matches!(event.change, Change::Mkdir | Change::Rmdir) {
            node.inventory.record(event.hierarchy, event.id, event.change == Change::Mkdir);
        }
        let role = node.policy.schedulers.classify(&event.path);
        let by_scheduler = node.policy.trusted.contains(&event.actor.uid)
            || role.as_ref().is_some_and(|it| it.scheduler().cgroup_owner == Some(event.actor.uid));
        if let Some(Role::Job(dir)) = &role {
            node.runs.on_event(dir, event);
        }
        match (role, &event.change) {
            (Some(Role::Job(dir)), Change::OomKill { .. }) => {
                node.jobs.entry(dir.key).and_modify(|job| job.placement_mut().oom_kills += 1);
            }
            (Some(Role::Job(dir)), _) => self.on_job_event(dir, event, by_scheduler, now),
            (Some(Role::Base(scheduler)), Change::Mkdir) if by_scheduler => {
                node.bases.insert(cgroup, scheduler);
            }
            (Some(Role::JobParent { .. }), Change::Mkdir) if by_scheduler => {
                planners.remove.add_parent(&node.policy, cgroup, event.id, now + SETTLE);
            }
            (Some(_), Change::Rmdir) => {
                node.bases.remove(&cgroup);
                planners.remove.forget_parent(&cgroup);
            }
            _ => {}
        }
    }

    fn on_job_event(&mut self, dir: JobDir, event: &Event, by_scheduler: bool, now: Time) {
        let Self { node, planners } = self;
        let at_top = event.path == dir.top;
        let alive = by_scheduler && matches!(event.change, Change::Mkdir | Change::Attach { .. });
        if alive {
            node.track(&dir.key);
        }
        let Some(job) = node.jobs.get_mut(&dir.key) else { return };
        if alive {
            job.note_life(event.time);
            node.placement_checks.add_soon(&node.policy, &dir.key, now);
            if let Some(path) = dir.top.parent() {
                planners.remove.forget_parent(&CgroupRef { hierarchy: event.hierarchy, path });
            }
            job.add_path(&dir.top, Some(event.time));
        }
        if at_top && event.change == Change::Rmdir {
            job.trees
                .retain(|tree| (tree.cgroup.hierarchy, tree.id) != (event.hierarchy, event.id));
        }
        // What a running job does below its own directory changes no judgement.
        if at_top || job.state(node.policy.grace) != JobState::Running {
            job.note_change(event.time);
            node.inspect_soon(&dir.key, now);
        }
    }

    fn on_scan(&mut self, scan: Scan, now: Time) {
        let Self { node, planners } = self;
        // The events of a new root were dropped while this scan walked it.
        let has_new_root = scan.roots.iter().any(|new| node.roots.iter().all(|old| old != new));
        if !node.inventory.end_scan(scan.cgroups) || has_new_root && node.policy.daemon.is_some() {
            planners.scan.request();
        }
        (node.roots, node.bases, node.notes) = (scan.roots, scan.bases, scan.notes);
        node.scanned = true;
        planners.remove.on_scan(node, scan.empty_parents, now);

        for mut snapshot in scan.snapshots {
            let inventory = &self.node.inventory;
            snapshot.trees.retain(|tree| inventory.contains(tree.cgroup.hierarchy, tree.id));
            self.node.track(&snapshot.job);
            self.on_snapshot(snapshot, now);
        }
        let node = &mut self.node;
        node.runs.on_scanned(scan.began);
        for (key, job) in &mut node.jobs {
            if job.inspected.as_ref().is_none_or(|(began, _)| *began < scan.began) {
                node.inspections.add(key, job, now + SETTLE);
            }
            node.placement_checks.add(&node.policy, key, now);
        }
    }

    fn on_snapshot(&mut self, snapshot: JobSnapshot, now: Time) {
        let Self { node, planners } = self;
        let key = snapshot.job.clone();
        let Some(job) = node.jobs.get_mut(&key) else { return };
        if node.policy.daemon.is_some() && job.is_ended_by(&snapshot) {
            let id = job.id(&key);
            let escaped = job.placement.as_mut().map(|placement| placement.take_escaped(&key, &id));
            planners.escaped.follow(escaped.unwrap_or_default(), now);
        }
        let (was_running, has_members) =
            (job.state(node.policy.grace) == JobState::Running, snapshot.members.count > 0);
        // It may have left orphans, or strays that hold a device.
        if job.is_ended_by(&snapshot) && (was_running || has_members && job.quiet_since.is_none()) {
            planners.processes.request();
        }
        node.runs.on_snapshot(&snapshot);
        if snapshot.id.is_some() {
            let details = JobDetails { id: snapshot.id.clone(), ..JobDetails::default() };
            node.runs.describe(&key, details, now);
        }
        job.update(snapshot);
        if let Some(supervisor) = job.supervisor() {
            node.descent.set_id(&key, supervisor, job.id(&key));
        }
        if job.is_gone() {
            node.forget(&key);
            // This may be the idle moment that reclaim has been waiting for.
            planners.reclaim.reconsider = true;
        } else {
            self.follow_up(&key, now);
        }
    }

    /// Queues whatever a job's new state calls for.
    fn follow_up(&mut self, key: &JobKey, now: Time) {
        let Self { node, planners } = self;
        let Some(job) = node.jobs.get(key) else { return };
        let (state, partial, stale) = (job.state(node.policy.grace), job.partial, job.is_stale());
        let grace_ends = job.grace_ends(&node.policy, now);
        if stale {
            node.inspect_soon(key, now);
        }
        match state {
            JobState::Running if partial => node.retry(key, now),
            JobState::Running => {}
            _ if key.scheduler.releases_its_jobs() => node.retry(key, now),
            JobState::Stray { confirmed: false }
                if node.policy.daemon.is_none() && !node.policy.seek_kill_proof => {}
            JobState::Leaked { confirmed: false } | JobState::Stray { confirmed: false } => {
                node.inspect_at(key, grace_ends);
            }
            JobState::Leaked { confirmed: true } => planners.remove.consider(node, key),
            JobState::Stray { confirmed: true } => {
                planners.kill.consider(node, &mut planners.controller, key, now)
            }
            JobState::Unknown => node.retry(key, now),
        }
    }

    fn after_purge(&mut self, result: &ActionResult, now: Time) {
        if let Some(job) = result.action.subject.job().filter(|_| result.effect.changed) {
            self.node.memory.drains.add(job.clone(), now);
        }
        self.planners.processes.request();
    }

    fn on_result(&mut self, result: &ActionResult, now: Time) {
        let Self { node, planners } = self;
        node.runs.on_result(result, now);
        let changed_meanwhile = match result.action.kind {
            ActionKind::Remove { .. } | ActionKind::RemoveRecreated(_) => {
                planners.remove.on_result(node, result, now)
            }
            ActionKind::Kill { .. } => planners.kill.on_result(node, result, now),
            ActionKind::Reattach { .. } => return planners.reattach.on_result(node, result, now),
            ActionKind::Reclaim { .. } => return planners.reclaim.on_result(result),
            ActionKind::KillOrphans { .. } => {
                planners.orphans.on_result(node, result, now);
                return planners.processes.request();
            }
            ActionKind::KillOutside { .. } => {
                planners.outside.on_result(node, result, now);
                return planners.processes.request();
            }
            ActionKind::Purge { .. } => {
                planners.purge.on_result(node, result, now);
                return self.after_purge(result, now);
            }
            ActionKind::Release => return,
        };
        if let Some(key) = changed_meanwhile {
            self.follow_up(key, now);
        }
    }
}
