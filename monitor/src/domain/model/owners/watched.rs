//! Some processes, or a job's files, that have stayed without a running job from one reading to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::domain::ids::{ProcessId, Time};
use crate::domain::model::job::ControllerVerdict;
use crate::domain::outcome::{ActionResult, Outcome};
use crate::domain::processes::{ProcessEntry, ProcessTable};

const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(10);

pub struct UnownedGroup {
    /// The oldest comes first.
    pub entries: Vec<ProcessEntry>,
    /// When the first reading that found them ended.
    pub since: Time,
    /// When the latest began.
    pub seen: Time,
    /// For orphans, how some of them got out.
    pub moved: Option<Arc<str>>,
    /// When the controller was last asked, and what it said.
    pub answer: Option<(Time, ControllerVerdict)>,
    /// When the first of the answers in a row that listed no job was asked for.
    pub unlisted_since: Option<Time>,
    /// For a job, since when no other job of its user, and for its files no descendant, has been seen.
    pub clear_since: Option<Time>,
    /// For a job's files, whether the last answer about users listed another job of its user.
    pub(super) is_user_listed: bool,
    /// When the last kill or purge ended, and what came of it.
    pub last_attempt: Option<(Time, Outcome)>,
    attempts: u32,
}

impl UnownedGroup {
    /// Groups that the reading no longer has are dropped, and so are those that `goes_on` denies.
    pub(super) fn follow<K: Ord>(
        mut before: BTreeMap<K, Self>,
        found: BTreeMap<K, Vec<&ProcessEntry>>,
        table: &ProcessTable,
        goes_on: impl Fn(&Self, &[&ProcessEntry]) -> bool,
    ) -> BTreeMap<K, Self> {
        let follow = |(key, entries): (K, Vec<&ProcessEntry>)| {
            let old = before.remove(&key).filter(|old| goes_on(old, &entries));
            let old = old.unwrap_or_else(|| Self::new(table.finished));
            let entries = entries.into_iter().cloned().collect();
            (key, Self { entries, seen: table.began, ..old })
        };
        found.into_iter().map(follow).collect()
    }

    fn new(since: Time) -> Self {
        Self {
            entries: Vec::new(),
            since,
            seen: since,
            moved: None,
            answer: None,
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

    pub fn has_lasted(&self, span: Duration) -> bool {
        span.is_zero() || self.seen >= self.since + span
    }

    pub fn verdict(&self) -> Option<&ControllerVerdict> {
        self.answer.as_ref().map(|(_, verdict)| verdict)
    }

    pub fn record_answer(&mut self, asked: Time, verdict: ControllerVerdict) {
        let is_unlisted = verdict == ControllerVerdict::Ended;
        self.unlisted_since = is_unlisted.then(|| self.unlisted_since.unwrap_or(asked));
        self.answer = Some((asked, verdict));
    }

    /// Whether the controller's last answer was that there is no such job.
    pub fn is_unlisted(&self) -> bool {
        self.verdict() == Some(&ControllerVerdict::Ended)
    }

    /// Whether the controller says that a job is alive after all.
    pub fn is_listed(&self) -> bool {
        matches!(self.verdict(), Some(ControllerVerdict::Listed(_)))
    }

    /// When the next may be made. `None` after a dry run, and until the last one's effect is read.
    pub fn attempt_allowed_at(&self) -> Option<Time> {
        match &self.last_attempt {
            None => Some(self.since),
            Some((_, Outcome::DryRun)) => None,
            Some((then, _)) => {
                let delay = (MIN_RETRY_DELAY * (1 << self.attempts.min(16))).min(MAX_RETRY_DELAY);
                (self.seen > *then).then_some(*then + delay)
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
    use crate::domain::action::{Action, ActionKind, Subject};
    use crate::domain::ids::Uid;
    use crate::domain::outcome::{Effect, Refusal};

    /// The seconds for which each of four such attempts in a row puts off the next.
    fn delays(outcome: &Outcome, changed: bool) -> [u64; 4] {
        let now = Time(Duration::ZERO);
        let mut group = UnownedGroup::new(now);
        let action = Action {
            subject: Subject::User { uid: Uid(1000), name: "alice".to_owned() },
            kind: ActionKind::KillOutside {
                proof_expires: now,
                processes: BTreeSet::new(),
                user_unlisted: now,
            },
            evidence: String::new(),
        };
        let effect = Effect { changed, ..Effect::default() };
        let result = ActionResult { action, outcome: outcome.clone(), effect };
        group.seen = now + MIN_RETRY_DELAY;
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
