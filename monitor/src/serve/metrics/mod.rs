//! The Prometheus metrics of the node. None of their labels holds a job, a user or a path.

mod devices;
mod jobs;
mod process;
mod ram;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use prometheus::core::Collector;
use prometheus::{
    Counter, GaugeVec, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry, Result, TextEncoder,
};
use strum::{IntoEnumIterator, VariantArray, VariantNames};

use self::devices::DeviceSeries;
use self::jobs::JobSeries;
use self::ram::RamSeries;
use super::config::JobMetricsConfig;
use crate::domain::action::{Action, Operation, Repair};
use crate::domain::blindness::Blindness;
use crate::domain::event::{Change, MkdirErrno};
use crate::domain::ids::Time;
use crate::domain::memory::{ID_LIMIT, MemcgReading};
use crate::domain::model::{Input, Model};
use crate::domain::outcome::Outcome;
use crate::domain::report::{FindingKind, State};
use crate::domain::scheduler::Schedulers;
use crate::domain::usage::OwnUsage;

/// Smaller owners are added up under `other`.
const MAX_OWNERS: usize = 16;
/// What the node's 200 series leave for its hierarchies and for the owners of dying cgroups.
const VARIABLE_SERIES: usize = 36;
/// With more hierarchies than this, there is no room for a zero in each hierarchy for a scheduler that is not in use.
const FEW_HIERARCHIES: usize = 6;

fn hierarchies(model: &Model) -> usize {
    BTreeSet::from_iter(model.roots().iter().map(|root| root.hierarchy)).len()
}

/// The schedulers that have a `leaked_cgroups` series in each hierarchy.
fn counted_for_leaks(model: &Model) -> impl Iterator<Item = &'static str> {
    let has_room = hierarchies(model) <= FEW_HIERARCHIES;
    let counted =
        model.schedulers().iter().filter(move |&one| has_room || model.has_cgroups_of(one));
    counted.map(|scheduler| scheduler.name)
}

pub struct Metrics {
    registry: Registry,
    ready: AtomicBool,
    stalled: AtomicBool,
    blind: IntGaugeVec,
    events: IntCounterVec,
    pub events_lost: IntCounter,
    probes: IntGaugeVec,
    cgroups: IntGaugeVec,
    leaked: IntGaugeVec,
    jobs: IntGaugeVec,
    findings: IntGaugeVec,
    repairs: IntCounterVec,
    scans: IntCounterVec,
    placement_checks: IntCounter,
    failed_mkdirs: IntCounterVec,
    oom_kills: IntCounterVec,
    node_oom_kills: IntCounter,
    ram: RamSeries,
    devices: DeviceSeries,
    allocator_cpus: IntGaugeVec,
    allocator_memory: IntGaugeVec,
    allocator_queued: IntGaugeVec,
    live: IntGaugeVec,
    kernel_dying: IntGaugeVec,
    dying: IntGaugeVec,
    pinned: IntGaugeVec,
    kmem: IntGaugeVec,
    census_seconds: Counter,
    census_duration: GaugeVec,
    census_age: GaugeVec,
    census_taken: Mutex<Option<Instant>>,
    scan_duration: GaugeVec,
    unchecked: IntGaugeVec,
    followed: IntGaugeVec,
    failed_inserts: IntCounterVec,
    audit_failures: IntCounter,
    enforcing: IntGaugeVec,
    reloaded: IntGaugeVec,
    own_usage: fn() -> Option<OwnUsage>,
    job_series: Mutex<Option<JobSeries>>,
}

fn register<M: Collector + Clone + 'static>(registry: &Registry, metric: M) -> Result<M> {
    registry.register(Box::new(metric.clone())).map(|()| metric)
}

fn set(gauge: &IntGaugeVec, labels: &[&str], value: impl TryInto<i64>) {
    gauge.with_label_values(labels).set(value.try_into().unwrap_or(i64::MAX));
}

