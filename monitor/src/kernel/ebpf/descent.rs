//! The kernel's map from each process to its lineage.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, bail, ensure};
use aya::maps::{Array, HashMap, MapData};
use cgsteward_ebpf::Field;
use cgsteward_ebpf::descent::{Entry, MAX_ACCOUNTS, MAX_PROGRAMS, PID_BITS, Prefix, Settings, key};
use cgsteward_ebpf::shares::{Pool, Share};
use zerocopy::transmute;

use super::probes::{Attached, TASK};
use super::shares::Shares;
use super::{OnDemand, Programs};
use crate::domain::descent::Lineage;
use crate::domain::ids::{Pid, ProcessId, Uid};
use crate::domain::scheduler::{Schedulers, SignOfLife};
use crate::kernel::process;

/// They work only together. Each is on the tracepoint `sched_process_NAME`.
pub const DESCENT_PROBES: [&str; 3] = ["exit", "exec", "fork"];

pub(super) const START: OnDemand = OnDemand {
    name: "descent_start",
    fields: &[
        TASK,
        &[Field::TaskSignal, Field::SignalLive, Field::TaskFs, Field::FsRootDentry],
        &[Field::TaskMm, Field::MmExecutable, Field::FileDentry, Field::DentryName],
        &[Field::MmArgumentsStart, Field::MmArgumentsEnd, Field::MmEnvironmentEnd],
        &[Field::TaskRealCredentials, Field::CredentialsUid],
    ],
};
const BPF_NOEXIST: u64 = 1;

pub struct DescentMap {
    maps: Mutex<Maps>,
    pub shares: Arc<Shares>,
}

struct Maps {
    entries: HashMap<MapData, u64, [u8; size_of::<Entry>()]>,
    settings: Array<MapData, [u8; size_of::<Settings>()]>,
    capacity: usize,
}

impl Programs {
    /// A failure leaves none of these probes attached, and none of those on files, which need them.
    pub fn follow_descent(
        &mut self,
        attached: &Attached,
        schedulers: &Schedulers,
        trusted: &BTreeSet<Uid>,
    ) -> Result<DescentMap> {
        self.start_descent(attached, schedulers, trusted).inspect_err(|_| {
            self.unload(DESCENT_PROBES);
            self.detach_from_files();
        })
    }

    fn start_descent(
        &mut self,
        attached: &Attached,
        schedulers: &Schedulers,
        trusted: &BTreeSet<Uid>,
    ) -> Result<DescentMap> {
        // Without it, a process could join another job unseen.
        if let Some((_, reason)) = attached.missing().find(|(probe, _)| probe.name == "attach") {
            bail!("attach: {reason}");
        }
        self.prepare(&START)?;
        for name in DESCENT_PROBES {
            self.attach_tracepoint(name, &format!("sched_process_{name}"))?;
        }
        let (entries, settings) = (self.take_map("DESCENT")?, self.take_map("SETTINGS")?);
        let capacity = self.sizes.processes as usize;
        let maps = Mutex::new(Maps { entries, settings, capacity });
        let map = DescentMap { maps, shares: Arc::new(self.take_shares()?) };
        map.configure(schedulers, trusted)?;
        ensure!(self.run(&START, &[])? == 1, "cannot read our own root directory");
        Ok(map)
    }
}

impl DescentMap {
    fn maps(&self) -> MutexGuard<'_, Maps> {
        self.maps.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells the programs what a supervisor is.
    pub fn configure(&self, schedulers: &Schedulers, trusted: &BTreeSet<Uid>) -> Result<()> {
        let programs = Vec::from_iter(schedulers.iter().filter_map(|one| match one.life {
            // A daemon's forks name no job, but the first program of one tells its job's user.
            SignOfLife::Supervisor(program) | SignOfLife::Listing { daemon: program, .. } => {
                Some(prefix(program))
            }
            SignOfLife::Other(_) => None,
        }));
        ensure!(programs.len() <= MAX_PROGRAMS, "over {MAX_PROGRAMS} schedulers have supervisors");
        ensure!(trusted.len() <= MAX_ACCOUNTS, "there are over {MAX_ACCOUNTS} scheduler accounts");
        let nanoseconds_per_tick = process::nanoseconds_per_tick();
        let mut settings = Settings { nanoseconds_per_tick, ..Settings::default() };
        let prolog_parent =
            schedulers.iter().find_map(|one| one.prolog).map(|it| prefix(it.parent));
        settings.prolog_parent = prolog_parent.unwrap_or_default();
        settings.programs[..programs.len()].copy_from_slice(&programs);
        settings.accounts.iter_mut().zip(trusted).for_each(|(slot, uid)| *slot = uid.0);
        let bytes: [u8; size_of::<Settings>()] = transmute!(settings);
        Ok(self.maps().settings.set(0, bytes, 0)?)
    }

