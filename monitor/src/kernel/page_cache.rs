//! Drops parts of a file from the page cache. The file is a user's, and so is the path to it.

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
use super::now;
use crate::domain::ids::Time;

/// The packaged unit has a /tmp of its own, so files are looked up where init sees them.
const HOST: &str = "/proc/1";
/// This opens nothing, follows no link and sets off no automount.
const LOOK_UP: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId {
    /// Its filesystem's, as the mount table gives it.
    pub device: u64,
    pub inode: u64,
}

/// The host's mounts, at one moment.
pub struct HostFiles {
    mounts: Vec<Mount>,
}

/// Where a file should be.
pub struct Location {
    mount_id: u64,
    mount_point: PathBuf,
    names: PathBuf,
    inode: u64,
}

impl HostFiles {
    pub fn read() -> io::Result<Self> {
        let mut mounts = mounts::all(&std::fs::read(format!("{HOST}/mountinfo"))?);
        // A user's own program can serve one of these, and answer as it likes or never.
        mounts.retain(|mount| !mount.kind.starts_with(b"fuse"));
        Ok(Self { mounts })
    }

    /// `None` for a file that no mount shows.
    pub fn locate(&self, id: FileId, names: &[Vec<u8>]) -> Option<Location> {
        let is_plain = |name: &Vec<u8>| !matches!(&name[..], b"." | b"..");
        if names.is_empty() || !names.iter().all(is_plain) {
            return None;
        }
        let names = names.iter().map(|name| OsStr::from_bytes(name));
        let path: PathBuf = [OsStr::new("/")].into_iter().chain(names).collect();
        self.mounts.iter().filter(|mount| mount.device == id.device).find_map(|mount| {
            let names = path.strip_prefix(OsStr::from_bytes(&mount.root)).ok()?.to_owned();
            Some(Location {
                mount_id: mount.id,
                mount_point: mount.mount_point.clone(),
                names,
                inode: id.inode,
            })
        })
    }
}

impl Location {
    /// The kernel keeps the pages that are mapped or dirty, and starts to write the dirty ones.
    /// This blocks for as long as the file's server does not answer. Past the deadline, what was
    /// known of the file is too old to act on.
    pub fn drop_cache(&self, byte_ranges: &[Range<u64>], deadline: Time) -> io::Result<()> {
        let in_time = || (now() < deadline).then_some(()).ok_or(Errno::TIMEDOUT);
        let found = self.look_up()?;
        in_time()?;
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = fs::open(format!("/proc/self/fd/{}", found.as_raw_fd()), flags, Mode::empty())?;
        for range in byte_ranges {
            in_time()?;
            // No length would mean the rest of the file.
            let length = NonZeroU64::new(range.end - range.start).ok_or(Errno::INVAL)?;
            fs::fadvise(&file, range.start, Some(length), Advice::DontNeed)?;
        }
        Ok(())
    }

    /// Finds only a regular file with the right inode number, without leaving its mount.
    fn look_up(&self) -> io::Result<OwnedFd> {
        let root = Path::new(HOST).join("root");
        let mut found = fs::open(root, LOOK_UP.difference(OFlags::NOFOLLOW), Mode::empty())?;
        for name in self.mount_point.iter().skip(1) {
            found = fs::openat(&found, name, LOOK_UP, Mode::empty())?;
        }
        self.check_mount(&found)?;
        for name in &self.names {
            found = fs::openat(&found, name, LOOK_UP, Mode::empty())?;
            self.check_mount(&found)?;
        }
        let stat = fs::fstat(&found)?;
        let is_it = stat.st_ino == self.inode && FileType::from_raw_mode(stat.st_mode).is_file();
        Ok(is_it.then_some(found).ok_or(Errno::NOENT)?)
    }

    /// Unlike `fstat`, this asks nothing of a filesystem that may have been mounted in the way.
    fn check_mount(&self, found: &OwnedFd) -> io::Result<()> {
        let facts = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", found.as_raw_fd()))?;
        let id = facts.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
        Ok((id == Some(self.mount_id)).then_some(()).ok_or(Errno::XDEV)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_located_through_a_mount_that_shows_it() {
        let table = br"30 1 8:1 /other /srv rw - xfs /dev/sda1 rw
31 1 8:1 /scratch /my\040tmp rw - xfs /dev/sda1 rw";
        let id = FileId { device: fs::makedev(8, 1), inode: 7 };
        let files = HostFiles { mounts: mounts::all(table) };
        let locate = |path: &str| {
            let names: Vec<_> = path.split_terminator('/').map(Vec::from).collect();
            files.locate(id, &names).map(|found| found.mount_point.join(found.names))
        };
        assert_eq!(locate("scratch/a/b"), Some("/my tmp/a/b".into()));
        for path in ["scratchy/b", "scratch/../b", ""] {
            assert_eq!(locate(path), None, "{path}");
        }
    }
}
