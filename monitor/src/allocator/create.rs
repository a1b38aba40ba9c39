//! Makes all of a job's cgroups with all of their limits, or none.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::limits::MemoryLimits;
use super::record::{Phase, Record};
use super::tree::{JobTree, with_path, write};
use crate::domain::allocation::{Grant, JobId};
use crate::domain::devices::DeviceNumber;
use crate::domain::path::CgroupPath;
use crate::domain::placement::Limits;
use crate::domain::roots::Root;
use crate::kernel::dir::Dir;
use crate::kernel::{devices, fence, limits, system};

impl JobTree {
    /// `cpus` are those that the job may run on, if it is not to have all of them. `devices` are all of
    /// the allocator's.
    pub fn create(
        &self,
        job: &JobId,
        record: &Record,
        cpus: Option<&[usize]>,
        memory: Option<MemoryLimits>,
        devices: &BTreeSet<PathBuf>,
    ) -> Result<()> {
        let mut made = Vec::new();
        let mut build = || {
            for (root, path) in self.cgroups(job) {
                let above = path.parent().unwrap_or_else(CgroupPath::root);
                let parent = with_path(Dir::open(root, &above), "open", root, &above)?;
                let dir = with_path(parent.make_child(path.name()), "make", root, &path)?;
                let inherited = if root.has_v1("cpuset") {
                    limits::of_new_parent(root, &parent)
                } else {
                    Ok(Limits::new())
                };
                made.push((parent, dir.id));
                if made.len() == 1 {
                    self.store(job, &Record { phase: Phase::Preparing, ..record.clone() })?;
                }
                for (file, value) in
                    inherited?.into_iter().chain(settings(root, &record.grant, cpus, memory))
                {
                    write(root, &path, file, &value)?;
                    let found =
                        with_path(dir.read(file), "read", root, &path.join(file.as_bytes()))?;
                    ensure!(
                        agrees(file, &value, &found),
                        "{}/{file} reads {found:?} after {value:?} was written",
                        root.show(&path)
                    );
                }
            }
            if let Some(granted) = &record.grant.devices {
                let (root, path) =
                    self.fenced_cgroup(job).context("no hierarchy can keep a job from devices")?;
                let top = with_path(Dir::open(root, &path), "open", root, &path)?;
                fence::install(root, &top, &numbers(devices)?, &numbers(granted)?)
                    .with_context(|| format!("cannot fence {}", root.show(&path)))?;
            }
            self.store(job, record)
        };
        build().inspect_err(|_| {
            for (parent, id) in made.iter().rev() {
                if let Err(error) = parent.remove_child(job.directory().as_bytes(), *id) {
                    tracing::error!("cannot undo a cgroup of job {job}: {error}");
                }
            }
        })
    }
}

/// A device that is not there yet could not be kept from the job once it is.
fn numbers<'p>(paths: impl IntoIterator<Item = &'p PathBuf>) -> Result<BTreeSet<DeviceNumber>> {
    let number = |path: &PathBuf| {
        devices::number(path)
            .with_context(|| format!("{path:?}, of `devices` under [allocator], is not a device"))
    };
    paths.into_iter().map(number).collect()
}

/// Never a kernel memory limit, which is what keeps removed cgroups alive on old kernels.
fn settings(
    root: &Root,
    grant: &Grant,
    cpus: Option<&[usize]>,
    memory: Option<MemoryLimits>,
) -> Limits {
    let has = |controller| {
        let unified = || Dir::open(root, &root.top).and_then(|dir| dir.read("cgroup.controllers"));
        root.has_v1(controller)
            || root.is_unified()
                && unified().is_ok_and(|names| names.split(' ').any(|name| name == controller))
    };
    let mut files = Limits::new();
    if let Some(cpus) = cpus.filter(|_| has("cpuset")) {
        files
            .push(("cpuset.cpus", cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",")));
    }
    if let Some(MemoryLimits { hard, soft, with_swap }) = memory.filter(|_| has("memory")) {
        // A kernel with no swap accounting has no such file, which matters only if there is swap.
        let with_swap = with_swap
            .filter(|_| limits::accounts_swap(root) || system::meminfo("SwapTotal") != Some(0));
        let values = match root.is_unified() {
            true => [
                ("memory.max", Some(hard)),
                ("memory.high", Some(soft)),
                ("memory.swap.max", with_swap.map(|both| both.saturating_sub(hard))),
            ],
            false => [
                ("memory.limit_in_bytes", Some(hard)),
                ("memory.soft_limit_in_bytes", Some(soft)),
                ("memory.memsw.limit_in_bytes", with_swap),
            ],
        };
        files.extend(
            values.into_iter().filter_map(|(file, bytes)| Some((file, bytes?.to_string()))),
        );
    }
    if grant.pids > 0 && has("pids") {
        files.push(("pids.max", grant.pids.to_string()));
    }
    files
}

/// The kernel rewrites lists as ranges, and rounds memory down to pages.
fn agrees(file: &str, written: &str, found: &str) -> bool {
    let pages = |text: &str| text.parse::<usize>().ok().map(|bytes| bytes / system::page_size());
    match file.split('.').next() {
        Some("cpuset") => system::parse_list(written) == system::parse_list(found),
        // It is only a hint, and some kernels accept it and ignore it.
        _ if file == "memory.soft_limit_in_bytes" => true,
        Some("memory") => pages(written) == pages(found),
        _ => written == found,
    }
}
