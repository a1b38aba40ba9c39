//! A bin takes one user's entries out of sight before they are deleted.
//!
//! It is a directory of root's beside them, and its own journal, since a disk outlives a reboot. Its
//! name has the user's uid. Its sticky bit says that all that is in it has passed the last check. Its
//! `flock` says that a daemon is at work on it.

use std::ffi::{CStr, CString};
use std::io;
use std::sync::{Arc, Mutex};

use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::{Directory, fstat, look_up, lstat};
use crate::domain::ids::{FileId, Uid};

const PREFIX: &str = ".cgsteward-scratch-";
/// What is kept of a name that has to make room for a prefix or a suffix.
const MAX_STEM_BYTES: usize = 180;

/// A new bin has no lock until it is open, and must not be taken for one that a crash has left.
static OPENING: Mutex<()> = Mutex::new(());

pub struct Bin {
    /// The directory that the entries came from.
    pub parent: Directory,
    /// The directory that they are in now. That is `parent` if the disk had no room for a bin.
    pub holder: Directory,
    name: String,
    is_directory: bool,
}

/// The user whose entries a bin of this name has.
pub fn bin_user(name: &CStr) -> Option<Uid> {
    name.to_str().ok()?.strip_prefix(PREFIX)?.split_once('-')?.0.parse().ok().map(Uid)
}

fn stem(name: &CStr) -> &[u8] {
    &name.to_bytes()[..name.count_bytes().min(MAX_STEM_BYTES)]
}

impl Bin {
    pub fn create(parent: &Directory, user: Uid) -> io::Result<Self> {
        let name = format!("{PREFIX}{}-{:016x}", user.0, fastrand::u64(..));
        let _opening = OPENING.lock();
        match fs::mkdirat(&parent.descriptor, &name, Mode::RWXU) {
            Ok(()) => Self::lock(parent, &CString::new(name)?)?.ok_or(Errno::BUSY.into()),
            // A full disk is what a purge is for, so its entries are only given hidden names.
            Err(Errno::NOSPC | Errno::DQUOT) => Ok(Self {
                parent: parent.clone(),
                holder: parent.clone(),
                name,
                is_directory: false,
            }),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Gives `None` if a daemon is at work on it.
    pub fn open(parent: &Directory, name: &CStr) -> io::Result<Option<Self>> {
        let _opening = OPENING.lock();
        Self::lock(parent, name)
    }

    fn lock(parent: &Directory, name: &CStr) -> io::Result<Option<Self>> {
        let found = look_up(&parent.descriptor, name, OFlags::DIRECTORY, parent.mount_id)?;
        let metadata = fstat(&found)?;
        if metadata.uid != Uid::ROOT || metadata.mode & 0o077 != 0 {
            return Err(Errno::PERM.into());
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let opened = fs::openat(&found, c".", flags, Mode::empty())?;
        match fs::flock(&opened, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => return Ok(None),
            locked => locked?,
        }
        // Whoever had the lock may have removed the bin just before letting go.
        if fstat(&opened)?.links == 0 {
            return Ok(None);
        }
        let holder = Directory {
            path: parent.path_of(name),
            descriptor: Arc::new(opened),
            ..parent.clone()
        };
        let name = name.to_string_lossy().into_owned();
        Ok(Some(Self { parent: parent.clone(), holder, name, is_directory: true }))
    }

    /// Gives the entry's name in `holder`. No call renames by inode, so check `entry` there again.
    pub fn hide(&self, name: &CStr, entry: FileId) -> io::Result<CString> {
        if lstat(&self.parent.descriptor, name)?.id != entry {
            return Err(Errno::NOENT.into());
        }
        let hidden = match self.is_directory {
            true => name.to_owned(),
            false => CString::new(
                [format!("{}.{}.", self.name, entry.inode).as_bytes(), stem(name)].concat(),
            )?,
        };
        let (from, to) = (&self.parent.descriptor, &self.holder.descriptor);
        fs::renameat(from, name, to, &hidden)?;
        Ok(hidden)
    }

    /// Gives the name that the entry has then, which is a new one if its own has been taken.
    pub fn put_back(&self, hidden: &CStr, name: &CStr) -> io::Result<CString> {
        let (from, to) = (&self.holder.descriptor, &self.parent.descriptor);
        let rename =
            |name: &CStr| match fs::renameat_with(from, hidden, to, name, RenameFlags::NOREPLACE) {
                // Not every filesystem has that flag.
                Err(Errno::INVAL) if lstat(to, name).is_ok() => Err(Errno::EXIST),
                Err(Errno::INVAL) => fs::renameat(from, hidden, to, name),
                renamed => renamed,
            };
        match rename(name) {
            Err(Errno::EXIST) => {
                let other = CString::new(
                    [stem(name), format!(".kept-{:08x}", fastrand::u32(..)).as_bytes()].concat(),
                )?;
                Ok(rename(&other).map(|()| other)?)
            }
            renamed => Ok(renamed.map(|()| name.to_owned())?),
        }
    }

    /// From here on, a crash leaves what is in the bin to be deleted, and not put back.
    pub fn commit(&self) -> io::Result<()> {
        if self.is_directory {
            fs::fchmod(&self.holder.descriptor, Mode::RWXU | Mode::SVTX)?;
        }
        Ok(())
    }

    pub fn is_committed(&self) -> io::Result<bool> {
        Ok(Mode::from_raw_mode(fs::fstat(&self.holder.descriptor)?.st_mode).contains(Mode::SVTX))
    }

    /// Fails with ENOTEMPTY if the bin holds anything.
    pub fn remove(&self) -> io::Result<()> {
        if self.is_directory {
            fs::unlinkat(&self.parent.descriptor, &self.name, AtFlags::REMOVEDIR)?;
        }
        Ok(())
    }
}
