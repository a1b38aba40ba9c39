//! Reads the node on other threads, and turns what it sees into the rows of each pane.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::view::{Cell, KEPT_EVENTS, Pane, Row, Update};
use crate::cli::colour::Tone;
use crate::cli::events::{JobIds, Line};
use crate::cli::{devices, memory, scan};
use crate::domain::devices::DeviceReport;
use crate::domain::ids::Time;
use crate::domain::memory::{ID_LIMIT, MemcgReading};
use crate::domain::model::Input;
use crate::domain::ram::{Account, OwnerShare};
use crate::domain::report::{Finding, JobReport, Report};
use crate::domain::text::{bytes, count, printable, span};
use crate::domain::usage::{PRESSURES, ResourceUsage};
use crate::kernel::{mounts, now};
use crate::node::Node;

pub const QUEUE: usize = 16;

type Usage = BTreeMap<(String, String), ResourceUsage>;

pub fn start(node: Node, interval: Duration) -> Receiver<Update> {
    let (sender, updates) = mpsc::sync_channel(QUEUE);
    let (node, events) = (Arc::new(node), sender.clone());
    let watched = node.clone();
    thread::spawn(move || {
        follow(&watched, &events)
            .or_else(|error| events.send(Update::Rows(Pane::Events, Err(error))))
    });
    thread::spawn(move || {
        let mut last = (now(), Usage::new());
        loop {
            let began = now();
            let updates = inspect(&node, &mut last)
                .unwrap_or_else(|error| vec![Update::Summary(printable(&format!("{error:#}")))]);
            if updates.into_iter().any(|update| sender.send(update).is_err()) {
                return;
            }
            // On a node where a refresh is slow, refreshing takes a fifth of the time at most.
            thread::sleep(interval.max(now().since(began) * 4));
        }
    });
    updates
}

fn follow(node: &Node, updates: &SyncSender<Update>) -> Result<()> {
    let (roots, registry) = (mounts::discover(&node.config.cgroup_roots)?, &node.registry);
    let mut feed = node.programs()?.attach()?.feed;
    let row = |line: Line| {
        let clock = Cell::text(line.time.get(11..19).unwrap_or_default());
        let detail =
            vec![format!("{} {}", line.time, line.event), line.path.clone(), line.details()];
        Row {
            cells: vec![
                clock,
                Cell::text(line.event),
                Cell::path(&line.path),
                Cell::text(line.details()),
            ],
            name: line.time,
            detail,
        }
    };
    let mut ids = JobIds::default();
    loop {
        let batch = feed.wait()?;
        ids.learn(&batch.events, registry);
        let lines =
            batch.events.iter().rev().filter_map(|event| Line::new(event, &roots, registry, &ids));
        updates.send(Update::Events(lines.take(KEPT_EVENTS).map(row).collect()))?;
    }
}

fn inspect(node: &Node, last: &mut (Time, Usage)) -> Result<Vec<Update>> {
    let (mut model, report) = scan::inspect(node)?;
    let mut usage = Usage::new();
    if let Input::Measured(jobs) = node.perform(model.measure_all(), model.roots()) {
        usage.extend(
            jobs.into_iter().map(|job| ((job.job.scheduler.name.to_owned(), job.id), job.used)),
        );
    }
    let (then, before) = std::mem::replace(last, (now(), usage));
    let (elapsed, usage) = (last.0.since(then), &last.1);
    let job = |job: &JobReport| {
        let name = (job.scheduler.clone(), job.id.clone());
        let used = usage.get(&name).copied().unwrap_or_default();
        let spent = before.get(&name).and_then(|before| used.cpu?.checked_sub(before.cpu?));
        let percent = spent.and_then(|spent| {
            (spent.as_micros() * 100).checked_div(elapsed.as_micros())?.try_into().ok()
        });
        job_row(job, &used, percent, &report.findings)
    };
    let memory = node.read_memory(&mut model, true);
    Ok(vec![
        Update::Summary(summary(&report, memory.as_ref().ok())),
        Update::Rows(Pane::Jobs, Ok(report.jobs.iter().map(job).collect())),
        Update::Rows(Pane::Findings, Ok(report.findings.iter().map(finding_row).collect())),
        Update::Rows(Pane::Dying, memory.and_then(|memory| dying_rows(&memory))),
        Update::Rows(Pane::Devices, Ok(report.devices.iter().map(device_row).collect())),
        Update::Rows(Pane::Memory, model.account().map(memory_rows).context("it cannot be read")),
    ])
}

fn summary(report: &Report, memory: Option<&MemcgReading>) -> String {
    let facts = [
        Some(count(report.cgroups.values().sum(), "cgroup", "cgroups")),
        memory
            .map(|memory| format!("{} of {ID_LIMIT} memory cgroup ids in use", memory.ids_used())),
        memory.map(|memory| format!("{} dying", memory.dying())),
    ];
    let facts = Vec::from_iter(facts.into_iter().flatten()).join(", ");
    [&[facts], &report.notes[..]].concat().join("; ")
}

