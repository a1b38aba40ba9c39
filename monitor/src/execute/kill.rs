//! Kills what an ended job left running.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use libc::{SIGCONT, SIGKILL, SIGSTOP};

use super::audit::AuditRecord;
use super::exits::SentKill;
use super::guard::{Guard, Preconditions};
use super::{Attempt, Executor, KillConfig, OpenCgroup, conclude, failure, targets};
use crate::domain::action::{Action, ActionResult, Subject};
use crate::domain::evidence::{JobTarget, Process};
use crate::domain::ids::{Pid, Time};
use crate::domain::outcome::{Busy, Outcome, Refusal};
use crate::domain::proof::job_end::EndProof;
use crate::domain::proof::victims::{Member, check_member};
use crate::domain::roots::Roots;
use crate::kernel::accounts::{Membership, UserSet};
use crate::kernel::dir::Dir;
use crate::kernel::task::{self, Handle};
use crate::kernel::walk::Walk;
use crate::kernel::{OrGone, now, process};
use crate::observe::exempt::site_exemption;
use crate::observe::supervisor_ancestor;

/// These bound the files that are open at once for one job.
const CGROUPS_PER_ROUND: usize = 256;
const HANDLES: usize = 64;
/// A kill starts no further round once it has gone on for this long.
const TIME_LIMIT: Duration = Duration::from_secs(5);

pub(super) struct StrayKill<'a> {
    pub action: &'a Action,
    pub job: &'a JobTarget,
    pub proof: EndProof,
}

impl Executor {
    pub(super) fn kill_strays(&self, guard: &mut Guard, kills: &[StrayKill]) -> Vec<ActionResult> {
        let (mut results, mut announced, mut killers) = (Vec::new(), Vec::new(), Vec::new());
        for &StrayKill { action, job, proof } in kills {
            let mut prepare = || {
                let preconditions = Preconditions::ended(&self.registry, action);
                if action.is_enforced(&self.enforce) {
                    guard.probe(&preconditions)?;
                }
                let killer = Killer::prepare(guard, &self.kill, job, preconditions, Some(proof))?;
                let mut intent = AuditRecord::intent(action, guard.roots);
                intent.processes = killer.victims();
                guard.effect.targets =
                    Some(targets::of_members(&intent.processes, killer.resident_bytes));
                Ok((self.announce(action, intent)?, killer))
            };
            let (prepared, effect) = (prepare(), std::mem::take(&mut guard.effect));
            match prepared {
                Ok((intent, killer)) => {
                    announced.push((action, intent, effect.targets));
                    killers.push(killer);
                }
                Err(outcome) => results.push(conclude(action, Err(outcome), effect)),
            }
        }
        let attempts = Killer::kill_all(guard, &mut killers);
        let mut sent = Vec::new();
        for (((action, mut announced, targets), killer), mut attempt) in
            announced.into_iter().zip(killers).zip(attempts)
        {
            announced.record.processes = killer.signalled();
            if attempt.is_ok() && !killer.has_killed() {
                attempt = Err(Refusal::NoProcessLeft.into());
            }
            sent.push(SentKill {
                action,
                announced,
                attempt,
                has_changed: killer.has_changed(),
                targets,
            });
        }
        results.extend(self.await_exits(sent));
        results
    }
}

/// Kills the processes in one job's cgroups, in rounds that each fit into a hold of the lock.
pub struct Killer<'a> {
    config: &'a KillConfig,
    exempt_users: UserSet,
    job: &'a JobTarget,
    preconditions: Preconditions<'a>,
    /// `None` if our own allocator has released the job, which then cannot come back.
    proof: Option<EndProof>,
    /// Each process that has been found fit to kill.
    victims_by_pid: BTreeMap<Pid, Process>,
    /// The memory of those processes.
    resident_bytes: u64,
    /// Whether a process has appeared since the victims were first listed.
    is_forking: bool,
    stopped: BTreeSet<Pid>,
    killed: BTreeSet<Pid>,
    /// `cgroup.kill` also reaches a process that forks and exits too fast for us to learn a pid.
    killed_tree: bool,
    has_thawed: bool,
}

