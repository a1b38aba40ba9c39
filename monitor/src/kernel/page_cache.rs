//! Drops parts of a file from the page cache.

use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::fs::{self, Advice, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::host_files::Location;
use super::now;
use crate::domain::ids::Time;

impl Location {
    /// The kernel keeps the pages that are mapped or dirty, and starts to write the dirty ones.
    /// This blocks for as long as the file's server does not answer. Past the deadline, what was
    /// known of the file is too old to act on.
    pub fn drop_cache(&self, byte_ranges: &[Range<u64>], deadline: Time) -> io::Result<()> {
        let in_time = || (now() < deadline).then_some(()).ok_or(Errno::TIMEDOUT);
        let found = self.look_up(&self.names)?;
        let stat = fs::fstat(&found)?;
        if stat.st_ino != self.inode || !FileType::from_raw_mode(stat.st_mode).is_file() {
            return Err(Errno::NOENT.into());
        }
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
}
