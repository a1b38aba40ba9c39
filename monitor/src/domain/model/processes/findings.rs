//! Puts the processes that no running job owns into words.

use std::collections::BTreeSet;
use std::time::Duration;

use super::ended::{ProcessState, SilentJob};
use super::group::UnownedGroup;
use super::owners::Holder;
use crate::domain::action::Repair;
use crate::domain::controller::Verdict;
use crate::domain::history::JobDetails;
use crate::domain::ids::Uid;
use crate::domain::layout::REPORT_ONLY;
use crate::domain::model::history::Runs;
use crate::domain::model::jobs::NodeState;
use crate::domain::outcome::PossibleJob;
use crate::domain::processes::ProcessEntry;
use crate::domain::proof::user_jobs::ControllersWord;
use crate::domain::proof::victims::{
    has_exempt_container, is_killable_container, is_killable_orphan,
};
use crate::domain::report::{Excuse, Finding, FindingKind, JobReport, State};
use crate::domain::scheduler::ProofOfEnd;
use crate::domain::text::{bytes, count, list, span};

const MAX_SHOWN: usize = 3;

impl ProcessState {
    /// `robbed` says whose the devices are that some processes hold.
    pub fn findings(
        &self,
        node: &NodeState,
        robbed: impl Fn(&[ProcessEntry]) -> String,
    ) -> Vec<Finding> {
        let owners = &self.owners;
        let orphans = owners
            .orphans
            .iter()
            .filter_map(|job| self.orphan_finding(node, SilentJob::orphans(job)));
        let outside = owners
            .outside
            .iter()
            .filter_map(|(&user, group)| self.outside_finding(node, user, group));
        let holders = owners.holders.iter().filter_map(|(holder, group)| {
            let finding = self.device_finding(node, holder, group)?;
            Some(Finding { evidence: finding.evidence + &robbed(&group.entries), ..finding })
        });
        let scripts = super::scripts::findings(node, &owners.scripts);
        orphans.chain(outside).chain(holders).chain(scripts).collect()
    }

    /// The jobs that have processes and no cgroup, each with its scheduler's name.
    pub fn jobs_without_cgroups(
        &self,
        node: &NodeState,
        runs: &Runs,
    ) -> Vec<(&'static str, JobReport)> {
        let owners = &self.owners;
        if owners.without_cgroups.is_empty() && owners.orphans.is_empty() {
            return Vec::new();
        }
        let with_cgroups: BTreeSet<_> = node.seen_jobs().map(|(key, _)| key).collect();
        let running = owners.without_cgroups.iter().filter(|(key, _)| !with_cgroups.contains(key));
        let running = running.filter_map(|(key, job)| {
            let (program, pid) = (key.scheduler.supervisor(), job.supervisor?.pid);
            let reason = format!("{program} {pid} is alive, and the job has no cgroup");
            Some((key, job.id.clone(), State::Running, reason))
        });
        let ended = owners.orphans.iter().map(SilentJob::orphans).map(|job| {
            (
                &job.instance.job,
                self.descent.id(job.instance),
                self.reported_state(node, job),
                self.orphan_evidence(node, job),
            )
        });
        let mut listed: BTreeSet<_> =
            node.seen_jobs().map(|(key, job)| (key.scheduler, job.id(key))).collect();
        let mut reports = Vec::new();
        for (key, id, state, reason) in running.chain(ended) {
            if !listed.insert((key.scheduler, id.clone())) {
                continue;
            }
            let mut details = runs.details(key);
            // A slot's details may be those of a later job.
            if details.id.as_ref().is_some_and(|later| *later != id) {
                details = JobDetails::default();
            }
            let report = JobReport {
                scheduler: key.scheduler.name.to_owned(),
                id,
                state,
                reason,
                cgroups: Vec::new(),
                cgroup_ids: Vec::new(),
                oom_kills: 0,
                user: details.user,
                array_id: details.array_id,
                used: None,
            };
            reports.push((key.scheduler.name, report));
        }
        reports
    }

    /// The processes of a job that the controller still lists are no orphans.
    fn orphan_finding(&self, node: &NodeState, job: SilentJob) -> Option<Finding> {
        if self.answer(node, job).is_some_and(|answer| answer.is_listed()) {
            return None;
        }
        let scheduler = job.instance.job.scheduler;
        let awaits_controller = scheduler.has_controller() && self.prove_end(node, job).is_err();
        let can_ask = self.descent.question_about(node, job.instance, job.scope()).is_some();
        Some(Finding {
            job: Some(self.descent.id(job.instance)),
            user: self.user_of(job.instance).map(|user| self.owners.user_name(user)),
            provisional: awaits_controller && can_ask
                || !job.group.silence.has_lasted(node.policy.grace),
            excuse: Excuse::of_processes(&job.group.entries).or(self.orphans_excuse(node, job)),
            ..scheduler.finding(
                FindingKind::Orphan,
                self.orphan_evidence(node, job),
                self.orphan_advice(node, job),
            )
        })
    }

