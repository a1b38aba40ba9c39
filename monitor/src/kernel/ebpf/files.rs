//! The kernel's record of who made each tmpfs file and segment, and of who else has used it.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow};
use aya::maps::{Array, HashMap, MapData};
use aya::programs::ProgramFd;
use cgsteward_ebpf::files::{Record, SEGMENT, Settings, Tally};
use cgsteward_ebpf::shares::Pool;
use zerocopy::transmute;

use super::probes::Attached;
use super::shares::Shares;
use super::tmpfs::Described;
use super::{LendPrograms, Programs};
use crate::domain::descent::Lineage;
use crate::domain::processes::KernelLineages;

/// Its name in `probe_attached`.
pub const FILES_PROBE: &str = "files";

pub struct FileMap {
    records: HashMap<MapData, u64, [u8; size_of::<Record>()]>,
    shares: Arc<Shares>,
    written: Mutex<Written>,
    probes: Vec<ProgramFd>,
    capacity: u32,
}

/// The maps that the daemon changes.
struct Written {
    tallies: HashMap<MapData, u64, [u8; size_of::<Tally>()]>,
    first: HashMap<MapData, u64, u64>,
    /// The lineages that had no process, no file and no job at the last sweep.
    unused: HashSet<u64>,
}

/// Where the kernel keeps a file or a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address(u64);

/// A file or a segment that has a record.
pub struct Traced {
    /// `None` if it has been deleted, or lies too deep to be described.
    pub described: Option<Described>,
    pub is_deleted: bool,
    pub creator: Lineage,
    /// The one other lineage that has used it, which may be the same job's.
    pub user: Option<Lineage>,
    pub has_more_users: bool,
    pub is_in_overlay: bool,
}

/// What the probes have seen of one lineage, apart from its records.
pub struct LineageFiles {
    /// How many of the records it made.
    pub made: usize,
    /// One of its files or processes got no room in the maps.
    pub is_untraced: bool,
    /// One of its files was used by a stranger, and has gone since.
    pub was_shared: bool,
    /// Another lineage whose file it has changed, which may be the same job's.
    pub changed_maker: Option<Lineage>,
    pub has_changed_older: bool,
}

impl Programs {
    /// Nothing is recorded before this, nor without descent.
    pub fn trace_files(&mut self, attached: &Attached, shares: Arc<Shares>) -> Result<FileMap> {
        self.start_tracing(attached, shares).inspect_err(|_| self.detach_from_files())
    }

    fn start_tracing(&mut self, attached: &Attached, shares: Arc<Shares>) -> Result<FileMap> {
        let hooks = attached.files.as_ref().map_err(|reason| anyhow!("{reason}"))?;
        let (probes, capacity) = (self.file_probes(*hooks)?, self.sizes.files);
        // This is less than a user's share, so that one job leaves room for the user's others.
        let settings = Settings { quota: capacity.div_ceil(2), daemon: std::process::id() };
        let settings: [u8; size_of::<Settings>()] = transmute!(settings);
        self.take_map::<Array<_, [u8; size_of::<Settings>()]>>("TRACING")?.set(0, settings, 0)?;
        let (tallies, first) = (self.take_map("TALLIES")?, self.take_map("FIRST")?);
        Ok(FileMap {
            records: self.take_map("FILES")?,
            shares,
            written: Mutex::new(Written { tallies, first, unused: HashSet::new() }),
            probes,
            capacity,
        })
    }
}

impl FileMap {
    fn written(&self) -> MutexGuard<'_, Written> {
        self.written.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How often the probes have missed something: the calls that the kernel skipped, which it counts
    /// from Linux 5.12, and the failed inserts that cannot be put down to a lineage.
    pub fn misses(&self) -> Result<u64> {
        let mut misses = self.shares.overflows()?;
        for probe in &self.probes {
            let facts =
                fs::read_to_string(format!("/proc/self/fdinfo/{}", probe.as_fd().as_raw_fd()))?;
            let skipped = facts.lines().find_map(|line| line.strip_prefix("recursion_misses:"));
            misses += skipped.map_or(Ok(0), |count| count.trim().parse())?;
        }
        Ok(misses)
    }

