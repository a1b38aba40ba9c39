//! Removes an ended job's cgroups, deepest first.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use super::guard::{Guard, Terms};
use super::{Attempt, Top, failure, writable};
use crate::domain::action::{Outcome, Subject};
use crate::domain::ids::{CgroupId, Pid};
use crate::domain::layout::{Role, classify, job_of};
use crate::domain::roots::{Place, Root};
use crate::kernel::dir::Dir;
use crate::kernel::tree::Survey;
use crate::kernel::walk::{Step, Walk};
use crate::kernel::{OrGone, is_busy, now, process};

/// After removing for this long, a huge job goes to the back of the queue.
const TURN: Duration = Duration::from_secs(2);

pub fn remove(guard: &mut Guard, subject: &Subject, reclaim_first: bool) -> Attempt {
    let (terms, began) = (Terms::of(subject), now());
    let tops = open_verified(guard, &terms, subject)?;
    if tops.is_empty() && !subject.cgroups().is_empty() {
        return Err(Outcome::Refused("it had already gone".to_owned()));
    }
    // Each turn starts with that check, so a short one would be mostly checking.
    let turn = TURN.max(now().since(began) * 4);
    if let Some(job) = subject.job().filter(|_| reclaim_first) {
        guard.leave();
        guard.effect.changed = true;
        for top in &tops {
            // The ids that a removal frees matter more than the cache that it may leave.
            if let Err(error) = super::reclaim::before_removal(top, job, guard) {
                tracing::warn!("cannot reclaim in {}: {error}", guard.roots.show(top.place));
            }
        }
    }
    let turn_ends = now() + turn;
    for top in &tops {
        let roots = guard.roots;
        let cannot = |error: io::Error| failure("remove", roots, top.place, &error);
        let mut walk = Walk::new(top.dir.try_clone().map_err(cannot)?);
        while let Some(step) = walk.step().map_err(cannot)? {
            if let Step::Left { name, id } = step {
                guard.enter(&terms)?;
                walk.dir().remove_child(&name, id).or_gone().map_err(cannot)?;
                guard.effect.changed = true;
                if now() > turn_ends {
                    return Err(Outcome::Busy("it has too many cgroups for one turn".to_owned()));
                }
            }
        }
        guard.enter(&terms)?;
        remove_top(top).or_gone().map_err(cannot)?;
        guard.effect.changed = true;
    }
    Ok(())
}

/// Removes those of the cgroups that a reattachment made in which no one else has made any.
pub fn remove_recreated(
    guard: &mut Guard,
    subject: &Subject,
    made: &[(Place, CgroupId)],
) -> Attempt {
    let (terms, roots) = (Terms::of(subject).and_locks_of(made), guard.roots);
    open_verified(guard, &terms, subject)?;
    let mut occupied = None;
    for (place, id) in made.iter().rev() {
        let root = writable(roots, place)?;
        let Some(above) = place.path.parent() else { continue };
        guard.enter(&terms)?;
        let removed =
            Dir::open(root, &above).and_then(|parent| parent.remove_child(place.path.name(), *id));
        match removed.or_gone() {
            Err(error) if is_busy(&error) => {
                occupied = occupied.or(job_of(&place.path).and(Some(place)))
            }
            Err(error) => return Err(failure("remove", roots, place, &error)),
            Ok(removed) => guard.effect.changed |= removed.is_some(),
        }
    }
    match occupied {
        Some(place) => {
            Err(Outcome::Refused(format!("{} holds a cgroup that is not ours", roots.show(place))))
        }
        None => Ok(()),
    }
}

fn open_verified<'a: 's, 's>(
    guard: &mut Guard<'a>,
    terms: &Terms,
    subject: &'s Subject,
) -> Attempt<Vec<Top<'s>>> {
    let tops = Top::open_all(guard.roots, subject)?;
    for top in &tops {
        verify(guard, terms, top, subject)?;
    }
    for top in tops.iter().filter(|top| !top.root.is_unified()) {
        check_no_unlisted_task(guard, top.root)?;
    }
    Ok(tops)
}

/// Linux 7.0 leaves exiting tasks out of `cgroup.procs`, and makes rmdir wait for them, which would
/// be inside the lock. On v2 `cgroup.events` still counts them. On v1 nothing says which cgroup
/// such a task is in, so while there is one, nothing is removed.
fn check_no_unlisted_task(guard: &mut Guard, root: &Root) -> Attempt {
    let is_exiting =
        |pid: &Pid| process::stat(*pid).is_ok_and(|stat| !process::dying_threads(&stat).is_empty());
    let suspects = guard.roll.exiting().filter(|pid| !guard.listed.contains(pid));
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
            guard.listed.extend(dir.processes()?.into_iter().filter(|pid| unlisted.remove(pid)));
            unlisted.retain(is_exiting);
        }
        Ok(())
    };
    search()
        .map_err(|error| failure("read", guard.roots, &root.place(root.top.clone()), &error))?;
    match unlisted.first() {
        Some(pid) => Err(Outcome::Busy(format!(
            "process {pid} is exiting, the kernel does not say in which cgroup, and rmdir could wait for it"
        ))),
        None => Ok(()),
    }
}

/// The kernel would refuse only the directories that hold a process, and let us take the others.
fn verify(guard: &mut Guard, terms: &Terms, top: &Top, subject: &Subject) -> Attempt {
    let roots = guard.roots;
    let cannot = |error: io::Error| failure("read", roots, top.place, &error);
    guard.enter(terms)?;
    let mut survey =
        Survey::new(top.dir.try_clone().map_err(cannot)?, guard.trusted).map_err(cannot)?;
    while !survey.contents.populated && survey.step().map_err(cannot)?.is_some() {
        guard.enter(terms)?;
    }
    let newest_seen = match subject {
        Subject::Job { trees, .. } => trees
            .iter()
            .find(|tree| tree.place == *top.place)
            .and_then(|tree| Some(tree.contents?.newest)),
        Subject::Parent { .. } | Subject::Refuge { .. } => {
            Some(top.dir.id).filter(|_| survey.contents.directories == 1)
        }
    };
    let change = match survey.contents {
        contents if contents.populated => "a process",
        contents if Some(contents.newest) > newest_seen => "a new cgroup",
        _ => return Ok(()),
    };
    Err(Outcome::Refused(format!("{} has {change}", roots.show(top.place))))
}

/// Takes the `uid_N` above it too, if that is now empty, as Slurm would have.
fn remove_top(top: &Top) -> io::Result<()> {
    let parent = top.dir.parent()?;
    parent.remove_child(top.place.path.name(), top.dir.id)?;
    let path = top.place.path.parent().filter(|path| path.is_within(&top.root.top));
    match path.filter(|path| matches!(classify(path), Some(Role::UserParent { .. }))) {
        Some(path) if path != top.root.top => {
            match parent.parent()?.remove_child(path.name(), parent.id) {
                Err(error) if is_busy(&error) => Ok(()),
                result => result,
            }
        }
        _ => Ok(()),
    }
}
