//! The audit log: one JSON object a line, before each action and after it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use serde::Serialize;

use crate::domain::action::{Action, Subject};
use crate::domain::evidence::Process;
use crate::domain::ids::CgroupId;
use crate::domain::leftovers::LeftoverObject;
use crate::domain::outcome::{Failure, Outcome};
use crate::domain::roots::Roots;
use crate::kernel::line_file::LineFile;

const SCHEMA: u32 = 1;

#[derive(Serialize)]
pub struct AuditRecord {
    schema: u32,
    time: String,
    action: &'static str,
    /// `intent` or `result`.
    phase: &'static str,
    scheduler: Option<&'static str>,
    job: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<String>,
    evidence: String,
    cgroups: Vec<Cgroup>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub processes: Vec<Process>,
    /// The largest of those that a purge is to delete, or has deleted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<LeftoverObject>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deleted: Option<Deleted>,
    /// Its memory is reclaimed before the removal.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub reclaim: bool,
    /// How a reclaim is done.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Deleted {
    pub count: usize,
    pub bytes: u64,
}

#[derive(Serialize)]
struct Cgroup {
    path: String,
    id: CgroupId,
}

impl AuditRecord {
    pub fn intent(action: &Action, roots: &Roots) -> Self {
        let cgroups = action.cgroups().into_iter();
        Self {
            scheduler: action.subject().scheduler().map(|scheduler| scheduler.name),
            job: action.subject().id().map(str::to_owned),
            user: match action.subject() {
                Subject::User { name } => Some(name.to_owned()),
                _ => None,
            },
            cgroups: cgroups.map(|(cgroup, id)| Cgroup { path: roots.show(cgroup), id }).collect(),
            ..Self::new(action.name(), action.evidence.clone())
        }
    }

    /// The result of a purge whose intent an earlier daemon recorded.
    pub fn recovered_purge(
        scheduler: Option<&'static str>,
        job: String,
        outcome: &Outcome,
    ) -> Self {
        let evidence = "an earlier daemon left its journal".to_owned();
        let mut record = Self { scheduler, job: Some(job), ..Self::new("purge", evidence) };
        record.conclude(outcome);
        record
    }

    /// The result of the deletion that a purge by user has left to be done later.
    pub fn emptied_bin(
        action: &'static str,
        user: String,
        evidence: String,
        outcome: &Outcome,
    ) -> Self {
        let mut record = Self { user: Some(user), ..Self::new(action, evidence) };
        record.conclude(outcome);
        record
    }

    fn new(action: &'static str, evidence: String) -> Self {
        Self {
            schema: SCHEMA,
            time: timestamp(),
            action,
            phase: "intent",
            scheduler: None,
            job: None,
            user: None,
            evidence,
            cgroups: Vec::new(),
            processes: Vec::new(),
            files: Vec::new(),
            deleted: None,
            reclaim: false,
            method: None,
            result: None,
            reason: None,
        }
    }

    /// Turns the intent into its result.
    pub fn conclude(&mut self, outcome: &Outcome) {
        (self.time, self.phase) = (timestamp(), "result");
        (self.result, self.reason) = (Some(outcome.name()), outcome.reason());
    }
}

fn timestamp() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

#[derive(Clone)]
pub struct Audit {
    path: PathBuf,
    failures: Arc<AtomicU64>,
}

impl Audit {
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), failures: Arc::default() }
    }

    pub fn count_failures_with(&mut self, other: &Self) {
        self.failures = other.failures.clone();
    }

    pub fn failures(&self) -> u64 {
        self.failures.load(Ordering::Relaxed)
    }

    /// Opens the file each time, so that rotating it needs no signal.
    pub fn append(&self, records: &[AuditRecord]) -> Result<(), Failure> {
        let path = &self.path;
        (LineFile::open(path).and_then(|mut file| file.append(records)))
            .inspect_err(|_| _ = self.failures.fetch_add(1, Ordering::Relaxed))
            .map_err(|error| Failure {
                operation: Failure::WRITE_AUDIT_LOG,
                object: format!("{path:?}"),
                error: error.to_string(),
            })
    }
}
