//! Turns the result of an action into a record, and tells a new proposal from one that is repeated.

use std::collections::BTreeMap;

use super::followed::Followed;
use crate::domain::action::{Action, ActionResult, Operation, Reclaim, Repair};
use crate::domain::descent::JobInstance;
use crate::domain::evidence::JobTarget;
use crate::domain::history::TopCgroup;
use crate::domain::model::history::Runs;
use crate::domain::outcome::Outcome;
use crate::domain::repairs::{MAX_OBJECTS, RecordedJob, RepairRecord};

pub fn recorded_job(JobInstance { job, supervisor }: &JobInstance) -> RecordedJob {
    let scheduler = job.scheduler.name.to_owned();
    RecordedJob { scheduler, name: job.name.clone(), supervisor: *supervisor }
}

/// `None` for an action that only completes another repair, such as the removal after a kill.
fn repair_of(action: &Action) -> Option<Repair> {
    match action.operation {
        Operation::Remove { allowed_by: Repair::Remove, .. } => Some(Repair::Remove),
        Operation::Reclaim(Reclaim { allowed_by: Some(Repair::Reclaim), .. }) => {
            Some(Repair::Reclaim)
        }
        Operation::Remove { .. }
        | Operation::RemoveRecreated { .. }
        | Operation::RemoveParent { .. }
        | Operation::Reclaim(_) => None,
        _ => action.repair(),
    }
}

/// The record of a dry run, or of a repair that went through. Its id lacks the boot.
pub fn record_of(result: &ActionResult, runs: &Runs, ticks: u64) -> Option<RepairRecord> {
    let ActionResult { action, outcome, effect } = result;
    let enforced = match outcome {
        Outcome::DryRun => false,
        Outcome::Done | Outcome::Signalled(_) => true,
        _ if result.outlasted_proof() => true,
        Outcome::Busy(_) | Outcome::Refused(_) | Outcome::Failed(_) => return None,
    };
    let repair = repair_of(action)?;
    let top = action.subject().cgroups().into_iter().map(|(cgroup, id)| (cgroup.hierarchy, id));
    let mut record = RepairRecord {
        id: String::new(),
        action: repair,
        enforced,
        subject: action.subject().to_string(),
        ticks,
        jobs: Vec::new(),
        cgroup: top.min().map(|(hierarchy, id)| TopCgroup { hierarchy: hierarchy.0, id: id.0 }),
        targets: effect.targets.as_deref().cloned().unwrap_or_default(),
        // Neither of these two takes anything away.
        is_pending: !enforced && !matches!(repair, Repair::Reattach | Repair::Reclaim),
        has_gap: false,
        later_use: None,
    };
    let targets = &mut record.targets;
    let mut add_job = |job: &JobTarget| {
        record.jobs = vec![recorded_job(&JobInstance { job: job.key.clone(), supervisor: None })];
        targets.uid = runs.details(&job.key).uid.or(targets.uid);
        if repair != Repair::Reattach {
            let trees = job.trees.iter().filter_map(|tree| tree.contents);
            targets.amount.cgroups = trees.map(|tree| tree.directories as u64).sum();
        }
    };
    let cgroup = record.cgroup.map(|top| format!("{}:{}", top.hierarchy, top.id));
    let cgroup = cgroup.unwrap_or_default();
    // A job's id and a cgroup's path are used again, so neither is enough to tell two repairs apart.
    let identity = match &action.operation {
        Operation::Remove { job, .. } | Operation::Kill { job, .. } => {
            add_job(job);
            cgroup
        }
        Operation::Reattach(reattachment) => {
            add_job(&reattachment.job);
            format!("{} {}", reattachment.supervisor.pid, reattachment.supervisor.start_ticks)
        }
        Operation::KillOrphans(kill) | Operation::KillContainers(kill) => {
            (record.jobs, targets.uid) =
                (vec![recorded_job(&kill.job.instance)], Some(kill.job.user));
            name_of(&kill.job.instance)
        }
        Operation::Purge(purge) => {
            record.jobs = purge.creators.keys().take(MAX_OBJECTS).map(recorded_job).collect();
            targets.uid = Some(purge.job.user);
            name_of(&purge.job.instance)
        }
        Operation::Reclaim(reclaim) => {
            targets.amount.cgroups = reclaim.dying as u64;
            // A dry run finds the same dying cgroups each time, and a reclaim finds new ones.
            if enforced { format!("{cgroup} {ticks}") } else { cgroup }
        }
        _ => format!("{} {ticks}", targets.uid?.0),
    };
    record.id = format!("{repair} {} {identity}", if enforced { "done" } else { "dry" });
    let amount = record.targets.amount;
    if repair == Repair::Kill && !enforced && amount.processes == 0 {
        return None;
    }
    let lists_all = amount.processes == record.targets.processes.len() as u64
        && (repair == Repair::Purge || amount.objects == record.targets.objects.len() as u64);
    record.has_gap = record.is_pending && !lists_all;
    Some(record)
}

fn name_of(JobInstance { job, supervisor }: &JobInstance) -> String {
    match supervisor {
        Some(supervisor) => format!("{job} {} {}", supervisor.pid, supervisor.start_ticks),
        None => job.to_string(),
    }
}

/// Leaves in a dry run's record only what is new, and returns whether anything is. `followed` holds
/// the pending records of the same repair.
///
/// A purge by user finds all that the earlier ones would have deleted, besides what has come since.
pub fn keep_new_targets(
    record: &mut RepairRecord,
    followed: &mut BTreeMap<String, Followed>,
) -> bool {
    if followed.contains_key(&record.id) {
        return false;
    }
    let user = record.targets.uid;
    let mut earlier = followed.values_mut().filter(|old| old.record.targets.uid == user);
    let new = &mut record.targets;
    match record.action {
        Repair::KillOutside => {
            let is_same = |old: &mut Followed| {
                let is_known = |id| old.record.targets.processes.iter().any(|it| it.id == id);
                new.processes.iter().any(|process| is_known(process.id))
            };
            !earlier.any(is_same)
        }
        Repair::PurgeIpc | Repair::PurgeScratch => {
            earlier.for_each(|old| old.claim_objects(new));
            new.amount.objects > 0
        }
        _ => true,
    }
}