struct Round<'a> {
    tops: Vec<OpenCgroup<'a>>,
    targets: Targets,
    signal: i32,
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

impl<'a> Killer<'a> {
    /// Finds the victims, and changes nothing.
    pub fn prepare(
        guard: &mut Guard,
        config: &'a KillConfig,
        job: &'a JobTarget,
        preconditions: Preconditions<'a>,
        proof: Option<EndProof>,
    ) -> Attempt<Self> {
        if !task::can_signal() {
            return Err(Refusal::CannotSignal.into());
        }
        let mut killer = Self {
            config,
            exempt_users: UserSet::new(&config.exempt_users),
            job,
            preconditions,
            proof,
            victims_by_pid: BTreeMap::new(),
            resident_bytes: 0,
            is_forking: false,
            stopped: BTreeSet::new(),
            killed: BTreeSet::new(),
            killed_tree: false,
            has_thawed: false,
        };
        let tops = OpenCgroup::open_all(guard.roots, job.into())?;
        for pid in gather(guard.roots, &tops, |_| false)?.processes {
            killer.check_victim(guard, pid, Lookups::Allowed)?;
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

    /// Sends each job its signals, and does not wait for them to work. The next round of every job is
    /// planned without the lock, and those rounds then share its holds.
    pub fn kill_all(guard: &mut Guard, killers: &mut [Self]) -> Vec<Attempt> {
        let deadline = now() + TIME_LIMIT;
        let mut attempts = vec![Ok(()); killers.len()];
        let mut unfinished = Vec::from_iter(killers.iter_mut().zip(&mut attempts));
        while !unfinished.is_empty() {
            let mut rounds = Vec::new();
            for (killer, attempt) in unfinished.drain(..) {
                match killer.plan_round(guard, deadline) {
                    Ok(Some(round)) => rounds.push((killer, attempt, round)),
                    Ok(None) => {}
                    Err(outcome) => *attempt = Err(outcome),
                }
            }
            for (killer, attempt, round) in rounds {
                *attempt = killer.run_round(guard, &round);
                if attempt.is_ok() {
                    unfinished.push((killer, attempt));
                }
            }
            guard.leave();
        }
        for (killer, _) in killers.iter().zip(&attempts).filter(|(_, attempt)| attempt.is_err()) {
            killer.resume_survivors();
        }
        attempts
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

    fn has_changed(&self) -> bool {
        self.has_killed() || !self.stopped.is_empty() || self.has_thawed
    }

    fn has_killed(&self) -> bool {
        self.killed_tree || !self.killed.is_empty()
    }

    /// Gives `None` once every process has had its SIGKILL. Call it without the lock.
    fn plan_round<'r, 'g: 'r>(
        &mut self,
        guard: &mut Guard<'g>,
        deadline: Time,
    ) -> Attempt<Option<Round<'r>>>
    where
        'a: 'r,
    {
        let tops = OpenCgroup::open_all(guard.roots, self.job.into())?;
        let mut targets = gather(guard.roots, &tops, |pid| self.killed.contains(pid))?;
        if targets.processes.is_empty() && targets.frozen.is_empty() {
            return Ok(None);
        }
        if now() > deadline {
            return Err(Busy::TooManyProcesses.into());
        }
        // Processes that fork refill the room that each kill makes, so all are stopped first.
        self.is_forking |=
            targets.processes.iter().any(|pid| !self.victims_by_pid.contains_key(pid));
        let mut signal = SIGKILL;
        if self.is_forking && !targets.processes.is_subset(&self.stopped) {
            signal = SIGSTOP;
            targets = gather(guard.roots, &tops, |pid| self.has_sent(SIGSTOP, pid))?;
        }
        for &pid in &targets.processes {
            self.check_victim(guard, pid, Lookups::Allowed)?;
        }
        Ok(Some(Round { tops, targets, signal }))
    }

    fn has_sent(&self, signal: i32, pid: &Pid) -> bool {
        self.killed.contains(pid) || signal == SIGSTOP && self.stopped.contains(pid)
    }

    /// Does as much as fits into one hold of the lock.
    fn run_round(&mut self, guard: &mut Guard, round: &Round) -> Attempt {
        let &Round { ref tops, ref targets, signal } = round;
        guard.enter(&self.preconditions)?;
        self.proof.map_or(Ok(()), |proof| proof.check(now()))?;
        let subject = Subject::from(self.job);
        let cannot = |error: io::Error| Outcome::failed("kill", subject, error);
        if let [top] = &tops[..]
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
                self.signal(guard, dir, pids, signal)?;
                if guard.hold_expired() {
                    return Ok(());
                }
            }
        }
        if targets.processes.is_empty() && signal == SIGKILL {
            for dir in &targets.frozen {
                dir.write("freezer.state", "THAWED").or_gone().map_err(cannot)?;
                self.has_thawed = true;
            }
        }
        Ok(())
    }

