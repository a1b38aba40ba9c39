//! The kernel's record of who made each tmpfs file and segment, and of who else has used it.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow};
use aya::maps::{Array, HashMap, MapData};
use aya::programs::ProgramFd;
use cgsteward_ebpf::files::{Record, Settings};
use zerocopy::transmute;

use super::probes::Attached;
use super::tmpfs::Described;
use super::{LendPrograms, Programs};
use crate::domain::descent::Lineage;
use crate::domain::processes::KernelLineages;

/// Its name in `probe_attached`.
pub const FILES_PROBE: &str = "files";

pub struct FileMap {
    records: HashMap<MapData, u64, [u8; size_of::<Record>()]>,
    written: Mutex<Written>,
    probes: Vec<ProgramFd>,
    capacity: u32,
    max_lineages: usize,
}

/// The maps that the daemon changes.
struct Written {
    named: HashMap<MapData, u64, i64>,
    first: HashMap<MapData, u64, u64>,
    settings: Array<MapData, [u8; size_of::<Settings>()]>,
}

/// Where the kernel keeps a file or a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address(u64);

pub struct Provenance {
    pub maker: Lineage,
    /// The one other lineage that has used it, which may be the same job's.
    pub user: Option<Lineage>,
    pub has_more_users: bool,
    /// A use may have gone unseen unless this is still [`FileMap::epoch`].
    pub epoch: u32,
}

impl Programs {
    /// Nothing is recorded before this, nor without descent.
    pub fn trace_files(&mut self, attached: &Attached) -> Result<FileMap> {
        let hooks = attached.files.as_ref().map_err(|reason| anyhow!("{reason}"))?;
        let probes = self.file_probes(*hooks)?;
        let (named, first) = (self.take_map("NAMED")?, self.take_map("FIRST")?);
        let written = Mutex::new(Written { named, first, settings: self.take_map("TRACING")? });
        let (records, capacity) = (self.take_map("FILES")?, self.sizes.files);
        let map = FileMap {
            records,
            written,
            probes,
            capacity,
            max_lineages: self.sizes.processes as usize,
        };
        map.epoch().map(|_| map)
    }
}

impl FileMap {
    fn written(&self) -> MutexGuard<'_, Written> {
        self.written.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// One job cannot keep another's files from being traced.
    pub fn quota(&self) -> u32 {
        self.capacity.div_ceil(2)
    }

    /// How many calls of the probes the kernel has skipped, which it counts from Linux 5.12. This
    /// also dates the records made from now on.
    pub fn epoch(&self) -> Result<u32> {
        let (mut written, mut epoch) = (self.written(), 0_u32);
        for probe in &self.probes {
            let facts =
                fs::read_to_string(format!("/proc/self/fdinfo/{}", probe.as_fd().as_raw_fd()))?;
            let missed = facts.lines().find_map(|line| line.strip_prefix("recursion_misses:"));
            epoch = epoch.wrapping_add(missed.map_or(Ok(0), |count| count.trim().parse())?);
        }
        let settings: [u8; size_of::<Settings>()] =
            transmute!(Settings { quota: self.quota(), epoch });
        written.settings.set(0, settings, 0)?;
        Ok(epoch)
    }

    /// Tells the probes which lineages are one job's. Where the map is full, a job's use of its own
    /// file may count as another's. With no `first`, the lineage is forgotten.
    pub fn set_first(&self, lineage: Lineage, first: Option<Lineage>) {
        let mut written = self.written();
        let _ = match first {
            Some(first) => written.first.insert(lineage.0, first.0, 0),
            None => written.first.remove(&lineage.0).and(written.named.remove(&lineage.0)),
        };
    }

    /// Adds the lineages that records name, and drops the counts that can no longer change.
    pub fn sweep(&self, lineages: &mut KernelLineages) {
        let mut written = self.written();
        let counts = Vec::from_iter(written.named.iter().flatten());
        let own = lineages.in_use.iter().map(|lineage| lineage.0);
        let firsts = own.clone().filter_map(|lineage| written.first.get(&lineage, 0).ok());
        let alive: HashSet<_> =
            if counts.is_empty() { HashSet::new() } else { own.chain(firsts).collect() };
        for &(lineage, count) in &counts {
            if count > 0 {
                lineages.of_files.insert(Lineage(lineage));
            } else if !alive.contains(&lineage) {
                written.named.remove(&lineage).ok();
            }
        }
        let files: i64 = counts.iter().map(|(_, count)| count).sum();
        lineages.files_are_full =
            files >= self.capacity.into() || counts.len() >= self.max_lineages;
    }

    /// How many records name this lineage.
    pub fn count(&self, lineage: Lineage) -> u32 {
        self.written().named.get(&lineage.0, 0).map_or(0, |count| count.try_into().unwrap_or(0))
    }

    /// The records whose maker `pick` gives something for. While others go, it may miss some.
    pub fn made_by<T>(&self, pick: impl Fn(Lineage) -> Option<T>) -> BTreeMap<Address, T> {
        // The walk starts again whenever the record that it stands on is removed.
        let records = self.records.iter().take(4 * self.capacity as usize).flatten();
        let picked = |(address, bytes): (u64, [u8; size_of::<Record>()])| {
            let record: Record = transmute!(bytes);
            Some((Address(address), pick(Lineage(record.maker))?))
        };
        records.filter_map(picked).collect()
    }

    /// `None` if it has gone. The record is read last, so it covers each use before the description.
    pub fn describe(
        &self,
        programs: &LendPrograms,
        Address(address): Address,
    ) -> Result<Option<(Described, Provenance)>> {
        let read = || -> Option<Record> { Some(transmute!(self.records.get(&address, 0).ok()?)) };
        let Some(before) = read() else { return Ok(None) };
        let described = programs()?.describe_file(before.kind, address)?;
        let provenance =
            read().filter(|after| (after.maker, after.kind) == (before.maker, before.kind));
        Ok(described.zip(provenance.map(|Record { maker, user, uses, epoch, .. }| Provenance {
            maker: Lineage(maker),
            user: (uses > 0).then_some(Lineage(user)),
            has_more_users: uses > 1,
            epoch,
        })))
    }
}
