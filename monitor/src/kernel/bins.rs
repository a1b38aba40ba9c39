//! A bin is a directory that only root may enter, into which a purge renames entries before it
//! deletes them. It lies beside those entries, since a rename cannot leave its mount.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, AtFlags, Mode, RenameFlags, Stat, StatVfsMountFlags};
use rustix::io::Errno;

use super::host_files::Location;
use super::tmpfs::{MAX_DEPTH, entries};
use crate::domain::ids::FileId;

const PREFIX: &str = ".cgsteward-purge-";

/// A directory that is held open, and the name of the bin in it.
pub struct Bin {
    /// Only its mount matters.
    location: Location,
    parent: OwnedFd,
    name: String,
    bin: Option<OwnedFd>,
}

/// No user can guess the name, and so none can take it first.
pub fn new_name() -> String {
    format!("{PREFIX}{:016x}", fastrand::u64(..))
}

pub fn is_bin_name(name: &[u8]) -> bool {
    name.starts_with(PREFIX.as_bytes())
}

impl Bin {
    /// Opens `parent`, the directory of an entry that has these locations, and the bin in it if there
    /// is one. Some of the mounts that show the entry may be read-only, or lie under others.
    pub fn beside(locations: Vec<Location>, parent: FileId, name: &str) -> io::Result<Self> {
        let mut failure = io::Error::from(Errno::NOENT);
        for location in locations {
            match open_parent(&location, parent) {
                Ok(parent) => {
                    let mut bin = Self { location, parent, name: name.to_owned(), bin: None };
                    bin.bin = super::OrGone::or_gone(bin.open())?;
                    return Ok(bin);
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    fn open(&self) -> io::Result<OwnedFd> {
        let bin = self.location.look_up_in(&self.parent, self.name.as_ref())?;
        let stat = fs::fstat(&bin)?;
        let is_ours = stat.st_uid == 0 && stat.st_mode & 0o170_077 == libc::S_IFDIR;
        if is_ours { Ok(bin) } else { Err(Errno::PERM.into()) }
    }

    /// When the entry was made, renamed or last changed. Fails with ENOENT if the name is another inode's.
    pub fn change_time(&self, name: &[u8], entry: FileId) -> io::Result<(i64, u64)> {
        let stat = self.check(&self.parent, name, entry)?;
        Ok((stat.st_ctime, stat.st_ctime_nsec))
    }

    /// No call renames by inode, so the entry is checked before the rename and after it.
    pub fn hide(&mut self, name: &[u8], entry: FileId) -> io::Result<()> {
        if self.bin.is_none() {
            fs::mkdirat(&self.parent, &self.name, Mode::RWXU)?;
            self.bin = Some(self.open()?);
        }
        let bin = self.bin.as_ref().ok_or(Errno::NOENT)?;
        self.check(&self.parent, name, entry)?;
        fs::renameat_with(&self.parent, name, bin, name, RenameFlags::NOREPLACE)?;
        self.check(bin, name, entry).map(drop)
    }

    /// Fails with ENOENT if the bin has no such entry, and with EEXIST if its name has been taken.
    pub fn put_back(&self, name: &[u8]) -> io::Result<()> {
        let bin = self.bin.as_ref().ok_or(Errno::NOENT)?;
        Ok(fs::renameat_with(bin, name, &self.parent, name, RenameFlags::NOREPLACE)?)
    }

    pub fn delete_contents(&self) -> io::Result<()> {
        self.bin.as_ref().map_or(Ok(()), |bin| self.empty(bin, 0))
    }

    /// Fails with ENOTEMPTY if the bin holds anything.
    pub fn remove(&self) -> io::Result<()> {
        match self.bin {
            Some(_) => Ok(fs::unlinkat(&self.parent, &self.name, AtFlags::REMOVEDIR)?),
            None => Ok(()),
        }
    }

    fn empty(&self, directory: &OwnedFd, depth: usize) -> io::Result<()> {
        if depth > MAX_DEPTH {
            return Err(Errno::NAMETOOLONG.into());
        }
        // Some kernels skip entries of a tmpfs directory that is read while it shrinks.
        let names = entries(directory)?.map(|entry| Ok(entry?.file_name().to_owned()));
        for name in names.collect::<io::Result<Vec<_>>>()? {
            match fs::unlinkat(directory, &name, AtFlags::empty()) {
                Err(Errno::ISDIR) => {
                    let name = OsStr::from_bytes(name.to_bytes());
                    self.empty(&self.location.look_up_in(directory, name)?, depth + 1)?;
                    fs::unlinkat(directory, name, AtFlags::REMOVEDIR)?;
                }
                unlinked => unlinked?,
            }
        }
        Ok(())
    }

    fn check(&self, directory: &OwnedFd, name: &[u8], entry: FileId) -> io::Result<Stat> {
        check_identity(&self.location.look_up_in(directory, OsStr::from_bytes(name))?, entry)
    }
}

fn open_parent(entry: &Location, parent: FileId) -> io::Result<OwnedFd> {
    let directory = entry.look_up(entry.names.parent().ok_or(Errno::BUSY)?)?;
    check_identity(&directory, parent)?;
    if fs::fstatvfs(&directory)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
        return Err(Errno::ROFS.into());
    }
    Ok(directory)
}

fn check_identity(file: &OwnedFd, id: FileId) -> io::Result<Stat> {
    let stat = fs::fstat(file)?;
    let is_same = (stat.st_dev, stat.st_ino) == (id.device, id.inode);
    if is_same { Ok(stat) } else { Err(Errno::NOENT.into()) }
}
