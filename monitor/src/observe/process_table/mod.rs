//! Reads every process: whose it is, where it is, and which devices it holds.

mod exemptions;
pub(super) mod location;
mod scripts;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

pub use self::exemptions::{Exemptions, is_container_runtime, is_listed};
use crate::domain::devices::{DeviceInventory, FenceRule, ScheduledDevices};
use crate::domain::evidence::Process;
use crate::domain::ids::{Pid, ProcessId};
use crate::domain::job::JobKey;
use crate::domain::processes::{Location, ProcessEntry, ProcessTable, RunningJob, Spared, inherit};
use crate::domain::roots::Roots;
use crate::domain::scheduler::Scheduler;
use crate::domain::supervisors::{Liveness, Supervisors};
use crate::kernel::devices::{Devices, Look, number};
use crate::kernel::ebpf::descent::DescentMap;
use crate::kernel::visibility::hidden_processes;
use crate::kernel::{self, OrGone, accounts, process};
use crate::scheduler::Registry;

pub struct ProcessReader<'a> {
    roots: &'a Roots,
    registry: &'a Registry,
    exemptions: Exemptions,
    descent: Option<&'a DescentMap>,
    /// By the text of `/proc/PID/cgroup`, which many processes share.
    locations: HashMap<Vec<u8>, Arc<Location>>,
    /// The parent of each process of a trusted account, by the last reading.
    trusted_parents: HashMap<Pid, Pid>,
}

struct Found {
    entry: ProcessEntry,
    parent: Pid,
    is_init: bool,
}

impl<'a> ProcessReader<'a> {
    pub fn new(
        roots: &'a Roots,
        registry: &'a Registry,
        exemptions: Exemptions,
        descent: Option<&'a DescentMap>,
    ) -> Self {
        Self {
            roots,
            registry,
            exemptions,
            descent,
            locations: HashMap::new(),
            trusted_parents: HashMap::new(),
        }
    }

    /// `supervisors` is given the processes that have the name of one of a scheduler's.
    pub fn table(
        &mut self,
        supervisors: impl FnOnce(Vec<Pid>) -> Supervisors,
    ) -> io::Result<ProcessTable> {
        let began = kernel::now();
        let is_visible =
            self.roots.iter().any(|root| !root.is_copy) && hidden_processes().is_none();
        let mut entries = if is_visible { self.entries()? } else { Vec::new() };
        let supervisors = supervisors(daemons(&entries));
        let ours = supervisors.iter().filter(|(job, one)| {
            one.title.as_ref() == Some(&job.name)
                && process::shares_our_root(one.process.pid).unwrap_or(false)
        });
        let ours: HashMap<ProcessId, _> = ours.map(|(job, one)| (one.process, job)).collect();
        for entry in &mut entries {
            entry.supervises = ours.get(&entry.process.id).copied().cloned();
        }
        Ok(ProcessTable {
            began,
            running: self.running(&entries, &supervisors),
            users: BTreeMap::new(),
            kernel: self.descent.map(super::descent::sweep),
            unreadable: 0,
            scripts: Vec::new(),
            devices: DeviceInventory::default(),
            finished: kernel::now(),
            entries,
            supervisors,
        })
    }

    fn entries(&mut self) -> io::Result<Vec<ProcessEntry>> {
        let mut all = Vec::new();
        for (pid, _) in process::list()? {
            all.extend(self.read(pid).or_gone()?.flatten());
        }
        all.sort_by_key(|found| (found.entry.process.id.start_ticks, found.entry.process.id.pid));
        let (mut entries, mut parents) = (Vec::<ProcessEntry>::new(), HashMap::<_, usize>::new());
        let mut contained = HashSet::new();
        self.trusted_parents.clear();
        for Found { mut entry, parent, is_init } in all {
            if self.registry.trusted.contains(&entry.process.uid) {
                self.trusted_parents.insert(entry.process.id.pid, parent);
            }
            entry.parent = (parents.get(&parent).copied())
                .filter(|&parent| Arc::ptr_eq(&entries[parent].location, &entry.location));
            // A rootless runtime may leave its containers in its own cgroup.
            if contained.contains(&parent) || entry.spared == Some(Spared::ContainerRuntime) {
                contained.insert(entry.process.id.pid);
                let own = entry.spared.take().filter(Spared::covers_orphans);
                entry.spared = own.or(Some(Spared::ContainerRuntime));
            }
            parents.extend((!is_init).then_some((entry.process.id.pid, entries.len())));
            entries.push(entry);
        }
        Ok(entries)
    }

