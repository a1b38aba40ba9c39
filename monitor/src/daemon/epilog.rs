//! Does at once, for a job whose epilog has called, the repairs that are enforced.
//!
//! It runs on a thread of its own, so that no other job's repair comes before it. The executor
//! checks each action as it does the planners', but takes the epilog for the proof of the end.

use std::sync::{Arc, mpsc};
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::mpsc::UnboundedSender;

use super::Daemon;
use crate::domain::action::{Action, ActionKind, Repair, Subject};
use crate::domain::descent::JobInstance;
use crate::domain::epilog::{Epilog, EpilogTargets, Reach};
use crate::domain::evidence::{InspectTarget, Tree};
use crate::domain::ids::{Pid, ProcessId, Time, Uid};
use crate::domain::job::JobKey;
use crate::domain::leftovers::FileCreator;
use crate::domain::model::{Input, Task};
use crate::domain::outcome::{ActionResult, Outcome, Refusal};
use crate::domain::path::CgroupPath;
use crate::domain::roots::Roots;
use crate::domain::scheduler::SignOfLife;
use crate::domain::text::count;
use crate::execute::Executor;
use crate::execute::guard::Preconditions;
use crate::kernel::dir::Dir;
use crate::kernel::opener::Opener;
use crate::kernel::{now, process};
use crate::node::Node;
use crate::observe::{Depth, JobCgroups};
use crate::serve::control::EpilogReport;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_millis(500);
/// Each attempt is audited, so a busy one is not repeated without end.
const RETRY_PAUSES: [Duration; 3] =
    [Duration::from_millis(50), Duration::from_millis(250), Duration::from_secs(1)];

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

