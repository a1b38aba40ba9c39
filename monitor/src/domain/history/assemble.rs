//! Puts the entries of each run of a job together.
//!
//! Each daemon records a start for every job that it finds running. So the entries are first sorted
//! into stretches, one for each start, and the stretches that are provably one run are then joined.

use std::collections::HashMap;

use super::downtime::Downtime;
use super::{
    Dated, Entry, Fact, Gap, GapReason, History, JobDetails, JobHistory, RunIdentity, Stamp,
};
use crate::domain::ids::{Pid, ProcessId};
use crate::domain::used::Fit;

/// What the reader of the history knows of the present.
pub struct Present<'a> {
    /// Whether the process that made a stamp still runs.
    pub is_running: &'a dyn Fn(&Stamp) -> bool,
    /// Whether a run or a gap that ended with this date and stamp is too old to be shown.
    pub is_expired: &'a dyn Fn(&str, Option<&Stamp>) -> bool,
}

/// A run, or the stretch of it that one daemon recorded.
#[derive(Default)]
struct Run {
    job: JobHistory,
    details: JobDetails,
    slot_supervisor: Option<ProcessId>,
    identities: Vec<RunIdentity>,
    /// The stamp of the entry that began its latest stretch.
    stamp: Option<Stamp>,
    end_stamp: Option<Stamp>,
    /// The index of the stretch of the same job that came before this one.
    predecessor: Option<usize>,
    /// The time of the first entry after its start.
    first_seen: Option<String>,
    last_seen: String,
}

/// For each boot and pid, the time of the last fact that this writer recorded about any job.
#[derive(Default)]
struct LastEntries(HashMap<(String, Pid), String>);

/// Takes entries in the order in which they were written. Each is about the latest run of its job.
pub fn assemble(
    entries: impl IntoIterator<Item = (Dated<Entry>, Option<Stamp>)>,
    present: &Present,
) -> History {
    let mut downtime = Downtime::default();
    let entries = entries.into_iter().inspect(|(entry, stamp)| downtime.add(entry, stamp.as_ref()));
    let (stretches, last_entries) = sort_into_stretches(entries);
    let mut runs = Vec::<Run>::new();
    let mut run_of_stretch = Vec::<usize>::new();
    for stretch in stretches {
        match stretch.predecessor.map(|index| run_of_stretch[index]) {
            Some(index) if runs[index].goes_on_in(&stretch) => {
                runs[index].join(stretch, &last_entries);
                run_of_stretch.push(index);
            }
            _ => {
                run_of_stretch.push(runs.len());
                runs.push(stretch);
            }
        }
    }
    runs.retain(|run| {
        !run.job.ended.as_ref().is_some_and(|end| (present.is_expired)(end, run.end_stamp.as_ref()))
    });
    for run in &mut runs {
        let is_open = run.job.started.is_some() && run.job.ended.is_none();
        if is_open && !run.stamp.as_ref().is_some_and(present.is_running) {
            run.lose_daemon(&last_entries);
        }
    }
    History {
        jobs: runs.into_iter().map(Run::finish).collect(),
        unwatched: downtime.finish(present),
    }
}

fn sort_into_stretches(
    entries: impl IntoIterator<Item = (Dated<Entry>, Option<Stamp>)>,
) -> (Vec<Run>, LastEntries) {
    let mut stretches = Vec::<Run>::new();
    let mut latest = HashMap::<_, usize>::new();
    let mut owners = HashMap::new();
    let mut last_entries = LastEntries::default();
    for (Dated { time, what: entry }, stamp) in entries {
        if entry.ends_a_loss() {
            stretches.iter_mut().for_each(|stretch| stretch.note_loss(&time, stamp.as_ref()));
        }
        if entry.is_about_node() {
            continue;
        }
        let Entry { scheduler, job, fact } = entry;
        let name = (scheduler.clone(), job.clone());
        let is_start = matches!(fact, Fact::Started { .. });
        if let Some(stamp) = &stamp
            && !is_start
        {
            last_entries.0.insert((stamp.boot.clone(), stamp.pid), time.clone());
        }
        let in_this_boot = |&index: &usize| stretches[index].may_share_boot(stamp.as_ref());
        let index = match latest.get(&name).copied().filter(in_this_boot) {
            Some(index) if !is_start => index,
            predecessor => {
                let mut job =
                    JobHistory { scheduler: scheduler.clone(), id: job, ..JobHistory::default() };
                if !is_start {
                    let (until, reason) = (Some(time.clone()), GapReason::NotRecorded);
                    job.unwatched.push(Gap { from: None, until, reason });
                }
                latest.insert(name, stretches.len());
                stretches.push(Run { job, stamp: stamp.clone(), predecessor, ..Run::default() });
                stretches.len() - 1
            }
        };
        if let Fact::Used { is_final: true, used } = fact {
            let earlier = std::iter::successors(Some(index), |&it| stretches[it].predecessor);
            let ended = earlier.take(2).find(|&it| stretches[it].job.ended.is_some());
            stretches[ended.unwrap_or(index)].job.used = *used;
            continue;
        }
        stretches[index].add(time, fact, stamp);
        let JobDetails { id, run_id, uid, .. } = &stretches[index].details;
        // Whoever finds a directory after its supervisor has gone knows only its run id.
        if let Some(run_id) = run_id {
            latest.insert((scheduler.clone(), run_id.clone()), index);
        }
        let (Some(id), Some(_)) = (id, uid) else { continue };
        let id = (scheduler, id.clone());
        // A user can give their job the id of another's. What is said of that id is then no one's.
        let owner = owners.entry(id.clone()).or_insert(*uid);
        if owner == uid {
            latest.insert(id, index);
        } else if owner.take().is_some() {
            latest.remove(&id);
        }
    }
    (stretches, last_entries)
}

