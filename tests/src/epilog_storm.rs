//! Many leaked Slurm jobs whose epilogs call at once, as when a large array is cancelled.

use std::fs::File;
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use crate::cgroup::{SlurmTree, attach, destroy, is_v1, make};
use crate::fake::{self, ALICE, Running};
use crate::steward::{Daemon, Steward};
use crate::{is_alive, read, wait_until};

/// The budgets are the defaults. With this grace period, the daemon repairs only for an epilog.
pub const CONFIG: &str = "grace = '1h'";
pub const DAEMON_FLAGS: &str = "--enforce remove,kill";

/// Leaked jobs, every fourth of which has a stray process. Dropping this destroys them.
pub struct LeakedJobs<'a> {
    tree: &'a SlurmTree,
    ids: Range<u32>,
    strays: Vec<Running>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Failures {
    pub calls: usize,
    pub trees_left: usize,
    pub strays_left: usize,
}

impl<'a> LeakedJobs<'a> {
    /// Returns once these are all the jobs that the daemon knows.
    pub fn plant(tree: &'a SlurmTree, daemon: &Daemon, ids: Range<u32>) -> Self {
        daemon.wait_for_metric("jobs{", 0);
        let mut strays = Vec::new();
        for id in ids.clone() {
            let mut leaves = tree.plant(id);
            if !is_v1() {
                make(leaves[0].join("slurm"));
                leaves = vec![make(leaves[0].join("user/task_0"))];
            }
            if id % 4 == 0 {
                let stray = Running::start(Command::new("sleep").arg("3600").uid(ALICE));
                leaves.iter().for_each(|leaf| attach(leaf, stray.pid()));
                strays.push(stray);
            }
        }
        daemon.wait_for_metric("jobs{", ids.end - ids.start);
        Self { tree, ids, strays }
    }

    /// Has one `slurmd` run `cgsteward ARGUMENTS` as each job's Epilog, and waits for them all.
    /// Their standard error goes to the steward's file `epilogs`.
    pub fn call_epilogs(&self, steward: &Steward, daemon: &Daemon, arguments: &str) -> Failures {
        let (Range { start, end }, config) = (&self.ids, steward.file("config"));
        let part =
            format!("epilogs {start} {end} cgsteward --config {} {arguments}", config.display());
        let mut command = Command::new(fake::program("slurmd"));
        command.env("ACT", part).stdout(Stdio::piped());
        command.stderr(File::create(steward.file("epilogs")).expect("a log file"));
        // An emulator starts the callers so slowly that a running daemon would serve them one by one.
        let mut slurmd = daemon.paused(|| {
            let slurmd = Running::start(&mut command);
            wait_until("every epilog to connect", || connections(steward) >= self.ids.len());
            slurmd
        });
        let failed = std::io::read_to_string(slurmd.0.stdout.take().expect("a pipe"));
        Failures {
            calls: failed.expect("text").trim().parse().expect("a count"),
            trees_left: self.ids.clone().filter(|&id| self.tree.has(id)).count(),
            strays_left: self.strays.iter().filter(|stray| is_alive(stray.pid())).count(),
        }
    }
}

impl Drop for LeakedJobs<'_> {
    fn drop(&mut self) {
        self.strays.clear();
        self.ids.clone().flat_map(|id| self.tree.job(id)).for_each(|job| destroy(&job));
    }
}

/// The kernel lists the listener under the socket's path, and each connection, accepted or not.
fn connections(steward: &Steward) -> usize {
    let path = steward.file("socket").display().to_string();
    read("/proc/net/unix").lines().filter(|line| line.ends_with(&path)).count() - 1
}
