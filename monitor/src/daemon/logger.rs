//! Logs what the daemon does, and each finding when it first appears.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use tracing::{info, warn};

use crate::domain::action::ActionResult;
use crate::domain::event::{Change, Event};
use crate::domain::ids::Time;
use crate::domain::layout::LockId;
use crate::domain::model::{Input, Model};
use crate::domain::outcome::{Busy, Outcome};
use crate::domain::report::{Finding, FindingKind};
use crate::domain::text::{Printable, bytes};

const LOSS_WARNING_INTERVAL: Duration = Duration::from_mins(1);
const LOCK_WARNING_INTERVAL: Duration = Duration::from_mins(10);

/// Findings that have been logged, in order, each with a hash of its subject. Thousands of small
/// strings would each keep a page of the heap in use.
type Logged = Box<[(FindingKind, u64)]>;

#[derive(Default)]
pub struct Logger {
    job_findings: Logged,
    node_findings: Logged,
    hasher: RandomState,
    notes: Vec<String>,
    /// An input has come that can change the findings about jobs, which are costly to make.
    unreviewed: bool,
    warned_of_loss: Option<Time>,
    /// What was last said of each lock that another process holds, and when.
    locks: BTreeMap<LockId, (String, Time)>,
    /// The last poll found a blocked process.
    blocked: bool,
}

impl Logger {
    pub fn record(&mut self, model: &Model, input: &Input, now: Time) {
        self.unreviewed |= match input {
            Input::Event(_)
            | Input::EventsLost
            | Input::Supervisors(_)
            | Input::Descent(_)
            | Input::DescentRecorded
            | Input::Processes(_)
            | Input::Measured(_)
            | Input::Sampled(_)
            | Input::FinalUsage(_)
            | Input::Details(_)
            | Input::HistoryWritten(_)
            | Input::Found(_)
            | Input::Fences(_)
            | Input::Memory(_)
            | Input::MemoryCounted(_)
            | Input::Account(_)
            | Input::EpilogCalled(_)
            | Input::ReadForEpilogs(_)
            | Input::SurveyedForEpilogs(_)
            | Input::UsersSurveyedForEpilogs(_)
            | Input::EpilogsAnswered
            | Input::RepairsRecorded(_)
            | Input::MkdirFailed(_) => false,
            Input::Blocked(found) => {
                std::mem::replace(&mut self.blocked, !found.is_empty()) || self.blocked
            }
            _ => true,
        };
        match input {
            Input::EventsLost
                if self.warned_of_loss.is_none_or(|then| now > then + LOSS_WARNING_INTERVAL) =>
            {
                warn!("the event buffer overflowed; scanning again");
                self.warned_of_loss = Some(now);
            }
            Input::Event(Event {
                change: Change::OomKill { task, comm, limit_bytes, .. },
                path,
                ..
            }) => {
                let Some(dir) = model.schedulers().job_of(path) else { return };
                let cause = match limit_bytes {
                    Some(limit) => format!("at the memory limit of {}", bytes(*limit)),
                    None => "as the node ran out of memory".to_owned(),
                };
                let job = dir.key;
                info!("OOM kill in {job}: process {} ({}), {cause}", task.pid, Printable(comm));
            }
            _ => input.results().iter().for_each(|result| self.log_result(result, now)),
        }
    }

    fn log_result(&mut self, result: &ActionResult, now: Time) {
        match &result.outcome {
            Outcome::Busy(reason @ Busy::Locked { lock, .. }) => {
                let holder = reason.to_string();
                let said = |(last, then): &(String, Time)| {
                    *last == holder && now < *then + LOCK_WARNING_INTERVAL
                };
                if !self.locks.get(lock).is_some_and(said) {
                    warn!("repairs wait, since {holder}");
                    self.locks.insert(lock.clone(), (holder, now));
                }
            }
            Outcome::Failed(_) | Outcome::Signalled(_) => warn!("{}", result.describe()),
            _ => info!("{}", result.describe()),
        }
    }

    pub fn request_review(&mut self) {
        self.unreviewed = true;
    }

    /// Returns the findings that are new.
    pub fn review(&mut self, model: &Model, now: Time) -> Vec<Finding> {
        let mut notes = model.notes();
        notes.extend(model.unchecked().iter().map(|check| format!("not checked: {check}")));
        for note in notes.iter().filter(|note| !self.notes.contains(note)) {
            warn!("{note}");
        }
        self.notes = notes;
        let mut new = Vec::new();
        let of_jobs = std::mem::take(&mut self.unreviewed)
            .then(|| self.log_findings(model.job_findings(now), &mut new));
        // A finding can pass from one list to the other, so both are replaced only now.
        self.node_findings = self.log_findings(model.node_findings(), &mut new);
        if let Some(logged) = of_jobs {
            self.job_findings = logged;
        }
        new
    }

    /// Logs the confirmed findings that are new, and adds them to `new`. Returns all the confirmed ones.
    fn log_findings(
        &self,
        findings: impl Iterator<Item = Finding>,
        new: &mut Vec<Finding>,
    ) -> Logged {
        let mut logged = Vec::new();
        for finding in findings.filter(|finding| !finding.provisional) {
            let subject = finding.subject();
            let key = (finding.kind, self.hasher.hash_one(&subject));
            let lacks = |earlier: &Logged| earlier.binary_search(&key).is_err();
            if lacks(&self.job_findings) && lacks(&self.node_findings) {
                warn!("{}: {subject}: {}", finding.kind.name(), finding.evidence);
                new.push(finding);
            }
            logged.push(key);
        }
        logged.sort_unstable();
        logged.into()
    }
}
