//! Finds a file where the host sees it. The file is a user's, and so is the path to it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use super::mounts::{self, Mount};
use crate::domain::ids::FileId;

/// The packaged unit has a /tmp of its own, so files are looked up where init sees them.
const HOST: &str = "/proc/1";
/// This opens nothing, follows no link and sets off no automount.
pub(super) const LOOK_UP: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// The host's mounts, at one moment.
pub struct HostFiles {
    pub(super) mounts: Vec<Mount>,
}

/// Where a file should be.
pub struct Location {
    pub(super) mount_id: u64,
    pub(super) mount_point: PathBuf,
    pub(super) is_behind_remote: bool,
    pub(super) names: PathBuf,
    pub(super) inode: u64,
}

/// Only root may, and a container or a security module can refuse even root.
pub fn open_root() -> io::Result<OwnedFd> {
    let root = Path::new(HOST).join("root");
    Ok(fs::open(root, LOOK_UP.difference(OFlags::NOFOLLOW), Mode::empty())?)
}

pub(super) fn open_on_host(path: &Path) -> io::Result<OwnedFd> {
    let mut found = open_root()?;
    for name in path.iter().skip(1) {
        found = fs::openat(&found, name, LOOK_UP, Mode::empty())?;
    }
    Ok(found)
}

/// Unlike `fstat`, this asks nothing of a filesystem that may have been mounted in the way.
pub(super) fn mount_id(file: &OwnedFd) -> io::Result<u64> {
    // One read has the start of the file, and this runs for every directory of a user's tree.
    let mut facts = [0; 128];
    let length = File::open(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))?.read(&mut facts)?;
    let facts = String::from_utf8_lossy(&facts[..length]);
    let id = facts.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
    Ok(id.ok_or(Errno::XDEV)?)
}

impl HostFiles {
    pub fn read() -> io::Result<Self> {
        Ok(Self { mounts: mounts::all(&std::fs::read(format!("{HOST}/mountinfo"))?) })
    }

    /// Gives each mount that shows the file. `names` lead to it from its filesystem's root.
    pub fn locate(&self, id: FileId, names: &[Vec<u8>]) -> Vec<Location> {
        let is_plain = |name: &Vec<u8>| !matches!(&name[..], b"." | b"..");
        if names.is_empty() || !names.iter().all(is_plain) {
            return Vec::new();
        }
        let names = names.iter().map(|name| OsStr::from_bytes(name));
        let path: PathBuf = [OsStr::new("/")].into_iter().chain(names).collect();
        // A user's own program can serve a FUSE mount, and answer as it likes or never.
        let shows_it =
            |mount: &&Mount| mount.device == id.device && !mount.kind.starts_with(b"fuse");
        let location = |mount: &Mount| {
            Some(Location {
                mount_id: mount.id,
                mount_point: mount.mount_point.clone(),
                is_behind_remote: mount.is_behind_remote,
                names: path.strip_prefix(OsStr::from_bytes(&mount.root)).ok()?.to_owned(),
                inode: id.inode,
            })
        };
        self.mounts.iter().filter(shows_it).filter_map(location).collect()
    }
}

impl Location {
    pub fn path(&self) -> PathBuf {
        self.mount_point.join(&self.names)
    }

    /// Gives an `O_PATH` descriptor of what has these names below the mount point, on that mount.
    pub(super) fn look_up(&self, names: &Path) -> io::Result<OwnedFd> {
        let found = if self.is_behind_remote {
            let mount_point = self.mount_point.clone();
            mounts::REMOTE_PATHS.call(move || open_on_host(&mount_point))?
        } else {
            open_on_host(&self.mount_point)?
        };
        self.check_mount(&found)?;
        names.iter().try_fold(found, |parent, name| self.look_up_in(&parent, name))
    }

    pub(super) fn look_up_in(&self, parent: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
        let found = fs::openat(parent, name, LOOK_UP, Mode::empty())?;
        self.check_mount(&found).map(|()| found)
    }

    fn check_mount(&self, found: &OwnedFd) -> io::Result<()> {
        if mount_id(found)? == self.mount_id { Ok(()) } else { Err(Errno::XDEV.into()) }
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
            files.locate(id, &names).first().map(Location::path)
        };
        assert_eq!(locate("scratch/a/b"), Some("/my tmp/a/b".into()));
        for path in ["scratchy/b", "scratch/../b", ""] {
            assert_eq!(locate(path), None, "{path}");
        }
    }
}
