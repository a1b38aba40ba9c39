//! Kills processes that are in no job's cgroups: an ended job's orphans or containers, or those of a
//! user who has no job. No cgroup holds them together, so each is checked and signalled by itself.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use libc::SIGKILL;

use super::audit::AuditRecord;
use super::exits::SentKill;
use super::guard::{Guard, Preconditions};
use super::{Announced, Attempt, Executor, Readers, conclude, targets};
use crate::domain::action::{Action, ActionResult, OrphanKill, OutsideKill};
use crate::domain::evidence::Process;
use crate::domain::ids::ProcessId;
use crate::domain::outcome::{Busy, Outcome, Refusal};
use crate::domain::processes::{ProcessEntry, ProcessTable};
use crate::domain::proof::job_end::check_is_fresh;
use crate::domain::proof::user_jobs::{ControllersWord, PresentJobs};
use crate::domain::proof::victims;
use crate::domain::repairs::Targets;
use crate::kernel::task::{self, Handle};
use crate::kernel::{OrGone, now, process};
use crate::observe::process_table::ProcessReader;

/// Each round kills what was forked during the one before it.
const MAX_ROUNDS: usize = 16;
const CONTAINER_MONITOR: &str = "conmon";
/// This leaves half of a proof's life for the rest of the kill.
const MONITOR_PATIENCE: Duration = Duration::from_secs(5);
const MONITOR_POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub enum Victims<'a> {
    Orphans(&'a OrphanKill),
    Containers(&'a OrphanKill),
    Outside(&'a OutsideKill),
}

/// One fresh reading of every process, which serves all the kills of a batch.
pub struct FreshReading {
    pub table: ProcessTable,
    pub jobs: PresentJobs,
}

impl FreshReading {
    pub fn take(guard: &mut Guard, reader: &mut ProcessReader) -> Attempt<Self> {
        let table = reader.table(|_| guard.cache.update());
        let mut table = table.map_err(|error| Outcome::failed("read", "the processes", error))?;
        reader.find_containers(&mut table);
        // Drop the hold, so that the next `enter` reads the supervisors after this table.
        guard.leave();
        Ok(Self { jobs: PresentJobs::in_table(&table, &guard.registry.trusted), table })
    }
}

struct Killing<'a> {
    action: &'a Action,
    victims: Victims<'a>,
    announced: Announced<'a>,
    killed: BTreeMap<ProcessId, Process>,
    targets: Option<Box<Targets>>,
}

impl Executor {
    pub(super) fn kill_processes(
        &self,
        guard: &mut Guard,
        readers: &Readers,
        kills: &[(&Action, Victims)],
    ) -> Vec<ActionResult> {
        if kills.is_empty() {
            return Vec::new();
        }
        let (mut reader, mut results, mut unfinished) =
            ((readers.processes)(), Vec::new(), Vec::new());
        let reading = FreshReading::take(guard, &mut reader);
        for &(action, victims) in kills {
            let announced = self.announce_kill(guard, action, victims, &reading);
            let effect = std::mem::take(&mut guard.effect);
            match announced {
                Ok(announced) => {
                    let (killed, targets) = (BTreeMap::new(), effect.targets);
                    unfinished.push(Killing { action, victims, announced, killed, targets })
                }
                Err(outcome) => results.push(conclude(action, Err(outcome), effect)),
            }
        }

        let mut sent = Vec::new();
        for round in 1..=MAX_ROUNDS {
            if unfinished.is_empty() {
                break;
            }
            // Writing the intents may have taken any time, so the first round reads again too.
            let reading = FreshReading::take(guard, &mut reader);
            for mut killing in std::mem::take(&mut unfinished) {
                match killing.signal_new_victims(guard, &mut reader, &reading) {
                    Ok(0) if killing.killed.is_empty() => {
                        sent.push(killing.finish(Err(Refusal::NoProcessLeft.into())))
                    }
                    Ok(0) => sent.push(killing.finish(Ok(()))),
                    Ok(_) if round < MAX_ROUNDS => unfinished.push(killing),
                    Ok(_) => sent.push(killing.finish(Err(Busy::TooManyProcesses.into()))),
                    Err(outcome) => sent.push(killing.finish(Err(outcome))),
                }
            }
            if round == 1
                && let Ok(reading) = &reading
            {
                await_monitors(&unfinished, &reading.table);
            }
        }
        results.extend(self.await_exits(sent));
        results
    }

    fn announce_kill(
        &self,
        guard: &mut Guard,
        action: &Action,
        victims: Victims,
        reading: &Attempt<FreshReading>,
    ) -> Attempt<Announced<'_>> {
        if !task::can_signal() {
            return Err(Refusal::CannotSignal.into());
        }
        let found = victims.find(guard, action, reading)?;
        if found.is_empty() {
            return Err(Refusal::NoProcessLeft.into());
        }
        guard.effect.targets = Some(targets::of_entries(&found));
        let mut intent = AuditRecord::intent(action, guard.roots);
        intent.processes = found.into_iter().map(|entry| entry.process.clone()).collect();
        self.announce(action, intent)
    }
}

