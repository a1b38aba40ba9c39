//! What cgsteward tells people and programs about a node. The field names are a public interface.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use strum::{EnumIter, EnumString, IntoStaticStr, VariantNames};

use super::devices::DeviceReport;
use super::leftovers::by_user::Deletion;
use super::processes::{ProcessEntry, Spared, short_id};
use super::used::Used;

pub const SCHEMA: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub schema: u32,
    pub jobs: Vec<JobReport>,
    pub findings: Vec<Finding>,
    /// How many cgroups each hierarchy has.
    pub cgroups: BTreeMap<String, usize>,
    /// The directories that were looked in.
    pub roots: Vec<String>,
    /// The directories in which schedulers keep their jobs.
    pub bases: Vec<String>,
    /// What could not be seen, and why.
    pub notes: Vec<String>,
    /// The checks of settings that could not run, and why.
    pub unchecked: Vec<String>,
    /// The kinds of finding that may be missing, because some evidence has not been read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unseen: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<DeviceReport>,
    /// Which jobs have no fence that tells their devices.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub device_notes: Vec<String>,
    /// The entries of scratch directories that are out of sight, and not yet deleted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub deletions: Vec<Deletion>,
}

impl Report {
    /// Applies `critical` under `[check]`. A finding that has an excuse is never critical.
    pub fn escalate(&mut self, kinds: &BTreeSet<FindingKind>) {
        for finding in &mut self.findings {
            finding.critical =
                finding.excuse.is_none() && (finding.critical || kinds.contains(&finding.kind));
        }
    }

    /// Replaces what one scan found with what longer watching found in the same cgroups.
    pub fn merge_daemon_report(&mut self, watched: &Self) {
        let named: BTreeMap<_, _> =
            watched.jobs.iter().map(|job| ((&job.scheduler, &job.id), job)).collect();
        for job in self.jobs.iter_mut().filter(|job| job.user.is_none()) {
            let known = named.get(&(&job.scheduler, &job.id)).copied();
            (job.user, job.array_id) =
                known.map(|known| (known.user.clone(), known.array_id.clone())).unwrap_or_default();
        }
        let mut agreed = BTreeMap::new();
        let watched_jobs: BTreeMap<_, _> =
            watched.jobs.iter().map(|job| (&job.cgroups, job)).collect();
        for job in self.jobs.iter_mut().filter(|job| !job.cgroups.is_empty()) {
            let same = |other: &&&JobReport| other.cgroup_ids == job.cgroup_ids;
            if let Some(&other) = watched_jobs.get(&job.cgroups).filter(same) {
                agreed.insert((job.scheduler.clone(), job.id.clone()), (job, other));
            }
        }
        let watched_findings: BTreeMap<_, _> = (watched.findings.iter())
            .rev()
            .map(|finding| {
                (
                    (
                        finding.scheduler.clone(),
                        finding.job.as_ref(),
                        finding.kind.as_seen_by_scan(),
                    ),
                    finding,
                )
            })
            .collect();
        for finding in self.findings.iter_mut().filter(|one| !one.kind.is_outside_cgroups()) {
            let name = finding.scheduler.clone().zip(finding.job.clone());
            let Some((job, other)) = name.and_then(|name| agreed.get_mut(&name)) else { continue };
            if let Some(&better) = watched_findings.get(&(
                finding.scheduler.clone(),
                Some(&other.id),
                finding.kind.as_seen_by_scan(),
            )) && (finding.provisional || !better.provisional)
            {
                finding.clone_from(better);
                job.clone_from(other);
            }
        }
        // Only a daemon sees a mkdir fail.
        if let Some(pressure) = watched.findings.iter().find(|finding| {
            finding.kind == FindingKind::KmemPressure && watched.roots == self.roots
        }) {
            self.findings.retain(|finding| finding.kind != FindingKind::KmemPressure);
            self.findings.push(pressure.clone());
        }
        // Nor can one scan tie a task to the job that it left, once that has ended.
        let running: BTreeSet<_> = (watched.jobs.iter().filter(|job| job.state == State::Running))
            .map(|job| (Some(&job.scheduler), Some(&job.id)))
            .collect();
        let outlived = watched.findings.iter().filter(|finding| {
            finding.kind == FindingKind::Escaped
                && !running.contains(&(finding.scheduler.as_ref(), finding.job.as_ref()))
        });
        if watched.roots == self.roots {
            // Only a daemon knows for how long these have lasted.
            let lasts = |it: &&Finding| {
                matches!(it.kind, FindingKind::MemoryShort | FindingKind::DeviceUnfenced)
            };
            self.findings.retain(|finding| !lasts(&finding));
            self.findings.extend(outlived.chain(watched.findings.iter().filter(lasts)).cloned());
            for device in &mut self.devices {
                let known = watched.devices.iter().find(|it| it.path == device.path);
                known.inspect(|known| device.merge_daemon_report(known));
            }
            self.merge_process_findings(watched);
        }
        let mut told = BTreeSet::new();
        self.findings.retain(|finding| {
            finding.job.is_none() || told.insert((finding.kind, finding.subject()))
        });
    }

