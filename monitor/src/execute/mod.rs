//! The only code that changes anything. It records its evidence, checks it again, and then acts.

mod audit;
mod guard;
mod kill;
mod migrate;
pub mod own;
mod reattach;
mod reclaim;
mod remove;
mod shutdown;

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use self::audit::{Audit, Record};
use self::guard::{Guard, Terms};
use self::kill::Killer;
use self::reattach::Reattacher;
use self::reclaim::Reclaimer;
pub use self::reclaim::left_raised;
use self::shutdown::InFlight;
pub use self::shutdown::Shutdown;
use crate::config::Config;
use crate::domain::action::{Action, ActionResult, Deed, Outcome, Repair, Subject};
use crate::domain::ids::{CgroupId, Uid};
use crate::domain::roots::{Place, Root, Roots};
use crate::kernel::dir::Dir;
use crate::kernel::{is_busy, now};

/// Removals whose intents go to the audit log in one write.
const BATCH: usize = 32;
/// Their results are written after the last of them, or sooner once they have waited this long.
const RESULT_DELAY: Duration = Duration::from_millis(100);

/// `Err` holds the reason to stop, which is never [`Outcome::Done`].
pub type Attempt<T = ()> = Result<T, Outcome>;

pub struct Executor {
    /// Its `enforce` is the dry-run switch: whatever is not in there is only reported.
    config: Config,
    trusted: BTreeSet<Uid>,
    audit: Audit,
    pub shutdown: Arc<Shutdown>,
}

