//! The result of checking a node's settings: what passed, what is wrong, and what was not checked.

use serde::Serialize;

use super::job::{JobKey, Scheduler};
use super::report::{Finding, Kind};
use super::roots::Place;

/// What the checks need to know of the model.
#[derive(Clone, Debug, Default)]
pub struct Patient {
    pub bases: Vec<(Place, Scheduler)>,
    pub jobs: Vec<Tenant>,
}

#[derive(Clone, Debug)]
pub struct Tenant {
    pub key: JobKey,
    pub id: String,
    pub tops: Vec<Place>,
    pub running: bool,
    /// It has neither a supervisor nor a process.
    pub deserted: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Checkup {
    pub checks: Vec<Check>,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    Failed,
    Unchecked,
}

impl Checkup {
    pub fn note(&mut self, name: &'static str, status: Status, detail: impl Into<String>) {
        self.checks.push(Check { name, status, detail: detail.into() });
    }

    /// Records a check that passes if it found nothing.
    pub fn expect_none(
        &mut self,
        name: &'static str,
        passed: impl Into<String>,
        found: impl IntoIterator<Item = Finding>,
    ) {
        let before = self.findings.len();
        self.findings.extend(found);
        match self.findings.get(before) {
            Some(first) => {
                self.note(name, Status::Failed, format!("see {} below", first.kind.name()))
            }
            None => self.note(name, Status::Passed, passed),
        }
    }
}

impl Scheduler {
    pub fn finding(
        self,
        kind: Kind,
        evidence: impl Into<String>,
        advice: impl Into<String>,
    ) -> Finding {
        Finding { scheduler: Some(self), ..Finding::of_node(kind, evidence.into(), advice.into()) }
    }
}