impl Metrics {
    pub fn new(schedulers: &Schedulers, own_usage: fn() -> Option<OwnUsage>) -> Result<Self> {
        let registry = Registry::new_custom(Some("cgsteward".to_owned()), None)?;
        let gauge = |name, labels, help| {
            register(&registry, IntGaugeVec::new(Opts::new(name, help), labels)?)
        };
        let counter = |name, labels, help| {
            register(&registry, IntCounterVec::new(Opts::new(name, help), labels)?)
        };
        set(&gauge("build_info", &["version"], "Always 1.")?, &[env!("CARGO_PKG_VERSION")], 1);
        set(&gauge("memcg_limit", &[], "Memory cgroup ids that the kernel has.")?, &[], ID_LIMIT);
        let duration = |name, help| register(&registry, GaugeVec::new(Opts::new(name, help), &[])?);
        let metrics = Self {
            census_duration: duration("census_duration_seconds", "CPU time of the last census.")?,
            census_age: duration("census_age_seconds", "Time since the last census.")?,
            census_taken: Mutex::default(),
            unchecked: gauge("checks_not_run", &[], "Checks of settings that could not run.")?,
            followed: gauge("descent_processes", &[], "Processes in the kernel's map of descent.")?,
            failed_inserts: counter(
                "map_insert_failures_total",
                &["map"],
                "Entries for which a kernel map had no room.",
            )?,
            scan_duration: duration("scan_duration_seconds", "How long the last scan took.")?,
            audit_failures: register(
                &registry,
                IntCounter::new("audit_failures_total", "Writes to the audit log that failed.")?,
            )?,
            enforcing: gauge("enforcing", &["action"], "Whether a repair is enforced.")?,
            reloaded: gauge(
                "config_last_reload_successful",
                &[],
                "0 while a bad config is being ignored.",
            )?,
            own_usage,
            job_series: Mutex::default(),
            oom_kills: counter(
                "oom_kills_total",
                &["scheduler"],
                "Victims that the OOM killer chose in jobs.",
            )?,
            node_oom_kills: register(
                &registry,
                IntCounter::new(
                    "node_oom_kills_total",
                    "OOM kills for which the whole node had run out of memory.",
                )?,
            )?,
            ram: RamSeries::new(&registry)?,
            devices: DeviceSeries::new(&registry)?,
            allocator_cpus: gauge("allocator_cpus", &["state"], "CPUs of our own allocator.")?,
            allocator_memory: gauge(
                "allocator_memory_bytes",
                &["state"],
                "Memory of our own allocator.",
            )?,
            allocator_queued: gauge(
                "allocator_queued_requests",
                &[],
                "Requests that wait for our own allocator.",
            )?,
            live: gauge("memcg_live", &[], "Live memory cgroups on the node.")?,
            kernel_dying: gauge(
                "memcg_dying_kernel",
                &[],
                "The kernel's own count of dying cgroups.",
            )?,
            dying: gauge(
                "memcg_dying",
                &["owner"],
                "Memory cgroups that were removed and live on.",
            )?,
            pinned: gauge(
                "memcg_dying_pinned_bytes",
                &["owner"],
                "Memory charged to dying cgroups.",
            )?,
            kmem: gauge("kmem_bytes", &["type"], "Kernel memory.")?,
            census_seconds: register(
                &registry,
                Counter::new("census_cpu_seconds_total", "CPU time spent reading memory cgroups.")?,
            )?,
            ready: AtomicBool::new(false),
            stalled: AtomicBool::new(false),
            blind: gauge(
                "blind",
                &["cause"],
                "Reasons why the daemon may miss a fault, or not repair it.",
            )?,
            events: counter("events_total", &["event"], "Cgroup events within the roots.")?,
            events_lost: register(
                &registry,
                IntCounter::new("events_lost_total", "Events that the buffer dropped.")?,
            )?,
            probes: gauge("probe_attached", &["probe"], "Whether an eBPF probe is attached.")?,
            cgroups: gauge("cgroups", &["hierarchy"], "Cgroups within the roots.")?,
            leaked: gauge(
                "leaked_cgroups",
                &["scheduler", "hierarchy"],
                "Directories that ended jobs left.",
            )?,
            jobs: gauge("jobs", &["scheduler", "state"], "Jobs that have a cgroup or a process.")?,
            findings: gauge("findings", &["kind"], "Findings that are not provisional.")?,
            repairs: counter(
                "repairs_total",
                &["action", "result"],
                "Actions, by what came of them.",
            )?,
            scans: counter("scans_total", &["result"], "Walks of every root.")?,
            placement_checks: register(
                &registry,
                IntCounter::new(
                    "placement_checks_total",
                    "Checks of where a running job's tasks are.",
                )?,
            )?,
            failed_mkdirs: counter(
                "mkdir_failures_total",
                &["errno"],
                "Failed cgroup mkdirs on the node.",
            )?,
            registry,
        };

        let schedulers = Vec::from_iter(schedulers.iter().map(|scheduler| scheduler.name));
        let known: [(_, &[&str]); 4] = [
            (&metrics.oom_kills, &schedulers),
            (&metrics.events, Change::VARIANTS),
            (&metrics.scans, &["done", "failed"]),
            (&metrics.failed_mkdirs, MkdirErrno::VARIANTS),
        ];
        for (counter, values) in known {
            values.iter().for_each(|value| counter.with_label_values(&[value]).reset());
        }
        Ok(metrics)
    }

