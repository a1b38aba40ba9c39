//! One call from an epilog: the steps that it has yet to take, and what follows from each result.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::domain::action::{Action, ActionResult, EndedJob, Operation, OrphanKill, Repair};
use crate::domain::epilog::{
    CgroupsLeft, DescendantsLeft, Epilog, EpilogAnswer, EpilogError, EpilogReading, EpilogReport,
    Reach, SlotUse, UnseenJobs,
};
use crate::domain::ids::{Time, Uid};
use crate::domain::job::JobKey;
use crate::domain::model::jobs::NodeState;
use crate::domain::model::policy::Policy;
use crate::domain::outcome::{Busy, Outcome, PossibleJob, Refusal};
use crate::domain::proof::job_end::EndProof;
use crate::domain::scheduler::SignOfLife;
use crate::domain::text::count;

/// The pauses between readings while the job's last supervisor exits.
const FIRST_READING_PAUSE: Duration = Duration::from_millis(2);
const MAX_READING_PAUSE: Duration = Duration::from_millis(500);
/// The pause after a busy action, which doubles each time.
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(200);
/// Each attempt is audited, so a busy action is not repeated without end.
const MAX_RETRIES: u32 = 3;
/// No intent is recorded while the lock is taken, and the jobs of a full node take it as they end.
const MAX_RETRIES_FOR_LOCK: u32 = 5;

/// A call takes its steps in this order. It skips those that its job gives no cause for.
pub enum Step {
    /// Waits for a scan that began at or after this time, since no events tell the model of new jobs.
    Scan(Time),
    /// Reads what the job has left. That decides the kills, and after those the rest.
    Read,
    Act(Box<Action>),
    /// Surveys the job's files, which decides their purge.
    Survey(DescendantsLeft),
    /// Waits for the controller's word that the user has no other job, and then takes the action.
    AskAboutUser(Uid, Box<Action>),
    /// Waits for a census that begins once this step is reached, which decides the drains.
    Census {
        since: Option<Time>,
    },
}

pub struct Call {
    pub epilog: Arc<Epilog>,
    pub steps: VecDeque<Step>,
    /// The first step is not taken before this.
    pub not_before: Time,
    /// The number of the task that the first step is part of, while that is under way.
    pub task: Option<u64>,
    /// Whether the job has so many cgroups that it gets tasks of its own.
    pub is_huge: bool,
    /// When the last reading came in.
    pub read_at: Time,
    /// `None` once the caller has been answered. Only a drain goes on after that.
    answer: Option<EpilogAnswer>,
    /// What is said of the drains. Any job can leave a cache, so a drain alone is no news.
    drains: Vec<String>,
    /// How often the first step has been repeated.
    retries: u32,
    /// Why the job was last taken to be alive, while the call waits for its end.
    alive: Option<Refusal>,
    /// For each job whose kill has been tried, the repair that allows its removal, if any does.
    removals: BTreeMap<JobKey, Option<Repair>>,
    has_purged: bool,
}

impl Call {
    pub fn new(epilog: Epilog, knows_every_job: bool, now: Time) -> Self {
        let steps =
            if knows_every_job { vec![Step::Read] } else { vec![Step::Scan(now), Step::Read] };
        Self {
            epilog: Arc::new(epilog),
            steps: steps.into(),
            not_before: now,
            task: None,
            is_huge: false,
            read_at: now,
            answer: Some(Ok(EpilogReport::default())),
            drains: Vec::new(),
            retries: 0,
            alive: None,
            removals: BTreeMap::new(),
            has_purged: false,
        }
    }

    pub fn is_answered(&self) -> bool {
        self.answer.is_none()
    }

    /// Gives the answer, once: when no step is left, or when the time is up.
    pub fn take_answer(&mut self, policy: &Policy, now: Time) -> Option<EpilogAnswer> {
        if self.is_answered() || !self.steps.is_empty() && now < self.epilog.until {
            return None;
        }
        self.give_up_unfinished_steps(policy);
        let mut answer = self.answer.take()?;
        if let Ok(report) = &mut answer
            && !(report.actions.is_empty() && report.undone.is_empty())
        {
            report.actions.append(&mut self.drains);
        }
        Some(answer)
    }

