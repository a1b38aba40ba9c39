//! Says whose a thread is that was seen on another job's CPUs.

use crate::domain::job::JobKey;
use crate::domain::model::jobs::{JobState, NodeState};
use crate::domain::model::processes::ProcessState;
use crate::domain::sample::{Neighbour, NeighbourOwner};
use crate::domain::verdict::Culprit;

/// `None` for a process that descends from `own`, the job whose CPUs they are.
pub fn name(
    Neighbour { comm, owner, .. }: &Neighbour,
    own: &JobKey,
    node: &NodeState,
    processes: &ProcessState,
) -> Option<Culprit> {
    let (kind, whose) = match owner {
        NeighbourOwner::Kernel => ("a kernel thread", "the kernel".to_owned()),
        NeighbourOwner::Service(name) => ("a service", name.clone()),
        NeighbourOwner::Job(key) => {
            let job = node.jobs.get(key);
            let id = job.map_or_else(|| key.name.to_string(), |job| job.id(key));
            let name = format!("{} job {id}", key.scheduler.name);
            match job.map(|job| job.state(node.policy.grace)) {
                Some(JobState::Stray { .. }) => {
                    ("a stray of an ended job", format!("stray {name}"))
                }
                _ => ("another job", name),
            }
        }
        NeighbourOwner::User { name, lineage, .. } => match processes.descent.get(*lineage) {
            Some(descent) if descent.instance.job == *own => return None,
            Some(descent) => {
                let (instance, id) = (&descent.instance, processes.descent.id(&descent.instance));
                let name = format!("{} job {id}", instance.job.scheduler.name);
                match processes.owners.orphans.contains_key(instance) {
                    true => ("an orphan of an ended job", format!("an orphan of {name}")),
                    false => ("another job", name),
                }
            }
            None => ("a process outside the jobs", format!("user {name} outside the jobs")),
        },
    };
    Some(Culprit { kind, name: format!("{whose} ({comm})") })
}
