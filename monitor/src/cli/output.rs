//! Prints tables for people and JSON for programs.

use std::collections::BTreeSet;
use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;

use super::colour::{self, Tone};
use super::table::{self, Cell};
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
    let cells = |row: [String; N]| {
        std::array::from_fn(|column| {
            Cell::new(&row[column], Tone::of_cell(header[column], &row[column]))
        })
    };
    table_of_cells(header, rows.into_iter().map(cells))
}

/// Prints a table in which the caller has chosen each cell's tone.
pub fn table_of_cells<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [Cell; N]>,
) -> Result<()> {
    let text = table::render(header, rows, colour::is_on_for_stdout());
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// Prints `label: text`, with the label in that tone.
pub fn labelled(tone: Tone, label: &str, text: &str) -> Result<()> {
    line(&format!("{} {text}", tone.for_stdout(&format!("{label}:"))))
}

pub fn notes(notes: &[String]) -> Result<()> {
    notes.iter().try_for_each(|note| labelled(Tone::Heading, "note", note))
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
            [
                Cell::plain(&job.scheduler),
                Cell::plain(&id),
                Cell::new(job.state.name(), Tone::of_state(job.state)),
                Cell::plain(user.unwrap_or("-")),
                Cell::plain(&cgroups),
            ]
        });
        table_of_cells(["SCHEDULER", "JOB", "STATE", "USER", "CGROUP"], rows)?;
        line("")?;
    }
    findings(&report.findings)?;
    let explained: BTreeSet<_> = report.findings.iter().map(|finding| &finding.evidence).collect();
    let doubts = report
        .jobs
        .iter()
        .filter(|job| job.state.name() == "unknown" && !explained.contains(&job.reason));
    for reason in doubts.map(|job| &job.reason).collect::<BTreeSet<_>>() {
        labelled(Tone::Uncertain, "unknown", reason)?;
    }
    report.deletions.iter().try_for_each(|deletion| line(&format!("deleting {deletion}")))?;
    report
        .unchecked
        .iter()
        .try_for_each(|check| labelled(Tone::Uncertain, "not checked", check))?;
    notes(&report.notes)?;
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
        let kind = Cell::new(&format!("{}{mark}", finding.kind.name()), Tone::of_finding(finding));
        [kind, Cell::plain(&finding.subject()), Cell::plain(&finding.evidence)]
    });
    table_of_cells(["FINDING", "OF", "EVIDENCE"], rows)?;
    line("")?;
    let advice: BTreeSet<_> =
        findings.iter().map(|finding| (finding.kind, &finding.advice)).collect();
    advice.iter().try_for_each(|(kind, advice)| labelled(Tone::Heading, kind.name(), advice))?;
    if findings.iter().any(|finding| finding.provisional) {
        labelled(
            Tone::Uncertain,
            "provisional",
            "not yet watched for a grace period, so it may be a job that is starting",
        )?;
    }
    Ok(())
}
