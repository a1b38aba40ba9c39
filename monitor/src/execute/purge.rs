//! Deletes the tmpfs files and segments that an ended job made, and then its empty directories.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use super::Attempt;
use super::audit::Deleted;
use super::guard::{Guard, Preconditions};
use crate::domain::action::{Action, ActionKind};
use crate::domain::ids::{Time, Uid};
use crate::domain::job::JobKey;
use crate::domain::leftovers::{Kept, Maker, MemoryObject, ObjectKind};
use crate::domain::outcome::{Outcome, Refusal};
use crate::domain::processes::{ProcessTable, inherit};
use crate::kernel::ebpf::files::Address;
use crate::kernel::ebpf::tmpfs::ObjectId;
use crate::kernel::{OrGone, now, process, segments};
use crate::observe::leftovers::{Found, LeftoverReader};
use crate::observe::process_table::ProcessReader;

/// How many an audit record names.
const MAX_NAMED: usize = 100;
/// The jobs are read again this often, or at twice the time that it takes.
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);

pub struct Purger<'a, 'g, 'f> {
    guard: &'a mut Guard<'g>,
    processes: ProcessReader<'a>,
    files: LeftoverReader<'f>,
    job: &'a JobKey,
    maker: &'a Maker,
    preconditions: Preconditions,
    proof_expires: Time,
    user_unlisted: Option<Time>,
    recheck_at: Time,
    /// The largest file comes first, and a directory after all that it can hold.
    targets: Vec<Address>,
    pub named: Vec<MemoryObject>,
    pub deleted: Deleted,
}

impl<'a, 'g, 'f> Purger<'a, 'g, 'f> {
    /// Finds what is to be deleted, and changes nothing.
    pub fn prepare(
        guard: &'a mut Guard<'g>,
        (processes, files): (ProcessReader<'a>, LeftoverReader<'f>),
        action: &'a Action,
    ) -> Attempt<Self> {
        let (&ActionKind::Purge { proof_expires, ref maker, supervisor, user_unlisted }, Some(job)) =
            (&action.kind, action.subject.job())
        else {
            return Err(Refusal::WrongKind.into());
        };
        let (preconditions, recheck_at) = (Preconditions::job_ended(job, supervisor), now());
        let (targets, named, deleted) = Default::default();
        let mut purger = Self {
            guard,
            processes,
            files,
            job,
            maker,
            preconditions,
            proof_expires,
            user_unlisted,
            recheck_at,
            targets,
            named,
            deleted,
        };
        purger.check_jobs()?;
        purger.find_targets()?;
        Ok(purger)
    }

    fn find_targets(&mut self) -> Attempt {
        let (mut targets, mut has_any) = (Vec::new(), false);
        for address in self.files.made_by(&[self.maker]).into_keys() {
            self.guard.shutdown.check()?;
            let Some(Found { object, locations, kept, .. }) = self.examine(address)? else {
                continue;
            };
            // A directory is in use for as long as it has anything in it.
            let is_directory = object.kind == ObjectKind::Directory;
            if kept.is_none() || is_directory && kept == Some(Kept::InUse) {
                let depth = locations
                    .first()
                    .filter(|_| is_directory)
                    .map(|at| Reverse(at.path().iter().count()));
                targets.push((depth, Reverse(object.bytes), address));
                has_any |= kept.is_none();
            }
        }
        targets.sort_unstable();
        self.targets = targets.into_iter().map(|(.., address)| address).collect();
        for &address in self.targets.iter().take(MAX_NAMED) {
            let found = self.examine(address)?;
            self.named.extend(found.map(|found| found.object));
        }
        has_any.then_some(()).ok_or(Refusal::NoFileLeft.into())
    }