    pub fn render(&self) -> Result<String> {
        if let Some(taken) = *self.census_taken() {
            self.census_age.with_label_values::<&str>(&[]).set(taken.elapsed().as_secs_f64());
        }
        let mut families = self.registry.gather();
        families.extend((self.own_usage)().map(process::gather).transpose()?.into_iter().flatten());
        families.extend(
            self.job_series().as_ref().map(JobSeries::gather).transpose()?.into_iter().flatten(),
        );
        TextEncoder::new().encode_to_string(&families)
    }

    fn census_taken(&self) -> MutexGuard<'_, Option<Instant>> {
        self.census_taken.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn job_series(&self) -> MutexGuard<'_, Option<JobSeries>> {
        self.job_series.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `enforce` is the one in force, which after a failed reload is not the one in the file.
    pub fn publish_config(&self, enforce: &BTreeSet<Repair>, current: bool) {
        set(&self.reloaded, &[], current);
        for repair in Repair::VARIANTS {
            set(&self.enforcing, &[repair.into()], enforce.contains(repair));
        }
        // Each result that can now come has a series from the start, so that its first rise shows.
        for &action in Operation::VARIANTS {
            let name = action.strip_suffix("_parent").unwrap_or(action);
            let repair = Repair::VARIANTS.iter().find(|&repair| <&str>::from(repair) == name);
            let is_enforced = repair.is_none_or(|repair| enforce.contains(repair));
            let can_come = |result: &&&str| match **result {
                // A kill, a purge and the allocator remove and reclaim too.
                "done" => is_enforced || matches!(repair, Some(Repair::Remove | Repair::Reclaim)),
                "dry_run" => !is_enforced,
                "signalled" => is_enforced && action.starts_with("kill"),
                _ => is_enforced,
            };
            for result in Outcome::VARIANTS.iter().filter(can_come) {
                self.repairs.with_label_values(&[action, result]);
            }
        }
    }

