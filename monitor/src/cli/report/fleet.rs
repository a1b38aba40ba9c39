//! Reads many nodes' reports, from files or from what clush and pdsh print.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::cli::tell;
use crate::domain::repairs::sum::RepairReport;
use crate::domain::report::SCHEMA;
use crate::domain::text::{bytes, printable, shorten};

/// This holds the reports of well over 10,000 nodes.
const MAX_FILE_BYTES: u64 = 256 << 20;
/// How much of a line that is no report is quoted.
const MAX_QUOTED: usize = 120;
/// A file with no report in it is named once, unless it has only this many lines.
const FEW_LINES: usize = 3;

#[derive(Default)]
struct Fleet {
    sum: Option<RepairReport>,
    skipped: Vec<String>,
}

/// Returns the sum, and why each thing that is not in it was skipped. It says the latter on stderr too.
pub fn read(files: &[PathBuf]) -> Result<(RepairReport, Vec<String>)> {
    let mut fleet = Fleet::default();
    for path in files {
        let name = path.display().to_string();
        match read_text(path) {
            Ok(text) => fleet.add_file(&name, text.trim_start_matches('\u{feff}')),
            Err(error) => fleet.skip(&name, &format!("{error:#}")),
        }
    }
    fleet.skipped.iter().for_each(|reason| tell(&format!("skipped {reason}")));
    let mut sum =
        fleet.sum.context("none of the files holds what `cgsteward report --json` prints")?;
    sum.trim();
    Ok((sum, fleet.skipped))
}

fn read_text(path: &Path) -> Result<String> {
    let file: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut text = Vec::new();
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut text)?;
    ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is larger than {}", bytes(MAX_FILE_BYTES));
    Ok(String::from_utf8_lossy(&text).into_owned())
}

impl Fleet {
    fn skip(&mut self, place: &str, reason: &str) {
        self.skipped.push(printable(&format!("{place}: {reason}")));
    }

    /// A file is either one JSON value, however it is indented, or has a report on each line.
    fn add_file(&mut self, name: &str, text: &str) {
        let error = match serde_json::from_str(text) {
            Ok(value) => return self.add_value(name, None, value),
            Err(error) => error,
        };
        let lines =
            Vec::from_iter((1..).zip(without_headers(text)).filter(|(_, it)| !it.is_empty()));
        let has_report = lines.iter().any(|(_, line)| line.contains(r#""repairs":["#));
        if lines.is_empty() {
            return self.skip(name, "it is empty");
        } else if !has_report && lines.len() > FEW_LINES {
            return self.skip(name, &describe(&error));
        }
        for (number, line) in lines {
            let place = format!("{name}, line {number}");
            let (label, json) = match line.split_once(": ") {
                Some((label, json)) if json.starts_with('{') && !label.contains(['{', ' ']) => {
                    (Some(label), json)
                }
                _ => (None, line),
            };
            let place = label.map_or(place.clone(), |label| format!("{place} ({label})"));
            match serde_json::from_str(json) {
                Ok(value) => self.add_value(&place, label, value),
                Err(error) if json.starts_with('{') => self.skip(&place, &describe(&error)),
                Err(_) => {
                    self.skip(&place, &format!("it is no report: {}", shorten(line, MAX_QUOTED)))
                }
            }
        }
    }

    /// `label` is the name under which clush or pdsh reached the node.
    fn add_value(&mut self, place: &str, label: Option<&str>, value: Value) {
        if value.get("repairs").is_none() {
            return self.skip(place, "it is not what `cgsteward report --json` prints");
        } else if value["schema"] != SCHEMA {
            return self.skip(place, &format!("it has schema {}, not {SCHEMA}", value["schema"]));
        }
        let mut report: RepairReport = match serde_json::from_value(value) {
            Ok(report) => report,
            Err(error) => {
                return self.skip(place, &format!("this version cannot read it: {error}"));
            }
        };
        if let Some(label) = label {
            rename_node(&mut report, label);
        }
        let known = self
            .sum
            .iter()
            .flat_map(|sum| report.nodes.keys().find(|it| sum.nodes.contains_key(*it)));
        if let Some(node) = known.into_iter().next() {
            return self.skip(place, &format!("an earlier report has node {node} already"));
        } else if report.nodes.is_empty() {
            return self.skip(place, "it names no node");
        }
        match &mut self.sum {
            Some(sum) => sum.add(report),
            None => self.sum = Some(report),
        }
    }
}

fn describe(error: &serde_json::Error) -> String {
    if error.is_eof() { "it is cut short".to_owned() } else { format!("it is not JSON: {error}") }
}

/// Blanks the name between two rules with which `clush -b` and `dshbak` head each node's output.
fn without_headers(text: &str) -> Vec<&str> {
    let is_rule = |line: &str| line.len() > 3 && line.bytes().all(|byte| byte == b'-');
    let mut lines = Vec::from_iter(text.lines().map(str::trim));
    for start in 0..lines.len() {
        if let [above, name, below, ..] = &mut lines[start..]
            && is_rule(above)
            && is_rule(below)
        {
            (*above, *name, *below) = ("", "", "");
        }
    }
    lines
}

/// Nodes that boot from one image can all have the same host name.
fn rename_node(report: &mut RepairReport, name: &str) {
    if report.nodes.len() == 1 {
        report.nodes = report.nodes.values().map(|node| (name.to_owned(), node.clone())).collect();
        let cases = report.repairs.iter_mut().flat_map(|sum| &mut sum.cases);
        cases.for_each(|case| name.clone_into(&mut case.node));
    }
}
