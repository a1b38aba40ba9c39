//! Holds a scheduler's locks for a few milliseconds at a time, and checks a job's liveness inside
//! them. Every launch on the node waits while we hold them.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use super::hold::{GAP, Hold, Locks, wait_for_gap};
use super::shutdown::Shutdown;
use super::{Attempt, writable};
use crate::domain::action::{Action, Operation, Purge, Subject};
use crate::domain::epilog::Epilog;

use crate::domain::ids::{Pid, ProcessId};
use crate::domain::job::JobKey;
use crate::domain::layout::{LockId, Locking, Role};
use crate::domain::outcome::{Busy, Effect, LockHolder, Outcome, Refusal};
use crate::domain::proof::job_end::check_epilog;
use crate::domain::roots::{CgroupRef, Root, Roots};
use crate::domain::scheduler::Schedulers;
use crate::domain::supervisors::{Doubt, Supervisors};
use crate::domain::text::Printable;

use crate::kernel::dir::Dir;
use crate::kernel::file_lock::{self, Flock};
use crate::kernel::opener::Opener;
use crate::kernel::visibility::hidden_processes;
use crate::kernel::{now, process};
use crate::scheduler::supervisors::SupervisorCache;
use crate::scheduler::{LifeCheck, Registry};

const TRIES: u32 = 25;
/// One of our own holds lasts this long only if it is blocked in the kernel.
const MAX_WAIT_FOR_OURSELVES: Duration = Duration::from_secs(5);

/// What must be locked, and what must be true of a job, for an action to go on.
pub struct Preconditions<'a> {
    locks: BTreeSet<LockId>,
    job: Expected<'a>,
    /// The call that the action stops with.
    epilog: Option<&'a Epilog>,
    /// The number of the last hold in which the preconditions were met.
    met_in: Cell<Option<u64>>,
}

