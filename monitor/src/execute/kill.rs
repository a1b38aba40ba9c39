//! Kills what an ended job left running.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::time::Duration;

use libc::{SIGCONT, SIGKILL, SIGSTOP};

use super::guard::{Guard, Terms};
use super::{Attempt, Top, failure};
use crate::config::KillConfig;
use crate::domain::action::{Action, Deed, Outcome, Subject};
use crate::domain::evidence::Process;
use crate::domain::ids::{Pid, Time};
use crate::domain::layout::job_of;
use crate::domain::text::{Escaped, count, list};
use crate::kernel::dir::Dir;
use crate::kernel::task::Handle;
use crate::kernel::walk::Walk;
use crate::kernel::{OrGone, now, process};
use crate::observe::supervisors_child;
use crate::scheduler::is_daemon;

/// Bounds on the files that are open at once.
const CGROUPS_PER_ROUND: usize = 256;
const PIDFDS: usize = 64;
const TURN: Duration = Duration::from_secs(5);
/// How long processes that are all asleep get to act on their SIGKILL.
const EXIT_TIME: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(5);

pub struct Killer<'a, 'g> {
    guard: &'a mut Guard<'g>,
    config: &'a KillConfig,
    subject: &'a Subject,
    proof_expires: Time,
    /// Each process that has been found fit to kill.
    vetted: BTreeMap<Pid, Process>,
    stopped: BTreeSet<Pid>,
    killed: BTreeSet<Pid>,
}

/// What is left to do in one round.
#[derive(Default)]
struct Targets {
    processes: BTreeSet<Pid>,
    occupied: Vec<Dir>,
    /// On v1 a frozen task does not die until it is thawed, and any level can hold it frozen.
    frozen: Vec<Dir>,
}

impl<'a, 'g> Killer<'a, 'g> {
    /// Finds the victims, and changes nothing.
    pub fn prepare(
        guard: &'a mut Guard<'g>,
        config: &'a KillConfig,
        action: &'a Action,
    ) -> Attempt<Self> {
        let Deed::Kill { proof_expires } = action.deed else {
            return Err(Outcome::Refused("there is no proof for a kill".to_owned()));
        };
        let (vetted, stopped, killed) = Default::default();
        let mut killer = Self {
            guard,
            config,
            subject: &action.subject,
            proof_expires,
            vetted,
            stopped,
            killed,
        };
        let tops = Top::open_all(killer.guard.roots, killer.subject)?;
        for pid in killer.gather(&tops, |_| false)?.processes {
            killer.vet(pid)?;
        }
        Ok(killer)
    }

    pub fn victims(&self) -> Vec<Process> {
        self.vetted.values().cloned().collect()
    }

    pub fn signalled(&self) -> Vec<Process> {
        let signalled = self.killed.union(&self.stopped);
        signalled.filter_map(|pid| self.vetted.get(pid)).cloned().collect()
    }

    /// Sends the signals, and does not wait for them to work.
    pub fn kill(&mut self) -> Attempt {
        let attempt = self.signal_all();
        self.guard.leave();
        self.guard.effect.changed |= !self.killed.is_empty() || !self.stopped.is_empty();
        attempt.inspect_err(|_| self.resume_survivors())
    }

    /// A kill that ends early may never be taken up again, so it leaves nothing stopped.
    fn resume_survivors(&self) {
        let survivors = self.stopped.difference(&self.killed);
        for process in survivors.filter_map(|pid| self.vetted.get(pid)) {
            let resume = || match Handle::open(process.id.pid)? {
                _ if process.state == 'T' || process::has_ended(process.id) => Ok(()),
                handle => handle.send(SIGCONT),
            };
            if let Err(error) = resume().or_gone() {
                tracing::error!("cannot send SIGCONT to process {process}: {error}");
            }
        }
    }

