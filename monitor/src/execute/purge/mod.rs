//! Deletes all of the tmpfs files and segments that an ended job made, or none of them.

mod journal;
mod protocol;
#[cfg(test)]
mod simulation;
mod storage;

use std::{fs, io};

use tracing::{info, warn};

use self::journal::{Abandoned, Header, Journal};
use self::protocol::Evidence;
use self::storage::HostStorage;
use super::audit::{AuditRecord, Deleted};
use super::guard::{Guard, Preconditions};
use super::kill_processes::FreshReading;
use super::{Attempt, Executor, Readers, targets};
use crate::domain::action::{Action, EndedJob, Purge};

use crate::domain::leftovers::{FileCreator, Kept, LeftoverObject, Survey};
use crate::domain::outcome::{Outcome, Refusal};
use crate::domain::proof::job_end::EndProof;
use crate::domain::proof::victims::has_descendant;
use crate::kernel::{OrGone, bins, now};
use crate::observe::leftovers::LeftoverReader;
use crate::observe::process_table::ProcessReader;

/// How many files an audit record names.
const MAX_NAMED: usize = 100;

/// Reads the job's files and the node's processes afresh for each question.
struct FreshEvidence<'a, 'g, 'r> {
    guard: &'a mut Guard<'g>,
    processes: ProcessReader<'r>,
    files: LeftoverReader<'r>,
    job: &'a EndedJob,
    creators: Vec<FileCreator>,
    preconditions: Preconditions<'a>,
    proof: EndProof,
}

impl Executor {
    pub(super) fn purge(
        &self,
        guard: &mut Guard,
        readers: &Readers,
        action: &Action,
        purge: &Purge,
    ) -> Attempt {
        let job = &purge.job;
        let mut evidence = FreshEvidence {
            guard,
            processes: (readers.processes)(),
            files: (readers.leftovers)()
                .map_err(|error| Outcome::failed("read", "its files", error))?,
            job,
            creators: purge.creators.values().cloned().collect(),
            preconditions: Preconditions::ended(&self.registry, action),
            proof: job.proof,
        };
        let scheduler = job.instance.job.scheduler.name.to_owned();
        let header = Header { scheduler, job: job.id.clone(), bin: bins::new_name() };
        evidence.check_jobs()?;
        let mut intent = AuditRecord::intent(action, evidence.guard.roots);
        let survey = protocol::purgeable(&mut evidence)?;
        intent.files = largest(&survey);
        evidence.guard.effect.targets = Some(targets::of_survey(&survey));
        drop(survey);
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

fn largest(survey: &Survey) -> Vec<LeftoverObject> {
    survey.largest().into_iter().take(MAX_NAMED).map(|made| made.object.clone()).collect()
}

impl Evidence for FreshEvidence<'_, '_, '_> {
    /// The time that this takes is added to the proof's life, or a job could be too large ever to be
    /// purged. The processes are read after it all the same.
    fn survey(&mut self) -> Attempt<Survey> {
        self.guard.shutdown.check()?;
        let began = now();
        let survey = self.files.survey_now(&self.creators);
        self.proof = self.proof.extended(now().since(began));
        survey.map_err(|error| Outcome::failed("read", "its files", error))
    }

    fn check_jobs(&mut self) -> Attempt {
        self.guard.shutdown.check()?;
        let FreshReading { table, jobs } = FreshReading::take(self.guard, &mut self.processes)?;
        self.guard.check(&self.preconditions, &table.supervisors)?;
        jobs.check_user_has_none(self.job.user, None, self.job.user_unlisted.into())
            .map_err(Refusal::from)?;
        let lineages =
            self.creators.iter().flat_map(|creator| &creator.lineages).copied().collect();
        if has_descendant(&table, &lineages) {
            return Err(Refusal::Kept(Kept::Descendant).into());
        }
        Ok(())
    }

    fn check_proof(&self) -> Attempt {
        Ok(self.proof.check(now())?)
    }
}
