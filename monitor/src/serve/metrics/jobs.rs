//! The opt-in series for each job. They are made afresh for each scrape, so they end with the job.

use std::collections::BTreeSet;
use std::time::Duration;

use prometheus::proto::MetricFamily;
use prometheus::{CounterVec, GaugeVec, IntGauge, Opts, Registry, Result};

use super::register;
use crate::domain::usage::{JobPart, Measurement, PRESSURES, ResourceUsage};
use crate::serve::config::{JobMetricsConfig, MetricNames};

/// A name, its help, and its value where the kernel gives one.
type Series = (&'static str, &'static str, fn(&ResourceUsage) -> Option<f64>);

const OURS: [Series; 6] = [
    ("cgsteward_job_cpu_seconds_total", "CPU time of the job.", |used| seconds(used.cpu)),
    ("cgsteward_job_cpus", "CPUs in its cpuset.", |used| amount(used.cpus)),
    ("cgsteward_job_memory_bytes", "Memory charged to it, cache included.", |used| {
        amount(used.memory_bytes)
    }),
    ("cgsteward_job_memory_limit_bytes", "Its memory limit.", |used| amount(used.limit_bytes)),
    ("cgsteward_job_memory_peak_bytes", "The most that was charged to it.", |used| {
        amount(used.peak_bytes)
    }),
    ("cgsteward_job_oom_kills_total", "Its processes that the OOM killer ended.", |used| {
        amount(Some(used.oom_kills))
    }),
];

const OF_PARTS: [Series; 2] = [
    ("cgsteward_job_step_cpu_seconds_total", "CPU time of a step or task.", |used| {
        seconds(used.cpu)
    }),
    ("cgsteward_job_step_memory_bytes", "Memory charged to it.", |used| amount(used.memory_bytes)),
];

/// jobstats has all of these as gauges.
const JOBSTATS: [Series; 10] = [
    ("cgroup_cpu_total_seconds", "CPU time of the job.", |used| seconds(used.cpu)),
    ("cgroup_cpu_user_seconds", "Its CPU time in user mode.", |used| seconds(used.cpu_user)),
    ("cgroup_cpu_system_seconds", "Its CPU time in the kernel.", |used| seconds(used.cpu_system)),
    ("cgroup_cpus", "CPUs in its cpuset.", |used| amount(used.cpus)),
    ("cgroup_memory_total_bytes", "Its memory limit.", jobstats_limit),
    ("cgroup_memory_used_bytes", "Memory charged to it.", |used| amount(used.memory_bytes)),
    ("cgroup_memory_rss_bytes", "Its anonymous memory.", |used| amount(used.anonymous_bytes)),
    ("cgroup_memory_cache_bytes", "Its page cache.", |used| amount(used.cache_bytes)),
    ("cgroup_memory_shmem_bytes", "Its shared memory and tmpfs files.", |used| {
        amount(used.shared_bytes)
    }),
    ("cgroup_memory_fail_count", "Charges that failed at its limit.", |used| {
        amount(used.memory_failures)
    }),
];

/// jobstats fails without this series. For no limit, its exporter gives v1's own number, and -1 on v2.
fn jobstats_limit(used: &ResourceUsage) -> Option<f64> {
    amount(used.limit_bytes.or(used.v1_no_limit)).or(used.memory_bytes.map(|_| -1.0))
}

fn seconds(time: Option<Duration>) -> Option<f64> {
    time.map(|time| time.as_secs_f64())
}

fn amount(number: Option<u64>) -> Option<f64> {
    number.map(|number| number as f64)
}

pub struct JobSeries {
    names: BTreeSet<MetricNames>,
    steps: bool,
    jobs: Vec<Measurement>,
    omitted: usize,
}

impl JobSeries {
    pub fn new(config: &JobMetricsConfig, mut jobs: Vec<Measurement>, omitted: usize) -> Self {
        // The owner of an HTCondor job can give it another's id.
        let mut seen = BTreeSet::new();
        jobs.retain(|job| seen.insert((job.job.scheduler, job.id.clone())));
        Self { names: config.names.clone(), steps: config.steps, jobs, omitted }
    }

    pub fn gather(&self) -> Result<Vec<MetricFamily>> {
        let registry = Registry::new();
        let omitted =
            IntGauge::new("cgsteward_job_metrics_omitted", "Running jobs past max_jobs.")?;
        register(&registry, omitted)?.set(self.omitted.try_into().unwrap_or(i64::MAX));
        if self.names.contains(&MetricNames::Cgsteward) {
            self.add_ours(&registry)?;
        }
        if self.names.contains(&MetricNames::Jobstats) {
            self.add_jobstats(&registry)?;
        }
        Ok(registry.gather())
    }