    /// Succeeds once all that were killed have gone. One that runs is freeing its memory.
    pub fn confirm(&self) -> Attempt {
        if self.killed.is_empty() {
            return Err(Outcome::Refused("it had no process left to signal".to_owned()));
        }
        let (began, mut left) = (now(), self.signalled());
        loop {
            left.retain(|victim| !process::has_ended(victim.id));
            if left.is_empty() {
                return Ok(());
            }
            let runs = |victim: &Process| {
                let threads =
                    process::stat(victim.id.pid).map(|stat| process::dying_threads(&stat));
                threads.is_ok_and(|threads| threads.iter().any(|thread| thread.state == 'R'))
            };
            let waited = now().since(began);
            let hopeful =
                waited < EXIT_TIME || waited < self.config.stuck_after && left.iter().any(runs);
            if !hopeful || self.guard.shutdown.check().is_err() {
                return Err(Outcome::Signalled(format!(
                    "{} still there: {}",
                    count(left.len(), "process is", "processes are"),
                    list(left.iter().take(2), left.len())
                )));
            }
            std::thread::sleep(POLL.max(waited / 4));
        }
    }

    fn signal_all(&mut self) -> Attempt {
        let (terms, turn_ends, mut forking) = (Terms::of(self.subject), now() + TURN, false);
        loop {
            self.guard.leave();
            let tops = Top::open_all(self.guard.roots, self.subject)?;
            let mut targets = self.gather(&tops, |pid| self.killed.contains(pid))?;
            if targets.processes.is_empty() && targets.frozen.is_empty() {
                return Ok(());
            }
            if now() > turn_ends {
                return Err(Outcome::Busy("it has too many processes for one turn".to_owned()));
            }
            // Processes that fork refill the room that each kill makes, so all are stopped first.
            forking |= targets.processes.iter().any(|pid| !self.vetted.contains_key(pid));
            let stop = forking && !targets.processes.is_subset(&self.stopped);
            if stop {
                targets = self.gather(&tops, |pid| self.has_sent(SIGSTOP, pid))?;
            }
            for &pid in &targets.processes {
                self.vet(pid)?;
            }

            self.guard.enter(&terms)?;
            if now() > self.proof_expires {
                return Err(Outcome::Refused("the proof that it has ended is too old".to_owned()));
            }
            self.round(&terms, &tops, &targets, if stop { SIGSTOP } else { SIGKILL })?;
        }
    }

    fn has_sent(&self, signal: i32, pid: &Pid) -> bool {
        self.killed.contains(pid) || signal == SIGSTOP && self.stopped.contains(pid)
    }

    /// Does as much as fits into one hold of the lock.
    fn round(&mut self, terms: &Terms, tops: &[Top], targets: &Targets, signal: i32) -> Attempt {
        let cannot = |error: io::Error| Outcome::Failed(format!("cannot kill: {error}"));
        if let [top] = tops
            && top.root.is_unified()
            && top.dir.write("cgroup.kill", "1").or_gone().map_err(cannot)?.is_some()
        {
            self.killed.extend(targets.processes.iter().chain(&self.stopped));
            return Ok(());
        }

        // A process that forks and exits can outrun any list of pids, unless it is frozen.
        let freeze = |top| Frozen::new(top).or_gone().map(Option::flatten).transpose();
        let _frozen = (tops.iter().filter(|_| signal == SIGSTOP).filter_map(freeze))
            .collect::<io::Result<Vec<_>>>()
            .map_err(cannot)?;
        for dir in &targets.occupied {
            let mut pids = dir.processes().map_err(cannot)?;
            pids.retain(|pid| !self.has_sent(signal, pid));
            for pids in pids.chunks(PIDFDS) {
                self.signal(terms, dir, pids, signal)?;
                if self.guard.is_due() {
                    return Ok(());
                }
            }
        }
        if targets.processes.is_empty() && signal == SIGKILL {
            for dir in &targets.frozen {
                dir.write("freezer.state", "THAWED").or_gone().map_err(cannot)?;
                self.guard.effect.changed = true;
            }
        }
        Ok(())
    }

    /// A pid that is still listed after its pidfd was opened is the process behind that pidfd,
    /// unless that one has died, and then the signal goes nowhere.
    fn signal(&mut self, terms: &Terms, dir: &Dir, pids: &[Pid], signal: i32) -> Attempt {
        let cannot =
            |error: io::Error| Outcome::Failed(format!("cannot signal through a pidfd: {error}"));
        let open = |&pid| Handle::open(pid).map(|handle| (pid, handle)).or_gone().transpose();
        let handles =
            pids.iter().filter_map(open).collect::<io::Result<Vec<_>>>().map_err(cannot)?;
        let listed = BTreeSet::from_iter(dir.processes().map_err(cannot)?);
        self.guard.check_again_if_unlocked(terms)?;
        for (pid, handle) in handles.into_iter().filter(|(pid, _)| listed.contains(pid)) {
            self.vet(pid)?;
            handle.send(signal).or_gone().map_err(cannot)?;
            if signal == SIGSTOP { &mut self.stopped } else { &mut self.killed }.insert(pid);
        }
        Ok(())
    }

