//! Sums one node's record over a period, and many nodes' sums. The field names are a public interface.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::advice::{executable_to_exempt, path_to_exempt, with_placeholders};
use super::{Amount, DaemonWatch, DatedEntry, Entry, LaterUse, RepairRecord};
use crate::domain::action::Repair;
use crate::domain::ids::{ProcessId, Uid};
use crate::domain::leftovers::ObjectName;
use crate::domain::report::SCHEMA;

/// A sum lists this many programs, paths and cases.
const MAX_LISTED: usize = 100;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RepairReport {
    pub schema: u32,
    /// There is one for each repair that was made, and one for each that would have been.
    pub repairs: Vec<RepairSum>,
    pub from: String,
    pub until: String,
    pub nodes: BTreeMap<String, NodeWatch>,
    /// How many jobs, users or containers had each kind of finding.
    pub findings: BTreeMap<String, u64>,
    /// What the nodes' configs exempt already.
    pub exemptions: Exemptions,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeWatch {
    /// How much of the period a daemon watched the node.
    pub watched_seconds: u64,
    pub is_watching: bool,
    /// What its latest daemon enforced, and why that made no dry run of some other repairs.
    pub enforce: BTreeSet<Repair>,
    pub unjudged: BTreeMap<Repair, String>,
    /// Whether some of the period's entries are missing from the record.
    pub has_dropped: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exemptions {
    pub exempt_executables: BTreeSet<String>,
    pub exempt_paths: BTreeSet<String>,
}

impl Exemptions {
    pub fn add(&mut self, other: &Self) {
        self.exempt_executables.extend(other.exempt_executables.iter().cloned());
        self.exempt_paths.extend(other.exempt_paths.iter().cloned());
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RepairSum {
    pub action: Repair,
    pub enforced: bool,
    pub count: u64,
    pub users: BTreeSet<String>,
    /// How many of the repairs would have taken something that later proved alive, or was used again.
    pub later_alive: u64,
    /// How many of those the node's config has exempted since.
    pub exempted_since: u64,
    /// How many have targets that are still there, and that enforcing would take at once.
    pub pending: u64,
    /// How many have targets of which a later use could have gone unseen.
    pub partly_followed: u64,
    pub freed: Amount,
    /// How many of the repairs concern each program, and each path.
    pub programs: BTreeMap<String, u64>,
    pub paths: BTreeMap<String, u64>,
    /// The latest of those that count in `later_alive` come first.
    pub cases: Vec<Case>,
    /// What would have spared the cases that are not yet exempt.
    pub would_spare: Exemptions,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub node: String,
    /// When the repair would have been made.
    pub time: String,
    pub subject: String,
    pub user: Option<String>,
    pub evidence: String,
}

/// What a node knows besides its record.
pub struct Present<'a> {
    pub node: String,
    pub boot: String,
    /// The dates at which the period begins and ends.
    pub from: String,
    pub until: String,
    pub exemptions: Exemptions,
    pub is_running: &'a dyn Fn(ProcessId) -> bool,
    pub user_name: &'a mut dyn FnMut(Uid) -> String,
    /// Whether the config now exempts what was used, given its user's uid and name.
    pub is_exempt: &'a dyn Fn(Uid, &str, &LaterUse) -> bool,
}

impl RepairReport {
    /// A repair counts if its targets were there at any time in the period, since a daemon that began to
    /// enforce then would have taken them.
    pub fn of_node(entries: &[DatedEntry], mut present: Present) -> Self {
        let (mut watch, mut report) = (NodeWatch::default(), Self::empty(&present));
        for dated in entries {
            let is_in_period = dated.time >= present.from;
            match &dated.entry {
                Entry::Watch(daemon) => watch.add(dated, daemon, &present),
                Entry::Dropped => watch.has_dropped |= is_in_period,
                Entry::Finding { kind, .. } if is_in_period => {
                    add_to(&mut report.findings, kind, 1)
                }
                Entry::Finding { .. } => {}
                Entry::Repair(record) => {
                    if is_in_period || dated.pending_record(&present.boot).is_some() {
                        report.add_repairs(RepairSum::of_record(dated, record, &mut present));
                    }
                }
            }
        }
        report.nodes.insert(present.node, watch);
        report.trim();
        report
    }

    fn empty(present: &Present) -> Self {
        Self {
            schema: SCHEMA,
            repairs: Vec::new(),
            from: present.from.clone(),
            until: present.until.clone(),
            nodes: BTreeMap::new(),
            findings: BTreeMap::new(),
            exemptions: present.exemptions.clone(),
        }
    }

    /// Adds the report of other nodes. [`Self::trim`] follows the last.
    pub fn add(&mut self, other: Self) {
        self.from = other.from.min(std::mem::take(&mut self.from));
        self.until = other.until.max(std::mem::take(&mut self.until));
        self.nodes.extend(other.nodes);
        self.exemptions.add(&other.exemptions);
        other.findings.iter().for_each(|(kind, &count)| add_to(&mut self.findings, kind, count));
        other.repairs.into_iter().for_each(|sum| self.add_repairs(sum));
    }

    fn add_repairs(&mut self, sum: RepairSum) {
        let key = |sum: &RepairSum| (sum.action, sum.enforced);
        match self.repairs.iter_mut().find(|own| key(own) == key(&sum)) {
            Some(own) => own.add(sum),
            None => self.repairs.push(sum),
        }
    }

    /// Puts the lists in order, and cuts them to their limits.
    pub fn trim(&mut self) {
        self.repairs.sort_by_key(|sum| (sum.action, sum.enforced));
        for sum in &mut self.repairs {
            for counts in [&mut sum.programs, &mut sum.paths] {
                let kept = most_frequent(counts).into_iter().take(MAX_LISTED);
                *counts = kept.map(|(name, count)| (name.to_owned(), count)).collect();
            }
            sum.cases.sort_by(|a, b| b.time.cmp(&a.time));
            sum.cases.truncate(MAX_LISTED);
        }
    }
}

impl NodeWatch {
    fn add(&mut self, dated: &DatedEntry, watch: &DaemonWatch, present: &Present) {
        let is_running = dated.boot == present.boot && (present.is_running)(watch.daemon);
        let until = if is_running { &present.until } else { &dated.time };
        let seconds = || {
            let from = humantime::parse_rfc3339(dated.first_date().max(&present.from)).ok()?;
            Some(humantime::parse_rfc3339(until).ok()?.duration_since(from).ok()?.as_secs())
        };
        self.watched_seconds += seconds().unwrap_or(0);
        self.is_watching |= is_running;
        (self.enforce, self.unjudged) = (watch.enforce.clone(), watch.unjudged.clone());
    }
}

impl RepairSum {
    fn of_record(dated: &DatedEntry, record: &RepairRecord, present: &mut Present) -> Self {
        let targets = &record.targets;
        let user = targets.uid.map(|uid| (uid, (present.user_name)(uid)));
        let generalise = |path: &str| match &user {
            Some((uid, name)) => with_placeholders(path, *uid, name),
            None => path.to_owned(),
        };
        let paths = targets.objects.iter().filter_map(|object| match &object.name {
            ObjectName::Path(path) => Some((generalise(path), 1)),
            _ => None,
        });
        let mut sum = Self {
            action: record.action,
            enforced: record.enforced,
            count: 1,
            users: user.iter().map(|(_, name)| name.clone()).collect(),
            later_alive: 0,
            exempted_since: 0,
            pending: dated.pending_record(&present.boot).is_some().into(),
            partly_followed: record.has_gap.into(),
            freed: targets.amount,
            programs: targets.processes.iter().map(|it| (it.program.clone(), 1)).collect(),
            paths: paths.collect(),
            cases: Vec::new(),
            would_spare: Exemptions::default(),
        };
        let Some(used) = &record.later_use else { return sum };
        sum.later_alive = 1;
        sum.cases.push(Case {
            node: present.node.clone(),
            time: dated.first_date().to_owned(),
            subject: record.subject.clone(),
            user: sum.users.first().cloned(),
            evidence: used.evidence.clone(),
        });
        let Some((uid, name)) = &user else { return sum };
        if (present.is_exempt)(*uid, name, used) {
            sum.exempted_since = 1;
        } else {
            let (programs, paths) = (used.programs.iter(), used.paths.iter());
            sum.would_spare = Exemptions {
                exempt_executables: programs.filter_map(|it| executable_to_exempt(it)).collect(),
                exempt_paths: paths.filter_map(|it| path_to_exempt(it, *uid, name)).collect(),
            };
        }
        sum
    }

    fn add(&mut self, other: Self) {
        for (own, more) in [
            (&mut self.count, other.count),
            (&mut self.later_alive, other.later_alive),
            (&mut self.exempted_since, other.exempted_since),
            (&mut self.pending, other.pending),
            (&mut self.partly_followed, other.partly_followed),
        ] {
            *own = own.saturating_add(more);
        }
        self.freed += other.freed;
        self.users.extend(other.users);
        other.programs.iter().for_each(|(name, &count)| add_to(&mut self.programs, name, count));
        other.paths.iter().for_each(|(name, &count)| add_to(&mut self.paths, name, count));
        self.cases.extend(other.cases);
        self.would_spare.add(&other.would_spare);
    }
}

fn add_to(counts: &mut BTreeMap<String, u64>, name: &str, more: u64) {
    let count = counts.entry(name.to_owned()).or_default();
    *count = count.saturating_add(more);
}

/// The names with their counts, from the most frequent on.
pub fn most_frequent(counts: &BTreeMap<String, u64>) -> Vec<(&str, u64)> {
    let mut all = Vec::from_iter(counts.iter().map(|(name, &count)| (name.as_str(), count)));
    all.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    all
}