    fn add_ours(&self, registry: &Registry) -> Result<()> {
        let labels = |job: &Measurement| vec![job.job.scheduler.name.to_owned(), job.id.clone()];
        let wholes = Vec::from_iter(self.jobs.iter().map(|job| (labels(job), &job.used)));
        add(registry, &OURS, &["scheduler", "job_id"], &wholes)?;
        let parts = Vec::from_iter(self.jobs.iter().flat_map(|job| parts(job, labels(job))));
        add(registry, &OF_PARTS, &["scheduler", "job_id", "step", "task"], &parts)?;

        let about = Opts::new("cgsteward_job_info", "Always 1.");
        let names = ["scheduler", "job_id", "user", "array_id"];
        let info = register(registry, GaugeVec::new(about, &names)?)?;
        for job in &self.jobs {
            let details = [&job.details.user, &job.details.array_id];
            let details = details.map(|value| value.clone().unwrap_or_default());
            info.with_label_values(&[labels(job), details.into()].concat()).set(1.0);
        }
        self.add_pressure(registry)
    }

    fn add_jobstats(&self, registry: &Registry) -> Result<()> {
        // With no label for the scheduler, job 8 of ours or of a `[[layout]]` would pass for Slurm's.
        let id = |job: &Measurement| match job.job.scheduler {
            other if !other.may_be_repaired() => format!("{}-{}", other.name, job.id),
            _ => job.id.clone(),
        };
        let names = &["jobid", "step", "task"][..if self.steps { 3 } else { 1 }];
        let about = Opts::new("cgroup_uid", "The uid of the job's user.");
        let (uids, mut rows) = (register(registry, GaugeVec::new(about, &["jobid"])?)?, Vec::new());
        for job in &self.jobs {
            job.details.uid.inspect(|uid| uids.with_label_values(&[id(job)]).set(uid.0.into()));
            let whole = [id(job), String::new(), String::new()];
            rows.push((whole[..names.len()].to_vec(), &job.used));
            rows.extend(parts(job, vec![id(job)]).filter(|_| self.steps));
        }
        add(registry, &JOBSTATS, names, &rows)
    }

    fn add_pressure(&self, registry: &Registry) -> Result<()> {
        let about = Opts::new(
            "cgsteward_job_pressure_seconds_total",
            "Time in which some of its tasks waited.",
        );
        let counter =
            register(registry, CounterVec::new(about, &["scheduler", "job_id", "resource"])?)?;
        for job in &self.jobs {
            let stalls = PRESSURES.into_iter().zip(job.used.stalled);
            for (resource, time) in stalls.filter_map(|(name, time)| Some((name, seconds(time)?))) {
                counter
                    .with_label_values(&[job.job.scheduler.name, &job.id, resource])
                    .inc_by(time);
            }
        }
        Ok(())
    }
}

/// The labels of a job or of a part of it, and what that uses.
type Row<'a> = (Vec<String>, &'a ResourceUsage);

fn parts(job: &Measurement, labels: Vec<String>) -> impl Iterator<Item = Row<'_>> {
    job.parts.iter().map(move |(JobPart { step, task }, used)| {
        let task = task.map(|task| task.to_string()).unwrap_or_default();
        ([labels.clone(), vec![step.clone(), task]].concat(), used)
    })
}

fn add(registry: &Registry, table: &[Series], names: &[&str], rows: &[Row]) -> Result<()> {
    for &(name, help, value) in table {
        let values = rows.iter().filter_map(|(labels, used)| Some((labels, value(used)?)));
        if name.ends_with("_total") {
            let counter = register(registry, CounterVec::new(Opts::new(name, help), names)?)?;
            values.for_each(|(labels, value)| counter.with_label_values(labels).inc_by(value));
        } else {
            let gauge = register(registry, GaugeVec::new(Opts::new(name, help), names)?)?;
            values.for_each(|(labels, value)| gauge.with_label_values(labels).set(value));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::history::JobDetails;
    use crate::domain::path::CgroupPath;
    use crate::testing::schedulers;

    #[test]
    fn jobstats_gets_a_total_for_a_job_with_no_memory_limit() {
        let total = |limit_bytes, v1_no_limit| {
            let path = CgroupPath::new("/slurm/uid_1/job_7".to_owned());
            let memory_bytes = Some(1);
            let job = Measurement {
                job: schedulers().job_of(&path).unwrap().key,
                id: "7".to_owned(),
                used: ResourceUsage {
                    memory_bytes,
                    limit_bytes,
                    v1_no_limit,
                    ..Default::default()
                },
                parts: Vec::new(),
                details: JobDetails::default(),
            };
            let config =
                JobMetricsConfig { names: [MetricNames::Jobstats].into(), ..Default::default() };
            let series = JobSeries::new(&config, vec![job], 0).gather().unwrap();
            let text = prometheus::TextEncoder.encode_to_string(&series).unwrap();
            let value = |line: &str| {
                line.strip_prefix("cgroup_memory_total_bytes{jobid=\"7\"} ")?.parse::<f64>().ok()
            };
            text.lines().find_map(value)
        };
        let totals = [total(Some(4096), None), total(None, Some(1 << 62)), total(None, None)];
        assert_eq!(totals, [4096.0, 2f64.powi(62), -1.0].map(Some));
    }
}
