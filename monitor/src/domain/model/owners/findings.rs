//! Puts the processes that no running job owns into words.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Holder, Owners, UnownedGroup};
use crate::domain::action::Repair;
use crate::domain::descent::JobInstance;
use crate::domain::history::JobDetails;
use crate::domain::ids::Uid;
use crate::domain::layout::REPORT_ONLY;
use crate::domain::model::job::ControllerVerdict;
use crate::domain::model::node::NodeState;
use crate::domain::processes::{ProcessEntry, ProcessTable};
use crate::domain::report::{Excuse, Finding, FindingKind, JobReport, State};
use crate::domain::scheduler::ProofOfEnd;
use crate::domain::text::{bytes, count, list, span};

const MAX_SHOWN: usize = 3;

impl Owners {
    pub fn findings(&self, node: &NodeState) -> Vec<Finding> {
        let orphans = self.orphans.iter().filter(|(_, group)| !group.is_listed());
        let outside = self.outside.iter().filter(|(_, group)| !group.is_listed());
        let holders = self.holders.iter();
        (orphans.map(|(instance, group)| self.orphan_finding(node, instance, group)))
            .chain(outside.map(|(user, group)| self.outside_finding(node, *user, group)))
            .chain(holders.filter_map(|(holder, held)| self.device_finding(node, holder, held)))
            .collect()
    }

    /// The jobs that have processes and no cgroup.
    pub fn jobs(&self, node: &NodeState) -> Vec<(&'static str, JobReport)> {
        if self.without_cgroups.is_empty() && self.orphans.is_empty() {
            return Vec::new();
        }
        let running = self.without_cgroups.iter().filter_map(|(key, job)| {
            let (program, pid) = (key.scheduler.supervisor(), job.supervisor?.pid);
            let reason = format!("{program} {pid} is alive, and the job has no cgroup");
            Some((key, job.id.clone(), State::Running, reason))
        });
        let ended = self.orphans.iter().map(|(instance, group)| {
            let state = self.state_of(node, instance, group);
            let reason = self.orphan_evidence(instance, group);
            (&instance.job, node.descent.id(instance), state, reason)
        });
        let seen: BTreeSet<_> = node.seen_jobs().map(|(key, _)| key).collect();
        let mut listed: BTreeSet<_> =
            node.seen_jobs().map(|(key, job)| (key.scheduler, job.id(key))).collect();
        let mut reports = Vec::new();
        for (key, id, state, reason) in running.filter(|(key, ..)| !seen.contains(key)).chain(ended)
        {
            if listed.insert((key.scheduler, id.clone())) {
                let (scheduler, (cgroups, cgroup_ids, oom_kills)) =
                    (key.scheduler.name.to_owned(), Default::default());
                // A slot's details may be those of a later job.
                let details = Some(node.runs.details(key));
                let JobDetails { user, array_id, .. } = details
                    .filter(|details| details.id.as_ref().is_none_or(|own| *own == id))
                    .unwrap_or_default();
                let report = JobReport {
                    scheduler,
                    id,
                    state,
                    reason,
                    cgroups,
                    cgroup_ids,
                    oom_kills,
                    user,
                    array_id,
                };
                reports.push((key.scheduler.name, report));
            }
        }
        reports
    }

    pub fn state_of(
        &self,
        node: &NodeState,
        instance: &JobInstance,
        group: &UnownedGroup,
    ) -> State {
        let has_ended = match instance.job.scheduler.end {
            ProofOfEnd::Controller(_) => group.is_unlisted(),
            ProofOfEnd::Inspection | ProofOfEnd::SelfManaged | ProofOfEnd::Never => {
                group.has_lasted(node.policy.grace)
            }
        };
        if has_ended { State::Ended } else { State::Unknown }
    }

