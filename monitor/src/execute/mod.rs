//! The only code that changes anything. It records its evidence, checks it again, and then acts.

pub mod audit;
mod config;
mod exits;
pub mod guard;
mod hold;
pub mod kill;
mod kill_processes;
pub mod migrate;
mod purge;
mod purge_user;
mod reattach;
mod reclaim;
pub mod remove;
mod shutdown;
mod targets;
#[cfg(test)]
mod toy;

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use self::audit::{Audit, AuditRecord};
pub use self::config::KillConfig;
use self::guard::Guard;
use self::kill::StrayKill;
use self::kill_processes::Victims;
use self::purge_user::Bins;
pub use self::reclaim::{has_records as has_reclaim_records, left_raised};
use self::shutdown::InFlight;
pub use self::shutdown::Shutdown;
use crate::domain::action::{Action, ActionResult, Operation, Repair, Subject};
use crate::domain::ids::CgroupId;
use crate::domain::leftovers::by_user::Category;
use crate::domain::outcome::{Busy, Effect, Failure, Outcome, Refusal};
use crate::domain::roots::{CgroupRef, Root, Roots};
use crate::kernel::dir::Dir;
use crate::kernel::ebpf::LendPrograms;
use crate::kernel::opener::{Opener, Parent};
use crate::kernel::{OrGone, is_busy};
use crate::observe::leftovers::LeftoverReader;
use crate::observe::process_table::ProcessReader;
use crate::observe::user_leftovers::UserReader;
use crate::scheduler::Registry;
use crate::scheduler::supervisors::SupervisorCache;

/// `Err` holds the reason to stop, which is never [`Outcome::Done`].
pub type Attempt<T = ()> = Result<T, Outcome>;

/// Gives each repair the readers that its last check needs.
pub struct Readers<'a> {
    pub processes: &'a dyn Fn() -> ProcessReader<'a>,
    pub leftovers: &'a dyn Fn() -> anyhow::Result<LeftoverReader<'a>>,
    pub users: &'a dyn Fn() -> anyhow::Result<UserReader<'a>>,
    pub programs: &'a LendPrograms<'a>,
}

pub struct Executor {
    /// The dry-run switch: whatever is not in here is only reported.
    enforce: BTreeSet<Repair>,
    pub kill: KillConfig,
    pub registry: Arc<Registry>,
    audit: Audit,
    pub shutdown: Arc<Shutdown>,
    bins: Arc<Bins>,
    /// What the last task has read of `/proc`. The next one takes it, and so reads little on a crowded node.
    idle_cache: Mutex<Option<SupervisorCache>>,
}

impl Executor {
    pub fn new(
        enforce: BTreeSet<Repair>,
        kill: KillConfig,
        registry: Arc<Registry>,
        audit_log: &Path,
    ) -> Self {
        let (audit, shutdown) = (Audit::new(audit_log), Arc::default());
        Self {
            enforce,
            kill,
            registry,
            audit,
            shutdown,
            bins: Arc::default(),
            idle_cache: Mutex::default(),
        }
    }

    /// Takes over the counts and the actions under way, after a reload.
    pub fn inherit_from(&mut self, earlier: &Self) {
        self.audit.count_failures_with(&earlier.audit);
        self.shutdown = earlier.shutdown.clone();
        self.bins = earlier.bins.clone();
    }

    pub fn audit_failures(&self) -> u64 {
        self.audit.failures()
    }

    /// Fails now if no action could be audited later.
    pub fn check_audit_log(&self) -> anyhow::Result<()> {
        self.audit.append(&[]).map_err(anyhow::Error::msg)
    }

    /// Undoes what a crash left half done, whether it was ours or that of a `reclaim` command.
    pub fn recover(&self, roots: &Roots) -> anyhow::Result<()> {
        let restored = anyhow::Context::context(
            reclaim::recover(roots),
            "cannot restore memory.min after a reclaim that was cut short",
        )?;
        if restored > 0 {
            tracing::info!(
                "restored {restored} memory.min values after a reclaim that was cut short"
            );
        }
        Ok(())
    }

    /// Carries out the actions, and gives a result for each. Removals and kills are done in batches, which
    /// share their readings of `/proc` and their holds of a lock.
    pub fn act(&self, roots: &Roots, readers: &Readers, actions: &[Action]) -> Vec<ActionResult> {
        let (mut guard, mut results) = (self.guard(roots), Vec::new());
        let idle_cache = || self.idle_cache.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = idle_cache().take();
        if let Some(cache) = earlier {
            guard.take_over(cache);
        }
        let (mut removals, mut kills, mut process_kills) = (Vec::new(), Vec::new(), Vec::new());
        for action in actions {
            let attempt = match &action.operation {
                Operation::Remove { .. }
                | Operation::RemoveRecreated { .. }
                | Operation::RemoveParent { .. } => {
                    removals.push(action);
                    continue;
                }
                Operation::Kill { job, proof } => {
                    kills.push(StrayKill { action, job, proof: *proof });
                    continue;
                }
                Operation::KillOrphans(kill) => {
                    process_kills.push((action, Victims::Orphans(kill)));
                    continue;
                }
                Operation::KillOutside(kill) => {
                    process_kills.push((action, Victims::Outside(kill)));
                    continue;
                }
                Operation::KillContainers(kill) => {
                    process_kills.push((action, Victims::Containers(kill)));
                    continue;
                }
                Operation::PurgeIpc(purge) => {
                    self.purge_user(&mut guard, readers, action, Category::Ipc, purge)
                }
                Operation::PurgeScratch(purge) => {
                    self.purge_user(&mut guard, readers, action, Category::Scratch, purge)
                }
                Operation::Purge(purge) => self.purge(&mut guard, readers, action, purge),
                Operation::Reattach(reattachment) => {
                    self.reattach(&mut guard, action, reattachment)
                }
                Operation::Reclaim(reclaim) => {
                    self.reclaim(roots, action, reclaim, readers.programs, &|_| ())
                }
                #[cfg(test)]
                Operation::Toy(_) => self.toy(&mut guard, action),
                Operation::Release(job) => {
                    Err(Outcome::failed("release", &job.key, "only the allocator can"))
                }
            };
            guard.leave();
            results.push(conclude(action, attempt, std::mem::take(&mut guard.effect)));
        }
        results.extend(self.remove_all(&mut guard, &removals));
        results.extend(self.kill_strays(&mut guard, &kills));
        results.extend(self.kill_processes(&mut guard, readers, &process_kills));
        *idle_cache() = Some(guard.cache).filter(SupervisorCache::is_recent);
        results
    }

