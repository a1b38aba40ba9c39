//! Some processes, or a job's files, that have stayed without a running job from one reading to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::domain::action::ActionResult;
use crate::domain::ids::{ProcessId, Time};
use crate::domain::outcome::Outcome;
use crate::domain::processes::{ProcessEntry, ProcessTable};
use crate::domain::proof::job_end::Silence;

const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(10);

pub struct UnownedGroup {
    /// The oldest process comes first.
    pub entries: Vec<ProcessEntry>,
    /// The readings in a row that have found the group with no running job.
    pub silence: Silence,
    /// For orphans, how some of them got out of their job.
    pub moved: Option<Arc<str>>,
    /// When the first of the controller's answers in a row that listed no job was asked for.
    pub unlisted_since: Option<Time>,
    /// For a job, since when no other job of its user has been seen, and for its files no descendant.
    pub clear_since: Option<Time>,
    /// For a job's files, whether the last answer about users listed another job of its user.
    pub is_user_listed: bool,
    /// When the last kill or purge ended, and what came of it.
    pub last_attempt: Option<(Time, Outcome)>,
    attempts: u32,
}

impl UnownedGroup {
    /// Gives the groups that a reading has `found`. Each keeps its past if `is_same` says that it is
    /// the group that had that key before.
    pub fn follow<K: Ord>(
        mut before: BTreeMap<K, Self>,
        found: BTreeMap<K, Vec<&ProcessEntry>>,
        table: &ProcessTable,
        is_same: impl Fn(&Self, &[&ProcessEntry]) -> bool,
    ) -> BTreeMap<K, Self> {
        let follow = |(key, entries): (K, Vec<&ProcessEntry>)| {
            let old = before.remove(&key).filter(|old| is_same(old, &entries));
            let mut group = old.unwrap_or_else(|| Self::new(table.finished));
            group.entries = entries.into_iter().cloned().collect();
            group.silence.last_seen = table.began;
            (key, group)
        };
        found.into_iter().map(follow).collect()
    }

    fn new(since: Time) -> Self {
        Self {
            entries: Vec::new(),
            silence: Silence { since, last_seen: since },
            moved: None,
            unlisted_since: None,
            clear_since: None,
            is_user_listed: false,
            last_attempt: None,
            attempts: 0,
        }
    }

    pub(super) fn has_any_of(&self, entries: &[&ProcessEntry]) -> bool {
        let own = self.processes();
        entries.iter().any(|entry| own.contains(&entry.process.id))
    }

    pub fn processes(&self) -> BTreeSet<ProcessId> {
        self.entries.iter().map(|entry| entry.process.id).collect()
    }

    /// Takes when the controller was asked, if its latest answer lists no job.
    pub fn note_unlisted(&mut self, asked: Option<Time>) {
        self.unlisted_since = asked.map(|asked| self.unlisted_since.unwrap_or(asked));
    }

    /// When the next attempt may be made. `None` after a dry run, and until a reading has shown the
    /// effect of the last attempt.
    pub fn attempt_allowed_at(&self) -> Option<Time> {
        match &self.last_attempt {
            None => Some(self.silence.since),
            Some((_, Outcome::DryRun)) => None,
            Some((then, _)) => {
                let delay = (MIN_RETRY_DELAY * (1 << self.attempts.min(16))).min(MAX_RETRY_DELAY);
                (self.silence.last_seen > *then).then_some(*then + delay)
            }
        }
    }

    pub fn describe_attempt(&self) -> Option<String> {
        Some(format!("last attempt: {}", self.last_attempt.as_ref()?.1.reason()?))
    }

    pub fn record_attempt(&mut self, result: &ActionResult, now: Time) {
        let backs_off = self.last_attempt.is_some() && !result.outlasted_proof();
        self.attempts = if backs_off { self.attempts.saturating_add(1) } else { 0 };
        self.last_attempt = Some((now, result.outcome.clone()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::action::{Action, Operation, OutsideKill};
    use crate::domain::ids::Uid;
    use crate::domain::outcome::{Effect, Refusal};

    /// The seconds for which each of four such attempts in a row puts off the next.
    fn delays(outcome: &Outcome, changed: bool) -> [u64; 4] {
        let now = Time(Duration::ZERO);
        let mut group = UnownedGroup::new(now);
        let kill = OutsideKill {
            user: Uid(1000),
            user_name: String::new(),
            processes: BTreeSet::new(),
            user_unlisted: now,
        };
        let action = Action::new(Operation::KillOutside(kill), "");
        let effect = Effect { changed, ..Effect::default() };
        let result = ActionResult { action, outcome: outcome.clone(), effect };
        group.silence.last_seen = now + MIN_RETRY_DELAY;
        [(); 4].map(|()| {
            group.record_attempt(&result, now);
            group.attempt_allowed_at().unwrap().since(now).as_secs()
        })
    }

    #[test]
    fn only_an_action_that_got_on_until_its_proof_expired_does_not_back_off() {
        let expired = Refusal::ProofExpired.into();
        assert_eq!(delays(&expired, true), [1; 4]);
        assert_eq!(delays(&expired, false), [1, 2, 4, 8]);
        assert_eq!(delays(&Outcome::Done, true), [1, 2, 4, 8]);
    }
}