impl Run {
    fn may_share_boot(&self, other: Option<&Stamp>) -> bool {
        self.stamp.as_ref().zip(other).is_none_or(|(own, other)| own.boot == other.boot)
    }

    fn add(&mut self, time: String, fact: Fact, stamp: Option<Stamp>) {
        if !matches!(fact, Fact::Started { .. }) {
            self.first_seen.get_or_insert_with(|| time.clone());
        }
        self.last_seen.clone_from(&time);
        let job = &mut self.job;
        match fact {
            Fact::Started { supervisor, identity } => {
                job.started = Some(time);
                self.slot_supervisor = supervisor;
                self.identities.extend(identity);
            }
            Fact::Watching => {}
            Fact::Identified(identity) => self.identities.push(identity),
            Fact::Described(details) => self.details.update(details),
            Fact::Measured { peak_bytes, limit_bytes } => {
                (job.peak_bytes, job.limit_bytes) = (Some(peak_bytes), limit_bytes);
            }
            Fact::Ended => {
                self.close_gaps(&time);
                (self.job.ended, self.end_stamp) = (Some(time), stamp);
            }
            Fact::Unwatched { reason } if reason.is_recorded_at_start() => {
                job.unwatched.push(Gap { from: Some(time), until: None, reason });
            }
            Fact::Unwatched { reason } => {
                // With no known start, the later gap covers the earlier one.
                job.unwatched.retain(|gap| gap.reason != reason);
                job.unwatched.push(Gap { from: None, until: Some(time), reason });
            }
            Fact::Exited { exit } => job.exit = Some(exit),
            Fact::Used { used, .. } => job.used = *used,
            Fact::NodeMemory(what) => _ = job.node_memory.get_or_insert(Dated { time, what }),
            Fact::OomKill(what) => job.oom_kills.push(Dated { time, what }),
            Fact::Moved(what) => job.moves.push(Dated { time, what }),
            Fact::Finding(what) => job.findings.push(Dated { time, what }),
            Fact::Action(what) => job.actions.push(Dated { time, what }),
            Fact::Unkillable(what) => job.unkillable.push(Dated { time, what }),
        }
    }

    /// The writer with this stamp has dropped entries, among which may be the end of this run.
    fn note_loss(&mut self, time: &str, writer: Option<&Stamp>) {
        let is_its_run = (self.stamp.as_ref().zip(writer))
            .is_some_and(|(own, writer)| own.boot == writer.boot && own.pid == writer.pid);
        let reason = GapReason::NotRecorded;
        let is_noted = self.job.unwatched.iter().any(|gap| gap.reason == reason);
        if is_its_run && self.job.ended.is_none() && !is_noted {
            self.job.unwatched.push(Gap { from: None, until: Some(time.to_owned()), reason });
        }
    }

    fn close_gaps(&mut self, time: &str) {
        for gap in &mut self.job.unwatched {
            gap.until.get_or_insert_with(|| time.to_owned());
        }
    }

    fn supervisor_starts(&self) -> impl Iterator<Item = u64> {
        self.identities.iter().filter_map(|identity| Some(identity.supervisor?.start_ticks))
    }

