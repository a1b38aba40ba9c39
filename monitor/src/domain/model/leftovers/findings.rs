//! Says when what a job has left in memory is a finding, and what a purge of it waits for.

use std::collections::{BTreeMap, BTreeSet};

use super::state::{LeftoverState, kept_until};
use crate::domain::action::Repair;
use crate::domain::controller::Verdict;
use crate::domain::descent::JobInstance;
use crate::domain::ids::Time;
use crate::domain::leftovers::{Kept, LeftoverSummary};
use crate::domain::model::jobs::NodeState;
use crate::domain::model::processes::{ProcessState, SilentJob};
use crate::domain::report::{Excuse, Finding, FindingKind, State};
use crate::domain::text::{bytes, span};

/// The leftovers, with the state that they are judged by.
#[derive(Clone, Copy)]
pub struct LeftoverView<'a> {
    pub node: &'a NodeState,
    pub processes: &'a ProcessState,
    pub leftovers: &'a LeftoverState,
}

impl<'a> LeftoverView<'a> {
    pub fn findings(self) -> Vec<Finding> {
        let held_back = self.held_back_by_array();
        let traced = self
            .jobs_not_listed_here()
            .filter_map(|job| self.finding(job, held_back.contains(job.instance)));
        let untraced = self.leftovers.charged.iter().map(|(job, charged)| {
            let evidence = format!("{} of tmpfs files or shared memory is charged to its removed cgroups", bytes(*charged));
            let advice = "`cgsteward leftovers` names them; no job was seen to make them, so they are never purged";
            Finding { job: Some(job.name.to_string()), provisional: true, ..job.scheduler.finding(FindingKind::LeftoverMemory, evidence, advice) }
        });
        traced.chain(untraced).collect()
    }

    /// The state of each job that has files and does not run here, and what its purge waits for.
    pub fn waits(self, now: Time) -> BTreeMap<&'a JobInstance, (State, Option<Kept>)> {
        let held_back = self.held_back_by_array();
        let describe = |job: SilentJob<'a>| {
            let with_array = held_back.contains(job.instance).then_some(Kept::Array);
            let waits_for =
                self.own_wait(job).or(with_array).or_else(|| self.common_wait(job, now));
            (job.instance, (self.processes.reported_state(self.node, job), waits_for))
        };
        self.jobs_not_listed_here().map(describe).collect()
    }

    pub fn evidence(self, job: SilentJob, summary: &LeftoverSummary) -> String {
        let mut facts = vec![summary.to_string()];
        facts.extend(self.verdict(job).map(|verdict| verdict.to_string()));
        facts.extend(job.group.attempts.describe());
        facts.join("; ")
    }

    fn verdict(self, job: SilentJob) -> Option<Verdict> {
        self.processes.answer(self.node, job).map(|answer| answer.verdict)
    }

    fn jobs_not_listed_here(self) -> impl Iterator<Item = SilentJob<'a>> {
        self.leftovers
            .silent_jobs()
            .filter(move |&job| !matches!(self.verdict(job), Some(Verdict::Listed(_))))
    }

    fn finding(self, job: SilentJob, is_held_back: bool) -> Option<Finding> {
        let (policy, scheduler) = (&self.node.policy, job.instance.job.scheduler);
        let (began, summary) = self.leftovers.surveys.get(job.instance)?;
        if *began < job.group.silence.since || summary.bytes <= policy.leftovers.report_above {
            return None;
        }
        let mut summary = summary.clone();
        if is_held_back {
            (summary.deletable, summary.kept) = (0, summary.kept.or(Some(Kept::Array)));
        }
        let advice = if summary.deletable == 0 || !scheduler.may_be_repaired() {
            "where `cgsteward leftovers` says that a purge would keep them, ask the user to delete them, or add them to `exempt_paths` if jobs share them"
                .to_owned()
        } else if policy.daemon_enforces(Repair::Purge) {
            format!(
                "the daemon deletes them once the job and its descendants have ended, and the user has had no job here for {}",
                span(policy.leftovers.keep_for)
            )
        } else {
            format!("ask the user to delete them, or {}", policy.how_to_enforce(Repair::Purge))
        };
        // A drain would keep away the very job that the files wait for.
        let is_awaited = self.may_be_wanted(job).is_some();
        Some(Finding {
            job: Some(self.processes.descent.id(job.instance)),
            excuse: is_awaited.then_some(Excuse::JobListed),
            user: summary.user_name.clone(),
            provisional: !is_awaited
                && self.processes.reported_state(self.node, job) != State::Ended,
            ..scheduler.finding(FindingKind::LeftoverMemory, self.evidence(job, &summary), advice)
        })
    }

    /// Why a job that has left this node, by the controller's word, may still want its files.
    fn may_be_wanted(self, job: SilentJob) -> Option<Kept> {
        match self.verdict(job)? {
            Verdict::Requeued => Some(Kept::Requeued),
            Verdict::Awaited => Some(Kept::PendingJob),
            Verdict::Ended
            | Verdict::Listed(_)
            | Verdict::MayComeBack(_)
            | Verdict::NoAnswer(_) => None,
        }
    }

    /// The tasks of each array in which one task's files must stay.
    fn held_back_by_array(self) -> BTreeSet<&'a JobInstance> {
        let stays = |&job: &SilentJob| {
            self.leftovers.last_summary(job.instance).is_some_and(|summary| summary.kept.is_some())
                || matches!(self.own_wait(job), Some(Kept::Descendant | Kept::Requeued))
        };
        let arrays =
            self.leftovers.purge_groups(self.processes).into_iter().filter(|tasks| tasks.len() > 1);
        arrays.filter(|tasks| tasks.iter().any(stays)).flatten().map(|job| job.instance).collect()
    }

    /// What a purge waits for that concerns this job alone.
    fn own_wait(self, job: SilentJob) -> Option<Kept> {
        if !job.instance.job.scheduler.may_be_repaired() {
            Some(Kept::NeverPurged)
        } else if !job.group.entries.is_empty() {
            Some(Kept::Descendant)
        } else {
            self.may_be_wanted(job)
        }
    }

    /// What a purge waits for after every job.
    fn common_wait(self, job: SilentJob, now: Time) -> Option<Kept> {
        if self.processes.users_other_job(self.node, job).is_some() {
            Some(Kept::UserHasJob)
        } else if kept_until(self.node, job.group).is_none_or(|until| now < until) {
            Some(Kept::KeepFor)
        } else if self.processes.prove_end(self.node, job).is_err() {
            Some(Kept::Unconfirmed)
        } else {
            None
        }
    }
}