    /// A drain rests on no proof of the epilog's, and so goes on. The step that is under way stays until
    /// its result comes in.
    fn give_up_unfinished_steps(&mut self, policy: &Policy) {
        let mut undone = Vec::new();
        for (index, step) in std::mem::take(&mut self.steps).into_iter().enumerate() {
            let is_drain = match &step {
                Step::Census { .. } => true,
                Step::Act(action) => matches!(action.operation, Operation::Reclaim(_)),
                _ => false,
            };
            match &step {
                _ if is_drain => {}
                Step::Scan(_) | Step::Read => {
                    undone.push("the time was up before the job's cgroups were read".to_owned())
                }
                Step::Survey(_) if policy.enforce.contains(&Repair::Purge) => {
                    undone.push("the time was up before the job's files were read".to_owned())
                }
                Step::Act(action) | Step::AskAboutUser(_, action)
                    if action.is_enforced(&policy.enforce) =>
                {
                    undone.push(format!(
                        "the time was up before the {} of {} was done",
                        action.name(),
                        action.subject()
                    ));
                }
                _ => {}
            }
            if is_drain || index == 0 && self.task.is_some() {
                self.steps.push_back(step);
            }
        }
        undone.dedup();
        match self.alive.take() {
            Some(reason) => self.answer = Some(Err(self.still_alive(reason))),
            None => undone.into_iter().for_each(|line| self.report_undone(line)),
        }
    }

    pub fn report(&mut self, line: String) {
        if let Some(Ok(report)) = &mut self.answer {
            report.actions.push(line);
        }
    }

    fn report_undone(&mut self, line: String) {
        if let Some(Ok(report)) = &mut self.answer {
            report.undone.push(line);
        }
    }

    /// Ends the call.
    pub fn fail(&mut self, error: EpilogError) {
        self.steps.clear();
        self.answer = self.answer.take().map(|_| Err(error));
    }

    fn still_alive(&self, reason: Refusal) -> EpilogError {
        let id = self.epilog.job_id.clone().unwrap_or_default();
        EpilogError::StillAlive { scheduler: self.epilog.scheduler.name, id, reason }
    }

    /// Takes the first step off the list.
    pub fn finish_step(&mut self) -> Option<Step> {
        (self.task, self.retries) = (None, 0);
        self.steps.pop_front()
    }

    /// Takes the first step again after a pause. Returns false if there is no time for that.
    fn repeat_step(&mut self, pause: Duration, now: Time) -> bool {
        let has_time = now + pause < self.epilog.until && !self.is_answered();
        if has_time {
            (self.task, self.not_before) = (None, now + pause);
            self.retries += 1;
        }
        has_time
    }

    pub fn on_reading(&mut self, node: &NodeState, reading: EpilogReading, now: Time) {
        (self.read_at, self.alive) = (now, None);
        if reading.is_huge && !self.is_huge && self.repeat_step(Duration::ZERO, now) {
            self.is_huge = true;
            return;
        }
        // A hook leaves out the jobs that run. An epilog waits for its own, since a scheduler starts it
        // while the job's last supervisor still removes its cgroups.
        if let Some(reason) = reading.alive
            && !self.epilog.is_hook()
        {
            // A daemon that serves every job may be waiting for this very call.
            let can_wait = matches!(self.epilog.scheduler.life, SignOfLife::Supervisor(_))
                && reason != Refusal::EpilogOver;
            let pause =
                FIRST_READING_PAUSE.mul_f32(1.5_f32.powi(self.retries.min(20).cast_signed()));
            if can_wait && self.repeat_step(pause.min(MAX_READING_PAUSE), now) {
                self.alive = Some(reason);
            } else {
                self.finish_step();
                self.fail(self.still_alive(reason));
            }
            return;
        }
        self.finish_step();
        if self.is_answered() {
            return;
        }
        match reading.cgroups.iter().try_for_each(|left| self.check_cgroups(node, left)) {
            Ok(()) => self.decide(&node.policy, reading.cgroups, reading.descendants),
            Err(error) => self.fail(error),
        }
    }

