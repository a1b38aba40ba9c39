//! Reads the running jobs' fences.

use anyhow::Result;

use crate::domain::devices::{DeviceNumber, Fence, FenceQuery, FenceReading};
use crate::domain::roots::{Root, Roots};
use crate::domain::supervisors::Supervisors;
use crate::domain::text::printable;
use crate::kernel::dir::Dir;
use crate::kernel::ebpf::{LendPrograms, brief};
use crate::kernel::walk::Walk;
use crate::kernel::{fence, process};

/// A scheduler's first task is in one of this many of a job's cgroups.
const MAX_CGROUPS: usize = 256;

/// A job whose cgroup has gone is left out.
pub fn read(
    roots: &Roots,
    supervisors: &Supervisors,
    programs: &LendPrograms,
    jobs: &[FenceQuery],
    devices: &[DeviceNumber],
) -> Vec<FenceReading> {
    let read = |job: &FenceQuery| {
        let in_root = |is_wanted: fn(&Root) -> bool| {
            job.trees.iter().find_map(|tree| {
                Some((roots.of(&tree.cgroup).filter(|root| is_wanted(root))?, tree))
            })
        };
        let Some((root, tree)) =
            in_root(|root| root.has_v1("devices")).or_else(|| in_root(Root::is_unified))
        else {
            return Some(FenceReading { run: job.run, fence: Fence::Absent, had_task: false });
        };
        let top = Dir::reopen(root, &tree.cgroup.path, tree.id).ok()??;
        let had_task = has_task(&top, job, supervisors).unwrap_or(false);
        let fence = fence::read(root, &top, devices, programs);
        // A cgroup loses its rules as it is removed.
        Dir::reopen(root, &tree.cgroup.path, tree.id).ok()??;
        let fence =
            fence.unwrap_or_else(|error| Fence::Unknown(printable(&brief(&error).to_string())));
        Some(FenceReading { run: job.run, fence, had_task })
    };
    jobs.iter().filter_map(read).collect()
}

fn has_task(top: &Dir, job: &FenceQuery, supervisors: &Supervisors) -> Result<bool> {
    let (mut walk, own) = (Walk::new(top.clone()), supervisors.all_of(&job.directory));
    for _ in 0..MAX_CGROUPS {
        let Some(dir) = walk.enter_next()? else { break };
        // A supervisor that is only starting, or its child, has not yet run a program of the job's.
        let is_task = |&pid| {
            own.iter().all(|one| one.process.pid != pid)
                && process::stat(pid).is_ok_and(|stat| {
                    !stat.has_not_executed()
                        && !job.directory.scheduler.is_supervisor(stat.comm.as_bytes())
                })
        };
        if dir.processes()?.iter().any(is_task) {
            return Ok(true);
        }
    }
    Ok(false)
}
