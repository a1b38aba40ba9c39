//! Does at once, for a job whose epilog has called, the repairs that are enforced.
//!
//! It runs on a thread of its own, so that no other job's repair comes before it. The executor
//! checks each action as it does the planners', but takes the epilog for the proof of the end.

use std::sync::{Arc, mpsc};
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::sync::mpsc::UnboundedSender;

use super::Daemon;
use super::node::Node;
use crate::domain::action::{Action, ActionKind, Repair, Subject};
use crate::domain::epilog::{Epilog, EpilogTargets};
use crate::domain::evidence::{InspectTarget, Tree};
use crate::domain::ids::{Pid, ProcessId, Time, Uid};
use crate::domain::job::JobKey;
use crate::domain::model::{Input, Task};
use crate::domain::outcome::{ActionResult, Outcome, Refusal};
use crate::domain::path::CgroupPath;
use crate::domain::roots::Roots;
use crate::domain::scheduler::ProofOfEnd;
use crate::domain::supervisors::Liveness;
use crate::domain::text::count;
use crate::execute::Executor;
use crate::kernel::dir::Dir;
use crate::kernel::{now, process};
use crate::observe::JobCgroups;
use crate::serve::control::EpilogReport;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_millis(500);
/// Each attempt is audited, so a busy one is not repeated without end.
const RETRY_PAUSES: [Duration; 3] =
    [Duration::from_millis(50), Duration::from_millis(250), Duration::from_secs(1)];
const EVIDENCE: &str = "its epilog has called";

/// Runs work in the loop that owns the model.
#[derive(Clone)]
pub struct MainLoop(pub(super) UnboundedSender<Work>);

type Work = Box<dyn FnOnce(&mut Daemon) + Send>;

impl MainLoop {
    fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Daemon) -> T + Send + 'static,
    ) -> Result<T> {
        let (sender, answer) = mpsc::channel();
        self.0.send(Box::new(move |daemon| drop(sender.send(work(daemon))))).ok();
        answer.recv().context("the daemon is stopping")
    }

    fn apply(&self, input: Input) -> Result<()> {
        self.ask(|daemon| daemon.apply(input))
    }
}

struct Cleanup {
    node: Arc<Node>,
    main_loop: MainLoop,
    roots: Arc<Roots>,
    executor: Executor,
    epilog: Epilog,
    report: EpilogReport,
}

pub fn run(
    node: &Arc<Node>,
    main_loop: MainLoop,
    id: String,
    caller: Pid,
    until: Time,
) -> Result<EpilogReport> {
    let (scheduler, proof) = node.registry.prove_epilog(&id, caller)?;
    let epilog = Epilog { scheduler, id, proof, until };
    let (roots, knows_every_job) = main_loop.ask(|daemon| {
        (daemon.model.roots().clone(), daemon.has_events && daemon.model.is_ready())
    })?;
    let (executor, report) = (node.executor.for_epilog(&epilog), EpilogReport::default());
    let mut cleanup = Cleanup { node: node.clone(), main_loop, roots, executor, epilog, report };

    let EpilogTargets { cgroups, descendants } = cleanup.targets(knows_every_job)?;
    let keys = cgroups.iter().map(|target| &target.job);
    for key in keys.chain(descendants.iter().map(|(key, ..)| key)) {
        cleanup.wait_for_supervisors(key)?;
    }
    cgroups.iter().try_for_each(|target| cleanup.empty_and_remove(target))?;
    for (key, user, lineages) in descendants {
        let entries = node.descent.get().map(|descent| descent.map.entries()).unwrap_or_default();
        if entries.iter().any(|(id, lineage)| lineages.contains(lineage) && runs_as(*id, user)) {
            let kind = ActionKind::KillOrphans { proof_expires: until, user, lineages };
            cleanup.act(cleanup.action(&key, Vec::new(), kind, "its processes ran on"))?;
        }
    }
    let mut report = std::mem::take(&mut cleanup.report);
    if node.config.enforce.contains(&Repair::Reclaim) {
        // It rests on no proof of the epilog's, and so may go on after the answer.
        let (sender, reclaimed) = mpsc::channel();
        thread::Builder::new()
            .spawn(move || cleanup.reclaim().map(|()| sender.send(cleanup.report.actions).ok()))?;
        report.actions.extend(reclaimed.recv_timeout(until.since(now())).unwrap_or_default());
    }
    Ok(report)
}

