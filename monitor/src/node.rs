//! Carries out the model's tasks on this machine. The daemon and the one-pass commands share this.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::{Result, anyhow, bail, ensure};

use crate::config::Config;
use crate::domain::action::ActionResult;
use crate::domain::memory::Reading;
use crate::domain::model::{Input, Model, Policy, Task};
use crate::domain::roots::Roots;
use crate::execute::Executor;
use crate::kernel::ebpf::Programs;
use crate::kernel::{self, mounts};
use crate::observe::{self, processes};
use crate::scheduler::roll::Roll;
use crate::scheduler::slurm::controller;

pub struct Node {
    pub config: Config,
    pub executor: Executor,
    /// Loaded when first needed.
    programs: Arc<OnceLock<Result<Mutex<Programs>, String>>>,
    roll: Mutex<Roll>,
}

impl Node {
    pub fn new(config: Config) -> Self {
        Self {
            executor: Executor::new(&config),
            programs: Arc::default(),
            roll: Mutex::new(Roll::new(&config.trusted())),
            config,
        }
    }

    /// The same node under another config. Tasks that are under way end under the old one.
    pub fn reconfigured(&self, config: Config) -> Self {
        let (executor, programs) = (self.executor.reconfigured(&config), self.programs.clone());
        Self { executor, programs, ..Self::new(config) }
    }

    /// A model that has yet to see anything.
    pub fn model(&self, policy: Policy) -> Result<Model> {
        Ok(Model::new(
            policy,
            Arc::new(mounts::discover(&self.config.cgroup_roots)?),
            kernel::now(),
        ))
    }

    /// Fails at the start if every action would.
    pub fn prepare_to_act(&self, roots: &Roots) -> Result<()> {
        if let Some(copy) = roots.iter().find(|root| root.is_copy) {
            bail!(
                "{} is not on a cgroup filesystem: it can be scanned, but not changed",
                copy.show(&copy.top)
            );
        }
        ensure!(kernel::is_root(), "only root can change cgroups that a scheduler made");
        self.executor.recover(roots)?;
        self.executor.check_audit_log()
    }

    pub fn programs(&self) -> Result<MutexGuard<'_, Programs>> {
        ensure!(self.config.ebpf.enabled, "eBPF is switched off");
        let load = || {
            Programs::load(self.config.ebpf.ring_buffer_bytes)
                .map(Mutex::new)
                .map_err(|error| format!("{error:#}"))
        };
        let programs =
            self.programs.get_or_init(load).as_ref().map_err(|error| anyhow!("{error}"))?;
        Ok(programs.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Blocks until it is done.
    pub fn perform(&self, task: Task, roots: &Roots) -> Input {
        let trusted = self.config.trusted();
        let roll = || self.roll.lock().unwrap_or_else(PoisonError::into_inner);
        match task {
            Task::Scan => {
                let scan = observe::scan(&self.config.cgroup_roots, &trusted);
                Input::Scanned(scan.map_err(|error| format!("{error:#}")))
            }
            Task::Inspect(targets) => {
                Input::Inspected(observe::inspect(roots, &trusted, &mut roll(), &targets))
            }
            Task::Measure(jobs) => Input::Measured(observe::usage::measure(roots, &jobs)),
            Task::RollCall => Input::RollCalled(roll().update()),
            Task::FindBlocked(jobs) if jobs.is_empty() => Input::Blocked(Vec::new()),
            Task::FindBlocked(jobs) => {
                let processes = roll().user_processes().unwrap_or_default();
                Input::Blocked(processes::find_blocked(roots, &trusted, &processes, &jobs))
            }
            Task::FindEscapees(tasks) => {
                Input::Escapees(processes::find_escapees(&trusted, &tasks))
            }
            Task::AskController(question) => {
                Input::Listed(controller::list(&self.config.slurm, &trusted, question))
            }
            Task::CountMemory => Input::MemoryCounted(observe::memory::kernel_count(roots).ok()),
            Task::Remove(actions) => Input::Acted(self.executor.remove(roots, actions)),
            Task::ReadMemory { census, bases } => {
                // Loading is not part of what a reading costs.
                let programs =
                    if census { self.programs() } else { Err(anyhow!("none was asked for")) };
                let reading = observe::memory::read(roots, &bases, || {
                    programs?.census(&kernel::system::numa_nodes())
                });
                Input::Memory(reading.map_err(|error| format!("{error:#}")))
            }
            Task::Examine(cases) => Input::Examined(observe::examine(roots, &trusted, &cases)),
            Task::Reattach(action) => Input::Acted(vec![self.executor.reattach(roots, action)]),
            Task::CheckUp(patient) => {
                let ask = self.config.slurm.check_allocation;
                if ask {
                    controller::jitter(self.config.scan_interval);
                }
                Input::CheckedUp(observe::health::check(&self.config, roots, &patient, ask).0)
            }
            Task::Reclaim(action) => {
                let outcome = self.executor.reclaim(roots, &action, &|_| ());
                Input::Acted(vec![ActionResult::unchanged(action, outcome)])
            }
            Task::Kill(action) => Input::Acted(vec![self.executor.kill(roots, action)]),
        }
    }

    /// Gives the model a fresh reading of the memory cgroups, and returns it.
    pub fn read_memory(&self, model: &mut Model, census: bool) -> Result<Reading> {
        let Input::Memory(reading) = self.perform(model.read_memory(census), model.roots()) else {
            bail!("no reading")
        };
        model.apply(Input::Memory(reading.clone()), kernel::now());
        reading.map_err(|error| anyhow!(error))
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