    /// Whether the process is still as it was read, and has no thread in a job's cgroup.
    pub fn is_unchanged(&mut self, entry: &ProcessEntry) -> io::Result<bool> {
        let pid = entry.process.id.pid;
        for thread in process::threads(pid)? {
            let lines = process::cgroups(thread).or_gone()?.unwrap_or_default();
            if lines.iter().any(|line| self.registry.job_of(&line.cgroup.path).is_some()) {
                return Ok(false);
            }
        }
        Ok(self.read(pid)?.is_some_and(|Found { entry: mut now, .. }| {
            // Only the whole table shows that a process descends from a container's runtime.
            if entry.spared == Some(Spared::ContainerRuntime) {
                now.spared = now.spared.filter(Spared::covers_orphans).or(entry.spared.clone());
            }
            (now.process.id, now.process.uid, now.lineage, &now.location, &now.spared)
                == (
                    entry.process.id,
                    entry.process.uid,
                    entry.lineage,
                    &entry.location,
                    &entry.spared,
                )
        }))
    }

    /// `None` for a kernel thread, and for a process that is on its way out.
    fn read(&mut self, pid: Pid) -> io::Result<Option<Found>> {
        let stat = process::stat(pid)?;
        let Some(thread) = process::live_thread(&stat).filter(|_| !stat.is_kernel_thread()) else {
            return Ok(None);
        };
        let credentials = process::credentials(pid)?;
        let (roots, registry) = (self.roots, self.registry);
        let location = match process::cgroup_file(thread) {
            // Its user has put it deeper than `PATH_MAX`.
            Err(error) if error.kind() == io::ErrorKind::InvalidFilename => {
                let spared = Some(Spared::Unreadable("cgroups"));
                Arc::new(Location { in_scope: true, spared, ..Location::default() })
            }
            text => (self.locations.entry(text?))
                .or_insert_with_key(|text| Arc::new(location::locate(text, roots, registry)))
                .clone(),
        };
        let spared = match location.job {
            Some(_) => None,
            None => self.exemptions.of(registry, (&stat, thread), &credentials, &location),
        };
        let entry = ProcessEntry {
            thread,
            resident_bytes: stat.resident_bytes,
            parent: None,
            location,
            lineage: self.descent.and_then(|map| map.get(stat.id)),
            supervises: None,
            spared,
            is_exempt: false,
            rootless: None,
            devices: Vec::new(),
            process: Process {
                id: stat.id,
                uid: credentials.uid,
                state: stat.state,
                age_seconds: stat.age().as_secs(),
                wait_channel: None,
                exiting: false,
                comm: stat.comm,
            },
        };
        Ok(Some(Found { entry, parent: stat.parent, is_init: credentials.is_init }))
    }

    fn running(
        &self,
        entries: &[ProcessEntry],
        supervisors: &Supervisors,
    ) -> BTreeMap<JobKey, RunningJob> {
        let tree = |entry: &'_ ProcessEntry| entry.location.job.as_ref()?.tree.clone();
        let jobs: BTreeMap<_, _> =
            entries.iter().filter_map(|one| Some((one.job()?, one))).collect();
        let running = |(key, entry): (&JobKey, &ProcessEntry)| {
            let (driver, tree) = (self.registry.driver(key.scheduler), tree(entry));
            let supervisor =
                match driver.liveness(key, tree.as_slice(), (self.roots, supervisors)).liveness {
                    Liveness::Supervised(supervisor) => Some(supervisor),
                    Liveness::Active(_) => None,
                    Liveness::Absent | Liveness::Unknown(_) => return None,
                };
            let id = driver.supervisor_processes().zip(supervisor.as_ref());
            let id = id.and_then(|(all, supervisor)| all.job_id(&key.name, supervisor));
            let id = id.unwrap_or_else(|| key.name.to_string());
            Some((key.clone(), RunningJob { id, supervisor: supervisor.map(|one| one.process) }))
        };
        jobs.into_iter().filter_map(running).collect()
    }

