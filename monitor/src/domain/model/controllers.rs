//! The questions that wait for each scheduler's controller, and its answers.
//!
//! Ten thousand nodes may share a controller. So planners only queue their questions here, one query
//! takes all that are queued, and the pause between queries grows while the questions are the same.

use std::collections::BTreeMap;
use std::time::Duration;

use super::agenda::Agenda;
use super::policy::Policy;
use super::task::Task;
use crate::domain::controller::{
    ControllerAnswer, ControllerQuery, JobAnswer, JobQuestion, ListedUsers, Scope, UsersAnswer,
    Verdict,
};
use crate::domain::error::TaskError;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::scheduler::Scheduler;

/// The pause between queries grows to `ask_interval` times two to this power.
const MAX_DOUBLINGS: u32 = 4;

/// How soon a question is put.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// It has been answered before, and waits out the back-off.
    Repeat,
    /// It waits only for `ask_interval`.
    New,
    /// An epilog needs the answer, so it waits only for the query that is under way.
    Epilog,
}

impl Urgency {
    pub fn new_if(is_new: bool) -> Self {
        if is_new { Self::New } else { Self::Repeat }
    }
}

#[derive(Default)]
pub struct Controllers {
    controllers: BTreeMap<Scheduler, Controller>,
    /// A user has no job only if no controller lists one, so all of them are asked at once.
    users_question: Option<Urgency>,
    asks_for_pending: bool,
    /// Whether the last question about the users found no controller to ask.
    pub are_absent: bool,
    /// How many controllers have yet to answer about the users, and what the others have said.
    users_awaited: usize,
    users_so_far: Option<UsersAnswer>,
    users: Option<UsersAnswer>,
}

#[derive(Default)]
struct Controller {
    queue: BTreeMap<JobKey, JobQuestion>,
    /// The urgency of the most urgent question in the queue.
    urgency: Option<Urgency>,
    answers: BTreeMap<JobKey, (JobQuestion, JobAnswer)>,
    is_asking: bool,
    last_answered: Option<Time>,
    /// The queries in a row that had no new question, and led to no repair.
    repeats: u32,
}

impl Controller {
    /// `None` while a query is under way.
    fn free_at(&self, urgency: Urgency, interval: Duration, now: Time) -> Option<Time> {
        let pause = match urgency {
            _ if self.is_asking => return None,
            Urgency::Epilog => Duration::ZERO,
            Urgency::New => interval,
            Urgency::Repeat => interval * (1 << self.repeats.min(MAX_DOUBLINGS)),
        };
        Some(self.last_answered.map_or(now, |then| then + pause))
    }
}

impl Controllers {
    /// Queues a question, which stays until it is answered. It keeps the widest scope that the job has
    /// been asked about in, so that one answer serves every planner.
    pub fn ask_about_job(&mut self, key: &JobKey, mut question: JobQuestion, urgency: Urgency) {
        let controller = self.controllers.entry(key.scheduler).or_default();
        let answered = controller.answers.get(key).map(|(earlier, _)| earlier);
        for earlier in controller.queue.get(key).into_iter().chain(answered) {
            if earlier.id == question.id {
                question.scope = question.scope.max(earlier.scope);
                question.nodes.extend(earlier.nodes.iter().cloned());
            }
        }
        controller.queue.insert(key.clone(), question);
        controller.urgency = controller.urgency.max(Some(urgency));
    }

    pub fn ask_about_users(&mut self, urgency: Urgency) {
        self.users_question = self.users_question.max(Some(urgency));
    }

    /// Asks about the users, and also about their pending jobs, which is dear.
    pub fn ask_about_pending_jobs(&mut self, urgency: Urgency) {
        self.ask_about_users(urgency);
        self.asks_for_pending = true;
    }

    /// The latest answer that covers this question, if it was asked for no earlier than `since`.
    pub fn answer(&self, key: &JobKey, question: &JobQuestion, since: Time) -> Option<JobAnswer> {
        let (asked, answer) = self.controllers.get(&key.scheduler)?.answers.get(key)?;
        let is_covered = asked.id == question.id
            && asked.scope >= question.scope
            && question.nodes.is_subset(&asked.nodes);
        if !is_covered || answer.asked < since {
            return None;
        }
        Some(match answer.verdict {
            Verdict::Requeued | Verdict::Awaited | Verdict::MayComeBack(_)
                if question.scope == Scope::Here =>
            {
                JobAnswer { asked: answer.asked, verdict: Verdict::Ended }
            }
            _ => answer.clone(),
        })
    }

    /// The latest answer about the users, if it was asked for no earlier than `since`.
    pub fn users(&self, since: Time) -> Option<&UsersAnswer> {
        self.users.as_ref().filter(|answer| answer.asked >= since)
    }

    /// When this controller's queued questions about jobs will be put.
    pub fn next_query(&self, scheduler: Scheduler, policy: &Policy, now: Time) -> Time {
        let due = |controller: &Controller| {
            controller.free_at(
                controller.urgency.unwrap_or(Urgency::New),
                policy.ask_interval(scheduler),
                now,
            )
        };
        self.controllers.get(&scheduler).and_then(due).unwrap_or(now)
    }

    /// An answer has led to a repair, so the next one may well do so too.
    pub fn end_back_off(&mut self) {
        self.controllers.values_mut().for_each(|controller| controller.repeats = 0);
    }