    fn orphan_finding(
        &self,
        node: &NodeState,
        instance: &JobInstance,
        group: &UnownedGroup,
    ) -> Finding {
        let (policy, facts) = (&node.policy, node.descent.facts(instance));
        let user = facts.and_then(|facts| facts.user());
        let nodes = facts
            .map(|facts| facts.controller_nodes(&instance.job, &policy.schedulers, &node.roots));
        let is_fair = |user| group.entries.iter().any(|entry| entry.is_killable_orphan(user));
        let by_hand = |reason: &str| format!("end them by hand: {reason}");
        let advice = match (instance.job.scheduler.end, &nodes, user) {
            (ProofOfEnd::SelfManaged, ..) => by_hand("a release ends only what is in the job"),
            (ProofOfEnd::Never, ..) => by_hand(REPORT_ONLY),
            (ProofOfEnd::Controller(_), Some(Err(reason)), _) => by_hand(reason),
            (.., None) => by_hand("it is not known which user the job ran as"),
            (.., Some(user)) if !is_fair(user) => {
                by_hand("they are not the job's user's, or are never signalled")
            }
            _ if let Some(reason) = node.users_other_job(instance) => format!(
                "they are not killed while their user may have a job here, which may be using them: {reason}"
            ),
            _ if policy.daemon_enforces(Repair::KillOrphans) => {
                "the daemon kills them once it has proof that the job has ended".to_owned()
            }
            _ => format!("end them by hand, or {}", policy.how_to_enforce(Repair::KillOrphans)),
        };
        let awaits_answer = matches!(nodes, Some(Ok(_))) && !group.is_unlisted();
        let evidence = self.orphan_evidence(instance, group);
        Finding {
            job: Some(node.descent.id(instance)),
            user: user.map(|user| self.user_name(user)),
            provisional: awaits_answer || !group.has_lasted(policy.grace),
            excuse: Excuse::of_processes(&group.entries).or(orphans_excuse(instance, group)),
            ..instance.job.scheduler.finding(FindingKind::Orphan, evidence, advice)
        }
    }

    pub fn orphan_evidence(&self, instance: &JobInstance, group: &UnownedGroup) -> String {
        let facts = [
            Some(format!("outlived the job: {}", describe(&group.entries))),
            Some(match &group.moved {
                Some(moved) => moved.to_string(),
                None => "started outside any cgroup of the job".to_owned(),
            }),
            Some(format!("no {} for {}", instance.job.scheduler.supervisor(), lasted(group))),
            group.verdict().map(ControllerVerdict::describe),
            group.describe_attempt(),
        ];
        Vec::from_iter(facts.into_iter().flatten()).join("; ")
    }

    fn outside_finding(&self, node: &NodeState, user: Uid, group: &UnownedGroup) -> Finding {
        let (policy, name) = (&node.policy, self.user_name(user));
        let advice = match (&self.hidden_job, policy.outside_after) {
            _ if !policy.daemon_enforces(Repair::KillOutside) => {
                format!(
                    "ask the user to end them, or {}",
                    policy.how_to_enforce(Repair::KillOutside)
                )
            }
            (Some(reason), _) => format!("the daemon waits, since {reason}"),
            (None, after) => format!(
                "the daemon kills them once the controller has listed no job of the user for {}",
                span(after.unwrap_or_default())
            ),
        };
        let evidence = self.outside_evidence(group);
        Finding {
            user: Some(name),
            provisional: !self.has_no_job(group),
            ..Finding::of_node(FindingKind::OutsideJob, evidence, advice)
        }
    }

    fn has_no_job(&self, user: &UnownedGroup) -> bool {
        user.is_unlisted() && self.hidden_job.is_none()
    }

    pub fn outside_evidence(&self, group: &UnownedGroup) -> String {
        let facts = [
            Some(format!("no job here for {}, and {}", lasted(group), describe(&group.entries))),
            group.verdict().map(|verdict| match verdict {
                ControllerVerdict::Ended => "the controller lists none for the user".to_owned(),
                other => other.describe(),
            }),
            group.describe_attempt(),
        ];
        Vec::from_iter(facts.into_iter().flatten()).join("; ")
    }

