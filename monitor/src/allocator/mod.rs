//! Our own jobs. Serves `alloc`, `attach` and `release`, and releases a job when its owner dies.

mod attach;
mod config;
mod create;
mod driver;
mod ledger;
mod limits;
mod own_report;
mod record;
mod release;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::sync::{Mutex as AsyncMutex, Notify, mpsc};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

pub use self::config::AllocatorConfig;
pub use self::driver::AllocatorDriver;
use self::ledger::{Ledger, LedgerDevice};
use self::record::{FORMAT, Phase, Record};
use self::release::Release;
use self::tree::JobTree;
use crate::domain::action::Action;
use crate::domain::allocation::{Grant, JobId, ResourceRequest, Usage};
use crate::domain::ids::{Pid, ProcessId, Uid};
use crate::domain::outcome::Outcome;
use crate::domain::report::Report;
use crate::domain::roots::Roots;
use crate::execute::Executor;
use crate::kernel::task::Handle;
use crate::kernel::visibility::hidden_processes;
use crate::kernel::{self, devices, instance_lock, process, system};

const MAX_RETRY_DELAY: Duration = Duration::from_mins(5);

/// Gives the settings in force, which a reload can change.
pub type Settings = Box<dyn Fn() -> (AllocatorConfig, Arc<Executor>) + Send + Sync>;
pub type Observer = Box<dyn Fn(Notice) + Send + Sync>;

/// What the rest of the daemon may want to know.
pub enum Notice<'a> {
    /// CPUs and MiB, and how many requests wait for them.
    Ledger {
        allocated: (usize, u64),
        free: (usize, u64),
        queued: usize,
    },
    Release(&'a Action, &'a Outcome),
    AuditFailed,
}

pub struct Allocator {
    settings: Settings,
    observer: Observer,
    tree: JobTree,
    state: Mutex<State>,
    freed: Notify,
    preparing: Mutex<()>,
}

struct State {
    ledger: Ledger,
    jobs: BTreeMap<JobId, Arc<Job>>,
    /// The allocations under way: who asked for each, and a channel that calls it off.
    pending: BTreeMap<JobId, (Uid, mpsc::Sender<()>)>,
    /// Jobs with no process left, which keep their resources until their cgroups have gone. Their
    /// callers may have been answered, so a request that needs those waits for them.
    finishing: BTreeSet<JobId>,
    /// Taken with the first job, so that a daemon that never allocates keeps no other from it.
    claim: Option<File>,
}

struct Job {
    id: JobId,
    /// Held for the length of each operation on the job. `None` once it has been released.
    record: AsyncMutex<Option<Record>>,
    uid: Uid,
    owner: Option<ProcessId>,
    /// An earlier daemon was still making it, and may not have recorded whose it is.
    cut_short: bool,
    released: Notify,
}

/// A job's entry in the ledger, which is withdrawn unless the allocation is seen through.
struct Reservation<'a>(&'a Allocator, Option<&'a JobId>);

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.1.inspect(|job| self.0.forget(job));
    }
}