/// With no `id`, the caller is a hook before a slot's next job, and every ended job is meant.
pub fn run(
    node: &Arc<Node>,
    main_loop: MainLoop,
    id: Option<String>,
    caller: Pid,
    until: Time,
) -> Result<EpilogReport> {
    let (scheduler, proof) = match &id {
        Some(id) => node.registry.prove_epilog(id, caller)?,
        None => node.registry.find_hook(caller, &node.supervisors())?,
    };
    let epilog = Epilog { scheduler, id, proof, until };
    let (roots, knows_every_job) = main_loop.ask(|daemon| {
        (daemon.model.roots().clone(), daemon.has_events && daemon.model.is_ready())
    })?;
    let (executor, report) = (node.executor.for_epilog(&epilog), EpilogReport::default());
    let mut cleanup = Cleanup { node: node.clone(), main_loop, roots, executor, epilog, report };

    let EpilogTargets { cgroups, descendants } =
        cleanup.ended(cleanup.targets(knows_every_job)?)?;
    cgroups.iter().try_for_each(|(target, id)| cleanup.empty_and_remove(target, id))?;
    if cleanup.epilog.proof.reach >= Reach::Orphans {
        cleanup.kill_orphans(&descendants)?;
    }
    let purged = (cleanup.may_purge() && cleanup.purge(&descendants)?).then_some(Repair::Purge);
    let mut report = std::mem::take(&mut cleanup.report);
    // Any user can call as a hook, and so must not set the pace of censuses.
    let reclaim = node.config.enforce.get(&Repair::Reclaim).copied().or(purged);
    if let Some(allowed_by) = reclaim.filter(|_| cleanup.epilog.id.is_some()) {
        // It rests on no proof of the epilog's, and so may go on after the answer.
        let (sender, reclaimed) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            cleanup.reclaim(allowed_by).map(|()| sender.send(cleanup.report.actions).ok())
        })?;
        let reclaimed = reclaimed.recv_timeout(until.since(now())).unwrap_or_default();
        // Any job can leave a cache, so a drain alone is no news.
        if !report.actions.is_empty() || !report.undone.is_empty() {
            report.actions.extend(reclaimed);
        }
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
            found.retain(|(new, _)| targets.cgroups.iter().all(|(known, _)| known.job != new.job));
            targets.cgroups.extend(found);
        }
        Ok(targets)
    }

    /// A hook leaves out the jobs that run. An epilog waits for its own, since a scheduler starts
    /// it while the job's last supervisor still removes its cgroups.
    fn ended(&self, mut targets: EpilogTargets) -> Result<EpilogTargets> {
        let (guard, mut pause) = (self.executor.guard(&self.roots), FIRST_PAUSE);
        loop {
            let supervisors = self.node.supervisors();
            let check =
                |job: &JobKey, own| guard.check(&Preconditions::job_ended(job, own), &supervisors);
            let Some(id) = &self.epilog.id else {
                targets.cgroups.retain(|(target, _)| check(&target.job, None).is_ok());
                targets
                    .descendants
                    .retain(|(instance, ..)| check(&instance.job, instance.supervisor).is_ok());
                return Ok(targets);
            };
            let jobs = targets.cgroups.iter().map(|(target, _)| &target.job);
            let mut jobs =
                jobs.chain(targets.descendants.iter().map(|(instance, ..)| &instance.job));
            let Some(reason) = jobs.find_map(|job| check(job, None).err()) else {
                return Ok(targets);
            };
            // A daemon that serves every job may be waiting for this call.
            let can_wait = matches!(self.epilog.scheduler.life, SignOfLife::Supervisor(_));
            if now() + pause > self.epilog.until || reason == Refusal::EpilogOver || !can_wait {
                bail!("nothing was done for {} job {id}: {reason}", self.epilog.scheduler.name);
            }
            sleep(pause);
            pause = MAX_PAUSE.min(pause * 3 / 2);
        }
    }

    fn empty_and_remove(&mut self, target: &InspectTarget, id: &str) -> Result<()> {
        let is_populated = |tree: &Tree| tree.contents.is_none_or(|contents| contents.populated);
        let (job, mut allowed_by) = ((&target.job, id), Repair::Remove);
        let mut found = self.read(target)?;
        // A hook's own slot is about to be used. Only what is older than its supervisor is not the new job's.
        let successor = self.epilog.proof.supervisor.filter(|&own| {
            self.epilog.id.is_none()
                && self.node.supervisors().all_of(&target.job).iter().any(|one| one.process == own)
        });
        let is_newer = |&pid: &Pid| {
            successor.is_some_and(|own| {
                process::stat(pid).is_ok_and(|stat| stat.id.start_ticks >= own.start_ticks)
            })
        };
        if found.trees.iter().any(is_populated) && !found.processes.iter().any(is_newer) {
            let left = format!("{} left", count(found.processes.len(), "process", "processes"));
            let kill = ActionKind::Kill { proof_expires: self.epilog.until };
            match self.act(self.action(job, found.trees, kill, &left))? {
                Some(Outcome::Done) => allowed_by = Repair::Kill,
                Some(Outcome::Refused(Refusal::NoProcessLeft | Refusal::Gone)) => {}
                _ => return Ok(()),
            }
            found = self.read(target)?;
        }
        if !found.trees.is_empty() && successor.is_none() {
            let remove = ActionKind::Remove { allowed_by };
            self.act(self.action(job, found.trees, remove, "its cgroups had no process"))?;
        }
        Ok(())
    }

    fn kill_orphans(&mut self, jobs: &[(JobInstance, String, FileCreator)]) -> Result<()> {
        let descent = self.node.descent.get().filter(|_| !jobs.is_empty());
        let entries = descent.map(|descent| descent.map.entries()).unwrap_or_default();
        for (instance, id, FileCreator { lineages, user, .. }) in jobs {
            let has_orphans = |&user: &Uid| {
                entries.iter().any(|(id, lineage)| lineages.contains(lineage) && runs_as(*id, user))
            };
            let Some(user) = user.filter(has_orphans) else { continue };
            if !self.has_unseen_job(user, "orphans") {
                let kind = ActionKind::KillOrphans {
                    proof_expires: self.epilog.until,
                    user,
                    lineages: lineages.clone(),
                    user_unlisted: None,
                };
                self.act(self.action(
                    (&instance.job, id),
                    Vec::new(),
                    kind,
                    "its processes ran on",
                ))?;
            }
        }
        Ok(())
    }

    /// No call shortens `keep_for`. If the epilog may not purge now, the daemon purges later.
    fn may_purge(&self) -> bool {
        let config = &self.node.config;
        // Any user can call as a hook, and so must not be able to fill the log with dry runs.
        let may_try = self.epilog.id.is_some() || config.enforce.contains(&Repair::Purge);
        may_try
            && self.epilog.proof.reach == Reach::Files
            && config.leftovers.policy().keep_for.is_zero()
    }

    /// Returns whether anything has been deleted.
    fn purge(&mut self, ended: &[(JobInstance, String, FileCreator)]) -> Result<bool> {
        let (node, mut purged) = (self.node.clone(), false);
        // The model may have learnt of further lineages while we waited for the job's end.
        let mut jobs = self.targets(true)?.descendants;
        jobs.retain(|(job, _, creator)| {
            ended.iter().any(|one| one.0 == *job) && self.has_files(creator)
        });
        if jobs.is_empty() {
            return Ok(false);
        }
        let creators =
            Vec::from_iter(jobs.iter().map(|(job, _, creator)| (job.clone(), creator.clone())));
        let found = node.read_leftovers(&creators)?.into_iter().map(|(_, summary)| summary);
        for ((instance, id, creator), summary) in jobs.into_iter().zip(found) {
            if let Some(reason) = summary.kept.filter(|_| summary.count > 0) {
                let scheduler = instance.job.scheduler.name;
                self.report
                    .actions
                    .push(format!("kept all that {scheduler} job {id} left, since {reason}"));
            }
            let is_due = summary.deletable > 0 && now() < self.epilog.until;
            if is_due
                && !self.waits_for_its_array(&instance)?
                && creator.user.is_some_and(|user| !self.has_unseen_job(user, "files"))
            {
                let (proof_expires, supervisor) = (self.epilog.until, instance.supervisor);
                let (creators, user_unlisted) = (vec![creator], None);
                let kind = ActionKind::Purge { proof_expires, creators, supervisor, user_unlisted };
                let action =
                    self.action((&instance.job, &id), Vec::new(), kind, &summary.to_string());
                purged |= self.act(action)? == Some(Outcome::Done);
            }
        }
        Ok(purged)
    }

    /// An array's files go together, and an epilog proves the end of only one task.
    fn waits_for_its_array(&mut self, task: &JobInstance) -> Result<bool> {
        let task = task.clone();
        let others = self.main_loop.ask(move |daemon| daemon.model.other_tasks_of_array(&task))?;
        let waits = others.iter().any(|creator| self.has_files(creator));
        if waits {
            let line = "left its files to the daemon, which purges all of its array's together";
            self.report.actions.push(line.to_owned());
        }
        Ok(waits)
    }

    fn has_files(&self, creator: &FileCreator) -> bool {
        let Some(files) = self.node.file_map() else { return false };
        creator.lineages.iter().any(|&lineage| files.of_lineage(lineage).made > 0)
    }

    /// Whether the user may have a job that the executor's reading of the processes would not show.
    fn has_unseen_job(&mut self, user: Uid, left: &str) -> bool {
        let registry = &self.node.registry;
        let controller = registry.driver(self.epilog.scheduler).controller();
        let Some(reason) = controller.and_then(|it| it.unseen_job(user, &registry.trusted)) else {
            return false;
        };
        self.report.actions.push(format!(
            "left its {left} to the daemon, since the user may have another job here: {reason}"
        ));
        true
    }

    fn read(&self, target: &InspectTarget) -> Result<JobCgroups> {
        let (roots, registry) = (&self.roots, &self.node.registry);
        let paths = match self.epilog.proof.own_cgroup {
            Some(own) => self.children_but(&target.paths, own),
            None => target.paths.clone(),
        };
        let found =
            JobCgroups::read(&mut Opener::new(roots), &paths, &registry.trusted, Depth::ALL);
        if let Some(doubt) = found.gap {
            bail!("nothing more was done for {}: {doubt}", target.job);
        }
        let tops = found.trees.iter().map(|tree| &tree.cgroup);
        let is_covered = |id: &String| {
            let nodes = registry.controller_nodes(target.job.scheduler, id, tops, roots);
            nodes.is_ok_and(|nodes| self.epilog.covers(&nodes))
        };
        let node = &self.epilog.proof.node;
        ensure!(
            self.epilog.id.as_ref().is_none_or(is_covered),
            "{} has cgroups of another node than {node}",
            target.job
        );
        Ok(found)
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

    fn reclaim(&mut self, allowed_by: Repair) -> Result<()> {
        let census = self.main_loop.ask(|daemon| daemon.model.read_memory(true))?;
        self.main_loop.apply(self.node.perform(census, &self.roots))?;
        let epilog = self.epilog.clone();
        let actions =
            self.main_loop.ask(move |daemon| daemon.model.epilog_reclaims(&epilog, allowed_by))?;
        actions.into_iter().try_for_each(|action| self.act(action).map(drop))
    }

    fn action(
        &self,
        (key, id): (&JobKey, &str),
        trees: Vec<Tree>,
        kind: ActionKind,
        found: &str,
    ) -> Action {
        let cause = match self.epilog.id {
            Some(_) => "its epilog has called".to_owned(),
            None => {
                format!("its {} has gone, and another job is starting", key.scheduler.supervisor())
            }
        };
        let subject = Subject::Job { key: key.clone(), id: id.to_owned(), trees };
        Action { subject, kind, evidence: format!("{cause}; {found}") }
    }

    /// `None` if its budget has no room.
    fn act(&mut self, action: Action) -> Result<Option<Outcome>> {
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
                return Ok(None);
            }
            let result = self.execute(action.clone());
            let (outcome, line) = (result.outcome.clone(), result.describe());
            self.main_loop.apply(Input::EpilogActed(result))?;
            let pause = pauses.next().filter(|&pause| now() + pause < self.epilog.until);
            match (outcome, pause) {
                (
                    outcome @ Outcome::Refused(
                        Refusal::NoProcessLeft | Refusal::NoFileLeft | Refusal::Gone,
                    ),
                    _,
                ) => return Ok(Some(outcome)),
                (Outcome::Busy(_), Some(pause)) => sleep(pause),
                (outcome, _) => {
                    // Neither a user's other job nor a file that must stay is a fault of the node's.
                    let is_settled = can_wait
                        || matches!(
                            outcome,
                            Outcome::Done
                                | Outcome::DryRun
                                | Outcome::Refused(
                                    Refusal::UserHasJob(_)
                                        | Refusal::AnonymousJob(_)
                                        | Refusal::Kept(_)
                                )
                        );
                    let EpilogReport { actions, undone } = &mut self.report;
                    if is_settled { actions } else { undone }.push(line);
                    return Ok(Some(outcome));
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
            ActionKind::Purge { .. } => self.node.purge(executor, roots, action),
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
