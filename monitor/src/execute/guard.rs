//! Holds a scheduler's locks for a few milliseconds at a time, and checks a job's liveness inside
//! them. Every launch on the node waits while we hold them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use super::shutdown::Shutdown;
use super::{Attempt, failure, writable};
use crate::domain::action::Subject;
use crate::domain::epilog::Epilog;
use crate::domain::evidence::Tree;
use crate::domain::ids::{CgroupId, Pid, ProcessId, Time};
use crate::domain::job::JobKey;
use crate::domain::layout::Role;
use crate::domain::outcome::{Busy, Effect, LockHolder, Outcome, Refusal};
use crate::domain::roots::{CgroupRef, Root, Roots};
use crate::domain::scheduler::Schedulers;
use crate::domain::supervisors::{Doubt, Liveness, Supervisors};
use crate::kernel::dir::{Dir, Lock};
use crate::kernel::{now, process};
use crate::scheduler::Registry;
use crate::scheduler::supervisors::SupervisorCache;

const HOLD: Duration = Duration::from_millis(2);
/// flock is not fair: a waiter gets its turn only if we leave a gap.
const GAP: Duration = Duration::from_millis(1);
const TRIES: u32 = 25;
/// The check inside the lock reads only what is new since a full reading of at most this age.
const FULL_READING_LIFETIME: Duration = Duration::from_secs(1);

/// What must be locked, and what must be true of a job, for an action to go on.
pub struct Preconditions {
    locks: BTreeSet<CgroupRef>,
    job: Expected,
}

enum Expected {
    /// The action concerns no job.
    Nothing,
    /// It shows no sign of life.
    Ended(JobKey, Vec<Tree>),
    /// This supervisor of a slot has gone, though the slot may have another.
    Replaced(JobKey, ProcessId),
    Supervised(JobKey, ProcessId),
    /// Our own allocator has ended it, and lets nothing bring it back.
    Released,
}

impl Preconditions {
    pub fn ended(schedulers: &Schedulers, subject: &Subject) -> Self {
        let cgroups = subject.cgroups().into_iter();
        let job = match subject {
            Subject::Job { key, trees, .. } => Expected::Ended(key.clone(), trees.clone()),
            Subject::Parent { .. } | Subject::ReclaimTarget { .. } | Subject::User { .. } => {
                Expected::Nothing
            }
        };
        Self { locks: cgroups.filter_map(|(cgroup, _)| lock_of(schedulers, cgroup)).collect(), job }
    }

    pub fn supervised(
        schedulers: &Schedulers,
        job: &JobKey,
        cgroup: &CgroupRef,
        supervisor: ProcessId,
    ) -> Self {
        let locks = lock_of(schedulers, cgroup).into_iter().collect();
        Self { locks, job: Expected::Supervised(job.clone(), supervisor) }
    }

    /// For an action on no cgroup. In a slot, `supervisor` is the one that the job had.
    pub fn job_ended(job: &JobKey, supervisor: Option<ProcessId>) -> Self {
        let job = match supervisor {
            Some(own) => Expected::Replaced(job.clone(), own),
            None => Expected::Ended(job.clone(), Vec::new()),
        };
        Self { locks: BTreeSet::new(), job }
    }

    pub fn released() -> Self {
        Self { locks: BTreeSet::new(), job: Expected::Released }
    }

    pub fn and_locks_of(
        mut self,
        schedulers: &Schedulers,
        cgroups: &[(CgroupRef, CgroupId)],
    ) -> Self {
        self.locks.extend(cgroups.iter().filter_map(|(cgroup, _)| lock_of(schedulers, cgroup)));
        self
    }

    pub fn locks(&self) -> &BTreeSet<CgroupRef> {
        &self.locks
    }
}

fn lock_of(schedulers: &Schedulers, cgroup: &CgroupRef) -> Option<CgroupRef> {
    let path = match schedulers.classify(&cgroup.path)? {
        Role::Job(dir) => dir.lock?,
        Role::JobParent { lock, .. } => lock,
        Role::Base(_) => return None,
    };
    Some(CgroupRef { hierarchy: cgroup.hierarchy, path })
}

