//! Reads the tmpfs files and segments that jobs have made.

mod exempt;
mod listing;
mod survey;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};

pub use self::exempt::ExemptPaths;
use super::process_table::Exemptions;
use crate::domain::ids::{CgroupId, Uid};
use crate::domain::leftovers::{
    FileCreator, LeftoverObject, LeftoverSummary, ObjectId, ObjectKind, ObjectName, Survey,
};
use crate::domain::text::Printable;
use crate::kernel::ebpf::LendPrograms;
use crate::kernel::ebpf::files::FileMap;
use crate::kernel::ebpf::tmpfs::Described;
use crate::kernel::host_files::{self, HostFiles, Location};
use crate::kernel::{accounts, system};

pub struct LeftoverReader<'a> {
    /// Only a daemon has this.
    files: Option<&'a FileMap>,
    programs: Box<LendPrograms<'a>>,
    exempt_paths: &'a ExemptPaths,
    exemptions: Exemptions,
    host: HostFiles,
    /// The names that `exempt_paths` was expanded with. If a lookup failed for only some tasks of an
    /// array, the files of the others would go without theirs.
    user_names: RefCell<BTreeMap<Uid, String>>,
}

/// A file or a segment that the host can see.
pub struct Found {
    pub id: ObjectId,
    pub object: LeftoverObject,
    /// One for each mount that shows a file.
    locations: Vec<Location>,
}

impl<'a> LeftoverReader<'a> {
    pub fn new(
        files: Option<&'a FileMap>,
        programs: Box<LendPrograms<'a>>,
        exempt_paths: &'a ExemptPaths,
        exemptions: Exemptions,
    ) -> Result<Self> {
        host_files::open_root().context(
            "cannot see the host's files through /proc/1/root; run on the host, as root",
        )?;
        let host = HostFiles::read().context("cannot read the host's mounts")?;
        Ok(Self { files, programs, exempt_paths, exemptions, host, user_names: RefCell::default() })
    }

    /// Reads the files of one user's jobs afresh and as one, through the mounts that the host has now.
    pub fn survey_now(&mut self, creators: &[FileCreator]) -> Result<Survey> {
        self.host = HostFiles::read()?;
        let creators = Vec::from_iter(creators);
        let surveys: Vec<_> = self.surveys(&creators).collect::<Result<_>>()?;
        Ok(surveys.into_iter().reduce(Survey::join).unwrap_or_default())
    }

    /// `None` for a file that no mount of the host shows.
    fn locate(&self, described: &Described) -> Option<Found> {
        let &Described { id, uid, bytes, is_directory, .. } = described;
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
        Some(Found { id, object, locations })
    }

    pub fn summary(&self, creators: &[&FileCreator]) -> Result<Vec<LeftoverSummary>> {
        let summary = |(survey, creator): (Result<Survey>, &&FileCreator)| {
            Ok(LeftoverSummary {
                user_name: creator.user.map(accounts::user_name),
                ..survey?.summary()
            })
        };
        self.surveys(creators).zip(creators).map(summary).collect()
    }

    /// For dying cgroups, the largest of the files and segments that have pages charged to each.
    pub fn pinning(&self) -> Result<BTreeMap<CgroupId, Vec<Found>>> {
        let pinning = (self.programs)()?.pinning_files(&system::numa_nodes())?;
        let locate = |all: Vec<Described>| all.iter().filter_map(|one| self.locate(one)).collect();
        Ok(pinning.into_iter().map(|(cgroup, all)| (cgroup, locate(all))).collect())
    }
}

fn file(path: &Path, uid: Uid, bytes: u64) -> LeftoverObject {
    let is_posix = path.parent() == Some(Path::new("/dev/shm"));
    let name = ObjectName::Path(Printable(path.as_os_str().as_bytes()).to_string());
    LeftoverObject {
        kind: if is_posix { ObjectKind::Posix } else { ObjectKind::Tmpfs },
        name,
        bytes,
        uid,
    }
}

fn segment(shmid: i32, uid: Uid, bytes: u64) -> LeftoverObject {
    LeftoverObject { kind: ObjectKind::Sysv, name: ObjectName::Shmid(shmid), bytes, uid }
}
