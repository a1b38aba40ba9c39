//! Holds Slurm's locks for a few milliseconds at a time, and checks a job's supervision inside
//! them. Every launch on the node waits while we hold them.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use super::{Attempt, failure, writable};
use crate::domain::action::{Outcome, Subject};
use crate::domain::ids::{ProcessId, Time, Uid};
use crate::domain::job::JobKey;
use crate::domain::layout::{Role, classify, job_of};
use crate::domain::roots::{Place, Roots};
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
    pub roll: Roll,
    supervisors: Supervisors,
    fully_read: Option<Time>,
    hold: Option<Hold>,
    /// Locks that we have already waited for in vain.
    contended: BTreeSet<Place>,
}

struct Hold {
    places: BTreeSet<Place>,
    _locks: Vec<Lock>,
    until: Time,
}

impl<'a> Guard<'a> {
    pub fn new(roots: &'a Roots, trusted: &'a BTreeSet<Uid>) -> Self {
        let (supervisors, fully_read, hold, contended) = Default::default();
        Self { roots, trusted, roll: Roll::new(trusted), supervisors, fully_read, hold, contended }
    }

    /// Call this before each step. On success the locks are held, and the terms were met at a
    /// moment since they were taken. A supervisor that starts later has to wait for them.
    pub fn enter(&mut self, terms: &Terms) -> Attempt {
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
        if !terms.locks.is_empty() {
            // Listing /proc is slow on a crowded node. Done now, it is repeated inside the lock
            // only if a process starts in between, or if it fails here.
            self.roll.relist().ok();
        }
        let mut tries = 0;
        let locks = loop {
            let taken = match self.try_all(&terms.locks)? {
                Ok(locks) => break locks,
                Err(taken) => taken,
            };
            tries += 1;
            if tries == TRIES || self.contended.contains(taken) {
                self.contended.insert(taken.clone());
                return Err(Outcome::Busy(format!(
                    "another process holds the lock on {}",
                    self.roots.show(taken)
                )));
            }
            sleep(GAP);
        };
        let locked = now();
        self.supervisors = self.roll.update();
        // Where the check is slow, work as long as it took, or most of the hold would be wasted.
        let until = now() + HOLD.max(now().since(locked));
        self.hold = Some(Hold { places: terms.locks.clone(), _locks: locks, until });
        Ok(())
    }

    /// All of the locks, or none and the one that was taken.
    fn try_all<'p>(&self, places: &'p BTreeSet<Place>) -> Attempt<Result<Vec<Lock>, &'p Place>> {
        let mut locks = Vec::new();
        for place in places {
            // The lock may lie above a `--cgroup-root`.
            let root = self.roots.iter().find(|root| {
                root.hierarchy == place.hierarchy
                    && place.path.is_within(&root.mount_root)
                    && !root.is_copy
            });
            let root = root.map_or_else(|| writable(self.roots, place), Ok)?;
            let lock = Dir::open(root, &place.path).and_then(Dir::try_lock);
            match lock.map_err(|error| failure("lock", self.roots, place, &error))? {
                Some(lock) => locks.push(lock),
                None => return Ok(Err(place)),
            }
        }
        Ok(Ok(locks))
    }
}
