//! The result of checking a node's settings: what passed, what is wrong, and what was not checked.

use serde::Serialize;

use super::ids::ProcessId;
use super::job::JobKey;
use super::ram::MemoryOffer;
use super::report::Finding;
use super::roots::CgroupRef;
use super::scheduler::Scheduler;

/// What the checks need to know of the model.
#[derive(Clone, Debug, Default)]
pub struct CheckInput {
    pub bases: Vec<(CgroupRef, Scheduler)>,
    pub jobs: Vec<JobSummary>,
}

#[derive(Clone, Debug)]
pub struct JobSummary {
    pub key: JobKey,
    pub id: String,
    pub tops: Vec<CgroupRef>,
    pub supervisor: Option<ProcessId>,
    /// It has neither a supervisor nor a process.
    pub is_empty: bool,
}

#[derive(Clone, Debug, Default)]
pub struct CheckResults {
    pub checks: Vec<Check>,
    /// What is worth knowing and needs no action.
    pub notes: Vec<String>,
    pub memory_offers: Vec<MemoryOffer>,
    /// Only `doctor` asks for these.
    pub hooks: Vec<Hook>,
}

/// A place where a scheduler can be set to run us, such as its epilog or its health check.
#[derive(Clone, Debug)]
pub struct Hook {
    pub name: &'static str,
    pub scheduler: Scheduler,
    pub needs_daemon: bool,
    pub state: HookState,
}

#[derive(Clone, Debug)]
pub enum HookState {
    /// The site has not set it up, which is no fault. This says how to.
    Absent(String),
    /// Nothing was found that would keep it from running. This says what runs.
    Working(String),
    Broken {
        evidence: String,
        advice: String,
    },
    /// It could not be checked, for this reason.
    Unknown(String),
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    #[serde(skip)]
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    Failed,
    /// It applies to this node, and could not run.
    Unchecked,
    /// It does not apply here, or is switched off.
    #[serde(rename = "unchecked")]
    Skipped,
    /// It can give no verdict beside the jobs that are here now, which is nothing to warn of.
    #[serde(rename = "unchecked")]
    Postponed,
}

impl Check {
    /// It has something to say that no finding says.
    fn is_inconclusive(&self) -> bool {
        self.status == Status::Unchecked
            || self.status == Status::Failed && self.findings.is_empty()
    }
}

impl CheckResults {
    pub fn note(&mut self, name: &'static str, status: Status, detail: impl Into<String>) {
        self.checks.push(Check { name, status, detail: detail.into(), findings: Vec::new() });
    }

    /// Records a check that passes if it found nothing.
    pub fn expect_none(
        &mut self,
        name: &'static str,
        passed: impl Into<String>,
        found: impl IntoIterator<Item = Finding>,
    ) {
        let findings = Vec::from_iter(found);
        let (status, detail) = match findings.first() {
            Some(first) => (Status::Failed, format!("see {} below", first.kind.name())),
            None => (Status::Passed, passed.into()),
        };
        self.checks.push(Check { name, status, detail, findings });
    }

    /// Records what a check found although it could not run in full.
    pub fn incomplete(&mut self, name: &'static str, why: &str, findings: Vec<Finding>) {
        self.checks.push(Check { name, status: Status::Unchecked, detail: why.into(), findings });
    }

    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.checks.iter().flat_map(|check| &check.findings)
    }

    /// `NAME: why` for each check that gave no verdict.
    pub fn unchecked(&self) -> Vec<String> {
        let inconclusive = self.checks.iter().filter(|check| check.is_inconclusive());
        inconclusive.map(|check| format!("{}: {}", check.name, check.detail)).collect()
    }

    /// Keeps the findings of each earlier check that could not run this time. All of a scheduler's
    /// checks depend on the one that is named after it, which reads its config.
    pub fn inherit(&mut self, earlier: Self) {
        for offer in earlier.memory_offers {
            let is_its = |check: &&Check| check.name.eq_ignore_ascii_case(offer.scheduler.name);
            if self.memory_offers.is_empty()
                && self.checks.iter().find(is_its).is_some_and(Check::is_inconclusive)
            {
                self.memory_offers.push(offer);
            }
        }
        for old in earlier.checks.into_iter().filter(|old| old.status == Status::Failed) {
            let Some(finding) = old.findings.first() else { continue };
            let reads_its_config = |check: &Check| {
                finding
                    .scheduler
                    .as_ref()
                    .is_some_and(|owner| check.name.eq_ignore_ascii_case(owner))
            };
            let again = self.checks.iter().position(|check| check.name == old.name);
            let verdict = again.or_else(|| self.checks.iter().position(reads_its_config));
            if verdict.is_some_and(|index| self.checks[index].is_inconclusive()) {
                again.inspect(|&index| self.checks[index].findings.clear());
                self.checks.push(old);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::report::FindingKind;

    fn after(earlier: CheckResults, name: &'static str, status: Status) -> CheckResults {
        let mut next = CheckResults::default();
        next.note(name, status, "no answer");
        next.inherit(earlier);
        next
    }

    #[test]
    fn only_a_check_that_ran_clears_its_findings() {
        let mut results = CheckResults::default();
        results.expect_none(
            "Toy keys",
            "",
            [Finding {
                scheduler: Some("toy".into()),
                ..Finding::of_node(FindingKind::Config, "a".into(), "b".into())
            }],
        );
        for name in ["Toy keys", "Toy", "Toy keys"] {
            results = after(results, name, Status::Unchecked);
            assert_eq!(results.findings().count(), 1);
            assert_eq!(results.unchecked(), [format!("{name}: no answer")]);
        }
        for (name, status) in
            [("Toy keys", Status::Passed), ("Toy", Status::Skipped), ("Other", Status::Unchecked)]
        {
            assert_eq!(after(results.clone(), name, status).findings().count(), 0, "{name}");
        }
    }
}
