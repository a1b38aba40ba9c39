//! What ended jobs have left in memory, and when that is a finding.

use std::collections::{BTreeMap, BTreeSet};

use super::Model;
use super::job::ControllerVerdict;
use super::node::NodeState;
use super::owners::UnownedGroup;
use crate::domain::action::Repair;
use crate::domain::controller::{AWAITED, REQUEUED};
use crate::domain::descent::JobInstance;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::leftovers::{Kept, LeftoverSummary, ListedJob};
use crate::domain::memory::MemcgReading;
use crate::domain::report::{Excuse, Finding, FindingKind, State};
use crate::domain::scheduler::ProofOfEnd;
use crate::domain::text::{bytes, span};

#[derive(Default)]
pub struct Leftovers {
    /// With when each reading began.
    pub summary: BTreeMap<JobInstance, (Time, LeftoverSummary)>,
    /// The tmpfs pages of the dying cgroups of each job whose files were not traced.
    pub charged: BTreeMap<JobKey, u64>,
    pub failure: Option<String>,
}

impl Leftovers {
    /// `None` until it has been read since the job's end, and since the last purge.
    pub fn current(
        &self,
        instance: &JobInstance,
        group: &UnownedGroup,
    ) -> Option<&(Time, LeftoverSummary)> {
        let changed = group.last_attempt.as_ref().map_or(group.since, |(then, _)| *then);
        self.summary.get(instance).filter(|(began, _)| *began >= changed)
    }

    /// A page tells only who first touched it, so this is all that is known of a job that made its
    /// files before the daemon started.
    pub fn charged_in(node: &NodeState) -> BTreeMap<JobKey, u64> {
        let mut charged = BTreeMap::new();
        let Some(MemcgReading { census: Ok(census), .. }) = &node.memory.reading else {
            return charged;
        };
        for dying in &census.dying {
            if let Some(tmpfs @ 1..) = dying.split.map(|split| split.tmpfs_bytes)
                && let Some(job) = dying.job_key(&node.policy.schedulers)
            {
                *charged.entry(job).or_default() += tmpfs;
            }
        }
        charged.retain(|job, bytes| {
            *bytes > node.policy.leftovers.report_above
                && !node.jobs.contains_key(job)
                && !node.descent.has_job(job)
        });
        charged
    }

    pub fn findings(&self, node: &NodeState) -> Vec<Finding> {
        let held_back = held_back_by_array(node);
        let traced = node.owners.creators.iter().filter_map(|(instance, group)| {
            let (_, summary) =
                self.summary.get(instance).filter(|(began, _)| *began >= group.since)?;
            (summary.bytes > node.policy.leftovers.report_above && !runs_here(group)).then(|| {
                match held_back.contains(instance) {
                    true => {
                        let kept = summary.kept.or(Some(Kept::Array));
                        finding(
                            node,
                            instance,
                            group,
                            &LeftoverSummary { deletable: 0, kept, ..summary.clone() },
                        )
                    }
                    false => finding(node, instance, group, summary),
                }
            })
        });
        let untraced = self.charged.iter().map(|(job, charged)| {
            let evidence = format!("{} of tmpfs files or shared memory is charged to its removed cgroups", bytes(*charged));
            let advice = "`cgsteward leftovers` names them; no job was seen to make them, so they are never purged";
            Finding {
                job: Some(job.name.to_string()),
                provisional: true,
                ..job.scheduler.finding(FindingKind::LeftoverMemory, evidence, advice)
            }
        });
        traced.chain(untraced).collect()
    }
}

impl Model {
    /// Each job that may have made a file. One that has shown life since the last reading is `Running`,
    /// unless that reading failed.
    pub fn creators(&self, now: Time) -> Vec<ListedJob> {
        let (node, held_back) = (&self.node, held_back_by_array(&self.node));
        let listed = |(instance, creator)| {
            let (state, waits_for) = match node.owners.creators.get(instance) {
                Some(group) if !runs_here(group) => {
                    let state = node.owners.state_of(node, instance, group);
                    let with_array = held_back.contains(instance).then_some(Kept::Array);
                    (
                        state,
                        own_wait(instance, group)
                            .or(with_array)
                            .or_else(|| common_wait(node, instance, group, now)),
                    )
                }
                None if node.owners.followed.is_none() => (State::Unknown, Some(Kept::Unconfirmed)),
                _ => (State::Running, None),
            };
            ListedJob { label: self.label(instance, state), creator, waits_for }
        };
        node.descent.creators(|_| true).into_iter().map(listed).collect()
    }
}

