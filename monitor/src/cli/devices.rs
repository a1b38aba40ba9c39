//! `cgsteward devices`

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;

use super::{output, scan};
use crate::domain::devices::{DeviceHolder, DeviceJob, DeviceReport, DeviceState};
use crate::domain::report::{FindingKind, Report, SCHEMA};
use crate::domain::text::{count, list, span};
use crate::kernel;
use crate::node::Node;
use crate::node::config::Config;
use crate::serve::control;

/// `--json` has more.
const MAX_HOLDERS: usize = 3;

pub fn run(config: Config, json: bool) -> Result<()> {
    let Report { devices, mut device_notes, unchecked, mut findings, .. } = match kernel::is_root()
    {
        true => scan::inspect(&Node::new(config))?.1,
        false => control::status(&config.socket).context("without the daemon, this needs root")?,
    };
    device_notes.extend(unchecked.into_iter().filter(|entry| entry.starts_with("devices: ")));
    if json {
        return output::json(&json!({"schema": SCHEMA, "devices": devices, "notes": device_notes}));
    }
    if !devices.is_empty() {
        output::table(COLUMNS, devices.iter().map(row))?;
        output::line("")?;
    }
    findings.retain(|it| matches!(it.kind, FindingKind::DeviceHeld | FindingKind::DeviceUnfenced));
    output::findings(&findings)?;
    output::notes(&device_notes)?;
    let with = |state| devices.iter().filter(|device| device.state() == state).count();
    let (opened, idle) = (with(DeviceState::Opened), with(DeviceState::Idle));
    let all = count(devices.len(), "device", "devices");
    output::line(&format!("{all}, {} allocated, {idle} of those not open", opened + idle))
}

pub const COLUMNS: [&str; 6] = ["DEVICE", "JOB", "USER", "ALLOCATED", "UNOPENED", "HOLDERS"];

pub fn row(device: &DeviceReport) -> [String; 6] {
    let of_jobs =
        |show: fn(&DeviceJob) -> Option<String>| list(device.jobs.iter().filter_map(show), 0);
    let holder = |DeviceHolder { pid, uid, comm, job, .. }: &DeviceHolder| match job {
        Some(job) => format!("{pid} ({comm}, job {job})"),
        None => format!("{pid} ({comm}, uid {}, no job)", uid.0),
    };
    let cells = [
        device.path.clone(),
        of_jobs(|job| Some(format!("{} {}", job.scheduler, job.id))),
        of_jobs(|job| job.user.clone()),
        of_jobs(|job| job.allocated_seconds.map(time)),
        of_jobs(|job| job.unopened_seconds.filter(|&seconds| seconds > 0).map(time)),
        list(device.holders.iter().take(MAX_HOLDERS).map(holder), device.holders.len()),
    ];
    cells.map(|cell| if cell.is_empty() { "-".to_owned() } else { cell })
}

/// A line for each device of a job's.
pub fn describe_own<'r>(
    report: &'r Report,
    scheduler: &'r str,
    id: &'r str,
) -> impl Iterator<Item = String> + 'r {
    report.devices.iter().filter_map(move |device| {
        let job = device.jobs.iter().find(|job| job.scheduler == scheduler && job.id == id)?;
        let state = match job.unopened_seconds {
            Some(0) if device.state() == DeviceState::Opened => ", open".to_owned(),
            unopened => {
                unopened.map(|it| format!(", not seen open for {}", time(it))).unwrap_or_default()
            }
        };
        Some(format!("Device: {}{state}.", device.path))
    })
}

fn time(seconds: u64) -> String {
    span(Duration::from_secs(seconds))
}
