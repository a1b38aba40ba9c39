//! Where our own jobs live: outside the daemon's own cgroup, so that they outlive it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::driver::{self, PLAIN_BASE, SCOPE};
use super::record::{self, FORMAT, Phase, Record};
use crate::domain::allocation::{Grant, JobId};
use crate::domain::ids::{Pid, Uid};
use crate::domain::job::JobKey;
use crate::domain::path::CgroupPath;
use crate::domain::roots::{Root, Roots};
use crate::domain::scheduler::Scheduler;
use crate::kernel::dir::Dir;
use crate::kernel::tree::TreeScan;
use crate::kernel::{OrGone, limits, process};
use crate::scheduler::command;

/// The first that is there holds the record, and so is made first and removed last.
const V1_CONTROLLERS: [&str; 7] =
    ["memory", "freezer", "cpuset", "pids", "cpuacct", "devices", "name=systemd"];
const SCOPE_TIMEOUT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(10);

pub struct JobTree {
    scheduler: Scheduler,
    pub roots: Roots,
    /// The hierarchies that a job is in, each with the parent of all jobs.
    bases: Vec<(Root, CgroupPath)>,
    under_systemd: bool,
}

impl JobTree {
    /// Changes nothing.
    pub fn find(scheduler: Scheduler, roots: Roots, confined: bool, fences: bool) -> Result<Self> {
        let under_systemd = !confined && Path::new("/run/systemd/system").exists();
        let v1 =
            V1_CONTROLLERS.iter().filter_map(|name| roots.iter().find(|root| root.has_v1(name)));
        let mut bases: Vec<(Root, CgroupPath)> = Vec::new();
        for root in v1.chain(roots.iter().find(|root| root.is_unified())) {
            let base = match under_systemd {
                true => root.top.join(b"system.slice").join(SCOPE.as_bytes()),
                false => root.top.join(PLAIN_BASE.as_bytes()),
            };
            // Jobs that an earlier config fenced still have to be released there.
            let has_jobs = || {
                let names =
                    Dir::open(root, &base).and_then(|dir| dir.children()).unwrap_or_default();
                names.iter().any(|name| JobId::of_directory(name).is_some())
            };
            let is_needed = root.label != "devices" || fences || has_jobs();
            if is_needed && bases.iter().all(|(known, _)| known != root) {
                bases.push((root.clone(), base));
            }
        }
        ensure!(!bases.is_empty(), "there is no cgroup filesystem to allocate in");
        Ok(Self { scheduler, roots, bases, under_systemd })
    }

    pub fn key(&self, job: &JobId) -> JobKey {
        driver::key(self.scheduler, job)
    }

    pub fn cgroups(&self, job: &JobId) -> impl DoubleEndedIterator<Item = (&Root, CgroupPath)> {
        let name = job.directory();
        self.bases.iter().map(move |(root, base)| (root, base.join(name.as_bytes())))
    }

    /// The job's cgroup in the hierarchy that can keep it from devices.
    pub fn fenced_cgroup(&self, job: &JobId) -> Option<(&Root, CgroupPath)> {
        self.cgroups(job).find(|(root, _)| root.has_v1("devices") || root.is_unified())
    }

    /// Each job that has a directory, with its record.
    pub fn jobs(&self) -> Result<BTreeMap<JobId, Record>> {
        let mut jobs = BTreeMap::<_, Option<Record>>::new();
        for (root, base) in &self.bases {
            let names = with_path(
                Dir::open(root, base).and_then(|dir| dir.children()).or_gone(),
                "list",
                root,
                base,
            )?;
            for (job, name) in
                names.iter().flatten().filter_map(|name| Some((JobId::of_directory(name)?, name)))
            {
                let path = base.join(name);
                let found = with_path(
                    Dir::open(root, &path).and_then(|dir| record::read(&dir)).or_gone(),
                    "read",
                    root,
                    &path,
                )?;
                let known = jobs.entry(job).or_default();
                *known = known.take().or(found.flatten());
            }
        }
        let complete = |(job, record): (JobId, Option<Record>)| {
            let record = record.map_or_else(|| self.default_record(&job), Ok)?;
            Ok((job, record))
        };
        jobs.into_iter().map(complete).collect()
    }

    /// For a directory with no record. An allocation that was cut short so early holds no process,
    /// so one that does is someone's work, and is held.
    fn default_record(&self, job: &JobId) -> Result<Record> {
        let mut phase = Phase::Preparing;
        for (root, path) in self.cgroups(job) {
            if with_path(is_populated(root, &path).or_gone(), "read", root, &path)? == Some(true) {
                phase = Phase::Held;
            }
        }
        Ok(Record { format: FORMAT, phase, uid: Uid::ROOT, owner: None, grant: Grant::default() })
    }

    pub fn store(&self, job: &JobId, record: &Record) -> Result<()> {
        let (root, path) = self.cgroups(job).next().context("there is no hierarchy")?;
        with_path(
            Dir::open(root, &path).and_then(|dir| record::write(&dir, record)),
            "keep a record on",
            root,
            &path,
        )
    }

