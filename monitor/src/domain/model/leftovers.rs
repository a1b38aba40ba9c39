//! What ended jobs have left in memory, and when that is a finding.

use std::collections::{BTreeMap, BTreeSet};

use super::Model;
use super::job::ControllerVerdict;
use super::node::NodeState;
use super::owners::Watched;
use crate::domain::action::Repair;
use crate::domain::controller::{AWAITED, REQUEUED};
use crate::domain::descent::Origin;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::leftovers::{Kept, ListedJob, Remains};
use crate::domain::memory::MemcgReading;
use crate::domain::report::{Excuse, Finding, FindingKind, State};
use crate::domain::scheduler::ProofOfEnd;
use crate::domain::text::{bytes, span};

#[derive(Default)]
pub struct Leftovers {
    /// With when each reading began.
    pub remains: BTreeMap<Origin, (Time, Remains)>,
    /// The tmpfs pages of the dying cgroups of each job whose files were not traced.
    pub charged: BTreeMap<JobKey, u64>,
    pub failure: Option<String>,
}

impl Leftovers {
    /// `None` until it has been read since the job's end, and since the last purge.
    pub fn current(&self, origin: &Origin, watched: &Watched) -> Option<&(Time, Remains)> {
        let changed = watched.last_attempt.as_ref().map_or(watched.since, |(then, _)| *then);
        self.remains.get(origin).filter(|(began, _)| *began >= changed)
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
        let traced = node.owners.makers.iter().filter_map(|(origin, watched)| {
            let (_, remains) =
                self.remains.get(origin).filter(|(began, _)| *began >= watched.since)?;
            (remains.bytes > node.policy.leftovers.report_above && !runs_here(watched)).then(|| {
                match held_back.contains(origin) {
                    true => {
                        let kept = remains.kept.or(Some(Kept::Array));
                        finding(
                            node,
                            origin,
                            watched,
                            &Remains { deletable: 0, kept, ..remains.clone() },
                        )
                    }
                    false => finding(node, origin, watched, remains),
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
    pub fn makers(&self, now: Time) -> Vec<ListedJob> {
        let (node, held_back) = (&self.node, held_back_by_array(&self.node));
        let listed = |(origin, maker)| {
            let (state, waits_for) = match node.owners.makers.get(origin) {
                Some(watched) if !runs_here(watched) => {
                    let state = node.owners.state_of(node, origin, watched);
                    let with_array = held_back.contains(origin).then_some(Kept::Array);
                    (
                        state,
                        own_wait(origin, watched)
                            .or(with_array)
                            .or_else(|| common_wait(node, origin, watched, now)),
                    )
                }
                None if node.owners.followed.is_none() => (State::Unknown, Some(Kept::Unconfirmed)),
                _ => (State::Running, None),
            };
            ListedJob { label: self.label(origin, state), maker, waits_for }
        };
        node.descent.makers(|_| true).into_iter().map(listed).collect()
    }
}

/// Why a job that has left this node, by the controller's word, may still want its files.
fn may_be_wanted(watched: &Watched) -> Option<Kept> {
    match watched.verdict()? {
        ControllerVerdict::Listed(state) if state == REQUEUED => Some(Kept::Requeued),
        ControllerVerdict::Listed(state) if state == AWAITED => Some(Kept::PendingJob),
        _ => None,
    }
}

fn runs_here(watched: &Watched) -> bool {
    watched.is_listed() && may_be_wanted(watched).is_none()
}

/// The tasks of each array in which one task's files must stay.
fn held_back_by_array(node: &NodeState) -> BTreeSet<&Origin> {
    let stays = |&(origin, watched): &(&Origin, &Watched)| {
        node.leftovers.remains.get(origin).is_some_and(|(_, remains)| remains.kept.is_some())
            || matches!(own_wait(origin, watched), Some(Kept::Descendant | Kept::Requeued))
    };
    let arrays = node.purge_groups().into_iter().filter(|group| group.len() > 1);
    arrays.filter(|group| group.iter().any(stays)).flatten().map(|(origin, _)| origin).collect()
}

/// `keep_for` counts from the latest of three: the controller's word that the job has ended, the end
/// of its last descendant, and the end of its user's last job here. A chain of jobs can hand a file
/// from its first job to its last. `None` while a descendant or such a job is there.
pub fn kept_until(node: &NodeState, watched: &Watched) -> Option<Time> {
    let ended = watched.unlisted_since.unwrap_or(watched.since);
    Some(watched.clear_since?.max(ended) + node.policy.leftovers.keep_for)
}

/// What a purge waits for that concerns this job alone.
fn own_wait(origin: &Origin, watched: &Watched) -> Option<Kept> {
    if matches!(origin.job.scheduler.end, ProofOfEnd::SelfManaged | ProofOfEnd::Never) {
        Some(Kept::NeverPurged)
    } else if !watched.entries.is_empty() {
        Some(Kept::Descendant)
    } else {
        may_be_wanted(watched)
    }
}

/// What a purge waits for after every job.
fn common_wait(node: &NodeState, origin: &Origin, watched: &Watched, now: Time) -> Option<Kept> {
    if node.users_other_job(origin).is_some() {
        Some(Kept::UserHasJob)
    } else if kept_until(node, watched).is_none_or(|until| now < until) {
        Some(Kept::KeepFor)
    } else if node.owners.state_of(node, origin, watched) != State::Ended {
        Some(Kept::Unconfirmed)
    } else {
        None
    }
}

fn finding(node: &NodeState, origin: &Origin, watched: &Watched, remains: &Remains) -> Finding {
    let (policy, scheduler) = (&node.policy, origin.job.scheduler);
    let advice = if remains.deletable == 0 || !scheduler.may_be_repaired() {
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
    let is_awaited = may_be_wanted(watched).is_some();
    Finding {
        job: Some(node.descent.id(origin)),
        excuse: is_awaited.then_some(Excuse::JobListed),
        user: remains.user_name.clone(),
        provisional: !is_awaited && node.owners.state_of(node, origin, watched) != State::Ended,
        ..scheduler.finding(FindingKind::LeftoverMemory, evidence(watched, remains), advice)
    }
}

pub fn evidence(watched: &Watched, remains: &Remains) -> String {
    let facts = [
        Some(remains.to_string()),
        watched.verdict().map(ControllerVerdict::describe),
        watched.describe_attempt(),
    ];
    Vec::from_iter(facts.into_iter().flatten()).join("; ")
}