    pub fn publish_audit_failures(&self, total: u64) {
        self.audit_failures.inc_by(total.saturating_sub(self.audit_failures.get()));
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Relaxed)
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled.load(Ordering::Relaxed)
    }

    pub fn set_probe(&self, probe: &str, attached: bool) {
        set(&self.probes, &[probe], attached);
    }

    fn publish_memory(&self, model: &Model) {
        let Some((reading, (live, dying))) = model.memory().zip(model.memcg_counts()) else {
            return;
        };
        set(&self.live, &[], live);
        set(&self.kernel_dying, &[], dying);
        reading.kernel_memory.iter().for_each(|(kind, bytes)| set(&self.kmem, &[kind], *bytes));
    }

    /// Apart from the other gauges, since a census is long and seldom changes.
    fn publish_owners(&self, model: &Model, reading: &MemcgReading) {
        let schedulers = model.schedulers();
        let taken = hierarchies(model) * (1 + counted_for_leaks(model).count());
        let max_owners = MAX_OWNERS.min(VARIABLE_SERIES.saturating_sub(taken) / 2);
        self.dying.reset();
        self.pinned.reset();
        let Ok(census) = &reading.census else {
            return set(&self.dying, &["unknown"], reading.kernel_dying);
        };
        let known = schedulers.iter().map(|scheduler| (scheduler.name.to_owned(), (0, 0)));
        let mut totals = BTreeMap::from_iter(known.chain([("other".to_owned(), (0, 0))]));
        for (owner, (count, bytes)) in census.owners() {
            let named = totals.contains_key(&owner) || totals.len() < max_owners;
            let total = totals.entry(if named { owner } else { "other".to_owned() }).or_default();
            *total = (total.0 + count, total.1 + bytes);
        }
        if let Some(missed @ 1..) = reading.dying().checked_sub(census.dying.len()) {
            totals.entry("unknown".to_owned()).or_default().0 += missed;
        }
        for (owner, (count, bytes)) in &totals {
            set(&self.dying, &[owner], *count);
            set(&self.pinned, &[owner], *bytes);
        }
    }

    pub fn count_action(&self, action: &Action, outcome: &Outcome) {
        self.repairs.with_label_values(&[action.name(), outcome.name()]).inc();
    }

    /// Each pair is CPUs and MiB.
    pub fn publish_ledger(&self, allocated: (usize, u64), free: (usize, u64), queued: usize) {
        set(&self.allocator_queued, &[], queued);
        for (state, (cpus, mebibytes)) in [("allocated", allocated), ("free", free)] {
            set(&self.allocator_cpus, &[state], cpus);
            set(&self.allocator_memory, &[state], mebibytes << 20);
        }
    }

    pub fn count(&self, input: &Input, model: &Model) {
        match input {
            Input::Event(event)
                if model.roots().holding(event.hierarchy, &event.path).is_some() =>
            {
                self.events.with_label_values(&[event.change.name()]).inc();
                if let Change::OomKill { limit_bytes: None, .. } = event.change {
                    self.node_oom_kills.inc();
                }
                if let Change::OomKill { .. } = event.change
                    && let Some(dir) = model.schedulers().job_of(&event.path)
                {
                    self.oom_kills.with_label_values(&[dir.key.scheduler.name]).inc();
                }
            }
            Input::Scanned(scan) => {
                self.scans.with_label_values(&[if scan.is_ok() { "done" } else { "failed" }]).inc();
                if let Ok(scan) = scan {
                    self.scan_duration.with_label_values::<&str>(&[]).set(scan.took.as_secs_f64());
                }
            }
            Input::Memory(Ok(reading)) => {
                self.census_seconds.inc_by(reading.cost.as_secs_f64());
                self.census_duration.with_label_values::<&str>(&[]).set(reading.cost.as_secs_f64());
                *self.census_taken() = Some(Instant::now());
                self.publish_owners(model, reading);
            }
            Input::Processes(Ok(table)) => {
                for (map, &count) in table.kernel.iter().flat_map(|it| &it.failed_inserts) {
                    let counter = self.failed_inserts.with_label_values(&[<&str>::from(map)]);
                    counter.inc_by(count.saturating_sub(counter.get()));
                }
            }
            Input::Account(account) => self.ram.publish(account.as_deref().ok()),
            Input::PlacementChecked(jobs) => self.placement_checks.inc_by(jobs.len() as u64),
            Input::MkdirFailed(mkdir) => {
                self.failed_mkdirs.with_label_values(&[mkdir.errno.name()]).inc();
            }
            _ => {
                input.results().iter().for_each(|one| self.count_action(&one.action, &one.outcome))
            }
        }
    }

    pub fn publish(&self, model: &Model, config: &JobMetricsConfig, now: Time) {
        let unchecked = model.unchecked();
        for cause in Blindness::iter() {
            set(
                &self.blind,
                &[cause.name()],
                unchecked.iter().filter(|entry| cause.is_cause_of(entry)).count(),
            );
        }
        self.stalled.store(model.is_stalled(), Ordering::Relaxed);
        // Before the first scan the other gauges are absent, since a zero would be a guess.
        if !model.is_ready() {
            return;
        }
        let totals = model.totals();
        self.cgroups.reset();
        self.leaked.reset();
        for (hierarchy, &count) in &totals.cgroups {
            set(&self.cgroups, &[hierarchy], count);
        }
        for scheduler in counted_for_leaks(model) {
            for hierarchy in totals.cgroups.keys() {
                let leaked = totals.leaked_cgroups.get(&(scheduler, hierarchy.clone()));
                set(&self.leaked, &[scheduler, hierarchy], *leaked.unwrap_or(&0));
            }
        }
        for scheduler in model.schedulers().iter().map(|scheduler| scheduler.name) {
            for &state in State::VARIANTS {
                set(
                    &self.jobs,
                    &[scheduler, state],
                    *totals.jobs.get(&(scheduler, state)).unwrap_or(&0),
                );
            }
        }
        for kind in FindingKind::iter() {
            set(&self.findings, &[kind.name()], *totals.findings.get(&kind).unwrap_or(&0));
        }
        set(&self.unchecked, &[], unchecked.len());
        model.followed_processes().inspect(|&count| set(&self.followed, &[], count));
        self.publish_memory(model);
        self.devices.publish(&model.devices(now), config.enabled);
        let series = |(jobs, omitted)| JobSeries::new(config, jobs, omitted);
        *self.job_series() = model.measurements().map(series);
        self.ready.store(true, Ordering::Relaxed);
    }
}
