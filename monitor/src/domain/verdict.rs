//! Says what held a job back, where the evidence is clear.
//!
//! The time between two samples is a window. Each window is judged by itself, by ratios, and a job gets
//! a verdict that the windows of a large part of its time agree on.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::sample::{Counters, MemoryCounters};
use super::text::{bytes, count, list, span};

/// A verdict needs this share of the time that was judged.
const MIN_SHARE: f64 = 1.0 / 3.0;
/// The least that others must take, and that the job must wait, in CPUs.
const MIN_CONTENTION: f64 = 0.4;
/// A job thrashes with this many major faults a second, if it has one for each millisecond of its own work.
const MIN_FAULTS: f64 = 20.0;
const FAULTS_PER_WORK: f64 = 1000.0;
const MAX_CULPRITS: usize = 16;
const MAX_NAMED: usize = 3;

/// The field names are a stored format and a public interface.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub kind: VerdictKind,
    pub evidence: String,
    /// What the job's user is told, if `evidence` names another's work.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evidence_for_user: Option<String>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum VerdictKind {
    Oversubscribed,
    Contended,
    Throttled,
    Thrashing,
    IdleCpus,
    IdleDevice,
}

/// Someone who was seen on a job's CPUs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Culprit {
    /// Such as "another job". Any user may be told this.
    pub kind: &'static str,
    pub name: String,
}

/// What a job did between two samples. Rates are in CPUs, or for each second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Window {
    pub seconds: f64,
    /// How many CPUs it may run on.
    pub cpus: f64,
    pub used: f64,
    /// The part of that in user mode, where a job does its own work.
    pub worked: f64,
    /// `None` if its threads could not be read.
    pub waited: Option<f64>,
    /// What others used of its CPUs.
    pub taken: f64,
    pub io_wait: f64,
    /// The share of its quota's periods in which it was throttled.
    pub throttled: f64,
    /// The major faults by which it brought evicted pages back, if it was at its memory limit.
    pub faults_at_limit: f64,
}

/// The sums of a run's windows.
#[derive(Clone, Debug, Default)]
pub struct Signs {
    seconds: f64,
    /// For each sign, the sum of the windows that showed it, and the counters after the last of those.
    /// Each rate there is multiplied by its seconds.
    sums: BTreeMap<VerdictKind, (Window, Counters)>,
    /// How many cores its cpuset last had.
    cores: Option<u32>,
    /// The most CPUs that it kept busy, or that its own threads waited for, in a window.
    pub peak_cpus: Option<f64>,
    /// The same with all waiting, whoever caused it.
    peak_demand: f64,
    seconds_in_io: f64,
    most_threads: usize,
    /// How often each was seen.
    culprits: BTreeMap<Culprit, usize>,
    pub is_contended_now: bool,
}

impl Verdict {
    /// Whether it is about all of a run, and not about a part of its time.
    pub fn is_idle(&self) -> bool {
        matches!(self.kind, VerdictKind::IdleCpus | VerdictKind::IdleDevice)
    }

    pub fn is_thrashing(&self) -> bool {
        self.kind == VerdictKind::Thrashing
    }

    pub fn keep_to_user(&mut self) {
        if let Some(evidence) = self.evidence_for_user.take() {
            self.evidence = evidence;
        }
    }
}

impl Window {
    /// Takes the CPU time that the job used in between, and the time that its threads waited.
    pub fn between(
        before: &Counters,
        after: &Counters,
        used: Duration,
        waited: Option<Duration>,
    ) -> Self {
        let seconds = after.time.since(before.time).as_secs_f64();
        let rate = |time: Duration| time.as_secs_f64() / seconds;
        let worked = after.cpu_user.zip(before.cpu_user);
        let mut window = Self {
            seconds,
            cpus: after.cpus.count.into(),
            used: rate(used),
            worked: rate(worked.map_or(used, |(now, then)| now.saturating_sub(then))),
            waited: waited.map(rate),
            ..Self::default()
        };
        // A job whose cpuset has changed has other CPUs' counters.
        if after.cpus.count == before.cpus.count {
            let busy = after.cpus.busy.saturating_sub(before.cpus.busy);
            // With no cpuset, the node's other work may be on CPUs that the job was never given.
            let taken = after.cores.map_or(Duration::ZERO, |_| busy.saturating_sub(used));
            window.taken = rate(taken).min(window.cpus);
            window.io_wait = rate(after.cpus.io_wait.saturating_sub(before.cpus.io_wait));
        }
        if let Some((before, after)) = before.throttling.zip(after.throttling) {
            let throttled = after.throttled_periods.saturating_sub(before.throttled_periods);
            window.throttled =
                throttled as f64 / after.periods.saturating_sub(before.periods).max(1) as f64;
        }
        if let Some((before, after)) = before.memory.zip(after.memory) {
            window.faults_at_limit = faults_at_limit(&before, &after) as f64 / seconds;
        }
        window
    }

