//! Limits how many actions of one kind run in any minute.

use std::collections::VecDeque;
use std::time::Duration;

use super::ids::Time;

const WINDOW: Duration = Duration::from_mins(1);

pub struct Budget {
    /// `None` is no limit.
    pub per_minute: Option<usize>,
    spent: VecDeque<Time>,
}

impl Budget {
    pub fn new(per_minute: Option<usize>) -> Self {
        Self { per_minute, spent: VecDeque::new() }
    }

    pub fn spend(&mut self, now: Time) -> bool {
        let Some(limit) = self.per_minute else { return true };
        while self.spent.pop_front_if(|then| *then + WINDOW <= now).is_some() {}
        let allowed = self.spent.len() < limit;
        self.spent.extend(allowed.then_some(now));
        allowed
    }

    /// Gives back the share of an action that changed nothing.
    pub fn refund(&mut self) {
        self.spent.pop_back();
    }

    /// When [`Self::spend`] will next succeed. `None` if the budget is zero.
    pub fn available_at(&self, now: Time) -> Option<Time> {
        match self.per_minute {
            Some(limit) if self.spent.len() >= limit => {
                Some(*self.spent.get(self.spent.len() - limit)? + WINDOW)
            }
            _ => Some(now),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_minute_holds_more_than_the_budget() {
        let mut budget = Budget::new(Some(2));
        let at = |seconds| Time(Duration::from_secs(seconds));
        let spent = [0, 30, 59, 60, 61, 90].map(|seconds| budget.spend(at(seconds)));
        assert_eq!(spent, [true, true, false, true, false, true]);
        assert_eq!(budget.available_at(at(90)), Some(at(120)));
        assert_eq!(Budget::new(Some(0)).available_at(at(0)), None);
    }
}
