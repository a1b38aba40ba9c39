//! Names a prolog or an epilog that has run for too long. Its job keeps its share of the node meanwhile.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::domain::model::jobs::NodeState;
use crate::domain::processes::SchedulerScript;
use crate::domain::report::{Excuse, Finding, FindingKind};
use crate::domain::text::span;

/// One finding for each job, about its oldest script. `scripts` come oldest first.
pub fn findings(node: &NodeState, scripts: &[SchedulerScript]) -> Vec<Finding> {
    let mut by_job = BTreeMap::new();
    for SchedulerScript { scheduler, role, process, command } in scripts {
        let age = Duration::from_secs(process.age_seconds);
        if age < node.policy.overdue_after {
            continue;
        }
        let (name, pid) = (role.name, process.id.pid);
        let evidence = format!("its {name} has run for {}: process {pid}, `{command}`", span(age));
        let advice = format!(
            "see what it waits for with `pstree -ap {pid}`; the job keeps its share of the node until its {name} ends"
        );
        by_job.entry((scheduler.name, &role.job)).or_insert_with(|| Finding {
            job: Some(role.job.clone()),
            excuse: Some(Excuse::JobListed),
            ..scheduler.finding(FindingKind::HungScript, evidence, advice)
        });
    }
    by_job.into_values().collect()
}
