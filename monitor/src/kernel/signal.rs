//! Signals a process through a pidfd, which cannot reach a later process with the same pid.

use std::io;
use std::os::fd::OwnedFd;

use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::domain::ids::Pid;

pub struct Handle(OwnedFd);

impl Handle {
    /// Needs Linux 5.3.
    pub fn open(pid: Pid) -> io::Result<Self> {
        let pid = i32::try_from(pid.0).ok().and_then(rustix::process::Pid::from_raw);
        let pid =
            pid.ok_or_else(|| io::Error::other("the process is outside our PID namespace"))?;
        Ok(Self(pidfd_open(pid, PidfdFlags::empty())?))
    }

    pub fn kill(&self) -> io::Result<()> {
        Ok(pidfd_send_signal(&self.0, Signal::KILL)?)
    }
}
