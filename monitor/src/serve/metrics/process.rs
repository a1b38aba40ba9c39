//! The `process_` series that every exporter has.

use prometheus::proto::MetricFamily;
use prometheus::{Counter, Gauge, Registry, Result};

use super::register;
use crate::domain::usage::OwnUsage;

pub fn gather(used: OwnUsage) -> Result<Vec<MetricFamily>> {
    let registry = Registry::new_custom(Some("process".to_owned()), None)?;
    let cpu = Counter::new("cpu_seconds_total", "User and system CPU time.")?;
    register(&registry, cpu)?.inc_by(used.cpu.as_secs_f64());
    for (name, help, value) in [
        ("open_fds", "Open file descriptors.", used.open_files),
        ("max_fds", "The limit on those.", used.max_files.unwrap_or(u64::MAX)),
        ("virtual_memory_bytes", "Size of the address space.", used.virtual_bytes),
        ("resident_memory_bytes", "Resident memory.", used.resident_bytes),
        ("start_time_seconds", "When the process started, since the epoch.", used.started),
        ("threads", "Threads in the process.", used.threads),
    ] {
        register(&registry, Gauge::new(name, help)?)?.set(value as f64);
    }
    Ok(registry.gather())
}
