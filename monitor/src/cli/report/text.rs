//! Puts a report into words. The lines to paste come last.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;

use crate::cli::output;
use crate::domain::action::Repair;
use crate::domain::repairs::Amount;
use crate::domain::repairs::advice::{Advice, Standing};
use crate::domain::repairs::sum::{NodeWatch, RepairReport, RepairSum, most_frequent};
use crate::domain::text::{bytes, count, list, printable, span, to_the_second};

/// `--json` has the longer lists.
const MAX_SHOWN: usize = 5;
/// A shorter watch has not seen a site's usual work.
const SHORT_WATCH: Duration = Duration::from_hours(72);
/// Fewer dry runs than this say little about a repair that ends processes or deletes files.
const FEW_CASES: u64 = 20;

pub fn print(report: &RepairReport, advice: &Advice, skipped: usize) -> Result<()> {
    print_paragraph(describe_watch(report, skipped))?;
    if !report.findings.is_empty() {
        let counts = most_frequent(&report.findings).into_iter();
        output::table(
            ["FOUND", "TIMES"],
            counts.map(|(kind, n)| [printable(kind), n.to_string()]),
        )?;
        output::line("")?;
    }
    if report.repairs.is_empty() {
        print_paragraph(vec!["No repair was made, and none would have been.".to_owned()])?;
    } else {
        let header = ["REPAIR", "MODE", "COUNT", "PENDING", "USERS", "LATER ALIVE", "TAKES"];
        output::table(header, report.repairs.iter().map(row))?;
        output::line("")?;
    }
    report.repairs.iter().try_for_each(|sum| print_paragraph(describe_repairs(sum)))?;
    print_paragraph(describe_advice(report, advice))?;
    output::lines(to_paste(advice).iter().map(String::as_str))
}

/// The files of a fleet can hold any text.
fn print_paragraph(lines: Vec<String>) -> Result<()> {
    let lines = Vec::from_iter(lines.iter().map(|line| printable(line)));
    output::lines(lines.iter().map(String::as_str).chain((!lines.is_empty()).then_some("")))
}

fn first_few(all: impl ExactSizeIterator<Item = impl ToString>) -> String {
    let total = all.len();
    list(all.take(MAX_SHOWN), total)
}

fn nodes_where(report: &RepairReport, holds: impl Fn(&NodeWatch) -> bool) -> Option<String> {
    let nodes = Vec::from_iter(report.nodes.iter().filter(|(_, node)| holds(node)));
    (!nodes.is_empty()).then(|| first_few(nodes.into_iter().map(|(name, _)| name)))
}

fn watched(report: &RepairReport) -> impl Iterator<Item = Duration> {
    report.nodes.values().map(|node| Duration::from_secs(node.watched_seconds))
}

fn describe_watch(report: &RepairReport, skipped: usize) -> Vec<String> {
    let (from, until) = (to_the_second(&report.from), to_the_second(&report.until));
    let [least, most] =
        [watched(report).min(), watched(report).max()].map(|time| span(time.unwrap_or_default()));
    let mut lines = vec![match Vec::from_iter(report.nodes.keys())[..] {
        [node] => format!("{node}, from {from} to {until} UTC. A daemon watched it for {most}."),
        ref all => {
            let time = if least == most { most } else { format!("between {least} and {most}") };
            format!("{} nodes, from {from} to {until} UTC. Each was watched for {time}.", all.len())
        }
    }];
    let stopped = nodes_where(report, |node| !node.is_watching);
    lines.extend(stopped.map(|nodes| format!("No daemon is watching {nodes}.")));
    let dropped = nodes_where(report, |node| node.has_dropped);
    lines.extend(dropped.map(|nodes| format!("The record of {nodes} lacks some of that time.")));
    if skipped > 0 {
        let skipped = count(skipped, "file or line was", "files or lines were");
        lines.push(format!("{skipped} skipped, so some nodes may be missing."));
    }
    lines
}

fn mode(sum: &RepairSum) -> &'static str {
    if sum.enforced { "enforced" } else { "observed" }
}

fn row(sum: &RepairSum) -> [String; 7] {
    let if_observed = |number: u64| if sum.enforced { "-".to_owned() } else { number.to_string() };
    [
        sum.action.to_string(),
        mode(sum).to_owned(),
        sum.count.to_string(),
        if_observed(sum.pending),
        sum.users.len().to_string(),
        if_observed(sum.later_alive),
        describe_amount(sum.action, sum.freed),
    ]
}

fn describe_amount(repair: Repair, amount: Amount) -> String {
    let cgroup = if repair == Repair::Reclaim { "dying cgroup" } else { "cgroup" };
    let counts = [
        (amount.processes, "process", "processes".to_owned()),
        (amount.cgroups, cgroup, format!("{cgroup}s")),
        (amount.objects, "item", "items".to_owned()),
    ];
    let counts = counts.iter().filter(|(number, ..)| *number > 0);
    let counts =
        counts.map(|(n, one, many)| count(usize::try_from(*n).unwrap_or(usize::MAX), one, many));
    Vec::from_iter(counts.chain((amount.bytes > 0).then(|| bytes(amount.bytes)))).join(", ")
}

