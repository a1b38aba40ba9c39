//! What each scheduler lets us learn about its jobs.

pub mod command;
pub mod htcondor;
pub mod roll;
pub mod slurm;

use crate::domain::job::JobKey;

/// An administrator who restarts one of these from inside a job leaves it in that job's cgroups.
const DAEMONS: [&str; 5] = ["slurmd", "slurmctld", "condor_master", "condor_startd", "munged"];

/// Takes a program's name, to which a distribution may have added: Debian has `slurmd-wlm`.
pub fn is_daemon(name: &[u8]) -> bool {
    DAEMONS.iter().any(|daemon| name.starts_with(daemon.as_bytes()))
}

/// What a process's arguments say that it is. Users can forge these, so they prove nothing alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Claim {
    Supervises(JobKey),
    /// It runs a supervisor's program, and supervises no job that has a cgroup of ours to judge.
    Nothing,
    /// It is a supervisor, of a job that we cannot make out.
    Unreadable,
}