    /// A controller that has not answered, or that cannot be asked, may still list the orphans' job.
    fn orphans_excuse(&self, node: &NodeState, job: SilentJob) -> Option<Excuse> {
        let has_controller = job.instance.job.scheduler.has_controller();
        (has_controller && self.prove_end(node, job).is_err()).then_some(Excuse::AwaitsController)
    }

    fn orphan_advice(&self, node: &NodeState, job: SilentJob) -> String {
        let (policy, key) = (&node.policy, &job.instance.job);
        let question = self
            .descent
            .facts(job.instance)
            .map(|facts| facts.question(key, job.scope(), &policy.schedulers, &node.roots));
        let needed = self
            .user_of(job.instance)
            .map(|user| repairs_needed(job.group, user))
            .unwrap_or_default();
        let missing = needed.iter().filter(|&&repair| !policy.daemon_enforces(repair));
        let missing = Vec::from_iter(missing.map(|&repair| policy.how_to_enforce(repair)));
        let by_hand = |reason: &str| format!("end them by hand: {reason}");
        match (key.scheduler.end, question, self.user_of(job.instance)) {
            (ProofOfEnd::SelfManaged, ..) => by_hand("a release ends only what is in the job"),
            (ProofOfEnd::Never, ..) => by_hand(REPORT_ONLY),
            (ProofOfEnd::Controller(_), Some(Err(reason)), _) => by_hand(reason.0),
            (.., None) => by_hand("it is not known which user the job ran as"),
            _ if needed.is_empty() => {
                by_hand("they are not the job's user's, or are never signalled")
            }
            _ if let Some(reason) = self.users_other_job(node, job) => format!(
                "they are not killed while their user may have a job here, which may be using them: {}",
                name_job(&reason)
            ),
            _ if missing.is_empty() => {
                "the daemon kills them once it has proof that the job has ended".to_owned()
            }
            _ => format!("end them by hand, or {}", missing.join(", and ")),
        }
    }

    pub fn orphan_evidence(&self, node: &NodeState, job: SilentJob) -> String {
        let group = job.group;
        let mut facts = vec![
            format!("outlived the job: {}", describe(&group.entries)),
            group.moved.as_deref().unwrap_or("started outside any cgroup of the job").to_owned(),
            format!("no {} for {}", job.instance.job.scheduler.supervisor(), lasted(group)),
        ];
        facts.extend(self.answer(node, job).map(|answer| answer.verdict.to_string()));
        facts.extend(group.attempts.describe().or(group.container_attempts.describe()));
        facts.join("; ")
    }

    fn outside_finding(
        &self,
        node: &NodeState,
        user: Uid,
        group: &UnownedGroup,
    ) -> Option<Finding> {
        let (policy, has_no_job) = (&node.policy, self.has_no_job(node, user, group)?);
        let advice = if !policy.daemon_enforces(Repair::KillOutside) {
            format!("ask the user to end them, or {}", policy.how_to_enforce(Repair::KillOutside))
        } else if let Err(reason) =
            self.owners.present.check_user_has_none(user, None, ControllersWord::ToBeAsked)
        {
            format!("the daemon waits, since {}", name_job(&reason))
        } else {
            let after = span(policy.outside_after.unwrap_or_default());
            format!(
                "the daemon kills them once the controller has listed no job of the user for {after}"
            )
        };
        Some(Finding {
            user: Some(self.owners.user_name(user)),
            provisional: !has_no_job,
            ..Finding::of_node(
                FindingKind::OutsideJob,
                Self::outside_evidence(node, user, group),
                advice,
            )
        })
    }

    /// Whether the user is known to have no job. `None` if the controllers list one.
    fn has_no_job(&self, node: &NodeState, user: Uid, group: &UnownedGroup) -> Option<bool> {
        match verdict_on_user(node, user, group) {
            Some(Verdict::Listed(_)) => None,
            Some(Verdict::Ended) => Some(
                self.owners
                    .present
                    .check_user_has_none(user, None, ControllersWord::ToBeAsked)
                    .is_ok(),
            ),
            _ => Some(false),
        }
    }

