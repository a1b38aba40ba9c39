//! What each run of a job uses: when to sample it, and the sums that go into its history. Nothing is
//! repaired on these figures.

mod culprits;
mod track;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::track::{Seen, Track};
use super::agenda::{Agenda, SETTLE};
use super::history::{RunRef, Runs};
use super::jobs::NodeState;
use super::processes::{DescentTable, ProcessState};
use super::task::Task;
use crate::domain::descent::{JobInstance, Lineage};
use crate::domain::history::Fact;
use crate::domain::ids::Time;
use crate::domain::sample::{RunNumber, SampleQuery, Samples};
use crate::domain::used::Used;

/// A reading that costs more CPU time than this puts the next one off in proportion. At the default
/// interval, that is a third of a percent of one core.
const USUAL_COST: Duration = Duration::from_millis(100);
/// While a job is younger than the interval, samples come this many times as often.
const YOUNG_FACTOR: u32 = 6;
/// A verdict rests on at least this many intervals.
const INTERVALS_FOR_VERDICT: u32 = 2;

#[derive(Default)]
pub struct Accounting {
    tracks: BTreeMap<RunNumber, Track>,
    /// The runs of the reading that is under way, and whether it has all that are live.
    under_way: Option<(Vec<RunRef>, bool)>,
    /// When the live runs were last sampled, and what that cost.
    last: Option<(Time, Duration)>,
    /// Since when some run has always been live.
    busy_since: Option<Time>,
}

impl Accounting {
    pub fn plan(
        &mut self,
        node: &NodeState,
        runs: &mut Runs,
        descent: &mut DescentTable,
        agenda: &mut Agenda,
    ) {
        if !runs.recording || !node.is_scanned() || self.under_way.is_some() {
            return;
        }
        self.busy_since = runs.latest_start().map(|newest| self.busy_since.unwrap_or(newest));
        let interval = node.policy.sample_interval;
        let are_all_due =
            agenda.is_due(runs.latest_start().and_then(|it| self.all_due(it, interval)));
        // The pause lets the last threads exit, and gathers the jobs that end together.
        let are_ended_due =
            agenda.is_due(runs.just_ended.first().and_then(|run| Some(run.ended? + SETTLE)));
        if !are_all_due && !are_ended_due {
            return;
        }
        let mut sampled =
            if are_ended_due { std::mem::take(&mut runs.just_ended) } else { Vec::new() };
        sampled.extend(runs.live_refs().filter(|_| are_all_due));
        let (mut lineages, mut queries) = (
            take_lineages(descent, &sampled, are_all_due && runs.just_ended.is_empty()),
            Vec::new(),
        );
        for run in &sampled {
            let job = &run.instance.job;
            // The job's cgroups may be those of its next run by now.
            let cgroups = node.cgroups_of(job).filter(|_| runs.is_latest(run));
            let is_contended =
                self.tracks.get(&run.number).is_some_and(|it| it.signs.is_contended_now);
            queries.push(SampleQuery {
                run: run.number,
                directory: cgroups.map_or(job, |(directory, _)| directory).clone(),
                trees: cgroups.map(|(_, job)| job.trees.clone()).unwrap_or_default(),
                lineages: lineages.remove(&run.instance).unwrap_or_default(),
                wants_neighbours: is_contended && run.ended.is_none(),
            });
        }
        self.under_way = Some((sampled, are_all_due));
        agenda.start(Task::SampleJobs(queries));
    }

    fn all_due(&self, newest: Time, interval: Duration) -> Option<Time> {
        let busy_since = self.busy_since?;
        let soon = busy_since + interval / YOUNG_FACTOR;
        let Some((last, cost)) = self.last else { return Some(soon) };
        let is_young = last < newest + interval;
        let wanted = if is_young { interval / YOUNG_FACTOR } else { interval };
        let affordable = interval.mul_f64(cost.div_duration_f64(USUAL_COST).min(20.0));
        // With no job to sample for a while, the first one is given time to start.
        let first = (last + interval < busy_since).then_some(soon);
        Some(first.unwrap_or(last + wanted.max(affordable)))
    }

