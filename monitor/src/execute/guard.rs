//! Holds Slurm's locks for a few milliseconds at a time, and checks a job's supervision inside
//! them. Every launch on the node waits while we hold them.

use std::collections::{BTreeMap, BTreeSet};
use std::thread::sleep;
use std::time::Duration;

use super::shutdown::Shutdown;
use super::{Attempt, failure, writable};
use crate::domain::action::{Effect, Outcome, Subject};
use crate::domain::ids::{CgroupId, Pid, ProcessId, Time, Uid};
use crate::domain::job::JobKey;
use crate::domain::layout::{Role, classify, job_of};
use crate::domain::roots::{Place, Root, Roots};
use crate::domain::supervisors::{Supervision, Supervisors};
use crate::kernel::dir::{Dir, Lock};
use crate::kernel::{now, process};
use crate::scheduler::roll::Roll;

const HOLD: Duration = Duration::from_millis(2);
/// flock is not fair: a waiter gets its turn only if we leave a gap.
const GAP: Duration = Duration::from_millis(1);
const TRIES: u32 = 25;
/// The check inside the lock reads only what is new since a full reading of at most this age.
const FULL_READING_LIFETIME: Duration = Duration::from_secs(1);

/// What must be locked, and what must be true of a job's supervision, for an action to go on.
pub struct Terms {
    locks: BTreeSet<Place>,
    job: Option<JobKey>,
    /// The supervisor that the job must have. With `None`, it must have none.
    supervisor: Option<ProcessId>,
}

impl Terms {
    pub fn of(subject: &Subject) -> Self {
        let locks = subject.cgroups().into_iter().filter_map(|(place, _)| lock_of(place)).collect();
        Self { locks, job: subject.job().cloned(), supervisor: None }
    }

    pub fn and_locks_of(mut self, cgroups: &[(Place, CgroupId)]) -> Self {
        self.locks.extend(cgroups.iter().filter_map(|(place, _)| lock_of(place)));
        self
    }

    pub fn locks(&self) -> &BTreeSet<Place> {
        &self.locks
    }

    pub fn supervised(place: &Place, supervisor: ProcessId) -> Self {
        let job = job_of(&place.path).map(|dir| dir.key);
        Self { locks: lock_of(place).into_iter().collect(), job, supervisor: Some(supervisor) }
    }
}

fn lock_of(place: &Place) -> Option<Place> {
    let path = match classify(&place.path)? {
        Role::Job(dir) => dir.lock?,
        Role::UserParent { lock } => lock,
        Role::Base(_) => return None,
    };
    Some(Place { hierarchy: place.hierarchy, path })
}

pub struct Guard<'a> {
    pub roots: &'a Roots,
    pub trusted: &'a BTreeSet<Uid>,
    pub shutdown: &'a Shutdown,
    pub roll: Roll,
    /// What the present action has changed so far.
    pub effect: Effect,
    /// Exiting processes that have been found in a `cgroup.procs`.
    pub listed: BTreeSet<Pid>,
    supervisors: Supervisors,
    fully_read: Option<Time>,
    hold: Option<Hold>,
    /// Locks that we have already waited for in vain.
    contended: BTreeMap<Place, Outcome>,
}

struct Hold {
    places: BTreeSet<Place>,
    _locks: Vec<Lock>,
    until: Time,
}

impl<'a> Guard<'a> {
    pub fn new(roots: &'a Roots, trusted: &'a BTreeSet<Uid>, shutdown: &'a Shutdown) -> Self {
        let (effect, listed, supervisors, fully_read, hold, contended) = Default::default();
        let roll = Roll::new(trusted);
        Self {
            roots,
            trusted,
            shutdown,
            roll,
            effect,
            listed,
            supervisors,
            fully_read,
            hold,
            contended,
        }
    }

    /// Finds out whether the locks can be had, so that no intent is recorded in vain.
    pub fn probe(&mut self, terms: &Terms) -> Attempt {
        self.leave();
        self.lock(&terms.locks).map(drop)
    }

    /// Call this before each step. On success the locks are held, and the terms were met at a
    /// moment since they were taken. A supervisor that starts later has to wait for them.
    pub fn enter(&mut self, terms: &Terms) -> Attempt {
        self.shutdown.check()?;
        // A job of our own has no lock and no supervisor: the allocator knows that it has ended.
        if let Some(JobKey::Own(_)) = terms.job {
            return process::blindness().map_or(Ok(()), |reason| Err(Outcome::Refused(reason)));
        }
        if self.is_due() || self.hold.as_ref().is_some_and(|hold| hold.places != terms.locks) {
            self.take(terms)?;
        }
        let Some(job) = &terms.job else { return Ok(()) };
        if let Some(wanted) = terms.supervisor {
            let alive = self.supervisors.all_of(job).iter().any(|found| found.process == wanted);
            return alive
                .then_some(())
                .ok_or_else(|| Outcome::Refused("its supervisor has gone".to_owned()));
        }
        Err(Outcome::Refused(match self.supervisors.of(job) {
            Supervision::Absent => return Ok(()),
            Supervision::Present(found) => {
                format!("{} {} is alive", job.scheduler().supervisor(), found.process.pid)
            }
            Supervision::Held(reason) | Supervision::Doubtful(reason) => reason,
        }))
    }