    fn signs(&self) -> impl Iterator<Item = VerdictKind> {
        let waited = self.waited.unwrap_or(0.0);
        // A throttled thread counts as waiting for a CPU, so then its waiting tells nothing more.
        let is_throttled = self.throttled >= 0.5;
        let are_cpus_full = self.used + self.taken >= 0.8 * self.cpus;
        let least = MIN_CONTENTION.max(self.cpus / 100.0);
        let signs = [
            (VerdictKind::Throttled, is_throttled),
            (
                VerdictKind::Oversubscribed,
                !is_throttled && are_cpus_full && self.used + waited >= 1.5 * self.cpus,
            ),
            (VerdictKind::Contended, !is_throttled && self.taken >= least && waited >= least),
            (
                VerdictKind::Thrashing,
                self.faults_at_limit >= MIN_FAULTS.max(FAULTS_PER_WORK * self.worked),
            ),
        ];
        signs.into_iter().filter_map(|(kind, holds)| holds.then_some(kind))
    }

    fn add_weighted(&mut self, other: &Self) {
        let seconds = other.seconds;
        self.seconds += seconds;
        self.used += other.used * seconds;
        *self.waited.get_or_insert(0.0) += other.waited.unwrap_or(0.0) * seconds;
        self.taken += other.taken * seconds;
        self.throttled += other.throttled * seconds;
        self.faults_at_limit += other.faults_at_limit * seconds;
    }
}

/// A first reading of a mapped file has major faults too, and a `read` of an evicted page has none.
fn faults_at_limit(before: &MemoryCounters, after: &MemoryCounters) -> u64 {
    let faults = after.major_faults.saturating_sub(before.major_faults);
    let refaults = after.refaults.zip(before.refaults).map(|(now, then)| now.saturating_sub(then));
    let are_evicted_pages = after.swap_bytes > Some(0) || refaults >= Some(faults / 2);
    let is_at_limit =
        after.limit_bytes.is_some_and(|limit| after.usage_bytes >= limit - limit / 10);
    if is_at_limit && are_evicted_pages { faults } else { 0 }
}

impl Signs {
    pub fn add(&mut self, window: &Window, after: &Counters, threads: usize) {
        self.cores = after.cores.or(self.cores);
        self.seconds += window.seconds;
        let signs = BTreeSet::from_iter(window.signs());
        for &kind in &signs {
            let (sums, last) = self.sums.entry(kind).or_default();
            sums.add_weighted(window);
            *last = *after;
        }
        self.is_contended_now = signs.contains(&VerdictKind::Contended);
        let demand = window.used + window.waited.unwrap_or(0.0);
        let wanted = if signs.is_empty() { window.used } else { demand };
        self.peak_cpus = Some(self.peak_cpus.map_or(wanted, |peak| peak.max(wanted)));
        self.peak_demand = self.peak_demand.max(demand);
        self.seconds_in_io += if window.io_wait >= 0.1 { window.seconds } else { 0.0 };
        self.most_threads = self.most_threads.max(threads);
    }

    pub fn add_culprit(&mut self, culprit: Culprit) {
        if self.culprits.len() < MAX_CULPRITS || self.culprits.contains_key(&culprit) {
            *self.culprits.entry(culprit).or_default() += 1;
        }
    }

