//! Tests that need a real kernel, and no real scheduler.

mod abuse;
mod allocator;
mod check;
mod cluster;
mod containers;
mod daemon;
mod descent;
mod devices;
mod doctor;
mod epilog;
mod epilog_storm;
mod events;
mod fallback;
mod history;
mod kill;
mod layouts;
mod leftovers;
mod liveness;
mod lock;
mod memory;
mod outside;
mod pbs;
mod ps;
mod race;
mod reattach;
mod removal;
mod report;
mod stuck;
mod takeover;
mod usage;
mod user_leftovers;
mod v2 {
    mod sluid;
}

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use cgsteward_tests::cgroup::attach;
use cgsteward_tests::fake::{self, Running};
use cgsteward_tests::steward::{Steward, json_lines};
use cgsteward_tests::{
    FrozenDisk, is_alive, read, sh, wait_for, wait_until, wait_until_blocked, write,
};
use serde_json::Value;

fn with_squeue(script: &str, config: &str) -> Steward {
    Steward::new(&format!("grace = '0s'\n{}{config}", fake::squeue(script)))
}

/// A root process that keeps its own memory lock once [`wedge`] is called, with `/var/tmp` frozen.
fn wedgeable(program: &str) -> Running {
    let file = sh("mktemp /var/tmp/wedgeXXXXXX");
    write(&file, "x");
    let mut command = Command::new(fake::program(program));
    let actor = Running::start(command.env("ACT", format!("wedge {file}")).stdin(Stdio::piped()));
    wait_until("it to wait for its cue", || {
        read(format!("/proc/{}/stack", actor.pid())).contains("pipe_read")
    });
    actor
}

fn wedge(actor: &mut Running) {
    drop(actor.0.stdin.take());
    wait_until_blocked(actor.pid());
}

/// Freezes `/var/tmp`, and leaves a process in these cgroups that cannot finish its exit.
fn block_in_exit(cgroups: &[PathBuf]) -> (FrozenDisk, Running) {
    let mut actor = fake::actor("linger /var/tmp/lingering");
    let mut actor = Running::start(actor.stdin(Stdio::piped()).stdout(Stdio::piped()));
    actor.0.stdout.as_mut().unwrap().read_exact(&mut [0; 5]).unwrap();
    cgroups.iter().for_each(|dir| attach(dir, actor.pid()));
    let frozen = FrozenDisk::new();
    wedge(&mut actor);
    (frozen, actor)
}

/// A command that has made its decisions, and waits to record them: its audit log is a full pipe.
struct Stall {
    _command: Running,
    pipe: File,
}

impl Stall {
    fn at_audit(steward: &Steward, arguments: &str) -> Self {
        Self::after(steward, arguments, || ()).0
    }

    /// `cause` runs once the command has started, and gives it something to act on.
    fn after<T>(steward: &Steward, arguments: &str, cause: impl FnOnce() -> T) -> (Self, T) {
        sh(&format!("mkfifo {:?}", steward.file("audit")));
        let mut options = File::options();
        let mut pipe = options
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(steward.file("audit"))
            .unwrap();
        while pipe.write(&[b' '; 4096]).is_ok() {}
        let (command, caused) = (steward.start(arguments), cause());
        wait_until("the write to block", || {
            sh(&format!("cat /proc/{}/task/*/stack; true", command.pid())).contains("pipe_write")
        });
        (Self { _command: command, pipe }, caused)
    }

    /// Lets it go on until this process has died.
    fn release_until_dead(&mut self, pid: u32) {
        self.release_until("it to die", || !is_alive(pid));
    }

    fn release_until(&mut self, what: &str, holds: impl Fn() -> bool) {
        wait_until(what, || {
            self.pipe.read_to_end(&mut Vec::new()).unwrap_err();
            holds()
        });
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
