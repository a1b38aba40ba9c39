//! Holds a scheduler's locks for a few milliseconds at a time, and checks a job's liveness inside
//! them. Every launch on the node waits while we hold them.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::sleep;

use super::hold::{GAP, Hold, wait_for_gap};
use super::shutdown::Shutdown;
use super::{Attempt, writable};
use crate::domain::action::Subject;
use crate::domain::epilog::Epilog;
use crate::domain::evidence::Tree;
use crate::domain::ids::{CgroupId, Pid, ProcessId, Time, Uid};
use crate::domain::job::JobKey;
use crate::domain::layout::{LockId, Locking, Role};
use crate::domain::outcome::{Busy, Effect, LockHolder, Outcome, Refusal};
use crate::domain::processes::ProcessTable;
use crate::domain::roots::{CgroupRef, Root, Roots};
use crate::domain::scheduler::Schedulers;
use crate::domain::supervisors::{Doubt, Liveness, Supervisors};
use crate::domain::text::Printable;
use crate::domain::user_jobs::UserCheck;
use crate::kernel::dir::Dir;
use crate::kernel::file_lock::{self, Flock};
use crate::kernel::opener::Opener;
use crate::kernel::visibility::hidden_processes;
use crate::kernel::{now, process};
use crate::scheduler::Registry;
use crate::scheduler::supervisors::SupervisorCache;

const TRIES: u32 = 25;

/// What must be locked, and what must be true of a job, for an action to go on.
pub struct Preconditions {
    locks: BTreeSet<LockId>,
    job: Expected,
    /// The number of the last hold in which they were met.
    met_in: Cell<Option<u64>>,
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
    fn new(locks: BTreeSet<LockId>, job: Expected) -> Self {
        Self { locks, job, met_in: Cell::default() }
    }

    pub fn ended(schedulers: &Schedulers, subject: &Subject) -> Self {
        let cgroups = subject.cgroups().into_iter();
        let job = match subject {
            Subject::Job { key, trees, .. } => Expected::Ended(key.clone(), trees.clone()),
            Subject::Parent { .. } | Subject::ReclaimTarget { .. } | Subject::User { .. } => {
                Expected::Nothing
            }
        };
        Self::new(cgroups.filter_map(|(cgroup, _)| lock_of(schedulers, cgroup)).collect(), job)
    }

    pub fn supervised(
        schedulers: &Schedulers,
        job: &JobKey,
        cgroup: &CgroupRef,
        supervisor: ProcessId,
    ) -> Self {
        let locks = lock_of(schedulers, cgroup).into_iter().collect();
        Self::new(locks, Expected::Supervised(job.clone(), supervisor))
    }

    /// For an action on no cgroup. In a slot, `supervisor` is the one that the job had.
    pub fn job_ended(job: &JobKey, supervisor: Option<ProcessId>) -> Self {
        let job = match supervisor {
            Some(own) => Expected::Replaced(job.clone(), own),
            None => Expected::Ended(job.clone(), Vec::new()),
        };
        Self::new(BTreeSet::new(), job)
    }

    pub fn released() -> Self {
        Self::new(BTreeSet::new(), Expected::Released)
    }

    pub fn and_locks_of(
        mut self,
        schedulers: &Schedulers,
        cgroups: &[(CgroupRef, CgroupId)],
    ) -> Self {
        self.locks.extend(cgroups.iter().filter_map(|(cgroup, _)| lock_of(schedulers, cgroup)));
        self
    }

    pub fn locks(&self) -> &BTreeSet<LockId> {
        &self.locks
    }
}

fn lock_of(schedulers: &Schedulers, cgroup: &CgroupRef) -> Option<LockId> {
    let (scheduler, lock) = match schedulers.classify(&cgroup.path)? {
        Role::Job(dir) => (dir.key.scheduler, dir.lock),
        Role::JobParent { scheduler, lock } => (scheduler, Locking::Directory(lock)),
        Role::Base(_) => return None,
    };
    let lock = lock.map(|path| CgroupRef { hierarchy: cgroup.hierarchy, path });
    (lock != Locking::Nothing).then_some((scheduler, lock))
}

pub struct Guard<'a> {
    pub roots: &'a Roots,
    pub registry: &'a Registry,
    pub shutdown: &'a Shutdown,
    pub cache: SupervisorCache,
    pub opener: Opener<'a>,
    /// Set if the action rests on this, in place of a grace period and a controller's word.
    pub epilog: Option<&'a Epilog>,
    /// What the present action has changed so far.
    pub effect: Effect,
    /// Exiting processes that have been found in a `cgroup.procs`.
    pub located_exiting: BTreeSet<Pid>,
    supervisors: Supervisors,
    hold: Option<Hold>,
    /// Locks that we have already waited for in vain.
    contended: BTreeMap<LockId, Outcome>,
}