    /// Fails unless the job's cgroups were read whole, and are those of the epilog's own node.
    fn check_cgroups(
        &self,
        node: &NodeState,
        CgroupsLeft { job, gap, .. }: &CgroupsLeft,
    ) -> Result<(), EpilogError> {
        if let Some(doubt) = gap {
            return Err(EpilogError::Unreadable(job.key.clone(), doubt.clone()));
        }
        let Some(id) = &self.epilog.job_id else { return Ok(()) };
        let tops = job.trees.iter().map(|tree| &tree.cgroup);
        match node.policy.schedulers.controller_nodes(job.key.scheduler, id, tops, &node.roots) {
            Ok(nodes) if self.epilog.covers(&nodes) => Ok(()),
            _ => Err(EpilogError::OtherNode {
                job: job.key.clone(),
                node: self.epilog.caller.node.clone(),
            }),
        }
    }

    /// Turns a reading into steps. A kill changes what is left, so another reading follows it.
    fn decide(
        &mut self,
        policy: &Policy,
        cgroups: Vec<CgroupsLeft>,
        descendants: Vec<DescendantsLeft>,
    ) {
        for left in cgroups.iter().filter(|left| left.is_populated() && left.slot != SlotUse::InUse)
        {
            if !self.removals.contains_key(&left.job.key) {
                self.removals.insert(left.job.key.clone(), None);
                let kill = Operation::Kill {
                    job: left.job.clone(),
                    proof: EndProof::by_epilog(&self.epilog),
                };
                let found = format!("{} left", count(left.processes, "process", "processes"));
                self.steps.push_back(Step::Act(self.action(kill, &found)));
            }
        }
        if !self.steps.is_empty() {
            return self.steps.push_back(Step::Read);
        }

        for CgroupsLeft { job, slot, .. } in cgroups {
            let allowed_by = self.removals.get(&job.key).copied().unwrap_or(Some(Repair::Remove));
            if let Some(allowed_by) = allowed_by
                && slot == SlotUse::NotTheCallers
                && !job.trees.is_empty()
            {
                let removal = self
                    .action(Operation::Remove { job, allowed_by }, "its cgroups had no process");
                self.steps.push_back(Step::Act(removal));
            }
        }
        if self.epilog.caller.reach >= Reach::Orphans {
            for left in descendants.iter().filter(|left| left.has_orphans) {
                let Some(job) = self.ended_job(left) else { continue };
                let kill = OrphanKill { job, lineages: left.job.lineages.clone() };
                let step = self.if_user_has_no_job(
                    left,
                    self.action(Operation::KillOrphans(kill), "its processes ran on"),
                );
                self.steps.extend(step);
            }
        }
        if self.may_purge(policy) {
            self.steps.extend(descendants.into_iter().map(Step::Survey));
        }
        // Any user can call as a hook, and so must not set the pace of censuses.
        if !self.epilog.is_hook() {
            self.steps.push_back(Step::Census { since: None });
        }
    }

    /// Whether the epilog may purge now. Otherwise the daemon purges later: no call shortens `keep_for`.
    fn may_purge(&self, policy: &Policy) -> bool {
        // Any user can call as a hook, and so must not be able to fill the log with dry runs.
        let may_try = !self.epilog.is_hook() || policy.enforce.contains(&Repair::Purge);
        may_try && self.epilog.caller.reach == Reach::Files && policy.leftovers.keep_for.is_zero()
    }

    /// The repair under which the job's dying cgroups are drained, if they are.
    pub fn drain_allowed_by(&self, policy: &Policy) -> Option<Repair> {
        if policy.enforce.contains(&Repair::Reclaim) {
            Some(Repair::Reclaim)
        } else {
            self.has_purged.then_some(Repair::Purge)
        }
    }