impl Allocator {
    /// Takes over the jobs that an earlier daemon left.
    pub fn start(
        roots: Roots,
        confined: bool,
        settings: Settings,
        observer: Observer,
    ) -> Result<Arc<Self>> {
        ensure!(kernel::is_root(), "the daemon is not root");
        ensure!(
            system::has_sys_admin()?,
            "the daemon lacks CAP_SYS_ADMIN, which jobs' records need"
        );
        // Every owner would look dead.
        hidden_processes().map_or(Ok(()), |reason| Err(anyhow!(reason)))?;
        let (config, executor) = settings();
        let scheduler =
            executor.registry.named(driver::RULES.name).context("it is not registered")?;
        let tree = JobTree::find(scheduler, roots, confined, !config.devices.is_empty())?;
        let cores = system::cores(tree.permitted_cpus().as_deref(), &config.reserved_cpus)?;
        let installed =
            || system::meminfo("MemTotal").map(|bytes| bytes >> 20).context("cannot read MemTotal");
        let mut ledger =
            Ledger::new(cores, config.capacity.map_or_else(installed, |size| Ok(size.0))?);
        let device = |path: &PathBuf| LedgerDevice {
            path: path.clone(),
            is_gpu: devices::is_gpu(path),
            numa_node: devices::numa_node(path),
        };
        ledger.devices = config.devices.iter().map(device).collect();
        let (jobs, pending, finishing, claim) = Default::default();
        let state = Mutex::new(State { ledger, jobs, pending, finishing, claim });
        let allocator = Arc::new(Self {
            settings,
            observer,
            tree,
            state,
            freed: Notify::new(),
            preparing: Mutex::new(()),
        });
        if !allocator.tree.jobs()?.is_empty() {
            allocator.take_lock()?;
        }
        allocator.publish();
        Ok(allocator)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn publish(&self) {
        let ledger = &self.state().ledger;
        let (allocated, free, queued) = (ledger.allocated(), ledger.free(), ledger.queued());
        (self.observer)(Notice::Ledger { allocated, free, queued });
    }

    fn take_lock(self: &Arc<Self>) -> Result<()> {
        if self.state().claim.is_some() {
            return Ok(());
        }
        let claim = instance_lock::for_allocating(&self.tree.roots)?;
        for (id, record) in self.tree.jobs()? {
            self.state().ledger.restore(id.clone(), record.grant.clone());
            self.admit(id, record);
        }
        self.state().claim = Some(claim);
        Ok(())
    }

    /// A failure can name any user's job, so only root is told its cause.
    fn take_lock_for(self: &Arc<Self>, caller: Uid) -> Result<()> {
        match self.take_lock() {
            Err(error) if caller != Uid::ROOT => {
                warn!("cannot take over the allocator's jobs: {error:#}");
                bail!("the daemon cannot take over the allocator's jobs, and its log says why")
            }
            result => result,
        }
    }

    /// The part of a report that `user` may see as a member of the allocator's group.
    pub fn keep_to_allocations_of(&self, user: Uid, report: Report) -> Report {
        let own = (self.state().jobs.values())
            .filter(|job| job.uid == user)
            .map(|job| job.id.to_string())
            .collect();
        own_report::keep_to_jobs(&own, report)
    }

    fn admit(self: &Arc<Self>, id: JobId, record: Record) {
        let (phase, owner, uid) = (record.phase, record.owner, record.uid);
        let job = Arc::new(Job {
            id: id.clone(),
            record: AsyncMutex::new(Some(record)),
            uid,
            owner,
            cut_short: phase == Phase::Preparing,
            released: Notify::new(),
        });
        self.state().pending.remove(&id);
        self.state().jobs.insert(id, job.clone());
        let allocator = self.clone();
        tokio::spawn(async move {
            let reason = match phase {
                Phase::Preparing => "its allocation was cut short",
                Phase::Releasing { .. } => "its release was cut short",
                Phase::Held => tokio::select! {
                    () = owner_exit(owner) => "its owner has ended",
                    () = job.released.notified() => "it was released",
                },
            };
            let mut delay = Duration::from_secs(1);
            while allocator.end(&job, reason, None).await.is_err() {
                tokio::time::sleep(delay).await;
                delay = (delay * 2).min(MAX_RETRY_DELAY);
            }
        });
    }

    fn forget(&self, job: &JobId) {
        let mut state = self.state();
        state.ledger.release(job);
        state.jobs.remove(job);
        state.pending.remove(job);
        state.finishing.remove(job);
        drop(state);
        self.publish();
        self.freed.notify_waiters();
    }

    /// A caller that stops waiting, by `hang_up`, leaves nothing behind.
    pub async fn allocate(
        self: &Arc<Self>,
        (job, demand, wait, resumed): (&JobId, ResourceRequest, bool, bool),
        (caller, owner): (Uid, Option<Pid>),
        hang_up: impl Future<Output = ()>,
    ) -> Result<Grant> {
        let owner = owner.map(|pid| identify(pid, caller)).transpose()?;
        self.take_lock_for(caller)?;
        if resumed && let Some(grant) = self.earlier_grant(job, caller, owner).await {
            return Ok(grant);
        }
        self.wait_while_finishing(&[job.clone()].into()).await;
        // A request that waits for a finishing job is not in the ledger yet.
        let is_taken = |state: &State| state.ledger.knows(job) || state.pending.contains_key(job);
        ensure!(!is_taken(&self.state()), "there is already a job {job}");
        let (call_off, mut called_off) = mpsc::channel(1);
        self.state().pending.insert(job.clone(), (caller, call_off));
        let mut reservation = Reservation(self, Some(job));
        let grant = tokio::select! {
            grant = self.book(job, &demand, wait) => grant?,
            () = hang_up => bail!("the caller left"),
            _ = called_off.recv() => bail!("job {job} was released while it waited"),
        };
        self.publish();
        self.freed.notify_waiters();

        let record =
            Record { format: FORMAT, phase: Phase::Held, uid: caller, owner, grant: grant.clone() };
        let (allocator, id, made) = (self.clone(), job.clone(), record.clone());
        spawn_blocking(move || allocator.create(&id, &made)).await??;
        reservation.1 = None;
        self.admit(job.clone(), record);
        Ok(grant)
    }

    /// What an earlier daemon granted this caller and did not live to tell. If that daemon was
    /// still making the job, this waits until its remains have gone.
    async fn earlier_grant(
        &self,
        id: &JobId,
        caller: Uid,
        owner: Option<ProcessId>,
    ) -> Option<Grant> {
        loop {
            let freed = self.freed.notified();
            let may_be_callers =
                |job: &Arc<Job>| job.cut_short || (job.uid, job.owner) == (caller, owner);
            let job = self.state().jobs.get(id).cloned().filter(may_be_callers)?;
            if let Some(Record { phase: Phase::Held, grant, .. }) = &*job.record.lock().await {
                return Some(grant.clone());
            }
            freed.await;
        }
    }

    async fn book(&self, job: &JobId, demand: &ResourceRequest, wait: bool) -> Result<Grant> {
        let mut finishing = self.state().finishing.clone();
        loop {
            let freed = self.freed.notified();
            let booked = self.state().ledger.book(job, demand);
            match booked {
                Ok(grant) => return Ok(grant),
                Err(refusal) if !refusal.is_temporary() => bail!("{refusal}"),
                Err(_) if wait => {
                    if self.state().ledger.enqueue(job) {
                        self.publish();
                    }
                }
                Err(refusal) if finishing.is_empty() => bail!("{refusal}; --wait would queue it"),
                Err(_) => {
                    self.wait_while_finishing(&std::mem::take(&mut finishing)).await;
                    continue;
                }
            }
            freed.await;
        }
    }

    async fn wait_while_finishing(&self, jobs: &BTreeSet<JobId>) {
        loop {
            let freed = self.freed.notified();
            if self.state().finishing.is_disjoint(jobs) {
                return;
            }
            freed.await;
        }
    }

    fn create(&self, job: &JobId, record: &Record) -> Result<()> {
        let ((config, executor), grant) = ((self.settings)(), &record.grant);
        let (unreserved, capacity) = {
            let ledger = &self.state().ledger;
            (ledger.cpus().collect::<BTreeSet<_>>(), ledger.mebibytes)
        };
        let shared = (!config.reserved_cpus.is_empty()).then(|| Vec::from_iter(unreserved));
        let cpus = Some(grant.cpus.clone()).filter(|cpus| !cpus.is_empty()).or(shared);
        let memory = config
            .memory
            .limits(grant.mebibytes, capacity)
            .filter(|limits| grant.mebibytes > 0 || limits.hard < capacity << 20);
        let needs =
            [("cpuset", cpus.is_some()), ("memory", memory.is_some()), ("pids", grant.pids > 0)];
        let needed: Vec<_> = needs
            .into_iter()
            .filter_map(|(controller, needed)| needed.then_some(controller))
            .collect();
        executor.check_audit_log().inspect_err(|_| (self.observer)(Notice::AuditFailed))?;
        self.preparing
            .lock()
            .map_err(|_| anyhow!("an earlier allocation panicked"))
            .and_then(|_turn| self.tree.prepare(&needed))?;
        self.tree.create(job, record, cpus.as_deref(), memory, &config.devices)
    }

    fn job(self: &Arc<Self>, id: &JobId, caller: Uid) -> Result<Option<Arc<Job>>> {
        self.take_lock_for(caller)?;
        let job = self.state().jobs.get(id).cloned();
        job.iter().try_for_each(|job| authorise(id, job.uid, caller))?;
        Ok(job)
    }

    pub async fn attach(self: &Arc<Self>, id: &JobId, pid: Pid, caller: Uid) -> Result<()> {
        let job = self.job(id, caller)?.with_context(|| format!("there is no job {id}"))?;
        let task = identify(pid, caller)?;
        let record = job.record.lock().await;
        ensure!(
            record.as_ref().is_some_and(|record| record.phase == Phase::Held),
            "job {id} has been released"
        );
        let (allocator, id) = (self.clone(), id.clone());
        spawn_blocking(move || allocator.tree.attach(&(allocator.settings)().1.registry, &id, task))
            .await?
    }

    /// `None` if there is no such job, which makes a release idempotent.
    /// With an `owner`, a later job of the same name does not count.
    pub async fn release(
        self: &Arc<Self>,
        id: &JobId,
        (caller, owner): (Uid, Option<Pid>),
        once_empty: bool,
    ) -> Result<Option<Usage>> {
        let pending = self.state().pending.get(id).filter(|_| owner.is_none()).cloned();
        if let Some((uid, call_off)) = pending {
            authorise(id, uid, caller)?;
            // If that comes too late, there is a job once the allocation is over.
            call_off.try_send(()).ok();
            call_off.closed().await;
        }
        let is_meant = |job: &Arc<Job>| owner.is_none() || owner == job.owner.map(|own| own.pid);
        let Some(job) = self.job(id, caller)?.filter(is_meant) else { return Ok(None) };
        let (allocator, (emptied, mut usage)) = (self.clone(), mpsc::channel(1));
        let ending = tokio::spawn(async move {
            let result = allocator.end(&job, "it was released", Some(emptied)).await;
            // Its watcher leaves, or goes on trying.
            job.released.notify_one();
            result
        });
        tokio::select! {
            Some(usage) = usage.recv(), if once_empty => Ok(Some(usage)),
            result = ending => result?,
        }
    }

    async fn end(
        self: &Arc<Self>,
        job: &Job,
        reason: &'static str,
        emptied: Option<mpsc::Sender<Usage>>,
    ) -> Result<Option<Usage>> {
        let mut record_lock = job.record.lock().await;
        let Some(record) = record_lock.as_mut() else { return Ok(None) };
        if !matches!(record.phase, Phase::Releasing { .. }) {
            record.phase = Phase::Releasing { since: kernel::now() };
        }
        let (allocator, id, record) = (self.clone(), job.id.clone(), record.clone());
        let release = move || {
            // It may never have had that cgroup. If it has, a restart will then finish the release.
            allocator.tree.store(&id, &record).ok();
            let (_, executor) = (allocator.settings)();
            let on_empty = &|usage: &Usage| {
                allocator.state().finishing.insert(id.clone());
                // The caller may have left.
                emptied.as_ref().map(|emptied| emptied.try_send(*usage));
            };
            Release { executor: &executor, tree: &allocator.tree, job: &id, on_empty }.run(reason)
        };
        let give_up = || {
            self.state().finishing.remove(&job.id);
            self.freed.notify_waiters();
        };
        let (action, attempt) = spawn_blocking(release).await.inspect_err(|_| give_up())?;
        let outcome = attempt.as_ref().err().unwrap_or(&Outcome::Done);
        (self.observer)(Notice::Release(&action, outcome));
        let message = action.describe(outcome);
        let Ok(usage) = attempt else {
            warn!("{message}");
            give_up();
            bail!(message);
        };
        info!("{message}");
        *record_lock = None;
        self.forget(&job.id);
        Ok(Some(usage))
    }
}

fn authorise(job: &JobId, user: Uid, caller: Uid) -> Result<()> {
    ensure!(caller == Uid::ROOT || caller == user, "job {job} is another user's");
    Ok(())
}

/// A caller who is not root may name only their own processes.
fn identify(pid: Pid, caller: Uid) -> Result<ProcessId> {
    let found = process::describe(pid).with_context(|| format!("there is no process {pid}"))?;
    ensure!(caller == Uid::ROOT || caller == found.uid, "process {pid} is another user's");
    Ok(found.id)
}

/// Never, for a job with no owner. A failure to watch the owner is not its death.
async fn owner_exit(owner: Option<ProcessId>) {
    let Some(owner) = owner else { return std::future::pending().await };
    loop {
        let handle = Handle::open(owner.pid);
        if process::has_ended(owner) {
            return;
        }
        if let Ok(handle) = handle
            && handle.exit().await.is_ok()
        {
            return;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