impl<'a> Guard<'a> {
    pub fn new(roots: &'a Roots, registry: &'a Arc<Registry>, shutdown: &'a Shutdown) -> Self {
        let (effect, located_exiting, supervisors, hold, contended) = Default::default();
        let mut cache = SupervisorCache::new(registry);
        cache.notes_exits = !roots.iter().all(Root::is_unified);
        Self {
            roots,
            registry,
            shutdown,
            cache,
            opener: Opener::new(roots),
            epilog: None,
            effect,
            located_exiting,
            supervisors,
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
            let hidden = hidden_processes().map(Doubt::ProcessesHidden);
            return hidden.map_or(Ok(()), |doubt| Err(Refusal::Unknown(doubt).into()));
        }
        if self.hold_expired()
            || self.hold.as_ref().is_some_and(|hold| hold.ids != preconditions.locks)
        {
            self.take(preconditions)?;
        }
        // A hold has one reading of the supervisors, so it has one verdict on each job.
        let hold = self.hold.as_ref().map(|hold| hold.number);
        if hold.is_some() && preconditions.met_in.get() == hold {
            return Ok(self.check_epilog()?);
        }
        self.check(preconditions, &self.supervisors)?;
        preconditions.met_in.set(hold);
        Ok(())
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
        self.check_epilog()?;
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
                let others = self.epilog.map(|epilog| supervisors.without(epilog));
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

    /// `unlisted` is when the controllers were asked, if they then listed no job of the user.
    pub fn check_user_has_no_job(
        &self,
        table: &ProcessTable,
        user: Uid,
        unlisted: Option<Time>,
        except: Option<&JobKey>,
    ) -> Result<(), Refusal> {
        let check = UserCheck {
            user,
            except,
            is_schedulers: &|scheduler, uid| self.registry.cgroup_owners(scheduler).contains(&uid),
            predates_answer: &|id| unlisted.is_some_and(|at| process::age(id) > now().since(at)),
        };
        check.run(table)
    }

    fn check_epilog(&self) -> Result<(), Refusal> {
        let is_over = |Epilog { until, proof, .. }: &Epilog| {
            now() > *until || proof.runner.into_iter().chain([proof.caller]).any(process::has_ended)
        };
        if self.epilog.is_some_and(is_over) { Err(Refusal::EpilogOver) } else { Ok(()) }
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

    /// The number of the present hold, if that has a lock.
    pub fn locked_hold(&self) -> Option<u64> {
        self.hold.as_ref().filter(|hold| !hold.ids.is_empty()).map(|hold| hold.number)
    }

    pub fn leave(&mut self) {
        self.hold = None;
    }

    /// The latest reading. Outside a hold, it is at most a second old.
    pub fn supervisors(&mut self) -> &Supervisors {
        if !self.cache.is_recent() && self.hold.is_none() {
            self.supervisors = self.cache.read_all();
        }
        &self.supervisors
    }

    /// Starts from another task's full reading, unless it has to know which tasks have begun to exit.
    pub fn reuse_reading(&mut self) {
        if self.cache.notes_exits {
            return;
        }
        self.cache.adopt_latest();
        if self.cache.is_recent() {
            self.supervisors = self.cache.update();
        }
    }

    fn take(&mut self, preconditions: &Preconditions) -> Attempt {
        self.leave();
        self.supervisors();
        for _ in 0..TRIES {
            if !preconditions.locks.is_empty() {
                wait_for_gap();
                // Listing /proc is slow on a crowded node. Done now, it is repeated inside the lock
                // only if a process starts in between, or if it fails here.
                self.cache.relist().ok();
            }
            let (locks, locked) = (self.lock(&preconditions.locks)?, now());
            let holders = || preconditions.locks.iter().map(|(scheduler, _)| *scheduler);
            let may_list = |one| holders().all(|holder| holder == one);
            let Some(supervisors) = self.cache.try_update(may_list) else {
                // Some title cannot be read at once. Wait for it without the lock.
                drop(locks);
                self.cache.update();
                continue;
            };
            self.supervisors = supervisors;
            self.hold = Some(Hold::new(preconditions.locks.clone(), locks, locked));
            return Ok(());
        }
        Err(Busy::SlowProc.into())
    }

    fn lock(&mut self, ids: &BTreeSet<LockId>) -> Attempt<Vec<Flock>> {
        if let Some(outcome) = ids.iter().find_map(|id| self.contended.get(id)) {
            return Err(outcome.clone());
        }
        let mut tries = 1;
        loop {
            match self.try_all(ids)? {
                Ok(locks) => return Ok(locks),
                Err(taken) if tries == TRIES => {
                    let (file, path) = self.open(taken)?;
                    let (lock, holder) = (taken.clone(), holder(&file));
                    let outcome = Outcome::Busy(Busy::Locked { lock, path, holder });
                    self.contended.insert(taken.clone(), outcome.clone());
                    return Err(outcome);
                }
                Err(_) => tries += 1,
            }
            sleep(GAP);
        }
    }

    /// All of the locks, or none and the one that was taken.
    fn try_all<'p>(&self, ids: &'p BTreeSet<LockId>) -> Attempt<Result<Vec<Flock>, &'p LockId>> {
        let mut locks = Vec::new();
        if !ids.is_empty() {
            wait_for_gap();
        }
        for id in ids {
            let (file, path) = self.open(id)?;
            match Flock::try_take(file).map_err(|error| Outcome::failed("lock", path, error))? {
                Some(lock) => locks.push(lock),
                None => return Ok(Err(id)),
            }
        }
        Ok(Ok(locks))
    }

