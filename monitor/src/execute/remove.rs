//! Removes an ended job's cgroups, deepest first.

use std::io;
use std::time::Duration;

use super::guard::{Guard, Terms};
use super::{Attempt, Top, failure};
use crate::domain::action::{Outcome, Subject};
use crate::domain::layout::{Role, classify};
use crate::kernel::tree::Survey;
use crate::kernel::walk::{Step, Walk};
use crate::kernel::{OrGone, is_busy, now};

/// After removing for this long, a huge job goes to the back of the queue.
const TURN: Duration = Duration::from_secs(2);

pub fn remove(guard: &mut Guard, subject: &Subject, reclaim_first: bool) -> Attempt {
    let terms = Terms::of(subject);
    let tops = Top::open_all(guard.roots, subject)?;
    let began = now();
    for top in &tops {
        verify(guard, &terms, top, subject)?;
    }
    // Each turn starts with that check, so a short one would be mostly checking.
    let turn = TURN.max(now().since(began) * 4);
    if let Some(job) = subject.job().filter(|_| reclaim_first) {
        guard.leave();
        for top in &tops {
            // The ids that a removal frees matter more than the cache that it may leave.
            if let Err(error) = super::reclaim::before_removal(top, job, &mut guard.roll) {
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
                if now() > turn_ends {
                    return Err(Outcome::Busy("it has too many cgroups for one turn".to_owned()));
                }
            }
        }
        guard.enter(&terms)?;
        remove_top(top).or_gone().map_err(cannot)?;
    }
    Ok(())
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
