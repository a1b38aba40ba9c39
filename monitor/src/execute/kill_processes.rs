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
use crate::domain::scheduler::Naming;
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

    /// Reads every process afresh, and fails if the job is back or the user may have one.
    fn find_victims(&mut self) -> Attempt {
        let table = self.reader.table(|_| self.guard.cache.update());
        let table = table.map_err(|error| Outcome::failed("read", "the processes", error))?;
        self.guard.enter(&Preconditions::ended(self.guard.registry, &self.action.subject))?;
        self.guard.leave();
        let victims = self.select(&table)?;
        let is_new = |entry: &&ProcessEntry| !self.killed.contains_key(&entry.process.id);
        self.victims = victims.into_iter().filter(is_new).cloned().collect();
        Ok(())
    }

    fn select<'t>(&self, table: &'t ProcessTable) -> Result<Vec<&'t ProcessEntry>, Refusal> {
        let entries = &table.entries;
        let in_job = inherit(entries, |entry| entry.job().map(drop));
        let loose = (0..entries.len()).filter(|&at| in_job[at].is_none());
        match (&self.action.kind, &self.action.subject) {
            (
                ActionKind::KillOrphans { user, lineages, user_unlisted, .. },
                Subject::Job { key, .. },
            ) => {
                // A slot's cgroups may be the next job's by now.
                let own = (key.scheduler.naming == Naming::Job).then_some(key);
                self.guard.check_user_has_no_job(table, *user, *user_unlisted, own)?;
                let descends =
                    |entry: &ProcessEntry| entry.lineage.is_some_and(|it| lineages.contains(&it));
                let loose = loose.map(|at| &entries[at]);
                Ok(loose
                    .filter(|entry| descends(entry) && entry.is_killable_orphan(*user))
                    .collect())
            }
            (
                ActionKind::KillOutside { processes, user_unlisted, .. },
                Subject::User { uid, .. },
            ) => {
                self.guard.check_user_has_no_job(table, *uid, Some(*user_unlisted), None)?;
                let named = inherit(entries, |entry| processes.get(&entry.process.id));
                let named = loose.filter(|&at| named[at].is_some()).map(|at| &entries[at]);
                Ok(named
                    .filter(|one| one.process.uid == *uid && one.is_killable_outside())
                    .collect())
            }
            _ => Err(Refusal::WrongKind),
        }
    }
}
