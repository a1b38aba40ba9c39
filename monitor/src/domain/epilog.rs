//! A call from a scheduler's epilog, which stands in for its controller's word that a job has ended.

use super::controller::Nodes;
use super::descent::JobInstance;
use super::evidence::InspectTarget;
use super::ids::{ProcessId, Time};
use super::leftovers::FileCreator;
use super::scheduler::Scheduler;

/// It holds while the caller lives, and until the caller's timeout.
#[derive(Clone, Debug)]
pub struct Epilog {
    pub scheduler: Scheduler,
    /// With none, it comes from a hook before a slot's next job. It then proves nothing, and only
    /// spares the grace period of those jobs whose end an inspection shows.
    pub id: Option<String>,
    pub proof: EpilogProof,
    pub until: Time,
}

/// What a driver has proved about a caller.
#[derive(Clone, Debug)]
pub struct EpilogProof {
    pub caller: ProcessId,
    /// The scheduler's process that waits for the call, if the call can outlive it.
    pub runner: Option<ProcessId>,
    /// The scheduler's name for this node.
    pub node: String,
    /// The supervisor that runs the call, if one does. It is no sign of life.
    pub supervisor: Option<ProcessId>,
    /// The name of that one's cgroup below the job's top, if it is inside the job.
    pub own_cgroup: Option<&'static str>,
    pub reach: Reach,
}

/// What a call may repair. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Cgroups,
    Orphans,
    Files,
}

impl Epilog {
    /// One host can be several nodes, and the epilog speaks only for its own.
    pub fn covers(&self, nodes: &Nodes) -> bool {
        nodes.iter().flatten().all(|node| *node == self.proof.node)
    }

    pub fn concerns(&self, scheduler: Scheduler, id: &str) -> bool {
        scheduler == self.scheduler && self.id.as_ref().is_none_or(|own| own == id)
    }
}

/// Where the model knows that a job may have left something. Each comes with the job's id.
#[derive(Default)]
pub struct EpilogTargets {
    pub cgroups: Vec<(InspectTarget, String)>,
    pub descendants: Vec<(JobInstance, String, FileCreator)>,
}
