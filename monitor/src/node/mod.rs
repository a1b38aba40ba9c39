//! Carries out the model's tasks on this machine. The daemon and the one-pass commands share this.

mod accounts;
pub mod config;
pub mod descent;
mod leftovers;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::{Result, anyhow, bail, ensure};

use self::config::Config;
use self::descent::Descent;
use crate::domain::controller::{ControllerAnswer, ControllerQuery};
use crate::domain::evidence::HUGE;
use crate::domain::history::History;
use crate::domain::memory::MemcgReading;
use crate::domain::model::{DaemonPolicy, Input, Model, Policy, Task};
use crate::domain::outcome::ActionResult;
use crate::domain::processes::ProcessTable;
use crate::domain::roots::Roots;
use crate::domain::supervisors::Supervisors;
use crate::execute::Executor;
use crate::kernel::ebpf::Programs;
use crate::kernel::{self, mounts};
use crate::observe::exempt::SiteExemptions;
use crate::observe::process_table::ProcessReader;
use crate::observe::{self, processes};
use crate::scheduler::Registry;
use crate::scheduler::checks::{CheckOptions, check_all};
use crate::scheduler::supervisors::SupervisorCache;

pub struct Node {
    pub config: Config,
    pub registry: Arc<Registry>,
    pub executor: Arc<Executor>,
    /// The eBPF programs, which are loaded when first needed.
    programs: Arc<OnceLock<Result<Mutex<Programs>>>>,
    /// Descent is followed only in a daemon, and only if the kernel takes its probes.
    pub descent: Arc<OnceLock<Descent>>,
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
        let load = || Programs::load(self.config.map_sizes()).map(Mutex::new);
        let programs =
            self.programs.get_or_init(load).as_ref().map_err(|error| anyhow!("{error:#}"))?;
        Ok(programs.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Blocks until it is done.
    pub fn perform(&self, task: Task, roots: &Roots) -> Input {
        let registry = &self.registry;
        let cache = || self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        match task {
            Task::Scan { keeps_descendants } => {
                let (confined_to, exemptions) = (&self.config.cgroup_roots, self.site_exemptions());
                let scan = observe::scan(confined_to, registry, &exemptions, keeps_descendants);
                Input::Scanned(scan.map_err(|error| format!("{error:#}")))
            }
            Task::Inspect(targets) => {
                let (scope, exemptions) = ((roots, &**registry), self.site_exemptions());
                Input::Inspected(observe::inspect(scope, &exemptions, &mut cache(), &targets, HUGE))
            }
            Task::InspectHuge(target) => {
                let own_cache = &mut SupervisorCache::new(registry);
                let (scope, exemptions) = ((roots, &**registry), self.site_exemptions());
                let found = observe::inspect(scope, &exemptions, own_cache, &[target], usize::MAX);
                Input::HugeInspected(found.snapshots)
            }
            Task::Measure(jobs) => {
                let with_parts = self.config.job_metrics.steps;
                Input::Measured(observe::usage::measure(roots, registry, &jobs, with_parts))
            }
            Task::ReadDetails(jobs) if jobs.is_empty() => Input::Details(Vec::new()),
            Task::ReadDetails(jobs) => {
                let supervisors = self.supervisors();
                let read = |job| observe::details::read(roots, registry, &supervisors, job);
                Input::Details(jobs.iter().filter_map(read).collect())
            }
            Task::WriteHistory(entries) if entries.is_empty() => Input::HistoryWritten(Ok(())),
            Task::WriteHistory(entries) => {
                let written = self.config.history_file().append(&entries);
                Input::HistoryWritten(written.map_err(|error| (format!("{error:#}"), entries)))
            }
            Task::ReadSupervisors => Input::Supervisors(self.supervisors()),
            Task::FindBlocked(jobs) if jobs.is_empty() => Input::Blocked(Vec::new()),
            Task::FindBlocked(jobs) => {
                let processes = cache().user_processes().unwrap_or_default();
                Input::Blocked(processes::find_blocked(roots, registry, &processes, &jobs))
            }
            Task::FindEscaped(tasks) => {
                Input::EscapedFound(processes::find_escaped(registry, &tasks))
            }
            Task::AskController(query) => Input::ControllerAnswered(self.ask(query)),
            Task::AskAboutOrphans(query) => Input::OrphansAnswered(self.ask(query)),
            Task::AskAboutUsers => Input::UsersAnswered(registry.users_with_jobs()),
            Task::ReadProcesses => {
                Input::Processes(self.read_processes(roots).map_err(|error| format!("{error:#}")))
            }
            Task::RecordDescent(record) => {
                self.descent.get().inspect(|descent| descent.record(record));
                Input::DescentRecorded
            }
            Task::KillProcesses(action) => {
                let reader = self.process_reader(roots);
                Input::Acted(vec![self.executor.kill_processes(roots, reader, action)])
            }
            Task::ReadLeftovers(jobs) => {
                Input::Leftovers(self.read_leftovers(&jobs).map_err(|error| format!("{error:#}")))
            }
            Task::AskAboutLeftovers(query) => Input::LeftoversAnswered(self.ask(query)),
            Task::Purge(action) => Input::Acted(vec![self.purge(&self.executor, roots, action)]),
            Task::CountMemory => Input::MemoryCounted(observe::memory::kernel_count(roots).ok()),
            Task::Remove(actions) => Input::Acted(self.executor.remove(roots, actions)),
            Task::ReadMemory { census, bases } => {
                // Loading is not part of what a reading costs.
                let programs =
                    if census { self.programs() } else { Err(anyhow!("none was asked for")) };
                let reading = observe::memory::read(roots, &bases, registry, || {
                    programs?.census(&kernel::system::numa_nodes())
                });
                Input::Memory(reading.map_err(|error| format!("{error:#}")))
            }
            Task::CheckPlacement(queries) => {
                Input::PlacementChecked(observe::check_placement(roots, registry, &queries))
            }
            Task::Reattach(action) => Input::Acted(vec![self.executor.reattach(roots, action)]),
            Task::CheckSettings(input) => {
                let options = CheckOptions {
                    repeats_every: Some(self.config.scan_interval),
                    ..self.check_options()
                };
                Input::SettingsChecked(check_all(registry, roots, &input, options).0)
            }
            Task::Reclaim(action) => {
                let outcome = self.executor.reclaim(roots, &action, &|| self.programs(), &|_| ());
                Input::Acted(vec![ActionResult::unchanged(action, outcome)])
            }
            Task::Kill(action) => Input::Acted(vec![self.executor.kill(roots, action)]),
        }
    }

    /// Reads the history of every job, or of the jobs with this id.
    pub fn history(&self, id: Option<&str>) -> Result<History> {
        let (mut history, mut names) = (self.config.history_file().read()?, BTreeMap::new());
        history.jobs.retain(|job| id.is_none_or(|id| job.has_id(id)));
        for job in history.jobs.iter_mut().filter(|job| job.user.is_none()) {
            let name =
                |uid| names.entry(uid).or_insert_with(|| kernel::accounts::user_name(uid)).clone();
            job.user = job.uid.map(name);
        }
        Ok(history)
    }

    pub fn supervisors(&self) -> Supervisors {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner).update()
    }

