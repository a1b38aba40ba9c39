//! The only code that changes anything. It records its evidence, checks it again, and then acts.

pub mod audit;
mod config;
pub mod guard;
mod hold;
pub mod kill;
mod kill_processes;
pub mod migrate;
mod purge;
mod reattach;
mod reclaim;
pub mod remove;
mod shutdown;

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use self::audit::{Audit, AuditRecord};
pub use self::config::KillConfig;
use self::guard::{Guard, Preconditions};
use self::kill::{KillProof, Killer};
use self::kill_processes::ProcessKiller;
use self::reattach::Reattacher;
use self::reclaim::Reclaimer;
pub use self::reclaim::{has_records as has_reclaim_records, left_raised};
use self::shutdown::InFlight;
pub use self::shutdown::Shutdown;
use crate::domain::action::{Action, ActionKind, Repair, Subject};
use crate::domain::epilog::Epilog;
use crate::domain::ids::CgroupId;
use crate::domain::outcome::{ActionResult, Busy, Failure, Outcome, Refusal};
use crate::domain::roots::{CgroupRef, Root, Roots};
use crate::kernel::dir::Dir;
use crate::kernel::ebpf::LendPrograms;
use crate::kernel::opener::{Opener, Parent};
use crate::kernel::{OrGone, is_busy, now};
use crate::observe::process_table::ProcessReader;
use crate::scheduler::Registry;

/// Removals whose intents go to the audit log in one write.
const BATCH: usize = 32;
/// Their results are written after the last of them, or sooner once they have waited this long.
const RESULT_DELAY: Duration = Duration::from_millis(100);

/// `Err` holds the reason to stop, which is never [`Outcome::Done`].
pub type Attempt<T = ()> = Result<T, Outcome>;

#[derive(Clone)]
pub struct Executor {
    /// The dry-run switch: whatever is not in here is only reported.
    enforce: BTreeSet<Repair>,
    pub kill: KillConfig,
    pub registry: Arc<Registry>,
    audit: Audit,
    pub shutdown: Arc<Shutdown>,
    epilog: Option<Epilog>,
}

impl Executor {
    pub fn new(
        enforce: BTreeSet<Repair>,
        kill: KillConfig,
        registry: Arc<Registry>,
        audit_log: &Path,
    ) -> Self {
        let (audit, shutdown) = (Audit::new(audit_log), Arc::default());
        Self { enforce, kill, registry, audit, shutdown, epilog: None }
    }

    /// One whose actions stop when the epilog does.
    pub fn for_epilog(&self, epilog: &Epilog) -> Self {
        Self { epilog: Some(epilog.clone()), ..self.clone() }
    }

