//! Lists the files on the host's tmpfs mounts.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, DirEntry, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::OrGone;
use super::host_files::{HostFiles, Location};
use super::mounts::Mount;
use crate::domain::ids::{FileId, Uid};

/// Each level keeps a directory open.
pub(super) const MAX_DEPTH: usize = 64;
pub const BLOCK_BYTES: u64 = 512;

pub struct TmpfsFile {
    pub id: FileId,
    pub location: Location,
    pub uid: Uid,
    pub bytes: u64,
}

struct Walk<'a> {
    mount: &'a Mount,
    /// To stat one of these would ask the filesystem that is mounted there, which may hang.
    mount_points: &'a BTreeSet<&'a Path>,
    visit: &'a mut dyn FnMut(TmpfsFile) -> ControlFlow<()>,
    unread: usize,
}

impl HostFiles {
    /// Visits each regular file, and returns how many directories could not be read.
    pub fn walk_tmpfs(&self, mut visit: impl FnMut(TmpfsFile) -> ControlFlow<()>) -> usize {
        let mount_points = self.mounts.iter().map(|mount| mount.mount_point.as_path()).collect();
        // The root of a node with no disk is a tmpfs that goes by the second name.
        let is_tmpfs = |mount: &&Mount| matches!(&mount.kind[..], b"tmpfs" | b"rootfs");
        let mut mounts = Vec::from_iter(self.mounts.iter().filter(is_tmpfs));
        mounts.sort_by_key(|mount| mount.root.len());
        let (mut walked, mut unread) = (Vec::<&Mount>::new(), 0);
        for mount in mounts {
            let root = |mount: &Mount| PathBuf::from(OsStr::from_bytes(&mount.root));
            if walked
                .iter()
                .any(|other| other.device == mount.device && root(mount).starts_with(root(other)))
            {
                continue;
            }
            let mut walk = Walk { mount, mount_points: &mount_points, visit: &mut visit, unread };
            let top = walk.location(PathBuf::new(), 0);
            let flow = match top.look_up(&top.names) {
                // Another mount lies over it.
                Err(error) if super::is_errno(&error, Errno::XDEV) => continue,
                found => walk.descend(found, &top),
            };
            unread = walk.unread;
            if flow.is_break() {
                break;
            }
            walked.push(mount);
        }
        unread
    }
}

impl Walk<'_> {
    fn location(&self, names: PathBuf, inode: u64) -> Location {
        Location {
            mount_id: self.mount.id,
            mount_point: self.mount.mount_point.clone(),
            is_behind_remote: self.mount.is_behind_remote,
            names,
            inode,
        }
    }

    fn descend(&mut self, found: io::Result<OwnedFd>, at: &Location) -> ControlFlow<()> {
        let read = found.and_then(|directory| self.read(&directory, at)).or_gone();
        self.unread += usize::from(read.is_err());
        read.ok().flatten().unwrap_or(ControlFlow::Continue(()))
    }

    fn read(&mut self, directory: &OwnedFd, at: &Location) -> io::Result<ControlFlow<()>> {
        if at.names.iter().count() > MAX_DEPTH {
            return Err(Errno::NAMETOOLONG.into());
        }
        let entries = match entries(directory) {
            // A file is mounted here.
            Err(Errno::NOTDIR) => return Ok(ControlFlow::Continue(())),
            entries => entries?,
        };
        for entry in entries {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let location = self.location(at.names.join(name), entry.ino());
            let flow = match entry.file_type() {
                _ if self.mount_points.contains(location.path().as_path()) => continue,
                FileType::Directory => self.descend(at.look_up_in(directory, name), &location),
                FileType::RegularFile => {
                    let Ok(stat) = fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW) else {
                        continue;
                    };
                    let id = FileId { device: stat.st_dev, inode: stat.st_ino };
                    let bytes = stat.st_blocks.cast_unsigned() * BLOCK_BYTES;
                    (self.visit)(TmpfsFile { id, location, uid: Uid(stat.st_uid), bytes })
                }
                _ => continue,
            };
            if flow.is_break() {
                return Ok(flow);
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}

impl Location {
    /// Lends an `O_PATH` descriptor of whatever has the file's name now.
    pub fn with_descriptor<T>(&self, work: impl FnOnce(BorrowedFd) -> T) -> io::Result<T> {
        Ok(work(self.look_up(&self.names)?.as_fd()))
    }

    /// The inode number of each entry of this directory.
    pub fn entry_inodes(&self) -> io::Result<Vec<u64>> {
        entries(&self.look_up(&self.names)?)?.map(|entry| Ok(entry?.ino())).collect()
    }
}

/// Lists a directory, without `.` and `..`. It keeps the atime, which systemd-tmpfiles goes by.
pub(super) fn entries(
    directory: &OwnedFd,
) -> Result<impl Iterator<Item = Result<DirEntry, Errno>> + use<>, Errno> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC | OFlags::NOATIME;
    let entries = fs::Dir::new(fs::openat(directory, ".", flags, Mode::empty())?)?;
    let is_dot = |entry: &DirEntry| matches!(entry.file_name().to_bytes(), b"." | b"..");
    Ok(entries.filter(move |entry| !entry.as_ref().is_ok_and(is_dot)))
}
