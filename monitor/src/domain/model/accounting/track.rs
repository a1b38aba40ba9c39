//! Sums the samples of one run of a job.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::domain::sample::{Counters, ExitedThreads, Sample, ThreadTimes};
use crate::domain::text::{list, span};
use crate::domain::used::{Point, Used, rounded};
use crate::domain::verdict::{Signs, Verdict, VerdictKind, Window};

/// A device is idle only if this many readings have not found it open.
const MIN_LOOKS: usize = 3;

#[derive(Default)]
pub struct Track {
    /// The last sample's counters, with the sums of all threads by then, live and exited.
    last: Option<(Counters, Option<ThreadTimes>)>,
    /// `None` if the probes do not count the threads that exit.
    exited: Option<ExitedThreads>,
    /// The cgroup's latest count.
    cpu: Option<Duration>,
    /// The latest sums of all threads.
    threads: Option<ThreadTimes>,
    /// The CPU time that the cgroup has counted beyond the threads' own. It is the supervisors', the last
    /// moments of each thread's, and that of the threads that exited before we watched.
    uncounted: Duration,
    peaks: Used,
    pub signs: Signs,
    /// What the readings of the processes have found of each of its devices, by path.
    devices: BTreeMap<String, DeviceUse>,
}

#[derive(Default)]
struct DeviceUse {
    looks: usize,
    was_open: bool,
    /// For how long it had been the job's at the last look.
    allocated_for: Duration,
}

/// What is known of how much of a run the samples cover.
#[derive(Clone, Copy)]
pub struct Seen {
    pub has_ended: bool,
    /// Every thread's exit has been counted.
    pub is_whole: bool,
    /// The least time that a verdict must rest on.
    pub least_for_verdict: Duration,
}

impl Track {
    /// After its end a job's cgroups are being taken apart, so only its CPU time is read from them.
    pub fn add_last(&mut self, sample: &Sample) {
        self.add(&Sample { exited: sample.exited, ..Sample::default() });
        self.cpu = self.cpu.max(sample.counters.and_then(|counters| counters.cpu));
    }

    pub fn add(&mut self, sample: &Sample) {
        if let Some(exited) = sample.exited {
            *self.exited.get_or_insert_default() += exited;
        }
        let Some(counters) = sample.counters else { return };
        let threads = sample.live.map(|live| live.times + self.exited.unwrap_or_default().times);
        (self.threads, self.cpu) = (threads.or(self.threads), self.cpu.max(counters.cpu));
        if let Some((cpu, threads)) = counters.cpu.zip(threads) {
            self.uncounted = self.uncounted.max(cpu.saturating_sub(threads.run));
        }
        let (memory, peaks) = (counters.memory, &mut self.peaks);
        let cache = memory.map(|it| it.usage_bytes.saturating_sub(it.resident_bytes));
        peaks.peak_resident_bytes =
            peaks.peak_resident_bytes.max(memory.map(|it| it.resident_bytes));
        peaks.peak_cache_bytes = peaks.peak_cache_bytes.max(cache);
        let swap = memory.and_then(|it| it.swap_bytes.max(it.peak_swap_bytes));
        peaks.peak_swap_bytes = peaks.peak_swap_bytes.max(swap);

        let Some((before, threads_before)) = self.last.replace((counters, threads)) else { return };
        let both = threads.zip(threads_before);
        let of_cgroup = counters.cpu.zip(before.cpu).map(|(now, then)| now.saturating_sub(then));
        // The live threads alone say nothing of a job whose processes come and go.
        let of_threads = self.exited.and(both).map(|(now, then)| now.run.saturating_sub(then.run));
        let used = of_cgroup.or(of_threads);
        if let Some(used) = used.filter(|_| counters.time > before.time) {
            let waited = both.map(|(now, then)| now.wait.saturating_sub(then.wait));
            let window = Window::between(&before, &counters, used, waited);
            self.signs.add(&window, &counters, sample.live.map_or(0, |live| live.count));
            let resident = memory.map_or(0, |it| it.resident_bytes);
            peaks.samples.push(Point(window.seconds, window.used, resident));
        }
    }