    /// Takes over the counts and the actions under way, after a reload.
    pub fn inherit_from(&mut self, earlier: &Self) {
        self.audit.count_failures_with(&earlier.audit);
        self.shutdown = earlier.shutdown.clone();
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

    /// One hold of a lock serves as many jobs as fit into it.
    pub fn remove(&self, roots: &Roots, actions: Vec<Action>) -> Vec<ActionResult> {
        let (mut guard, mut results) = (self.guard(roots), Vec::new());
        guard.reuse_reading();
        let mut actions = actions.into_iter().peekable();
        while actions.peek().is_some() {
            let (mut batch, mut free) = (Vec::new(), BTreeSet::new());
            for action in actions.by_ref().take(BATCH) {
                let preconditions = Preconditions::ended(&self.registry, &action.subject);
                let admitted = self.check_enforced(&action).and_then(|()| {
                    if !preconditions.locks().is_subset(&free) {
                        guard.probe(&preconditions)?;
                        free.extend(preconditions.locks().iter().cloned());
                    }
                    Ok(())
                });
                match admitted {
                    Ok(()) => batch.push((action, preconditions)),
                    Err(outcome) => results.push(ActionResult::unchanged(action, outcome)),
                }
            }
            if !batch.is_empty() {
                results.extend(self.remove_batch(&mut guard, batch));
            }
        }
        results
    }

    fn remove_batch(
        &self,
        guard: &mut Guard,
        actions: Vec<(Action, Preconditions)>,
    ) -> Vec<ActionResult> {
        let intent = |(action, _): &(Action, _)| {
            let mut intent = AuditRecord::intent(action, guard.roots);
            intent.reclaim = matches!(action.kind, ActionKind::Remove { .. })
                && self.enforce.contains(&Repair::Reclaim);
            intent
        };
        let records: Vec<_> = actions.iter().map(intent).collect();
        let _in_flight = match self.announce(&records) {
            Ok(in_flight) => in_flight,
            Err(outcome) => {
                let untried = |(action, _)| ActionResult::unchanged(action, outcome.clone());
                return actions.into_iter().map(untried).collect();
            }
        };
        let (mut results, mut unwritten, mut written) = (Vec::new(), Vec::new(), now());
        let last = actions.len() - 1;
        for (index, ((action, preconditions), mut record)) in
            actions.into_iter().zip(records).enumerate()
        {
            let attempt = match &action.kind {
                ActionKind::RemoveRecreated(made) => {
                    remove::remove_recreated(guard, &action.subject, made)
                }
                _ => remove::remove(guard, &preconditions, &action.subject, record.reclaim),
            };
            let result = conclude(action, attempt, guard);
            record.conclude(&result.outcome);
            unwritten.push(record);
            results.push(result);
            if index == last || now() >= written + RESULT_DELAY {
                guard.leave();
                self.record_results(&std::mem::take(&mut unwritten));
                written = now();
            }
        }
        results
    }

    pub fn kill(&self, roots: &Roots, action: Action) -> ActionResult {
        let mut guard = self.guard(roots);
        let mut attempt = || {
            let ActionKind::Kill { proof_expires } = action.kind else {
                return Err(Refusal::WrongKind.into());
            };
            if action.is_enforced(&self.enforce) {
                guard.probe(&Preconditions::ended(&self.registry, &action.subject))?;
            }
            let proof = KillProof::Ended { expires: proof_expires };
            let mut killer = Killer::prepare(&mut guard, &self.kill, &action.subject, proof)?;
            let mut intent = AuditRecord::intent(&action, roots);
            intent.processes = killer.victims();
            self.audited(&action, intent, |result| {
                let attempt = killer.kill().and_then(|()| killer.confirm());
                result.processes = killer.signalled();
                attempt
            })
        };
        let attempt = attempt();
        conclude(action, attempt, &mut guard)
    }

    pub fn kill_processes(
        &self,
        roots: &Roots,
        reader: ProcessReader,
        action: Action,
    ) -> ActionResult {
        let mut guard = self.guard(roots);
        let attempt = ProcessKiller::prepare(&mut guard, reader, &action).and_then(|mut killer| {
            let mut intent = AuditRecord::intent(&action, roots);
            intent.processes = killer.victims();
            self.audited(&action, intent, |result| {
                let attempt = killer.kill();
                result.processes = killer.killed();
                attempt.and_then(|()| killer.confirm(&self.kill))
            })
        });
        conclude(action, attempt, &mut guard)
    }

    pub fn reattach(&self, roots: &Roots, action: Action) -> ActionResult {
        let ActionKind::Reattach { supervisor, moves, limits } = &action.kind else {
            return ActionResult::unchanged(action, Refusal::WrongKind.into());
        };
        let mut guard = self.guard(roots);
        let mut reattacher = Reattacher {
            guard: &mut guard,

            subject: &action.subject,
            supervisor: *supervisor,
            recorded: limits,
            reported: None,
            moved: BTreeSet::new(),
        };
        let mut intent = AuditRecord::intent(&action, roots);
        intent.processes = moves.iter().map(|task| task.process.clone()).collect();
        intent.processes.dedup();
        let attempt = self.audited(&action, intent, |result| {
            let attempt = reattacher.run(moves);
            result.processes.retain(|task| reattacher.moved.contains(&task.id));
            attempt
        });
        conclude(action, attempt, &mut guard)
    }

    pub fn reclaim(
        &self,
        roots: &Roots,
        action: &Action,
        programs: &LendPrograms,
        progress: &dyn Fn(u64),
    ) -> Outcome {
        let attempt = || {
            let (ActionKind::Reclaim { ended, .. }, Some(top)) =
                (&action.kind, OpenCgroup::open_all(roots, &action.subject)?.pop())
            else {
                return Err(Refusal::Gone.into());
            };
            let reclaimer = Reclaimer::prepare(top, roots, &self.registry, ended, programs)?;
            let mut intent = AuditRecord::intent(action, roots);
            intent.method = Some(reclaimer.method());
            self.audited(action, intent, |_| reclaimer.run(&self.shutdown, programs, progress))
        };
        attempt().err().unwrap_or(Outcome::Done)
    }

    pub fn guard<'a>(&'a self, roots: &'a Roots) -> Guard<'a> {
        let mut guard = Guard::new(roots, &self.registry, &self.shutdown);
        guard.epilog = self.epilog.as_ref();
        guard
    }

    fn check_enforced(&self, action: &Action) -> Attempt {
        action.is_enforced(&self.enforce).then_some(()).ok_or(Outcome::DryRun)
    }

    /// Does the work if it is enforced and its intent can be recorded, and records its result.
    pub fn audited(
        &self,
        action: &Action,
        record: AuditRecord,
        work: impl FnOnce(&mut AuditRecord) -> Attempt,
    ) -> Attempt {
        self.check_enforced(action)?;
        let mut records = [record];
        let _in_flight = self.announce(&records)?;
        let attempt = work(&mut records[0]);
        records[0].conclude(attempt.as_ref().err().unwrap_or(&Outcome::Done));
        self.record_results(&records);
        attempt
    }

    fn announce(&self, records: &[AuditRecord]) -> Attempt<InFlight<'_>> {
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

fn conclude(action: Action, attempt: Attempt, guard: &mut Guard) -> ActionResult {
    let outcome = attempt.err().unwrap_or(Outcome::Done);
    ActionResult { action, outcome, effect: std::mem::take(&mut guard.effect) }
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

    fn open_all(roots: &'a Roots, subject: &'a Subject) -> Attempt<Vec<Self>> {
        Self::open_with(&mut Opener::new(roots), subject)
    }

    fn open_with<'r: 'a>(opener: &mut Opener<'r>, subject: &'a Subject) -> Attempt<Vec<Self>> {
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
