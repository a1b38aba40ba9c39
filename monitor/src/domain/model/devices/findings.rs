//! The findings about devices, and what reports say of each.

use std::collections::BTreeSet;

use super::Devices;
use super::fences::{FencedJob, Lapse};
use crate::domain::descent::JobInstance;
use crate::domain::devices::{Device, DeviceHolder, DeviceJob, DeviceNumber, DeviceReport, ROBBED};
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::model::history::Runs;
use crate::domain::model::jobs::NodeState;
use crate::domain::model::processes::{DescentTable, describe_holders};
use crate::domain::processes::{ProcessEntry, Spared};
use crate::domain::report::{Excuse, Finding, FindingKind};
use crate::domain::sample::RunNumber;
use crate::domain::text::list;

const MAX_NAMED: usize = 8;
/// A report lists no more holders of one device than this.
const MAX_HOLDERS: usize = 1024;

/// The id that the job's scheduler shows.
pub fn id(node: &NodeState, job: &JobKey) -> String {
    node.cgroups_of(job).map_or_else(|| job.name.to_string(), |(key, job)| job.id(key))
}

impl Devices {
    pub fn findings(&self, node: &NodeState) -> Vec<Finding> {
        let has_lasted = |since: Time, seen: Option<Time>| seen >= Some(since + node.policy.grace);
        let mut findings = Vec::new();
        for (run, job) in &self.jobs {
            let (key, scheduler) = (&job.instance.job, job.instance.job.scheduler);
            let of_job = |finding| Finding { job: Some(id(node, key)), ..finding };
            if let Some(((lapse, since), rule)) =
                job.lapse.as_ref().zip(self.inventory.rules.get(&scheduler))
            {
                let what = match lapse {
                    Lapse::NoFence => {
                        format!("the job has no fence, and can reach {}", self.paths(&rule.devices))
                    }
                    Lapse::Widened(more) => {
                        format!("its fence has changed, and it can now reach {}", self.paths(more))
                    }
                    Lapse::Overlaps(taken) => format!(
                        "its fence denies nothing, though another job has {}",
                        self.paths(taken)
                    ),
                };
                let evidence = format!("the config has {}, but {what}", rule.setting);
                let advice = "look in the scheduler's log for why the fence failed, and requeue the job if it holds another's device";
                let finding = scheduler.finding(FindingKind::DeviceUnfenced, evidence, advice);
                findings.push(Finding {
                    provisional: !has_lasted(*since, self.read_at),
                    ..of_job(finding)
                });
            }
            let stolen = self.stolen_by(run);
            if let Some(since) = self.thieves.get(run).filter(|_| !stolen.is_empty()) {
                let evidence = describe_holders(&stolen) + &self.robbed(node, &stolen);
                let advice =
                    "ask the job's user to keep to its own devices, and see that jobs are fenced";
                let finding = scheduler.finding(FindingKind::DeviceHeld, evidence, advice);
                let provisional = !has_lasted(*since, self.looked_at);
                findings.push(Finding {
                    provisional,
                    excuse: Some(Excuse::JobListed),
                    ..of_job(finding)
                });
            }
        }
        findings
    }

    /// The run's processes that hold a device of another job's, each with only those devices.
    pub(super) fn stolen_by(&self, run: &RunNumber) -> Vec<ProcessEntry> {
        let Some(job) = self.jobs.get(run) else { return Vec::new() };
        let rule = self.inventory.rules.get(&job.instance.job.scheduler);
        // With no fence to go by, it may have been given a share of any device.
        let may_share = job.allocation().is_none()
            && (!job.is_settled() || rule.is_some_and(|rule| rule.are_shared));
        let is_anothers = |path: &String| {
            self.number(path).is_some_and(|it| {
                !may_share && !job.has(it) && self.jobs.values().any(|other| other.has(it))
            })
        };
        let own = self.holders.iter().filter(|(entry, of)| {
            of.as_ref() == Some(&job.instance)
                && !entry.spared.as_ref().is_some_and(Spared::covers_orphans)
        });
        let keep = |(entry, _): &(ProcessEntry, _)| {
            let devices =
                Vec::from_iter(entry.devices.iter().filter(|path| is_anothers(path)).cloned());
            (!devices.is_empty()).then(|| ProcessEntry { devices, ..entry.clone() })
        };
        own.filter_map(keep).collect()
    }

