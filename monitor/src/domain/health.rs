//! Judges from a report whether a node should take jobs.
//!
//! Schedulers show the summary to every user, so it holds only kinds and counts.

use std::collections::{BTreeMap, BTreeSet};

use strum::IntoEnumIterator;

use super::blindness::Blindness;
use super::report::{Excuse, Finding, FindingKind, Report, State};
use super::text::shorten;

const MAX_EVIDENCE: usize = 160;
/// The entry of `unchecked` by which a daemon says that it does not run as its config asks.
const CONFIG_CHECK: &str = "config";

/// The values are the exit statuses of `check`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Ok = 0,
    Warning = 1,
    Critical = 2,
    Unknown = 3,
}

#[derive(Debug)]
pub struct Verdict {
    pub health: Health,
    /// The snippets read this. It starts with the count and kind of the worst finding, has no
    /// parenthesis, and ends with `; undecided: KINDS` if a node that was drained for one of those
    /// kinds must stay drained.
    pub summary: String,
    /// The kinds of critical fault that have been neither confirmed nor ruled out.
    pub undecided: Vec<String>,
    /// What lies behind the summary. It can name users, jobs, programs and paths.
    pub evidence: Option<String>,
}

impl Verdict {
    pub fn unknown(summary: impl Into<String>, evidence: Option<String>) -> Self {
        Self { health: Health::Unknown, summary: summary.into(), undecided: Vec::new(), evidence }
    }

    /// `critical` is the list under `[check]`, which the report must already be escalated by.
    pub fn of(report: &Report, critical: &BTreeSet<FindingKind>, lacks_daemon: bool) -> Self {
        let blind_spot = report.notes.iter().find(|note| !note.starts_with("no scheduler tree"));
        let weight = |finding: &&Finding| (finding.drains(), !finding.provisional);
        let worst = report.findings.iter().rev().max_by_key(weight);
        if worst.is_none() && blind_spot.is_some() {
            return Self::unknown("part of the node could not be seen", blind_spot.cloned());
        }

        let not_checked = BTreeSet::from_iter(report.unchecked.iter().map(|one| check_name(one)));
        let health = if worst.is_some_and(Finding::drains) {
            Health::Critical
        } else if worst.is_some()
            || lacks_daemon
            || report.unchecked.iter().any(|entry| is_warning(entry))
        {
            Health::Warning
        } else {
            Health::Ok
        };
        let undecided = undecided_kinds(report, critical, blind_spot.is_some());

        let mut parts = vec![count_findings(report)];
        if lacks_daemon {
            parts.push("the daemon is enabled and does not answer".to_owned());
        }
        if !not_checked.is_empty() {
            parts.push(format!("not checked: {}", Vec::from_iter(not_checked).join(", ")));
        }
        if !undecided.is_empty() {
            parts.push(format!("undecided: {}", undecided.join(", ")));
        }
        let evidence = match worst {
            Some(finding) => Some(format!("{}: {}", finding.subject(), finding.evidence)),
            None => (report.unchecked.iter()).min_by_key(|entry| !is_warning(entry)).cloned(),
        };
        let evidence = evidence.map(|text| shorten(&text, MAX_EVIDENCE));
        Self { health, summary: parts.join("; "), undecided, evidence }
    }
}

/// Whether this entry of `unchecked` keeps a node from being OK.
fn is_warning(entry: &str) -> bool {
    check_name(entry) == CONFIG_CHECK || Blindness::iter().any(|cause| cause.is_cause_of(entry))
}

/// The kinds that drain the node come first.
fn count_findings(report: &Report) -> String {
    if report.findings.is_empty() {
        let running = report.jobs.iter().filter(|job| job.state == State::Running).count();
        return format!("no findings, {running} running");
    }
    let mut counts = BTreeMap::<_, usize>::new();
    report.findings.iter().for_each(|finding| *counts.entry(finding.kind).or_default() += 1);
    let draining = report.findings.iter().filter(|finding| finding.drains());
    let draining = BTreeSet::from_iter(draining.map(|finding| finding.kind));
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|(kind, _)| !draining.contains(kind));
    Vec::from_iter(counts.iter().map(|(kind, count)| format!("{count} {}", kind.name()))).join(", ")
}

fn undecided_kinds(
    report: &Report,
    critical: &BTreeSet<FindingKind>,
    has_blind_spot: bool,
) -> Vec<String> {
    let is_critical = |kind: FindingKind| kind.is_critical() || critical.contains(&kind);
    let may_come_to_drain = |finding: &Finding| match finding.excuse {
        None => finding.critical && finding.provisional,
        Some(Excuse::AwaitsController | Excuse::MayBeExempt) => is_critical(finding.kind),
        Some(Excuse::Exempt | Excuse::JobListed | Excuse::OwnLimit) => false,
    };
    let is_undecided = |&kind: &FindingKind| {
        let is_unseen = has_blind_spot || report.unseen.iter().any(|name| name == kind.name());
        // Running out of memory cgroup ids is critical, although the kind as a whole is not.
        let can_drain = is_critical(kind) || kind == FindingKind::KmemPressure;
        is_unseen && can_drain
            || report.findings.iter().any(|one| may_be(one.kind, kind) && may_come_to_drain(one))
    };
    FindingKind::iter().filter(is_undecided).map(|kind| kind.name().to_owned()).collect()
}

