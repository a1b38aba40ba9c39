//! What each scheduler lets us learn about its jobs.

pub mod command;
pub mod htcondor;
pub mod roll;
pub mod slurm;

use crate::domain::job::JobKey;

/// What a process's arguments say that it is. Users can forge these, so they prove nothing alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Claim {
    Supervises(JobKey),
    /// It serves a job without ever joining its cgroups.
    Assists(JobKey),
    /// It is a supervisor, of a job that we cannot make out.
    Unreadable,
}