    pub fn outside_evidence(node: &NodeState, user: Uid, group: &UnownedGroup) -> String {
        let mut facts =
            vec![format!("no job here for {}, and {}", lasted(group), describe(&group.entries))];
        facts.extend(verdict_on_user(node, user, group).map(|verdict| match verdict {
            Verdict::Ended => "the controller lists none for the user".to_owned(),
            other => other.to_string(),
        }));
        facts.extend(group.attempts.describe());
        facts.join("; ")
    }

    fn device_finding(
        &self,
        node: &NodeState,
        holder: &Holder,
        group: &UnownedGroup,
    ) -> Option<Finding> {
        let evidence = describe_holders(&group.entries);
        let mut finding = Finding {
            provisional: !group.silence.has_lasted(node.policy.grace),
            excuse: Excuse::of_processes(&group.entries),
            ..Finding::of_node(FindingKind::DeviceHeld, evidence, String::new())
        };
        let advice = match holder {
            Holder::Stray(key) => {
                let job = node.jobs.get(key)?;
                (finding.scheduler, finding.job) =
                    (Some(key.scheduler.name.to_owned()), Some(job.id(key)));
                finding.excuse = finding.excuse.or(job.excuse(key, node));
                "end the job's strays, which frees the device"
            }
            Holder::Orphans(instance) => {
                let job = SilentJob::orphans(self.owners.orphans.get_key_value(instance)?);
                let orphans = self.orphan_finding(node, job)?;
                (finding.scheduler, finding.job, finding.user) =
                    (orphans.scheduler, orphans.job, orphans.user);
                finding.provisional |= orphans.provisional;
                finding.excuse = finding.excuse.or(self.orphans_excuse(node, job));
                "end the job's orphans, which frees the device"
            }
            Holder::Prolog(job) => {
                (finding.scheduler, finding.job) =
                    (Some(job.scheduler.name.to_owned()), Some(job.name.to_string()));
                // It may be the prolog of a job that is about to start, or serve its user's next one.
                let user = group.entries.first()?.process.uid;
                finding.provisional |= !self.has_no_job(node, user, group)?;
                "the job's prolog started them, so have the epilog end them"
            }
            Holder::User(user) => {
                finding.user = Some(self.owners.user_name(*user));
                finding.provisional |= !self.has_no_job(node, *user, group)?;
                "ask the user, who has no job here, to end them"
            }
            Holder::Container(id) => {
                finding.container = Some(id.clone());
                "stop the container through its runtime: it is not known to descend from a job"
            }
        };
        Some(Finding { advice: advice.to_owned(), ..finding })
    }
}

/// The repairs that it takes to kill those of a job's orphans that may be killed.
fn repairs_needed(orphans: &UnownedGroup, user: Uid) -> Vec<Repair> {
    let has = |is_victim: fn(&ProcessEntry, Uid) -> bool| {
        orphans.entries.iter().any(|entry| is_victim(entry, user))
    };
    let needs = [
        (Repair::KillOrphans, has(is_killable_orphan)),
        (
            Repair::KillContainers,
            has(is_killable_container) && !has_exempt_container(orphans.entries.iter()),
        ),
    ];
    needs.into_iter().filter_map(|(repair, is_needed)| is_needed.then_some(repair)).collect()
}

/// What the controllers have said of a user since the group was first seen.
pub(super) fn verdict_on_user(
    node: &NodeState,
    user: Uid,
    group: &UnownedGroup,
) -> Option<Verdict> {
    Some(match &node.controllers.users(group.silence.since)?.users {
        Ok(users) if users.all.contains(&user) => Verdict::Listed("allocated".to_owned()),
        Ok(_) => Verdict::Ended,
        Err(error) => Verdict::NoAnswer(error.clone()),
    })
}

/// Advice names the job, where a refusal names the process that was found.
fn name_job(reason: &PossibleJob) -> String {
    match reason {
        PossibleJob::Own { job, .. } => format!("{job} is the same user's"),
        PossibleJob::Anonymous(job) => format!("{job} may be any user's"),
        other => other.to_string(),
    }
}

pub fn describe_holders(entries: &[ProcessEntry]) -> String {
    let devices: BTreeSet<_> = entries.iter().flat_map(|entry| &entry.devices).collect();
    format!("{} held by {}", list(devices.iter().take(8), devices.len()), describe(entries))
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
    span(group.silence.last_seen.since(group.silence.since))
}
