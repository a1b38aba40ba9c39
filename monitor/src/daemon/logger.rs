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
use crate::domain::repairs::RecordResult;
use crate::domain::report::{Finding, FindingKind};
use crate::domain::text::{Printable, bytes};

const LOSS_WARNING_INTERVAL: Duration = Duration::from_mins(1);
const LOCK_WARNING_INTERVAL: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct Logger {
    /// Those that have been logged, in order, each with a hash of its subject. Thousands of small
    /// strings would each keep a page of the heap in use.
    findings: Box<[(FindingKind, u64)]>,
    hasher: RandomState,
    notes: Vec<String>,
    /// An input has come that can change the findings about jobs, which are costly to make.
    unreviewed: bool,
    warned_of_loss: Option<Time>,
    /// What was last said of each lock that another process holds, and when.
    locks: BTreeMap<LockId, (String, Time)>,
    /// The last poll found a blocked process.
    blocked: bool,
    history_failed: bool,
    repair_record_failed: bool,
    /// The processes have been read since the last review.
    read_processes: bool,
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
            | Input::FinalUsage(_)
            | Input::Details(_)
            | Input::Found(_)
            | Input::Memory(_)
            | Input::MemoryCounted(_)
            | Input::EpilogCalled(_)
            | Input::ReadForEpilogs(_)
            | Input::SurveyedForEpilogs(_)
            | Input::UsersSurveyedForEpilogs(_)
            | Input::EpilogsAnswered
            | Input::MkdirFailed(_) => false,
            Input::Blocked(found) => {
                std::mem::replace(&mut self.blocked, !found.is_empty()) || self.blocked
            }
            Input::HistoryWritten(result) => {
                std::mem::replace(&mut self.history_failed, result.is_err()) != result.is_err()
            }
            Input::RepairsRecorded(result) => {
                let has_failed = match result {
                    RecordResult::Loaded(result) => result.is_err(),
                    RecordResult::Written(result) => result.is_err(),
                    RecordResult::Seen(_) => self.repair_record_failed,
                };
                std::mem::replace(&mut self.repair_record_failed, has_failed) != has_failed
            }
            _ => true,
        };
        self.read_processes |= matches!(input, Input::Processes(_));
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
        let had_pressure = self.findings.iter().any(|(kind, _)| *kind == FindingKind::KmemPressure);
        let has_pressure = model.memory_pressure().is_some();
        let of_processes = std::mem::take(&mut self.read_processes)
            && (model.has_unowned_processes()
                || self.findings.iter().any(|(kind, _)| kind.is_outside_cgroups()));
        if !std::mem::take(&mut self.unreviewed) && had_pressure == has_pressure && !of_processes {
            return Vec::new();
        }
        let mut notes = model.notes();
        notes.extend(model.unchecked().iter().map(|check| format!("not checked: {check}")));
        for note in notes.iter().filter(|note| !self.notes.contains(note)) {
            warn!("{note}");
        }
        self.notes = notes;
        let (mut logged, mut new) = (Vec::new(), Vec::new());
        for finding in model.findings(now).filter(|finding| !finding.provisional) {
            let subject = finding.subject();
            let key = (finding.kind, self.hasher.hash_one(&subject));
            if self.findings.binary_search(&key).is_err() {
                warn!("{}: {subject}: {}", finding.kind.name(), finding.evidence);
                new.push(finding);
            }
            logged.push(key);
        }
        logged.sort_unstable();
        self.findings = logged.into();
        new
    }
}
