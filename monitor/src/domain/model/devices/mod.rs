//! The devices that schedulers hand out: whose each is by the jobs' fences, and who holds it. Nothing is
//! repaired on this.

mod fences;
mod findings;

use std::collections::BTreeMap;
use std::time::Duration;

use self::fences::FencedJob;
use super::accounting::Accounting;
use super::agenda::{Agenda, SETTLE};
use super::controllers::Urgency;
use super::history::Runs;
use super::jobs::NodeState;
use super::processes::{DescentTable, Reading};
use super::task::Task;
use crate::domain::descent::{Descent, JobInstance};
use crate::domain::devices::{Device, DeviceInventory, FenceQuery, FenceReading, GpuMapping};
use crate::domain::error::TaskError;
use crate::domain::history::JobDetails;
use crate::domain::ids::Time;
use crate::domain::processes::ProcessEntry;
use crate::domain::sample::RunNumber;

/// The fences are read a quarter of the newest job's age apart, and at least this often.
const MAX_INTERVAL: Duration = Duration::from_secs(10);
/// By then a job that has a task has told its user.
const ASK_FOR_USER_AFTER: Duration = Duration::from_secs(3);
const RETRY_WRITE_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Devices {
    inventory: DeviceInventory,
    /// Each live run.
    jobs: BTreeMap<RunNumber, FencedJob>,
    /// The processes that the last reading found holding a device, each with its job.
    holders: Vec<(ProcessEntry, Option<JobInstance>)>,
    /// When that reading began.
    looked_at: Option<Time>,
    /// Since when each running job has held a device of another's.
    thieves: BTreeMap<RunNumber, Time>,
    /// The runs' version when `jobs` last followed them, and when that last changed.
    followed: Option<(u64, Time)>,
    /// When the fences were last read. `None` if they have not been since the runs changed.
    read_at: Option<Time>,
    is_reading: bool,
    mapping: MappingWriter,
}

#[derive(Default)]
struct MappingWriter {
    /// What is still to be written.
    waiting: Option<GpuMapping>,
    latest: Option<GpuMapping>,
    is_writing: bool,
    /// When the last write failed, and why.
    failure: Option<(Time, TaskError)>,
}

impl Devices {
    pub fn plan(&mut self, node: &mut NodeState, runs: &Runs, agenda: &mut Agenda) {
        if self.inventory.devices.is_empty() || node.policy.daemon.is_none() {
            return;
        }
        self.follow(node, runs, agenda.now);
        self.ask_for_users(node, runs, agenda.now);
        if agenda.is_due(self.reading_due()) {
            self.is_reading = true;
            agenda.start(self.task(node));
        }
        let MappingWriter { waiting, is_writing, failure, .. } = &mut self.mapping;
        let allowed_at = failure.as_ref().map_or(agenda.now, |(then, _)| *then + RETRY_WRITE_AFTER);
        if waiting.is_some() && !*is_writing && agenda.is_due(Some(allowed_at)) {
            *is_writing = true;
            agenda.start(waiting.take().map(Task::WriteGpuMapping));
        }
    }

    /// Only its controller knows the user of an allocation that has no task. That is asked once for each.
    fn ask_for_users(&mut self, node: &mut NodeState, runs: &Runs, now: Time) {
        for job in self.jobs.values_mut() {
            let key = &job.instance.job;
            let has_waited = job.allocation().is_some_and(|(devices, since)| {
                !devices.is_empty() && now >= since + ASK_FOR_USER_AFTER
            });
            if has_waited
                && key.scheduler.has_controller()
                && runs.details(key).uid.is_none()
                && !std::mem::replace(&mut job.was_user_asked_for, true)
            {
                node.controllers.ask_about_users(Urgency::new_if(true));
            }
        }
    }

    pub fn on_controller_answer(&mut self, node: &NodeState, runs: &mut Runs, now: Time) {
        let Some(Ok(listed)) = node.controllers.users(Time::default()).map(|it| &it.users) else {
            return;
        };
        for key in
            self.jobs.values().filter(|job| job.was_user_asked_for).map(|job| &job.instance.job)
        {
            if let Some(&uid) = listed.of_jobs.get(&(key.scheduler.name, findings::id(node, key)))
                && runs.details(key).uid.is_none()
            {
                let details = JobDetails {
                    uid: Some(uid),
                    user: Some(uid.0.to_string()),
                    ..JobDetails::default()
                };
                runs.describe(key, details, now);
            }
        }
        self.update_mapping(node, runs);
    }

    /// The config may name other files now.
    pub fn reconfigure(&mut self) {
        (self.mapping.latest, self.read_at) = (None, None);
    }

    /// Keeps `jobs` to the live runs. A job's devices are free as soon as it has ended.
    pub fn follow(&mut self, node: &NodeState, runs: &Runs, now: Time) {
        if self.followed.is_some_and(|(version, _)| version == runs.version()) {
            return;
        }
        let mut before = std::mem::take(&mut self.jobs);
        for run in runs.live_refs() {
            let job = before.remove(&run.number).unwrap_or_else(|| FencedJob::new(run.instance));
            self.jobs.insert(run.number, job);
        }
        (self.followed, self.read_at) = (Some((runs.version(), now)), None);
        if !before.is_empty() {
            fences::judge(&mut self.jobs, &self.inventory, now);
            self.update_mapping(node, runs);
        }
    }

