//! Asks a controller about jobs that are known by descent, and may have no cgroup left.

use std::collections::BTreeMap;

use crate::domain::controller::{ControllerAnswer, ControllerQuery, Nodes};
use crate::domain::descent::JobInstance;
use crate::domain::ids::Time;
use crate::domain::model::job::{ControllerVerdict, PROOF_LIFETIME};
use crate::domain::model::node::NodeState;
use crate::domain::model::owners::{Owners, UnownedGroup};
use crate::domain::scheduler::Scheduler;

/// `None` if it cannot be asked about the job.
pub fn nodes(node: &NodeState, instance: &JobInstance) -> Option<Nodes> {
    let facts = node.descent.facts(instance)?;
    facts.controller_nodes(&instance.job, &node.policy.schedulers, &node.roots).ok()
}

/// One query serves all of the scheduler's jobs that wait.
pub fn query<'a>(
    node: &NodeState,
    scheduler: Scheduler,
    waiting: impl Iterator<Item = &'a JobInstance>,
) -> ControllerQuery {
    let mut query = ControllerQuery::new(scheduler);
    for instance in waiting.filter(|instance| instance.job.scheduler == scheduler) {
        query.jobs.insert(node.descent.id(instance));
        query.nodes.extend(nodes(node, instance).unwrap_or_default());
    }
    query
}

/// Gives the answer to each of the `jobs` that it covers. Returns whether that allows a first attempt.
pub fn record(
    node: &mut NodeState,
    jobs: fn(&mut Owners) -> &mut BTreeMap<JobInstance, UnownedGroup>,
    answer: &ControllerAnswer,
    now: Time,
) -> bool {
    let (ControllerAnswer { asked, query, .. }, mut fruitful) = (answer, false);
    let mut group = std::mem::take(jobs(&mut node.owners));
    for (instance, group) in &mut group {
        let id = node.descent.id(instance);
        if instance.job.scheduler == query.scheduler
            && group.since <= *asked
            && query.jobs.contains(&id)
            && nodes(node, instance).is_some_and(|nodes| nodes.is_subset(&query.nodes))
        {
            let verdict = ControllerVerdict::new(answer, &id);
            fruitful |= verdict == ControllerVerdict::Ended
                && group.last_attempt.is_none()
                && now < *asked + PROOF_LIFETIME;
            group.record_answer(*asked, verdict);
        }
    }
    *jobs(&mut node.owners) = group;
    fruitful
}