    pub fn forget_answers(&mut self, is_wanted: impl Fn(&JobKey) -> bool) {
        for controller in self.controllers.values_mut() {
            controller.answers.retain(|key, _| is_wanted(key));
        }
    }

    /// Call this after the planners have queued their questions.
    pub fn plan(&mut self, policy: &Policy, agenda: &mut Agenda) {
        let now = agenda.now;
        let jobs_due = |scheduler: Scheduler, controller: &Controller| {
            controller.free_at(controller.urgency?, policy.ask_interval(scheduler), now)
        };
        let first_jobs_due =
            self.controllers.iter().filter_map(|(&scheduler, one)| jobs_due(scheduler, one)).min();
        let users_due =
            self.users_question.and_then(|urgency| self.all_free_at(urgency, policy, now));
        if !agenda.is_due(first_jobs_due.into_iter().chain(users_due).min()) {
            return;
        }

        // A question that is backing off goes along with any query that is made anyway.
        let can_go_along = |urgency: Urgency| {
            self.all_free_at(urgency.max(Urgency::New), policy, now).is_some_and(|free| free <= now)
        };
        let users_urgency = self.users_question.filter(|&urgency| can_go_along(urgency));
        let is_urgent = users_urgency == Some(Urgency::Epilog);
        if users_urgency.is_some() {
            self.users_awaited = policy.ask_intervals.len();
        }
        for &scheduler in policy.ask_intervals.keys() {
            let controller = self.controllers.entry(scheduler).or_default();
            let are_jobs_due = jobs_due(scheduler, controller).is_some_and(|due| due <= now);
            if !are_jobs_due && users_urgency.is_none() {
                continue;
            }
            let has_new_question = controller.urgency.max(users_urgency) == Some(Urgency::New);
            if has_new_question {
                controller.repeats = 0;
            } else if !is_urgent {
                controller.repeats = controller.repeats.saturating_add(1);
            }
            controller.is_asking = true;
            // The questions about jobs would make an epilog wait longer.
            let takes_jobs_along = are_jobs_due || !is_urgent;
            let jobs = if takes_jobs_along { controller.queue.clone() } else { BTreeMap::new() };
            agenda.start(Task::AskController(ControllerQuery {
                scheduler,
                jobs,
                asks_for_users: users_urgency.is_some(),
                asks_for_pending: users_urgency.is_some() && self.asks_for_pending,
                is_urgent,
            }));
        }
    }

    fn all_free_at(&self, urgency: Urgency, policy: &Policy, now: Time) -> Option<Time> {
        self.controllers.iter().try_fold(now, |latest, (&scheduler, controller)| {
            Some(latest.max(controller.free_at(urgency, policy.ask_interval(scheduler), now)?))
        })
    }

    /// Returns the jobs that the answer has a verdict on.
    pub fn on_answer(&mut self, answer: ControllerAnswer, now: Time) -> Vec<JobKey> {
        let ControllerAnswer { asked, query, verdicts, users } = answer;
        let controller = self.controllers.entry(query.scheduler).or_default();
        controller.is_asking = false;
        // Epilogs must not put the routine questions off for ever, nor must a scheduler that is absent.
        let is_routine_listing = users.is_some() && !query.is_urgent;
        if !query.jobs.is_empty() || is_routine_listing {
            controller.last_answered = Some(now);
        }
        let mut answered = Vec::new();
        for (key, question) in query.jobs {
            if let Some(verdict) = verdicts.get(&question.id).cloned() {
                controller.queue.remove(&key);
                controller.answers.insert(key.clone(), (question, JobAnswer { asked, verdict }));
                answered.push(key);
            }
        }
        if controller.queue.is_empty() {
            controller.urgency = None;
        }
        if query.asks_for_users {
            self.on_users(users.map(|users| UsersAnswer { asked, users }), now);
        }
        answered
    }

    fn on_users(&mut self, answer: Option<UsersAnswer>, now: Time) {
        self.users_so_far = self.users_so_far.take().into_iter().chain(answer).reduce(unite);
        self.users_awaited = self.users_awaited.saturating_sub(1);
        if self.users_awaited > 0 {
            return;
        }
        // A planner that this answer does not satisfy asks again.
        (self.users_question, self.asks_for_pending) = (None, false);
        self.users = self.users_so_far.take();
        self.are_absent = self.users.is_none();
        if self.are_absent {
            let error =
                TaskError::new("no scheduler on this node has a controller that we can ask");
            self.users = Some(UsersAnswer { asked: now, users: Err(error) });
            self.controllers
                .values_mut()
                .for_each(|controller| controller.last_answered = Some(now));
        }
    }
}

/// The older of two answers dates the whole, and an error in either voids it.
fn unite(first: UsersAnswer, second: UsersAnswer) -> UsersAnswer {
    let both = |(one, other): (ListedUsers, ListedUsers)| ListedUsers {
        all: &one.all | &other.all,
        active: &one.active | &other.active,
        of_jobs: one.of_jobs.into_iter().chain(other.of_jobs).collect(),
        pending: one.pending.zip(other.pending).map(|(one, other)| one.join(other)),
    };
    let users = first.users.and_then(|users| Ok((users, second.users?))).map(both);
    UsersAnswer { asked: first.asked.min(second.asked), users }
}
