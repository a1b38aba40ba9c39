//! Prints tables for people and JSON for programs.

use std::collections::BTreeSet;
use std::io::{self, Write};

use anyhow::Result;
use comfy_table::{Table, presets};
use serde::Serialize;

use crate::domain::job::show_id;
use crate::domain::report::{Finding, Report};
use crate::domain::text::count;

pub fn line(text: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub fn lines<'a>(texts: impl Iterator<Item = &'a str>) -> Result<()> {
    let text = String::from_iter(texts.flat_map(|text| [text, "\n"]));
    Ok(io::stdout().write_all(text.as_bytes())?)
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(&serde_json::to_string(value)?)
}

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    line(&table.trim_fmt())
}

pub fn report(report: &Report, as_json: bool) -> Result<()> {
    if as_json {
        return json(report);
    }
    if !report.jobs.is_empty() {
        let rows = report.jobs.iter().map(|job| {
            let cgroups = match job.cgroups.as_slice() {
                [first, rest @ ..] if !rest.is_empty() => format!("{first} (+{})", rest.len()),
                all => all.concat(),
            };
            let (id, user) = (show_id(&job.id, job.array_id.as_deref()), job.user.as_deref());
            let (user, state) = (user.unwrap_or("-").to_owned(), job.state.name().to_owned());
            [job.scheduler.clone(), id, state, user, cgroups]
        });
        table(["SCHEDULER", "JOB", "STATE", "USER", "CGROUP"], rows)?;
        line("")?;
    }
    findings(&report.findings)?;
    let explained: BTreeSet<_> = report.findings.iter().map(|finding| &finding.evidence).collect();
    let doubts = report
        .jobs
        .iter()
        .filter(|job| job.state.name() == "unknown" && !explained.contains(&job.reason));
    for reason in doubts.map(|job| &job.reason).collect::<BTreeSet<_>>() {
        line(&format!("unknown: {reason}"))?;
    }
    report.deletions.iter().try_for_each(|deletion| line(&format!("deleting {deletion}")))?;
    report.unchecked.iter().try_for_each(|check| line(&format!("not checked: {check}")))?;
    report.notes.iter().try_for_each(|note| line(&format!("note: {note}")))?;
    line(&format!(
        "{}, {}, {}",
        count(report.cgroups.values().sum(), "cgroup", "cgroups"),
        count(report.jobs.len(), "job", "jobs"),
        count(report.findings.len(), "finding", "findings"),
    ))
}

pub fn findings(findings: &[Finding]) -> Result<()> {
    if findings.is_empty() {
        return Ok(());
    }
    let rows = findings.iter().map(|finding| {
        let mark = if finding.provisional { " (provisional)" } else { "" };
        [format!("{}{mark}", finding.kind.name()), finding.subject(), finding.evidence.clone()]
    });
    table(["FINDING", "OF", "EVIDENCE"], rows)?;
    line("")?;
    let advice: BTreeSet<_> =
        findings.iter().map(|finding| (finding.kind, &finding.advice)).collect();
    advice.iter().try_for_each(|(kind, advice)| line(&format!("{}: {advice}", kind.name())))?;
    if findings.iter().any(|finding| finding.provisional) {
        line(
            "provisional: not yet watched for a grace period, so it may be a job that is starting",
        )?;
    }
    Ok(())
}
