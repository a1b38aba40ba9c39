//! Serves `alloc`, `attach` and `release`, and releases a job when its owner dies.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Mutex as Turn, Notify, mpsc, watch};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use super::territory;
use crate::domain::action::Outcome;
use crate::domain::allocation::{
    Demand, FORMAT, Grant, JobId, Ledger, Phase, Record, Refusal, Usage,
};
use crate::domain::ids::{Pid, ProcessId, Uid};
use crate::execute::own::Home;
use crate::kernel::task::Handle;
use crate::kernel::{self, mounts, process, record, system};
use crate::node::Node;
use crate::serve::metrics::Metrics;

const MAX_RETRY_DELAY: Duration = Duration::from_mins(5);

pub struct Allocator {
    node: watch::Receiver<Arc<Node>>,
    home: Home,
    metrics: Arc<Metrics>,
    /// Tells the model of a job that could not be released.
    troubled: mpsc::Sender<JobId>,
    books: Mutex<Books>,
    freed: Notify,
    preparing: Mutex<()>,
}

struct Books {
    ledger: Ledger,
    jobs: BTreeMap<JobId, Arc<Job>>,
    /// The allocations under way: who asked for each, and a channel that calls it off.
    pending: BTreeMap<JobId, (Uid, mpsc::Sender<()>)>,
    /// Taken with the first job, so that a daemon that never allocates keeps no other from it.
    claim: Option<File>,
}

struct Job {
    id: JobId,
    /// Held for the length of each operation on the job. `None` once it has been released.
    record: Turn<Option<Record>>,
    uid: Uid,
    owner: Option<ProcessId>,
    released: Notify,
}

/// A job's entry in the ledger, which is withdrawn unless the allocation is seen through.
struct Booking<'a>(&'a Allocator, Option<&'a JobId>);

impl Drop for Booking<'_> {
    fn drop(&mut self) {
        self.1.inspect(|job| self.0.forget(job));
    }
}

impl Allocator {
    /// Takes over the jobs that an earlier daemon left.
    pub fn start(
        node: watch::Receiver<Arc<Node>>,
        metrics: Arc<Metrics>,
        troubled: mpsc::Sender<JobId>,
    ) -> Result<Arc<Self>> {
        ensure!(kernel::is_root(), "the daemon is not root");
        ensure!(record::is_visible()?, "the daemon lacks CAP_SYS_ADMIN, which jobs' records need");
        // Every owner would look dead.
        process::blindness().map_or(Ok(()), |reason| Err(anyhow!(reason)))?;
        let config = node.borrow().config.clone();
        let home =
            Home::find(mounts::discover(&config.cgroup_roots)?, !config.cgroup_roots.is_empty())?;
        let cores =
            system::cores(home.permitted_cpus().as_deref(), &config.allocator.reserved_cpus)?;
        let installed =
            || system::meminfo("MemTotal").map(|bytes| bytes >> 20).context("cannot read MemTotal");
        let ledger = Ledger::new(
            cores,
            config.allocator.capacity.map_or_else(installed, |size| Ok(size.0))?,
        );
        let (jobs, pending, claim) = Default::default();
        let books = Mutex::new(Books { ledger, jobs, pending, claim });
        let allocator = Arc::new(Self {
            node,
            home,
            metrics,
            troubled,
            books,
            freed: Notify::new(),
            preparing: Mutex::new(()),
        });
        if !allocator.home.jobs()?.is_empty() {
            allocator.take_charge()?;
        }
        allocator.publish();
        Ok(allocator)
    }

    fn node(&self) -> Arc<Node> {
        self.node.borrow().clone()
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn publish(&self) {
        self.metrics.publish_ledger(&self.books().ledger);
    }

    fn take_charge(self: &Arc<Self>) -> Result<()> {
        if self.books().claim.is_some() {
            return Ok(());
        }
        let claim = territory::claim_allocation(&self.home)?;
        for (id, record) in self.home.jobs()? {
            self.books().ledger.restore(id.clone(), record.grant.clone());
            self.admit(id, record);
        }
        self.books().claim = Some(claim);
        Ok(())
    }

    fn admit(self: &Arc<Self>, id: JobId, record: Record) {
        let (phase, owner, uid) = (record.phase, record.owner, record.uid);
        let job = Arc::new(Job {
            id: id.clone(),
            record: Turn::new(Some(record)),
            uid,
            owner,
            released: Notify::new(),
        });
        self.books().pending.remove(&id);
        self.books().jobs.insert(id, job.clone());
        let allocator = self.clone();
        tokio::spawn(async move {
            let reason = match phase {
                Phase::Preparing => "its allocation was cut short",
                Phase::Releasing { .. } => "its release was cut short",
                Phase::Held => tokio::select! {
                    () = death(owner) => "its owner has ended",
                    () = job.released.notified() => "it was released",
                },
            };
            let mut delay = Duration::from_secs(1);
            while allocator.end(&job, reason).await.is_err() {
                tokio::time::sleep(delay).await;
                delay = (delay * 2).min(MAX_RETRY_DELAY);
            }
        });
    }

    fn forget(&self, job: &JobId) {
        let mut books = self.books();
        books.ledger.release(job);
        books.jobs.remove(job);
        books.pending.remove(job);
        drop(books);
        self.publish();
        self.freed.notify_waiters();
    }

    /// A caller that stops waiting, by `hang_up`, leaves nothing behind.
    pub async fn allocate(
        self: &Arc<Self>,
        (job, demand, wait, resumed): (&JobId, Demand, bool, bool),
        (caller, owner): (Uid, Option<Pid>),
        hang_up: impl Future<Output = ()>,
    ) -> Result<Grant> {
        let owner = owner.map(|pid| identify(pid, caller)).transpose()?;
        self.take_charge()?;
        if resumed && let Some(grant) = self.earlier_grant(job, caller, owner).await {
            return Ok(grant);
        }
        ensure!(!self.books().ledger.knows(job), "there is already a job {job}");
        let (call_off, mut called_off) = mpsc::channel(1);
        self.books().pending.insert(job.clone(), (caller, call_off));
        let mut booking = Booking(self, Some(job));
        let grant = tokio::select! {
            grant = self.book(job, demand, wait) => grant?,
            () = hang_up => bail!("the caller left"),
            _ = called_off.recv() => bail!("job {job} was released while it waited"),
        };
        self.publish();
        self.freed.notify_waiters();

        let record =
            Record { format: FORMAT, phase: Phase::Held, uid: caller, owner, grant: grant.clone() };
        let (allocator, id, made) = (self.clone(), job.clone(), record.clone());
        spawn_blocking(move || allocator.create(&id, &made)).await??;
        booking.1 = None;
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
            let is_callers = |job: &Arc<Job>| (job.uid, job.owner) == (caller, owner);
            let job = self.books().jobs.get(id).cloned().filter(is_callers)?;
            if let Some(Record { phase: Phase::Held, grant, .. }) = &*job.record.lock().await {
                return Some(grant.clone());
            }
            freed.await;
        }
    }

