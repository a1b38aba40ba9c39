//! What one run of a job has used. The field names are a stored format and a public interface.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::text::{bytes, span};
use super::verdict::Verdict;

/// The most points that are kept of a run, and the width of its sparklines.
const MAX_POINTS: usize = 24;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const MEBIBYTE: u64 = 1 << 20;

/// `None` for what was not measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Used {
    pub cpu_seconds: Option<f64>,
    pub cpu_wait_seconds: Option<f64>,
    /// The most CPUs that its threads kept busy or waited for, between two samples.
    pub peak_cpus: Option<f64>,
    /// The most that a sample found, without reclaimable cache.
    pub peak_resident_bytes: Option<u64>,
    pub peak_cache_bytes: Option<u64>,
    pub peak_swap_bytes: Option<u64>,
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
    pub samples: Timeline,
    pub verdicts: Vec<Verdict>,
}

/// What a job could have asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fit {
    pub cpus: Option<u64>,
    pub memory_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timeline(Vec<Point>);

/// A stretch of a run: its seconds, the CPUs that it used on average, and its most resident bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point(pub f64, pub f64, pub u64);

/// To a thousandth, which keeps the history's lines short.
pub fn rounded(number: f64) -> f64 {
    (number * 1e3).round() / 1e3
}

impl Timeline {
    /// Once it is full, the two shortest neighbours become one.
    pub fn push(&mut self, Point(seconds, cpus, resident): Point) {
        let points = &mut self.0;
        points.push(Point(rounded(seconds), rounded(cpus), resident));
        let length = |index: &usize| points[*index].0 + points[index + 1].0;
        let shortest = (0..points.len() - 1).min_by(|a, b| length(a).total_cmp(&length(b)));
        if let Some(index) = shortest.filter(|_| points.len() > MAX_POINTS) {
            let (second, first) = (points.remove(index + 1), points[index]);
            let seconds = first.0 + second.0;
            let cpus = (first.0 * first.1 + second.0 * second.1) / seconds.max(f64::MIN_POSITIVE);
            points[index] = Point(rounded(seconds), rounded(cpus), first.2.max(second.2));
        }
    }

    /// Each bar stands for an equal time, and shows the highest point in it. A full bar is `top`, or the
    /// highest value if that is more.
    fn sparkline(&self, value: fn(&Point) -> f64, top: f64) -> String {
        let top = self.0.iter().map(value).fold(top, f64::max);
        let width = self.0.iter().map(|point| point.0).sum::<f64>() / MAX_POINTS as f64;
        let bar = |column: usize| {
            let (from, mut start, mut most) = (width * column as f64, 0.0, 0.0_f64);
            for point in &self.0 {
                if start < from + width * 0.99 && start + point.0 > from + width * 0.01 {
                    most = most.max(value(point));
                }
                start += point.0;
            }
            let is_reached =
                |level: &usize| most > 0.0 && most * 7.0 >= top * (*level as f64 - 0.5);
            BARS[(1..BARS.len()).filter(is_reached).count()]
        };
        (0..MAX_POINTS).map(bar).collect()
    }
}

impl Used {
    /// Adds what the next daemon measured of the same run. Its CPU time counts from the run's start.
    pub fn join(&mut self, later: Self) {
        self.cpu_seconds = later.cpu_seconds;
        self.cpu_wait_seconds = later.cpu_wait_seconds;
        (self.read_bytes, self.written_bytes) = (later.read_bytes, later.written_bytes);
        self.peak_cpus = self.peak_cpus.into_iter().chain(later.peak_cpus).reduce(f64::max);
        self.peak_resident_bytes = self.peak_resident_bytes.max(later.peak_resident_bytes);
        self.peak_cache_bytes = self.peak_cache_bytes.max(later.peak_cache_bytes);
        self.peak_swap_bytes = self.peak_swap_bytes.max(later.peak_swap_bytes);
        // CPUs or devices were left idle only if they were in each stretch that was sampled.
        let denies = |used: &Self, kind| {
            !used.samples.0.is_empty() && used.verdicts.iter().all(|it| it.kind != kind)
        };
        let holds =
            |it: &&Verdict| !it.is_idle() || !denies(self, it.kind) && !denies(&later, it.kind);
        let by_kind = self
            .verdicts
            .iter()
            .chain(&later.verdicts)
            .filter(holds)
            .map(|it| (it.kind, it.clone()));
        self.verdicts = BTreeMap::from_iter(by_kind).into_values().collect();
        later.samples.0.into_iter().for_each(|point| self.samples.push(point));
    }

    /// Takes the kernel's own peak, which has cache in it, and whether the job ran out of memory. A spike
    /// between two samples shows as a peak that the cache does not explain.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "CPUs are few")]
    pub fn fit(&self, peak_bytes: Option<u64>, ran_out: bool) -> Fit {
        let needed = || {
            let unsampled = peak_bytes?.saturating_sub(self.peak_cache_bytes?);
            let needed =
                self.peak_resident_bytes?.max(unsampled) + self.peak_swap_bytes.unwrap_or(0);
            let unit = if needed > 10 << 30 { 1 << 30 } else { 10 * MEBIBYTE };
            Some((needed + needed / 5).max(1).next_multiple_of(unit))
        };
        let is_thrashing = self.verdicts.iter().any(Verdict::is_thrashing);
        let lacks_cache = is_thrashing && self.peak_swap_bytes.unwrap_or(0) == 0;
        Fit {
            cpus: self.peak_cpus.map(|cpus| (cpus - 0.2).ceil().max(1.0) as u64),
            memory_bytes: needed().filter(|_| !ran_out && !lacks_cache),
        }
    }

