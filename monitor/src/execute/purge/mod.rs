//! Deletes all of the tmpfs files and segments that an ended job made, or none of them.

mod journal;
mod protocol;
#[cfg(test)]
mod simulation;
mod storage;

use std::collections::HashSet;
use std::{fs, io};

use tracing::{info, warn};

use self::journal::{Abandoned, Header, Journal};
use self::protocol::Evidence;
use self::storage::HostStorage;
use super::audit::{AuditRecord, Deleted};
use super::guard::{Guard, Preconditions};
use super::{Attempt, Executor, conclude};
use crate::domain::action::{Action, ActionKind, Subject};
use crate::domain::ids::Time;
use crate::domain::leftovers::{FileCreator, Kept, MemoryObject, Survey};
use crate::domain::outcome::{ActionResult, Outcome, Refusal};
use crate::domain::processes::{ProcessEntry, inherit};
use crate::domain::roots::Roots;
use crate::kernel::{OrGone, bins, now};
use crate::observe::leftovers::LeftoverReader;
use crate::observe::process_table::ProcessReader;

/// How many files an audit record names.
const MAX_NAMED: usize = 100;

/// Reads the job's files and the node's processes afresh for each question.
struct FreshEvidence<'a, 'g, 'f> {
    guard: &'a mut Guard<'g>,
    processes: ProcessReader<'a>,
    files: LeftoverReader<'f>,
    creators: &'a [FileCreator],
    preconditions: Preconditions,
    proof_expires: Time,
    user_unlisted: Option<Time>,
}

impl Executor {
    pub fn purge(
        &self,
        roots: &Roots,
        (processes, files): (ProcessReader, LeftoverReader),
        action: Action,
    ) -> ActionResult {
        let (
            &ActionKind::Purge { proof_expires, ref creators, supervisor, user_unlisted },
            Subject::Job { key, id, .. },
        ) = (&action.kind, &action.subject)
        else {
            return ActionResult::unchanged(action, Refusal::WrongKind.into());
        };
        let mut guard = self.guard(roots);
        let evidence = FreshEvidence {
            guard: &mut guard,
            processes,
            files,
            creators,
            preconditions: Preconditions::job_ended(key, supervisor),
            proof_expires,
            user_unlisted,
        };
        let scheduler = key.scheduler.name.to_owned();
        let header = Header { scheduler, job: id.clone(), bin: bins::new_name() };
        let attempt = self.purge_on(evidence, header, &action);
        conclude(action, attempt, &mut guard)
    }

    fn purge_on(&self, mut evidence: FreshEvidence, header: Header, action: &Action) -> Attempt {
        evidence.check_jobs()?;
        let mut intent = AuditRecord::intent(action, evidence.guard.roots);
        intent.files = largest(&protocol::purgeable(&mut evidence)?);
        self.audited(action, intent, |result| {
            (result.files, result.deleted) = (Vec::new(), Some(Deleted::default()));
            let mut storage = HostStorage::new(header, None)?;
            let purged = protocol::purge(&mut evidence, &mut storage);
            evidence.guard.effect.changed = storage.is_committed;
            let purged = purged?;
            let bytes = purged.targets().map(|made| made.object.bytes).sum();
            result.deleted = Some(Deleted { count: purged.targets().count(), bytes });
            result.files = largest(&purged);
            Ok(())
        })
    }

    /// Ends each purge that a crash cut short. Its intent is in the audit log already, so this does
    /// not depend on what is enforced now.
    pub fn recover_purges(&self) -> io::Result<()> {
        for entry in fs::read_dir(journal::DIRECTORY).or_gone()?.into_iter().flatten() {
            let path = entry?.path();
            match Journal::take_over(path.clone()).or_gone() {
                Ok(abandoned) => {
                    abandoned.flatten().into_iter().for_each(|it| self.recover_purge(it))
                }
                Err(error) => warn!("cannot read the journal {path:?} of a purge: {error}"),
            }
        }
        Ok(())
    }

    fn recover_purge(&self, Abandoned { journal, header, plan, is_committed }: Abandoned) {
        let attempt = HostStorage::new(header.clone(), Some(journal))
            .and_then(|mut storage| protocol::recover(&plan, is_committed, &mut storage));
        let (outcome, Header { scheduler, job, .. }) =
            (attempt.err().unwrap_or(Outcome::Done), header);
        match outcome.reason() {
            None => info!("finished the purge of {scheduler} job {job}, which was cut short"),
            Some(reason) => warn!("did not finish the purge of {scheduler} job {job}: {reason}"),
        }
        let scheduler = self.registry.named(&scheduler).map(|scheduler| scheduler.name);
        self.record_results(&[AuditRecord::recovered_purge(scheduler, job, &outcome)]);
    }
}

fn largest(survey: &Survey) -> Vec<MemoryObject> {
    survey.largest().into_iter().take(MAX_NAMED).map(|made| made.object.clone()).collect()
}

impl Evidence for FreshEvidence<'_, '_, '_> {
    /// The time that this takes is added to the proof's life, or a job could be too large ever to be
    /// purged. The processes are read after it all the same.
    fn survey(&mut self) -> Attempt<Survey> {
        self.guard.shutdown.check()?;
        let began = now();
        let survey = self.files.survey_now(self.creators);
        self.proof_expires = self.proof_expires + now().since(began);
        survey.map_err(|error| Outcome::failed("read", "its files", format!("{error:#}")))
    }

    fn check_jobs(&mut self) -> Attempt {
        self.guard.shutdown.check()?;
        let table = self.processes.table(|_| self.guard.cache.update());
        let table = table.map_err(|error| Outcome::failed("read", "the processes", error))?;
        self.guard.check(&self.preconditions, &table.supervisors)?;
        let user = self.creators.first().and_then(|creator| creator.user);
        let user = user.ok_or(Refusal::Kept(Kept::OtherOwner))?;
        self.guard.check_user_has_no_job(&table, user, self.user_unlisted, None)?;
        let own =
            HashSet::<_>::from_iter(self.creators.iter().flat_map(|creator| &creator.lineages));
        let descends = |entry: &ProcessEntry| entry.lineage.filter(|lineage| own.contains(lineage));
        let lineages = inherit(&table.entries, descends);
        let mut descendants = table.entries.iter().zip(lineages).filter(|(_, it)| it.is_some());
        if descendants.any(|(entry, _)| entry.keeps_its_jobs_files()) {
            return Err(Refusal::Kept(Kept::Descendant).into());
        }
        Ok(())
    }

    fn check_proof(&self) -> Attempt {
        if now() > self.proof_expires { Err(Refusal::ProofExpired.into()) } else { Ok(()) }
    }
}
