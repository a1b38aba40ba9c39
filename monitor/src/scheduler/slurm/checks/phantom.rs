//! Looks for resources that Slurm's controller has booked here and that no job holds.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::domain::checks::Status;
use crate::domain::report::{Finding, FindingKind};
use crate::kernel;
use crate::scheduler::checks::Checker;
use crate::scheduler::slurm::SLURM;
use crate::scheduler::slurm::allocation::NodeAllocation;
use crate::scheduler::slurm::cluster::Cluster;
use crate::scheduler::slurm::keys::Version;

const NAME: &str = "Slurm allocation";
const BETWEEN_READINGS: Duration = Duration::from_secs(1);

pub fn check_allocation(
    checker: &mut Checker,
    cluster: &Cluster,
    version: Option<Version>,
    ask: bool,
) {
    if !ask {
        return checker.result.note(
            NAME,
            Status::Skipped,
            "`check_allocation` under [slurm] is off",
        );
    }
    match phantoms(checker, cluster, version) {
        Ok(Some(found)) => {
            checker.result.expect_none(NAME, "the controller has booked only what jobs hold", found)
        }
        Ok(None) => checker.result.note(
            NAME,
            Status::Postponed,
            "a job here is exclusive, spans nodes, or is starting or ending",
        ),
        Err(error) => checker.result.note(NAME, Status::Unchecked, format!("{error:#}")),
    }
}

/// `None` if the listing does not say how much of this node each job holds.
fn phantoms(
    checker: &Checker,
    cluster: &Cluster,
    version: Option<Version>,
) -> Result<Option<Vec<Finding>>> {
    ensure!(kernel::is_root(), "only root sees every job");
    let mut findings = Vec::new();
    for node in cluster.own_names()? {
        let allocation = NodeAllocation::ask(cluster, version, &node)?;
        let found = compare(checker, &node, &allocation);
        if !found.is_empty() {
            std::thread::sleep(BETWEEN_READINGS);
            ensure!(
                NodeAllocation::ask(cluster, version, &node)? == allocation,
                "two readings differed, as jobs came and went"
            );
            findings.extend(found);
        } else if !allocation.is_comparable() {
            return Ok(None);
        }
    }
    Ok(Some(findings))
}

fn compare(checker: &Checker, node: &str, allocation: &NodeAllocation) -> Vec<Finding> {
    let finding =
        |evidence, advice| SLURM.finding(FindingKind::PhantomAllocation, evidence, advice);
    let here = |id: &str| {
        checker.input.jobs.iter().find(|job| job.key.scheduler == checker.scheduler && job.id == id)
    };
    // An allocation with no step has no cgroups at all, and so is never found empty.
    let empty = allocation
        .jobs
        .iter()
        .filter(|job| job.state == "RUNNING" && here(&job.id).is_some_and(|job| job.is_empty));
    let empty = empty.map(|job| Finding {
            job: Some(job.id.clone()),
            ..finding(
                format!("the controller counts it as RUNNING on {node}, where its cgroups have no slurmstepd and no process"),
                format!("if it has no other steps to run, `scancel {}` frees its resources", job.id),
            )
        });
    let unlisted = (checker.running_jobs())
        .any(|job| allocation.jobs.iter().all(|listed| listed.id != job.id));
    let surplus = allocation.surplus().filter(|_| !unlisted).map(|surplus| {
        let advice = "restart slurmctld, which recounts from its jobs and disturbs none of them";
        finding(format!("the controller has booked {node} with {surplus}"), advice.to_owned())
    });
    empty.chain(surplus).collect()
}