    /// Only a daemon knows descent, so to one scan an orphan looks like a process of no job.
    fn merge_process_findings(&mut self, watched: &Self) {
        let theirs = || watched.findings.iter().filter(|finding| finding.kind.is_outside_cgroups());
        self.findings.retain(|ours| {
            let replaces = |other: &Finding| {
                (other.kind, other.subject()) == (ours.kind, ours.subject())
                    || other.kind == FindingKind::Orphan
                        && ours.user.is_some()
                        && other.user == ours.user
            };
            !theirs().any(replaces)
        });
        self.findings.extend(theirs().cloned());
        let ours = BTreeSet::from_iter(self.jobs.iter().map(|job| (&job.scheduler, &job.id)));
        let ended = watched.jobs.iter().filter(|job| {
            job.cgroups.is_empty()
                && job.state != State::Running
                && !ours.contains(&(&job.scheduler, &job.id))
        });
        self.jobs.extend(Vec::from_iter(ended.cloned()));
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobReport {
    pub scheduler: String,
    pub id: String,
    pub state: State,
    pub reason: String,
    /// The job's top directory in each hierarchy.
    pub cgroups: Vec<String>,
    pub cgroup_ids: Vec<u64>,
    pub oom_kills: u64,
    pub user: Option<String>,
    /// The job's id as an array task, such as `6_5`.
    pub array_id: Option<String>,
    /// What it has used so far, if it is running and a daemon has sampled it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub used: Option<Box<Used>>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr, VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Running,
    Ended,
    Unknown,
}

impl State {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub scheduler: Option<String>,
    pub job: Option<String>,
    /// The owner of the processes, if they are outside the jobs' cgroups.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The id of a container that is outside every job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    pub evidence: String,
    pub advice: String,
    /// The fault has not yet lasted a grace period, so its job may only be starting or ending.
    pub provisional: bool,
    /// New jobs should keep off the node.
    pub critical: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excuse: Option<Excuse>,
}

/// Why a finding drains no node, whatever its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Excuse {
    /// The site has exempted all of the processes.
    Exempt,
    /// The controller still lists the job, so the processes may be its work.
    JobListed,
    /// The controller has not said that the job has ended, and the fault may yet be confirmed.
    AwaitsController,
    /// The processes may be exempt by a name that cannot be looked up.
    MayBeExempt,
    /// A limit that a user has set can cause it.
    OwnLimit,
}

impl Excuse {
    /// Gives the excuse of a finding about these processes, if all of them are or may be exempt.
    pub fn of_processes(entries: &[ProcessEntry]) -> Option<Self> {
        let is_exempt = |entry: &ProcessEntry| {
            entry.is_exempt
                || matches!(
                    entry.spared,
                    Some(Spared::ExemptUser | Spared::ExemptGroup | Spared::ExemptExecutable)
                )
        };
        let mut others = entries.iter().filter(|entry| !is_exempt(entry)).peekable();
        if others.peek().is_none() {
            return Some(Self::Exempt);
        }
        let may_be_exempt = |entry: &ProcessEntry| {
            matches!(entry.spared, Some(Spared::Unresolved(_) | Spared::Unreadable(_)))
        };
        others.all(may_be_exempt).then_some(Self::MayBeExempt)
    }
}

impl Finding {
    pub fn of_node(kind: FindingKind, evidence: String, advice: String) -> Self {
        Self {
            kind,
            scheduler: None,
            job: None,
            user: None,
            container: None,
            evidence,
            advice,
            provisional: false,
            critical: kind.is_critical(),
            excuse: None,
        }
    }

    /// Whether the finding takes the node out of service, once its report has been escalated.
    pub fn drains(&self) -> bool {
        self.critical && !self.provisional
    }

    /// `SCHEDULER job ID`, `container ID`, `user NAME`, `SCHEDULER` or `node`.
    pub fn subject(&self) -> String {
        let scheduler = self.scheduler.as_deref().unwrap_or("node");
        match (&self.job, &self.container, &self.user) {
            (Some(id), ..) => format!("{scheduler} job {id}"),
            (_, Some(id), _) => format!("container {}", short_id(id)),
            (.., Some(name)) => format!("user {name}"),
            _ => scheduler.to_owned(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[derive(EnumIter, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum FindingKind {
    Leaked,
    Stray,
    Stuck,
    PartialAttach,
    Escaped,
    Unlimited,
    ControllerMissing,
    PhantomAllocation,
    KmemPressure,
    Config,
    Orphan,
    OutsideJob,
    DeviceHeld,
    LeftoverMemory,
    MemoryShort,
    DeviceUnfenced,
    LeftoverIpc,
    LeftoverFiles,
    LeftoverMount,
    HungScript,
}

impl FindingKind {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Whether this kind comes from following processes, and not from cgroups or settings.
    pub fn is_outside_cgroups(self) -> bool {
        matches!(
            self,
            Self::Orphan
                | Self::OutsideJob
                | Self::DeviceHeld
                | Self::LeftoverMemory
                | Self::LeftoverIpc
                | Self::LeftoverFiles
                | Self::LeftoverMount
                | Self::HungScript
        )
    }

    /// Whether a finding of this kind may be about an earlier job with the same id.
    pub fn can_outlast_its_job(self) -> bool {
        self.is_outside_cgroups() || self == Self::Escaped
    }

    pub fn is_critical(self) -> bool {
        matches!(self, Self::Stray | Self::Stuck | Self::ControllerMissing)
    }

    /// What the same state looks like to someone who does not know its history.
    fn as_seen_by_scan(self) -> Self {
        match self {
            Self::Stuck => Self::Stray,
            Self::Escaped => Self::PartialAttach,
            other => other,
        }
    }
}

/// The counts behind the metrics. Provisional findings are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub cgroups: BTreeMap<String, usize>,
    pub leaked_cgroups: BTreeMap<(&'static str, String), usize>,
    pub jobs: BTreeMap<(&'static str, &'static str), usize>,
    pub findings: BTreeMap<FindingKind, usize>,
}
