//! Holds mom.lock, and starts tasks and hooks as pbs_mom does.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::fs::{FlockOperation, fcntl_lock};

/// Each line of its input has a job's cgroups, a tab and a script. A fork joins those cgroups as
/// root, and runs the script as alice. With no cgroups it stays root.
pub fn run(lock: &str) -> Result<()> {
    let lock = File::create(lock)?;
    fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive)?;
    writeln!(io::stdout(), "ready")?;
    for line in io::stdin().lines() {
        let line = line?;
        let (cgroups, script) = line.split_once('\t').context("no tab")?;
        if super::fork() == 0 {
            let mut task = Command::new("sh");
            for cgroup in cgroups.split_whitespace() {
                fs::write(format!("{cgroup}/cgroup.procs"), "0")?;
                task.uid(1000).gid(1000);
            }
            return Err(task.args(["-c", script]).env_remove("ACT").exec().into());
        }
        rustix::process::wait(rustix::process::WaitOptions::empty())?;
        writeln!(io::stdout(), "done")?;
    }
    Ok(())
}
