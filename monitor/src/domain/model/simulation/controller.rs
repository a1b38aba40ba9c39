//! The simulated controllers, and how sparingly they are asked.

use super::*;
use crate::domain::controller::{ControllerQuery, ListedUsers, Scope, Verdict};

/// Answers a query. Only the controller of job 0's scheduler lists users.
pub fn answer(
    query: ControllerQuery,
    now: Time,
    is_down: bool,
    verdict: impl Fn(usize, Scope) -> Verdict,
    users: impl FnOnce() -> ListedUsers,
) -> Input {
    let down = TaskError::new("down");
    let mut verdicts = BTreeMap::new();
    for (job, question) in &query.jobs {
        let verdict = if is_down {
            Verdict::NoAnswer(down.clone())
        } else {
            verdict(index_of(job), question.scope)
        };
        verdicts.insert(question.id.clone(), verdict);
    }
    let lists_users = query.asks_for_users && query.scheduler == key(0).scheduler;
    let users = lists_users.then(|| {
        if is_down {
            Err(down)
        } else {
            let users = users();
            Ok(ListedUsers { pending: users.pending.filter(|_| query.asks_for_pending), ..users })
        }
    });
    Input::ControllerAnswered(ControllerAnswer { asked: now, query, verdicts, users })
}

/// The routine queries that each controller has had, by when they were made.
#[derive(Default)]
pub struct Queries(BTreeMap<Scheduler, Vec<Time>>);

impl Queries {
    /// Asserts that the query leaves the controller its pause.
    pub fn add(&mut self, query: &ControllerQuery, policy: &Policy, now: Time) {
        if query.jobs.is_empty() && (query.is_urgent || query.scheduler != key(0).scheduler) {
            return;
        }
        let times = self.0.entry(query.scheduler).or_default();
        assert!(
            times.last().is_none_or(|&last| now >= last + policy.ask_interval(query.scheduler)),
            "asked too soon"
        );
        times.push(now);
    }

    pub fn count(&self) -> usize {
        self.0.values().map(Vec::len).sum()
    }
}
