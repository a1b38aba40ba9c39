//! Acts on a process: signals it, or binds it to CPUs.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::io::Errno;
use rustix::process::{
    PidfdFlags, Signal, kill_process, kill_process_group, pidfd_open, pidfd_send_signal,
    set_parent_process_death_signal,
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::process;
use crate::domain::ids::Pid;

/// A pidfd or an open `/proc/PID`, neither of which can reach a later process with the same pid.
pub struct Handle(OwnedFd);

impl Handle {
    /// RHEL 8 has no `pidfd_open`, and a system call filter that does not know it gives EPERM.
    pub fn open(pid: Pid) -> io::Result<Self> {
        match pidfd_open(raw(pid)?, PidfdFlags::empty()) {
            Err(Errno::NOSYS | Errno::PERM) => Ok(Self(File::open(format!("/proc/{pid}"))?.into())),
            pidfd => Ok(Self(pidfd?)),
        }
    }

    pub fn send(&self, signal: i32) -> io::Result<()> {
        Ok(pidfd_send_signal(&self.0, named(signal)?)?)
    }

    /// Completes when the process ends. Fails at once for a `/proc/PID`, which cannot be polled.
    #[allow(unsafe_code, reason = "tokio cannot check that a descriptor stays open")]
    pub async fn exit(self) -> io::Result<()> {
        // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
        let pidfd = unsafe { AsyncFd::register_with_interest(self.0, Interest::READABLE) }?;
        pidfd.readable().await.map(drop)
    }
}

/// Whether this kernel can signal through a [`Handle`].
pub fn can_signal() -> bool {
    // The working directory is no process, so where the call exists it fails with EBADF.
    pidfd_send_signal(rustix::fs::CWD, Signal::CONT) == Err(Errno::BADF)
}

/// What a [`Handle`] is on this kernel.
pub fn handle_kind() -> &'static str {
    match pidfd_open(rustix::process::getpid(), PidfdFlags::empty()) {
        Err(Errno::NOSYS | Errno::PERM) => "an open /proc/PID",
        _ => "a pidfd",
    }
}

/// A child keeps its pid until it has been waited for, which the borrow rules out meanwhile.
pub fn signal_child(child: &mut Child, signal: i32) -> io::Result<()> {
    match child.try_wait()? {
        Some(_) => Ok(()),
        None => Ok(kill_process(raw(Pid(child.id()))?, named(signal)?)?),
    }
}

/// Kills the process group that a child of ours leads, and the child's descendants in other groups.
/// The child must not have been waited for, so that no other process or group can have its number.
pub fn kill_with_descendants(child: Pid) {
    let Ok(group) = raw(child) else { return };
    // Any of these processes may have ended meanwhile, so no failure matters.
    kill_process_group(group, Signal::STOP).ok();
    let (mut parents, mut descendants) = (vec![child], Vec::new());
    while let Some(parent) = parents.pop() {
        for pid in process::children(parent).unwrap_or_default() {
            if let Ok(handle) = Handle::open(pid)
                && process::stat(pid).is_ok_and(|stat| stat.parent == parent)
            {
                handle.send(libc::SIGSTOP).ok();
                descendants.push(handle);
                parents.push(pid);
            }
        }
    }
    descendants.iter().for_each(|handle| drop(handle.send(libc::SIGKILL)));
    kill_process_group(group, Signal::KILL).ok();
    // The child itself may have joined another group.
    kill_process(group, Signal::KILL).ok();
}

fn named(signal: i32) -> io::Result<Signal> {
    Ok(Signal::from_named_raw(signal).ok_or(io::ErrorKind::InvalidInput)?)
}

/// Has the kernel kill the command's process when the thread that starts it ends, however it does.
#[allow(unsafe_code, reason = "the parent-death signal can be set only by the child")]
pub fn die_with_us(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) }
}

pub fn affinity(thread: Pid) -> io::Result<Vec<usize>> {
    let mask = sched_getaffinity(Some(raw(thread)?))?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect())
}

pub fn set_affinity(thread: Pid, cpus: &[usize]) -> io::Result<()> {
    let mut mask = CpuSet::new();
    cpus.iter().for_each(|&cpu| mask.set(cpu));
    Ok(sched_setaffinity(Some(raw(thread)?), &mask)?)
}

/// cgroupfs lists a process that we cannot see as pid 0, which system calls take to mean ourselves.
pub(super) fn raw(pid: Pid) -> io::Result<rustix::process::Pid> {
    let pid = i32::try_from(pid.0).ok().and_then(rustix::process::Pid::from_raw);
    pid.ok_or_else(|| io::Error::other("the process is outside our PID namespace"))
}
