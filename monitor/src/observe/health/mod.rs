//! Checks the node's mounts, units and scheduler settings for what is known to leak or fail.

mod hierarchy;
mod htcondor;
pub mod own;
mod phantom;
mod slurm;
mod slurm_settings;
mod systemd;

use anyhow::Result;

use crate::config::Config;
use crate::domain::checkup::{Checkup, Patient, Status};
use crate::domain::job::Scheduler;
use crate::domain::roots::Roots;

/// What every check has to hand.
struct Clinic<'a> {
    config: &'a Config,
    roots: &'a Roots,
    patient: &'a Patient,
    result: Checkup,
}

/// The error is that of a config file that was named and cannot be read. The other checks still run.
pub fn check(
    config: &Config,
    roots: &Roots,
    patient: &Patient,
    ask_controller: bool,
) -> (Checkup, Result<()>) {
    let mut clinic = Clinic { config, roots, patient, result: Checkup::default() };
    clinic.check_release_agents();
    let read = clinic.check_slurm(ask_controller);
    clinic.check_htcondor();
    (clinic.result, read)
}

impl Clinic<'_> {
    /// What to say when a scheduler's config is not to be had: on a node without it, that is right.
    fn status_without(&self, scheduler: Scheduler) -> Status {
        let runs_here = self.patient.bases.iter().any(|(_, owner)| *owner == scheduler)
            || self.patient.jobs.iter().any(|job| job.key.scheduler() == scheduler);
        if runs_here { Status::Unchecked } else { Status::Skipped }
    }
}