impl Executor {
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            trusted: config.trusted(),
            audit: Audit::new(&config.audit_log),
            shutdown: Arc::default(),
        }
    }

    pub fn reconfigured(&self, config: &Config) -> Self {
        let audit = self.audit.moved_to(&config.audit_log);
        Self { audit, shutdown: self.shutdown.clone(), ..Self::new(config) }
    }

    pub fn audit_failures(&self) -> u64 {
        self.audit.failures()
    }

    /// Fails now if no action could be audited later.
    pub fn check_audit_log(&self) -> anyhow::Result<()> {
        self.audit.append(&[])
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
        let mut actions = actions.into_iter().peekable();
        while actions.peek().is_some() {
            let (mut batch, mut free) = (Vec::new(), BTreeSet::new());
            for action in actions.by_ref().take(BATCH) {
                let terms = Terms::of(&action.subject);
                let admitted = self.check_enforced(&action).and_then(|()| {
                    if !terms.locks().is_subset(&free) {
                        guard.probe(&terms)?;
                        free.extend(terms.locks().iter().cloned());
                    }
                    Ok(())
                });
                match admitted {
                    Ok(()) => batch.push(action),
                    Err(outcome) => results.push(ActionResult::unchanged(action, outcome)),
                }
            }
            if !batch.is_empty() {
                results.extend(self.remove_batch(&mut guard, batch));
            }
        }
        results
    }

    fn remove_batch(&self, guard: &mut Guard, actions: Vec<Action>) -> Vec<ActionResult> {
        let intent = |action: &Action| {
            let mut intent = Record::intent(action, guard.roots);
            intent.reclaim = matches!(action.deed, Deed::Remove { .. })
                && self.config.enforce.contains(&Repair::Reclaim);
            intent
        };
        let records: Vec<_> = actions.iter().map(intent).collect();
        let _in_flight = match self.announce(&records) {
            Ok(in_flight) => in_flight,
            Err(outcome) => {
                let untried = |action| ActionResult::unchanged(action, outcome.clone());
                return actions.into_iter().map(untried).collect();
            }
        };
        let (mut results, mut unwritten, mut written) = (Vec::new(), Vec::new(), now());
        let last = actions.len() - 1;
        for (index, (action, mut record)) in actions.into_iter().zip(records).enumerate() {
            let attempt = match &action.deed {
                Deed::RemoveRecreated(made) => {
                    remove::remove_recreated(guard, &action.subject, made)
                }
                _ => remove::remove(guard, &action.subject, record.reclaim),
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
            if action.is_enforced(&self.config.enforce) {
                guard.probe(&Terms::of(&action.subject))?;
            }
            let mut killer = Killer::prepare(&mut guard, &self.config.kill, &action)?;
            let mut intent = Record::intent(&action, roots);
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

    pub fn reattach(&self, roots: &Roots, action: Action) -> ActionResult {
        let Deed::Reattach { supervisor, moves, limits } = &action.deed else {
            return ActionResult::unchanged(
                action,
                Outcome::Refused("there is nothing to move".into()),
            );
        };
        let mut guard = self.guard(roots);
        let mut reattacher = Reattacher {
            guard: &mut guard,
            htcondor: &self.config.htcondor,
            subject: &action.subject,
            supervisor: *supervisor,
            recorded: limits,
            moved: BTreeSet::new(),
        };
        let mut intent = Record::intent(&action, roots);
        intent.processes = moves.iter().map(|task| task.process.clone()).collect();
        intent.processes.dedup();
        let attempt = self.audited(&action, intent, |result| {
            let attempt = reattacher.run(moves);
            result.processes.retain(|task| reattacher.moved.contains(&task.id));
            attempt
        });
        conclude(action, attempt, &mut guard)
    }

    pub fn reclaim(&self, roots: &Roots, action: &Action, progress: &dyn Fn(u64)) -> Outcome {
        let attempt = || {
            let (Deed::Reclaim { ended, .. }, Some(top)) =
                (&action.deed, Top::open_all(roots, &action.subject)?.pop())
            else {
                return Err(Outcome::Refused("it has gone".to_owned()));
            };
            let reclaimer = Reclaimer::prepare(top, roots, &self.trusted, ended)?;
            self.audited(action, Record::intent(action, roots), |_| {
                reclaimer.run(&self.shutdown, progress)
            })
        };
        attempt().err().unwrap_or(Outcome::Done)
    }

    fn guard<'a>(&'a self, roots: &'a Roots) -> Guard<'a> {
        Guard::new(roots, &self.trusted, &self.shutdown)
    }

    fn check_enforced(&self, action: &Action) -> Attempt {
        action.is_enforced(&self.config.enforce).then_some(()).ok_or(Outcome::DryRun)
    }

    /// Does the work if it is enforced and its intent can be recorded, and records its result.
    fn audited(
        &self,
        action: &Action,
        record: Record,
        work: impl FnOnce(&mut Record) -> Attempt,
    ) -> Attempt {
        self.check_enforced(action)?;
        let mut records = [record];
        let _in_flight = self.announce(&records)?;
        let attempt = work(&mut records[0]);
        records[0].conclude(attempt.as_ref().err().unwrap_or(&Outcome::Done));
        self.record_results(&records);
        attempt
    }

    fn announce(&self, records: &[Record]) -> Attempt<InFlight<'_>> {
        let in_flight = self.shutdown.begin_action()?;
        self.audit.append(records).map_err(|error| Outcome::Failed(format!("{error:#}")))?;
        Ok(in_flight)
    }

    fn record_results(&self, records: &[Record]) {
        if let Err(error) = self.audit.append(records) {
            tracing::error!("{error:#}");
        }
    }
}

fn conclude(action: Action, attempt: Attempt, guard: &mut Guard) -> ActionResult {
    let outcome = attempt.err().unwrap_or(Outcome::Done);
    ActionResult { action, outcome, effect: std::mem::take(&mut guard.effect) }
}

/// One of the cgroups that an action names, found again and held open.
struct Top<'a> {
    root: &'a Root,
    place: &'a Place,
    dir: Dir,
}

impl<'a> Top<'a> {
    /// `None` if it has gone.
    fn open(roots: &'a Roots, place: &'a Place, id: CgroupId) -> Attempt<Option<Self>> {
        let root = writable(roots, place)?;
        let found = crate::kernel::OrGone::or_gone(Dir::open(root, &place.path));
        match found.map_err(|error| failure("open", roots, place, &error))? {
            Some(dir) if dir.id != id => {
                Err(Outcome::Refused(format!("{} was made anew", roots.show(place))))
            }
            found => Ok(found.map(|dir| Self { root, place, dir })),
        }
    }

    fn open_all(roots: &'a Roots, subject: &'a Subject) -> Attempt<Vec<Self>> {
        let open = |(place, id)| Self::open(roots, place, id).transpose();
        subject.cgroups().into_iter().filter_map(open).collect()
    }
}

fn writable<'a>(roots: &'a Roots, place: &Place) -> Attempt<&'a Root> {
    let refusal = || Outcome::Refused(format!("{} is not in a cgroup root", roots.show(place)));
    roots.of(place).filter(|root| !root.is_copy).ok_or_else(refusal)
}

fn failure(operation: &str, roots: &Roots, place: &Place, error: &io::Error) -> Outcome {
    let message = format!("cannot {operation} {}: {error}", roots.show(place));
    if is_busy(error) { Outcome::Busy(message) } else { Outcome::Failed(message) }
}
