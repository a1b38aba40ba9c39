//! Asks a controller about jobs that are known by descent, and may have no cgroup left.

use std::collections::BTreeMap;

use crate::domain::controller::{ControllerAnswer, ControllerQuery, Nodes};
use crate::domain::descent::Origin;
use crate::domain::ids::Time;
use crate::domain::model::job::{ControllerVerdict, PROOF_LIFETIME};
use crate::domain::model::node::NodeState;
use crate::domain::model::owners::{Owners, Watched};
use crate::domain::scheduler::Scheduler;

/// `None` if it cannot be asked about the job.
pub fn nodes(node: &NodeState, origin: &Origin) -> Option<Nodes> {
    let facts = node.descent.facts(origin)?;
    facts.controller_nodes(&origin.job, &node.policy.schedulers, &node.roots).ok()
}

/// One query serves all of the scheduler's jobs that wait.
pub fn query<'a>(
    node: &NodeState,
    scheduler: Scheduler,
    waiting: impl Iterator<Item = &'a Origin>,
) -> ControllerQuery {
    let mut query = ControllerQuery::new(scheduler);
    for origin in waiting.filter(|origin| origin.job.scheduler == scheduler) {
        query.jobs.insert(node.descent.id(origin));
        query.nodes.extend(nodes(node, origin).unwrap_or_default());
    }
    query
}

/// Gives the answer to each of the `jobs` that it covers. Returns whether that allows a first attempt.
pub fn record(
    node: &mut NodeState,
    jobs: fn(&mut Owners) -> &mut BTreeMap<Origin, Watched>,
    answer: &ControllerAnswer,
    now: Time,
) -> bool {
    let (ControllerAnswer { asked, query, .. }, mut fruitful) = (answer, false);
    let mut watched = std::mem::take(jobs(&mut node.owners));
    for (origin, watched) in &mut watched {
        let id = node.descent.id(origin);
        if origin.job.scheduler == query.scheduler
            && watched.since <= *asked
            && query.jobs.contains(&id)
            && nodes(node, origin).is_some_and(|nodes| nodes.is_subset(&query.nodes))
        {
            let verdict = ControllerVerdict::new(answer, &id);
            fruitful |= verdict == ControllerVerdict::Ended
                && watched.last_attempt.is_none()
                && now < *asked + PROOF_LIFETIME;
            watched.record_answer(*asked, verdict);
        }
    }
    *jobs(&mut node.owners) = watched;
    fruitful
}
