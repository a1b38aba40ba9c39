//! Kills what an ended job left running.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use libc::{SIGCONT, SIGKILL, SIGSTOP};

use super::KillConfig;
use super::guard::{Guard, Preconditions};
use super::{Attempt, OpenCgroup, Shutdown, failure};
use crate::domain::action::Subject;
use crate::domain::evidence::Process;
use crate::domain::ids::{Pid, Time};
use crate::domain::outcome::{Busy, Exemption, Outcome, Refusal};
use crate::domain::text::Printable;
use crate::kernel::accounts::{Membership, UserSet};
use crate::kernel::dir::Dir;
use crate::kernel::task::{self, Handle};
use crate::kernel::walk::Walk;
use crate::kernel::{OrGone, now, process};
use crate::observe::process_table::is_listed;
use crate::observe::supervisor_ancestor;

/// Bounds on the files that are open at once.
const CGROUPS_PER_ROUND: usize = 256;
const HANDLES: usize = 64;
const TIME_LIMIT: Duration = Duration::from_secs(5);
/// How long processes that are all asleep get to act on their SIGKILL.
const EXIT_TIME: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(5);

/// What allows a kill.
#[derive(Clone, Copy)]
pub enum KillProof {
    /// The model has proof that a scheduler's job has ended. The job could come back.
    Ended { expires: Time },
    /// Our own allocator has released the job, for good.
    Released,
}

pub struct Killer<'a, 'g> {
    guard: &'a mut Guard<'g>,
    config: &'a KillConfig,
    exempt_users: UserSet,
    subject: &'a Subject,
    proof: KillProof,
    /// Each process that has been found fit to kill.
    victims_by_pid: BTreeMap<Pid, Process>,
    stopped: BTreeSet<Pid>,
    killed: BTreeSet<Pid>,
    /// `cgroup.kill` also reaches a process that forks and exits too fast for us to learn a pid.
    killed_tree: bool,
}

