//! The only code that changes anything. It records its evidence, checks it again, and then acts.

mod audit;
mod guard;
mod kill;
mod remove;

use std::collections::BTreeSet;
use std::io;

use self::audit::{Audit, Record};
use self::guard::Guard;
use self::kill::Killer;
use crate::config::Config;
use crate::domain::action::{Action, Outcome, Subject};
use crate::domain::ids::{CgroupId, Uid};
use crate::domain::roots::{Place, Root, Roots};
use crate::kernel::dir::Dir;
use crate::kernel::is_busy;

/// `Err` holds the reason to stop, which is never [`Outcome::Done`].
type Attempt<T = ()> = Result<T, Outcome>;

pub struct Executor {
    /// Its `enforce` is the dry-run switch: whatever is not in there is only reported.
    config: Config,
    trusted: BTreeSet<Uid>,
    audit: Audit,
}

impl Executor {
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            trusted: config.trusted(),
            audit: Audit::new(&config.audit_log),
        }
    }

    /// Fails now if no action could be audited later.
    pub fn check_audit_log(&self) -> anyhow::Result<()> {
        self.audit.append(&[])
    }

    /// One hold of a lock serves as many jobs as fit into it.
    pub fn remove(&self, roots: &Roots, actions: Vec<Action>) -> Vec<(Action, Outcome)> {
        let (enforced, mut results): (Vec<_>, Vec<_>) = (actions.into_iter())
            .map(|action| (action, Outcome::DryRun))
            .partition(|(action, _)| self.config.enforce.contains(&action.repair()));
        if enforced.is_empty() {
            return results;
        }
        let mut records: Vec<_> =
            enforced.iter().map(|(action, _)| Record::intent(action, roots)).collect();
        let audited = self.announce(&records);

        let mut guard = Guard::new(roots, &self.trusted);
        for ((action, _), record) in enforced.into_iter().zip(&mut records) {
            let attempt =
                audited.clone().and_then(|()| remove::remove(&mut guard, &action.subject));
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
            if !self.config.enforce.contains(&action.repair()) {
                return Err(Outcome::DryRun);
            }
            let mut records = [Record::intent(action, roots)];
            records[0].processes = killer.victims();
            self.announce(&records)?;
            let attempt = killer.kill();
            records[0].processes = killer.signalled();
            drop(killer);
            records[0].conclude(attempt.as_ref().err().unwrap_or(&Outcome::Done));
            self.record_results(&records);
            attempt
        };
        attempt().err().unwrap_or(Outcome::Done)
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
