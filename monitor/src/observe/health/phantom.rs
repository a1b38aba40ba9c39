//! Looks for resources that Slurm's controller has booked here and that no job holds.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::Clinic;
use crate::domain::checkup::Status;
use crate::domain::job::Scheduler;
use crate::domain::report::{Finding, Kind};
use crate::kernel;
use crate::scheduler::slurm::allocation::Booking;
use crate::scheduler::slurm::controller;

const NAME: &str = "Slurm allocation";
const BETWEEN_READINGS: Duration = Duration::from_secs(1);

impl Clinic<'_> {
    pub(super) fn check_allocation(&mut self, ask_controller: bool) {
        match self.phantoms(ask_controller) {
            Ok(found) => self.result.expect_none(
                NAME,
                "the controller has booked only what jobs hold",
                found,
            ),
            Err(error) => self.result.note(NAME, Status::Unchecked, format!("{error:#}")),
        }
    }

    fn phantoms(&self, ask_controller: bool) -> Result<Vec<Finding>> {
        ensure!(ask_controller, "`check_allocation` under [slurm] is off");
        ensure!(kernel::is_root(), "only root sees every job");
        let mut findings = Vec::new();
        for node in controller::own_names(&self.config.slurm)?.split(',') {
            let booking = Booking::ask(&self.config.slurm, node)?;
            let found = self.compare(node, &booking);
            ensure!(
                booking.is_comparable() || !found.is_empty(),
                "a job here is exclusive, spans nodes, or is starting or ending"
            );
            if !found.is_empty() {
                std::thread::sleep(BETWEEN_READINGS);
                ensure!(
                    Booking::ask(&self.config.slurm, node)? == booking,
                    "two readings differed, as jobs came and went"
                );
                findings.extend(found);
            }
        }
        Ok(findings)
    }

    fn compare(&self, node: &str, booking: &Booking) -> Vec<Finding> {
        let finding =
            |evidence, advice| Scheduler::Slurm.finding(Kind::PhantomAllocation, evidence, advice);
        let here = |id: &str| {
            self.patient
                .jobs
                .iter()
                .find(|job| job.key.scheduler() == Scheduler::Slurm && job.id == id)
        };
        // An allocation with no step has no cgroups at all, and so is never found deserted.
        let deserted = booking
            .jobs
            .iter()
            .filter(|job| job.state == "RUNNING" && here(&job.id).is_some_and(|job| job.deserted));
        let deserted = deserted.map(|job| Finding {
            job: Some(job.id.clone()),
            ..finding(
                format!("the controller counts it as RUNNING on {node}, where its cgroups have no slurmstepd and no process"),
                format!("if it has no other steps to run, `scancel {}` frees its resources", job.id),
            )
        });
        let unlisted = self.patient.jobs.iter().any(|job| {
            job.running
                && job.key.scheduler() == Scheduler::Slurm
                && booking.jobs.iter().all(|listed| listed.id != job.id)
        });
        let surplus = booking.surplus().filter(|_| !unlisted).map(|surplus| {
            let advice =
                "restart slurmctld, which recounts from its jobs and disturbs none of them";
            finding(format!("the controller has booked {node} with {surplus}"), advice.to_owned())
        });
        deserted.chain(surplus).collect()
    }
}