    pub fn guard<'a>(&'a self, roots: &'a Roots) -> Guard<'a> {
        Guard::new(roots, &self.registry, &self.shutdown)
    }

    fn check_enforced(&self, action: &Action) -> Attempt {
        if action.is_enforced(&self.enforce) { Ok(()) } else { Err(Outcome::DryRun) }
    }

    /// Does the work if the action is enforced and its intent can be recorded, and records its result.
    pub fn audited(
        &self,
        action: &Action,
        intent: AuditRecord,
        work: impl FnOnce(&mut AuditRecord) -> Attempt,
    ) -> Attempt {
        let mut announced = self.announce(action, intent)?;
        let attempt = work(&mut announced.record);
        announced.record_result(&attempt);
        attempt
    }

    /// Fails unless the action is enforced, and its intent has been recorded.
    fn announce(&self, action: &Action, intent: AuditRecord) -> Attempt<Announced<'_>> {
        self.check_enforced(action)?;
        let _in_flight = self.record_intents(std::slice::from_ref(&intent))?;
        Ok(Announced { executor: self, record: intent, _in_flight })
    }

    fn record_intents(&self, records: &[AuditRecord]) -> Attempt<InFlight<'_>> {
        let in_flight = self.shutdown.begin_action()?;
        self.audit.append(records).map_err(Outcome::Failed)?;
        Ok(in_flight)
    }

    fn record_results(&self, records: &[AuditRecord]) {
        if let Err(error) = self.audit.append(records) {
            tracing::error!("{error}");
        }
    }
}

/// An action whose intent is in the audit log, and whose result is not yet.
struct Announced<'a> {
    executor: &'a Executor,
    record: AuditRecord,
    _in_flight: InFlight<'a>,
}

impl Announced<'_> {
    fn record_result(mut self, attempt: &Attempt) {
        self.record.conclude(attempt.as_ref().err().unwrap_or(&Outcome::Done));
        self.executor.record_results(std::slice::from_ref(&self.record));
    }
}

fn conclude(action: &Action, attempt: Attempt, effect: Effect) -> ActionResult {
    ActionResult { action: action.clone(), outcome: attempt.err().unwrap_or(Outcome::Done), effect }
}

/// One of the cgroups that an action names, found again and held open.
struct OpenCgroup<'a> {
    root: &'a Root,
    cgroup: &'a CgroupRef,
    dir: Dir,
    parent: Parent,
}

impl<'a> OpenCgroup<'a> {
    /// `None` if it has gone.
    fn open<'r: 'a>(
        opener: &mut Opener<'r>,
        cgroup: &'a CgroupRef,
        id: CgroupId,
    ) -> Attempt<Option<Self>> {
        let roots = opener.roots;
        let root = writable(roots, cgroup)?;
        let found = opener.open(root, &cgroup.path).or_gone();
        match found.map_err(|error| failure("open", roots, cgroup, &error))? {
            Some((dir, _)) if dir.id != id => Err(Refusal::Recreated(roots.show(cgroup)).into()),
            found => Ok(found.map(|(dir, parent)| Self { root, cgroup, dir, parent })),
        }
    }

    fn open_all(roots: &'a Roots, subject: Subject<'a>) -> Attempt<Vec<Self>> {
        Self::open_with(&mut Opener::new(roots), subject)
    }

    fn open_with<'r: 'a>(opener: &mut Opener<'r>, subject: Subject<'a>) -> Attempt<Vec<Self>> {
        let open = |(cgroup, id)| Self::open(opener, cgroup, id).transpose();
        subject.cgroups().into_iter().filter_map(open).collect()
    }
}

fn writable<'a>(roots: &'a Roots, cgroup: &CgroupRef) -> Attempt<&'a Root> {
    let refusal = || Refusal::OutsideRoots(roots.show(cgroup)).into();
    roots.of(cgroup).filter(|root| !root.is_copy).ok_or_else(refusal)
}

fn failure(
    operation: &'static str,
    roots: &Roots,
    cgroup: &CgroupRef,
    error: &io::Error,
) -> Outcome {
    let failure = Failure { operation, object: roots.show(cgroup), error: error.to_string() };
    if is_busy(error) { Busy::Kernel(failure).into() } else { Outcome::Failed(failure) }
}
