//! Says who wrote a line of the history, and when, by a clock that nobody can set.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::domain::ids::Pid;

/// The field names are a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// The start of the kernel's boot id. Pids and cgroup ids mean nothing in another boot.
    pub boot: String,
    pub pid: Pid,
    /// The seconds since that boot.
    pub uptime: u64,
    /// The seconds for which the node is known to have been up since the history's first stamp.
    pub elapsed: u64,
}

impl Stamp {
    /// Makes the stamp that follows `last`. The time from the last stamp of one boot to the next
    /// boot is not counted, since only the wall clock could tell it.
    pub fn after(last: Option<&Self>, boot: String, pid: Pid, uptime: u64) -> Self {
        let elapsed = match last {
            Some(last) if last.boot == boot => {
                last.elapsed.saturating_add(uptime.saturating_sub(last.uptime))
            }
            Some(last) => last.elapsed.saturating_add(uptime),
            None => 0,
        };
        Self { boot, pid, uptime, elapsed }
    }

    /// The least time that has passed since a line was written. A line with no stamp is at least
    /// as old as the first stamp.
    pub fn since(&self, earlier: Option<&Self>) -> Duration {
        Duration::from_secs(self.elapsed.saturating_sub(earlier.map_or(0, |stamp| stamp.elapsed)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn age_is_counted_through_a_reboot() {
        let stamp = |last, boot: &str, uptime| Stamp::after(last, boot.into(), Pid(1), uptime);
        let first = stamp(None, "a", 500);
        let second = stamp(Some(&first), "a", 600);
        let third = stamp(Some(&second), "b", 30);
        let ages = [None, Some(&first), Some(&second)].map(|one| third.since(one).as_secs());
        assert_eq!(ages, [130, 130, 30]);
    }
}