    /// Takes the least time that a verdict must rest on.
    pub fn verdicts(&self, least: Duration) -> Vec<Verdict> {
        let least = least.as_secs_f64().max(self.seconds * MIN_SHARE);
        let lasting = self.sums.iter().filter(|(_, (sums, _))| sums.seconds >= least);
        let mut verdicts =
            Vec::from_iter(lasting.map(|(&kind, (sums, last))| self.verdict(kind, sums, last)));
        if verdicts.is_empty()
            && self.seconds >= least
            && self.seconds_in_io < self.seconds * MIN_SHARE
            && let Some(cores @ 2..) = self.cores
            && self.peak_demand <= 0.55 * f64::from(cores)
        {
            let (peak, time) = (self.peak_demand, time(self.seconds));
            let evidence =
                format!("in {time} it never kept more than {peak:.1} of its {cores} cores busy");
            verdicts.push(Verdict {
                kind: VerdictKind::IdleCpus,
                evidence,
                evidence_for_user: None,
            });
        }
        verdicts
    }

    fn verdict(&self, kind: VerdictKind, sums: &Window, last: &Counters) -> Verdict {
        let [used, waited, taken, throttled, faults] = [
            sums.used,
            sums.waited.unwrap_or(0.0),
            sums.taken,
            sums.throttled,
            sums.faults_at_limit,
        ]
        .map(|sum| sum / sums.seconds);
        let cpus = count(last.cpus.count as usize, "CPU", "CPUs");
        let memory = last.memory.unwrap_or_default();
        let what = match kind {
            VerdictKind::Oversubscribed => format!(
                "{:.1} of its threads were runnable on its {cpus}, and it had up to {} threads",
                used + waited,
                self.most_threads
            ),
            VerdictKind::Contended => format!(
                "others took {taken:.1} of its {cpus}, while it ran on {used:.1} and waited for {waited:.1}"
            ),
            VerdictKind::Throttled => format!(
                "its quota of {:.2} CPUs stopped it in {:.0}% of the periods",
                last.throttling.unwrap_or_default().quota,
                100.0 * throttled
            ),
            VerdictKind::Thrashing | VerdictKind::IdleCpus | VerdictKind::IdleDevice => format!(
                "it was at its memory limit of {} with {} in swap, and had {faults:.0} major faults a second",
                bytes(memory.limit_bytes.unwrap_or(0)),
                bytes(memory.swap_bytes.unwrap_or(0))
            ),
        };
        let evidence = format!("for {} of {}, {what}", time(sums.seconds), time(self.seconds));
        if kind != VerdictKind::Contended || self.culprits.is_empty() {
            return Verdict { kind, evidence, evidence_for_user: None };
        }
        let mut culprits = Vec::from_iter(&self.culprits);
        culprits.sort_by_key(|&(_, sightings)| std::cmp::Reverse(sightings));
        let named = culprits.iter().take(MAX_NAMED).map(|(culprit, _)| culprit);
        let kinds = BTreeSet::from_iter(named.clone().map(|culprit| culprit.kind));
        Verdict {
            kind,
            evidence_for_user: Some(format!("{evidence}; seen there: {}", list(&kinds, 0))),
            evidence: format!(
                "{evidence}; seen there: {}",
                list(named.map(|it| &it.name), culprits.len())
            ),
        }
    }
}

