//! Limits how many actions of each repair run in any minute.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::policy::Policy;
use crate::domain::action::{Action, Repair};
use crate::domain::ids::Time;

const WINDOW: Duration = Duration::from_mins(1);

/// The times at which each budget was spent on. The limits are the policy's.
#[derive(Default)]
pub struct Budgets(BTreeMap<Account, VecDeque<Time>>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Account {
    Routine(Repair),
    /// What jobs' own epilogs ask for has a budget that is enough for a full node.
    Epilogs(Repair),
}

impl Account {
    /// A hook proves nothing, and a drain rests on no proof, so both are routine work.
    fn of(action: &Action) -> Option<Self> {
        let repair = action.repair()?;
        let is_for_epilog = action.epilog.as_ref().is_some_and(|epilog| !epilog.is_hook());
        Some(if is_for_epilog && repair != Repair::Reclaim {
            Self::Epilogs(repair)
        } else {
            Self::Routine(repair)
        })
    }

    /// `None` is no limit. A repair whose own budget is zero is switched off for epilogs too.
    fn per_minute(self, policy: &Policy) -> Option<usize> {
        let (Self::Routine(repair) | Self::Epilogs(repair)) = self;
        let daemon = policy.daemon.as_ref()?;
        let routine = daemon.budgets.get(&repair).copied().unwrap_or_default();
        Some(match self {
            Self::Epilogs(_) if routine > 0 => routine.max(daemon.epilog_budget),
            _ => routine,
        })
    }
}

impl Budgets {
    /// When the repair's routine budget next has room. `None` if that budget is zero.
    pub fn free_at(&self, repair: Repair, policy: &Policy, now: Time) -> Option<Time> {
        self.account_free_at(Account::Routine(repair), policy, now)
    }

    pub fn has_room_for(&self, action: &Action, policy: &Policy, now: Time) -> bool {
        Account::of(action)
            .is_none_or(|account| self.account_free_at(account, policy, now) == Some(now))
    }

    pub fn spend(&mut self, action: &Action, now: Time) {
        if let Some(account) = Account::of(action) {
            let spent = self.0.entry(account).or_default();
            while spent.pop_front_if(|then| *then + WINDOW <= now).is_some() {}
            spent.push_back(now);
        }
    }

    /// Gives back the share of an action that changed nothing.
    pub fn refund(&mut self, action: &Action) {
        Account::of(action).and_then(|account| self.0.get_mut(&account)?.pop_back());
    }

    fn account_free_at(&self, account: Account, policy: &Policy, now: Time) -> Option<Time> {
        match (account.per_minute(policy), self.0.get(&account)) {
            (Some(0), _) => None,
            (Some(limit), Some(spent)) if spent.len() >= limit => {
                Some(now.max(spent[spent.len() - limit] + WINDOW))
            }
            _ => Some(now),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::action::{Operation, OutsideKill};
    use crate::domain::ids::Uid;
    use crate::testing::daemon_policy;

    #[test]
    fn no_minute_holds_more_than_the_budget() {
        let at = |seconds| Time(Duration::from_secs(seconds));
        let kill = OutsideKill {
            user: Uid(1),
            user_name: String::new(),
            processes: [].into(),
            user_unlisted: at(0),
        };
        let action = Action::new(Operation::KillOutside(kill), "");
        let (policy, mut budgets) = (daemon_policy(2), Budgets::default());
        let spent = [0, 30, 59, 60, 61, 90].map(|seconds| {
            let has_room = budgets.has_room_for(&action, &policy, at(seconds));
            if has_room {
                budgets.spend(&action, at(seconds));
            }
            has_room
        });
        assert_eq!(spent, [true, true, false, true, false, true]);
        assert_eq!(budgets.free_at(Repair::KillOutside, &policy, at(90)), Some(at(120)));
        assert_eq!(budgets.free_at(Repair::Kill, &policy, at(90)), Some(at(90)));
        assert_eq!(budgets.free_at(Repair::Kill, &daemon_policy(0), at(0)), None);
    }
}
