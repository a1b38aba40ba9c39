//! Tests that need a real kernel, and no real scheduler.

mod abuse;
mod allocator;
mod daemon;
mod doctor;
mod events;
mod kill;
mod liveness;
mod memory;
mod race;
mod reattach;
mod removal;
mod usage;

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;

use cgsteward_tests::fake::Running;
use cgsteward_tests::steward::{Steward, json_lines};
use cgsteward_tests::{sh, wait_for, wait_until};
use serde_json::Value;

/// A command that has made its decisions, and waits to record them: its audit log is a full pipe.
struct Stall {
    _command: Running,
    pipe: File,
}

impl Stall {
    fn at_audit(steward: &Steward, arguments: &str) -> Self {
        sh(&format!("mkfifo {:?}", steward.file("audit")));
        let mut options = File::options();
        let mut pipe = options
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(steward.file("audit"))
            .unwrap();
        while pipe.write(&[b' '; 4096]).is_ok() {}
        let command = steward.start(arguments);
        wait_until("the write to block", || {
            sh(&format!("cat /proc/{}/task/*/wchan; true", command.pid())).contains("pipe_write")
        });
        Self { _command: command, pipe }
    }

    /// Lets it go on, and returns its first results.
    fn release(mut self, count: usize) -> Vec<Value> {
        let mut bytes = Vec::new();
        wait_for("its results", || {
            self.pipe.read_to_end(&mut bytes).unwrap_err();
            let mut records = json_lines(&String::from_utf8_lossy(&bytes));
            records.retain(|record| record["phase"] == "result");
            Some(records.get(..count)?.to_vec())
        })
    }
}
