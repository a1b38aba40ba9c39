//! Removes an ended job's cgroups, deepest first.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use super::audit::AuditRecord;
use super::guard::{Guard, Preconditions};
use super::{Attempt, Executor, OpenCgroup, conclude, failure, writable};
use crate::domain::action::{Action, ActionResult, Operation, Repair, Subject};
use crate::domain::ids::{CgroupId, Pid, Time};
use crate::domain::layout::Role;
use crate::domain::outcome::{Busy, Refusal};
use crate::domain::roots::{CgroupRef, Root};
use crate::domain::scheduler::Schedulers;
use crate::kernel::dir::Dir;
use crate::kernel::tree::TreeScan;
use crate::kernel::walk::{Step, Walk};
use crate::kernel::{OrGone, is_busy, now, process};

/// After removing for this long, a huge job goes to the back of the queue.
const TIME_LIMIT: Duration = Duration::from_secs(2);
/// The epilogs of one task are answered together. So after this long their jobs are removed with no
/// reclaim first, and the drain that follows frees what they left.
const RECLAIM_TIME_FOR_EPILOGS: Duration = Duration::from_secs(1);
/// The intents of this many removals go to the audit log in one write.
const BATCH: usize = 32;
/// Their results are written after the last of them, or sooner once they have waited this long.
const RESULT_DELAY: Duration = Duration::from_millis(100);

impl Executor {
    /// One hold of a lock serves as many jobs as fit into it.
    pub(super) fn remove_all(&self, guard: &mut Guard, actions: &[&Action]) -> Vec<ActionResult> {
        let (began, mut results) = (now(), Vec::new());
        for actions in actions.chunks(BATCH) {
            let mut batch = Vec::new();
            for &action in actions {
                let preconditions = Preconditions::ended(&self.registry, action);
                match self.check_enforced(action).and_then(|()| guard.probe(&preconditions)) {
                    Ok(()) => batch.push((action, preconditions)),
                    Err(outcome) => results.push(ActionResult::unchanged(action.clone(), outcome)),
                }
            }
            if !batch.is_empty() {
                results.extend(self.remove_batch(guard, &batch, began));
            }
        }
        results
    }

    fn remove_batch(
        &self,
        guard: &mut Guard,
        batch: &[(&Action, Preconditions)],
        task_began: Time,
    ) -> Vec<ActionResult> {
        let intent = |(action, _): &(&Action, _)| {
            let mut intent = AuditRecord::intent(action, guard.roots);
            intent.reclaim = self.enforce.contains(&Repair::Reclaim)
                && !matches!(action.operation, Operation::RemoveRecreated { .. });
            intent
        };
        let records = Vec::from_iter(batch.iter().map(intent));
        let _in_flight = match self.record_intents(&records) {
            Ok(in_flight) => in_flight,
            Err(outcome) => {
                let untried = |&(action, _): &(&Action, _)| {
                    ActionResult::unchanged(action.clone(), outcome.clone())
                };
                return batch.iter().map(untried).collect();
            }
        };
        let (mut results, mut unwritten, mut written) = (Vec::new(), Vec::new(), now());
        for ((action, preconditions), mut record) in batch.iter().zip(records) {
            record.reclaim &=
                action.epilog.is_none() || now() < task_began + RECLAIM_TIME_FOR_EPILOGS;
            let attempt = match &action.operation {
                Operation::RemoveRecreated { job, cgroups } => {
                    remove_recreated(guard, preconditions, job.into(), cgroups)
                }
                _ => remove(guard, preconditions, action.subject(), record.reclaim),
            };
            let result = conclude(action, attempt, std::mem::take(&mut guard.effect));
            record.conclude(&result.outcome);
            unwritten.push(record);
            results.push(result);
            if results.len() == batch.len() || now() >= written + RESULT_DELAY {
                guard.leave();
                self.record_results(&std::mem::take(&mut unwritten));
                written = now();
            }
        }
        results
    }
}