    /// Also gives its path, for messages.
    fn open(&self, (scheduler, lock): &LockId) -> Attempt<(Arc<OwnedFd>, String)> {
        let (opened, path): (io::Result<Arc<OwnedFd>>, _) = match lock {
            Locking::Directory(cgroup) => {
                let dir = Dir::open(self.root_of(cgroup)?, &cgroup.path);
                (dir.map(Into::into), self.roots.show(cgroup))
            }
            Locking::File(name) => {
                let file = self.registry.driver(*scheduler).lock_file(name);
                let file =
                    file.map_err(|error| Outcome::failed("find", name, format!("{error:#}")))?;
                let path = Printable(file.as_os_str().as_encoded_bytes()).to_string();
                (file_lock::open(&file).map(|file| Arc::new(file.into())), path)
            }
            Locking::Nothing | Locking::Unknown => return Err(Refusal::UnknownLock.into()),
        };
        Ok((opened.map_err(|error| Outcome::failed("lock", &path, error))?, path))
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
}

fn holder(lock: &OwnedFd) -> LockHolder {
    let Some(pid) = Flock::holder(lock) else { return LockHolder::Unknown };
    process::describe(pid)
        .map_or(LockHolder::ChildOf(pid), |found| LockHolder::Process(found.into()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::domain::ids::HierarchyId;
    use crate::testing;

    /// Gives a guard, another, and preconditions with a lock on a temporary directory.
    fn with_guards(test: impl FnOnce([Guard; 2], Preconditions)) {
        let scratch = tempfile::tempdir().unwrap();
        let (mount_point, device) =
            (scratch.path().into(), scratch.path().metadata().unwrap().dev());
        let root = Root { mount_point, device, ..testing::root(HierarchyId::UNIFIED) };
        let (registry, shutdown) = (Arc::new(testing::registry()), Shutdown::default());
        let lock =
            (registry.named("slurm").unwrap(), Locking::Directory(root.cgroup(root.top.clone())));
        let roots = Roots::new(vec![root]);
        let guards = [(); 2].map(|()| Guard::new(&roots, &registry, &shutdown));
        test(guards, Preconditions::new([lock].into(), Expected::Nothing));
    }

    #[test]
    fn a_hold_with_no_lock_vouches_for_no_cgroup() {
        with_guards(|[mut guard, _], locked| {
            guard.enter(&locked).unwrap();
            assert!(guard.locked_hold().is_some());
            guard.enter(&Preconditions::new(BTreeSet::new(), Expected::Nothing)).unwrap();
            assert_eq!(guard.locked_hold(), None);
        });
    }

    /// A guest is so slow that the next hold would come later than that anyway.
    #[test]
    fn no_task_takes_the_lock_within_the_gap_after_a_hold() {
        with_guards(|[mut first, mut second], wanted| {
            for _ in 0..10 {
                first.enter(&wanted).unwrap();
                let held = now();
                first.leave();
                second.probe(&wanted).unwrap();
                assert!(now().since(held) >= GAP);
            }
        });
    }
}
