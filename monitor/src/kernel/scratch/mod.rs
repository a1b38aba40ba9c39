//! A directory of the host whose entries are judged by their owners: a scratch directory, a
//! hugetlbfs, or the filesystem of POSIX queues.
//!
//! All that is in one is hostile. So every call here goes by a descriptor, follows no link, and stays
//! on the directory's own mount.

mod bin;
mod in_use;
mod walk;

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustix::fs::{
    self, AtFlags, FileType, Mode, OFlags, Statx, StatxAttributes, StatxFlags, StatxTimestamp,
};
use rustix::io::Errno;

pub use self::bin::{Bin, bin_user};
pub use self::in_use::{InUse, Use};
pub use self::walk::{Step, Walk};
use super::bounded::{Bounded, FILE_PATIENCE};
use super::host_files::{HostFiles, LOOK_UP, mount_id, open_root};
use super::mounts::{self, Mount};
use super::tmpfs::{BLOCK_BYTES, entries};
use crate::domain::ids::{FileId, Uid};

/// The way to a directory can lead through a filesystem that hangs.
static PATHS: Bounded = Bounded::new(FILE_PATIENCE);
/// The kernel's own limit for one path.
const MAX_LINKS: usize = 40;

#[derive(Clone)]
pub struct Directory {
    /// Its path on the host, with no link in it.
    pub path: PathBuf,
    /// Each path at which a mount of the host shows it.
    pub host_paths: Vec<PathBuf>,
    /// The type of its filesystem.
    pub kind: String,
    /// The owners of the directory, and of each directory and link on the way to it.
    pub owners: Vec<Uid>,
    descriptor: Arc<OwnedFd>,
    mount_id: u64,
    /// The device of its filesystem, as mount tables give it.
    mount_device: u64,
    /// The device as `stat` gives it, which on btrfs is another.
    device: u64,
    /// Its path from the root of its filesystem.
    path_in_filesystem: PathBuf,
}

/// What `lstat` says of a file of any type.
#[derive(Clone, Copy, Debug)]
pub struct Metadata {
    pub id: FileId,
    pub uid: Uid,
    pub bytes: u64,
    pub changed: SystemTime,
    /// Under `relatime` this misses a read within a day of the last one, and under `noatime` all.
    pub read: SystemTime,
    /// `None` if its filesystem does not record that.
    pub born: Option<SystemTime>,
    pub is_directory: bool,
    /// Whether `chattr` has forbidden deleting it, or anything in it.
    pub is_immutable: bool,
    gid: u32,
    mode: u32,
    links: u32,
}

/// How much of a filesystem is taken, and its size.
pub struct Fullness {
    pub bytes: (u64, u64),
    pub inodes: (u64, u64),
    /// For a hugetlbfs, this is the size of its pages.
    pub block_bytes: u64,
}

impl From<Statx> for Metadata {
    fn from(stat: Statx) -> Self {
        let time = |time: StatxTimestamp| {
            SystemTime::UNIX_EPOCH
                + Duration::new(time.tv_sec.try_into().unwrap_or_default(), time.tv_nsec)
        };
        let has_birth = stat.stx_mask & StatxFlags::BTIME.bits() != 0;
        Self {
            id: FileId {
                device: fs::makedev(stat.stx_dev_major, stat.stx_dev_minor),
                inode: stat.stx_ino,
            },
            uid: Uid(stat.stx_uid),
            bytes: stat.stx_blocks * BLOCK_BYTES,
            changed: time(stat.stx_ctime),
            read: time(stat.stx_atime),
            born: has_birth.then(|| time(stat.stx_btime)),
            is_directory: FileType::from_raw_mode(stat.stx_mode.into()).is_dir(),
            is_immutable: stat
                .stx_attributes
                .intersects(StatxAttributes::IMMUTABLE | StatxAttributes::APPEND),
            gid: stat.stx_gid,
            mode: stat.stx_mode.into(),
            links: stat.stx_nlink,
        }
    }
}

impl Metadata {
    /// An ACL that lets a user in shows in the group's bits.
    pub fn others_may_enter(&self) -> bool {
        self.mode & 0o011 != 0
    }

    pub fn others_may_write(&self) -> bool {
        self.mode & 0o022 != 0
    }

    /// Each subdirectory adds a link. A filesystem that does not count them says 1.
    pub fn may_have_subdirectories(&self) -> bool {
        self.links != 2
    }
}

