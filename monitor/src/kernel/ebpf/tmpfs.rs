//! Runs the program that describes a tmpfs file or a segment without opening it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::Result;
use cgsteward_ebpf::Field;
use cgsteward_ebpf::census::DONE;
use cgsteward_ebpf::files::{DESCRIPTOR, Description, FOLIO, SEGMENT};
use rustix::fs::FileType;

use super::cache::Lists;
use super::{OnDemand, Programs, file_id, file_names};
use crate::domain::ids::{CgroupId, FileId, Uid};
use crate::domain::leftovers::ObjectId;
use crate::kernel::tmpfs::BLOCK_BYTES;

pub(super) const DESCRIBE: OnDemand = OnDemand {
    name: "describe_file",
    fields: &[
        &[Field::TaskFiles, Field::FilesTable, Field::TableFiles, Field::FileInode],
        &[Field::FolioMapping, Field::MappingHost, Field::InodeSuperblock, Field::InodeNumber],
        &[Field::InodeMode, Field::InodeOwner, Field::InodeLinks, Field::InodeBlocks],
        &[
            Field::InodeWriters,
            Field::InodeAliases,
            Field::SuperblockDevice,
            Field::SuperblockMagic,
        ],
        &[Field::DentryAlias, Field::DentryParent, Field::DentryName, Field::DentryReferences],
        &[Field::SegmentPermissions, Field::SegmentId, Field::SegmentOwner],
        &[Field::DentryInode, Field::SegmentFile, Field::SegmentAttaches],
    ],
};
/// Bounds on naming what pins dying cgroups. The largest are named.
const MAX_CGROUPS: usize = 1000;
const MAX_FILES_EACH: usize = 20;

pub struct Described {
    pub id: ObjectId,
    /// From its filesystem's root.
    pub names: Vec<Vec<u8>>,
    pub uid: Uid,
    pub bytes: u64,
    pub is_directory: bool,
    /// Zero once a file has been deleted.
    pub links: u32,
    pub is_open: bool,
    /// What holds its name: descriptors, working directories, mounts, and a directory's entries.
    pub references: u32,
    /// `None` for a segment.
    pub parent: Option<ParentDirectory>,
}

#[derive(Clone, Copy)]
pub struct ParentDirectory {
    pub id: FileId,
    pub uid: Uid,
    pub mode: u32,
}

impl Programs {
    /// `None` if it has gone, lies too deep, or is not on a tmpfs.
    pub(super) fn describe_file(&mut self, kind: u32, address: u64) -> Result<Option<Described>> {
        self.prepare(&DESCRIBE)?;
        if self.run(&DESCRIBE, &[kind.into(), address])? != DONE {
            return Ok(None);
        }
        let found: Description = self.slot::<_, { size_of::<Description>() }>("DESCRIPTION")?;
        let names = file_names(&found.path);
        // A segment's file is in no directory, and has the shmid for its inode number.
        let is_segment = kind == SEGMENT
            || found.links == 0 && matches!(&names[..], [name] if name.starts_with(b"SYSV"));
        let id = match is_segment {
            true => ObjectId::Segment(found.inode.try_into()?),
            false => ObjectId::File(file_id(found.device, found.inode)),
        };
        let parent = ParentDirectory {
            id: file_id(found.device, found.parent_inode),
            uid: Uid(found.parent_uid),
            mode: found.parent_mode,
        };
        Ok(Some(Described {
            id,
            names,
            uid: Uid(found.uid),
            bytes: found.blocks * BLOCK_BYTES,
            is_directory: FileType::from_raw_mode(found.mode).is_dir(),
            links: if is_segment { 1 } else { found.links },
            is_open: found.openers != 0,
            references: found.references,
            parent: (!is_segment).then_some(parent),
        }))
    }

    /// Takes the only `O_PATH` descriptor that we have of the file.
    pub fn describe_open(&mut self, file: BorrowedFd) -> Result<Option<Described>> {
        self.describe_file(DESCRIPTOR, file.as_raw_fd().try_into()?)
    }

    /// For dying cgroups, the tmpfs files and segments that have pages charged to each.
    pub fn pinning_files(
        &mut self,
        numa_nodes: &[usize],
    ) -> Result<BTreeMap<CgroupId, Vec<Described>>> {
        self.check_cached_files()?;
        let (mut dying, _) = self.walk_memcgs(numa_nodes, |css, memcg| {
            (memcg.lru_bytes.map_or(0, |(_, others)| others), memcg.id, css)
        })?;
        dying.retain(|&(bytes, ..)| bytes > 0);
        dying.sort_by_key(|&(bytes, ..)| Reverse(bytes));
        let mut pinning = BTreeMap::new();
        for (_, id, css) in dying.into_iter().take(MAX_CGROUPS) {
            let mut described = Vec::new();
            for file in
                self.cached_files(super::census::MemcgHandle(css), numa_nodes, Lists::Others)?
            {
                described.extend(self.describe_file(FOLIO, file.folio)?);
            }
            described.retain(|file| file.links > 0);
            described.sort_by_key(|file| Reverse(file.bytes));
            described.truncate(MAX_FILES_EACH);
            pinning.insert(id, described);
        }
        Ok(pinning)
    }
}
