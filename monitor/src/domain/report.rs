//! What cgsteward tells people and programs about a node. The field names are a public interface.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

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
    #[serde(default)]
    pub unchecked: Vec<String>,
}

impl Report {
    /// Applies `critical` under `[check]`.
    pub fn escalate(&mut self, kinds: &BTreeSet<FindingKind>) {
        for finding in &mut self.findings {
            finding.critical |= kinds.contains(&finding.kind);
        }
    }

    /// Replaces what one scan found with what longer watching found in the same cgroups.
    pub fn merge_daemon_report(&mut self, watched: &Self) {
        let mut agreed = BTreeMap::new();
        let watched_jobs: BTreeMap<_, _> =
            watched.jobs.iter().map(|job| (&job.cgroups, job)).collect();
        for job in &mut self.jobs {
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
        for finding in &mut self.findings {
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
        self.findings.extend(outlived.filter(|_| watched.roots == self.roots).cloned());
        let mut told = BTreeSet::new();
        self.findings.retain(|finding| {
            finding.job.is_none() || told.insert((finding.kind, finding.subject()))
        });
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobReport {
    pub scheduler: String,
    pub id: String,
    pub state: State,
    pub reason: String,
    /// Its top directory in each hierarchy.
    pub cgroups: Vec<String>,
    pub cgroup_ids: Vec<u64>,
    pub oom_kills: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    Ended,
    Unknown,
}

impl State {
    pub const ALL: [Self; 3] = [Self::Running, Self::Ended, Self::Unknown];

    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Ended => "ended",
            Self::Unknown => "unknown",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub scheduler: Option<String>,
    pub job: Option<String>,
    pub evidence: String,
    pub advice: String,
    /// It has not yet lasted a grace period, and may be a job that is starting or ending.
    pub provisional: bool,
    /// New jobs should keep off the node.
    pub critical: bool,
}

impl Finding {
    pub fn of_node(kind: FindingKind, evidence: String, advice: String) -> Self {
        Self {
            kind,
            scheduler: None,
            job: None,
            evidence,
            advice,
            provisional: false,
            critical: kind.is_critical(),
        }
    }

    /// `SCHEDULER job ID`, `SCHEDULER` or `node`.
    pub fn subject(&self) -> String {
        let scheduler = self.scheduler.as_deref().unwrap_or("node");
        self.job.as_ref().map_or_else(|| scheduler.to_owned(), |id| format!("{scheduler} job {id}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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
}

impl FindingKind {
    pub const ALL: [Self; 10] = [
        Self::Leaked,
        Self::Stray,
        Self::Stuck,
        Self::PartialAttach,
        Self::Escaped,
        Self::Unlimited,
        Self::ControllerMissing,
        Self::PhantomAllocation,
        Self::KmemPressure,
        Self::Config,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Leaked => "leaked",
            Self::Stray => "stray",
            Self::Stuck => "stuck",
            Self::Unlimited => "unlimited",
            Self::ControllerMissing => "controller_missing",
            Self::PhantomAllocation => "phantom_allocation",
            Self::Config => "config",
            Self::PartialAttach => "partial_attach",
            Self::Escaped => "escaped",
            Self::KmemPressure => "kmem_pressure",
        }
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
    pub unchecked: usize,
}
