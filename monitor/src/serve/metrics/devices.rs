//! The series of the node's devices. A node with none has none.

use prometheus::{IntGaugeVec, Opts, Registry, Result};
use strum::VariantArray;

use super::{register, set};
use crate::domain::devices::{DeviceReport, DeviceState};

pub struct DeviceSeries {
    counts: IntGaugeVec,
    jobs: IntGaugeVec,
}

impl DeviceSeries {
    pub fn new(registry: &Registry) -> Result<Self> {
        let gauge = |name, labels, help| {
            register(registry, IntGaugeVec::new(Opts::new(name, help), labels)?)
        };
        let labels = &["device", "gpu", "UUID", "scheduler", "job_id"];
        Ok(Self {
            counts: gauge("devices", &["state"], "GPUs and other devices that are handed out.")?,
            jobs: gauge(
                "job_device_info",
                labels,
                "Always 1, for each device of each running job.",
            )?,
        })
    }

    /// The labels `gpu` and `UUID` are those that dcgm-exporter has.
    pub fn publish(&self, devices: &[DeviceReport], names_jobs: bool) {
        self.jobs.reset();
        if devices.is_empty() {
            return self.counts.reset();
        }
        for &state in DeviceState::VARIANTS {
            set(
                &self.counts,
                &[state.into()],
                devices.iter().filter(|it| it.state() == state).count(),
            );
        }
        for device in devices.iter().filter(|_| names_jobs) {
            let (index, uuid) =
                device.gpu.as_ref().map(|it| (it.index.to_string(), &*it.uuid)).unwrap_or_default();
            for job in &device.jobs {
                set(&self.jobs, &[&device.path, &index, uuid, &job.scheduler, &job.id], 1);
            }
        }
    }
}
