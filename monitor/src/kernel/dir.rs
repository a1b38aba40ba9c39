//! One cgroup, held open, so that a later one at the same path is never mistaken for it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RawDir};
use rustix::io::Errno;

use super::{OrGone, is_errno};
use crate::domain::ids::{CgroupId, Pid, Uid};
use crate::domain::job::decimal;
use crate::domain::path::CgroupPath;
use crate::domain::roots::Root;

const CAREFUL: OFlags = OFlags::CLOEXEC.union(OFlags::NOFOLLOW);
const DIRECTORY: OFlags = CAREFUL.union(OFlags::DIRECTORY);
/// Room for every pid that a kernel can hand out.
const MAX_FILE_BYTES: u64 = 32 << 20;

#[derive(Clone)]
pub struct Dir {
    fd: Arc<OwnedFd>,
    device: u64,
    pub id: CgroupId,
    pub owner: Uid,
    /// Whether it had no child when it was opened. A directory has two links, and one for each child.
    is_leaf: bool,
}

impl Dir {
    /// Opens a cgroup beneath the root's mount point. If the hierarchy has been unmounted, that is
    /// EXDEV: the cgroup is out of sight, and may well exist.
    pub fn open(root: &Root, path: &CgroupPath) -> io::Result<Self> {
        Self::mount(root)?.open_in_mount(root, path)
    }

    pub(super) fn mount(root: &Root) -> io::Result<Self> {
        let mount = fs::open(&root.mount_point, DIRECTORY, Mode::empty())?;
        Self::new(mount, Some(root.device).filter(|_| !root.is_copy))
    }

    pub(super) fn open_in_mount(&self, root: &Root, path: &CgroupPath) -> io::Result<Self> {
        match path.below(&root.mount_root) {
            None => Err(io::Error::other(format!("{path} is outside the mount"))),
            Some([]) => Ok(self.clone()),
            Some(rest) => {
                Self::new(fs::openat(&self.fd, rest, DIRECTORY, Mode::empty())?, Some(root.device))
            }
        }
    }

    /// `None` if that very cgroup is no longer there.
    pub fn reopen(root: &Root, path: &CgroupPath, id: CgroupId) -> io::Result<Option<Self>> {
        Ok(Self::open(root, path).or_gone()?.filter(|dir| dir.id == id))
    }

    fn new(fd: impl Into<Arc<OwnedFd>>, device: Option<u64>) -> io::Result<Self> {
        let fd = fd.into();
        let stat = fs::fstat(&fd)?;
        if device.is_some_and(|device| device != stat.st_dev) {
            return Err(Errno::XDEV.into());
        }
        let (id, owner) = (CgroupId(stat.st_ino), Uid(stat.st_uid));
        Ok(Self { fd, device: stat.st_dev, id, owner, is_leaf: stat.st_nlink == 2 })
    }

    /// As of when it was opened.
    pub fn is_leaf(&self) -> bool {
        self.is_leaf
    }

    /// Fails with EXDEV where another filesystem is mounted there.
    pub fn child(&self, name: &[u8]) -> io::Result<Self> {
        Self::new(fs::openat(&self.fd, name, DIRECTORY, Mode::empty())?, Some(self.device))
    }

    pub fn parent(&self) -> io::Result<Self> {
        self.child(b"..")
    }

    /// Reads its facts afresh, since it may have gained children.
    pub fn refreshed(&self) -> io::Result<Self> {
        Self::new(self.fd.clone(), Some(self.device))
    }