impl HostFiles {
    /// The type of the filesystem that the path seems to be in, going by the mount table alone.
    pub fn kind_at(&self, path: &Path) -> Option<String> {
        let around = self.mounts.iter().filter(|mount| path.starts_with(&mount.mount_point));
        let innermost = around.max_by_key(|mount| mount.mount_point.as_os_str().len())?;
        Some(String::from_utf8_lossy(&innermost.kind).into_owned())
    }

    /// The top directory of each filesystem of this type. One that cannot be reached is left out.
    pub fn filesystems(&self, kind: &str) -> Vec<Directory> {
        let mut found = Vec::<Directory>::new();
        for mount in self.mounts.iter().filter(|it| it.kind == kind.as_bytes() && it.root == b"/") {
            if found.iter().all(|other| other.mount_device != mount.device)
                && let Ok(top) = self.open_directory(&mount.mount_point)
                && top.mount_id == mount.id
                && top.path == mount.mount_point
            {
                found.push(top);
            }
        }
        found
    }

    /// Resolves the links in a path, as far as it leads through directories that need no server and no automounter.
    pub fn resolve_locally(&self, path: &Path) -> Option<PathBuf> {
        let (path, remote) = (path.to_owned(), mounts::remote_mount_points(&self.mounts));
        let resolve_start = move || {
            let from = |top: &Path| {
                Some(resolve(top, &remote).ok()?.path.join(path.strip_prefix(top).ok()?))
            };
            Ok(path.ancestors().find_map(from))
        };
        PATHS.call(resolve_start).ok()?
    }

    /// Follows links on the way, as the host would.
    pub fn open_directory(&self, path: &Path) -> io::Result<Directory> {
        let wanted = path.to_owned();
        let Resolved { descriptor, path, owners } =
            PATHS.call(move || resolve(&wanted, &BTreeSet::new()))?;
        let mount_id = mount_id(&descriptor)?;
        let mount = self.mounts.iter().find(|mount| mount.id == mount_id).ok_or(Errno::XDEV)?;
        let below = path.strip_prefix(&mount.mount_point).map_err(|_| Errno::XDEV)?;
        let mut directory = Directory {
            path_in_filesystem: Path::new(OsStr::from_bytes(&mount.root)).join(below),
            kind: String::from_utf8_lossy(&mount.kind).into_owned(),
            host_paths: Vec::new(),
            device: fstat(&descriptor)?.id.device,
            descriptor: Arc::new(descriptor),
            mount_device: mount.device,
            mount_id,
            owners,
            path,
        };
        directory.host_paths = self.mounts.iter().filter_map(|it| directory.path_in(it)).collect();
        Ok(directory)
    }
}

struct Resolved {
    descriptor: OwnedFd,
    path: PathBuf,
    owners: Vec<Uid>,
}

/// The kernel would resolve an absolute link in our own mount namespace, which has another `/tmp`.
/// It fails with EXDEV at a mount point that is to be `avoided`.
fn resolve(path: &Path, avoided: &BTreeSet<PathBuf>) -> io::Result<Resolved> {
    let mut found = Resolved { descriptor: open_root()?, path: "/".into(), owners: Vec::new() };
    let mut names = Vec::from_iter(path.iter().rev().map(OsStr::to_owned));
    let mut links = 0;
    while let Some(name) = names.pop() {
        if name == "/" {
            (found.descriptor, found.path) = (open_root()?, "/".into());
            continue;
        }
        if avoided.contains(&found.path.join(&name)) {
            return Err(Errno::XDEV.into());
        }
        let next = fs::openat(&found.descriptor, &name, LOOK_UP, Mode::empty())?;
        let stat = fs::fstat(&next)?;
        found.owners.push(Uid(stat.st_uid));
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory if name == ".." => _ = found.path.pop(),
            FileType::Directory if name == "." => {}
            FileType::Directory => found.path.push(name),
            FileType::Symlink if links < MAX_LINKS => {
                links += 1;
                let target = OsString::from_vec(fs::readlinkat(&next, "", [])?.into_bytes());
                names.extend(Path::new(&target).iter().rev().map(OsStr::to_owned));
                continue;
            }
            FileType::Symlink => return Err(Errno::LOOP.into()),
            _ => return Err(Errno::NOTDIR.into()),
        }
        found.descriptor = next;
    }
    Ok(found)
}

