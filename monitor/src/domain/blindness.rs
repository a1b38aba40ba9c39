//! The reasons why a daemon that finds nothing may not have looked, or may not repair what it finds.
//! Each is a warning, and none drains a node.

use std::fmt::Display;

use strum::{EnumIter, IntoStaticStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Blindness {
    /// One of the daemon's tasks, or a reading of a scheduler's files, has not returned.
    Overdue,
    /// A kernel map had no room for all of a job.
    Untraced,
    /// A repair is enforced, and cannot work.
    Enforce,
}

impl Blindness {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// An entry for a report's `unchecked` list.
    pub fn entry(self, reason: impl Display) -> String {
        format!("{}: {reason}", self.name())
    }

    pub fn is_cause_of(self, entry: &str) -> bool {
        entry.split_once(": ").is_some_and(|(name, _)| name == self.name())
    }
}
