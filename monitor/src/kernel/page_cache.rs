//! Drops parts of a file from the page cache. The file is a user's, and so is the path to it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, Advice, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::mounts::{self, Mount};

/// The packaged unit has a /tmp of its own, so files are looked up where init sees them.
const HOST: &str = "/proc/1";
/// This opens nothing, follows no link and sets off no automount.
const LOOK_UP: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileId {
    /// Its filesystem's, as the mount table gives it.
    pub device: u64,
    pub inode: u64,
}

/// The host's mounts and leases, at one moment.
pub struct HostFiles {
    mounts: Vec<Mount>,
    leased: BTreeSet<FileId>,
}

/// Where a file should be.
pub struct Location {
    mount_point: PathBuf,
    names: PathBuf,
    inode: u64,
}

impl HostFiles {
    pub fn read() -> io::Result<Self> {
        let mut mounts = mounts::all(&std::fs::read(format!("{HOST}/mountinfo"))?);
        // A user's own program can serve one of these, and answer as it likes or never.
        mounts.retain(|mount| !mount.kind.starts_with(b"fuse"));
        let is_lease = |lock: &procfs::Lock| matches!(lock.lock_type, procfs::LockType::Other(_));
        let file = |lock: procfs::Lock| FileId {
            device: fs::makedev(lock.devmaj, lock.devmin),
            inode: lock.inode,
        };
        let locks = procfs::locks().map_err(io::Error::other)?;
        Ok(Self { mounts, leased: locks.into_iter().filter(is_lease).map(file).collect() })
    }

    /// `None` for a file that no mount shows, and for one with a lease, whose holder would get a
    /// signal if it were opened.
    pub fn locate(&self, id: FileId, names: &[Vec<u8>]) -> Option<Location> {
        let is_plain = |name: &Vec<u8>| !matches!(&name[..], b"." | b"..");
        if names.is_empty() || !names.iter().all(is_plain) || self.leased.contains(&id) {
            return None;
        }
        let names = names.iter().map(|name| OsStr::from_bytes(name));
        let path: PathBuf = [OsStr::new("/")].into_iter().chain(names).collect();
        self.mounts.iter().filter(|mount| mount.device == id.device).find_map(|mount| {
            let names = path.strip_prefix(OsStr::from_bytes(&mount.root)).ok()?.to_owned();
            Some(Location { mount_point: mount.mount_point.clone(), names, inode: id.inode })
        })
    }
}

impl Location {
    /// The kernel keeps the pages that are mapped or dirty, and starts to write the dirty ones.
    /// This blocks for as long as the file's server does not answer.
    pub fn drop_cache(&self, byte_ranges: &[Range<u64>]) -> io::Result<()> {
        let file = self.open()?;
        for range in byte_ranges {
            // No length would mean the rest of the file.
            let length = NonZeroU64::new(range.end - range.start).ok_or(Errno::INVAL)?;
            fs::fadvise(&file, range.start, Some(length), Advice::DontNeed)?;
        }
        Ok(())
    }

    /// Opens only a regular file with the right inode number, without leaving its filesystem.
    fn open(&self) -> io::Result<OwnedFd> {
        let root = Path::new(HOST).join("root");
        let mut found = fs::open(root, LOOK_UP.difference(OFlags::NOFOLLOW), Mode::empty())?;
        for name in self.mount_point.iter().skip(1) {
            found = fs::openat(&found, name, LOOK_UP, Mode::empty())?;
        }
        let mut stat = fs::fstat(&found)?;
        let device = stat.st_dev;
        for name in &self.names {
            found = fs::openat(&found, name, LOOK_UP, Mode::empty())?;
            stat = fs::fstat(&found)?;
            if stat.st_dev != device {
                return Err(Errno::XDEV.into());
            }
        }
        if stat.st_ino != self.inode || !FileType::from_raw_mode(stat.st_mode).is_file() {
            return Err(Errno::NOENT.into());
        }
        let again = format!("/proc/self/fd/{}", found.as_raw_fd());
        Ok(fs::open(again, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_located_through_a_mount_that_shows_it() {
        let table = br"30 1 8:1 /other /srv rw - xfs /dev/sda1 rw
31 1 8:1 /scratch /my\040tmp rw - xfs /dev/sda1 rw";
        let id = |inode| FileId { device: fs::makedev(8, 1), inode };
        let files = HostFiles { mounts: mounts::all(table), leased: [id(9)].into() };
        let locate = |inode, path: &str| {
            let names: Vec<_> = path.split_terminator('/').map(Vec::from).collect();
            files.locate(id(inode), &names).map(|found| found.mount_point.join(found.names))
        };
        assert_eq!(locate(7, "scratch/a/b"), Some("/my tmp/a/b".into()));
        for (inode, path) in [(7, "scratchy/b"), (7, "scratch/../b"), (7, ""), (9, "scratch/b")] {
            assert_eq!(locate(inode, path), None, "{path}");
        }
    }
}