    async fn book(&self, job: &JobId, demand: Demand, wait: bool) -> Result<Grant> {
        loop {
            let freed = self.freed.notified();
            let booked = self.books().ledger.book(job, demand);
            match booked {
                Ok(grant) => return Ok(grant),
                Err(Refusal::NotNow(_)) if wait => self.books().ledger.enqueue(job),
                Err(Refusal::NotNow(reason)) => bail!("{reason}; --wait would queue it"),
                Err(Refusal::Never(reason)) => bail!(reason),
            }
            freed.await;
        }
    }

    fn create(&self, job: &JobId, record: &Record) -> Result<()> {
        let node = self.node();
        let (config, grant) = (&node.config.allocator, &record.grant);
        let (unreserved, capacity) = {
            let ledger = &self.books().ledger;
            (ledger.cpus().collect::<std::collections::BTreeSet<_>>(), ledger.mebibytes)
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
        node.executor
            .check_audit_log()
            .inspect_err(|_| self.metrics.publish_audit_failures(node.executor.audit_failures()))?;
        self.preparing
            .lock()
            .map_err(|_| anyhow!("an earlier allocation panicked"))
            .and_then(|_turn| self.home.prepare(&needed))?;
        self.home.create(job, record, cpus.as_deref(), memory)
    }

    fn job(self: &Arc<Self>, id: &JobId, caller: Uid) -> Result<Option<Arc<Job>>> {
        self.take_charge()?;
        let job = self.books().jobs.get(id).cloned();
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
        spawn_blocking(move || allocator.home.attach(&id, task)).await?
    }

    /// `None` if there is no such job, which makes a second release harmless.
    /// With an `owner`, a later job of the same name does not count.
    pub async fn release(
        self: &Arc<Self>,
        id: &JobId,
        (caller, owner): (Uid, Option<Pid>),
    ) -> Result<Option<Usage>> {
        let pending = self.books().pending.get(id).filter(|_| owner.is_none()).cloned();
        if let Some((uid, call_off)) = pending {
            authorise(id, uid, caller)?;
            // If that comes too late, there is a job once the allocation is over.
            call_off.try_send(()).ok();
            call_off.closed().await;
        }
        let is_meant = |job: &Arc<Job>| owner.is_none() || owner == job.owner.map(|own| own.pid);
        let Some(job) = self.job(id, caller)?.filter(is_meant) else { return Ok(None) };
        let result = self.end(&job, "it was released").await;
        // Its watcher leaves, or goes on trying.
        job.released.notify_one();
        result
    }

    async fn end(self: &Arc<Self>, job: &Job, reason: &'static str) -> Result<Option<Usage>> {
        let mut turn = job.record.lock().await;
        let Some(record) = turn.as_mut() else { return Ok(None) };
        if !matches!(record.phase, Phase::Releasing { .. }) {
            record.phase = Phase::Releasing { since: kernel::now() };
        }
        let (allocator, id, record) = (self.clone(), job.id.clone(), record.clone());
        let release = move || {
            // It may never have had that cgroup. If it has, a restart will then finish the release.
            allocator.home.store(&id, &record).ok();
            allocator.node().executor.release(&allocator.home, &id, reason)
        };
        let (action, attempt) = spawn_blocking(release).await?;
        let outcome = attempt.as_ref().err().unwrap_or(&Outcome::Done);
        self.metrics.count_action(&action, outcome);
        let message = action.describe(outcome);
        let Ok(usage) = attempt else {
            warn!("{message}");
            self.troubled.send(job.id.clone()).await.ok();
            bail!(message);
        };
        info!("{message}");
        *turn = None;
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
async fn death(owner: Option<ProcessId>) {
    let Some(owner) = owner else { return std::future::pending().await };
    loop {
        #[expect(deprecated, reason = "its successor is unsafe, and a Handle owns its descriptor")]
        let handle = Handle::open(owner.pid)
            .and_then(|handle| AsyncFd::with_interest(handle, Interest::READABLE));
        if process::has_ended(owner) {
            return;
        }
        match handle {
            Ok(handle) if handle.readable().await.is_ok() => return,
            _ => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
}