    fn reading_due(&self) -> Option<Time> {
        let (_, changed) = self.followed.filter(|_| !self.is_reading)?;
        match self.read_at {
            None => Some(changed),
            Some(_) if self.jobs.is_empty() => None,
            Some(last) => Some(last + (last.since(changed) / 4).clamp(SETTLE, MAX_INTERVAL)),
        }
    }

    pub fn task(&self, node: &NodeState) -> Task {
        let query = |(&run, job): (&RunNumber, &FencedJob)| {
            let cgroups = node.cgroups_of(&job.instance.job);
            let directory = cgroups.map_or(&job.instance.job, |(directory, _)| directory).clone();
            FenceQuery {
                run,
                directory,
                trees: cgroups.map(|(_, it)| it.trees.clone()).unwrap_or_default(),
            }
        };
        let devices = Vec::from_iter(self.inventory.devices.keys().copied());
        Task::ReadFences {
            jobs: self.jobs.iter().filter(|_| !devices.is_empty()).map(query).collect(),
            devices,
        }
    }

    pub fn on_fences(
        &mut self,
        node: &NodeState,
        runs: &mut Runs,
        readings: Vec<FenceReading>,
        now: Time,
    ) {
        (self.is_reading, self.read_at) = (false, Some(now));
        for FenceReading { run, fence, had_task } in readings {
            if let Some(job) = self.jobs.get_mut(&run) {
                // A command that looks once has nothing to compare with.
                job.on_reading(fence, had_task || node.policy.daemon.is_none(), now);
            }
        }
        fences::judge(&mut self.jobs, &self.inventory, now);
        for (&number, job) in &self.jobs {
            if let Some((devices, _)) = job.allocation()
                && runs.live_ref(&job.instance.job).is_some_and(|run| run.number == number)
            {
                let paths = devices
                    .iter()
                    .filter_map(|it| Some(self.inventory.devices.get(it)?.path.clone()));
                let details =
                    JobDetails { devices: Some(paths.collect()), ..JobDetails::default() };
                runs.describe(&job.instance.job, details, now);
            }
        }
        self.update_mapping(node, runs);
    }

    /// Takes `None` for a reading that has failed.
    pub fn on_processes(
        &mut self,
        (node, descent): (&NodeState, &DescentTable),
        accounting: &mut Accounting,
        reading: Option<&Reading>,
    ) {
        let Some(reading) = reading else {
            return (self.holders, self.thieves, self.looked_at) = Default::default();
        };
        if self.inventory != reading.table.devices {
            // What a fence was read to give may have been for another list of devices.
            self.inventory.clone_from(&reading.table.devices);
            (self.jobs, self.followed) = Default::default();
        }
        let holder = |(entry, own): (&ProcessEntry, Option<&Descent>)| {
            let in_cgroup = entry.job().map(|job| node.run_ids.job_of(job));
            let by_name = in_cgroup.or(descent.prologs.job_of(entry.lineage));
            let by_name = by_name.map(|job| JobInstance { job: job.clone(), supervisor: None });
            (entry.clone(), own.map(|it| it.instance.clone()).or(by_name))
        };
        self.holders =
            reading.entries().filter(|(entry, _)| !entry.devices.is_empty()).map(holder).collect();
        let began = reading.table.began;
        self.looked_at = Some(began);
        for (&run, job) in &mut self.jobs {
            let Some((devices, since)) = job.allocation().filter(|(_, since)| *since <= began)
            else {
                continue;
            };
            let devices = devices.clone();
            for (&number, device) in
                self.inventory.devices.iter().filter(|(it, _)| devices.contains(it))
            {
                let is_own = |(entry, of): &(ProcessEntry, Option<JobInstance>)| {
                    of.as_ref() == Some(&job.instance) && entry.devices.contains(&device.path)
                };
                let is_open = self.holders.iter().any(is_own);
                job.opened.extend(is_open.then_some((number, began)));
                accounting.on_device_look(run, &device.path, is_open, began.since(since));
            }
        }
        let thieves =
            Vec::from_iter(self.jobs.keys().filter(|run| !self.stolen_by(run).is_empty()).copied());
        self.thieves = thieves
            .into_iter()
            .map(|run| (run, *self.thieves.get(&run).unwrap_or(&began)))
            .collect();
    }

    /// At a daemon's start, the files keep what the last one wrote until every job's fence is known.
    fn update_mapping(&mut self, node: &NodeState, runs: &Runs) {
        let is_first = self.mapping.latest.is_none();
        if !node.policy.writes_gpu_mapping
            || is_first && !self.jobs.values().all(FencedJob::is_settled)
        {
            return;
        }
        let of_gpu = |(number, device): (_, &Device)| {
            let jobs =
                self.jobs.values().filter(|job| job.has(number)).map(|job| &job.instance.job);
            Some((
                device.gpu.clone()?,
                jobs.map(|job| (findings::id(node, job), runs.details(job).uid)).collect(),
            ))
        };
        let mapping = Some(self.inventory.devices.iter().filter_map(of_gpu).collect());
        if mapping != self.mapping.latest {
            (self.mapping.waiting, self.mapping.latest) = (mapping.clone(), mapping);
        }
    }

    pub fn on_mapping_written(&mut self, result: Result<(), TaskError>, now: Time) {
        let writer = &mut self.mapping;
        (writer.is_writing, writer.failure) = (false, result.err().map(|error| (now, error)));
        if writer.failure.is_some() {
            writer.waiting.clone_from(&writer.latest);
        }
    }
}
