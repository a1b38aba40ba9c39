//! Kills what an ended job left running. It does not wait: the model looks again.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::time::Duration;

use super::guard::{Guard, Terms};
use super::{Attempt, Top, failure};
use crate::config::KillConfig;
use crate::domain::action::{Action, Deed, Outcome, Subject};
use crate::domain::evidence::Process;
use crate::domain::ids::{Pid, Time};
use crate::domain::layout::job_of;
use crate::domain::text::Escaped;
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

pub struct Killer<'a> {
    guard: Guard<'a>,
    config: &'a KillConfig,
    subject: &'a Subject,
    proof_expires: Time,
    /// Each process that has been found fit to kill.
    vetted: BTreeMap<Pid, Process>,
    signalled: BTreeSet<Pid>,
}

/// What is left to do in one round.
#[derive(Default)]
struct Targets {
    processes: BTreeSet<Pid>,
    occupied: Vec<Dir>,
    /// On v1 a frozen task does not die until it is thawed, and any level can hold it frozen.
    frozen: Vec<Dir>,
}

impl<'a> Killer<'a> {
    /// Finds the victims, and changes nothing.
    pub fn prepare(guard: Guard<'a>, config: &'a KillConfig, action: &'a Action) -> Attempt<Self> {
        let Deed::Kill { proof_expires } = action.deed else {
            return Err(Outcome::Refused("there is no proof for a kill".to_owned()));
        };
        let (vetted, signalled) = Default::default();
        let mut killer =
            Self { guard, config, subject: &action.subject, proof_expires, vetted, signalled };
        let tops = Top::open_all(killer.guard.roots, killer.subject)?;
        for pid in killer.gather(&tops)?.processes {
            killer.vet(pid)?;
        }
        Ok(killer)
    }

    pub fn victims(&self) -> Vec<Process> {
        self.vetted.values().cloned().collect()
    }

    pub fn signalled(&self) -> Vec<Process> {
        self.signalled.iter().filter_map(|pid| self.vetted.get(pid)).cloned().collect()
    }

    pub fn kill(&mut self) -> Attempt {
        let (terms, turn_ends) = (Terms::of(self.subject), now() + TURN);
        loop {
            self.guard.leave();
            let tops = Top::open_all(self.guard.roots, self.subject)?;
            let targets = self.gather(&tops)?;
            if targets.processes.is_empty() && targets.frozen.is_empty() {
                return Ok(());
            }
            if now() > turn_ends {
                return Err(Outcome::Busy("it has too many processes for one turn".to_owned()));
            }
            let forking = targets.processes.iter().any(|pid| !self.vetted.contains_key(pid));
            for &pid in &targets.processes {
                self.vet(pid)?;
            }

            self.guard.enter(&terms)?;
            if now() > self.proof_expires {
                return Err(Outcome::Refused("the proof that it has ended is too old".to_owned()));
            }
            self.round(&terms, &tops, &targets, forking)?;
        }
    }

    /// Runs inside the lock.
    fn round(&mut self, terms: &Terms, tops: &[Top], targets: &Targets, forking: bool) -> Attempt {
        let cannot = |error: io::Error| Outcome::Failed(format!("cannot kill: {error}"));
        if let [top] = tops
            && top.root.is_unified()
            && top.dir.write("cgroup.kill", "1").or_gone().map_err(cannot)?.is_some()
        {
            self.signalled.extend(&targets.processes);
            return Ok(());
        }

        // Processes that fork can outrun any list of them, so those are held still, and signalled
        // to the last one even if that makes this hold a long one.
        let freeze = |top| Frozen::new(top).or_gone().map(Option::flatten).transpose();
        let _frozen = (tops.iter().filter(|_| forking).filter_map(freeze))
            .collect::<io::Result<Vec<_>>>()
            .map_err(cannot)?;
        for dir in &targets.occupied {
            let mut pids = dir.processes().map_err(cannot)?;
            pids.retain(|pid| !self.signalled.contains(pid));
            for pids in pids.chunks(PIDFDS) {
                self.signal(terms, dir, pids)?;
                if !forking && self.guard.is_due() {
                    return Ok(());
                }
            }
        }
        if targets.processes.is_empty() {
            for dir in &targets.frozen {
                dir.write("freezer.state", "THAWED").or_gone().map_err(cannot)?;
            }
        }
        Ok(())
    }

    /// A pid that is still listed after its pidfd was opened is the process behind that pidfd,
    /// unless that one has died, and then the signal goes nowhere.
    fn signal(&mut self, terms: &Terms, dir: &Dir, pids: &[Pid]) -> Attempt {
        let cannot =
            |error: io::Error| Outcome::Failed(format!("cannot signal through a pidfd: {error}"));
        let open = |&pid| Handle::open(pid).map(|handle| (pid, handle)).or_gone().transpose();
        let handles =
            pids.iter().filter_map(open).collect::<io::Result<Vec<_>>>().map_err(cannot)?;
        let listed = BTreeSet::from_iter(dir.processes().map_err(cannot)?);
        self.guard.check_again_if_unlocked(terms)?;
        for (pid, handle) in handles.into_iter().filter(|(pid, _)| listed.contains(pid)) {
            self.vet(pid)?;
            handle.kill().or_gone().map_err(cannot)?;
            self.signalled.insert(pid);
        }
        Ok(())
    }

    fn gather(&self, tops: &[Top]) -> Attempt<Targets> {
        let mut targets = Targets::default();
        for top in tops {
            let mut gather = || -> io::Result<()> {
                let mut walk = Walk::new(top.dir.try_clone()?);
                while let Some(dir) = walk.enter_next()? {
                    let mut pids = dir.processes()?;
                    pids.retain(|pid| !self.signalled.contains(pid));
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