/// Why a job that has left this node, by the controller's word, may still want its files.
fn may_be_wanted(group: &UnownedGroup) -> Option<Kept> {
    match group.verdict()? {
        ControllerVerdict::Listed(state) if state == REQUEUED => Some(Kept::Requeued),
        ControllerVerdict::Listed(state) if state == AWAITED => Some(Kept::PendingJob),
        _ => None,
    }
}

fn runs_here(group: &UnownedGroup) -> bool {
    group.is_listed() && may_be_wanted(group).is_none()
}

/// The tasks of each array in which one task's files must stay.
fn held_back_by_array(node: &NodeState) -> BTreeSet<&JobInstance> {
    let stays = |&(instance, group): &(&JobInstance, &UnownedGroup)| {
        node.leftovers.summary.get(instance).is_some_and(|(_, summary)| summary.kept.is_some())
            || matches!(own_wait(instance, group), Some(Kept::Descendant | Kept::Requeued))
    };
    let arrays = node.purge_groups().into_iter().filter(|group| group.len() > 1);
    arrays.filter(|group| group.iter().any(stays)).flatten().map(|(instance, _)| instance).collect()
}

/// `keep_for` counts from the latest of three: the controller's word that the job has ended, the end
/// of its last descendant, and the end of its user's last job here. A chain of jobs can hand a file
/// from its first job to its last. `None` while a descendant or such a job is there.
pub fn kept_until(node: &NodeState, group: &UnownedGroup) -> Option<Time> {
    let ended = group.unlisted_since.unwrap_or(group.since);
    Some(group.clear_since?.max(ended) + node.policy.leftovers.keep_for)
}

/// What a purge waits for that concerns this job alone.
fn own_wait(instance: &JobInstance, group: &UnownedGroup) -> Option<Kept> {
    if matches!(instance.job.scheduler.end, ProofOfEnd::SelfManaged | ProofOfEnd::Never) {
        Some(Kept::NeverPurged)
    } else if !group.entries.is_empty() {
        Some(Kept::Descendant)
    } else {
        may_be_wanted(group)
    }
}

/// What a purge waits for after every job.
fn common_wait(
    node: &NodeState,
    instance: &JobInstance,
    group: &UnownedGroup,
    now: Time,
) -> Option<Kept> {
    if node.users_other_job(instance).is_some() {
        Some(Kept::UserHasJob)
    } else if kept_until(node, group).is_none_or(|until| now < until) {
        Some(Kept::KeepFor)
    } else if node.owners.state_of(node, instance, group) != State::Ended {
        Some(Kept::Unconfirmed)
    } else {
        None
    }
}

fn finding(
    node: &NodeState,
    instance: &JobInstance,
    group: &UnownedGroup,
    summary: &LeftoverSummary,
) -> Finding {
    let (policy, scheduler) = (&node.policy, instance.job.scheduler);
    let advice = if summary.deletable == 0 || !scheduler.may_be_repaired() {
        "ask the user to delete them, since a purge would not; `cgsteward leftovers` lists them"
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
    let is_awaited = may_be_wanted(group).is_some();
    Finding {
        job: Some(node.descent.id(instance)),
        excuse: is_awaited.then_some(Excuse::JobListed),
        user: summary.user_name.clone(),
        provisional: !is_awaited && node.owners.state_of(node, instance, group) != State::Ended,
        ..scheduler.finding(FindingKind::LeftoverMemory, evidence(group, summary), advice)
    }
}

pub fn evidence(group: &UnownedGroup, summary: &LeftoverSummary) -> String {
    let facts = [
        Some(summary.to_string()),
        group.verdict().map(ControllerVerdict::describe),
        group.describe_attempt(),
    ];
    Vec::from_iter(facts.into_iter().flatten()).join("; ")
}