/// Looking up an account can wait on the network, so it is never done inside a scheduler's lock.
#[derive(Clone, Copy)]
enum Lookups {
    Allowed,
    Forbidden,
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
        subject: &'a Subject,
        proof: KillProof,
    ) -> Attempt<Self> {
        if !task::can_signal() {
            return Err(Refusal::CannotSignal.into());
        }
        let (victims_by_pid, stopped, killed, killed_tree) = Default::default();
        let exempt_users = UserSet::new(&config.exempt_users);
        let mut killer = Self {
            guard,
            config,
            exempt_users,
            subject,
            proof,
            victims_by_pid,
            stopped,
            killed,
            killed_tree,
        };
        let tops = OpenCgroup::open_all(killer.guard.roots, killer.subject)?;
        for pid in killer.gather(&tops, |_| false)?.processes {
            killer.check_victim(pid, Lookups::Allowed)?;
        }
        Ok(killer)
    }

    pub fn victims(&self) -> Vec<Process> {
        self.victims_by_pid.values().cloned().collect()
    }

    pub fn signalled(&self) -> Vec<Process> {
        let signalled = self.killed.union(&self.stopped);
        signalled.filter_map(|pid| self.victims_by_pid.get(pid)).cloned().collect()
    }

    /// Sends the signals, and does not wait for them to work.
    pub fn kill(&mut self) -> Attempt {
        let attempt = self.signal_all();
        self.guard.leave();
        self.guard.effect.changed |= self.has_killed() || !self.stopped.is_empty();
        attempt.inspect_err(|_| self.resume_survivors())
    }

    /// A kill that ends early may never be taken up again, so it leaves nothing stopped.
    fn resume_survivors(&self) {
        let survivors = self.stopped.difference(&self.killed);
        for process in survivors.filter_map(|pid| self.victims_by_pid.get(pid)) {
            let resume = || match Handle::open(process.id.pid)? {
                _ if process.state == 'T' || process::has_ended(process.id) => Ok(()),
                handle => handle.send(SIGCONT),
            };
            if let Err(error) = resume().or_gone() {
                tracing::error!("cannot send SIGCONT to process {process}: {error}");
            }
        }
    }

    pub fn confirm(&self) -> Attempt {
        if !self.has_killed() {
            return Err(Refusal::NoProcessLeft.into());
        }
        wait_for_exit(self.signalled(), self.config, self.guard.shutdown)
    }

    fn has_killed(&self) -> bool {
        self.killed_tree || !self.killed.is_empty()
    }

    fn signal_all(&mut self) -> Attempt {
        let preconditions = match self.proof {
            KillProof::Ended { .. } => Preconditions::ended(self.guard.registry, self.subject),
            KillProof::Released => Preconditions::released(),
        };
        let (deadline, mut forking) = (now() + TIME_LIMIT, false);
        loop {
            self.guard.leave();
            let tops = OpenCgroup::open_all(self.guard.roots, self.subject)?;
            let mut targets = self.gather(&tops, |pid| self.killed.contains(pid))?;
            if targets.processes.is_empty() && targets.frozen.is_empty() {
                return Ok(());
            }
            if now() > deadline {
                return Err(Busy::TooManyProcesses.into());
            }
            // Processes that fork refill the room that each kill makes, so all are stopped first.
            forking |= targets.processes.iter().any(|pid| !self.victims_by_pid.contains_key(pid));
            let stop = forking && !targets.processes.is_subset(&self.stopped);
            if stop {
                targets = self.gather(&tops, |pid| self.has_sent(SIGSTOP, pid))?;
            }
            for &pid in &targets.processes {
                self.check_victim(pid, Lookups::Allowed)?;
            }

            self.guard.enter(&preconditions)?;
            if matches!(self.proof, KillProof::Ended { expires } if now() > expires) {
                return Err(Refusal::ProofExpired.into());
            }
            self.round(&preconditions, &tops, &targets, if stop { SIGSTOP } else { SIGKILL })?;
        }
    }

    fn has_sent(&self, signal: i32, pid: &Pid) -> bool {
        self.killed.contains(pid) || signal == SIGSTOP && self.stopped.contains(pid)
    }

    /// Does as much as fits into one hold of the lock.
    fn round(
        &mut self,
        preconditions: &Preconditions,
        tops: &[OpenCgroup],
        targets: &Targets,
        signal: i32,
    ) -> Attempt {
        let subject = self.subject;
        let cannot = |error: io::Error| Outcome::failed("kill", subject, error);
        if let [top] = tops
            && top.root.is_unified()
            && top.dir.write("cgroup.kill", "1").or_gone().map_err(cannot)?.is_some()
        {
            self.killed.extend(targets.processes.iter().chain(&self.stopped));
            self.killed_tree = true;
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
            for pids in pids.chunks(HANDLES) {
                self.signal(preconditions, dir, pids, signal)?;
                if self.guard.hold_expired() {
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

    /// A pid that is still listed after its handle was opened is the process behind that handle,
    /// unless that one has died, and then the signal goes nowhere.
    fn signal(
        &mut self,
        preconditions: &Preconditions,
        dir: &Dir,
        pids: &[Pid],
        signal: i32,
    ) -> Attempt {
        let cannot = |error: io::Error| Outcome::failed("signal", "its processes", error);
        let open = |&pid| Handle::open(pid).map(|handle| (pid, handle)).or_gone().transpose();
        let handles =
            pids.iter().filter_map(open).collect::<io::Result<Vec<_>>>().map_err(cannot)?;
        let listed = BTreeSet::from_iter(dir.processes().map_err(cannot)?);
        self.guard.check_again_if_unlocked(preconditions)?;
        for (pid, handle) in handles.into_iter().filter(|(pid, _)| listed.contains(pid)) {
            self.check_victim(pid, Lookups::Forbidden)?;
            handle.send(signal).or_gone().map_err(cannot)?;
            if signal == SIGSTOP { &mut self.stopped } else { &mut self.killed }.insert(pid);
        }
        Ok(())
    }

    fn gather(&self, tops: &[OpenCgroup], is_done: impl Fn(&Pid) -> bool) -> Attempt<Targets> {
        let mut targets = Targets::default();
        for top in tops {
            let mut gather = || -> io::Result<()> {
                let mut walk = Walk::new(top.dir.refreshed()?);
                while let Some(dir) = walk.enter_next()? {
                    let mut pids = dir.processes()?;
                    pids.retain(|pid| !is_done(pid));
                    if !pids.is_empty() && targets.occupied.len() < CGROUPS_PER_ROUND {
                        targets.occupied.push(dir.refreshed()?);
                    }
                    targets.processes.extend(pids);
                    let freezer = top.root.has_v1("freezer");
                    if freezer
                        && targets.frozen.len() < CGROUPS_PER_ROUND
                        && is_set(dir, "freezer.self_freezing")?
                    {
                        targets.frozen.push(dir.refreshed()?);
                    }
                }
                Ok(())
            };
            gather().map_err(|error| failure("read", self.guard.roots, top.cgroup, &error))?;
        }
        Ok(targets)
    }

    /// If any process is exempt, nothing in the job is killed.
    fn check_victim(&mut self, pid: Pid, lookups: Lookups) -> Attempt {
        if self.victims_by_pid.contains_key(&pid) {
            return Ok(());
        }
        let cannot = |error: io::Error| Outcome::failed("read process", pid, error);
        let Some(found) = process::describe(pid).or_gone().map_err(cannot)? else { return Ok(()) };
        let membership = match lookups {
            Lookups::Allowed => self.exempt_users.membership(found.uid),
            Lookups::Forbidden => {
                self.exempt_users.known_membership(found.uid).unwrap_or(Membership::Possible)
            }
        };
        let program = process::executable(pid).or_gone().map_err(cannot)?.unwrap_or_default();
        let (registry, cgroups) =
            (self.guard.registry, process::cgroups(pid).or_gone().map_err(cannot)?);
        let mut jobs =
            cgroups.iter().flatten().filter_map(|line| registry.job_of(&line.cgroup.path));

        let exemption = if pid == Pid(1) || pid == Pid(std::process::id()) {
            Exemption::InitOrOurselves
        } else if registry.trusted.contains(&found.uid)
            && program.file_name().is_some_and(|name| registry.is_daemon(name.as_encoded_bytes()))
        {
            Exemption::SchedulerDaemon
        } else if membership == Membership::Member {
            Exemption::User
        } else if membership == Membership::Possible {
            Exemption::UnresolvedUser
        } else if is_listed(&program, &self.config.exempt_executables) {
            Exemption::Executable(Printable(program.as_os_str().as_encoded_bytes()).to_string())
        } else if let Some(other) = jobs.find(|dir| Some(&dir.key) != self.subject.job()) {
            Exemption::AlsoIn(other.top)
        } else if let Some(doubt) = supervisor_ancestor(pid, self.guard.supervisors()) {
            return Err(Refusal::Unknown(doubt).into());
        } else {
            self.victims_by_pid.insert(pid, found);
            return Ok(());
        };
        Err(Refusal::Spared(found.into(), exemption).into())
    }
}

/// Succeeds once all that were killed have gone. One that runs is freeing its memory.
pub(super) fn wait_for_exit(
    mut left: Vec<Process>,
    config: &KillConfig,
    shutdown: &Shutdown,
) -> Attempt {
    let began = now();
    loop {
        left.retain(|victim| !process::has_ended(victim.id));
        if left.is_empty() {
            return Ok(());
        }
        let runs = |victim: &Process| {
            let threads = process::stat(victim.id.pid).map(|stat| process::dying_threads(&stat));
            threads.is_ok_and(|threads| threads.iter().any(|thread| thread.state == 'R'))
        };
        let waited = now().since(began);
        let may_exit = waited < EXIT_TIME || waited < config.stuck_after && left.iter().any(runs);
        if !may_exit || shutdown.check().is_err() {
            return Err(Outcome::Signalled(left));
        }
        std::thread::sleep(POLL.max(waited / 4));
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
    fn new(top: &'a OpenCgroup) -> io::Result<Option<Self>> {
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