    /// A pid that is still listed after its handle was opened is the process behind that handle,
    /// unless that one has died, and then the signal goes nowhere.
    fn signal(&mut self, guard: &mut Guard, dir: &Dir, pids: &[Pid], signal: i32) -> Attempt {
        let cannot = |error: io::Error| Outcome::failed("signal", "its processes", error);
        let open = |&pid| Handle::open(pid).map(|handle| (pid, handle)).or_gone().transpose();
        let handles =
            pids.iter().filter_map(open).collect::<io::Result<Vec<_>>>().map_err(cannot)?;
        let listed = BTreeSet::from_iter(dir.processes().map_err(cannot)?);
        guard.check_again_if_unlocked(&self.preconditions)?;
        for (pid, handle) in handles.into_iter().filter(|(pid, _)| listed.contains(pid)) {
            self.check_victim(guard, pid, Lookups::Forbidden)?;
            handle.send(signal).or_gone().map_err(cannot)?;
            if signal == SIGSTOP { &mut self.stopped } else { &mut self.killed }.insert(pid);
        }
        Ok(())
    }

    /// If any process is exempt, nothing in the job is killed.
    fn check_victim(&mut self, guard: &mut Guard, pid: Pid, lookups: Lookups) -> Attempt {
        if self.victims_by_pid.contains_key(&pid) {
            return Ok(());
        }
        let cannot = |error: io::Error| Outcome::failed("read process", pid, error);
        let described = process::stat(pid)
            .and_then(|stat| Ok((stat.resident_bytes, process::describe_from(stat)?)));
        let Some((resident_bytes, found)) = described.or_gone().map_err(cannot)? else {
            return Ok(());
        };
        let membership = match lookups {
            Lookups::Allowed => self.exempt_users.membership(found.uid),
            Lookups::Forbidden => {
                self.exempt_users.known_membership(found.uid).unwrap_or(Membership::Possible)
            }
        };
        let program = process::executable(pid).or_gone().map_err(cannot)?.unwrap_or_default();
        let (registry, cgroups) =
            (guard.registry, process::cgroups(pid).or_gone().map_err(cannot)?);
        let mut jobs =
            cgroups.iter().flatten().filter_map(|line| registry.job_of(&line.cgroup.path));

        let runs_a_daemon =
            program.file_name().is_some_and(|name| registry.is_daemon(name.as_encoded_bytes()));
        let member = Member {
            is_init_or_ourselves: pid == Pid(1) || pid == Pid(std::process::id()),
            is_scheduler_daemon: runs_a_daemon && registry.trusted.contains(&found.uid),
            site_exemption: site_exemption(membership, &program, &self.config.exempt_executables),
            other_job: jobs.find(|dir| dir.key != self.job.key).map(|dir| dir.top),
        };
        if let Err(exemption) = check_member(member) {
            return Err(Refusal::Spared(found.into(), exemption).into());
        }
        if let Some(doubt) = supervisor_ancestor(pid, guard.supervisors()) {
            return Err(Refusal::Unknown(doubt).into());
        }
        self.victims_by_pid.insert(pid, found);
        self.resident_bytes += resident_bytes;
        Ok(())
    }
}

/// Lists what is left to do in a job's trees, leaving out the processes that are done with.
fn gather(roots: &Roots, tops: &[OpenCgroup], is_done: impl Fn(&Pid) -> bool) -> Attempt<Targets> {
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
        gather().map_err(|error| failure("read", roots, top.cgroup, &error))?;
    }
    Ok(targets)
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