    /// The end of a finding's evidence, which names the jobs whose devices these processes hold.
    pub fn robbed(&self, node: &NodeState, holders: &[ProcessEntry]) -> String {
        let held = BTreeSet::from_iter(
            holders.iter().flat_map(|it| &it.devices).filter_map(|it| self.number(it)),
        );
        let jobs = self.jobs.values().filter(|job| held.iter().any(|device| job.has(device)));
        let name = |job: &FencedJob| {
            format!("{} job {}", job.instance.job.scheduler.name, id(node, &job.instance.job))
        };
        let names = Vec::from_iter(jobs.map(name));
        if names.is_empty() {
            String::new()
        } else {
            format!("{ROBBED}{}", list(names.iter().take(MAX_NAMED), names.len()))
        }
    }

    fn number(&self, path: &str) -> Option<&DeviceNumber> {
        self.inventory
            .devices
            .iter()
            .find(|(_, device)| device.path == path)
            .map(|(number, _)| number)
    }

    fn paths(&self, numbers: &BTreeSet<DeviceNumber>) -> String {
        let paths =
            numbers.iter().filter_map(|number| Some(&self.inventory.devices.get(number)?.path));
        list(paths.take(MAX_NAMED), numbers.len())
    }

    pub fn report(
        &self,
        node: &NodeState,
        runs: &Runs,
        descent: &DescentTable,
        now: Time,
    ) -> Vec<DeviceReport> {
        let describe = |(number, device): (&DeviceNumber, &Device)| {
            let owner = |job: &FencedJob| {
                let ((_, since), key) =
                    (job.allocation().filter(|_| job.has(number))?, &job.instance.job);
                let opened = job.opened.get(number).copied();
                let unopened = if opened.is_some() && opened == self.looked_at {
                    now
                } else {
                    opened.unwrap_or(since)
                };
                let seconds =
                    |since| node.policy.daemon.is_some().then(|| now.since(since).as_secs());
                Some(DeviceJob {
                    scheduler: key.scheduler.name.to_owned(),
                    id: id(node, key),
                    user: runs.details(key).user,
                    allocated_seconds: seconds(since),
                    unopened_seconds: seconds(unopened),
                })
            };
            let holder = |(entry, job): &(ProcessEntry, Option<JobInstance>)| DeviceHolder {
                pid: entry.process.id.pid,
                uid: entry.process.uid,
                comm: entry.process.comm.clone(),
                scheduler: job.as_ref().map(|it| it.job.scheduler.name.to_owned()),
                job: job.as_ref().map(|it| descent.id(it)),
            };
            let holders =
                self.holders.iter().filter(|(entry, _)| entry.devices.contains(&device.path));
            DeviceReport {
                path: device.path.clone(),
                gpu: device.gpu.clone(),
                jobs: self.jobs.values().filter_map(owner).collect(),
                holders: holders.take(MAX_HOLDERS).map(holder).collect(),
            }
        };
        self.inventory.devices.iter().map(describe).collect()
    }

    /// Says for each scheduler why some of its jobs' devices are not known. Takes whether that is for a
    /// fence that could not be read, or for want of one.
    pub fn describe_unknown(&self, are_unreadable: bool) -> BTreeSet<String> {
        let describe = |job: &FencedJob| {
            let (scheduler, reason) = (job.instance.job.scheduler.name, job.why_unknown()?);
            Some(format!(
                "devices: what some {scheduler} jobs were allocated is not known, since {reason}"
            ))
        };
        self.jobs
            .values()
            .filter(|job| job.is_unreadable() == are_unreadable)
            .filter_map(describe)
            .collect()
    }

    pub fn unchecked(&self) -> impl Iterator<Item = String> {
        let failure = self.mapping.failure.iter().map(|(_, error)| format!("devices: {error}"));
        self.describe_unknown(true).into_iter().chain(failure)
    }

    /// Whether a job may be unfenced, or hold another's device, with no finding.
    pub fn has_unread_fences(&self) -> bool {
        self.looked_at.is_none()
            || !self.inventory.devices.is_empty()
                && (self.followed.is_none()
                    || self.jobs.values().any(|job| !job.is_settled() || job.is_unreadable()))
    }
}