    /// The CPUs that the cgroup above ours lets us use, if it says.
    pub fn permitted_cpus(&self) -> Option<String> {
        let read = |(root, _): &(Root, _)| {
            let file =
                if root.is_unified() { "cpuset.cpus.effective" } else { "cpuset.effective_cpus" };
            Dir::open(root, &root.top).and_then(|dir| dir.read(file)).ok()
        };
        self.bases.iter().find_map(read)
    }

    /// Makes sure that the bases stand, and pass down the `needed` controllers. One at a time.
    pub fn prepare(&self, needed: &[&str]) -> Result<()> {
        if self.under_systemd {
            self.hold_scope()?;
        }
        for (root, base) in &self.bases {
            for depth in root.top.components().count()..base.components().count() {
                let (above, path) = (base.truncate(depth), base.truncate(depth + 1));
                let parent = with_path(Dir::open(root, &above), "open", root, &above)?;
                if with_path(parent.child(path.name()).or_gone(), "open", root, &path)?.is_none() {
                    with_path(parent.make_child(path.name()), "make", root, &path)?;
                }
                if root.has_v1("cpuset") && Dir::open(root, &path)?.read("cpuset.cpus")?.is_empty()
                {
                    limits::of_new_parent(root, &parent)?
                        .iter()
                        .try_for_each(|(file, value)| write(root, &path, file, value))?;
                }
            }
        }
        needed.iter().try_for_each(|controller| self.enable(controller))?;
        // Usage and reclaim want it even with no limit, but can do without.
        self.enable("memory").ok();
        Ok(())
    }

    fn enable(&self, controller: &str) -> Result<()> {
        if self.bases.iter().any(|(root, _)| root.has_v1(controller)) {
            return Ok(());
        }
        let Some((root, base)) = self.bases.iter().find(|(root, _)| root.is_unified()) else {
            bail!("no hierarchy has the {controller} controller");
        };
        for level in (root.top.components().count()..=base.components().count())
            .map(|depth| base.truncate(depth))
        {
            let lists = |file| {
                let names = with_path(
                    Dir::open(root, &level).and_then(|dir| dir.read(file)),
                    "read",
                    root,
                    &level,
                )?;
                anyhow::Ok(names.split_whitespace().any(|name| name == controller))
            };
            ensure!(
                lists("cgroup.controllers")?,
                "the {controller} controller is not available in {}",
                root.show(&level)
            );
            if !lists("cgroup.subtree_control")? {
                write(root, &level, "cgroup.subtree_control", &format!("+{controller}"))?;
            }
        }
        Ok(())
    }

    /// systemd drops a scope with its last process, so an idle one keeps ours alive.
    fn hold_scope(&self) -> Result<()> {
        let (root, base) = self.bases.last().context("there is no hierarchy")?;
        let holder_cgroup = base.join(b"holder");
        let members =
            |path| Dir::open(root, path).and_then(|dir| dir.processes()).unwrap_or_default();
        if !members(&holder_cgroup).is_empty() {
            return Ok(());
        }
        if members(base).is_empty() {
            if is_populated(root, base).unwrap_or(false) {
                return Ok(());
            }
            start_holder()?;
        }
        // On v2 a cgroup that passes controllers down can hold no process itself.
        if Dir::open(root, &holder_cgroup).is_err() {
            with_path(
                Dir::open(root, base).and_then(|dir| dir.make_child(holder_cgroup.name())),
                "make",
                root,
                &holder_cgroup,
            )?;
        }
        members(base)
            .iter()
            .try_for_each(|pid| write(root, &holder_cgroup, "cgroup.procs", &pid.to_string()))
    }
}

fn is_populated(root: &Root, path: &CgroupPath) -> io::Result<bool> {
    Ok(TreeScan::new(Dir::open(root, path)?, &BTreeSet::new())?.finish()?.contents.populated)
}

fn start_holder() -> Result<()> {
    let mut command = command::new(None, "systemd-run");
    command.args([
        "--quiet",
        "--collect",
        "--scope",
        "--slice=system.slice",
        "--unit",
        SCOPE,
        "--description=Jobs of cgsteward",
    ]);
    command.args(["--property=Delegate=yes", "--property=TasksMax=infinity", "sleep", "infinity"]);
    command
        .current_dir("/")
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut holder = command.spawn().context("cannot start systemd-run")?;
    // It becomes `sleep` once systemd has set the scope up.
    let deadline = crate::kernel::now() + SCOPE_TIMEOUT;
    while process::stat(Pid(holder.id()))?.comm != "sleep" {
        if crate::kernel::now() > deadline {
            holder.kill()?;
        }
        if let Some(status) = holder.try_wait()? {
            bail!("systemd did not start {SCOPE}: systemd-run ended with {status}");
        }
        thread::sleep(POLL);
    }
    thread::spawn(move || holder.wait());
    Ok(())
}

/// Names the operation and the file. The cause, with its errno, follows.
pub fn with_path<T>(
    result: io::Result<T>,
    operation: &str,
    root: &Root,
    path: &CgroupPath,
) -> Result<T> {
    result.with_context(|| format!("cannot {operation} {}", root.show(path)))
}

pub fn write(root: &Root, path: &CgroupPath, file: &str, value: &str) -> Result<()> {
    let written = Dir::open(root, path).and_then(|dir| dir.write(file, value));
    with_path(written, &format!("write {value:?} to"), root, &path.join(file.as_bytes()))
}