enum Expected<'a> {
    /// The action concerns no job.
    Nothing,
    NoLife(LifeCheck<'a>),
    Supervised(&'a JobKey, ProcessId),
    /// Our own allocator has ended the job, and lets nothing bring it back.
    Released,
}

impl<'a> Preconditions<'a> {
    fn new(locks: BTreeSet<LockId>, job: Expected<'a>) -> Self {
        Self { locks, job, epilog: None, met_in: Cell::default() }
    }

    /// For an action on what an ended job has left. It locks each cgroup that the action names.
    pub fn ended(schedulers: &Schedulers, action: &'a Action) -> Self {
        let (subject, epilog) = (action.subject(), action.epilog.as_deref());
        // Files may go while their slot has a later job. Nothing is killed until it has no supervisor.
        let own_supervisor = match &action.operation {
            Operation::Purge(Purge { job, .. }) => job.instance.supervisor,
            _ => None,
        };
        let job = match subject {
            Subject::Job { key, id, trees } => {
                Expected::NoLife(LifeCheck { job: key, id, own_supervisor, trees, epilog })
            }
            Subject::Parent { .. } | Subject::ReclaimTarget { .. } | Subject::User { .. } => {
                Expected::Nothing
            }
        };
        let mut cgroups = subject.cgroups();
        if let Operation::RemoveRecreated { .. } = action.operation {
            cgroups.extend(action.cgroups());
        }
        let locks =
            cgroups.into_iter().filter_map(|(cgroup, _)| lock_of(schedulers, cgroup)).collect();
        Self { epilog, ..Self::new(locks, job) }
    }

    pub fn supervised(
        schedulers: &Schedulers,
        job: &'a JobKey,
        cgroup: &CgroupRef,
        supervisor: ProcessId,
    ) -> Self {
        Self::new(
            lock_of(schedulers, cgroup).into_iter().collect(),
            Expected::Supervised(job, supervisor),
        )
    }

    pub fn released() -> Self {
        Self::new(BTreeSet::new(), Expected::Released)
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
    /// What the present action has changed so far.
    pub effect: Effect,
    /// Exiting processes that have been found in a `cgroup.procs`.
    pub located_exiting: BTreeSet<Pid>,
    supervisors: Supervisors,
    hold: Option<Hold>,
    /// The locks that a probe has found free.
    free: BTreeSet<LockId>,
    /// The locks that we have already waited for in vain.
    contended: BTreeMap<LockId, Outcome>,
}

impl<'a> Guard<'a> {
    pub fn new(roots: &'a Roots, registry: &'a Arc<Registry>, shutdown: &'a Shutdown) -> Self {
        let mut cache = SupervisorCache::new(registry);
        cache.notes_exits = !roots.iter().all(Root::is_unified);
        Self {
            roots,
            registry,
            shutdown,
            cache,
            opener: Opener::new(roots),
            effect: Effect::default(),
            located_exiting: BTreeSet::new(),
            supervisors: Supervisors::default(),
            hold: None,
            free: BTreeSet::new(),
            contended: BTreeMap::new(),
        }
    }

    /// Goes on from what an earlier guard has read of `/proc`, as that guard itself would have.
    pub fn take_over(&mut self, mut cache: SupervisorCache) {
        if cache.notes_exits == self.cache.notes_exits {
            self.supervisors = if cache.is_recent() { cache.update() } else { cache.read_all() };
            self.cache = cache;
        }
    }

    /// Finds out whether the locks can be had, so that no intent is recorded in vain. It tries each lock
    /// once for all the actions of a batch.
    pub fn probe(&mut self, preconditions: &Preconditions) -> Attempt {
        let locks = &preconditions.locks;
        if !locks.is_subset(&self.free) {
            self.leave();
            self.lock(locks)?;
            self.free.extend(locks.iter().cloned());
        }
        Ok(())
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
            let epilog = preconditions.epilog;
            return Ok(epilog.map_or(Ok(()), |it| check_epilog(it, process::has_ended, now()))?);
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
        match preconditions.job {
            Expected::Nothing | Expected::Released => Ok(()),
            Expected::NoLife(check) => self.registry.check_no_life(check, self.roots, supervisors),
            Expected::Supervised(job, wanted) => {
                let is_alive = supervisors.all_of(job).iter().any(|found| found.process == wanted);
                if is_alive { Ok(()) } else { Err(Refusal::SupervisorGone) }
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
        self.hold = None;
    }

    /// The latest reading. Outside a hold, it is at most a second old.
    pub fn supervisors(&mut self) -> &Supervisors {
        if !self.cache.is_recent() && self.hold.is_none() {
            self.supervisors = self.cache.read_all();
        }
        &self.supervisors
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

    /// Waits a short time for another process, and longer for our own other tasks, which take turns.
    fn lock(&mut self, ids: &BTreeSet<LockId>) -> Attempt<Locks> {
        if let Some(outcome) = ids.iter().find_map(|id| self.contended.get(id)) {
            return Err(outcome.clone());
        }
        let (began, mut tries) = (now(), 0);
        loop {
            let taken = match self.try_all(ids)? {
                Ok(locks) => return Ok(locks),
                Err(taken) => taken,
            };
            if !Locks::may_be_ours() || now().since(began) > MAX_WAIT_FOR_OURSELVES {
                tries += 1;
            }
            if tries == TRIES {
                let (file, path) = self.open(taken)?;
                let outcome = Outcome::Busy(Busy::Locked {
                    lock: taken.clone(),
                    path,
                    holder: holder(&file),
                });
                self.free.remove(taken);
                self.contended.insert(taken.clone(), outcome.clone());
                return Err(outcome);
            }
            sleep(GAP);
        }
    }

    /// Gives all of the locks, or none and the one that was taken.
    fn try_all<'p>(&self, ids: &'p BTreeSet<LockId>) -> Attempt<Result<Locks, &'p LockId>> {
        let mut locks = Locks::default();
        if !ids.is_empty() {
            wait_for_gap();
        }
        for id in ids {
            let (file, path) = self.open(id)?;
            match Flock::try_take(file).map_err(|error| Outcome::failed("lock", path, error))? {
                Some(lock) => locks.add(lock),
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

    /// A guest is so slow that the next hold would come later than that anyway.
    #[test]
    fn no_task_takes_the_lock_within_the_gap_after_a_hold() {
        with_guards(|[mut first, mut second], wanted| {
            for _ in 0..10 {
                first.enter(&wanted).unwrap();
                let held = now();
                first.leave();
                second.lock(&wanted.locks).unwrap();
                assert!(now().since(held) >= GAP);
            }
        });
    }

    #[test]
    fn a_task_waits_out_a_long_hold_of_ours() {
        with_guards(|[mut first, mut second], wanted| {
            let held = first.lock(&wanted.locks).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(move || {
                    sleep(GAP * TRIES * 10);
                    drop(held);
                });
                assert!(second.probe(&wanted).is_ok());
            });
        });
    }

    #[test]
    fn a_later_starter_in_the_slot_keeps_orphans_alive_and_lets_files_go() {
        use crate::domain::action::{EndedJob, OrphanKill};
        use crate::domain::descent::JobInstance;
        use crate::domain::ids::{Time, Uid};
        use crate::domain::path::CgroupPath;
        use crate::domain::proof::job_end::{Silence, prove_end};
        use crate::domain::supervisors::Supervisor;

        let (registry, roots, shutdown) =
            (Arc::new(crate::testing::registry()), Roots::default(), Shutdown::default());
        let slot = registry.job_of(&CgroupPath::new("/htcondor/_x_slot1@h")).unwrap().key;
        let [earlier, later] = [1, 2].map(|start_ticks| ProcessId { pid: Pid(9), start_ticks });
        let silence = Silence { since: Time(Duration::ZERO), last_seen: now() };
        let job = EndedJob {
            instance: JobInstance { job: slot.clone(), supervisor: Some(earlier) },
            id: "1.0".to_owned(),
            user: Uid(1000),
            proof: prove_end(slot.scheduler, silence, Duration::ZERO, None).unwrap(),
            user_unlisted: None,
        };
        let kill = Operation::KillOrphans(OrphanKill { job: job.clone(), lineages: [].into() });
        let purge = Operation::Purge(Purge { job, creators: [].into() });
        let actions = [kill, purge].map(|operation| Action::new(operation, ""));
        let guard = Guard::new(&roots, &registry, &shutdown);
        let allowed = |supervisors: &Supervisors| {
            actions.each_ref().map(|action| {
                guard.check(&Preconditions::ended(&registry, action), supervisors).is_ok()
            })
        };
        let mut supervisors = Supervisors::default();
        assert_eq!(allowed(&supervisors), [true, true]);
        supervisors.add(slot, Supervisor { process: later, title: None });
        assert_eq!(allowed(&supervisors), [false, true]);
    }
}