/// Whether the processes of a finding may be those that were once reported as the other kind. A
/// daemon that restarts forgets which of them it had killed.
fn may_be(found: FindingKind, other: FindingKind) -> bool {
    let is_of_members = |kind| matches!(kind, FindingKind::Stray | FindingKind::Stuck);
    found == other || is_of_members(found) && is_of_members(other)
}

/// An entry of `unchecked` is `NAME: why`. The name is ours, and the reason can quote anything.
fn check_name(entry: &str) -> &str {
    let is_plain =
        |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || " _-".contains(c));
    match entry.split_once(": ") {
        Some((name, _)) if is_plain(name) => name,
        _ => "other",
    }
}

#[cfg(test)]
mod tests {
    use super::FindingKind::{DeviceHeld, Leaked, Orphan, Stray, Stuck};
    use super::*;

    fn finding(kind: FindingKind) -> Finding {
        Finding {
            job: Some("4711".into()),
            user: Some("carol".into()),
            ..Finding::of_node(kind, "12 (secret, uid 1002)".into(), String::new())
        }
    }

    fn judge(mut report: Report, critical: &[FindingKind]) -> String {
        let critical = critical.iter().copied().collect();
        report.escalate(&critical);
        let verdict = Verdict::of(&report, &critical, false);
        format!("{:?}: {}", verdict.health, verdict.summary)
    }

    fn with(findings: impl Into<Vec<Finding>>) -> Report {
        Report { findings: findings.into(), ..Report::default() }
    }

    #[test]
    fn the_summary_has_the_draining_kind_first_and_only_the_evidence_has_names() {
        let report = with([finding(Leaked), finding(Leaked), finding(Stray)]);
        let verdict = Verdict::of(&report, &BTreeSet::new(), false);
        assert_eq!((verdict.health, &*verdict.summary), (Health::Critical, "1 stray, 2 leaked"));
        assert_eq!(verdict.evidence.unwrap(), "node job 4711: 12 (secret, uid 1002)");
    }

    #[test]
    fn what_could_not_be_seen_or_checked_is_not_quoted() {
        let unchecked = ["leftovers: /dev/shm/secret", "/secret: gone"].map(String::from).into();
        assert_eq!(
            judge(Report { unchecked, ..Report::default() }, &[]),
            "Ok: no findings, 0 running; not checked: leftovers, other"
        );
        let notes = vec!["cannot enter a child of /user.slice/secret".to_owned()];
        assert_eq!(
            judge(Report { notes: notes.clone(), ..Report::default() }, &[]),
            "Unknown: part of the node could not be seen"
        );
        assert_eq!(
            judge(Report { notes, ..with([finding(Leaked)]) }, &[]),
            "Warning: 1 leaked; undecided: stray, stuck, controller_missing, kmem_pressure"
        );
    }

    #[test]
    fn an_excused_finding_drains_nothing_even_if_its_kind_is_listed() {
        for kind in FindingKind::iter() {
            for excuse in [Excuse::Exempt, Excuse::JobListed, Excuse::OwnLimit] {
                for provisional in [false, true] {
                    let excused = Finding { excuse: Some(excuse), provisional, ..finding(kind) };
                    assert_eq!(
                        judge(with([excused]), &[kind]),
                        format!("Warning: 1 {}", kind.name())
                    );
                }
            }
        }
    }

    #[test]
    fn a_critical_kind_is_undecided_until_it_is_confirmed_or_ruled_out() {
        for kind in FindingKind::iter() {
            let name = kind.name();
            let provisional = Finding { provisional: true, ..finding(kind) };
            let unanswered = Finding { excuse: Some(Excuse::AwaitsController), ..finding(kind) };
            let unresolved = Finding { excuse: Some(Excuse::MayBeExempt), ..finding(kind) };
            for found in [provisional, unanswered, unresolved] {
                let undecided = if matches!(kind, Stray | Stuck) { "stray, stuck" } else { name };
                let line = format!("Warning: 1 {name}; undecided: {undecided}");
                assert_eq!(judge(with([found]), &[kind]), line);
            }
            let unseen = Report { unseen: vec![name.to_owned()], ..Report::default() };
            let line = format!("Ok: no findings, 0 running; undecided: {name}");
            assert_eq!(judge(unseen, &[kind]), line);
        }
        let report = Report {
            unseen: vec![Orphan.name().to_owned()],
            ..with([Finding { provisional: true, ..finding(DeviceHeld) }])
        };
        assert_eq!(judge(report, &[]), "Warning: 1 device_held");
    }

    #[test]
    fn a_config_that_is_not_in_force_and_a_blind_or_missing_daemon_only_warn() {
        for name in ["config", "overdue", "untraced", "enforce"] {
            let unchecked = vec![format!("{name}: secret")];
            assert_eq!(
                judge(
                    Report { unchecked, ..Report::default() },
                    &Vec::from_iter(FindingKind::iter())
                ),
                format!("Warning: no findings, 0 running; not checked: {name}")
            );
        }
        let verdict = Verdict::of(&Report::default(), &FindingKind::iter().collect(), true);
        assert_eq!(verdict.health, Health::Warning);
    }
}
