//! Performs one of the model's tasks.

use std::collections::BTreeMap;
use std::sync::PoisonError;

use anyhow::{Result, anyhow};

use super::Node;
use crate::domain::controller::{ControllerAnswer, ControllerQuery};
use crate::domain::error::TaskError;
use crate::domain::evidence::HUGE;
use crate::domain::model::{Input, Task};
use crate::domain::processes::ProcessTable;
use crate::domain::roots::Roots;
use crate::execute::Readers;
use crate::kernel;
use crate::kernel::ebpf::LendPrograms;
use crate::observe::epilog::EpilogReader;
use crate::observe::exempt::SiteExemptions;
use crate::observe::process_table::ProcessReader;
use crate::observe::sample::Sampler;
use crate::observe::{self, processes};
use crate::scheduler::checks::{CheckOptions, check_all};
use crate::scheduler::supervisors::SupervisorCache;

impl Node {
    /// Blocks until it is done.
    pub fn perform(&self, task: Task, roots: &Roots) -> Input {
        let registry = &self.registry;
        let cache = || self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let lend = || self.programs();
        match task {
            Task::Act(actions) => {
                let readers = Readers {
                    processes: &|| self.process_reader(roots),
                    leftovers: &|| self.leftover_reader(),
                    users: &|| self.user_reader(),
                    programs: &lend,
                };
                Input::Acted(self.executor.act(roots, &readers, &actions))
            }
            Task::AskController(query) => Input::ControllerAnswered(self.ask(query)),
            Task::Scan => {
                let (confined_to, exemptions) = (&self.config.cgroup_roots, self.site_exemptions());
                let scan = observe::scan(confined_to, registry, &exemptions);
                Input::Scanned(scan.map_err(TaskError::new))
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
            Task::SampleJobs(jobs) => {
                let descent = self.descent.get();
                let sampler = Sampler {
                    roots,
                    registry,
                    supervisors: &|| self.supervisors(),
                    descent: descent.map(|descent| &descent.map),
                    exited: descent.and_then(|descent| descent.exited.as_ref()),
                };
                Input::Sampled(sampler.sample(&jobs))
            }
            Task::ReadAccount(query) => {
                let account = observe::ram::read(roots, registry, &query);
                Input::Account(account.map(Box::new).map_err(TaskError::new))
            }
            Task::ReadDetails(jobs) if jobs.is_empty() => Input::Details(Vec::new()),
            Task::ReadDetails(jobs) => {
                let supervisors = self.supervisors();
                let read = |job| observe::details::read(roots, registry, &supervisors, job);
                Input::Details(jobs.iter().map(read).collect())
            }
            Task::WriteHistory(entries) if entries.is_empty() => Input::HistoryWritten(Ok(())),
            Task::WriteHistory(entries) => {
                let written = self.config.history_file().append(&entries);
                Input::HistoryWritten(written.map_err(|error| (TaskError::new(error), entries)))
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
            Task::ReadProcesses => {
                Input::Processes(self.read_processes(roots).map(Box::new).map_err(TaskError::new))
            }
            Task::RecordDescent(record) => {
                self.descent.get().inspect(|descent| descent.record(record));
                Input::DescentRecorded
            }
            Task::ReadLeftovers(jobs) => {
                Input::Leftovers(self.read_leftovers(&jobs).map_err(TaskError::new))
            }
            Task::SurveyUsers(query) => Input::UsersSurveyed(self.survey_users(&query)),
            Task::SurveyUsersForEpilogs(query) => {
                Input::UsersSurveyedForEpilogs(self.survey_users(&query))
            }
            Task::EmptyBins { looks_for_bins } => {
                let reader = looks_for_bins.then(|| self.user_reader().ok()).flatten();
                Input::BinsEmptied(self.executor.empty_bins(reader))
            }
            Task::ReadFences { jobs, .. } if jobs.is_empty() => Input::Fences(Vec::new()),
            Task::ReadFences { jobs, devices } => Input::Fences(observe::fences::read(
                roots,
                &self.supervisors(),
                &lend,
                &jobs,
                &devices,
            )),
            Task::WriteGpuMapping(mapping) => Input::GpuMappingWritten(
                self.config.devices.write_mapping(&mapping).map_err(TaskError::new),
            ),
            Task::CountMemory => Input::MemoryCounted(observe::memory::kernel_count(roots).ok()),

            Task::ReadMemory { census, bases } => {
                // Loading is not part of what a reading costs.
                let programs =
                    if census { self.programs() } else { Err(anyhow!("none was asked for")) };
                let reading = observe::memory::read(roots, &bases, registry, || {
                    programs?.census(&kernel::system::numa_nodes())
                });
                Input::Memory(reading.map_err(TaskError::new))
            }
            Task::CheckPlacement(queries) => {
                let programs = self.descent.get().map(|_| &lend as &LendPrograms);
                Input::PlacementChecked(observe::check_placement(
                    roots, registry, programs, &queries,
                ))
            }

            Task::CheckSettings(input) => {
                let options = CheckOptions {
                    repeats_every: Some(self.config.scan_interval),
                    ..self.check_options()
                };
                Input::SettingsChecked(check_all(registry, roots, &input, options).0)
            }
            Task::ReadForEpilogs(queries) => {
                let descent = self.descent.get().map(|descent| &descent.map);
                let reader = EpilogReader {
                    roots,
                    registry,
                    supervisors: &self.supervisors(),
                    descent,
                    files: self.file_map(),
                };
                Input::ReadForEpilogs(reader.read(queries))
            }
            Task::SurveyForEpilogs(mut jobs) => {
                jobs.retain(|(_, job)| {
                    self.file_map().is_some_and(|files| files.has_made_any(&job.lineages))
                });
                let found =
                    if jobs.is_empty() { Ok(Vec::new()) } else { self.read_leftovers(&jobs) };
                Input::SurveyedForEpilogs(found.map_err(TaskError::new))
            }
            Task::AnswerEpilogs(answers) => {
                answers.into_iter().for_each(|(call, answer)| self.callers.answer(call, answer));
                Input::EpilogsAnswered
            }
            Task::RecordRepairs(task) => Input::RepairsRecorded(self.record_repairs(task)),
        }
    }

    fn ask(&self, query: ControllerQuery) -> ControllerAnswer {
        match self.registry.driver(query.scheduler).controller() {
            Some(controller) => controller.ask(query, &self.registry.trusted),
            None => ControllerAnswer {
                asked: kernel::now(),
                query,
                verdicts: BTreeMap::new(),
                users: None,
            },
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
        if let Some((descent, lineages)) = self.descent.get().zip(table.kernel.as_mut()) {
            descent.map.shares.read(lineages)?;
        }
        if let Some((files, lineages)) = self.file_map().zip(table.kernel.as_mut()) {
            files.sweep(lineages)?;
        }
        if kernel::is_root() {
            reader.find_holders(&mut table, &self.config.devices.paths);
            reader.find_containers(&mut table);
            reader.find_scripts(&mut table);
        }
        self.site_exemptions().mark(&mut table);
        reader.name_users(&mut table, self.config.outside.enabled);
        Ok(table)
    }
}