fn job_row(
    job: &JobReport,
    used: &ResourceUsage,
    cpu_percent: Option<u64>,
    findings: &[Finding],
) -> Row {
    let its = |finding: &&Finding| {
        finding.scheduler.as_ref() == Some(&job.scheduler) && finding.job.as_ref() == Some(&job.id)
    };
    let findings: Vec<_> = findings.iter().filter(its).collect();
    let worst = findings.iter().rev().max_by_key(|finding| Tone::of_finding(finding));
    let share = used
        .memory_bytes
        .zip(used.limit_bytes)
        .and_then(|(held, limit)| (held * 100).checked_div(limit));
    let (name, oom_kills) =
        (format!("{} job {}", job.scheduler, job.id), used.oom_kills.max(job.oom_kills));

    let sizes = [
        ("memory", used.memory_bytes),
        ("limit", used.limit_bytes),
        ("peak", used.peak_bytes),
        ("anonymous", used.anonymous_bytes),
        ("cache", used.cache_bytes),
    ];
    let sizes =
        sizes.into_iter().filter_map(|(name, size)| Some(format!("{name} {}", bytes(size?))));
    let stalls = PRESSURES
        .iter()
        .zip(used.stalled)
        .filter_map(|(name, time)| Some(format!("waited {} for {name}", span(time?))));
    let times = used.cpu.map(|time| format!("CPU time {}", span(time))).into_iter().chain(stalls);
    let mut detail = vec![
        format!("{name} is {}: {}", job.state.name(), job.reason),
        Vec::from_iter(sizes).join(", "),
        Vec::from_iter(times).join(", "),
        String::new(),
    ];
    detail.extend(job.cgroups.iter().cloned());
    detail.extend(
        findings
            .iter()
            .flat_map(|finding| [vec![String::new()], finding_row(finding).detail].concat()),
    );
    Row {
        name,
        cells: vec![
            Cell::text(&job.scheduler),
            Cell {
                text: job.array_id.as_ref().unwrap_or(&job.id).clone(),
                number: job.id.parse().ok(),
                ..Cell::default()
            },
            Cell::text(job.user.as_deref().unwrap_or("-")),
            Cell::toned(job.state.name(), Tone::of_state(job.state)),
            worst.map_or_else(|| Cell::text("-"), |finding| kind(finding)),
            Cell::number(cpu_percent, |percent| percent.to_string()),
            Cell::number(used.cpus, |cpus| cpus.to_string()),
            Cell::number(used.memory_bytes, bytes),
            Cell::number(used.limit_bytes, bytes),
            Cell::number(share, |percent| percent.to_string()),
            Cell::number(Some(oom_kills), |kills| kills.to_string()),
        ],
        detail,
    }
}

fn kind(finding: &Finding) -> Cell {
    let mark = if finding.provisional { "?" } else { "" };
    Cell::toned(format!("{}{mark}", finding.kind.name()), Tone::of_finding(finding))
}

fn finding_row(finding: &Finding) -> Row {
    let name = format!("{}: {}", finding.kind.name(), finding.subject());
    let mark =
        if finding.provisional { " (provisional: it may be a job that is starting)" } else { "" };
    Row {
        cells: vec![kind(finding), Cell::text(finding.subject()), Cell::text(&finding.evidence)],
        detail: vec![
            format!("{name}{mark}"),
            finding.evidence.clone(),
            format!("To fix it: {}", finding.advice),
        ],
        name,
    }
}

fn device_row(device: &DeviceReport) -> Row {
    let cells = devices::row(device);
    let detail = devices::COLUMNS
        .iter()
        .zip(&cells)
        .map(|(title, cell)| format!("{}: {cell}", title.to_lowercase()));
    Row { name: device.path.clone(), detail: detail.collect(), cells: cells.map(Cell::text).into() }
}

fn memory_rows(account: &Account) -> Vec<Row> {
    let kinds =
        account.by_kind.iter().map(|it| format!("{} {}", <&str>::from(it.kind), bytes(it.bytes)));
    let kinds = format!("The whole node, by kind: {}.", Vec::from_iter(kinds).join(", "));
    let row = |share: &OwnerShare| Row {
        name: share.owner.clone(),
        cells: vec![
            Cell::text(&share.owner),
            Cell::number(Some(share.bytes), bytes),
            Cell::number(Some(share.reclaimable_bytes), bytes),
            Cell::text(memory::bar(share.bytes, share.reclaimable_bytes, account.total_bytes, 20)),
        ],
        detail: vec![
            format!(
                "{}: {}, of which {} can be reclaimed.",
                share.owner,
                bytes(share.bytes),
                bytes(share.reclaimable_bytes)
            ),
            kinds.clone(),
        ],
    };
    account.by_owner.iter().map(row).collect()
}

fn dying_rows(memory: &MemcgReading) -> Result<Vec<Row>> {
    let row = |(owner, (dying, pinned)): (String, (usize, u64))| Row {
        cells: vec![
            Cell::text(&owner),
            Cell::number(Some(dying as u64), |dying| dying.to_string()),
            Cell::number(Some(pinned), bytes),
        ],
        detail: vec![
            format!(
                "{owner}: {}, holding {}",
                count(dying, "dying cgroup", "dying cgroups"),
                bytes(pinned)
            ),
            "`cgsteward dying` shows what pins them, and `cgsteward reclaim` drains them."
                .to_owned(),
        ],
        name: owner,
    };
    let census = memory.census.as_ref().map_err(|error| anyhow!("{error}"))?;
    Ok(census.owners().into_iter().map(row).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::report::{FindingKind, State};

    #[test]
    fn a_stray_job_has_the_state_that_status_gives_it() {
        let job = JobReport {
            scheduler: "slurm".into(),
            id: "7".into(),
            state: State::Unknown,
            reason: String::new(),
            cgroups: Vec::new(),
            cgroup_ids: Vec::new(),
            oom_kills: 0,
            user: None,
            array_id: None,
            used: None,
        };
        let stray = Finding {
            scheduler: Some("slurm".into()),
            job: Some("7".into()),
            ..Finding::of_node(FindingKind::Stray, String::new(), String::new())
        };
        let row = job_row(&job, &ResourceUsage::default(), None, &[stray]);
        let cell = |title| {
            let place = Pane::Jobs.columns().iter().position(|column| column.0 == title);
            row.cells[place.unwrap()].text.as_str()
        };
        assert_eq!([cell("STATE"), cell("FINDING")], ["unknown", "stray"]);
    }
}
