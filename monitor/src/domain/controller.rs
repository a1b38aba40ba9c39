//! What a scheduler's controller is asked, and what it answers.

use std::collections::{BTreeMap, BTreeSet};

use super::ids::{Time, Uid};
use super::scheduler::Scheduler;

/// `None` stands for this host, whatever the scheduler calls it.
pub type Nodes = BTreeSet<Option<String>>;

/// Asks whether these jobs are alive on these nodes.
#[derive(Clone, Debug)]
pub struct ControllerQuery {
    pub scheduler: Scheduler,
    pub nodes: Nodes,
    pub jobs: BTreeSet<String>,
    /// Whether a job that has left these nodes and may come back counts too, as [`REQUEUED`].
    pub counts_requeued: bool,
}

pub const REQUEUED: &str = "requeued";

impl ControllerQuery {
    /// A query that has no job yet.
    pub fn new(scheduler: Scheduler) -> Self {
        Self { scheduler, nodes: Nodes::new(), jobs: BTreeSet::new(), counts_requeued: false }
    }
}

/// It says nothing of a job or a node that the query left out.
#[derive(Clone, Debug)]
pub struct ControllerAnswer {
    pub asked: Time,
    pub query: ControllerQuery,
    /// The state of each job there that is not in a final one, or why there is no answer.
    pub unfinished: Result<BTreeMap<String, String>, String>,
}

/// What the controllers of this node's schedulers say of its users.
#[derive(Clone, Debug)]
pub struct UsersAnswer {
    pub asked: Time,
    /// Each user with a job here that is not in a final state, or why there is no answer.
    pub users: Result<BTreeSet<Uid>, String>,
}
