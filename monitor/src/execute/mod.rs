//! The only code that changes anything. It records its evidence, checks it again, and then acts.

mod audit;
mod guard;
mod kill;
pub mod own;
mod reattach;
mod reclaim;
mod remove;

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use self::audit::{Audit, Record};
use self::guard::Guard;
use self::kill::Killer;
use self::reattach::Reattacher;
use self::reclaim::Reclaimer;
use crate::config::Config;
use crate::domain::action::{Action, Deed, Outcome, Repair, Subject};
use crate::domain::ids::{CgroupId, Uid};
use crate::domain::roots::{Place, Root, Roots};
use crate::kernel::dir::Dir;
use crate::kernel::is_busy;

/// `Err` holds the reason to stop, which is never [`Outcome::Done`].
pub type Attempt<T = ()> = Result<T, Outcome>;

pub struct Executor {
    /// Its `enforce` is the dry-run switch: whatever is not in there is only reported.
    config: Config,
    trusted: BTreeSet<Uid>,
    audit: Audit,
    stopping: Arc<AtomicBool>,
}

impl Executor {
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            trusted: config.trusted(),
            audit: Audit::new(&config.audit_log),
            stopping: Arc::default(),
        }
    }

    pub fn reconfigured(&self, config: &Config) -> Self {
        let audit = self.audit.moved_to(&config.audit_log);
        Self { audit, stopping: self.stopping.clone(), ..Self::new(config) }
    }

    pub fn audit_failures(&self) -> u64 {
        self.audit.failures()
    }

    /// Fails now if no action could be audited later.
    pub fn check_audit_log(&self) -> anyhow::Result<()> {
        self.audit.append(&[])
    }

    /// Undoes what a crash left half done.
    pub fn recover(&self, roots: &Roots) -> anyhow::Result<()> {
        anyhow::Context::context(
            reclaim::recover(roots),
            "cannot restore memory.min after an earlier crash",
        )
    }

    /// Makes a reclaim that is under way end after its present step.
    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Relaxed);
    }

    pub fn stop_on_signals(&self) -> io::Result<()> {
        let register =
            |signal| signal_hook::flag::register(signal, self.stopping.clone()).map(drop);
        [libc::SIGINT, libc::SIGTERM, libc::SIGHUP].into_iter().try_for_each(register)
    }

    /// One hold of a lock serves as many jobs as fit into it.
    pub fn remove(&self, roots: &Roots, actions: Vec<Action>) -> Vec<(Action, Outcome)> {
        let (enforced, mut results): (Vec<_>, Vec<_>) = (actions.into_iter())
            .map(|action| (action, Outcome::DryRun))
            .partition(|(action, _)| action.is_enforced(&self.config.enforce));
        if enforced.is_empty() {
            return results;
        }
        let mut records: Vec<_> =
            enforced.iter().map(|(action, _)| Record::intent(action, roots)).collect();
        let reclaim = self.config.enforce.contains(&Repair::Reclaim);
        records.iter_mut().for_each(|record| record.reclaim = reclaim);
        let audited = self.announce(&records);

        let mut guard = Guard::new(roots, &self.trusted);
        for ((action, _), record) in enforced.into_iter().zip(&mut records) {
            let attempt =
                audited.clone().and_then(|()| remove::remove(&mut guard, &action.subject, reclaim));
            let outcome = attempt.err().unwrap_or(Outcome::Done);
            record.conclude(&outcome);
            results.push((action, outcome));
        }
        drop(guard);
        if audited.is_ok() {
            self.record_results(&records);
        }
        results
    }

    pub fn kill(&self, roots: &Roots, action: &Action) -> Outcome {
        let attempt = || {
            let mut killer =
                Killer::prepare(Guard::new(roots, &self.trusted), &self.config.kill, action)?;
            let mut intent = Record::intent(action, roots);
            intent.processes = killer.victims();
            self.audited(action, intent, move |result| {
                let attempt = killer.kill();
                result.processes = killer.signalled();
                attempt
            })
        };
        attempt().err().unwrap_or(Outcome::Done)
    }

    pub fn reattach(&self, roots: &Roots, action: &Action) -> Outcome {
        let Deed::Reattach { supervisor, moves, limits } = &action.deed else {
            return Outcome::Refused("there is nothing to move".to_owned());
        };
        let mut reattacher = Reattacher {
            guard: Guard::new(roots, &self.trusted),
            htcondor: &self.config.htcondor,
            subject: &action.subject,
            supervisor: *supervisor,
            recorded: limits,
        };
        let mut intent = Record::intent(action, roots);
        intent.processes = moves.iter().map(|task| task.process.clone()).collect();
        intent.processes.dedup();
        self.audited(action, intent, |_| reattacher.run(moves)).err().unwrap_or(Outcome::Done)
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
                reclaimer.run(&self.stopping, progress)
            })
        };
        attempt().err().unwrap_or(Outcome::Done)
    }

    /// Does the work if it is enforced and its intent can be recorded, and records its result.
    fn audited(
        &self,
        action: &Action,
        record: Record,
        work: impl FnOnce(&mut Record) -> Attempt,
    ) -> Attempt {
        if !action.is_enforced(&self.config.enforce) {
            return Err(Outcome::DryRun);
        }
        let mut records = [record];
        self.announce(&records)?;
        let attempt = work(&mut records[0]);
        records[0].conclude(attempt.as_ref().err().unwrap_or(&Outcome::Done));
        self.record_results(&records);
        attempt
    }

    fn announce(&self, records: &[Record]) -> Attempt {
        self.audit.append(records).map_err(|error| Outcome::Failed(format!("{error:#}")))
    }

    fn record_results(&self, records: &[Record]) {
        if let Err(error) = self.audit.append(records) {
            tracing::error!("{error:#}");
        }
    }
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
