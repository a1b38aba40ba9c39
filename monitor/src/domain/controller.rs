//! What a scheduler's controller is asked, and what it answers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use super::error::TaskError;
use super::ids::{Time, Uid};
use super::job::JobKey;
use super::scheduler::{Nodes, Scheduler};

/// All that the planners want to know of one controller at one time.
#[derive(Clone, Debug)]
pub struct ControllerQuery {
    pub scheduler: Scheduler,
    pub jobs: BTreeMap<JobKey, JobQuestion>,
    /// Whether to list the users who have a job on this node.
    pub asks_for_users: bool,
    /// Whether to add to that listing which users have pending jobs that may want their files here.
    pub asks_for_pending: bool,
    /// An epilog waits for the answer, so the query is not delayed at random.
    pub is_urgent: bool,
}

#[derive(Clone, Debug)]
pub struct JobQuestion {
    pub id: String,
    pub nodes: Nodes,
    pub scope: Scope,
}

/// How much a question asks about a job. Each scope includes those before it, and costs more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// Is the job alive on its nodes?
    Here,
    /// Is it requeued, so that it may come back?
    Requeue,
    /// Does a pending job of this user ask for one of the nodes by name?
    PendingJobsOf(Uid),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Verdict {
    #[error("the controller does not count it as alive on this node")]
    Ended,
    #[error("the controller lists it as requeued")]
    Requeued,
    #[error("the controller lists it as ended, but a pending job of its user asks for this node")]
    Awaited,
    /// The job has left this node, and the further questions of a wider scope went unanswered.
    #[error("the controller lists it as ended, but gave no listing of the pending jobs: {0}")]
    MayComeBack(TaskError),
    /// The job is on the node in this state, which is not final.
    #[error("the controller lists it as {0}")]
    Listed(String),
    #[error("the controller gave no listing: {0}")]
    NoAnswer(TaskError),
}

/// A controller's word on one job.
#[derive(Clone, Debug)]
pub struct JobAnswer {
    pub asked: Time,
    pub verdict: Verdict,
}

#[derive(Clone, Debug)]
pub struct ControllerAnswer {
    pub asked: Time,
    pub query: ControllerQuery,
    /// The verdicts by the jobs' ids. A job is missing if there was no time to ask about it.
    pub verdicts: BTreeMap<String, Verdict>,
    /// `None` if the query did not ask for the users, or the scheduler is not installed here.
    pub users: Option<Result<ListedUsers, TaskError>>,
}

/// The users who have a job on this node that is not in a final state.
#[derive(Clone, Debug, Default)]
pub struct ListedUsers {
    pub all: BTreeSet<Uid>,
    /// The users of the jobs that can still start a step, which a completing job cannot.
    pub active: BTreeSet<Uid>,
    /// The user of each job, by its scheduler's name and its id, where the listing gives that.
    pub of_jobs: BTreeMap<JobId, Uid>,
    /// `None` if that was not asked for, or not answered.
    pub pending: Option<PendingJobs>,
}

/// A scheduler's name, and the id of one of its jobs.
pub type JobId = (&'static str, String);

/// The users whose jobs are not on this node now, and may want what is here.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PendingJobs {
    /// When each user last had a job requeued that has yet to run again. No controller says where it ran.
    pub requeued: BTreeMap<Uid, SystemTime>,
    /// The users of the pending jobs that ask for this node by name.
    pub awaiting: BTreeSet<Uid>,
}

impl PendingJobs {
    pub fn add_requeued(&mut self, user: Uid, time: SystemTime) {
        let latest = self.requeued.entry(user).or_insert(time);
        *latest = time.max(*latest);
    }

    pub fn join(mut self, other: Self) -> Self {
        other.requeued.into_iter().for_each(|(user, time)| self.add_requeued(user, time));
        self.awaiting.extend(other.awaiting);
        self
    }
}

/// What all the controllers of this node's schedulers together say of its users.
#[derive(Clone, Debug)]
pub struct UsersAnswer {
    pub asked: Time,
    pub users: Result<ListedUsers, TaskError>,
}

impl ControllerQuery {
    /// All the nodes that any of the jobs is asked about on.
    pub fn nodes(&self) -> Nodes {
        self.jobs.values().flat_map(|question| question.nodes.iter().cloned()).collect()
    }

    /// The widest scope in which each id is asked about. Two of our keys can have the same id.
    pub fn scopes(&self) -> BTreeMap<&str, Scope> {
        let mut scopes = BTreeMap::new();
        for JobQuestion { id, scope, .. } in self.jobs.values() {
            let widest = scopes.entry(id.as_str()).or_insert(*scope);
            *widest = (*scope).max(*widest);
        }
        scopes
    }
}

impl JobAnswer {
    pub fn has_ended(&self) -> bool {
        self.verdict == Verdict::Ended
    }

    pub fn is_listed(&self) -> bool {
        matches!(self.verdict, Verdict::Listed(_))
    }
}
