//! The devices that schedulers hand out, and what a job's fence says of them. The serialized names are
//! a public interface.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::evidence::Tree;
use super::ids::{Pid, Uid};
use super::job::JobKey;
use super::sample::RunNumber;
use super::scheduler::Scheduler;

/// Starts the part of a finding's evidence that names the job whose device is held. Only root and
/// `reader_group` are told that part.
pub const ROBBED: &str = "; allocated to ";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceNumber {
    pub is_block: bool,
    pub major: u32,
    pub minor: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// The first path under which it was found, escaped.
    pub path: String,
    pub gpu: Option<GpuName>,
}

/// What NVIDIA's tools call a GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuName {
    /// Its place in PCI order, which is not its minor number.
    pub index: usize,
    pub uuid: String,
}

/// What a scheduler's config says of this node's devices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ScheduledDevices {
    /// Those to watch, besides the usual GPUs.
    pub paths: Vec<PathBuf>,
    pub fence: Option<FenceRule<Vec<PathBuf>>>,
}

/// A config asks that each job reach only its own of these devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FenceRule<Devices> {
    pub devices: Devices,
    /// Several jobs can be given one of them, as shards or through MPS.
    pub are_shared: bool,
    pub setting: &'static str,
}

/// The node's devices at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceInventory {
    pub devices: BTreeMap<DeviceNumber, Device>,
    pub rules: BTreeMap<Scheduler, FenceRule<BTreeSet<DeviceNumber>>>,
}

/// What a fence does with a task that opens a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Denied,
    /// A rule for this very device allows it.
    Granted,
    /// It is allowed like any device that the fence does not name.
    Unnamed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fence {
    /// The job has no devices cgroup on v1, or no device program on v2.
    Absent,
    Present {
        access: BTreeMap<DeviceNumber, Access>,
        /// It is a v1 list of denials, which cannot name what it grants.
        only_denies: bool,
    },
    /// Holds why it could not be read or understood.
    Unknown(String),
}

#[derive(Clone, Debug)]
pub struct FenceQuery {
    pub run: RunNumber,
    /// The name of the job's directories.
    pub directory: JobKey,
    pub trees: Vec<Tree>,
}

#[derive(Clone, Debug)]
pub struct FenceReading {
    pub run: RunNumber,
    pub fence: Fence,
    /// The job had a process other than its supervisors before the fence was read. A scheduler has
    /// finished the fence by then.
    pub had_task: bool,
}

/// The jobs that each GPU is allocated to, by their ids and users, for the vendors' exporters.
pub type GpuMapping = Vec<(GpuName, Vec<(String, Option<Uid>)>)>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceReport {
    pub path: String,
    #[serde(flatten)]
    pub gpu: Option<GpuName>,
    pub jobs: Vec<DeviceJob>,
    pub holders: Vec<DeviceHolder>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceJob {
    pub scheduler: String,
    pub id: String,
    pub user: Option<String>,
    /// For how long a daemon has known it to be the job's.
    pub allocated_seconds: Option<u64>,
    /// For how long no reading has found it open in the job. It is zero while it is open.
    pub unopened_seconds: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceHolder {
    pub pid: Pid,
    pub uid: Uid,
    pub comm: String,
    pub scheduler: Option<String>,
    pub job: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum DeviceState {
    /// No job is known to have it.
    Unallocated,
    Opened,
    Idle,
}

impl DeviceReport {
    pub fn state(&self) -> DeviceState {
        match self.jobs.iter().any(|job| self.holders.iter().any(|holder| holder.is_of(job))) {
            true => DeviceState::Opened,
            false if self.jobs.is_empty() => DeviceState::Unallocated,
            false => DeviceState::Idle,
        }
    }

    /// Takes what a daemon knows by watching: whose it is and since when, and the holders' descent.
    pub fn merge_daemon_report(&mut self, watched: &Self) {
        self.jobs.clone_from(&watched.jobs);
        for holder in self.holders.iter_mut().filter(|holder| holder.job.is_none()) {
            let known =
                watched.holders.iter().find(|it| (it.pid, &it.comm) == (holder.pid, &holder.comm));
            known.inspect(|&known| holder.clone_from(known));
        }
        for job in
            self.jobs.iter_mut().filter(|job| self.holders.iter().any(|holder| holder.is_of(job)))
        {
            job.unopened_seconds = Some(0);
        }
    }
}

impl DeviceHolder {
    fn is_of(&self, job: &DeviceJob) -> bool {
        (self.scheduler.as_ref(), self.job.as_ref()) == (Some(&job.scheduler), Some(&job.id))
    }
}

impl Fence {
    /// The devices that the job was given. `None` if its fence does not tell. Takes those that its
    /// scheduler is known to fence, if any are.
    pub fn allocation(
        &self,
        fenced: Option<&BTreeSet<DeviceNumber>>,
    ) -> Option<BTreeSet<DeviceNumber>> {
        let Self::Present { access, only_denies } = self else { return None };
        let with = |wanted| {
            access.iter().filter(move |(_, found)| **found == wanted).map(|(number, _)| *number)
        };
        let granted = BTreeSet::from_iter(with(Access::Granted));
        let is_given = |device: &DeviceNumber| match fenced {
            Some(fenced) => *only_denies && fenced.contains(device),
            // A fence that hides some of a driver's devices leaves the job its own.
            None => {
                granted.is_empty() && with(Access::Denied).any(|other| other.major == device.major)
            }
        };
        let tells = fenced.is_some() || access.values().any(|found| *found != Access::Unnamed);
        tells.then(|| {
            with(Access::Unnamed).filter(is_given).chain(granted.iter().copied()).collect()
        })
    }

    pub fn denies_any(&self) -> bool {
        matches!(self, Self::Present { access, .. } if access.values().any(|it| *it == Access::Denied))
    }
}

#[cfg(test)]
mod tests {
    use super::Access::*;
    use super::*;

    #[test]
    fn each_schedulers_way_of_fencing_gives_the_jobs_own_devices() {
        let number = |minor| DeviceNumber {
            is_block: false,
            major: if minor < 2 { 195 } else { 226 },
            minor,
        };
        let both = BTreeSet::from([number(0), number(1)]);
        for (name, access, only_denies, fenced, expected) in [
            ("a program that names each", [Denied, Granted, Unnamed], false, true, Some(vec![1])),
            ("the same, with none", [Denied, Denied, Unnamed], false, true, Some(vec![])),
            ("a program for other devices", [Unnamed; 3], false, false, None),
            ("v1 denials", [Unnamed, Denied, Unnamed], true, true, Some(vec![0])),
            ("v1, with all of them", [Unnamed; 3], true, true, Some(vec![0, 1])),
            ("v1, where no config asks for a fence", [Unnamed; 3], true, false, None),
            (
                "hidden GPUs, with no config known",
                [Unnamed, Denied, Unnamed],
                false,
                false,
                Some(vec![0]),
            ),
            ("a list of what is allowed", [Granted, Denied, Denied], false, false, Some(vec![0])),
        ] {
            let fence =
                Fence::Present { access: (0..).map(number).zip(access).collect(), only_denies };
            let found = fence.allocation(fenced.then_some(&both));
            assert_eq!(
                found.map(|all| Vec::from_iter(all.iter().map(|it| it.minor))),
                expected,
                "{name}"
            );
        }
    }
}
