//! Kills processes that are in no job's cgroups: an ended job's orphans, or those of a user who has
//! no job. No cgroup holds them together, so each is checked and signalled by itself.

use std::collections::BTreeMap;
use std::io;

use libc::SIGKILL;

use super::guard::{Guard, Preconditions};
use super::kill::wait_for_exit;
use super::{Attempt, KillConfig};
use crate::domain::action::{Action, ActionKind, Subject};
use crate::domain::evidence::Process;
use crate::domain::ids::{ProcessId, Time};
use crate::domain::outcome::{Busy, Outcome, Refusal};
use crate::domain::processes::{ProcessEntry, ProcessTable, inherit};
use crate::kernel::task::{self, Handle};
use crate::kernel::{OrGone, now};
use crate::observe::process_table::ProcessReader;

/// Each round kills what was forked during the one before it.
const MAX_ROUNDS: usize = 16;

pub struct ProcessKiller<'a, 'g> {
    guard: &'a mut Guard<'g>,
    reader: ProcessReader<'a>,
    action: &'a Action,
    proof_expires: Time,
    victims: Vec<ProcessEntry>,
    killed: BTreeMap<ProcessId, Process>,
}

impl<'a, 'g> ProcessKiller<'a, 'g> {
    /// Finds the victims, and changes nothing.
    pub fn prepare(
        guard: &'a mut Guard<'g>,
        reader: ProcessReader<'a>,
        action: &'a Action,
    ) -> Attempt<Self> {
        let (ActionKind::KillOrphans { proof_expires, .. }
        | ActionKind::KillOutside { proof_expires, .. }) = action.kind
        else {
            return Err(Refusal::WrongKind.into());
        };
        if !task::can_signal() {
            return Err(Refusal::CannotSignal.into());
        }
        let (victims, killed) = Default::default();
        let mut killer = Self { guard, reader, action, proof_expires, victims, killed };
        killer.find_victims()?;
        if killer.victims.is_empty() { Err(Refusal::NoProcessLeft.into()) } else { Ok(killer) }
    }

    pub fn victims(&self) -> Vec<Process> {
        self.victims.iter().map(|entry| entry.process.clone()).collect()
    }

    pub fn killed(&self) -> Vec<Process> {
        self.killed.values().cloned().collect()
    }

    /// Sends the signals, and does not wait for them to work.
    pub fn kill(&mut self) -> Attempt {
        for _ in 0..MAX_ROUNDS {
            // Writing the intent may have taken any time, so the first round reads again too.
            self.find_victims()?;
            if self.victims.is_empty() {
                return Ok(());
            }
            for victim in std::mem::take(&mut self.victims) {
                self.signal(victim)?;
            }
        }
        Err(Busy::TooManyProcesses.into())
    }

    pub fn confirm(&self, config: &KillConfig) -> Attempt {
        if self.killed.is_empty() {
            return Err(Refusal::NoProcessLeft.into());
        }
        wait_for_exit(self.killed(), config, self.guard.shutdown)
    }

    /// A process that is as it was read after its handle was opened is the one behind that handle.
    fn signal(&mut self, victim: ProcessEntry) -> Attempt {
        self.guard.shutdown.check()?;
        if now() > self.proof_expires {
            return Err(Refusal::ProofExpired.into());
        }
        let pid = victim.process.id.pid;
        let mut signal = || -> io::Result<bool> {
            let handle = Handle::open(pid)?;
            Ok(self.reader.is_unchanged(&victim)? && handle.send(SIGKILL).map(|()| true)?)
        };
        if signal().or_gone().map_err(|error| Outcome::failed("signal", pid, error))? == Some(true)
        {
            self.guard.effect.changed = true;
            self.killed.insert(victim.process.id, victim.process);
        }
        Ok(())
    }

    /// Reads every process afresh, and fails if the job is back or the user has one.
    fn find_victims(&mut self) -> Attempt {
        let table = self.reader.table(|_| self.guard.cache.update());
        let table = table.map_err(|error| Outcome::failed("read", "the processes", error))?;
        if let Some(doubt) = table.supervisors.doubt_of_all() {
            return Err(Refusal::Unknown(doubt.clone()).into());
        }
        self.guard.enter(&Preconditions::ended(self.guard.registry, &self.action.subject))?;
        self.guard.leave();
        let victims = select(self.action, &table)?;
        let is_new = |entry: &&ProcessEntry| !self.killed.contains_key(&entry.process.id);
        self.victims = victims.into_iter().filter(is_new).cloned().collect();
        Ok(())
    }
}

fn select<'t>(action: &Action, table: &'t ProcessTable) -> Result<Vec<&'t ProcessEntry>, Refusal> {
    let entries = &table.entries;
    let in_job = inherit(entries, |entry| entry.job().map(drop));
    let (of_jobs, loose): (Vec<_>, Vec<_>) =
        (0..entries.len()).partition(|&at| in_job[at].is_some());
    match (&action.kind, &action.subject) {
        (ActionKind::KillOrphans { user, lineages, .. }, _) => {
            let descends =
                |entry: &ProcessEntry| entry.lineage.is_some_and(|it| lineages.contains(&it));
            let loose = loose.into_iter().map(|at| &entries[at]);
            Ok(loose.filter(|entry| descends(entry) && entry.is_fair_orphan(*user)).collect())
        }
        (ActionKind::KillOutside { processes, .. }, Subject::User { uid, .. }) => {
            if let Some(doubt) = table.supervisors.any_doubt() {
                return Err(Refusal::Unknown(doubt.clone()));
            }
            let is_users = |entry: &&ProcessEntry| {
                entry.process.uid == *uid
                    || entry.location.job.as_ref().is_some_and(|job| job.user == Some(*uid))
            };
            if let Some(entry) = of_jobs.into_iter().map(|at| &entries[at]).find(is_users) {
                return Err(Refusal::UserHasJob(entry.process.id.pid));
            }
            let named = inherit(entries, |entry| processes.get(&entry.process.id));
            let named = loose.into_iter().filter(|&at| named[at].is_some()).map(|at| &entries[at]);
            Ok(named.filter(is_users).filter(|entry| entry.is_fair_outside()).collect())
        }
        _ => Err(Refusal::WrongKind),
    }
}