fn runs_as(process: ProcessId, user: Uid) -> bool {
    !process::has_ended(process) && process::real_uid(process.pid).is_ok_and(|uid| uid == user)
}

impl Cleanup {
    fn targets(&self, knows_every_job: bool) -> Result<EpilogTargets> {
        let epilog = self.epilog.clone();
        let mut targets = self.main_loop.ask(move |daemon| daemon.model.epilog_targets(&epilog))?;
        if !knows_every_job {
            let scanned = self.node.scan(self.node.policy(None, false))?;
            let mut found = scanned.epilog_targets(&self.epilog).cgroups;
            found.retain(|new| targets.cgroups.iter().all(|known| known.job != new.job));
            targets.cgroups.extend(found);
        }
        Ok(targets)
    }

    /// A scheduler starts the epilog while the job's last supervisor still removes its cgroups.
    fn wait_for_supervisors(&self, key: &JobKey) -> Result<()> {
        let mut pause = FIRST_PAUSE;
        loop {
            let all = self.node.supervisors();
            let others = self.epilog.supervisor().map(|own| all.without(own)).unwrap_or(all);
            let reason = match others.of(key) {
                Liveness::Absent => return Ok(()),
                Liveness::Supervised(found) => Refusal::SupervisorAlive {
                    program: key.scheduler.supervisor(),
                    pid: found.process.pid,
                },
                Liveness::Active(evidence) => Refusal::JobActive(evidence),
                Liveness::Unknown(doubt) => Refusal::Unknown(doubt),
            };
            if now() + pause > self.epilog.until || process::has_ended(self.epilog.proof.caller) {
                bail!("nothing was done for {key}: {reason}");
            }
            sleep(pause);
            pause = MAX_PAUSE.min(pause * 3 / 2);
        }
    }

    fn empty_and_remove(&mut self, target: &InspectTarget) -> Result<()> {
        let is_populated = |tree: &Tree| tree.contents.is_none_or(|contents| contents.populated);
        let (mut found, mut allowed_by) = (self.read(target)?, Repair::Remove);
        if found.trees.iter().any(is_populated) {
            let left = format!("{} left", count(found.processes.len(), "process", "processes"));
            let kill = ActionKind::Kill { proof_expires: self.epilog.until };
            if !self.act(self.action(&target.job, found.trees, kill, &left))? {
                return Ok(());
            }
            (found, allowed_by) = (self.read(target)?, Repair::Kill);
        }
        if !found.trees.is_empty() {
            let remove = ActionKind::Remove { allowed_by };
            self.act(self.action(&target.job, found.trees, remove, "its cgroups had no process"))?;
        }
        Ok(())
    }

    fn read(&self, target: &InspectTarget) -> Result<JobCgroups> {
        let (roots, registry) = (&self.roots, &self.node.registry);
        let paths = match self.epilog.proof.inside {
            Some((_, own)) => self.children_but(&target.paths, own),
            None => target.paths.clone(),
        };
        let found = JobCgroups::read(roots, &paths, &registry.trusted, true);
        if let Some(doubt) = found.gap {
            bail!("nothing more was done for {}: {doubt}", target.job);
        }
        let dir = |tree: &Tree| registry.job_of(&tree.cgroup.path).zip(roots.of(&tree.cgroup));
        let dirs = Vec::from_iter(found.trees.iter().filter_map(dir));
        match target.job.scheduler.end {
            ProofOfEnd::Controller(rules)
                if (rules.nodes)(&self.epilog.id, &dirs)
                    .is_ok_and(|all| self.epilog.covers(&all)) =>
            {
                Ok(found)
            }
            _ => {
                bail!("{} has cgroups of another node than {}", target.job, self.epilog.proof.node)
            }
        }
    }