    fn device_finding(
        &self,
        node: &NodeState,
        holder: &Holder,
        held: &UnownedGroup,
    ) -> Option<Finding> {
        let devices: BTreeSet<_> = held.entries.iter().flat_map(|entry| &entry.devices).collect();
        let evidence = format!(
            "{} held by {}",
            list(devices.iter().take(8), devices.len()),
            describe(&held.entries)
        );
        let holders_excuse = match holder {
            Holder::Stray(key) => node.jobs.get(key)?.excuse(key, &node.policy),
            Holder::Orphans(instance) => orphans_excuse(instance, self.orphans.get(instance)?),
            Holder::User(_) | Holder::Container(_) => None,
        };
        let finding = |advice: &str| Finding {
            provisional: !held.has_lasted(node.policy.grace),
            excuse: Excuse::of_processes(&held.entries).or(holders_excuse),
            ..Finding::of_node(FindingKind::DeviceHeld, evidence, advice.to_owned())
        };
        let also_provisional = |finding: Finding, too: bool| Finding {
            provisional: finding.provisional || too,
            ..finding
        };
        Some(match holder {
            Holder::Stray(key) => Finding {
                scheduler: Some(key.scheduler.name.to_owned()),
                job: Some(node.jobs.get(key)?.id(key)),
                ..finding("end the job's strays, which frees the device")
            },
            Holder::Orphans(instance) => {
                let group = self.orphans.get(instance).filter(|group| !group.is_listed())?;
                let Finding { scheduler, job, user, provisional, .. } =
                    self.orphan_finding(node, instance, group);
                let advice = "end the job's orphans, which frees the device";
                also_provisional(Finding { scheduler, job, user, ..finding(advice) }, provisional)
            }
            Holder::User(user) => {
                (!held.is_listed()).then_some(())?;
                let advice = "ask the user, who has no job here, to end them";
                let finding = Finding { user: Some(self.user_name(*user)), ..finding(advice) };
                also_provisional(finding, !self.has_no_job(held))
            }
            Holder::Container(id) => Finding {
                container: Some(id.clone()),
                ..finding("stop the container through its runtime: cgsteward never signals one")
            },
        })
    }
}

/// A controller that has not answered, or that cannot be asked, may still list the orphans' job.
fn orphans_excuse(instance: &JobInstance, group: &UnownedGroup) -> Option<Excuse> {
    let has_controller = matches!(instance.job.scheduler.end, ProofOfEnd::Controller(_));
    (has_controller && !group.is_unlisted()).then_some(Excuse::AwaitsController)
}

pub(super) fn gaps(table: &ProcessTable) -> Vec<String> {
    let full = table.kernel.as_ref().filter(|kernel| kernel.processes >= kernel.capacity);
    let gaps = [
        full.map(|kernel| {
            let limit = kernel.capacity;
            format!("descent: over {limit} processes; raise `max_processes` under [ebpf]")
        }),
        (table.kernel.as_ref().is_some_and(|kernel| kernel.files_are_full))
            .then(|| "leftovers: too many files; raise `max_files` under [leftovers]".to_owned()),
        (table.unreadable > 0).then(|| "devices: some processes' files cannot be read".to_owned()),
    ];
    gaps.into_iter().flatten().collect()
}

fn describe(entries: &[ProcessEntry]) -> String {
    let one = |entry: &ProcessEntry| {
        let age = span(Duration::from_secs(entry.process.age_seconds));
        let spared = entry.spared.as_ref().filter(|spared| spared.covers_orphans());
        let spared = spared.map(|reason| format!(" [{reason}]")).unwrap_or_default();
        format!("{}{spared} aged {age}", entry.process)
    };
    format!(
        "{} with {} resident: {}",
        count(entries.len(), "process", "processes"),
        bytes(entries.iter().map(|entry| entry.resident_bytes).sum()),
        list(entries.iter().take(MAX_SHOWN).map(one), entries.len())
    )
}

fn lasted(group: &UnownedGroup) -> String {
    span(group.seen.since(group.since))
}