    pub fn children(&self) -> io::Result<Vec<Vec<u8>>> {
        fs::seek(&self.fd, fs::SeekFrom::Start(0))?;
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut entries = RawDir::new(&self.fd, &mut buffer);
        let mut names = Vec::new();
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name().to_bytes();
            if entry.file_type() == FileType::Directory && name != b"." && name != b".." {
                names.push(name.to_vec());
            }
        }
        Ok(names)
    }

    pub fn has(&self, file: &str) -> bool {
        fs::statat(&self.fd, file, AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    /// A control file's text, without its final newline.
    pub fn read(&self, file: &str) -> io::Result<String> {
        let mut text = String::with_capacity(256);
        self.reader(file)?.take(MAX_FILE_BYTES).read_to_string(&mut text)?;
        text.truncate(text.trim_end().len());
        Ok(text)
    }

    fn reader(&self, file: &str) -> io::Result<File> {
        Ok(fs::openat(&self.fd, file, CAREFUL | OFlags::NONBLOCK, Mode::empty())?.into())
    }

    /// A value in a file of `key value` lines. `None` if the file or the key is not there.
    pub fn read_key(&self, file: &str, key: &str) -> io::Result<Option<u64>> {
        Ok(self.read(file).or_gone()?.and_then(|text| value_of(&text, key)))
    }

    /// Whether there is a task in it or below it. `None` on v1, which does not say.
    pub fn is_populated(&self) -> io::Result<Option<bool>> {
        // The key comes first, so one read has it.
        let mut text = [0; 64];
        let length = self.reader("cgroup.events").and_then(|mut file| file.read(&mut text));
        let text = length.or_gone()?.map(|length| String::from_utf8_lossy(&text[..length]));
        Ok(text.and_then(|text| value_of(&text, "populated")).map(|populated| populated > 0))
    }

    pub fn write(&self, file: &str, value: &str) -> io::Result<()> {
        self.writer(file)?.write_all(value.as_bytes())
    }

    pub fn writer(&self, file: &str) -> io::Result<File> {
        Ok(fs::openat(&self.fd, file, CAREFUL | OFlags::WRONLY, Mode::empty())?.into())
    }

    /// The processes in this cgroup itself.
    pub fn processes(&self) -> io::Result<Vec<Pid>> {
        let text = match self.read("cgroup.procs").or_gone() {
            // A threaded cgroup's processes are listed by the root of its threaded subtree.
            Err(error) if is_errno(&error, Errno::OPNOTSUPP) => None,
            other => other?,
        };
        let pid = |word: &str| {
            let garbled = || io::Error::other("cgroup.procs holds something that is not a pid");
            decimal(word.as_bytes()).map(Pid).ok_or_else(garbled)
        };
        text.unwrap_or_default().split_whitespace().map(pid).collect()
    }

    pub fn attribute(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        let mut value = vec![0; 64 << 10];
        match fs::fgetxattr(&self.fd, name, &mut value[..]) {
            Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(None),
            length => Ok(Some(value[..length?].to_vec())),
        }
    }

    pub fn set_attribute(&self, name: &str, value: &[u8]) -> io::Result<()> {
        Ok(fs::fsetxattr(&self.fd, name, value, fs::XattrFlags::empty())?)
    }

    pub fn make_child(&self, name: &[u8]) -> io::Result<Self> {
        fs::mkdirat(&self.fd, name, Mode::from_raw_mode(0o755))?;
        self.child(name)
    }

    /// If the name now leads to another cgroup or to a mount, this child counts as gone.
    pub fn check_child(&self, name: &[u8], id: CgroupId) -> io::Result<()> {
        let stat = fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW)?;
        if (stat.st_dev, CgroupId(stat.st_ino)) == (self.device, id) {
            Ok(())
        } else {
            Err(Errno::NOENT.into())
        }
    }

    pub fn remove_child(&self, name: &[u8], id: CgroupId) -> io::Result<()> {
        self.check_child(name, id)?;
        Ok(fs::unlinkat(&self.fd, name, AtFlags::REMOVEDIR)?)
    }
}

impl From<Dir> for Arc<OwnedFd> {
    fn from(dir: Dir) -> Self {
        dir.fd
    }
}

/// Finds a key among `key value` lines.
pub fn value_of(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_with_another_id_is_not_removed() {
        let scratch = tempfile::tempdir().unwrap();
        let parent = Dir::new(OwnedFd::from(File::open(&scratch).unwrap()), None).unwrap();
        let child = parent.make_child(b"job").unwrap();
        assert!(parent.remove_child(b"job", parent.id).or_gone().unwrap().is_none());
        assert_eq!(parent.children().unwrap(), [b"job"]);
        parent.remove_child(b"job", child.id).unwrap();
    }
}
