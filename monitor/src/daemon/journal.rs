//! Logs what the daemon does, and each finding when it first appears.

use std::collections::BTreeSet;
use std::time::Duration;

use tracing::{info, warn};

use crate::domain::action::Outcome;
use crate::domain::event::{Change, Event};
use crate::domain::ids::Time;
use crate::domain::layout::job_of;
use crate::domain::model::{Input, Model};
use crate::domain::report::Kind;

const LOSS_WARNING_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct Journal {
    findings: BTreeSet<(Kind, String)>,
    notes: Vec<String>,
    /// An input has come that can change the findings about jobs. The report is costly to make.
    unreviewed: bool,
    warned_of_loss: Option<Time>,
}

impl Journal {
    pub fn record(&mut self, input: &Input, now: Time) {
        self.unreviewed |= !matches!(
            input,
            Input::Event(_)
                | Input::EventsLost
                | Input::RollCalled(_)
                | Input::Measured(_)
                | Input::Memory(_)
        );
        match input {
            Input::EventsLost
                if self.warned_of_loss.is_none_or(|then| now > then + LOSS_WARNING_INTERVAL) =>
            {
                warn!("the event buffer overflowed; scanning again");
                self.warned_of_loss = Some(now);
            }
            Input::Event(Event { change: Change::OomKill { task }, path, .. }) => {
                if let Some(dir) = job_of(path) {
                    info!(
                        "{} job {}: process {} was killed for want of memory",
                        dir.key.scheduler().name(),
                        dir.key,
                        task.pid
                    );
                }
            }
            Input::Acted(results) => {
                for (action, outcome) in results {
                    match outcome {
                        Outcome::Failed(_) => warn!("{}", action.describe(outcome)),
                        _ => info!("{}", action.describe(outcome)),
                    }
                }
            }
            _ => {}
        }
    }

    pub fn review(&mut self, model: &Model) {
        let had_pressure = self.findings.iter().any(|(kind, _)| *kind == Kind::KmemPressure);
        let has_pressure = model.memory_pressure().is_some();
        if !std::mem::take(&mut self.unreviewed) && had_pressure == has_pressure {
            return;
        }
        let report = model.report();
        for note in report.notes.iter().filter(|note| !self.notes.contains(note)) {
            warn!("{note}");
        }
        self.notes = report.notes;
        let known = std::mem::take(&mut self.findings);
        for finding in report.findings.iter().filter(|finding| !finding.provisional) {
            let name = (finding.kind, finding.subject());
            if !known.contains(&name) {
                warn!("{}: {}: {}", finding.kind.name(), name.1, finding.evidence);
            }
            self.findings.insert(name);
        }
    }
}
