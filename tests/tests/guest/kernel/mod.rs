//! Tests that need a real kernel, and no real scheduler.

mod daemon;
mod events;
mod kill;
mod liveness;
mod race;
mod removal;

use std::fs::File;

use cgsteward_tests::fake::Running;
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{sh, wait_for, wait_until};
use serde_json::Value;

/// A command that has made its decisions, and waits to record them on a frozen filesystem.
struct Stall {
    _command: Running,
}

impl Stall {
    const LOG: &str = "/var/tmp/stalled-audit";

    fn at_audit(steward: &Steward, arguments: &str) -> Self {
        File::create(Self::LOG).unwrap();
        sh("fsfreeze --freeze /var/tmp");
        let command = steward.start(&format!("{arguments} --audit-log {}", Self::LOG));
        let wchan = format!("/proc/{}/wchan", command.pid());
        wait_until("the write to block", || cgsteward_tests::read(&wchan).contains("percpu_rwsem"));
        Self { _command: command }
    }

    /// Lets it go on, and returns its first results.
    fn release(self, count: usize) -> Vec<Value> {
        sh("fsfreeze --unfreeze /var/tmp");
        wait_for("its results", || {
            let mut records =
                cgsteward_tests::steward::json_lines(&std::fs::read_to_string(Self::LOG).unwrap());
            records.retain(|record| record["phase"] == "result");
            Some(records.get(..count)?.to_vec())
        })
    }
}
