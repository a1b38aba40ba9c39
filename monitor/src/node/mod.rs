//! The config, and all that is needed to perform the model's tasks on this machine.
//! The daemon and the one-pass commands share this.

pub mod acceptance;
mod accounts;
mod callers;
pub mod config;
pub mod config_files;
pub mod descent;
mod devices;
pub mod handover;
mod leftovers;
mod perform;
mod repairs;
pub mod unkillable;
mod user_leftovers;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::{Result, anyhow, bail, ensure};

use self::callers::Callers;
use self::config::Config;
use self::descent::Descent;

use crate::domain::history::{History, JobHistory};
use crate::domain::memory::{Census, Dying, MemcgReading};
use crate::domain::model::{DaemonPolicy, Input, Model, Policy};

use crate::domain::ram::{Account, AccountQuery};
use crate::domain::roots::Roots;
use crate::domain::supervisors::Supervisors;
use crate::execute::Executor;
use crate::kernel::ebpf::Programs;
use crate::kernel::{self, mounts};

use crate::scheduler::Registry;
use crate::scheduler::checks::CheckOptions;
use crate::scheduler::supervisors::SupervisorCache;

pub struct Node {
    pub config: Config,
    pub registry: Arc<Registry>,
    pub executor: Arc<Executor>,
    /// The eBPF programs, which are loaded when first needed.
    programs: Arc<OnceLock<Result<Mutex<Programs>>>>,
    /// Descent is followed only in a daemon, and only if the kernel takes its probes.
    pub descent: Arc<OnceLock<Descent>>,
    pub callers: Arc<Callers>,
    cache: Mutex<SupervisorCache>,
}

impl Node {
    pub fn new(mut config: Config) -> Self {
        config.look_up_accounts();
        Self::build(None, config)
    }

    /// The same node under another config. Tasks that are under way end under the old one.
    pub fn reconfigured(&self, config: Config) -> Self {
        Self::build(Some(self), config)
    }

    fn build(earlier: Option<&Self>, config: Config) -> Self {
        let registry = Arc::new(config.registry());
        let mut executor = Executor::new(
            config.enforce.clone(),
            config.kill.clone(),
            registry.clone(),
            &config.audit_log,
        );
        earlier.inspect(|earlier| executor.inherit_from(&earlier.executor));
        Self {
            executor: Arc::new(executor),
            programs: earlier.map(|earlier| earlier.programs.clone()).unwrap_or_default(),
            descent: earlier.map(|earlier| earlier.descent.clone()).unwrap_or_default(),
            callers: earlier.map(|earlier| earlier.callers.clone()).unwrap_or_default(),
            cache: Mutex::new(SupervisorCache::new(&registry)),
            registry,
            config,
        }
    }

    pub fn policy(&self, daemon: Option<DaemonPolicy>, seek_kill_proof: bool) -> Policy {
        self.config.policy(&self.registry, daemon, seek_kill_proof)
    }

    /// A model that has yet to see anything.
    pub fn model(&self, policy: Policy) -> Result<Model> {
        Ok(Model::new(
            policy,
            Arc::new(mounts::discover(&self.config.cgroup_roots)?),
            kernel::now(),
        ))
    }

    pub fn check_options(&self) -> CheckOptions {
        CheckOptions { confined: !self.config.cgroup_roots.is_empty(), ..CheckOptions::default() }
    }

    /// Fails at the start if every action would.
    pub fn prepare_to_act(&self, roots: &Roots) -> Result<()> {
        acceptance::refuse_copies(roots)?;
        ensure!(kernel::is_root(), "only root can change cgroups that a scheduler made");
        self.executor.recover(roots)?;
        self.executor.check_audit_log()
    }

    pub fn programs(&self) -> Result<MutexGuard<'_, Programs>> {
        ensure!(self.config.ebpf.enabled, "eBPF is switched off");
        let explain = |error| {
            if kernel::is_root() {
                error
            } else {
                anyhow!("loading eBPF programs needs root; use sudo")
            }
        };
        let load = || Programs::load(self.config.map_sizes()).map(Mutex::new).map_err(explain);
        let programs =
            self.programs.get_or_init(load).as_ref().map_err(|error| anyhow!("{error:#}"))?;
        Ok(programs.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Reads the history of every job, or of the jobs with this id.
    pub fn history(&self, id: Option<&str>) -> Result<History> {
        let (mut history, mut names) = (self.config.history_file().read()?, BTreeMap::new());
        history.jobs.retain(|job| id.is_none_or(|id| job.has_id(id)));
        // A job that ran while the directory did not answer has its uid for a name.
        let lacks_name = |job: &&mut JobHistory| {
            job.user.is_none() || job.user == job.uid.map(|uid| uid.0.to_string())
        };
        for job in history.jobs.iter_mut().filter(lacks_name) {
            let name =
                |uid| names.entry(uid).or_insert_with(|| kernel::accounts::user_name(uid)).clone();
            job.user = job.uid.map(name);
        }
        Ok(history)
    }

    pub fn supervisors(&self) -> Supervisors {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner).update()
    }

    /// Gives the model a fresh reading of the memory cgroups, and returns it.
    pub fn read_memory(&self, model: &mut Model, census: bool) -> Result<MemcgReading> {
        let Input::Memory(reading) = self.perform(model.read_memory(census), model.roots()) else {
            bail!("no reading")
        };
        model.apply(Input::Memory(reading.clone()), kernel::now());
        let mut reading = reading?;
        if let Ok(census) = &mut reading.census {
            census.replace_run_ids(&self.registry, |run| model.id_of_run(run));
            self.replace_run_ids_from_history(census);
        }
        Ok(reading)
    }

    /// Only the history knows the id of a job whose run id is all that is left of it. If that cannot
    /// be read, the jobs keep their run ids.
    fn replace_run_ids_from_history(&self, census: &mut Census) {
        let has_run_id =
            |one: &Dying| one.job_key(&self.registry).is_some_and(|job| job.is_run_id());
        if !census.dying.iter().any(has_run_id) {
            return;
        }
        let jobs = self.config.history_file().read().unwrap_or_default().jobs.into_iter();
        let ids = BTreeMap::from_iter(jobs.filter_map(|job| Some((job.run_id?, job.id))));
        census.replace_run_ids(&self.registry, |run| ids.get(&run.name.to_string()).cloned());
    }

    /// A fresh reading of who has the node's memory, with the largest slab caches.
    pub fn read_account(&self, roots: &Roots, query: AccountQuery) -> Result<Account> {
        crate::observe::ram::read(
            roots,
            &self.registry,
            &AccountQuery { wants_slabs: true, ..query },
        )
    }

    /// A model that has seen one scan.
    pub fn scan(&self, policy: Policy) -> Result<Model> {
        let mut model = self.model(policy)?;
        for task in model.plan(kernel::now()) {
            match self.perform(task, model.roots()) {
                Input::Scanned(Err(error)) => bail!(error),
                input => model.apply(input, kernel::now()),
            }
        }
        Ok(model)
    }
}