pub struct Guard<'a> {
    pub roots: &'a Roots,
    pub registry: &'a Registry,
    pub shutdown: &'a Shutdown,
    pub cache: SupervisorCache,
    /// Set if the action rests on this, in place of a grace period and a controller's word.
    pub epilog: Option<&'a Epilog>,
    /// What the present action has changed so far.
    pub effect: Effect,
    /// Exiting processes that have been found in a `cgroup.procs`.
    pub located_exiting: BTreeSet<Pid>,
    supervisors: Supervisors,
    fully_read: Option<Time>,
    hold: Option<Hold>,
    /// Locks that we have already waited for in vain.
    contended: BTreeMap<CgroupRef, Outcome>,
}

struct Hold {
    cgroups: BTreeSet<CgroupRef>,
    _locks: Vec<Lock>,
    until: Time,
}

impl<'a> Guard<'a> {
    pub fn new(roots: &'a Roots, registry: &'a Arc<Registry>, shutdown: &'a Shutdown) -> Self {
        let (effect, located_exiting, supervisors, fully_read, hold, contended) =
            Default::default();
        let cache = SupervisorCache::new(registry);
        Self {
            roots,
            registry,
            shutdown,
            cache,
            epilog: None,
            effect,
            located_exiting,
            supervisors,
            fully_read,
            hold,
            contended,
        }
    }

    /// Finds out whether the locks can be had, so that no intent is recorded in vain.
    pub fn probe(&mut self, preconditions: &Preconditions) -> Attempt {
        self.leave();
        self.lock(&preconditions.locks).map(drop)
    }

    /// Call this before each step. On success the locks are held, and the preconditions were met at a
    /// moment since they were taken. A supervisor that starts later has to wait for them.
    pub fn enter(&mut self, preconditions: &Preconditions) -> Attempt {
        self.shutdown.check()?;
        if let Expected::Released = preconditions.job {
            let hidden = process::hidden_processes().map(Doubt::ProcessesHidden);
            return hidden.map_or(Ok(()), |doubt| Err(Refusal::Unknown(doubt).into()));
        }
        if self.hold_expired()
            || self.hold.as_ref().is_some_and(|hold| hold.cgroups != preconditions.locks)
        {
            self.take(preconditions)?;
        }
        Ok(self.check(preconditions, &self.supervisors)?)
    }

    /// For work that is done without the lock, and stops if the job comes back.
    pub fn still_holds(&mut self, preconditions: &Preconditions) -> bool {
        matches!(preconditions.job, Expected::Released) || {
            let supervisors = self.cache.update();
            self.check(preconditions, &supervisors).is_ok()
        }
    }

    /// Takes no lock, and so allows no action by itself.
    pub fn check(
        &self,
        preconditions: &Preconditions,
        supervisors: &Supervisors,
    ) -> Result<(), Refusal> {
        let is_over =
            |epilog: &Epilog| now() > epilog.until || process::has_ended(epilog.proof.caller);
        if self.epilog.is_some_and(is_over) {
            return Err(Refusal::EpilogOver);
        }
        match &preconditions.job {
            Expected::Replaced(job, own) => match process::has_ended(*own) {
                true => Ok(()),
                false => Err(Refusal::SupervisorAlive {
                    program: job.scheduler.supervisor(),
                    pid: own.pid,
                }),
            },
            Expected::Nothing | Expected::Released => Ok(()),
            Expected::Supervised(job, wanted) => {
                let alive = supervisors.all_of(job).iter().any(|found| found.process == *wanted);
                alive.then_some(()).ok_or(Refusal::SupervisorGone)
            }
            Expected::Ended(job, trees) => {
                let others = self.epilog.and_then(|epilog| epilog.proof.supervisor);
                let others = others.map(|own| supervisors.without(own));
                let supervisors = others.as_ref().unwrap_or(supervisors);
                let driver = self.registry.driver(job.scheduler);
                match driver.liveness(job, trees, (self.roots, supervisors)).liveness {
                    Liveness::Absent => Ok(()),
                    Liveness::Supervised(found) => Err(Refusal::SupervisorAlive {
                        program: job.scheduler.supervisor(),
                        pid: found.process.pid,
                    }),
                    Liveness::Active(evidence) => Err(Refusal::JobActive(evidence)),
                    Liveness::Unknown(doubt) => Err(Refusal::Unknown(doubt)),
                }
            }
        }
    }