fn describe_repairs(sum: &RepairSum) -> Vec<String> {
    let counted = |counts: &BTreeMap<String, u64>| {
        first_few(most_frequent(counts).into_iter().map(|(name, n)| format!("{name} ({n})")))
    };
    let lists = [
        ("users", first_few(sum.users.iter())),
        ("programs", counted(&sum.programs)),
        ("paths", counted(&sum.paths)),
    ];
    let lists = lists.into_iter().filter(|(_, names)| !names.is_empty());
    let mut lines = Vec::from_iter(lists.map(|(what, names)| format!("  {what}: {names}")));
    for case in sum.cases.iter().take(MAX_SHOWN) {
        let (time, node, subject) = (to_the_second(&case.time), &case.node, &case.subject);
        lines.push(format!("  later alive: {subject} on {node}, {time}: {}", case.evidence));
    }
    if sum.partly_followed > 0 {
        let partly = sum.partly_followed;
        lines.push(format!("  for {partly} of them, a later use could have gone unseen"));
    }
    if !lines.is_empty() {
        lines.insert(0, format!("{} ({})", sum.action, mode(sum)));
    }
    lines
}

fn describe_advice(report: &RepairReport, advice: &Advice) -> Vec<String> {
    let with = |wanted| {
        let repairs = advice.standing.iter().filter(move |(_, standing)| **standing == wanted);
        repairs.map(|(repair, _)| *repair)
    };
    let mut lines = Vec::new();
    for (standing, heading) in [
        (Standing::Enforced, "Enforced already"),
        (Standing::LooksSafe, "Looks safe to enforce"),
        (Standing::NoEvidence, "No evidence either way"),
    ] {
        let names = Vec::from_iter(with(standing).map(|repair| repair.to_string())).join(", ");
        lines.extend((!names.is_empty()).then(|| format!("{heading}: {names}.")));
    }
    for repair in with(Standing::NoEvidence) {
        let reason = report.nodes.values().find_map(|node| node.unjudged.get(&repair));
        let nodes = nodes_where(report, |node| node.unjudged.get(&repair) == reason);
        if let Some((reason, nodes)) = reason.zip(nodes) {
            lines.push(format!("  {repair} is not observed on {nodes}, since {reason}."));
        }
    }
    let is_doubted =
        |sum: &&RepairSum| !sum.enforced && advice.standing[&sum.action] == Standing::NotYet;
    for sum in report.repairs.iter().filter(is_doubted) {
        let (repair, cases) = (sum.action, sum.later_alive - sum.exempted_since);
        lines.push(format!(
            "Not yet: {repair}, since {cases} of {} would have taken something that later proved alive or was used again.",
            sum.count
        ));
    }
    for repair in advice.standing.keys().filter(|repair| !advice.enforce.contains(repair)) {
        let nodes = nodes_where(report, |node| node.enforce.contains(repair));
        lines.extend(nodes.map(|nodes| format!("The line below would stop {repair} on {nodes}.")));
    }
    let total = watched(report).fold(Duration::ZERO, Duration::saturating_add);
    let mean = total / u32::try_from(report.nodes.len()).unwrap_or(u32::MAX).max(1);
    if mean < SHORT_WATCH && with(Standing::LooksSafe).next().is_some() {
        let mean = span(mean);
        lines.push(format!(
            "This rests on only {mean} of watching. Give it some days of usual work."
        ));
    }
    for sum in report.repairs.iter().filter(|sum| !sum.enforced && destroys(sum.action)) {
        if advice.standing[&sum.action] == Standing::LooksSafe {
            lines.push(describe_caution(sum));
        }
    }
    lines
}

fn destroys(repair: Repair) -> bool {
    !matches!(repair, Repair::Remove | Repair::Reattach | Repair::Reclaim)
}

fn describe_caution(RepairSum { action, count: cases, .. }: &RepairSum) -> String {
    let few = match cases {
        1 => " It came up only once.".to_owned(),
        ..FEW_CASES => format!(" It came up only {cases} times."),
        _ => String::new(),
    };
    format!("Before you enforce {action}, read above what it would take, and tell your users.{few}")
}

/// A config file, in which a comment says what each line is for.
fn to_paste(advice: &Advice) -> Vec<String> {
    let array =
        |names: &BTreeSet<String>| toml::Value::from(Vec::from_iter(names.clone())).to_string();
    let enforce = Vec::from_iter(advice.enforce.iter().map(Repair::to_string));
    let mut lines = vec![
        "# For a file in /etc/cgsteward/config.d. Each list replaces the one in earlier files."
            .to_owned(),
        format!("enforce = {}", toml::Value::from(enforce)),
    ];
    for (table, key, names) in [
        ("kill", "exempt_executables", &advice.exemptions.exempt_executables),
        ("leftovers", "exempt_paths", &advice.exemptions.exempt_paths),
    ] {
        if !names.is_empty() {
            lines.push("# Consider this exemption, for what was used again.".to_owned());
            lines.push(printable(&format!("{table}.{key} = {}", array(names))));
        }
    }
    lines
}
