//! Reads the tmpfs files and segments that jobs have made, and says which of them must stay.

mod listing;

use std::collections::{BTreeMap, HashMap};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::process_table::Exemptions;
use crate::domain::ids::{CgroupId, Uid};
use crate::domain::leftovers::{Kept, Maker, MemoryObject, ObjectKind, ObjectName, Remains};
use crate::domain::text::Printable;
use crate::kernel::ebpf::LendPrograms;
use crate::kernel::ebpf::files::{Address, FileMap};
use crate::kernel::ebpf::tmpfs::{Described, ObjectId};
use crate::kernel::host_files::{self, HostFiles, Location};
use crate::kernel::{accounts, system};

pub struct LeftoverReader<'a> {
    /// Only a daemon has this.
    files: Option<&'a FileMap>,
    programs: Box<LendPrograms<'a>>,
    exempt_paths: &'a [PathBuf],
    exemptions: Exemptions,
    host: HostFiles,
    epoch: Option<u32>,
}

/// A file or a segment that the host can see.
pub struct Found {
    pub id: ObjectId,
    pub object: MemoryObject,
    /// One for each mount that shows a file.
    pub locations: Vec<Location>,
    pub in_use: bool,
    pub kept: Option<Kept>,
}

impl<'a> LeftoverReader<'a> {
    pub fn new(
        files: Option<&'a FileMap>,
        programs: Box<LendPrograms<'a>>,
        exempt_paths: &'a [PathBuf],
        exemptions: Exemptions,
    ) -> Result<Self> {
        host_files::open_root().context(
            "cannot see the host's files through /proc/1/root; run on the host, as root",
        )?;
        let host = HostFiles::read().context("cannot read the host's mounts")?;
        let epoch = files.map(FileMap::epoch).transpose()?;
        Ok(Self { files, programs, exempt_paths, exemptions, host, epoch })
    }

    /// Takes in the mounts that have changed, and the calls that the probes have missed.
    pub fn refresh(&mut self) -> Result<()> {
        (self.host, self.epoch) = (HostFiles::read()?, self.files.map(FileMap::epoch).transpose()?);
        Ok(())
    }

    /// What these jobs have made, each with its job's place among them.
    pub fn made_by(&self, makers: &[&Maker]) -> BTreeMap<Address, usize> {
        let places = makers
            .iter()
            .enumerate()
            .flat_map(|(place, maker)| maker.lineages.iter().map(move |&lineage| (lineage, place)));
        let places = HashMap::<_, _>::from_iter(places);
        let made = self.files.map(|files| files.made_by(|lineage| places.get(&lineage).copied()));
        made.unwrap_or_default()
    }

    /// Reads it afresh. `None` if it has gone, or is not the job's.
    pub fn examine(&self, address: Address, maker: &Maker) -> Result<Option<Found>> {
        let Some(files) = self.files else { return Ok(None) };
        let Some((described, seen)) = files.describe(&self.programs, address)? else {
            return Ok(None);
        };
        let is_own = |lineage| maker.lineages.contains(&lineage);
        let Some(found) = self.locate(&described).filter(|_| is_own(seen.maker)) else {
            return Ok(None);
        };
        let reasons = [
            (Kept::Exempt, self.is_exempt(described.uid, &found.locations)),
            (Kept::InUse, described.in_use),
            (Kept::OtherOwner, maker.user != Some(described.uid)),
            (Kept::Shared, seen.has_more_users || !seen.user.is_none_or(is_own)),
            (Kept::Linked, described.has_other_names),
            (Kept::Gap, Some(seen.epoch) != self.epoch),
        ];
        let kept = reasons.into_iter().find_map(|(reason, holds)| holds.then_some(reason));
        Ok(Some(Found { kept, ..found }))
    }

    fn is_exempt(&self, uid: Uid, locations: &[Location]) -> bool {
        let is_listed = |path: PathBuf| self.exempt_paths.iter().any(|top| path.starts_with(top));
        self.exemptions.covers_files_of(uid) || locations.iter().map(Location::path).any(is_listed)
    }

    /// `None` for a file that no mount of the host shows.
    fn locate(&self, described: &Described) -> Option<Found> {
        let &Described { id, uid, bytes, in_use, is_directory, .. } = described;
        let (mut object, locations) = match id {
            ObjectId::Segment(shmid) => (segment(shmid, uid, bytes), Vec::new()),
            ObjectId::File(id) => {
                let locations = self.host.locate(id, &described.names);
                (file(&locations.first()?.path(), uid, bytes), locations)
            }
        };
        if is_directory {
            object.kind = ObjectKind::Directory;
        }
        Some(Found { id, object, locations, in_use, kept: Some(Kept::Untraced) })
    }

    pub fn remains(&self, makers: &[&Maker]) -> Result<Vec<Remains>> {
        let start = |maker: &&Maker| Remains {
            user_name: maker.user.map(accounts::user_name),
            is_partial: self.files.is_some_and(|files| {
                maker.lineages.iter().any(|&one| files.count(one) >= files.quota())
            }),
            ..Remains::default()
        };
        let mut remains = Vec::from_iter(makers.iter().map(start));
        for (address, place) in self.made_by(makers) {
            if let Some(Found { object, kept, .. }) = self.examine(address, makers[place])? {
                remains[place].add(object, kept);
            }
        }
        Ok(remains)
    }

    /// For dying cgroups, the largest of the files and segments that have pages charged to each.
    pub fn pinning(&self) -> Result<BTreeMap<CgroupId, Vec<Found>>> {
        let pinning = (self.programs)()?.pinning_files(&system::numa_nodes())?;
        let locate = |all: Vec<Described>| all.iter().filter_map(|one| self.locate(one)).collect();
        Ok(pinning.into_iter().map(|(cgroup, all)| (cgroup, locate(all))).collect())
    }
}

fn file(path: &Path, uid: Uid, bytes: u64) -> MemoryObject {
    let is_posix = path.parent() == Some(Path::new("/dev/shm"));
    let name = ObjectName::Path(Printable(path.as_os_str().as_bytes()).to_string());
    MemoryObject {
        kind: if is_posix { ObjectKind::Posix } else { ObjectKind::Tmpfs },
        name,
        bytes,
        uid,
    }
}

fn segment(shmid: i32, uid: Uid, bytes: u64) -> MemoryObject {
    MemoryObject { kind: ObjectKind::Sysv, name: ObjectName::Shmid(shmid), bytes, uid }
}
