//! Carries out the model's tasks on this machine. The daemon and the one-pass commands share this.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, bail, ensure};

use crate::config::Config;
use crate::domain::model::{Input, Model, Policy, Task};
use crate::domain::roots::Roots;
use crate::execute::Executor;
use crate::kernel::{self, mounts};
use crate::observe;
use crate::scheduler::roll::Roll;
use crate::scheduler::slurm::controller;

pub struct Node {
    pub config: Config,
    executor: Executor,
    roll: Mutex<Roll>,
}

impl Node {
    pub fn new(config: Config) -> Self {
        Self {
            executor: Executor::new(&config),
            roll: Mutex::new(Roll::new(&config.trusted())),
            config,
        }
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
    pub fn check_can_act(&self, roots: &Roots) -> Result<()> {
        if let Some(copy) = roots.iter().find(|root| root.is_copy) {
            bail!(
                "{} is not on a cgroup filesystem: it can be scanned, but not changed",
                copy.show(&copy.top)
            );
        }
        ensure!(kernel::is_root(), "only root can change cgroups that a scheduler made");
        self.executor.check_audit_log()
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
            Task::RollCall => Input::RollCalled(roll().update()),
            Task::AskController(nodes) => {
                Input::Listed(controller::list(&self.config.slurm, nodes))
            }
            Task::Remove(actions) => Input::Acted(self.executor.remove(roots, actions)),
            Task::Kill(action) => {
                let outcome = self.executor.kill(roots, &action);
                Input::Acted(vec![(action, outcome)])
            }
        }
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
