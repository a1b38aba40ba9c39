//! Records the times at which the daemon did not see everything, for each run that they concern.

use super::coverage::Coverage;
use super::{MAX_LAG, Runs};
use crate::domain::history::{Entry, Fact, GapReason, Watch, When};
use crate::domain::ids::{ProcessId, Time};
use crate::domain::job::JobKey;

impl Runs {
    pub fn start_recording(&mut self, watch: Watch) {
        (self.recording, self.coverage) = (true, Some(Coverage::new(watch)));
        self.unwritten.push((When::At(watch.since), Entry::about_node(Fact::Watching)));
    }

    fn record_gap(&mut self, time: Time, key: &JobKey, reason: GapReason) {
        self.record(When::At(time), key, Fact::Unwatched { reason });
    }

    /// Takes a write that succeeded.
    pub fn on_written(&mut self, now: Time) {
        if std::mem::take(&mut self.has_dropped) {
            // Whole jobs may be missing. A reader dates the gap from the entry before this one.
            self.unwritten.insert(0, dropped_until(now));
            let live = self.live().map(|(key, _)| key.clone());
            for key in Vec::from_iter(live.chain(self.ended_lately(now))) {
                self.record_gap(now, &key, GapReason::NotRecorded);
            }
            // With more runs than the queue holds, this would otherwise repeat for ever.
            self.has_dropped = false;
        }
    }

    fn ended_lately(&self, now: Time) -> impl Iterator<Item = JobKey> {
        let recent =
            self.recently_ended.iter().filter(move |ended| now.since(ended.time) < MAX_LAG);
        recent.map(|ended| ended.job.clone())
    }

    /// A user can cause losses at will, so a run gets an entry for its first and for its last.
    pub fn on_events_lost(&mut self, now: Time) {
        let Some(coverage) = &mut self.coverage else { return };
        let previous = coverage.last_loss.replace(now);
        let mut affected = Vec::new();
        for ended in &self.recently_ended {
            if now.since(ended.time) < MAX_LAG && previous < Some(ended.time) {
                affected.push(ended.job.clone());
            }
        }
        for (key, run) in &mut self.runs {
            if run.ended.is_none() && run.recorded_loss.is_none() {
                run.recorded_loss = Some(now);
                affected.push(key.clone());
            }
        }
        affected.iter().for_each(|key| self.record_gap(now, key, GapReason::EventsLost));
    }

    pub(super) fn record_last_loss(&mut self, key: &JobKey) {
        let last = self.coverage.as_ref().and_then(|coverage| coverage.last_loss);
        let recorded = self.runs.get(key).and_then(|run| run.recorded_loss);
        if let Some((last, recorded)) = last.zip(recorded)
            && last > recorded
        {
            self.record_gap(last, key, GapReason::EventsLost);
        }
    }

    /// The daemon stopped watching at this time.
    pub fn on_stop(&mut self, time: Time) {
        if self.recording && self.has_dropped {
            self.unwritten.push(dropped_until(time));
        }
        for key in Vec::from_iter(self.live().map(|(key, _)| key.clone())) {
            self.record_last_loss(&key);
            self.record_gap(time, &key, GapReason::DaemonStopped);
        }
        if self.recording {
            let fact = Fact::Unwatched { reason: GapReason::DaemonStopped };
            self.unwritten.push((When::At(time), Entry::about_node(fact)));
        }
    }

    /// Every snapshot of a scan that began at this time has been applied.
    pub fn on_scanned(&mut self, began: Time) {
        if let Some(coverage) = &mut self.coverage {
            coverage.on_scanned(began);
        }
    }

    pub(super) fn record_if_found_running(&mut self, key: &JobKey, supervisor: Option<ProcessId>) {
        let (Some(coverage), Some(run)) = (&self.coverage, self.runs.get_mut(key)) else { return };
        if !run.found_running && coverage.may_predate_watch(key, supervisor) {
            run.found_running = true;
            self.record_gap(coverage.watch.since, key, GapReason::FoundRunning);
        }
    }

    pub(super) fn record_first_gaps(
        &mut self,
        key: &JobKey,
        supervisor: Option<ProcessId>,
        time: Time,
    ) {
        self.record_if_found_running(key, supervisor);
        let (Some(coverage), Some(run)) = (&self.coverage, self.runs.get_mut(key)) else { return };
        if !coverage.watch.sees_oom_kills {
            let when = match supervisor {
                _ if run.found_running => When::At(coverage.watch.since),
                Some(supervisor) => When::StartOf(supervisor),
                None => When::At(time),
            };
            self.record(when, key, Fact::Unwatched { reason: GapReason::NoProbe });
        } else if let Some(loss) = coverage.last_loss
            && coverage.may_have_started_by(loss, supervisor)
        {
            run.recorded_loss = Some(loss);
            self.record_gap(loss, key, GapReason::EventsLost);
        }
    }
}

fn dropped_until(time: Time) -> (When, Entry) {
    (When::At(time), Entry::about_node(Fact::Unwatched { reason: GapReason::NotRecorded }))
}
