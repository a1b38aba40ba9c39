//! Finds users' FUSE mounts and loop devices. It never touches a FUSE mount, which may hang.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, StatxFlags, statx};

use super::bounded::{Bounded, FILE_PATIENCE};
use super::host_files::{HostFiles, open_on_host};
use super::process;
use crate::domain::ids::{Pid, Uid};

/// A loop device's file is often an image on a network filesystem.
static BACKING_FILES: Bounded = Bounded::occasional(FILE_PATIENCE);

pub struct FuseMount {
    pub mount_point: PathBuf,
    pub uid: Uid,
}

pub struct LoopDevice {
    pub device: PathBuf,
    pub backing_file: PathBuf,
    /// Where the host has it mounted.
    pub mount_points: Vec<PathBuf>,
    /// Whether the kernel detaches it once nothing has it open or mounted.
    pub clears_itself: bool,
}

impl HostFiles {
    pub fn fuse_mounts(&self) -> Vec<FuseMount> {
        let mounts = self.mounts.iter().filter(|mount| mount.kind.starts_with(b"fuse"));
        let of_user = mounts.filter_map(|mount| {
            let uid = Uid(str::from_utf8(mount.option("user_id")?).ok()?.parse().ok()?);
            Some(FuseMount { mount_point: mount.mount_point.clone(), uid })
        });
        of_user.collect()
    }

    /// The loop devices that are attached to a file.
    pub fn loop_devices(&self) -> Vec<LoopDevice> {
        let describe = |entry: fs::DirEntry| {
            entry.file_name().as_bytes().strip_prefix(b"loop")?;
            let read = |name: &str| fs::read(entry.path().join(name)).ok();
            let backing_file = read("loop/backing_file")?;
            let number = String::from_utf8(read("dev")?).ok()?;
            let (major, minor) = number.trim().split_once(':')?;
            let number = rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?);
            let mounts = self.mounts.iter().filter(|mount| mount.device == number);
            Some(LoopDevice {
                device: Path::new("/dev").join(entry.file_name()),
                backing_file: OsStr::from_bytes(backing_file.strip_suffix(b"\n")?).into(),
                mount_points: mounts.map(|mount| mount.mount_point.clone()).collect(),
                clears_itself: read("loop/autoclear")?.starts_with(b"1"),
            })
        };
        fs::read_dir("/sys/block").into_iter().flatten().flatten().filter_map(describe).collect()
    }
}

impl LoopDevice {
    /// The owner of its file. `None` if that has been deleted, or its filesystem does not answer.
    pub fn owner(&self) -> Option<Uid> {
        let path = self.backing_file.clone();
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let look = move || Ok(statx(open_on_host(&path)?, "", flags, StatxFlags::UID)?);
        BACKING_FILES.call(look).ok().map(|found| Uid(found.stx_uid))
    }
}

/// Whether a process of this user has `/dev/fuse` open, as the server of a FUSE mount does. It is
/// true also if that cannot be told.
pub fn may_serve_fuse(user: Uid) -> bool {
    let serves = |pid: Pid| {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        let mut files = descriptors.filter_map(|entry| fs::read_link(entry.path()).ok());
        files.any(|file| file == Path::new("/dev/fuse"))
    };
    let is_users = |pid: Pid| process::real_uid(pid).is_ok_and(|uid| uid == user);
    process::list().map_or(true, |all| all.into_iter().any(|(pid, _)| is_users(pid) && serves(pid)))
}
