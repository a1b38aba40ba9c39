//! A call from a scheduler's epilog, which stands in for its controller's word that a job has ended.

use std::collections::BTreeSet;

use super::controller::Nodes;
use super::descent::Lineage;
use super::evidence::InspectTarget;
use super::ids::{ProcessId, Time, Uid};
use super::job::JobKey;
use super::scheduler::Scheduler;

/// It holds for one job, while the caller lives, and until the caller's timeout.
#[derive(Clone, Debug)]
pub struct Epilog {
    pub scheduler: Scheduler,
    pub id: String,
    pub proof: EpilogProof,
    pub until: Time,
}

/// What a driver has proved about a caller.
#[derive(Clone, Debug)]
pub struct EpilogProof {
    pub caller: ProcessId,
    /// The scheduler's name for this node.
    pub node: String,
    /// If a supervisor of the job runs the epilog: that process, and the name of its cgroup below
    /// the job's top. It is then no sign of life, and neither of the two is touched.
    pub inside: Option<(ProcessId, &'static str)>,
}

impl Epilog {
    /// One host can be several nodes, and the epilog speaks only for its own.
    pub fn covers(&self, nodes: &Nodes) -> bool {
        nodes.iter().flatten().all(|node| *node == self.proof.node)
    }

    pub fn supervisor(&self) -> Option<ProcessId> {
        self.proof.inside.map(|(supervisor, _)| supervisor)
    }
}

/// Where the model knows that the job may have left something.
#[derive(Default)]
pub struct EpilogTargets {
    pub cgroups: Vec<InspectTarget>,
    /// With the job's user, and the lineages of its processes.
    pub descendants: Vec<(JobKey, Uid, BTreeSet<Lineage>)>,
}