    /// One that cannot be deleted does not stop the others.
    pub fn purge(&mut self) -> Attempt {
        // Writing the intent may have taken any time.
        (self.named, self.recheck_at) = (Vec::new(), now());
        let mut failure = None;
        for address in std::mem::take(&mut self.targets) {
            self.guard.shutdown.check()?;
            if now() >= self.recheck_at {
                self.check_jobs()?;
            }
            if now() > self.proof_expires {
                return Err(Refusal::ProofExpired.into());
            }
            let Some(found) = self.examine(address)?.filter(|found| found.kept.is_none()) else {
                continue;
            };
            match delete(&found).or_gone() {
                Ok(None) => {}
                Ok(Some(())) => self.count(found.object),
                Err(error) => {
                    _ = failure.get_or_insert(Outcome::failed("delete", found.object.name, error))
                }
            }
        }
        match failure {
            None if self.deleted.count == 0 => Err(Refusal::NoFileLeft.into()),
            failure => failure.map_or(Ok(()), Err),
        }
    }

    fn count(&mut self, object: MemoryObject) {
        self.guard.effect.changed = true;
        self.deleted =
            Deleted { count: self.deleted.count + 1, bytes: self.deleted.bytes + object.bytes };
        self.named.extend((self.named.len() < MAX_NAMED).then_some(object));
    }

    fn examine(&self, address: Address) -> Attempt<Option<Found>> {
        self.files.examine(address, self.maker).map_err(unreadable)
    }

    /// Reads every process afresh, and fails if the job is back or its user may have another.
    fn check_jobs(&mut self) -> Attempt {
        let table = self.processes.table(|_| self.guard.cache.update());
        let table = table.map_err(|error| Outcome::failed("read", "the processes", error))?;
        if let Some(doubt) = table.supervisors.any_doubt() {
            return Err(Refusal::Unknown(doubt.clone()).into());
        }
        self.guard.check(&self.preconditions, &table.supervisors)?;
        self.check_user(self.maker.user.ok_or(Refusal::NoFileLeft)?, &table)?;
        self.files.refresh().map_err(unreadable)?;
        self.recheck_at = now() + RECHECK_INTERVAL.max(now().since(table.began) * 2);
        Ok(())
    }

    fn check_user(&self, user: Uid, table: &ProcessTable) -> Result<(), Refusal> {
        let jobs = inherit(&table.entries, |entry| entry.job().cloned());
        // For each job, whether it is known not to be the user's.
        let mut cleared = BTreeMap::new();
        for (entry, job) in table.entries.iter().zip(&jobs) {
            let Some(job) = job else { continue };
            let owners = self.guard.registry.cgroup_owners(job.scheduler);
            let own = Some(entry.process.uid).filter(|uid| !owners.contains(uid));
            let users = [own, entry.location.job.as_ref().and_then(|job| job.user)];
            // An epilog can run as root inside the job that has ended.
            let is_epilog = own.is_none()
                && job == self.job
                && self.guard.epilog.is_some_and(|call| call.proof.own_cgroup.is_some());
            if users.contains(&Some(user)) && !is_epilog {
                return Err(Refusal::UserHasJob(entry.process.id.pid));
            }
            let was_listed = table.supervisors.has_controller_for(job.scheduler)
                && self
                    .user_unlisted
                    .is_some_and(|asked| process::age(entry.process.id) > now().since(asked));
            *cleared.entry(job).or_default() |= is_epilog || was_listed || users != [None, None];
        }
        let anonymous = cleared.into_iter().find(|(_, is_cleared): &(_, bool)| !is_cleared);
        anonymous.map_or(Ok(()), |(job, _)| Err(Refusal::AnonymousJob(job.clone())))
    }
}

fn unreadable(error: anyhow::Error) -> Outcome {
    Outcome::failed("read", "its files", format!("{error:#}"))
}

fn delete(found: &Found) -> io::Result<()> {
    let device = match found.id {
        ObjectId::Segment(shmid) => return segments::remove(shmid),
        ObjectId::File(id) => id.device,
    };
    // Some of the mounts that show it may be read-only, or lie under others.
    let mut attempts = found.locations.iter().map(|at| at.unlink(device));
    let first = attempts.next().unwrap_or_else(|| Err(io::ErrorKind::NotFound.into()));
    first.or_else(|error| attempts.find(Result::is_ok).unwrap_or(Err(error)))
}
