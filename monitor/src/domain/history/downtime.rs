//! Finds the stretches of time in which no daemon watched the node, or its entries were lost.

use super::{Dated, Entry, Fact, Gap, GapReason, Present, Stamp};

#[derive(Default)]
pub struct Downtime {
    /// Each gap that has ended, with the stamp of the entry that ended it.
    closed: Vec<(Gap, Option<Stamp>)>,
    /// When the latest daemon stopped, if it recorded that.
    stopped: Option<String>,
    /// The time of the latest daemon's last entry.
    last_seen: Option<String>,
    daemon: Option<Stamp>,
}

impl Downtime {
    /// Takes every entry, in the order in which they were written.
    pub fn add(&mut self, Dated { time, what: entry }: &Dated<Entry>, stamp: Option<&Stamp>) {
        match entry.fact {
            // A job's start can be far older than its entry, and the other is written by a hook.
            Fact::Started { .. } | Fact::Unkillable(_) => return,
            Fact::Watching => {
                if let Some(gap) = self.take_gap(Some(time.clone())) {
                    self.closed.push((gap, stamp.cloned()));
                }
            }
            Fact::Unwatched { reason: GapReason::DaemonStopped } => {
                self.stopped = Some(time.clone());
            }
            _ if entry.ends_a_loss() => {
                let (from, until) = (self.last_seen.clone(), Some(time.clone()));
                let gap = Gap { from, until, reason: GapReason::NotRecorded };
                self.closed.push((gap, stamp.cloned()));
            }
            _ => {}
        }
        self.last_seen = Some(time.clone());
        self.daemon = stamp.cloned();
    }

    fn take_gap(&mut self, until: Option<String>) -> Option<Gap> {
        let (from, reason) = match self.stopped.take() {
            Some(stopped) => (stopped, GapReason::DaemonStopped),
            None => (self.last_seen.take()?, GapReason::DaemonLost),
        };
        Some(Gap { from: Some(from), until, reason })
    }

    pub fn finish(mut self, present: &Present) -> Vec<Gap> {
        let has_gone = self.daemon.as_ref().is_some_and(|daemon| !(present.is_running)(daemon));
        let open = if has_gone || self.stopped.is_some() { self.take_gap(None) } else { None };
        self.closed.retain(|(gap, stamp)| {
            !gap.until.as_ref().is_some_and(|until| (present.is_expired)(until, stamp.as_ref()))
        });
        self.closed.into_iter().map(|(gap, _)| gap).chain(open).collect()
    }
}