    fn children_but(&self, tops: &[CgroupPath], name: &str) -> Vec<CgroupPath> {
        let mut paths = Vec::new();
        for (root, top) in
            self.roots.iter().flat_map(|root| tops.iter().map(move |top| (root, top)))
        {
            let children = Dir::open(root, top).and_then(|dir| dir.children()).unwrap_or_default();
            let others = children.iter().filter(|child| *child != name.as_bytes());
            paths.extend(others.map(|child| top.join(child)));
        }
        paths.sort();
        paths.dedup();
        paths
    }

    fn reclaim(&mut self) -> Result<()> {
        let census = self.main_loop.ask(|daemon| daemon.model.read_memory(true))?;
        self.main_loop.apply(self.node.perform(census, &self.roots))?;
        let epilog = self.epilog.clone();
        let actions = self.main_loop.ask(move |daemon| daemon.model.epilog_reclaims(&epilog))?;
        actions.into_iter().try_for_each(|action| self.act(action).map(drop))
    }

    fn action(&self, key: &JobKey, trees: Vec<Tree>, kind: ActionKind, found: &str) -> Action {
        let subject = Subject::Job { key: key.clone(), id: self.epilog.id.clone(), trees };
        Action { subject, kind, evidence: format!("{EVIDENCE}; {found}") }
    }

    /// Returns whether it was carried out.
    fn act(&mut self, action: Action) -> Result<bool> {
        // A dying cgroup takes little from the next job, and the daemon comes back to it.
        let can_wait = matches!(action.kind, ActionKind::Reclaim { .. });
        let mut pauses = RETRY_PAUSES.into_iter().filter(|_| !can_wait);
        loop {
            let planned = action.clone();
            if !self.main_loop.ask(move |daemon| daemon.model.spend_on(&planned, now()))? {
                let line =
                    format!("the budget for {} has no room for {}", action.name(), action.subject);
                let is_due = !can_wait && action.is_enforced(&self.node.config.enforce);
                self.report.undone.extend(is_due.then_some(line));
                return Ok(false);
            }
            let result = self.execute(action.clone());
            let (outcome, line) = (result.outcome.clone(), result.describe());
            self.main_loop.apply(Input::EpilogActed(result))?;
            let pause = pauses.next().filter(|&pause| now() + pause < self.epilog.until);
            match (outcome, pause) {
                (Outcome::Refused(Refusal::NoProcessLeft | Refusal::Gone), _) => return Ok(true),
                (Outcome::Busy(_), Some(pause)) => sleep(pause),
                (outcome, _) => {
                    let is_settled = can_wait || matches!(outcome, Outcome::Done | Outcome::DryRun);
                    let EpilogReport { actions, undone } = &mut self.report;
                    if is_settled { actions } else { undone }.push(line);
                    return Ok(outcome == Outcome::Done);
                }
            }
        }
    }

    fn execute(&self, action: Action) -> ActionResult {
        let (executor, roots) = (&self.executor, &self.roots);
        let untried = ActionResult::unchanged(action.clone(), Refusal::WrongKind.into());
        match action.kind {
            ActionKind::Kill { .. } => executor.kill(roots, action),
            ActionKind::KillOrphans { .. } => {
                executor.kill_processes(roots, self.node.process_reader(roots), action)
            }
            ActionKind::Remove { .. } => {
                executor.remove(roots, vec![action]).pop().unwrap_or(untried)
            }
            ActionKind::Reclaim { .. } => {
                let done = self.node.perform(Task::Reclaim(action), roots);
                done.results().first().cloned().unwrap_or(untried)
            }
            _ => untried,
        }
    }
}
