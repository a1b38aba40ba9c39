//! Removes an ended job's cgroups, deepest first.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::guard::{Guard, Preconditions};
use super::{Attempt, OpenCgroup, failure, writable};
use crate::domain::action::Subject;
use crate::domain::evidence::Descendant;
use crate::domain::ids::{CgroupId, Pid};
use crate::domain::layout::Role;
use crate::domain::outcome::{Busy, Refusal};
use crate::domain::roots::{CgroupRef, Root};
use crate::domain::scheduler::Schedulers;
use crate::kernel::dir::Dir;
use crate::kernel::tree::{self, TreeScan};
use crate::kernel::walk::{Step, Walk};
use crate::kernel::{OrGone, is_busy, now, process};

/// After removing for this long, a huge job goes to the back of the queue.
const TIME_LIMIT: Duration = Duration::from_secs(2);

/// One of a job's trees, as its check found it.
struct Verified<'a> {
    top: OpenCgroup<'a>,
    /// Known for a small tree, which is then not walked again.
    descendants: Option<Arc<[Descendant]>>,
    /// The hold of a lock in which the check began.
    hold: Option<u64>,
}

pub fn remove(
    guard: &mut Guard,
    preconditions: &Preconditions,
    subject: &Subject,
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
        for Verified { top, .. } in &tops {
            // The ids that a removal frees matter more than the cache that it may leave.
            if let Err(error) = super::reclaim::before_removal(top, preconditions, guard) {
                tracing::warn!("cannot reclaim in {}: {error}", guard.roots.show(top.cgroup));
            }
        }
    }
    let deadline = now() + time_limit;
    for Verified { top, descendants, hold } in &tops {
        let roots = guard.roots;
        let cannot = |error: io::Error| failure("remove", roots, top.cgroup, &error);
        let mut rmdir = |parent: &Dir, name: &[u8], id| -> Attempt {
            guard.enter(preconditions)?;
            // A supervisor takes the lock before any mkdir, so the id holds while we have it.
            let removed = match hold.is_some() && *hold == guard.locked_hold() {
                true => parent.rmdir(name),
                false => parent.remove_child(name, id),
            };
            removed.or_gone().map_err(cannot)?;
            guard.effect.changed = true;
            (now() <= deadline).then_some(()).ok_or(Busy::TooManyCgroups.into())
        };
        if let Some(all) = descendants {
            all.iter().try_for_each(|Descendant { path, id }| rmdir(&top.dir, path, *id))?;
        } else {
            let mut walk = Walk::new(top.dir.refreshed().map_err(cannot)?);
            while let Some(step) = walk.step().map_err(cannot)? {
                if let Step::Left { name, id } = step {
                    rmdir(walk.dir(), &name, id)?;
                }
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
pub fn remove_recreated(
    guard: &mut Guard,
    subject: &Subject,
    made: &[(CgroupRef, CgroupId)],
) -> Attempt {
    let (registry, roots) = (guard.registry, guard.roots);
    let preconditions = Preconditions::ended(registry, subject).and_locks_of(registry, made);
    open_verified(guard, &preconditions, subject)?;
    let mut occupied = None;
    for (cgroup, id) in made.iter().rev() {
        let root = writable(roots, cgroup)?;
        let Some(above) = cgroup.path.parent() else { continue };
        guard.enter(&preconditions)?;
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

fn open_verified<'a: 's, 's>(
    guard: &mut Guard<'a>,
    preconditions: &Preconditions,
    subject: &'s Subject,
) -> Attempt<Vec<Verified<'s>>> {
    let mut tops = Vec::new();
    for top in OpenCgroup::open_with(&mut guard.opener, subject)? {
        guard.enter(preconditions)?;
        let hold = guard.locked_hold();
        let descendants = verify(guard, preconditions, &top, subject)?;
        tops.push(Verified { top, descendants, hold });
    }
    for root in tops.iter().map(|one| one.top.root).filter(|root| !root.is_unified()) {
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

/// Call it inside the lock. The kernel would refuse only the directories that hold a process, and
/// let us take the others.
fn verify(
    guard: &mut Guard,
    preconditions: &Preconditions,
    top: &OpenCgroup,
    subject: &Subject,
) -> Attempt<Option<Arc<[Descendant]>>> {
    let roots = guard.roots;
    let cannot = |error: io::Error| failure("read", roots, top.cgroup, &error);
    let dir = top.dir.refreshed().map_err(cannot)?;
    let known = match subject {
        Subject::Job { trees, .. } => trees.iter().find(|tree| tree.cgroup == *top.cgroup),
        Subject::Parent { .. } | Subject::ReclaimTarget { .. } | Subject::User { .. } => None,
    };
    if let Some(unchanged) = known.filter(|known| tree::is_unchanged(&dir, known)) {
        return Ok(unchanged.descendants.clone());
    }
    let mut tree_scan = TreeScan::new(dir, &guard.registry.trusted).map_err(cannot)?;
    tree_scan.keep_descendants();
    while !tree_scan.contents.populated && tree_scan.step().map_err(cannot)?.is_some() {
        guard.enter(preconditions)?;
    }
    let newest_seen = match subject {
        Subject::Job { .. } => known.and_then(|tree| Some(tree.contents?.newest)),
        Subject::Parent { .. } | Subject::ReclaimTarget { .. } | Subject::User { .. } => {
            Some(top.dir.id).filter(|_| tree_scan.contents.directories == 1)
        }
    };
    let refusal = match tree_scan.contents {
        contents if contents.populated => Refusal::HasProcess,
        contents if Some(contents.newest) > newest_seen => Refusal::HasNewCgroup,
        _ => return Ok(tree_scan.descendants.map(Into::into)),
    };
    Err(refusal(roots.show(top.cgroup)).into())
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
