//! What ended jobs have left in memory, and when that is a finding.

use std::collections::BTreeMap;

use super::Model;
use super::job::ControllerVerdict;
use super::node::NodeState;
use super::owners::Watched;
use crate::domain::action::Repair;
use crate::domain::descent::{JobLabel, Origin};
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::leftovers::{Maker, Remains};
use crate::domain::memory::MemcgReading;
use crate::domain::report::{Finding, FindingKind, State};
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
        let traced = node.owners.makers.iter().filter_map(|(origin, watched)| {
            let (_, remains) =
                self.remains.get(origin).filter(|(began, _)| *began >= watched.since)?;
            (remains.bytes > node.policy.leftovers.report_above && !watched.is_listed())
                .then(|| finding(node, origin, watched, remains))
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
    pub fn makers(&self) -> Vec<(JobLabel, Maker)> {
        let node = &self.node;
        let state = |origin| match node.owners.makers.get(origin) {
            Some(watched) if !watched.is_listed() => node.owners.state_of(node, origin, watched),
            None if node.owners.followed.is_none() => State::Unknown,
            _ => State::Running,
        };
        let makers = node.descent.makers(|_| true).into_iter();
        makers.map(|(origin, maker)| (self.label(origin, state(origin)), maker)).collect()
    }
}

fn finding(node: &NodeState, origin: &Origin, watched: &Watched, remains: &Remains) -> Finding {
    let (policy, scheduler) = (&node.policy, origin.job.scheduler);
    let advice = if remains.deletable == 0 || !scheduler.may_be_repaired() {
        "ask the user to delete them, since a purge would not; `cgsteward leftovers` lists them"
            .to_owned()
    } else if policy.daemon_enforces(Repair::Purge) {
        format!(
            "the daemon deletes them {} after the job's end, once the user has no job here",
            span(policy.leftovers.keep_for.max(policy.grace))
        )
    } else {
        "ask the user to delete them, or run the daemon with `--enforce purge`".to_owned()
    };
    Finding {
        job: Some(node.descent.id(origin)),
        user: remains.user_name.clone(),
        provisional: node.owners.state_of(node, origin, watched) != State::Ended,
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