impl Victims<'_> {
    /// Makes the last check. It fails if the job is back, or if the user may have one.
    fn find<'r>(
        self,
        guard: &mut Guard,
        action: &Action,
        reading: &'r Attempt<FreshReading>,
    ) -> Attempt<Vec<&'r ProcessEntry>> {
        let FreshReading { table, jobs } = reading.as_ref().map_err(Outcome::clone)?;
        guard.enter(&Preconditions::ended(guard.registry, action))?;
        Ok(match self {
            Self::Orphans(OrphanKill { job, lineages })
            | Self::Containers(OrphanKill { job, lineages }) => {
                let checked = jobs.check_user_has_none(
                    job.user,
                    job.instance.unshared_key(),
                    job.user_unlisted.into(),
                );
                checked.map_err(Refusal::from)?;
                if let Self::Containers(_) = self {
                    victims::containers(table, job.user, lineages)
                } else {
                    victims::orphans(table, job.user, lineages)
                }
            }
            Self::Outside(kill) => {
                let word = ControllersWord::NoJob(kill.user_unlisted);
                jobs.check_user_has_none(kill.user, None, word).map_err(Refusal::from)?;
                victims::outsiders(table, kill.user, &kill.processes)
            }
        })
    }

    fn check_proof(self) -> Result<(), Refusal> {
        match self {
            Self::Orphans(kill) | Self::Containers(kill) => kill.job.proof.check(now()),
            Self::Outside(kill) => check_is_fresh(kill.user_unlisted, now()),
        }
    }
}

impl<'a> Killing<'a> {
    /// Returns how many victims the reading has that have not been killed yet.
    fn signal_new_victims(
        &mut self,
        guard: &mut Guard,
        reader: &mut ProcessReader,
        reading: &Attempt<FreshReading>,
    ) -> Attempt<usize> {
        let mut victims = self.victims.find(guard, self.action, reading)?;
        victims.retain(|victim| !self.killed.contains_key(&victim.process.id));
        for victim in &victims {
            guard.shutdown.check()?;
            self.victims.check_proof()?;
            let cannot = |error| Outcome::failed("signal", victim.process.id.pid, error);
            let was_killed = kill(reader, victim).or_gone().map_err(cannot)?;
            if was_killed == Some(true) {
                self.killed.insert(victim.process.id, victim.process.clone());
            }
        }
        Ok(victims.len())
    }

    fn finish(mut self, attempt: Attempt) -> SentKill<'a> {
        let has_changed = !self.killed.is_empty();
        self.announced.record.processes = self.killed.into_values().collect();
        SentKill {
            action: self.action,
            announced: self.announced,
            attempt,
            has_changed,
            targets: self.targets,
        }
    }
}

/// A container's monitor records the container's end and unmounts its files, and then exits.
fn await_monitors(killings: &[Killing], table: &ProcessTable) {
    let descends = |entry: &&ProcessEntry| {
        killings.iter().any(|killing| matches!(killing.victims, Victims::Containers(kill) if entry.lineage.is_some_and(|it| kill.lineages.contains(&it))))
    };
    let monitors = table
        .entries
        .iter()
        .filter(|entry| entry.process.comm == CONTAINER_MONITOR)
        .filter(descends);
    let (monitors, deadline) = (Vec::from_iter(monitors), now() + MONITOR_PATIENCE);
    while now() < deadline && !monitors.iter().all(|entry| process::has_ended(entry.process.id)) {
        std::thread::sleep(MONITOR_POLL);
    }
}

/// Returns false if the process is no longer as it was read. One that still is, after its handle has
/// been opened, is the process behind that handle.
fn kill(reader: &mut ProcessReader, victim: &ProcessEntry) -> io::Result<bool> {
    let handle = Handle::open(victim.process.id.pid)?;
    if !reader.is_unchanged(victim)? {
        return Ok(false);
    }
    handle.send(SIGKILL).map(|()| true)
}
