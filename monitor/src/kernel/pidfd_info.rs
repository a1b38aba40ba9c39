//! Asks a pidfd about its process, which Linux allows from 6.13.
#![allow(unsafe_code, reason = "the ioctl has no safe wrapper")]

use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use rustix::process::{PidfdFlags, pidfd_open};

use super::task;
use super::visibility::hidden_processes;
use crate::domain::ids::{Pid, Uid};

/// In another PID namespace, a pid from /proc could be another process's.
static IS_USABLE: LazyLock<bool> =
    LazyLock::new(|| hidden_processes().is_none() && ask(Pid(std::process::id())).is_some());

/// It costs a third of reading `/proc/PID/status`, which the caller has to do if this gives `None`.
pub fn real_uid(pid: Pid) -> Option<Uid> {
    IS_USABLE.then(|| ask(pid))?
}

fn ask(pid: Pid) -> Option<Uid> {
    let pidfd = pidfd_open(task::raw(pid).ok()?, PidfdFlags::empty()).ok()?;
    // SAFETY: zeros make a valid structure, and the request tells the kernel its size.
    let (status, info) = unsafe {
        let mut info: libc::pidfd_info = std::mem::zeroed();
        (libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut info), info)
    };
    (status == 0 && info.mask & u64::from(libc::PIDFD_INFO_CREDS) != 0).then_some(Uid(info.ruid))
}
