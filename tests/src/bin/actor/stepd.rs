//! Unusual ways to be a `slurmstepd`, or to become one.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Result, bail};
use rustix::process::{Signal, Uid, WaitOptions, set_parent_process_death_signal, wait};
use rustix::thread::set_thread_res_uid;

use crate::{cue, fork, idle};

/// Says when it is ready. Those that are no supervisor yet become the job's on their cue.
pub fn run(how: &str, job: &str) -> Result<()> {
    let (root, user) = (Uid::ROOT, Uid::from_raw(1000));
    match how {
        // As a slurmstepd does to open a job's files.
        "seteuid" => set_thread_res_uid(root, user, root)?,
        "user" => set_thread_res_uid(user, user, root)?,
        "fork" if fork() == 0 => set_parent_process_death_signal(Some(Signal::KILL))?,
        "fork" => return Ok(wait(WaitOptions::empty()).map(drop)?),
        _ => bail!("no such way: {how}"),
    }
    println!("ready");
    if how == "seteuid" {
        return idle();
    }
    cue()?;
    set_thread_res_uid(root, root, root)?;
    let mut stepd = Command::new("/tmp/slurmstepd");
    Err(stepd.arg0(format!("slurmstepd: [{job}.0]")).env_remove("ACT").exec().into())
}

/// Moves this process to the cgroup from a thread with a name of its own, and says so.
pub fn join_from_a_thread(cgroup: &str) -> Result<()> {
    let file = format!("{cgroup}/cgroup.procs");
    let thread = std::thread::Builder::new().name("worker".to_owned());
    thread.spawn(|| std::fs::write(file, "0"))?.join().expect("it does not panic")?;
    println!("joined");
    Ok(())
}
