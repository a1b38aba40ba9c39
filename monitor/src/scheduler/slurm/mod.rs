//! Slurm: its cgroups, its slurmstepd, its config files, and its controller.

pub mod allocation;
mod checks;
mod cluster;
pub mod conf;
pub mod controller;
mod epilog;
pub mod gres;
pub mod keys;
mod layout;
mod nodes;
mod pending;
pub mod stepd;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, bail};
use serde::Deserialize;

use self::conf::Conf;
use self::keys::Version;
use super::checks::Checker;
use super::{Controller, Driver, JobLife, SupervisorProcesses};
use crate::domain::controller::{ControllerAnswer, ControllerQuery};
use crate::domain::devices::ScheduledDevices;
use crate::domain::epilog::{Caller, UnseenJobs};
use crate::domain::evidence::Tree;
use crate::domain::exit::Script;
use crate::domain::ids::{Pid, Uid};
use crate::domain::job::{JobKey, JobName, decimal};
use crate::domain::processes::ScriptRole;
use crate::domain::roots::Roots;
use crate::domain::scheduler::{
    ControllerRules, Naming, PrologRules, ProofOfEnd, Rules, SignOfLife,
};
use crate::domain::supervisors::{JobListing, Supervisors};
use crate::domain::values::interval;
use crate::kernel::bounded::{Bounded, FILE_PATIENCE};
use crate::kernel::title::variable;

/// Sites often keep Slurm's config on NFS. This is for the readings that other work waits for.
static FILES: Bounded = Bounded::new(FILE_PATIENCE);
/// The devices of the last reading that did not hang.
static LAST_DEVICES: Mutex<ScheduledDevices> =
    Mutex::new(ScheduledDevices { paths: Vec::new(), fence: None });

static SLURM: Rules = Rules {
    name: "slurm",
    layout: &layout::recognise,
    examples: &[
        "/slurm/uid_1/job_1",
        "/slurm_n1/uid_1/job_1",
        "/system.slice/slurmstepd.scope/job_1",
    ],
    rename_suffix: None,
    cgroup_owner: None,
    naming: Naming::Job,
    daemons_cgroup: Some("system"),
    v1_limit_depth: 1,
    script: Script::Named("slurm_script"),
    prolog: Some(PrologRules { parent: "slurmd", job: job_of_prolog, script }),
    how_to_ask: |id| Some(format!("`scontrol show job {id}` or `sacct -D -j {id}`")),
    life: SignOfLife::Supervisor("slurmstepd"),
    end: ProofOfEnd::Controller(ControllerRules {
        nodes: layout::nodes,
        cancel_advice: |id| format!("`scancel {id}`"),
    }),
};

fn job_of_prolog(environment: &[Vec<u8>]) -> Option<JobName> {
    (variable(environment, "SLURM_SCRIPT_CONTEXT")? == b"prolog_slurmd").then_some(())?;
    decimal(variable(environment, "SLURM_JOB_ID")?).map(JobName::Number)
}

fn script(environment: &[Vec<u8>]) -> Option<ScriptRole> {
    let name = match variable(environment, "SLURM_SCRIPT_CONTEXT")? {
        b"prolog_slurmd" => "Prolog",
        b"epilog_slurmd" => "Epilog",
        _ => return None,
    };
    let job = decimal::<u32>(variable(environment, "SLURM_JOB_ID")?)?.to_string();
    Some(ScriptRole { name, job, user: job_user(environment) })
}

/// The user of the job that a Prolog or an Epilog with this environment is run for.
fn job_user(environment: &[Vec<u8>]) -> Option<Uid> {
    decimal(variable(environment, "SLURM_JOB_UID")?).map(Uid)
}

/// The driver is its section of our config file.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Slurm {
    pub bin_dir: Option<PathBuf>,
    pub node_name: Option<String>,
    pub conf: Option<PathBuf>,
    pub version: Option<Version>,
    pub check_allocation: bool,
    #[serde(deserialize_with = "interval")]
    pub timeout: Duration,
    #[serde(deserialize_with = "interval")]
    pub ask_interval: Duration,
}

impl Default for Slurm {
    fn default() -> Self {
        let (timeout, ask_interval) = (Duration::from_secs(5), Duration::from_secs(15));
        Self {
            bin_dir: None,
            node_name: None,
            conf: None,
            version: None,
            check_allocation: false,
            timeout,
            ask_interval,
        }
    }
}

impl Driver for Slurm {
    fn rules(&self) -> &'static Rules {
        &SLURM
    }

    fn account(&self) -> Option<&'static str> {
        Some("slurm")
    }

    fn daemons(&self) -> &'static [&'static str] {
        &["slurmd", "slurmctld", "munged"]
    }

    fn supervisor_processes(&self) -> Option<&dyn SupervisorProcesses> {
        Some(self)
    }

    fn listing(&self) -> Option<JobListing> {
        None
    }

    fn lock_file(&self, _: &str) -> Result<PathBuf> {
        bail!("Slurm locks no file")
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
        Some(self)
    }

    fn devices(&self, daemons: &[Pid], trusted: &BTreeSet<Uid>) -> ScheduledDevices {
        let (config, daemons, trusted) = (self.clone(), daemons.to_vec(), trusted.clone());
        let found = FILES.call(move || {
            let file = cluster::conf_among(&config, &daemons, &trusted);
            let beside = |name: &str| Conf::read(&file.as_ref()?.with_file_name(name)).ok();
            let Some(gres) = beside("gres.conf") else { return Ok(ScheduledDevices::default()) };
            let fence = || {
                let (cgroup, slurm) = (beside("cgroup.conf")?, Conf::read(file.as_ref()?).ok()?);
                gres::fence_rule(&gres, &slurm, &cgroup, &nodes::own_names(&config))
            };
            Ok(ScheduledDevices { paths: gres::files(&gres), fence: fence() })
        });
        let mut last = LAST_DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
        if let Ok(found) = found {
            *last = found;
        }
        last.clone()
    }

    fn check_settings(&self, checker: &mut Checker) -> Result<()> {
        checks::check(self, checker)
    }
}

impl Controller for Slurm {
    fn ask_interval(&self) -> Duration {
        self.ask_interval
    }

    fn ask(&self, query: ControllerQuery, trusted: &BTreeSet<Uid>) -> ControllerAnswer {
        controller::ask(self, trusted, query)
    }

    /// Each of these flags gives every allocation an extern step on each of its nodes. Without them,
    /// an allocation has no process between its steps.
    fn unseen_jobs(&self, trusted: &BTreeSet<Uid>) -> UnseenJobs {
        let (config, trusted) = (self.clone(), trusted.clone());
        let flags = FILES.call(move || {
            let file = cluster::conf_to_check(&config, &trusted);
            Ok(file.and_then(|file| Conf::read(&file).ok()).map(|conf| conf.word("PrologFlags")))
        });
        let flags = flags.ok().flatten().unwrap_or_default();
        if flags.split(',').any(|flag| ["contain", "x11", "runinjob"].contains(&flag)) {
            UnseenJobs::Impossible
        } else {
            UnseenJobs::AskController
        }
    }

    fn prove_epilog(
        &self,
        id: &str,
        caller: Pid,
        trusted: &BTreeSet<Uid>,
    ) -> Option<Result<Caller>> {
        Some(epilog::prove(id, caller, trusted))
    }
}
