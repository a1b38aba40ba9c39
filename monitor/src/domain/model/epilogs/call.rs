//! One call from an epilog: the steps that it has yet to take, and what follows from each result.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::by_user::{RecentCalls, enforced_categories};
use super::user_check::{TOO_SLOW, UserCheck};
use crate::domain::action::{Action, ActionResult, EndedJob, Operation, OrphanKill, Repair};
use crate::domain::blindness::Blindness;
use crate::domain::epilog::{
    CgroupsLeft, DescendantQuery, DescendantsLeft, Epilog, EpilogAnswer, EpilogError,
    EpilogReading, EpilogReport, Reach, SlotUse,
};
use crate::domain::ids::{Time, Uid};
use crate::domain::job::JobKey;
use crate::domain::model::controllers::Controllers;
use crate::domain::model::jobs::NodeState;
use crate::domain::model::policy::Policy;
use crate::domain::model::processes::ProcessState;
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
/// A drain that has not begun this long after the call's timeout is left to the daemon.
const DRAIN_PATIENCE: Duration = Duration::from_mins(1);

/// A call takes its steps in this order. It skips those that its job gives no cause for.
pub enum Step {
    /// Waits for a scan that began at or after this time, since no events tell the model of new jobs.
    Scan(Time),
    /// Reads what the job has left. That decides the kills, and after those the rest.
    Read,
    Act(Box<Action>),
    /// Surveys the job's files, which decides their purge.
    Survey(DescendantsLeft),
    /// Surveys what the job's user owns, which decides the purges by user.
    SurveyUser(Uid),
    /// Takes the action unless the job's user may have another job here.
    ActAfterUserCheck(UserCheck, Box<Action>),
    /// Waits for a census that begins once this step is reached, which decides the drains.
    Census {
        since: Option<Time>,
    },
}

impl Step {
    /// The action that the step is ready to take.
    pub fn ready_action(&self) -> Option<&Action> {
        match self {
            Self::Act(action) => Some(action),
            Self::ActAfterUserCheck(check, action) if !check.waits_for_controller() => Some(action),
            _ => None,
        }
    }

    fn is_part_of_drain(&self) -> bool {
        match self {
            Self::Census { .. } => true,
            Self::Act(action) => matches!(action.operation, Operation::Reclaim(_)),
            _ => false,
        }
    }
}