    /// With no lock to keep a new supervisor out, the preconditions hold only for what was read before.
    pub fn check_again_if_unlocked(&mut self, preconditions: &Preconditions) -> Attempt {
        if !preconditions.locks.is_empty() {
            return Ok(());
        }
        self.leave();
        self.enter(preconditions)
    }

    /// Whether the time for this hold is up.
    pub fn hold_expired(&self) -> bool {
        self.hold.as_ref().is_none_or(|hold| now() >= hold.until)
    }

    pub fn leave(&mut self) {
        if self.hold.take().is_some_and(|hold| !hold.cgroups.is_empty()) {
            sleep(GAP);
        }
    }

    /// The latest reading. Outside a hold, it is at most a second old.
    pub fn supervisors(&mut self) -> &Supervisors {
        let old = self.fully_read.is_none_or(|then| now().since(then) > FULL_READING_LIFETIME);
        if old && self.hold.is_none() {
            self.supervisors = self.cache.read_all();
            self.fully_read = Some(now());
        }
        &self.supervisors
    }

    fn take(&mut self, preconditions: &Preconditions) -> Attempt {
        self.leave();
        self.supervisors();
        for _ in 0..TRIES {
            if !preconditions.locks.is_empty() {
                // Listing /proc is slow on a crowded node. Done now, it is repeated inside the lock
                // only if a process starts in between, or if it fails here.
                self.cache.relist().ok();
            }
            let (locks, locked) = (self.lock(&preconditions.locks)?, now());
            let Some(supervisors) = self.cache.try_update() else {
                // Some title cannot be read at once. Wait for it without the lock.
                drop(locks);
                self.cache.update();
                continue;
            };
            self.supervisors = supervisors;
            // Where the check is slow, work as long as it took, or most of the hold would be wasted.
            let until = now() + HOLD.max(now().since(locked));
            self.hold = Some(Hold { cgroups: preconditions.locks.clone(), _locks: locks, until });
            return Ok(());
        }
        Err(Busy::SlowProc.into())
    }

    fn lock(&mut self, cgroups: &BTreeSet<CgroupRef>) -> Attempt<Vec<Lock>> {
        if let Some(outcome) = cgroups.iter().find_map(|cgroup| self.contended.get(cgroup)) {
            return Err(outcome.clone());
        }
        let mut tries = 1;
        loop {
            match self.try_all(cgroups)? {
                Ok(locks) => return Ok(locks),
                Err(taken) if tries == TRIES => {
                    let outcome = Outcome::Busy(Busy::Locked {
                        lock: taken.clone(),
                        directory: self.roots.show(taken),
                        holder: self.holder(taken),
                    });
                    self.contended.insert(taken.clone(), outcome.clone());
                    return Err(outcome);
                }
                Err(_) => tries += 1,
            }
            sleep(GAP);
        }
    }

    /// All of the locks, or none and the one that was taken.
    fn try_all<'p>(
        &self,
        cgroups: &'p BTreeSet<CgroupRef>,
    ) -> Attempt<Result<Vec<Lock>, &'p CgroupRef>> {
        let mut locks = Vec::new();
        for cgroup in cgroups {
            let lock = Dir::open(self.root_of(cgroup)?, &cgroup.path).and_then(Dir::try_lock);
            match lock.map_err(|error| failure("lock", self.roots, cgroup, &error))? {
                Some(lock) => locks.push(lock),
                None => return Ok(Err(cgroup)),
            }
        }
        Ok(Ok(locks))
    }

    /// A lock may lie above a `--cgroup-root`.
    fn root_of(&self, lock: &CgroupRef) -> Attempt<&'a Root> {
        let root = self.roots.iter().find(|root| {
            root.hierarchy == lock.hierarchy
                && lock.path.is_within(&root.mount_root)
                && !root.is_copy
        });
        root.map_or_else(|| writable(self.roots, lock), Ok)
    }

    fn holder(&self, lock: &CgroupRef) -> LockHolder {
        let dir = self.root_of(lock).ok().and_then(|root| Dir::open(root, &lock.path).ok());
        let Some(pid) = dir.and_then(|dir| dir.lock_holder()) else { return LockHolder::Unknown };
        process::describe(pid)
            .map_or(LockHolder::ChildOf(pid), |found| LockHolder::Process(found.into()))
    }
}