/// Fails with EXDEV at a mount. Unlike `fstat`, that asks nothing of the filesystem that is mounted.
fn look_up(parent: impl AsFd, name: &CStr, flags: OFlags, mount: u64) -> io::Result<OwnedFd> {
    let found = fs::openat(parent, name, LOOK_UP | flags, Mode::empty())?;
    if mount_id(&found)? == mount { Ok(found) } else { Err(Errno::XDEV.into()) }
}

/// It takes what the kernel has cached, so a dead filesystem that is mounted there does not keep it waiting.
fn lstat(parent: impl AsFd, name: &CStr) -> io::Result<Metadata> {
    let flags = AtFlags::SYMLINK_NOFOLLOW
        | AtFlags::NO_AUTOMOUNT
        | AtFlags::EMPTY_PATH
        | AtFlags::STATX_DONT_SYNC;
    Ok(fs::statx(parent, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?.into())
}

fn fstat(file: impl AsFd) -> io::Result<Metadata> {
    lstat(file, c"")
}

impl Directory {
    /// Where this mount shows the directory, if it does.
    fn path_in(&self, mount: &Mount) -> Option<PathBuf> {
        let below = self.path_in_filesystem.strip_prefix(OsStr::from_bytes(&mount.root)).ok()?;
        (mount.device == self.mount_device).then(|| mount.mount_point.join(below))
    }

    pub fn path_of(&self, name: &CStr) -> PathBuf {
        self.path.join(OsStr::from_bytes(name.to_bytes()))
    }

    pub fn names(&self) -> io::Result<impl Iterator<Item = io::Result<CString>> + use<>> {
        Ok(entries(&self.descriptor)?.map(|entry| Ok(entry?.file_name().to_owned())))
    }

    /// Fails with EXDEV if another filesystem is mounted on the entry.
    pub fn metadata(&self, name: &CStr) -> io::Result<Metadata> {
        let entry = lstat(&self.descriptor, name)?;
        if entry.id.device == self.device { Ok(entry) } else { Err(Errno::XDEV.into()) }
    }

    /// Whether something has these names below the directory. True also if that cannot be told.
    pub fn may_have(&self, names: &Path) -> bool {
        let step = |parent: OwnedFd, name: &OsStr| {
            look_up(parent, &CString::new(name.as_bytes())?, OFlags::empty(), self.mount_id)
        };
        let found = self.descriptor.try_clone().and_then(|top| names.iter().try_fold(top, step));
        !found.is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    /// Whether users can make entries in it.
    pub fn is_public(&self) -> bool {
        fstat(&self.descriptor).is_ok_and(|own| own.mode & 0o002 != 0)
    }

    /// Makes an empty directory with the owner and the permissions of an earlier one, unless the name is taken.
    pub fn make_like(&self, name: &CStr, earlier: &Metadata) -> io::Result<()> {
        match fs::mkdirat(&self.descriptor, name, Mode::RWXU) {
            Err(Errno::EXIST) => return Ok(()),
            made => made?,
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let made = fs::openat(&self.descriptor, name, flags, Mode::empty())?;
        std::os::unix::fs::fchown(&made, Some(earlier.uid.0), Some(earlier.gid))?;
        // The packaged unit may not set the setgid bit.
        Ok(fs::fchmod(&made, Mode::from_raw_mode(earlier.mode & 0o1777))?)
    }

    /// Starts a walk of all that is below this entry, which must be a directory.
    pub fn walk(&self, name: &CStr) -> io::Result<Walk> {
        Walk::start(&self.descriptor, name, self.mount_id, self.device)
    }

    /// Removes an entry that is no directory, or an empty one.
    pub fn remove(&self, name: &CStr) -> io::Result<()> {
        match fs::unlinkat(&self.descriptor, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => Ok(fs::unlinkat(&self.descriptor, name, AtFlags::REMOVEDIR)?),
            unlinked => Ok(unlinked?),
        }
    }

    /// The blocks that only root may take do not count, as for `df`.
    pub fn fullness(&self) -> io::Result<Fullness> {
        let it = fs::fstatvfs(&self.descriptor)?;
        let used = it.f_blocks.saturating_sub(it.f_bfree);
        Ok(Fullness {
            bytes: (used * it.f_frsize, (used + it.f_bavail) * it.f_frsize),
            inodes: (it.f_files.saturating_sub(it.f_ffree), it.f_files),
            block_bytes: it.f_bsize,
        })
    }
}
