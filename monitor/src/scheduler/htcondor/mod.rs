//! HTCondor: its cgroups, its condor_starter, and its settings.

mod checks;
mod hooks;
mod layout;
mod query;
pub mod starter;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::Deserialize;

use super::checks::Checker;
use super::{Controller, Driver, JobLife, SupervisorProcesses};
use crate::domain::devices::ScheduledDevices;
use crate::domain::evidence::Tree;
use crate::domain::exit::Script;
use crate::domain::ids::{Pid, Uid};
use crate::domain::job::JobKey;
use crate::domain::roots::Roots;
use crate::domain::scheduler::{Naming, ProofOfEnd, Rules, SignOfLife};
use crate::domain::supervisors::{JobListing, Supervisors};
use crate::domain::values::interval;

static HTCONDOR: Rules = Rules {
    name: "htcondor",
    layout: &layout::recognise,
    examples: &[
        "/htcondor/condor_var_execute_slot1@n1",
        "/system.slice/condor.service/htcondor/_var_execute_slot1@n1.slice",
    ],
    rename_suffix: None,
    cgroup_owner: None,
    naming: Naming::Slot,
    daemons_cgroup: None,
    v1_limit_depth: 0,
    script: Script::FirstAttached,
    prolog: None,
    // A job whose id could not be read goes by the name of its slot.
    how_to_ask: |id| {
        let is_id = id.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        is_id.then(|| format!("`condor_q {id}` or `condor_history {id}` where it was submitted"))
    },
    life: SignOfLife::Supervisor("condor_starter"),
    end: ProofOfEnd::Inspection,
};

/// The driver is its section of our config file.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Htcondor {
    pub bin_dir: Option<PathBuf>,
    pub conf: Option<PathBuf>,
    #[serde(deserialize_with = "interval")]
    pub timeout: Duration,
}

impl Default for Htcondor {
    fn default() -> Self {
        Self { bin_dir: None, conf: None, timeout: Duration::from_secs(10) }
    }
}

impl Driver for Htcondor {
    fn rules(&self) -> &'static Rules {
        &HTCONDOR
    }

    fn account(&self) -> Option<&'static str> {
        Some("condor")
    }

    fn daemons(&self) -> &'static [&'static str] {
        &["condor_master", "condor_startd"]
    }

    fn supervisor_processes(&self) -> Option<&dyn SupervisorProcesses> {
        Some(self)
    }

    fn listing(&self) -> Option<JobListing> {
        None
    }

    fn lock_file(&self, _: &str) -> Result<PathBuf> {
        bail!("HTCondor locks no file")
    }

    fn liveness(
        &self,
        job: &JobKey,
        _: &[Tree],
        (_, supervisors): (&Roots, &Supervisors),
    ) -> JobLife {
        supervisors.of(job).into()
    }

    fn controller(&self) -> Option<&dyn Controller> {
        None
    }

    /// It hands out GPUs, which have the usual nodes.
    fn devices(&self, _: &[Pid], _: &BTreeSet<Uid>) -> ScheduledDevices {
        ScheduledDevices::default()
    }

    fn check_settings(&self, checker: &mut Checker) -> Result<()> {
        checks::check(self, checker);
        Ok(())
    }
}
