//! Walks a user's tree one step at a time, with one directory open however deep the tree is.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::{Metadata, fstat, look_up, lstat};

/// Each level takes up to 400 bytes. No path of `PATH_MAX` bytes has more than 2,048.
const MAX_DEPTH: usize = 200_000;
/// A directory is read until this many of its subdirectories wait for their turn.
const MAX_WAITING_IN_ONE: usize = 1024;
const MAX_WAITING_IN_ALL: usize = 65_536;
/// A walk keeps the atime, which systemd-tmpfiles goes by.
const READ: OFlags =
    OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC).union(OFlags::NOATIME);

pub struct Walk {
    mount_id: u64,
    open: Dir,
    here: Level,
    above: Vec<Level>,
    is_reading: bool,
    /// How many subdirectories wait on all levels.
    waiting: usize,
}

struct Level {
    metadata: Metadata,
    /// The last one is being walked, on each level above the present one.
    subdirectories: Vec<CString>,
    /// Where the reading of this directory goes on, once those are done.
    resume_at: Option<i64>,
}

/// Each step is about the directory that the walk is in after it.
pub enum Step {
    /// It has this entry, which is no directory.
    File { name: CString },
    /// The walk has just entered it.
    Entered,
    /// The walk has just come back from this subdirectory of it.
    Returned { name: CString },
}

impl Level {
    fn new(metadata: Metadata) -> Self {
        Self { metadata, subdirectories: Vec::new(), resume_at: None }
    }
}

/// A subvolume of btrfs is on the same mount, and has a device of its own.
fn open(parent: impl AsFd, name: &CStr, mount_id: u64, device: u64) -> io::Result<(Dir, Metadata)> {
    let found = look_up(parent, name, OFlags::DIRECTORY, mount_id)?;
    let metadata = fstat(&found)?;
    if metadata.id.device != device {
        return Err(Errno::XDEV.into());
    }
    Ok((Dir::new(fs::openat(&found, c".", READ, Mode::empty())?)?, metadata))
}

impl Walk {
    pub(super) fn start(
        parent: impl AsFd,
        name: &CStr,
        mount_id: u64,
        device: u64,
    ) -> io::Result<Self> {
        let (open, metadata) = open(parent, name, mount_id, device)?;
        let here = Level::new(metadata);
        Ok(Self { mount_id, open, here, above: Vec::new(), is_reading: true, waiting: 0 })
    }

    /// The directory that the walk is in, as it was when the walk entered it.
    pub fn directory(&self) -> &Metadata {
        &self.here.metadata
    }

    /// Reads no more of the directory that the walk is in.
    pub fn skip_rest(&mut self) {
        self.waiting -= self.here.subdirectories.len();
        (self.here, self.is_reading) = (Level::new(self.here.metadata), false);
    }

    /// Gives `None` at the end. It fails with EXDEV at a mount, with ELOOP if the tree is too deep,
    /// and with ENOENT, ENOTDIR or ESTALE if the tree has changed in a way that would lead it astray.
    pub fn next_step(&mut self) -> io::Result<Option<Step>> {
        loop {
            if self.is_reading {
                if let Some(file) = self.read_entry()? {
                    return Ok(Some(file));
                }
            } else if !self.here.subdirectories.is_empty() {
                return self.descend().map(Some);
            } else if let Some(offset) = self.here.resume_at.take() {
                self.open.seek(offset)?;
                self.is_reading = true;
            } else {
                return self.ascend();
            }
        }
    }

    fn read_entry(&mut self) -> io::Result<Option<Step>> {
        let Some(entry) = self.open.read().transpose()? else {
            self.is_reading = false;
            return Ok(None);
        };
        let name = entry.file_name();
        let is_directory = match entry.file_type() {
            _ if name == c"." || name == c".." => return Ok(None),
            FileType::Unknown => self.metadata(name)?.is_directory,
            known => known.is_dir(),
        };
        if !is_directory {
            return Ok(Some(Step::File { name: name.to_owned() }));
        }
        self.here.subdirectories.push(name.to_owned());
        self.waiting += 1;
        if self.here.subdirectories.len() >= MAX_WAITING_IN_ONE
            || self.waiting >= MAX_WAITING_IN_ALL
        {
            (self.here.resume_at, self.is_reading) = (Some(entry.offset()), false);
        }
        Ok(None)
    }

    fn descend(&mut self) -> io::Result<Step> {
        if self.above.len() >= MAX_DEPTH {
            return Err(Errno::LOOP.into());
        }
        let name = self.here.subdirectories.last().ok_or(Errno::NOENT)?;
        let (below, metadata) =
            open(self.open.fd()?, name, self.mount_id, self.here.metadata.id.device)?;
        self.here.subdirectories.shrink_to(2 * self.here.subdirectories.len());
        self.above.push(std::mem::replace(&mut self.here, Level::new(metadata)));
        (self.open, self.is_reading) = (below, true);
        Ok(Step::Entered)
    }

    /// A directory that has been moved has another parent, which may lie outside the tree.
    fn ascend(&mut self) -> io::Result<Option<Step>> {
        let Some(mut parent) = self.above.pop() else { return Ok(None) };
        let found = fs::openat(self.open.fd()?, c"..", READ, Mode::empty())?;
        if fstat(&found)?.id != parent.metadata.id {
            return Err(Errno::STALE.into());
        }
        let name = parent.subdirectories.pop().ok_or(Errno::NOENT)?;
        (self.open, self.here) = (Dir::new(found)?, parent);
        self.waiting -= 1;
        Ok(Some(Step::Returned { name }))
    }

    pub fn metadata(&self, name: &CStr) -> io::Result<Metadata> {
        lstat(self.open.fd()?, name)
    }

    pub fn remove_file(&self, name: &CStr) -> io::Result<()> {
        Ok(fs::unlinkat(self.open.fd()?, name, AtFlags::empty())?)
    }

    pub fn remove_directory(&self, name: &CStr) -> io::Result<()> {
        Ok(fs::unlinkat(self.open.fd()?, name, AtFlags::REMOVEDIR)?)
    }
}
