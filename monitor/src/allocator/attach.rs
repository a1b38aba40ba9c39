//! Moves a process into one of our own jobs.

use anyhow::{Context, Result, bail, ensure};

use super::tree::{JobTree, with_path};
use crate::domain::allocation::JobId;
use crate::domain::ids::{Pid, ProcessId};
use crate::domain::path::CgroupPath;
use crate::domain::scheduler::Schedulers;
use crate::execute::migrate::migrate;
use crate::kernel::dir::Dir;
use crate::kernel::process;

impl JobTree {
    /// Moves a process into the job in every hierarchy, or leaves it where it was.
    pub fn attach(&self, schedulers: &Schedulers, job: &JobId, task: ProcessId) -> Result<()> {
        let pid = task.pid;
        let origins =
            process::cgroups(pid).with_context(|| format!("there is no process {pid}"))?;
        let mut lines = origins.iter().filter_map(|origin| schedulers.job_of(&origin.cgroup.path));
        if let Some(other) = lines.find(|dir| dir.key != self.key(job)) {
            bail!("process {pid} belongs to {}", other.key);
        }
        let is_user_process =
            process::stat(pid).is_ok_and(|stat| stat.id == task && !stat.is_kernel_thread());
        ensure!(
            pid != Pid(1) && pid != Pid(std::process::id()) && is_user_process,
            "process {pid} cannot join a job"
        );

        let move_to = |root, path: &CgroupPath| {
            let moved =
                Dir::open(root, path).and_then(|dir| migrate(schedulers, task, root, path, &dir));
            with_path(moved, &format!("write \"{pid}\" to"), root, &path.join(b"cgroup.procs"))
        };
        let mut joined = Vec::new();
        let attached = self.cgroups(job).try_for_each(|(root, path)| {
            ensure!(move_to(root, &path)?, "process {pid} ended while it was being attached");
            joined.push(root);
            Ok(())
        });
        for root in joined.into_iter().filter(|_| attached.is_err()) {
            let origin = origins.iter().find(|origin| origin.cgroup.hierarchy == root.hierarchy);
            // The first failure is the one to report.
            origin.map(|origin| move_to(root, &origin.cgroup.path));
        }
        attached
    }
}