/// What has come of the kill of one job's processes.
#[derive(Clone, Copy)]
enum KillResult {
    NotDone,
    Killed,
    NothingToKill,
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
    read_at: Time,
    /// `None` once the caller has been answered. Only a drain goes on after that.
    unsent_answer: Option<EpilogAnswer>,
    /// What is said of the drains. Any job can leave a cache, so a drain alone is no news.
    drains: Vec<String>,
    /// How often the first step has been repeated.
    retries: u32,
    /// Why the job was last taken to be alive, while the call waits for its end.
    sign_of_life: Option<Refusal>,
    kills: BTreeMap<JobKey, KillResult>,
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
            unsent_answer: Some(Ok(EpilogReport::default())),
            drains: Vec::new(),
            retries: 0,
            sign_of_life: None,
            kills: BTreeMap::new(),
            has_purged: false,
        }
    }

    pub fn is_answered(&self) -> bool {
        self.unsent_answer.is_none()
    }

    pub fn is_finished(&self, now: Time) -> bool {
        let has_waited_enough = self.task.is_none() && now >= self.epilog.until + DRAIN_PATIENCE;
        self.is_answered() && (self.steps.is_empty() || has_waited_enough)
    }

    /// Gives the answer, once: when no step is left, or when the time is up.
    pub fn take_answer(&mut self, policy: &Policy, now: Time) -> Option<EpilogAnswer> {
        let is_over = self.steps.is_empty() || now >= self.epilog.until;
        if self.is_answered() || !is_over {
            return None;
        }
        self.give_up_unfinished_steps(policy);
        let mut answer = self.unsent_answer.take()?;
        if let Ok(report) = &mut answer
            && !report.is_empty()
        {
            report.actions.append(&mut self.drains);
        }
        Some(answer)
    }

    /// A drain rests on no proof of the epilog's, and so goes on. The step that is under way stays until
    /// its result comes in.
    fn give_up_unfinished_steps(&mut self, policy: &Policy) {
        if let Some(reason) = self.sign_of_life.take() {
            self.set_error(self.still_alive(reason));
        } else {
            self.report_unfinished_steps(policy);
        }
        let under_way = self.task.and_then(|_| self.steps.pop_front());
        self.steps.retain(Step::is_part_of_drain);
        under_way.into_iter().for_each(|step| self.steps.push_front(step));
    }

    fn report_unfinished_steps(&mut self, policy: &Policy) {
        let steps = std::mem::take(&mut self.steps);
        // A slow controller is no fault of the node's, and so must not drain it.
        let waits_for_controller = matches!(steps.front(), Some(Step::ActAfterUserCheck(check, _)) if check.waits_for_controller());
        for step in steps.iter().filter(|step| !step.is_part_of_drain()) {
            match step {
                Step::ActAfterUserCheck(_, action) if waits_for_controller => {
                    self.leave_to_daemon(what_is_left(action), TOO_SLOW)
                }
                Step::Survey(_) if waits_for_controller => self.leave_to_daemon("files", TOO_SLOW),
                Step::SurveyUser(_) if waits_for_controller => {
                    self.leave_to_daemon("user's files", TOO_SLOW)
                }
                Step::SurveyUser(_) => self
                    .report_undone("the time was up before the user's files were read".to_owned()),
                Step::Scan(_) | Step::Read => self
                    .report_undone("the time was up before the job's cgroups were read".to_owned()),
                Step::Survey(_) if policy.enforce.contains(&Repair::Purge) => self
                    .report_undone("the time was up before the job's files were read".to_owned()),
                Step::Act(action) | Step::ActAfterUserCheck(_, action)
                    if action.is_enforced(&policy.enforce) =>
                {
                    let (name, subject) = (action.name(), action.subject());
                    self.report_undone(format!(
                        "the time was up before the {name} of {subject} was done"
                    ));
                }
                _ => {}
            }
        }
        self.steps = steps;
    }

    pub fn report(&mut self, line: String) {
        if let Some(Ok(report)) = &mut self.unsent_answer {
            report.actions.push(line);
        }
    }

    /// A user's excess is no fault of the node's, and so fails no call.
    pub fn report_untraced(&mut self, jobs: &[DescendantQuery], processes: &ProcessState) {
        for DescendantQuery { instance, id, .. } in jobs {
            let Some(map) = processes.descent.lacked_room_in(instance) else { continue };
            let line = Blindness::Untraced.entry(format!("there was no room for all the {} of {} job {id}, so its files stay, and orphans may have been missed",
                map.contents(), instance.job.scheduler.name));
            self.warn(line);
        }
    }

    pub fn warn(&mut self, line: String) {
        if let Some(Ok(report)) = &mut self.unsent_answer
            && !report.warnings.contains(&line)
        {
            report.warnings.push(line);
        }
    }

    pub fn report_undone(&mut self, line: String) {
        if let Some(Ok(report)) = &mut self.unsent_answer
            && !report.undone.contains(&line)
        {
            report.undone.push(line);
        }
    }

    fn has_reported(&self) -> bool {
        matches!(&self.unsent_answer, Some(Ok(report)) if !report.is_empty())
    }

    /// Ends the call.
    fn fail(&mut self, error: EpilogError) {
        self.steps.clear();
        self.set_error(error);
    }

    /// The caller is still told of all that has been done.
    fn set_error(&mut self, error: EpilogError) {
        if self.has_reported() {
            self.report_undone(error.to_string());
        } else if !self.is_answered() {
            self.unsent_answer = Some(Err(error));
        }
    }

    fn still_alive(&self, reason: Refusal) -> EpilogError {
        let (scheduler, id) =
            (self.epilog.scheduler.name, self.epilog.job_id.clone().unwrap_or_default());
        if self.has_reported() {
            EpilogError::AliveAgain { scheduler, id, reason }
        } else {
            EpilogError::StillAlive { scheduler, id, reason }
        }
    }

    /// Takes the steps that need no task, as far as what they wait for has come.
    pub fn take_waiting_steps(
        &mut self,
        last_scan: Option<Time>,
        controllers: &mut Controllers,
        calls: &RecentCalls,
        now: Time,
    ) {
        while self.task.is_none() {
            match self.steps.front_mut() {
                Some(Step::Scan(since)) if last_scan >= Some(*since) => {}
                Some(Step::ActAfterUserCheck(check, action)) => {
                    let Err(reason) = check.run(action, controllers, calls, now) else { return };
                    let what = what_is_left(action);
                    self.leave_to_daemon(what, &reason);
                }
                _ => return,
            }
            self.finish_step();
        }
    }

    /// Takes the first step off the list.
    pub fn finish_step(&mut self) -> Option<Step> {
        (self.task, self.retries) = (None, 0);
        self.steps.pop_front()
    }

    /// Takes the first step again after a pause. Returns false if there is no time for that.
    fn try_schedule_retry(&mut self, pause: Duration, now: Time) -> bool {
        let has_time = now + pause < self.epilog.until && !self.is_answered();
        if has_time {
            (self.task, self.not_before) = (None, now + pause);
            self.retries += 1;
        }
        has_time
    }

    pub fn on_reading(&mut self, node: &NodeState, reading: EpilogReading, now: Time) {
        (self.read_at, self.sign_of_life) = (now, None);
        if reading.is_huge && !self.is_huge && self.try_schedule_retry(Duration::ZERO, now) {
            self.is_huge = true;
            return;
        }
        // A hook leaves out the jobs that run. An epilog waits for its own, since a scheduler starts it
        // while the job's last supervisor still removes its cgroups.
        if let Some(reason) = reading.sign_of_life
            && !self.epilog.is_hook()
        {
            // Only a supervisor goes by itself. A daemon such as pbs_mom keeps the job until this call returns.
            let can_wait = matches!(self.epilog.scheduler.life, SignOfLife::Supervisor(_))
                && reason != Refusal::EpilogOver;
            let pause =
                FIRST_READING_PAUSE.mul_f32(1.5_f32.powi(self.retries.min(20).cast_signed()));
            if can_wait && self.try_schedule_retry(pause.min(MAX_READING_PAUSE), now) {
                self.sign_of_life = Some(reason);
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
        let (mut cgroups, mut descendants) = (Vec::new(), reading.descendants);
        for left in reading.cgroups {
            match self.check_cgroups(node, &left) {
                Ok(()) => cgroups.push(left),
                // A hook goes on with its other jobs.
                Err(error) if self.epilog.is_hook() => {
                    descendants.retain(|other| other.job.instance.job != left.job.key);
                    self.report_undone(error.to_string());
                }
                Err(error) => return self.fail(error),
            }
        }
        self.decide(&node.policy, cgroups, descendants);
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
            if !self.kills.contains_key(&left.job.key) {
                self.kills.insert(left.job.key.clone(), KillResult::NotDone);
                let kill = Operation::Kill {
                    job: left.job.clone(),
                    proof: EndProof::by_epilog(&self.epilog),
                };
                let found = format!("{} left", count(left.processes, "process", "processes"));
                self.steps.push_back(Step::Act(self.action(kill, &found)));
            }
        }
        let has_queued_a_kill = !self.steps.is_empty();
        if has_queued_a_kill {
            self.steps.push_back(Step::Read);
            return;
        }

        for CgroupsLeft { job, slot, .. } in cgroups {
            let allowed_by = match self.kills.get(&job.key) {
                Some(KillResult::NotDone) => continue,
                Some(KillResult::Killed) => Repair::Kill,
                Some(KillResult::NothingToKill) | None => Repair::Remove,
            };
            if slot == SlotUse::NotTheCallers && !job.trees.is_empty() {
                let removal = self
                    .action(Operation::Remove { job, allowed_by }, "its cgroups had no process");
                self.steps.push_back(Step::Act(removal));
            }
        }
        if self.epilog.caller.reach >= Reach::Orphans {
            descendants.iter().for_each(|left| self.queue_kills(left));
        }
        if self.may_purge(policy) {
            self.steps.extend(descendants.into_iter().map(Step::Survey));
            if !enforced_categories(policy).is_empty() {
                self.steps.extend(self.epilog.caller.user.map(Step::SurveyUser));
            }
        }
        // Any user can call as a hook, and so must not set the pace of censuses.
        if !self.epilog.is_hook() {
            self.steps.push_back(Step::Census { since: None });
        }
    }

    fn queue_kills(&mut self, left: &DescendantsLeft) {
        let Some(job) = self.ended_job(left) else { return };
        let kill = OrphanKill { job, lineages: left.job.lineages.clone() };
        for (is_needed, operation, found) in [
            (left.has_orphans, Operation::KillOrphans(kill.clone()), "its processes ran on"),
            (left.has_containers, Operation::KillContainers(kill.clone()), "its containers ran on"),
        ] {
            if is_needed {
                let check = self.user_check(left, &kill.job);
                self.steps.push_back(Step::ActAfterUserCheck(check, self.action(operation, found)));
            }
        }
    }

    /// Whether the epilog may purge now. Otherwise the daemon purges later: no call shortens `keep_for`.
    fn may_purge(&self, policy: &Policy) -> bool {
        // Any user can call as a hook, and so must not be able to fill the log with dry runs.
        let may_try = !self.epilog.is_hook() || policy.enforce.contains(&Repair::Purge);
        may_try && self.epilog.reaches_files() && policy.leftovers.keep_for.is_zero()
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

    pub fn user_check(&self, left: &DescendantsLeft, job: &EndedJob) -> UserCheck {
        UserCheck::new(job.user, left.unseen_jobs, self.read_at)
    }

    fn leave_to_daemon(&mut self, what: &str, reason: &str) {
        self.report(format!(
            "left its {what} to the daemon, since the user may have another job here: {reason}"
        ));
    }

    /// Skips the first step, whose action the budget has no room for.
    pub fn on_no_budget(&mut self, policy: &Policy) {
        // A dying cgroup takes little from the next job, and the daemon comes back to it.
        if let Some(Step::Act(action) | Step::ActAfterUserCheck(_, action)) = self.finish_step()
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
            && self.try_schedule_retry(FIRST_RETRY_PAUSE * (1 << self.retries), now)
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
                _ = self.kills.insert(job.key.clone(), KillResult::Killed)
            }
            Operation::Kill { job, .. } if found_nothing => {
                _ = self.kills.insert(job.key.clone(), KillResult::NothingToKill)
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
            | Outcome::Refused(
                Refusal::UserMayHaveJob(_)
                | Refusal::Kept(_)
                | Refusal::UserKept(_)
                | Refusal::UseUnknown(_),
            ) => self.report(result.describe()),
            _ => self.report_undone(result.describe()),
        }
    }
}

fn what_is_left(action: &Action) -> &'static str {
    match action.operation {
        Operation::Purge(_) => "files",
        Operation::PurgeIpc(_) => "user's IPC objects",
        Operation::PurgeScratch(_) => "user's scratch files",
        Operation::KillContainers(_) => "containers",
        _ => "orphans",
    }
}