    pub fn on_samples(
        &mut self,
        node: &NodeState,
        runs: &mut Runs,
        processes: &ProcessState,
        samples: Samples,
        now: Time,
    ) {
        let Some((sampled, has_all)) = self.under_way.take() else { return };
        if has_all {
            self.last = Some((now, samples.cost));
        }
        let samples = BTreeMap::from_iter(samples.jobs);
        for run in &sampled {
            let track = self.tracks.entry(run.number).or_default();
            if let Some(sample) = samples.get(&run.number) {
                if run.ended.is_some() {
                    track.add_last(sample)
                } else {
                    track.add(sample)
                }
                let name =
                    |neighbour| culprits::name(neighbour, &run.instance.job, node, processes);
                sample
                    .neighbours
                    .iter()
                    .filter_map(name)
                    .for_each(|it| track.signs.add_culprit(it));
            }
            if run.ended.is_some() {
                self.record(node, runs, &processes.descent, (run, true), now);
                self.tracks.remove(&run.number);
            }
        }
        if has_all {
            // A run whose end found no room in the queue is never recorded.
            let known = runs.live_refs().chain(runs.just_ended.iter().cloned());
            let known = BTreeSet::from_iter(known.map(|run| run.number));
            self.tracks.retain(|number, _| known.contains(number));
        }
    }

    /// A reading has found one of the run's devices open in the job, or not.
    pub fn on_device_look(
        &mut self,
        run: RunNumber,
        path: &str,
        is_open: bool,
        allocated_for: Duration,
    ) {
        if self.last.is_some() {
            self.tracks.entry(run).or_default().on_device_look(path, is_open, allocated_for);
        }
    }

    /// What the run has used so far. `None` until it has been sampled.
    pub fn used(&self, node: &NodeState, descent: &DescentTable, run: &RunRef) -> Option<Used> {
        Some(self.tracks.get(&run.number)?.used(Seen {
            has_ended: run.ended.is_some(),
            is_whole: run.is_seen_whole && descent.has_followed_all_of(&run.instance),
            least_for_verdict: node.policy.sample_interval * INTERVALS_FOR_VERDICT,
        }))
    }

    /// Records what is known of each run, since the daemon is stopping.
    pub fn on_stop(&self, node: &NodeState, runs: &mut Runs, descent: &DescentTable, now: Time) {
        let under_way = self.under_way.iter().flat_map(|(sampled, _)| sampled);
        let ended = under_way.filter(|run| run.ended.is_some()).chain(&runs.just_ended);
        // Their last threads have not been counted.
        let ended = ended.map(|run| RunRef { ended: None, is_seen_whole: false, ..run.clone() });
        let all = ended.map(|run| (run, true)).chain(runs.live_refs().map(|run| (run, false)));
        for (run, has_ended) in Vec::from_iter(all) {
            self.record(node, runs, descent, (&run, has_ended), now);
        }
    }

    fn record(
        &self,
        node: &NodeState,
        runs: &mut Runs,
        descent: &DescentTable,
        (run, is_final): (&RunRef, bool),
        now: Time,
    ) {
        if let Some(used) = self.used(node, descent, run).filter(|used| *used != Used::default()) {
            let fact = Fact::Used { is_final, used: Box::new(used) };
            runs.record_late(&run.instance.job, now, fact);
        }
    }
}

/// The lineages of these runs' jobs. With `has_all`, no other run can need a forgotten one.
fn take_lineages(
    descent: &mut DescentTable,
    sampled: &[RunRef],
    has_all: bool,
) -> BTreeMap<JobInstance, Vec<Lineage>> {
    let mut all = BTreeMap::from_iter(sampled.iter().map(|run| (run.instance.clone(), Vec::new())));
    descent.forgotten.retain(|(lineage, instance)| {
        all.get_mut(instance).map(|own| own.push(*lineage)).is_none() && !has_all
    });
    for (lineage, instance) in descent.iter() {
        if let Some(own) = all.get_mut(instance) {
            own.push(lineage);
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_of_starts_does_not_put_the_first_sample_off() {
        let at = |seconds| Time(Duration::from_secs(seconds));
        for last in [None, Some((at(1), Duration::ZERO))] {
            let accounting =
                Accounting { last, busy_since: Some(at(100)), ..Accounting::default() };
            assert_eq!(accounting.all_due(at(104), Duration::from_secs(30)), Some(at(105)));
        }
    }
}
