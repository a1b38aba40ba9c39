//! The audit log: one JSON object a line, before each action and after it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use serde::Serialize;

use crate::domain::action::{Action, Subject};
use crate::domain::evidence::Process;
use crate::domain::ids::CgroupId;
use crate::domain::outcome::{Failure, Outcome};
use crate::domain::roots::Roots;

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

#[derive(Serialize)]
struct Cgroup {
    path: String,
    id: CgroupId,
}

impl AuditRecord {
    pub fn intent(action: &Action, roots: &Roots) -> Self {
        let cgroups = action.cgroups().into_iter();
        Self {
            schema: SCHEMA,
            time: timestamp(),
            action: action.name(),
            phase: "intent",
            scheduler: action.subject.scheduler().map(|scheduler| scheduler.name),
            job: action.subject.id().map(str::to_owned),
            user: match &action.subject {
                Subject::User { name, .. } => Some(name.clone()),
                _ => None,
            },
            evidence: action.evidence.clone(),
            cgroups: cgroups.map(|(cgroup, id)| Cgroup { path: roots.show(cgroup), id }).collect(),
            processes: Vec::new(),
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
        append(path, records)
            .inspect_err(|_| _ = self.failures.fetch_add(1, Ordering::Relaxed))
            .map_err(|error| Failure {
                operation: "write the audit log",
                object: format!("{path:?}"),
                error: error.to_string(),
            })
    }
}

fn append(path: &Path, records: &[AuditRecord]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut file = File::options().read(true).append(true).create(true).mode(0o640).open(path)?;
    // `clean` may share the log with a daemon, whose half-written line must not look torn.
    file.lock()?;
    // A full disk can leave half a line, which must not swallow the next record.
    let mut last = [b'\n'];
    if let Some(offset) = file.metadata()?.len().checked_sub(1) {
        file.read_at(&mut last, offset)?;
    }
    let mut lines = if last == [b'\n'] { Vec::new() } else { vec![b'\n'] };
    for record in records {
        serde_json::to_writer(&mut lines, record)?;
        lines.push(b'\n');
    }
    let written = file.write_all(&lines);
    file.unlock().and(written)
}