    fn gather(&self, tops: &[Top], is_done: impl Fn(&Pid) -> bool) -> Attempt<Targets> {
        let mut targets = Targets::default();
        for top in tops {
            let mut gather = || -> io::Result<()> {
                let mut walk = Walk::new(top.dir.try_clone()?);
                while let Some(dir) = walk.enter_next()? {
                    let mut pids = dir.processes()?;
                    pids.retain(|pid| !is_done(pid));
                    if !pids.is_empty() && targets.occupied.len() < CGROUPS_PER_ROUND {
                        targets.occupied.push(dir.try_clone()?);
                    }
                    targets.processes.extend(pids);
                    let freezer = top.root.has_v1("freezer");
                    if freezer
                        && targets.frozen.len() < CGROUPS_PER_ROUND
                        && is_set(dir, "freezer.self_freezing")?
                    {
                        targets.frozen.push(dir.try_clone()?);
                    }
                }
                Ok(())
            };
            gather().map_err(|error| failure("read", self.guard.roots, top.place, &error))?;
        }
        Ok(targets)
    }

    /// One process that must be spared spares its whole job.
    fn vet(&mut self, pid: Pid) -> Attempt {
        if self.vetted.contains_key(&pid) {
            return Ok(());
        }
        let cannot =
            |error: io::Error| Outcome::Failed(format!("cannot read process {pid}: {error}"));
        let Some(found) = process::describe(pid).or_gone().map_err(cannot)? else { return Ok(()) };
        let program = process::executable(pid).or_gone().map_err(cannot)?.unwrap_or_default();
        let is = |name: &Path| program == name || program.file_name() == Some(name.as_os_str());
        let homes = process::cgroups(pid).or_gone().map_err(cannot)?.unwrap_or_default();
        let mut jobs = homes.iter().filter_map(|home| job_of(&home.place.path));

        let objection = if pid == Pid(1) || pid == Pid(std::process::id()) {
            format!("{found} is not the job's")
        } else if self.guard.trusted.contains(&found.uid)
            && program.file_name().is_some_and(|name| is_daemon(name.as_encoded_bytes()))
        {
            format!("{found} is one of the scheduler's daemons")
        } else if self.config.exempt_users.iter().any(|account| account.0 == found.uid) {
            format!("the user of {found} is exempt")
        } else if self.config.exempt_executables.iter().any(|name| is(name)) {
            format!(
                "{found} runs {}, which is exempt",
                Escaped(program.as_os_str().as_encoded_bytes())
            )
        } else if let Some(other) = jobs.find(|dir| Some(&dir.key) != self.subject.job()) {
            format!("{found} is also in {}", other.top)
        } else if let Some(descent) = supervisors_child(pid, self.guard.supervisors()) {
            descent
        } else {
            self.vetted.insert(pid, found);
            return Ok(());
        };
        Err(Outcome::Refused(objection))
    }
}

fn is_set(dir: &Dir, file: &str) -> io::Result<bool> {
    Ok(dir.read(file).or_gone()?.as_deref() == Some("1"))
}

/// A tree that we have frozen. Dropping this thaws it.
struct Frozen<'a> {
    dir: &'a Dir,
    thaw: (&'static str, &'static str),
}

impl<'a> Frozen<'a> {
    /// `None` if the hierarchy cannot freeze, or someone else has frozen the tree.
    fn new(top: &'a Top) -> io::Result<Option<Self>> {
        let (flag, file, frozen, thawed) = match top.root {
            root if root.is_unified() => ("cgroup.freeze", "cgroup.freeze", "1", "0"),
            root if root.has_v1("freezer") => {
                ("freezer.self_freezing", "freezer.state", "FROZEN", "THAWED")
            }
            _ => return Ok(None),
        };
        if is_set(&top.dir, flag)? {
            return Ok(None);
        }
        top.dir.write(file, frozen)?;
        Ok(Some(Self { dir: &top.dir, thaw: (file, thawed) }))
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.dir.write(self.thaw.0, self.thaw.1).or_gone() {
            tracing::error!("cannot thaw the cgroup with id {}: {error}", self.dir.id.0);
        }
    }
}
