//! PBS: the cgroups that its hooks make, pbs_mom's spool, and its server.

mod checks;
pub mod conf;
mod epilogue;
mod hook;
mod layout;
mod mom;
mod own_hooks;
pub mod server;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;

use self::conf::Conf;
use self::hook::HookConfig;
use self::layout::Kind;
use super::checks::Checker;
use super::{Controller, Driver, JobLife, SupervisorProcesses};
use crate::domain::controller::{ControllerAnswer, ControllerQuery};
use crate::domain::devices::ScheduledDevices;
use crate::domain::epilog::{Caller, UnseenJobs};
use crate::domain::evidence::Tree;
use crate::domain::exit::Script;
use crate::domain::ids::{Pid, Uid};
use crate::domain::job::JobKey;
use crate::domain::roots::Roots;
use crate::domain::scheduler::{ControllerRules, Naming, ProofOfEnd, Rules, SignOfLife};
use crate::domain::supervisors::{Doubt, JobListing, Liveness, Supervisors};
use crate::domain::values::{duration, interval};
use crate::kernel::process;

static PBS: Rules = Rules {
    name: "pbs",
    layout: &layout::recognise,
    examples: &[
        "/pbs_jobs.service/jobid/1.server",
        "/pbs_jobs.service/jobs/1",
        "/system.slice/pbs-mom.service/pbs_jobs/1.server",
    ],
    rename_suffix: Some(layout::ORPHAN),
    cgroup_owner: None,
    naming: Naming::Job,
    daemons_cgroup: None,
    v1_limit_depth: 0,
    script: Script::Unknown,
    prolog: None,
    how_to_ask: |id| Some(format!("`qstat -xf '{id}'`")),
    life: SignOfLife::Listing { daemon: mom::PROGRAM, entry: "job file in mom_priv" },
    end: ProofOfEnd::Controller(ControllerRules {
        nodes: layout::nodes,
        cancel_advice: |id| format!("`qdel '{id}'`"),
    }),
};

/// The driver is its section of our config file.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pbs {
    pub conf: PathBuf,
    pub bin_dir: Option<PathBuf>,
    /// The name of OpenPBS's cgroups hook, after which its files are named.
    pub hook: String,
    #[serde(deserialize_with = "duration")]
    pub mom_start_time: Duration,
    #[serde(deserialize_with = "interval")]
    pub timeout: Duration,
    #[serde(deserialize_with = "interval")]
    pub ask_interval: Duration,
}

impl Default for Pbs {
    fn default() -> Self {
        Self {
            conf: "/etc/pbs.conf".into(),
            bin_dir: None,
            hook: "pbs_cgroups".to_owned(),
            // Its start-up hooks may take 90 s each, and it recovers its jobs after them.
            mom_start_time: Duration::from_mins(2),
            timeout: Duration::from_secs(5),
            ask_interval: Duration::from_secs(15),
        }
    }
}

impl Pbs {
    /// Why this pbs_mom's spool does not speak for a tree, if that is so.
    fn doubt_of(&self, tree: &Tree, roots: &Roots) -> Option<Doubt> {
        let top = &tree.cgroup.path;
        if !roots.of(&tree.cgroup).is_some_and(|root| layout::is_this_hosts(top, root)) {
            return Some(Doubt::Other(layout::NOT_THIS_HOSTS));
        }
        let (kind, unit) = layout::unit_of(top)?;
        let flaw = |conf: Conf| match kind {
            Kind::OpenPbs => {
                let is_ours = HookConfig::read(&conf, &self.hook)?.unit().as_bytes() == unit.name();
                Ok((!is_ours).then_some("its tree lacks the cgroup_prefix of this node's hook"))
            }
            Kind::Community => {
                let mom = mom::find(&conf)?.context("pbs_mom has gone")?;
                let is_ours =
                    process::cgroup_in(mom.id.pid, tree.cgroup.hierarchy)?.is_within(&unit);
                Ok((!is_ours).then_some("its tree is not in the unit of this node's pbs_mom"))
            }
            Kind::Professional => Ok(None),
        };
        match Conf::read(&self.conf).and_then(flaw) {
            Ok(flaw) => flaw.map(Doubt::Other),
            Err(error) => Some(mom::unreadable("whose tree it is in", &error)),
        }
    }
}

impl Driver for Pbs {
    fn rules(&self) -> &'static Rules {
        &PBS
    }

    fn account(&self) -> Option<&'static str> {
        None
    }

    /// Its programs and its units all start like this.
    fn daemons(&self) -> &'static [&'static str] {
        &["pbs"]
    }

    fn supervisor_processes(&self) -> Option<&dyn SupervisorProcesses> {
        None
    }

    fn listing(&self) -> Option<JobListing> {
        Some(mom::listing(self))
    }

    fn lock_file(&self, name: &str) -> Result<PathBuf> {
        let conf = Conf::read(&self.conf)?;
        let custom = match name {
            layout::OPENPBS_LOCK => HookConfig::read(&conf, &self.hook)?.cgroup_lock_file,
            _ => None,
        };
        Ok(custom.unwrap_or_else(|| conf.mom_priv.join(name)))
    }

    fn liveness(
        &self,
        job: &JobKey,
        trees: &[Tree],
        (roots, supervisors): (&Roots, &Supervisors),
    ) -> JobLife {
        let listed = match (supervisors.of(job), layout::sequence_of(&job.name)) {
            (Liveness::Absent, Some(name)) => supervisors.of(&JobKey { name, ..job.clone() }),
            (listed, _) => listed,
        };
        let mut unlisted = trees.iter().filter(|_| listed == Liveness::Absent);
        let doubt = unlisted.find_map(|tree| self.doubt_of(tree, roots));
        doubt.map_or(listed, Liveness::Unknown).into()
    }

    fn controller(&self) -> Option<&dyn Controller> {
        Some(self)
    }

    /// Its hook hands out GPUs, which have the usual nodes.
    fn devices(&self, _: &[Pid], _: &BTreeSet<Uid>) -> ScheduledDevices {
        ScheduledDevices::default()
    }

    fn check_settings(&self, checker: &mut Checker) -> Result<()> {
        checks::check(self, checker);
        Ok(())
    }
}

impl Controller for Pbs {
    fn ask_interval(&self) -> Duration {
        self.ask_interval
    }

    fn ask(&self, query: ControllerQuery, _: &BTreeSet<Uid>) -> ControllerAnswer {
        server::ask(self, query)
    }

    /// An epilogue's own job is always listed.
    fn unseen_jobs(&self, _: &BTreeSet<Uid>) -> UnseenJobs {
        match Conf::read(&self.conf).and_then(|conf| mom::job_ids(&conf)) {
            Ok(jobs) if jobs.len() <= 1 => UnseenJobs::NoneListed,
            _ => UnseenJobs::Possible("pbs_mom lists other jobs, which need have no process here"),
        }
    }

    fn prove_epilog(&self, id: &str, caller: Pid, _: &BTreeSet<Uid>) -> Option<Result<Caller>> {
        layout::job_id(id.as_bytes()).map(|id| epilogue::prove(self, id, caller))
    }
}
