//! Checks the node's mounts, units and scheduler settings for what is known to leak or fail.

mod hierarchy;
mod htcondor;
pub mod own;
mod phantom;
mod slurm;
mod systemd;

use anyhow::Result;

use crate::config::Config;
use crate::domain::checkup::{Checkup, Patient};
use crate::domain::roots::Roots;

/// What every check has to hand.
struct Clinic<'a> {
    config: &'a Config,
    roots: &'a Roots,
    patient: &'a Patient,
    result: Checkup,
}

/// Fails only where a config file that was named cannot be read.
pub fn check(
    config: &Config,
    roots: &Roots,
    patient: &Patient,
    ask_controller: bool,
) -> Result<Checkup> {
    let mut clinic = Clinic { config, roots, patient, result: Checkup::default() };
    clinic.check_release_agents();
    if clinic.check_slurm()? {
        clinic.check_allocation(ask_controller);
    }
    clinic.check_htcondor();
    Ok(clinic.result)
}