pub fn remove(
    guard: &mut Guard,
    preconditions: &Preconditions,
    subject: Subject,
    reclaim_first: bool,
) -> Attempt {
    let began = now();
    let tops = open_verified(guard, preconditions, subject)?;
    if tops.is_empty() && !subject.cgroups().is_empty() {
        return Err(Refusal::Gone.into());
    }
    // Each attempt starts with that check, so a short one would be mostly checking.
    let time_limit = TIME_LIMIT.max(now().since(began) * 4);
    if reclaim_first && subject.job().is_some() {
        guard.leave();
        guard.effect.changed = true;
        for VerifiedTree { top, .. } in &tops {
            // The ids that a removal frees matter more than the cache that it may leave.
            if let Err(error) = super::reclaim::before_removal(top, preconditions, guard) {
                tracing::warn!("cannot reclaim in {}: {error}", guard.roots.show(top.cgroup));
            }
        }
    }
    let (deadline, roots) = (now() + time_limit, guard.roots);
    for VerifiedTree { top, ids } in &tops {
        let cannot = |error: io::Error| failure("remove", roots, top.cgroup, &error);
        let mut walk = Walk::new(top.dir.refreshed().map_err(cannot)?);
        while let Some(step) = walk.step().map_err(cannot)? {
            let Step::Left { name, id } = step else { continue };
            if !ids.contains(&id) {
                return Err(Busy::NewCgroup(roots.show(top.cgroup)).into());
            }
            guard.enter(preconditions)?;
            walk.dir().remove_child(&name, id).or_gone().map_err(cannot)?;
            guard.effect.changed = true;
            if now() > deadline {
                return Err(Busy::TooManyCgroups.into());
            }
        }
        guard.enter(preconditions)?;
        let removed = remove_top(guard.registry, top).or_gone().map_err(cannot)?;
        guard.effect.removed_trees += usize::from(removed.is_some());
        guard.effect.changed = true;
    }
    Ok(())
}

/// Removes those of the cgroups that a reattachment made in which no one else has made any.
fn remove_recreated(
    guard: &mut Guard,
    preconditions: &Preconditions,
    subject: Subject,
    made: &[(CgroupRef, CgroupId)],
) -> Attempt {
    let (registry, roots) = (guard.registry, guard.roots);

    open_verified(guard, preconditions, subject)?;
    let mut occupied = None;
    for (cgroup, id) in made.iter().rev() {
        let root = writable(roots, cgroup)?;
        let Some(above) = cgroup.path.parent() else { continue };
        guard.enter(preconditions)?;
        let removed =
            Dir::open(root, &above).and_then(|parent| parent.remove_child(cgroup.path.name(), *id));
        match removed.or_gone() {
            Err(error) if is_busy(&error) => {
                occupied = occupied.or(registry.job_of(&cgroup.path).and(Some(cgroup)))
            }
            Err(error) => return Err(failure("remove", roots, cgroup, &error)),
            Ok(removed) => guard.effect.changed |= removed.is_some(),
        }
    }
    occupied.map_or(Ok(()), |cgroup| Err(Refusal::HasForeignCgroup(roots.show(cgroup)).into()))
}

/// A tree that was found empty inside the lock.
struct VerifiedTree<'a> {
    top: OpenCgroup<'a>,
    /// The cgroups that it had then. No other may be removed.
    ids: BTreeSet<CgroupId>,
}

fn open_verified<'a: 's, 's>(
    guard: &mut Guard<'a>,
    preconditions: &Preconditions,
    subject: Subject<'s>,
) -> Attempt<Vec<VerifiedTree<'s>>> {
    let mut tops = Vec::new();
    for top in OpenCgroup::open_with(&mut guard.opener, subject)? {
        guard.enter(preconditions)?;
        let ids = verify(guard, preconditions, &top, subject)?;
        tops.push(VerifiedTree { top, ids });
    }
    for root in tops.iter().map(|tree| tree.top.root).filter(|root| !root.is_unified()) {
        check_no_unlisted_task(guard, root)?;
    }
    Ok(tops)
}