    /// Tells the probes which lineages are one job's. With no `first`, the lineage is forgotten.
    pub fn set_job_lineage(&self, lineage: Lineage, first: Option<Lineage>) {
        let mut written = self.written();
        match first {
            Some(first) => {
                // A sweep would drop this lineage's flags, as it does those of a lineage with no job.
                if written.first.insert(lineage.0, first.0, 0).is_err() {
                    self.shares.note_overflow(Pool::Tallies);
                }
            }
            None => {
                written.first.remove(&lineage.0).ok();
                self.remove_tally(&mut written, lineage.0);
            }
        }
    }

    /// The lineages that the probes count as some job's.
    pub fn job_lineages(&self) -> Result<Vec<Lineage>> {
        Ok(self.written().first.keys().map(|key| key.map(Lineage)).collect::<Result<_, _>>()?)
    }

    fn remove_tally(&self, written: &mut Written, lineage: u64) {
        if let Ok(bytes) = written.tallies.get(&lineage, 0)
            && written.tallies.remove(&lineage).is_ok()
        {
            let tally: Tally = transmute!(bytes);
            self.shares.count(Pool::Tallies, tally.share, -1);
        }
    }

    /// Adds the lineages that have a tally, and drops the tallies that no job can need. That takes two
    /// sweeps, since the event that gives a lineage its job may still be on its way.
    pub fn sweep(&self, lineages: &mut KernelLineages) -> Result<()> {
        let mut written = self.written();
        let tallies = Vec::from_iter(written.tallies.iter().flatten());
        let was_unused = std::mem::take(&mut written.unused);
        for &(lineage, bytes) in &tallies {
            let tally: Tally = transmute!(bytes);
            lineages.shared.extend((tally.was_shared != 0).then_some(Lineage(lineage)));
            if tally.made > 0 || tally.used > 0 {
                lineages.of_files.insert(Lineage(lineage));
            } else if written.first.get(&lineage, 0).is_ok() {
                lineages.flagged.extend(tally.has_flags().then_some(Lineage(lineage)));
            } else if !lineages.in_use.contains(&Lineage(lineage)) {
                if was_unused.contains(&lineage) {
                    self.remove_tally(&mut written, lineage);
                } else {
                    written.unused.insert(lineage);
                }
            }
        }
        lineages.misses = self.misses()?;
        Ok(())
    }

    /// Whether one of these lineages has made a file or a segment that is still there.
    pub fn has_made_any<'l>(&self, lineages: impl IntoIterator<Item = &'l Lineage>) -> bool {
        lineages.into_iter().any(|&lineage| self.of_lineage(lineage).made > 0)
    }

    pub fn of_lineage(&self, lineage: Lineage) -> LineageFiles {
        let bytes = self.written().tallies.get(&lineage.0, 0);
        let tally: Tally = bytes.map_or_else(|_| Tally::default(), |bytes| transmute!(bytes));
        LineageFiles {
            made: tally.made.try_into().unwrap_or(0),
            is_untraced: self.shares.is_marked(lineage),
            was_shared: tally.was_shared != 0,
            changed_maker: (tally.changed_maker != 0).then_some(Lineage(tally.changed_maker)),
            has_changed_older: tally.changed_older != 0,
        }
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

    /// `None` if it has no record any more. The record is read last, so it covers each use before the
    /// description.
    pub fn describe(&self, programs: &LendPrograms, address: Address) -> Result<Option<Traced>> {
        let read = || -> Option<Record> { Some(transmute!(self.records.get(&address.0, 0).ok()?)) };
        let Some(before) = read() else { return Ok(None) };
        let described = programs()?.describe_file(before.kind, address.0)?;
        let is_same = |after: &Record| (after.maker, after.kind) == (before.maker, before.kind);
        let Some(record) = read().filter(is_same) else { return Ok(None) };
        // The kernel frees a segment a grace period after it has destroyed it.
        let is_deleted = described.as_ref().map_or(record.kind == SEGMENT, |file| file.links == 0);
        Ok(Some(Traced {
            described: if is_deleted { None } else { described },
            is_deleted,
            creator: Lineage(record.maker),
            user: (record.uses > 0).then_some(Lineage(record.user)),
            has_more_users: record.uses > 1,
            is_in_overlay: record.is_stacked != 0,
        }))
    }
}
