//! Frees the pages that keep removed memory cgroups alive, and spares the cache of live jobs.

mod drain;
mod shield;

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use self::shield::Shield;
pub use self::shield::{left_raised, recover};
use super::guard::Guard;
use super::shutdown::Shutdown;
use super::{Attempt, Top, failure};
use crate::domain::action::Outcome;
use crate::domain::ids::{CgroupId, Uid};
use crate::domain::job::JobKey;
use crate::domain::layout::{Role, classify};
use crate::domain::roots::Roots;
use crate::domain::supervisors::Supervision;
use crate::kernel::now;
use crate::kernel::walk::Walk;
use crate::scheduler::roll::Roll;

/// How long one reclaim on a parent may take, and one on a leaked job before its rmdir.
const PARENT_TURN: Duration = Duration::from_secs(20);
const JOB_TURN: Duration = Duration::from_secs(2);
/// Milliseconds to wait after each pass over a job that has pages still to be written.
const WRITEBACK_PAUSES: [u64; 5] = [10, 20, 40, 80, 0];

/// Reclaims on the nearest living ancestor of dying cgroups.
pub struct Reclaimer<'a> {
    top: Top<'a>,
    roots: &'a Roots,
    roll: Roll,
    ended: &'a BTreeSet<JobKey>,
    occupants: Occupants,
    shield: Option<Shield>,
}

/// What is alive below the parent, down to the tops of jobs.
#[derive(PartialEq, Eq)]
struct Occupants {
    cgroups: BTreeSet<CgroupId>,
    /// Someone whose cache must be spared.
    living: Option<String>,
}

impl<'a> Reclaimer<'a> {
    /// Finds out whether it can be done now, and changes nothing.
    pub fn prepare(
        top: Top<'a>,
        roots: &'a Roots,
        trusted: &BTreeSet<Uid>,
        ended: &'a BTreeSet<JobKey>,
    ) -> Attempt<Self> {
        let cannot = |error: io::Error| failure("read", roots, top.place, &error);
        let mut roll = Roll::new(trusted);
        let occupants = Occupants::of(&top, &mut roll, ended).map_err(cannot)?;
        let shield = match &occupants.living {
            Some(living) => {
                let waits =
                    |reason| Outcome::Busy(format!("it waits for {living} to end, since {reason}"));
                Some(Shield::plan(&top).map_err(cannot)?.map_err(waits)?)
            }
            None => None,
        };
        Ok(Self { top, roots, roll, ended, occupants, shield })
    }

    /// Tells `progress` how many bytes are still charged, as it goes.
    pub fn run(self, shutdown: &Shutdown, progress: &dyn Fn(u64)) -> Attempt {
        let Self { top, roots, mut roll, ended, occupants, shield } = self;
        let cannot = |error: io::Error| failure("reclaim in", roots, top.place, &error);
        let turn = shield::take_turn().map_err(cannot)?;
        let turn = turn.ok_or_else(|| Outcome::Busy("another reclaim is under way".to_owned()))?;
        let recorded =
            shield.map(|shield| shield.record(&turn, &top, roots)).transpose().map_err(cannot)?;
        let mut objection = || -> io::Result<Option<&str>> {
            drain::charged(&top).inspect(|&bytes| progress(bytes)).ok();
            let now = Occupants::of(&top, &mut roll, ended)?;
            let arrived = !now.cgroups.is_subset(&occupants.cgroups)
                || now.living.is_some() && recorded.is_none();
            // An rmdir of the parent itself would wait for us, with the kernel's cgroup lock held.
            let leaving = !top.root.is_unified() && now != occupants;
            Ok(match shutdown.check().is_err() {
                true => Some("cgsteward is stopping"),
                false => (arrived || leaving).then_some("a job came or went below it"),
            })
        };
        match drain::drain(&top, recorded.as_ref(), PARENT_TURN, &mut objection).map_err(cannot)? {
            Some(reason) => Err(Outcome::Busy(format!("it stopped early: {reason}"))),
            None => Ok(()),
        }
    }
}

/// Reclaims what a leaked job has left, so that its rmdir leaves nothing dying. Call it unlocked.
pub fn before_removal(top: &Top, job: &JobKey, guard: &mut Guard) -> io::Result<()> {
    let deadline = now() + JOB_TURN;
    let can_return = !matches!(job, JobKey::Own(_));
    let mut objection = || {
        let is_back = can_return && guard.roll.update().of(job) != Supervision::Absent;
        Ok((is_back || guard.shutdown.check().is_err()).then_some("it is back, or we are stopping"))
    };
    // The kernel answers a dirty page by starting to write it, so only a later pass can free it.
    for pause in WRITEBACK_PAUSES {
        if !drain::charged(top).is_ok_and(|bytes| bytes > 0) {
            break;
        }
        let unwritten = drain::has_unwritten_pages(top)?;
        let stopped = drain::drain(top, None, deadline.since(now()), &mut objection)?;
        if stopped.is_some() || !unwritten {
            break;
        }
        std::thread::sleep(Duration::from_millis(pause));
    }
    Ok(())
}

impl Occupants {
    fn of(top: &Top, roll: &mut Roll, ended: &BTreeSet<JobKey>) -> io::Result<Self> {
        let supervisors = roll.update();
        let mut found = Self { cgroups: BTreeSet::new(), living: None };
        let mut walk = Walk::new(top.dir.try_clone()?);
        while walk.enter_next()?.is_some() {
            found.cgroups.insert(walk.dir().id);
            let path = walk.path(&top.place.path);
            let is_base = |path| matches!(classify(&path), Some(Role::Base(_)));
            match classify(&path) {
                Some(Role::Job(dir)) => {
                    if !ended.contains(&dir.key) || supervisors.of(&dir.key) != Supervision::Absent
                    {
                        found.living =
                            Some(format!("{} job {}", dir.key.scheduler().name(), dir.key));
                    }
                    walk.skip_children();
                }
                // Slurm's own daemons are always there.
                _ if path.name() == b"system" && path.parent().is_some_and(is_base) => {}
                _ if found.living.is_none() && !walk.dir().processes()?.is_empty() => {
                    found.living = Some(format!("what runs in {path}"));
                }
                _ => {}
            }
        }
        Ok(found)
    }
}
