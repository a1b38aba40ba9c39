//! What cgsteward tells people and programs about a node. The field names are a public interface.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::job::Scheduler;

pub const SCHEMA: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub schema: u32,
    pub jobs: Vec<JobReport>,
    pub findings: Vec<Finding>,
    /// How many cgroups each hierarchy has.
    pub cgroups: BTreeMap<String, usize>,
    /// The directories in which schedulers keep their jobs.
    pub bases: Vec<String>,
    /// What could not be seen, and why.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobReport {
    pub scheduler: Scheduler,
    pub id: String,
    pub state: State,
    pub reason: String,
    /// Its top directory in each hierarchy.
    pub cgroups: Vec<String>,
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
    pub kind: Kind,
    pub scheduler: Option<Scheduler>,
    pub job: Option<String>,
    pub evidence: String,
    pub advice: String,
    /// It has not yet lasted a grace period, and may be a job that is starting or ending.
    pub provisional: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Leaked,
    Stray,
    Stuck,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Leaked, Self::Stray, Self::Stuck];

    pub fn name(self) -> &'static str {
        match self {
            Self::Leaked => "leaked",
            Self::Stray => "stray",
            Self::Stuck => "stuck",
        }
    }
}

/// The counts behind the metrics. Provisional findings are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub cgroups: BTreeMap<String, usize>,
    pub leaked_cgroups: BTreeMap<(Scheduler, String), usize>,
    pub jobs: BTreeMap<(Scheduler, &'static str), usize>,
    pub findings: BTreeMap<Kind, usize>,
}