fn time(seconds: f64) -> String {
    span(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::VerdictKind::*;
    use super::*;
    use crate::domain::ids::Time;

    const MINUTE: Duration = Duration::from_mins(1);

    /// Takes a job's CPUs, those that it used and waited for, and those that others took.
    fn window(cpus: f64, used: f64, waited: f64, taken: f64) -> Window {
        Window {
            seconds: 30.0,
            cpus,
            used,
            worked: used,
            waited: Some(waited),
            taken,
            ..Window::default()
        }
    }

    fn kinds(windows: &[Window], cores: Option<u32>) -> Vec<VerdictKind> {
        let mut signs = Signs::default();
        windows
            .iter()
            .for_each(|window| signs.add(window, &Counters { cores, ..Counters::default() }, 1));
        let verdicts = signs.verdicts(MINUTE);
        verdicts.iter().map(|verdict| verdict.kind).collect()
    }

    #[test]
    fn each_verdict_is_given_to_the_job_that_earns_it_and_to_no_other() {
        let busy = window(4.0, 4.0, 0.05, 0.0);
        for (name, window, cores, expected) in [
            ("all its CPUs", busy, 4, None),
            ("one thread more than CPUs", window(4.0, 4.0, 1.0, 0.0), 4, None),
            ("I/O", Window { io_wait: 0.9, ..window(4.0, 0.1, 0.0, 0.0) }, 4, None),
            ("asleep on one core", window(2.0, 0.0, 0.0, 0.0), 1, None),
            ("others on CPUs that it does not want", window(4.0, 3.0, 0.1, 1.0), 4, None),
            ("the noise of a large node", window(128.0, 127.0, 1.0, 1.0), 128, None),
            ("a few faults", Window { faults_at_limit: 300.0, ..busy }, 4, None),
            ("32 threads", window(1.0, 1.0, 31.0, 0.0), 1, Some(Oversubscribed)),
            ("a stray on one CPU", window(32.0, 31.5, 0.5, 0.5), 32, Some(Contended)),
            ("starved", window(4.0, 1.0, 3.0, 3.0), 4, Some(Contended)),
            (
                "a quota",
                Window { throttled: 1.0, ..window(4.0, 1.0, 7.0, 3.0) },
                4,
                Some(Throttled),
            ),
            (
                "swap",
                Window { faults_at_limit: 900.0, ..window(4.0, 0.3, 0.0, 0.0) },
                4,
                Some(Thrashing),
            ),
            ("one thread", window(8.0, 1.0, 0.0, 0.0), 8, Some(IdleCpus)),
        ] {
            assert_eq!(kinds(&[window; 10], Some(cores)), Vec::from_iter(expected), "{name}");
            assert_eq!(kinds(&[window], Some(cores)), [], "{name}, for a short time");
        }
    }

    #[test]
    fn a_short_spell_gives_no_verdict_and_nor_do_cpus_that_were_used_once_or_never_allocated() {
        let (crowded, serial, parallel) =
            (window(4.0, 4.0, 28.0, 0.0), window(4.0, 1.0, 0.0, 0.0), window(4.0, 4.0, 0.0, 0.0));
        assert_eq!(kinds(&[[crowded; 3].as_slice(), &[parallel; 7]].concat(), Some(4)), []);
        assert_eq!(kinds(&[[serial; 99].as_slice(), &[parallel]].concat(), Some(4)), []);
        assert_eq!(kinds(&[serial; 100], None), []);
    }

    #[test]
    fn only_evicted_pages_that_come_back_at_the_limit_are_thrashing() {
        let faults = |usage_bytes, swap, refaults| {
            let before = MemoryCounters { refaults: Some(0), ..MemoryCounters::default() };
            let after = MemoryCounters {
                usage_bytes,
                limit_bytes: Some(100),
                swap_bytes: Some(swap),
                major_faults: 1000,
                refaults,
                ..before
            };
            let at = |seconds, memory| Counters {
                time: Time(MINUTE * seconds),
                memory,
                ..Counters::default()
            };
            Window::between(&at(0, Some(before)), &at(1, Some(after)), Duration::ZERO, None)
                .faults_at_limit
                > 0.0
        };
        assert!(faults(99, 1, None) && faults(99, 0, Some(900)));
        assert!(!faults(99, 0, Some(0)) && !faults(99, 0, None) && !faults(50, 1, Some(900)));
    }

    #[test]
    fn only_a_job_with_a_cpuset_has_cpus_that_others_can_take() {
        let taken = |cores| {
            let mut before = Counters { cores, ..Counters::default() };
            before.cpus.count = 64;
            let mut after = Counters { time: Time(MINUTE), ..before };
            after.cpus.busy = 61 * MINUTE;
            Window::between(&before, &after, MINUTE, None).taken
        };
        assert_eq!([Some(64), None].map(taken), [60.0, 0.0]);
    }

    #[test]
    fn a_user_is_told_only_what_kind_of_neighbour_took_the_cpus() {
        let mut signs = Signs::default();
        (0..4).for_each(|_| signs.add(&window(1.0, 0.5, 0.5, 0.5), &Counters::default(), 1));
        signs.add_culprit(Culprit { kind: "another job", name: "secret job 9".to_owned() });
        let mut verdict = signs.verdicts(MINUTE).remove(0);
        assert!(verdict.evidence.ends_with("seen there: secret job 9"));
        verdict.keep_to_user();
        assert!(
            verdict.evidence.ends_with("another job") && !format!("{verdict:?}").contains("secret")
        );
    }
}