/// Linux 7.0 leaves exiting tasks out of `cgroup.procs`, and makes rmdir wait for them, which would
/// be inside the lock. On v2 `cgroup.events` still counts them. On v1 nothing says which cgroup
/// such a task is in, so while there is one, nothing is removed.
fn check_no_unlisted_task(guard: &mut Guard, root: &Root) -> Attempt {
    let is_exiting =
        |pid: &Pid| process::stat(*pid).is_ok_and(|stat| !process::dying_threads(&stat).is_empty());
    let suspects = guard.cache.exiting().filter(|pid| !guard.located_exiting.contains(pid));
    let mut unlisted: BTreeSet<_> = suspects.filter(is_exiting).collect();
    if unlisted.is_empty() {
        return Ok(());
    }
    guard.leave();
    let mut search = || -> io::Result<()> {
        let mut walk = Walk::new(Dir::open(root, &root.mount_root)?);
        while !unlisted.is_empty()
            && let Some(dir) = walk.enter_next()?
        {
            guard
                .located_exiting
                .extend(dir.processes()?.into_iter().filter(|pid| unlisted.remove(pid)));
            unlisted.retain(is_exiting);
        }
        Ok(())
    };
    search()
        .map_err(|error| failure("read", guard.roots, &root.cgroup(root.top.clone()), &error))?;
    unlisted.first().map_or(Ok(()), |&pid| Err(Busy::UnlistedTask(pid).into()))
}

/// Fails if the tree has a process, or a cgroup that its scheduler has made since the decision. Call it
/// inside the lock. The kernel would refuse only the directories that hold a process, and let us take
/// the others.
fn verify(
    guard: &mut Guard,
    preconditions: &Preconditions,
    top: &OpenCgroup,
    subject: Subject,
) -> Attempt<BTreeSet<CgroupId>> {
    let roots = guard.roots;
    let cannot = |error: io::Error| failure("read", roots, top.cgroup, &error);
    let dir = top.dir.refreshed().map_err(cannot)?;
    let mut tree_scan = TreeScan::new(dir, &guard.registry.trusted).map_err(cannot)?;
    let mut ids = BTreeSet::new();
    while !tree_scan.contents.populated
        && let Some(id) = tree_scan.step().map_err(cannot)?
    {
        ids.insert(id);
        guard.enter(preconditions)?;
    }
    let found = tree_scan.contents;
    let has_new_cgroup = match subject {
        Subject::Job { trees, .. } => {
            let known =
                trees.iter().find(|tree| tree.cgroup == *top.cgroup).and_then(|tree| tree.contents);
            known.is_none_or(|known| found.newest > known.newest)
        }
        Subject::Parent { .. } | Subject::ReclaimTarget { .. } | Subject::User { .. } => {
            found.directories > 1
        }
    };
    if found.populated {
        Err(Refusal::HasProcess(roots.show(top.cgroup)).into())
    } else if has_new_cgroup {
        Err(Refusal::HasNewCgroup(roots.show(top.cgroup)).into())
    } else {
        Ok(ids)
    }
}

/// Takes the parent above it too, if that is now empty, as the scheduler would have.
fn remove_top(schedulers: &Schedulers, top: &OpenCgroup) -> io::Result<()> {
    let parent = top.parent.dir()?;
    parent.remove_child(top.cgroup.path.name(), top.dir.id)?;
    let path = top.cgroup.path.parent().filter(|path| path.is_within(&top.root.top));
    match path.filter(|path| matches!(schedulers.classify(path), Some(Role::JobParent { .. }))) {
        Some(path) if path != top.root.top => {
            match parent.parent()?.remove_child(path.name(), parent.id) {
                Err(error) if is_busy(&error) => Ok(()),
                result => result,
            }
        }
        _ => Ok(()),
    }
}
