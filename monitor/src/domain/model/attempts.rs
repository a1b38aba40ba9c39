//! Paces the attempts at one repair of one subject.

use std::time::Duration;

use crate::domain::action::ActionResult;
use crate::domain::ids::Time;
use crate::domain::outcome::{Outcome, Refusal};
use crate::domain::proof::job_end::Silence;

const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(10);
/// What a user owns can stay for weeks, and each attempt asks the controller for all pending jobs.
const MAX_DELAY_WHILE_KEPT: Duration = Duration::from_hours(6);

#[derive(Default)]
pub struct Attempts {
    /// When the last one ended, and what came of it.
    last: Option<(Time, Outcome)>,
    repeats: u32,
}

impl Attempts {
    pub fn last_ended(&self) -> Option<Time> {
        self.last.as_ref().map(|(then, _)| *then)
    }

    /// When the next attempt may be made. `None` after a dry run, and until one of the `readings` has
    /// shown the effect of the last attempt.
    pub fn allowed_at(&self, readings: Silence) -> Option<Time> {
        match &self.last {
            None => Some(readings.since),
            Some((_, Outcome::DryRun)) => None,
            Some((then, outcome)) => {
                let is_kept = matches!(outcome, Outcome::Refused(Refusal::UserKept(_)));
                let longest = if is_kept { MAX_DELAY_WHILE_KEPT } else { MAX_RETRY_DELAY };
                let delay = (MIN_RETRY_DELAY * (1 << self.repeats.min(16))).min(longest);
                (readings.last_seen > *then).then_some(*then + delay)
            }
        }
    }

    pub fn describe(&self) -> Option<String> {
        Some(format!("last attempt: {}", self.last.as_ref()?.1.reason()?))
    }

    pub fn record(&mut self, result: &ActionResult, now: Time) {
        let backs_off = self.last.is_some() && !result.outlasted_proof();
        self.repeats = if backs_off { self.repeats.saturating_add(1) } else { 0 };
        self.last = Some((now, result.outcome.clone()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::action::{Action, Operation, OutsideKill};
    use crate::domain::ids::Uid;
    use crate::domain::outcome::Effect;

    /// The seconds for which each of four such attempts in a row puts off the next.
    fn delays(outcome: &Outcome, changed: bool) -> [u64; 4] {
        let now = Time(Duration::ZERO);
        let mut attempts = Attempts::default();
        let kill = OutsideKill {
            user: Uid(1000),
            user_name: String::new(),
            processes: [].into(),
            user_unlisted: now,
        };
        let action = Action::new(Operation::KillOutside(kill), "");
        let effect = Effect { changed, ..Effect::default() };
        let result = ActionResult { action, outcome: outcome.clone(), effect };
        let readings = Silence { since: now, last_seen: now + MIN_RETRY_DELAY };
        [(); 4].map(|()| {
            attempts.record(&result, now);
            attempts.allowed_at(readings).unwrap().since(now).as_secs()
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