    /// Lines for a person. Takes the job's CPUs and memory limit, and how long it has run.
    pub fn describe(
        &self,
        cpus: Option<u64>,
        limit: Option<u64>,
        ran: Option<Duration>,
    ) -> Vec<String> {
        let time = |seconds: f64| match Duration::try_from_secs_f64(seconds) {
            Ok(time) if seconds >= 60.0 => span(time),
            _ => format!("{seconds:.1}s"),
        };
        let share = || {
            let offered = ran.filter(|ran| !ran.is_zero())?.as_secs_f64() * cpus? as f64;
            Some(format!(
                ", {:.0}% of what its CPUs could give",
                100.0 * self.cpu_seconds? / offered
            ))
        };
        let size = |amount: Option<u64>, words: &str| Some(format!("{} {words}", bytes(amount?)));
        let rows = [
            (
                "CPU",
                [
                    self.cpu_seconds
                        .map(|cpu| format!("{} used{}", time(cpu), share().unwrap_or_default())),
                    self.cpu_wait_seconds
                        .map(|wait| format!("{} of waiting for a CPU", time(wait))),
                ],
            ),
            (
                "Memory",
                [
                    size(self.peak_resident_bytes, "without cache, at the highest that was seen"),
                    size(self.peak_swap_bytes.filter(|swap| *swap > 0), "in swap"),
                ],
            ),
            ("Storage", [size(self.read_bytes, "read"), size(self.written_bytes, "written")]),
        ];
        let row = |(name, facts): (&str, [Option<String>; 2])| {
            let facts = Vec::from_iter(facts.into_iter().flatten());
            (!facts.is_empty()).then(|| format!("{name}: {}.", facts.join("; ")))
        };
        let mut lines = Vec::from_iter(rows.into_iter().filter_map(row));
        if self.samples.0.len() > 1 {
            let (cpus, limit) = (cpus.unwrap_or(0) as f64, limit.unwrap_or(0) as f64);
            lines.push(format!("  CPU     {}", self.samples.sparkline(|point| point.1, cpus)));
            lines.push(format!(
                "  memory  {}",
                self.samples.sparkline(|point| point.2 as f64, limit)
            ));
        }
        lines.extend(
            self.verdicts.iter().map(|it| format!("Verdict {}: {}.", it.kind, it.evidence)),
        );
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_week_of_samples_keeps_its_shape_and_its_spike_in_bounded_room() {
        let mut timeline = Timeline::default();
        for sample in 0..20_160 {
            let resident = if sample == 20_000 { 800 } else { 100 };
            timeline.push(Point(30.0, if sample < 10_080 { 4.0 } else { 0.0 }, resident));
        }
        assert_eq!(timeline.0.len(), MAX_POINTS);
        let cpu = timeline.sparkline(|point| point.1, 4.0);
        assert!(cpu.starts_with(&"█".repeat(10)) && cpu.ends_with(&"▁".repeat(10)), "{cpu}");
        let memory = timeline.sparkline(|point| point.2 as f64, 0.0);
        assert!(memory.starts_with(&"▂".repeat(21)) && memory.ends_with('█'), "{memory}");
    }

    #[test]
    fn what_was_idle_in_only_one_stretch_was_not_idle() {
        use crate::domain::verdict::VerdictKind::*;
        let stretch = |kinds: &[_]| {
            let verdict =
                |&kind| Verdict { kind, evidence: String::new(), evidence_for_user: None };
            let samples = Timeline(vec![Point(30.0, 1.0, 1)]);
            Used { verdicts: kinds.iter().map(verdict).collect(), samples, ..Used::default() }
        };
        let mut used = stretch(&[Throttled, IdleCpus, IdleDevice]);
        [stretch(&[IdleDevice]), Used::default()].into_iter().for_each(|later| used.join(later));
        assert_eq!(used.verdicts, stretch(&[Throttled, IdleDevice]).verdicts);
    }

    #[test]
    fn what_would_fit_leaves_out_cache_and_takes_in_swap_and_an_unsampled_spike() {
        let fit = |resident: u64, cache: u64, swap: u64, peak: u64, ran_out| {
            let [peak_resident_bytes, peak_cache_bytes, peak_swap_bytes, peak] =
                [resident, cache, swap, peak].map(|size| Some(size * MEBIBYTE));
            let used =
                Used { peak_resident_bytes, peak_cache_bytes, peak_swap_bytes, ..Used::default() };
            used.fit(peak, ran_out).memory_bytes.map(|size| size / MEBIBYTE)
        };
        assert_eq!(fit(2, 98, 0, 100, false), Some(10));
        assert_eq!(fit(60, 0, 200, 60, false), Some(320));
        assert_eq!(fit(10, 5, 0, 505, false), Some(600));
        assert_eq!(fit(10, 0, 0, 100, true), None);
    }
}