    pub fn on_device_look(&mut self, path: &str, is_open: bool, allocated_for: Duration) {
        let device = self.devices.entry(path.to_owned()).or_default();
        *device = DeviceUse {
            looks: device.looks + 1,
            was_open: device.was_open || is_open,
            allocated_for,
        };
    }

    fn idle_devices(&self, least: Duration) -> Option<Verdict> {
        let is_idle = |(_, it): &(_, &DeviceUse)| {
            !it.was_open && it.looks >= MIN_LOOKS && it.allocated_for >= least
        };
        let idle = Vec::from_iter(self.devices.iter().filter(is_idle));
        let (_, DeviceUse { looks, allocated_for, .. }) = idle.first()?;
        let paths = list(idle.iter().map(|(path, _)| path), 0);
        let evidence =
            format!("none of {looks} looks in {} found {paths} open", span(*allocated_for));
        Some(Verdict { kind: VerdictKind::IdleDevice, evidence, evidence_for_user: None })
    }

    /// A scheduler removes a job's cgroup within milliseconds of its end, so the threads' own counters
    /// give what came after the last sample.
    pub fn used(&self, Seen { has_ended, is_whole, least_for_verdict }: Seen) -> Used {
        let (of_cgroup, exited) = (self.cpu, self.exited.filter(|_| is_whole));
        let cpu = match self.exited {
            _ if !has_ended => of_cgroup,
            Some(exited) if is_whole || of_cgroup.is_some() => {
                of_cgroup.max(Some(exited.times.run + self.uncounted))
            }
            _ => None,
        };
        let wait = exited.and_then(|exited| {
            self.threads.map(|threads| threads.wait).max(has_ended.then_some(exited.times.wait))
        });
        let (seconds, io) =
            (|time: Duration| rounded(time.as_secs_f64()), exited.filter(|_| has_ended));
        Used {
            cpu_seconds: cpu.map(seconds),
            cpu_wait_seconds: wait.map(seconds),
            peak_cpus: self.signs.peak_cpus.map(rounded),
            read_bytes: io.map(|io| io.read_bytes),
            written_bytes: io.map(|io| io.written_bytes),
            verdicts: self
                .signs
                .verdicts(least_for_verdict)
                .into_iter()
                .chain(self.idle_devices(least_for_verdict))
                .collect(),
            ..self.peaks.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::ids::Time;
    use crate::domain::sample::LiveThreads;

    fn times(run: u64, wait: u64) -> ThreadTimes {
        ThreadTimes { run: Duration::from_secs(run), wait: Duration::from_secs(wait) }
    }

    /// The job is sampled once, with 100 s in its cgroup and 60 s in its threads. They then run for 10 s more.
    fn after_its_end(has_probes: bool, is_whole: bool) -> [Option<f64>; 2] {
        let exited =
            |times| has_probes.then(|| ExitedThreads { times, ..ExitedThreads::default() });
        let (mut track, cpu) = (Track::default(), Some(Duration::from_secs(100)));
        track.add(&Sample {
            counters: Some(Counters { time: Time::default(), cpu, ..Counters::default() }),
            exited: exited(times(20, 1)),
            live: Some(LiveThreads { count: 1, times: times(40, 2) }),
            neighbours: Vec::new(),
        });
        track.add_last(&Sample { exited: exited(times(50, 3)), ..Sample::default() });
        let used = track.used(Seen { has_ended: true, is_whole, least_for_verdict: Duration::MAX });
        [used.cpu_seconds, used.cpu_wait_seconds]
    }

    #[test]
    fn the_time_after_the_last_sample_is_counted_and_what_was_not_measured_is_none() {
        assert_eq!(after_its_end(true, true), [Some(110.0), Some(4.0)]);
        assert_eq!(after_its_end(true, false), [Some(110.0), None]);
        assert_eq!(after_its_end(false, true), [None, None]);
    }
}