    /// With no lock to keep a new supervisor out, the terms hold only for what was read before.
    pub fn check_again_if_unlocked(&mut self, terms: &Terms) -> Attempt {
        if !terms.locks.is_empty() {
            return Ok(());
        }
        self.leave();
        self.enter(terms)
    }

    /// Whether the time for this hold is up.
    pub fn is_due(&self) -> bool {
        self.hold.as_ref().is_none_or(|hold| now() >= hold.until)
    }

    pub fn leave(&mut self) {
        if self.hold.take().is_some_and(|hold| !hold.places.is_empty()) {
            sleep(GAP);
        }
    }

    /// The latest reading. Outside a hold, it is at most a second old.
    pub fn supervisors(&mut self) -> &Supervisors {
        let old = self.fully_read.is_none_or(|then| now().since(then) > FULL_READING_LIFETIME);
        if old && self.hold.is_none() {
            self.supervisors = self.roll.call();
            self.fully_read = Some(now());
        }
        &self.supervisors
    }

    fn take(&mut self, terms: &Terms) -> Attempt {
        self.leave();
        self.supervisors();
        for _ in 0..TRIES {
            if !terms.locks.is_empty() {
                // Listing /proc is slow on a crowded node. Done now, it is repeated inside the lock
                // only if a process starts in between, or if it fails here.
                self.roll.relist().ok();
            }
            let (locks, locked) = (self.lock(&terms.locks)?, now());
            let Some(supervisors) = self.roll.try_update() else {
                // Some title cannot be read at once. Wait for it without the lock.
                drop(locks);
                self.roll.update();
                continue;
            };
            self.supervisors = supervisors;
            // Where the check is slow, work as long as it took, or most of the hold would be wasted.
            let until = now() + HOLD.max(now().since(locked));
            self.hold = Some(Hold { places: terms.locks.clone(), _locks: locks, until });
            return Ok(());
        }
        Err(Outcome::Busy("reading /proc would keep launches waiting for the lock".to_owned()))
    }

    fn lock(&mut self, places: &BTreeSet<Place>) -> Attempt<Vec<Lock>> {
        if let Some(outcome) = places.iter().find_map(|place| self.contended.get(place)) {
            return Err(outcome.clone());
        }
        let mut tries = 1;
        loop {
            match self.try_all(places)? {
                Ok(locks) => return Ok(locks),
                Err(taken) if tries == TRIES => {
                    let outcome = Outcome::Locked(taken.clone(), self.name_holder(taken));
                    self.contended.insert(taken.clone(), outcome.clone());
                    return Err(outcome);
                }
                Err(_) => tries += 1,
            }
            sleep(GAP);
        }
    }

    /// All of the locks, or none and the one that was taken.
    fn try_all<'p>(&self, places: &'p BTreeSet<Place>) -> Attempt<Result<Vec<Lock>, &'p Place>> {
        let mut locks = Vec::new();
        for place in places {
            let lock = Dir::open(self.root_of(place)?, &place.path).and_then(Dir::try_lock);
            match lock.map_err(|error| failure("lock", self.roots, place, &error))? {
                Some(lock) => locks.push(lock),
                None => return Ok(Err(place)),
            }
        }
        Ok(Ok(locks))
    }

    /// A lock may lie above a `--cgroup-root`.
    fn root_of(&self, lock: &Place) -> Attempt<&'a Root> {
        let root = self.roots.iter().find(|root| {
            root.hierarchy == lock.hierarchy
                && lock.path.is_within(&root.mount_root)
                && !root.is_copy
        });
        root.map_or_else(|| writable(self.roots, lock), Ok)
    }

    fn name_holder(&self, lock: &Place) -> String {
        let dir = self.root_of(lock).ok().and_then(|root| Dir::open(root, &lock.path).ok());
        let holder =
            dir.and_then(|dir| dir.lock_holder()).map(|pid| match process::describe(pid) {
                Ok(holder) => format!(": pid {holder}"),
                Err(_) => format!(": a child of pid {pid}, which has ended"),
            });
        let lock = self.roots.show(lock);
        format!("another process holds the lock on {lock}{}", holder.unwrap_or_default())
    }
}
