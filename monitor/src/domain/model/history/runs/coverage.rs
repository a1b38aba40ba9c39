//! Which jobs may have been running at a time when the daemon did not see everything.

use std::collections::BTreeSet;

use crate::domain::history::Watch;
use crate::domain::ids::{ProcessId, Time};
use crate::domain::job::JobKey;
use crate::domain::model::policy::MAX_JOBS;
use crate::domain::scheduler::SignOfLife;

pub struct Coverage {
    pub watch: Watch,
    /// When the latest whole scan began.
    scanned: Option<Time>,
    /// The jobs with no supervisor that the first scan could call neither running nor ended.
    undecided: BTreeSet<JobKey>,
    /// When a loss of events was last noticed.
    pub last_loss: Option<Time>,
}

impl Coverage {
    pub fn new(watch: Watch) -> Self {
        Self { watch, scanned: None, undecided: BTreeSet::new(), last_loss: None }
    }

    pub fn on_scanned(&mut self, began: Time) {
        self.scanned = Some(began);
    }

    pub fn on_unknown(&mut self, key: &JobKey) {
        let has_supervisors = matches!(key.scheduler.life, SignOfLife::Supervisor(_));
        if self.scanned.is_none() && !has_supervisors && self.undecided.len() < MAX_JOBS {
            self.undecided.insert(key.clone());
        }
    }

    pub fn on_decided(&mut self, key: &JobKey) {
        self.undecided.remove(key);
    }

    /// Whether a job that is seen for the first time may be older than the watch.
    pub fn may_predate_watch(&self, key: &JobKey, supervisor: Option<ProcessId>) -> bool {
        let is_undecided = supervisor.is_none() && self.undecided.contains(key);
        is_undecided || self.may_have_started_by(self.watch.since, supervisor)
    }

    /// Whether a job that is seen for the first time may have been running at that time. One with
    /// no supervisor may have, until a later scan has had the chance to find it.
    pub fn may_have_started_by(&self, time: Time, supervisor: Option<ProcessId>) -> bool {
        match supervisor {
            Some(supervisor) => self.watch.had_started(supervisor, time),
            None => self.scanned.is_none_or(|began| began < time),
        }
    }
}
