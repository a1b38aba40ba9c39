//! The Prometheus metrics. No label holds a job, a user or a path.

use std::sync::atomic::{AtomicBool, Ordering};

use prometheus::core::Collector;
use prometheus::{IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry, Result, TextEncoder};
use rustix::io::Errno;

use crate::domain::action::{Action, Outcome};
use crate::domain::event::Change;
use crate::domain::job::Scheduler;
use crate::domain::model::{Input, Model};
use crate::domain::report::{Kind, State};
use crate::domain::roots::Roots;
use crate::kernel::ebpf::PROBES;

const MKDIR_ERRORS: [(Errno, &str); 3] =
    [(Errno::NOSPC, "ENOSPC"), (Errno::NOMEM, "ENOMEM"), (Errno::AGAIN, "EAGAIN")];

pub struct Metrics {
    registry: Registry,
    ready: AtomicBool,
    events: IntCounterVec,
    pub events_lost: IntCounter,
    probes: IntGaugeVec,
    cgroups: IntGaugeVec,
    leaked: IntGaugeVec,
    jobs: IntGaugeVec,
    findings: IntGaugeVec,
    repairs: IntCounterVec,
    scans: IntCounterVec,
    failed_mkdirs: IntCounterVec,
}

fn register<M: Collector + Clone + 'static>(registry: &Registry, metric: M) -> Result<M> {
    registry.register(Box::new(metric.clone())).map(|()| metric)
}

fn set(gauge: &IntGaugeVec, labels: &[&str], value: impl TryInto<i64>) {
    gauge.with_label_values(labels).set(value.try_into().unwrap_or(i64::MAX));
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let registry = Registry::new_custom(Some("cgsteward".to_owned()), None)?;
        let gauge = |name, labels, help| {
            register(&registry, IntGaugeVec::new(Opts::new(name, help), labels)?)
        };
        let counter = |name, labels, help| {
            register(&registry, IntCounterVec::new(Opts::new(name, help), labels)?)
        };
        set(&gauge("build_info", &["version"], "Always 1.")?, &[env!("CARGO_PKG_VERSION")], 1);
        let metrics = Self {
            ready: AtomicBool::new(false),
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
            jobs: gauge("jobs", &["scheduler", "state"], "Jobs that have a cgroup.")?,
            findings: gauge("findings", &["kind"], "Findings that are not provisional.")?,
            repairs: counter(
                "repairs_total",
                &["action", "result"],
                "Actions, by what came of them.",
            )?,
            scans: counter("scans_total", &["result"], "Walks of every root.")?,
            failed_mkdirs: counter(
                "mkdir_failures_total",
                &["errno"],
                "Failed cgroup mkdirs on the node.",
            )?,
            registry,
        };

        metrics.set_probes(|_| false);
        let errors = MKDIR_ERRORS.map(|(_, name)| name);
        let known: [(_, &[&str]); 4] = [
            (&metrics.events, &Change::NAMES),
            (&metrics.scans, &["done", "failed"]),
            (&metrics.failed_mkdirs, &errors),
            (&metrics.failed_mkdirs, &["other"]),
        ];
        for (counter, values) in known {
            values.iter().for_each(|value| counter.with_label_values(&[value]).reset());
        }
        for (action, result) in
            Action::NAMES.iter().flat_map(|action| Outcome::NAMES.map(|result| (action, result)))
        {
            metrics.repairs.with_label_values(&[action, result]).reset();
        }
        Ok(metrics)
    }

    pub fn render(&self) -> Result<String> {
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Relaxed)
    }

    pub fn set_probes(&self, attached: impl Fn(&str) -> bool) {
        PROBES.iter().for_each(|probe| set(&self.probes, &[probe], attached(probe)));
    }

    pub fn count_failed_mkdir(&self, errno: Errno) {
        let name = MKDIR_ERRORS
            .iter()
            .find(|(known, _)| *known == errno)
            .map_or("other", |(_, name)| name);
        self.failed_mkdirs.with_label_values(&[name]).inc();
    }

    pub fn count(&self, input: &Input, roots: &Roots) {
        match input {
            Input::Event(event) if roots.holding(event.hierarchy, &event.path).is_some() => {
                self.events.with_label_values(&[event.change.name()]).inc();
            }
            Input::Scanned(scan) => {
                self.scans.with_label_values(&[if scan.is_ok() { "done" } else { "failed" }]).inc()
            }
            Input::Acted(results) => {
                for (action, outcome) in results {
                    self.repairs.with_label_values(&[action.name(), outcome.name()]).inc();
                }
            }
            _ => {}
        }
    }

    /// Before the first scan these gauges are absent, since a zero would be a guess.
    pub fn publish(&self, model: &Model) {
        if !model.is_ready() {
            return;
        }
        let totals = model.totals();
        self.cgroups.reset();
        self.leaked.reset();
        for (hierarchy, &count) in &totals.cgroups {
            set(&self.cgroups, &[hierarchy], count);
        }
        for scheduler in Scheduler::ALL {
            for hierarchy in totals.cgroups.keys() {
                let leaked = totals.leaked_cgroups.get(&(scheduler, hierarchy.clone()));
                set(&self.leaked, &[scheduler.name(), hierarchy], *leaked.unwrap_or(&0));
            }
            for state in State::ALL.map(State::name) {
                set(
                    &self.jobs,
                    &[scheduler.name(), state],
                    *totals.jobs.get(&(scheduler, state)).unwrap_or(&0),
                );
            }
        }
        for kind in Kind::ALL {
            set(&self.findings, &[kind.name()], *totals.findings.get(&kind).unwrap_or(&0));
        }
        self.ready.store(true, Ordering::Relaxed);
    }
}