    fn entry(&self, process: ProcessId) -> Option<Entry> {
        let key = key(process.pid.0, process.start_ticks);
        let entry: Entry = transmute!(self.maps().entries.get(&key, 0).ok()?);
        (entry.pid == process.pid.0).then_some(entry)
    }

    pub fn get(&self, process: ProcessId) -> Option<Lineage> {
        self.entry(process).map(|entry| Lineage(entry.lineage))
    }

    /// It may miss a process that comes meanwhile.
    pub fn entries(&self) -> Vec<(ProcessId, Lineage)> {
        let maps = self.maps();
        // The walk starts again whenever the process that it stands on exits.
        let keys: HashSet<_> = maps.entries.keys().take(4 * maps.capacity).flatten().collect();
        drop(maps);
        let entry = |key: u64| {
            let pid = Pid(u32::try_from(key % (1 << PID_BITS)).ok()?);
            let process = ProcessId { pid, start_ticks: key >> PID_BITS };
            Some((process, self.get(process)?))
        };
        keys.into_iter().filter_map(entry).collect()
    }

    /// The processes of each lineage.
    pub fn by_lineage(&self) -> std::collections::HashMap<Lineage, Vec<ProcessId>> {
        let mut processes = std::collections::HashMap::<_, Vec<_>>::new();
        for (process, lineage) in self.entries() {
            processes.entry(lineage).or_default().push(process);
        }
        processes
    }

    pub fn remove(&self, process: ProcessId) {
        let Some(entry) = self.entry(process) else { return };
        if self.maps().entries.remove(&key(process.pid.0, process.start_ticks)).is_ok() {
            self.shares.count(Pool::Processes, entry.share, -1);
        }
    }

    /// Adds a process of this user's job, unless it has an entry. With no room, it marks the lineage.
    pub fn insert_new(&self, process: ProcessId, lineage: Lineage, user: Uid) {
        let (pid, share) = (process.pid.0, Share::new(user.0, true));
        let entry = Entry { lineage: lineage.0, pid, share, ..Entry::default() };
        let bytes: [u8; size_of::<Entry>()] = transmute!(entry);
        if self.shares.has_room(Pool::Processes, share)
            && self.maps().entries.insert(key(pid, process.start_ticks), bytes, BPF_NOEXIST).is_ok()
        {
            self.shares.count(Pool::Processes, share, 1);
        } else if self.entry(process).is_none() {
            self.shares.note_failure(Pool::Processes, lineage, user);
        }
    }
}

/// The programs read a name's first 15 bytes.
fn prefix(program: &str) -> Prefix {
    let (mut bytes, mut mask) = ([0_u8; 16], [0_u8; 16]);
    let length = program.len().min(15);
    bytes[..length].copy_from_slice(&program.as_bytes()[..length]);
    mask[..length].fill(u8::MAX);
    Prefix { bytes: transmute!(bytes), mask: transmute!(mask) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_is_matched_by_the_start_of_its_name() {
        let names = ["slurmstepd", "slurmstepd-wlm", "slurmstep", "slurmd", ""];
        let matched = |by: Prefix| names.map(|name| by.matches(prefix(name).bytes));
        assert_eq!(matched(prefix("slurmstepd")), [true, true, false, false, false]);
        assert_eq!(matched(Prefix::default()), [false; 5]);
    }
}