    /// Finds whose rootless container each process outside the jobs' cgroups is in.
    pub fn find_containers(&mut self, table: &mut ProcessTable) {
        for entry in table.entries.iter_mut().filter(|entry| entry.is_loose()) {
            entry.rootless = self.exemptions.rootless(entry);
        }
    }

    /// A lookup can wait on the network, so this names only the users that a finding may name.
    pub fn name_users(&self, table: &mut ProcessTable, finds_outside: bool) {
        let may_be_found = |entry: &&ProcessEntry| {
            entry.is_loose()
                && (finds_outside || entry.lineage.is_some() || !entry.devices.is_empty())
        };
        let users: BTreeSet<_> =
            table.entries.iter().filter(may_be_found).map(|entry| entry.process.uid).collect();
        let users = users.into_iter().filter(|&uid| !self.exemptions.is_system(uid));
        table.users = users.map(|uid| (uid, accounts::user_name(uid))).collect();
    }

    /// Those that a scheduler hands out, the usual GPUs, and `more`.
    pub fn devices(&self, table: &ProcessTable, more: &[PathBuf]) -> Devices {
        let scheduled = self.scheduled_devices(table).into_iter().flat_map(|(_, it)| it.paths);
        Devices::find(scheduled.chain(more.iter().cloned()))
    }

    fn scheduled_devices(&self, table: &ProcessTable) -> Vec<(Scheduler, ScheduledDevices)> {
        let (registry, daemons) = (self.registry, daemons(&table.entries));
        registry
            .iter()
            .map(|one| (one, registry.driver(one).devices(&daemons, &registry.trusted)))
            .collect()
    }

    /// Reading a process's mappings holds its memory lock, so of running jobs and of services only the descriptors are read.
    pub fn find_holders(&self, table: &mut ProcessTable, more: &[PathBuf]) {
        let scheduled = self.scheduled_devices(table);
        let paths = scheduled.iter().flat_map(|(_, it)| &it.paths).chain(more);
        let devices = Devices::find(paths.cloned());
        let rule = |(scheduler, scheduled): (Scheduler, ScheduledDevices)| {
            let FenceRule { devices, are_shared, setting } = scheduled.fence?;
            let devices = BTreeSet::from_iter(devices.iter().filter_map(|path| number(path)));
            (!devices.is_empty()).then_some((scheduler, FenceRule { devices, are_shared, setting }))
        };
        let rules = scheduled.into_iter().filter_map(rule).collect();
        table.devices = DeviceInventory { devices: devices.all().clone(), rules };
        let runs = inherit(&table.entries, |entry| Some(table.running.contains_key(entry.job()?)));
        let look = |index: usize, entry: &ProcessEntry| match (runs[index], &entry.spared) {
            (Some(true), _) => Some(Look::Descriptors),
            (Some(false), _) | (None, Some(Spared::Container(_))) => Some(Look::Everything),
            (None, Some(spared)) if spared.covers_orphans() => Some(Look::Descriptors),
            (None, _) => Some(Look::Everything),
        };
        read_devices(table, &devices, look);
    }
}

pub fn read_devices(
    table: &mut ProcessTable,
    devices: &Devices,
    look: impl Fn(usize, &ProcessEntry) -> Option<Look>,
) {
    for (index, entry) in table.entries.iter_mut().enumerate().filter(|_| !devices.is_empty()) {
        if let Some(look) = look(index, entry).filter(|_| entry.location.in_scope) {
            match devices.held_by(entry.process.id, entry.thread, look).or_gone() {
                Ok(Some(Some(held))) => entry.devices = held,
                Ok(None) => {}
                // A running job's processes come and go all the time.
                _ if look == Look::Descriptors => {}
                // The kernel hands the files of a process that is exiting to root.
                _ => table.unreadable += usize::from(!process::has_ended(entry.process.id)),
            }
        }
    }
}

/// The processes that may be a scheduler's own. In a job's cgroup, that has not been worked out.
fn daemons(entries: &[ProcessEntry]) -> Vec<Pid> {
    let is_daemon = |entry: &&ProcessEntry| match &entry.location.job {
        Some(job) => job.key.scheduler.is_supervisor(entry.process.comm.as_bytes()),
        None => entry.spared == Some(Spared::SchedulerDaemon),
    };
    entries.iter().filter(is_daemon).map(|entry| entry.process.id.pid).collect()
}
