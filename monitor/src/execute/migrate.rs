//! Moves one process between cgroups.
//!
//! The kernel takes only a bare pid for that, and no handle keeps a pid from being reused. So the
//! process is identified just before the write, and again after it.

use std::io::{self, Write};

use crate::domain::ids::{Pid, ProcessId};
use crate::domain::path::CgroupPath;
use crate::domain::roots::Root;
use crate::domain::scheduler::Schedulers;
use crate::kernel::dir::Dir;
use crate::kernel::{OrGone, process};

/// False if the process has ended. `path` is that of `destination`.
pub fn migrate(
    schedulers: &Schedulers,
    task: ProcessId,
    root: &Root,
    path: &CgroupPath,
    destination: &Dir,
) -> io::Result<bool> {
    let is_same =
        || io::Result::Ok(process::stat(task.pid).or_gone()?.is_some_and(|stat| stat.id == task));
    let mut members = destination.writer("cgroup.procs")?;
    if !is_same()? {
        return Ok(false);
    }
    match members.write_all(task.pid.to_string().as_bytes()) {
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => return Ok(false),
        written => written?,
    }
    if is_same()? {
        return Ok(true);
    }
    undo_move_of_reused_pid(schedulers, task.pid, root, path).or_gone()?;
    Ok(false)
}

/// A process that took over the pid may have been moved instead. It is only just born, so it came
/// from its parent's cgroup.
fn undo_move_of_reused_pid(
    schedulers: &Schedulers,
    pid: Pid,
    root: &Root,
    path: &CgroupPath,
) -> io::Result<()> {
    if process::cgroup_in(pid, root.hierarchy)? != *path {
        return Ok(());
    }
    let origin = process::cgroup_in(process::stat(pid)?.parent, root.hierarchy)?;
    let job = |path| schedulers.job_of(path).map(|dir| dir.key);
    if job(&origin) != job(path) {
        Dir::open(root, &origin)?.write("cgroup.procs", &pid.to_string())?;
    }
    Ok(())
}