    /// `None` if it is not known which user the job ran as.
    pub fn ended_job(&self, DescendantsLeft { job, .. }: &DescendantsLeft) -> Option<EndedJob> {
        Some(EndedJob {
            instance: job.instance.clone(),
            id: job.id.clone(),
            user: job.user?,
            proof: EndProof::by_epilog(&self.epilog),
            user_unlisted: None,
        })
    }

    pub fn action(&self, operation: Operation, found: &str) -> Box<Action> {
        let evidence = if self.epilog.is_hook() {
            format!(
                "its {} has gone, and another job is starting; {found}",
                self.epilog.scheduler.supervisor()
            )
        } else {
            format!("its epilog has called; {found}")
        };
        Box::new(Action { operation, evidence, epilog: Some(self.epilog.clone()) })
    }

    /// The executor checks the jobs that have a process here. This gives the step that rules out the
    /// others first, or no step if that cannot be done.
    pub fn if_user_has_no_job(
        &mut self,
        left: &DescendantsLeft,
        action: Box<Action>,
    ) -> Option<Step> {
        match left.unseen_jobs {
            UnseenJobs::Impossible => Some(Step::Act(action)),
            UnseenJobs::AskController => Some(Step::AskAboutUser(left.job.user?, action)),
            UnseenJobs::Possible(reason) => {
                self.leave_to_daemon(&action, reason);
                None
            }
        }
    }

    pub fn leave_to_daemon(&mut self, action: &Action, reason: &str) {
        let what =
            if matches!(action.operation, Operation::Purge(_)) { "files" } else { "orphans" };
        self.report(format!(
            "left its {what} to the daemon, since the user may have another job here: {reason}"
        ));
    }

    /// Skips the first step, whose action the budget has no room for.
    pub fn on_no_budget(&mut self, policy: &Policy) {
        // A dying cgroup takes little from the next job, and the daemon comes back to it.
        if let Some(Step::Act(action)) = self.finish_step()
            && action.is_enforced(&policy.enforce)
            && !matches!(action.operation, Operation::Reclaim(_))
        {
            self.report_undone(format!(
                "the budget for {} has no room for {}",
                action.name(),
                action.subject()
            ));
        }
    }

    pub fn on_result(&mut self, result: &ActionResult, now: Time) {
        let ActionResult { action, outcome, .. } = result;
        if let Operation::Reclaim(_) = action.operation {
            self.finish_step();
            return self.drains.push(result.describe());
        }
        let max_retries = match outcome {
            Outcome::Busy(Busy::Locked { .. }) => MAX_RETRIES_FOR_LOCK,
            Outcome::Busy(_) => MAX_RETRIES,
            _ => 0,
        };
        if self.retries < max_retries
            && self.repeat_step(FIRST_RETRY_PAUSE * (1 << self.retries), now)
        {
            return;
        }
        self.finish_step();

        let found_nothing = matches!(
            outcome,
            Outcome::Refused(Refusal::NoProcessLeft | Refusal::NoFileLeft | Refusal::Gone)
        );
        match &action.operation {
            Operation::Kill { job, .. } if *outcome == Outcome::Done => {
                _ = self.removals.insert(job.key.clone(), Some(Repair::Kill))
            }
            Operation::Kill { job, .. } if found_nothing => {
                _ = self.removals.insert(job.key.clone(), Some(Repair::Remove))
            }
            Operation::Purge(_) => self.has_purged |= *outcome == Outcome::Done,
            _ => {}
        }
        match outcome {
            _ if found_nothing => {}
            Outcome::Refused(Refusal::UserMayHaveJob(PossibleJob::Unseen(_))) => {
                self.report_undone(result.describe())
            }
            // Neither a user's other job nor a file that must stay is a fault of the node's.
            Outcome::Done
            | Outcome::DryRun
            | Outcome::Refused(Refusal::UserMayHaveJob(_) | Refusal::Kept(_)) => {
                self.report(result.describe())
            }
            _ => self.report_undone(result.describe()),
        }
    }
}
