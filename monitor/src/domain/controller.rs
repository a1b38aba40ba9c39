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
    /// The users of some of the jobs. Such a job counts as [`AWAITED`] while a pending job of its user
    /// asks for one of these nodes by name.
    pub users: BTreeMap<String, Uid>,
}

pub const REQUEUED: &str = "requeued";
pub const AWAITED: &str = "ended, but a pending job of its user asks for this node";

impl ControllerQuery {
    /// A query that has no job yet.
    pub fn new(scheduler: Scheduler) -> Self {
        let (nodes, jobs, users) = Default::default();
        Self { scheduler, nodes, jobs, counts_requeued: false, users }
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