    fn ask(&self, query: ControllerQuery) -> ControllerAnswer {
        match self.registry.driver(query.scheduler).controller() {
            Some(controller) => controller.ask(&query, &self.registry.trusted),
            None => {
                let unfinished = Err("its driver knows of no controller".to_owned());
                ControllerAnswer { asked: kernel::now(), query, unfinished }
            }
        }
    }

    fn site_exemptions(&self) -> SiteExemptions {
        SiteExemptions::new(&self.config.kill.exempt_users, &self.config.kill.exempt_executables)
    }

    pub fn process_reader<'a>(&'a self, roots: &'a Roots) -> ProcessReader<'a> {
        let map = self.descent.get().map(|descent| &descent.map);
        ProcessReader::new(roots, &self.registry, self.config.exemptions(), map)
    }

    fn read_processes(&self, roots: &Roots) -> Result<ProcessTable> {
        if let Some(descent) = self.descent.get() {
            descent.map.configure(&self.registry, &self.registry.trusted)?;
        }
        let mut reader = self.process_reader(roots);
        let mut table =
            reader.table(|named| SupervisorCache::new(&self.registry).read_only(named))?;
        if let Some((files, lineages)) = self.file_map().zip(table.kernel.as_mut()) {
            files.sweep(lineages)?;
        }
        if kernel::is_root() {
            reader.find_holders(&mut table, &self.config.devices.paths);
        }
        self.site_exemptions().mark(&mut table);
        reader.name_users(&mut table, self.config.outside.enabled);
        Ok(table)
    }

    /// Gives the model a fresh reading of the memory cgroups, and returns it.
    pub fn read_memory(&self, model: &mut Model, census: bool) -> Result<MemcgReading> {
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
