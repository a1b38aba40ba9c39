//! The kernel as cgsteward sees it: cgroupfs, /proc and eBPF.

pub mod accounts;
pub mod bins;
pub mod boot_file;
pub mod bounded;
pub mod devices;
pub mod dir;
pub mod ebpf;
pub mod fence;
pub mod file_lock;
pub mod heap;
pub mod host_files;
pub mod instance_lock;
pub mod ipc;
pub mod limits;
pub mod line_file;
pub mod meminfo;
pub mod mounts;
mod nvidia;
pub mod opener;
mod page_cache;
pub mod process;
pub mod scratch;
pub mod segments;
pub mod spawn;
pub mod system;
pub mod task;
pub mod title;
pub mod tmpfs;
pub mod tree;
pub mod user_mounts;
pub mod user_namespace;
pub mod visibility;
pub mod walk;

use std::io;
use std::time::Duration;

pub use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use crate::domain::ids::Time;

pub fn now() -> Time {
    Time(clock(ClockId::Monotonic))
}

pub fn thread_cpu_time() -> Duration {
    clock(ClockId::ThreadCPUTime)
}

fn clock(id: ClockId) -> Duration {
    Duration::try_from(clock_gettime(id)).unwrap_or_default()
}

/// Gives the calling thread the least share of the CPUs, and with that of the disks. There is no way back.
pub fn lower_thread_priority() -> io::Result<()> {
    Ok(rustix::process::setpriority_process(Some(rustix::thread::gettid()), 19)?)
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn is_errno(error: &io::Error, errno: Errno) -> bool {
    Errno::from_io_error(error) == Some(errno)
}

pub fn is_busy(error: &io::Error) -> bool {
    is_errno(error, Errno::BUSY)
}

/// Cgroups and processes can vanish at any moment, which is no failure.
pub trait OrGone<T> {
    fn or_gone(self) -> io::Result<Option<T>>;
}

impl<T> OrGone<T> for io::Result<T> {
    fn or_gone(self) -> io::Result<Option<T>> {
        match self.as_ref().map_err(Errno::from_io_error) {
            Err(Some(Errno::NOENT | Errno::NODEV | Errno::SRCH)) => Ok(None),
            _ => self.map(Some),
        }
    }
}