    /// Whether a later stretch of the same job, in the same boot, is part of this run.
    fn goes_on_in(&self, later: &Self) -> bool {
        if self.job.ended.is_some() || self.slot_supervisor != later.slot_supervisor {
            return false;
        }
        let oldest_supervisor = later.supervisor_starts().min();
        if let Some((oldest, known)) = oldest_supervisor.zip(self.supervisor_starts().max()) {
            // That supervisor has lived from a moment of this run until now, so it had no break.
            return oldest <= known;
        }
        if self.details.uid.zip(later.details.uid).is_some_and(|(own, other)| own != other) {
            return false;
        }
        let Some(identity) = later.identities.first() else { return self.job.started.is_some() };
        if !later.job.unwatched.iter().any(|gap| gap.reason == GapReason::FoundRunning) {
            return false;
        }
        if oldest_supervisor.is_some() {
            // This run's identity is not in the file, so only the dates can tell.
            return later.job.started.as_ref().is_some_and(|start| *start <= self.last_seen);
        }
        let cgroups = self.identities.first().map_or(&[][..], |own| &own.cgroups);
        if cgroups.is_empty() || identity.cgroups.is_empty() {
            return self.job.started.is_some();
        }
        cgroups.iter().any(|cgroup| identity.cgroups.contains(cgroup))
    }

    /// Notes that the daemon which recorded the latest stretch has gone.
    fn lose_daemon(&mut self, last_entries: &LastEntries) {
        let is_stop = |gap: &Gap| gap.reason == GapReason::DaemonStopped && gap.until.is_none();
        if self.job.unwatched.iter().any(is_stop) {
            return;
        }
        let of_daemon = |stamp: &Stamp| last_entries.0.get(&(stamp.boot.clone(), stamp.pid));
        let from = self.stamp.as_ref().and_then(of_daemon).unwrap_or(&self.last_seen).clone();
        let gap = Gap { from: Some(from), until: None, reason: GapReason::DaemonLost };
        self.job.unwatched.push(gap);
    }

    fn join(&mut self, mut later: Self, last_entries: &LastEntries) {
        self.lose_daemon(last_entries);
        let is_found = |gap: &mut Gap| gap.reason == GapReason::FoundRunning;
        let found = later.job.unwatched.extract_if(.., is_found).last();
        if let Some(resumed) = found.and_then(|gap| gap.until).or(later.first_seen) {
            self.close_gaps(&resumed);
        }
        let (job, rest) = (&mut self.job, later.job);
        job.started = job.started.take().or(rest.started);
        job.ended = rest.ended;
        if rest.peak_bytes.is_some() {
            (job.peak_bytes, job.limit_bytes) = (rest.peak_bytes, rest.limit_bytes);
        }
        job.exit = rest.exit.or(job.exit);
        job.used.join(rest.used);
        job.node_memory = job.node_memory.take().or(rest.node_memory);
        job.oom_kills.extend(rest.oom_kills);
        job.moves.extend(rest.moves);
        job.unkillable.extend(rest.unkillable);
        job.findings.extend(rest.findings);
        job.actions.extend(rest.actions);
        job.unwatched.extend(rest.unwatched);
        self.details.update(later.details);
        self.identities.extend(later.identities);
        self.stamp = later.stamp;
        self.end_stamp = later.end_stamp;
        self.last_seen = later.last_seen;
    }

    fn finish(self) -> JobHistory {
        let (mut job, JobDetails { id, run_id, array_id, uid, user, cpus, limit_bytes, devices }) =
            (self.job, self.details);
        let (id, limit_bytes) = (id.unwrap_or(job.id), job.limit_bytes.or(limit_bytes));
        // No sample may have come while its memory was at its highest.
        let at_kills = job.oom_kills.iter().filter_map(|kill| kill.what.charged_bytes).max();
        job.used.peak_resident_bytes = job.used.peak_resident_bytes.max(at_kills);
        // It may have been busy in a stretch of which there is no sample.
        let has_no_samples = |gap: &Gap| {
            matches!(
                gap.reason,
                GapReason::FoundRunning | GapReason::DaemonLost | GapReason::NotRecorded
            )
        };
        if job.unwatched.iter().any(has_no_samples) {
            job.used.verdicts.retain(|verdict| !verdict.is_idle());
        }
        // A job that was cut short or partly seen may need more than it was seen to use.
        let is_whole = job.ended.is_some() && job.unwatched.is_empty();
        let fit = job.used.fit(job.peak_bytes, !job.oom_kills.is_empty());
        let would_fit = if is_whole { fit } else { Fit::default() };
        JobHistory { id, run_id, array_id, uid, user, cpus, limit_bytes, devices, would_fit, ..job }
    }
}
