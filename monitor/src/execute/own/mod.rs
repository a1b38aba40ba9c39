//! Makes, fills and removes the cgroups of our own jobs.

mod create;
mod home;
mod release;

use std::io;

use anyhow::{Context, Result, bail, ensure};

pub use self::home::Home;
use super::migrate::migrate;
use crate::domain::allocation::JobId;
use crate::domain::ids::{Pid, ProcessId};
use crate::domain::job::JobKey;
use crate::domain::layout::job_of;
use crate::domain::path::CgroupPath;
use crate::domain::roots::Root;
use crate::kernel::dir::Dir;
use crate::kernel::process;

/// Names the operation and the file. The cause, with its errno, follows.
fn about<T>(result: io::Result<T>, operation: &str, root: &Root, path: &CgroupPath) -> Result<T> {
    result.with_context(|| format!("cannot {operation} {}", root.show(path)))
}

fn write(root: &Root, path: &CgroupPath, file: &str, value: &str) -> Result<()> {
    let written = Dir::open(root, path).and_then(|dir| dir.write(file, value));
    about(written, &format!("write {value:?} to"), root, &path.join(file.as_bytes()))
}

impl Home {
    /// Moves a process into the job in every hierarchy, or leaves it where it was.
    pub fn attach(&self, job: &JobId, task: ProcessId) -> Result<()> {
        let pid = task.pid;
        let origins =
            process::cgroups(pid).with_context(|| format!("there is no process {pid}"))?;
        let mut homes = origins.iter().filter_map(|origin| job_of(&origin.place.path));
        if let Some(other) = homes.find(|dir| dir.key != JobKey::Own(job.clone())) {
            bail!("process {pid} belongs to {} job {}", other.key.scheduler().name(), other.key);
        }
        let is_user_process =
            process::stat(pid).is_ok_and(|stat| stat.id == task && !stat.is_kernel_thread());
        ensure!(
            pid != Pid(1) && pid != Pid(std::process::id()) && is_user_process,
            "process {pid} cannot join a job"
        );

        let move_to = |root, path: &CgroupPath| {
            let moved = Dir::open(root, path).and_then(|dir| migrate(task, root, path, &dir));
            about(moved, &format!("write \"{pid}\" to"), root, &path.join(b"cgroup.procs"))
        };
        let mut joined = Vec::new();
        let attached = self.places(job).try_for_each(|(root, path)| {
            ensure!(move_to(root, &path)?, "process {pid} ended while it was being attached");
            joined.push(root);
            Ok(())
        });
        for root in joined.into_iter().filter(|_| attached.is_err()) {
            let origin = origins.iter().find(|origin| origin.place.hierarchy == root.hierarchy);
            // The first failure is the one to report.
            origin.map(|origin| move_to(root, &origin.place.path));
        }
        attached
    }
}
